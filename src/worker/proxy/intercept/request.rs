//! Checks a guest's request in a decrypted tunnel, and writes the head that the server gets.

use hyper::body::{Body, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Method, Request};

use crate::policy::network::{RequestRule, Target};
use crate::worker::proxy::http::{self, HOP_BY_HOP};
use crate::worker::proxy::{ProxyError, rules};

const TLS_PORT: u16 = 443;
/// The first two would have the server repeat the request, and the last would leave the tunnel's host.
const REFUSED_METHODS: [&str; 3] = ["TRACE", "TRACK", "CONNECT"];
const DROPPED: [&str; 11] = [
    // A server's own proxy may choose a back end by these.
    "forwarded",
    "x-forwarded-host",
    "x-forwarded-server",
    "x-host",
    "x-http-host-override",
    "x-original-host",
    // The proxy has answered it.
    "expect",
    // Without it, no trailer is sent on.
    "trailer",
    // hyper writes these two anew.
    "content-length",
    "transfer-encoding",
    // Compressed frames could not be blanked.
    "sec-websocket-extensions",
];

pub(super) fn is_websocket(request: &Request<Incoming>) -> bool {
    request.method() == Method::GET
        && request.body().is_end_stream()
        && request
            .headers()
            .get(header::UPGRADE)
            .is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

pub(super) fn checked(
    request: Request<Incoming>,
    target: &Target,
    rules: &[RequestRule],
    has_secrets: bool,
) -> Result<Request<Incoming>, ProxyError> {
    let is_websocket = is_websocket(&request);
    let (mut head, body) = request.into_parts();
    let hosts =
        head.headers.get_all(header::HOST).iter().map(|host| String::from_utf8_lossy(host.as_bytes()));
    for host in hosts.chain(head.uri.authority().map(|authority| authority.as_str().into())) {
        http::check_host(&host, target)?;
    }
    if REFUSED_METHODS.iter().any(|method| head.method.as_str().eq_ignore_ascii_case(method)) {
        return Err(ProxyError::bad(format_args!("{} is not carried", head.method)));
    }
    if !is_plainly_framed(&head.headers) {
        return Err(ProxyError::bad("the only Transfer-Encoding that is carried is chunked"));
    }
    let path = head.uri.path_and_query().map_or("", |path| path.as_str());
    if !path.starts_with('/') {
        return Err(ProxyError::bad("in a tunnel, a request's path starts with /"));
    }
    let names = head.headers.keys().map(|name| name.as_str());
    let path = rules::check(rules, target, (head.method.as_str(), path), names)?;

    let length = body.size_hint().exact().filter(|_| head.headers.contains_key(header::CONTENT_LENGTH));
    let host = if target.port == TLS_PORT { target.host.to_string() } else { target.to_string() };
    let mut headers = HeaderMap::from_iter([(header::HOST, host.parse().map_err(ProxyError::bad)?)]);
    head.headers.remove(header::HOST);
    let kept =
        end_to_end(&head.headers).filter(|(name, _)| !DROPPED.contains(&&*rules::plain_name(name.as_str())));
    headers.extend(kept.map(|(name, value)| (name.clone(), value.clone())));
    headers.extend(length.map(|length| (header::CONTENT_LENGTH, length.into())));
    if has_secrets {
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }
    if is_websocket {
        ask_for_websocket(&mut headers);
    }
    let mut request = Request::new(body);
    (*request.method_mut(), *request.headers_mut()) = (head.method, headers);
    *request.uri_mut() = path.parse().map_err(ProxyError::bad)?;
    Ok(request)
}

pub(super) fn ask_for_websocket(headers: &mut HeaderMap) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
}

/// Whether hyper has taken every transfer coding off the body.
pub(super) fn is_plainly_framed(headers: &HeaderMap) -> bool {
    let mut codings = headers.get_all(header::TRANSFER_ENCODING).iter();
    codings.next().is_none_or(|coding| coding.as_bytes().eq_ignore_ascii_case(b"chunked"))
        && codings.next().is_none()
}

/// RFC 9110, section 7.6.1. hyper writes its own `Transfer-Encoding`.
pub(super) fn end_to_end(headers: &HeaderMap) -> impl Iterator<Item = (&header::HeaderName, &HeaderValue)> {
    let options = headers
        .get_all(header::CONNECTION)
        .iter()
        .flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
    let named =
        std::collections::BTreeSet::from_iter(options.map(|name| name.trim_ascii().to_ascii_lowercase()));
    headers.iter().filter(move |(name, _)| {
        !HOP_BY_HOP.contains(&name.as_str())
            && *name != header::TRANSFER_ENCODING
            && !named.contains(name.as_str().as_bytes())
    })
}
