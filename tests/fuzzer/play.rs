//! Runs one case through the public API, and records what came of it.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use stockade::{
    Background, Cell, CellOutput, Child, Command, Event, ExecOutput, Interpreter, Judge, Limits, Manifest,
    OnOutputLimit, Policy, Result, Sandbox, ShellCommand, Stage, Stockade, Task, TestData,
};
use tokio::task::JoinSet;

use crate::calls::{Caller, Calls};
use crate::case::{Case, Program};
use crate::oracle::Mode;
use crate::support;

/// How often the `during` calls are made, if the programs last that long.
const ROUNDS: usize = 3;
/// Puts Python's two pipes to the supervisor where the grammar expects them.
const HAND_OVER: &str = "import os
others = [fd for fd in map(int, os.listdir('/proc/self/fd')) if fd > 2 and os.path.exists(f'/proc/self/fd/{fd}')]
for fd, at in zip([fd for fd in others if fd not in (50, 51)], (50, 51)): os.dup2(fd, at)";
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

#[derive(Clone)]
pub struct Root {
    pub mode: Mode,
    pub image: Option<String>,
}

pub struct Outcome {
    pub limits: Limits,
    /// One for each program.
    pub runs: Vec<Result<Run>>,
    pub calls: Calls,
}

#[derive(Default)]
pub struct Run {
    /// None if the caller dropped it, or it was a cell or a command of the shell.
    pub result: Option<ExecOutput>,
    pub cell: Option<CellOutput>,
    pub shell: Option<ExecOutput>,
    /// Its stdout and its stderr, if they were taken as events or from a cell.
    pub streams: [Vec<u8>; 2],
}

/// The places in `case` are filled in. Exports and snapshots go beside `folder`.
pub async fn play(
    stockade: &Stockade,
    root: &Root,
    case: &Case,
    interpreter: &Path,
    folder: &Path,
    secret: &Path,
) -> Result<Outcome> {
    // The images have no compiler, and a host folder as the workspace would not hold the interpreter.
    let can_compile =
        root.image.is_none() && !case.values("write").any(|mount| mount.ends_with(":/workspace"));
    let compiled = case.programs.first().filter(|_| case.has("compiled") && can_compile);
    let widest = widest_policy(root, case)?;
    // With a mount, nothing would be cached.
    let widest = if compiled.is_some() { widest } else { widest.read_at(interpreter, INTERPRETER) };
    let mut chosen = case.values("limit").map(|limit| limit.split_once(' ').unwrap_or((limit, "")));
    let policy =
        widest.clone().limits(chosen.try_fold(Limits::new(), |all, (key, value)| all.set(key, value))?);
    let limits = policy.limits_of(Stage::Run);
    if case.has("judged") {
        let runs = judge_all(stockade, &policy, case, secret).await?;
        return Ok(Outcome {
            limits: limits.on_output_limit(OnOutputLimit::Kill),
            runs,
            calls: Calls::default(),
        });
    }
    if let Some(program) = compiled {
        let run = run_twice(stockade, &policy, interpreter, program).await;
        return Ok(Outcome { limits, runs: vec![run], calls: Calls::default() });
    }
    let needs_python = case.needs_python();
    let kind: Task = if needs_python {
        stockade::Program::new("python", "").into()
    } else {
        Command::new(INTERPRETER).into()
    };
    if case.has("pooled") {
        // The case's own limits then narrow a sandbox that is already built. Python's are wider.
        stockade.prepare(if needs_python { &policy } else { &widest }, kind.clone()).await?;
    }
    if let [program] = &case.programs[..]
        && (program.handling == "wait" || program.handling.starts_with("abandon"))
        && !["during", "fetch", "export", "keep"].iter().any(|name| case.has(name))
    {
        let run = await_or_abandon(program, stockade.run(&policy, task(case, program))).await;
        return Ok(Outcome { limits, runs: vec![run], calls: Calls::default() });
    }

    let sandbox = match case.has("keep") {
        true => stockade.sandbox(&policy.clone().background(Background::Keep)).await?,
        false => stockade.sandbox_for(&policy, &kind).await?,
    };
    let caller = Caller { stockade, policy: &policy, sandbox: &sandbox, folder };
    let (mut calls, has_ended) = (Calls::default(), AtomicBool::new(false));
    let programs = async {
        let runs = run_all(case, &sandbox).await;
        has_ended.store(true, Ordering::Relaxed);
        runs
    };
    let during = case.values("during").collect::<Vec<_>>().repeat(ROUNDS);
    let racing = async {
        for line in during {
            calls.make(&caller, line).await;
            if has_ended.load(Ordering::Relaxed) {
                break;
            }
            calls.raced += 1;
        }
    };
    let (runs, ()) = tokio::join!(programs, racing);
    let fetches = case.values("fetch").map(|path| format!("read {path}"));
    for line in fetches.chain(case.has("export").then(|| "export".into())).collect::<Vec<_>>() {
        calls.make(&caller, &line).await;
    }
    // The rest are still running when the sandbox is dropped.
    for process in sandbox.processes().into_iter().step_by(2) {
        calls.stop(&process).await;
    }
    Ok(Outcome { limits, runs, calls })
}

