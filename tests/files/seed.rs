//! Seeding from a manifest.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use stockade::ErrorCode::{InvalidRequest, NotFound, TooLarge};
use stockade::Manifest;
use tempfile::tempdir;

use crate::*;

const LIST: &str = "find . -mindepth 1 -printf '%P %y %m\\n' | LC_ALL=C sort";

#[tokio::test]
async fn items_of_every_kind_arrive_in_order() {
    let host = tempdir().unwrap();
    fs::write(host.path().join("from-host"), "host").unwrap();
    let manifest = Manifest::new()
        .file("a", "first")
        .folder("empty/nested")
        .copy(host.path().join("from-host"), "b")
        .file("/tmp/c", "absolute")
        .file("a", "last");
    let sandbox = sandbox().await;
    sandbox.seed(&manifest).await.unwrap();
    assert_eq!(sh(&sandbox, LIST).await, "a f 644\nb f 644\nempty d 755\nempty/nested d 755");
    assert_eq!(sh(&sandbox, "cat a b /tmp/c").await, "lasthostabsolute");
}

#[tokio::test]
async fn a_copied_folder_keeps_its_shape_but_no_setuid_bit() {
    let host = tempdir().unwrap();
    let at = |name| host.path().join(name);
    fs::create_dir_all(at("sub/empty")).unwrap();
    fs::write(at("sub/data"), pattern(MIB + 7)).unwrap();
    fs::write(at("run"), "#!/bin/sh\necho ran").unwrap();
    fs::set_permissions(at("run"), fs::Permissions::from_mode(0o6700)).unwrap();
    symlink("sub/data", at("link")).unwrap();
    let sandbox = sandbox().await;
    // The second round finds everything there already.
    for place in [".", "/workspace"] {
        sandbox.seed(&Manifest::new().copy(host.path(), place)).await.unwrap();
        let listing = "link l 777\nrun f 755\nsub d 755\nsub/data f 644\nsub/empty d 755";
        assert_eq!(sh(&sandbox, LIST).await, listing);
        assert_eq!(sh(&sandbox, "./run; readlink link").await, "ran\nsub/data");
        assert!(sandbox.read_file("link").await.unwrap() == pattern(MIB + 7));
    }
}

#[tokio::test]
async fn a_file_copied_into_a_folder_keeps_its_name() {
    let host = tempdir().unwrap();
    let file = host.path().join("input.csv");
    fs::write(&file, "1,2").unwrap();
    let sandbox = sandbox().await;
    sandbox.seed(&Manifest::new().copy(&file, ".").copy(&file, "data/").copy(&file, "other")).await.unwrap();
    assert_eq!(sh(&sandbox, "cat input.csv data/input.csv other").await, "1,21,21,2");
}

#[tokio::test]
async fn odd_names_are_copied() {
    let host = tempdir().unwrap();
    for name in odd_names() {
        fs::write(host.path().join(&name), name.as_os_str().as_bytes()).unwrap();
    }
    let sandbox = sandbox().await;
    sandbox.seed(&Manifest::new().copy(host.path(), "in")).await.unwrap();
    for name in odd_names() {
        assert_eq!(
            sandbox.read_file(Path::new("in").join(&name)).await.unwrap(),
            name.as_os_str().as_bytes()
        );
    }
}

#[tokio::test]
async fn an_escaping_name_is_refused_before_anything_is_written() {
    let (host, sandbox) = (tempdir().unwrap(), sandbox().await);
    let good = Manifest::new().file("good", "x");
    for bad in
        [good.clone().file("../tmp/x", "x"), good.clone().folder("a/../.."), good.copy(host.path(), "..")]
    {
        assert_fails(sandbox.seed(&bad).await, InvalidRequest, "out of the workspace");
    }
    assert_eq!(sh(&sandbox, "find /workspace /tmp -mindepth 1").await, "");
}

#[tokio::test]
async fn a_bad_host_path_is_named() {
    let (host, sandbox) = (tempdir().unwrap(), sandbox().await);
    make_fifo(&host.path().join("pipe"));
    let copy = |name| Manifest::new().copy(host.path().join(name), "in");
    assert_fails(sandbox.seed(&copy("absent")).await, NotFound, "absent");
    assert_fails(sandbox.seed(&copy("pipe")).await, InvalidRequest, "pipe\": it is a FIFO");
    assert_fails(sandbox.seed(&copy(".")).await, InvalidRequest, "pipe\": it is a FIFO");
}

#[tokio::test]
async fn a_copy_that_does_not_fit_names_the_fix() {
    let (host, sandbox) = (tempdir().unwrap(), sandbox_with_4_mib().await);
    fs::File::create(host.path().join("big")).unwrap().set_len(64 << 20).unwrap();
    assert_fails(sandbox.seed(&Manifest::new().copy(host.path(), ".")).await, TooLarge, "--disk");
    assert_eq!(sh(&sandbox, "ls").await, "");
}

#[tokio::test]
async fn counts_and_depths_are_limited() {
    let (host, sandbox) = (tempdir().unwrap(), sandbox().await);
    let many = (0..=200_000).fold(Manifest::new(), |manifest, _| manifest.folder("same"));
    assert_fails(sandbox.seed(&many).await, TooLarge, "200000");
    fs::create_dir_all(host.path().join("d/".repeat(129))).unwrap();
    assert_fails(sandbox.seed(&Manifest::new().copy(host.path(), ".")).await, TooLarge, "128 names");
}

#[tokio::test]
async fn too_many_files_for_the_disk_name_the_fix() {
    let many = (0..10_000).fold(Manifest::new(), |manifest, n| manifest.file(n.to_string(), ""));
    assert_fails(sandbox_with_4_mib().await.seed(&many).await, TooLarge, "--disk");
}

#[tokio::test]
async fn thousands_of_files_go_in_and_are_known_as_seeded() {
    let (out, sandbox) = (tempdir().unwrap(), sandbox().await);
    let add = |manifest: Manifest, n: u32| manifest.file(format!("{}/{n}", n % 50), n.to_string());
    sandbox.seed(&(0..5000).fold(Manifest::new(), add)).await.unwrap();
    assert_eq!(sh(&sandbox, "find . -type f | wc -l; cat 49/4999; echo >> 7/7").await, "5000\n4999");
    assert_eq!(sandbox.export(out.path()).await.unwrap(), [Path::new("7/7")]);
}

#[tokio::test]
async fn a_mounted_file_that_is_copied_onto_itself_stays_whole() {
    let (host, content) = (tempdir().unwrap(), pattern(4 * MIB));
    fs::write(host.path().join("data"), &content).unwrap();
    let sandbox = sandbox_with(Policy::default().write_at(host.path(), "/workspace")).await;
    let seeded = sandbox.seed(&Manifest::new().copy(host.path(), ".")).await;
    let found = fs::read(host.path().join("data")).unwrap();
    assert!(found == content, "{} bytes are left after {seeded:?}", found.len());
    seeded.unwrap();
}
