//! Work that outlasts its call: background processes, what a command leaves running, the shell and ports.

#[path = "../support/mod.rs"]
mod support;

mod kept;
mod ports;
mod processes;
mod shell;

use stockade::{Background, BackgroundProcess, Command, Event, ExecOutput, Limits, Policy, Sandbox};

/// The default policy, with time enough for an emulated machine.
fn policy() -> Policy {
    Policy::default().limits(Limits::new().timeout(support::WAIT_TIMEOUT))
}

fn keeping() -> Policy {
    policy().background(Background::Keep)
}

async fn sandbox(policy: &Policy) -> Sandbox {
    support::stockade().await.sandbox(policy).await.unwrap()
}

async fn sh(sandbox: &Sandbox, line: &str) -> ExecOutput {
    sandbox.exec(Command::shell(line)).await.unwrap()
}

async fn start(sandbox: &Sandbox, line: &str) -> BackgroundProcess {
    sandbox.start(Command::shell(line)).await.unwrap()
}

/// How many live processes of the sandbox have this name.
async fn count(sandbox: &Sandbox, name: &str) -> usize {
    let out = sh(sandbox, "cat /proc/[0-9]*/stat").await;
    let is_live = |line: &&str| line.contains(&format!("({name}) ")) && !line.contains(") Z ");
    out.stdout.text().lines().filter(is_live).count()
}

async fn until_count(sandbox: &Sandbox, name: &str, expected: usize) {
    let wait = async { while count(sandbox, name).await != expected {} };
    tokio::time::timeout(support::WAIT_TIMEOUT, wait).await.expect("the count of processes never came");
}

/// Both streams, in their order.
fn text(events: &[Event]) -> String {
    let text = |event: &Event| match event {
        Event::Stdout(chunk) | Event::Stderr(chunk) => chunk.text().into_owned(),
        _ => unreachable!(),
    };
    events.iter().map(text).collect()
}

/// Follows the output from its start until it holds `expected`.
async fn until_printed(process: &BackgroundProcess, expected: &str) -> String {
    let (mut all, mut offset) = (String::new(), 0);
    while !all.contains(expected) {
        let read = tokio::time::timeout(support::WAIT_TIMEOUT, process.follow(offset)).await.expect(expected);
        (all, offset) = (all + &text(&read.events), read.next_offset);
        assert!(!read.has_ended || all.contains(expected), "{all:?}");
    }
    all
}

#[track_caller]
fn assert_prints(out: &ExecOutput, expected: &str) {
    assert!(out.success(), "{out:#?}");
    assert_eq!(out.stdout.text(), expected, "{out:#?}");
}
