//! Who may start work now. A command reserves its whole memory limit and a sandbox what it holds, so
//! neither a tenant's cap nor the host's is ever promised twice. Descriptors are reserved in the same way.

mod capacity;
mod ledger;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ledger::Ledger;
pub(super) use ledger::{Caps, Load, Need};
use stockade::Result;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::config::Host;
use super::descriptors::Budget;
use super::failure::{Failure, Reply};
use super::lock;

#[derive(Clone)]
pub(super) struct Admission {
    ledger: Arc<Mutex<Ledger>>,
    queue_timeout: Duration,
    /// Long-lived ones, of all tenants.
    pub max_sandboxes: u32,
    sandboxes: Arc<Semaphore>,
}

/// One tenant's dealings with the admission.
#[derive(Clone)]
pub(super) struct Account {
    admission: Admission,
    index: usize,
}

/// A place in the queue, and then what was reserved. Dropping it gives back either.
pub(super) struct Permit {
    account: Account,
    ticket: u64,
    need: Need,
}

impl Admission {
    pub fn new(host: &Host) -> Result<Self> {
        let memory = host.max_memory.map_or_else(capacity::memory_for_guests, |size| Ok(size.0))?;
        let caps = Caps {
            commands: host.max_concurrent.get(),
            memory,
            descriptors: u64::MAX,
            queued: host.max_queued,
        };
        Ok(Self {
            ledger: Arc::new(Mutex::new(Ledger::new(caps))),
            queue_timeout: host.queue_timeout.0,
            max_sandboxes: u32::MAX,
            sandboxes: Arc::new(Semaphore::new(Semaphore::MAX_PERMITS)),
        })
    }

    /// The same, held to the limit on open files. It has no account yet.
    pub fn within(self, budget: &Budget) -> Self {
        let caps = Caps { descriptors: budget.work, ..self.host().1 };
        Self {
            ledger: Arc::new(Mutex::new(Ledger::new(caps))),
            max_sandboxes: budget.sandboxes,
            sandboxes: Arc::new(Semaphore::new(budget.sandboxes as usize)),
            ..self
        }
    }

    pub fn open_account(&self) -> Account {
        Account { admission: self.clone(), index: lock(&self.ledger).open_account() }
    }

    pub fn host(&self) -> (Load, Caps) {
        lock(&self.ledger).host()
    }

    /// Turns away all that waits.
    pub fn close(&self) {
        lock(&self.ledger).close();
    }
}

impl Account {
    pub fn set_caps(&self, caps: Caps) {
        self.ledger().set_caps(self.index, caps);
    }

    pub fn load(&self) -> Load {
        self.ledger().load(self.index)
    }

    /// The most memory that one request could ever get.
    pub fn most_memory(&self) -> u64 {
        self.ledger().most_memory(self.index)
    }

    /// Over the tenant's own caps this fails at once. It waits only while the host is full.
    pub async fn admit(&self, need: Need) -> Reply<Permit> {
        // A low limit on open files lets a command with a network run alone, and does not rule it out.
        let need = need.with_descriptors(need.descriptors.min(self.ledger().most_descriptors(self.index)));
        let (ticket, turn) = self.ledger().ask(self.index, need).map_err(Failure::over_quota)?;
        let permit = Permit { account: self.clone(), ticket, need };
        let Some(turn) = turn else { return Ok(permit) };
        match tokio::time::timeout(self.admission.queue_timeout, turn).await {
            Ok(Ok(())) => Ok(permit),
            Ok(Err(_)) => Err(Failure::draining()),
            Err(_) => Err(Failure::over_quota(format!(
                "there was no room for this within {:?}. Try again, or ask for less with {}",
                self.admission.queue_timeout,
                need.limit()
            ))),
        }
    }

    /// A place for a long-lived sandbox under the host's cap. There is no queue for one.
    pub fn admit_sandbox(&self) -> Reply<OwnedSemaphorePermit> {
        self.admission.sandboxes.clone().try_acquire_owned().map_err(|_| {
            let most = self.admission.max_sandboxes;
            Failure::over_quota(format!(
                "the service is at its cap of {most} sandboxes. Delete one, or try again"
            ))
        })
    }

    /// A permit for memory that is in use already, to be [resized](Permit::resize).
    pub fn holding(&self) -> Permit {
        Permit { account: self.clone(), ticket: 0, need: Need::default() }
    }

    fn ledger(&self) -> std::sync::MutexGuard<'_, Ledger> {
        lock(&self.admission.ledger)
    }
}

impl Permit {
    pub fn resize(&mut self, memory: u64) {
        let old = std::mem::replace(&mut self.need.memory, memory);
        self.account.ledger().exchange(self.account.index, Need::memory(old), Need::memory(memory));
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut ledger = self.account.ledger();
        if !ledger.withdraw(self.account.index, self.ticket) {
            ledger.exchange(self.account.index, self.need, Need::default());
        }
    }
}
