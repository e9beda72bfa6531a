//! Processes that belong to a sandbox and not to a call: an id, a state, and output that is kept.
//!
//! Each is a [`Child`] whose events a task moves to a bounded buffer, so it waits for no reader but a subscriber.

mod buffer;
mod kept;
mod subscribers;
mod table;

use std::sync::Arc;
use std::time::SystemTime;

use buffer::OutputBuffer;
pub use buffer::ProcessOutput;
use subscribers::Subscribers;
pub use subscribers::Subscription;
pub(super) use table::ProcessTable;
use tokio::sync::{Mutex, OwnedSemaphorePermit, watch};
use tokio::time::Instant;

use super::child::{ChildControl, ChildControls};
use super::job::Job;
use crate::wire::TerminalSize;
use crate::{Child, ChildStdin, Error, ErrorCode, ExecOutput, Limits, OnOutputLimit, Result, Sandbox, Task};

/// A process that goes on when its handle is dropped, until it ends or its sandbox stops. Cloning is cheap.
///
/// It lives on the runtime of the call that started it. The last 1 MiB of its output is kept for whoever reads it.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> stockade::Result<()> {
/// # use stockade::{Command, Event, Policy, Status, Stockade};
/// let sandbox = Stockade::new().await?.sandbox(&Policy::default()).await?;
/// let server = sandbox.start(Command::shell("echo ready; sleep 20")).await?;
/// let [Event::Stdout(chunk)] = &server.follow(0).await.events[..] else { panic!() };
/// assert_eq!(chunk.text(), "ready\n");
/// assert_eq!(server.stop().await?.status, Status::Cancelled);
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct BackgroundProcess(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    id: String,
    command: String,
    started: SystemTime,
    pid: u32,
    subscribers: Subscribers,
    stdin: Mutex<Option<ChildStdin>>,
    controls: ChildControls,
    state: watch::Sender<State>,
}

#[derive(Debug, Default)]
struct State {
    output: OutputBuffer,
    end: Option<(Instant, Result<ExecOutput>)>,
}

impl Sandbox {
    /// Starts a command or a program as a background process, with its input open. At most 32 run at once.
    ///
    /// Under [`Background::Keep`](crate::Background::Keep) it has the timeout that the task gives, or none.
    /// Otherwise the policy's timeout applies, as to any command.
    pub async fn start(&self, task: impl Into<Task>) -> Result<BackgroundProcess> {
        Ok(self.start_subscribed(task).await?.0)
    }

    /// As [`start`](Self::start), with a subscription to all of its output.
    #[doc(hidden)]
    pub async fn start_subscribed(&self, task: impl Into<Task>) -> Result<(BackgroundProcess, Subscription)> {
        let mut job = Job::within(self.policy(), self.policy().background_limits(), task.into())?;
        cap_output(&mut job.limits);
        let (slot, command) = (self.process_table().reserve()?, job.task.describe());
        Ok(adopt(self, Child::start(self.unowned(), job, false).await?, command, slot))
    }

    /// Its background processes, oldest first. Of those that have ended, the last 32 are listed for an hour.
    pub fn processes(&self) -> Vec<BackgroundProcess> {
        self.process_table().list()
    }

    /// The one of its [`processes`](Self::processes) that has this id.
    pub fn process(&self, id: &str) -> Result<BackgroundProcess> {
        self.processes().into_iter().find(|process| process.id() == id).ok_or_else(|| {
            Error::new(ErrorCode::NotFound, "the sandbox has no such background process")
                .with_hint("List them. Of those that have ended, the last 32 are kept for an hour")
        })
    }
}

/// A sandbox remembers many results, so each holds less. A limit that kills has to stay where the policy put it.
fn cap_output(limits: &mut Limits) {
    if limits.on_output_limit == Some(OnOutputLimit::Truncate) {
        limits.output = limits.output.min(Some(buffer::CAPACITY as u64));
    }
}

fn adopt(
    sandbox: &Sandbox,
    mut child: Child,
    command: String,
    slot: OwnedSemaphorePermit,
) -> (BackgroundProcess, Subscription) {
    let (stdin, controls, pid) = (Mutex::new(child.stdin.take()), child.controls.clone(), child.pid);
    let process = sandbox.process_table().insert(|id| {
        let (started, subscribers, state) = (SystemTime::now(), Subscribers::new(), watch::Sender::default());
        BackgroundProcess(Arc::new(Shared { id, command, started, pid, subscribers, stdin, controls, state }))
    });
    let subscription = process.subscribe();
    let (recorder, sandbox) = (Recorder(process.clone()), sandbox.unowned());
    tokio::spawn(async move {
        while let Some(event) = child.next_event().await {
            recorder.0.0.state.send_modify(|state| state.output.push(&event));
            recorder.0.0.subscribers.send(&event).await;
            sandbox.process_table().pace().await;
        }
        let result = child.wait().await;
        // First, so that whoever waits for the end can start another.
        drop(slot);
        recorder.end(result);
        // Listing forgets the oldest, which bounds the memory even if nobody asks.
        sandbox.processes();
    });
    (process, subscription)
}

