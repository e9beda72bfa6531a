//! What a tunnel carries, by its first bytes.

use super::*;
use crate::policy::network::Target;
use crate::worker::proxy::sni::{ALERT, TunnelProtocol, inspect};

fn vector(width: usize, bytes: &[u8]) -> Vec<u8> {
    [&bytes.len().to_be_bytes()[size_of::<usize>() - width..], bytes].concat()
}

pub(crate) fn named(name: &str) -> Vec<u8> {
    [vec![0, 0], vector(2, &vector(2, &[vec![0], vector(2, name.as_bytes())].concat()))].concat()
}

/// A ClientHello with these extensions, in records of `size` bytes.
pub(crate) fn hello(extensions: &[Vec<u8>], size: usize) -> Vec<u8> {
    let body = [&[3; 34][..], &[0, 0, 2, 0x13, 1, 1, 0], &vector(2, &extensions.concat())].concat();
    let message = [vec![1], vector(3, &body)].concat();
    message.chunks(size).flat_map(|part| [vec![22, 3, 1], vector(2, part)].concat()).collect()
}

#[test]
fn a_hello_for_another_name_is_refused_however_it_is_split() {
    let rig = Rig::new();
    let guard = rig.guard();
    for size in [999, 7, 1] {
        for name in ["A.test", "b.test"] {
            let ((mut guest, mut server), bytes) = (rig.tunnel("a.test:PORT"), hello(&[named(name)], size));
            bytes.chunks(size).for_each(|part| guest.write_all(part).unwrap());
            guest.shutdown(Shutdown::Write).unwrap();
            if name == "b.test" {
                assert_eq!(rest(server), "");
                assert_eq!(rest(guest).as_bytes(), ALERT);
            } else {
                assert_eq!(take(&mut server, bytes.len()), bytes);
            }
        }
    }
    let denials = guard.into_report().denials;
    assert_eq!((denials.len(), &denials[0].name, denials[0].count), (1, &rig.fill("b.test:PORT"), 3));
}

#[test]
fn a_tunnel_to_a_name_has_to_show_that_name() {
    let passes =
        |bytes: &[u8], to| inspect(bytes, &Target::parse(to, None).unwrap()).map(|it| it.unwrap().0).ok();
    let (own, nameless) = (hello(&[named("a.test")], 999), hello(&[], 999));
    let hidden = hello(&[named("a.test"), vec![0xfe, 0x0d, 0, 1, 0]], 999);
    let twice = hello(&[named("b.test"), named("a.test")], 999);
    for bytes in
        [&nameless, &hidden, &twice, &[&ALERT, &own[..]].concat(), &[&[22, 3, 1, 0, 0], &own[..]].concat()]
    {
        assert_eq!([passes(bytes, "a.test:443"), passes(bytes, "a.test:22")], [None, None]);
    }
    assert_eq!(
        [passes(&nameless, "127.0.0.2:443"), passes(&own, "127.0.0.2:443")],
        [Some(TunnelProtocol::Tls), None]
    );
    let other = ["a.test:443", "a.test:80", "a.test:22"].map(|to| passes(b"SSH-2.0", to));
    assert_eq!(other, [None, Some(TunnelProtocol::Other), Some(TunnelProtocol::Other)]);
}

#[test]
fn on_a_named_port_either_side_may_speak_first_or_finish_first() {
    let rig = Rig::new();
    let _visit = rig.guard();
    let (mut guest, mut server) = rig.tunnel("a.test:PORT");
    server.write_all(b"220").unwrap();
    assert_eq!(take(&mut guest, 3), b"220");
    guest.write_all(b"QUIT").and(guest.shutdown(Shutdown::Write)).unwrap();
    assert_eq!(rest(server.try_clone().unwrap()), "QUIT");
    server.write_all(b"221").unwrap();
    drop(server);
    assert_eq!(rest(guest), "221");
}

#[test]
fn a_guest_that_half_closes_a_tunnel_at_once_still_hears_the_server() {
    let rig = Rig::new();
    let _visit = rig.guard();
    for uninspected in [&b""[..], b"\x16\x03"] {
        let (mut guest, mut server) = rig.tunnel("a.test:PORT");
        guest.write_all(uninspected).and(guest.shutdown(Shutdown::Write)).unwrap();
        assert_eq!(rest(server.try_clone().unwrap()), "");
        server.write_all(b"220").and(server.shutdown(Shutdown::Write)).unwrap();
        assert_eq!(rest(guest), "220");
    }
}

#[test]
fn http_in_a_tunnel_to_port_80_has_its_host_checked() {
    let rig = Rig::behind("127.0.0.2:PORT");
    let _visit = rig.guard();
    for (host, sent) in [("a.test", "GET / HTTP/1.1\nHost: a.test\nConnection: close\n\n"), ("b.test", "")] {
        let guest = rig.send(&format!("CONNECT a.test:80 HTTP/1.1\n\nGET / HTTP/1.1\nHost: {host}\n\n"));
        let mut server = rig.accept();
        head(&mut server);
        server.write_all(b"HTTP/1.1 200 OK\r\n\r\n").and(guest.shutdown(Shutdown::Write)).unwrap();
        server.shutdown(Shutdown::Write).unwrap();
        assert_eq!(rest(server), rig.fill(sent));
        assert_eq!(rest(guest).contains(" 403 "), sent.is_empty());
    }
}
