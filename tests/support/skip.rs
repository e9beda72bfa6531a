//! Tests that this host cannot run. Each says why, and in CI that is a failure.

// Each test binary uses only a part.
#![allow(dead_code)]

use std::env;
use std::fs::File;
use std::io::Write;
use std::path::Path;

/// Says why the calling test cannot run, and adds it to the list that `scripts/test` ends with.
pub fn skip(reason: &str) {
    assert!(env::var("CI").as_deref() != Ok("true"), "cannot run here: {reason}");
    let test = format!("{} {}", env!("CARGO_CRATE_NAME"), std::thread::current().name().unwrap_or_default());
    // The test harness would swallow `eprintln!`.
    let _ = writeln!(std::io::stderr(), "SKIPPED {test}: {reason}");
    if let Some(list) = env::var_os("STOCKADE_TEST_SKIPS") {
        // One write, because tests append at the same time.
        let line = format!("{test}\t{reason}\n");
        File::options().append(true).open(list).unwrap().write_all(line.as_bytes()).unwrap();
    }
}

/// False, after a [`skip`], unless `program` is on the `PATH`.
pub fn has_program(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    let is_found = env::split_paths(&path).any(|folder| folder.join(program).is_file());
    or_skip(is_found, &format!("{program} is not installed"))
}

/// False, after a [`skip`], unless `scripts/install-toolchains` has filled its folder of this name.
pub fn has_toolchain(name: &str) -> bool {
    let is_found = env::var_os("STOCKADE_TOOLCHAINS")
        .is_some_and(|cache| Path::new(&cache).join(format!("{name}.installed")).exists());
    or_skip(is_found, &format!("scripts/install-toolchains has not provided {name}"))
}

/// False, after a [`skip`], if the host lacks a language, given by its name or its files' extension.
///
/// It does not ask the crate, so that a fault in toolchain discovery fails a test and does not skip it.
pub fn has_language(language: &str) -> bool {
    match language {
        "cpp" => has_program("c++"),
        "csharp" | "cs" => has_toolchain("dotnet"),
        "fortran" => has_program("gfortran"),
        "go" | "php" | "ruby" => has_program(language),
        "haskell" => has_program("ghc"),
        "java" => has_program("javac"),
        "javascript" | "js" => has_program("node"),
        "kotlin" => has_toolchain("kotlin"),
        "lua" => has_program("lua5.4"),
        "pascal" => has_program("fpc"),
        "r" => has_program("Rscript"),
        "sql" => has_program("sqlite3"),
        "typescript" | "ts" => has_program("node") && has_toolchain("esbuild"),
        _ => true,
    }
}

fn or_skip(can_run: bool, reason: &str) -> bool {
    if !can_run {
        skip(reason);
    }
    can_run
}
