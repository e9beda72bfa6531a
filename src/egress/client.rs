//! The host's own HTTP requests, to places that a registry or a tenant may have chosen. Every connection passes the
//! proxy's rules.
//!
//! Errors name a host and a port, never a path or a body: either may hold a secret.

use std::fmt::Display;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::{Body, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore};

use super::url::Url;
use crate::egress::dial::{Dialed, Dialer};
use crate::error::{Context, Hint, Setting, excerpt};
use crate::policy::network::Target;
use crate::worker::proxy::protocol::Traffic;
use crate::{Error, ErrorCode, Policy, Result};

const USER_AGENT: &str = concat!("stockade/", env!("CARGO_PKG_VERSION"));
const MAX_REDIRECTS: usize = 8;
const MAX_HEAD: usize = 256 << 10;
/// How long a server has for the head of an answer, and for each [`MIN_PROGRESS`] of its body.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const MIN_PROGRESS: usize = 16 << 10;

pub(crate) struct Client {
    policy: Policy,
    reach: Reach,
    dialer: Dialer,
    tls: OnceCell<TlsConnector>,
    pub stall_timeout: Duration,
}

pub(crate) enum Reach {
    /// Any public address, the policy's private hosts, and the `HOST[:PORT]` of a registry that may be on loopback too.
    Pulls { trusted: Option<String> },
    /// What a guest of the policy could reach.
    #[cfg(feature = "service")]
    Allowlist,
}

pub(crate) struct Response {
    pub(crate) status: StatusCode,
    pub(crate) headers: HeaderMap,
    /// Who answered.
    pub(crate) from: Target,
    pub(crate) was_redirected: bool,
    body: Incoming,
    stall_timeout: Duration,
    /// The time and the bytes since the body last made [`MIN_PROGRESS`].
    waited: Duration,
    received: usize,
    /// Dropping it closes the connection.
    _connection: JoinSet<hyper::Result<()>>,
}

impl Client {
    pub fn new(policy: Policy, reach: Reach, dialer: Dialer) -> Self {
        Self { policy, reach, dialer, tls: OnceCell::new(), stall_timeout: STALL_TIMEOUT }
    }

    pub fn allows_plain_http(&self, target: &Target) -> bool {
        !matches!(self.reach, Reach::Pulls { .. })
            || target.host.is_loopback()
            || self.policy.lists_as_private(target)
    }

    /// A certificate that is not trusted is an error, and no reason to go without TLS.
    pub async fn speaks_tls(&self, target: &Target) -> Result<bool> {
        match timeout(self.stall_timeout, Box::pin(self.connect_tls(target))).await {
            Ok(Err(error)) if error.code() == ErrorCode::Unavailable => Ok(false),
            Ok(connected) => connected.map(|_| true),
            Err(_) => Err(stalled(target, self.stall_timeout)),
        }
    }

    /// Follows redirects. Only the first request has the `authorization`.
    pub async fn get(
        &self,
        url: &Url,
        accept: &str,
        mut authorization: Option<HeaderValue>,
    ) -> Result<Response> {
        let mut url = url.clone();
        for count in 0..=MAX_REDIRECTS {
            let mut request = Request::new(String::new());
            request.headers_mut().insert(header::ACCEPT, accept.parse().doing("make a request")?);
            request.headers_mut().extend(authorization.take().map(|value| (header::AUTHORIZATION, value)));
            let response = self.send(&url, request).await?;
            if !matches!(response.status.as_u16(), 301..=303 | 307 | 308) {
                return Ok(Response { was_redirected: count > 0, ..response });
            }
            let location = response.header(header::LOCATION).ok_or("it is missing");
            url = location
                .and_then(|location| url.join(location))
                .map_err(|why| failed(&url.target, format_args!("redirected to a bad URL: {why}")))?;
        }
        Err(failed(&url.target, format_args!("was reached after {MAX_REDIRECTS} redirects, the most")))
    }

    /// Follows no redirect.
    pub async fn post_form(&self, url: &Url, form: String) -> Result<Response> {
        let request = Request::builder().method(Method::POST);
        let request = request.header(header::CONTENT_TYPE, "application/x-www-form-urlencoded").body(form);
        self.send(url, request.doing("make a request")?).await
    }

    /// Follows no redirect.
    pub async fn send(&self, url: &Url, request: Request<String>) -> Result<Response> {
        let target = &url.target;
        if !url.is_tls && !self.allows_plain_http(target) {
            let cause = format!("refused a connection to {target}: plain HTTP is only for a private host");
            let hint = Hint::using("If it is one, list it", Setting::AllowPrivateHost(target.to_string()));
            return Err(Error::new(ErrorCode::PermissionDenied, cause).with_remedies(hint));
        }
        let sent = timeout(self.stall_timeout, Box::pin(self.connect_and_send(url, request))).await;
        sent.map_err(|_| stalled(target, self.stall_timeout))?
    }

