//! A running command that the caller talks to.

use std::borrow::Cow;
use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;

use super::Sandbox;
use super::job::{self, Job};
use crate::error::Context;
use crate::output::unfinished_character;
use crate::wire::TerminalSize;
use crate::{Error, ErrorCode, ExecOutput, Result};

/// Chunks that may wait for the caller before the guest has to.
const BACKLOG: usize = 4;
const STDIN_CHUNK: usize = 64 << 10;

/// A command or a program that is running. Dropping it kills all of its processes.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> stockade::Result<()> {
/// # use stockade::{Command, Event, Policy, Stockade};
/// let sandbox = Stockade::new().await?.sandbox(&Policy::default()).await?;
/// let mut child = sandbox.spawn(Command::new("cat")).await?;
/// child.stdin.as_ref().unwrap().write("ping\n").await?;
/// let Some(Event::Stdout(chunk)) = child.next_event().await else { panic!() };
/// assert_eq!(chunk.text(), "ping\n");
/// assert!(child.wait().await?.success());
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct Child {
    /// Its standard input, unless the task came with all of it. Drop it to send an end of file.
    pub stdin: Option<ChildStdin>,
    events: mpsc::Receiver<Event>,
    pub(super) controls: ChildControls,
    /// That of its first stage, as the guest sees it, or 0.
    pub(super) pid: u32,
    job: JoinHandle<Result<ExecOutput>>,
}

/// The standard input of a [`Child`].
#[derive(Debug)]
pub struct ChildStdin(mpsc::Sender<Vec<u8>>);

/// Something that a [`Child`] did. The events of each stream come in order.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// It wrote to its standard output, or to its terminal.
    Stdout(Chunk),
    /// It wrote to its standard error.
    Stderr(Chunk),
}

/// A piece of a stream.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Chunk {
    /// The bytes, after the `carried` ones that the chunk before left unfinished.
    data: Vec<u8>,
    carried: usize,
    unfinished: usize,
}

#[derive(Debug, Clone)]
pub(super) struct ChildControls(mpsc::UnboundedSender<ChildControl>);

pub(super) enum ChildControl {
    Signal(i32),
    Cancel,
    Resize(TerminalSize),
}

#[derive(Default)]
pub(super) enum Input {
    #[default]
    Empty,
    Bytes(Arc<Vec<u8>>),
    Stream(mpsc::Receiver<Vec<u8>>),
}

/// The job's ends of a [`Child`]. A plain `exec` has none.
#[derive(Default)]
pub(super) struct ChildIo {
    pub input: Input,
    pub events: Option<mpsc::Sender<Event>>,
    pub controls: Option<mpsc::UnboundedReceiver<ChildControl>>,
    /// Gets the pid.
    pub started: Option<oneshot::Sender<u32>>,
    /// A size that was asked for while a stage with no terminal ran.
    pub resized: Option<TerminalSize>,
    /// Nobody looks at the sandbox after this job.
    pub is_last: bool,
    /// The command line, for the background process that it may leave.
    pub description: String,
}

impl Child {
    /// Runs `job` on a task of its own, so that refused calls are answered while the caller does other things.
    pub(super) fn new<F>(job: impl FnOnce(ChildIo) -> F) -> Self
    where
        F: Future<Output = Result<ExecOutput>> + Send + 'static,
    {
        let (stdin, input) = mpsc::channel(1);
        let (event_sender, events) = mpsc::channel(BACKLOG);
        let (controls, control_receiver) = mpsc::unbounded_channel();
        let job = tokio::spawn(job(ChildIo {
            input: Input::Stream(input),
            events: Some(event_sender),
            controls: Some(control_receiver),
            ..ChildIo::default()
        }));
        Self { stdin: Some(ChildStdin(stdin)), events, controls: ChildControls(controls), pid: 0, job }
    }

