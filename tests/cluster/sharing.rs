//! What one node has made, every node has.

use std::io::{Read, Write};

use rustix::process::Signal;
use serde_json::json;

use crate::Backends;
use crate::client::{Answer, sh};
use crate::setup::both;
use crate::support::{self, wait_until};

#[test]
fn any_node_serves_a_sandbox_and_only_its_owner_audits() {
    let Some(cluster) = Backends::if_installed() else { return };
    let nodes = cluster.nodes::<3>(&both(""));
    let sandbox = nodes[0].client("acme").sandbox(json!({"labels": {"a": "\u{0}é"}}));
    let mut request_ids = Vec::new();
    for (index, node) in nodes.iter().enumerate() {
        let (acme, bolt) = (node.client("acme"), node.client("bolt"));
        let answer = acme.exec(&sandbox, sh("echo x >> count; wc -l < count"));
        assert_eq!(answer.stdout(), format!("{}\n", index + 1));
        request_ids.push(json!(answer.header("x-request-id")));
        assert_eq!(acme.get("/v1/sandboxes").json(200)["sandboxes"], json!([acme.get(&sandbox).json(200)]));
        let unknown = bolt.exec("/v1/sandboxes/%00", sh("true")).error(404, "not_found");
        assert_eq!(bolt.exec(&sandbox, sh("true")).error(404, "not_found"), unknown);
        assert_eq!(bolt.delete(&sandbox).error(404, "not_found"), unknown);
        assert!(bolt.list("sandboxes").is_empty());
    }
    assert_eq!(Vec::from_iter(nodes[0].audit(3).iter().map(|line| line["request_id"].clone())), request_ids);
    assert_eq!(
        nodes.each_ref().map(|node| (node.audit(0).len(), node.metric("forwarded_total"))),
        [(3, 0.0), (0, 2.0), (0, 2.0)]
    );
    nodes[1].client("acme").delete(&sandbox).is(204);
    for node in &nodes {
        node.client("acme").exec(&sandbox, sh("true")).error(404, "not_found");
    }
}

#[test]
fn snapshots_blobs_and_jobs_outlast_the_node_that_made_them() {
    let Some(cluster) = Backends::if_installed() else { return };
    let [mut first, second] = cluster.nodes(&both(""));
    let acme = first.client("acme");
    let sandbox = acme.sandbox(json!({}));
    // More than one part of an upload.
    let sum = acme.exec(&sandbox, sh("head -c 9M /dev/urandom > noise; cksum noise")).stdout();
    let (snapshot, blob) = (acme.save(&sandbox).id(), acme.send("POST", "/v1/blobs", "3 4\n").id());
    let job = acme.header("Idempotency-Key: one").submit(sh("printf 'a\\0b'"));
    acme.ended(&job);
    first.signal(Signal::KILL);
    first.wait();

    let (acme, bolt) = (second.client("acme"), second.client("bolt"));
    assert_eq!(acme.exec(&acme.sandbox(json!({"snapshot": snapshot})), sh("cksum noise")).stdout(), sum);
    let judge = json!({"command": ["cat"], "cases": [{"stdin_blob": blob, "expected_output": "3 4"}]});
    assert_eq!(acme.post("/v1/judge", judge.clone()).json(200)["verdict"], "accepted");
    assert_eq!(acme.ended(&job)["result"]["stdout"], "a\0b");
    assert_eq!(acme.header("Idempotency-Key: one").submit(sh("printf 'a\\0b'")), job);
    bolt.post("/v1/sandboxes", json!({"snapshot": snapshot})).error(404, "not_found");
    bolt.post("/v1/judge", judge.clone()).error(400, "invalid_request");
    for path in [job, format!("/v1/blobs/{blob}"), "/v1/jobs/%00".into(), "/v1/blobs/%00".into()] {
        bolt.get(&path).error(404, "not_found");
    }

    let keys = cluster.sql("SELECT key FROM objects");
    assert_eq!(keys.lines().filter(|key| cluster.has_object(key)).count(), 2);
    acme.delete(&format!("/v1/blobs/{blob}")).is(204);
    acme.delete(&format!("/v1/snapshots/{snapshot}")).is(204);
    // This node still has a copy.
    acme.post("/v1/judge", judge).error(400, "invalid_request");
    let usage = acme.get("/v1/usage").json(200);
    assert_eq!([&usage["stored_bytes"]["blobs"], &usage["stored_bytes"]["snapshots"]], [0, 0]);
    wait_until("the objects are removed", || cluster.sql("SELECT count(*) FROM objects") == "0");
    assert!(!keys.lines().any(|key| cluster.has_object(key)));
}

