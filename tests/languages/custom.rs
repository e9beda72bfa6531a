//! Languages that a user defines.

use crate::support::{Tree, assert_mentions};

const PERL: &str = r#"
[perl]
aliases = ["pl"]
extensions = ["pl"]

[[perl.toolchain]]
program = ["no-such-perl"]
run = ["{program}"]

[[perl.toolchain]]
program = ["perl"]
compile = ["{program}", "-c", "{entry}"]
run = ["{program}", "-I{build}", "-MHelper", "{entry}"]
run_env = { GREETING = "hello from {class}" }

[perl.files]
"Helper.pm" = "sub greet { print $ENV{GREETING} } 1;"
"#;

const OPTION: &str = "--languages";

#[test]
fn a_users_language_compiles_and_runs() {
    let windows = format!("\u{feff}{}", PERL.replace('\n', "\r\n"));
    let tree = Tree::new(&[("mës langues.toml", &windows), ("good.pl", "greet();"), ("bad.pl", "if (")]);
    assert_eq!(tree.stockade().printed("run", &[OPTION, "mës langues.toml", "good.pl"]), "hello from good");
    assert_eq!(tree.stockade().json("run", &[OPTION, "mës langues.toml", "bad.pl"])["stage"], "compile");
}

#[test]
fn a_users_language_replaces_a_built_in_one() {
    let own = "[Python]\nextensions = ['py']\n[[Python.toolchain]]\nprogram = ['cat']\nrun = ['{program}', '{entry}']";
    let tree = Tree::new(&[("own.toml", own), ("a.py", "print(1)")]);
    assert_eq!(tree.stockade().printed("run", &[OPTION, "own.toml", "a.py"]), "print(1)");
}

#[test]
fn a_users_language_keeps_what_a_later_built_in_one_also_claims() {
    let own = "[gem]\naliases = ['ruby']\nextensions = ['rb']\n\
               [[gem.toolchain]]\nprogram = ['cat']\nrun = ['cat', '{entry}']";
    let tree = Tree::new(&[("own.toml", own), ("a.rb", "puts 1")]);
    assert_eq!(tree.stockade().printed("run", &[OPTION, "own.toml", "a.rb"]), "puts 1");
    assert_eq!(
        tree.stockade().printed("run", &[OPTION, "own.toml", "--lang", "ruby", "-c", "puts 2"]),
        "puts 2"
    );
}

#[test]
fn a_missing_toolchain_says_what_to_install() {
    let own = "[zed]\nextensions = ['z']\ninstall = 'get zed'\n[[zed.toolchain]]\nprogram = ['no-zed']\nrun = ['x']";
    let tree = Tree::new(&[("own.toml", own), ("a.z", "")]);
    let message = tree.stockade().refused("language_unavailable", &[OPTION, "own.toml", "a.z"]);
    assert_mentions(&message, &["zed is not available", "no-zed", "Fix: get zed"]);
}

#[test]
fn a_wrong_definition_is_refused_with_its_cause() {
    let faults: [(&str, &str, &[&str]); 8] = [
        ("aliases", "alaises", &["line 3", "alaises", "aliases"]),
        ("{entry}", "{entyr}", &["{entyr}", "{entry}"]),
        ("run_env", "env", &["{class} is not a placeholder here"]),
        ("extensions = [\"pl\"]", "extensions = [\".pl\"]", &["without the dot"]),
        ("aliases", "search", &["`search`"]),
        ("[\"perl\"]", "[\"/usr/bin/perl\"]", &["bare names"]),
        ("[\"{program}\"]", "[]", &["`run` needs a command"]),
        ("Helper.pm", "../Helper.pm", &["`files`", "../Helper.pm"]),
    ];
    for (right, wrong, causes) in faults {
        let tree = Tree::new(&[("own.toml", &PERL.replace(right, wrong)), ("a.pl", "")]);
        let message = tree.stockade().refused("invalid_policy", &[OPTION, "own.toml", "a.pl"]);
        assert_mentions(&message, &[&["own.toml"], causes].concat());
    }
}
