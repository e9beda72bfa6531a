//! A task from start to end: its files, its compile stage and its run stage.

use std::ffi::OsString;
use std::path::PathBuf;

use super::child::{ChildIo, Input};
use super::compile::Compilation;
use super::images::RootImage;
use super::input_file::StdinFile;
use super::planner::SandboxSpec;
use super::prewarm::Prewarmed;
use super::{Sandbox, programs, step};
use crate::error::Context;
use crate::language::{ProgramPaths, Step, python};
use crate::packages::InstallOutcome;
use crate::task::{ProgramSource, TaskKind, TaskOptions};
use crate::wire::{ClockMode, CommandSpec, DEFAULT_STACK, ExecSpec, PassedAs, User, WORKSPACE};
use crate::{Command, Error, ErrorCode, ExecOutput, Limits, Manifest, Policy, Result, Stage, Task};

/// A task that has been checked, with its limits under a policy.
pub(super) struct Job {
    pub task: Task,
    pub limits: Limits,
    pub compile_limits: Limits,
}

impl Job {
    pub fn new(policy: &Policy, task: Task) -> Result<Self> {
        Self::within(policy, policy.limits_of(Stage::Run), task)
    }

    /// `limits` stand in for the policy's run stage.
    pub fn within(policy: &Policy, limits: Limits, task: Task) -> Result<Self> {
        task.check()?;
        task.options.env.iter().try_for_each(|(name, value)| policy.check_no_secret(name, value))?;
        if let TaskKind::Program(source) = &task.kind {
            source.host_paths().into_iter().try_for_each(|path| policy.check_copy(path))?;
        }
        let limits = limits.narrowed(&task.options.limits)?;
        let compile_limits = policy.limits_of(Stage::Compile).narrowed(&task.options.compile_limits)?;
        Ok(Self { task, limits, compile_limits })
    }
}

pub(super) async fn run(sandbox: &Sandbox, job: Job, mut child_io: ChildIo) -> Result<ExecOutput> {
    let sandbox = &sandbox.for_job();
    child_io.description = job.task.describe();
    sandbox.stockade().learn_versions_for(sandbox.policy(), &job).await?;
    let Job { task: Task { kind, mut options }, limits, compile_limits } = job;
    match sandbox.packages() {
        Some(InstallOutcome::Failed(out)) => {
            child_io.started.take().map(|started| started.send(0));
            return Ok(sandbox.with_changes(ExecOutput::clone(out)).await);
        }
        Some(InstallOutcome::Ready(set)) if options.packages.iter().all(|spec| set.specs.contains(spec)) => {}
        None if options.packages.is_empty() => {}
        _ => {
            return Err(Error::request("a sandbox gets its packages when it is made: see Stockade::install"));
        }
    }
    if limits.disk != Some(sandbox.disk()) {
        return Err(Error::request(
            "disk is one limit for the whole sandbox: set it in the sandbox's policy",
        ));
    }
    if let Some(bytes) = options.stdin.take() {
        child_io.input = Input::Bytes(bytes);
    }
    let out = match kind {
        TaskKind::Command(program) => {
            run_stage(sandbox, bare(program), None, options, &limits, &mut child_io).await
        }
        TaskKind::Program(source) => {
            let programs = sandbox.programs();
            programs.clear(sandbox).await;
            let (guard, paths) = programs.new_folder(sandbox, options.user.clone())?;
            let out =
                run_program(sandbox, &source, &paths, options, &limits, &compile_limits, &mut child_io).await;
            drop(guard);
            programs.clear(sandbox).await;
            out
        }
    };
    Ok(sandbox.with_changes(out?).await)
}

