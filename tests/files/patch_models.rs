//! Patches as language models write them: amid prose, in an envelope, and with characters missing.

use stockade::ChangeKind::{Created, Deleted, Modified, Renamed};
use stockade::ErrorCode::{AlreadyExists, InvalidRequest, NotFound};

use crate::*;

const FUNCTIONS: &str = "def f():\n    return 1\n\ndef g():\n    return 1\n\ndef gg():\n    return 1\n";
const CLASSES: &str = "class A:\n  def f():\n    x\nclass B:\n  def e():\n    x\n  def f():\n    x\n";

fn diff(hunks: &str) -> String {
    format!("--- a/f\n+++ b/f\n{hunks}")
}

fn fenced(hunks: &str) -> String {
    format!("Here it is:\n\n```diff\n{}```\n", diff(hunks))
}

fn envelope(sections: &str) -> String {
    format!("*** Begin Patch\n{sections}*** End Patch\n")
}

fn update(hunks: &str) -> String {
    envelope(&format!("*** Update File: f\n{hunks}"))
}

async fn text(sandbox: &Sandbox, path: &str) -> String {
    String::from_utf8(sandbox.read_file(path).await.unwrap()).unwrap()
}

async fn assert_applies(sandbox: &Sandbox, old: &str, patch: &str, new: &str) {
    sandbox.write_file("f", old).await.unwrap();
    sandbox.apply_patch(patch).await.expect(patch);
    assert_eq!(text(sandbox, "f").await, new, "{patch}");
}

async fn assert_refused(sandbox: &Sandbox, old: &str, patch: &str, says: &str) {
    sandbox.write_file("f", old).await.unwrap();
    let result = sandbox.apply_patch(patch).await;
    assert!(result.is_err(), "{patch}");
    assert_fails(result, InvalidRequest, says);
    assert_eq!(text(sandbox, "f").await, old, "{patch}");
}

#[tokio::test]
async fn prose_after_a_diff_is_left_out() {
    let sandbox = sandbox().await;
    for header in ["@@ -1 +1 @@", "@@ -1,3 +1,3 @@", "@@"] {
        let hunk = format!("{header}\n-a\n+A\n");
        for prose in [
            "\nThis renames it.\n",
            "\nI have renamed `a`, which\nwas too small\n",
            "\n- Renamed `a`\n- **Kept** the rest\n",
            "\nChanges:\n+ one more capital\n- one less\n  small letter\n",
            "\n---\n\n## Summary\n\nRun this:\n```sh\nmake\n```\n",
        ] {
            for old in ["a\n", "a\n\nb\n"] {
                let new = old.replace('a', "A");
                for patch in [diff(&hunk), fenced(&hunk), format!("git apply <<'EOF'\n{}EOF\n", diff(&hunk))]
                {
                    assert_applies(&sandbox, old, &(patch + prose), &new).await;
                }
            }
        }
    }
    assert_applies(&sandbox, "a\nb\n", &diff("@@ -1 +1 @@\n-a\n+A\n\n+ Adds a capital\n"), "A\nb\n").await;
    assert_applies(&sandbox, "a\n", &(fenced("@@\n-a\n+A\n") + "- one\n+ two\n"), "A\n").await;
    let unended = diff("@@ -1 +1 @@\n-a\n\\ No newline\n+A\n\\ No newline\n\n+ Adds a capital\n");
    assert_applies(&sandbox, "a", &unended, "A").await;
}

#[tokio::test]
async fn prose_between_diffs_is_left_out() {
    let sandbox = sandbox().await;
    for (first, second) in
        [("@@ -1 +1 @@\n-a\n+A\n", "@@ -3 +3 @@\n-b\n+B\n"), ("@@\n-a\n+A\n", "@@\n-b\n+B\n")]
    {
        for prose in ["\nAnd then:\n", "\n- and then\n", "\nNext:\n+ a capital\n\n"] {
            for form in [diff, fenced] {
                assert_applies(
                    &sandbox,
                    "a\n\nb\n",
                    &[&form(first), prose, &form(second)].concat(),
                    "A\n\nB\n",
                )
                .await;
            }
        }
    }
}

