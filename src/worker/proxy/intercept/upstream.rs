//! The verified connections to the server, for one connection of the guest's.

use std::sync::Arc;
use std::time::Duration;

use hyper::body::{Body, Incoming};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{CONNECTION, HeaderValue, UPGRADE};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio_rustls::{TlsConnector, rustls};

use super::MAX_BUFFER;
use crate::error::excerpt;
use crate::output::RefusalReason;
use crate::policy::network::Target;
use crate::worker::proxy::ProxyError;
use crate::worker::proxy::broker::Broker;
use crate::worker::proxy::protocol::Traffic;
use crate::worker::proxy::stream::Peer;

/// For the last of a body, which the guest has sent already.
const SEND_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Upstream<'a> {
    target: &'a Target,
    connector: Option<&'a TlsConnector>,
    broker: &'a Broker,
    pulse: Arc<Notify>,
    /// The socket that was opened for the guest's CONNECT, until the first request.
    first: Option<Peer>,
    sender: Option<SendRequest<Incoming>>,
    /// The present connection has carried a request.
    is_reused: bool,
    /// The last request had a body, which may still be on its way.
    is_sending: bool,
    /// Dropping it closes the connection.
    task: JoinSet<hyper::Result<()>>,
}

impl<'a> Upstream<'a> {
    pub fn new(
        first: Peer,
        target: &'a Target,
        connector: Option<&'a TlsConnector>,
        broker: &'a Broker,
    ) -> Self {
        let pulse = first.from.pulse.clone();
        Self {
            target,
            connector,
            broker,
            pulse,
            first: Some(first),
            sender: None,
            is_reused: false,
            is_sending: false,
            task: JoinSet::new(),
        }
    }

    /// Makes a connection ready for [`send`](Self::send).
    pub async fn connect(&mut self) -> Result<(), ProxyError> {
        if let Some(sender) = &mut self.sender
            && sender.ready().await.is_ok()
        {
            return Ok(());
        }
        self.close().await;
        // A client may open its connections long before it uses them.
        if let Some(first) = self.first.take()
            && self.handshake(first).await.is_ok()
        {
            return Ok(());
        }
        let (stream, _) = self.broker.open(self.target, Traffic::Tunnel).await?;
        match self.handshake(Peer::new(stream, &self.pulse)).await {
            Ok(()) => Ok(()),
            Err(cause) => Err(self.explain(&cause).await),
        }
    }

    /// A server may answer before it has read a body, and must still get all of it.
    pub async fn close(&mut self) {
        (self.sender, self.is_reused) = (None, false);
        if std::mem::take(&mut self.is_sending) {
            let _ = tokio::time::timeout(SEND_TIMEOUT, self.task.join_next()).await;
        }
        self.task = JoinSet::new();
    }

    /// A request with a body is the last on its connection. A server that ignored the body would read it as the start
    /// of another request, and the guest could so have the next one's headers stored as data.
    pub async fn send(&mut self, mut request: Request<Incoming>) -> Result<Response<Incoming>, ProxyError> {
        let mut sender = self.sender.take().ok_or(ProxyError::Closed)?;
        let has_body = !request.body().is_end_stream();
        if has_body && !request.headers().contains_key(UPGRADE) {
            request.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        let response = sender.send_request(request).await;
        (self.sender, self.is_sending) = ((!has_body).then_some(sender), has_body);
        // The server closed a connection that it had kept. A client tries again after that, and not after a 502.
        if std::mem::replace(&mut self.is_reused, true) && response.is_err() {
            return Err(ProxyError::Closed);
        }
        // The error's own text names a kind of failure, and nothing that the server sent.
        response.map_err(|cause| ProxyError::gateway(format_args!("{} gave no answer: {cause}", self.target)))
    }

    async fn handshake(&mut self, peer: Peer) -> std::io::Result<()> {
        let untrusted = rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer);
        let connector = self.connector.ok_or_else(|| std::io::Error::other(untrusted))?;
        let name = self.target.canonical().host.bare();
        let stream =
            connector.connect(name.try_into().map_err(std::io::Error::other)?, peer.joined()).await?;
        let mut builder = http1::Builder::new();
        builder.max_buf_size(MAX_BUFFER).title_case_headers(true);
        let (sender, connection) =
            builder.handshake(TokioIo::new(stream)).await.map_err(std::io::Error::other)?;
        self.task.spawn(connection.with_upgrades());
        self.sender = Some(sender);
        Ok(())
    }

    async fn explain(&self, cause: &std::io::Error) -> ProxyError {
        let (target, why) = (self.target, excerpt(&cause.to_string()));
        match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(_)) => {
                self.broker.report(&target.to_string(), RefusalReason::Untrusted).await;
                ProxyError::gateway(format_args!("the certificate of {target} could not be verified: {why}"))
            }
            _ => ProxyError::gateway(format_args!("{target} did not complete a TLS handshake: {why}")),
        }
    }
}
