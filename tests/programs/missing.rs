//! The command's notes on paths that the host has and the sandbox lacks.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use stockade::Policy;

use crate::{finish, shell, support};

fn notes(options: &[&str], script: &str) -> Vec<String> {
    let (_, _, stderr) = finish(&mut shell(options, script));
    stderr.lines().filter(|line| line.starts_with("stockade: ")).map(str::to_owned).collect()
}

#[test]
fn the_note_names_the_mount_that_helps() {
    let folder = support::public_folder();
    let top = folder.path().to_str().unwrap();
    fs::create_dir(folder.path().join("shown")).unwrap();
    for name in ["data.csv", "my data"] {
        fs::write(folder.path().join(name), "found\n").unwrap();
    }
    symlink("../data.csv", folder.path().join("shown/link")).unwrap();
    let shown = format!("--ro={top}/shown");
    for (options, script, advice) in [
        (&[][..], format!("cat {top}/data.csv"), format!("{top}/data.csv")),
        (&["--json"], format!("cat {top}/data.csv"), format!("{top}/data.csv")),
        (&[], format!("seq 100000; cat {top}/data.csv 2>&1"), format!("{top}/data.csv")),
        (&[], format!("cat '{top}/my data'"), format!("'{top}/my data'")),
        (&[], format!("cat {top}/shown/link"), format!("{top}/shown/link")),
        (&[&*shown], format!("cat {top}/shown/link"), format!("{top}/data.csv")),
    ] {
        let said = notes(options, &script);
        assert!(matches!(&said[..], [note] if note.ends_with(&format!(", add --ro {advice}"))), "{said:?}");
        let (code, stdout, _) =
            finish(&mut shell(&[options, &["--ro", advice.trim_matches('\'')]].concat(), &script));
        assert!(code == 0 && stdout.contains("found"), "{script}: {stdout}");
    }
}

#[test]
fn there_is_no_note_unless_a_mount_would_help() {
    let folder = support::public_folder();
    let top = folder.path().to_str().unwrap();
    for script in [
        format!("cat {top}/absent"),
        format!("ls {top}; true"),
        format!("echo {top} >&2; false"),
        "echo cannot use /usr/bin/env, / or /proc/1/root >&2; false".into(),
    ] {
        assert_eq!(notes(&[], &script), [""; 0], "{script}");
    }
}

#[test]
fn the_notes_are_few_and_escaped() {
    let folder = support::public_folder();
    let top = folder.path().to_str().unwrap();
    (0..40).for_each(|number| fs::write(folder.path().join(format!("\x1bc{number}")), "").unwrap());
    let said = notes(
        &[],
        &format!(r"for n in $(seq 0 39); do printf 'cannot open {top}/\033c%s\n' $n; done; false"),
    );
    assert!(said.len() == 3 && !said.concat().contains('\x1b'), "{said:?}");
}

#[test]
fn the_note_on_a_linked_worktree_names_its_repository() {
    let folder = support::public_folder();
    let set_up = "git init -q main && cd main && git -c user.name=a -c user.email=a@example.com commit -q \
        --allow-empty -m first && git worktree add -q ../linked";
    assert_eq!(finish(Command::new("sh").args(["-c", set_up]).current_dir(&folder)).0, 0);
    let top = folder.path().to_str().unwrap();
    let (worktree, repository) = (format!("--rw={top}/linked:/workspace"), format!("{top}/main/.git"));
    let script = "git log --format=%s && git status --short";
    let said = notes(&[&worktree], script);
    assert!(matches!(&said[..], [note] if note.contains(&format!("Add --ro {repository}, "))), "{said:?}");
    assert_eq!(
        finish(&mut shell(&[&worktree, "--ro", &repository], script)),
        (0, "first\n".into(), "".into())
    );
}

#[tokio::test]
async fn a_result_does_not_tell_whether_the_host_has_a_path() {
    let folder = support::public_folder();
    let command = stockade::Command::new("ls").arg(folder.path());
    let out = support::stockade().await.run(&Policy::default(), command).await.unwrap();
    assert!(!out.success() && out.notes.is_empty(), "{out:?}");
    let (_, json, _) = finish(&mut shell(&["--json"], &format!("ls {:?}", folder.path())));
    assert!(json.contains(r#""notes":[]"#), "{json}");
}

#[test]
fn a_rename_from_tmp_to_the_workspace_is_exdev_and_mv_works() {
    let script =
        r#"touch /tmp/a; perl -e 'rename "/tmp/a", "a" or print $!{EXDEV} ? "EXDEV " : $!'; mv /tmp/a b; ls"#;
    assert_eq!(finish(&mut shell(&[], script)).1, "EXDEV b\n");
}
