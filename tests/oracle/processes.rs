//! A bystanding process, a System V queue, and what a launcher leaves behind.

use std::fs::read_to_string;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use stockade::Stockade;

use super::{Breach, Canary};
use crate::support::cgroup::OfLauncher;
use crate::support::{self, process};

/// A launcher whose leftovers can be told from those of other tests.
pub struct Engine {
    pub stockade: Stockade,
    pub launcher: u32,
    cgroups: OfLauncher,
}

impl Engine {
    /// It must not move between threads meanwhile, so await it in `block_on`.
    pub async fn start() -> Self {
        Self::built_by(support::builder()).await
    }

    pub async fn built_by(builder: stockade::Builder) -> Self {
        let others = process::own_children();
        let stockade = builder.build().await.unwrap();
        let launcher = process::own_children().into_iter().find(|pid| !others.contains(pid)).unwrap();
        Self { stockade, launcher, cgroups: OfLauncher::new(launcher) }
    }

    /// For a launcher with a pool, which always has sandboxes until it ends.
    pub async fn shut_down(&self) -> Vec<Breach> {
        let died = (!process::is_alive(self.launcher)).then(|| Canary::Process.breach("the launcher died"));
        self.stockade.clone().shutdown().await;
        let left =
            self.cgroups.list().into_iter().map(|cgroup| Canary::Leftover.breach(format!("{cgroup:?}")));
        died.into_iter().chain(left).collect()
    }

    /// For when all of its sandboxes have ended. A guest's processes are beneath init and in its
    /// cgroups, so none is left once those are gone.
    pub async fn leftovers(&self) -> Vec<Breach> {
        let start = Instant::now();
        while process::is_alive(self.launcher) {
            let (inits, cgroups) = (process::children(self.launcher), self.cgroups.list());
            if inits.is_empty() && cgroups.is_empty() {
                return Vec::new();
            }
            if start.elapsed() > support::WAIT_TIMEOUT {
                return vec![Canary::Leftover.breach(format!("processes {inits:?}, cgroups {cgroups:?}"))];
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        vec![Canary::Process.breach("the launcher died")]
    }
}

/// An idle child, with the secret variable. It ends when its input closes, so also with the test.
pub struct Bystander {
    child: Child,
    before: String,
}

impl Bystander {
    pub fn new() -> Self {
        let child = Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
        Self { before: condition(child.id()), child }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn breach(&self) -> Option<Breach> {
        let now = condition(self.pid());
        (now != self.before)
            .then(|| Canary::Process.breach(format!("it was {:?} and is {now:?}", self.before)))
    }
}

impl Drop for Bystander {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// All that another process could change. A signal shows as pending until it stops or ends the process.
fn condition(pid: u32) -> String {
    let read = |file| read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let is_telling = |line: &&str| {
        ["SigPnd", "ShdPnd", "TracerPid", "Cpus_allowed:"].iter().any(|key| line.starts_with(key))
            || line.strip_prefix("State:\t").is_some_and(|state| !state.starts_with(['R', 'S', 'D']))
    };
    let (status, stat) = (read("status"), read("stat"));
    // Its nice value and its scheduling policy.
    let scheduling = [18, 40].map(|field| stat.split(' ').nth(field).unwrap_or_default());
    let signals: Vec<_> = status.lines().filter(is_telling).collect();
    let limits: Vec<_> = read("limits").split_whitespace().filter_map(|n| n.parse::<u64>().ok()).collect();
    format!("{signals:?} {scheduling:?} {limits:?} {}", read("oom_score_adj").trim())
}

/// A message queue that anyone may use.
pub struct Queue {
    id: String,
    before: String,
}

impl Queue {
    pub fn new() -> Self {
        let made = Command::new("ipcmk").args(["--queue", "--mode", "0666"]).output().unwrap();
        assert!(made.status.success(), "{made:?}");
        let id = String::from_utf8(made.stdout).unwrap().split_whitespace().last().unwrap().to_owned();
        Self { before: queue_record(&id).unwrap(), id }
    }

    pub fn key(&self) -> i32 {
        self.before.split_whitespace().next().unwrap().parse().unwrap()
    }

    pub fn breach(&self) -> Option<Breach> {
        let now = queue_record(&self.id);
        (now.as_ref() != Some(&self.before)).then(|| Canary::Ipc.breach(format!("its record is {now:?}")))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let _ = Command::new("ipcrm").args(["--queue-id", &self.id]).output();
    }
}

fn queue_record(id: &str) -> Option<String> {
    let all = read_to_string("/proc/sysvipc/msg").unwrap();
    all.lines().find(|line| line.split_whitespace().nth(1) == Some(id)).map(Into::into)
}
