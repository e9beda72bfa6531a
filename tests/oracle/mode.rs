//! What a guest's root is, and who it is there.
//!
//! `STOCKADE_TEST_MODES` chooses for the guard suite and the fuzzer among `host`, `image` and `root_inside`, with commas
//! between them. If the list ends with `,read_only`, an image has no writable layer.

use serde::Deserialize;
use serde::de::value::{Error, StrDeserializer};
use stockade::{Enforced, Policy, RootInside};

const VARIABLE: &str = "STOCKADE_TEST_MODES";
const READ_ONLY: &str = ",read_only";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Host,
    /// An image, with one id and no capability.
    Image,
    RootInside,
}

impl Mode {
    pub const ALL: [Self; 3] = [Self::Host, Self::Image, Self::RootInside];

    pub fn chosen() -> Option<Vec<Self>> {
        let names = std::env::var(VARIABLE).ok()?;
        let parse = |name| Self::deserialize(StrDeserializer::<Error>::new(name));
        let modes = names.trim_end_matches(READ_ONLY).split(',').map(parse).collect::<Result<_, _>>();
        Some(modes.unwrap_or_else(|error| panic!("{VARIABLE}: {error}")))
    }

    pub fn is_read_only(self) -> bool {
        self != Self::Host && std::env::var(VARIABLE).is_ok_and(|name| name.ends_with(READ_ONLY))
    }

    pub fn has_writable_root(self) -> bool {
        self != Self::Host && !self.is_read_only()
    }

    pub fn root_inside(self) -> Option<RootInside> {
        let kind = if crate::support::is_root() { RootInside::IdRange } else { RootInside::OneId };
        (self == Self::RootInside).then_some(kind)
    }

    /// The policy that `text` describes, in this mode. `image` is `None` on the host's root.
    pub fn policy(self, text: &str, image: Option<&str>) -> stockade::Result<Policy> {
        let Some(image) = image else { return text.parse() };
        let policy: Policy = format!("image.read_only = {}\n{text}", self.is_read_only()).parse()?;
        Ok(policy.image(image).allow_root(self == Self::RootInside))
    }

    /// Whether a result says that it ran in this mode.
    pub fn is_shown_by(self, enforced: &Enforced) -> bool {
        enforced.image.is_some() == (self != Self::Host) && enforced.root_inside == self.root_inside()
    }
}
