//! The file calls, in real sandboxes.

mod export;
mod folders;
mod guards;
mod linearizable;
mod parallel;
mod patch_forms;
mod patch_models;
mod patch_tools;
mod patches;
mod planted;
mod read_write;
mod seed;
mod streams;
#[path = "../support/mod.rs"]
mod support;
mod watching;

use std::ffi::OsStr;
use std::fmt::Debug;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use stockade::{Command, ErrorCode, Limits, Policy, Sandbox};

const MIB: usize = 1 << 20;

async fn sandbox() -> Sandbox {
    sandbox_with(Policy::default()).await
}

async fn sandbox_with(policy: Policy) -> Sandbox {
    support::stockade().await.sandbox(&policy).await.unwrap()
}

async fn sandbox_with_4_mib() -> Sandbox {
    sandbox_with(Policy::default().limits(Limits::new().disk(4 << 20))).await
}

/// The output of a script that must succeed.
async fn sh(sandbox: &Sandbox, script: &str) -> String {
    let out = sandbox.exec(Command::shell(format!("set -e; {script}"))).await.unwrap();
    assert_eq!(out.exit_code, 0, "{script}: {}", out.stderr.text());
    out.stdout.text().trim_end().to_owned()
}

#[track_caller]
fn assert_fails<T: Debug>(result: stockade::Result<T>, code: ErrorCode, says: &str) {
    let error = result.expect_err(says);
    assert!(error.to_string().contains(says), "{error:?} should say {says:?}");
    assert_eq!(error.code(), code, "{error}");
}

/// Every name beneath a host folder, sorted.
fn tree(root: &Path) -> Vec<String> {
    let (mut names, mut pending) = (Vec::new(), vec![root.to_owned()]);
    while let Some(folder) = pending.pop() {
        for entry in std::fs::read_dir(folder).unwrap().map(Result::unwrap) {
            names.push(entry.path().strip_prefix(root).unwrap().display().to_string());
            if entry.file_type().unwrap().is_dir() {
                pending.push(entry.path());
            }
        }
    }
    names.sort();
    names
}

fn odd_names() -> Vec<PathBuf> {
    let names: [&[u8]; 10] = [
        b"two words.txt",
        "r\u{e9}sum\u{e9} \u{1f980}".as_bytes(),
        b"-rf",
        b"line\nbreak",
        b"\x1b[31mred",
        b"back\\slash",
        b"not utf-8 \xff\xfe",
        b"...",
        b"..hidden",
        &[b'n'; 255],
    ];
    names.map(|name| OsStr::from_bytes(name).into()).into()
}

/// Bytes with a period that fits no buffer, so a lost or repeated chunk shows.
fn pattern(length: usize) -> Vec<u8> {
    (0..=250).cycle().take(length).collect()
}

fn make_fifo(path: &Path) {
    nix::unistd::mkfifo(path, nix::sys::stat::Mode::S_IRWXU).unwrap();
}
