//! Readers that must get all of a background process's output, and so can make it wait.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::mpsc;

use crate::Event;

/// Chunks that may wait for a subscriber before the process has to.
const BACKLOG: usize = 4;

/// A process's output, with nothing left out. The process waits while this is behind, until it is dropped.
#[doc(hidden)]
#[derive(Debug)]
pub struct Subscription(mpsc::Receiver<Event>);

/// `None` once the process has ended.
#[derive(Debug)]
pub(super) struct Subscribers(Mutex<Option<Vec<mpsc::Sender<Event>>>>);

impl Subscription {
    /// `None` once the process has ended. Dropping this future loses nothing.
    pub async fn next_event(&mut self) -> Option<Event> {
        self.0.recv().await
    }
}

impl Subscribers {
    pub fn new() -> Self {
        Self(Mutex::new(Some(Vec::new())))
    }

    pub fn add(&self) -> Subscription {
        let (sender, receiver) = mpsc::channel(BACKLOG);
        if let Some(senders) = &mut *self.current() {
            senders.push(sender);
        }
        Subscription(receiver)
    }

    pub async fn send(&self, event: &Event) {
        let senders = self.current().clone();
        for sender in senders.into_iter().flatten() {
            // It fails only if the subscriber has gone.
            let _ = sender.send(event.clone()).await;
        }
    }

    pub fn close(&self) {
        *self.current() = None;
    }

    fn current(&self) -> MutexGuard<'_, Option<Vec<mpsc::Sender<Event>>>> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.iter_mut().for_each(|senders| senders.retain(|sender| !sender.is_closed()));
        all
    }
}