    pub(super) async fn start(sandbox: Sandbox, job: Job, is_last: bool) -> Result<Self> {
        let (started, has_started) = oneshot::channel();
        let has_input = job.task.options.stdin.is_some();
        let mut child = Self::new(|child_io| async move {
            job::run(&sandbox, job, ChildIo { started: Some(started), is_last, ..child_io }).await
        });
        child.stdin.take_if(|_| has_input);
        match has_started.await {
            Ok(pid) => {
                child.pid = pid;
                Ok(child)
            }
            Err(_) => Err(child
                .wait()
                .await
                .err()
                .unwrap_or_else(|| Error::internal("start", "the job ended early"))),
        }
    }

    /// The next piece of the run stage's output, or `None` once it has ended.
    ///
    /// Events carry all of the output, whatever the `output` limit keeps for the result. A guest
    /// whose events are not taken waits, with its clock running. Dropping this future loses nothing.
    pub async fn next_event(&mut self) -> Option<Event> {
        self.events.recv().await
    }

    /// Sends a signal to its process group. It does nothing once the command has ended.
    pub fn signal(&self, signal: i32) -> Result<()> {
        self.controls.signal(signal)
    }

    /// Sends SIGTERM, and two seconds later kills what is left. The status is then `Cancelled`.
    pub fn cancel(&self) {
        self.controls.send(ChildControl::Cancel);
    }

    /// Changes the size of its terminal, if it has one.
    pub fn resize(&self, rows: u16, columns: u16) {
        self.controls.send(ChildControl::Resize(TerminalSize { rows, columns }));
    }

    /// Closes [`stdin`](Self::stdin), gives up the remaining events, and waits for the result.
    pub async fn wait(mut self) -> Result<ExecOutput> {
        self.stdin = None;
        self.events.close();
        (&mut self.job).await.doing("wait for the command")?
    }
}

impl ChildControls {
    pub fn signal(&self, signal: i32) -> Result<()> {
        if !(1..=64).contains(&signal) {
            return Err(Error::request(format!("{signal} is not a signal: give a number from 1 to 64")));
        }
        self.send(ChildControl::Signal(signal));
        Ok(())
    }

    pub fn send(&self, control: ChildControl) {
        // Fails only when the job has ended.
        let _ = self.0.send(control);
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.job.abort();
    }
}

impl ChildStdin {
    /// Sends bytes, waiting while the guest is behind. It fails once the command has ended.
    pub async fn write(&self, bytes: impl AsRef<[u8]>) -> Result<()> {
        for chunk in bytes.as_ref().chunks(STDIN_CHUNK) {
            self.0
                .send(chunk.to_vec())
                .await
                .map_err(|_| Error::new(ErrorCode::NotFound, "the command has ended"))?;
        }
        Ok(())
    }
}

impl Chunk {
    /// The bytes exactly as they were read.
    pub fn bytes(&self) -> &[u8] {
        &self.data[self.carried..]
    }

    /// The piece as text. A character that is split between two pieces comes whole with the second.
    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(self.whole_characters())
    }

    /// The bytes of [`text`](Self::text).
    pub(super) fn whole_characters(&self) -> &[u8] {
        &self.data[..self.data.len() - self.unfinished]
    }

    /// For bytes that neither start nor end inside a character.
    pub(super) fn whole(data: Vec<u8>) -> Self {
        Self { data, carried: 0, unfinished: 0 }
    }

    /// Takes what the last chunk left in `carry`, and leaves its own unfinished character there.
    pub(super) fn after(carry: &mut Vec<u8>, bytes: &[u8]) -> Self {
        let (data, carried) = ([carry, bytes].concat(), carry.len());
        let unfinished = unfinished_character(&data);
        *carry = data[data.len() - unfinished..].to_vec();
        Self { data, carried, unfinished }
    }

    /// Has no bytes. Its text stands for a character that the stream never finished.
    pub(super) fn last(carry: Vec<u8>) -> Self {
        Self { carried: carry.len(), data: carry, unfinished: 0 }
    }
}
