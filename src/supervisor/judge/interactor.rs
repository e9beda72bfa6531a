//! Runs a solution against an interactor. Each writes straight into the other's standard input.
//!
//! When one ends, the other often fails too, so the verdict depends on which was first. The supervisor keeps the ends
//! of the two pipes that make that certain, and that spare both programs a SIGPIPE.

use std::future::pending;

use tokio::io::Interest;
use tokio::sync::mpsc;

use super::case::failure_of;
use super::checker::{self, CaseFiles};
use super::compiled::{Compiled, Role};
use crate::error::Context;
use crate::supervisor::Sandbox;
use crate::supervisor::child::{ChildControl, ChildIo};
use crate::supervisor::pipe::PipeEnd;
use crate::supervisor::step::{self, Launched};
use crate::wire::{Channel, ClockMode, CommandSpec, ExecSpec, PassedAs};
use crate::{Case, CaseResult, Error, ExecOutput, Limits, Manifest, Result, Stage, Status, Verdict};

/// One of the two programs, confined and waiting for its job.
struct Party<'a> {
    sandbox: &'a Sandbox,
    limits: Limits,
    launched: Launched,
    /// The ends of its standard input. It has none if it died at once.
    writer: Option<PipeEnd>,
    reader: Option<PipeEnd>,
}

/// Fills in `judged`. Returns the file that the interactor wrote, if `wants_output` and all went well.
pub(super) async fn interact(
    (solution, case): (&Compiled, &Case),
    interactor: &Compiled,
    files: &CaseFiles,
    wants_output: bool,
    judged: &mut CaseResult,
) -> Result<Vec<u8>> {
    let ((files, args), none) = (files.placed(), Manifest::new());
    let sandboxes = tokio::join!(
        solution.sandbox(&case.limits, false, &none),
        interactor.sandbox(interactor.limits(), false, &files)
    );
    let (ours, theirs) = match sandboxes {
        (ours, Ok(theirs)) => (ours?, theirs),
        (_, Err(error)) => return checker::blame(Role::Interactor, error, judged).map(|()| Vec::new()),
    };
    // It waits for the solution, so its own time begins where that one's ends.
    let [own, waited] = [interactor.limits(), &case.limits].map(|limits| limits.command_limits().timeout);
    let timeout = own.saturating_add(waited).min(theirs.plan().limits.guest.timeout);
    let limits = interactor.helper_limits().timeout(timeout);
    let jobs = [
        solution.exec_spec(&ours, &case.args, &case.limits).await?,
        interactor.exec_spec(&theirs, &args, &limits).await?,
    ];
    let parties = tokio::try_join!(Party::new(&ours, case.limits), Party::new(&theirs, limits))?;
    let rejects =
        |out: &ExecOutput| checker::verdict_of(interactor, Role::Interactor, out, &[]).0 != Verdict::Accepted;
    let (out, was_first, of_interactor) = run_both(parties, jobs, rejects).await?;

    let of_interactor = match of_interactor {
        Ok(out) if out.status == Status::Cancelled => return Err(Error::stopped()),
        Ok(out) => out,
        Err(error) => return checker::blame(Role::Interactor, error, judged).map(|()| Vec::new()),
    };
    let (verdict, message) = checker::verdict_of(interactor, Role::Interactor, &of_interactor, &[]);
    let has_hung = of_interactor.timed_out && timeout > waited;
    (judged.verdict, judged.message) = match (failure_of(&out), verdict) {
        (Some(_), Verdict::Accepted) if out.status == Status::Cancelled => return Err(Error::stopped()),
        (Some(failure), Verdict::Accepted) => (failure, None),
        (Some(failure), _) if was_first && !has_hung => (failure, None),
        // The policy left it no time beyond the solution's, so it may only have waited.
        _ if of_interactor.timed_out && !has_hung => (Verdict::TimeLimit, None),
        _ => (verdict, message),
    };
    if judged.verdict == Verdict::TimeLimit && out.timed_out && out.usage.cpu < Some(out.duration / 4) {
        judged.message =
            Some("it timed out while it waited. Both sides have to flush what they write".into());
    }
    (judged.result, judged.interactor) = (Some(out), Some(of_interactor));
    if !wants_output || judged.verdict != Verdict::Accepted {
        return Ok(Vec::new());
    }
    let output = theirs.with_file_user(interactor.file_user()).read_file(CaseFiles::path("output")).await;
    output.or_else(|error| checker::blame(Role::Interactor, error, judged).map(|()| Vec::new()))
}

