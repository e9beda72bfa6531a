//! Saves that meet a hostile guest, fail, are dropped or are killed.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;
use std::time::Instant;

use crate::*;

fn unpacked(rig: &Rig, id: &str) -> String {
    let tar = zstd::decode_all(fs::File::open(rig.snapshots.path(id).unwrap()).unwrap()).unwrap();
    String::from_utf8_lossy(&tar).into()
}

#[tokio::test]
async fn a_guest_that_races_with_saves_gets_nothing_from_outside_the_workspace() {
    const RACE: &str = r#"
import ctypes, os
rename = ctypes.CDLL(None).renameat2
swap = lambda a, b, n: rename(-100, f"{a}{n}".encode(), -100, f"{b}{n}".encode(), 2) == 0 or os.abort()
own = "long enough to have room for the secret"
# Many pairs, so that whenever the worker is interrupted it is in the middle of one.
for n in range(100):
    os.mkdir(f"folder{n}"); open(f"folder{n}/secret", "w").write(own); open(f"file{n}", "w").write(own)
    os.symlink("/data", f"to-folder{n}"); os.symlink("/data/secret", f"to-file{n}")
os.mkfifo("fifo0"); os.symlink("/proc/self/fd", "to-proc")
changing = os.open("changing", os.O_CREAT | os.O_WRONLY)
while True:
    for n in range(100):
        swap("folder", "to-folder", n); swap("file", "to-file", n)
    swap("file", "fifo", 0)
    os.pwrite(changing, b"x" * 70001, 0); os.pwrite(changing, b"y", 1 << 40); os.ftruncate(changing, 3)
    os.makedirs("brief/inner"); os.removedirs("brief/inner")
"#;
    let (rig, canary) = (Rig::new().await, Canary::new());
    // The guest can read the canary, so a save that followed a link could too.
    let sandbox = rig.stockade.sandbox(&policy().read_at(canary.path(), "/data")).await.unwrap();
    let mut racer = sandbox.spawn(Command::new("python3").args(["-c", RACE])).await.unwrap();
    sh(&sandbox, "until [ -e changing ]; do sleep 0.01; done").await;
    let saves = async {
        for _ in 0..15 {
            let id = rig.save(&sandbox).await;
            let archive = unpacked(&rig, &id);
            assert!(archive.contains("to-proc") && !archive.contains(Canary::TEXT));
            rig.resume(&id).await.unwrap();
        }
    };
    tokio::select! {
        () = saves => {}
        () = async { while racer.next_event().await.is_some() {} } => panic!("the race ended early"),
    }
}

#[tokio::test]
async fn a_failed_save_leaves_nothing_and_the_sandbox_as_it_was() {
    let rig = Rig::new().await;
    let sandbox = rig.sandbox().await;
    sh(&sandbox, "mkdir -p locked/$(printf 'd/%.0s' {1..200}); chmod 0 locked").await;
    assert_fails(rig.snapshots.save(&sandbox).await, TooLarge, "names deep");
    assert_eq!(sh(&sandbox, "stat -c %a locked").await, "0");
    sandbox.stop().await;
    assert_fails(rig.snapshots.save(&sandbox).await, NotFound, "stopped");

    let large = tempdir().unwrap();
    fs::write(large.path().join("large"), vec![1; 5 << 20]).unwrap();
    let sandbox = rig.stockade.sandbox(&policy_with_4_mib().read_at(&large, "/workspace")).await.unwrap();
    assert_fails(rig.snapshots.save(&sandbox).await, TooLarge, "limits.disk");
    assert!(names_in(&rig.folder).is_empty());
}

#[tokio::test]
async fn a_dropped_save_leaves_nothing_and_puts_modes_back() {
    let rig = Rig::new().await;
    let sandbox = rig.sandbox().await;
    sh(&sandbox, "mkdir locked; head -c 32M /dev/urandom > locked/noise; chmod 0 locked").await;
    // Commands are paused during a save, so the host looks in through one.
    let sleeper = support::process::Sleeper::new();
    let _child = sandbox.spawn(Command::shell(format!("exec {sleeper}"))).await.unwrap();
    sleeper.until_there_are(1).await;
    let locked = format!("/proc/{}/root/workspace/locked", sleeper.pids()[0]);
    let watcher = support::until("it is unlocked", || fs::metadata(&locked).unwrap().mode() & 0o777 != 0);
    tokio::pin!(watcher);
    // A save that wins the race is tried again.
    while let Some(saved) = tokio::select! {
        _ = &mut watcher => None,
        saved = rig.snapshots.save(&sandbox) => Some(saved),
    } {
        rig.snapshots.delete(&saved.unwrap().id).unwrap();
    }
    // This waits for the dropped save to end.
    assert_eq!(sandbox.stat("locked").await.unwrap().mode, 0);
    sh(&sandbox, "chmod 700 locked; rm -r locked").await;
    let kept = [format!("{}.tar.zst", rig.save(&sandbox).await)];
    support::until("only the last save is there", || names_in(&rig.folder) == kept).await;
}

