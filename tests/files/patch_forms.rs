//! The ways in which one change can be written, and those that leave a doubt.

use stockade::ErrorCode::InvalidRequest;

use crate::*;

const HEADER: &str = "--- a/f\n+++ b/f\n";

#[tokio::test]
async fn hunks_apply_where_they_are_beyond_doubt() {
    let sandbox = sandbox().await;
    for (case, old, hunks, new) in [
        ("shifted", "0\n0\na\nb\nc\n", "@@ -1,3 +1,3 @@\n a\n-b\n+B\n c\n", "0\n0\na\nB\nc\n"),
        ("far off", "a\nb\n", "@@ -4000000000,2 +9,2 @@\n a\n-b\n+B\n", "a\nB\n"),
        ("counted short", "a\nb\nc\n", "@@ -1 +1 @@\n a\n-b\n+B\n+C\n c\n", "a\nB\nC\nc\n"),
        ("counted long", "a\nb\nc\nd\n", "@@ -1,9 +1,8 @@\n a\n-b\n+B\n c\n", "a\nB\nc\nd\n"),
        ("no numbers", "a\nb\na\n", "@@ @@\n-b\n+B\n@@\n-a\n+A\n", "a\nB\nA\n"),
        ("the number decides", "a\na\na\n", "@@ -2 +2 @@\n-a\n+A\n", "a\nA\na\n"),
        ("a shift carries on", "0\nb\na\na\n", "@@ -1 +1 @@\n-b\n+B\n@@ -3 +3 @@\n-a\n+A\n", "0\nB\na\nA\n"),
        ("out of order", "a\nb\nc\n", "@@ -3 +3 @@\n-c\n+C\n@@ -1 +1 @@\n-a\n+A\n", "A\nb\nC\n"),
        ("shared context", "a\nb\nc\n", "@@\n-a\n+A\n b\n@@\n b\n-c\n+C\n", "A\nb\nC\n"),
        ("bare blank", "a\n\nb\n\n", "@@ -1,4 +1,4 @@\n a\n\n-b\n+B\n\n", "a\n\nB\n\n"),
        ("bare context", "a\nb\nc\n", "@@ -1 +1 @@\n-a\n+A\nb\n-c\n+C\n", "A\nb\nC\n"),
        ("blanks after", "a\nb\n", "@@ -1 +1 @@\n-a\n+A\n\n\n", "A\nb\n"),
        ("unended patch", "a\nb\n", "@@ -1 +1 @@\n-a\n+A", "A\nb\n"),
        ("fenced", "a\nb\n", "@@ -1,5 +1,5 @@\n-a\n+A\n b\n```\n", "A\nb\n"),
        ("mailed", "a\n", "@@ -1 +1 @@\n-a\n+A\n-- \n2.47.3\n\n", "A\n"),
        ("like a header", "-- a\nb\nc\n", "@@ -1 +1 @@\n--- a\n+++ a\n@@ -3 +3 @@\n-c\n+C\n", "++ a\nb\nC\n"),
        ("gains a newline", "a", "@@ -1 +1 @@\n-a\n\\ No newline at end of file\n+a\n", "a\n"),
        ("loses a newline", "a\n", "@@ -1 +1 @@\n-a\n+a\n\\ No newline at end of file\n", "a"),
        ("note left out", "a\nb", "@@ -1,2 +1,2 @@\n-a\n+A\n b\n", "A\nb"),
        ("after an unended line", "a", "@@ -1 +1,2 @@\n a\n+b\n", "a\nb\n"),
        ("CRLF file", "a\r\n\r\nb\r\n", "@@ -1,3 +1,3 @@\n a\n\n-b\n+B\n", "a\r\n\r\nB\r\n"),
        ("CRLF lines", "a\nb\n", "@@ -1,2 +1,2 @@\n a\r\n-b\r\n+B\r\n", "a\nB\n"),
        ("to CRLF", "a\n", "@@ -1 +1 @@\n-a\n+a\r\n", "a\r\n"),
    ] {
        sandbox.write_file("f", old).await.unwrap();
        sandbox.apply_patch([HEADER, hunks].concat()).await.expect(case);
        assert_eq!(String::from_utf8(sandbox.read_file("f").await.unwrap()).unwrap(), new, "{case}");
    }
}

