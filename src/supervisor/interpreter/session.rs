//! One interpreter's process, from its start to its end.
//!
//! The launcher enforces a cell's timeout, as for any command. This side sends SIGINT first, so that the
//! interpreter can survive it.

use std::future::pending;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use tokio::time::sleep;

use super::events::EventQueue;
use super::pipes::{CellPipes, NoReply};
use super::{Answer, QueuedCell};
use crate::language::cells::{self, Reply, ReplyParser};
use crate::output::Capture;
use crate::packages::InstallOutcome;
use crate::supervisor::process::Process;
use crate::supervisor::supervised::Supervised;
use crate::supervisor::verdict;
use crate::supervisor::{Sandbox, job};
use crate::task::TaskOptions;
use crate::wire::{CommandControl, Counters, ExitReport, STOP_GRACE};
use crate::{Cell, CellOutput, CellStatus, Error, ErrorCode, OnOutputLimit, Result, Stage, Status};

/// An interrupt is sent again this often, because the first may come early or be swallowed.
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(500);
/// Lets a SIGINT that was sent just as a cell ended arrive before the next cell starts.
const LATE_INTERRUPT_DELAY: Duration = Duration::from_millis(100);

struct Session {
    command: Supervised,
    /// The cells so far.
    count: u32,
}

pub(super) async fn serve(sandbox: Sandbox, cwd: Option<PathBuf>, mut queue: mpsc::Receiver<QueuedCell>) {
    let Some(first) = queue.recv().await else { return };
    match Session::start(&sandbox, cwd).await {
        Ok((session, cell_pipes)) => session.run_cells(&cell_pipes, first, &mut queue).await,
        Err(error) => drop(first.answer.send(Answer::Ran(Box::new(Err(error))))),
    }
    queue.close();
    while let Some(QueuedCell { cell, answer, .. }) = queue.recv().await {
        let _ = answer.send(Answer::Returned(cell));
    }
}

impl Session {
    async fn start(sandbox: &Sandbox, cwd: Option<PathBuf>) -> Result<(Self, CellPipes)> {
        if let Some(InstallOutcome::Failed(out)) = sandbox.packages() {
            return Err(did_not_start("the sandbox's packages could not be installed", &out.stderr.text()));
        }
        let limits = sandbox.policy().limits_of(Stage::Run);
        let step = sandbox.installed(sandbox.stockade().language("python")?).await?.interpreter_step();
        let exec = job::exec(sandbox.spec(), step, TaskOptions { cwd, ..TaskOptions::default() }, &limits);
        let Some((command, pipes)) = Supervised::per_cell(sandbox, &exec, false).await? else {
            return Err(did_not_start("it was killed before its start", "")
                .with_hint("Check its memory and time limits"));
        };
        let (mut session, cell_pipes) = (Self { command, count: 0 }, CellPipes(pipes));
        let driver_source = cells::driver_source(sandbox.workspace());
        let (mut parser, mut events) =
            (ReplyParser::new(0), EventQueue::new(None, &mut session.command.output));
        let started = cell_pipes.ask(&driver_source, &mut parser, &mut events);
        let exit_report = match session.command.supervise(|_| started).await? {
            Ok(Ok(())) => match session.command.process.rest().await {
                Some(_) => return Ok((session, cell_pipes)),
                None => session.command.process.wait().await?,
            },
            Ok(Err(no_reply)) => session.end(no_reply).await?,
            Err(exit_report) => exit_report,
        };
        session.command.output.catch_up().await;
        let out = session.last_output(exit_report, Instant::now());
        let why = out.notes.into_iter().next().map(|note| note.text);
        Err(did_not_start(
            why.as_deref().unwrap_or("it exited. It has to be 3.8 or later"),
            &out.stderr.text(),
        ))
    }

    async fn run_cells(
        mut self,
        cell_pipes: &CellPipes,
        mut queued: QueuedCell,
        queue: &mut mpsc::Receiver<QueuedCell>,
    ) {
        loop {
            if !queued.answer.is_closed() {
                let limits = self.command.limits.timeout(queued.timeout);
                let result = self.run(cell_pipes, &mut queued).await;
                let result = result.map(|out| CellOutput {
                    notes: out.notes_under(self.command.sandbox.policy(), &limits),
                    ..out
                });
                let is_alive = result.as_ref().is_ok_and(|out| !out.state_lost);
                let _ = queued.answer.send(Answer::Ran(Box::new(result)));
                if !is_alive {
                    return;
                }
            }
            match self.command.supervise(|_| queue.recv()).await {
                Ok(Ok(Some(next))) => queued = next,
                Ok(Ok(None)) => return drop(self.command.kill().await),
                _ => return,
            }
        }
    }

