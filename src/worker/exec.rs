//! The last steps before a guest's code runs: read the job, connect its streams, and exec.

use std::convert::Infallible;
use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rustix::fs::Mode;
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;

use crate::error::diagnosis::exec_error;
use crate::wire::{
    Channel, DEFAULT_STACK, ExecSpec, FromCommand, PassedAs, Received, SPARE_INPUT_VARIABLE, SmallFile,
    TerminalSize, User, setup_error,
};
use crate::{Error, ErrorCode};

/// Returns only if the guest did not start.
pub(super) fn exec(supervisor: &Channel, pipes: Vec<OwnedFd>) -> Result<Infallible, FromCommand> {
    let received = supervisor.receive().and_then(|job| job.ok_or(io::ErrorKind::UnexpectedEof.into()));
    let Received::<ExecSpec> { message: mut job, mut fds } = received.map_err(setup_error("read the job"))?;
    let streams = match job.terminal {
        Some(size) => open_terminal(supervisor, size).map_err(setup_error("open a terminal"))?,
        None => pipes,
    };
    dup_streams(&streams, &mut job).map_err(setup_error("connect the standard streams"))?;
    let passed = fds.pop();
    passed.iter().try_for_each(|file| pass(file, &mut job)).map_err(setup_error("connect a stream"))?;
    if let Some(user) = job.user.take() {
        switch_user(user, &streams, &mut job).map_err(FromCommand::Failed)?;
    }
    for file in std::mem::take(&mut job.files) {
        write(&file).map_err(|cause| FromCommand::Failed(Error::file("write", &file.path, cause)))?;
    }
    rustix::process::chdir(&*job.cwd).map_err(|cause| {
        FromCommand::Failed(Error::file("enter the working directory", &job.cwd, cause).with_field("cwd"))
    })?;
    // A policy may deny the call, which matters only if it also changes the limit.
    if job.stack != DEFAULT_STACK {
        set_stack(job.stack).map_err(FromCommand::Failed)?;
    }
    let mut fallbacks = std::mem::take(&mut job.fallbacks).into_iter();
    loop {
        match (search_and_exec(&job), fallbacks.next(), job.argv.first_mut()) {
            (FromCommand::Failed(error), Some(next), Some(program))
                if error.code() == ErrorCode::ProgramNotFound =>
            {
                *program = next
            }
            (failure, ..) => return Err(failure),
        }
    }
}

/// Nothing has run in the sandbox yet, so no link is in the way. Of the calls that a policy can deny, this makes only
/// those that the supervisor has checked.
fn write(file: &SmallFile) -> io::Result<()> {
    let path = Path::new(&file.path);
    let folder = if file.content.is_some() { path.parent().unwrap_or(path) } else { path };
    for folder in Vec::from_iter(folder.ancestors()).into_iter().rev().skip(2) {
        // Any real failure shows again when something is put in it.
        let _ = rustix::fs::mkdir(folder, Mode::from_raw_mode(0o777));
    }
    let Some(content) = &file.content else { return Ok(()) };
    let mode = if file.executable { 0o777 } else { 0o666 };
    File::options().write(true).create_new(true).mode(mode).open(path)?.write_all(content)
}

fn set_stack(bytes: u64) -> Result<(), Error> {
    let set = |(_, hard)| setrlimit(Resource::RLIMIT_STACK, bytes, hard);
    getrlimit(Resource::RLIMIT_STACK).and_then(set).map_err(|cause| {
        Error::request(format!("cannot set the limit: {cause}")).with_field("stack").with_hint(
            "Start Stockade with a higher `ulimit -Hs`, under a policy that does not deny prlimit64",
        )
    })
}

/// The user's own variables go in where the job has none.
fn switch_user(user: User, streams: &[OwnedFd], job: &mut ExecSpec) -> Result<(), Error> {
    let account = user.look_up()?;
    // Lets `/dev/stdout` be opened after any change of user. A pipe has no name, so no other user can reach it. A
    // terminal has one, and goes to its user instead. Where these fail, there is only one user.
    for stream in streams {
        let _ = match job.terminal {
            Some(_) => std::os::unix::fs::fchown(stream, Some(account.ids.uid), None),
            None => rustix::fs::fchmod(stream, Mode::from_raw_mode(0o666)).map_err(Into::into),
        };
    }
    for (name, value) in [("HOME", &account.home), ("USER", &account.name), ("LOGNAME", &account.name)] {
        if !job.env.iter().any(|(set, _)| set == name) {
            job.env.push((name.into(), value.into()));
        }
    }
    super::users::switch_to(&account)
}

fn open_terminal(supervisor: &Channel, size: TerminalSize) -> io::Result<Vec<OwnedFd>> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&master)?;
    let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    rustix::termios::tcsetwinsize(&slave, size)?;
    rustix::process::ioctl_tiocsctty(&slave)?;
    supervisor.send(&FromCommand::Terminal, &[master.as_fd()])?;
    Ok(vec![slave.try_clone()?, slave.try_clone()?, slave])
}

/// Every other descriptor is close-on-exec, so these are all that the guest inherits. An interpreter has a
/// fourth, whose number is its last argument.
fn dup_streams(streams: &[OwnedFd], job: &mut ExecSpec) -> io::Result<()> {
    let [stdin, stdout, stderr, more @ ..] = streams else { return Err(io::ErrorKind::InvalidData.into()) };
    if let [replies] = more {
        rustix::io::fcntl_setfd(replies, rustix::io::FdFlags::empty())?;
        job.argv.push(replies.as_raw_fd().to_string().into());
    }
    rustix::stdio::dup2_stdin(stdin)?;
    rustix::stdio::dup2_stdout(stdout)?;
    Ok(rustix::stdio::dup2_stderr(if job.merges_output { stdout } else { stderr })?)
}

fn pass(file: &OwnedFd, job: &mut ExecSpec) -> rustix::io::Result<()> {
    match job.passed_as {
        PassedAs::Stdin => rustix::stdio::dup2_stdin(file),
        PassedAs::Stdout => {
            // So that the other command, which has another host uid, can open its `/dev/stdout`.
            let _ = rustix::fs::fchmod(rustix::stdio::stdin(), Mode::from_raw_mode(0o666));
            rustix::stdio::dup2_stdout(file)
        }
        PassedAs::Spare => {
            job.env.push((SPARE_INPUT_VARIABLE.into(), file.as_raw_fd().to_string().into()));
            rustix::io::fcntl_setfd(file, rustix::io::FdFlags::empty())
        }
    }
}

/// Searches the guest's `PATH` as a shell does. The guest's environment first applies in the exec.
fn search_and_exec(job: &ExecSpec) -> FromCommand {
    let program = job.argv.first().cloned().unwrap_or_default();
    let path = job.env.iter().find(|(name, _)| name == "PATH").map_or(OsStr::new(""), |(_, path)| path);
    let candidates: Vec<_> = if program.as_bytes().contains(&b'/') {
        vec![program.clone()]
    } else {
        std::env::split_paths(path).map(|folder| folder.join(&program).into_os_string()).collect()
    };
    let pairs = job.env.iter().map(|(name, value)| [&**name, value].join(OsStr::new("=")));
    let (Some(argv), Some(env), Some(files)) =
        (c_strings(job.argv.iter().cloned()), c_strings(pairs), c_strings(candidates))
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
