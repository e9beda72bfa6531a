//! Which of a policy's limits and refusals may be behind a failure.

use std::collections::BTreeMap;

use nix::sys::signal::Signal;

use super::{Policy, install_notes, syscalls};
use crate::{CellOutput, CellStatus, Denial, DenialKind, ExecOutput, Limit, Limits, Note, Stage, Status};

/// The most refused calls that a note names, and the most refused hosts that get one.
const MAX_NAMED: usize = 8;

/// What the notes of a run and of a cell are both made from.
struct Clues<'a> {
    status: Status,
    stage: Stage,
    is_success: bool,
    signal: Option<i32>,
    /// By what it printed.
    has_run_out_of_space: bool,
    limits_hit: &'a [Limit],
    denials: &'a [Denial],
}

impl ExecOutput {
    /// The [`notes`](field@Self::notes) with `policy`'s figures. The field has those of the limits that applied.
    pub fn notes(&self, policy: &Policy) -> Vec<Note> {
        self.notes_under(policy, &policy.limits_of(self.stage))
    }

    /// `limits` are the stage's, as the task narrowed them.
    pub(crate) fn notes_under(&self, policy: &Policy, limits: &Limits) -> Vec<Note> {
        let Self { status, stage, signal, ref limits_hit, ref denials, .. } = *self;
        let has_run_out_of_space = install_notes::shows_no_space([&self.stdout, &self.stderr]);
        let clues = Clues {
            status,
            stage,
            is_success: self.success(),
            signal,
            has_run_out_of_space,
            limits_hit,
            denials,
        };
        let installs =
            (stage == Stage::Run).then(|| install_notes::notes(policy, [&self.stdout, &self.stderr]));
        [clues.notes(policy, limits), installs.unwrap_or_default(), self.remarks.clone()].concat()
    }
}

impl CellOutput {
    /// As [`ExecOutput::notes()`].
    pub fn notes(&self, policy: &Policy) -> Vec<Note> {
        self.notes_under(policy, &policy.limits_of(Stage::Run))
    }

    pub(crate) fn notes_under(&self, policy: &Policy, limits: &Limits) -> Vec<Note> {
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
        let clues = Clues {
            status,
            stage: Stage::Run,
            is_success,
            signal: None,
            has_run_out_of_space: false,
            limits_hit,
            denials,
        };
        [clues.notes(policy, limits), install_notes::notes(policy, [&self.stdout, &self.stderr])].concat()
    }
}

impl Clues<'_> {
    fn notes(&self, policy: &Policy, limits: &Limits) -> Vec<Note> {
        let mut notes = Vec::new();
        let mut note = |key, what| notes.push(limit_note(key, what, self.stage, policy, limits));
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
        // A shell or a build tool may go on without the process, and its result is then wrong.
        if hit(Limit::Memory) && self.status != Status::MemoryLimit {
            note("memory", "a process was killed at the memory limit of");
        }
        if self.is_success {
            return [notes, refusals].concat();
        }
        if hit(Limit::Processes) {
            note("processes", "a new process or thread was refused at the limit of");
        }
        if hit(Limit::Disk) {
            note("disk", "the sandbox's disk is full, at its limit of");
        } else if self.has_run_out_of_space {
            // A compiler that fails removes its temporary files.
            note("disk", "a write found no space. The sandbox's disk has a limit of");
        }
        notes.extend(self.denial_notes(policy));
        notes.extend(refusals);
        // No shell of the caller's sees the signal, so none says this.
        if let (Status::Signaled, Some(number)) = (self.status, self.signal) {
            let name = Signal::try_from(number).map(|signal| format!(" ({signal})")).unwrap_or_default();
            notes.push(Note::new(format!("killed by signal {number}{name}"), None, self.stage));
        }
        notes
    }

    fn network_notes(&self) -> Vec<Note> {
        let refusals = self.denials.iter().filter_map(|denial| Some(denial.reason?.to_error(&denial.name)));
        refusals.take(MAX_NAMED).map(|refusal| Note::network(refusal, self.stage)).collect()
    }

    /// One for each remedy.
    fn denial_notes(&self, policy: &Policy) -> Vec<Note> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        // The C# compiler tries to lock each file that it opens, and goes on without the lock.
        let is_harmless = |denial: &Denial| self.stage == Stage::Compile && denial.name == "flock";
        let calls =
            self.denials.iter().filter(|denial| denial.kind == DenialKind::Syscall && !is_harmless(denial));
        let (foreign, native): (Vec<_>, Vec<_>) =
            calls.partition(|denial| denial.name == syscalls::FOREIGN_CALLS);
        for denial in native {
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
            Note::new(text, Some("syscalls"), self.stage)
        };
        let foreign = foreign.first().map(|_| {
            let text = "a 32-bit program cannot run in a sandbox. Build it for 64 bits";
            Note::new(text.into(), Some("syscalls"), self.stage)
        });
        groups.into_iter().map(note).chain(foreign).collect()
    }
}

fn limit_note(key: &'static str, what: &str, stage: Stage, policy: &Policy, limits: &Limits) -> Note {
    let (stage, limits) = match (key, stage) {
        ("disk", Stage::Compile) => (Stage::Run, policy.limits_of(Stage::Run)),
        _ => (stage, *limits),
    };
    let value = limits.shown().find(|(own, _)| *own == key).and_then(|(_, value)| value);
    let limit = value.map(|value| value.as_str().map_or_else(|| value.to_string(), String::from));
    let place = match stage {
        Stage::Install => "install stage: ",
        Stage::Compile => "compile stage: ",
        Stage::Run => "",
    };
    Note::new(format!("{place}{what} {}", limit.unwrap_or_default()), Some(key), stage)
}
