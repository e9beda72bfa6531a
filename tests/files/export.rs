//! Copying out what commands made.

use std::fs;
use std::os::unix::fs::MetadataExt;

use stockade::ErrorCode::{InvalidRequest, IsAFolder, NotAFolder, PermissionDenied, TooLarge};
use stockade::Manifest;
use tempfile::tempdir;

use crate::*;

#[tokio::test]
async fn new_files_come_out_with_their_folders_and_executable_bits() {
    let (host, sandbox) = (tempdir().unwrap(), sandbox().await);
    sh(&sandbox, "mkdir -p a/b; seq 100000 > a/b/numbers; : > run; chmod +x run; : > /tmp/elsewhere").await;
    let out = host.path().join("not/yet");
    assert_eq!(sandbox.export(&out).await.unwrap(), ["a/b/numbers", "run"].map(Path::new));
    assert_eq!(tree(&out), ["a", "a/b", "a/b/numbers", "run"]);
    let numbers: String = (1..=100_000).map(|n| format!("{n}\n")).collect();
    assert!(fs::read_to_string(out.join("a/b/numbers")).unwrap() == numbers);
    let owner_bits = |name| fs::metadata(out.join(name)).unwrap().mode() & 0o7700;
    assert_eq!((owner_bits("run"), owner_bits("a/b/numbers")), (0o700, 0o600));
}

#[tokio::test]
async fn seeded_files_come_out_only_if_changed() {
    let (host, out, sandbox) = (tempdir().unwrap(), tempdir().unwrap(), sandbox().await);
    fs::write(host.path().join("copied"), "old").unwrap();
    let names =
        ["./read", "/workspace/untouched", "same-size", "backdated", "moved", "dir/inside", "removed"];
    let manifest = names.iter().fold(Manifest::new(), |manifest, name| manifest.file(name, "old"));
    sandbox.seed(&manifest.copy(host.path(), ".")).await.unwrap();
    sandbox.write_file("written", "old").await.unwrap();
    let script = "printf new > same-size; cat read; mv moved renamed; mv dir folder; rm removed
        touch -r backdated /tmp/time; sleep 0.02; printf new > backdated; touch -r /tmp/time backdated";
    sh(&sandbox, script).await;
    let changed = ["backdated", "folder/inside", "renamed", "same-size"];
    assert_eq!(sandbox.export(out.path()).await.unwrap(), changed.map(Path::new));
}

#[tokio::test]
async fn odd_names_come_out() {
    let (out, sandbox) = (tempdir().unwrap(), sandbox().await);
    let add = |manifest: Manifest, name: &PathBuf| manifest.file(Path::new("/tmp/in").join(name), "x");
    sandbox.seed(&odd_names().iter().fold(Manifest::new(), add)).await.unwrap();
    sh(&sandbox, "cp -r /tmp/in/. .").await;
    assert_eq!(sandbox.export(out.path()).await.unwrap().len(), odd_names().len());
    for name in odd_names() {
        assert_eq!(fs::read(out.path().join(name)).unwrap(), b"x");
    }
}

#[tokio::test]
async fn the_destination_keeps_its_other_files() {
    let (out, sandbox) = (tempdir().unwrap(), sandbox().await);
    fs::write(out.path().join("mine"), "mine").unwrap();
    fs::write(out.path().join("result"), "from an earlier run").unwrap();
    sh(&sandbox, "printf new > result").await;
    sandbox.export(out.path()).await.unwrap();
    assert_eq!(tree(out.path()), ["mine", "result"]);
    assert_eq!(fs::read(out.path().join("result")).unwrap(), b"new");
}

#[tokio::test]
async fn an_unusable_destination_is_named() {
    let (out, sandbox) = (tempdir().unwrap(), sandbox().await);
    sh(&sandbox, "head -c 4M /dev/zero > result").await;
    fs::write(out.path().join("file"), "kept").unwrap();
    fs::create_dir(out.path().join("result")).unwrap();
    assert_fails(sandbox.export(out.path().join("file")).await, NotAFolder, "file");
    assert_fails(sandbox.export(out.path()).await, IsAFolder, "result\": it is a folder");
    assert_eq!(tree(out.path()), ["file", "result"]);
}

#[tokio::test]
async fn an_empty_destination_is_refused() {
    assert_fails(sandbox().await.export("").await, InvalidRequest, "empty");
}

#[tokio::test]
async fn one_bad_file_does_not_cost_the_rest() {
    for (spoil, code, says) in [
        ("touch b; chmod 0 b", PermissionDenied, "/workspace/b"),
        ("mkdir b; chmod 0 b", PermissionDenied, "/workspace/b"),
        ("mkdir -p $(printf 'b/%.0s' $(seq 1000))", TooLarge, "128 names"),
    ] {
        let (out, sandbox) = (tempdir().unwrap(), sandbox().await);
        sh(&sandbox, &format!("touch a c; {spoil}")).await;
        assert_fails(sandbox.export(out.path()).await, code, says);
        assert_eq!(tree(out.path()), ["a", "c"]);
    }
}

#[tokio::test]
async fn mounts_in_the_workspace_are_left_out() {
    let (host, out) = (tempdir().unwrap(), tempdir().unwrap());
    fs::write(host.path().join("input"), "x").unwrap();
    let sandbox = sandbox_with(Policy::default().read_at(host.path(), "/workspace/data")).await;
    sh(&sandbox, "cp data/input output").await;
    assert_eq!(sandbox.export(out.path()).await.unwrap(), [Path::new("output")]);
}

#[tokio::test]
async fn a_mounted_workspace_gives_only_what_changed() {
    let (host, out) = (tempdir().unwrap(), tempdir().unwrap());
    fs::write(host.path().join("before"), "x").unwrap();
    fs::write(host.path().join("edited"), "x").unwrap();
    // Longer than a tick of the clock that stamps files.
    tokio::time::sleep(std::time::Duration::from_millis(30)).await;
    let sandbox = sandbox_with(Policy::default().write_at(host.path(), "/workspace")).await;
    sh(&sandbox, "echo >> edited; touch made").await;
    assert_eq!(sandbox.export(out.path()).await.unwrap(), ["edited", "made"].map(Path::new));
}

#[tokio::test]
async fn the_callers_own_links_lead_to_a_source_and_a_destination() {
    let (host, sandbox) = (tempdir().unwrap(), sandbox().await);
    let (real, link) = (host.path().join("real"), host.path().join("link"));
    fs::create_dir(&real).unwrap();
    fs::write(real.join("input"), "x").unwrap();
    std::os::unix::fs::symlink("real", &link).unwrap();
    sandbox.seed(&Manifest::new().copy(&link, ".")).await.unwrap();
    sh(&sandbox, "cp input output").await;
    sandbox.export(link.join("new")).await.unwrap();
    assert_eq!(tree(&real), ["input", "new", "new/output"]);
}

#[tokio::test]
async fn a_private_file_that_is_replaced_stays_private() {
    use std::os::unix::fs::PermissionsExt;

    let (sandbox, host) = (sandbox().await, tempdir().unwrap());
    let path = host.path().join("key");
    fs::write(&path, "old").unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
    sh(&sandbox, "echo new > key").await;
    sandbox.export(host.path()).await.unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"new\n");
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
}
