//! A piece of work's resources, from its admission until nothing of it runs.
//!
//! In a long-lived sandbox they are released only after what the work left behind has been measured, and they pass to
//! any background process that it leaves. So no memory goes uncounted in between.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures_util::future::join_all;
use stockade::{BackgroundProcess, ExecOutput, Sandbox};
use tokio::sync::watch;

use super::admission::Permit;
use super::audit::{Outcome, RunInfo};
use super::sandbox_account::Claim;
use super::{Service, keys};

/// The audit log's `route` for a background process.
pub(super) const PROCESS_ROUTE: &str = "process";

pub(super) struct Reservation {
    _one_shot: Option<Permit>,
    claim: Option<Claim>,
    parent: Option<Parent>,
}

/// The background processes of a sandbox that a reservation has passed to, and whether that is released yet.
#[derive(Clone, Default)]
pub(super) struct Adoptions(watch::Sender<HashMap<String, bool>>);

/// Work that may leave background processes.
#[derive(Clone)]
struct Parent {
    service: Arc<Service>,
    run: RunInfo,
    adoptions: Adoptions,
    /// The processes that cannot be this work's, since they were there before it.
    earlier: HashSet<String>,
}

impl From<Permit> for Reservation {
    fn from(permit: Permit) -> Self {
        Self { _one_shot: Some(permit), claim: None, parent: None }
    }
}

impl From<Claim> for Reservation {
    fn from(claim: Claim) -> Self {
        Self { _one_shot: None, claim: Some(claim), parent: None }
    }
}

impl Reservation {
    /// For work that may leave background processes. Their audit lines are made from `run`.
    pub fn for_parent(claim: Claim, adoptions: &Adoptions, service: &Arc<Service>, run: &RunInfo) -> Self {
        let earlier = claim.account.sandbox.processes().iter().map(|process| process.id().into()).collect();
        let parent =
            Parent { service: service.clone(), run: run.clone(), adoptions: adoptions.clone(), earlier };
        Self { _one_shot: None, claim: Some(claim), parent: Some(parent) }
    }

    /// Call this before responding, so that the client's next request finds the resources free.
    ///
    /// Any orphan may be this work's, since no result says otherwise. So the resources stay until each has ended, or
    /// has been adopted by the work whose result names it.
    pub async fn release(mut self) {
        let Some(claim) = &self.claim else { return };
        claim.account.measure().await;
        if let (Some(claim), Some(parent)) = (self.claim.take(), self.parent.take()) {
            parent.release_after_orphans(claim);
        }
    }

    /// As [`release`](Self::release), for work whose result says what it left.
    pub async fn release_after(mut self, out: &ExecOutput) {
        let left = self.claim.as_ref().zip(out.background.as_deref());
        match left.and_then(|(claim, id)| claim.account.sandbox.process(id).ok()) {
            Some(process) => self.pass_to(process),
            None => {
                self.parent = None;
                self.release().await;
            }
        }
    }

    /// Keeps all but the slot under `max_concurrent` until `process` ends, and then writes its audit line.
    pub fn pass_to(mut self, process: BackgroundProcess) {
        let (Some(mut claim), Some(parent)) = (self.claim.take(), self.parent.take()) else { return };
        drop(claim.take_slot());
        let is_first = parent.adoptions.adopt(&claim.account.sandbox, process.id());
        parent.service.lasting.clone().spawn(async move {
            let result = process.wait().await;
            if is_first {
                parent.audit(&process, &result);
            }
            claim.account.measure().await;
            // It may have left processes in its turn, as a daemon that forks does. They get a line of their own.
            let run = RunInfo { id: keys::new_id().unwrap_or_default(), ..parent.run.clone() };
            Parent { run, ..parent.clone() }.release_after_orphans(claim);
            parent.adoptions.mark_released(process.id());
        });
    }

