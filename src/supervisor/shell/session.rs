//! One process of the lasting shell, from its start to its end.
//!
//! The launcher enforces a command's timeout by killing the whole shell, after a grace period. In that period this
//! side interrupts the command alone, so that the shell and its earlier jobs survive.

use std::future::pending;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::sleep;

use super::protocol::{self, Mark, Reply};
use crate::packages::InstallOutcome;
use crate::supervisor::process::Process;
use crate::supervisor::supervised::{RequestPipes, Supervised};
use crate::supervisor::{Sandbox, job};
use crate::task::shorten;
use crate::wire::{CommandControl, Exit, ExitReport, KillReason, STOP_GRACE};
use crate::{Error, ErrorCode, ExecOutput, Result, Stage};

/// How long a command has to act on SIGINT, before its processes are killed.
const INTERRUPT_GRACE: Duration = Duration::from_millis(750);
const KILL_INTERVAL: Duration = Duration::from_millis(100);
const ENDED: &str =
    "the shell has ended, so the next command starts a new one, without this one's folder and variables";

/// A command on its way to the session. Dropping the other end of `answer` interrupts it.
#[derive(Debug)]
pub(super) struct Request {
    pub line: String,
    pub timeout: Duration,
    pub merges_output: bool,
    pub answer: oneshot::Sender<Answer>,
}

#[derive(Debug)]
pub(super) struct Answer {
    pub result: Result<ExecOutput>,
    pub has_shell_ended: bool,
}

struct Session {
    command: Supervised,
    pipes: RequestPipes,
    /// The commands so far.
    count: u64,
}

/// How a command ended.
enum End {
    /// The shell lives on.
    Replied(ExitReport),
    ShellEnded(ExitReport),
}

/// Returns once nothing of the shell is left. `reset` kills it, and so does the end of `queue`.
pub(super) async fn serve(
    sandbox: Sandbox,
    first: Request,
    mut queue: mpsc::Receiver<Request>,
    reset: watch::Receiver<bool>,
) {
    let last = match Session::start(&sandbox).await {
        Ok(session) => session.run_all(first, &mut queue, &reset).await,
        Err(result) => Some((first, *result)),
    };
    // First, so that whoever gets the answer finds that the shell is not running.
    drop(reset);
    if let Some((request, result)) = last {
        let _ = request.answer.send(Answer { result, has_shell_ended: true });
    }
}

/// Leaves out those whose callers have gone.
async fn next_request(queue: &mut mpsc::Receiver<Request>, reset: &watch::Receiver<bool>) -> Option<Request> {
    loop {
        let request = tokio::select! {
            biased;
            () = is_reset(reset) => None,
            request = queue.recv() => request,
        }?;
        if !request.answer.is_closed() {
            return Some(request);
        }
    }
}

async fn is_reset(reset: &watch::Receiver<bool>) {
    let _ = reset.clone().wait_for(|is_reset| *is_reset).await;
}

impl Session {
    /// The error is the first command's result.
    async fn start(sandbox: &Sandbox) -> Result<Self, Box<Result<ExecOutput>>> {
        if let Some(InstallOutcome::Failed(out)) = sandbox.packages() {
            return Err(Box::new(Ok(ExecOutput::clone(out))));
        }
        let limits = sandbox.policy().limits_of(Stage::Run);
        let (program, options) = protocol::command().into_parts();
        let exec = job::exec(sandbox.spec(), job::bare(program), options, &limits);
        let started = Supervised::per_cell(sandbox, &exec, sandbox.keeps_background()).await;
        let started = started.map_err(|error| match sandbox.image() {
            // The image's name may be a host path.
            Some(_) if error.code() == ErrorCode::ProgramNotFound => {
                Error::new(error.code(), "the lasting shell needs Bash, which the image does not have")
                    .with_hint("Install Bash, or run each command line by itself, which takes only sh")
            }
            _ => error,
        });
        let killed = || {
            Error::new(ErrorCode::OverQuota, "the shell was killed before its start")
                .with_hint("Check its memory and time limits")
        };
        let (command, pipes) =
            started.and_then(|it| it.ok_or_else(killed)).map_err(|error| Box::new(Err(error)))?;
        Ok(Self { command, pipes, count: 0 })
    }

