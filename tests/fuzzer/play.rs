//! Runs one case through the public API, and records what came of it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use stockade::{Child, Command, Event, ExecOutput, Limits, Policy, Result, Sandbox, Stage, Stockade};
use tokio::task::JoinSet;

use crate::case::{Case, Program};

const INTERPRETER: &str = "/interpreter";
/// What a case has unless it says otherwise: small, so that no action is slow to emulate.
const LIMITS: [(&str, &str); 6] = [
    ("timeout", "4s"),
    ("cpu_time", "unlimited"),
    ("memory", "16MiB"),
    ("disk", "1MiB"),
    ("processes", "16"),
    ("output", "64KiB"),
];

pub struct Outcome {
    pub limits: Limits,
    /// One for each program.
    pub runs: Vec<Result<Run>>,
    pub file_calls: Vec<Result<Vec<u8>>>,
}

#[derive(Default)]
pub struct Run {
    /// None if the caller dropped it.
    pub result: Option<ExecOutput>,
    /// Its stdout and its stderr, if they were taken as events.
    pub streams: [Vec<u8>; 2],
}

/// The places in `case` are filled in. An export goes into the folder `exports`.
pub async fn play(stockade: &Stockade, case: &Case, interpreter: &Path, exports: PathBuf) -> Result<Outcome> {
    let policy = policy(case)?.read_at(interpreter, INTERPRETER);
    let mut outcome =
        Outcome { limits: policy.limits_of(Stage::Run), runs: Vec::new(), file_calls: Vec::new() };
    if let [program] = &case.programs[..]
        && (program.handling == "wait" || program.handling.starts_with("abandon"))
        && !case.has("fetch")
        && !case.has("export")
    {
        outcome.runs.push(await_or_abandon(program, stockade.run(&policy, command(case, program))).await);
        return Ok(outcome);
    }

    let sandbox = stockade.sandbox_for(&policy, &Command::new(INTERPRETER).into()).await?;
    let mut running = JoinSet::new();
    let mut runs = Vec::new();
    for (index, program) in case.programs.iter().enumerate() {
        let run = handle(sandbox.clone(), program.clone(), command(case, program));
        if case.has("together") {
            running.spawn(async move { (index, run.await) });
        } else {
            runs.push((index, run.await));
        }
    }
    runs.extend(running.join_all().await);
    runs.sort_by_key(|(index, _)| *index);
    outcome.runs = runs.into_iter().map(|(_, run)| run).collect();

    for path in case.values("fetch").map(String::from).collect::<Vec<_>>() {
        outcome.file_calls.push(sandbox.read_file(path).await);
    }
    if case.has("export") {
        let read = |file: PathBuf| fs::read(exports.join(file)).unwrap_or_default();
        let files = sandbox.export(&exports).await;
        outcome.file_calls.push(files.map(|files| files.into_iter().flat_map(read).collect()));
    }
    Ok(outcome)
}

fn policy(case: &Case) -> Result<Policy> {
    let base = case.values("extends").last().unwrap_or("default");
    let [allow, deny] = ["allow", "deny"].map(|name| case.values(name).collect::<Vec<_>>());
    let policy: Policy =
        format!("extends = {base:?}\n[syscalls]\nallow = {allow:?}\ndeny = {deny:?}").parse()?;
    let chosen = case.values("limit").map(|limit| limit.split_once(' ').unwrap_or((limit, "")));
    let limits =
        LIMITS.into_iter().chain(chosen).try_fold(Limits::new(), |all, (key, value)| all.set(key, value))?;
    let policy = case.values("read").fold(policy.limits(limits), Policy::read);
    Ok(case.values("write").fold(policy, Policy::write))
}

fn command(case: &Case, program: &Program) -> Command {
    let command = Command::new(INTERPRETER).arg(program.lowered());
    case.values("stdin").fold(command, |command, length| command.stdin(vec![b'.'; length.parse().unwrap()]))
}

async fn await_or_abandon(program: &Program, run: impl Future<Output = Result<ExecOutput>>) -> Result<Run> {
    let result = match program.handling.strip_prefix("abandon ") {
        Some(time) => tokio::time::timeout(Duration::from_millis(time.parse().unwrap()), run).await.ok(),
        None => Some(run.await),
    };
    Ok(Run { result: result.transpose()?, ..Run::default() })
}

async fn handle(sandbox: Sandbox, program: Program, command: Command) -> Result<Run> {
    let words: Vec<_> = program.handling.split(' ').collect();
    if let ["wait"] | ["abandon", _] = words[..] {
        return await_or_abandon(&program, sandbox.exec(command)).await;
    }
    let (mut child, mut run) = (sandbox.spawn(command).await?, Run::default());
    child.stdin = None;
    if let [_, .., actions] = words[..] {
        let actions: usize = actions.parse().unwrap();
        while run.streams[1].iter().filter(|byte| **byte == b';').count() < actions
            && run.hear(&mut child).await
        {}
    }
    match words[..] {
        ["watch"] => {}
        ["drop", _] => return Ok(run),
        ["cancel", _] => child.cancel(),
        ["stop", _] => sandbox.stop().await,
        ["signal", signal, _] => child.signal(signal.parse().unwrap())?,
        _ => panic!("{:?} is no way to handle a program", program.handling),
    }
    while run.hear(&mut child).await {}
    Ok(Run { result: Some(child.wait().await?), ..run })
}

impl Run {
    async fn hear(&mut self, child: &mut Child) -> bool {
        match child.next_event().await {
            Some(Event::Stdout(chunk)) => self.streams[0].extend(chunk.bytes()),
            Some(Event::Stderr(chunk)) => self.streams[1].extend(chunk.bytes()),
            _ => return false,
        }
        true
    }

    pub fn text(&self, stream: usize) -> String {
        match &self.result {
            Some(out) if self.streams[stream].is_empty() => [&out.stdout, &out.stderr][stream].text().into(),
            _ => String::from_utf8_lossy(&self.streams[stream]).into(),
        }
    }
}
