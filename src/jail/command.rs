//! A child of init, from its fork to its exec.

use std::convert::Infallible;
use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use nix::errno::Errno;
use nix::sys::signal::SigSet;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;

use super::init::InitConfig;
use super::{landlock, rlimits, seccomp};
use crate::error::diagnosis::exec_error;
use crate::wire::{Channel, ClockMode, CommandLimits, ExecSpec, FromCommand, Received, Role, TerminalSize};
use crate::{Error, Layer};

pub(super) struct CommandProcess<'a> {
    pub id: u64,
    pub role: Role,
    pub limits: CommandLimits,
    pub clock_mode: ClockMode,
    pub config: &'a InitConfig<'a>,
    /// On cgroup v1, the command's `tasks` file in each hierarchy. On v2 it was born in its cgroup.
    pub tasks_files: &'a [OwnedFd],
    pub job: &'a Channel,
    pub proxy: Option<BorrowedFd<'a>>,
}

impl CommandProcess<'_> {
    pub fn main(&self) -> i32 {
        let outcome = self.confine().and_then(|pipes| match self.role {
            Role::Guest => self.exec(pipes).map(|never| match never {}),
            Role::Worker => crate::worker::serve(self.job).map_err(FromCommand::Failed),
        });
        let report = match outcome {
            Ok(()) => return 0,
            Err(FromCommand::Failed(error)) => FromCommand::Failed(error.shortened()),
            Err(report) => report,
        };
        // Fails only if the supervisor has given up on this command.
        let _ = self.job.send(&report, &[]);
        125
    }

    /// Applies the layers that each command has for itself, before any of the job is read. Returns the
    /// guest's ends of its pipes.
    ///
    /// The cgroup comes first, so that all that follows is charged to it. The filter comes last, because it
    /// may refuse the calls that the other steps make.
    fn confine(&self) -> Result<Vec<OwnedFd>, FromCommand> {
        let InitConfig { plan, host, .. } = self.config;
        for tasks in self.tasks_files {
            // 0 means the writing thread. That skips `cgroup_threadgroup_rwsem`, the global lock that makes a
            // move by pid slow.
            rustix::io::write(tasks, b"0").map_err(setup_error("join the cgroup"))?;
        }
        if host.cgroup.is_none() {
            rlimits::apply_fallback(self.id, &self.limits).map_err(setup_error("set the fallback limits"))?;
        }
        rlimits::apply().map_err(setup_error("set the process limits"))?;
        // A new session has no controlling terminal, and makes a process group that init can signal.
        rustix::process::setsid().map_err(setup_error("start a session"))?;
        SigSet::empty().thread_set_mask().map_err(setup_error("unblock signals"))?;
        if host.landlock_abi.is_some() {
            landlock::enter_nested_domain().map_err(FromCommand::Failed)?;
        }
        let (pipes, supervisor_ends) = self.make_pipes().map_err(setup_error("make the standard streams"))?;
        let filter = if self.role == Role::Guest { &plan.guest_filter } else { &plan.worker_filter };
        let listener = seccomp::install(filter).map_err(|cause| match cause.kind() {
            io::ErrorKind::OutOfMemory => FromCommand::OutOfMemory,
            _ => FromCommand::Failed(Error::unavailable(
                Layer::Seccomp,
                format!("cannot load the filter: {cause}"),
                "use a kernel with CONFIG_SECCOMP_FILTER, outside any sandbox that has a seccomp listener",
            )),
        })?;
        let fds = Vec::from_iter(
            supervisor_ends.iter().map(AsFd::as_fd).chain(self.proxy).chain([listener.as_fd()]),
        );
        self.job.send(&FromCommand::Confined, &fds).map_err(setup_error("hand over the seccomp listener"))?;
        Ok(pipes)
    }

    /// Returns the guest's ends and the supervisor's. The supervisor gets both ends of stdin, and the read
    /// end of each other pipe.
    ///
    /// They are made here because the kernel counts a pipe's buffers against the user who made it
    /// (`fs.pipe-user-pages-soft`), and shrinks the later pipes of a user who is over that limit.
    fn make_pipes(&self) -> io::Result<(Vec<OwnedFd>, Vec<OwnedFd>)> {
        if self.role == Role::Worker {
            return Ok(Default::default());
        }
        let (stdin, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        let (mut supervisor_ends, mut guest_ends) = (vec![writer, stdin.try_clone()?], vec![stdin]);
        for _ in 0..if self.clock_mode == ClockMode::PerCell { 3 } else { 2 } {
            let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
            supervisor_ends.push(reader);
            guest_ends.push(writer);
        }
        Ok((guest_ends, supervisor_ends))
    }

    fn exec(&self, pipes: Vec<OwnedFd>) -> Result<Infallible, FromCommand> {
        let received = self.job.receive().and_then(|job| job.ok_or(io::ErrorKind::UnexpectedEof.into()));
        let Received::<ExecSpec> { message: mut job, .. } = received.map_err(setup_error("read the job"))?;
        let streams = match job.terminal {
            Some(size) => self.open_terminal(size).map_err(setup_error("open a terminal"))?,
            None => pipes,
        };
        dup_streams(&streams, &mut job.argv).map_err(setup_error("connect the standard streams"))?;
        rustix::process::chdir(&*job.cwd).map_err(|cause| {
            FromCommand::Failed(Error::file("enter the working directory", &job.cwd, cause).with_field("cwd"))
        })?;
        Err(search_and_exec(job))
    }

    fn open_terminal(&self, size: TerminalSize) -> io::Result<Vec<OwnedFd>> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = rustix::pty::openpt(flags)?;
        rustix::pty::unlockpt(&master)?;
        let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
        let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
        rustix::termios::tcsetwinsize(&slave, size)?;
        rustix::process::ioctl_tiocsctty(&slave)?;
        self.job.send(&FromCommand::Terminal, &[master.as_fd()])?;
        Ok(vec![slave.try_clone()?, slave.try_clone()?, slave])
    }
}

