//! Typed messages between the supervisor, the launcher, init and a command that has not yet exec'd.
//!
//! Each sandbox and each command has a socket of its own to the launcher, so closing one is the
//! request to kill what it stands for. A job travels on a further socket that the launcher and init
//! pass along unread, which keeps guest code and data out of their memory.

mod channel;
pub(crate) mod copy;
mod cpus;
pub(crate) mod files;
mod image;
pub(crate) mod layer;
mod limit_files;
mod plan;
pub(crate) mod review;
mod rlimits;

use std::ffi::OsString;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use channel::{Channel, KillOnDrop, Received, decode};
pub(crate) use cpus::*;
pub(crate) use image::*;
pub(crate) use limit_files::*;
pub(crate) use plan::*;
pub(crate) use rlimits::{limit_queues, set_rlimit};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The launcher's first message. A helper from another build may lay messages out differently.
pub(crate) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (protocol 15)");

/// The launcher's whole command line, and so init's.
pub(crate) const LAUNCHER_NAME: &std::ffi::CStr = c"stockade-launcher";

/// The most commands that one sandbox runs at once, and the most file calls.
pub(crate) const MAX_COMMANDS: usize = 64;

/// The longest that a sandbox or a command waits for its caller.
pub(crate) const MAX_PREWARM_AGE: Duration = Duration::from_secs(600);

/// How long a command that has been asked to stop has, before it is killed.
pub(crate) const STOP_GRACE: Duration = Duration::from_secs(2);

/// About the most that one core can make the kernel take in a microsecond.
pub(crate) const BYTES_PER_MICROSECOND: u64 = 2000;

/// A time that means the same in every process.
pub(crate) fn monotonic_now() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).try_into().unwrap_or_default()
}

/// Supervisor to launcher, once. The answer is a `Result<HostLayers>`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct LauncherOptions {
    pub cgroup: bool,
    pub landlock: bool,
    pub cgroup_parent: Option<OsString>,
    /// Whether the supervisor's process may be moved into a leaf cgroup.
    pub may_move_supervisor: bool,
    pub uids: Range<u32>,
    /// Whole multiples of [`IMAGE_IDS`]. The first own the cache's files, and the others go to sandboxes.
    pub image_uids: Range<u32>,
}

/// What the launcher will apply to every sandbox.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct HostLayers {
    pub landlock_abi: Option<u32>,
    pub cgroup: Option<CgroupVersion>,
    /// The launcher is real root.
    pub has_root: bool,
    /// The launcher has moved the supervisor to a leaf cgroup, and moves it back when it exits.
    pub has_moved_supervisor: bool,
}

/// Launcher to supervisor, at any time after its answer to [`LauncherOptions`]: a fault that the operator should know of.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct LauncherFault {
    /// One line of at most 512 bytes, with no text from init or a guest.
    pub message: String,
    /// How many faults before this one were not sent, because they came too fast or nobody was reading.
    pub dropped: u64,
}

/// Supervisor to launcher. Untrusted after `Seal`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToLauncher {
    /// Comes with the sandbox's socket. The answer, on that socket, is a `Result<()>`.
    Create {
        plan: Arc<Plan>,
        /// The sandboxes of one group share the CPU as one.
        group: Option<u64>,
        /// Its commands count towards its group's `MeasureCpu`.
        is_metered: bool,
        /// It is built ahead of its caller, who will send `Claim`.
        is_prewarmed: bool,
    },
    /// Comes with a socket for the answer: the CPU time of all the commands that a group has run, as a `Duration`.
    MeasureCpu { group: u64 },
    /// Preloads a plan. It has no effect after `Seal`.
    Allow(Arc<Plan>),
    /// From here on, only a preloaded plan or a narrower one is built. It may also mount one set of
    /// packages from this folder.
    Seal { packages: Option<OsString> },
}

/// On a sandbox's socket.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum SandboxControl {
    /// Comes with the command's socket and its job socket. The answer, on the command's socket, is
    /// a `Result<ExitReport>` once all of its processes are dead.
    StartCommand(CommandSpec),
    /// Comes with a socket for the answer: the memory that outlasts commands, as an `Option<u64>`.
    MeasureMemory,
    /// Starts the life of a sandbox that was built ahead. It may come with a socket for a `Result<()>`.
    Claim(SandboxLimits),
    /// Comes with a socket, which gets a `Result<()>` once every guest command has stopped. They continue when it
    /// closes, or when another is opened.
    Pause,
}