#[tokio::test]
async fn a_line_that_could_be_prose_or_a_change_is_refused() {
    let sandbox = sandbox().await;
    let (doubt, unsigned) = ("could be a change or text", "does not start with");
    for (old, patch, says) in [
        ("a\n\nb\n", diff("@@ -1 +1 @@\n-a\n+A\n\n+ Adds a capital\n"), doubt),
        ("a\n\nb\n", diff("@@ -1 +1 @@\n-a\n+A\n\n+1 capital\n"), doubt),
        ("a\n\nb\n", diff("@@ -1 +1 @@\n-a\n+A\n\n+1 capital\n\nThat is all.\n"), doubt),
        ("a\n\nb\n", diff("@@ -1 +1 @@\n-a\n+A\n\n+1 capital\n") + &diff("@@\n-b\n+B\n"), doubt),
        ("a\nb\n", diff("@@ -1 +1 @@\n-a\n+A\n\n+1 capital\n"), doubt),
        ("a\nb\n", diff("@@ -1 +1 @@\n-a\n+A\n+ Adds a capital\n"), doubt),
        ("a\n\nb\n", diff("@@\n-a\n+A\n\n+ Adds a capital\n"), doubt),
        ("a\n\n b\n", diff("@@\n-a\n+A\n\n- b\n\nThat is all.\n"), doubt),
        ("", "--- /dev/null\n+++ g\n@@ -0,0 +1 @@\n+a\n\n+1 file\n".into(), doubt),
        ("a\nb\n", diff("@@\n-a\n+A\n\n+1 capital\n"), "does not match"),
        ("a\n", diff("@@\n-a\n+A\n\nlost = plus\n"), unsigned),
        ("a\n\nb\n", format!("```diff\n{}", diff("@@ -1 +1 @@\n-a\n+A\n\n+1 capital\n")), doubt),
        ("a\n\nb\n", format!("No <<EOF\nhere:\n{}", diff("@@ -1 +1 @@\n-a\n+A\n\n+1 capital\n")), doubt),
        ("a\n", diff("@@\n-a\n+# Title\n\nIt lost its plus.\n"), unsigned),
        ("a\n\nb\n", diff("@@\n-a\n+One sentence.\n\nIt lost its plus.\n"), unsigned),
        ("a\n\nb\n", diff("@@ -1 +1,3 @@\n-a\n+A\n\nIt lost its plus.\n"), unsigned),
        ("a\n\nb\n", fenced("@@\n-a\n+A\n\nIt lost its plus.\n"), unsigned),
        ("a\n", diff("@@\n-a\n+A\n```\ncode\n```\n"), unsigned),
        ("a\n```\nb\n", fenced("@@\n-a\n+A\n```\n-b\n+B\n"), "\"-b\", looks like a change"),
        ("a\nb\n", diff("@@\n-a\n+A\n\nAnd in g:\n@@\n-b\n+B\n"), "no file header"),
    ] {
        assert_refused(&sandbox, old, &patch, says).await;
    }
}

#[tokio::test]
async fn changes_that_look_like_prose_apply() {
    let sandbox = sandbox().await;
    for (old, patch, new) in [
        ("a\n\n b\n", diff("@@ -1,3 +1,3 @@\n-a\n+A\n\n- b\n+ B\n"), "A\n\n B\n"),
        ("a\n\n b\n", fenced("@@\n-a\n+A\n\n- b\n+ B\n"), "A\n\n B\n"),
        ("a\n\nb\n", fenced("@@ -1 +1 @@\n-a\n+A\n\n+c\n"), "A\n\nc\nb\n"),
        ("a\n\nb\n", diff("@@ -1 +1 @@\n-a\n+A\n\n+c\n b\n"), "A\n\nc\nb\n"),
        ("a\n", diff("@@ -1 +1 @@\n a\n+ b\n"), "a\n b\n"),
        ("a\n\n * b\n", diff("@@\n-a\n+A\n\n+ * c\n"), "A\n\n * c\n * b\n"),
        ("a\n\nList:\n- b\n", diff("@@\n-a\n+A\n\nList:\n-- b\n+- B\n"), "A\n\nList:\n- B\n"),
    ] {
        assert_applies(&sandbox, old, &patch, new).await;
    }
}

