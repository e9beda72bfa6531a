//! A snapshot holds one moment's files, and resumes under the limits that it was saved with.

use crate::*;

#[tokio::test]
async fn a_save_beside_a_command_that_moves_files_holds_each_once() {
    const MOVE: &str = "
import os
os.mkdir('a'); os.mkdir('b')
for n in range(3000): open(f'a/{n}', 'w').write('x')
open('/tmp/began', 'w')
while True:
    for old, new in ('ab', 'ba'):
        for n in range(3000): os.rename(f'{old}/{n}', f'{new}/{n}')";
    // The files fit this disk once, and not much more.
    let (rig, policy) = (Rig::new().await, policy().limits(Limits::new().disk(12 << 20)));
    let sandbox = rig.stockade.sandbox(&policy).await.unwrap();
    let _mover = sandbox.spawn(Command::new("python3").args(["-c", MOVE])).await.unwrap();
    sh(&sandbox, "until [ -e /tmp/began ]; do sleep 0.01; done").await;
    for _ in 0..3 {
        let resumed = rig.snapshots.resume(&rig.stockade, &policy, &rig.save(&sandbox).await).await.unwrap();
        let count = "find . -type f | wc -l; find . -type f -printf '%f\\n' | sort -u | wc -l";
        assert_eq!(sh(&resumed, count).await, "3000\n3000");
    }
}

#[tokio::test]
async fn a_disk_that_is_full_in_any_way_is_saved_and_resumes() {
    // No whole number of pages.
    let (rig, policy) = (Rig::new().await, policy().limits(Limits::new().disk(1_000_000)));
    for step in [
        "open('f', 'ab', 0).write(os.urandom(999))",
        "open(str(n), 'wb', 0).write(b'x')",
        "os.symlink('t' * 4095, str(n))",
        "os.link('0', str(n)) if n else os.mkfifo('0')",
        "os.pwrite(f, b'x', n << 50)",
        "os.posix_fallocate(f, n * 8192, 4096)",
    ] {
        let sandbox = rig.stockade.sandbox(&policy).await.unwrap();
        let fill =
            format!("import os\nf = os.open('f', os.O_CREAT | os.O_RDWR)\nfor n in range(5000): {step}");
        let filled = sandbox.exec(Command::new("python3").args(["-c", &fill])).await.unwrap();
        assert!(filled.stderr.text().contains("No space left"), "{step}: {}", filled.stderr.text());
        let resumed = rig.snapshots.resume(&rig.stockade, &policy, &rig.save(&sandbox).await).await.unwrap();
        let sizes = async |sandbox: &Sandbox| {
            Vec::from_iter(sandbox.list_dir(".").await.unwrap().into_iter().map(|it| (it.name, it.size)))
        };
        assert!(sizes(&resumed).await == sizes(&sandbox).await, "{step}");
    }
}

#[tokio::test]
async fn a_host_workspace_that_would_not_fit_the_disk_is_not_saved() {
    let rig = Rig::new().await;
    for (step, says) in [
        ("open(str(n), 'w')", "files and folders"),
        ("os.link('0', str(n)) if n else open('0', 'w')", "files and folders"),
        ("n < 1100 and open(str(n), 'w').write('x')", "whole pages"),
        ("n < 1100 and os.symlink('t' * 128, str(n))", "whole pages"),
    ] {
        let folder = tempdir().unwrap();
        on_host(folder.path(), "python3 -c \"$1\"", &[&format!("import os\nfor n in range(2100): {step}")]);
        let sandbox =
            rig.stockade.sandbox(&policy_with_4_mib().read_at(&folder, "/workspace")).await.unwrap();
        assert_fails(rig.snapshots.save(&sandbox).await, TooLarge, says);
    }
}

