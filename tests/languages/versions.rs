//! Several versions of one language.

use stockade::{Policy, Program, Stockade};

use crate::support::{Tree, assert_mentions};

const OWN: [&str; 2] = ["--languages", "own.toml"];
const VERSION: &str = "import platform; print(platform.python_version())";

/// Two more Pythons, which stand in for real ones and only print their versions.
fn three_pythons() -> Tree {
    let tree = Tree::new(&[("a.py", "print('first')"), ("script", "#!/usr/bin/env python3\nprint('first')")]);
    let mut tables = String::new();
    for (label, version) in [("3.90", "3.90.1"), ("3.100", "3.100.2")] {
        for name in ["python3", &format!("python{label}")] {
            tree.program(&format!("{label}/bin/{name}"), format!("#!/bin/sh\necho {version}"));
        }
        tree.write(&format!("{label}/lib/empty"), "");
        tables += &format!("['python@{label}']\nsearch = [{:?}]\n", tree.at(&format!("{label}/bin")));
    }
    tree.write("own.toml", tables);
    tree
}

fn with_own<'a>(args: &[&'a str]) -> Vec<&'a str> {
    [&OWN, args].concat()
}

#[test]
fn a_version_is_chosen_by_its_prefix() {
    let tree = three_pythons();
    let version = |name: &str| tree.stockade().printed("run", &with_own(&["--lang", name, "-c", VERSION]));
    let first = tree.stockade().snippet("python", VERSION);
    for name in ["python", "python@3", &format!("python@{}", first.trim())] {
        assert_eq!(version(name), first);
    }
    for name in ["python@3.90", "PY@3.90", "python3@3.90.1"] {
        assert_eq!(version(name), "3.90.1\n");
    }
    assert_eq!(tree.stockade().printed("exec", &with_own(&["--", "python3.100"])), "3.100.2\n");
    for name in ["python@3.9", "python@3.90.2", "python@"] {
        let message = tree.stockade().refused("language_unavailable", &with_own(&["--lang", name, "-c", ""]));
        assert_mentions(&message, &[name, &format!("The versions are {}, 3.90.1, 3.100.2", first.trim())]);
    }
}

#[tokio::test]
async fn a_long_lived_sandbox_has_every_version() {
    let tree = three_pythons();
    let stockade = Stockade::builder().languages(tree.at("own.toml")).build().await.unwrap();
    let sandbox = stockade.sandbox(&Policy::default()).await.unwrap();
    for (name, expected) in [("python@3.100.2", "3.100.2\n"), ("python@3.90", "3.90.1\n"), ("py", "1\n")] {
        assert_eq!(sandbox.exec(Program::new(name, "print(1)")).await.unwrap().stdout.text(), expected);
    }
    assert_eq!(stockade.language("python@3.90.1").unwrap().name(), "python@3.90");
}

#[test]
fn the_first_python_keeps_its_names() {
    let tree = three_pythons();
    let whole = format!(
        "[second]\naliases = ['python3']\nextensions = ['py']\ncommands = ['python3']\nsearch = [{:?}]\n\
         [[second.toolchain]]\nprogram = ['python3']\nrun = ['{{program}}']",
        tree.at("3.90/bin")
    );
    tree.write("whole.toml", whole);
    tree.write("all.toml", "filesystem.toolchains = ['*']");
    let code = "print('first')";
    for file in ["own.toml", "whole.toml"] {
        for (subcommand, args) in [
            ("run", &["a.py"][..]),
            ("run", &["script"]),
            ("run", &["--lang", "python3", "-c", code]),
            ("exec", &["--", "python3", "-c", code]),
            ("exec", &["--policy", "all.toml", "--", "env", "python3", "-c", code]),
        ] {
            let args = [&["--languages", file], args].concat();
            assert_eq!(tree.stockade().printed(subcommand, &args), "first\n", "{args:?}");
        }
    }
    let second = ["--languages", "whole.toml", "--lang", "second", "a.py"];
    assert_eq!(tree.stockade().printed("run", &second), "3.90.1\n");
}

#[test]
fn the_systems_program_does_not_stand_in_for_a_missing_version() {
    let tree = Tree::new(&[("own.toml", "['python@3.90']\nsearch = ['/no/such/bin']")]);
    let message =
        tree.stockade().refused("language_unavailable", &with_own(&["--lang", "python@3.90", "-c", ""]));
    assert_mentions(&message, &["python@3.90 is not available", "found no python3"]);
}

#[test]
fn a_version_can_differ_in_its_programs_name() {
    let tree = Tree::new(&[("own.toml", "['bash@0']\nprogram = ['cat']")]);
    assert_eq!(tree.stockade().printed("run", &with_own(&["--lang", "sh@0", "-c", "text"])), "text");
}

#[test]
fn the_hosts_version_says_nothing_of_an_images() {
    let args = ["--image", "oci:absent", "--lang", "python@3", "-c", ""];
    let message = Tree::new(&[]).stockade().refused("language_unavailable", &args);
    assert_mentions(&message, &["versions in an image are not known", "Ask for python"]);
}

#[test]
fn a_wrong_version_table_is_refused_with_its_cause() {
    for (table, cause) in [
        ("['python@3.90']", "needs `search` or `program`"),
        ("['python@']\nprogram = ['a']", "@ and the version"),
        ("['pyton@3']\nprogram = ['a']", "no language \"pyton\""),
        ("['python@3']\nprogram = ['/bin/a']", "bare names"),
        ("['python@3']\nprogram = ['a']\ntidy = true", "takes only"),
        ("[other]\nprogram = ['a']", "goes in [[other.toolchain]]"),
    ] {
        let tree = Tree::new(&[("own.toml", table), ("a.py", "")]);
        assert_mentions(
            &tree.stockade().refused("invalid_policy", &with_own(&["a.py"])),
            &["own.toml", cause],
        );
    }
}
