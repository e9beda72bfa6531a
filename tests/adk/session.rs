//! Commands and file calls, and the words that callers and models get.

use std::time::Duration;

use adk_sandbox::workspace::{DirEntry, EntryType};
use stockade::Limits;

use crate::rig::{MIB, Rig, assert_has, assert_traversal};

#[tokio::test]
async fn a_path_that_is_empty_absolute_or_escaping_is_a_traversal() {
    let rig = Rig::new().await;
    let session = rig.session(Limits::new()).await;
    for path in ["", "/", "/workspace/f", "..", "./../workspace/f", "a/../../f", r"a\b/../../f"] {
        assert_traversal(session.read_file(path).await, path);
        assert_traversal(session.write_file(path, b"").await, path);
        assert_traversal(session.list_dir(path).await, path);
        assert_traversal(session.exec_command("true", Some(path)).await, path);
    }
    for path in ["a/f", "./a//g", "a/../h", r"..\i", "c:j"] {
        session.write_file(path, &[0, 255]).await.unwrap();
        assert_eq!(session.read_file(path).await.unwrap(), [0, 255]);
    }
    session.exec_command("ln -s a link", Some(".")).await.unwrap();
    let entry = |name| DirEntry::new(name, if name == "a" { EntryType::Directory } else { EntryType::File });
    assert_eq!(session.list_dir(".").await.unwrap(), [r"..\i", "a", "c:j", "h", "link"].map(entry));
}

#[tokio::test]
async fn what_is_missing_is_not_found() {
    let rig = Rig::new().await;
    let session = rig.session(Limits::new()).await;
    let errors = [
        session.read_file("missing").await.unwrap_err(),
        session.list_dir("missing").await.unwrap_err(),
        session.exec_command("true", Some("missing")).await.unwrap_err(),
    ];
    for error in errors {
        assert_has(&error, "execution failed");
        assert_has(error, "missing\": not found");
    }
}

#[tokio::test]
async fn a_patch_strips_no_folder_and_fails_whole() {
    let rig = Rig::new().await;
    let session = rig.session(Limits::new()).await;
    let patch = |path, old, new| format!("--- {path}\n+++ {path}\n@@ -1 +1 @@\n-{old}\n+{new}\n");
    session.exec_command("mkdir a b; echo old | tee f a/f b/f", None).await.unwrap();
    session.apply_patch(&(patch("a/f", "old", "a") + &patch("b/f", "old", "b"))).await.unwrap();
    let error = session.apply_patch(&(patch("f", "old", "new") + &patch("a/f", "other", "new"))).await;
    assert_has(error.unwrap_err(), "patch failed");
    assert_has(session.apply_patch(&patch("../tmp/f", "old", "new")).await.unwrap_err(), "patch failed");
    assert_eq!(session.exec_command("cat f a/f b/f", None).await.unwrap().stdout, "old\na\nb\n");
}

#[tokio::test]
async fn a_timeout_is_a_result_with_the_output_so_far() {
    let rig = Rig::new().await;
    let session = rig.session(Limits::new().timeout(Duration::from_secs(3))).await;
    let out = session.exec_command("echo out; printf err >&2; sleep 300", None).await.unwrap();
    assert_eq!((out.timed_out, out.exit_code, &*out.stdout), (true, -1, "out\n"));
    assert_has(out.stderr, "err\nstockade: timed out after 3s. Split the work");
}

#[tokio::test]
async fn a_plain_result_has_only_the_commands_own_words() {
    let rig = Rig::new().await;
    let session = rig.session(Limits::new()).await;
    let out = session.exec_command(r"cat; printf '\xff'; printf err >&2; exit 124", None).await.unwrap();
    assert_eq!((out.timed_out, out.exit_code, &*out.stdout, &*out.stderr), (false, 124, "\u{fffd}", "err"));
}

#[tokio::test]
async fn each_limit_and_refusal_is_explained_in_stderr() {
    let rig = Rig::new().await;
    let forks = "sh -c 'for n in 1 2 3 4 5 6 7 8 9; do sleep 60 & done'";
    let cases = [
        ("memory", "32MiB", "python3 -c 'b\"x\" * (128 << 20)'", "memory limit of 32MiB. Hold less data"),
        ("disk", "1MiB", "head -c 4M /dev/zero > f", "disk is full, at its limit of 1MiB. Delete files"),
        ("processes", "4", forks, "refused at the limit of 4. Run fewer"),
        ("cpu_time", "100ms", "while :; do :; done", "CPU time limit of 100ms. Do less"),
        (
            "output",
            "1MiB",
            "unshare --user true",
            "unshare. No policy allows that. Trying again will not help",
        ),
        ("output", "1MiB", "kill -SEGV $$", "stockade: killed by signal 11 (SIGSEGV).\n"),
    ];
    for (key, value, command, wanted) in cases {
        let session = rig.session(Limits::new().set(key, value).unwrap()).await;
        let out = session.exec_command(command, None).await.unwrap();
        assert_ne!(out.exit_code, 0, "{command}");
        assert_has(out.stderr, wanted);
    }
}

#[tokio::test]
async fn long_output_is_truncated_and_says_so() {
    let rig = Rig::new().await;
    let session = rig.session(Limits::new().output(MIB)).await;
    let out = session.exec_command("seq 500000", None).await.unwrap();
    assert!(out.exit_code == 0 && out.stdout.starts_with("1\n") && out.stdout.ends_with("\n500000\n"));
    assert!(out.stdout.contains("truncated") && out.stdout.len() < (1 << 20) + 100);
    assert_has(out.stderr, "truncated to 1MiB. Print less");
}
