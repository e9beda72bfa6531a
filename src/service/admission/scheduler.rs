//! Tracks what each tenant has reserved, and admits queued requests round-robin. The caller handles timeouts.

use std::collections::VecDeque;

use tokio::sync::oneshot;

use std::sync::Arc;

use super::grant::{Grant, GrantLink};
use crate::service::failure::{ApiResult, Failure};

/// Fires when a queued request is admitted or refused.
pub(super) type Wakeup = oneshot::Receiver<ApiResult<()>>;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Resources {
    /// 1 for a command, and 0 for a file call.
    pub commands: u32,
    pub memory: u64,
    pub descriptors: u64,
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Quota {
    pub commands: u32,
    pub memory: u64,
    pub descriptors: u64,
    pub queued: u32,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Load {
    pub reserved: Resources,
    pub queued: usize,
}

pub(super) struct Scheduler {
    quota: Quota,
    load: Load,
    pub accounts: Vec<TenantUsage>,
    /// The accounts with queued requests. The one that was served last is at the back.
    round_robin: VecDeque<usize>,
    pub last_ticket: u64,
    is_closed: bool,
}

#[derive(Default)]
pub(super) struct TenantUsage {
    pub quota: Quota,
    pub reserved: Resources,
    pub queue: VecDeque<Waiter>,
    /// Only in a cluster.
    pub grant: Option<Grant>,
    pub link: Arc<GrantLink>,
}

pub(super) struct Waiter {
    pub ticket: u64,
    pub need: Resources,
    /// It is within the tenant's caps as far as this node knows, so it takes no place in the tenant's queue yet.
    pub awaits_grant: bool,
    /// `None` once it has been refused.
    pub wake: Option<oneshot::Sender<ApiResult<()>>>,
}

impl Resources {
    pub fn command(memory: u64) -> Self {
        Self { commands: 1, memory, descriptors: 0 }
    }

    pub fn memory(memory: u64) -> Self {
        Self { commands: 0, memory, descriptors: 0 }
    }

    /// A file call that can add up to `growth` bytes to its sandbox's memory.
    pub fn file_call(growth: u64) -> Self {
        Self::memory(growth).with_descriptors(crate::service::descriptors::PER_FILE_CALL)
    }

    pub fn with_descriptors(self, descriptors: u64) -> Self {
        Self { descriptors, ..self }
    }

    /// The limit that a client can lower so that the request needs less.
    pub(super) fn limit_key(self) -> &'static str {
        if self.commands > 0 { "limits.memory" } else { "the sandbox's limits.disk" }
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            commands: self.commands + other.commands,
            memory: self.memory.saturating_add(other.memory),
            descriptors: self.descriptors + other.descriptors,
        }
    }

    /// Each resource stops at zero.
    pub fn minus(self, other: Self) -> Self {
        Self {
            commands: self.commands.saturating_sub(other.commands),
            memory: self.memory.saturating_sub(other.memory),
            descriptors: self.descriptors.saturating_sub(other.descriptors),
        }
    }

    pub fn max(self, other: Self) -> Self {
        self.plus(other.minus(self))
    }

    pub fn min(self, other: Self) -> Self {
        self.minus(self.minus(other))
    }

    pub fn covers(self, other: Self) -> bool {
        other.minus(self) == Self::default()
    }

    /// Whether `more` fits on top of this within `quota`. A resource that `more` does not use is not checked.
    pub(super) fn can_add(self, more: Self, quota: Quota) -> bool {
        let total = self.plus(more);
        (more.commands == 0 || total.commands <= quota.commands)
            && (more.memory == 0 || total.memory <= quota.memory)
            && (more.descriptors == 0 || total.descriptors <= quota.descriptors)
    }
}

impl Scheduler {
    pub fn new(quota: Quota) -> Self {
        Self {
            quota,
            load: Load::default(),
            accounts: Vec::new(),
            round_robin: VecDeque::new(),
            last_ticket: 0,
            is_closed: false,
        }
    }

    /// Accounts are never closed, so an index stays valid.
    pub fn open_account(&mut self) -> usize {
        self.accounts.push(TenantUsage::default());
        self.accounts.len() - 1
    }

    pub fn set_quota(&mut self, account: usize, quota: Quota) {
        self.accounts[account].quota = quota;
        self.admit_waiters();
    }

    pub fn host(&self) -> (Load, Quota) {
        (self.load, self.quota)
    }

