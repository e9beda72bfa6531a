//! Mounts an image's layers as one overlay.
//!
//! The supervisor can write the cache, and an image's author chose what is in each layer. So every name is opened
//! with no link followed and no mount crossed, and the kernel is given only the descriptors.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use rustix::fs::{Mode, OFlags, ResolveFlags, XattrFlags};
use rustix::mount::MountFlags;

use super::tree::chown;
use crate::error::Context;
use crate::error::diagnosis::{ALLOW_MOUNTS, SettingUp, namespace_error, overlay_probe_error};
use crate::jail::identity;
use crate::jail::mounts::{self, NODEV, READ_ONLY};
use crate::jail::uids::HostIds;
use crate::wire::{IMAGE_IDS, Ids, ImagePlan, ImagePurpose, LAYER_FILES, LAYER_WORK};
use crate::{Layer, Result};

const FIX: &str = "keep the image cache on ext4, XFS or Btrfs, and use a kernel with CONFIG_OVERLAY_FS";

/// A detached copy of the cache. For a guest it is read-only, and under root its files get the sandbox's own ids.
pub(super) fn open_cache(
    image: &ImagePlan,
    proc: BorrowedFd<'_>,
    host_ids: Option<HostIds>,
) -> Result<OwnedFd> {
    let flags = if image.is_root() { READ_ONLY | NODEV } else { NODEV };
    let cache = mounts::open_source(&image.cache).and_then(mounts::clone_tree);
    let cache = cache.and_then(|cache| mounts::restrict(&cache, flags).map(|()| cache)).setting_up(
        Layer::Root,
        "bind the image cache",
        ALLOW_MOUNTS,
    )?;
    if let Some(ids) = host_ids.and_then(|ids| ids.image).filter(|_| image.is_root()) {
        // Not even root can enter a private folder whose owner is unmapped, so the cache's own maps to itself.
        let folder = rustix::fs::fstat(&cache).doing("inspect the image cache")?;
        let [uids, gids] = [folder.st_uid, folder.st_gid]
            .map(|id| format!("{} {} {IMAGE_IDS}\n{id} {id} 1", ids.cache, ids.own));
        let namespace = identity::mapped_namespace(proc, &uids, &gids).map_err(namespace_error)?;
        mounts::idmap(&cache, namespace.as_fd()).setting_up(Layer::Root, "map the image's owners", FIX)?;
    }
    Ok(cache)
}

/// Returns the attached mount that the plan asks for, and the ids of the image's root user. `disk` is attached.
pub(super) fn mount(
    image: &ImagePlan,
    cache: OwnedFd,
    disk: &OwnedFd,
    proc: BorrowedFd<'_>,
    host_ids: Option<HostIds>,
) -> Result<(OwnedFd, Ids)> {
    let own = host_ids.and_then(|ids| ids.image).map(|ids| ids.own);
    let root = own.map_or(identity::GUEST, |id| Ids { uid: id, gid: id });
    let new_folder = |name| new_folder(disk, name, root);
    mounts::attach(&cache, new_folder("cache")?).setting_up(
        Layer::Root,
        "attach the image cache",
        ALLOW_MOUNTS,
    )?;
    let in_layer = |layer: &str, part| open_folder(&cache, &format!("{layer}/{part}"));
    let (upper, work) = match &image.purpose {
        ImagePurpose::Remove(name) => return Ok((open_folder(&cache, name)?, root)),
        ImagePurpose::Unpack(name) => (in_layer(name, LAYER_FILES)?, in_layer(name, LAYER_WORK)?),
        ImagePurpose::Root { .. } => (new_folder("upper")?, new_folder("work")?),
    };
    // An overlay keeps its own records in extended attributes. Without them it mounts, and then fails in odd ways.
    if !matches!(image.purpose, ImagePurpose::Root { is_read_only: true, .. }) {
        let name = if own.is_some() { "trusted.stockade" } else { "user.stockade" };
        rustix::fs::fsetxattr(&work, name, &[], XattrFlags::empty())
            .map_err(|cause| overlay_probe_error(image.is_root(), cause))?;
    }
    let mut lowers =
        image.layers.iter().rev().map(|layer| in_layer(layer, LAYER_FILES)).collect::<Result<Vec<_>>>()?;
    if lowers.is_empty() {
        lowers.push(new_folder("empty")?);
    }
    let overlay = Overlay { lowers, upper, work, point: new_folder("merged")? };
    // Only real root may follow redirects, which let a lower folder be renamed.
    let features = if own.is_some() { "redirect_dir=on,metacopy=on,xino=on" } else { "userxattr" };
    overlay.mount(proc, features, own).setting_up(Layer::Root, "mount the image", FIX)?;
    Ok((open_mount(disk, "merged").doing("open the image")?, root))
}

pub(super) struct Overlay {
    /// The highest first.
    pub lowers: Vec<OwnedFd>,
    pub upper: OwnedFd,
    pub work: OwnedFd,
    pub point: OwnedFd,
}

impl Overlay {
    /// It uses mount(2), since before Linux 6.8 the newer calls take only 256 bytes of lowers. Each path is a
    /// descriptor's number, so the options name nothing of the host's.
    pub fn mount(&self, proc: BorrowedFd<'_>, features: &str, own: Option<u32>) -> io::Result<()> {
        let number = |fd: &OwnedFd| fd.as_raw_fd().to_string();
        let lowers = Vec::from_iter(self.lowers.iter().map(number)).join(":");
        // `volatile` skips every sync.
        let options = format!(
            "lowerdir={lowers},upperdir={},workdir={},index=off,volatile,{features}",
            number(&self.upper),
            number(&self.work)
        );
        rustix::process::fchdir(rustix::fs::openat(
            proc,
            "self/fd",
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
        )?)?;
        // The overlay makes its own files with the mounter's ids. A worker can remove them only if they are its own.
        let set_ids =
            |id| (setfsgid(Gid::from_raw(id)), setfsuid(Uid::from_raw(id)), identity::raise_capabilities()).2;
        own.map_or(Ok(()), set_ids)?;
        rustix::mount::mount(
            "overlay",
            number(&self.point),
            "overlay",
            MountFlags::NODEV | MountFlags::NOSUID,
            &*CString::new(options)?,
        )?;
        own.map_or(Ok(()), |_| set_ids(0))
    }
}

pub(super) fn new_folder(disk: &OwnedFd, name: &str, owner: Ids) -> Result<OwnedFd> {
    let made = rustix::fs::mkdirat(disk, name, Mode::from_raw_mode(0o755));
    made.and_then(|()| chown(disk, name.as_ref(), owner)).doing("make a folder on the disk")?;
    open_folder(disk, name)
}

fn open_folder(parent: &OwnedFd, path: &str) -> Result<OwnedFd> {
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    rustix::fs::openat2(parent, path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty(), resolve).setting_up(
        Layer::Root,
        "open a layer of the image",
        "pull the image again",
    )
}

pub(super) fn open_mount(disk: &OwnedFd, name: &str) -> rustix::io::Result<OwnedFd> {
    rustix::fs::openat(disk, name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
}
