//! The engine on the real kernel: its limits, its verdicts, its refusals and its clean-up.

#[path = "../support/mod.rs"]
mod support;

#[cfg(feature = "cli")]
mod callers;
mod everyday;
mod lifecycle;
mod limits;
mod long_lived;
mod machine;
mod mounts;
mod own_files;
mod pool;
mod python_ahead;
mod repeats;
mod results;
mod spawn;
mod splices;
mod stdin;
mod syscalls;
mod tenants;
mod terminal;
mod uncharged;

use stockade::{Command, ExecOutput, Limits, Policy};

const MIB: u64 = 1 << 20;

/// The default policy, with time enough for an emulated machine.
fn policy() -> Policy {
    Policy::default().limits(Limits::new().timeout(support::WAIT_TIMEOUT))
}

fn sh(line: impl AsRef<str>) -> Command {
    Command::new("sh").args(["-c", line.as_ref()])
}

fn python(code: impl AsRef<str>) -> Command {
    Command::new("python3").args(["-c", code.as_ref()])
}

async fn run(task: impl Into<stockade::Task>) -> ExecOutput {
    run_under(&policy(), task).await
}

async fn run_under(policy: &Policy, task: impl Into<stockade::Task>) -> ExecOutput {
    support::stockade().await.run(policy, task).await.unwrap()
}

#[track_caller]
fn assert_prints(out: &ExecOutput, expected: &str) {
    assert!(out.success(), "{out:#?}");
    assert_eq!(out.stdout.text(), expected, "{out:#?}");
}
