//! How long it takes to run `/usr/bin/true`, beside a bare exec and other sandboxes.
//!
//! A machine's speed drifts, so the contenders take turns and only figures of one run compare.

use std::process::{self, Stdio};
use std::time::{Duration, Instant};

use stockade::{Command, Policy, Stockade};

const TRUE: &str = "/usr/bin/true";
const BUBBLEWRAP: &str = "bwrap --unshare-all --die-with-parent --new-session --ro-bind /usr /usr \
    --symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64 --proc /proc --dev /dev --tmpfs /tmp";
const ROUNDS: usize = 10;
const RUNS_PER_TURN: usize = 20;
/// Long enough for the kernel's deferred clean-up, so that no contender pays for another's.
const REST: Duration = Duration::from_millis(50);

enum Contender {
    Process(Vec<&'static str>),
    Library(Stockade),
}

impl Contender {
    async fn time(&self) -> Duration {
        let start = Instant::now();
        let succeeded = match self {
            Self::Process(argv) => {
                let status = process::Command::new(argv[0]).args(&argv[1..]).stdin(Stdio::null()).status();
                status.unwrap_or_else(|cause| panic!("cannot run {}: {cause}", argv[0])).success()
            }
            Self::Library(stockade) => {
                stockade.run(&Policy::default(), Command::new(TRUE)).await.unwrap().success()
            }
        };
        assert!(succeeded, "a run failed, so its time means nothing");
        start.elapsed()
    }
}

fn percentile(times: &mut [Duration], percent: usize) -> f64 {
    times.sort();
    times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1000.0
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> stockade::Result<()> {
    let contenders = [
        ("bubblewrap", Contender::Process(BUBBLEWRAP.split_whitespace().chain([TRUE]).collect())),
        ("bare exec", Contender::Process(vec![TRUE])),
        ("stockade exec", Contender::Process(vec![env!("CARGO_BIN_EXE_stockade"), "exec", "--", TRUE])),
        ("library, cold", Contender::Library(Stockade::new().await?)),
    ];
    for (title, pause) in [("back to back", Duration::ZERO), ("after 50 ms idle", REST)] {
        let mut times = vec![Vec::new(); contenders.len()];
        for _ in 0..ROUNDS {
            for ((_, contender), times) in contenders.iter().zip(&mut times) {
                std::thread::sleep(REST);
                for _ in 0..RUNS_PER_TURN {
                    std::thread::sleep(pause);
                    times.push(contender.time().await);
                }
            }
        }
        println!("\n{title:<20} median ms   p99 ms   × bubblewrap");
        let baseline = percentile(&mut times[0], 50);
        for ((name, _), times) in contenders.iter().zip(&mut times) {
            let (median, tail) = (percentile(times, 50), percentile(times, 99));
            println!("{name:<20} {median:>9.2} {tail:>8.2} {:>14.2}", median / baseline);
        }
    }
    Ok(())
}
