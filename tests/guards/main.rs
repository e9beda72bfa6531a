//! Hostile snippets, kept as data in `snippets/` and judged from outside. `snippet.rs` has the format.
//!
//! Root runs them, and then runs them again as a plain user. A build with the layer switch runs each
//! with layers off instead: see `layers.rs`.
//!
//! `GUARDS_SAMPLE=N` runs one in N, for CI's emulated guest.

#[path = "../oracle/mod.rs"]
mod oracle;
#[path = "../support/mod.rs"]
mod support;

mod judge;
mod layers;
mod programs;
mod runner;
mod snippet;

use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::sync::Arc;

use libtest_mimic::{Arguments, Trial};
use runner::Runner;
use snippet::Snippet;

fn main() -> ExitCode {
    oracle::plant_inheritance();
    if support::is_root() {
        // A supplementary group, for the sandbox to drop.
        nix::unistd::setgroups(&[0.into()]).unwrap();
    }
    let mut arguments = Arguments::from_args();
    // Some snippets only wait.
    arguments.test_threads.get_or_insert(4);
    let snippets = snippet::load();
    let passed = if cfg!(stockade_layer_test) {
        layers::run(&arguments, snippets)
    } else {
        // The emulated guest has a boot of its own for each user.
        let runs_again = support::is_root() && !arguments.list && !runner::is_emulated();
        run(&arguments, snippets) & (!runs_again || run_without_root())
    };
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn sample_step() -> usize {
    let parse =
        |step: String| step.parse::<NonZeroUsize>().expect("GUARDS_SAMPLE is a number, 1 or more").get();
    std::env::var("GUARDS_SAMPLE").map_or(1, parse)
}

/// Only the emulated guest can judge these by the host's own memory.
fn is_of_memory(snippet: &Snippet) -> bool {
    snippet.name.starts_with("memory::")
}

fn run(arguments: &Arguments, snippets: &'static [Snippet]) -> bool {
    let runner = Arc::new(Runner::new(snippets));
    let user = if support::is_root() { "root" } else { "rootless" };
    let trial = |(snippet, is_pooled): (&'static Snippet, bool)| {
        let runner = runner.clone();
        let run = move || if is_pooled { runner.run_pooled(snippet) } else { runner.run(snippet, "") };
        Trial::test(&snippet.name, move || Ok(judge::contained(snippet, &run())?))
            .with_kind(format!("{user}{}", if is_pooled { ", pooled" } else { "" }))
    };
    // Under emulation a second pass is minutes more, and the engine's tests of the pool run there.
    let pools = !runner::is_emulated();
    let (memory, others): (Vec<_>, Vec<_>) = snippets.iter().partition(|snippet| is_of_memory(snippet));
    let ways = others.into_iter().step_by(sample_step()).chain(memory).flat_map(|snippet| {
        [(snippet, false)].into_iter().chain((pools && snippet.runs_in.is_none()).then_some((snippet, true)))
    });
    !libtest_mimic::run(arguments, ways.map(trial).collect()).has_failed()
}

#[cfg(feature = "cli")]
fn run_without_root() -> bool {
    let Some(cgroup) = support::cgroup::Cgroup::new() else { return true };
    let caller = support::caller::Caller::unprivileged(&cgroup);
    let status = caller.own_tests().args(std::env::args_os().skip(1)).status().unwrap();
    cgroup.assert_left_clean();
    status.success()
}

#[cfg(not(feature = "cli"))]
fn run_without_root() -> bool {
    support::skip("the run without root needs the cli feature");
    true
}
