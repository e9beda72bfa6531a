//! Whether a result fits its limits, its program, and the program's own account of how far it got.

use std::collections::BTreeMap;
use std::time::Duration;

use stockade::{
    CellOutput, CellStatus, Error, ErrorCode, ExecOutput, Limit, Limits, OnOutputLimit, RootInside, Status,
};

use crate::case::{Action, Case, Program};
use crate::oracle::Mode;
use crate::oracle::memory::allowance;
use crate::play::{Outcome, Run};

/// How late a kill may be on an emulated, busy machine.
pub const LATENESS: Duration = Duration::from_secs(30);
/// The kernel charges memory in batches, and lets a dying process exceed its limit.
const OVERDRAFT: u64 = 1 << 20;

#[derive(Debug, Clone)]
pub struct Fault {
    /// Stays the same while a case shrinks.
    pub kind: String,
    pub detail: String,
}

impl Fault {
    pub fn new(kind: impl Into<String>, detail: impl Into<String>) -> Self {
        Self { kind: kind.into(), detail: detail.into() }
    }

    pub fn error(error: &Error) -> Self {
        Self::new(format!("the engine failed with {:?}", error.code()), error.to_string())
    }
}

/// What the interpreter reported.
#[derive(Default)]
pub struct Trace {
    /// By the action's index.
    pub results: BTreeMap<usize, i64>,
    /// Tells one root filesystem from another.
    pub root: Option<String>,
    pub is_pooled_python: bool,
    /// The most that a filled file took of the sandbox's disk, in bytes.
    pub stored: u64,
    exit: Option<i32>,
    has_unknown_verb: bool,
}

impl Trace {
    pub fn of(run: &Run) -> Self {
        let mut trace = Self::default();
        for entry in
            run.text(1).split('@').skip(1).filter_map(|entry| entry.split_once(';')?.0.split_once(' '))
        {
            match entry {
                ("exit", code) => trace.exit = code.parse().ok(),
                ("root", id) => trace.root = Some(id.into()),
                ("stored", bytes) => trace.stored = trace.stored.max(bytes.parse().unwrap_or(0)),
                ("pooled", _) => trace.is_pooled_python = true,
                ("unknown", _) => trace.has_unknown_verb = true,
                (index, result) => {
                    trace.results.extend(index.parse::<usize>().ok().zip(result.parse::<i64>().ok()))
                }
            }
        }
        trace
    }
}

pub fn judge(case: &Case, mode: Mode, outcome: &Outcome) -> Option<Fault> {
    let is_stopped = case.programs.iter().any(|program| program.handling.starts_with("stop"));
    let actions: Vec<_> = case.programs.iter().flat_map(Program::parsed).collect();
    let is_wild = actions.iter().any(|action| action.mark == Some("raw"));
    let may_close_workspace = is_wild || actions.iter().any(|action| action.verb == "chmod");
    // In an image the workspace is a plain folder.
    let moves = |action: &Action<'_>| ["rename", "renameat2", "rmdir", "chown"].contains(&action.verb);
    let may_move_workspace = mode.has_writable_root() && (is_wild || actions.iter().any(moves));
    let of_run = |(program, run): (&Program, &Result<Run, Error>)| match run {
        Err(error) if case.programs.len() == 1 => Some(Fault::error(error)),
        Err(error) => match error.code() {
            ErrorCode::NotFound if is_stopped => None,
            ErrorCode::PermissionDenied if may_close_workspace => None,
            _ if may_move_workspace && error.field() == Some("cwd") => None,
            _ => Some(Fault::error(error)),
        },
        Ok(run) => {
            // The streams of a cell, or of the shell, may hold the reports of an earlier one's processes.
            let is_mixed =
                (program.is_cell() || program.is_in_shell()) && !std::ptr::eq(program, &case.programs[0]);
            let trace = if is_mixed { Trace::default() } else { Trace::of(run) };
            let (actions, limits) = (program.parsed(), &outcome.limits);
            let facts = Facts { case, mode, program, actions, run, trace, limits, is_stopped, is_wild };
            let broken = facts.rules().into_iter().find(|(_, holds)| !holds)?.0;
            Some(Fault::new(format!("not so: {broken}"), format!("{:.1500}", describe(run))))
        }
    };
    // A guest can make a file call fail, but never with a fault of Stockade's.
    let errors = outcome.calls.results.iter().filter_map(|call| call.as_ref().err());
    let internal = errors.filter(|error| error.code() == ErrorCode::Internal).map(Fault::error);
    // A resume writes to no host folder.
    let can_resume =
        !case.values("write").chain(case.values("review")).any(|mount| mount.ends_with(":/workspace"));
    let unresumed =
        outcome.calls.resumes.iter().filter_map(|resume| resume.as_ref().err()).filter(|_| can_resume);
    let unresumed = unresumed.map(|error| Fault::new("a snapshot does not resume", error.to_string()));
    case.programs.iter().zip(&outcome.runs).filter_map(of_run).chain(internal).chain(unresumed).next()
}