/// A request to measure the memory that no cgroup is charged for.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct MemoryScan {
    pub allowance: u64,
    /// No command with a later id has any part in what is found.
    pub last_command: u64,
    /// The guest's CPU time since the last scan.
    pub cpu: Duration,
    /// Its processes and threads.
    pub tasks: u64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct CommandSpec {
    pub role: Role,
    pub limits: CommandLimits,
    pub clock_mode: ClockMode,
    /// What it leaves running goes on after its report, until its socket closes or asks for a kill. A second report
    /// then follows. It takes effect only with cgroups, and in a plan whose commands may have no timeout.
    pub keeps_background: bool,
}

impl CommandSpec {
    /// For a guest whose processes all end with its main one.
    pub fn guest(limits: CommandLimits, clock_mode: ClockMode) -> Self {
        Self { role: Role::Guest, limits, clock_mode, keeps_background: false }
    }
}

/// When a command's clocks run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ClockMode {
    /// From its start to its end.
    FromStart,
    /// From `CommandControl::StartClocks`. Only a sandbox that is not claimed yet takes such a command.
    Prewarmed,
    /// From its start, and anew from each `CommandControl::BeginCell`, until a `CommandControl::EndCell`.
    PerCell,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Role {
    /// Execs a program.
    Guest,
    /// Serves one file call with Stockade's own code.
    Worker,
    /// Carries the guest's connections, with Stockade's own code.
    Proxy,
}

/// On a command's socket.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) enum CommandControl {
    Signal(i32),
    Kill,
    /// A waiting command has come to rest. The CPU time that it has used so far is not its caller's.
    Ready,
    /// Narrows a waiting command's limits. It may come with a socket for a `Result<()>`.
    Narrow(CommandLimits),
    /// Starts a waiting command's clocks, from this time of [`monotonic_now`].
    StartClocks(Duration),
    /// Starts a cell with this timeout, after which the command has [`STOP_GRACE`] to stop.
    BeginCell(Duration),
    /// Ends a cell. Comes with a socket for what it used, as an `Option<Counters>`.
    EndCell,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct ExitReport {
    pub exit: Exit,
    /// Why the launcher killed the command, if it did.
    pub kill_reason: Option<KillReason>,
    pub duration: Duration,
    pub counters: Counters,
    pub disk_full: bool,
    pub leftovers: Leftovers,
}

impl ExitReport {
    /// For a command that ended by itself, and of which nothing else is known yet.
    pub fn new(exit: Exit, duration: Duration) -> Self {
        let (counters, leftovers) = (Counters::default(), Leftovers::None);
        Self { exit, kill_reason: None, duration, counters, disk_full: false, leftovers }
    }
}

/// What became of the processes that outlived a command's main process. Without cgroups, none are noticed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Leftovers {
    None,
    Killed,
    Kept,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Exit {
    Code(u8),
    Signal(u8),
}

impl Exit {
    pub const KILLED: Self = Self::Signal(9);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum KillReason {
    Timeout,
    CpuTime,
    /// The whole sandbox's time was up.
    Lifetime,
    /// The sandbox was over its allowance of uncharged memory.
    UnchargedMemory,
    Requested,
}

/// What the kernel counted for one command.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Counters {
    pub cpu: Option<Duration>,
    pub peak_memory: Option<u64>,
    /// From wait4(2), where the others are from the cgroup.
    pub peak_rss: Option<u64>,
    pub oom_kills: u64,
    pub forks_refused: u64,
}

/// What wait4(2) says of a process, together with the children that it waited for.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct ProcessUsage {
    pub cpu: Duration,
    /// Of the largest among them, in bytes.
    pub peak_rss: u64,
}

impl Counters {
    pub fn since(&self, before: &Self) -> Self {
        Self {
            cpu: self.cpu.map(|used| used.saturating_sub(before.cpu.unwrap_or_default())),
            peak_memory: self.peak_memory,
            peak_rss: self.peak_rss,
            oom_kills: self.oom_kills.saturating_sub(before.oom_kills),
            forks_refused: self.forks_refused.saturating_sub(before.forks_refused),
        }
    }
}