const STORE: &str = "STOCKADE_TEST_STORE";
const CHECK: &str = "sha256sum --check sum";

/// Resumes a snapshot that another process made, and saves it again and again.
async fn save_until_killed(store: &str) {
    let (stockade, snapshots) = (support::stockade().await, Snapshots::open(store).unwrap());
    let sandbox = snapshots.resume(&stockade, &policy(), &snapshots.list().unwrap()[0].id).await.unwrap();
    for _ in 0..1000 {
        println!("\nsaved {}", snapshots.save(&sandbox).await.unwrap().id);
    }
}

/// Kills a saver at this share of the time that one save takes. Returns the ids that it reported.
fn kill_a_saver(store: &Path, share: f64) -> Vec<String> {
    let mut saver = std::process::Command::new(std::env::current_exe().unwrap());
    saver.args(["--exact", "saving::sigkill_during_saves_harms_no_snapshot", "--nocapture"]);
    let mut saver = saver.env(STORE, store).stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(saver.stdout.take().unwrap()).lines();
    let mut ids = lines.filter_map(|line| Some(line.unwrap().strip_prefix("saved ")?.to_owned()));
    let (first, start) = (ids.next(), Instant::now());
    let second = ids.next();
    std::thread::sleep(start.elapsed().mul_f64(share));
    saver.kill().unwrap();
    assert_eq!(saver.wait().unwrap().code(), None, "the saver ended by itself");
    [first.unwrap(), second.unwrap()].into_iter().chain(ids).collect()
}

#[tokio::test]
async fn sigkill_during_saves_harms_no_snapshot() {
    if let Ok(store) = std::env::var(STORE) {
        return save_until_killed(&store).await;
    }
    let rig = Rig::new().await;
    let sandbox = rig.sandbox().await;
    sh(&sandbox, "head -c 1M /dev/urandom > noise; sha256sum noise > sum").await;
    let mut reported = vec![rig.save(&sandbox).await];
    let store = rig.folder.path();
    for round in 0..8 {
        std::thread::scope(|scope| {
            let savers =
                [0, 8].map(|more| scope.spawn(move || kill_a_saver(store, f64::from(round + more) / 16.0)));
            reported.extend(savers.into_iter().flat_map(|saver| saver.join().unwrap()));
        });
    }
    let listed = Snapshots::open(store).unwrap().list().unwrap();
    assert_eq!(names_in(store).len(), listed.len());
    assert!(reported.iter().all(|id| listed.iter().any(|snapshot| snapshot.id == *id)));
    for snapshot in listed {
        assert_eq!(sh(&rig.resume(&snapshot.id).await.unwrap(), CHECK).await, "noise: OK");
    }
}

#[tokio::test]
async fn a_save_waits_for_a_patch_whose_call_was_dropped() {
    let rig = Rig::new().await;
    let sandbox = rig.sandbox().await;
    sh(&sandbox, "for n in $(seq 1000); do echo old > $n; done").await;
    let patch: String = (1..=1000).map(|n| format!("--- {n}\n+++ {n}\n@@\n-old\n+new\n")).collect();
    tokio::select! {
        biased;
        _ = sandbox.apply_patch(patch) => panic!("it ended at once"),
        () = async {} => {}
    }
    let resumed = rig.resume(&rig.save(&sandbox).await).await.unwrap();
    assert_eq!(sh(&resumed, "ls -A | wc -l; cat * | sort -u").await, "1000\nnew");
}

#[tokio::test]
async fn no_parent_hears_that_a_save_paused_its_child() {
    let code = "
import os, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, signal.SIGCONT])
if not os.fork():
    time.sleep(300)
print('ready', flush=True)
input()
print(len(signal.sigpending()))";
    let folder = tempfile::tempdir().unwrap();
    let sandbox = crate::support::stockade().await.sandbox(&stockade::Policy::default()).await.unwrap();
    let mut child = sandbox.spawn(stockade::Command::new("python3").args(["-c", code])).await.unwrap();
    child.next_event().await.unwrap();
    stockade::Snapshots::open(&folder).unwrap().save(&sandbox).await.unwrap();
    child.stdin.as_ref().unwrap().write("\n").await.unwrap();
    assert_eq!(child.wait().await.unwrap().stdout.text(), "ready\n0\n");
}