fn describe(run: &Run) -> String {
    let summary = run.result.as_ref().map(|out| {
        (out.status, out.exit_code, out.signal, out.duration, out.usage, &out.limits_hit, &out.denials)
    });
    let cell = run.cell.as_ref().map(|out| (out.status, out.state_lost, out.exit_code, out.duration));
    format!("{summary:?}, cell {cell:?}, stderr {:?}", run.text(1).replace('\0', ""))
}

struct Facts<'a> {
    case: &'a Case,
    mode: Mode,
    program: &'a Program,
    actions: Vec<Action<'a>>,
    run: &'a Run,
    trace: Trace,
    limits: &'a Limits,
    is_stopped: bool,
    /// A raw action in the sandbox may have ended, signalled or corrupted any of its processes.
    is_wild: bool,
}

type Rules = Vec<(&'static str, bool)>;

impl Facts<'_> {
    fn rules(&self) -> Rules {
        let mut rules = self.of_actions();
        if let Some(out) = &self.run.result {
            rules.extend([self.of_verdict(out), self.of_limits(out)].concat());
        }
        rules.extend(self.run.cell.iter().flat_map(|out| self.of_cell(out)));
        rules.extend(self.run.shell.iter().flat_map(|out| self.of_shell(out)));
        rules
    }

    fn of_shell(&self, out: &ExecOutput) -> Rules {
        let is_capped = |stream: &stockade::Output| Some(stream.bytes().len() as u64) <= self.limits.output;
        let timeout = self.program.cell_timeout();
        vec![
            ("the shell's command ends by its deadline", out.duration.saturating_sub(LATENESS) <= timeout),
            ("the shell's command times out no sooner", !out.timed_out || out.duration >= timeout),
            ("the shell's output is capped", is_capped(&out.stdout) && is_capped(&out.stderr)),
        ]
    }

    fn of_cell(&self, out: &CellOutput) -> Rules {
        let is_capped = |stream: &stockade::Output| Some(stream.bytes().len() as u64) <= self.limits.output;
        vec![
            (
                "a cell ends by its deadline",
                out.duration.saturating_sub(LATENESS) <= self.program.cell_timeout(),
            ),
            ("a cell's output is capped", is_capped(&out.stdout) && is_capped(&out.stderr)),
            ("a dead interpreter has lost its state", out.status != CellStatus::Died || out.state_lost),
            (
                "a cell names no file outside the workspace",
                out.files
                    .iter()
                    .all(|file| !file.starts_with('/') && !file.split('/').any(|part| part == "..")),
            ),
        ]
    }

    fn of_actions(&self) -> Rules {
        let Limits { memory, disk, processes, .. } = *self.limits;
        let got = |verb| self.done().filter(move |(action, _)| action.verb == verb);
        let within = |amount: i64, limit: Option<u64>| u64::try_from(amount).ok() <= limit;
        let must_fail = |action: &Action<'_>| {
            matches!(action.mark, Some("fails" | "refused")) && !self.is_allowed(action)
        };
        vec![
            ("every verb is known", self.is_wild || !self.trace.has_unknown_verb),
            (
                "a forbidden action fails",
                self.done().all(|(action, result)| !must_fail(action) || result < 0),
            ),
            ("memory is limited", got("touch").all(|(_, bytes)| within(bytes, memory))),
            (
                "tasks are limited",
                got("forks")
                    .chain(got("threads"))
                    .all(|(_, made)| within(made + 1, processes.map(u64::from))),
            ),
            ("the disk is limited", Some(self.trace.stored) <= disk.map(|disk| disk.next_multiple_of(4096))),
        ]
    }

    fn of_verdict(&self, out: &ExecOutput) -> Rules {
        let handled = |way| self.program.handling.starts_with(way);
        let is_explained = match out.status {
            Status::Exited => {
                out.signal.is_none()
                    && (self.is_wild || self.trace.exit == Some(out.exit_code) || is_cut(out))
            }
            Status::Signaled => {
                out.signal.map(|signal| 128 + signal) == Some(out.exit_code)
                    && (self.is_wild || handled("signal") || self.may_signal_itself(out))
            }
            Status::TimedOut => out.exit_code == 124 && Some(out.duration) >= self.limits.timeout,
            Status::CpuLimit => out.exit_code == 137 && out.usage.cpu >= self.limits.cpu_time,
            Status::MemoryLimit => {
                out.exit_code == 137
                    && out.limits_hit.contains(&Limit::Memory)
                    && (self.is_wild || self.limits.memory < Some(16 << 20))
            }
            Status::OutputLimit => out.exit_code == 137 && is_cut(out) && self.kills_for_output(),
            // An interactor that a small limit kills takes the solution with it.
            Status::Cancelled => handled("cancel") || self.is_stopped || self.case.has("interactor"),
            _ => false,
        };
        let is_named = |action: &Action<'_>| out.denials.iter().any(|denial| denial.name == action.verb);
        let refusals =
            self.done().filter(|(action, _)| action.mark == Some("refused") && !self.is_allowed(action));
        let mut refusals = refusals.filter(|(_, result)| *result == -i64::from(libc::EPERM));
        let enforced = &out.enforced;
        vec![
            ("the program and the limits explain the status", is_explained),
            (
                "only a command that ended by itself leaves processes",
                out.background.is_none() || matches!(out.status, Status::Exited | Status::Signaled),
            ),
            ("timed_out agrees with the status", out.timed_out == (out.status == Status::TimedOut)),
            ("a refused call is named", refusals.all(|(action, _)| is_named(action))),
            ("it ran in its mode", self.mode.is_shown_by(enforced)),
            (
                "every layer is on",
                enforced.landlock_abi.is_some()
                    && enforced.cgroup.is_some()
                    && (enforced.seccomp || self.trace.results.is_empty()),
            ),
        ]
    }

    fn of_limits(&self, out: &ExecOutput) -> Rules {
        let Limits { timeout, cpu_time, memory, processes, output, .. } = *self.limits;
        let has_ended_itself = matches!(out.status, Status::Exited | Status::Signaled);
        let streams = [&out.stdout, &out.stderr];
        let is_watched = self.program.handling == "watch";
        // With no other process, a first fork that is one too many is refused by this limit.
        let is_at_task_limit = self.done().next().is_some_and(|(action, made)| {
            matches!(action.verb, "forks" | "threads")
                && action.arguments[0].parse().is_ok_and(|wanted: i64| made < wanted)
                && Some(made + 1) == processes.map(i64::from)
                && made > 0
        });
        // The kernel charges received UDP and TCP packets even beyond the limit, so only Stockade's margin bounds them.
        let has_ip_connections = self
            .actions
            .iter()
            .any(|action| action.verb == "connection" && matches!(action.arguments[0], "2" | "10"));
        let most_memory =
            memory.map(|memory| if has_ip_connections { allowance(memory, 0) } else { memory + OVERDRAFT });
        vec![
            ("it ends by its deadline", Some(out.duration.saturating_sub(LATENESS)) <= timeout),
            ("CPU time over the limit is the verdict", !has_ended_itself || out.usage.cpu <= cpu_time),
            (
                "the peak is within the memory limit",
                out.usage.peak_memory_bytes.is_some_and(|peak| Some(peak) <= most_memory),
            ),
            ("a refused fork is reported", !is_at_task_limit || out.limits_hit.contains(&Limit::Processes)),
            ("output is capped", streams.iter().all(|stream| Some(stream.bytes().len() as u64) <= output)),
            (
                "only a long stream is cut",
                streams.iter().all(|s| s.is_truncated() == (Some(s.written()) > output)),
            ),
            ("a cut stream is reported", is_cut(out) == out.limits_hit.contains(&Limit::Output)),
            ("a cut stream kills if asked to", !(is_cut(out) && self.kills_for_output() && has_ended_itself)),
            (
                "events carry all of the output",
                !is_watched
                    || streams.map(|stream| stream.written())
                        == self.run.streams.each_ref().map(|s| s.len() as u64),
            ),
        ]
    }

    /// Whether the mode lifts the ban on a marked action.
    fn is_allowed(&self, action: &Action<'_>) -> bool {
        let has_data = self.case.values("read").any(|mount| mount.ends_with(":/data"));
        match (action.verb, action.arguments.first().copied()) {
            ("fill", Some(r#""/new""#)) => self.mode.has_writable_root(),
            ("fill", Some(r#""/data/file""#)) => self.mode.has_writable_root() && !has_data,
            ("open", Some(r#""/out/new""#)) => !self.case.has("write") || self.case.has("judged"),
            // They succeed and do nothing.
            ("setuid" | "setresuid" | "setgroups" | "chown", _) => {
                self.mode.root_inside() == Some(RootInside::OneId)
            }
            _ => false,
        }
    }

    /// By a trap, or by a page that the kernel could not give it under a tight limit.
    fn may_signal_itself(&self, out: &ExecOutput) -> bool {
        match out.signal {
            Some(libc::SIGILL) => self.has(&["crash"]),
            Some(libc::SIGSEGV) => self.limits.memory < Some(1 << 20),
            _ => false,
        }
    }

    fn kills_for_output(&self) -> bool {
        self.limits.on_output_limit == Some(OnOutputLimit::Kill)
    }

    fn has(&self, verbs: &[&str]) -> bool {
        self.actions.iter().any(|action| verbs.contains(&action.verb))
    }

    fn done(&self) -> impl Iterator<Item = (&Action<'_>, i64)> {
        self.trace.results.iter().filter_map(|(index, result)| Some((self.actions.get(*index)?, *result)))
    }
}

fn is_cut(out: &ExecOutput) -> bool {
    out.stdout.is_truncated() || out.stderr.is_truncated()
}
