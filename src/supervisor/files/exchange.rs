//! One file call on the host, from its wait for the sandbox's lock to its worker's death.
//!
//! Whatever holds the lock runs on a task of its own. So a future that is not polled holds up no other
//! call, and one that is dropped keeps the lock until its worker can change nothing more.

use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream as BlockingStream;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::UnixStream;
use tokio::sync::{Notify, watch};

use super::FileState;
use crate::error::Context;
use crate::fs::stream::TransferError;
use crate::wire::STOP_GRACE;
use crate::wire::files::FileCall;
use crate::{Error, Result, Sandbox};

/// How long the worker of a dropped call has to clean up before it is killed.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(5);

/// What a call needs of the sandbox while it runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LockMode {
    /// No call changes anything meanwhile.
    Read,
    /// No other call runs.
    Write,
    /// As `Read`, with the commands paused.
    ReadPaused,
    /// As `Write`, with the commands paused.
    WritePaused,
    /// As `WritePaused`, and it runs to its end even if it is dropped.
    Transaction,
}

/// Tells a task when the future that waits for it has been dropped.
#[derive(Clone)]
pub(super) struct Caller(watch::Receiver<()>);

impl Caller {
    /// The caller counts as gone once the returned sender is dropped.
    pub fn pair() -> (watch::Sender<()>, Self) {
        let (caller_guard, watcher) = watch::channel(());
        (caller_guard, Self(watcher))
    }

    pub async fn gone(&self) {
        // Nothing is ever sent.
        let _ = self.0.clone().changed().await;
    }

    pub async fn unless_gone<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.gone() => Err(Error::internal("finish a file call", "the caller has gone")),
            done = work => Ok(done),
        }
    }
}

/// Runs `work` on a task of its own.
pub(super) async fn detach<T: Send + 'static, F>(work: impl FnOnce(Caller) -> F) -> Result<T>
where
    F: Future<Output = Result<T>> + Send + 'static,
{
    let (_caller_guard, caller) = Caller::pair();
    tokio::spawn(work(caller)).await.doing("finish a file call")?
}

/// What a worker is started with: its end of a stream, and a copy of the host's end to shut it down by.
pub(super) struct WorkerSockets {
    theirs: OwnedFd,
    ours: Arc<BlockingStream>,
}

impl WorkerSockets {
    /// The stream is a socket and not a pipe, because std writes to a socket without raising SIGPIPE.
    pub fn new() -> Result<(UnixStream, Self)> {
        const MAKE: &str = "make a socket for a file call";
        let (ours, theirs) = BlockingStream::pair().doing(MAKE)?;
        Ok((
            ours.try_clone().and_then(unblock).doing(MAKE)?,
            Self { theirs: theirs.into(), ours: ours.into() },
        ))
    }

    pub fn hang_up(&self) -> ShutdownOnDrop {
        ShutdownOnDrop(Arc::clone(&self.ours))
    }
}

/// Closing is not enough: a fork of the caller may hold a copy of either end, and a worker that is stuck
/// in the kernel never closes its own. What was sent can still be read.
#[derive(Debug)]
pub(super) struct ShutdownOnDrop(Arc<BlockingStream>);

