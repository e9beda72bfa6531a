//! Sandboxes that are built ahead of their request. Each serves one caller, once.
//!
//! The pool learns from requests: each kind has a shelf, which `shelves` sizes and `thread` fills.

mod options;
mod shelves;
mod thread;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

pub use options::{Pool, PoolStats};
use shelves::Shelves;
use tokio::sync::Notify;

use super::job::Job;
use super::planner::Design;
use super::standby::Standby;
use super::{Sandbox, Stockade, job};
use crate::error::Context;
use crate::host::Identity;
use crate::language::{Languages, python};
use crate::supervisor::files::Notes;
use crate::task::{Options, Subject};
use crate::wire::{Access, Bounds, Exec, NodeKind, has_mount_on_host};
use crate::{Error, Result, Stage};

/// The caller's end of the pool. Dropping it empties the pool and ends its thread.
#[derive(Debug)]
pub(super) struct Keeper(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    options: Pool,
    shelves: Mutex<Shelves>,
    /// Wakes the thread.
    changed: Notify,
    /// A build has ended, well or not.
    built: Notify,
}

/// What a shelf holds.
#[derive(Debug, Clone)]
struct Order {
    /// No sandbox passes between groups, because it is built inside its group's cgroup.
    group: Option<u64>,
    design: Design,
    kind: Kind,
}

#[derive(Debug, Clone, PartialEq)]
enum Kind {
    Plain,
    Python { exec: Arc<Exec>, preloads: bool },
}

/// What would serve one request, the best first.
pub(super) struct Demand(Vec<Order>);

#[derive(Debug)]
pub(super) struct Ready {
    sandbox: Sandbox,
    standby: Standby,
    since: Instant,
    mounts: Vec<Identity>,
}

/// Puts off the refill until it is dropped, so that building does not slow the request that caused it.
pub(super) struct Loan(Arc<Shared>);

impl Shared {
    fn shelves(&self) -> MutexGuard<'_, Shelves> {
        self.shelves.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Order {
    /// Whether a sandbox of this order can be narrowed to `other`.
    fn serves(&self, other: &Self) -> bool {
        (self.group, &self.kind) == (other.group, &other.kind)
            && other.bounds().is_within(&self.bounds())
            && other.design.plan.is_within(&self.design.plan)
            && other.design.policy.has_mounts_of(&self.design.policy)
    }

    fn mounts(&self) -> Result<Vec<Identity>> {
        if has_mount_on_host(self.design.plan.nodes.iter()) {
            return Err(Error::request(
                "one of the policy's mounts is inside another, and the host could undo it",
            ));
        }
        self.design.policy.mount_identities().ok_or_else(|| {
            Error::request("this process cannot reach one of the policy's mounts, and so could not tell if it were replaced")
        })
    }

    fn bounds(&self) -> Bounds {
        self.design.policy.limits_of(Stage::Run).bounds()
    }
}

impl Keeper {
    /// `stockade` has no pool of its own.
    pub fn start(options: Pool, stockade: Stockade) -> Result<Self> {
        let shelves = Mutex::new(Shelves::new(&options));
        let shared = Arc::new(Shared { options, shelves, changed: Notify::new(), built: Notify::new() });
        thread::start(shared.clone(), stockade).doing("start the pool's thread")?;
        Ok(Self(shared))
    }

    pub fn demand(&self, group: Option<u64>, design: Design, job: &Job, languages: &Languages) -> Demand {
        let mut kinds = Vec::new();
        let Options { env, unset, cwd, terminal, .. } = &job.task.options;
        // An interpreter has read these by the time that it waits.
        let is_usual = env.is_empty() && unset.is_empty() && cwd.is_none() && terminal.is_none();
        if let (Subject::Program(source), true) = (&job.task.subject, is_usual)
            && let Some(step) = languages.of(source).ok().and_then(|language| language.step_ahead(source))
            // A guest could leave a module there, which would then run with no caller and no deadline.
            && !design.plan.nodes.iter().any(|node| matches!(node.kind, NodeKind::Bind { access: Access::Write, .. }))
            && !Notes::new(&design.plan).is_on_host()
        {
            let exec = Arc::new(job::exec(
                &design.policy,
                &design.environment,
                None,
                step,
                Options::default(),
                &job.limits,
            ));
            let choices = python::imports_any(source, &self.0.options.preload)
                .then_some(true)
                .into_iter()
                .chain([false]);
            kinds.extend(
                choices
                    .filter(|_| python::can_hook(&exec))
                    .map(|preloads| Kind::Python { exec: exec.clone(), preloads }),
            );
        }
        kinds.push(Kind::Plain);
        Demand(kinds.into_iter().map(|kind| Order { group, design: design.clone(), kind }).collect())
    }

    pub fn take(&self, Demand(orders): Demand) -> Option<(Ready, Loan)> {
        let mounts = orders.first()?.mounts().ok();
        let orders = if mounts.is_some() { orders } else { Vec::new() };
        let (ready, is_low) = self.0.shelves().take(orders, &mounts.unwrap_or_default());
        if is_low {
            self.0.changed.notify_one();
        }
        ready.map(|ready| (ready, Loan(self.0.clone())))
    }

    pub async fn prepare(&self, Demand(orders): Demand) -> Result<()> {
        let Some(order) = orders.first() else { return Ok(()) };
        let start = Instant::now();
        loop {
            let built = self.0.built.notified();
            let mounts = order.mounts()?;
            if let Some(outcome) = self.0.shelves().prepare(order, &mounts, start) {
                return outcome;
            }
            self.0.changed.notify_one();
            built.await;
        }
    }

    pub fn stats(&self) -> PoolStats {
        self.0.shelves().stats()
    }

    pub fn clear(&self) {
        self.0.shelves().clear();
        self.0.changed.notify_one();
        self.0.built.notify_waiters();
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.0.shelves().is_closed = true;
        self.clear();
    }
}

impl Ready {
    /// `None` if it has died, or cannot be narrowed.
    pub async fn claim(self, design: &Design) -> Option<Sandbox> {
        self.sandbox.claimed(design, self.standby).await
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.changed.notify_one();
    }
}
