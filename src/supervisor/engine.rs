//! The entry point: one launcher, and the sandboxes made through it.

use std::collections::HashSet;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::Mutex;

use super::child::ChildIo;
use super::compile::Caches;
use super::images::{ImageState, RootImage};
use super::install::{Installer, Owner};
use super::job::Job;
use super::judge::JudgingState;
use super::languages::KnownToolchains;
use super::launcher::Launcher;
use super::planner::{Planner, SandboxSpec};
use super::pool::{Candidates, PoolHandle, RefillGuard};
use super::review::Review;
use super::sandbox::ReviewedSandboxes;
use super::{Builder, Child, Pool, PoolStats, Sandbox, ipc, job};
use crate::error::Context;
use crate::image::ImageRecord;
use crate::language::Languages;
use crate::task::TaskKind;
use crate::wire::{HostLayers, ToLauncher};
use crate::{Error, ExecOutput, Language, Layer, Policy, Result, Task, host};

/// The inode number that the kernel gives its first pid namespace.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// Makes sandboxes. Keep one for the life of the program; cloning is cheap.
#[derive(Debug, Clone)]
pub struct Stockade {
    pub(super) engine: Arc<Engine>,
    pub(super) group: Option<u64>,
    pub(super) owner: Owner,
    /// The pool holds sandboxes and they hold the engine, so only the caller's handles hold the pool.
    pool: Option<Arc<PoolHandle>>,
}

#[derive(Debug)]
pub(super) struct Engine {
    pub builder: Builder,
    pub images: ImageState,
    launcher: Mutex<Arc<Launcher>>,
    pub planner: Planner,
    pub toolchains: KnownToolchains,
    pub installer: Installer,
    pub judging: JudgingState,
    pub compile_caches: OnceLock<Option<Caches>>,
    pub reviewed: ReviewedSandboxes,
    groups: AtomicU64,
    /// The groups of tenants. The launcher keeps a total for each, which it could not for any number of groups.
    pub metered_groups: std::sync::Mutex<HashSet<u64>>,
    /// The launcher accepts only the plans that it was given, and is not replaced.
    is_restricted: AtomicBool,
}

impl Engine {
    pub fn is_restricted(&self) -> bool {
        self.is_restricted.load(Ordering::Relaxed)
    }
}

impl Stockade {
    /// Starts the launcher with every layer on.
    pub async fn new() -> Result<Self> {
        Self::builder().build().await
    }

    /// For a host that needs more than the defaults.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// For the first line of the command's `main`, before it has read anything. If `is_wanted` accepts its first
    /// argument, the launcher is forked now.
    #[doc(hidden)]
    pub fn fork_launcher(is_wanted: fn(&[u8]) -> bool) {
        super::launcher::fork(is_wanted);
    }

    pub(super) async fn start(builder: Builder) -> Result<Self> {
        builder.pool.iter().try_for_each(Pool::check)?;
        let languages = Languages::new(&builder.languages)?;
        let mut system = Ok(Vec::new());
        let prepare = || {
            system = host::system_nodes();
            // Only fills the caches: an error shows when a policy is used.
            let _ = (Policy::default().check(), languages.all());
        };
        let launcher = Launcher::start(builder.helper.as_deref(), &builder.options()?, prepare).await?;
        let pool = builder.pool.clone().filter(|_| launcher.host.cgroup.is_some());
        let engine = Engine {
            installer: Installer::new(builder.package_cache.clone()),
            builder,
            images: ImageState::default(),
            planner: Planner::new(system?, languages, launcher.host.has_root),
            launcher: Mutex::new(Arc::new(launcher)),
            toolchains: KnownToolchains::default(),
            judging: JudgingState::default(),
            compile_caches: OnceLock::new(),
            reviewed: ReviewedSandboxes::default(),
            groups: AtomicU64::new(0),
            metered_groups: Default::default(),
            is_restricted: AtomicBool::new(false),
        };
        let bare = Self { engine: Arc::new(engine), group: None, owner: Owner::default(), pool: None };
        Ok(Self {
            pool: pool.map(|pool| PoolHandle::start(pool, bare.clone()).map(Arc::new)).transpose()?,
            ..bare
        })
    }

    /// Runs one [`Command`](crate::Command) or [`Program`](crate::Program) in a new sandbox, which ends with it.
    pub async fn run(&self, policy: &Policy, task: impl Into<Task>) -> Result<ExecOutput> {
        let job = Job::new(policy, task.into())?;
        // The job is sent while the sandbox is still being built.
        let (sandbox, _refill_guard) = self.create_for(policy, &job).await?;
        job::run(&sandbox, job, ChildIo { is_last: true, ..ChildIo::default() }).await
    }

