//! Admission control. A command reserves its whole memory limit, and a sandbox the memory that it holds, so
//! neither a tenant's cap nor the host's is overcommitted. File descriptors are reserved in the same way.

mod capacity;
mod grant;
mod scheduler;

use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(super) use grant::Demand;
use grant::{Grant, GrantLink};
pub(super) use scheduler::{Load, Quota, Resources};
use scheduler::{Scheduler, Wakeup};
use stockade::Result;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::config::HostConfig;
use super::descriptors::DescriptorBudget;
use super::failure::{ApiResult, Failure};
use super::lock;

#[derive(Clone)]
pub(super) struct Admission {
    scheduler: Arc<Mutex<Scheduler>>,
    queue_timeout: Duration,
    /// The cap on long-lived sandboxes, across all tenants.
    pub max_sandboxes: u32,
    sandboxes: Arc<Semaphore>,
    /// Whether accounts need grants from a cluster.
    has_grants: bool,
}

/// One tenant's handle for reserving resources.
#[derive(Clone)]
pub(super) struct Account {
    admission: Admission,
    index: usize,
    link: Arc<GrantLink>,
}

/// A queued request, or once admitted its reservation. Dropping it withdraws the one or releases the other.
pub(super) struct Permit {
    account: Account,
    ticket: u64,
    need: Resources,
}

/// A request that is waiting for room.
pub(super) struct Queued(Permit, Wakeup);

impl Admission {
    pub fn new(host: &HostConfig) -> Result<Self> {
        let memory = host.max_memory.map_or_else(capacity::memory_for_guests, |size| Ok(size.0))?;
        let quota = Quota {
            commands: host.max_concurrent.get(),
            memory,
            descriptors: u64::MAX,
            queued: host.max_queued,
        };
        Ok(Self {
            scheduler: Arc::new(Mutex::new(Scheduler::new(quota))),
            queue_timeout: host.queue_timeout.0,
            max_sandboxes: u32::MAX,
            sandboxes: Arc::new(Semaphore::new(Semaphore::MAX_PERMITS)),
            has_grants: false,
        })
    }

    /// Adds the caps that follow from the limit on open files. Call it before any account is opened.
    pub fn with_descriptor_budget(self, budget: &DescriptorBudget) -> Self {
        let quota = Quota { descriptors: budget.work, ..self.host().1 };
        let max_sandboxes = budget.sandboxes.min(budget.host_sandboxes);
        Self {
            scheduler: Arc::new(Mutex::new(Scheduler::new(quota))),
            max_sandboxes,
            sandboxes: Arc::new(Semaphore::new(max_sandboxes as usize)),
            ..self
        }
    }

    /// For a node of a cluster. Call it before any account is opened.
    pub fn with_grants(self, has_grants: bool) -> Self {
        Self { has_grants, ..self }
    }

    pub fn open_account(&self) -> Account {
        let mut scheduler = lock(&self.scheduler);
        let index = scheduler.open_account();
        scheduler.accounts[index].grant = self.has_grants.then(Grant::default);
        Account { admission: self.clone(), index, link: scheduler.accounts[index].link.clone() }
    }

    /// What new work could get, after the requests that wait for it.
    pub fn room(&self) -> Resources {
        let scheduler = lock(&self.scheduler);
        let (Load { reserved, .. }, Quota { commands, memory, descriptors, .. }) = scheduler.host();
        Resources { commands, memory, descriptors }.minus(reserved).minus(scheduler.backlog())
    }

    /// The long-lived sandboxes, with those that are being made.
    pub fn sandboxes(&self) -> usize {
        (self.max_sandboxes as usize).saturating_sub(self.sandboxes.available_permits())
    }

    /// The largest share of the host's commands, memory or sandboxes that is taken. Requests that wait put it over 1.
    pub fn utilization(&self) -> f64 {
        let scheduler = lock(&self.scheduler);
        let (Load { reserved, .. }, quota) = scheduler.host();
        let used = reserved.plus(scheduler.backlog());
        let shares = [
            (used.commands.into(), quota.commands.into()),
            (used.memory, quota.memory),
            (self.sandboxes() as u64, self.max_sandboxes.into()),
        ];
        shares.map(|(used, cap): (u64, u64)| used as f64 / cap.max(1) as f64).into_iter().fold(0.0, f64::max)
    }

