//! What to do about an error, kept so that each front can name its own options in it.

use serde::{Deserialize, Serialize};

use super::Layer;

/// Bounds what a message from a sandbox can make the supervisor allocate.
const MAX_REMEDIES: usize = 4;

/// Something that a hint tells its reader to change or use. Each front has its own name for it, or does not
/// offer it: see [`Error::reword`](crate::Error::reword).
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Setting {
    /// The limit with this key in a policy, such as `disk`.
    Limit(String),
    /// A read-only mount of a host path.
    Read,
    /// A writable mount of a host path.
    Write,
    /// This entry on the network allowlist.
    AllowHost(String),
    /// The same, for a name that may resolve to a private address.
    AllowPrivateHost(String),
    /// The program's language.
    Language,
    /// The waiver of a layer.
    Without(Layer),
    /// The cgroup that sandboxes' cgroups are made beneath.
    CgroupParent,
    /// Permission to move the calling process to another cgroup.
    MayMoveProcess,
    /// The host uids that sandboxes get.
    UidRange,
    /// Reading a file as a stream.
    OpenFile,
    /// The host uids that images and their sandboxes get.
    ImageUidRange,
    /// Running a command, which needs no language.
    Command,
    /// A file of the user's own languages.
    Languages,
}

impl Setting {
    /// Where a policy file sets it, if one can.
    pub fn in_policy(&self) -> Option<String> {
        let key = match self {
            Self::Limit(key) => return Some(format!("limits.{key} in a policy")),
            Self::Read => "filesystem.read",
            Self::Write => "filesystem.write",
            Self::AllowHost(_) => "network.allow",
            Self::AllowPrivateHost(_) => "network.allow_private",
            _ => return None,
        };
        Some(format!("{key} in a policy"))
    }

    /// The wording of an error that no front has reworded. A program's own users often meet a limit, a host
    /// or a language and cannot call a method, so those name the command's flag too.
    fn in_rust(&self) -> String {
        match self {
            Self::Limit(key) => format!("limits.{key} or --{key}"),
            Self::AllowHost(host) => format!("Policy::allow_host or --allow-host {host}"),
            Self::AllowPrivateHost(host) => {
                format!("Policy::allow_private_host or --allow-private-host {host}")
            }
            Self::Language => "Program::language or --lang".into(),
            Self::Command => "Command or stockade exec".into(),
            Self::Languages => "Builder::languages or --languages".into(),
            Self::Read => "Policy::read".into(),
            Self::Write => "Policy::write".into(),
            Self::Without(layer) => format!("Builder::without(Layer::{layer:?})"),
            Self::CgroupParent => "Builder::cgroup_parent".into(),
            Self::MayMoveProcess => "Builder::may_move_process".into(),
            Self::UidRange => "Builder::uid_range".into(),
            Self::ImageUidRange => "Builder::image_uid_range".into(),
            Self::OpenFile => "Sandbox::open_file".into(),
        }
    }
}

/// Alternative remedies, which read as "A, or B, or C".
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Hint([Option<Remedy>; MAX_REMEDIES]);

/// Reads as "ACTION", or as "ACTION with SETTING".
#[derive(Debug, Clone, Serialize, Deserialize)]
struct Remedy {
    action: String,
    setting: Option<Setting>,
}

impl Hint {
    /// A remedy that takes a setting, such as "mount its folder".
    pub fn using(action: impl Into<String>, setting: Setting) -> Self {
        Self::from_iter([Remedy { action: action.into(), setting: Some(setting) }])
    }

    /// These remedies, and then the others.
    pub fn or(self, others: impl Into<Self>) -> Self {
        self.0.into_iter().chain(others.into().0).flatten().collect()
    }

    /// Turns each setting into text, and drops the remedies whose setting has no name.
    pub(super) fn reword(self, name: impl Fn(&Setting) -> Option<String>) -> Self {
        let reword = |Remedy { action, setting }| {
            let action = match setting {
                Some(setting) => format!("{action} with {}", name(&setting)?),
                None => action,
            };
            Some(Remedy { action, setting: None })
        };
        self.0.into_iter().flatten().filter_map(reword).collect()
    }

    pub(super) fn text(&self) -> Option<String> {
        let Self(remedies) = self.clone().reword(|setting| Some(setting.in_rust()));
        let actions = Vec::from_iter(remedies.into_iter().flatten().map(|remedy| remedy.action));
        (!actions.is_empty()).then(|| actions.join(", or "))
    }

    /// Each string in it whose length a caller or a guest may have chosen.
    pub(super) fn strings(&mut self) -> impl Iterator<Item = &mut String> {
        self.0.iter_mut().flatten().flat_map(|Remedy { action, setting }| {
            let value = match setting {
                Some(
                    Setting::Limit(value) | Setting::AllowHost(value) | Setting::AllowPrivateHost(value),
                ) => Some(value),
                _ => None,
            };
            std::iter::once(action).chain(value)
        })
    }
}

impl FromIterator<Remedy> for Hint {
    fn from_iter<I: IntoIterator<Item = Remedy>>(remedies: I) -> Self {
        let mut remedies = remedies.into_iter().fuse();
        let hint = Self(std::array::from_fn(|_| remedies.next()));
        debug_assert!(remedies.next().is_none(), "a hint has at most {MAX_REMEDIES} remedies");
        hint
    }
}

impl From<String> for Hint {
    fn from(action: String) -> Self {
        Self::from_iter([Remedy { action, setting: None }])
    }
}

impl From<&str> for Hint {
    fn from(action: &str) -> Self {
        action.to_owned().into()
    }
}
