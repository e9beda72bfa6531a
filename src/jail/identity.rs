//! Who the launcher is, and how init becomes the guest's user and loses every privilege.

use std::fs;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::LazyLock;

use caps::{CapSet, Capability, CapsHashSet};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::prctl;
use nix::unistd::{Gid, Uid, getegid, geteuid, setgroups, setresgid, setresuid};
use rustix::fs::OFlags;

use super::layer_switch::{TestLayer, is_off};
use super::process::{NamespaceHolder, read_text};
use super::uids::{HostIds, HostUids};
use crate::error::diagnosis::namespace_error;
use crate::error::{Context, Hint, Setting};
use crate::wire::{GUEST_ID, IMAGE_IDS, Ids, ImageIdentity, LauncherOptions};
use crate::{Error, Layer, Result};

const NEEDS_ROOT: &str = "give root its usual capabilities (in Docker, --privileged), or run as another user";

pub(super) const GUEST: Ids = Ids { uid: GUEST_ID, gid: GUEST_ID };
/// What package managers need of root. They apply only to the ids of the sandbox's own user namespace.
const ROOT_INSIDE: [Capability; 7] = {
    use Capability::*;
    [CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_FOWNER, CAP_FSETID, CAP_KILL, CAP_SETGID, CAP_SETUID]
};

/// Where the launcher's privilege comes from.
pub(super) enum Privilege {
    /// Each sandbox gets a host uid of its own.
    Root(HostUids),
    /// The launcher is in a user namespace of its own, and sandboxes have the caller's uid.
    Rootless,
}

impl Privilege {
    /// With or without root, the launcher can make namespaces and mounts afterwards, so init needs only one
    /// way to build a sandbox.
    pub fn acquire(options: &LauncherOptions) -> Result<Self> {
        if is_real_root()? {
            return Self::root(options);
        }
        let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
        unshare(CloneFlags::CLONE_NEWUSER).map_err(namespace_error)?;
        map_self(GUEST, Ids { uid, gid }).map_err(namespace_error)?;
        Ok(Self::Rootless)
    }

    fn root(options: &LauncherOptions) -> Result<Self> {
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
        check_mapped(&options.uids, Setting::UidRange)?;
        Ok(Self::Root(HostUids::open(options.uids.clone(), options.image_uids.clone())?))
    }
}

/// Root in a container may have only some of the host's ids.
pub(super) fn check_mapped(uids: &Range<u32>, setting: Setting) -> Result<()> {
    for map in ["uid_map", "gid_map"] {
        let covers = |[first, _, count]: &[u64; 3]| {
            *first <= u64::from(uids.start) && u64::from(uids.end) <= first + count
        };
        if !read_map(map)?.iter().any(covers) {
            let cause = format!("the ids {uids:?} are not in this user namespace's {map}");
            let fix =
                Hint::using("name unused ids from that map", setting).or("run as a user other than root");
            return Err(Error::unavailable(Layer::Identity, cause, fix));
        }
    }
    Ok(())
}

/// Whether the launcher began as root. Uid 0 may be just an ordinary user's name for themselves, as under `unshare -r`.
pub(super) fn is_real_root() -> Result<bool> {
    static ANSWER: LazyLock<Result<bool>> = LazyLock::new(|| {
        Ok(geteuid().is_root() && !matches!(read_map("uid_map")?[..], [[0, outside, 1]] if outside != 0))
    });
    ANSWER.clone()
}

fn read_map(name: &str) -> Result<Vec<[u64; 3]>> {
    let text = read_text(&format!("/proc/self/{name}")).applying(
        Layer::Namespaces,
        "read this process's id map",
        "mount /proc, on a kernel built with CONFIG_USER_NS",
    )?;
    let numbers = |line: &str| line.split_whitespace().filter_map(|n| n.parse().ok()).collect::<Vec<u64>>();
    Ok(text.lines().filter_map(|line| numbers(line).try_into().ok()).collect())
}

fn map_self(inside: Ids, outside: Ids) -> io::Result<()> {
    // user_namespaces(7) requires this before a process may write its own gid_map.
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{} {} 1", inside.uid, outside.uid))?;
    fs::write("/proc/self/gid_map", format!("{} {} 1", inside.gid, outside.gid))
}

/// Makes init the guest's user, in a new user namespace where it still has capabilities. Returns those that it is
/// to keep.
///
/// The host uid comes first, because quotas such as inotify's are charged to a namespace's creator.
pub(super) fn become_guest(
    host_ids: Option<HostIds>,
    image: Option<ImageIdentity>,
) -> Result<&'static [Capability]> {
    if is_off(TestLayer::Identity) {
        return Ok(&[]);
    }
    if let Some(ids) = host_ids {
        switch_user(ids.init).applying(Layer::Identity, "switch to the sandbox's uid", NEEDS_ROOT)?;
    }
    // The uid change left init undumpable, which makes root the owner of its `/proc/self/uid_map`. It is
    // dumpable only while it writes the maps, and no guest exists yet.
    prctl::set_dumpable(true).doing("own the id maps")?;
    let range = host_ids.and_then(|ids| ids.image).filter(|_| image.is_some_and(|image| image.has_root));
    if let Some(range) = range {
        // Only a process outside a namespace can give it more than one id.
        let (proc, map) =
            (fs::File::open("/proc").doing("open /proc")?, format!("0 {} {IMAGE_IDS}", range.own));
        let namespace = mapped_namespace(proc.as_fd(), &map, &map).map_err(namespace_error)?;
        setns(namespace, CloneFlags::CLONE_NEWUSER).map_err(namespace_error)?;
    } else {
        unshare(CloneFlags::CLONE_NEWUSER).map_err(namespace_error)?;
        map_self(image.map_or(GUEST, |image| image.shown), host_ids.map_or(GUEST, |ids| ids.init))
            .map_err(namespace_error)?;
    }
    // Keeps a guest with the same uid out of init's memory, descriptors and executable (CVE-2019-5736).
    prctl::set_dumpable(false).doing("hide init")?;
    Ok(if range.is_some() { &ROOT_INSIDE } else { &[] })
}