    /// What the requests need that wait because the host is full.
    pub fn backlog(&self) -> Resources {
        let waiting = self
            .round_robin
            .iter()
            .flat_map(|account| &self.accounts[*account].queue)
            .map(|waiter| waiter.need);
        waiting
            .filter(|need| !self.load.reserved.can_add(*need, self.quota))
            .fold(Resources::default(), Resources::plus)
    }

    pub fn load(&self, account: usize) -> Load {
        Load { reserved: self.accounts[account].reserved, queued: self.accounts[account].queue.len() }
    }

    pub fn max_memory(&self, account: usize) -> u64 {
        // Once it is closed, no request is to blame for its size.
        if self.is_closed { u64::MAX } else { self.accounts[account].quota.memory.min(self.quota.memory) }
    }

    pub fn max_descriptors(&self, account: usize) -> u64 {
        self.accounts[account].quota.descriptors
    }

    /// Returns a ticket and, if the request is queued, a receiver that fires when it is admitted. The error
    /// names the cap that was hit.
    pub fn request(&mut self, account: usize, need: Resources) -> ApiResult<(u64, Option<Wakeup>)> {
        if self.is_closed {
            return Err(Failure::draining());
        }
        let usage = &self.accounts[account];
        let committed = usage.committed();
        let is_within_caps = committed.can_add(need, usage.quota);
        if !is_within_caps && usage.queued() >= usage.quota.queued as usize {
            return Err(usage.refusal(committed, need));
        }
        self.last_ticket += 1;
        if self.fits(account, need) {
            self.replace(account, Resources::default(), need);
            return Ok((self.last_ticket, None));
        }
        // Each tenant may queue one request even if the host's queue is full, so no tenant can shut out
        // another.
        let is_first = self.accounts[account].queue.is_empty() && self.quota.queued > 0;
        if self.load.queued >= self.quota.queued as usize && !is_first && !self.fits_host(account, need) {
            return Err(
                Failure::over_quota("the service is full, and so is its queue").with_hint("Try again")
            );
        }
        let (wake, wakeup) = oneshot::channel();
        let TenantUsage { queue, grant, link, .. } = &mut self.accounts[account];
        let awaits_grant = is_within_caps && grant.is_some();
        queue.push_back(Waiter { ticket: self.last_ticket, need, awaits_grant, wake: Some(wake) });
        link.wanted.notify_one();
        self.load.queued += 1;
        if queue.len() == 1 {
            self.round_robin.push_back(account);
        }
        Ok((self.last_ticket, Some(wakeup)))
    }

    /// False if the ticket is not waiting.
    pub fn withdraw(&mut self, account: usize, ticket: u64) -> bool {
        let position = self.accounts[account].queue.iter().position(|waiter| waiter.ticket == ticket);
        // The withdrawn request may have been blocking others.
        position.and_then(|position| self.dequeue(account, position)).map(|_| self.admit_waiters()).is_some()
    }

    /// Replaces one reservation with another, and admits the queued requests that then fit.
    pub fn replace(&mut self, account: usize, old: Resources, new: Resources) {
        self.update_reserved(account, old, new);
        if old.commands > new.commands || old.memory > new.memory || old.descriptors > new.descriptors {
            self.admit_waiters();
        }
    }

    pub fn close(&mut self) {
        (self.quota, self.is_closed) = (Quota::default(), true);
        self.accounts.iter_mut().flat_map(|usage| &mut usage.queue).for_each(|waiter| waiter.wake = None);
    }

    fn update_reserved(&mut self, account: usize, old: Resources, new: Resources) {
        for reserved in [&mut self.load.reserved, &mut self.accounts[account].reserved] {
            *reserved = reserved.minus(old).plus(new);
        }
        if let TenantUsage { grant: Some(grant), reserved, link, .. } = &mut self.accounts[account] {
            grant.peak = grant.peak.max(*reserved);
            // What a sandbox turns out to hold is not asked for first, and the other nodes have to learn of it.
            if new.memory > old.memory && reserved.memory > grant.granted.memory {
                link.wanted.notify_one();
            }
        }
    }

    fn fits(&self, account: usize, need: Resources) -> bool {
        let usage = &self.accounts[account];
        self.fits_host(account, need)
            && usage.grant.as_ref().is_none_or(|grant| usage.reserved.can_add(need, grant.as_quota()))
    }

