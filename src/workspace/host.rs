//! Paths that the caller names on the host, where a guest may have left a link.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::policy::resolve;
use crate::wire::{Access, NodeKind, Plan};

/// The real paths of the host folders that a sandbox can write.
#[derive(Debug, Clone, Default)]
pub(crate) struct Writable(Arc<[PathBuf]>);

impl Writable {
    pub fn of(plan: &Plan) -> Self {
        let sources = plan.nodes.iter().filter_map(|node| match &node.kind {
            NodeKind::Bind { source, access: Access::Write, .. } => Some(source.into()),
            _ => None,
        });
        Self(sources.collect())
    }

    /// The path with its links resolved, unless one is in such a folder. It need not exist. Open it
    /// with `Origin::REAL`, which refuses a link that has appeared since.
    pub fn real_path(&self, path: &Path) -> io::Result<PathBuf> {
        let path = std::path::absolute(path)?;
        let existing = path.ancestors().find(|part| part.symlink_metadata().is_ok()).unwrap_or(&path);
        let mut real =
            resolve(existing, &self.0).map_err(|why| io::Error::new(io::ErrorKind::PermissionDenied, why))?;
        real.extend(path.components().skip(existing.components().count()));
        Ok(real)
    }
}