#[test]
fn an_object_that_was_changed_in_the_store_is_not_used() {
    let Some(cluster) = Backends::if_installed() else { return };
    let node = cluster.node("", &both(""));
    let acme = node.client("acme");
    let blob = acme.send("POST", "/v1/blobs", "right").id();
    cluster.overwrite_object(&cluster.sql("SELECT key FROM objects"), "wrong");
    acme.post("/v1/judge", json!({"command": ["cat"], "cases": [{"stdin_blob": blob}]}))
        .error(500, "internal");
    assert!(node.said("has been changed or damaged").is_some());
}

#[test]
fn a_shared_folder_can_be_the_store_and_the_cache_of_blobs_is_bounded() {
    let Some(cluster) = Backends::if_installed() else { return };
    let folder = support::public_folder();
    std::fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
    let own = format!("storage.url = 'file://{}'\nstorage.blob_cache = '20KiB'", folder.path().display());
    let [first, second] = [(); 2].map(|()| cluster.node(&own, &both("")));
    let texts = Vec::from_iter((0..12).map(|number| number.to_string()));
    let case = |text: &String| json!({"stdin_blob": first.client("acme").send("POST", "/v1/blobs", text).id(), "expected_output": text});
    let judge = json!({"command": ["cat"], "cases": Vec::from_iter(texts.iter().map(case))});
    assert_eq!(second.client("acme").post("/v1/judge", judge).json(200)["verdict"], "accepted");
    let count = |folder: std::path::PathBuf| std::fs::read_dir(folder).unwrap().count();
    assert_eq!(count(folder.path().join("blobs/acme")), 12);
    assert!((1..=5).contains(&count(second.state().join("spool"))));
}

/// The node in between holds none of it, however slowly the client reads.
fn passes_through(mebibytes: usize) {
    let Some(cluster) = Backends::if_installed() else { return };
    let (folder, config) =
        (support::public_folder(), crate::harness::tenant("acme", "policies = ['large.toml']"));
    let policy = format!("[filesystem]\nwrite = ['{}:/data']", folder.path().display());
    let [owner, front] = [(); 2].map(|()| {
        let mut node = cluster.prepared_node("", &config);
        let serve = node.write("large.toml", &policy).serve();
        node.launch(serve);
        node
    });
    let sandbox = owner.client("acme").sandbox(json!({}));
    let (acme, path) = (front.client("acme"), format!("{sandbox}/files?path=/data/large"));
    acme.exec(&sandbox, sh("true")).stdout();
    let (before, piece) =
        (support::process::heap_kb(front.pid()), Vec::from_iter((0..=u8::MAX).cycle().take(1 << 20)));

    let refused = acme.header("Expect: 100-continue").begin("PUT", &path, 5 << 30);
    Answer::read(refused).error(413, "too_large");
    let mut upload = acme.header("Expect: 100-continue").begin("PUT", &path, mebibytes << 20);
    Answer::read(&upload).is(100);
    (0..mebibytes).for_each(|_| upload.write_all(&piece).unwrap());
    assert!(Answer::read(upload).status < 300);

    let mut download = std::io::BufReader::new(acme.open("GET", &path, ""));
    let head = Vec::from_iter(
        std::io::BufRead::lines(&mut download).map(Result::unwrap).take_while(|line| !line.is_empty()),
    );
    assert!(head.contains(&format!("content-length: {}", mebibytes << 20)), "{head:?}");
    std::thread::sleep(std::time::Duration::from_secs(1));
    let growth = support::process::heap_kb(front.pid()).saturating_sub(before);
    assert!(growth < 16 << 10, "the front grew by {growth} kB");
    let mut got = vec![0; 1 << 20];
    assert!((0..mebibytes).all(|_| download.read_exact(&mut got).is_ok() && got == piece));
}

#[test]
fn a_large_file_passes_through_a_node_with_back_pressure() {
    passes_through(96);
}

#[test]
#[ignore = "it writes 4 GiB"]
fn release_tier_the_largest_file_passes_through_a_node() {
    passes_through(4096);
}
