//! A task from start to end: its files, its compile stage and its run stage.

use std::path::Path;

use super::child::{Input, Wires};
use super::{Sandbox, step};
use crate::language::Step;
use crate::task::{Options, Subject};
use crate::wire::{Exec, WORKSPACE};
use crate::{Error, ExecOutput, Limits, Result, Stage, Task};

pub(super) async fn run(sandbox: &Sandbox, task: Task, mut wires: Wires) -> Result<ExecOutput> {
    task.check()?;
    let Task { subject, mut options } = task;
    let limits = sandbox.policy().limits_of(Stage::Run).narrowed(&options.limits)?;
    if limits.disk != Some(sandbox.disk()) {
        return Err(Error::request(
            "disk is one limit for the whole sandbox: set it in the sandbox's policy",
        ));
    }
    if let Some(bytes) = options.stdin.take() {
        wires.input = Input::Bytes(bytes);
    }
    let source = match subject {
        Subject::Program(source) => source,
        Subject::Command(program) => {
            let step = Step { argv: vec![program], env: Vec::new() };
            return step::run(
                sandbox,
                Stage::Run,
                exec(sandbox, step, options, &limits),
                &limits,
                &mut wires,
            )
            .await;
        }
    };

    let compile_limits = sandbox.policy().limits_of(Stage::Compile);
    let language = sandbox.stockade().registry().of(&source)?;
    let recipe =
        language.recipe(&source, &sandbox.next_place(), &compile_limits.bounds(), &limits.bounds())?;
    sandbox.seed(&recipe.files).await?;
    let mut compile = None;
    if let Some(step) = recipe.compile {
        let exec = exec(sandbox, step, Options::default(), &compile_limits);
        let mut out = step::run(sandbox, Stage::Compile, exec, &compile_limits, &mut wires).await?;
        if !out.success() {
            // Some compilers write their diagnostics to stdout.
            if out.stderr.written() == 0 {
                std::mem::swap(&mut out.stdout, &mut out.stderr);
            }
            return Ok(out);
        }
        compile = Some(Box::new(out));
    }
    let out =
        step::run(sandbox, Stage::Run, exec(sandbox, recipe.run, options, &limits), &limits, &mut wires)
            .await?;
    Ok(ExecOutput { compile, ..out })
}

fn exec(sandbox: &Sandbox, step: Step, options: Options, limits: &Limits) -> Exec {
    let terminal = options.terminal.map(|_| ("TERM".into(), "xterm-256color".into()));
    let policy = sandbox.policy().variables().iter().map(|(name, value)| (name.into(), value.into()));
    let variables = terminal.into_iter().chain(step.env).chain(policy).chain(options.env);
    Exec {
        argv: [step.argv, options.args].concat(),
        env: sandbox.environment().with(&limits.bounds(), variables),
        cwd: options.cwd.map_or(WORKSPACE.into(), |cwd| Path::new(WORKSPACE).join(cwd).into()),
        terminal: options.terminal,
    }
}
