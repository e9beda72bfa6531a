//! A thread that serves connections for as long as its handle lives.

use std::io;
use std::thread::JoinHandle;

use tokio::sync::oneshot;

/// Dropping it tells the thread to stop, and waits until it has.
#[derive(Debug)]
pub(crate) struct ServerThread(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl ServerThread {
    /// `serve` must close its connections and return as soon as its argument resolves.
    pub fn spawn(name: &str, serve: impl FnOnce(oneshot::Receiver<()>) + Send + 'static) -> io::Result<Self> {
        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::Builder::new().name(name.into()).spawn(|| serve(stopped))?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for ServerThread {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
