//! The page tables that init makes for a guest, by reading or writing its memory in an emulated call.
//!
//! The kernel charges them to init, and a guest can name an address that needs new ones in each call. They cannot be told
//! from the guest's own, so the estimate is the smaller of two bounds: by the calls, and by all of its page tables.

use std::fs;
use std::io;

use super::table_number;
use crate::worker::init::sigstop::numeric_entries;

/// A call has up to three buffers, each of which can lie across two branches of four levels of tables.
const PAGES_PER_CALL: u64 = 24;

#[derive(Default)]
pub(super) struct PageTableMeter {
    bytes: u64,
}

impl PageTableMeter {
    pub fn count_call(&mut self) {
        self.bytes += PAGES_PER_CALL * super::page_size();
    }

    /// Looks at the processes only once the calls could have taken a part of `allowance`.
    pub fn measure(&mut self, allowance: u64) -> io::Result<u64> {
        if self.bytes > allowance / 8 {
            self.bytes = self.bytes.min(numeric_entries(".".as_ref())?.filter_map(page_tables).sum());
        }
        Ok(self.bytes)
    }
}

/// The first thread may have exited.
fn page_tables(pid: i32) -> Option<u64> {
    numeric_entries(format!("{pid}/task").as_ref()).ok()?.find_map(|thread| {
        let status = fs::read(format!("{pid}/task/{thread}/status")).ok()?;
        Some(table_number(&String::from_utf8_lossy(&status), "VmPTE:", 0).ok()? << 10)
    })
}
