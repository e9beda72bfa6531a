//! Running the worker that serves one file call.

use std::os::fd::OwnedFd;

use super::exchange::detach;
use crate::error::Context;
use crate::supervisor::Sandbox;
use crate::supervisor::process::Process;
use crate::wire::{
    Channel, ClockMode, CommandControl, CommandSpec, Exit, ExitReport, KillReason, Role, files,
};
use crate::{Error, ErrorCode, Result};

impl Sandbox {
    /// The answer to [`files::FileCall::Sockets`]. It touches no file, so it takes no lock.
    pub(in crate::supervisor) async fn new_sockets(&self) -> Result<Vec<OwnedFd>> {
        let sandbox = self.clone();
        // Detached, so that a caller who leaves frees the slot only once the worker is dead.
        detach(|caller| async move {
            let _worker = caller.unless_gone(sandbox.file_state().queue.workers.acquire()).await?;
            let (ours, theirs) = Channel::pair().doing("make a socket")?;
            sandbox.work(&files::FileCall::Sockets, theirs.into(), caller.gone()).await?;
            let answer = ours.try_receive::<()>().doing("take a socket from the sandbox")?;
            Ok(answer.map(|answer| answer.fds).unwrap_or_default())
        })
        .await
    }

    /// Has a worker in the sandbox serve one file call, whose data travels on `data`. It is killed if
    /// `overdue` resolves first.
    pub(crate) async fn work(
        &self,
        call: &files::FileCall,
        data: OwnedFd,
        overdue: impl Future<Output = ()>,
    ) -> Result<()> {
        // An interpreter that has started would not see files that are meant for its start.
        self.take_prewarmed(|prewarmed| prewarmed.is_python());
        let (limits, is_lasting) = (self.worker_limits(), matches!(call, files::FileCall::Watch { .. }));
        let mut worker = self
            .open(
                CommandSpec {
                    role: Role::Worker,
                    limits,
                    clock_mode: if is_lasting { ClockMode::PerCell } else { ClockMode::FromStart },
                    keeps_background: false,
                },
                &files::FileRequest {
                    call,
                    workspace: self.workspace().into(),
                    user: self.file_user().filter(|_| !call.is_for_all_users()),
                },
                &[data],
            )
            .await?;
        if is_lasting {
            // Between cells, only its CPU time counts against the timeout.
            worker.rest().await;
        }
        let exit_report = tokio::select! {
            exit_report = watch(&mut worker) => exit_report?,
            () = overdue => {
                worker.send(CommandControl::Kill);
                worker.wait().await?;
                return Err(Error::internal("finish a file call", "its worker did not end in time"));
            }
        };
        let why = match (exit_report.exit, exit_report.kill_reason) {
            (Exit::Code(0), _) => return Ok(()),
            (_, Some(KillReason::Requested | KillReason::Lifetime)) => return Err(self.failure()),
            (_, Some(_)) => "it took more than 10 minutes",
            _ if exit_report.counters.oom_kills > 0 => "the sandbox ran out of memory",
            _ => "a command in the sandbox killed it",
        };
        Err(Error::new(ErrorCode::OverQuota, format!("the file call did not finish: {why}")))
    }
}

/// Serves one of Stockade's own processes until it has ended.
pub(in crate::supervisor) async fn watch(worker: &mut Process) -> Result<ExitReport> {
    let mut refusals = worker.confined().await?;
    tokio::select! {
        exit_report = async { worker.started().await.and(worker.wait().await) } => exit_report,
        error = refusals.serve() => Err(error),
    }
}
