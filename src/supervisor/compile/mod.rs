//! The compile stage, and what makes it quick: the toolchain's prebuilt files, and the tenant's compiled programs.

mod cache;
pub(super) mod prebuilt;

use std::sync::Arc;
use std::time::Duration;

pub(super) use cache::GroupEntries;
use cache::{CompileCache, Entry, Found, MAX_AGE, MAX_ENTRY_BYTES};
use sha2::{Digest, Sha256};

use super::child::ChildIo;
use super::engine::Engine;
use super::job::{self, Job};
use super::planner::SandboxSpec;
use super::programs::{self, Programs};
use super::verdict::CommandOutcome;
use super::{Sandbox, Stockade};
use crate::language::{Installed, ProgramPaths, Recipe, Step};
use crate::output::Capture;
use crate::packages::cache::Cache;
use crate::task::{ManifestItem, ProgramSource, TaskKind, TaskOptions};
use crate::wire::{Exit, ExitReport};
use crate::{ExecOutput, Language, Limits, Manifest, Result, Stage};

/// A program with more is compiled each time.
const MAX_SOURCE_BYTES: u64 = 4 << 20;
/// A larger entry is read on another thread.
const MAX_READ_INLINE: u64 = 256 << 10;
/// For a judge's checker, which may have included a header from a mount.
const MAX_AGE_WITH_MOUNTS: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub(super) struct Caches {
    programs: Arc<CompileCache>,
    prebuilt: Arc<Cache>,
    /// In the key of what was compiled beside a mount, so that the next process sees an edit there.
    salt: u64,
}

/// One program's compile stage.
pub(super) struct Compilation<'a> {
    pub spec: &'a SandboxSpec,
    pub language: &'a Installed<'a>,
    pub source: &'a ProgramSource,
    pub paths: &'a ProgramPaths,
    pub recipe: &'a Recipe,
    /// Those of the run.
    pub options: &'a TaskOptions,
    pub limits: &'a Limits,
    /// It may come from the cache even if the policy has mounts, whose files are in no key.
    pub ignores_mounts: bool,
}

/// Where a compilation's result is in the cache.
struct Place {
    cache: Arc<CompileCache>,
    tenant: String,
    key: String,
    max_age: Duration,
    /// The very bytes that went into the key, even if they were a host file's.
    sources: Manifest,
}

impl Engine {
    /// A restricted launcher has them only in a folder that the operator named.
    fn compile_caches(&self) -> Option<&Caches> {
        let open = || {
            let above = self.builder.package_cache.clone().or_else(crate::fs::cache::default_location)?;
            let (programs, prebuilt) = CompileCache::open(&above)
                .and_then(|programs| Ok((programs, prebuilt::open(&above)?)))
                .inspect_err(|error| {
                    tracing::info!(folder = ?above, "there is no compile cache, and no prebuilt files: {error}");
                })
                .ok()?;
            Some(Caches {
                programs: programs.into(),
                prebuilt: prebuilt.into(),
                salt: getrandom::u64().ok()?,
            })
        };
        let is_allowed = self.builder.package_cache.is_some() || !self.is_restricted();
        is_allowed.then(|| self.compile_caches.get_or_init(open).as_ref())?
    }
}

impl Stockade {
    /// Waits for the prebuilt files, if a job in a new sandbox of `spec` would use them.
    pub(super) async fn await_prebuilt(&self, spec: &SandboxSpec, job: &Job, language: &Language) {
        let TaskKind::Program(source) = &job.task.kind else { return };
        let is_wanted = || {
            let paths = Programs::first_paths(spec);
            Some(
                language
                    .on_host()
                    .ok()?
                    .recipe(source, &paths, &job.compile_limits, &job.limits)
                    .ok()?
                    .wants_prebuilt,
            )
        };
        if prebuilt::is_mounted(&spec.plan) && !self.has_prebuilt(language) && is_wanted() == Some(true) {
            // Boxed, so that the future of every other run stays small.
            Box::pin(self.prebuilt(language, true)).await;
        }
    }