#[tokio::test]
async fn a_missing_final_newline_and_a_byte_order_mark_are_kept() {
    let sandbox = sandbox().await;
    for (old, hunks, new) in [
        ("a\nb", "@@ -1,2 +1,2 @@\n a\n-b\n+B\n", "a\nB"),
        ("a\r\nb", "@@\n a\n-b\n+B\n+C\n", "a\r\nB\r\nC"),
        ("a", "@@\n-a\n+a\n+\n", "a\n"),
        ("\u{feff}a\nb\n", "@@ -1,2 +1,2 @@\n a\n-b\n+B\n", "\u{feff}a\nB\n"),
        ("\u{feff}a\r\nb", "@@\n-a\n+A\n", "\u{feff}A\r\nb"),
        ("\u{feff}a\n", "@@\n+first\n a\n", "\u{feff}first\na\n"),
        ("\u{feff}a\n", "@@\n-a\n+\u{feff}A\n", "\u{feff}A\n"),
        ("\u{feff}a\n", "@@\n-\u{feff}a\n+a\n", "a\n"),
    ] {
        for form in [diff, update] {
            assert_applies(&sandbox, old, &form(hunks), new).await;
        }
    }
    sandbox.write_file("f", "\u{feff}a\n").await.unwrap();
    sandbox.apply_patch("--- f\n+++ /dev/null\n@@ -1 +0,0 @@\n-a\n").await.unwrap();
    assert_eq!(sh(&sandbox, "ls -A").await, "");
}

#[tokio::test]
async fn lines_that_lost_their_sign_apply_where_the_file_confirms_it() {
    let sandbox = sandbox().await;
    let old = "def f():\n    a\n    b\n\nend\n";
    for (hunks, new) in [
        ("@@ -1,3 +1,3 @@\ndef f():\n-    a\n+    A\n    b\n", old.replace('a', "A")),
        ("@@\ndef f():\n     a\n-    b\n+    B\n\nend\n", old.replace('b', "B")),
        ("@@\n    a\n+    c\n    b\n", old.replace("a\n", "a\n    c\n")),
        ("@@\n     a\n+    c\n\n+    d\n     b\n", old.replace("a\n", "a\n    c\n\n    d\n")),
        ("@@\n-end\n+END\n \n", old.replace("end", "END")),
    ] {
        for form in [diff, fenced, update] {
            assert_applies(&sandbox, old, &form(hunks), &new).await;
        }
    }
    for (old, hunks, says) in [
        (old, "@@\ndef f():\n+    c\nlost its plus\n    a\n", "\"lost its plus\", does not start with"),
        (old, "@@\ndef f():\n    a\n-    x\n", "expects \"    x\" where line 3"),
        (old, "@@\n    a\n+   c\n", "one space short"),
        ("a\nb\n+c\n", "@@\n-a\n+A\nb\n+c\n", "could be context"),
        ("+c\nb\na\n", "@@\n+c\nb\n-a\n+A\n", "could be context"),
        (" a\nb\n a\nb\n", "@@\n a\n-b\n+B\n", "at line 1 and at line 3"),
    ] {
        for form in [diff, update] {
            assert_refused(&sandbox, old, &form(hunks), says).await;
        }
    }
}

#[tokio::test]
async fn a_new_files_blank_lines_need_no_plus() {
    let sandbox = sandbox().await;
    let lines = "+a\n\n \n+b\n";
    for patch in [
        format!("--- /dev/null\n+++ b/g\n@@ -0,0 +1,4 @@\n{lines}\n+ Adds a file\n"),
        format!("--- /dev/null\n+++ b/g\n@@ -0,0 +1,5 @@\n{lines}\n"),
        format!("--- /dev/null\n+++ b/g\n@@\n{lines}\nThat is the file.\n"),
        format!("--- a/g\n+++ b/g\n@@ -0,0 +1,4 @@\n{lines}"),
        envelope(&format!("*** Add File: g\n{lines}\n")),
    ] {
        sandbox.apply_patch(&patch).await.expect(&patch);
        assert_eq!(text(&sandbox, "g").await, "a\n\n\nb\n", "{patch}");
        sandbox.remove("g").await.unwrap();
    }
    for patch in ["--- /dev/null\n+++ g\n@@\n+a\nb\n+c\n".into(), envelope("*** Add File: g\n+a\nb\n")] {
        assert_refused(&sandbox, "", &patch, "\"b\", is in a new file, but does not start with +").await;
    }
}

