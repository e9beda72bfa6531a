//! A policy's `[sandbox]` table: how long a sandbox and its processes may last, where commands start, and
//! how much of what was compiled is kept.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::packages::Size;
use super::strings::check_string;
use super::text::Scalar;
use super::units;
use crate::{Error, Result};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct SandboxTable {
    pub lifetime: Option<Time>,
    pub idle_timeout: Option<Time>,
    pub background: Option<Background>,
    pub cwd: Option<PathBuf>,
    pub compile_cache: Option<Size>,
}

/// What happens to the processes that a command leaves running when its main process exits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Background {
    /// They are killed before its result is returned.
    Kill,
    /// They become a [`BackgroundProcess`](crate::BackgroundProcess), and can last until the sandbox stops.
    Keep,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "Scalar", into = "String")]
pub(super) struct Time(pub Duration);

impl SandboxTable {
    pub fn overlaid(&self, other: Self) -> Self {
        Self {
            lifetime: other.lifetime.or(self.lifetime),
            idle_timeout: other.idle_timeout.or(self.idle_timeout),
            background: other.background.or(self.background),
            cwd: other.cwd.or_else(|| self.cwd.clone()),
            compile_cache: other.compile_cache.or(self.compile_cache),
        }
    }

    pub fn check(&self) -> Result<()> {
        for (key, time) in [("lifetime", self.lifetime), ("idle_timeout", self.idle_timeout)] {
            if Time::or_unlimited(time) < Duration::from_millis(1) {
                return Err(Error::policy(format!("{key}: the limit must be at least 1ms, or unlimited")));
            }
        }
        let check = |cwd: &PathBuf| check_string("the working directory", cwd.as_os_str(), 0);
        self.cwd
            .iter()
            .try_for_each(check)
            .map_err(|error| Error::policy(error.to_string()).with_field("cwd"))
    }
}

impl Time {
    pub fn or_unlimited(time: Option<Self>) -> Duration {
        time.map_or(Duration::MAX, |time| time.0)
    }
}

impl TryFrom<Scalar> for Time {
    type Error = String;

    fn try_from(text: Scalar) -> Result<Self, String> {
        units::time(&text.0).map(Self)
    }
}

impl From<Time> for String {
    fn from(time: Time) -> Self {
        units::show_time(time.0)
    }
}
