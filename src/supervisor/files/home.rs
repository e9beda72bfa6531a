//! Writing what a guest's own installs need in its home folder.

use std::sync::Arc;

use super::seed::SeedItem;
use crate::language::home::HomeEntry;
use crate::wire::files::{EntryKind, StreamEntry};
use crate::{Result, Sandbox};

impl Sandbox {
    /// It starts no worker unless the policy has writable installs.
    pub(in crate::supervisor) async fn with_home(self) -> Result<Self> {
        let mut items = Vec::new();
        for (path, entry) in &self.environment().home {
            let bare = |kind| SeedItem::InMemory(StreamEntry { path: path.into(), kind }, Arc::default());
            items.push(match entry {
                HomeEntry::Folder => bare(EntryKind::Folder),
                HomeEntry::Link(target) => bare(EntryKind::Link(target.into())),
                HomeEntry::File { text, executable } => {
                    SeedItem::file(self.workspace(), path, Arc::new(text.clone().into()), *executable)?
                }
            });
        }
        if !items.is_empty() {
            self.put(items).await?;
        }
        Ok(self)
    }
}