async fn run_program(
    sandbox: &Sandbox,
    source: &ProgramSource,
    paths: &ProgramPaths,
    options: TaskOptions,
    limits: &Limits,
    compile_limits: &Limits,
    child_io: &mut ChildIo,
) -> Result<ExecOutput> {
    let language = sandbox.installed(sandbox.stockade().registry().of(source)?).await?;
    let recipe = language.recipe(source, paths, compile_limits, limits)?;
    let (mut compile, mut unwritten) = (None, Some(recipe.files.clone()));
    if let Some(step) = recipe.compile.clone() {
        let (spec, language, recipe, options, limits) =
            (sandbox.spec(), &language, &recipe, &options, compile_limits);
        let compilation =
            Compilation { spec, language, source, paths, recipe, options, limits, ignores_mounts: false };
        // Boxed, so that the future of a run with no compile stage stays small.
        let (out, cached) = Box::pin(compilation.run(sandbox, step, child_io)).await?;
        if !out.success() {
            return Ok(out);
        }
        (compile, unwritten) = (Some(Box::new(out)), cached);
    }
    // Code that even an empty disk could not hold is over its limit.
    let fits = |argv: &Vec<OsString>| argv.iter().all(|arg| arg.len() as u64 <= sandbox.disk());
    let inline = recipe.inline.filter(fits);
    let files = unwritten.map(|manifest| Files { manifest, sources: paths.sources.clone(), inline });
    let out = run_stage(sandbox, recipe.run, files, options, limits, child_io).await?;
    Ok(ExecOutput { compile, ..out })
}

pub(super) async fn compile_stage(
    sandbox: &Sandbox,
    step: Step,
    compiler: Option<Prewarmed>,
    options: TaskOptions,
    limits: &Limits,
    child_io: &mut ChildIo,
) -> Result<ExecOutput> {
    let mut out = run_step(sandbox, Stage::Compile, step, compiler, options, limits, child_io).await?;
    // Some compilers write their diagnostics to stdout.
    if !out.success() && out.stderr.written() == 0 {
        std::mem::swap(&mut out.stdout, &mut out.stderr);
    }
    Ok(out)
}

/// What a program needs in place, unless it has just been compiled there.
pub(super) struct Files {
    manifest: Manifest,
    sources: PathBuf,
    /// A command line that holds the code itself, for when the files cannot be written.
    inline: Option<Vec<OsString>>,
}

/// Writes `files` and runs the run stage, in the prewarmed process if that can run this command.
pub(super) async fn run_stage(
    sandbox: &Sandbox,
    step: Step,
    files: Option<Files>,
    options: TaskOptions,
    limits: &Limits,
    child_io: &mut ChildIo,
) -> Result<ExecOutput> {
    let (own_args, user) = (..step.argv.len(), options.user.clone());
    let mut exec = self::exec(sandbox.spec(), step, options, limits);
    exec.terminal = exec.terminal.map(|size| child_io.resized.unwrap_or(size));
    let whole_input = match std::mem::take(&mut child_io.input) {
        Input::Bytes(bytes) if exec.terminal.is_none() && StdinFile::suits(&bytes) => Some(bytes),
        other => {
            child_io.input = other;
            None
        }
    };
    let prewarmed = sandbox.take_prewarmed(|_| true).filter(|it| it.compiles().is_none());
    let mut prewarmed = match prewarmed.filter(|it| whole_input.is_none() || it.takes_input_file()) {
        Some(prewarmed) => prewarmed.narrowed_to(&exec, limits.command_limits()).await,
        None => None,
    };
    // The process can write a small program itself, which saves a worker. But an export would take that for output.
    let own_files = files.as_ref().filter(|_| child_io.is_last);
    let (script, small) = match prewarmed.as_ref().is_some_and(Prewarmed::is_python) {
        true => {
            (own_files.and_then(|it| python::lone_script(&it.manifest, &it.sources, sandbox.disk())), None)
        }
        false => (None, own_files.and_then(|it| programs::small_files(sandbox, &it.manifest, limits))),
    };
    if let Some(small) = small {
        exec.files = small;
    } else if let (Some(files), None) = (&files, script)
        && let Err(error) = programs::seed(sandbox, &files.manifest, user.as_ref()).await
    {
        // Pass the code as an argument instead. It may be the very program that frees the full disk.
        let mut inline = files.inline.clone().filter(|_| error.code() == ErrorCode::TooLarge).ok_or(error)?;
        sandbox.environment().redirect(&mut inline);
        exec.argv.splice(own_args, inline);
        prewarmed = None;
    }
    let proxy_guard = sandbox.proxy_guard();
    let mut input_file = None;
    if let Some(bytes) = whole_input {
        let empty = prewarmed.as_mut().and_then(Prewarmed::take_input_file).map_or_else(StdinFile::empty, Ok);
        input_file =
            Some(empty.doing("copy the input")?.filled(sandbox, bytes).await.doing("copy the input")?);
    }
    let launched = match prewarmed {
        Some(prewarmed) => prewarmed.begin(sandbox, &exec, script, input_file.as_ref()).await?,
        None => {
            let spec = CommandSpec::guest(limits.command_limits(), ClockMode::FromStart);
            let spec = CommandSpec { keeps_background: sandbox.keeps_background(), ..spec };
            step::launch(sandbox, &exec, spec, input_file.as_ref()).await?
        }
    };
    step::run(sandbox, Stage::Run, launched, proxy_guard, limits, child_io).await
}