#[tokio::test]
async fn an_anchor_chooses_between_places() {
    let sandbox = sandbox().await;
    let braces = "fn f(\n  a,\n) {\n  x\n}\npub fn g() {\n  x\n}\n";
    for (old, header, line) in [
        (FUNCTIONS, "@@ def f():", 1),
        (FUNCTIONS, "@@ def g():", 4),
        (FUNCTIONS, "@@ def g", 4),
        (FUNCTIONS, "@@ def g(): @@", 4),
        (FUNCTIONS, "@@ -40 +40 @@ def g():", 4),
        (CLASSES, "@@ class B:\n@@   def f():", 7),
        (CLASSES, "@@ class A\n@@ def f", 2),
        (braces, "@@ fn f(", 3),
        (braces, "@@ fn g", 6),
        ("[a]\nx\n[b]\nx\n[c]\nx\n", "@@ [b]", 3),
    ] {
        let mut lines: Vec<_> = old.lines().collect();
        let hunk = format!("{header}\n-{}\n+new\n", std::mem::replace(&mut lines[line], "new"));
        for form in [diff, update] {
            assert_applies(&sandbox, old, &form(&hunk), &(lines.join("\n") + "\n")).await;
        }
    }
    assert_applies(&sandbox, "a\nb\n", &update("@@ gone\n-b\n+B\n"), "a\nB\n").await;
    assert_applies(&sandbox, "a\nb\n", &update("@@ a\n+c\n"), "a\nc\nb\n").await;
    for (old, hunks, says) in [
        (FUNCTIONS, "@@ def h():\n-    return 1\n", "at line 2 and at line 5"),
        (CLASSES, "@@ class B:\n-    x\n", "at line 6 and at line 8"),
        (CLASSES, "@@ def f():\n-    x\n", "at line 3 and at line 8"),
        ("f:\n a\n b\ng:\n c\n", "@@ g:\n- a\n", "not below \"g:\" at line 4"),
        (FUNCTIONS, "@@ def g():\n+def h():\n", "Add context"),
    ] {
        for form in [diff, update] {
            assert_refused(&sandbox, old, &form(hunks), says).await;
        }
    }
}

const EVERY_KIND: &str = "\
*** Add File: b/new file\n+one\n+*** End Patch
*** Add File: empty
*** Update File: edit\n@@\n-edit\n+edited

*** Delete File: gone
*** Update File: from\n*** Move to: in/to\n@@\n-from\n+to
*** Update File: /workspace/same\n*** Move to: moved
";
const FILES: &str = "rm -rf ./*; for f in edit gone from same; do echo $f > $f; done";

#[tokio::test]
async fn an_envelope_makes_every_kind_of_change_in_any_wrapper() {
    let (sandbox, plain) = (sandbox().await, envelope(EVERY_KIND));
    for patch in [
        plain.clone(),
        plain.trim_end().into(),
        plain.replace('\n', "\r\n"),
        plain.replace("\n*** End Patch", "\n*** End Patch ***").replace("Update File", "Update file"),
        format!("\u{feff}\n  {plain}\n"),
        plain.lines().flat_map(|line| ["    ", line, "\n"]).collect(),
        format!("apply_patch <<'EOF'\n{plain}EOF\n"),
        format!("I did this:\n```patch\n{plain}```\n\n- one\n+ two\n"),
        plain.replace("\n*** Delete", "*** End Patch\nAnd:\n*** Begin Patch\n*** Delete"),
    ] {
        sh(&sandbox, FILES).await;
        let changes = sandbox.apply_patch(&patch).await.expect(&patch);
        let kinds: Vec<_> = changes.iter().map(|change| change.kind).collect();
        assert_eq!(kinds, [Created, Created, Modified, Deleted, Renamed, Renamed], "{patch}");
        assert_eq!(
            sh(&sandbox, "(grep -r ''; find * -empty) | LC_ALL=C sort").await,
            "b/new file:*** End Patch\nb/new file:one\nedit:edited\nempty\nin/to:to\nmoved:same",
            "{patch}"
        );
    }
}

