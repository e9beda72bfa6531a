//! The proxy: the process that reads what a guest sends to the network.
//!
//! It is a command of the guest's own sandbox, so its memory and CPU time are charged there, and its filter is far
//! narrower than a guest's. It can open nothing itself. The supervisor's broker, in `egress/`, hands it each of the
//! guest's connections, and a socket to each target that the policy allows.
//!
//! ```text
//! guest ──> proxy ──> a socket that the broker connected
//!             └─ asks the broker for that socket, and for a host's secrets
//! ```

mod broker;
mod connection;
mod error;
pub(crate) mod http;
#[cfg(feature = "secrets")]
pub(crate) mod intercept;
pub(crate) mod protocol;
pub(crate) mod rules;
pub(crate) mod sni;
mod stream;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use broker::{AsyncChannel, Broker};
use connection::Shared;
pub(crate) use error::{MAX_CAUSE, ProxyError};
use nix::sys::signal::{SigSet, Signal};
use protocol::ProxyJob;
pub(crate) use stream::MAX_HEAD;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use crate::error::Context;
use crate::wire::{Channel, Received};
use crate::{Error, Result};

pub(super) fn run(job: &Channel) -> Result<()> {
    // TLS writes with writev, which has no MSG_NOSIGNAL. One client that left would end every connection.
    SigSet::from(Signal::SIGPIPE).thread_block().doing("block SIGPIPE")?;
    let received = job.receive().doing("read the proxy's job")?;
    let Some((job, Some(connections))) = received.map(|Received { message, mut fds }| (message, fds.pop()))
    else {
        return Err(Error::internal("read the proxy's job", "it is incomplete"));
    };
    serve(job, connections.into()).doing("run the proxy")
}

/// Serves the connections that come on `connections`, until that closes.
pub(crate) fn serve(job: ProxyJob, connections: Channel) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let slots = Arc::new(Semaphore::new(job.limits.connections));
        let (shared, connections) = (Arc::new(Shared::new(job)?), AsyncChannel::new(connections)?);
        while let Some(Received { message: (), fds }) = connections.receive().await? {
            let slot = slots.clone().acquire_owned().await.map_err(io::Error::other)?;
            // The guest may have reset it already.
            let Ok((guest, broker)) = open(fds) else { continue };
            let (shared, slots) = (shared.clone(), slots.clone());
            tokio::spawn(async move {
                connection::serve(guest, &broker, &shared, &slots).await;
                drop(slot);
            });
        }
        Ok(())
    })
}

fn open(fds: Vec<OwnedFd>) -> io::Result<(TcpStream, Broker)> {
    let [guest, broker] = <[OwnedFd; 2]>::try_from(fds).map_err(|_| io::ErrorKind::InvalidData)?;
    Ok((TcpStream::from_std(guest.into())?, Broker::new(broker.into())?))
}
