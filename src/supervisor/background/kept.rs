//! What a command leaves running: killed with a note, or kept as a background process.

use std::os::fd::OwnedFd;

use tokio::io::Interest;
use tokio::sync::mpsc;

use super::{adopt, cap_output};
use crate::error::Context;
use crate::supervisor::child::ChildIo;
use crate::supervisor::step::apply_controls;
use crate::supervisor::supervised::Supervised;
use crate::wire::{ExitReport, KillReason, Leftovers};
use crate::{Child, Event, ExecOutput, Result, Stage, Status};

const KILLED: &str = "ended the processes that the command left running";
/// A terminal holds up to 68 KiB, and shows only 4 KiB of that at a time.
const TERMINAL_READS: usize = 20;

impl Supervised {
    /// The result of a command in a long-lived sandbox, whose main process has exited.
    pub async fn finish_or_keep(
        mut self,
        exit_report: ExitReport,
        description: String,
        events: Option<mpsc::Sender<Event>>,
    ) -> Result<ExecOutput> {
        let sandbox = self.sandbox.clone();
        let why_killed = match exit_report.leftovers {
            Leftovers::Kept => match sandbox.process_table().reserve() {
                Ok(slot) => {
                    let waiting = self.take_waiting().await;
                    let mut out = self.take_result(Stage::Run, exit_report, false);
                    // The verdict can be a limit that it passed before it could be killed.
                    if matches!(out.status, Status::Exited | Status::Signaled) {
                        let mut child = Child::new(|child_io| self.keep(exit_report, child_io));
                        child.stdin = None;
                        out.background = Some(adopt(&sandbox, child, description, slot).0.id().into());
                    } else {
                        self.kill().await?;
                    }
                    // Only now, or a caller who is slow to take them would leave the processes unserved.
                    if let Some(events) = events {
                        for event in waiting {
                            let _ = events.send(event).await;
                        }
                    }
                    return Ok(out);
                }
                Err(full) => self.kill().await.map(|_| Some(format!("{KILLED}: {full}")))?,
            },
            Leftovers::Killed => {
                Some(format!("{KILLED}. Keep them with sandbox.background = \"keep\" in a policy"))
            }
            Leftovers::None => None,
        };
        self.output.finish().await;
        let mut out = self.take_result(Stage::Run, exit_report, false);
        why_killed.into_iter().for_each(|text| out.add_remark(text, Some("background")));
        Ok(out)
    }

    /// The output that was written before the main process exited.
    async fn take_waiting(&mut self) -> Vec<Event> {
        let ((sender, mut receiver), mut waiting) = (mpsc::channel(1), Vec::new());
        self.output.set_events(Some(sender));
        let relay = async {
            for _ in 0..if self.terminal.is_some() { TERMINAL_READS } else { 1 } {
                self.output.relay_waiting().await;
            }
            self.output.set_events(None);
        };
        tokio::join!(relay, async { while receiver.recv_many(&mut waiting, 1).await > 0 {} });
        waiting
    }

    /// Serves the processes until the last has ended. `first` is the report on the command's main process.
    async fn keep(mut self, first: ExitReport, mut child_io: ChildIo) -> Result<ExecOutput> {
        cap_output(&mut self.limits);
        self.output.set_cap(self.limits.output.unwrap_or(0));
        self.output.set_events(child_io.events.take());
        let socket = self.denials.socket().doing("watch the kept processes")?;
        let (terminal, mut was_cancelled) = (self.terminal.take(), false);
        let work = |process| {
            let controls = apply_controls(process, terminal.as_ref(), &mut child_io, &mut was_cancelled);
            async {
                tokio::select! {
                    ended = last_exit(socket) => ended,
                    never = controls => match never {},
                }
            }
        };
        let exit_report = match self.supervise(work).await? {
            Ok(ended) => {
                ended.doing("watch the kept processes")?;
                // Nothing is left to kill. The request makes the launcher report, and remove the cgroup.
                let last = self.kill().await?;
                let kill_reason = last
                    .kill_reason
                    .filter(|reason| *reason != KillReason::Requested || self.sandbox.is_stopped());
                ExitReport { exit: first.exit, kill_reason, ..last }
            }
            Err(killed) => killed,
        };
        self.output.finish().await;
        Ok(self.take_result(Stage::Run, exit_report, was_cancelled))
    }
}

/// Init closes a command's socket for reports once no process is left under its filter.
async fn last_exit(socket: Option<OwnedFd>) -> std::io::Result<()> {
    let Some(socket) = socket else { return Ok(()) };
    let socket = crate::jail::register_fd(socket, Interest::READABLE)?;
    loop {
        let mut ready = socket.readable().await?;
        if ready.ready().is_read_closed() {
            return Ok(());
        }
        ready.clear_ready();
    }
}