    async fn run(&mut self, cell_pipes: &CellPipes, queued: &mut QueuedCell) -> Result<CellOutput> {
        let start = Instant::now();
        self.count = self.count.wrapping_add(1);
        let (number, timeout) = (self.count, queued.timeout);
        let text_limit = self.command.limits.output.unwrap_or(0);
        let Cell { code, variables, .. } = &queued.cell;
        let request = cells::request(number, text_limit, queued.events.is_some(), variables, code);
        let mut parser = ReplyParser::new(number);
        let mut events = EventQueue::new(queued.events.take(), &mut self.command.output);
        let backlog = events.backlog.clone();
        let replied = cell_pipes.ask(&request, &mut parser, &mut events);
        self.command.process.send(CommandControl::BeginCell(timeout));
        let mut was_interrupted = false;
        let (answer, flag) = (&mut queued.answer, &mut was_interrupted);
        let work = |process| async move {
            let overdue = async {
                tokio::select! {
                    () = Process::sleep(process, timeout) => {}
                    () = answer.closed() => {}
                }
                *flag = true;
                backlog.widen_for_interrupt();
                interrupt(process).await
            };
            tokio::select! {
                biased;
                reply = replied => reply,
                never = overdue => never,
            }
        };
        let exit_report = match self.command.supervise(work).await? {
            Ok(Ok(())) => match self.command.process.rest().await {
                Some(counters) => {
                    events.finish(&mut self.command.output).await;
                    return self.rest(parser.reply, counters, start, was_interrupted).await;
                }
                None => self.command.process.wait().await?,
            },
            Ok(Err(no_reply)) => self.end(no_reply).await?,
            Err(exit_report) => exit_report,
        };
        events.finish(&mut self.command.output).await;
        let mut out = self.last_output(exit_report, start);
        out.displays = parser.reply.displays;
        out.truncated |= parser.reply.is_cut;
        if was_interrupted && out.status == CellStatus::Died {
            out.status = CellStatus::TimedOut;
        }
        Ok(out)
    }

    /// A closed pipe usually means that the process is exiting. Its own exit status says more than a kill
    /// would.
    async fn end(&mut self, no_reply: NoReply) -> Result<ExitReport> {
        if matches!(no_reply, NoReply::Closed)
            && let Err(exit_report) = self.command.supervise(|_| sleep(STOP_GRACE)).await?
        {
            return Ok(exit_report);
        }
        self.command.kill().await
    }

    /// The result of a cell that the interpreter answered.
    async fn rest(
        &mut self,
        reply: Reply,
        used: Counters,
        start: Instant,
        is_late: bool,
    ) -> Result<CellOutput> {
        let is_over = self.command.output.is_over();
        let is_fatal = is_over && self.command.limits.on_output_limit == Some(OnOutputLimit::Kill);
        if is_fatal || used.cpu > self.command.limits.cpu_time {
            let exit_report = self.command.kill().await?;
            self.command.output.catch_up().await;
            let status = if is_fatal { CellStatus::OutputLimit } else { CellStatus::CpuLimit };
            return Ok(CellOutput {
                status,
                displays: reply.displays,
                ..self.last_output(exit_report, start)
            });
        }
        let [stdout, stderr] = self.command.output.take().map(Capture::finish);
        let (denials, secrets) = self.command.take_counts();
        let out = CellOutput {
            status: match reply.error {
                _ if is_late => CellStatus::TimedOut,
                Some(_) => CellStatus::Error,
                None => CellStatus::Ok,
            },
            stdout,
            stderr,
            value: reply.value,
            displays: reply.displays,
            error: reply.error,
            files: reply.files,
            truncated: reply.is_cut || is_over,
            state_lost: false,
            exit_code: None,
            duration: start.elapsed(),
            limits_hit: verdict::limits_hit(&used, reply.is_disk_full, is_over),
            denials,
            secrets,
            // Added once the status is final.
            notes: Vec::new(),
        };
        if is_late && out.error.as_ref().is_none_or(|error| error.name != "KeyboardInterrupt") {
            sleep(LATE_INTERRUPT_DELAY).await;
        }
        Ok(out)
    }

    /// The result of a cell that the interpreter did not outlive.
    fn last_output(&mut self, exit_report: ExitReport, start: Instant) -> CellOutput {
        let out = self.command.take_result(Stage::Run, exit_report, false);
        CellOutput {
            status: match out.status {
                Status::TimedOut => CellStatus::TimedOut,
                Status::CpuLimit => CellStatus::CpuLimit,
                Status::MemoryLimit => CellStatus::MemoryLimit,
                Status::OutputLimit => CellStatus::OutputLimit,
                Status::Exited | Status::Signaled | Status::Cancelled => CellStatus::Died,
            },
            truncated: out.stdout.is_truncated() || out.stderr.is_truncated(),
            stdout: out.stdout,
            stderr: out.stderr,
            value: None,
            displays: Vec::new(),
            error: None,
            files: Vec::new(),
            state_lost: true,
            exit_code: Some(out.exit_code),
            duration: start.elapsed(),
            limits_hit: out.limits_hit,
            denials: out.denials,
            secrets: out.secrets,
            notes: out.notes,
        }
    }
}

/// It never returns.
async fn interrupt<T>(process: &Process) -> T {
    for _ in 0..STOP_GRACE.as_millis() / INTERRUPT_INTERVAL.as_millis() {
        process.send(CommandControl::Signal(libc::SIGINT));
        process.sleep(INTERRUPT_INTERVAL).await;
    }
    process.send(CommandControl::Kill);
    pending().await
}

fn did_not_start(why: &str, stderr: &str) -> Error {
    let last = stderr.lines().last().map(|line| String::from_iter(line.chars().take(300)));
    let said = last.map(|line| format!(". It said {line:?}")).unwrap_or_default();
    Error::new(ErrorCode::LanguageUnavailable, format!("Python did not start: {why}{said}"))
}