async fn run_all(case: &Case, sandbox: &Sandbox) -> Vec<Result<Run>> {
    let (mut running, mut runs, python) = (JoinSet::new(), Vec::new(), sandbox.interpreter());
    for (index, program) in case.programs.iter().enumerate() {
        let run = handle(sandbox.clone(), program.clone(), task(case, program));
        if program.is_cell() {
            runs.push((index, run_cell(&python, program).await));
        } else if program.is_in_shell() {
            runs.push((index, run_in_shell(sandbox, program).await));
        } else if case.has("together") {
            running.spawn(async move { (index, run.await) });
        } else {
            runs.push((index, run.await));
        }
    }
    runs.extend(running.join_all().await);
    runs.sort_by_key(|(index, _)| *index);
    runs.into_iter().map(|(_, run)| run).collect()
}

/// The second run has what the first left in the compile cache, which its actions must not have changed.
async fn run_twice(
    stockade: &Stockade,
    policy: &Policy,
    interpreter: &Path,
    program: &Program,
) -> Result<Run> {
    let main =
        "#include <unistd.h>\nint main(int count, char **words) { return execv(\"interpreter\", words); }";
    let files = Manifest::new().file("main.c", main).copy(interpreter, "interpreter");
    let task = stockade::Program::from_files("c", "main.c", files).args([program.lowered()]);
    stockade.run(policy, task.clone()).await?;
    await_or_abandon(program, stockade.run(policy, task)).await
}

/// An interactor reads all that the solution writes, and never rejects it.
async fn judge_all(
    stockade: &Stockade,
    policy: &Policy,
    case: &Case,
    answer: &Path,
) -> Result<Vec<Result<Run>>> {
    let of_program =
        |program: &Program| stockade::Case::new("").args([program.lowered()]).expect(TestData::file(answer));
    let mut judge =
        Judge::new(Command::new(INTERPRETER)).cases(case.programs.iter().map(of_program)).parallel(1);
    if case.has("interactor") {
        judge = judge.interactor(Command::new("/bin/sh").args(["-c", "exec cat > /dev/null"]));
    }
    let cases = stockade.judge(policy, judge).await?.cases;
    Ok(cases.into_iter().map(|case| Ok(Run { result: case.result, ..Run::default() })).collect())
}

/// A line of a policy. It is empty without root, which the setting needs.
pub fn disk_folder() -> String {
    if support::is_root() { format!("image.disk_folder = {:?}", std::env::temp_dir()) } else { String::new() }
}

/// The case's policy, but for its own limits.
fn widest_policy(root: &Root, case: &Case) -> Result<Policy> {
    let base = case.values("extends").last().unwrap_or("default");
    let [allow, deny] = ["allow", "deny"].map(|name| case.values(name).collect::<Vec<_>>());
    let mut text = format!("extends = {base:?}\nsyscalls.allow = {allow:?}\nsyscalls.deny = {deny:?}\n");
    if case.has("disk_folder") {
        text += &disk_folder();
    }
    let policy = root.mode.policy(&text, root.image.as_deref())?;
    let limits = LIMITS.into_iter().try_fold(Limits::new(), |all, (key, value)| all.set(key, value))?;
    let policy = case.values("read").fold(policy.limits(limits), Policy::read);
    let policy = case.values("host").fold(policy, Policy::allow_host);
    let policy = case.values("secret").fold(policy, |policy, line| {
        let [file, host, ca_file] = Vec::from_iter(line.split(' '))[..] else {
            panic!("secret FILE HOST CA_FILE")
        };
        policy.secret("API_KEY", stockade::Secret::from_file(file).host(host).ca_file(ca_file))
    });
    let reviewed = case.values("review").filter(|_| support::can_review());
    let policy = reviewed.fold(policy, Policy::review);
    // A judge refuses a writable host folder, and a review refuses one that is the reviewed folder too.
    let is_reviewed = |mount: &str| {
        case.values("review").any(|reviewed| reviewed.split(':').next() == mount.split(':').next())
    };
    let writable = case.values("write").filter(|mount| !case.has("judged") && !is_reviewed(mount));
    Ok(writable.fold(policy, Policy::write))
}