    /// As [`run`](Self::run), with the output as events and the input open. The sandbox ends with the task.
    pub async fn spawn(&self, policy: &Policy, task: impl Into<Task>) -> Result<Child> {
        let job = Job::new(policy, task.into())?;
        let (sandbox, _refill_guard) = self.create_for(policy, &job).await?;
        Child::start(sandbox, job, true).await
    }

    /// A sandbox for many commands, with the toolchain of every installed language.
    pub async fn sandbox(&self, policy: &Policy) -> Result<Sandbox> {
        self.long_lived(policy, self.images().root_for(policy).await?, self.pool.as_deref()).await
    }

    /// The same on a root that has been found already.
    pub(super) async fn sandbox_on(&self, policy: &Policy, root: Option<Arc<RootImage>>) -> Result<Sandbox> {
        // An image's may have one sandbox's state, or a build's layers.
        let pool = self.pool.as_deref().filter(|_| root.is_none());
        self.long_lived(policy, root, pool).await
    }

    async fn long_lived(
        &self,
        policy: &Policy,
        root: Option<Arc<RootImage>>,
        pool: Option<&PoolHandle>,
    ) -> Result<Sandbox> {
        let spec = self.with_prebuilt(self.engine.planner.for_workspace(policy, root)?, self.languages());
        let spec = spec.with_packages(self.packages_of(policy).await?)?;
        if let Some(pool) = pool.filter(|_| spec.packages.is_none())
            && let Some((ready, _refill_guard)) = pool.take(Candidates::long_lived(self, &spec))
            && let Some(sandbox) = ready.claim(&spec).await
        {
            return Ok(sandbox);
        }
        self.create(&spec).await?.built().await
    }

    /// As [`sandbox`](Self::sandbox), but never from the pool, and it writes to no cache. It is for a health check.
    #[doc(hidden)]
    pub async fn cold_sandbox(&self, policy: &Policy) -> Result<Sandbox> {
        self.create(&self.engine.planner.for_workspace(policy, None)?).await?.built().await
    }

    /// The sandbox that [`run`](Self::run) would make for `task`, for a caller that also wants to add
    /// files or take files out. It has only the toolchains that the task and the
    /// policy name, and a program's sources go into `/workspace`, unless that is a host folder or an image has a `WORKDIR`.
    pub async fn sandbox_for(&self, policy: &Policy, task: &Task) -> Result<Sandbox> {
        match self.create_for(policy, &Job::new(policy, task.clone())?).await? {
            (pooled, Some(_)) => Ok(pooled),
            (cold, None) => cold.built().await,
        }
    }

    /// Has the [pool](Builder::pool) build for tasks like this one, and waits until it has a sandbox for one.
    /// Without this, the first task of each kind starts cold. Nothing of `task` runs.
    pub async fn prepare(&self, policy: &Policy, task: impl Into<Task>) -> Result<()> {
        let pool = self
            .pool
            .as_ref()
            .ok_or_else(|| Error::request("there is no pool").with_hint("Add one with Builder::pool"))?;
        let job = Job::new(policy, task.into())?;
        if policy.packages().required.is_some() || !job.task.options.packages.is_empty() {
            return Err(Error::request("the pool has no sandboxes with packages")
                .with_hint("Stockade::install fills their cache"));
        }
        let spec = self.spec_for(policy, &job).await?;
        pool.prepare(self.candidates(pool, spec, &job).await?).await
    }

    /// What the [pool](Builder::pool) has and has done, for all groups together.
    pub fn pool_stats(&self) -> PoolStats {
        self.pool.as_ref().map(|pool| pool.stats()).unwrap_or_default()
    }

    /// A handle for one tenant of a service. The sandboxes that are made through it and its clones get
    /// one share of the CPU between them, however many processes they run. It shares installed packages
    /// with no other handle, and forgets them when it is dropped: see [`tenant`](Self::tenant).
    #[must_use]
    pub fn group(&self) -> Self {
        let group = self.engine.groups.fetch_add(1, Ordering::Relaxed);
        Self { owner: Owner::nameless(), ..self.in_group(Some(group)) }
    }

