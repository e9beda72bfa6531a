//! Which of a policy's limits and refusals may be behind a failure.

use std::collections::BTreeMap;

use nix::sys::signal::Signal;

use super::{Policy, syscalls};
use crate::{CellOutput, CellStatus, Denial, DenialKind, ExecOutput, Limit, Stage, Status};

/// The most refused calls that a note names, and the most refused hosts that get one.
const MAX_NAMED: usize = 8;

/// One thing that may explain a failure, from [`ExecOutput::notes`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Note {
    /// One line with no full stop at its end, such as `timed out after 30s`.
    pub text: String,
    /// What governs it in a policy: a limit's key, such as `timeout`, `syscalls` or `network`.
    pub key: Option<&'static str>,
    /// The stage whose limit it is. The disk is the run stage's, also if the compiler filled it.
    pub stage: Stage,
}

impl Note {
    /// As sentences for a model, which cannot change the policy and is told how to do with what there is.
    pub fn with_advice(&self) -> String {
        let advice = match self.key {
            Some("timeout") => " Split the work into shorter commands, and run nothing that waits forever.",
            Some("cpu_time") => " Do less work in one command.",
            Some("memory") => " Hold less data at once, or run fewer jobs in parallel.",
            Some("processes") => " Run fewer processes and threads at once.",
            Some("disk") => " Delete files that are no longer needed, in /tmp too.",
            Some("output") => " Print less, or write to a file and read parts of it with head, tail or grep.",
            Some("syscalls" | "network") => " Trying again will not help: do the task another way.",
            _ => "",
        };
        format!("{}.{advice}", self.text)
    }
}

/// What the notes of a run and of a cell are both made from.
struct Clues<'a> {
    status: Status,
    stage: Stage,
    is_success: bool,
    signal: Option<i32>,
    limits_hit: &'a [Limit],
    denials: &'a [Denial],
}

impl ExecOutput {
    /// The limits, refusals and signal that may explain a failure, which the streams often do not.
    /// A success has none, unless some of its output is missing or a host was refused.
    /// The figures are `policy`'s.
    pub fn notes(&self, policy: &Policy) -> Vec<Note> {
        let Self { status, stage, signal, ref limits_hit, ref denials, .. } = *self;
        Clues { status, stage, is_success: self.success(), signal, limits_hit, denials }.notes(policy)
    }
}

impl CellOutput {
    /// As [`ExecOutput::notes`].
    pub fn notes(&self, policy: &Policy) -> Vec<Note> {
        let status = match self.status {
            CellStatus::TimedOut => Status::TimedOut,
            CellStatus::CpuLimit => Status::CpuLimit,
            CellStatus::MemoryLimit => Status::MemoryLimit,
            CellStatus::OutputLimit => Status::OutputLimit,
            CellStatus::Ok | CellStatus::Error | CellStatus::Died => Status::Exited,
        };
        let Self { limits_hit, denials, .. } = self;
        // A cell often goes on after a child of its own was killed or refused.
        let is_success = self.success() && limits_hit.is_empty();
        Clues { status, stage: Stage::Run, is_success, signal: None, limits_hit, denials }.notes(policy)
    }
}

impl Clues<'_> {
    fn notes(&self, policy: &Policy) -> Vec<Note> {
        let mut notes = Vec::new();
        let mut note = |key, what| notes.push(limit_note(key, what, self.stage, policy));
        let hit = |limit| self.limits_hit.contains(&limit);
        match self.status {
            Status::TimedOut => note("timeout", "timed out after"),
            Status::CpuLimit => note("cpu_time", "killed at the CPU time limit of"),
            Status::MemoryLimit => note("memory", "killed at the memory limit of"),
            Status::OutputLimit => note("output", "killed at the output limit of"),
            _ => {}
        }
        if hit(Limit::Output) && self.status != Status::OutputLimit {
            note("output", "the output was truncated to");
        }
        let refusals = self.network_notes();
        if self.is_success {
            return [notes, refusals].concat();
        }
        if hit(Limit::Memory) && self.status != Status::MemoryLimit {
            note("memory", "a process was killed at the memory limit of");
        }
        if hit(Limit::Processes) {
            note("processes", "a new process or thread was refused at the limit of");
        }
        if hit(Limit::Disk) {
            note("disk", "the sandbox's disk is full, at its limit of");
        }
        notes.extend(self.denial_notes(policy));
        notes.extend(refusals);
        // No shell of the caller's sees the signal, so none says this.
        if let (Status::Signaled, Some(number)) = (self.status, self.signal) {
            let name = Signal::try_from(number).map(|signal| format!(" ({signal})")).unwrap_or_default();
            notes.push(Note {
                text: format!("killed by signal {number}{name}"),
                key: None,
                stage: self.stage,
            });
        }
        notes
    }

    fn network_notes(&self) -> Vec<Note> {
        let texts = self.denials.iter().filter_map(|denial| Some(denial.reason?.explain(&denial.name)));
        texts.take(MAX_NAMED).map(|text| Note { text, key: Some("network"), stage: self.stage }).collect()
    }

    /// One for each remedy.
    fn denial_notes(&self, policy: &Policy) -> Vec<Note> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for denial in self.denials.iter().filter(|denial| denial.kind == DenialKind::Syscall) {
            groups
                .entry(syscalls::remedy(&denial.name, &policy.0.deny))
                .or_default()
                .push(denial.name.as_str());
        }
        let note = |(remedy, mut names): (&str, Vec<&str>)| {
            let more = if names.len() > MAX_NAMED { " and more" } else { "" };
            names.truncate(MAX_NAMED);
            let plural = if names.len() > 1 { "s" } else { "" };
            let text = format!("refused the system call{plural} {}{more}. {remedy}", names.join(", "));
            Note { text, key: Some("syscalls"), stage: self.stage }
        };
        groups.into_iter().map(note).collect()
    }
}

fn limit_note(key: &'static str, what: &str, stage: Stage, policy: &Policy) -> Note {
    let stage = if key == "disk" && stage == Stage::Compile { Stage::Run } else { stage };
    let value = policy.limits_of(stage).shown().find(|(own, _)| *own == key).and_then(|(_, value)| value);
    let limit = value.map(|value| value.as_str().map_or_else(|| value.to_string(), String::from));
    let place = match stage {
        Stage::Install => "install stage: ",
        Stage::Compile => "compile stage: ",
        Stage::Run => "",
    };
    Note { text: format!("{place}{what} {}", limit.unwrap_or_default()), key: Some(key), stage }
}