/// Ends the record also if its task is dropped with its runtime, which kills the process.
struct Recorder(BackgroundProcess);

impl Recorder {
    fn end(&self, result: Result<ExecOutput>) {
        self.0.0.state.send_modify(|state| _ = state.end.get_or_insert((Instant::now(), result)));
        self.0.0.subscribers.close();
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.end(Err(Error::internal("go on", "the runtime that started the process has stopped")));
    }
}

impl BackgroundProcess {
    /// Its name within its sandbox, such as `p1`. It is not a pid, and is not used again.
    pub fn id(&self) -> &str {
        &self.0.id
    }

    /// The first 1,000 bytes of its command line, for display.
    pub fn command(&self) -> &str {
        &self.0.command
    }

    /// When it became a background process.
    pub fn started(&self) -> SystemTime {
        self.0.started
    }

    /// The pid of its main process, as the guest sees it. It is 0 for what a command left running.
    #[doc(hidden)]
    pub fn pid(&self) -> u32 {
        self.0.pid
    }

    /// Its output from now on.
    #[doc(hidden)]
    pub fn subscribe(&self) -> Subscription {
        self.0.subscribers.add()
    }

    /// Whether it has yet to end.
    pub fn is_running(&self) -> bool {
        self.ended_at().is_none()
    }

    /// The output from `offset` on, without waiting. Start from 0.
    pub fn read(&self, offset: u64) -> ProcessOutput {
        let state = self.0.state.borrow();
        state.output.read(offset, state.end.is_some())
    }

    /// As [`read`](Self::read), once there is output after `offset` or the process has ended.
    pub async fn follow(&self, offset: u64) -> ProcessOutput {
        let offset = offset.min(self.0.state.borrow().output.end());
        self.until(|state| state.output.end() > offset || state.end.is_some()).await;
        self.read(offset)
    }

    /// Waits for its result, which has up to 1 MiB of each stream. Dropping the future leaves it running.
    pub async fn wait(&self) -> Result<ExecOutput> {
        self.until(|state| state.end.is_some()).await;
        self.0.state.borrow().end.as_ref().map_or_else(|| Err(Error::stopped()), |(_, result)| result.clone())
    }

    /// Sends input, waiting while the process is behind.
    pub async fn write(&self, bytes: impl AsRef<[u8]>) -> Result<()> {
        let stdin = self.0.stdin.lock().await;
        stdin.as_ref().ok_or_else(|| Error::request("the process's input is closed"))?.write(bytes).await
    }

    /// Sends the end of the input, after any that is being written.
    pub async fn close_stdin(&self) {
        self.0.stdin.lock().await.take();
    }

    /// As [`Child::signal`]. Processes that a command left running each get it, unless it is a real-time signal.
    pub fn signal(&self, signal: i32) -> Result<()> {
        self.0.controls.signal(signal)
    }

    /// Changes the size of its terminal, if it has one.
    pub fn resize(&self, rows: u16, columns: u16) {
        self.0.controls.send(ChildControl::Resize(TerminalSize { rows, columns }));
    }

    /// Ends it as [`Child::cancel`] does, and waits for its result.
    pub async fn stop(&self) -> Result<ExecOutput> {
        self.0.controls.send(ChildControl::Cancel);
        self.wait().await
    }

    async fn until(&self, is_so: impl FnMut(&State) -> bool) {
        // It fails only without a sender, and `self` has one.
        let _ = self.0.state.subscribe().wait_for(is_so).await;
    }

    fn ended_at(&self) -> Option<Instant> {
        self.0.state.borrow().end.as_ref().map(|(at, _)| *at)
    }

    /// The bytes of output that it holds.
    fn size(&self) -> usize {
        let state = self.0.state.borrow();
        let result = state.end.as_ref().and_then(|(_, result)| result.as_ref().ok());
        state.output.size() + result.map_or(0, |out| out.stdout.bytes().len() + out.stderr.bytes().len())
    }
}
