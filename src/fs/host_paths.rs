//! Paths that the caller names on the host, where a guest may have left a link.

use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use crate::wire::{NodeKind, Plan};

/// The most links followed in one path, as in the kernel.
const MAX_LINKS: usize = 40;

/// The real paths of the host folders that a sandbox can write.
#[derive(Debug, Clone, Default)]
pub(crate) struct WritableMounts(Arc<[PathBuf]>);

impl WritableMounts {
    pub fn of(plan: &Plan) -> Self {
        let sources = plan.nodes.iter().filter_map(|node| match &node.kind {
            NodeKind::Bind { source, access, .. } if access.is_writable() => Some(source.into()),
            _ => None,
        });
        Self(sources.collect())
    }

    /// The path with its links resolved, unless one is in such a folder. It need not exist. Open it
    /// with `PathResolver::REAL`, which refuses a link that has appeared since.
    pub fn real_path(&self, path: &Path) -> io::Result<PathBuf> {
        let path = std::path::absolute(path)?;
        let existing = path.ancestors().find(|part| part.symlink_metadata().is_ok()).unwrap_or(&path);
        let mut real =
            resolve(existing, &self.0).map_err(|why| io::Error::new(io::ErrorKind::PermissionDenied, why))?;
        real.extend(path.components().skip(existing.components().count()));
        Ok(real)
    }
}

/// The real path, by way of no link that an earlier guest could have planted.
pub(crate) fn resolve(path: &Path, writable: &[PathBuf]) -> Result<PathBuf, String> {
    let (mut real, mut rest, mut links) = (PathBuf::new(), path.to_owned(), 0);
    loop {
        let mut parts = rest.components();
        let Some(part) = parts.next() else { return Ok(real) };
        let mut after = parts.as_path().to_owned();
        if part == Component::ParentDir {
            _ = real.pop()
        } else {
            real.push(part)
        }
        match std::fs::read_link(&real) {
            Ok(_) if writable.iter().any(|folder| real.starts_with(folder)) => {
                return Err(format!(
                    "{real:?} is a link in a folder that guests can write. Name its target instead"
                ));
            }
            Ok(_) if links == MAX_LINKS => return Err("its links form a loop".into()),
            Ok(target) => {
                links += 1;
                real.pop();
                after = target.join(after);
            }
            Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => {}
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => {
                return Err(format!("{real:?} does not exist. Create it, or correct the path"));
            }
            Err(cause) => return Err(cause.to_string()),
        }
        rest = after;
    }
}
