//! The supervisor's handle on one process in a sandbox, which reports when it is confined, has started and
//! has ended.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::denials::Denials;
use super::streams::StdioPipes;
use super::{Sandbox, ipc};
use crate::egress::ProxyGuard;
use crate::error::Context;
use crate::jail::register_fd;
use crate::wire::{
    Channel, CommandControl, Counters, ExecSpec, ExitReport, FromCommand, KillOnDrop, Leftovers, Received,
};
use crate::{Error, Result};

pub(super) struct Process {
    sandbox: Sandbox,
    /// To the launcher. Closing it kills the process and its descendants.
    control: AsyncFd<KillOnDrop>,
    /// From the process itself, until its exec.
    reports: AsyncFd<Channel>,
    pub is_confined: bool,
    /// As the guest sees it, once it is confined.
    pub pid: u32,
    /// The kernel refused it memory before its exec.
    pub was_oom_before_exec: bool,
    /// The sandbox's listening socket for the proxy.
    proxy: Option<OwnedFd>,
    /// A guest's, once it is confined.
    pub pipes: StdioPipes,
}

/// The sockets of a process, which no runtime watches.
#[derive(Debug)]
pub(super) struct ProcessSockets {
    pub control: KillOnDrop,
    pub reports: Channel,
    pub proxy: Option<OwnedFd>,
    pub pid: u32,
}

impl Process {
    pub fn new(
        sandbox: Sandbox,
        ProcessSockets { control, reports, proxy, pid }: ProcessSockets,
    ) -> io::Result<Self> {
        Ok(Self {
            sandbox,
            control: register_fd(control, Interest::READABLE)?,
            reports: register_fd(reports, Interest::READABLE)?,
            is_confined: false,
            pid,
            was_oom_before_exec: false,
            proxy,
            pipes: StdioPipes::default(),
        })
    }

    pub fn into_sockets(self) -> ProcessSockets {
        ProcessSockets {
            control: self.control.into_inner(),
            reports: self.reports.into_inner(),
            proxy: self.proxy,
            pid: self.pid,
        }
    }

    /// Waits until the filter is on, or the process has died.
    pub async fn confined(&mut self) -> Result<Denials> {
        let Some(socket) = self.next_descriptor().await? else { return Ok(Denials::default()) };
        self.is_confined = true;
        Ok(Denials::new(socket, self.sandbox.splice_gate().clone()))
    }

    /// For a process that was started without its job. If it has died meanwhile, its exit status reports that.
    pub async fn send_job(&self, exec: &ExecSpec, passed: Option<BorrowedFd<'_>>) -> Result<()> {
        match ipc::send(self.reports.get_ref(), exec, passed.as_slice()).await {
            Err(cause)
                if matches!(cause.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) =>
            {
                Ok(())
            }
            sent => sent.doing("send the job"),
        }
    }

    /// Has the proxy serve the sandbox, if it has a network.
    pub fn connect(&mut self, proxy_guard: Option<&ProxyGuard>) -> Result<()> {
        let Some((proxy_guard, socket)) = proxy_guard.zip(self.proxy.take()) else { return Ok(()) };
        proxy_guard.serve(socket, self.sandbox.proxy_starter())
    }

    /// Waits for the exec, or for a worker's end. Returns the terminal, if one was opened.
    pub async fn started(&mut self) -> Result<Option<OwnedFd>> {
        let Some(terminal) = self.next_descriptor().await? else { return Ok(None) };
        match self.next_descriptor().await? {
            None if rustix::pty::ptsname(&terminal, Vec::new()).is_ok() => Ok(Some(terminal)),
            _ => Err(unexpected_message()),
        }
    }

    /// Waits until it has ended. All that it started is dead too, unless the report says that it was kept.
    pub async fn wait(&self) -> Result<ExitReport> {
        match self
            .control
            .async_io(Interest::READABLE, |control| control.0.try_receive())
            .await
            .doing("read from the launcher")?
        {
            Some(answer) => answer.message,
            None => Err(self.sandbox.failure()),
        }
    }

    /// Waits until it and all that it started are dead. Ask for that first.
    pub async fn wait_for_all(&self) -> Result<ExitReport> {
        match self.wait().await? {
            ExitReport { leftovers: Leftovers::Kept, .. } => self.wait().await,
            report => Ok(report),
        }
    }

    /// Sleeps for `time` of the process's own, which stands still during a pause.
    pub async fn sleep(&self, time: Duration) {
        self.sandbox.pause_clock().sleep(time).await;
    }

    /// Has no effect once the process has ended.
    pub fn send(&self, message: CommandControl) {
        if self.control.get_ref().0.send(&message, &[]).is_err() && matches!(message, CommandControl::Kill) {
            self.control.get_ref().0.shutdown_write();
        }
    }

    /// Ends an interpreter's cell, and returns what the cell used. `None` means that the process is dying.
    pub async fn rest(&self) -> Option<Counters> {
        let used =
            ipc::ask(&self.control.get_ref().0, &CommandControl::EndCell).await.ok().flatten().flatten();
        if used.is_none() {
            self.send(CommandControl::Kill);
        }
        used
    }

    async fn next_descriptor(&mut self) -> Result<Option<OwnedFd>> {
        let report = tokio::select! {
            biased;
            report = self.reports.async_io(Interest::READABLE, Channel::try_receive) => report,
            // A fork of the caller may hold the other end open, so its closing is not relied on.
            _ = self.control.readable() => self.reports.get_ref().try_receive().or(Ok(None)),
        };
        let Some(Received { message, mut fds }) = report.doing("read from the sandbox")? else {
            return Ok(None);
        };
        match (message, fds.pop()) {
            (FromCommand::Confined { pid }, Some(fd)) if !self.is_confined => {
                self.pid = pid;
                self.proxy = fds.pop_if(|_| self.sandbox.plan().has_proxy());
                self.pipes = StdioPipes::pipes(fds, self.sandbox.splice_gate());
                Ok(Some(fd))
            }
            (FromCommand::Terminal, Some(fd)) if self.is_confined => Ok(Some(fd)),
            (FromCommand::OutOfMemory, _) => {
                self.was_oom_before_exec = true;
                Ok(None)
            }
            (FromCommand::Failed(error), _) => Err(error.sanitized()),
            _ => Err(unexpected_message()),
        }
    }
}

fn unexpected_message() -> Error {
    Error::internal("start the command", "the sandbox sent an unexpected message")
}