    /// Has the launcher permanently refuse every sandbox that is not of one of these policies, with the same
    /// limits or narrower ones.
    ///
    /// This process can then give up root. Whoever takes it over gets no mount and no cgroup limit
    /// that these policies lack, beyond those of the sandboxes that install their packages if there is a
    /// [cache](Builder::package_cache). They could outstay a time limit, and let a refused system call go on.
    /// Toolchains are not looked for again, and a launcher that dies is not replaced: see [`stopped`](Self::stopped).
    pub async fn restrict_to(&self, policies: &[Policy]) -> Result<()> {
        let launcher = self.engine.launcher.lock().await;
        if self.engine.is_restricted() {
            return Err(Error::request("the launcher is restricted already, and that cannot be changed"));
        }
        if policies.iter().any(Policy::has_review) {
            return Err(Error::policy(
                "a restricted launcher, such as the service's, cannot hold changes back",
            )
            .with_field("filesystem.review")
            .with_hint("Remove it, or use the command or a local client"));
        }
        let mut plans = self.engine.planner.preload(policies)?;
        if self.engine.builder.package_cache.is_some() {
            self.preload_prebuilt(&mut plans);
        }
        plans.extend(self.registry_plans(policies));
        let packages = self.preload_packages(policies, &mut plans)?;
        plans.extend(self.images().preload(policies)?);
        // First, so that no unrestricted launcher can follow one that dies half way.
        self.engine.is_restricted.store(true, Ordering::Relaxed);
        for message in plans.into_iter().map(ToLauncher::Allow).chain([ToLauncher::Seal { packages }]) {
            launcher.send(&message).await?;
        }
        Ok(())
    }

    /// Resolves when the launcher has exited, and with it every sandbox. Unless it was
    /// [restricted](Self::restrict_to), the next sandbox starts a new one.
    pub async fn stopped(&self) {
        let launcher = self.engine.launcher.lock().await.clone();
        launcher.stopped().await;
    }

    /// The CPU time of all that a [`tenant`](Self::tenant) has run so far: every stage, cell and file call, whether or
    /// not anyone took its result.
    #[doc(hidden)]
    pub async fn cpu_time(&self) -> Result<Duration> {
        let (launcher, group) = (self.engine.launcher.lock().await.clone(), self.group.unwrap_or(u64::MAX));
        let socket = launcher.create(&ToLauncher::MeasureCpu { group }).await.doing("reach the launcher")?;
        let answer = ipc::receive(&socket).await.doing("read from the launcher")?;
        answer.map(|answer| answer.message).ok_or_else(Error::stopped)
    }

    /// Whether the operator [waived](Builder::without) this layer. Nothing runs without any other.
    pub fn waives(&self, layer: Layer) -> bool {
        self.engine.builder.waived.contains(&layer)
    }

    /// The languages that are defined, installed or not.
    pub fn languages(&self) -> &[Language] {
        self.engine.planner.languages.all()
    }

    /// The language with this name or alias, in any case.
    ///
    /// `NAME@VERSION` chooses among versions. This runs nothing, so it knows a version only from a language's name,
    /// or once a run or [`language_version`](Self::language_version) has asked the toolchain.
    pub fn language(&self, name: &str) -> Result<&Language> {
        self.engine.planner.languages.named(name)
    }

    /// Stops every sandbox, also those of this value's clones, and waits until nothing of them is left.
    ///
    /// The same happens, without the wait, when the last handle is dropped or the process dies.
    pub async fn shutdown(self) {
        self.pool.iter().for_each(|pool| pool.clear());
        self.engine.reviewed.stop_all().await;
        self.engine.launcher.lock().await.stop().await;
    }

    /// For a process that is about to exit, and has had the result of every command. Their processes are dead, so the
    /// launcher can clear away the rest alone.
    #[doc(hidden)]
    pub async fn leave(self) {
        let launcher = self.engine.launcher.lock().await.clone();
        let HostLayers { cgroup, has_moved_supervisor, .. } = launcher.host;
        // A container's pid 1 may never reap the launcher, or may exit now, which kills it.
        let is_in_container =
            !rustix::fs::stat("/proc/self/ns/pid").is_ok_and(|it| it.st_ino == HOST_PID_NAMESPACE);
        // Whoever named a cgroup may be about to remove it.
        let is_cgroup_awaited = has_moved_supervisor || self.engine.builder.cgroup_parent.is_some();
        // Only a cgroup shows that no process is left.
        if cgroup.is_none() || is_in_container || is_cgroup_awaited {
            launcher.stop().await;
        }
        // Dropping the last handle would start a thread to reap the launcher.
        std::mem::forget((self, launcher));
    }

    pub(super) fn registry(&self) -> &Languages {
        &self.engine.planner.languages
    }

    pub(super) fn in_group(&self, group: Option<u64>) -> Self {
        Self { group, ..self.clone() }
    }

    /// The sandbox for a job, with the policy's own limits and no packages.
    pub(super) async fn spec_for(&self, policy: &Policy, job: &Job) -> Result<SandboxSpec> {
        self.learn_versions_for(policy, job).await?;
        let (planner, image) = (&self.engine.planner, self.images().root_for(policy).await?);
        let language = planner.language_of(&job.task)?;
        let compiled = language.filter(|_| matches!(job.task.kind, TaskKind::Program(_)));
        let spec = self.with_prebuilt(planner.for_language(policy, image, language)?, compiled);
        if let Some(language) = compiled {
            self.await_prebuilt(&spec, job, language).await;
        }
        Ok(spec)
    }

