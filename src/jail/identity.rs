//! Who the launcher is, and how init becomes the guest's user and loses every privilege.

use std::fs;
use std::io;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};

use caps::{CapSet, Capability};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::unistd::{Gid, Uid, getegid, geteuid, setgroups, setresgid, setresuid};
use rustix::fs::OFlags;

use super::layer_switch::{TestLayer, is_off};
use super::process::NamespaceHolder;
use super::uids::UidAllocator;
use crate::error::diagnosis::namespace_error;
use crate::error::{Context, Hint, Setting};
use crate::wire::GUEST_ID;
use crate::{Error, Layer, Result};

const NEEDS_ROOT: &str = "give root its usual capabilities (in Docker, --privileged), or run as another user";

/// Where the launcher's privilege comes from.
pub(super) enum Privilege {
    /// Each sandbox gets a host uid of its own.
    Root(UidAllocator),
    /// The launcher is in a user namespace of its own, and sandboxes have the caller's uid.
    Rootless,
}

impl Privilege {
    /// With or without root, the launcher can make namespaces and mounts afterwards, so init needs only one
    /// way to build a sandbox.
    pub fn acquire(uids: Range<u32>) -> Result<Self> {
        if is_real_root()? {
            return Self::root(uids);
        }
        let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
        unshare(CloneFlags::CLONE_NEWUSER).map_err(namespace_error)?;
        map_self(uid, gid).map_err(namespace_error)?;
        Ok(Self::Rootless)
    }

    fn root(uids: Range<u32>) -> Result<Self> {
        use Capability::*;
        let held = caps::read(None, CapSet::Effective).doing("read the capabilities")?;
        let needed = [
            CAP_SYS_ADMIN,
            CAP_NET_ADMIN,
            CAP_SYS_CHROOT,
            CAP_SETUID,
            CAP_SETGID,
            CAP_CHOWN,
            CAP_KILL,
            CAP_DAC_OVERRIDE,
        ];
        if let Some(missing) = needed.iter().find(|capability| !held.contains(capability)) {
            return Err(Error::unavailable(Layer::Namespaces, format!("root lacks {missing}"), NEEDS_ROOT));
        }
        for map in ["uid_map", "gid_map"] {
            let covers = |[first, _, count]: &[u64; 3]| {
                *first <= u64::from(uids.start) && u64::from(uids.end) <= first + count
            };
            if !read_map(map)?.iter().any(covers) {
                let cause = format!("the ids {uids:?} are not in this user namespace's {map}");
                let fix = Hint::using("name unused ids from that map", Setting::UidRange)
                    .or("run as a user other than root");
                return Err(Error::unavailable(Layer::Identity, cause, fix));
            }
        }
        Ok(Self::Root(UidAllocator::open(uids)?))
    }
}

/// Uid 0 may be just an ordinary user's name for themselves, as under `unshare -r`.
pub(super) fn is_real_root() -> Result<bool> {
    Ok(geteuid().is_root() && !matches!(read_map("uid_map")?[..], [[0, outside, 1]] if outside != 0))
}

fn read_map(name: &str) -> Result<Vec<[u64; 3]>> {
    let text = fs::read_to_string(format!("/proc/self/{name}")).applying(
        Layer::Namespaces,
        "read this process's id map",
        "mount /proc, on a kernel built with CONFIG_USER_NS",
    )?;
    let numbers = |line: &str| line.split_whitespace().filter_map(|n| n.parse().ok()).collect::<Vec<u64>>();
    Ok(text.lines().filter_map(|line| numbers(line).try_into().ok()).collect())
}

fn map_self(uid: u32, gid: u32) -> io::Result<()> {
    // user_namespaces(7) requires this before a process may write its own gid_map.
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{GUEST_ID} {uid} 1"))?;
    fs::write("/proc/self/gid_map", format!("{GUEST_ID} {gid} 1"))
}

