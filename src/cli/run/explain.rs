//! The lines that say which limit or refusal may be behind a failure, and what lifts it.

use std::collections::BTreeMap;

use nix::sys::signal::Signal;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use stockade::{Denial, DenialKind, ExecOutput, Limit, Policy, Stage, Status};

use crate::options::option_for;

/// The most refused calls that a line names.
const MAX_NAMED: usize = 8;

/// A run that succeeded gets none, unless some of its output is missing.
pub fn notes(out: &ExecOutput, policy: &Policy, is_all_streamed: bool) -> Vec<String> {
    let mut notes = Vec::new();
    let mut note = |key, what| notes.push(limit_note(key, what, out.stage, policy));
    let hit = |limit| out.limits_hit.contains(&limit);
    match out.status {
        Status::TimedOut => note("timeout", "timed out after"),
        Status::CpuLimit => note("cpu_time", "killed at the CPU time limit of"),
        Status::MemoryLimit => note("memory", "killed at the memory limit of"),
        Status::OutputLimit => note("output", "killed at the output limit of"),
        _ => {}
    }
    let is_cut = hit(Limit::Output) && !(is_all_streamed && out.stage == Stage::Run);
    if is_cut && out.status != Status::OutputLimit {
        note("output", "the output was truncated to");
    }
    if out.success() {
        return notes;
    }
    if hit(Limit::Memory) && out.status != Status::MemoryLimit {
        note("memory", "a process was killed at the memory limit of");
    }
    if hit(Limit::Processes) {
        note("processes", "a new process or thread was refused at the limit of");
    }
    if hit(Limit::Disk) {
        note("disk", "the sandbox's disk is full, at its limit of");
    }
    notes.extend(denial_notes(&out.denials, policy));
    // The caller's shell sees only an exit status, so it does not say this as it would otherwise.
    if let (Status::Signaled, Some(number)) = (out.status, out.signal) {
        let name = Signal::try_from(number).map(|signal| format!(" ({signal})")).unwrap_or_default();
        notes.push(format!("killed by signal {number}{name}"));
    }
    notes
}

fn limit_note(key: &str, what: &str, stage: Stage, policy: &Policy) -> String {
    // The disk is one limit for every stage.
    let stage = if key == "disk" { Stage::Run } else { stage };
    let plain = |value: &serde_json::Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let limit = plain(&json!(policy.limits_of(stage))[key]);
    if stage == Stage::Run {
        return format!("{what} {limit}. Raise it with {}", option_for(key));
    }
    let stage = plain(&json!(stage));
    format!("{stage} stage: {what} {limit}. Raise {key} under [limits.{stage}] in a policy")
}

/// The parts of the filter that no policy changes.
#[derive(Default, Deserialize)]
struct Fixed {
    locked: Vec<String>,
    rules: BTreeMap<String, IgnoredAny>,
}

/// One line for each remedy.
fn denial_notes(denials: &[Denial], policy: &Policy) -> Vec<String> {
    if denials.is_empty() {
        return Vec::new();
    }
    let fixed: Fixed = toml::from_str(include_str!("../../../policies/syscalls.toml")).unwrap_or_default();
    let denied = Vec::<String>::deserialize(&json!(policy)["syscalls"]["deny"]).unwrap_or_default();
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for Denial { name, .. } in denials.iter().filter(|denial| denial.kind == DenialKind::Syscall) {
        let remedy = if fixed.locked.contains(name) {
            "No policy allows that"
        } else if denied.iter().any(|entry| entry.split(':').next() == Some(name)) {
            "The policy lists that under [syscalls] deny"
        } else if fixed.rules.contains_key(name) {
            "No policy allows the arguments that were used"
        } else {
            "A policy can list that under [syscalls] allow"
        };
        groups.entry(remedy).or_default().push(name.as_str());
    }
    let note = |(remedy, mut names): (&str, Vec<&str>)| {
        let more = if names.len() > MAX_NAMED { " and more" } else { "" };
        names.truncate(MAX_NAMED);
        let plural = if names.len() > 1 { "s" } else { "" };
        format!("refused the system call{plural} {}{more}. {remedy}", names.join(", "))
    };
    groups.into_iter().map(note).collect()
}