    async fn connect_and_send(&self, url: &Url, mut request: Request<String>) -> Result<Response> {
        let (target, authority) = (&url.target, url.authority());
        let uri =
            |text: &str| text.parse().map_err(|_| failed(target, "was named in a URL that is not valid"));
        *request.uri_mut() = uri(&url.path)?;
        request.headers_mut().insert(header::HOST, authority.parse().doing("make a request")?);
        request.headers_mut().insert(header::USER_AGENT, HeaderValue::from_static(USER_AGENT));
        if url.is_tls {
            return self.exchange(self.connect_tls(target).await?, target, request).await;
        }
        let Dialed { stream, proxy_credentials } = self.dial(target, Traffic::Plain).await?;
        if let Some(line) = proxy_credentials {
            *request.uri_mut() = uri(&format!("http://{authority}{}", url.path))?;
            let value = line.split_once(':').and_then(|(_, value)| value.trim().parse::<HeaderValue>().ok());
            request.headers_mut().extend(value.map(|value| (header::PROXY_AUTHORIZATION, value)));
        }
        self.exchange(stream, target, request).await
    }

    async fn connect_tls(&self, target: &Target) -> Result<TlsStream<TcpStream>> {
        let name =
            ServerName::try_from(target.host.bare()).map_err(|_| failed(target, "is no name for TLS"))?;
        let stream = self.dial(target, Traffic::Tunnel).await?.stream;
        let connector = self.tls.get_or_try_init(tls_connector).await?;
        connector.connect(name, stream).await.map_err(|cause| tls_error(target, &cause))
    }

    async fn dial(&self, target: &Target, traffic: Traffic) -> Result<Dialed> {
        let policy = match &self.reach {
            Reach::Pulls { trusted } => trusted
                .as_deref()
                .into_iter()
                .fold(self.policy.for_pulls(target.port), Policy::allow_index_host),
            #[cfg(feature = "service")]
            Reach::Allowlist => self.policy.clone(),
        };
        self.dialer.dial(policy, target, traffic).await
    }

    async fn exchange(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        target: &Target,
        request: Request<String>,
    ) -> Result<Response> {
        let no_answer = |cause: hyper::Error| failed(target, format_args!("gave no HTTP answer: {cause}"));
        let mut builder = hyper::client::conn::http1::Builder::new();
        let handshake = builder.max_buf_size(MAX_HEAD).handshake(TokioIo::new(stream));
        let (mut sender, connection) = handshake.await.map_err(no_answer)?;
        let mut task = JoinSet::new();
        task.spawn(connection);
        let (head, body) = sender.send_request(request).await.map_err(no_answer)?.into_parts();
        Ok(Response {
            status: head.status,
            headers: head.headers,
            from: target.clone(),
            was_redirected: false,
            body,
            stall_timeout: self.stall_timeout,
            waited: Duration::ZERO,
            received: 0,
            _connection: task,
        })
    }
}

impl Response {
    pub(crate) fn header(&self, name: header::HeaderName) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub async fn next_chunk(&mut self) -> Result<Option<Vec<u8>>> {
        let (start, time_left) = (Instant::now(), self.stall_timeout.saturating_sub(self.waited));
        let frame = timeout(time_left, poll_fn(|context| Pin::new(&mut self.body).poll_frame(context))).await;
        let Some(frame) = frame.map_err(|_| stalled(&self.from, self.stall_timeout))? else {
            return Ok(None);
        };
        let frame =
            frame.map_err(|_| failed(&self.from, "sent a truncated answer").with_hint("Try again"))?;
        // What is not data is the trailers, which come last.
        let Ok(chunk) = frame.into_data() else { return Ok(None) };
        self.waited += start.elapsed();
        self.received += chunk.len();
        if self.received >= MIN_PROGRESS {
            (self.waited, self.received) = (Duration::ZERO, 0);
        }
        Ok(Some(chunk.into()))
    }
}

/// Trusts what the host does, or else what `SSL_CERT_FILE` and `SSL_CERT_DIR` name.
async fn tls_connector() -> Result<TlsConnector> {
    let found = tokio::task::spawn_blocking(rustls_native_certs::load_native_certs).await;
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(found.doing("read the host's certificates")?.certs);
    #[expect(
        deprecated,
        reason = "it lacks post-quantum key exchange, but the other provider is a large C build"
    )]
    let builder = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().doing("set up TLS")?;
    Ok(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()).into())
}

fn tls_error(target: &Target, cause: &std::io::Error) -> Error {
    let why = excerpt(&cause.to_string());
    match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(_)) => Error::new(
            ErrorCode::PermissionDenied,
            format!("the certificate of {target} is not trusted: {why}"),
        )
        .with_hint("Add its authority to the host's, or name it in SSL_CERT_FILE"),
        _ => failed(target, format_args!("did not complete a TLS handshake: {why}")).with_remedies(
            Hint::using(
                "If it is a private host with plain HTTP, list it",
                Setting::AllowPrivateHost(target.to_string()),
            ),
        ),
    }
}

pub(crate) fn failed(target: &Target, what: impl Display) -> Error {
    Error::new(ErrorCode::Unavailable, format!("{target} {what}"))
}

fn stalled(target: &Target, time: Duration) -> Error {
    failed(target, format_args!("stalled for {time:?}")).with_hint("Try again")
}