impl Drop for ShutdownOnDrop {
    fn drop(&mut self) {
        // Fails only when the other end is gone already.
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

impl Sandbox {
    /// Stops the sandbox after `last`, which can save it through the handle that it gets. From before that, no command
    /// runs and no other file call ends, so no change is acknowledged that the save lacks. If `last` fails,
    /// the sandbox goes on.
    #[doc(hidden)]
    pub async fn stop_after<T>(&self, last: impl AsyncFnOnce(Self) -> Result<T>) -> Result<T> {
        let _lock = self.file_state().queue.lock.write().await;
        let _pause = self.pause().await?;
        let saved = last(self.exclusive()).await?;
        self.exclusive().stop().await;
        Ok(saved)
    }

    /// Waits for the other file calls and pauses the commands, until the guard is dropped.
    pub(in crate::supervisor) async fn hold_still(&self) -> Result<impl Send + use<'_>> {
        Ok(match self.is_exclusive() {
            true => None,
            false => Some((self.file_state().queue.lock.write().await, self.pause().await?)),
        })
    }

    /// Runs a worker while `host_end` serves the other end of its stream. `call` is asked once the lock is
    /// held.
    pub(super) async fn exchange<T: Send + 'static, F>(
        &self,
        mode: LockMode,
        call: impl FnOnce(&FileState) -> FileCall + Send + 'static,
        host_end: impl FnOnce(UnixStream) -> F + Send + 'static,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, TransferError>> + Send + 'static,
    {
        let sandbox = self.clone();
        detach(|caller| async move {
            let (_caller_guard, lasting) = Caller::pair();
            let caller = if mode == LockMode::Transaction { lasting } else { caller };
            let queue = &sandbox.file_state().queue;
            let _lock = match mode {
                _ if sandbox.is_exclusive() => (None, None),
                LockMode::Read | LockMode::ReadPaused => {
                    (Some(caller.unless_gone(queue.lock.read()).await?), None)
                }
                _ => (None, Some(caller.unless_gone(queue.lock.write()).await?)),
            };
            let _worker = caller.unless_gone(queue.workers.acquire()).await?;
            let _pause = match mode {
                LockMode::Read | LockMode::Write => None,
                _ if sandbox.is_exclusive() => None,
                _ => Some(caller.unless_gone(sandbox.pause()).await??),
            };
            let (call, (stream, sockets)) = (call(sandbox.file_state()), WorkerSockets::new()?);
            let hang_up = sockets.hang_up();
            let host_end = async move {
                let outcome = host_end(stream).await;
                drop(hang_up);
                outcome
            };
            join_ends(sandbox.supervise(&call, sockets, &caller), host_end, &caller).await
        })
        .await
    }

    /// Runs a worker until it is dead or given up. The stream then ends.
    pub(super) async fn supervise(
        &self,
        call: &FileCall,
        sockets: WorkerSockets,
        caller: &Caller,
    ) -> Result<()> {
        let _hang_up = sockets.hang_up();
        let overdue = async {
            caller.gone().await;
            tokio::time::sleep(CLEANUP_TIMEOUT).await;
        };
        self.work(call, sockets.theirs, overdue).await
    }
}

/// The outcome of both ends of a call.
async fn join_ends<T>(
    work: impl Future<Output = Result<()>>,
    host_end: impl Future<Output = Result<T, TransferError>>,
    caller: &Caller,
) -> Result<T> {
    let failed = Notify::new();
    let work = async { work.await.inspect_err(|_| failed.notify_one()) };
    let host_end = async {
        tokio::select! {
            outcome = caller.unless_gone(host_end) => outcome?,
            // The host's end may be stuck too, on the same file system.
            () = async { failed.notified().await; tokio::time::sleep(STOP_GRACE).await } => {
                Err(TransferError::Stream(io::ErrorKind::TimedOut.into()))
            }
        }
    };
    match tokio::join!(work, host_end) {
        // The end that failed first closed the stream, which is all that the other end saw.
        (_, Err(TransferError::Local(error))) | (Err(error), _) => Err(error),
        (Ok(()), outcome) => Ok(outcome?),
    }
}

/// Runs blocking work on the stream in another thread. Shutting the stream down ends that work.
pub(in crate::supervisor) async fn on_thread<T: Send + 'static>(
    stream: UnixStream,
    work: impl FnOnce(&BlockingStream) -> Result<T, TransferError> + Send + 'static,
) -> Result<(T, UnixStream), TransferError> {
    let stream = stream.into_std()?;
    stream.set_nonblocking(false)?;
    let task = tokio::task::spawn_blocking(move || work(&stream).map(|value| (value, stream)));
    let (value, stream) = task.await.doing("copy files")??;
    Ok((value, unblock(stream)?))
}

fn unblock(stream: BlockingStream) -> io::Result<UnixStream> {
    stream.set_nonblocking(true)?;
    UnixStream::from_std(stream)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_failed_worker_ends_a_call_whose_other_end_is_stuck() {
        let (_caller_guard, caller) = Caller::pair();
        let call = join_ends::<()>(async { Err(Error::stopped()) }, std::future::pending(), &caller);
        assert_eq!(tokio::time::timeout(STOP_GRACE * 30, call).await, Ok(Err(Error::stopped())));
    }
}
