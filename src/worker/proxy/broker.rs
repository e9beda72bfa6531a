//! The proxy's end of its sockets to the supervisor's broker.

use std::io;
use std::os::fd::AsFd;

use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::net::{TcpStream, UnixStream};

use super::ProxyError;
use super::protocol::{Opened, Request, Traffic};
use crate::output::RefusalReason;
use crate::policy::network::Target;
use crate::wire::{Channel, Received};

pub(super) struct AsyncChannel {
    channel: Channel,
    /// A copy, through which the runtime tells when there is a message.
    readiness: UnixStream,
}

impl AsyncChannel {
    pub fn new(channel: Channel) -> io::Result<Self> {
        let copy = std::os::unix::net::UnixStream::from(channel.as_fd().try_clone_to_owned()?);
        copy.set_nonblocking(true)?;
        Ok(Self { channel, readiness: UnixStream::from_std(copy)? })
    }

    /// `None` is the end.
    pub async fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<Received<T>>> {
        self.readiness.async_io(Interest::READABLE, || self.channel.receive()).await
    }
}

/// For one of the guest's connections. The broker counts that as open until this is dropped.
pub(super) struct Broker(AsyncChannel);

impl Broker {
    pub fn new(channel: Channel) -> io::Result<Self> {
        AsyncChannel::new(channel).map(Self)
    }

    pub async fn open(&self, target: &Target, traffic: Traffic) -> Result<(TcpStream, Opened), ProxyError> {
        let Received::<Result<Opened, ProxyError>> { message, mut fds } =
            self.ask(&Request::Open(target.clone(), traffic)).await?;
        let opened = message?;
        Ok((TcpStream::from_std(fds.pop().ok_or(ProxyError::Closed)?.into())?, opened))
    }

    /// Returns once the refusal has been counted, so that it is in the result of a guest that exits at the answer.
    pub async fn report(&self, name: &str, reason: RefusalReason) {
        // It fails only once the sandbox's last command has ended.
        let _ = self.ask::<()>(&Request::Refused(name.into(), reason)).await;
    }

    pub async fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<Received<T>, ProxyError> {
        self.0.channel.send(request, &[])?;
        self.0.receive().await?.ok_or(ProxyError::Closed)
    }
}