fn task(case: &Case, program: &Program) -> Task {
    let stdin = case.values("stdin").last().map(|length| vec![b'.'; length.parse().unwrap()]);
    if !case.has("python") {
        let mut command = Command::new(INTERPRETER).arg(program.lowered());
        if program.handling == "start" {
            // A background process would otherwise have no timeout, and no end to its input.
            command = command.limits(Limits::new().set("timeout", LIMITS[0].1).unwrap()).stdin("");
        }
        // Without host root there is only one user.
        let command = case.values("user").filter(|_| support::is_root()).fold(command, Command::user);
        return stdin.into_iter().fold(command, Command::stdin).into();
    }
    // Only an interpreter that the pool started has that folder in its first environment.
    let code = format!(
        "import os\nif b'/ahead' in open('/proc/self/environ', 'rb').read(): os.write(2, b'@pooled 1;')\nos.execv({})",
        python_arguments(program)
    );
    stdin.into_iter().fold(stockade::Program::new("python", code), stockade::Program::stdin).into()
}

fn python_arguments(program: &Program) -> String {
    format!("{INTERPRETER:?}, [{INTERPRETER:?}, {:?}]", program.lowered())
}

async fn run_cell(python: &Interpreter, program: &Program) -> Result<Run> {
    let start = if program.handling.starts_with("cell exec") { "execv(" } else { "spawnv(os.P_WAIT, " };
    let code = format!("{HAND_OVER}\nos.{start}{})", python_arguments(program));
    let out = python.run(Cell::new(code).timeout(program.cell_timeout())).await?;
    Ok(Run {
        streams: [&out.stdout, &out.stderr].map(|s| s.bytes().into()),
        cell: Some(out),
        ..Run::default()
    })
}

/// The program gets one of the shell's saved descriptors, among which are its requests and its replies.
async fn run_in_shell(sandbox: &Sandbox, program: &Program) -> Result<Run> {
    let choice = program.handling.split(' ').nth(1).unwrap();
    let line = format!(
        "fds=(/proc/$$/fd/1?); {INTERPRETER} '{}' 50<>${{fds[{choice} % ${{#fds[@]}}]}} 51<&50",
        program.lowered().replace('\'', r"'\''")
    );
    let out = sandbox.shell().run(ShellCommand::new(line).timeout(program.cell_timeout())).await?;
    Ok(Run {
        streams: [&out.stdout, &out.stderr].map(|s| s.bytes().into()),
        shell: Some(out),
        ..Run::default()
    })
}

async fn await_or_abandon(program: &Program, run: impl Future<Output = Result<ExecOutput>>) -> Result<Run> {
    let result = match program.handling.strip_prefix("abandon ") {
        Some(time) => tokio::time::timeout(Duration::from_millis(time.parse().unwrap()), run).await.ok(),
        None => Some(run.await),
    };
    Ok(Run { result: result.transpose()?, ..Run::default() })
}

async fn handle(sandbox: Sandbox, program: Program, task: Task) -> Result<Run> {
    let words: Vec<_> = program.handling.split(' ').collect();
    if let ["wait"] | ["abandon", _] = words[..] {
        return await_or_abandon(&program, sandbox.exec(task)).await;
    }
    if let ["start"] = words[..] {
        return Ok(Run { result: Some(sandbox.start(task).await?.wait().await?), ..Run::default() });
    }
    let (mut child, mut run) = (sandbox.spawn(task).await?, Run::default());
    child.stdin = None;
    if let [_, .., actions] = words[..] {
        let actions: usize = actions.parse().unwrap();
        // The first report is of no action.
        while run.streams[1].iter().filter(|byte| **byte == b';').count() <= actions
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
