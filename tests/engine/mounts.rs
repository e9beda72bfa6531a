//! Host folders that a policy names.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use stockade::ErrorCode;
use tempfile::TempDir;

use crate::support::process::{self, Sleeper};
use crate::{assert_prints, policy, run_under, sh, support};

/// A folder that only its owner can enter, with a `file` and an `inner/file` that only they can read.
fn private_folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o700)).unwrap();
    fs::create_dir(folder.path().join("inner")).unwrap();
    for file in ["file", "inner/file"].map(|name| folder.path().join(name)) {
        fs::write(&file, "old\n").unwrap();
        fs::set_permissions(file, Permissions::from_mode(0o600)).unwrap();
    }
    folder
}

fn read(folder: &TempDir, name: &str) -> String {
    fs::read_to_string(folder.path().join(name)).unwrap()
}

pub fn owner(path: impl AsRef<Path>) -> (u32, u32) {
    fs::metadata(path).map(|found| (found.uid(), found.gid())).unwrap()
}

#[tokio::test]
async fn a_read_mount_shows_its_files_and_takes_no_change() {
    let folder = private_folder();
    let line = "cd /data; cat file
        for change in 'tee file' 'touch new' 'rm file' 'chmod 666 file' 'mv file moved' 'mkdir sub'; do
            $change && echo $change
        done; ls";
    let out = run_under(&policy().read_at(&folder, "/data"), sh(line)).await;
    assert_prints(&out, "old\nfile\ninner\n");
    assert_eq!(read(&folder, "file"), "old\n");
}

#[tokio::test]
async fn a_mount_at_its_own_path_shows_nothing_beside_it() {
    let folder = private_folder();
    let policy = policy().read(folder.path().join("inner"));
    assert_prints(&run_under(&policy, sh("ls -A; cat inner/file").cwd(&folder)).await, "inner\nold\n");
}

#[tokio::test]
async fn what_the_guest_writes_belongs_to_the_folder_s_owner() {
    let folder = private_folder();
    // Only root can have a folder of another user's to mount.
    let owners = [owner(&folder)].into_iter().chain(support::is_root().then_some((0x6fff_0002, 0x6fff_0003)));
    for (uid, gid) in owners {
        for name in ["", "file"] {
            std::os::unix::fs::chown(folder.path().join(name), Some(uid), Some(gid)).unwrap();
        }
        let line = format!("stat -c %u:%g .; echo new > file; mkdir {uid}; echo made > {uid}/file");
        assert_prints(&run_under(&policy().write_at(&folder, "/workspace"), sh(line)).await, "1000:1000\n");
        assert_eq!(
            (read(&folder, "file"), read(&folder, &format!("{uid}/file"))),
            ("new\n".into(), "made\n".into())
        );
        for name in ["", "file", &format!("{uid}/file")] {
            assert_eq!(owner(folder.path().join(name)), (uid, gid), "{name}");
        }
    }
}

#[tokio::test]
async fn the_owners_files_can_be_changed_whatever_their_group_and_no_group_gives_access() {
    let folder = private_folder();
    let (uid, gid) = owner(&folder);
    // A plain user can give a file only to a group of their own.
    let own =
        rustix::process::getgroups().unwrap().into_iter().map(|group| group.as_raw()).find(|own| *own != gid);
    let other = if support::is_root() { 0x6fff_0003 } else { own.unwrap_or(gid) };
    for name in ["file", "inner", "inner/file"] {
        std::os::unix::fs::chown(folder.path().join(name), None, Some(other)).unwrap();
    }
    let policy = policy().write_at(&folder, "/workspace");
    let line = format!(
        "echo new > file && touch inner/made && rm -r inner && touch made &&
        for group in 0 65534 {}; do ! chgrp $group made || echo $group; done",
        0x6fff_0003
    );
    assert_prints(&run_under(&policy, sh(line)).await, "");
    assert_eq!((read(&folder, "file"), folder.path().join("inner").exists()), ("new\n".into(), false));
    assert_eq!(["file", "made"].map(|name| owner(folder.path().join(name))), [(uid, other), (uid, gid)]);

    if support::is_root() {
        let file = folder.path().join("file");
        std::os::unix::fs::chown(&file, Some(0x6fff_0002), None).unwrap();
        fs::set_permissions(&file, Permissions::from_mode(0o660)).unwrap();
        assert_prints(&run_under(&policy, sh("! cat file && ! (echo guest > file)")).await, "");
    }
}

#[tokio::test]
async fn nested_mounts_each_keep_their_own_access() {
    let line = "cd /data; for f in file inner/file; do (echo new > $f) || echo $f; done";
    let folder = private_folder();
    let inner = folder.path().join("inner");
    // The order in the policy does not matter.
    let out = run_under(&policy().read_at(&inner, "/data/inner").write_at(&folder, "/data"), sh(line)).await;
    assert_prints(&out, "inner/file\n");
    assert_eq!([read(&folder, "file"), read(&folder, "inner/file")], ["new\n", "old\n"]);

    let (outer, other) = (private_folder(), private_folder());
    let out = run_under(&policy().read_at(&outer, "/data").write_at(&other, "/data/inner"), sh(line)).await;
    assert_prints(&out, "file\n");
    assert_eq!(
        [read(&outer, "file"), read(&outer, "inner/file"), read(&other, "file")],
        ["old\n", "old\n", "new\n"]
    );
}