    pub fn host(&self) -> (Load, Quota) {
        lock(&self.scheduler).host()
    }

    /// Rejects every queued request.
    pub fn close(&self) {
        lock(&self.scheduler).close();
    }
}

impl Account {
    pub fn set_quota(&self, quota: Quota) {
        self.scheduler().set_quota(self.index, quota);
    }

    pub fn load(&self) -> Load {
        self.scheduler().load(self.index)
    }

    /// The most memory that one request could ever get.
    pub fn max_memory(&self) -> u64 {
        self.scheduler().max_memory(self.index)
    }

    pub fn max_descriptors(&self) -> u64 {
        self.scheduler().max_descriptors(self.index)
    }

    /// Waits while the host is full. Over the tenant's own caps it fails at once, unless the tenant has a
    /// queue.
    pub async fn admit(&self, need: Resources) -> ApiResult<Permit> {
        match self.request(need).map_err(Failure::for_lack_of_room)? {
            Ok(permit) => Ok(permit),
            Err(queued) => queued.wait().await.map_err(Failure::for_lack_of_room),
        }
    }

    /// The part of [`admit`](Self::admit) that does not wait.
    pub fn request(&self, need: Resources) -> ApiResult<Result<Permit, Queued>> {
        let need = self.clamped(need);
        let (ticket, wakeup) = self.scheduler().request(self.index, need)?;
        let permit = Permit { account: self.clone(), ticket, need };
        Ok(match wakeup {
            None => Ok(permit),
            Some(wakeup) => Err(Queued(permit, wakeup)),
        })
    }

    /// So that under a low limit on open files, a command with a network can still run, alone.
    fn clamped(&self, need: Resources) -> Resources {
        need.with_descriptors(need.descriptors.min(self.max_descriptors()))
    }

    /// Takes a slot under the host's cap on long-lived sandboxes. It never waits.
    pub fn admit_sandbox(&self) -> ApiResult<OwnedSemaphorePermit> {
        self.admission.sandboxes.clone().try_acquire_owned().map_err(|_| {
            let max = self.admission.max_sandboxes;
            Failure::over_quota(format!("the service is at its cap of {max} sandboxes"))
                .with_hint("Delete one, or try again")
        })
    }

    /// A permit for nothing, to be [set](Permit::set) to what is already in use.
    pub fn empty_permit(&self) -> Permit {
        Permit { account: self.clone(), ticket: 0, need: Resources::default() }
    }

    fn scheduler(&self) -> std::sync::MutexGuard<'_, Scheduler> {
        lock(&self.admission.scheduler)
    }
}

impl Queued {
    pub async fn wait(self) -> ApiResult<Permit> {
        let Self(permit, wakeup) = self;
        let queue_timeout = permit.account.admission.queue_timeout;
        match tokio::time::timeout(queue_timeout, wakeup).await {
            Ok(Ok(answer)) => answer.map(|()| permit).map_err(Failure::for_this_request),
            Ok(Err(_)) => Err(Failure::draining()),
            Err(_) => {
                Err(Failure::over_quota(format!("there was no room for this within {queue_timeout:?}"))
                    .with_hint(format!("Try again, or ask for less with {}", permit.need.limit_key())))
            }
        }
    }
}

impl Permit {
    pub fn resources(&self) -> Resources {
        self.need
    }

    pub fn covers(&self, need: Resources) -> bool {
        self.need.covers(self.account.clamped(need))
    }

    /// No cap is checked, so it may grow only by what is in use already.
    pub fn set(&mut self, need: Resources) {
        let old = std::mem::replace(&mut self.need, need);
        self.account.scheduler().replace(self.account.index, old, need);
    }

    /// Moves up to `amount` from another permit of the same account, whose total stays as it is.
    pub fn take_from(&mut self, other: &mut Self, amount: Resources) {
        let left = other.need.minus(amount);
        self.need = self.need.plus(other.need.minus(left));
        other.need = left;
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut scheduler = self.account.scheduler();
        if !scheduler.withdraw(self.account.index, self.ticket) {
            scheduler.replace(self.account.index, self.need, Resources::default());
        }
    }
}