#[tokio::test]
async fn a_crlf_patch_keeps_the_files_endings() {
    let sandbox = sandbox().await;
    for ending in ["\n", "\r\n"] {
        sandbox.write_file("f", "a\n\nb\n".replace('\n', ending)).await.unwrap();
        sandbox
            .apply_patch(format!("{HEADER}@@ -1,3 +1,3 @@\n a\n\n-b\n+B\n").replace('\n', "\r\n"))
            .await
            .unwrap();
        assert_eq!(sandbox.read_file("f").await.unwrap(), "a\n\nB\n".replace('\n', ending).as_bytes());
    }
}

#[tokio::test]
async fn a_hunk_in_doubt_is_refused_by_name() {
    let (sandbox, old) = (sandbox().await, "a\nb\nc\nb\nd\n");
    sandbox.write_file("f", old).await.unwrap();
    for (hunks, hunk, says) in [
        ("@@ -1 +1 @@\n-a\n+A\n@@ -3,2 +3,1 @@\n c\n-x\n", 2, "expects \"x\" where line 4 is \"b\""),
        ("@@ -1 +1 @@\n-a \n+A\n", 1, "does not match"),
        ("@@ -5,2 +5 @@\n d\n-e\n", 1, "the file ends"),
        ("@@ -1 +1 @@\n-b\n+B\n", 1, "at line 2 and at line 4"),
        ("@@ -1 +1 @@\n-a\n+A\n@@ -1 +1 @@\n-a\n+Z\n", 2, "overlaps hunk 1"),
        ("@@ -1 +1,2 @@\n a\n+A\n@@ -1 +1,2 @@\n a\n+A\n", 2, "overlaps hunk 1"),
        ("@@ -0,0 +1 @@\n+new\n", 1, "not empty"),
        ("@@\n+new\n", 1, "Add context"),
        ("@@ -1 +1 @@\n-a\n+A\nx\n-c\n+C\n", 1, "\"x\", does not start with"),
        ("@@ -1 +1,2 @@\n-a\n+A\nlost its plus\n", 1, "does not start with"),
        ("@@ -1,5 +1,5 @@\n a\n-b\n", 1, "Send it whole"),
        ("@@ -5 +5,3 @@\n d\n+cut in the mid", 1, "Send it whole"),
        ("@@ -1 +1 @@\n-a\n+A\n\\ No newline at end of file\n", 1, "the file goes on"),
        ("@@ -1 +1 @@\n a\n", 1, "changes nothing"),
    ] {
        let result = sandbox.apply_patch(format!("--- f\n+++ f\n{hunks}")).await;
        assert_fails(result.clone(), InvalidRequest, &format!("patch failed: \"f\": hunk {hunk} "));
        assert_fails(result, InvalidRequest, says);
    }
    assert_eq!(sh(&sandbox, "ls -A; cat f").await, format!("f\n{}", old.trim_end()));
}

#[tokio::test]
async fn what_is_no_usable_patch_is_refused() {
    let sandbox = sandbox().await;
    for (patch, says) in [
        ("", "names no file"),
        ("@@\n-a\n+b\n", "unified diff"),
        (HEADER, "no hunk"),
        ("--- /dev/null\n+++ f\nbare content\n", "no hunk"),
        ("diff --git a/f b/f\nnew file mode 100644\n+a\n", "nor in a hunk"),
        ("--- /dev/null\n+++ /dev/null\n@@\n+a\n", "contradicts"),
        ("--- /dev/null\n+++ b/../tmp/f\n@@\n+a\n", "\"..\""),
        ("--- /dev/null\n+++ \"a\\000\"\n@@\n+a\n", "NUL"),
        ("diff --git a/f b/g\nrename from f\n", "lacks"),
        ("diff --git a/f b/f\nnew file mode 120000\n--- /dev/null\n+++ b/f\n@@\n+a\n", "links"),
        ("diff --git a/f b/f\nnew file mode 100644\nBinary files /dev/null and b/f differ\n", "binary"),
        ("diff --git a/f b/f\nindex 1..2\nGIT binary patch\nliteral 1\n", "binary"),
    ] {
        assert_fails(sandbox.apply_patch(patch).await, InvalidRequest, says);
    }
    assert_eq!(sh(&sandbox, "find . /tmp -mindepth 1").await, "");
}

