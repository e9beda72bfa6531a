//! Listings, removals, streams and patches against what a guest can plant. Every target is a canary
//! that the test made.

use stockade::ErrorCode::*;

use crate::guards::Canary;
use crate::patches::{create, delete, edit};
use crate::streams::{drain, upload};
use crate::*;

/// Every call that takes a path through `folder` must fail so.
async fn assert_no_way_through(sandbox: &Sandbox, folder: &str, code: ErrorCode, says: &str) {
    let (secret, new) = (format!("{folder}/secret"), format!("{folder}/new/file"));
    assert_fails(sandbox.stat(&secret).await, code, says);
    assert_fails(sandbox.list_dir(folder).await, code, says);
    assert_fails(sandbox.open_file(&secret).await, code, says);
    assert_fails(sandbox.remove(&secret).await, code, says);
    assert_fails(sandbox.remove_all(&secret).await, code, says);
    assert_fails(sandbox.make_dir(&new).await, code, says);
    for path in [&secret, &new] {
        assert_fails(upload(sandbox, path, b"changed").await, code, says);
    }
    for patch in [edit(&secret, "canary", "changed"), delete(&secret), create(&new, "x")] {
        assert_fails(sandbox.apply_patch(patch).await, code, says);
    }
}

#[tokio::test]
async fn no_call_follows_a_link_to_the_host() {
    let (canary, sandbox) = (Canary::new(), sandbox().await);
    sh(&sandbox, &canary.links()).await;
    assert_fails(sandbox.apply_patch(edit("file", "canary", "x")).await, InvalidRequest, "a link");
    assert_fails(sandbox.apply_patch(create("file", "x")).await, AlreadyExists, "file");
    assert_no_way_through(&sandbox, "folder", NotFound, "not found").await;
    canary.assert_untouched();
}

#[tokio::test]
async fn no_call_follows_a_magic_link() {
    let sandbox = sandbox().await;
    sh(&sandbox, "mkdir real; echo canary > real/secret; ln -s /proc/self/root/workspace/real magic").await;
    for folder in ["magic", "/proc/self/root/workspace/real", "/proc/thread-self/root/workspace/real"] {
        assert_no_way_through(&sandbox, folder, PermissionDenied, "/proc").await;
    }
    assert_fails(sandbox.list_dir("/proc/self/fd").await, PermissionDenied, "/proc");
    for path in ["/proc/self/exe", "/proc/self/maps", "/proc/self/comm", "/dev/stdout"] {
        assert_fails(sandbox.stat(path).await, PermissionDenied, "/proc");
        assert_fails(sandbox.open_file(path).await, PermissionDenied, "/proc");
        assert_fails(sandbox.create_file(path).await, PermissionDenied, "/proc");
    }
    assert_eq!(sh(&sandbox, "ls -A real; cat real/secret").await, "secret\ncanary");
}

#[tokio::test]
async fn no_call_changes_a_read_only_mount() {
    let canary = Canary::new();
    let sandbox = sandbox_with(Policy::default().read_at(canary.folder(), "/data")).await;
    assert_fails(sandbox.remove_all("/data/secret").await, PermissionDenied, "/data");
    assert_fails(sandbox.make_dir("/data/new").await, PermissionDenied, "/data");
    assert_fails(sandbox.create_file("/data/secret").await, PermissionDenied, "/data");
    for patch in [edit("/data/secret", "canary", "x"), delete("/data/secret"), create("/data/new", "x")] {
        assert_fails(sandbox.apply_patch(patch).await, PermissionDenied, "/data");
    }
    canary.assert_untouched();
}

#[tokio::test]
async fn no_call_waits_on_a_fifo() {
    let sandbox = sandbox().await;
    sh(&sandbox, "mkfifo pipe").await;
    assert_fails(sandbox.open_file("pipe").await, InvalidRequest, "a FIFO");
    assert_fails(sandbox.create_file("pipe").await, InvalidRequest, "a FIFO");
    assert_fails(sandbox.list_dir("pipe").await, NotAFolder, "pipe");
    assert_fails(sandbox.make_dir("pipe/in").await, NotAFolder, "pipe");
    for patch in [edit("pipe", "a", "b"), delete("pipe")] {
        assert_fails(sandbox.apply_patch(patch).await, InvalidRequest, "a FIFO");
    }
    assert_fails(sandbox.apply_patch(create("pipe", "x")).await, AlreadyExists, "pipe");
}

