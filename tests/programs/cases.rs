//! Each folder of `cases/` is a program, and `expected.txt` is what it prints with no sandbox.
//!
//! `stockade run OPTIONS FOLDER < stdin.txt` must print the same. `options.txt` has the options. A case with a
//! `needs.txt` needs those Debian packages, which `scripts/test-release programs` installs before it runs it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::Path;

use crate::support::caller::Caller;
use crate::{finish, support};

const CASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/cases");

/// A test's name is its folder's, with `_` for `-`.
macro_rules! cases {
    (light: $($light:ident)*; heavy: $($heavy:ident)*;) => {
        const LIGHT: &[&str] = &[$(stringify!($light)),*];
        const HEAVY: &[&str] = &[$(stringify!($heavy)),*];
        $(#[test] fn $light() { check(stringify!($light)) })*
        $(#[test] #[ignore = "scripts/test-release programs"] fn $heavy() { check(stringify!($heavy)) })*
    };
}

cases! {
    light:
        asan
        big_array_strict
        chown_errno
        deep_recursion
        etc_files
        git_shared
        java_host_memory
        os_sendfile
        os_splice
        output_order
        setgid_folder
        stdin_file
        xattr
        ;
    heavy:
        chromium
        gdb
        ghostscript
        graphviz
        haskell
        imagemagick_text
        latex
        libreoffice
        maven
        nginx_sendfile
        pascal
        php_extensions
        ;
}

fn check(name: &str) {
    if !Path::new("/etc/debian_version").exists() {
        return support::skip("the expected output is Debian's");
    }
    let folder = Path::new(CASES).join(name.replace('_', "-"));
    let mut command = Caller::new().command("run");
    command.args(fs::read_to_string(folder.join("options.txt")).unwrap_or_default().split_whitespace());
    if let Ok(input) = File::open(folder.join("stdin.txt")) {
        command.stdin(input);
    }
    let (code, stdout, stderr) = finish(command.arg(&folder));
    assert_eq!(stdout, fs::read_to_string(folder.join("expected.txt")).unwrap(), "exit {code}: {stderr}");
}

#[test]
fn every_folder_is_listed_by_what_it_needs() {
    let found = fs::read_dir(CASES).unwrap().map(Result::unwrap).map(|entry| {
        (entry.file_name().to_str().unwrap().replace('-', "_"), entry.path().join("needs.txt").exists())
    });
    let listed = |names: &'static [&str], needs| names.iter().map(move |name| ((*name).to_owned(), needs));
    assert_eq!(BTreeSet::from_iter(found), listed(LIGHT, false).chain(listed(HEAVY, true)).collect());
}
