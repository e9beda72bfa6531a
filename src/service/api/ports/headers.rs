//! Which headers cross between a client and a guest's server.
//!
//! No key goes in. What comes out may act only on an origin that is the guest's alone, and the API's is not.

use axum::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use tokio::time::Instant;

use crate::service::Service;
use crate::service::addresses::Grant;
use crate::service::api::auth::key_hash;
use crate::service::keys::KeyHash;
use crate::service::tokens;

/// A dash at the end of a name, or at its start, stands for anything there.
type Names = &'static [&'static str];

/// RFC 9110's, and `Expect`, which the service answers itself.
const HOP_BY_HOP: Names =
    &["connection", "expect", "keep-alive", "proxy-", "te", "trailer", "transfer-encoding", "upgrade"];
/// Where the clients of Stockade, Judge0 and E2B put a key or a token.
const CREDENTIAL_HEADERS: [&str; 5] =
    ["authorization", "e2b-traffic-access-token", "x-access-token", "x-api-key", "x-auth-token"];
/// These speak for the service, give orders to a proxy in front of it, or reach beyond one origin.
const NEVER_FROM_A_GUEST: Names = &[
    "alt-svc",
    "clear-site-data",
    "nel",
    "report-to",
    "stockade-",
    "strict-transport-security",
    "x-accel-",
    "x-lighttpd-",
    "x-reproxy-",
    "x-sendfile",
    "x-sendfile2",
];
/// A browser or a cache would apply these to the API's origin.
const NOT_ON_THE_API: Names = &[
    "-cache-control",
    "accept-ch",
    "access-control-",
    "content-location",
    "content-security-policy-report-only",
    "edge-control",
    "link",
    "refresh",
    "reporting-endpoints",
    "service-worker-allowed",
    "set-",
    "surrogate-control",
    "www-authenticate",
];
const ON_THE_API: [(&str, &str); 4] = [
    // `sandbox` gives a page an origin that matches no other, and runs none of its scripts.
    ("content-security-policy", "sandbox; default-src 'none'; frame-ancestors 'none'"),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

/// The way that a request came in.
pub(super) enum Entrance {
    /// With a key, beneath this path.
    Api {
        prefix: String,
    },
    Address(Grant),
}

impl Entrance {
    pub fn expires(&self) -> Option<Instant> {
        match self {
            Self::Api { .. } => None,
            Self::Address(grant) => Some(grant.expires),
        }
    }

    pub fn rewrite_request(&self, headers: &mut HeaderMap, port: u16, service: &Service) {
        let (is_upgrade, is_chunked) =
            (is_websocket(headers), headers.contains_key(header::TRANSFER_ENCODING));
        remove_hop_by_hop(headers, is_upgrade);
        if is_chunked {
            set(headers, "transfer-encoding", "chunked");
        }
        // Development servers refuse any other name, against DNS rebinding.
        set(headers, "host", &format!("localhost:{port}"));
        // The guest's own logins work, but a client may send its key or its token wherever it goes.
        let table = service.tenants.table();
        let is_key = |key: KeyHash| table.owner_of(&key).is_some() || key.is_among(&table.metrics_keys);
        let is_credential =
            |value: &HeaderValue| tokens::is_token(value.as_bytes()) || key_hash(value).is_some_and(is_key);
        for name in CREDENTIAL_HEADERS {
            if headers.get_all(name).iter().any(is_credential) {
                headers.remove(name);
            }
        }
        let Self::Address(grant) = self else { return remove(headers, &["authorization", "cookie"]) };
        // A server compares it with `Host`. Any other origin stays as it is, and so fails that test.
        if headers.get(header::ORIGIN).is_some_and(|origin| *origin == *grant.origin) {
            set(headers, "origin", &format!("http://localhost:{port}"));
        }
    }

    pub fn rewrite_answer(&self, headers: &mut HeaderMap, port: u16, is_upgrade: bool) {
        remove_hop_by_hop(headers, is_upgrade);
        remove(headers, NEVER_FROM_A_GUEST);
        set(headers, "stockade-port", &port.to_string());
        set(headers, "x-accel-buffering", "no");
        let location = headers.remove(header::LOCATION);
        let own_path = location.as_ref().and_then(|location| own_path(location.to_str().ok()?, port));
        match self {
            Self::Api { prefix } => {
                remove(headers, NOT_ON_THE_API);
                ON_THE_API.iter().for_each(|(name, value)| set(headers, name, value));
                // A client that followed it to another of the API's routes would bring its key along.
                match own_path.filter(|path| !may_climb(path)) {
                    Some(path) => set(headers, "location", &format!("{prefix}{path}")),
                    None => {
                        headers.extend(location.map(|it| (HeaderName::from_static("stockade-location"), it)))
                    }
                }
            }
            Self::Address(grant) => {
                match own_path {
                    Some(path) => set(headers, "location", &format!("{}{path}", grant.origin)),
                    None => headers.extend(location.map(|location| (header::LOCATION, location))),
                }
                let cookies =
                    Vec::from_iter(headers.get_all(header::SET_COOKIE).iter().filter_map(host_only));
                headers.remove(header::SET_COOKIE);
                headers.extend(cookies.into_iter().map(|cookie| (header::SET_COOKIE, cookie)));
                // The host name is the credential, so other sites must not be told it.
                set(headers, "referrer-policy", "same-origin");
            }
        }
    }
}

pub(super) fn is_websocket(headers: &HeaderMap) -> bool {
    headers
        .get(header::UPGRADE)
        .is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

fn remove_hop_by_hop(headers: &mut HeaderMap, is_upgrade: bool) {
    let lists = headers.get_all(header::CONNECTION).iter().map(HeaderValue::as_bytes);
    let named = lists.flat_map(|list| list.split(|byte| *byte == b','));
    let named = Vec::from_iter(named.filter_map(|name| HeaderName::from_bytes(name.trim_ascii()).ok()));
    named.iter().for_each(|name| _ = headers.remove(name));
    // With both, the length was not what framed the body.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    remove(headers, HOP_BY_HOP);
    if is_upgrade {
        set(headers, "connection", "Upgrade");
        set(headers, "upgrade", "websocket");
    }
}

fn remove(headers: &mut HeaderMap, names: Names) {
    let is_listed = |name: &&HeaderName| {
        let name = name.as_str();
        names.iter().any(|it| {
            name == *it
                || it.ends_with('-') && name.starts_with(it)
                || it.starts_with('-') && name.ends_with(it)
        })
    };
    Vec::from_iter(headers.keys().filter(is_listed).cloned())
        .iter()
        .for_each(|name| _ = headers.remove(name));
}

fn set(headers: &mut HeaderMap, name: &'static str, value: &str) {
    if let Ok(value) = HeaderValue::from_str(value) {
        headers.insert(name, value);
    }
}

/// The absolute path in a `Location` that names the guest's own server.
fn own_path(location: &str, port: u16) -> Option<&str> {
    let origins = ["localhost", "127.0.0.1", "0.0.0.0", "[::1]"].map(|host| format!("http://{host}:{port}"));
    let path = origins.iter().find_map(|origin| location.strip_prefix(origin)).unwrap_or(location);
    // To a URL parser, a backslash is a slash too.
    (path.starts_with('/') && !path.starts_with("//") && !path.starts_with("/\\")).then_some(path)
}

/// Whether a client or a proxy could find a `..` in it. URL parsers drop tabs, and decode before they look.
fn may_climb(location: &str) -> bool {
    let path = location.split(['?', '#']).next().unwrap_or_default();
    path.contains('\t') || percent_encoding::percent_decode_str(path).decode_utf8_lossy().contains("..")
}

/// Without its `Domain`, which would send it to other sandboxes' addresses.
fn host_only(cookie: &HeaderValue) -> Option<HeaderValue> {
    let is_domain = |part: &[u8]| {
        part.split(|byte| *byte == b'=')
            .next()
            .is_some_and(|name| name.trim_ascii().eq_ignore_ascii_case(b"domain"))
    };
    let parts = cookie.as_bytes().split(|byte| *byte == b';').enumerate();
    let kept =
        Vec::from_iter(parts.filter(|(index, part)| *index == 0 || !is_domain(part)).map(|(_, part)| part));
    HeaderValue::from_bytes(&kept.join(&b';')).ok()
}