#[tokio::test]
async fn a_sparse_file_shows_its_length_and_is_not_read_whole() {
    let sandbox = sandbox_with_4_mib().await;
    sh(&sandbox, "truncate -s 1G holes").await;
    assert_eq!(sandbox.stat("holes").await.unwrap().size, 1 << 30);
    let mut reader = sandbox.open_file("holes").await.unwrap();
    assert_eq!(reader.size(), 1 << 30);
    assert!(reader.next_chunk().await.unwrap().unwrap().len() <= 64 << 10);
    for patch in [edit("holes", "a", "b"), "diff --git a/holes b/c\ncopy from holes\ncopy to c\n".into()] {
        assert_fails(sandbox.apply_patch(patch).await, TooLarge, "16 MiB");
    }
}

/// Runs `calls` again and again while a guest swaps `top/x` between a folder and a link to `target`.
/// They return whether they saw the folder, and must see both. The guest rebuilds what they remove.
async fn race(sandbox: &Sandbox, target: &str, mut calls: impl AsyncFnMut() -> bool) {
    sh(sandbox, &format!("mkdir -p top/x/in; ln -s {target} top/y")).await;
    let swap = format!(
        "exec python3 -c \"
import ctypes, os, shutil, time
swap = ctypes.CDLL(None).renameat2
end = time.time() + 100
while time.time() < end and not os.path.exists('/tmp/stop'):
    try:
        if not (os.path.lexists('top/x') and os.path.lexists('top/y')):
            shutil.rmtree('top', ignore_errors=True)
            os.makedirs('next/x/in', exist_ok=True)
            os.symlink('{target}', 'next/y')
            os.rename('next', 'top')
    except OSError:
        shutil.rmtree('next', ignore_errors=True)
    for _ in range(101):
        swap(-100, b'top/x', -100, b'top/y', 2)\""
    );
    let call = async {
        let (mut seen, start) = ([0, 0], std::time::Instant::now());
        while seen.iter().any(|count| *count < 20) && start.elapsed().as_secs() < 90 {
            seen[usize::from(calls().await)] += 1;
        }
        sandbox.write_file("/tmp/stop", "").await.unwrap();
        assert!(!seen.contains(&0), "the name never changed: {seen:?}");
    };
    tokio::join!(sh(sandbox, &swap), call);
}

fn patient() -> Policy {
    Policy::default().limits(Limits::new().timeout(support::WAIT_TIMEOUT))
}

/// The canary is mounted writable, so only not following the link keeps it whole.
#[tokio::test]
async fn remove_all_follows_no_link_that_takes_a_folders_place() {
    let canary = Canary::new();
    let sandbox = sandbox_with(patient().write_at(canary.folder(), "/data")).await;
    sh(&sandbox, "mkdir -p /tmp/near/in; touch /tmp/near/in/kept; chmod 500 /tmp/near").await;
    for target in ["/data", "/tmp/near"] {
        race(&sandbox, target, async || {
            let was_folder =
                sandbox.stat("top/x/in/kept").await.is_err() && sandbox.stat("top/x/in").await.is_ok();
            if let Err(error) = sandbox.remove_all("top").await {
                assert!(
                    matches!(error.code(), NotFound | NotEmpty | NotAFolder | PermissionDenied),
                    "{error}"
                );
            }
            was_folder
        })
        .await;
        sh(&sandbox, "rm -rf /tmp/stop top next").await;
    }
    canary.assert_untouched();
    assert_eq!(sh(&sandbox, "stat -c %a /tmp/near; ls /tmp/near/in").await, "500\nkept");
}

#[tokio::test]
async fn no_call_is_raced_through_a_magic_link() {
    let canary = Canary::new();
    let sandbox = sandbox_with(patient().write_at(canary.folder(), "/data")).await;
    race(&sandbox, "/proc/self/root/data", async || {
        if let Ok(mut reader) = sandbox.open_file("top/x/secret").await {
            assert_ne!(drain(&mut reader).await.unwrap(), b"canary");
        }
        // Each may fail or not. The canary tells whether one went through the link.
        let _ = upload(&sandbox, "top/x/secret", b"mine").await;
        let _ = sandbox.apply_patch(delete("top/x/secret") + &create("top/x/new/file", "x")).await;
        let _ = sandbox.make_dir("top/x/made").await;
        let _ = sandbox.remove("top/x/secret").await;
        let _ = sandbox.remove_all("top/x/new").await;
        canary.assert_untouched();
        let listed = sandbox.list_dir("top/x").await;
        listed.is_ok_and(|entries| {
            assert!(entries.iter().any(|entry| entry.name == "in"), "{entries:?}");
            true
        })
    })
    .await;
}
