//! Hostile archives with valid checksums. They aim at a canary that the sandbox is allowed to write.

use std::io::Write;

use sha2::{Digest, Sha256};
use tar::EntryType::{self, Block, Char, Directory, Fifo, GNULongName, Link, Regular, Symlink, XHeader};

use crate::*;

pub const END: [u8; 1024] = [0; 1024];

pub fn header(kind: EntryType, name: &str, target: &str, size: u64) -> Vec<u8> {
    let mut header = tar::Header::new_ustar();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_link_name_literal(target).unwrap();
    header.set_entry_type(kind);
    header.set_mode(0o6755);
    header.set_size(size);
    header.set_cksum();
    header.as_bytes().into()
}

pub fn member(kind: EntryType, name: &str, content: &str) -> Vec<u8> {
    let mut bytes = [header(kind, name, "", content.len() as u64), content.into()].concat();
    bytes.resize(bytes.len().next_multiple_of(512), 0);
    bytes
}

pub fn file(name: &str) -> Vec<u8> {
    member(Regular, name, "changed")
}

fn sparse(map: &str) -> Vec<u8> {
    let map = format!("{map:\0<512}");
    [member(XHeader, "x", "31 GNU.sparse.realsize=9999999\n"), member(Regular, "sparse", &map)].concat()
}

/// Written from the manual's description of the format.
pub fn sealed_as(version: u8, body: &[u8]) -> Vec<u8> {
    [body, b"\x50\x2a\x4d\x18\x2c\0\0\0", &Sha256::digest(body)[..], &[version], b"\0\0\0stockade"].concat()
}

pub fn contents_frame(text: &str) -> Vec<u8> {
    let length = u32::try_from(text.len()).unwrap();
    [b"\x51\x2a\x4d\x18", &(length + 4).to_le_bytes(), text.as_bytes(), &length.to_le_bytes()].concat()
}

fn sealed(body: &[u8]) -> Vec<u8> {
    sealed_as(1, body)
}

pub fn compressed(tar: &[u8]) -> Vec<u8> {
    zstd::encode_all(tar, 1).unwrap()
}

fn archive(members: &[Vec<u8>]) -> Vec<u8> {
    sealed(&compressed(&[&members.concat()[..], &END].concat()))
}

#[tokio::test]
async fn no_name_or_link_leads_out_of_the_workspace() {
    let (rig, canary) = (Rig::new().await, Canary::new());
    let policy = policy().write_at(canary.path(), "/data").write_at(canary.path(), "/workspace/mount");
    let link = |kind, target| header(kind, "link", target, 0);
    let cases = [
        (vec![file("../data/new")], "not allowed"),
        (vec![file("/data/new")], "not allowed"),
        (vec![file("")], "not allowed"),
        (vec![member(Directory, "a", ""), file("a/../../data/new")], "not allowed"),
        (vec![member(XHeader, "x", "20 path=../data/new\n"), file("plain")], "not allowed"),
        (vec![link(Symlink, "/data"), file("link/new")], "a link is in the way"),
        (vec![link(Symlink, "/data"), member(Directory, "link", "")], "a link is in the way"),
        (vec![link(Symlink, "/data/secret"), file("link")], "twice"),
        (vec![link(Symlink, "/data/new"), file("link")], "twice"),
        (vec![link(Symlink, "/data/secret"), member(Fifo, "link", "")], "twice"),
        (vec![member(Fifo, "fifo", ""), file("fifo")], "twice"),
        (vec![link(Link, "../data/secret")], "not allowed"),
        (vec![link(Link, "mount/secret")], "mount in the way"),
        (vec![link(Symlink, "/data"), header(Link, "hard", "link/secret", 0)], "a link is in the way"),
        (vec![file("mount/new")], "mount in the way"),
    ];
    for (members, says) in cases {
        assert_fails(rig.resume_bytes(&policy, &archive(&members)).await, InvalidRequest, says);
        canary.assert_untouched();
    }
}

