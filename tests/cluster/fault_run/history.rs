//! What the clients saw, and the checks on it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde_json::Value;

pub const MAX_CONCURRENT: usize = 3;
pub const MAX_SANDBOXES: usize = 3;
pub const MAX_SNAPSHOT_BYTES: u64 = 64 << 10;
/// A crash of the database can undo its last grants, until their nodes write them again.
const REGRANT_SECONDS: f64 = 5.0;

#[derive(Default)]
pub struct History {
    /// The acknowledged ones, by tenant and id: the number that each must print, and each ending that was read.
    pub jobs: BTreeMap<(&'static str, String), (u64, Vec<Value>)>,
    /// The acknowledged ones, with the lines that had been acknowledged before each.
    pub snapshots: BTreeMap<String, BTreeSet<String>>,
    /// The tenant and the output of each run that was no stored job.
    pub runs: Vec<(&'static str, String)>,
    pub lost_sandboxes: Vec<String>,
    pub moves: usize,
    pub refusals: usize,
    pub database_crashes: Vec<(f64, f64)>,
    /// What a client could tell by itself.
    pub findings: Vec<String>,
}

pub fn seconds_now() -> f64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

/// A command prints its number, a random one, and when it started and ended.
fn times(stdout: &str) -> Option<(f64, f64)> {
    let mut words = stdout.split_whitespace().skip(2).map(|word| word.parse().ok());
    words.next()?.zip(words.next()?)
}

impl History {
    pub fn check(mut self) -> Vec<String> {
        for ((_, id), (number, endings)) in &self.jobs {
            let stdout =
                endings.first().and_then(|ending| ending["result"]["stdout"].as_str()).unwrap_or_default();
            if !stdout.starts_with(&format!("{number} ")) {
                self.findings.push(format!("job {id} was lost: {endings:?}"));
            } else if endings.iter().any(|ending| *ending != endings[0]) {
                self.findings.push(format!("job {id} has two results: {endings:?}"));
            }
        }
        for tenant in ["acme", "bolt"] {
            match self.most_at_once(tenant) {
                MAX_CONCURRENT => {}
                most => self
                    .findings
                    .push(format!("{tenant} had {most} commands at once, with a cap of {MAX_CONCURRENT}")),
            }
        }
        self.findings
    }

    /// Until then, the check on that cap could not have failed.
    pub fn has_reached_the_cap(&self) -> bool {
        ["acme", "bolt"].iter().all(|tenant| self.most_at_once(tenant) >= MAX_CONCURRENT)
    }

    /// By the guests' own clocks.
    fn most_at_once(&self, tenant: &str) -> usize {
        let jobs = self.jobs.iter().filter_map(|((own, _), (_, endings))| {
            Some((*own, endings.first()?["result"]["stdout"].as_str()?))
        });
        let runs = self.runs.iter().map(|(own, stdout)| (*own, stdout.as_str()));
        let own = jobs.chain(runs).filter(|(own, _)| *own == tenant).filter_map(|(_, stdout)| times(stdout));
        let mut changes = Vec::from_iter(own.flat_map(|(start, end)| [(start, true), (end, false)]));
        changes.sort_by(|one, other| one.0.total_cmp(&other.0));
        let (mut running, mut most) = (0, 0);
        for (time, is_start) in changes {
            running = if is_start { running + 1 } else { running - 1 };
            if !self.database_crashes.iter().any(|(from, to)| (*from..to + REGRANT_SECONDS).contains(&time)) {
                most = running.max(most);
            }
        }
        most
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let repeated =
            self.jobs.values().filter(|(_, endings)| endings.iter().any(|it| it["attempts"] != 1)).count();
        let Self { jobs, snapshots, runs, lost_sandboxes: lost, moves, refusals, .. } = self;
        write!(
            f,
            "{} jobs, of which {repeated} ran again, {} saves, {} runs, ",
            jobs.len(),
            snapshots.len(),
            runs.len()
        )?;
        write!(f, "{} sandboxes lost, {moves} moves and {refusals} refusals at a quota", lost.len())
    }
}
