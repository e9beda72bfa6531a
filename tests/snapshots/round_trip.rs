//! What goes into a snapshot comes out of it.

use crate::*;

#[tokio::test]
async fn an_odd_tree_survives_and_the_original_is_unchanged() {
    let rig = Rig::new().await;
    let sandbox = rig.sandbox().await;
    python(&sandbox, ODD_TREE).await;
    let before = python(&sandbox, DESCRIBE).await;
    // Saves at once must not see the modes that each other unlocks.
    let (first, second) = tokio::join!(rig.snapshots.save(&sandbox), rig.snapshots.save(&sandbox));
    assert_same(&python(&sandbox, DESCRIBE).await, &before);
    for snapshot in [first.unwrap(), second.unwrap()] {
        assert!(snapshot.size < 16 << 10, "64 GiB of holes take {} bytes", snapshot.size);
        assert_same(&python(&rig.resume(&snapshot.id).await.unwrap(), DESCRIBE).await, &before);
    }
}

#[tokio::test]
async fn gnu_tar_opens_a_snapshot_into_the_same_tree() {
    if !crate::support::has_program("zstd") {
        return;
    }
    let rig = Rig::new().await;
    let sandbox = rig.sandbox().await;
    python(&sandbox, ODD_TREE).await;
    let archive = rig.snapshots.path(&rig.save(&sandbox).await).unwrap();
    let script = r#"
        trap 'chmod -R u+rwx .' EXIT
        test "$(head -c -52 "$1" | sha256sum | cut -c -64)" = "$(tail -c 44 "$1" | od -An -N32 -tx1 | tr -d ' \n')"
        tar --zstd --delay-directory-restore --warning=no-timestamp -xpf "$1" 2>&1
        python3 -c "$2""#;
    let unpacked = on_host(tempdir().unwrap().path(), script, &[archive.to_str().unwrap(), DESCRIBE]);
    assert_same(&unpacked, &python(&sandbox, DESCRIBE).await);
}

/// Never make this fixture again: it stands for the snapshots that users have.
#[tokio::test]
async fn version_1_resumes() {
    let resumed =
        Rig::new().await.resume_bytes(&policy(), include_bytes!("version-1.tar.zst")).await.unwrap();
    assert_same(&python(&resumed, DESCRIBE).await, include_str!("version-1.txt"));
}

#[tokio::test]
async fn fifty_thousand_files_survive() {
    let rig = Rig::new().await;
    // Under emulation, reading them all takes minutes.
    let policy = policy().limits(Limits::new().timeout(10 * support::WAIT_TIMEOUT));
    let sandbox = rig.stockade.sandbox(&policy).await.unwrap();
    let fill = "import os\nfor n in range(50_000):\n if n < 100: os.mkdir(str(n))\n \
                with open(f'{n % 100}/{n}', 'wb') as file: file.write(os.urandom(n % 700))";
    python(&sandbox, fill).await;
    let resumed = rig.snapshots.resume(&rig.stockade, &policy, &rig.save(&sandbox).await).await.unwrap();
    let (before, after) = tokio::join!(python(&sandbox, DESCRIBE), python(&resumed, DESCRIBE));
    assert_eq!(before.lines().count(), 50_100);
    assert_same(&after, &before);
}

#[tokio::test]
async fn each_resume_starts_from_the_snapshot_and_has_only_the_workspace_and_the_home_folder() {
    let rig = Rig::new().await;
    let sandbox = rig.sandbox().await;
    let empty = rig.save(&sandbox).await;
    python(&sandbox, "import socket; socket.socket(socket.AF_UNIX).bind('socket')").await;
    sh(&sandbox, "echo saved > log; touch /tmp/other ~/other; chmod 0 .").await;
    let id = rig.save(&sandbox).await;
    sandbox.stop().await;
    for round in 0..5 {
        let resumed = rig.resume(&id).await.unwrap();
        let seen = sh(&resumed, &format!("echo {round} >> log; cat log; find . /tmp ~ -mindepth 1")).await;
        assert_eq!(seen, format!("saved\n{round}\n./log\n/home/sandbox/other"));
    }
    assert_eq!(sh(&rig.resume(&empty).await.unwrap(), "ls -A").await, "");
}

#[tokio::test]
async fn a_full_disk_resumes_on_the_same_policy_and_not_on_a_smaller_one() {
    let rig = Rig::new().await;
    for fill in ["cat /dev/urandom > noise", "for ((n = 0; ; n++)); do : > $n || break; done"] {
        let sandbox = rig.stockade.sandbox(&policy_with_4_mib()).await.unwrap();
        let filled = sandbox.exec(Command::shell(fill)).await.unwrap();
        assert!(filled.stderr.text().contains("No space left"));
        let id = rig.save(&sandbox).await;
        let resumed = rig.snapshots.resume(&rig.stockade, &policy_with_4_mib(), &id).await.unwrap();
        let describe = || Command::new("python3").args(["-c", DESCRIBE]);
        let (before, after) =
            (sandbox.exec(describe()).await.unwrap(), resumed.exec(describe()).await.unwrap());
        assert!(before.success() && after.success());
        assert_same(&after.stdout.text(), &before.stdout.text());
        let smaller = policy().limits(Limits::new().disk(3 << 20));
        assert_fails(rig.snapshots.resume(&rig.stockade, &smaller, &id).await, TooLarge, "limits.disk");
    }
}

#[tokio::test]
async fn mounts_are_left_out_and_never_written() {
    let (rig, canary) = (Rig::new().await, Canary::new());
    let mounted = policy().write_at(canary.path(), "/workspace/data/host");
    let sandbox = rig.stockade.sandbox(&mounted).await.unwrap();
    sh(&sandbox, "touch data/own").await;
    let id = rig.save(&sandbox).await;
    let again = rig.snapshots.resume(&rig.stockade, &mounted, &id).await.unwrap();
    assert_eq!(sh(&again, "find data -type f | sort").await, "data/host/secret\ndata/own");

    let plain = rig.resume(&id).await.unwrap();
    assert_eq!(sh(&plain, "ls data; mkdir data/host; echo changed > data/host/secret").await, "own");
    let id = rig.save(&plain).await;
    assert_fails(
        rig.snapshots.resume(&rig.stockade, &mounted, &id).await,
        InvalidRequest,
        "mount in the way",
    );
    canary.assert_untouched();
}

#[tokio::test]
async fn a_host_workspace_is_saved_but_not_resumed_into() {
    if !crate::support::has_program("zstd") {
        return;
    }
    let (rig, canary) = (Rig::new().await, Canary::new());
    let mounted = policy().write_at(canary.path(), "/workspace");
    let sandbox = rig.stockade.sandbox(&mounted).await.unwrap();
    let resumed = rig.resume(&rig.save(&sandbox).await).await.unwrap();
    assert_eq!(sh(&resumed, "cat secret; rm secret; touch new").await, Canary::TEXT);
    let id = rig.save(&resumed).await;
    assert_fails(rig.snapshots.resume(&rig.stockade, &mounted, &id).await, InvalidRequest, "host folder");
    canary.assert_untouched();

    on_host(canary.path(), "touch empty; chmod 6755 empty", &[]);
    let listing =
        on_host(rig.folder.path(), "tar --zstd -tvf $1.tar.zst empty", &[&rig.save(&sandbox).await]);
    assert!(listing.starts_with("-rwxr-xr-x"), "{listing}");

    sh(&sandbox, "chmod 0 secret").await;
    assert_fails(rig.snapshots.save(&sandbox).await, PermissionDenied, "secret");
}
