//! Plain HTTP, and the way from a name to an address.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;

#[test]
fn a_name_is_resolved_once_and_only_if_it_is_listed() {
    static LOOKUPS: AtomicUsize = AtomicUsize::new(0);
    let rig = Rig::with(&["a.test:PORT", "127.0.0.2:PORT"], |router, _| {
        router.resolver = |_| {
            LOOKUPS.fetch_add(1, Ordering::SeqCst);
            Ok(vec![SERVER.into()])
        };
    });
    let _visit = rig.guard();
    for request in ["GET http://b.test:PORT/ HTTP/1.1\n\n", "CONNECT b.test:PORT HTTP/1.1\n\n"] {
        let answer = rig.refusal(request);
        assert!(
            answer.starts_with("HTTP/1.1 403 ") && answer.contains(&rig.fill("--allow-host b.test:PORT"))
        );
    }
    assert_eq!(LOOKUPS.load(Ordering::SeqCst), 0);
    rig.tunnel("A.test.:PORT");
    assert_eq!(LOOKUPS.load(Ordering::SeqCst), 1);
}

#[test]
fn a_listed_name_does_not_lead_to_an_unlisted_loopback_address() {
    let resolvers: [route::Resolver; 2] =
        [|_| Ok(vec![SERVER.into()]), |_| Ok(vec!["::ffff:127.0.0.2".parse().unwrap()])];
    for resolver in resolvers {
        let rig = Rig::with(&["a.test:PORT"], |router, _| router.resolver = resolver);
        let guard = rig.guard();
        assert!(rig.refusal("CONNECT a.test:PORT HTTP/1.1\n\n").starts_with("HTTP/1.1 403 "));
        assert_eq!(reasons(guard), [RefusalReason::Guarded]);
    }
}

#[test]
fn behind_the_hosts_proxy_a_names_addresses_are_checked_too() {
    let rig = Rig::build(&["a.test:PORT"], Some("127.0.0.2:PORT"), |_, _| ());
    let guard = rig.guard();
    for request in ["GET http://a.test:PORT/ HTTP/1.1\n\n", "CONNECT a.test:PORT HTTP/1.1\n\n"] {
        assert!(rig.refusal(request).starts_with("HTTP/1.1 403 "));
    }
    assert_eq!(reasons(guard), [RefusalReason::Guarded]);
}

#[test]
fn one_private_address_among_public_ones_refuses_the_name() {
    let policy = Policy::default().allow_host("a.test");
    let router = Router::new(policy.clone(), Arc::default(), Lookups::default().of(None));
    let target = crate::policy::network::Target::parse("a.test:80", None).unwrap();
    let [public, private] = [[11, 0, 0, 0], [10, 0, 0, 1]].map(IpAddr::from);
    assert_eq!(router.check(policy.allowlist(), &target, &[public]), Ok(()));
    assert_eq!(
        router.check(policy.allowlist(), &target, &[public, private, public]),
        Err(ProxyError::refused(&target, RefusalReason::Private))
    );
}

#[test]
fn a_host_header_has_to_agree_with_the_target() {
    let rig = Rig::new();
    let guard = rig.guard();
    for hosts in ["Host: b.test", "host: a.test:1", "Host: a.test:PORT\nHost: b.test:PORT"] {
        let answer = rig.refusal(&format!("GET http://a.test:PORT/ HTTP/1.1\n{hosts}\n\n"));
        assert!(answer.starts_with("HTTP/1.1 403 "), "{answer}");
    }
    assert_eq!(reasons(guard), [RefusalReason::OtherHost; 2]);
}

#[test]
fn nothing_after_the_first_request_is_sent_on() {
    let rig = Rig::new();
    let _visit = rig.guard();
    for (framing, body, sent) in [
        ("", "", ""),
        ("Content-Length: 2\n", "hi", "hi"),
        ("Transfer-Encoding: chunked\n", "02;x\nhi\n0\nHost: b.test\n\n", "2\nhi\n0\n\n"),
    ] {
        let upstream_proxy = "Connection: upgrade\nUpgrade: h2c\nProxy-Authorization: x\n";
        let second = "GET http://b.test/ HTTP/1.1\nHost: b.test\n\n";
        let guest = rig.send(&format!(
            "PUT http://A.test:PORT?q HTTP/1.1\n{upstream_proxy}A: b\n{framing}\n{body}{second}"
        ));
        let mut server = rig.accept();
        let expected = rig.fill(&format!(
            "PUT /?q HTTP/1.1\nHost: a.test:PORT\nConnection: close\n{framing}A: b\n\n{sent}"
        ));
        assert_eq!(take(&mut server, expected.len()), expected.as_bytes());
        let answer = rig.fill("HTTP/1.1 100 Go\n\nHTTP/1.1 200 OK\nConnection: keep-alive\n\nyes");
        server.write_all(answer.as_bytes()).and(server.shutdown(Shutdown::Write)).unwrap();
        assert_eq!(rest(guest), answer.replace("keep-alive", "close"));
        assert_eq!(rest(server), "");
    }
}

