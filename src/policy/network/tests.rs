//! Names and addresses, as pure functions. Nothing here opens a socket.

use super::*;

fn target(text: &str) -> Target {
    Target::parse(text, None).unwrap()
}

#[test]
fn every_spelling_of_an_address_has_its_scope() {
    let cases = [
        (
            Scope::Public,
            "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 126.255.255.255 128.0.0.0",
        ),
        (Scope::Public, "172.15.255.255 172.32.0.0 192.169.0.0 198.20.0.0 223.255.255.255 169.255.0.0"),
        (Scope::Public, "::ffff:11.0.0.0 64:ff9b::11.0.0.0 2001:200:: 2003::1 2a00::1"),
        (Scope::Private, "10.0.0.0 10.255.255.255 172.16.0.0 172.31.255.255 192.168.1.1 100.64.0.0"),
        (Scope::Private, "100.127.255.255 198.19.0.1 ::ffff:10.0.0.1 ::ffff:c0a8:101 fc00:: fdff::1"),
        (Scope::Private, "192.0.2.1 198.51.100.1 203.0.113.1 2001:db8::1 3fff::1"),
        (Scope::Loopback, "127.0.0.1 127.255.255.255 ::1 0:0:0:0:0:0:0:1 ::ffff:127.0.0.2"),
        (
            Scope::Special,
            "169.254.0.1 ::ffff:169.254.0.1 100.100.100.200 168.63.129.16 192.0.0.192 240.0.0.1",
        ),
        (Scope::Special, "192.88.99.1 fe80::1 fec0::1 100::1 5f00::1"),
        (Scope::Special, "::127.0.0.1 ::11.0.0.0 ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b::127.0.0.1"),
        (Scope::Special, "64:ff9b:1::1 2002:7f00:1:: 2001::80ff:fffe 2a00::5efe:10.0.0.1"),
        (Scope::Special, "fd00:ec2::1 fd20:ce::1"),
        (Scope::Nowhere, "0.0.0.0 0.1.2.3 :: ::ffff:0.0.0.0 224.0.0.1 239.1.1.1 255.255.255.255 ff02::1"),
    ];
    for (expected, addresses) in cases {
        addresses.split(' ').for_each(|text| assert_eq!(scope(text.parse().unwrap()), expected, "{text}"));
    }
}

#[test]
fn a_host_has_one_spelling_and_no_number_passes_for_a_name() {
    for (text, normal) in [
        ("A.Test.:1", "a.test:1"),
        ("[::FFFF:7f00:2]:1", "127.0.0.2:1"),
        ("[0::1]:01", "[::1]:1"),
        ("1.0xg:1", "1.0xg:1"),
    ] {
        assert_eq!(target(text).to_string(), normal);
    }
    let numbers =
        "0x7f.1 2130706433 0x7F000001 0177.0.0.1 127.1 127.0.0.1. 1.2.3.4.5 a.0x [1.2.3.4] 0.0.0.0 ff02::1";
    let others = "a..b . a.. -a é.test a/b u@a a\0b a:0 a:65536 a:+1 a: [::1 fe80::1%1 ** *: *:0 *:* *. *a.b a.*.b *.1.2.3.4 a,b";
    for text in numbers.split(' ').chain(others.split(' ')).chain(["", &"a".repeat(64), &"a.".repeat(128)]) {
        assert!(Policy::default().allow_host(text).check().is_err(), "{text:?}");
    }
}

#[test]
fn an_entry_matches_whole_labels_and_its_own_ports() {
    let policy = Policy::default().allow_host("*.a.test").allow_host("B.test.:22").allow_host("::1");
    let lists = |text| policy.allowlist().lists(&target(text));
    for text in ["x.a.test:80", "y.X.a.test.:443", "b.test:22", "[::1]:80"] {
        assert!(lists(text), "{text}");
    }
    for text in ["a.test:80", "xa.test:80", "x.a.test.x:80", "x.a.test:22", "b.test:443", "x.b.test:22"] {
        assert!(!lists(text), "{text}");
    }
    assert!(!Policy::default().allowlist().lists(&target("b.test:80")));
}

#[test]
fn a_name_reaches_only_as_far_as_its_entry_or_a_listed_address() {
    let policy =
        Policy::default().allow_host("a.test").allow_private_host("b.test").allow_index_host("c.test");
    let policy = policy.allow_host("10.0.0.2").allow_host("10.0.0.3:22");
    let addresses = ["11.0.0.0", "::ffff:10.0.0.2", "10.0.0.3", "::1", "169.254.0.1", "0.0.0.0"];
    for (name, count) in [("x.test:80", 0), ("a.test:80", 2), ("b.test:80", 3), ("c.test:80", 4)] {
        let admits = |text: &&str| policy.allowlist().admits(&target(name), text.parse().unwrap());
        assert_eq!(Vec::from_iter(addresses.into_iter().filter(admits)), addresses[..count], "{name}");
    }
}

#[test]
fn a_star_is_any_public_address_and_no_other() {
    let policy = Policy::default().allow_host("*").allow_host("*:8080");
    let list = policy.allowlist();
    for name in ["a.test:80", "a.test:443", "a.test:8080", "localhost:80"] {
        assert!(list.admits(&target(name), "11.0.0.0".parse().unwrap()), "{name}");
    }
    assert!(!list.lists(&target("a.test:22")));
    for text in ["10.0.0.1", "::ffff:10.0.0.1", "127.0.0.1", "::1", "169.254.0.1", "fd00::1", "0.0.0.0"] {
        let address = text.parse().unwrap();
        let literal = Target { host: Host::parse(text).unwrap(), port: 80 };
        assert!(!list.admits(&target("a.test:80"), address) && !list.admits(&literal, address), "{text}");
    }
    assert_eq!(policy.to_string().parse::<Policy>().unwrap().allowed_hosts(), ["*", "*:8080"]);
    assert!(Policy::default().allow_private_host("*").check().is_err());
}

#[test]
fn a_policy_can_close_the_registries_that_its_base_opens() {
    let open: Policy = "[network]\nallow_registries = true".parse().unwrap();
    assert!(open.has_network() && open.to_string().parse::<Policy>().unwrap().allows_registries());
    let closed: Policy = "extends = 'devbox'\n[network]\nallow_registries = false".parse().unwrap();
    assert!(!closed.has_network());
}

#[test]
fn an_error_has_its_line_and_no_password() {
    let error = "[network]\nallow = [\n'a.test',\n'https://u:secret@b.test/']".parse::<Policy>().unwrap_err();
    let error = error.to_string();
    assert!(error.contains("line 4") && error.contains("b.test") && !error.contains("secret"), "{error}");
}
