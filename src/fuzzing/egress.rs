//! The proxy's parsers, and those of the host's settings for it.

use std::net::IpAddr;

use super::is_printable;
use crate::Policy;
use crate::egress::certificates::only_certificates;
use crate::egress::upstream::Upstream;
use crate::policy::network::{Host, Target};
use crate::worker::proxy::http::{self, Opening};
use crate::worker::proxy::protocol::Traffic;
use crate::worker::proxy::{ProxyError, sni};

/// A host has one spelling, and a name is never one that a resolver would read as an address.
/// An entry of an allowlist prints as one that means the same.
pub fn host(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let target = Target::parse(&text, Some(80)).inspect(|target| {
        assert_eq!(Target::parse(&target.to_string(), None).as_ref(), Ok(target));
        if let Host::Name(name) = &target.host {
            assert!(
                name.parse::<IpAddr>().is_err()
                    && name.contains(|it: char| !it.is_ascii_digit() && it != '.')
            );
            assert!(name.bytes().all(|byte| byte.is_ascii_graphic() && !b"/:@%\\".contains(&byte)));
        }
    });
    let policy = Policy::default().allow_host(&text);
    if let Err(error) = policy.check() {
        return is_printable(&error);
    }
    let again = Policy::parse_alone(&policy.to_string()).expect("a policy reads back");
    assert_eq!(again.to_string(), policy.to_string());
    assert_eq!(target.is_ok_and(|target| again.allowlist().lists(&target)), !text.starts_with('*'));
    true
}

/// What is sent on for a request is one head, which means the same. A response's head is one head too.
pub fn http(bytes: &[u8]) -> bool {
    let chunk = http::chunk_size(bytes).map_err(is_safe);
    assert!(chunk.is_err() || chunk.is_ok_and(|size| size.is_none_or(|(_, length)| length <= bytes.len())));
    if let Ok(Some((response, _))) = http::response(bytes).map_err(is_safe) {
        // A server may send 128 headers, and the proxy adds `Connection`.
        let mut headers = [httparse::EMPTY_HEADER; 129];
        let mut again = httparse::Response::new(&mut headers);
        assert_eq!(again.parse(&response.head), Ok(httparse::Status::Complete(response.head.len())));
        assert_eq!(again.code, Some(response.status));
        return true;
    }
    let Ok(Some((opening, length))) = http::opening(bytes, None).map_err(is_safe) else { return false };
    assert!(length <= bytes.len());
    if let Opening::Plain(request) = opening {
        for (head, inside) in [(request.head(Some("")), None), (request.head(None), Some(&request.target))] {
            match http::opening(&head, inside) {
                Ok(Some((Opening::Plain(again), length))) => {
                    assert_eq!(
                        (&again.target, again.body, length),
                        (&request.target, request.body, head.len())
                    );
                }
                // The proxy adds headers, which may be too many for itself.
                other => assert!(head.split(|byte| *byte == b'\n').count() > 128, "{other:?}"),
            }
        }
    }
    true
}

/// A hello passes for at most one name, and more bytes never change an answer.
pub fn hello(bytes: &[u8]) -> bool {
    let inspect = |bytes, name| sni::inspect(bytes, &Target::parse(name, Some(443)).expect("it is a name"));
    let whole = inspect(bytes, "a.test");
    for end in [1, bytes.len() / 2, bytes.len().saturating_sub(1)] {
        let part = inspect(&bytes[..end.min(bytes.len())], "a.test");
        assert!(part == Ok(None) || part == whole);
    }
    let passes = matches!(whole.map_err(is_safe), Ok(Some(_)));
    assert!(!passes || inspect(bytes, "b.test").is_err());
    passes
}

/// A proxy's URL gives at most one header line, and no error repeats it. A bundle gives only certificates.
pub fn outside(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let kept = only_certificates(&text);
    assert!(
        kept.split("-----BEGIN ")
            .skip(1)
            .all(|block| block.trim_start_matches("TRUSTED ").starts_with("CERTIFICATE-"))
    );
    let target = Target::parse("a.test:443", None).expect("it is a target");
    match Upstream::new(|_| Some(text.to_string())) {
        Ok(upstream) => {
            let line = upstream
                .proxy_for(&target, Traffic::Tunnel)
                .map_or("", |upstream_proxy| upstream_proxy.credentials());
            assert!(!line.trim_end().contains(char::is_control));
            true
        }
        Err(error) => is_printable(&error) || !kept.is_empty(),
    }
}

/// Checks that a guest's text in an answer can start no new line.
fn is_safe(error: ProxyError) {
    let response = error.response().expect("a parser says why");
    assert_eq!(response.matches(char::is_control).count(), 11, "{response:?}");
}