#[test]
fn a_guest_that_half_closes_gets_its_reply() {
    let rig = Rig::with(&["a.test:PORT", "127.0.0.2:PORT"], |_, limits| {
        limits.half_closed = Duration::from_millis(1)
    });
    let _visit = rig.guard();
    for (framing, body, is_whole) in [
        ("", "", true),
        ("Content-Length: 2\n", "hi", true),
        ("Transfer-Encoding: chunked\n", "2\nhi\n0\n\n", true),
        ("Content-Length: 3\n", "hi", false),
    ] {
        let guest = rig.send(&format!("PUT http://a.test:PORT/ HTTP/1.1\n{framing}\n{body}"));
        guest.shutdown(Shutdown::Write).unwrap();
        let (mut server, body) = (rig.accept(), rig.fill(body));
        head(&mut server);
        assert_eq!(take(&mut server, body.len()), body.as_bytes());
        // Only a body that ends short is followed by the end of the stream.
        server.set_read_timeout(Some(if is_whole { Duration::from_millis(50) } else { TIMEOUT })).unwrap();
        assert_eq!(server.read(&mut [0]).ok(), (!is_whole).then_some(0), "{framing}");
        let answer = rig.fill("HTTP/1.1 200 OK\nConnection: close\n\nyes");
        server.write_all(answer.as_bytes()).and(server.shutdown(Shutdown::Write)).unwrap();
        assert_eq!(rest(guest), answer);
    }
}

#[test]
fn headers_that_connection_names_are_dropped_but_never_the_host_or_the_framing() {
    let rig = Rig::new();
    let _visit = rig.guard();
    let named =
        "Connection: A,, content-length\t, Host\na: 1\nB: 2\nconnection: Transfer-Encoding,b\nAb: 3\n";
    let inner = "GET / HTTP/1.1\n\n";
    for (framing, body) in
        [("Content-Length: 18", inner.into()), ("Transfer-Encoding: chunked", format!("12\n{inner}\n0\n\n"))]
    {
        let guest = rig.send(&format!("PUT http://a.test:PORT/ HTTP/1.1\n{named}{framing}\n\n{body}"));
        let mut server = rig.accept();
        let sent = format!("PUT / HTTP/1.1\nHost: a.test:PORT\nConnection: close\n{framing}\nAb: 3\n\n");
        assert_eq!(head(&mut server), rig.fill(&sent));
        assert_eq!(take(&mut server, rig.fill(&body).len()), rig.fill(&body).as_bytes());
        let answer = rig.fill(&format!("HTTP/1.1 200 OK\n{named}{framing}\n\n{body}"));
        server.write_all(answer.as_bytes()).and(server.shutdown(Shutdown::Write)).unwrap();
        assert_eq!(
            rest(guest),
            rig.fill(&format!("HTTP/1.1 200 OK\nConnection: close\nAb: 3\n{framing}\n\n{body}"))
        );
    }
}

#[test]
fn a_request_that_could_be_read_in_two_ways_goes_nowhere() {
    let rig = Rig::new();
    let guard = rig.guard();
    let get = |rest| format!("GET http://a.test:PORT/ HTTP/1.1\n{rest}");
    let cases = [
        (400, get("Content-Length: 1\nTransfer-Encoding: chunked")),
        (400, get("Content-Length: 1\nContent-Length: 2")),
        (400, get("Content-Length: +1")),
        (400, get("Transfer-Encoding: gzip, chunked")),
        (400, get("A: b\n Host: b.test")),
        (400, get("Host : b.test")),
        (400, "GET / HTTP/1.1\nHost: a.test:PORT".into()),
        (400, "TRACE http://a.test:PORT/ HTTP/1.1".into()),
        (403, "GET http://u:secret@a.test:PORT/ HTTP/1.1".into()),
        (403, "CONNECT 0x7f.2:PORT HTTP/1.1".into()),
        (403, format!("CONNECT {} HTTP/1.1", "\u{202e}".repeat(999))),
        (431, get(&format!("A: {}", "a".repeat(proxy::MAX_HEAD)))),
    ];
    for (status, request) in cases {
        let answer = rig.refusal(&format!("{request}\n\n"));
        assert!(answer.starts_with(&format!("HTTP/1.1 {status} ")), "{answer}");
    }
    let names = Vec::from_iter(guard.into_report().denials.into_iter().map(|denial| denial.name));
    let is_safe = |name: &String| name.is_ascii() && name.len() <= 260 && !name.contains("secret");
    assert!(names.len() == 3 && names.iter().all(is_safe), "{names:?}");
}
