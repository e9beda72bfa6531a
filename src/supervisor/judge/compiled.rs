//! A program that has been compiled once, and the sandboxes that it then runs in.
//!
//! The compiler's sandbox is never used again. Its files travel as archives that the host does not look into.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use super::validate;
use crate::discovery::template::Values;
use crate::language::{ProgramPaths, Recipe, Step};
use crate::packages::InstallOutcome;
use crate::supervisor::child::{ChildIo, Input};
use crate::supervisor::compile::Compilation;
use crate::supervisor::job::{self, Job};
use crate::supervisor::planner::SandboxSpec;
use crate::supervisor::{Sandbox, Stockade, programs};
use crate::task::{ProgramSource, TaskKind, TaskOptions};
use crate::wire::{ExecSpec, Plan};
use crate::{
    Error, ErrorCode, ExecOutput, Language, Limits, Manifest, OnOutputLimit, Policy, Result, Status, Task,
};

/// The most that a program's sources and build products come to. They wait in this process's memory.
const MAX_BUILD_BYTES: usize = 128 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Solution,
    Checker,
    Interactor,
}

pub(super) struct Compiled {
    stockade: Stockade,
    job: Job,
    /// With the policy's own limits.
    spec: SandboxSpec,
    /// `None` for a command.
    build: Option<Build>,
}

#[derive(Debug)]
pub(super) struct Build {
    files: Files,
    paths: ProgramPaths,
    values: Values,
}

#[derive(Debug)]
enum Files {
    /// Its sources, and its products if those came from the cache.
    Listed(Manifest),
    /// Each folder as the compiler left it.
    Archives(Vec<(PathBuf, Vec<u8>)>),
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Solution => "solution",
            Self::Checker => "checker",
            Self::Interactor => "interactor",
        })
    }
}

impl Compiled {
    /// Also returns the result of the stage that ran, which says why if there is no program. It is an error if its
    /// sandbox would show one of the `hidden` host paths.
    pub async fn new(
        stockade: &Stockade,
        policy: &Policy,
        mut task: Task,
        role: Role,
        hidden: Vec<PathBuf>,
    ) -> Result<(Option<Self>, Option<ExecOutput>)> {
        if role == Role::Solution {
            // A write for each print can cost more CPU time than the program itself.
            task.options.unset.push("PYTHONUNBUFFERED".into());
        }
        let job = Job::new(policy, task)?;
        let spec = stockade.spec_for(policy, &job).await?;
        validate::check_hidden(spec.plan.clone(), hidden).await?;
        let spec = spec.with_packages(stockade.packages_for(policy, &job.task).await?)?;
        if let Some(InstallOutcome::Failed(out)) = spec.packages.as_deref() {
            return Ok((None, Some(ExecOutput::clone(out))));
        }
        let mut compiled = Self { stockade: stockade.clone(), job, spec, build: None };
        let TaskKind::Program(source) = &compiled.job.task.kind else { return Ok((Some(compiled), None)) };
        let (build, out) = compiled.compile(source, role).await?;
        compiled.build = build;
        Ok((compiled.build.is_some().then_some(compiled), out))
    }

    async fn compile(
        &self,
        source: &ProgramSource,
        role: Role,
    ) -> Result<(Option<Build>, Option<ExecOutput>)> {
        let Job { task: Task { options, .. }, limits, compile_limits } = &self.job;
        let _cores = self.stockade.cores().take(self.stockade.group, &Limits::new()).await;
        let sandbox = self.stockade.create_cold(&self.spec, &self.job).await?.for_job();
        let (_, paths) = sandbox.programs().new_folder(&sandbox, options.user.clone())?;
        let language = sandbox.installed(self.stockade.registry().of(source)?).await?;
        let recipe = language.recipe(source, &paths, compile_limits, limits)?;
        let Some(step) = recipe.compile.clone().or(recipe.check.clone()) else {
            return Ok((
                Some(Build { files: Files::Listed(recipe.files), paths, values: recipe.values }),
                None,
            ));
        };
        let compilation = Compilation {
            spec: &self.spec,
            language: &language,
            source,
            paths: &paths,
            recipe: &recipe,
            options,
            limits: compile_limits,
            // The same one comes with every submission.
            ignores_mounts: role != Role::Solution,
        };
        let (out, cached) = compilation.run(&sandbox, step, &mut ChildIo::default()).await?;
        let mut out = unless_stopped(Ok(out))?;
        if !out.success() {
            return Ok((None, Some(out)));
        }
        let Recipe { files, compile, values, .. } = recipe;
        let files = match cached.or(compile.is_none().then_some(files)) {
            Some(files) => Files::Listed(files),
            None => match archive(&sandbox.with_file_user(options.user.clone()), &paths).await {
                Ok(archives) => Files::Archives(archives),
                Err(error) if error.code() == ErrorCode::Internal || sandbox.is_stopped() => {
                    return Err(error);
                }
                Err(error) => {
                    out.add_remark(error.cause(), None);
                    return Ok((None, Some(out)));
                }
            },
        };
        Ok((Some(Build { files, paths, values }), Some(out)))
    }

