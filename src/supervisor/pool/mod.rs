//! Sandboxes that are built ahead of their request. Each serves one caller, once.
//!
//! The pool learns from requests: each kind of sandbox has a bucket, which `buckets` sizes and `thread`
//! fills.

mod buckets;
mod options;
mod thread;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use buckets::Buckets;
pub use options::{Pool, PoolStats};
use tokio::sync::Notify;

use super::install::Owner;
use super::job::Job;
use super::pause::Pause;
use super::planner::SandboxSpec;
use super::prewarm::Prewarmed;
use super::programs::Programs;
use super::{Sandbox, Stockade, job};
use crate::error::Context;
use crate::host::Identity;
use crate::image::ImageRecord;
use crate::language::{Step, python};
use crate::supervisor::files::FileState;
use crate::task::{ProgramSource, TaskKind, TaskOptions};
use crate::wire::{CommandLimits, ExecSpec, has_mount_inside_bind};
use crate::{Error, Result, Stage};

/// The caller's end of the pool. Dropping it empties the pool and ends its thread.
#[derive(Debug)]
pub(super) struct PoolHandle(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    options: Pool,
    buckets: Mutex<Buckets>,
    /// Wakes the thread.
    changed: Notify,
    /// The same, but with no hurry.
    has_served: Notify,
    /// A build has ended, well or not.
    built: Notify,
}

/// The kind of sandbox that a bucket holds.
#[derive(Debug, Clone)]
struct BucketKey {
    /// No sandbox passes between groups, because it is built inside its group's cgroup.
    group: Option<u64>,
    /// Whose image it has.
    owner: Owner,
    spec: SandboxSpec,
    kind: PrewarmKind,
}

#[derive(Debug, Clone, PartialEq)]
enum PrewarmKind {
    /// No process waits in a long-lived sandbox.
    LongLived,
    Plain,
    Python {
        exec: Arc<ExecSpec>,
        preloads: bool,
    },
    Compiler {
        exec: Arc<ExecSpec>,
        language: String,
    },
}

/// The kinds of sandbox that could serve one request, the best first.
pub(super) struct Candidates(Vec<BucketKey>);

#[derive(Debug)]
pub(super) struct PooledSandbox {
    sandbox: Sandbox,
    prewarmed: Option<Prewarmed>,
    /// An image's Python is its author's code, which must not run while no caller pays for it.
    pause: Option<Pause>,
    since: Instant,
    mounts: Vec<Identity>,
}

/// Puts off the refill until it is dropped, so that building does not slow the request that caused it.
pub(super) struct RefillGuard(Arc<Shared>);

impl Candidates {
    pub fn long_lived(stockade: &Stockade, spec: &SandboxSpec) -> Self {
        Self::new(stockade, spec, vec![PrewarmKind::LongLived])
    }

    fn new(stockade: &Stockade, spec: &SandboxSpec, kinds: Vec<PrewarmKind>) -> Self {
        let key = |kind| BucketKey {
            group: stockade.group,
            owner: stockade.owner.clone(),
            spec: spec.clone(),
            kind,
        };
        // A review's baseline is taken when its sandbox is built.
        Self(kinds.into_iter().filter(|_| !spec.plan.has_review()).map(key).collect())
    }
}

impl Shared {
    fn buckets(&self) -> MutexGuard<'_, Buckets> {
        self.buckets.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl BucketKey {
    /// Whether a sandbox of this kind can be narrowed to `other`.
    fn serves(&self, other: &Self) -> bool {
        (self.group, &self.kind) == (other.group, &other.kind)
            && other.command_limits().is_within(&self.command_limits())
            && other.spec.plan.is_within(&self.spec.plan)
            && other.spec.policy.has_mounts_of(&self.spec.policy)
    }

    fn mounts(&self) -> Result<Vec<Identity>> {
        if has_mount_inside_bind(self.spec.plan.nodes.iter()) {
            return Err(Error::request(
                "one of the policy's mounts is inside another, and the host could undo it",
            ));
        }
        self.spec.policy.mount_identities().ok_or_else(|| {
            Error::request("this process cannot reach one of the policy's mounts, and so could not tell if it were replaced")
        })
    }

    fn command_limits(&self) -> CommandLimits {
        self.spec.policy.limits_of(Stage::Run).command_limits()
    }
}

impl PoolHandle {
    /// `stockade` has no pool of its own.
    pub fn start(options: Pool, stockade: Stockade) -> Result<Self> {
        let buckets = Mutex::new(Buckets::new(&options));
        let shared = Arc::new(Shared {
            options,
            buckets,
            changed: Notify::new(),
            has_served: Notify::new(),
            built: Notify::new(),
        });
        thread::start(shared.clone(), stockade).doing("start the pool's thread")?;
        Ok(Self(shared))
    }