fn switch_user(ids: Ids) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(ids.uid), Gid::from_raw(ids.gid));
    setgroups(&[])?;
    setresgid(gid, gid, gid)?;
    // Some hosts let only CAP_SYS_ADMIN make a user namespace, and mapping a range takes CAP_SETUID. So the
    // capabilities are kept across the uid change. Entering the new namespace drops them on the host.
    prctl::set_keepcaps(true)?;
    setresuid(uid, uid, uid)?;
    raise_capabilities()
}

/// The kernel lowers the effective set when the uid or the filesystem uid stops being 0.
pub(super) fn raise_capabilities() -> io::Result<()> {
    let sets = rustix::thread::capabilities(None)?;
    Ok(rustix::thread::set_capabilities(
        None,
        rustix::thread::CapabilitySets { effective: sets.permitted, ..sets },
    )?)
}

/// Takes all capabilities but `kept` out of all five sets for good.
pub(super) fn drop_capabilities(kept: &[Capability]) -> Result<()> {
    if is_off(TestLayer::Identity) {
        return Ok(());
    }
    let fix = "run outside any container or security module that keeps a process from dropping capabilities";
    limit_capability_sets(kept).applying(Layer::Identity, "drop the capabilities", fix)?;
    prctl::set_no_new_privs().applying(Layer::Identity, "set no_new_privs", fix)
}

fn limit_capability_sets(kept: &[Capability]) -> io::Result<()> {
    // The bounding set comes first, because dropping from it needs CAP_SETPCAP. It goes by number until
    // EINVAL, since the kernel may have capabilities that the `caps` crate does not know.
    for capability in (0_u64..).filter(|number| kept.iter().all(|kept| u64::from(kept.index()) != *number)) {
        // SAFETY: this prctl takes only integers.
        match nix::errno::Errno::result(unsafe {
            libc::prctl(libc::PR_CAPBSET_DROP, capability, 0_u64, 0_u64, 0_u64)
        }) {
            Ok(_) => {}
            Err(nix::errno::Errno::EINVAL) if capability > 0 => break,
            Err(cause) => return Err(cause.into()),
        }
    }
    // With many ids, init needs one more to count its guests' descriptors. Each command drops it at once.
    let kept =
        CapsHashSet::from_iter(kept.iter().copied().chain(kept.first().map(|_| Capability::CAP_SYS_PTRACE)));
    [CapSet::Ambient, CapSet::Inheritable]
        .into_iter()
        .try_for_each(|set| caps::clear(None, set))
        .and_then(|()| {
            [CapSet::Effective, CapSet::Permitted].into_iter().try_for_each(|set| caps::set(None, set, &kept))
        })
        .map_err(io::Error::other)
}

/// For a command with root inside, whose init has one capability more than a guest.
pub(super) fn drop_inits_capability() -> io::Result<()> {
    [CapSet::Effective, CapSet::Permitted]
        .into_iter()
        .filter(|_| !is_off(TestLayer::Identity))
        .try_for_each(|set| caps::drop(None, set, Capability::CAP_SYS_PTRACE))
        .map_err(io::Error::other)
}

/// A new user namespace with these maps. `proc` must be for this pid namespace.
pub(super) fn mapped_namespace(proc: BorrowedFd<'_>, uid_map: &str, gid_map: &str) -> io::Result<OwnedFd> {
    let holder = NamespaceHolder::of_user_namespace()?;
    for (map, text) in [("uid_map", uid_map), ("gid_map", gid_map)] {
        rustix::io::write(holder.open(proc, map, OFlags::WRONLY)?, text.as_bytes())?;
    }
    holder.open(proc, "ns/user", OFlags::RDONLY)
}

/// A user namespace that maps a folder's owner and group to the guest's, for an idmapped mount.
///
/// The kernel lets nobody write or remove a file whose group is unmapped, so the other groups map to themselves.
/// The sandbox's own are left out. So the guest is in none of them and its own namespace has no name for them: it
/// gains no access, and cannot give a file to one.
pub(super) fn idmap_namespace(proc: BorrowedFd<'_>, owner: Ids, host_ids: HostIds) -> Result<OwnedFd> {
    let HostIds { user, image, .. } = host_ids;
    let mut others =
        Vec::from_iter(read_map("gid_map")?.into_iter().map(|[first, _, count]| first..first + count));
    for (first, count) in [(owner.gid, 1), image.map_or((user.gid, 1), |image| (image.own, IMAGE_IDS))] {
        let (start, end) = (u64::from(first), u64::from(first) + u64::from(count));
        let split = |ids: Range<u64>| [ids.start..ids.end.min(start), ids.start.max(end)..ids.end];
        others = others.into_iter().flat_map(split).filter(|ids| !ids.is_empty()).collect();
    }
    let others = others.iter().map(|ids| format!("{0} {0} {1}\n", ids.start, ids.end - ids.start));
    let groups: String = others.chain([format!("{} {} 1", owner.gid, user.gid)]).collect();
    mapped_namespace(proc, &format!("{} {} 1", owner.uid, user.uid), &groups).map_err(namespace_error)
}
