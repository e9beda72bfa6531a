//! The thread that serves one forwarded port.
//!
//! It moves bytes with splice(2), which copies none. That call raises SIGPIPE, which the caller may not ignore, so it
//! needs a thread that blocks the signal.

use std::io;

use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::Interest;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;

use crate::egress::ServerThread;
use crate::error::Context;
use crate::{Result, Sandbox};

/// With no byte, once one direction has ended. Otherwise a server that hangs would come to hold every slot.
const HALF_CLOSED_TIMEOUT: Duration = Duration::from_secs(300);
const BULK: usize = 1 << 20;
const PIPE_IDLE_TIMEOUT: Duration = Duration::from_millis(20);
/// As much as the sandbox's end can have received.
const MAX_SPLICE: usize = 256 << 10;

/// The thread also ends when the sandbox stops.
pub(super) async fn start(
    sandbox: Sandbox,
    listener: std::net::TcpListener,
    port: u16,
) -> Result<ServerThread> {
    let (started, has_started) = oneshot::channel();
    let set_up = || {
        SigSet::from(Signal::SIGPIPE).thread_block()?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        io::Result::Ok((runtime.block_on(async { TcpListener::from_std(listener) })?, runtime))
    };
    let thread = ServerThread::spawn("stockade-port", move |stopped| {
        let (listener, runtime) = match set_up() {
            Ok(ready) => ready,
            Err(cause) => return drop(started.send(Err(cause))),
        };
        let _ = started.send(Ok(()));
        runtime.block_on(async {
            tokio::select! {
                _ = stopped => {}
                () = sandbox.stopped() => {}
                () = accept(&sandbox, listener, port) => {}
            }
        });
    });
    let thread = thread.doing("start a thread for the port")?;
    has_started.await.doing("serve the port")?.doing("serve the port").map(|()| thread)
}

async fn accept(sandbox: &Sandbox, listener: TcpListener, port: u16) {
    loop {
        let Ok((client, _)) = listener.accept().await else {
            // A lack of descriptors or memory, which may pass.
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        let Ok(slot) = sandbox.port_slots().connections.clone().acquire_owned().await else { return };
        let sandbox = sandbox.clone();
        tokio::spawn(async move {
            // The client sees a failure as the end of its connection.
            let _ = relay(&sandbox, client, port).await;
            drop(slot);
        });
    }
}

async fn relay(sandbox: &Sandbox, client: TcpStream, port: u16) -> io::Result<()> {
    let server = sandbox.connect_inside(port).await.map_err(io::Error::other)?;
    client.set_nodelay(true)?;
    let has_ended = Notify::new();
    tokio::try_join!(pass(&client, &server, &has_ended), pass(&server, &client, &has_ended)).map(drop)
}

/// One direction of a connection. Each tells the other of its end through `has_ended`.
async fn pass(from: &TcpStream, to: &TcpStream, has_ended: &Notify) -> io::Result<()> {
    let mut idle_timeout = Duration::MAX;
    loop {
        tokio::select! {
            ready = timeout(idle_timeout, from.readable()) => ready??,
            () = has_ended.notified() => idle_timeout = HALF_CLOSED_TIMEOUT,
        }
        if !pass_waiting(from, to, idle_timeout).await? {
            has_ended.notify_one();
            return Ok(rustix::net::shutdown(to, rustix::net::Shutdown::Write)?);
        }
    }
}

/// Moves bytes until `from` pauses, and returns false at its end. The pipe lasts only this long, so that an idle
/// connection holds no descriptors for one.
async fn pass_waiting(from: &TcpStream, to: &TcpStream, write_timeout: Duration) -> io::Result<bool> {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
    let mut moved: usize = 0;
    loop {
        let fill = || Ok(splice(from, None, &writer, None, MAX_SPLICE, SpliceFlags::NONBLOCK)?);
        let mut left = match from.try_io(Interest::READABLE, fill) {
            Ok(0) => return Ok(false),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                match timeout(PIPE_IDLE_TIMEOUT, from.readable()).await {
                    Ok(ready) => ready.map(|()| 0)?,
                    Err(_) => return Ok(true),
                }
            }
            filled => filled?,
        };
        // Only a bulk transfer gets a larger pipe, since pipes draw on the caller's quota. Without one it is only slower.
        if moved < BULK && moved + left >= BULK {
            let _ = fcntl_setpipe_size(&writer, MAX_SPLICE);
        }
        moved = moved.saturating_add(left);
        while left > 0 {
            let drain = || Ok(splice(&reader, None, to, None, left, SpliceFlags::NONBLOCK)?);
            left -= timeout(write_timeout, to.async_io(Interest::WRITABLE, drain)).await??;
        }
    }
}
