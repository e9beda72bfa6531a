//! What the name of an entry in a layer stands for.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use crate::Result;
use crate::fs::{damaged, paths};
use crate::worker::archive::Member;

const WHITEOUT: &str = ".wh.";
const OPAQUE: &str = ".wh..wh..opq";
/// AUFS kept its own records under such names, and old images have them.
const RESERVED: &str = ".wh..wh.";

/// Each path is relative to the root, and holds only names.
pub(super) enum Change {
    Make(PathBuf),
    /// Removes what lower layers have there.
    Whiteout(PathBuf),
    /// Removes what lower layers have in this folder.
    Opaque(PathBuf),
    Nothing,
}

impl Change {
    pub fn of(member: &Member) -> Result<Self> {
        let path = relative(&member.path)?;
        let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else { return Ok(Self::Nothing) };
        let starts_with = |name: &OsStr, prefix: &str| name.as_bytes().starts_with(prefix.as_bytes());
        let is_reserved = |name| starts_with(name, RESERVED);
        let hidden = name.as_bytes().strip_prefix(WHITEOUT.as_bytes());
        let change = match hidden {
            _ if member.is_whiteout == Some(false) => Self::Make(path),
            _ if member.is_whiteout.is_none() && name == OPAQUE => Self::Opaque(folder.into()),
            _ if member.is_whiteout.is_none() && is_reserved(name) => Self::Nothing,
            Some(b"" | b"." | b"..") => {
                return Err(damaged(format_args!("the whiteout {:?} names nothing", member.path)));
            }
            Some(hidden) => Self::Whiteout(folder.join(OsStr::from_bytes(hidden))),
            None if folder.iter().any(is_reserved) => Self::Nothing,
            None if folder.iter().any(|name| starts_with(name, WHITEOUT)) => {
                return Err(damaged(format_args!("{:?} is inside a whiteout", member.path)));
            }
            None => Self::Make(path),
        };
        if let Self::Make(path) | Self::Whiteout(path) = &change {
            paths::check_limits(path)?;
        }
        Ok(change)
    }
}

/// The name of the entry that removes `path`.
pub(super) fn whiteout_of(path: &Path) -> PathBuf {
    let mut name = OsString::from(WHITEOUT);
    name.extend(path.file_name());
    path.with_file_name(name)
}

/// Whether an entry for `path`, or its whiteout, has to say which of the two it is.
pub(super) fn is_ambiguous(path: &Path) -> bool {
    path.iter().any(|name| name.as_bytes().starts_with(WHITEOUT.as_bytes()))
}

/// A name in a layer starts at the root, whether or not it is absolute. The root's own is empty.
pub(super) fn relative(name: &Path) -> Result<PathBuf> {
    if name.components().any(|part| part == Component::ParentDir) {
        return Err(damaged(format_args!(
            "the name {name:?} has \"..\" in it, and could lead out of the image"
        )));
    }
    Ok(name.components().filter(|part| matches!(part, Component::Normal(_))).collect())
}
