//! What a run did.

mod cell;
mod changes;
mod json;
mod judgement;
mod note;
mod reason;
mod stream;

use std::time::Duration;

pub use cell::{CellOutput, CellStatus, Exception, Frame, Rich};
pub use changes::{ChangedFile, Changes};
pub use judgement::{CaseResult, Judgement, Verdict};
pub use note::Note;
pub(crate) use reason::RefusalReason;
use serde::{Deserialize, Serialize};
pub use stream::Output;
pub(crate) use stream::{Capture, unfinished_character};

use crate::wire::CgroupVersion;

/// The result of a command or a program, whatever it did. It serializes to the documented JSON form.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct ExecOutput {
    /// Why it ended, from the kernel's counters.
    pub status: Status,
    /// The step that ended the job.
    pub stage: Stage,
    /// The guest's own code, 128+N for signal N, 137 for a limit, or 124 for a timeout.
    pub exit_code: i32,
    /// The signal that ended the main process.
    pub signal: Option<i32>,
    /// Whether the status is [`Status::TimedOut`].
    pub timed_out: bool,
    /// Standard output. With a terminal, it holds both streams.
    pub stdout: Output,
    /// Standard error, or the compiler's diagnostics.
    pub stderr: Output,
    /// Wall time.
    pub duration: Duration,
    /// What it used.
    pub usage: Usage,
    /// The limits that it reached, fatally or not.
    pub limits_hit: Vec<Limit>,
    /// What it tried and was refused.
    pub denials: Vec<Denial>,
    /// Each of the policy's [secrets](crate::Secret), and how often it was used.
    pub secrets: Vec<SecretUse>,
    /// The limits, refusals and signal that may explain a failure, which the streams often do not.
    /// A success has none, unless some of its output is missing, a host was refused, or a process was ended.
    pub notes: Vec<Note>,
    /// The layers that were applied to this run.
    pub enforced: Enforced,
    /// The compile step's own result, when there was one and it succeeded.
    pub compile: Option<Box<ExecOutput>>,
    /// The id of the [`BackgroundProcess`](crate::BackgroundProcess) that holds what it left running, under
    /// [`Background::Keep`](crate::Background::Keep).
    pub background: Option<String>,
    /// All that the sandbox has changed in its [reviewed](crate::Policy::review) folders so far. If that could not be
    /// stored, a note says why. The results of the lasting shell and of background processes have none.
    pub changes: Option<Changes>,
    /// The notes that do not follow from the other fields.
    pub(crate) remarks: Vec<Note>,
}

impl ExecOutput {
    /// Whether it exited by itself with code 0.
    pub fn success(&self) -> bool {
        self.status == Status::Exited && self.exit_code == 0
    }

    /// For what a front knows and the library does not.
    #[doc(hidden)]
    pub fn add_note(&mut self, text: &str) {
        self.add_remark(text, None);
    }

    pub(crate) fn add_remark(&mut self, text: impl Into<String>, key: Option<&'static str>) {
        let note = Note::new(text.into(), key, self.stage);
        self.notes.push(note.clone());
        self.remarks.push(note);
    }
}

/// Why a command ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Status {
    /// Its main process exited, with any code.
    Exited,
    /// A signal that no limit sent ended it.
    Signaled,
    /// It ran past its `timeout`.
    TimedOut,
    /// It used up its `cpu_time`.
    CpuLimit,
    /// The kernel killed its main process for memory.
    MemoryLimit,
    /// It wrote more than `output`, under `on_output_limit = "kill"`.
    OutputLimit,
    /// The caller cancelled it, or stopped its sandbox.
    Cancelled,
}

/// A step of a job. Each has limits of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Stage {
    /// Installing packages.
    Install,
    /// Compiling the program.
    Compile,
    /// Running the program or the command.
    Run,
}

/// What all of a command's processes used. A figure that cannot be measured is `None`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// User and system time.
    pub cpu: Option<Duration>,
    /// The most memory in use at once, page cache included.
    pub peak_memory_bytes: Option<u64>,
    /// The same without the page cache of the files that it read and wrote: the `ru_maxrss` of its largest process, or
    /// `peak_memory_bytes` if that is less.
    pub peak_rss_bytes: Option<u64>,
}

/// A limit that a command can reach and survive.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Limit {
    /// The kernel killed a process for memory.
    Memory,
    /// A new process or thread was refused.
    Processes,
    /// The sandbox had no bytes or no inodes left when the command ended.
    Disk,
    /// A stream was longer than its cap.
    Output,
}

/// Something that the guest tried and was refused.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Denial {
    /// What sort of thing it was.
    pub kind: DenialKind,
    /// Its name, such as `mount` or `example.com:443`. A guest chooses a host's, so that is escaped and
    /// cut short.
    pub name: String,
    /// How often it was refused.
    pub count: u64,
    #[serde(skip)]
    pub(crate) reason: Option<RefusalReason>,
}

/// How often one [`Secret`](crate::Secret) was used.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SecretUse {
    /// The name of the guest's variable.
    pub name: String,
    /// How many requests the proxy put it in while this command ran.
    pub uses: u64,
}

/// The sort of a [`Denial`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DenialKind {
    /// A system call, which failed with `EPERM`.
    Syscall,
    /// A connection or a request, which the proxy refused while this command ran.
    Network,
}

/// The layers that were applied. A waived one is `None`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Enforced {
    /// The namespaces that the guest had of its own.
    pub namespaces: &'static [&'static str],
    /// The Landlock version whose rights were enforced.
    pub landlock_abi: Option<u32>,
    /// Whether the command reported that its system call filter was loaded. A command that was
    /// killed before that point never reached its program.
    pub seccomp: bool,
    /// The kind of cgroup that held the limits.
    pub cgroup: Option<CgroupVersion>,
    /// The digest of the image that was the root.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// How the guest was root, if its policy [chose that](crate::Policy::allow_root). Otherwise it had one id and no
    /// capability.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub root_inside: Option<RootInside>,
}

/// What root inside an image is, which depends on the host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RootInside {
    /// Under host root: 65,536 ids of the sandbox's own, and seven capabilities over them.
    IdRange,
    /// Without host root: uid 0 with no capability. Changes of owner and of user succeed and have no effect.
    OneId,
}
