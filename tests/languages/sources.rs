//! How a file or a folder becomes a program.

use stockade::{ErrorCode, Program};

use crate::support::{Tree, assert_mentions, manifest, printed, try_run};

async fn refusal(program: Program, code: ErrorCode) -> String {
    let error = try_run(program).await.unwrap_err();
    assert_eq!(error.code(), code, "{error}");
    error.to_string()
}

#[tokio::test]
async fn a_file_is_copied_without_its_neighbours() {
    let tree = Tree::new(&[("job.sh", "ls -A"), ("secret.txt", "canary")]);
    assert_eq!(printed(Program::load(tree.at("job.sh")).unwrap()).await, "job.sh\n");
}

#[tokio::test]
async fn the_entry_is_the_one_main_that_is_source_code() {
    let tree = Tree::new(&[("MAIN.SH", "cat main.txt"), ("main.txt", "data")]);
    assert_eq!(printed(Program::load(tree.at("")).unwrap()).await, "data");
}

#[tokio::test]
async fn several_entries_need_a_language() {
    let tree = Tree::new(&[("main.py", "print('python')"), ("main.sh", "echo bash")]);
    let program = Program::load(tree.at("")).unwrap();
    assert_mentions(
        &refusal(program.clone(), ErrorCode::InvalidRequest).await,
        &["main.py", "main.sh", "--lang"],
    );
    assert_eq!(printed(program.language("SH")).await, "bash\n");
}

#[test]
fn a_path_with_no_program_is_refused() {
    let tree = Tree::new(&[("app.py", "")]);
    assert_mentions(&Program::load(tree.at("")).unwrap_err().to_string(), &["main.*"]);
    assert_eq!(Program::load(tree.at("gone.py")).unwrap_err().code(), ErrorCode::NotFound);
    assert_mentions(&Program::load("/dev/null").unwrap_err().to_string(), &["not a regular file"]);
}

#[tokio::test]
async fn a_shebang_names_the_language() {
    let tree = Tree::new(&[
        ("env", "#!/usr/bin/env -S A=b/c python3.12 -u\r\nprint(6 * 7)"),
        ("plain", "\u{feff}#!/bin/sh\necho $((6 * 7))"),
        ("none.txt", "42"),
    ]);
    for name in ["env", "plain"] {
        assert_eq!(printed(Program::load(tree.at(name)).unwrap()).await, "42\n");
    }
    let message = refusal(Program::load(tree.at("none.txt")).unwrap(), ErrorCode::LanguageUnavailable).await;
    assert_mentions(&message, &["none.txt", "--lang", "python"]);
}

#[tokio::test]
async fn a_named_language_overrides_the_extension() {
    if !crate::skip::has_language("ts") {
        return;
    }
    let tree = Tree::new(&[("answer.txt", "const n: number = 42; console.log(n);")]);
    assert_eq!(printed(Program::load(tree.at("answer.txt")).unwrap().language("ts")).await, "42\n");
}

#[tokio::test]
async fn a_misspelled_language_gets_the_nearest() {
    let message = refusal(Program::new("pyhton", ""), ErrorCode::LanguageUnavailable).await;
    assert_mentions(&message, &["\"pyhton\"", "Did you mean \"python\""]);
}

#[tokio::test]
async fn names_outside_the_program_are_refused() {
    for (entry, other) in
        [("a.sh", "../b"), ("a.sh", "/tmp/b"), ("a.sh", ""), ("../a.sh", "b"), ("c.sh", "b")]
    {
        let program = Program::from_files("bash", entry, manifest(&[("a.sh", "true"), (other, "")]));
        refusal(program, ErrorCode::InvalidRequest).await;
    }
}

#[tokio::test]
async fn a_windows_script_stays_executable_and_other_carriage_returns_stay() {
    let tree = Tree::new(&[("main.sh", "./helper.sh\nprintf 'a\r\nb'")]);
    tree.program("helper.sh", "#!/bin/bash\r\necho helper\r\n");
    assert_eq!(printed(Program::load(tree.at("")).unwrap()).await, "helper\na\r\nb");
}