    fn fits_host(&self, account: usize, need: Resources) -> bool {
        let usage = &self.accounts[account];
        usage.reserved.can_add(need, usage.quota)
            && self.load.reserved.can_add(need, self.quota)
            && (need.memory == 0 || !self.would_starve_another(account, usage.reserved.plus(need).memory))
    }

    /// Max-min fairness: a tenant may not grow to `memory` while another waits for host memory and would,
    /// once admitted, still hold less than that. Otherwise a stream of small requests could starve a large
    /// one.
    fn would_starve_another(&self, account: usize, memory: u64) -> bool {
        self.round_robin.iter().filter(|other| **other != account).map(|other| &self.accounts[*other]).any(
            |usage| {
                usage.queue.front().is_some_and(|Waiter { need, .. }| {
                    usage.reserved.can_add(*need, usage.quota)
                        && !self.load.reserved.can_add(Resources::memory(need.memory), self.quota)
                        && usage.reserved.plus(*need).memory < memory
                })
            },
        )
    }

    /// Admits one request from each account in turn. A request that does not fit is skipped, so that it
    /// causes no head-of-line blocking.
    pub fn admit_waiters(&mut self) {
        let next = |scheduler: &Self| {
            scheduler.round_robin.iter().find_map(|&account| {
                let mut queue = scheduler.accounts[account].queue.iter();
                Some((
                    account,
                    queue.position(|waiter| waiter.wake.is_some() && scheduler.fits(account, waiter.need))?,
                ))
            })
        };
        while let Some((account, position)) = next(self)
            && let Some(waiter) = self.dequeue(account, position)
        {
            if let Some(index) = self.round_robin.iter().position(|other| *other == account) {
                self.round_robin.remove(index);
                self.round_robin.push_back(account);
            }
            self.update_reserved(account, Resources::default(), waiter.need);
            // If the waiter has just timed out, dropping its permit releases this reservation.
            let _ = waiter.wake.map(|wake| wake.send(Ok(())));
        }
    }

    fn dequeue(&mut self, account: usize, position: usize) -> Option<Waiter> {
        let waiter = self.accounts[account].queue.remove(position)?;
        self.load.queued -= 1;
        if self.accounts[account].queue.is_empty() {
            self.round_robin.retain(|other| *other != account);
        }
        Some(waiter)
    }
}

pub(super) fn at_command_cap(quota: Quota) -> Failure {
    Failure::over_quota(format!("you are at your cap of {} commands at once", quota.commands))
        .with_hint("Wait for one to end")
}

pub(super) fn memory_hint(need: Resources) -> String {
    format!(
        "Wait, delete a sandbox, end a process, a shell or an interpreter, or ask for less with {}",
        need.limit_key()
    )
}

impl TenantUsage {
    /// With the requests that wait.
    pub fn committed(&self) -> Resources {
        self.queue
            .iter()
            .filter(|waiter| waiter.wake.is_some())
            .fold(self.reserved, |sum, waiter| sum.plus(waiter.need))
    }

    /// What counts against `quota.queued`.
    pub fn queued(&self) -> usize {
        self.queue.iter().filter(|waiter| !waiter.awaits_grant).count()
    }