#[tokio::test]
async fn single_files_mount_inside_the_workspace() {
    let folder = private_folder();
    let policy = policy()
        .write_at(folder.path().join("file"), "/workspace/a b/é")
        .read_at(folder.path().join("inner/file"), "/workspace/in");
    let out = run_under(&policy, sh("cat in >> 'a b/é'; touch 'a b/more'; ! (echo new > in)")).await;
    assert_prints(&out, "");
    assert_eq!([read(&folder, "file"), read(&folder, "inner/file")], ["old\nold\n", "old\n"]);
}

#[tokio::test]
async fn a_mount_that_cannot_be_placed_runs_nothing_and_leaves_no_placeholder() {
    let (folder, other) = (private_folder(), private_folder());
    std::os::unix::fs::symlink("inner", folder.path().join("link")).unwrap();
    let (stockade, policy) = (support::stockade().await, policy().write_at(&folder, "/data"));
    for (policy, why) in [
        (policy.clone().read_at(&other, "/data/absent"), "lacks it"),
        (policy.clone().read_at(&other, "/data/link"), "link"),
        (policy.clone().read_at(&other, "/data/file"), "a file mounts only on a file"),
        (policy.read_at(other.path().join("absent"), "/other"), "does not exist"),
    ] {
        let error = stockade.run(&policy, sh("touch /data/ran")).await.unwrap_err();
        assert_eq!(error.code(), ErrorCode::InvalidPolicy, "{error}");
        assert!(error.to_string().contains(why), "{error}");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 3);
    }
}

#[tokio::test]
async fn under_root_each_sandbox_has_a_host_uid_of_its_own() {
    let (stockade, sleeper) = (support::stockade().await, Sleeper::new());
    let mut children = Vec::new();
    for stockade in [stockade.clone(), stockade, support::stockade().await] {
        children
            .push(stockade.sandbox(&policy()).await.unwrap().spawn(sh(sleeper.to_string())).await.unwrap());
    }
    sleeper.until_there_are(3).await;
    let ids = |pid| process::status(pid, "Uid").unwrap();
    let found: std::collections::HashSet<_> = sleeper.pids().into_iter().map(ids).collect();
    let expected = if support::is_root() { (3, false) } else { (1, true) };
    assert_eq!((found.len(), found.contains(&ids(std::process::id()))), expected, "{found:?}");
}

#[tokio::test]
async fn a_nested_read_mount_cannot_be_renamed_away() {
    let folder = private_folder();
    fs::create_dir_all(folder.path().join("a/b/hooks")).unwrap();
    let policy =
        policy().write_at(&folder, "/data").read_at(folder.path().join("a/b/hooks"), "/data/a/b/hooks");
    let line = "cd /data; for folder in a/b/hooks a/b a; do perl -e 'rename shift, q(moved) or print qq(held\\n)' $folder; done
        mkdir -p a/b/hooks; touch a/b/hooks/planted; echo new > a/b/beside";
    assert_prints(&run_under(&policy, sh(line)).await, "held\nheld\nheld\n");
    assert!(!folder.path().join("a/b/hooks/planted").exists());
    assert_eq!(read(&folder, "a/b/beside"), "new\n");
}

#[tokio::test]
async fn a_link_swapped_in_during_set_up_redirects_no_mount() {
    use std::sync::atomic::{AtomicBool, Ordering};

    use rustix::fs::{CWD, RenameFlags, renameat_with};

    let (folder, canary, stockade) = (private_folder(), private_folder(), support::stockade().await);
    fs::write(canary.path().join("file"), "secret\n").unwrap();
    let (inner, link) = (folder.path().join("inner"), folder.path().join("link"));
    std::os::unix::fs::symlink(&canary, &link).unwrap();
    // The swapped name is the source of one mount, and the place of another.
    let policy =
        policy().write_at(&folder, "/data").read_at(&inner, "/source").read_at("/usr", "/data/inner");
    let done = std::sync::Arc::new(AtomicBool::new(false));
    let swapper = std::thread::spawn({
        let (done, start) = (done.clone(), std::time::Instant::now());
        move || {
            while !done.load(Ordering::Relaxed) && start.elapsed() < support::WAIT_TIMEOUT {
                // Older kernels refuse while a sandbox has a mount there.
                let _ = renameat_with(CWD, &inner, CWD, &link, RenameFlags::EXCHANGE);
                std::thread::sleep(std::time::Duration::from_micros(200));
            }
        }
    });
    let (mut ran, mut refused) = (0, 0);
    while (ran < 10 || refused < 10) && !swapper.is_finished() {
        match stockade.run(&policy, sh("cat /source/file")).await {
            Ok(out) => {
                assert_prints(&out, "old\n");
                ran += 1;
            }
            Err(_) => refused += 1,
        }
    }
    done.store(true, Ordering::Relaxed);
    swapper.join().unwrap();
    assert!(ran > 0 && refused > 0, "the race was one-sided: {ran} ran and {refused} were refused");
    assert_eq!(fs::read_dir(&canary).unwrap().count(), 2);
}