/// Returns the solution's result, whether it ended by itself before the interactor did, and the interactor's result.
async fn run_both(
    (mut solution, mut interactor): (Party<'_>, Party<'_>),
    [solution_job, interactor_job]: [ExecSpec; 2],
    rejects: impl Fn(&ExecOutput) -> bool,
) -> Result<(ExecOutput, bool, Result<ExecOutput>)> {
    interactor.start(interactor_job, solution.writer.take().as_ref()).await?;
    solution.start(solution_job, interactor.writer.as_ref()).await?;
    let (to_interactor, from_interactor) = (interactor.writer.take(), solution.reader.take());
    let _unread = interactor.reader.take();

    let (controls, receiver) = mpsc::unbounded_channel();
    let mut of_interactor = std::pin::pin!(interactor.finish(ChildIo::default()));
    let mut of_solution =
        std::pin::pin!(solution.finish(ChildIo { controls: Some(receiver), ..ChildIo::default() }));
    tokio::select! {
        biased;
        theirs = &mut of_interactor => {
            if theirs.as_ref().map_or(true, &rejects) {
                // Many solutions would spin at the end of their input.
                let _ = [ChildControl::Cancel, ChildControl::Signal(libc::SIGKILL)].map(|control| controls.send(control));
            }
            Ok((of_solution.await?, false, theirs))
        }
        ours = &mut of_solution => {
            let ours = ours?;
            // If its input had ended, a crash may only follow from that, although the interactor's report is later.
            let has_input_ended = from_interactor.as_ref().is_none_or(PipeEnd::is_hung_up);
            let was_first = !has_input_ended || failure_of(&ours) != Some(Verdict::RuntimeError);
            // Only now does the interactor see the end of its input.
            drop(to_interactor);
            tokio::select! {
                theirs = of_interactor => Ok((ours, was_first, theirs)),
                never = discard(from_interactor) => never,
            }
        }
    }
}

/// Reads what nobody else will, so that the writer does not block. It never returns.
async fn discard<T>(reader: Option<PipeEnd>) -> T {
    if let Some(Ok(mut pipe)) = reader.map(|reader| reader.watch(Interest::READABLE)) {
        let mut bytes = Vec::new();
        while let Ok(1..) = pipe.read(&mut bytes).await {
            bytes.clear();
        }
    }
    pending().await
}

impl<'a> Party<'a> {
    async fn new(sandbox: &'a Sandbox, limits: Limits) -> Result<Self> {
        let (reports, theirs) = Channel::pair().doing("make a socket")?;
        let spec = CommandSpec::guest(limits.command_limits(), ClockMode::FromStart);
        let mut process = sandbox.open_on(spec, reports, theirs).await?;
        let denials = process.confined().await?;
        let mut pipes = std::mem::take(&mut process.pipes);
        let (writer, reader) = pipes.stdin.take().and_then(|stdin| stdin.into_shared()).unzip();
        Ok(Self { sandbox, limits, launched: Launched { process, pipes, denials }, writer, reader })
    }

    async fn start(&self, job: ExecSpec, stdout: Option<&PipeEnd>) -> Result<()> {
        let job = ExecSpec { passed_as: PassedAs::Stdout, ..job };
        self.launched.process.send_job(&job, stdout.and_then(PipeEnd::fd)).await
    }

    async fn finish(self, mut child_io: ChildIo) -> Result<ExecOutput> {
        let Self { sandbox, limits, launched, .. } = self;
        step::run(sandbox, Stage::Run, launched, sandbox.proxy_guard(), &limits, &mut child_io).await
    }
}