    /// The command of a compiler that can be started ahead for this job, unless its program is in the cache.
    pub(super) fn compile_ahead_step(
        &self,
        spec: &SandboxSpec,
        job: &Job,
        source: &ProgramSource,
    ) -> Option<Step> {
        let language = &self.registry().of(source).ok().filter(|_| spec.image.is_none())?.on_host().ok()?;
        let step = language.compile_ahead_step().filter(|_| source.compile_command.is_none())?;
        let paths = &Programs::first_paths(spec);
        let recipe = &language.recipe(source, paths, &job.compile_limits, &job.limits).ok()?;
        let (options, limits) = (&job.task.options, &job.compile_limits);
        let compilation =
            Compilation { spec, language, source, paths, recipe, options, limits, ignores_mounts: false };
        let is_cached = compilation.place(self).is_some_and(|place| place.find().is_some());
        (!is_cached && (paths.has_prebuilt || !language.language().has_prebuild())).then_some(step)
    }
}

impl Compilation<'_> {
    /// Runs `step`, which is the recipe's. If its result was in the cache, this also returns all of the program's files,
    /// and has put none of them in the sandbox.
    pub async fn run(
        &self,
        sandbox: &Sandbox,
        step: Step,
        child_io: &mut ChildIo,
    ) -> Result<(ExecOutput, Option<Manifest>)> {
        let place = sandbox.is_one_jobs().then(|| self.place(sandbox.stockade())).flatten();
        if let Some(place) = &place
            && let Some(Entry { products, streams }) = place.read().await
        {
            return Ok((self.replay(sandbox, streams), Some(place.sources.clone().followed_by(&products))));
        }
        let mut _lease = None;
        if self.recipe.wants_prebuilt {
            // A one-shot run has waited before its sandbox was made. No wait may use up a sandbox's time.
            let limits = &self.spec.plan.limits;
            let may_wait =
                !self.spec.is_one_shot && limits.idle_timeout.min(limits.lifetime) == Duration::MAX;
            _lease = tokio::select! {
                lease = sandbox.stockade().prebuilt(self.language.language(), may_wait) => lease,
                () = sandbox.stopped(), if may_wait => None,
            };
        }
        let sources = place.as_ref().map_or(&self.recipe.files, |place| &place.sources);
        programs::seed(sandbox, sources, self.options.user.as_ref()).await?;
        let uses_languages_command = self.source.compile_command.is_none();
        let compiler = sandbox.take_prewarmed(|it| {
            uses_languages_command && it.compiles() == Some(self.language.language().name())
        });
        let out = job::compile_stage(sandbox, step, compiler, self.compile_options(), self.limits, child_io)
            .await?;
        if let Some(place) = place.filter(|_| out.success() && out.limits_hit.is_empty()) {
            self.keep(sandbox, place, &out).await;
        }
        Ok((out, None))
    }

    /// The compiler gets none of the run's arguments and variables.
    fn compile_options(&self) -> TaskOptions {
        let cwd = self.source.compile_command.as_ref().map(|_| self.paths.sources.clone());
        TaskOptions { user: self.options.user.clone(), cwd, ..TaskOptions::default() }
    }

    /// The key is all that the compiler is given: its command, its files, its sandbox and its limits.
    fn place(&self, stockade: &Stockade) -> Option<Place> {
        let Self { spec, language, recipe, limits, .. } = self;
        let has_mounts = spec.policy.has_mounts();
        if !recipe.is_cacheable
            || spec.policy.compile_cache_bytes() == 0
            || has_mounts && !self.ignores_mounts
        {
            return None;
        }
        let Caches { programs: cache, salt, .. } = stockade.engine.compile_caches()?;
        let sources = recipe.files.in_memory(MAX_SOURCE_BYTES, &self.paths.writable)?;
        let toolchain = if language.is_on_host() { language.language().fingerprint().ok()? } else { "" };
        let exec = job::exec(spec, recipe.compile.clone()?, self.compile_options(), limits);
        let plan = (&spec.plan.nodes, &spec.plan.image, &spec.plan.guest_filter, spec.plan.limits.disk);
        let settings = (toolchain, exec, plan, limits.command_limits(), limits.output, sources.items().len());
        let mut hash =
            Sha256::new_with_prefix(postcard::to_stdvec(&(settings, has_mounts.then_some(salt))).ok()?);
        for (path, item) in sources.items() {
            let file = match item {
                ManifestItem::Bytes { content, executable } => Some((content.as_slice(), executable)),
                _ => None,
            };
            let header = (path.as_os_str(), file.map(|(content, executable)| (content.len(), executable)));
            hash.update(postcard::to_stdvec(&header).ok()?);
            hash.update(file.map_or(&[][..], |(content, _)| content));
        }
        let max_age = if has_mounts { MAX_AGE_WITH_MOUNTS } else { MAX_AGE };
        Some(Place {
            cache: cache.clone(),
            tenant: stockade.owner.unique_name(),
            key: hex::encode(hash.finalize()),
            max_age,
            sources,
        })
    }

    /// The program has not run yet, so it has had no say in what is kept. A failure only costs a later compile.
    async fn keep(&self, sandbox: &Sandbox, Place { cache, tenant, key, .. }: Place, out: &ExecOutput) {
        let limit = self.spec.policy.compile_cache_bytes();
        let (folders, user) = ([&*self.paths.sources, &self.paths.build], self.options.user.clone());
        let products = sandbox.with_file_user(user).products(&folders, MAX_ENTRY_BYTES.min(limit / 2)).await;
        // A file beside the sources is output, which an export would miss if it came from the cache.
        let is_built = |products: &Manifest| {
            products.items().iter().all(|(path, _)| path.starts_with(&self.paths.build))
        };
        let Some(products) = products.ok().filter(|products| is_built(products) && sandbox.is_one_jobs())
        else {
            return;
        };
        let owner = &sandbox.stockade().owner;
        if owner.salt != 0 {
            owner.compiled.get_or_init(|| GroupEntries { cache: cache.clone(), tenant: tenant.clone() });
        }
        let entry =
            Entry { products, streams: [&out.stdout, &out.stderr].map(|stream| stream.bytes().into()) };
        if let Ok(Err(cause)) =
            tokio::task::spawn_blocking(move || cache.store(&tenant, &key, &entry, limit)).await
        {
            tracing::warn!("cannot keep a compiled program: {cause}");
        }
    }

    /// The result of a compile that did not have to run: the same output, and nothing used.
    fn replay(&self, sandbox: &Sandbox, streams: [Vec<u8>; 2]) -> ExecOutput {
        let [stdout, stderr] = streams.map(|bytes| {
            let mut capture = Capture::new(self.limits.output.unwrap_or(0));
            capture.push(&bytes);
            capture.finish()
        });
        let mut exit_report = ExitReport::new(Exit::Code(0), Duration::ZERO);
        exit_report.counters.cpu = Some(Duration::ZERO);
        let outcome = CommandOutcome {
            stage: Stage::Compile,
            policy: &self.spec.policy,
            limits: self.limits,
            host: sandbox.host(),
            image: sandbox.image(),
            exit_report,
            was_cancelled: false,
            was_oom_before_exec: false,
            was_confined: true,
        };
        outcome.into_output(stdout, stderr, Vec::new())
    }
}

impl Place {
    fn find(&self) -> Option<Found> {
        self.cache.find(&self.tenant, &self.key, self.max_age)
    }

    async fn read(&self) -> Option<Entry> {
        match self.find()? {
            small if small.size <= MAX_READ_INLINE => small.read(),
            large => tokio::task::spawn_blocking(|| large.read()).await.ok()?,
        }
    }
}
