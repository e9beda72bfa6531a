//! Calls whose cost in kernel memory nothing in `/proc` shows, so init counts them as they are made.

use std::collections::HashSet;

use crate::policy::syscalls::Meter;

/// While a thread waits in `poll`, the kernel holds a copy of each entry, and up to two places in wait queues for it.
const POLL_ENTRY_BYTES: u64 = 136;
/// Once this many thread ids are remembered, each wide poll counts as another thread's.
const MAX_POLLERS: usize = 4096;

#[derive(Default)]
pub(super) struct MeteredCalls {
    /// Since the last scan: those that take or release an open file description lock, those that send with
    /// `MSG_MORE`, and whether one has set `SO_RCVBUF`.
    pub locks: u64,
    pub corks: u64,
    pub has_set_buffer: bool,
    /// The threads that have called `poll` or `select` on over a thousand descriptors, and the most in one call.
    pollers: u64,
    poller_ids: HashSet<u32>,
    poll_width: u32,
}

impl MeteredCalls {
    pub fn count(&mut self, meter: Meter, thread: u32) {
        match meter {
            Meter::Lock => self.locks += 1,
            Meter::Cork => self.corks += 1,
            Meter::Buffer => self.has_set_buffer = true,
            Meter::Poll { width } => {
                self.poll_width = self.poll_width.max(width);
                self.pollers +=
                    u64::from(self.poller_ids.len() == MAX_POLLERS || self.poller_ids.insert(thread));
            }
        }
    }

    pub fn forget_pollers(&mut self) {
        (self.pollers, self.poll_width, self.poller_ids) = Default::default();
    }

    /// The most that wide polls can hold, in a guest with this many threads.
    pub fn poll_bytes(&self, tasks: u64) -> u64 {
        tasks.min(self.pollers).saturating_mul(u64::from(self.poll_width) * POLL_ENTRY_BYTES)
    }
}