    pub fn candidates(&self, stockade: &Stockade, spec: SandboxSpec, job: &Job) -> Candidates {
        let mut kinds = Vec::new();
        let TaskOptions { env, unset, cwd, terminal, user, .. } = &job.task.options;
        // An interpreter has read these by the time that it waits.
        let is_usual =
            env.is_empty() && unset.is_empty() && cwd.is_none() && terminal.is_none() && user.is_none();
        if let (TaskKind::Program(source), true) = (&job.task.kind, is_usual)
            && let Some(step) = prewarm_step(stockade, &spec, source)
        {
            let exec = Arc::new(job::exec(&spec, step, TaskOptions::default(), &job.limits));
            let choices = python::imports_any(source, &self.0.options.preload)
                .then_some(true)
                .into_iter()
                .chain([false]);
            kinds.extend(
                choices
                    .filter(|_| python::can_hook(&exec))
                    .map(|preloads| PrewarmKind::Python { exec: exec.clone(), preloads }),
            );
        }
        if let TaskKind::Program(source) = &job.task.kind
            && !spec.plan.has_writable_mount()
            && let Some(step) = stockade.compile_ahead_step(&spec, job, source)
            && let Ok(language) = stockade.registry().of(source)
        {
            let exec = job::exec(&spec, step, TaskOptions::default(), &job.compile_limits).into();
            kinds.push(PrewarmKind::Compiler { exec, language: language.name().into() });
        }
        kinds.push(PrewarmKind::Plain);
        Candidates::new(stockade, &spec, kinds)
    }

    pub fn take(&self, Candidates(keys): Candidates) -> Option<(PooledSandbox, RefillGuard)> {
        let mounts = keys.first()?.mounts().ok();
        let keys = if mounts.is_some() { keys } else { Vec::new() };
        let (ready, is_low) = self.0.buckets().take(keys, &mounts.unwrap_or_default());
        if is_low {
            self.0.changed.notify_one();
        }
        ready.map(|ready| (ready, RefillGuard(self.0.clone())))
    }

    pub async fn prepare(&self, Candidates(keys): Candidates) -> Result<()> {
        let Some(key) = keys.first() else { return Ok(()) };
        let start = Instant::now();
        loop {
            let built = self.0.built.notified();
            let mounts = key.mounts()?;
            if let Some(outcome) = self.0.buckets().prepare(key, &mounts, start) {
                return outcome;
            }
            self.0.changed.notify_one();
            built.await;
        }
    }

    pub fn stats(&self) -> PoolStats {
        self.0.buckets().stats()
    }

    /// Drops the buckets of some of `owner`'s images.
    pub fn release(&self, owner: &Owner, is_unwanted: impl Fn(&ImageRecord) -> bool) {
        self.0.buckets().remove(|key| {
            key.owner.prefix() == owner.prefix()
                && key.spec.image.as_ref().is_some_and(|root| is_unwanted(&root.image.record))
        });
        self.0.built.notify_waiters();
    }

    pub fn clear(&self) {
        self.0.buckets().clear();
        self.0.changed.notify_one();
        self.0.built.notify_waiters();
    }
}

/// The command of an interpreter that can be started before `source` is known.
fn prewarm_step(stockade: &Stockade, spec: &SandboxSpec, source: &ProgramSource) -> Option<Step> {
    let language = stockade.registry().of(source).ok().filter(|language| language.is_python())?;
    // A guest could leave a module there, which would then run with no caller and no deadline.
    if spec.plan.has_writable_mount() || FileState::is_mounted(&spec.plan, spec.workspace()) {
        return None;
    }
    let sources = Programs::first_paths(spec).sources;
    stockade.engine.toolchains.get(language, spec)?.prewarm_step(source, &sources, spec.workspace())
}

impl Drop for PoolHandle {
    fn drop(&mut self) {
        self.0.buckets().is_closed = true;
        self.clear();
    }
}

impl PooledSandbox {
    /// Whether it is alive, and shows the folders that the policy's mounts lead to now.
    fn is_good(&self, mounts: &[Identity]) -> bool {
        self.mounts == mounts
            && self.prewarmed.as_ref().map_or_else(|| !self.sandbox.is_stopped(), Prewarmed::is_waiting)
    }

    /// `None` if it has died, or cannot be narrowed.
    pub async fn claim(self, spec: &SandboxSpec) -> Option<Sandbox> {
        drop(self.pause);
        self.sandbox.claimed(spec, self.prewarmed).await
    }
}

impl Drop for RefillGuard {
    fn drop(&mut self) {
        self.0.has_served.notify_one();
    }
}
