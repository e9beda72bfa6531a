//! `stat`, `list_dir`, `make_dir`, `remove` and `remove_all`.

use std::fs;
use std::time::{Duration, UNIX_EPOCH};

use stockade::ErrorCode::*;
use stockade::FileKind::{File, Folder, Link, Other};
use tempfile::tempdir;

use crate::*;

#[tokio::test]
async fn stat_describes_what_a_path_leads_to() {
    let sandbox = sandbox().await;
    let script = "printf 12345 > file; touch -d @1000.25 file; chmod 40 file; ln -s file link; mkfifo pipe
        touch -d @-1.5 early; touch -d @9000000000000000 late";
    sh(&sandbox, script).await;
    let file = sandbox.stat("link").await.unwrap();
    assert_eq!((file.kind, file.size, file.mode), (File, 5, 0o040));
    assert_eq!(file.modified, UNIX_EPOCH + Duration::from_millis(1_000_250));
    assert_eq!(sandbox.stat("early").await.unwrap().modified, UNIX_EPOCH - Duration::from_millis(1500));
    assert!(sandbox.stat("late").await.unwrap().modified > std::time::SystemTime::now());
    for (path, kind) in
        [(".", Folder), ("/", Folder), ("/tmp/", Folder), ("pipe", Other), ("/dev/null", Other)]
    {
        assert_eq!(sandbox.stat(path).await.unwrap().kind, kind, "{path}");
    }
}

#[tokio::test]
async fn a_listing_is_sorted_and_follows_no_link() {
    let sandbox = sandbox().await;
    assert_eq!(sandbox.list_dir(".").await.unwrap(), []);
    sh(&sandbox, "printf abc > b; mkdir -m 700 a; ln -s absent c; mkfifo .d").await;
    let entries = sandbox.list_dir(".").await.unwrap();
    let seen: Vec<_> = entries.iter().map(|it| (it.name.to_str().unwrap(), it.kind, it.mode)).collect();
    assert_eq!(seen, [(".d", Other, 0o644), ("a", Folder, 0o700), ("b", File, 0o644), ("c", Link, 0o777)]);
    assert_eq!((entries[2].size, entries[2].modified), (3, sandbox.stat("b").await.unwrap().modified));
    assert!(sandbox.list_dir("/").await.unwrap().iter().any(|entry| entry.name == "proc"));
}

#[tokio::test]
async fn odd_names_are_made_listed_and_removed() {
    let (sandbox, mut names) = (sandbox().await, odd_names());
    names.sort();
    for name in &names {
        sandbox.make_dir(name.join(name)).await.unwrap();
    }
    let listed = sandbox.list_dir(".").await.unwrap();
    assert_eq!(listed.into_iter().map(|entry| PathBuf::from(entry.name)).collect::<Vec<_>>(), names);
    for name in &names {
        sandbox.remove_all(name).await.unwrap();
    }
    assert_eq!(sh(&sandbox, "ls -A").await, "");
}

#[tokio::test]
async fn a_listing_holds_at_most_100_000_entries() {
    let sandbox = sandbox_with(Policy::default().limits(Limits::new().timeout(support::WAIT_TIMEOUT))).await;
    sh(&sandbox, "mkdir many; cd many; seq 100000 | xargs touch").await;
    assert_eq!(sandbox.list_dir("many").await.unwrap().len(), 100_000);
    sandbox.make_dir("many/more").await.unwrap();
    assert_fails(sandbox.list_dir("many").await, TooLarge, "100000");
    sandbox.remove_all("many").await.unwrap();
    assert_eq!(sh(&sandbox, "ls -A").await, "");
}

#[tokio::test]
async fn each_failure_has_its_code() {
    let sandbox = sandbox().await;
    sh(&sandbox, "mkdir -p full/in shut/in fixed/in/kept; touch file; chmod 0 shut; chmod 555 fixed").await;
    assert_fails(sandbox.stat("absent").await, NotFound, "not found");
    assert_fails(sandbox.list_dir("absent").await, NotFound, "not found");
    assert_fails(sandbox.remove("absent").await, NotFound, "not found");
    assert_fails(sandbox.remove_all("absent/too").await, NotFound, "not found");
    assert_fails(sandbox.stat("file/in").await, NotAFolder, "file/in");
    assert_fails(sandbox.list_dir("file").await, NotAFolder, "file");
    assert_fails(sandbox.make_dir("file/in").await, NotAFolder, "file/in");
    assert_fails(sandbox.make_dir("file").await, AlreadyExists, "file");
    assert_fails(sandbox.make_dir("file/").await, AlreadyExists, "file");
    assert_fails(sandbox.remove("full").await, NotEmpty, "full");
    assert_fails(sandbox.stat("shut/in").await, PermissionDenied, "shut");
    assert_fails(sandbox.list_dir("shut").await, PermissionDenied, "shut");
    assert_fails(sandbox.make_dir("fixed/new").await, PermissionDenied, "fixed");
    assert_fails(sandbox.remove("fixed/in").await, PermissionDenied, "fixed");
    assert_fails(sandbox.remove_all("fixed/in").await, PermissionDenied, "fixed");
    assert_fails(sandbox.remove_all("/workspace").await, PermissionDenied, "/workspace");
    for path in [".", "./", "full/.", "full/in/..", "/"] {
        assert_fails(sandbox.remove_all(path).await, InvalidRequest, "does not end in a name");
    }
    assert_eq!(sh(&sandbox, "ls -d full/in fixed/in/kept").await, "fixed/in/kept\nfull/in");
}

#[tokio::test]
async fn remove_takes_one_name() {
    let sandbox = sandbox().await;
    for _ in 0..2 {
        sandbox.make_dir("a/b/c").await.unwrap();
    }
    sh(&sandbox, "touch file; chmod 0 file; ln -s a link; ln -s a slashed; mkfifo pipe").await;
    for path in ["file", "link", "pipe", "/workspace/a/b/c/"] {
        sandbox.remove(path).await.unwrap();
    }
    sandbox.remove_all("slashed/").await.unwrap();
    assert_eq!(sh(&sandbox, "find . -mindepth 1").await, "./a\n./a/b");
}

#[tokio::test]
async fn remove_all_copes_with_any_depth_and_with_locked_folders() {
    let sandbox = sandbox_with(Policy::default().limits(Limits::new().timeout(support::WAIT_TIMEOUT))).await;
    let script = "python3 -c \"
import os
os.mkdir('top')
for level in range(10000):
    os.mkdir('next')
    open('next/file', 'w').close()
    os.rename('top', 'next/in')
    os.chmod('next/in', (0, 0o500, 0o300, 0o755)[level % 4])
    os.rename('next', 'top')
os.chmod('top', 0)\"";
    sh(&sandbox, script).await;
    sandbox.remove_all("top").await.unwrap();
    assert_eq!(sh(&sandbox, "ls -A").await, "");
}

#[tokio::test]
async fn remove_all_enters_no_mount() {
    let host = tempdir().unwrap();
    fs::write(host.path().join("kept"), "x").unwrap();
    let sandbox = sandbox_with(Policy::default().write_at(host.path(), "/workspace/top/mount")).await;
    sh(&sandbox, "touch top/a top/z").await;
    for path in ["top", "top/mount"] {
        assert_fails(sandbox.remove_all(path).await, PermissionDenied, "top/mount\": it is a mount");
    }
    assert_eq!(sh(&sandbox, "ls -A top").await, "mount");
    assert_eq!(tree(host.path()), ["kept"]);
}
