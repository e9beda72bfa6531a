//! Running the worker that serves one file call.

use std::os::fd::OwnedFd;

use super::{Sandbox, denials};
use crate::wire::{Exit, KillReason, Open, Pace, Role, files};
use crate::{Error, ErrorCode, Result};

impl Sandbox {
    /// Has a worker in the sandbox serve one file call, whose data travels on `data`.
    pub(crate) async fn work(&self, call: &files::Call, data: OwnedFd) -> Result<()> {
        // An interpreter that has started would not see files that are meant for its start.
        self.take_standby(|standby| standby.is_python());
        let limits = self.worker_bounds();
        let mut worker =
            self.open(Open { role: Role::Worker, limits, pace: Pace::Once }, call, &[data]).await?;
        let listener = worker.confined().await?;
        let mut refusals = denials::Denials::default();
        let ending = tokio::select! {
            ending = async { worker.started().await.and(worker.ending().await) } => ending?,
            error = refusals.serve(listener) => return Err(error),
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
