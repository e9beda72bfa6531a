//! Timing contenders in turns, and the table of their figures.

use std::time::{Duration, Instant};

/// Long enough for the kernel's deferred clean-up, so that no contender pays for another's.
pub const REST: Duration = Duration::from_millis(50);

/// It panics unless the run did what it should, because a failure's time means nothing.
pub type Contender<'a> = (&'a str, Box<dyn FnMut() + 'a>);

#[derive(Default, Clone)]
pub struct Times(pub Vec<Duration>);

impl Times {
    pub fn time<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let done = work();
        self.0.push(start.elapsed());
        done
    }

    /// In milliseconds.
    pub fn percentile(&self, percent: usize) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort();
        sorted[(sorted.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1000.0
    }
}

pub struct Rounds {
    pub rounds: usize,
    pub runs_per_turn: usize,
    /// Before each run.
    pub pause: Duration,
}

impl Rounds {
    /// Prints each contender's median as a multiple of those of the first `baselines`.
    pub fn compare(&self, title: &str, baselines: usize, contenders: &mut [Contender<'_>]) {
        let mut times = vec![Times::default(); contenders.len()];
        contenders.iter_mut().for_each(|(_, run)| run());
        for _ in 0..self.rounds {
            for ((_, run), times) in contenders.iter_mut().zip(&mut times) {
                std::thread::sleep(REST);
                for _ in 0..self.runs_per_turn {
                    std::thread::sleep(self.pause);
                    times.time(&mut *run);
                }
            }
        }
        print!("\n{title:<34} median ms    p99 ms");
        contenders[..baselines].iter().for_each(|(name, _)| print!(" {:>14}", format!("× {name}")));
        for ((name, _), own) in contenders.iter().zip(&times) {
            print!("\n{name:<34} {:>9.2} {:>9.2}", own.percentile(50), own.percentile(99));
            times[..baselines]
                .iter()
                .for_each(|base| print!(" {:>14.2}", own.percentile(50) / base.percentile(50)));
        }
        println!();
    }
}
