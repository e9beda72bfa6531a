//! Running the worker that serves one file call.

use std::os::fd::OwnedFd;

use crate::supervisor::process::Process;
use crate::supervisor::{Sandbox, denials};
use crate::wire::{Ending, Exit, KillReason, Open, Pace, Role, Steer, files};
use crate::{Error, ErrorCode, Result};

impl Sandbox {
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
        let limits = self.worker_bounds();
        let mut worker =
            self.open(Open { role: Role::Worker, limits, pace: Pace::Once }, call, &[data]).await?;
        let ending = tokio::select! {
            ending = watch(&mut worker, self) => ending?,
            () = overdue => {
                worker.steer(Steer::Kill);
                worker.ending().await?;
                return Err(Error::internal("finish a file call", "its worker did not end in time"));
            }
        };
        let why = match (ending.exit, ending.killed_for) {
            (Exit::Code(0), _) => return Ok(()),
            (_, Some(KillReason::Asked | KillReason::Lifetime)) => return Err(self.failure()),
            (_, Some(_)) => "it took more than 10 minutes",
            _ if ending.counters.oom_kills > 0 => "the sandbox ran out of memory",
            _ => "a command in the sandbox killed it",
        };
        Err(Error::new(ErrorCode::OverQuota, format!("the file call did not finish: {why}")))
    }
}

async fn watch(worker: &mut Process, sandbox: &Sandbox) -> Result<Ending> {
    let listener = worker.confined().await?;
    let mut refusals = denials::Denials::default();
    tokio::select! {
        ending = async { worker.started().await.and(worker.ending().await) } => ending,
        error = refusals.serve(listener, sandbox) => Err(error),
    }
}