/// Makes init the guest's user, in a new user namespace where it still has capabilities.
///
/// The host uid comes first, because quotas such as inotify's are charged to a namespace's creator.
pub(super) fn become_guest(host_uid: Option<u32>) -> Result<()> {
    if is_off(TestLayer::Identity) {
        return Ok(());
    }
    if let Some(id) = host_uid {
        switch_user(id).applying(Layer::Identity, "switch to the sandbox's uid", NEEDS_ROOT)?;
    }
    unshare(CloneFlags::CLONE_NEWUSER).map_err(namespace_error)?;
    // The uid change left init undumpable, which makes root the owner of its `/proc/self/uid_map`. It is
    // dumpable only while it writes the maps, and no guest exists yet.
    prctl::set_dumpable(true).doing("own the id maps")?;
    let outside = host_uid.unwrap_or(GUEST_ID);
    map_self(outside, outside).map_err(namespace_error)?;
    // Keeps a guest with the same uid out of init's memory, descriptors and executable (CVE-2019-5736).
    prctl::set_dumpable(false).doing("hide init")
}

fn switch_user(id: u32) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    setgroups(&[])?;
    setresgid(gid, gid, gid)?;
    // Some hosts let only CAP_SYS_ADMIN make a user namespace, so it is kept across the uid change. Entering
    // the new namespace drops it on the host.
    prctl::set_keepcaps(true)?;
    setresuid(uid, uid, uid)?;
    caps::raise(None, CapSet::Effective, Capability::CAP_SYS_ADMIN).map_err(io::Error::other)
}

/// Empties all five capability sets for good.
pub(super) fn drop_capabilities() -> Result<()> {
    if is_off(TestLayer::Identity) {
        return Ok(());
    }
    let fix = "run outside any container or security module that keeps a process from dropping capabilities";
    empty_capability_sets().applying(Layer::Identity, "drop the capabilities", fix)?;
    prctl::set_no_new_privs().applying(Layer::Identity, "set no_new_privs", fix)
}

fn empty_capability_sets() -> io::Result<()> {
    // The bounding set comes first, because dropping from it needs CAP_SETPCAP. It goes by number until
    // EINVAL, since the kernel may have capabilities that the `caps` crate does not know.
    for capability in 0_u64.. {
        // SAFETY: this prctl takes only integers.
        match nix::errno::Errno::result(unsafe {
            libc::prctl(libc::PR_CAPBSET_DROP, capability, 0_u64, 0_u64, 0_u64)
        }) {
            Ok(_) => {}
            Err(nix::errno::Errno::EINVAL) if capability > 0 => break,
            Err(cause) => return Err(cause.into()),
        }
    }
    for set in [CapSet::Ambient, CapSet::Inheritable, CapSet::Effective, CapSet::Permitted] {
        caps::clear(None, set).map_err(io::Error::other)?;
    }
    Ok(())
}

/// A user namespace with no ids yet, for [`idmap_namespace`].
pub(super) fn new_user_namespace() -> Result<NamespaceHolder> {
    NamespaceHolder::new(CloneFlags::CLONE_NEWUSER, None).map_err(namespace_error)
}

/// A user namespace that maps a folder's owner and group to the sandbox's host uid, for an idmapped mount.
///
/// The kernel lets nobody write or remove a file whose group is unmapped, so the other groups map to themselves.
/// The guest is in none of them and its own namespace has no name for them: it gains no access, and cannot
/// give a file to one.
pub(super) fn idmap_namespace(
    holder: &NamespaceHolder,
    proc: BorrowedFd<'_>,
    (owner, group): (u32, u32),
    host_uid: u32,
) -> io::Result<OwnedFd> {
    let known = read_map("gid_map").map_err(io::Error::other)?;
    let mut others = Vec::from_iter(known.into_iter().map(|[first, _, count]| first..first + count));
    for taken in [group, host_uid].map(u64::from) {
        let split = |ids: Range<u64>| [ids.start..ids.end.min(taken), ids.start.max(taken + 1)..ids.end];
        others = others.into_iter().flat_map(split).filter(|ids| !ids.is_empty()).collect();
    }
    let others = others.iter().map(|ids| format!("{0} {0} {1}\n", ids.start, ids.end - ids.start));
    let groups: String = others.chain([format!("{group} {host_uid} 1")]).collect();
    for (map, text) in [("uid_map", format!("{owner} {host_uid} 1")), ("gid_map", groups)] {
        rustix::io::write(holder.open(proc, map, OFlags::WRONLY)?, text.as_bytes())?;
    }
    holder.open(proc, "ns/user", OFlags::RDONLY)
}