    /// For work that goes on beside what it may have left. Any orphan gets a reservation of its own.
    pub fn cover_orphans(&mut self) {
        let (Some(claim), Some(parent)) = (&self.claim, &mut self.parent) else { return };
        let orphans = parent.orphans(&claim.account.sandbox);
        if !orphans.is_empty() {
            parent.earlier.extend(orphans.iter().map(|process| process.id().into()));
            parent.clone().hold_for(orphans, claim.duplicate());
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let (Some(claim), Ok(runtime)) = (self.claim.take(), tokio::runtime::Handle::try_current()) {
            let parent = self.parent.take();
            // Not a `Reservation`, which would come back here if the runtime dropped the task.
            runtime.spawn(async move {
                claim.account.measure().await;
                if let Some(parent) = parent {
                    parent.release_after_orphans(claim);
                }
            });
        }
    }
}

impl Parent {
    /// The processes that have appeared since the work began, and that no reservation has passed to.
    fn orphans(&self, sandbox: &Sandbox) -> Vec<BackgroundProcess> {
        let mut processes = sandbox.processes();
        let adopted = self.adoptions.0.borrow();
        processes
            .retain(|process| !self.earlier.contains(process.id()) && !adopted.contains_key(process.id()));
        processes
    }

    fn release_after_orphans(self, claim: Claim) {
        let orphans = self.orphans(&claim.account.sandbox);
        if !orphans.is_empty() {
            self.hold_for(orphans, claim);
        }
    }

    fn hold_for(self, orphans: Vec<BackgroundProcess>, mut claim: Claim) {
        drop(claim.take_slot());
        self.service.lasting.clone().spawn(async move {
            join_all(orphans.iter().map(|orphan| self.watch(&claim.account.sandbox, orphan))).await;
            claim.account.measure().await;
        });
    }

    /// Returns once the orphan has ended or has been adopted.
    async fn watch(&self, sandbox: &Sandbox, orphan: &BackgroundProcess) {
        let result = tokio::select! {
            result = orphan.wait() => result,
            () = self.adoptions.until(|adopted| adopted.contains_key(orphan.id())) => return,
        };
        if self.adoptions.adopt(sandbox, orphan.id()) {
            self.audit(orphan, &result);
            self.adoptions.mark_released(orphan.id());
        }
    }

    fn audit(&self, process: &BackgroundProcess, result: &stockade::Result<ExecOutput>) {
        let mut run = RunInfo { process: Some(process.id().into()), ..self.run.clone() };
        // The work that left it has a line of its own.
        if run.route != PROCESS_ROUTE {
            (run.id, run.route) = (keys::new_id().unwrap_or_default(), PROCESS_ROUTE);
        }
        let outcome =
            result.as_ref().map_or_else(|error| Outcome::Failed { error: error.code() }, Into::into);
        self.service.record_run(&run, &outcome);
    }
}

impl Adoptions {
    /// Waits until a process that has ended has given back what it reserved.
    pub async fn released(&self, id: &str) {
        self.until(|adopted| adopted.get(id) != Some(&false)).await;
    }

    /// False if it had been adopted before.
    fn adopt(&self, sandbox: &Sandbox, id: &str) -> bool {
        let mut is_first = false;
        self.0.send_modify(|adopted| {
            let listed = sandbox.processes();
            adopted.retain(|known, _| known == id || listed.iter().any(|process| process.id() == known));
            is_first = !adopted.contains_key(id);
            adopted.entry(id.into()).or_insert(false);
        });
        is_first
    }

    fn mark_released(&self, id: &str) {
        self.0.send_modify(|adopted| {
            adopted.get_mut(id).into_iter().for_each(|is_released| *is_released = true)
        });
    }

    async fn until(&self, is_so: impl FnMut(&HashMap<String, bool>) -> bool) {
        // It fails only without a sender, and `self` has one.
        let _ = self.0.subscribe().wait_for(is_so).await;
    }
}
