//! Chooses the user that the service runs as, and drops root permanently.

use caps::CapSet;
use nix::unistd::{Gid, Uid, User, geteuid, getgrouplist, setgroups, setresgid, setresuid};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use stockade::Result;

use super::{config_error, internal_error};

const DEFAULT_USER: &str = "stockade";
/// Just below the sandboxes' uid range. Unlike `nobody`, no other program shares it.
const FALLBACK_ID: u32 = 0x7000_ffff;

pub(super) enum ServiceUser {
    /// The service was started without root.
    Current,
    Other {
        uid: Uid,
        gid: Gid,
        groups: Vec<Gid>,
    },
}

/// Call this before starting any thread: `no_new_privs` is per thread, and only new threads inherit it.
pub(super) fn prepare() -> Result<()> {
    let hard_limit = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: hard_limit, maximum: hard_limit })
        .map_err(|cause| internal_error("raise the limit on descriptors", cause))?;
    nix::sys::prctl::set_no_new_privs().map_err(|cause| internal_error("set no_new_privs", cause))
}

impl ServiceUser {
    pub fn choose(name: Option<&str>) -> Result<Self> {
        let found = User::from_name(name.unwrap_or(DEFAULT_USER))
            .map_err(|cause| internal_error("look up the user", cause))?;
        let refuse =
            |why: &str| Err(config_error(format!("user = {:?}: {why}", name.unwrap_or(DEFAULT_USER))));
        match (found, name) {
            (None, Some(_)) => refuse("there is no such user. Make one with `useradd --system`"),
            (Some(user), Some(_)) if !is_root() && user.uid != geteuid() => {
                refuse("only root can change to another user. Start as root, or remove the key")
            }
            _ if !is_root() => Ok(Self::Current),
            (Some(user), _) if user.uid.is_root() || user.gid.as_raw() == 0 => {
                refuse("the process that parses HTTP may not have root's uid or gid. Name another user")
            }
            (Some(user), _) => {
                let name = std::ffi::CString::new(user.name).unwrap_or_default();
                let mut groups = getgrouplist(&name, user.gid)
                    .map_err(|cause| internal_error("look up the user's groups", cause))?;
                groups.retain(|group| group.as_raw() != 0);
                Ok(Self::Other { uid: user.uid, gid: user.gid, groups })
            }
            (None, None) => {
                Ok(Self::Other { uid: FALLBACK_ID.into(), gid: FALLBACK_ID.into(), groups: Vec::new() })
            }
        }
    }

    /// libc applies each of these calls to every thread.
    pub fn switch_to(&self) -> Result<()> {
        let Self::Other { uid, gid, groups } = self else { return Ok(()) };
        setgroups(groups)
            .and_then(|()| setresgid(*gid, *gid, *gid))
            .and_then(|()| setresuid(*uid, *uid, *uid))
            .map_err(|cause| {
                config_error(format!("cannot change to uid {uid}: {cause}. Name another with `user`"))
            })?;
        match caps::read(None, CapSet::Permitted) {
            Ok(kept) if kept.is_empty() => Ok(()),
            _ => Err(internal_error(
                "give up root",
                "capabilities remain after the change of user. Clear the securebits",
            )),
        }
    }
}

/// Whether this is real root. In a user namespace that maps a single id, uid 0 is an ordinary user.
pub(super) fn is_root() -> bool {
    let map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    geteuid().is_root()
        && !matches!(Vec::from_iter(map.split_whitespace())[..], [_, outside, "1"] if outside != "0")
}