#[tokio::test]
async fn an_envelopes_hunks_apply() {
    let sandbox = sandbox().await;
    for (old, hunks, new) in [
        ("a\nb\n", " a\n-b\n+B\n", "a\nB\n"),
        ("a\nb\na\n", "@@\n-a\n+A\n*** End of File\n", "a\nb\nA\n"),
        ("a\nb\na\n\n", "@@\n-a\n+A\n*** End of File\n", "a\nb\nA\n\n"),
        ("a\n", "@@\n+b\n*** End of File\n", "a\nb\n"),
        ("a\nb\na\n", "@@\n b\n@@\n-a\n+A\n@@\n", "a\nb\nA\n"),
        ("a\n", "--- a/f\n+++ b/f\n@@\n-a\n+A\n", "A\n"),
        ("a\n", "*** Move to: f\n@@\n-a\n+A\n", "A\n"),
        ("*** End Patch\n```\na\n", "@@\n *** End Patch\n```\n-a\n+A\n", "*** End Patch\n```\nA\n"),
        ("a\r\nb\r\n", "@@\n a\n-b\n+B\n", "a\r\nB\r\n"),
    ] {
        assert_applies(&sandbox, old, &update(hunks), new).await;
    }
    assert_applies(&sandbox, "a\n", &envelope("*** Delete File: f\n*** Add File: f\n\n+b\n"), "\nb\n").await;
    let quoted = envelope("*** Delete File: f\n");
    let mail = format!("From 0123abc Mon Sep 17 00:00:00 2001\n\n{quoted}{}", diff("@@ -1 +1 @@\n-a\n+A\n"));
    assert_applies(&sandbox, "a\n", &mail, "A\n").await;
}

#[tokio::test]
async fn a_faulty_envelope_changes_nothing() {
    let sandbox = sandbox().await;
    sh(&sandbox, &format!("{FILES}; printf 'a\\nb\\n' > f")).await;
    let before = sh(&sandbox, "grep -r '' | sort").await;
    let after_others = |last: &str| envelope(&[EVERY_KIND, last].concat());
    for (patch, code, says) in [
        (format!("*** Begin Patch\n{EVERY_KIND}"), InvalidRequest, "no \"*** End Patch\""),
        (after_others("") + "+more\n", InvalidRequest, "looks like a change"),
        (after_others("*** Update File: f\n@@\n-x\n"), InvalidRequest, "\"f\": hunk 1 (line 20 "),
        (after_others("*** Update File: f\n-a\n*** End of File\n"), InvalidRequest, "line 2 is \"b\""),
        (after_others("*** Update File: f\n@@\n+c\n"), InvalidRequest, "Add context"),
        (after_others("*** Update File: f\n@@\n a\n"), InvalidRequest, "changes nothing"),
        (after_others("*** Update File: f\n-a\n*** Copy File: g\n"), InvalidRequest, "Copy File"),
        (after_others("*** Delete File: f\n*** Move to: g\n"), InvalidRequest, "follows no"),
        (after_others("*** Delete File: f\n--- of\n+++ of\n@@\n-a\n"), InvalidRequest, "does not match"),
        (after_others("*** Add File: ../tmp/g\n+a\n"), InvalidRequest, "\"..\""),
        (after_others("*** Add File: f\n+a\n"), AlreadyExists, "/f"),
        (after_others("*** Update File: f\n*** Move to: edit\n"), AlreadyExists, "/edit"),
        (after_others("*** Delete File: absent\n"), NotFound, "absent"),
    ] {
        assert_fails(sandbox.apply_patch(patch).await, code, says);
        assert_eq!(sh(&sandbox, "grep -r '' | sort").await, before, "{says}");
    }
}
