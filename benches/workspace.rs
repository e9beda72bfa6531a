//! How the time to save and to resume a workspace grows with its number of files.
//!
//! CPU time is that of this process and of all that it started, so a busy machine changes it little.

use std::fs;
use std::time::{Duration, Instant};

use stockade::{Command, Policy, Snapshots, Stockade};

const ROUNDS: usize = 3;
/// The unit of the times in `/proc`.
const TICK: Duration = Duration::from_millis(10);
/// Files of 1 KiB, a hundred to a folder.
const FILL: &str = "
import os, sys
for n in range(int(sys.argv[1])):
    os.makedirs(f'{n // 100}', exist_ok=True)
    with open(f'{n // 100}/{n}.txt', 'w') as file:
        file.write(os.urandom(512).hex())
";

/// The CPU time of this process and its descendants, living or reaped.
fn cpu_time() -> Duration {
    let stats = fs::read_dir("/proc").unwrap().filter_map(|entry| {
        let entry = entry.ok()?;
        let pid: u32 = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        let fields: Vec<u32> =
            stat.rsplit_once(") ")?.1.split(' ').map(|field| field.parse().unwrap_or(0)).collect();
        Some((pid, fields[1], fields[11..15].iter().sum::<u32>()))
    });
    TICK * ticks_beneath(std::process::id(), &stats.collect::<Vec<_>>())
}

fn ticks_beneath(top: u32, processes: &[(u32, u32, u32)]) -> u32 {
    let share = |&(pid, parent, ticks): &(u32, u32, u32)| match (pid == top, parent == top) {
        (true, _) => ticks,
        (_, true) => ticks_beneath(pid, processes),
        _ => 0,
    };
    processes.iter().map(share).sum()
}

/// Keeps the lowest wall and CPU times in `best`.
async fn time<T>(best: &mut [Duration; 2], work: impl Future<Output = T>) -> T {
    let (cpu, start) = (cpu_time(), Instant::now());
    let value = work.await;
    *best = [best[0].min(start.elapsed()), best[1].min(cpu_time().saturating_sub(cpu))];
    value
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> stockade::Result<()> {
    let policy = Policy::default();
    let folder = tempfile::tempdir().unwrap();
    let snapshots = Snapshots::open(&folder)?;
    println!("  files   archive   save wall, CPU   resume wall, CPU   (ms, best of {ROUNDS})");
    for files in [12_500, 25_000, 50_000] {
        let stockade = Stockade::new().await?;
        let sandbox = stockade.sandbox(&policy).await?;
        let filled = sandbox.exec(Command::new("python3").args(["-c", FILL, &files.to_string()])).await?;
        assert!(filled.success(), "{filled:?}");
        let (mut save, mut resume, mut size) = ([Duration::MAX; 2], [Duration::MAX; 2], 0);
        for _ in 0..ROUNDS {
            let snapshot = time(&mut save, snapshots.save(&sandbox)).await?;
            time(&mut resume, snapshots.resume(&stockade, &policy, &snapshot.id)).await?.stop().await;
            size = snapshot.size >> 20;
        }
        let ([a, b], [c, d]) = (save.map(|time| time.as_millis()), resume.map(|time| time.as_millis()));
        println!("{files:7} {size:5} MiB {a:10} {b:5} {c:12} {d:5}");
        stockade.shutdown().await;
    }
    Ok(())
}
