//! Mounts a reviewed host folder as the lower layer of an overlay, whose upper is on the sandbox's disk.

use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{Mode, XattrFlags, fchmod, fsetxattr, fstat};

use super::image::{Overlay, new_folder, open_mount};
use crate::Result;
use crate::error::diagnosis::{review_mount_error, review_probe_error};
use crate::jail::mounts::{self, READ_ONLY};
use crate::wire::Ids;

/// Returns detached mounts of the overlay, and of its upper folder, read-only. `disk` is attached.
pub(super) fn mount(
    (number, lower): (usize, OwnedFd),
    (disk, owner): (&OwnedFd, Ids),
    proc: BorrowedFd<'_>,
    has_root: bool,
) -> Result<[OwnedFd; 2]> {
    let [base, upper, work, point] =
        ["lower", "upper", "work", "merged"].map(|name| new_folder(disk, &format!("{name}{number}"), owner));
    let (base, overlay) = (base?, Overlay { lowers: vec![lower], upper: upper?, work: work?, point: point? });
    let name = if has_root { "trusted.stockade" } else { "user.stockade" };
    fsetxattr(&overlay.work, name, &[], XattrFlags::empty()).map_err(review_probe_error)?;
    // Without these two, nothing in the upper depends on a path of the host's, which an apply may remove.
    let features = if has_root { "redirect_dir=nofollow,metacopy=off,xino=on" } else { "userxattr" };
    let mount = || -> std::io::Result<_> {
        fchmod(&overlay.upper, Mode::from_raw_mode(fstat(&overlay.lowers[0])?.st_mode))?;
        mounts::attach(&overlay.lowers[0], base)?;
        overlay.mount(proc, features, None)?;
        let upper = mounts::clone_tree(&overlay.upper)?;
        mounts::restrict(&upper, READ_ONLY)?;
        Ok([mounts::clone_tree(open_mount(disk, &format!("merged{number}"))?)?, upper])
    };
    mount().map_err(review_mount_error)
}