#[tokio::test]
async fn no_name_or_link_leads_out_of_the_home_folder() {
    let (rig, canary) = (Rig::new().await, Canary::new());
    let policy = policy().write_at(canary.path(), "/data").write_at(canary.path(), "/home/sandbox/mount");
    let link = |kind, target| header(kind, "home/sandbox/link", target, 0);
    for (members, says) in [
        (vec![file("data/new")], "not allowed"),
        (vec![file("home/sandbox/../../data/new")], "not allowed"),
        (vec![link(Symlink, "/data"), file("home/sandbox/link/new")], "a link is in the way"),
        (vec![link(Link, "data/secret")], "not allowed"),
        (vec![link(Link, "home/sandbox/mount/secret")], "mount in the way"),
    ] {
        let body = compressed(&[&END, &members.concat()[..], &END].concat());
        let archive = sealed_as(2, &[body, contents_frame("home = true")].concat());
        assert_fails(rig.resume_bytes(&policy, &archive).await, InvalidRequest, says);
        canary.assert_untouched();
    }
}

#[tokio::test]
async fn setuid_and_setgid_bits_are_dropped() {
    let members = [member(Directory, "folder", ""), file("file"), member(Fifo, "fifo", "")];
    let resumed = Rig::new().await.resume_bytes(&policy(), &archive(&members)).await.unwrap();
    assert_eq!(sh(&resumed, "stat -c %a *").await, "755\n755\n755");
}

#[tokio::test]
async fn devices_and_malformed_members_are_refused() {
    let rig = Rig::new().await;
    let mut miscounted = file("file");
    miscounted[0] ^= 1;
    let cases = [
        (archive(&[member(Char, "device", "")]), "a device"),
        (archive(&[member(Block, "device", "")]), "a device"),
        (
            archive(&[header(GNULongName, "name", "", 1 << 40)]),
            "an extended header is malformed, or over 1048576 bytes",
        ),
        (archive(&[member(tar::EntryType::new(b'V'), "label", "")]), "a kind that is not supported"),
        (archive(&[header(XHeader, "x", "", 1 << 40)]), "malformed"),
        (archive(&[member(XHeader, "x", "0 path=a\n"), file("file")]), "malformed"),
        (archive(&[miscounted]), "malformed"),
        (archive(&[sparse("99999999999\n0\n0\n")]), "malformed"),
        (archive(&[sparse("1\n18446744073709551615\n2\n")]), "malformed"),
        (archive(&[sparse("2\n4096\n0\n0\n0\n")]), "malformed"),
        (archive(&[file("missing/file")]), "cannot be made"),
        (sealed(&compressed(&file("no end"))), "damaged"),
        (sealed(&compressed(&header(Regular, "short", "", 4096))), "damaged"),
        (sealed(b"not zstd"), "damaged"),
        (sealed(b""), "damaged"),
    ];
    for (archive, says) in cases {
        assert_fails(rig.resume_bytes(&policy(), &archive).await, InvalidRequest, says);
    }
}

#[tokio::test]
async fn bombs_stop_at_the_limits() {
    let rig = Rig::new().await;
    let zeros = compressed(&vec![0; 1 << 20]).repeat(64);
    let large =
        [compressed(&header(Regular, "large", "", 64 << 20)), zeros.clone(), compressed(&END)].concat();
    let many: Vec<_> = (0..5000).map(|n| member(Directory, &n.to_string(), "")).collect();
    let mut wide = zstd::Encoder::new(Vec::new(), 1).unwrap();
    wide.window_log(26).and_then(|()| wide.write_all(&END)).and_then(|()| wide.flush()).unwrap();
    let cases = [
        (sealed(&large), TooLarge, "exceed the disk limit"),
        (archive(&[sparse("1\n0\n9999999\n")]), TooLarge, "exceed the disk limit"),
        (archive(&many), TooLarge, "no room"),
        (sealed(&zeros), InvalidRequest, "after its last member"),
        (sealed(&wide.finish().unwrap()), InvalidRequest, "too much memory"),
    ];
    for (archive, code, says) in cases {
        assert_fails(rig.resume_bytes(&policy_with_4_mib(), &archive).await, code, says);
    }
}
