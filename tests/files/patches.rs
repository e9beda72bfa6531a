//! What a patch does to the workspace: all of it, or nothing.

use std::pin::pin;
use std::task::{Context, Waker};

use stockade::ChangeKind::{Created, Deleted, Modified, Renamed};
use stockade::ErrorCode::*;

use crate::*;

const STATE: &str = "find . -mindepth 1 -printf '%P %y %m %i\\n' | sort; find . -type f | sort | xargs cat";

/// One change of every kind, for the files that [`FILES`] makes.
const EVERY_KIND: &str = "\
diff --git a/edit b/edit\n--- a/edit\n+++ b/edit\n@@ -1 +1 @@\n-edit\n+edited
diff --git a/copied b/copied\ncopy from edit\ncopy to copied
diff --git a/new/deep/file b/new/deep/file\nnew file mode 106755\n--- /dev/null\n+++ b/new/deep/file\n@@\n+new
diff --git a/old/gone b/old/gone\ndeleted file mode 100644\n--- a/old/gone\n+++ /dev/null\n@@\n-old/gone
diff --git a/from b/to\nrename from from\nrename to to
diff --git a/run b/run\nold mode 100644\nnew mode 104755
";
const FILES: &str = "mkdir old; for f in edit old/gone from run; do echo $f > $f; done; chmod 600 edit from";

pub fn create(path: &str, content: &str) -> String {
    format!("--- /dev/null\n+++ {path}\n@@ -0,0 +1 @@\n+{content}\n")
}

pub fn edit(path: &str, old: &str, new: &str) -> String {
    format!("--- {path}\n+++ {path}\n@@ -1 +1 @@\n-{old}\n+{new}\n")
}

pub fn delete(path: &str) -> String {
    format!("diff --git {path} {path}\ndeleted file mode 100644\n")
}

#[tokio::test]
async fn every_kind_of_change_applies_and_sets_no_setuid_bit() {
    let sandbox = sandbox().await;
    sh(&sandbox, FILES).await;
    let changes = sandbox.apply_patch(EVERY_KIND).await.unwrap();
    let seen: Vec<_> =
        changes.iter().map(|it| (it.path.to_str().unwrap(), it.kind, it.from.clone())).collect();
    let expected = [
        ("edit", Modified, None),
        ("copied", Created, Some("edit".into())),
        ("new/deep/file", Created, None),
        ("old/gone", Deleted, None),
        ("to", Renamed, Some("from".into())),
        ("run", Modified, None),
    ];
    assert_eq!(seen, expected);
    let listing = sh(&sandbox, "find . -mindepth 1 -printf '%P %m,\\n' | LC_ALL=C sort | xargs").await;
    assert_eq!(listing, "copied 600, edit 600, new 755, new/deep 755, new/deep/file 755, run 755, to 600,");
    assert_eq!(
        sh(&sandbox, "cat copied edit new/deep/file to run | xargs").await,
        "edit edited new from run"
    );
}

#[tokio::test]
async fn a_later_section_builds_on_an_earlier_one() {
    let sandbox = sandbox().await;
    let rename = "--- a/f\n+++ b/g\n@@ -1 +1 @@\n-2\n+3\n".into();
    sandbox.apply_patch([create("f", "1"), edit("./f", "1", "2"), rename].concat()).await.unwrap();
    assert_eq!(sh(&sandbox, "ls -A; cat g").await, "g\n3");
}

#[tokio::test]
async fn files_and_folders_can_trade_names() {
    let sandbox = sandbox().await;
    sh(&sandbox, "mkdir -p x/in; touch x/in/f y").await;
    sandbox
        .apply_patch([create("x", "1"), delete("x/in/f"), create("y/f", "2"), delete("y")].concat())
        .await
        .unwrap();
    assert_eq!(sh(&sandbox, "find . -mindepth 1 | sort | xargs; cat x y/f").await, "./x ./y ./y/f\n1\n2");
}

#[tokio::test]
async fn a_late_failure_undoes_everything() {
    let sandbox = sandbox_with_4_mib().await;
    let more = "mkdir z; echo z | tee z/f zz locked; ln -s z zlink; chmod 444 locked; mkdir -m 555 zfixed";
    sh(&sandbox, &format!("{FILES}; {more}")).await;
    let before = sh(&sandbox, STATE).await;
    for (last, code, says) in [
        (edit("zz", "other", "x"), InvalidRequest, "\"zz\": hunk 1"),
        (edit("absent", "a", "b"), NotFound, "absent\": not found"),
        (edit("from", "from", "b"), NotFound, "from\": not found"),
        (edit("locked", "z", "x"), PermissionDenied, "locked"),
        (edit("z", "z", "x"), IsAFolder, "/z\""),
        (create("zz", "x"), AlreadyExists, "zz"),
        (create("z", "x"), IsAFolder, "/z\""),
        (create("zfixed/f", "x"), PermissionDenied, "zfixed"),
        (create("big", &"x".repeat(5 * MIB)), TooLarge, "--disk"),
        ("--- run\n+++ /dev/null\n@@\n-run\n+left\n".into(), InvalidRequest, "no hunk removes"),
        // These show only once the files before them are in place.
        (create("zz/f", "x"), NotAFolder, "zz/f"),
        (create("zzz", "x") + &create("zzz/f", "x"), NotAFolder, "zzz/f"),
        (edit("z/f", "z", "1") + &edit("zlink/f", "z", "2"), InvalidRequest, "two names"),
    ] {
        let result = sandbox.apply_patch([EVERY_KIND, &last].concat()).await;
        assert_fails(result.clone(), code, "patch failed: ");
        assert_fails(result, code, says);
        assert_eq!(sh(&sandbox, STATE).await, before, "{says}");
    }
}

