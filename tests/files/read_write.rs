//! `write_file` and `read_file`.

use stockade::ErrorCode::{InvalidRequest, IsAFolder, NotAFolder, NotFound, PermissionDenied, TooLarge};

use crate::*;

#[tokio::test]
async fn bytes_of_every_length_come_back() {
    let sandbox = sandbox().await;
    for length in [3 * MIB + 1, 0, 1, 65_535, 65_536, 65_537] {
        let content = pattern(length);
        sandbox.write_file("data", &content).await.unwrap();
        assert_eq!(sh(&sandbox, "wc -c < data").await, length.to_string());
        assert!(sandbox.read_file("data").await.unwrap() == content, "{length} bytes");
    }
}

#[tokio::test]
async fn files_and_their_new_folders_belong_to_the_guest() {
    let sandbox = sandbox().await;
    sandbox.write_file("a/b/c.txt", "one\n").await.unwrap();
    let owners = sh(&sandbox, "stat -c '%u:%g %a' a a/b a/b/c.txt; echo two >> a/b/c.txt").await;
    assert_eq!(owners, "1000:1000 755\n1000:1000 755\n1000:1000 644");
    assert_eq!(sandbox.read_file("a/b/c.txt").await.unwrap(), b"one\ntwo\n");
}

#[tokio::test]
async fn paths_are_relative_to_the_workspace_or_absolute() {
    let sandbox = sandbox().await;
    sandbox.write_file("./sub//a", "relative").await.unwrap();
    sandbox.write_file("/tmp/new/b", "absolute").await.unwrap();
    for path in ["sub/a", "/workspace/sub/a", "sub/../sub/./a"] {
        assert_eq!(sandbox.read_file(path).await.unwrap(), b"relative");
    }
    assert_eq!(sh(&sandbox, "cat /tmp/new/b").await, "absolute");
}

#[tokio::test]
async fn odd_names_work() {
    let sandbox = sandbox().await;
    for name in odd_names() {
        let (path, content) = (name.join(&name), name.as_os_str().as_bytes());
        sandbox.write_file(&path, content).await.unwrap();
        assert_eq!(sandbox.read_file(&path).await.unwrap(), content);
    }
}

#[tokio::test]
async fn a_rewrite_keeps_the_mode_and_follows_links_as_the_guest_would() {
    let sandbox = sandbox().await;
    sh(
        &sandbox,
        "echo a long old text > real; chmod 750 real; ln real hard; ln -s real soft; ln -s new dangling",
    )
    .await;
    sandbox.write_file("soft", "short").await.unwrap();
    sandbox.write_file("dangling", "made").await.unwrap();
    assert_eq!(sh(&sandbox, "stat -c %a real; readlink soft; cat hard new").await, "750\nreal\nshortmade");
}

#[tokio::test]
async fn failures_have_their_codes() {
    let sandbox = sandbox().await;
    sh(&sandbox, "mkdir folder; echo kept > locked; chmod 0 locked; touch file").await;
    assert_fails(sandbox.read_file("absent").await, NotFound, "/workspace/absent");
    assert_fails(sandbox.read_file("locked").await, PermissionDenied, "locked");
    assert_fails(sandbox.write_file("locked", "x").await, PermissionDenied, "locked");
    assert_fails(sandbox.read_file("folder").await, IsAFolder, "it is a folder");
    assert_fails(sandbox.write_file("folder", "x").await, IsAFolder, "it is a folder");
    assert_fails(sandbox.write_file("file/child", "x").await, NotAFolder, "/workspace/file");
    assert_fails(sandbox.write_file("/at-the-root", "x").await, PermissionDenied, "/at-the-root");
    assert_eq!(sh(&sandbox, "chmod 600 locked; cat locked").await, "kept");
}

#[tokio::test]
async fn bad_paths_are_refused_with_the_cause() {
    let sandbox = sandbox().await;
    let (long_name, long_path, deep) = ("n".repeat(256), "n".repeat(4001), "d/".repeat(128) + "f");
    for (path, code, says) in [
        ("", InvalidRequest, "empty"),
        ("../tmp/x", InvalidRequest, "out of the workspace"),
        ("a/../../tmp/x", InvalidRequest, "out of the workspace"),
        ("a\0b", InvalidRequest, "NUL"),
        ("a/", IsAFolder, "names a folder"),
        (".", IsAFolder, "names a folder"),
        (&long_name, TooLarge, "255 bytes"),
        (&long_path, TooLarge, "4000 bytes"),
        (&deep, TooLarge, "128 names"),
    ] {
        assert_fails(sandbox.write_file(path, "x").await, code, says);
        assert_fails(sandbox.read_file(path).await, code, says);
    }
    assert_eq!(sh(&sandbox, "find /workspace /tmp -mindepth 1").await, "");
}

#[tokio::test]
async fn an_error_about_the_longest_path_still_arrives() {
    let path = vec!["\u{1}".repeat(249); 16].join("/");
    assert_fails(sandbox().await.read_file(path).await, NotFound, "not found");
}

#[tokio::test]
async fn a_write_that_does_not_fit_changes_nothing() {
    let sandbox = sandbox_with_4_mib().await;
    sandbox.write_file("old", "kept").await.unwrap();
    for name in ["old", "new"] {
        assert_fails(sandbox.write_file(name, pattern(16 * MIB)).await, TooLarge, "--disk");
    }
    assert_eq!(sh(&sandbox, "ls; cat old").await, "old\nkept");
    // No room was lost, and a rewrite does not need room for both versions.
    for _ in 0..2 {
        sandbox.write_file("new", pattern(3 * MIB)).await.unwrap();
    }
}

#[tokio::test]
async fn a_read_is_capped_at_64_mib() {
    let sandbox = sandbox().await;
    sh(&sandbox, "truncate -s 67108864 at; truncate -s 67108865 over").await;
    assert_eq!(sandbox.read_file("at").await.unwrap().len(), 64 * MIB);
    assert_fails(sandbox.read_file("over").await, TooLarge, "64 MiB");
}

#[tokio::test]
async fn calls_run_side_by_side() {
    let sandbox = sandbox().await;
    let mut calls = tokio::task::JoinSet::new();
    for number in 0..16 {
        let sandbox = sandbox.clone();
        calls.spawn(async move {
            let (path, content) = (format!("shared/deep/{number}"), pattern(100_000 + number));
            sandbox.write_file(&path, &content).await.unwrap();
            assert!(sandbox.read_file(&path).await.unwrap() == content);
        });
    }
    calls.join_all().await;
}
