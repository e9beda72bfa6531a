//! The image's ids of a file, as far as a worker's user namespace shows them.

use std::fs::{File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use super::apply::OVERFLOW_ID;
use crate::fs::open::proc_fd_path;
use crate::wire::layer::VisibleIds;
use crate::worker::archive::{Id, Owner};

pub(super) fn owner_of(ids: VisibleIds, handle: &File, metadata: &Metadata) -> Owner {
    let (known, guess) = (|number| Id { number, is_guess: false }, |number| Id { number, is_guess: true });
    match ids {
        VisibleIds::All => Owner { uid: known(metadata.uid()), gid: known(metadata.gid()) },
        VisibleIds::None { owner } => Owner { uid: guess(owner.uid), gid: guess(owner.gid) },
        VisibleIds::One { owner, shown } => {
            let is_own =
                metadata.uid() == shown.uid && (shown.uid != OVERFLOW_ID || is_own(handle, metadata));
            let is_own_group = metadata.gid() == shown.gid && (shown.gid != OVERFLOW_ID || is_own);
            Owner {
                uid: if is_own { known(owner.uid) } else { guess(OVERFLOW_ID) },
                gid: if is_own_group { known(owner.gid) } else { guess(OVERFLOW_ID) },
            }
        }
    }
}

/// For a guest that is `nobody`, whose files look like every other user's. Only an owner may use `O_NOATIME`.
fn is_own(handle: &File, metadata: &Metadata) -> bool {
    // A link cannot be opened, and opening a FIFO would wake its writer.
    if !metadata.is_file() && !metadata.is_dir() {
        return true;
    }
    match File::options().read(true).custom_flags(libc::O_NOATIME).open(proc_fd_path(handle)) {
        Err(cause) if cause.raw_os_error() == Some(libc::EACCES) => metadata.mode() & 0o400 == 0,
        Err(cause) => cause.kind() != ErrorKind::PermissionDenied,
        Ok(_) => true,
    }
}