#[tokio::test]
async fn running_out_of_inodes_at_any_step_undoes_everything() {
    let sandbox = sandbox_with_4_mib().await;
    sh(&sandbox, &format!("{FILES}; seq -f /tmp/%g 3000 | xargs touch 2> /dev/null || true")).await;
    let (before, mut failures) = (sh(&sandbox, STATE).await, Vec::new());
    while let Err(error) = sandbox.apply_patch(EVERY_KIND).await {
        assert_eq!(error.code(), TooLarge, "{error}");
        assert_eq!(sh(&sandbox, STATE).await, before, "{error}");
        failures.push(error);
        sandbox.remove(format!("/tmp/{}", failures.len())).await.unwrap();
    }
    // Five drafts, and then two folders.
    assert!(failures.len() >= 7, "{failures:?}");
}

#[tokio::test]
async fn a_dropped_call_still_applies_whole() {
    let sandbox = sandbox().await;
    let patch: String = (0..1000).map(|n| create(&format!("{n}/f"), "x")).collect();
    assert!(pin!(sandbox.apply_patch(patch)).poll(&mut Context::from_waker(Waker::noop())).is_pending());
    sh(&sandbox, "until [ -e 999/f ]; do sleep 0.05; done").await;
    assert_eq!(sh(&sandbox, "cat */f | wc -l").await, "1000");
}

#[tokio::test]
async fn sizes_and_work_are_limited() {
    let sandbox = sandbox().await;
    sh(&sandbox, "yes '' | head -1000001 > long; yes a | head -200000 > same").await;
    for (patch, says) in [
        ("x".repeat(8 * MIB + 1), "8 MiB"),
        ("\n".repeat(500_001), "500000 lines"),
        ((0..1001).map(|n| create(&n.to_string(), "x")).collect(), "1000 files"),
        (edit("long", "", "x"), "1000000 lines"),
        (format!("--- same\n+++ same\n@@\n{}-b\n", " a\n".repeat(100_000)), "too much work"),
        (format!("--- same\n+++ same\n{}-a\n", "@@ b\n".repeat(1000)), "too much work"),
    ] {
        assert_fails(sandbox.apply_patch(patch).await, TooLarge, says);
    }
}

#[tokio::test]
async fn patches_that_are_sent_at_once_all_apply() {
    let (sandbox, mut calls) = (sandbox().await, tokio::task::JoinSet::new());
    sh(&sandbox, "seq 100000 > f").await;
    for n in 1..=8 {
        let (sandbox, patch) = (sandbox.clone(), edit("f", &n.to_string(), "x"));
        calls.spawn(async move { sandbox.apply_patch(patch).await.unwrap() });
    }
    calls.join_all().await;
    assert_eq!(sh(&sandbox, "ls -A; grep -c x f").await, "f\n8");
}

#[tokio::test]
async fn a_copy_in_a_series_is_of_the_file_as_the_commit_before_left_it() {
    let sandbox = sandbox().await;
    let copy = "diff --git a/f b/g\nsimilarity index 100%\ncopy from f\ncopy to g\n";
    for start in ["From 0123abc Mon Sep 17 00:00:00 2001\n", "commit 0123abc\n"] {
        sh(&sandbox, "rm -f g; echo 1 > f").await;
        let (first, second) = ([start, &edit("f", "1", "2"), start].concat(), edit("f", "2", "3"));
        let late = sandbox.apply_patch([&first, &second, copy].concat()).await;
        assert_fails(late, InvalidRequest, "one at a time");
        sandbox.apply_patch([&first, copy, &second].concat()).await.unwrap();
        assert_eq!(sh(&sandbox, "cat f g").await, "3\n2");
    }
}

#[tokio::test]
async fn a_git_section_that_was_cut_off_before_its_hunks_is_refused() {
    let sandbox = sandbox().await;
    sh(&sandbox, "echo 1 > f").await;
    let before = sh(&sandbox, STATE).await;
    for header in [
        "diff --git a/f b/g\nrename from f\nrename to g\nindex 1..2 100644\n--- a/f\n+++ b/g\n",
        "diff --git a/f b/g\ncopy from f\ncopy to g\nindex 1..2 100644\n",
        "diff --git a/f b/f\nold mode 100644\nnew mode 100755\nindex 1..2\n--- a/f\n+++ b/f\n",
    ] {
        assert_fails(sandbox.apply_patch(header).await, InvalidRequest, "no hunk");
    }
    assert_eq!(sh(&sandbox, STATE).await, before);
}
