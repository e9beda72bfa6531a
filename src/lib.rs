//! Runs untrusted code on Linux behind namespaces, Landlock, a seccomp allowlist and cgroups.
//!
//! Every layer is on by default. If one cannot be applied, nothing runs, and the [`Error`] names the
//! layer and the fix. Whatever the guest does is an `Ok(`[`ExecOutput`]`)`.
//!
//! ```
//! use stockade::{Command, Policy, Program, Stockade};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> stockade::Result<()> {
//! let stockade = Stockade::new().await?;
//! let policy = Policy::default();
//!
//! // One program, in a sandbox of its own.
//! let out = stockade.run(&policy, Program::new("python", "print(6 * 7)")).await?;
//! assert_eq!((out.exit_code, out.stdout.text().trim()), (0, "42"));
//!
//! // Many commands, in a sandbox that keeps its files.
//! let sandbox = stockade.sandbox(&policy).await?;
//! sandbox.write_file("a.txt", b"hello").await?;
//! let out = sandbox.exec(Command::new("wc").args(["-c", "a.txt"])).await?;
//! assert_eq!(out.stdout.text(), "5 a.txt\n");
//! # Ok(())
//! # }
//! ```
//!
//! Dropping a future, a [`Child`] or the last clone of a [`Sandbox`] kills what it owns.
//!
//! There is no second binary to install: [`Stockade::new`] runs the program's own executable again,
//! and this crate takes that process over before `main`. The calls need a tokio runtime with its I/O
//! and time drivers.

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("Stockade runs only on Linux, on x86_64 and aarch64");

#[cfg(feature = "adk")]
pub mod adk;
mod discovery;
mod egress;
mod error;
mod fs;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod host;
mod image;
mod jail;
mod language;
mod output;
mod packages;
mod policy;
mod supervisor;
mod task;
mod toml_errors;
mod wire;
mod worker;

pub use error::{Error, ErrorCode, Layer, Origin, Result, Setting};
pub use language::Language;
pub use output::{
    CaseResult, CellOutput, CellStatus, ChangedFile, Changes, Denial, DenialKind, Enforced, Exception,
    ExecOutput, Frame, Judgement, Limit, Note, Output, Rich, RootInside, SecretUse, Stage, Status, Usage,
    Verdict,
};
#[doc(hidden)]
pub use policy::secrets::SecretTable;
pub use policy::{Background, Limits, OnOutputLimit, Policy, Secret};
#[doc(hidden)]
pub use supervisor::Subscription;
#[doc(hidden)]
pub use supervisor::files::{Described, Watch, WatchEvent};
pub use supervisor::files::{DirEntry, FileReader, FileWriter, Metadata, Snapshot, Snapshots};
pub use supervisor::images::{Build, BuildEvent, Image, Images, PullProgress};
pub use supervisor::interpreter::{Cell, CellEvent, Interpreter, RunningCell};
pub use supervisor::{
    BackgroundProcess, Builder, ChangeStore, Child, ChildStdin, Chunk, Event, Forward, Judging, Pool,
    PoolStats, ProcessOutput, Sandbox, Shell, ShellCommand, Stockade,
};
pub use task::{Case, Command, Compare, Judge, Manifest, Program, Task, TestData};
pub use wire::CgroupVersion;
#[doc(hidden)]
pub use wire::files::WatchEventKind;
pub use wire::files::{Change, ChangeKind, FileKind};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/guides/rust.md")]
#[doc = include_str!("../docs/guides/interpreter.md")]
#[doc = include_str!("../docs/guides/pool.md")]
#[doc = include_str!("../docs/guides/background.md")]
#[doc = include_str!("../docs/guides/judging.md")]
struct Manual;
