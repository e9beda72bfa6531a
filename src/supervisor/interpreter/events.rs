//! A cell's output and displays, on their way to a caller who takes them as they come.
//!
//! They travel on three pipes. The guest puts them in order, by letting one pipe empty before it writes to
//! another. So whatever this side has read, it queues before it reads more.

use std::future::pending;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinHandle;

use crate::error::Context;
use crate::supervisor::streams::OutputRelay;
use crate::{CellOutput, Chunk, Event, Result, Rich};

/// Bytes of output that may wait for the caller before the guest has to.
const BACKLOG: usize = 256 << 10;
/// What an interrupted cell may add to that, so that a slow caller does not cost it its state.
const INTERRUPT_BACKLOG: usize = 2 << 20;
/// The most that one event counts for.
const MAX_COST: u32 = 64 << 10;
/// What an event counts for besides its bytes.
const OVERHEAD: usize = 128;

/// Something that a [`RunningCell`] did.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum CellEvent {
    /// It wrote to its standard output.
    Stdout(Chunk),
    /// It wrote to its standard error.
    Stderr(Chunk),
    /// It showed a figure or a value. This is the next of its result's [`displays`](CellOutput::displays).
    Display(Box<Rich>),
}

/// A cell that [`Interpreter::spawn`](super::Interpreter::spawn) started. Dropping it interrupts the cell as a
/// timeout does.
#[derive(Debug)]
pub struct RunningCell {
    events: mpsc::UnboundedReceiver<Queued>,
    task: JoinHandle<Result<CellOutput>>,
}

/// An event, with its share of the backlog.
type Queued = (CellEvent, Option<OwnedSemaphorePermit>);

/// The session's end of a [`RunningCell`].
#[derive(Debug, Clone)]
pub(super) struct EventSender(mpsc::UnboundedSender<Queued>);

/// Passes on the events of one cell. Without a sender it does nothing.
pub(super) struct EventQueue {
    sender: Option<EventSender>,
    output: mpsc::Receiver<Event>,
    pub backlog: Backlog,
}

#[derive(Clone)]
pub(super) struct Backlog(Arc<Semaphore>);

impl RunningCell {
    pub(super) fn new<F>(run: impl FnOnce(EventSender) -> F) -> Self
    where
        F: Future<Output = Result<CellOutput>> + Send + 'static,
    {
        let (sender, events) = mpsc::unbounded_channel();
        Self { events, task: tokio::spawn(run(EventSender(sender))) }
    }

    /// The next piece of output or the next display, in the cell's own order, or `None` once it has ended.
    ///
    /// Events carry all that is written while the cell runs, whatever the `output` limit keeps for the result. A
    /// cell whose events are not taken waits, with its clock running. Dropping this future loses nothing.
    pub async fn next_event(&mut self) -> Option<CellEvent> {
        self.events.recv().await.map(|(event, _)| event)
    }

    /// Gives up the remaining events, and waits for the result. That holds the output and the displays too.
    pub async fn wait(mut self) -> Result<CellOutput> {
        self.events = mpsc::unbounded_channel().1;
        (&mut self.task).await.doing("wait for the cell")?
    }
}

impl Drop for RunningCell {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl EventQueue {
    pub fn new(sender: Option<EventSender>, relay: &mut OutputRelay) -> Self {
        let (events, output) = mpsc::channel(1);
        relay.set_events(sender.is_some().then_some(events));
        Self { sender, output, backlog: Backlog(Arc::new(Semaphore::new(BACKLOG))) }
    }

    /// Passes on output while the backlog has room. It never returns, and dropping the future loses nothing.
    pub async fn forward<T>(&mut self) -> T {
        while let Ok(mut room) = self.backlog.0.clone().acquire_many_owned(MAX_COST).await
            && let Some(event) = self.output.recv().await
        {
            let (Event::Stdout(chunk) | Event::Stderr(chunk)) = &event;
            let share = room.split(room.num_permits().min(chunk.bytes().len() + OVERHEAD));
            self.send_output(event, share);
        }
        pending().await
    }

    /// Never waits, because a reply's own limits bound its displays.
    pub fn display(&mut self, displays: &[Rich]) {
        if self.sender.is_none() || displays.is_empty() {
            return;
        }
        while let Ok(event) = self.output.try_recv() {
            self.send_output(event, None);
        }
        displays.iter().for_each(|rich| self.send(CellEvent::Display(Box::new(rich.clone())), None));
    }

    /// Takes what the pipes hold now, without waiting for the caller, and ends the events.
    pub async fn finish(mut self, relay: &mut OutputRelay) {
        let forward = async {
            while let Some(event) = self.output.recv().await {
                self.send_output(event, None);
            }
        };
        let last = async {
            relay.relay_waiting().await;
            relay.set_events(None);
        };
        tokio::join!(forward, last);
    }

    fn send_output(&self, event: Event, share: Option<OwnedSemaphorePermit>) {
        match event {
            Event::Stdout(chunk) => self.send(CellEvent::Stdout(chunk), share),
            Event::Stderr(chunk) => self.send(CellEvent::Stderr(chunk), share),
        }
    }

    fn send(&self, event: CellEvent, share: Option<OwnedSemaphorePermit>) {
        if let Some(EventSender(sender)) = &self.sender {
            // Fails only when the caller has given up the events.
            let _ = sender.send((event, share));
        }
    }
}

impl Backlog {
    pub fn widen_for_interrupt(&self) {
        self.0.add_permits(INTERRUPT_BACKLOG);
    }
}