#[tokio::test]
async fn files_that_a_resume_has_no_memory_for_are_not_saved() {
    // The kernel's index of pages that are this far apart is as large as they are.
    let fill = "import os\nfor n in range(64):\n f = os.open(str(n), os.O_CREAT | os.O_RDWR)\n \
                for page in range(1000): os.pwrite(f, b'x', page << 53)";
    let limits = Limits::new().disk(256 << 20).memory(1 << 30);
    let (rig, policy) = (Rig::new().await, policy().limits(limits));
    let sandbox = rig.stockade.sandbox(&policy).await.unwrap();
    python(&sandbox, fill).await;
    match rig.snapshots.save(&sandbox).await {
        Ok(saved) => drop(rig.snapshots.resume(&rig.stockade, &policy, &saved.id).await.unwrap()),
        refused => assert_fails(refused, TooLarge, "bytes of memory"),
    }
}

#[tokio::test]
#[ignore = "it packs and unpacks 120 MB of paths"]
async fn release_tier_folders_whose_paths_add_up_to_more_than_the_memory_resume() {
    let fill = "import os\nfor _ in range(15): os.mkdir('n' * 255); os.chdir('n' * 255)\n\
                for n in range(32_000): os.mkdir(str(n))";
    let (rig, policy) = (Rig::new().await, policy().limits(Limits::new().disk(64 << 20)));
    let sandbox = rig.stockade.sandbox(&policy).await.unwrap();
    python(&sandbox, fill).await;
    sh(&sandbox, "head -c 60M /dev/zero > zeros").await;
    let resumed = rig.snapshots.resume(&rig.stockade, &policy, &rig.save(&sandbox).await).await.unwrap();
    assert_eq!(sh(&resumed, "find . -mindepth 16 -printf x | wc -c").await, "32000");
}

#[tokio::test]
async fn files_in_the_place_of_a_mount_are_not_saved() {
    let (rig, canary) = (Rig::new().await, Canary::new());
    let policy = policy().read_at(canary.path(), "/workspace/data/host");
    let sandbox = rig.stockade.sandbox(&policy).await.unwrap();
    sh(&sandbox, "mv data moved").await;
    rig.snapshots.resume(&rig.stockade, &policy, &rig.save(&sandbox).await).await.unwrap();
    for script in ["touch data", "rm data; mkdir -p data/host"] {
        sh(&sandbox, script).await;
        assert_fails(rig.snapshots.save(&sandbox).await, InvalidRequest, "where the policy mounts");
    }
}

/// A worker that is killed can leave a hidden name. The next worker must not pick it again.
#[tokio::test]
async fn a_snapshot_that_holds_hidden_names_resumes_and_takes_uploads() {
    const WATCH: &str = "
import ctypes, os, re
libc = ctypes.CDLL(None)
events = libc.inotify_init()
libc.inotify_add_watch(events, b'.', 0x180)
open('/tmp/began', 'w')
seen = b''
while b'stop' not in seen: seen += os.read(events, 65536)
for name in set(re.findall(rb'\\.stockade-[0-9a-f]+', seen)): open(name, 'w').write('left\\n')";
    let replace = async |sandbox: &Sandbox| {
        let mut writer = sandbox.create_file("file").await.unwrap();
        writer.write("uploaded\n").await.unwrap();
        writer.finish().await.unwrap();
        sandbox.apply_patch("--- file\n+++ file\n@@\n-uploaded\n+patched\n").await.unwrap();
    };
    let rig = Rig::new().await;
    let sandbox = rig.sandbox().await;
    tokio::join!(python(&sandbox, WATCH), async {
        sh(&sandbox, "touch file; until [ -e /tmp/began ]; do sleep 0.01; done").await;
        replace(&sandbox).await;
        sandbox.write_file("stop", "").await.unwrap();
    });
    for sandbox in [rig.resume(&rig.save(&sandbox).await).await.unwrap(), sandbox] {
        replace(&sandbox).await;
        assert_eq!(sh(&sandbox, "cat file .stockade-*").await, "patched\nleft\nleft");
    }
}
