//! The command's log: a `tracing` subscriber that writes one line on stderr for each event.

mod format;
mod queue;

use std::sync::OnceLock;

use clap::{Args, ValueEnum};
pub use format::LogFormat;
#[cfg(feature = "service")]
pub use format::timestamp;
pub use queue::LineQueue;
use rustix::fs::{FileType, fstat};
use stockade::{Error, ErrorCode, Result};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

use crate::console::StdStream;

/// The target of the events that scripts wait for, such as the listening address. They are written at every
/// `--log-level`, and in the text format they have no time or level, so that they start with `stockade: `.
pub const STATUS: &str = "stockade::status";
/// How many lines are queued for a stalled reader. Later ones are dropped, and counted.
const MAX_QUEUED_LINES: usize = 4096;

static STDERR: OnceLock<LogWriter> = OnceLock::new();

#[derive(Default, Args)]
#[command(next_help_heading = "Log")]
pub struct LogOptions {
    /// What to log on stderr [default: info for serve, warn for mcp, otherwise off]
    #[arg(long, value_name = "LEVEL")]
    log_level: Option<LogLevel>,
    /// The form of each log line [default: text]
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogLevel {
    Off,
    Error,
    Warn,
    Info,
    Debug,
}

enum LogWriter {
    /// A regular file has no reader to wait for. Writing at once means that a crash loses nothing, and that a
    /// request's lines are there before its response.
    File,
    Queue(LineQueue),
}

impl LogOptions {
    /// Installs the subscriber, which may start a thread. Does nothing if no log is wanted.
    pub fn install(&self, default_level: LogLevel) -> Result<()> {
        let level = match self.log_level.unwrap_or(default_level) {
            LogLevel::Off if default_level == LogLevel::Off => return Ok(()),
            LogLevel::Off => LevelFilter::OFF,
            LogLevel::Error => LevelFilter::ERROR,
            LogLevel::Warn => LevelFilter::WARN,
            LogLevel::Info => LevelFilter::INFO,
            LogLevel::Debug => LevelFilter::DEBUG,
        };
        let failed = |cause: &dyn std::fmt::Display| {
            Error::new(ErrorCode::Internal, format!("cannot start the log: {cause}"))
        };
        let writer = LogWriter::open().map_err(|cause| failed(&cause))?;
        STDERR.get_or_init(|| writer);
        // Dependencies' events are left out, because some quote whole requests.
        let filter = Targets::new().with_target("stockade", level).with_target(STATUS, LevelFilter::INFO);
        let lines = format::LineLayer { format: self.log_format.unwrap_or(LogFormat::Text), write };
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(lines).with(filter))
            .map_err(|cause| failed(&cause))
    }
}

impl LogWriter {
    fn open() -> std::io::Result<Self> {
        match fstat(rustix::stdio::stderr()).map(|stat| FileType::from_raw_mode(stat.st_mode)) {
            Ok(FileType::RegularFile) => Ok(Self::File),
            _ => LineQueue::start("log", StdStream::Stderr, MAX_QUEUED_LINES).map(Self::Queue),
        }
    }
}

/// Writes a line as it is, in order with the log's own lines.
pub fn write(line: String) {
    match STDERR.get() {
        Some(LogWriter::Queue(queue)) => queue.push(line),
        _ => _ = StdStream::Stderr.write(line.as_bytes()),
    }
}

/// How many lines were dropped, because the reader of stderr stalled or closed it.
#[cfg(feature = "service")]
pub fn dropped() -> u64 {
    match STDERR.get() {
        Some(LogWriter::Queue(queue)) => queue.dropped(),
        _ => 0,
    }
}

/// Waits a bounded time for the queued lines to be written.
pub fn flush() {
    if let Some(LogWriter::Queue(queue)) = STDERR.get() {
        queue.flush();
    }
}