/// Every other descriptor is close-on-exec, so these are all that the guest inherits. An interpreter has a
/// fourth, whose number is its last argument.
fn dup_streams(streams: &[OwnedFd], argv: &mut Vec<OsString>) -> io::Result<()> {
    let [stdin, stdout, stderr, more @ ..] = streams else { return Err(io::ErrorKind::InvalidData.into()) };
    if let [replies] = more {
        rustix::io::fcntl_setfd(replies, rustix::io::FdFlags::empty())?;
        argv.push(replies.as_raw_fd().to_string().into());
    }
    rustix::stdio::dup2_stdin(stdin)?;
    rustix::stdio::dup2_stdout(stdout)?;
    Ok(rustix::stdio::dup2_stderr(stderr)?)
}

/// Searches the guest's `PATH` as a shell does. The guest's environment first applies in the exec.
fn search_and_exec(job: ExecSpec) -> FromCommand {
    let program = job.argv.first().cloned().unwrap_or_default();
    let path = job.env.iter().find(|(name, _)| name == "PATH").map_or(OsStr::new(""), |(_, path)| path);
    let candidates: Vec<_> = if program.as_bytes().contains(&b'/') {
        vec![program.clone()]
    } else {
        std::env::split_paths(path).map(|folder| folder.join(&program).into_os_string()).collect()
    };
    let pairs = job.env.into_iter().map(|(name, value)| [name, value].join(OsStr::new("=")));
    let (Some(argv), Some(env), Some(files)) = (c_strings(job.argv), c_strings(pairs), c_strings(candidates))
    else {
        return FromCommand::Failed(Error::request("an argument or a variable holds a NUL byte"));
    };
    let mut errno = Errno::ENOENT;
    for file in &files {
        let Err(cause) = nix::unistd::execve(file, &argv, &env);
        match cause {
            Errno::ENOENT | Errno::ENOTDIR | Errno::ENAMETOOLONG => {}
            Errno::EACCES => errno = cause,
            Errno::ENOMEM => return FromCommand::OutOfMemory,
            _ => return FromCommand::Failed(exec_error(&program, cause)),
        }
    }
    // A file that exists gives ENOENT too, if what would run it does not.
    let mut found = files.iter().map(|file| OsStr::from_bytes(file.as_bytes()));
    let existing = found.find(|file| errno == Errno::ENOENT && Path::new(file).exists());
    FromCommand::Failed(exec_error(existing.unwrap_or(&program), errno))
}

fn c_strings(strings: impl IntoIterator<Item = OsString>) -> Option<Vec<CString>> {
    strings.into_iter().map(|string| CString::new(string.into_vec()).ok()).collect()
}

fn setup_error<E: Into<io::Error>>(what: &'static str) -> impl Fn(E) -> FromCommand {
    move |cause| match cause.into() {
        cause if cause.kind() == io::ErrorKind::OutOfMemory => FromCommand::OutOfMemory,
        cause => FromCommand::Failed(Error::internal(what, cause)),
    }
}