/// Runs one of Stockade's own commands, which prepares the sandbox, under the install stage's limits.
pub(super) async fn install(sandbox: &Sandbox, command: Command) -> Result<ExecOutput> {
    let (program, options) = command.into_parts();
    let limits = sandbox.policy().limits_of(Stage::Install);
    run_step(sandbox, Stage::Install, bare(program), None, options, &limits, &mut ChildIo::default()).await
}

pub(super) fn bare(program: OsString) -> Step {
    Step { argv: vec![program], env: Vec::new() }
}

/// A stage that comes before the run.
async fn run_step(
    sandbox: &Sandbox,
    stage: Stage,
    step: Step,
    compiler: Option<Prewarmed>,
    options: TaskOptions,
    limits: &Limits,
    child_io: &mut ChildIo,
) -> Result<ExecOutput> {
    let exec = exec(sandbox.spec(), step, options, limits);
    let proxy_guard = sandbox.proxy_guard();
    let compiler = match compiler {
        Some(compiler) => compiler.narrowed_to(&exec, limits.command_limits()).await,
        None => None,
    };
    let launched = match compiler {
        Some(compiler) => compiler.begin(sandbox, &exec, None, None).await?,
        None => {
            let spec = CommandSpec::guest(limits.command_limits(), ClockMode::FromStart);
            step::launch(sandbox, &exec, spec, None).await?
        }
    };
    step::run(sandbox, stage, launched, proxy_guard, limits, child_io).await
}

pub(super) fn exec(spec: &SandboxSpec, mut step: Step, options: TaskOptions, limits: &Limits) -> ExecSpec {
    let (policy, environment, image) = (&spec.policy, &spec.environment, spec.image.as_deref());
    environment.redirect(&mut step.argv);
    let terminal = options.terminal.map(|_| ("TERM".into(), "xterm-256color".into()));
    let proxy = crate::egress::variables(policy);
    let cwd = policy
        .working_directory(image.map_or(WORKSPACE.as_ref(), |image| &image.cwd), options.cwd.as_deref())
        .into();
    // LeakSanitizer traces the program at its exit, and fails it if it cannot.
    let leaks = (!policy.allows_call("ptrace")).then(|| ("LSAN_OPTIONS".into(), "detect_leaks=0".into()));
    // Or `git status` would rewrite the index, and conflict with the host's next one.
    let git = policy.has_review().then(|| ("GIT_OPTIONAL_LOCKS".into(), "0".into()));
    let policy = policy.variables().iter().map(|(name, value)| (name.into(), value.into()));
    let is_unset = |name: &_| options.unset.contains(name) && !options.env.iter().any(|(set, _)| set == name);
    let variables = terminal
        .into_iter()
        .chain(leaks)
        .chain(git)
        .chain(proxy)
        .chain(step.env)
        .chain(policy)
        .chain(options.env.iter().cloned());
    let mut env = environment.with(&limits.command_limits(), options.user.is_some(), variables);
    spec.package_set().inspect(|set| set.extend(&mut env));
    env.retain(|(name, _)| !is_unset(name));
    ExecSpec {
        fallbacks: options.fallbacks,
        argv: [step.argv, options.args].concat(),
        env,
        cwd,
        merges_output: options.merges_output,
        stack: limits.stack.unwrap_or(DEFAULT_STACK),
        terminal: options.terminal,
        passed_as: PassedAs::Stdin,
        files: Vec::new(),
        user: options.user.map(User::Named).or(image.map(RootImage::default_user)),
    }
}