    /// The guard is there if the sandbox came from the pool. Otherwise the launcher may still be building
    /// it.
    async fn create_for(&self, policy: &Policy, job: &Job) -> Result<(Sandbox, Option<RefillGuard>)> {
        let spec = self.spec_for(policy, job).await?;
        let narrowed = self.engine.planner.narrowed(&spec, &job.limits)?;
        let narrowed = narrowed.with_packages(self.packages_for(policy, &job.task).await?)?;
        if let Some(pool) = &self.pool
            && narrowed.packages.is_none()
            && let Some((ready, refill_guard)) = pool.take(self.candidates(pool, spec, job).await?)
            && let Some(sandbox) = ready.claim(&narrowed).await
        {
            return Ok((sandbox, Some(refill_guard)));
        }
        Ok((self.create_cold(&narrowed, job).await?, None))
    }

    pub(super) async fn create_cold(&self, spec: &SandboxSpec, job: &Job) -> Result<Sandbox> {
        let sandbox = self.create(spec).await?;
        if let Some(language) = self.unknown_language(spec, job) {
            self.engine.toolchains.learn(language, spec, &sandbox).await?;
        }
        Ok(sandbox.unused())
    }

    async fn candidates(&self, pool: &PoolHandle, spec: SandboxSpec, job: &Job) -> Result<Candidates> {
        if let Some(language) = self.unknown_language(&spec, job) {
            self.engine.toolchains.learn(language, &spec, &self.create(&spec).await?).await?;
        }
        Ok(pool.candidates(self, spec, job))
    }

    /// The language of a program, if its image has yet to be asked for that.
    fn unknown_language(&self, spec: &SandboxSpec, job: &Job) -> Option<&Language> {
        let (TaskKind::Program(source), Some(_)) = (&job.task.kind, &spec.image) else { return None };
        self.registry().of(source).ok().filter(|language| self.engine.toolchains.lacks(language, spec))
    }

    /// Stops the pool's sandboxes of these images of this tenant, which would keep their layers in the cache.
    pub(super) fn release_pooled(&self, is_unwanted: impl Fn(&ImageRecord) -> bool) {
        self.pool.iter().for_each(|pool| pool.release(&self.owner, &is_unwanted));
    }

    /// Asks a new launcher if the last one has died.
    pub(super) async fn create(&self, spec: &SandboxSpec) -> Result<Sandbox> {
        let review = if spec.plan.has_review() { Some(Review::start(self, &spec.plan).await?) } else { None };
        let mut launcher = self.engine.launcher.lock().await;
        let created = match self.request_sandbox(&launcher, spec, false).await {
            Err(cause)
                if matches!(cause.raw_os_error(), Some(libc::EPIPE | libc::ECONNRESET | libc::ENOTCONN))
                    && !self.engine.is_restricted() =>
            {
                tracing::warn!("replacing the launcher, which has exited");
                let builder = &self.engine.builder;
                *launcher =
                    Arc::new(Launcher::start(builder.helper.as_deref(), &builder.options()?, || ()).await?);
                self.request_sandbox(&launcher, spec, false).await
            }
            other => other,
        };
        drop(launcher);
        let sandbox = created.doing("ask the launcher for a sandbox")?;
        review.into_iter().fold(sandbox, Sandbox::with_review).with_home().await?.with_certificates().await
    }

    /// The pool never starts a launcher, or one could outlast a shutdown.
    pub(super) async fn create_prewarmed(&self, spec: &SandboxSpec) -> Result<Sandbox> {
        let launcher = self.engine.launcher.lock().await.clone();
        let created = self.request_sandbox(&launcher, spec, true).await;
        created.map_err(|_| Error::stopped())?.built().await?.with_home().await
    }

    async fn request_sandbox(
        &self,
        launcher: &Arc<Launcher>,
        spec: &SandboxSpec,
        is_prewarmed: bool,
    ) -> io::Result<Sandbox> {
        let is_metered = |group| self.engine.metered_groups.lock().is_ok_and(|all| all.contains(&group));
        let (plan, is_metered) = (spec.plan.clone(), self.group.is_some_and(is_metered));
        let request = ToLauncher::Create { plan, group: self.group, is_metered, is_prewarmed };
        let channel = launcher.create(&request).await?;
        Ok(Sandbox::new(Self { pool: None, ..self.clone() }, launcher.clone(), channel, spec))
    }
}
