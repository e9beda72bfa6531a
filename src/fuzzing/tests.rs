//! The fuzz targets' checks, on valid samples and on seeded mutations of them.

use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::*;
use crate::wire::Exit;

const WORDS: [&str; 16] = [
    "\"",
    "\n",
    "[",
    "]",
    "=",
    "0",
    "-1",
    "9999999999999999999",
    "1e308",
    "\\u0000",
    "\\u001b",
    "é",
    ":/",
    "../",
    "{",
    "\u{feff}",
];

/// Every sample must be accepted, and the mutations must reach both outcomes.
fn fuzz(check: fn(&[u8]) -> bool, samples: Vec<Vec<u8>>) {
    samples.iter().for_each(|sample| assert!(check(sample), "{}", sample.escape_ascii()));
    let insertion =
        prop_oneof![select(&WORDS[..]).prop_map(Vec::from), prop::collection::vec(any::<u8>(), 0..3)];
    let edits = prop::collection::vec((any::<Index>(), 0..3_usize, insertion), 1..4);
    let config =
        Config { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcomes = std::cell::Cell::new([0; 2]);
    let result = TestRunner::new(config).run(&(select(samples), edits), |(mut bytes, edits)| {
        for (place, cut, insertion) in edits {
            let start = place.index(bytes.len() + 1);
            bytes.splice(start..bytes.len().min(start + cut), insertion);
        }
        let mut counts = outcomes.get();
        counts[usize::from(check(&bytes))] += 1;
        outcomes.set(counts);
        Ok(())
    });
    result.unwrap();
    assert!(outcomes.get().iter().all(|count| *count >= 5), "{outcomes:?}");
}

#[test]
fn the_policy_parser_survives_mutations() {
    let samples = [
        include_str!("../../policies/strict.toml"),
        include_str!("../../policies/agent.toml"),
        "[filesystem]\nread = ['/usr/share:/data', '/usr']\n[env]\nA = \"b\"\nN = 1\n[syscalls]\nallow = [\"ptrace\"]",
        "[network]\nallow = ['a.test', '*.b.test:22']\nallow_private = ['[fd00::1]:1']",
        "secrets.A = { env = 'CARGO_PKG_NAME', hosts = ['a.test'], headers = ['X'] }\nnetwork.rules = [{ host = 'a.test', paths = ['/*/a'] }]",
        "limits = { timeout = 1.5, cpus = 0.5, memory = 65536, compile.output = '1 kb' }",
    ];
    fuzz(policy, samples.map(Vec::from).into());
}

#[test]
fn the_language_parser_survives_mutations() {
    fuzz(languages, vec![include_bytes!("../../policies/languages.toml").into()]);
}

#[test]
fn the_patch_parser_survives_mutations() {
    let samples = [
        "--- a/x\n+++ b/x\n@@ -1,3 +1,3 @@\n a\n\n-b\n+c\n\\ No newline at end of file\n",
        "--- x\t1970-01-01 00:00:00\r\n+++ x  2020-01-01 00:00:00\r\n@@ -0,0 +1 @@\r\n+a\r\n",
        "--- x\n+++ x\n@@\n-a\r\n+b\r\n c\r\n@@ -9,1 +9,7 @@\n-d\n--- y\n+++ /dev/null\n@@ -1 +0,0 @@\n-e\n-- \n2\n",
        "diff --git \"a/\\303\\251\\t\" \"b/\\303\\251\\t\"\nold mode 100644\nnew mode 104755\n",
        "diff --git a/x y b/z\nrename from x y\nrename to z\nindex 1..2 100644\n--- a/x y\t\n+++ b/z\n@@ -1 +1 @@\n-a\n+b",
        "```diff\n--- x\n+++ x\n@@ class A\n@@ def f\nclass A:\n  def f():\n-    a\n+    b\n\n+    c\n```\n- one\n",
        "--- x\n+++ x\n@@ -1 +1 @@\n-\u{feff}a\n+b\n\nText:\n+ one\n--- /dev/null\n+++ y\n@@\n+a\n\n+b\n",
        "p <<'EOF'\n*** Begin Patch\n*** Add File: x\n+a\n\n+b\n*** Delete File: y\n*** End Patch\nEOF\n",
        "*** Update File: x\n*** Move to: y\n a\n@@ a\n-b\n+c\n*** End of File\n*** End Patch",
    ];
    fuzz(patch, samples.map(Vec::from).into());
}

#[test]
fn the_package_grammars_survive_mutations() {
    fuzz(package, ["name[extra]>=1.0,<2", "@scope/name@^1.2.3", "Some.Name@1.*"].map(Vec::from).into());
}

#[test]
fn the_parser_of_cells_survives_mutations() {
    let record = |text: &str| {
        let (tag, data) = text.as_bytes().split_at(1);
        [tag, &u32::try_from(data.len()).unwrap().to_le_bytes(), data].concat()
    };
    let samples = [
        ["Vtext", "h<b>bold</b>", "Dfigure", "pimage", "Nabc/def/ghi"],
        ["EValueError", "Mmessage", "Ttraceback", "F<cell 1>\x001\0<module>\0code", "X"],
    ];
    fuzz(cell, samples.map(|records| records.map(record).concat()).into());
    let part = |records: [&str; 3]| {
        let body = records.map(record).concat();
        [&[0; 4], &u32::try_from(body.len()).unwrap().to_le_bytes(), &body[..]].concat()
    };
    let parts =
        [["C", "Dthe first figure", "pits image"], ["C", "Da table", "h<table>"], ["Vtext", "Nabc", "X"]];
    fuzz(cell, vec![parts.map(part).concat()]);
}

#[test]
fn the_wire_survives_mutations() {
    let error = || Error::request("no");
    let exited = FromInit::Exited {
        id: 7,
        exit: Exit::KILLED,
        usage: crate::wire::ProcessUsage { cpu: Duration::MAX, peak_rss: u64::MAX },
        disk_full: true,
    };
    let entry = wire::files::StreamEntry {
        path: "a/b".into(),
        kind: wire::files::EntryKind::File { size: u64::MAX, executable: true },
    };
    let open = wire::CommandSpec {
        role: wire::Role::Guest,
        clock_mode: wire::ClockMode::FromStart,
        keeps_background: false,
        limits: Policy::default().limits_of(Stage::Run).command_limits(),
    };
    let samples = [
        postcard::to_stdvec(&exited),
        postcard::to_stdvec(&FromInit::Built(Err(error()))),
        postcard::to_stdvec(&FromCommand::Failed(error())),
        postcard::to_stdvec(&wire::SandboxControl::StartCommand(open)),
        postcard::to_stdvec(&wire::ToLauncher::Allow(Policy::default().plan([].into()).unwrap().into())),
        Ok(wire::files::frame(Some(&entry)).unwrap()),
    ];
    fuzz(wire, samples.map(Result::unwrap).into());
}

#[test]
fn the_snapshot_parsers_survive_mutations() {
    fuzz(snapshot, vec![files::with_trailer(b"body"), b"0123456789abcdef0123456789abcdef".into()]);
}

#[test]
fn the_repository_parsers_survive_mutations() {
    let samples = [
        "file:///srv/a%20b.git",
        "https://a.test:8443/b.git",
        "../project",
        "main",
        "gitdir: ../x/.git/worktrees/y\n",
    ];
    fuzz(repository, samples.map(Vec::from).into());
}

#[test]
fn the_parser_of_images_names_survives_mutations() {
    let pinned = format!("[::1]:5000/a/b:1@sha256:{}", "a".repeat(64));
    fuzz(reference, ["python:3.12-slim", "A.test./a__b/c.d", "oci:a/b:app:1", &pinned].map(Vec::from).into());
}

#[test]
fn the_manifest_parser_survives_mutations() {
    let digest = format!("sha256:{}", "a".repeat(64));
    let layer = serde_json::json!({ "mediaType": "application/vnd.oci.image.layer.v1.tar", "digest": digest, "size": 1 });
    let config = serde_json::json!({
        "os": "linux",
        "architecture": std::env::consts::ARCH,
        "rootfs": { "diff_ids": [digest] },
        "config": { "Env": ["PATH=/usr/local/bin:/usr/bin:/bin", "LANG=C.UTF-8"], "User": "someone", "Cmd": ["sh"] },
    });
    fuzz(manifest, vec![format!(r#"{{"config": $, "layers": [{layer}]}}|{config}"#).into()]);
}

#[test]
fn the_host_parser_survives_mutations() {
    fuzz(
        host,
        ["A-b.test.", "*.a.test:8080", "11.0.0.1:1", "[::ffff:7f00:2]:443", "fd00::1"].map(Vec::from).into(),
    );
}

#[test]
fn the_http_parsers_survive_mutations() {
    let samples = [
        "CONNECT a.test:443 HTTP/1.1\r\nHost: a.test:443\r\n\r\n",
        "PUT http://[::1]:81/a?b HTTP/1.1\r\nHost: [::1]:81\r\nContent-Length: 2\r\nA: b\r\n\r\nhi",
        "POST http://a.test HTTP/1.0\nTransfer-Encoding: chunked\nConnection: keep-alive\n\n2;x\r\nhi\r\n0\r\n\r\n",
        "HTTP/1.1 200 OK\r\nConnection: keep-alive\r\nContent-Length: 2\r\n\r\nhi",
    ];
    fuzz(http, samples.map(Vec::from).into());
}

#[test]
fn a_request_or_a_response_has_at_most_128_headers() {
    for start in ["GET http://a.test/ HTTP/1.1", "HTTP/1.1 200 OK"] {
        let is_accepted = |count| http(format!("{start}\r\n{}\r\n", "A: b\r\n".repeat(count)).as_bytes());
        assert_eq!([128, 129].map(is_accepted), [true, false], "{start}");
    }
}

#[cfg(feature = "secrets")]
#[test]
fn paths_and_decrypted_answers_survive_mutations() {
    fuzz(path, ["/v1//a/./b/../%7e%2F%c3%a9/", "/a/%2e%2E/b;c/%252e.x"].map(Vec::from).into());
    let frames = [&b"\x81\x10a sk-0123456789 "[..], b"\x01\x05sk-01\x89\x00\x80\x0823456789"];
    fuzz(answer, frames.map(Vec::from).into());
}

#[test]
fn the_hello_parser_survives_mutations() {
    use crate::egress::tests::tunnels;
    let extensions = [vec![0, 43, 0, 3, 2, 3, 4], tunnels::named("a.test")];
    fuzz(hello, [999, 9, 1].map(|size| tunnels::hello(&extensions, size)).into());
}

#[test]
fn the_parsers_of_the_hosts_settings_survive_mutations() {
    let bundle = "-----BEGIN PRIVATE KEY-----\nAA\n-----END PRIVATE KEY-----\n\
                  -----BEGIN CERTIFICATE-----\nAA\n-----END CERTIFICATE-----\n";
    fuzz(outside, ["http://me:p%40ss@proxy.test:3128/", "[::1]:80", bundle].map(Vec::from).into());
}

#[test]
fn the_layer_reader_survives_mutations() {
    use crate::worker::layer::tests::{compact_layer, gzip};
    let entries =
        ["up/canary=new", "b -> up", "b/.wh.canary=", "c => up/canary", "absolute/d/", ".wh..wh..opq="];
    let mut samples = Vec::from_iter([&entries[..4], &entries[4..]].map(compact_layer));
    samples.extend([gzip(&samples[0]), zstd::encode_all(&samples[1][..], 1).unwrap()]);
    fuzz(layer, samples);
}

#[test]
fn the_dockerfile_parser_survives_mutations() {
    let samples = [
        "# escape=`\nARG A\nFROM ${B:-a} AS x\nENV A=\"${A#a*}\" `\n C=${A//[a-b]/c}\nWORKDIR ../$A\nFROM x\nUSER 1:2",
        "FROM a\nRUN <<-E\n\t#!/bin/sh -e\n\tE\nRUN cat <<'E' >a\n$1\nE\nSHELL [\"sh\"]\nCMD a\nRUN [\"a\"]",
        "FROM a\nFROM scratch\nCOPY --from=0 --chmod=755 **/[^a]? ../\nADD --chown=1 <<E ..\n${A%.*}\nE",
    ];
    fuzz(dockerfile, samples.map(Vec::from).into());
}
