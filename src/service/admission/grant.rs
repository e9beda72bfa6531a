//! The scheduler's side of a cluster, where a tenant's caps are shared between nodes.
//!
//! A request also has to fit the tenant's grant on this node. One that does not is queued, while `cluster/grants.rs`
//! asks for more.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use tokio::sync::Notify;

use super::Account;
use super::scheduler::{Quota, Resources};
use crate::service::failure::Failure;

/// Only commands and memory count.
#[derive(Default)]
pub(super) struct Grant {
    pub granted: Resources,
    /// The most that was reserved since the last trim.
    pub peak: Resources,
}

/// Between a tenant's requests and the task that keeps its grant.
#[derive(Default)]
pub(crate) struct GrantLink {
    pub wanted: Notify,
    is_started: AtomicBool,
    is_active: AtomicBool,
    /// How many nodes serve the tenant now.
    nodes: AtomicU32,
}

/// What a tenant has and needs on this node at one moment.
#[derive(Clone, Copy)]
pub(crate) struct Demand {
    pub granted: Resources,
    pub reserved: Resources,
    /// With the requests that wait, up to the tenant's caps.
    pub wanted: Resources,
    /// Some are in the tenant's queue, since the whole cluster had no room for them.
    pub has_queue: bool,
    last_ticket: u64,
}

impl GrantLink {
    /// True only the first time.
    pub fn start(&self) -> bool {
        !self.is_started.swap(true, Ordering::Relaxed)
    }

    pub fn note_request(&self) {
        if !self.is_active.swap(true, Ordering::Relaxed) {
            self.wanted.notify_one();
        }
    }

    /// Whether there was a request since the last call.
    pub fn take_activity(&self) -> bool {
        self.is_active.swap(false, Ordering::Relaxed)
    }

    /// A rate is divided by this.
    pub fn nodes(&self) -> u32 {
        self.nodes.load(Ordering::Relaxed).max(1)
    }

    pub fn set_nodes(&self, nodes: u64) {
        self.nodes.store(nodes.try_into().unwrap_or(u32::MAX), Ordering::Relaxed);
    }
}

impl Grant {
    pub fn as_quota(&self) -> Quota {
        Quota {
            commands: self.granted.commands,
            memory: self.granted.memory,
            descriptors: u64::MAX,
            queued: 0,
        }
    }
}

impl Account {
    pub fn index(&self) -> usize {
        self.index
    }

    pub fn needs_grants(&self) -> bool {
        self.admission.has_grants
    }

    pub fn grant_link(&self) -> &GrantLink {
        &self.link
    }

    pub fn demand(&self) -> Demand {
        let scheduler = self.scheduler();
        let usage = &scheduler.accounts[self.index];
        let (all, reserved) = (usage.committed(), usage.reserved.with_descriptors(0));
        let capped = Resources {
            commands: all.commands.min(usage.quota.commands),
            memory: all.memory.min(usage.quota.memory),
            descriptors: 0,
        };
        Demand {
            granted: usage.grant.as_ref().map(|grant| grant.granted).unwrap_or_default(),
            wanted: capped.max(reserved),
            has_queue: usage.queued() > 0,
            last_ticket: scheduler.last_ticket,
            reserved,
        }
    }

    pub fn set_grant(&self, granted: Resources) {
        let mut scheduler = self.scheduler();
        scheduler.accounts[self.index].grant.get_or_insert_default().granted = granted;
        scheduler.admit_waiters();
    }

    /// Lowers the grant to the most that was used since the last call. Returns what the database has to keep.
    pub fn trim_grant_to_peak(&self) -> Resources {
        let usage = &mut self.scheduler().accounts[self.index];
        let (reserved, committed) = (usage.reserved.with_descriptors(0), usage.committed());
        let grant = usage.grant.get_or_insert_default();
        grant.granted = grant.granted.min(std::mem::replace(&mut grant.peak, reserved).max(committed));
        grant.granted.max(reserved)
    }

    /// Lowers the grant to what is in use now, and to `max_commands`. Returns what the database has to keep.
    pub fn trim_grant_to_use(&self, max_commands: Option<u32>) -> Resources {
        let usage = &mut self.scheduler().accounts[self.index];
        let reserved = usage.reserved.with_descriptors(0);
        let commands = reserved.commands.min(max_commands.unwrap_or(u32::MAX));
        let grant = usage.grant.get_or_insert_default();
        grant.granted = grant.granted.min(Resources { commands, ..reserved });
        reserved
    }

    /// For the requests of `demand` that the cluster has no room for. They join the tenant's queue as far as that goes,
    /// and the rest are refused. With a `fault`, it is their answer.
    pub fn refuse_beyond_grant(&self, demand: Demand, fault: Option<Failure>) {
        let mut scheduler = self.scheduler();
        let usage = &mut scheduler.accounts[self.index];
        let (mut committed, mut queued) = (usage.reserved, usage.queued());
        let granted = usage.grant.get_or_insert_default().as_quota();
        for waiter in usage
            .queue
            .iter_mut()
            .filter(|waiter| waiter.ticket <= demand.last_ticket && waiter.wake.is_some())
        {
            // One that the grant covers waits only for room on this host.
            if committed.can_add(waiter.need, granted) {
                committed = committed.plus(waiter.need);
            } else if waiter.awaits_grant && fault.is_none() && queued < usage.quota.queued as usize {
                (waiter.awaits_grant, queued) = (false, queued + 1);
            } else if waiter.awaits_grant {
                let is_for_slot = waiter.need.commands > 0 && committed.commands >= granted.commands;
                let refusal =
                    fault.clone().unwrap_or_else(|| over_cluster_cap(usage.quota, is_for_slot, waiter.need));
                let _ = waiter.wake.take().map(|wake| wake.send(Err(refusal)));
            }
        }
    }
}

fn over_cluster_cap(quota: Quota, is_for_slot: bool, need: Resources) -> Failure {
    if is_for_slot {
        return super::scheduler::at_command_cap(quota);
    }
    let [memory, cap] = [need.memory, quota.memory].map(|bytes| bytes.div_ceil(1 << 20));
    let why = format!(
        "this needs {memory} MiB of memory, and your work on all nodes leaves less of your {cap} MiB"
    );
    Failure::over_quota(why).with_hint(super::scheduler::memory_hint(need))
}