    /// Returns the request during which the shell ended, if there was one, with its result.
    async fn run_all(
        mut self,
        mut request: Request,
        queue: &mut mpsc::Receiver<Request>,
        reset: &watch::Receiver<bool>,
    ) -> Option<(Request, Result<ExecOutput>)> {
        loop {
            match self.run(&mut request, reset).await {
                Ok(End::Replied(exit_report)) => {
                    let out = self.command.take_result(Stage::Run, exit_report, false);
                    let _ = request.answer.send(Answer { result: Ok(out), has_shell_ended: false });
                }
                Ok(End::ShellEnded(exit_report)) => {
                    let mut result =
                        self.command.finish_or_keep(exit_report, shorten(&request.line), None).await;
                    result.iter_mut().for_each(|out| out.add_remark(ENDED, None));
                    return Some((request, result));
                }
                Err(error) => return Some((request, Err(error))),
            }
            self.command.is_paced = true;
            let next = self.command.supervise(|_| next_request(queue, reset)).await.ok()?;
            self.command.is_paced = false;
            match next {
                Ok(Some(next)) => request = next,
                Ok(None) => return self.command.kill().await.ok().and(None),
                Err(exit_report) => {
                    let sandbox = self.command.sandbox.clone();
                    let last =
                        self.command.finish_or_keep(exit_report, "(the shell's jobs)".into(), None).await;
                    *sandbox.shell_state().unreported.lock().ok()? = last.ok();
                    return None;
                }
            }
        }
    }

    async fn run(&mut self, request: &mut Request, reset: &watch::Receiver<bool>) -> Result<End> {
        let Self { command, pipes, count } = self;
        let driver = if *count == 0 { protocol::DRIVER } else { "" };
        *count += 1;
        let input = [driver, &protocol::request(*count, &request.line, request.merges_output)].concat();
        let (start, timeout, sandbox) = (Instant::now(), request.timeout, command.sandbox.clone());
        // So that the result's notes give this command's own timeout.
        command.limits.timeout = Some(timeout);
        command.process.send(CommandControl::BeginCell(timeout));
        let (mark, mut was_interrupted) = (watch::Sender::new(None), false);
        let (answer, flag, mark, sandbox) = (&mut request.answer, &mut was_interrupted, &mark, &sandbox);
        let (pipes, number, input) = (&*pipes, *count, &input);
        let work = |process| async move {
            let overdue = async {
                tokio::select! {
                    () = Process::sleep(process, timeout) => {}
                    () = answer.closed() => {}
                }
                *flag = true;
                tokio::select! {
                    () = process.sleep(STOP_GRACE) => None,
                    never = interrupt(sandbox, mark) => never,
                }
            };
            tokio::select! {
                                biased;
                                () = is_reset(reset) => None,
                                end = ask(pipes, number, input, mark) => end,
                                none = overdue => none,
            }
        };
        let mut end = match command.supervise(work).await? {
            Ok(Some((code, disk_full))) => match command.process.rest().await {
                Some(counters) => End::Replied(ExitReport {
                    counters,
                    disk_full,
                    ..ExitReport::new(Exit::Code(code), start.elapsed())
                }),
                None => End::ShellEnded(command.process.wait_for_all().await?),
            },
            Ok(None) => End::ShellEnded(command.kill().await?),
            Err(exit_report) => End::ShellEnded(exit_report),
        };
        let (End::Replied(exit_report) | End::ShellEnded(exit_report)) = &mut end;
        if was_interrupted {
            exit_report.kill_reason = Some(KillReason::Timeout);
        }
        let mark = mark.borrow().filter(|_| was_interrupted);
        if let (End::Replied(_), Some(mark)) = (&end, mark) {
            // The shell's reply can come while the command's own background jobs still run.
            if let Err(exit_report) = command.supervise(|_| sandbox.exec(mark.interrupt("KILL"))).await? {
                end = End::ShellEnded(ExitReport { kill_reason: Some(KillReason::Timeout), ..exit_report });
            }
        }
        command.output.catch_up().await;
        Ok(end)
    }
}

/// Sends a request, and returns the command's exit code and whether the disk is full. If the pipes close, the shell
/// is exiting or has become another program, and this waits for ever. `None` is for a shell that talks nonsense.
async fn ask(
    pipes: &RequestPipes,
    number: u64,
    input: &str,
    mark: &watch::Sender<Option<Mark>>,
) -> Option<(u8, bool)> {
    if pipes.requests.write(input.as_bytes()).await.is_err() {
        return pending().await;
    }
    let mut bytes = Vec::new();
    while pipes.read(&mut bytes).await {
        while let Some(end) = bytes.iter().position(|byte| *byte == b'\n') {
            match protocol::parse(number, &Vec::from_iter(bytes.drain(..=end)))? {
                Reply::Begin(begun) => _ = mark.send_replace(Some(begun)),
                Reply::End { code, is_disk_full } => return Some((code, is_disk_full)),
            }
        }
        if bytes.len() > protocol::MAX_LINE {
            return None;
        }
    }
    pending().await
}

/// It never returns.
async fn interrupt<T>(sandbox: &Sandbox, mark: &watch::Sender<Option<Mark>>) -> T {
    let begun = mark.subscribe().wait_for(Option::is_some).await.ok().and_then(|mark| *mark);
    let Some(mark) = begun else { return pending().await };
    // If these cannot run, the whole shell is killed.
    let _ = sandbox.exec(mark.interrupt("INT")).await;
    sleep(INTERRUPT_GRACE).await;
    loop {
        let _ = sandbox.exec(mark.interrupt("KILL")).await;
        sleep(KILL_INTERVAL).await;
    }
}