/// Launcher to init.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToInit {
    /// Comes with the job socket, then the descriptors that lead into the command's cgroup.
    Start {
        id: u64,
        spec: CommandSpec,
        /// No other guest is left in the sandbox. Init cannot tell, because it knows only main processes.
        is_alone: bool,
    },
    Signal {
        id: u64,
        signal: i32,
    },
    /// A waiting command's limits have been narrowed. It may come with a socket for a `Result<()>`.
    Narrow {
        id: u64,
        limits: CommandLimits,
    },
    /// Stops every process but the workers for the pause with this id. With none, they continue.
    Pause(Option<u64>),
    /// The answer is `ScanDone`. An `OverAllowance` may come before it, or later.
    ScanMemory(MemoryScan),
    /// Whether the guest is to stay off one CPU.
    ReserveCpu(bool),
}

/// Init to launcher. Untrusted: init shares a uid with the guest.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum FromInit {
    /// Comes with a mount namespace, and is believed only before `Built`.
    Template {
        source_hash: u64,
    },
    /// For a sandbox that is built ahead, it comes with the means to shrink the disk.
    Built(Result<()>),
    NotStarted {
        id: u64,
        error: Error,
    },
    Exited {
        id: u64,
        exit: Exit,
        usage: ProcessUsage,
        disk_full: bool,
    },
    Paused(u64),
    ScanDone {
        /// The guest is not cleared yet, so the next scan is needed even if it stays idle.
        is_provisional: bool,
    },
    OverAllowance {
        last_command: u64,
    },
}

/// Init to the supervisor, on a socket for each command, which closes once no process is under the command's
/// filter. Untrusted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum CallReport {
    /// With the call's number.
    Refused(i32),
    /// A call through another architecture.
    Foreign,
    /// The sandbox's first `splice` or `sendfile` waits for the answer, a `()`.
    Splice,
}

/// Supervisor to a command, on its job socket.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ExecSpec {
    /// Programs to try in turn, if the sandbox lacks the first of `argv`.
    pub fallbacks: Vec<OsString>,
    pub argv: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    pub cwd: OsString,
    pub terminal: Option<TerminalSize>,
    /// Standard error is the same pipe as standard output.
    pub merges_output: bool,
    /// The soft `RLIMIT_STACK`.
    pub stack: u64,
    pub user: Option<User>,
    /// What the descriptor that comes with the job is for, if one does.
    pub passed_as: PassedAs,
    /// It writes these first.
    pub files: Vec<SmallFile>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct SmallFile {
    pub path: OsString,
    /// `None` for a folder.
    pub content: Option<Arc<Vec<u8>>>,
    pub executable: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum PassedAs {
    Stdin,
    /// It is the pipe to the standard input of a command in another sandbox, which writes to this one's in turn.
    Stdout,
    /// A prewarmed Python inherits it, and finds its number in a variable.
    Spare,
}

/// See [`PassedAs::Spare`].
pub(crate) const SPARE_INPUT_VARIABLE: &str = "STOCKADE_INPUT";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

/// A command to the supervisor, on its job socket, which closes at the exec. Untrusted.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum FromCommand {
    /// Every layer is on. Comes with the supervisor's ends of a guest's pipes, then the proxy's listening socket if
    /// there is one, then the socket for [`CallReport`]s.
    Confined {
        /// In the sandbox's pid namespace.
        pid: u32,
    },
    /// Comes with the terminal's master side.
    Terminal,
    /// The kernel refused memory to a step before the exec.
    OutOfMemory,
    Failed(Error),
}

/// The report of a step that failed before the exec. By then the memory limit applies.
pub(crate) fn setup_error<E: Into<std::io::Error>>(what: &'static str) -> impl Fn(E) -> FromCommand {
    move |cause| match cause.into() {
        cause if cause.kind() == std::io::ErrorKind::OutOfMemory => FromCommand::OutOfMemory,
        cause => FromCommand::Failed(Error::internal(what, cause)),
    }
}

/// The two generations of the kernel's cgroups.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CgroupVersion {
    /// A hierarchy for each controller.
    V1,
    /// The unified hierarchy.
    V2,
}
