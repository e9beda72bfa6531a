//! The limits on what an archive holds. Both directions use them, so a save passes what a resume does.

use super::footprint::page_size;
use crate::fs::over_disk_limit;
use crate::worker::archive::Budget;
use crate::{Error, Result};

const MAX_NAMES: usize = 1_000_000;

pub(super) struct ArchiveBudget {
    limit: u64,
    /// A tmpfs rounds its size up to whole pages.
    most: u64,
    bytes: u64,
    names: usize,
}

impl ArchiveBudget {
    pub fn new(limit: u64) -> Self {
        Self { limit, most: limit.checked_next_multiple_of(page_size()).unwrap_or(limit), bytes: 0, names: 0 }
    }
}

impl Budget for ArchiveBudget {
    fn spend_extent(&mut self, length: u64) -> Result<()> {
        self.bytes = self.bytes.saturating_add(length);
        if self.bytes > self.most {
            let limit = self.limit;
            return Err(over_disk_limit(format!("the files exceed the disk limit of {limit} bytes")));
        }
        Ok(())
    }

    fn spend_name(&mut self) -> Result<()> {
        self.names += 1;
        if self.names > MAX_NAMES {
            return Err(Error::too_large(format!("there are more than {MAX_NAMES} files and folders"))
                .with_hint("Remove some, or pack them into one"));
        }
        Ok(())
    }
}