#[tokio::test]
async fn headers_lead_to_the_right_file() {
    for (files, header, changed) in [
        ("f a/f b/f", "--- a/f\n+++ b/f", "f"),
        ("f a/f b/f", "--- a/f\n+++ a/f", "a/f"),
        ("f a/f", "--- f\n+++ f", "f"),
        ("f a/f", "diff --git a/f a/f\n--- a/f\n+++ a/f", "a/f"),
        ("f a/f", "diff --git a/a/f b/a/f\n--- a/a/f\n+++ b/a/f", "a/f"),
        ("f", "diff --git i/f w/f\n--- i/f\n+++ w/f", "f"),
        ("f", "--- /workspace/f\n+++ /workspace/f", "f"),
        ("f", "Some words.\n- a point\n```diff\n--- old/f\n+++ new/f", "f"),
        ("f f.orig", "--- f.orig\t2020-01-01 00:00:00 +0000\n+++ f\t2020-01-01 00:00:01 +0000", "f"),
        ("'x y'", "--- x y  2020-01-01 00:00:00.0 +0000\n+++ x y  2020-01-01 00:00:00.0 +0000", "x y"),
        ("é", "--- \"a/\\303\\251\"\n+++ \"b/\\303\\251\"", "é"),
        ("", "--- /dev/null\n+++ b/new", "new"),
        ("a/f", "--- /dev/null\n+++ a/new", "a/new"),
        ("b/f", "--- /dev/null\n+++ ./b/new", "b/new"),
        ("b/f", "diff --git a/new b/new\n--- /dev/null\n+++ b/new", "new"),
        ("", "--- a/new\n+++ b/new", "new"),
    ] {
        let sandbox = sandbox().await;
        sh(
            &sandbox,
            &format!("for f in {files}; do mkdir -p \"$(dirname \"$f\")\"; echo old > \"$f\"; done"),
        )
        .await;
        let hunk = if changed.ends_with("new") { "@@ -0,0 +1 @@\n+mark" } else { "@@ -1 +1 @@\n-old\n+mark" };
        sandbox.apply_patch(format!("{header}\n{hunk}\n")).await.expect(header);
        assert_eq!(sh(&sandbox, "grep -rl mark").await, changed, "{header}");
    }
}

#[tokio::test]
async fn a_name_in_doubt_is_settled_by_the_other_files_or_refused() {
    let sandbox = sandbox().await;
    sh(&sandbox, "mkdir a b; echo 1 | tee f a/f count").await;
    let create = "--- /dev/null\n+++ b/new\n@@ -0,0 +1 @@\n+x\n";
    for patch in [create, "--- a/f\n+++ /dev/null\n@@ -1 +0,0 @@\n-1\n"] {
        assert_fails(sandbox.apply_patch(patch).await, InvalidRequest, "could also mean");
    }
    for (other, made) in [("--- a/count\n+++ b/count\n", "new"), ("--- count\n+++ count\n", "b/new")] {
        // The first hunk counts the next header as its own.
        let changes = sandbox.apply_patch(format!("{other}@@ -1,2 +1,3 @@\n 1\n+2\n{create}")).await.unwrap();
        assert_eq!(changes[1].path, Path::new(made));
        assert_eq!(sandbox.read_file(made).await.unwrap(), b"x\n");
    }
}
