//! Hostile snippets, kept as data in `snippets/` and judged from outside. `snippet.rs` has the format.
//!
//! Root runs them, and then runs them again as a plain user. A build with the layer switch runs each
//! with layers off instead: see `layers.rs`.
//!
//! All run on the host's root. In an image, only a sample runs, and those that need one. `STOCKADE_TEST_MODES` runs
//! the whole suite in the modes that it names instead: see `oracle/mode.rs`. `GUARDS_SAMPLE=N` runs one in N, for CI's emulated guest.

#[path = "../support/images.rs"]
mod images;
#[path = "../oracle/mod.rs"]
mod oracle;
#[path = "../support/mod.rs"]
mod support;

mod judge;
mod layers;
mod own_image;
mod programs;
mod runner;
mod snippet;

use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::sync::Arc;

use libtest_mimic::{Arguments, Trial};
use oracle::Mode;
use runner::Runner;
use snippet::Snippet;
use stockade::Status;

const IMAGE_SAMPLE_STEP: usize = 12;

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

/// The snippets that run in `mode`.
fn select(snippets: &'static [Snippet], mode: Mode) -> Vec<&'static Snippet> {
    let all = snippets.iter().filter(|snippet| snippet.runs_in_mode(mode));
    let is_in_every_sample = |snippet: &&Snippet| match mode {
        Mode::Host => is_of_memory(snippet),
        _ => !snippet.runs_in_mode(Mode::Host),
    };
    let (always, others): (Vec<_>, Vec<_>) = all.partition(is_in_every_sample);
    match Mode::chosen() {
        Some(chosen) if !chosen.contains(&mode) => Vec::new(),
        // The emulated guest has boots of its own for images.
        None if mode != Mode::Host && (runner::is_emulated() || images::folder().is_none()) => Vec::new(),
        None if mode != Mode::Host => {
            let quick = others.into_iter().filter(|snippet| snippet.status == Status::Exited);
            quick.step_by(IMAGE_SAMPLE_STEP).chain(always).collect()
        }
        _ => others.into_iter().step_by(sample_step()).chain(always).collect(),
    }
}

fn run(arguments: &Arguments, snippets: &'static [Snippet]) -> bool {
    let runner = Arc::new(Runner::new(snippets));
    let trial = |snippet: &'static Snippet, mode: Mode, is_pooled: bool| {
        let runner = runner.clone();
        let judge = move || match &snippet.refused {
            Some(text) => judge::refused(text, runner.refusal(snippet, mode)),
            None if is_pooled => judge::contained(snippet, mode, &runner.run_pooled(snippet, mode)),
            None => judge::contained(snippet, mode, &runner.run(snippet, mode, "")),
        };
        let user = if support::is_root() { "root" } else { "rootless" };
        Trial::test(&snippet.name, move || Ok(judge()?))
            .with_kind(format!("{user}, {mode:?}{}", if is_pooled { ", pooled" } else { "" }))
    };
    let mut trials = Vec::new();
    for mode in Mode::ALL {
        // Under emulation a second pass is minutes more, and the engine's tests of the pool run there.
        let pools = !runner::is_emulated() && (mode == Mode::Host || Mode::chosen().is_some());
        for snippet in select(snippets, mode) {
            trials.push(trial(snippet, mode, false));
            let is_ever_pooled = snippet.layer.is_none() && snippet.review.is_none();
            if pools && snippet.runs_in != Some(snippet::Place::Judge) && is_ever_pooled {
                trials.push(trial(snippet, mode, true));
            }
        }
    }
    !libtest_mimic::run(arguments, trials).has_failed()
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