    /// Its own, before any case's.
    pub fn limits(&self) -> &Limits {
        &self.job.limits
    }

    /// A checker's or an interactor's. One that quotes a long output must not be killed for it.
    pub fn helper_limits(&self) -> Limits {
        self.job.limits.on_output_limit(OnOutputLimit::Truncate)
    }

    pub fn language(&self) -> Option<&Language> {
        self.stockade.engine.planner.language_of(&self.job.task).ok().flatten()
    }

    pub fn can_be_stateless(&self) -> bool {
        self.spec.image.is_none()
    }

    /// A new sandbox with the program's files, and with `more`.
    pub async fn sandbox(&self, limits: &Limits, is_stateless: bool, more: &Manifest) -> Result<Sandbox> {
        // The other limits are each command's own.
        let policy = self.spec.policy.clone().limits(Limits { disk: limits.disk, ..Limits::new() });
        let Plan { nodes, image, .. } = Plan::clone(&self.spec.plan);
        let plan = policy.plan_with(nodes, image, self.stockade.engine.planner.has_host_root)?;
        let mut spec = self.spec.clone();
        spec.plan = Arc::new(if is_stateless { policy.stateless(&plan)? } else { plan });
        let sandbox = self.stockade.create(&spec).await?;
        let user = self.job.task.options.user.as_ref();
        match self.build.as_ref().map(|build| &build.files) {
            Some(Files::Listed(files)) => programs::seed(&sandbox, files, user).await?,
            Some(Files::Archives(archives)) => {
                for (folder, archive) in archives {
                    let mut writer = sandbox.with_file_user(user.cloned()).write_archive(folder).await?;
                    writer.write(archive).await?;
                    writer.finish().await?;
                }
            }
            None => {}
        }
        programs::seed(&sandbox, more, user).await?;
        Ok(sandbox)
    }

    pub async fn run(
        &self,
        sandbox: &Sandbox,
        args: &[std::ffi::OsString],
        limits: &Limits,
        stdin: Arc<Vec<u8>>,
    ) -> Result<ExecOutput> {
        let (step, options) = self.step(sandbox, args, limits).await?;
        let mut child_io = ChildIo { input: Input::Bytes(stdin), ..ChildIo::default() };
        unless_stopped(job::run_stage(sandbox, step, None, options, limits, &mut child_io).await)
    }

    pub async fn exec_spec(
        &self,
        sandbox: &Sandbox,
        args: &[std::ffi::OsString],
        limits: &Limits,
    ) -> Result<ExecSpec> {
        let (step, options) = self.step(sandbox, args, limits).await?;
        Ok(job::exec(sandbox.spec(), step, options, limits))
    }

    async fn step(
        &self,
        sandbox: &Sandbox,
        args: &[std::ffi::OsString],
        limits: &Limits,
    ) -> Result<(Step, TaskOptions)> {
        let mut options = self.job.task.options.clone();
        options.args.extend_from_slice(args);
        let step = match (&self.job.task.kind, &self.build) {
            (TaskKind::Command(program), _) => job::bare(program.clone()),
            (TaskKind::Program(source), Some(build)) => {
                let language = sandbox.installed(self.stockade.registry().of(source)?).await?;
                language.run_step(&build.values, &build.paths, limits)
            }
            (TaskKind::Program(_), None) => {
                return Err(Error::internal("run a case", "nothing was compiled"));
            }
        };
        Ok((step, options))
    }

    /// Whether this error says that the compiler succeeded and made nothing that runs, as for a library.
    pub fn lacks_executable(&self, error: &Error) -> bool {
        self.build.is_some() && matches!(error.code(), ErrorCode::ProgramNotFound | ErrorCode::NotExecutable)
    }

    pub fn file_user(&self) -> Option<String> {
        self.job.task.options.user.clone()
    }
}

/// A command that was killed with its sandbox, as at a shutdown, has no verdict.
fn unless_stopped(result: Result<ExecOutput>) -> Result<ExecOutput> {
    result.and_then(|out| if out.status == Status::Cancelled { Err(Error::stopped()) } else { Ok(out) })
}

async fn archive(sandbox: &Sandbox, paths: &ProgramPaths) -> Result<Vec<(PathBuf, Vec<u8>)>> {
    let (mut archives, mut room) = (Vec::new(), MAX_BUILD_BYTES);
    for folder in [&paths.sources, &paths.build] {
        let (mut reader, mut archive) = match sandbox.read_archive(folder).await {
            Err(error) if error.code() == ErrorCode::NotFound && !sandbox.is_stopped() => continue,
            reader => (reader?, Vec::new()),
        };
        while let Some(chunk) = reader.next_chunk().await? {
            let too_large = || Error::too_large("the sources and what was built from them exceed 128 MiB");
            room = room.checked_sub(chunk.len()).ok_or_else(too_large)?;
            archive.extend(chunk);
        }
        archives.push((folder.clone(), archive));
    }
    Ok(archives)
}
