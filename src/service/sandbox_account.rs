//! What one long-lived sandbox has reserved of its tenant's memory and descriptors.
//!
//! All work in a sandbox claims its limit here. The tenant pays for the sum of the claims and of what the sandbox
//! holds, but only up to the limit of the sandbox's own cgroup, and only once for the sandbox's proxy.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use stockade::{Policy, Sandbox};

use super::admission::{Account, Permit, Resources};
use super::failure::ApiResult;
use super::{descriptors, lock};

/// Held memory is rounded down to this, so that an empty sandbox counts as zero and a cap of 1GiB fits two
/// commands of 512MiB.
const MEMORY_GRANULARITY: u64 = 1 << 20;
/// A claim that takes longer is in a queue, and others need not wait for it.
const GRANT_TIME: Duration = Duration::from_millis(500);

pub(super) struct SandboxAccount {
    pub sandbox: Sandbox,
    tenant: Account,
    memory_limit: u64,
    proxy_descriptors: u64,
    /// Keeps an older measurement from replacing a newer one.
    measuring: tokio::sync::Mutex<()>,
    claiming: tokio::sync::Mutex<()>,
    balance: Mutex<Balance>,
}

struct Balance {
    held: u64,
    claimed: Demand,
    /// Pays for `held` and `claimed`.
    permit: Permit,
    is_closed: bool,
}

#[derive(Clone, Copy, Default)]
struct Demand {
    memory: u64,
    /// Those that can use the proxy.
    commands: u32,
}

/// One piece of work's part of the account. Dropping it releases that, without measuring what the work left.
pub(super) struct Claim {
    pub account: Arc<SandboxAccount>,
    demand: Demand,
    /// What no other work shares: a slot under `max_concurrent`, and its own descriptors.
    own: Permit,
}

impl SandboxAccount {
    pub fn new(tenant: &Account, sandbox: Sandbox, policy: &Policy) -> Arc<Self> {
        let for_command = descriptors::for_command(policy).min(tenant.max_descriptors());
        let permit = tenant.empty_permit();
        Arc::new(Self {
            sandbox,
            tenant: tenant.clone(),
            memory_limit: policy.sandbox_memory(),
            proxy_descriptors: for_command.saturating_sub(descriptors::PER_COMMAND),
            measuring: tokio::sync::Mutex::default(),
            claiming: tokio::sync::Mutex::default(),
            balance: Mutex::new(Balance { held: 0, claimed: Demand::default(), permit, is_closed: false }),
        })
    }

    /// As [`Account::admit`], but asks only for what the sandbox does not have yet.
    pub async fn claim(self: &Arc<Self>, need: Resources) -> ApiResult<Claim> {
        let demand = Demand { memory: need.memory, commands: need.commands };
        // While one claim waits for a grant, another would ask for the same memory a second time.
        let _turn = match self.tenant.needs_grants() {
            true => tokio::time::timeout(GRANT_TIME, self.claiming.lock()).await.ok(),
            false => None,
        };
        let mut admitted: Option<Permit> = None;
        loop {
            let queued = {
                let mut balance = lock(&self.balance);
                let more =
                    self.cost(&balance, balance.claimed.plus(demand)).minus(balance.permit.resources());
                let total = Resources { memory: 0, ..need }.plus(more);
                // Other work may have ended during the wait, and taken with it what this was going to share.
                let enough = admitted.take().filter(|permit| permit.covers(total));
                let answer = match enough {
                    Some(permit) => Ok(permit),
                    None => self.tenant.request(total)?,
                };
                match answer {
                    Ok(mut own) => {
                        balance.permit.take_from(&mut own, more);
                        own.set(Resources { memory: 0, ..need });
                        balance.claimed = balance.claimed.plus(demand);
                        return Ok(Claim { account: self.clone(), demand, own });
                    }
                    Err(queued) => queued,
                }
            };
            admitted = Some(queued.wait().await?);
        }
    }

    /// Brings the account up to date with what the sandbox holds.
    pub async fn measure(&self) {
        let _measuring = self.measuring.lock().await;
        if let Ok(Some(bytes)) = self.sandbox.memory_held().await {
            self.update(|balance| balance.held = bytes / MEMORY_GRANULARITY * MEMORY_GRANULARITY);
        }
    }

    /// For a sandbox that has stopped, and so uses nothing whatever claims are left.
    pub fn close(&self) {
        self.update(|balance| balance.is_closed = true);
    }

    fn update(&self, change: impl FnOnce(&mut Balance)) {
        let mut balance = lock(&self.balance);
        change(&mut balance);
        let cost = self.cost(&balance, balance.claimed);
        balance.permit.set(cost);
    }

    fn cost(&self, balance: &Balance, claimed: Demand) -> Resources {
        if balance.is_closed {
            return Resources::default();
        }
        let memory = balance.held.saturating_add(claimed.memory).min(self.memory_limit).max(balance.held);
        Resources::memory(memory).with_descriptors(if claimed.commands > 0 {
            self.proxy_descriptors
        } else {
            0
        })
    }
}

impl Demand {
    fn plus(self, other: Self) -> Self {
        Self { memory: self.memory + other.memory, commands: self.commands + other.commands }
    }
}

impl Claim {
    /// Moves its slot under `max_concurrent` to a claim of its own, for work that outlasts its request.
    pub fn take_slot(&mut self) -> Self {
        let mut own = self.account.tenant.empty_permit();
        own.take_from(&mut self.own, Resources::command(0));
        Self { account: self.account.clone(), demand: Demand::default(), own }
    }

    /// The same again, for work that is running already and so cannot be refused.
    pub fn duplicate(&self) -> Self {
        let mut own = self.account.tenant.empty_permit();
        own.set(self.own.resources());
        self.account.update(|balance| balance.claimed = balance.claimed.plus(self.demand));
        Self { account: self.account.clone(), demand: self.demand, own }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.account.update(|balance| {
            balance.claimed.memory -= self.demand.memory;
            balance.claimed.commands -= self.demand.commands;
        });
    }
}
