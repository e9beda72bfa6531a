//! Reading a request's body and query within their limits, with errors that name the field.

use std::ffi::OsString;
use std::marker::PhantomData;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::RequestExt;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use percent_encoding::percent_decode_str;
use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use stockade::ErrorCode;
use tokio::time::Instant;

use super::auth::Caller;
use crate::service::failure::{ApiResult, Failure};

/// Bounds the memory of a parsed body, which can be many times that of its text.
const MAX_VALUES: usize = 50_000;
/// Each byte received extends the deadline by this much, which enforces a minimum rate of 64 KiB a second.
const TIME_PER_BYTE: Duration = Duration::from_nanos(15_259);

/// A body that is a JSON object, whatever its `Content-Type`. An empty one is `{}`.
pub(super) struct JsonBody<T>(pub T);

pub(super) struct Query<T>(pub T);

/// The `path` of a [`Query`], whose bytes need not be UTF-8.
#[derive(Deserialize)]
#[serde(from = "String")]
pub(super) struct GuestPath(pub PathBuf);

/// Accepts only a JSON object. Serde would also accept an array for a struct.
pub(super) struct Object<T>(pub T);

/// A body of which `start` has been read already.
pub(super) struct Resumed {
    pub start: Bytes,
    pub rest: Body,
}

/// Reads a body in chunks, with a maximum size and a minimum rate.
pub(super) struct BodyReader {
    body: Body,
    max_bytes: u64,
    received: u64,
    /// How much longer the client may keep the service waiting.
    time_left: Duration,
    client_timeout: Duration,
}

impl BodyReader {
    pub fn new(caller: &Caller, body: Body, max_bytes: u64) -> ApiResult<Self> {
        let client_timeout = caller.service.settings.http.client_timeout.0;
        let incoming = Self { body, max_bytes, received: 0, time_left: client_timeout, client_timeout };
        incoming.check(incoming.length().unwrap_or(0)).map(|()| incoming)
    }

    /// The `Content-Length`, if there is one.
    pub fn length(&self) -> Option<u64> {
        self.body.size_hint().exact()
    }

    pub async fn next(&mut self) -> ApiResult<Option<Bytes>> {
        let start = Instant::now();
        let frame = tokio::time::timeout(self.time_left, self.body.frame()).await.map_err(|_| {
            Failure::invalid("body", "it came too slowly")
                .with_hint("Send at least 64 KiB a second")
                .with_status(StatusCode::REQUEST_TIMEOUT)
        })?;
        let frame = frame.transpose().map_err(|_| cut_short())?;
        let Some(bytes) = frame.map(|frame| frame.into_data().unwrap_or_default()) else { return Ok(None) };
        let earned = TIME_PER_BYTE * u32::try_from(bytes.len()).unwrap_or(u32::MAX);
        self.time_left = (self.time_left.saturating_sub(start.elapsed()) + earned).min(self.client_timeout);
        self.received += bytes.len() as u64;
        self.check(self.received).map(|()| Some(bytes))
    }

    fn check(&self, length: u64) -> ApiResult<()> {
        if length > self.max_bytes {
            return Err(Failure::new(
                ErrorCode::TooLarge,
                format!("it is over the limit of {} bytes", self.max_bytes),
            )
            .at("body"));
        }
        Ok(())
    }
}

pub(super) fn cut_short() -> Failure {
    Failure::invalid("body", "it was cut short").with_hint("Send it again")
}

impl HttpBody for Resumed {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        match std::mem::take(&mut self.start) {
            start if start.is_empty() => Pin::new(&mut self.rest).poll_frame(context),
            start => Poll::Ready(Some(Ok(Frame::data(start)))),
        }
    }

    fn size_hint(&self) -> SizeHint {
        self.rest.size_hint() + SizeHint::with_exact(self.start.len() as u64)
    }
}

pub(super) async fn read_all(caller: &Caller, body: Body) -> ApiResult<Vec<u8>> {
    let mut incoming = BodyReader::new(caller, body, caller.service.settings.http.max_body.0)?;
    let mut all = Vec::new();
    while let Some(bytes) = incoming.next().await? {
        caller.reserve_body_bytes(bytes.len() as u64)?;
        all.extend_from_slice(&bytes);
    }
    Ok(all)
}

pub(super) fn parse<T: DeserializeOwned>(bytes: &[u8]) -> ApiResult<T> {
    super::offload::if_large(bytes.len(), || parse_inline(bytes))
}

fn parse_inline<T: DeserializeOwned>(bytes: &[u8]) -> ApiResult<T> {
    if count_separators(bytes) > MAX_VALUES {
        return Err(
            Failure::new(ErrorCode::TooLarge, format!("it has more than {MAX_VALUES} values")).at("body")
        );
    }
    let bytes = bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes);
    let mut json = serde_json::Deserializer::from_slice(if bytes.is_empty() { b"{}" } else { bytes });
    let Object(value) = read(&mut json, "body")?;
    json.end().map(|()| value).map_err(|cause| Failure::invalid("body", cause.to_string()))
}

/// An error names the field at fault, or `whole` if there is no single one.
pub(super) fn read<'de, T: Deserialize<'de>>(from: impl Deserializer<'de>, whole: &str) -> ApiResult<T> {
    serde_path_to_error::deserialize(from).map_err(|error| {
        let (why, path) = (error.inner().to_string(), error.path().to_string());
        let named = ["missing field `", "duplicate field `"].iter().find_map(|start| why.strip_prefix(start));
        let named = named.and_then(|rest| rest.split('`').next());
        let path = path.trim_end_matches(['.', '?']);
        let field = Vec::from_iter([path].into_iter().chain(named).filter(|part| !part.is_empty())).join(".");
        Failure::invalid(if field.is_empty() { whole } else { &field }, why)
    })
}

/// Counts the commas and opening brackets outside strings, as an upper bound on the number of values.
fn count_separators(json: &[u8]) -> usize {
    let (mut count, mut in_string, mut is_escaped) = (0, false, false);
    for byte in json {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => in_string = !in_string,
            b',' | b'[' | b'{' if !in_string => count += 1,
            _ => {}
        }
    }
    count
}

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for JsonBody<T> {
    type Rejection = Failure;

    async fn from_request(mut request: Request, _: &S) -> ApiResult<Self> {
        let caller: Caller = request.extract_parts().await?;
        parse(&read_all(&caller, request.into_body()).await?).map(Self)
    }
}

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        // The form parser replaces bytes that are not UTF-8, so `path` is encoded once more to get through it
        // intact.
        let protect = |pair: &str| match pair.split_once('=') {
            Some((key, value)) if percent_decode_str(key).eq(*b"path") => {
                format!("path={}", value.replace('%', "%25"))
            }
            _ => pair.into(),
        };
        let query = Vec::from_iter(parts.uri.query().unwrap_or_default().split('&').map(protect)).join("&");
        if percent_decode_str(&query).decode_utf8().is_err() {
            return Err(Failure::invalid("query", "it is not UTF-8"));
        }
        read(serde_urlencoded::Deserializer::new(form_urlencoded::parse(query.as_bytes())), "query").map(Self)
    }
}

impl From<String> for GuestPath {
    fn from(encoded: String) -> Self {
        Self(OsString::from_vec(percent_decode_str(&encoded).collect()).into())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Object<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Fields<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Fields<T> {
            type Value = T;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("a JSON object")
            }

            fn visit_map<M: MapAccess<'de>>(self, map: M) -> Result<T, M::Error> {
                T::deserialize(MapAccessDeserializer::new(map))
            }
        }

        deserializer.deserialize_map(Fields(PhantomData)).map(Self)
    }
}
