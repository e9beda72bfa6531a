//! What the guest gets in a decrypted tunnel: the server's answer with the secrets blanked, or the proxy's own.

use std::error::Error as _;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderValue};
use hyper::{Response, StatusCode};

use super::blank::Blanker;
use super::request::{ask_for_websocket, end_to_end, is_plainly_framed};
use crate::worker::proxy::ProxyError;

/// A body that streams. Trailers are left out.
#[derive(Default)]
pub(super) struct Answer {
    server: Option<Incoming>,
    blanker: Blanker,
    /// Only the end of the connection marks the end of the server's body.
    ends_at_close: bool,
    /// What follows the server's body.
    rest: Vec<u8>,
}

/// `has_used_secret` is about the request.
pub(super) fn blanked(
    response: Response<Incoming>,
    blanker: Blanker,
    has_used_secret: bool,
) -> Result<Response<Answer>, ProxyError> {
    let (head, body) = response.into_parts();
    let mut codings = head.headers.get_all(header::CONTENT_ENCODING).iter();
    let is_compressed = codings.any(|coding| !coding.as_bytes().eq_ignore_ascii_case(b"identity"));
    if !is_plainly_framed(&head.headers) || is_compressed && has_used_secret && !body.is_end_stream() {
        return Err(ProxyError::gateway(
            "the server compressed its answer unasked, so it cannot be checked for a secret",
        ));
    }
    let is_chunked = head.headers.contains_key(header::TRANSFER_ENCODING);
    let mut response = Response::new(Answer::default());
    *response.status_mut() = head.status;
    for (name, value) in end_to_end(&head.headers) {
        let is_kept = blanker.blank(name.as_ref()) == name.as_str().as_bytes()
            && !(is_chunked && name == header::CONTENT_LENGTH)
            // It would send the guest's client to a protocol that the proxy does not carry.
            && name != header::ALT_SVC;
        if let (true, Ok(value)) = (is_kept, HeaderValue::from_bytes(&blanker.blank(value.as_bytes()))) {
            response.headers_mut().append(name, value);
        }
    }
    if head.status == StatusCode::SWITCHING_PROTOCOLS {
        ask_for_websocket(response.headers_mut());
    }
    let ends_at_close = !is_chunked && body.size_hint().exact().is_none();
    let server = (!body.is_end_stream()).then_some(body);
    Ok(response.map(|_| Answer { server, blanker, ends_at_close, rest: Vec::new() }))
}

pub(super) fn failure(error: &ProxyError) -> Option<Response<Answer>> {
    let (status, why) = error.explain()?;
    let rest = format!("{why}\n").into_bytes();
    let length = rest.len().into();
    let mut response = Response::new(Answer { rest, ..Answer::default() });
    *response.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
    let text = HeaderValue::from_static("text/plain");
    response.headers_mut().extend([(header::CONTENT_TYPE, text), (header::CONTENT_LENGTH, length)]);
    // Many clients show only the status line.
    ReasonPhrase::try_from(why).into_iter().for_each(|reason| drop(response.extensions_mut().insert(reason)));
    Some(response)
}

impl Body for Answer {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let this = &mut *self;
        while let Some(server) = &mut this.server {
            match ready!(Pin::new(server).poll_frame(context)) {
                Some(Ok(frame)) => {
                    let part = frame.data_ref().map(|data| this.blanker.push(data)).unwrap_or_default();
                    if !part.is_empty() {
                        return Poll::Ready(Some(Ok(Frame::data(part.into()))));
                    }
                }
                // What is held back may be the start of a secret, so it is dropped.
                Some(Err(cause)) if !(this.ends_at_close && lacks_close_notify(&cause)) => {
                    return Poll::Ready(Some(Err(cause)));
                }
                _ => (this.server, this.rest) = (None, this.blanker.finish()),
            }
        }
        let rest = std::mem::take(&mut this.rest);
        Poll::Ready((!rest.is_empty()).then(|| Ok(Frame::data(rest.into()))))
    }

    fn is_end_stream(&self) -> bool {
        self.server.is_none() && self.rest.is_empty()
    }
}

/// Many servers close without TLS's own end, and clients accept that.
fn lacks_close_notify(error: &hyper::Error) -> bool {
    let cause = error.source().and_then(|cause| cause.downcast_ref::<std::io::Error>());
    cause.is_some_and(|cause| cause.kind() == std::io::ErrorKind::UnexpectedEof)
}
