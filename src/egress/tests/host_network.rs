//! The host's own proxy and certificates.

use std::fs;
use std::os::unix::fs::symlink;

use super::*;
use crate::policy::network::Target;
use crate::wire::{Access, NodeKind};
use crate::worker::proxy::protocol::Traffic;

const CERTIFICATE: &str = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";

#[test]
fn the_hosts_proxy_gets_its_credentials_and_the_guest_never_does() {
    let rig = Rig::behind("http://user:p%40ss@127.0.0.2:PORT/");
    let _visit = rig.guard();
    assert!(rig.refusal("CONNECT b.test:443 HTTP/1.1\n\n").contains(" 403 "));
    for line in ["CONNECT a.test:443 HTTP/1.1", "GET http://a.test/ HTTP/1.1"] {
        for status in [407, 503] {
            let (guest, mut server) = (rig.send(&format!("{line}\n\n")), rig.accept());
            let request = head(&mut server);
            assert!(request.starts_with(line) && request.contains("Authorization: Basic dXNlcjpwQHNz\r\n"));
            server.write_all(format!("HTTP/1.1 {status} No\r\n\r\n{request}").as_bytes()).unwrap();
            drop(server);
            let answer = rest(guest);
            assert!(answer.contains(&format!("answered {status}")) && !answer.contains("dXNl"), "{answer}");
        }
    }
    assert!(!format!("{:?}", rig.proxy).contains("dXNl"));
}

#[test]
fn a_star_reaches_no_address_that_is_not_known_to_be_public() {
    let rig = Rig::with(&["*:PORT"], |_, _| ());
    let guard = rig.guard();
    for target in ["a.test:PORT", "127.0.0.2:PORT"] {
        assert!(rig.refusal(&format!("CONNECT {target} HTTP/1.1\n\n")).contains(" 403 "));
    }
    assert_eq!(reasons(guard), [RefusalReason::Guarded; 2]);

    let behind = Rig::build(&["*"], Some("http://127.0.0.2:PORT"), |router, _| {
        router.resolver = |name| match name {
            "public.test" => Ok(vec![[11, 0, 0, 0].into()]),
            _ => Err(io::Error::other("no")),
        };
    });
    let _guard = behind.guard();
    assert!(behind.refusal("CONNECT inner.test:443 HTTP/1.1\n\n").contains("Allow it by its name"));
    let _guest = behind.send("CONNECT public.test:443 HTTP/1.1\n\n");
    assert!(head(&mut behind.accept()).starts_with("CONNECT public.test:443 "));
}

#[test]
fn no_proxy_and_loopback_go_direct() {
    let upstream = Upstream::new(|name| match name {
        "HTTPS_PROXY" => Some("proxy.test:3128".into()),
        "no_proxy" => Some(".a.test, b.test:22,10.0.0.0/8,fd00::1,??".into()),
        _ => None,
    })
    .unwrap();
    let is_direct =
        |text, traffic| upstream.proxy_for(&Target::parse(text, Some(443)).unwrap(), traffic).is_none();
    for text in ["a.test", "x.a.test", "b.test:22", "10.1.2.3", "fd00::1", "127.0.0.2", "localhost"] {
        assert!(is_direct(text, Traffic::Tunnel), "{text}");
    }
    for text in ["xa.test", "b.test", "11.0.0.0"] {
        assert!(!is_direct(text, Traffic::Tunnel) && is_direct(text, Traffic::Plain), "{text}");
    }
}

#[test]
fn a_link_that_leaves_the_shown_folders_finds_a_copy_without_the_key() {
    let folder = tempfile::tempdir().unwrap();
    let [shown, hidden] = ["shown", "hidden"].map(|name| folder.path().canonicalize().unwrap().join(name));
    fs::create_dir(&shown).and(fs::create_dir(&hidden)).unwrap();
    fs::write(shown.join("own.pem"), CERTIFICATE).unwrap();
    fs::write(hidden.join("a.pem"), CERTIFICATE.replace("CERTIFICATE", "PRIVATE KEY") + CERTIFICATE).unwrap();
    symlink("../hidden/a.pem", shown.join("a.pem")).and(symlink("a.pem", shown.join("1.0"))).unwrap();
    let kind = NodeKind::Bind { source: shown.clone().into(), access: Access::Read, idmap: false };
    let system = [Node { at: shown.clone().into(), kind }];
    let variable = |name: &str| (name == "SSL_CERT_DIR").then(|| shown.clone().into());
    let (mut nodes, env) = certificates::detect(&system, variable).unwrap();
    nodes.retain(|node| !std::path::Path::new(&node.at).starts_with("/etc"));
    assert_eq!(nodes, [Node { at: hidden.join("a.pem").into(), kind: NodeKind::File(CERTIFICATE.into()) }]);
    assert_eq!(env, [("SSL_CERT_DIR".into(), shown.into())]);
}

#[test]
fn only_the_sandboxs_own_loopback_bypasses_the_proxy() {
    let bypass =
        |policy| variables(&policy).into_iter().find(|(name, _)| name == "no_proxy").map(|pair| pair.1);
    assert_eq!(bypass(Policy::default()), None);
    assert_eq!(
        bypass(Policy::default().allow_host("localhost")).unwrap(),
        "localhost,127.0.0.1,::1,0.0.0.0,stockade"
    );
}