    fn refusal(&self, committed: Resources, need: Resources) -> Failure {
        if !committed.can_add(Resources::command(0), self.quota) && need.commands > 0 {
            return at_command_cap(self.quota);
        }
        if !committed.can_add(Resources::default().with_descriptors(need.descriptors), self.quota) {
            let why = "your commands, processes, port connections and file calls have your share of the service's open files";
            return Failure::over_quota(why).with_hint("Wait for one to end");
        }
        let hint = memory_hint(need);
        let [need, committed, cap] =
            [need.memory, committed.memory, self.quota.memory].map(|bytes| bytes.div_ceil(1 << 20));
        Failure::over_quota(format!(
            "this needs {need} MiB of memory, and your sandboxes and all that runs for you have {committed} of \
             your {cap} MiB"
        ))
        .with_hint(hint)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LARGE: Quota = Quota { commands: 100, memory: 100, descriptors: 100, queued: 100 };

    fn scheduler(host: Quota, tenants: [Quota; 2]) -> Scheduler {
        let mut scheduler = Scheduler::new(host);
        for quota in tenants {
            let account = scheduler.open_account();
            scheduler.set_quota(account, quota);
        }
        scheduler
    }

    #[test]
    fn a_request_after_the_close_is_told_to_try_again_whatever_its_size() {
        let mut scheduler = scheduler(LARGE, [LARGE; 2]);
        scheduler.close();
        assert!(scheduler.max_memory(0) >= LARGE.memory);
        assert_eq!(scheduler.request(0, Resources::command(1)).unwrap_err().status(), 503);
    }

    #[test]
    fn a_long_queue_does_not_delay_another_tenants_turn() {
        let mut scheduler = scheduler(Quota { commands: 1, ..LARGE }, [LARGE; 2]);
        let one = Resources::command(1);
        assert!(scheduler.request(0, one).unwrap().1.is_none());
        let mut waiting = Vec::from(
            [0, 0, 0, 0, 1, 1].map(|tenant| (tenant, scheduler.request(tenant, one).unwrap().1.unwrap())),
        );
        let mut order = vec![0];
        while !waiting.is_empty() {
            scheduler.replace(*order.last().unwrap(), one, Resources::default());
            let woken = waiting.iter_mut().position(|(_, wakeup)| wakeup.try_recv().is_ok()).unwrap();
            order.push(waiting.remove(woken).0);
        }
        assert_eq!(order, [0, 0, 1, 0, 1, 0, 0]);
        assert_eq!(scheduler.host().0, Load { reserved: one, queued: 0 });
    }

    #[test]
    fn a_tenant_waits_past_its_own_caps_only_as_far_as_its_queue_goes() {
        let mut scheduler = scheduler(
            LARGE,
            [
                Quota { commands: 1, memory: 10, queued: 0, ..LARGE },
                Quota { commands: 1, memory: 10, queued: 1, ..LARGE },
            ],
        );
        assert!(scheduler.request(0, Resources::command(6)).unwrap().1.is_none());
        assert!(scheduler.request(0, Resources::command(1)).unwrap_err().message.contains("1 commands"));
        assert!(scheduler.request(0, Resources::memory(5)).unwrap_err().message.contains("memory"));
        assert!(scheduler.request(0, Resources::memory(4)).unwrap().1.is_none());
        let answers = [(); 3]
            .map(|()| scheduler.request(1, Resources::command(1)).map(|(_, wakeup)| wakeup.is_some()).ok());
        assert_eq!(answers, [Some(false), Some(true), None]);
    }

    #[test]
    fn the_hosts_memory_is_never_promised_twice_and_its_queue_is_bounded() {
        let mut scheduler = scheduler(Quota { memory: 10, queued: 1, ..LARGE }, [LARGE; 2]);
        assert!(scheduler.request(0, Resources::command(6)).unwrap().1.is_none());
        let (ticket, wakeup) = scheduler.request(1, Resources::command(5)).unwrap();
        assert!(wakeup.is_some());
        assert!(scheduler.request(1, Resources::command(5)).unwrap_err().message.contains("queue"));
        assert!(scheduler.request(1, Resources::command(4)).unwrap().1.is_none());
        assert!(scheduler.withdraw(1, ticket) && !scheduler.withdraw(1, ticket));
        assert_eq!(
            scheduler.host().0,
            Load { reserved: Resources { commands: 2, memory: 10, descriptors: 0 }, queued: 0 }
        );
    }

    #[test]
    fn a_full_queue_still_takes_each_tenants_first_request() {
        let mut scheduler = scheduler(Quota { commands: 1, queued: 2, ..LARGE }, [LARGE; 2]);
        let answers =
            [0, 0, 0, 0, 1, 1].map(|tenant| scheduler.request(tenant, Resources::command(1)).is_ok());
        assert_eq!(answers, [true, true, true, false, true, false]);
    }

    #[test]
    fn a_tenant_that_has_more_does_not_pass_one_that_waits_for_memory() {
        let mut scheduler = scheduler(Quota { memory: 10, ..LARGE }, [LARGE; 2]);
        let small = Resources::command(1);
        (0..8).for_each(|_| drop(scheduler.request(0, small).unwrap()));
        let mut large = scheduler.request(1, Resources::command(4)).unwrap().1.unwrap();
        for _ in 0..2 {
            assert!(scheduler.request(0, small).unwrap().1.is_some());
            scheduler.replace(0, small, Resources::default());
        }
        assert_eq!((large.try_recv().unwrap().is_ok(), scheduler.load(0).reserved.memory), (true, 6));
    }
}
