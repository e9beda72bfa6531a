//! `--file`, `--out`, `--ro` and `--rw`.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};

use crate::harness::{Launch, Scene, assert_has};

fn names(scene: &Scene, folder: &str) -> Vec<String> {
    let entries = fs::read_dir(scene.path(folder)).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn files_go_in_by_their_last_name_and_only_new_ones_come_out() {
    let scene = Scene::new();
    scene.write("a.txt", "a").write("data/b.txt", "b").write("here/c.txt", "c");
    let mut command = scene.shell(
        "--file ../a.txt --file ../data/ --file . --out ../out/new",
        "cat a.txt data/b.txt c.txt > all",
    );
    assert_eq!(command.current_dir(scene.path("here")).finish().ok(), "");
    assert_eq!((names(&scene, "out/new"), &*scene.read("out/new/all")), (vec!["all".into()], "abc"));
}

#[test]
fn files_come_out_after_a_failure_or_a_timeout() {
    let scene = Scene::new();
    assert_eq!(scene.shell("--out out", "echo > failed; exit 3").finish().code, 3);
    assert_eq!(scene.shell("--out out --timeout 2s", "echo > late; sleep 20").finish().code, 124);
    assert_eq!(names(&scene, "out"), ["failed", "late"]);
}

#[test]
fn links_do_not_come_out() {
    let scene = Scene::new();
    scene.write("canary", "secret");
    let script = format!("ln -s {} link; echo > file", scene.path("canary").display());
    assert_eq!(scene.shell("--out out", script).finish().ok(), "");
    assert_eq!(names(&scene, "out"), ["file"]);
}

#[test]
fn a_guest_cannot_point_the_out_folder_elsewhere() {
    let scene = Scene::new();
    scene.write("shared/keep", "").write("canary/keep", "");
    let script = "rmdir /shared/out && ln -s ../canary /shared/out && echo > planted";
    scene
        .shell("--rw shared:/shared --out shared/out", script)
        .finish()
        .assert_refused(&["--out", "is a link"]);
    // The link is still there for the next run.
    scene
        .shell("--rw shared:/shared --out shared/out", "echo > planted")
        .finish()
        .assert_refused(&["--out", "is a link"]);
    assert_eq!(names(&scene, "canary"), ["keep"]);
}

#[test]
fn a_failed_copy_keeps_the_result_and_escapes_the_guests_names() {
    let scene = Scene::new();
    let script = r#"echo kept; truncate -s 1G "$(printf 'big\033[2J\nname')""#;
    let plain = scene.shell("--out out", script).finish();
    assert_eq!((plain.code, plain.stdout(), plain.stderr.lines().count()), (125, "kept\n", 1));
    assert_has(&plain.stderr, &[r"big\u{1b}[2J\nname"]);
    let answer = scene.shell("--out out --json", script).finish().json();
    assert_eq!(
        (answer["error"]["code"].as_str(), answer["result"]["stdout"].as_str()),
        (Some("too_large"), Some("kept\n"))
    );
}

#[test]
fn ro_can_be_read_and_not_written() {
    let scene = Scene::new();
    scene.write("data/a", "a");
    let ended = scene.shell("--ro data:/data", "cat /data/a && touch /data/b").finish();
    assert_eq!((ended.code, ended.stdout(), names(&scene, "data")), (1, "a", vec!["a".into()]));
    assert_eq!(scene.command("exec --ro data -- cat").arg(scene.path("data/a")).finish().ok(), "a");
}

#[test]
fn what_is_written_in_rw_belongs_to_the_folders_owner() {
    let scene = Scene::new();
    fs::create_dir(scene.path("project")).unwrap();
    if rustix::process::geteuid().is_root() {
        chown(scene.path("project"), Some(54321), Some(54322)).unwrap();
    }
    assert_eq!(scene.shell("--rw project:/workspace", "mkdir d; echo hi > d/f").finish().ok(), "");
    let owner = |name| fs::metadata(scene.path(name)).map(|found| (found.uid(), found.gid())).unwrap();
    assert_eq!((owner("project/d/f"), &*scene.read("project/d/f")), (owner("project"), "hi\n"));
}
