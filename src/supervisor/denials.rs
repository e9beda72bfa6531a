//! Answers the system calls that a filter refers to the supervisor. Most are refused, and named in the result. A
//! metered one goes on, and the launcher is told of the kernel memory that it may take.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::time::Duration;

use tokio::io::Interest;

use super::Sandbox;
use crate::egress::ProxyGuard;
use crate::jail::SeccompListener;
use crate::policy::syscalls::{self, Meter};
use crate::wire::{Instruction, MeteredCalls, SandboxControl};
use crate::{Denial, DenialKind, Error};

/// A guest that floods gets this many answers a millisecond, so that it cannot delay other sandboxes.
const BURST: u64 = 16;
/// Refusals that are answered at full speed first.
const UNTHROTTLED_REFUSALS: u64 = 1024;
/// A refusal counts as this many metered calls, which honest programs make in bulk.
const REFUSAL_COST: u64 = 8;
/// Calls are reported to the launcher in batches of this size, each as soon as its first call is made.
const LOCK_BATCH: u64 = 256;
const CORK_BATCH: u64 = 16;
/// Once this many thread ids are remembered, each wide poll counts as another thread's.
const MAX_POLLERS: usize = 4096;

#[derive(Debug, Default)]
pub(super) struct Denials {
    /// Counts by call number. The filter refers only numbers that it knows, which bounds the map.
    refused: BTreeMap<i32, u64>,
    metered: MeteredCalls,
    pollers: HashSet<u32>,
    /// How much of that the launcher knows.
    reported: MeteredCalls,
}

impl Denials {
    /// Returns only if the listener fails, and the guest must then be killed.
    pub async fn serve(&mut self, listener: Option<&SeccompListener>, sandbox: &Sandbox) -> Error {
        if let Some(listener) = listener
            && let Err(cause) = self.answer_all(listener, sandbox).await
        {
            return Error::internal("answer a refused system call", cause);
        }
        std::future::pending().await
    }

    async fn answer_all(&mut self, listener: &SeccompListener, sandbox: &Sandbox) -> io::Result<()> {
        let listener = crate::jail::register_fd(listener.try_clone()?, Interest::READABLE)?;
        let filter = &sandbox.plan().guest_filter;
        let (mut total, mut burst) = (0, 0);
        loop {
            self.report(sandbox).await;
            let answer =
                |listener: &SeccompListener| listener.respond_to_next(|call| self.count(filter, call));
            let Some(went_on) = listener.async_io(Interest::READABLE, answer).await? else { return Ok(()) };
            let cost = if went_on { 1 } else { REFUSAL_COST };
            (total, burst) = (total + cost, burst + cost);
            if burst >= BURST * REFUSAL_COST {
                burst = 0;
                if total > UNTHROTTLED_REFUSALS * REFUSAL_COST {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                } else {
                    tokio::task::yield_now().await;
                }
            }
        }
    }

    /// Returns whether the call may go on.
    fn count(&mut self, filter: &[Instruction], call: &libc::seccomp_notif) -> bool {
        let meter = syscalls::meter(filter, &call.data);
        match meter {
            Some(Meter::Lock) => self.metered.locks += 1,
            Some(Meter::Cork) => self.metered.corks += 1,
            Some(Meter::Buffer) => self.metered.has_set_buffer = true,
            Some(Meter::Poll { width }) => {
                self.metered.poll_width = self.metered.poll_width.max(width);
                self.metered.pollers +=
                    u64::from(self.pollers.len() == MAX_POLLERS || self.pollers.insert(call.pid));
            }
            None => *self.refused.entry(call.data.nr).or_default() += 1,
        }
        meter.is_some()
    }

    async fn report(&mut self, sandbox: &Sandbox) {
        let MeteredCalls { locks, corks, pollers, .. } = self.metered;
        let (locks, corks) = (locks.next_multiple_of(LOCK_BATCH), corks.next_multiple_of(CORK_BATCH));
        let due = MeteredCalls { locks, corks, ..self.metered };
        if due != self.reported {
            let increase = MeteredCalls {
                locks: locks - self.reported.locks,
                corks: corks - self.reported.corks,
                pollers: pollers - self.reported.pollers,
                ..due
            };
            // It fails only once the sandbox has stopped.
            let _ = sandbox.send(&SandboxControl::Metered(increase), &[]).await;
            self.reported = due;
        }
    }

    /// The refused calls by name, then what the proxy refused.
    pub fn take_list(&mut self, proxy_guard: Option<ProxyGuard>) -> Vec<Denial> {
        let denial = |(number, count)| Denial {
            kind: DenialKind::Syscall,
            name: syscalls::name(number),
            count,
            reason: None,
        };
        let mut list: Vec<_> = std::mem::take(&mut self.refused).into_iter().map(denial).collect();
        list.sort_by(|a, b| a.name.cmp(&b.name));
        list.extend(proxy_guard.into_iter().flat_map(ProxyGuard::into_denials));
        list
    }
}
