//! A policy's mounts, resolved and checked against this host.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::error::Origin;
use crate::fs::host_paths::resolve;
use crate::policy::Mount;
use crate::wire::{Node, NodeKind};
use crate::{Error, Policy, Result};

const MAX_MOUNTS: usize = 256;
/// Mounted read-only, their files keep their real owners, so the guest reads no more there than any user can.
const SYSTEM: [&str; 11] =
    ["/bin", "/boot", "/dev", "/etc", "/lib", "/lib32", "/lib64", "/run", "/sbin", "/sys", "/usr"];

/// A file's device, inode, owner and group.
pub(crate) type Identity = (u64, u64, u32, u32);

impl Policy {
    /// What each mount's path leads to now, if this process can tell. A sandbox that was built before that
    /// changed shows the old one.
    pub(crate) fn mount_identities(&self) -> Option<Vec<Identity>> {
        let identify = |found: std::fs::Metadata| (found.dev(), found.ino(), found.uid(), found.gid());
        self.mounts().iter().map(|mount| mount.source.metadata().map(identify).ok()).collect()
    }

    pub(super) fn mount_nodes(&self) -> Result<Vec<Node>> {
        if self.mounts().len() > MAX_MOUNTS {
            return Err(Error::too_large(format!(
                "a policy has at most {MAX_MOUNTS} mounts: name a parent folder"
            )));
        }
        let writable = self.mounts().iter().filter(|mount| mount.access.is_writable());
        let writable: Vec<_> = writable.filter_map(|mount| mount.source.canonicalize().ok()).collect();
        self.live_mounts().map(|mount| mount.node(&writable)).collect()
    }
}

impl Mount {
    /// `writable` holds the real paths of the policy's writable folders.
    fn node(&self, writable: &[PathBuf]) -> Result<Node> {
        let refuse = |why: &str| {
            Error::policy(format!("cannot mount {:?}: {why}", self.spec())).with_origin(Origin::Mount)
        };
        let at = self.place();
        if !self.source.is_absolute() || !at.is_absolute() {
            return Err(refuse("write it as PATH, or as PATH:AT with an absolute AT"));
        }
        let source = resolve(&self.source, writable).map_err(|why| refuse(&why))?;
        if at == Path::new("/") || at == Path::new("/dev") || at.starts_with("/proc") {
            return Err(refuse("the sandbox has its own /, /dev and /proc")
                .with_hint("Give another place, as PATH:AT"));
        }
        if at.as_os_str().len() > 4000
            || at.components().count() > 64
            || at.as_os_str().as_bytes().contains(&0)
        {
            return Err(refuse("a place has at most 4000 bytes and 64 parts, and no NUL"));
        }
        if source == Path::new("/") || source.starts_with("/proc") {
            return Err(refuse("that would show the host's processes")
                .with_hint("Name the folders that the guest needs"));
        }
        let is_shared_memory = source.starts_with("/dev/shm");
        if self.access.is_writable()
            && !is_shared_memory
            && (source.starts_with("/sys") || source.starts_with("/dev"))
        {
            return Err(refuse("the kernel's own files are never writable"));
        }
        let is_whole = SYSTEM.iter().chain(&["/var"]).any(|folder| source == Path::new(folder));
        if self.access.is_writable() && is_whole {
            return Err(refuse("the guest would write a whole system folder as root")
                .with_hint("Name a folder beneath it"));
        }
        let is_system = is_whole || SYSTEM.iter().any(|folder| source.starts_with(folder));
        // Unmapped, a guest's files would be left to the next sandbox that has its uid.
        let idmap = self.access.is_writable() || !is_system || is_shared_memory;
        Ok(Node { at: at.into(), kind: NodeKind::Bind { source: source.into(), access: self.access, idmap } })
    }
}
