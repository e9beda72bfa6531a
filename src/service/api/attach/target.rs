//! What a WebSocket is attached to: a job of its own, or a background process that outlasts it.

use std::sync::Arc;

use stockade::{BackgroundProcess, ChildStdin};

use super::messages::Join;
use crate::service::api::auth::Caller;
use crate::service::api::events::JobEvent;
use crate::service::api::job::{Encoding, Job, TerminalSize};
use crate::service::api::prepared_job::RunningJob;
use crate::service::api::process_output::Follower;
use crate::service::api::processes::TenantProcess;
use crate::service::api::run;
use crate::service::failure::ApiResult;
use crate::service::live_sandboxes::LiveSandbox;

pub(super) enum Target {
    Job(Box<RunningJob>, Encoding),
    Process(Follower),
}

pub(super) enum Input {
    Job(Option<ChildStdin>),
    Process(BackgroundProcess),
}

impl Target {
    /// Also returns the id for the `start` event.
    pub async fn start(caller: &Caller, live: &Arc<LiveSandbox>, job: Job) -> ApiResult<(String, Self)> {
        let (job, encoding) = run::prepare(caller, "attach", Some(live), job)?;
        Ok((job.id().into(), Self::Job(job.spawn().await?.into(), encoding)))
    }

    pub fn join(caller: &Caller, live: &Arc<LiveSandbox>, join: Join) -> ApiResult<(String, Self)> {
        let found = TenantProcess::find(live.mark_active(), &join.process)?;
        let follower =
            Follower::new(caller, found, join.offset.unwrap_or(0), join.encoding.unwrap_or_default());
        Ok((join.process, Self::Process(follower)))
    }

    pub fn take_input(&mut self) -> Input {
        match self {
            Self::Job(running, _) => Input::Job(running.child.stdin.take()),
            Self::Process(follower) => Input::Process(follower.found.process.clone()),
        }
    }

    /// `None` once it has ended. Dropping this future loses nothing.
    pub async fn next_event(&mut self) -> Option<JobEvent> {
        match self {
            Self::Job(running, encoding) => running.next_event(*encoding).await,
            Self::Process(follower) => follower.next_event().await,
        }
    }

    pub async fn finish(self) -> JobEvent {
        match self {
            Self::Job(running, encoding) => JobEvent::from_result(running.finish().await, encoding),
            Self::Process(follower) => follower.finish().await,
        }
    }

    pub fn resize(&self, TerminalSize { rows, columns }: TerminalSize) {
        match self {
            Self::Job(running, _) => running.child.resize(rows, columns),
            Self::Process(follower) => follower.found.process.resize(rows, columns),
        }
    }

    pub fn signal(&self, signal: i32) -> stockade::Result<()> {
        match self {
            Self::Job(running, _) => running.child.signal(signal),
            Self::Process(follower) => follower.found.process.signal(signal),
        }
    }

    pub fn cancel(&self) {
        match self {
            Self::Job(running, _) => running.child.cancel(),
            // The first poll sends the request. The result comes as the last event.
            Self::Process(follower) => {
                _ = futures_util::FutureExt::now_or_never(follower.found.process.stop())
            }
        }
    }
}

impl Input {
    /// A command need not read its input, so a failure is no error.
    pub async fn write(&self, bytes: Vec<u8>) {
        match self {
            Self::Job(Some(stdin)) => _ = stdin.write(bytes).await,
            Self::Job(None) => {}
            Self::Process(process) => _ = process.write(bytes).await,
        }
    }

    pub async fn close(self) {
        if let Self::Process(process) = self {
            process.close_stdin().await;
        }
    }
}
