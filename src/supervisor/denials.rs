//! Refuses the system calls that a filter refers to the supervisor, and counts them.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use tokio::io::Interest;

use crate::egress::Visit;
use crate::jail::Listener;
use crate::policy::syscalls;
use crate::{Denial, DenialKind, Error};

/// A flood gets this many answers a millisecond, so that it waits and others do not.
const BURST: u64 = 16;
/// Refusals that are answered at full speed first.
const ALLOWANCE: u64 = 1024;

/// Counts by call number. The filter refers only numbers that it knows, which bounds the map.
#[derive(Debug, Default)]
pub(super) struct Denials(BTreeMap<i32, u64>);

impl Denials {
    /// Returns only if the listener fails, and the guest must then be killed.
    pub async fn serve(&mut self, listener: Option<Listener>) -> Error {
        if let Some(listener) = listener
            && let Err(cause) = self.refuse_all(listener).await
        {
            return Error::internal("answer a refused system call", cause);
        }
        std::future::pending().await
    }

    async fn refuse_all(&mut self, listener: Listener) -> io::Result<()> {
        let listener = crate::jail::watch(listener, Interest::READABLE)?;
        let mut total = 0_u64;
        while let Some(number) = listener.async_io(Interest::READABLE, Listener::refuse_next).await? {
            *self.0.entry(number).or_default() += 1;
            total += 1;
            if total.is_multiple_of(BURST) {
                if total > ALLOWANCE {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                } else {
                    tokio::task::yield_now().await;
                }
            }
        }
        Ok(())
    }

    /// The refused calls by name, then what the proxy refused.
    pub fn and_those_of(self, visit: Option<Visit<'_>>) -> Vec<Denial> {
        let denial = |(number, count)| Denial {
            kind: DenialKind::Syscall,
            name: syscalls::name(number),
            count,
            reason: None,
        };
        let mut list: Vec<_> = self.0.into_iter().map(denial).collect();
        list.sort_by(|a, b| a.name.cmp(&b.name));
        list.extend(visit.into_iter().flat_map(Visit::into_denials));
        list
    }
}