#[tokio::test]
async fn a_link_among_the_sources_is_not_read_on_the_host() {
    let tree = Tree::new(&[("canary", "canary\r\n"), ("job/main.sh", "cat lib.sh || echo dangling")]);
    tree.link("job/lib.sh", tree.at("canary"));
    assert_eq!(printed(Program::load(tree.at("job")).unwrap()).await, "dangling\n");
}

#[test]
fn a_link_that_a_guest_could_have_left_is_not_run() {
    let tree = Tree::new(&[("canary.sh", "echo canary\r\n")]);
    tree.link("shared/job.sh", tree.at("canary.sh"));
    assert_eq!(tree.stockade().printed("run", &["shared/job.sh"]), "canary\n");
    let message = tree.stockade().refused("permission_denied", &["--rw", "shared:/shared", "shared/job.sh"]);
    assert_mentions(&message, &["job.sh", "link"]);
}

#[tokio::test]
async fn python_runs_as_a_file() {
    let code = "def fail():\n    raise ValueError(__name__)\n\nfail()\n";
    let out = try_run(Program::new("python", code)).await.unwrap();
    let stderr = out.stderr.text();
    assert_mentions(
        &stderr,
        &["main.py\", line 2, in fail", "raise ValueError(__name__)", "ValueError: __main__"],
    );
    assert_eq!((out.exit_code, stderr.matches("  File ").count()), (1, 2));
}

#[test]
fn a_run_leaves_no_build_products() {
    let tree = Tree::new(&[
        ("py/main.py", "import lib"),
        ("py/lib.py", "open('py.txt', 'w')"),
        ("c/main.c", "#include <stdio.h>\nint main(void) { return !fopen(\"c.txt\", \"w\"); }"),
    ]);
    for folder in ["py", "c"] {
        tree.stockade().printed("run", &["--out", "out", folder]);
    }
    let mut left: Vec<_> =
        tree.at("out").read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect();
    left.sort();
    assert_eq!(left, ["c.txt", "py.txt"]);
}

#[tokio::test]
async fn another_language_gets_the_list_and_no_guess() {
    let message = refusal(Program::new("cobol", ""), ErrorCode::LanguageUnavailable).await;
    assert!(message.starts_with("there is no language \"cobol\". The languages are python"), "{message}");
    assert_mentions(&message, &["Command", "Builder::languages"]);
    let message = Tree::new(&[]).stockade().refused("language_unavailable", &["--lang", "cobol", "-c", ""]);
    assert_mentions(&message, &["with stockade exec", "with --languages FILE"]);
}

#[tokio::test]
async fn a_main_of_a_later_language_does_not_make_the_entry_ambiguous() {
    let tree = Tree::new(&[("main.sh", "cat main.sql"), ("main.sql", "select 1;")]);
    assert_eq!(printed(Program::load(tree.at("")).unwrap()).await, "select 1;");
}

fn utf16(text: &str, bytes_of: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(bytes_of).collect()
}

#[tokio::test]
async fn sources_in_utf16_run() {
    let tree = Tree::new(&[]);
    tree.write("py/main.py", utf16("import lib\r\nprint(lib.WORD)\r\n", u16::to_le_bytes));
    tree.write("py/lib.py", utf16("WORD = 'é😀'", u16::to_be_bytes));
    tree.write("script", utf16("#!/bin/sh\r\necho é😀\r\n", u16::to_le_bytes));
    let c =
        Program::new("c", utf16("#include <stdio.h>\nint main(void) { puts(\"é😀\"); }", u16::to_le_bytes));
    let java = "public class A { public static void main(String[] a) { System.out.println(\"é😀\"); } }";
    let java = crate::skip::has_language("java").then(|| Program::new("java", utf16(java, u16::to_be_bytes)));
    let loaded = ["py", "script"].map(|name| Program::load(tree.at(name)).unwrap());
    for program in loaded.into_iter().chain([c]).chain(java) {
        assert_eq!(printed(program).await, "é😀\n");
    }
}

#[tokio::test]
async fn damaged_utf16_is_named() {
    for code in [&b"\xFF\xFEa\0b"[..], b"\xFF\xFE\0\xD8a\0"] {
        assert_mentions(
            &refusal(Program::new("python", code), ErrorCode::InvalidRequest).await,
            &["main.py", "UTF-16"],
        );
    }
}
