//! Passes the caller's standard input to the program.

use std::io::{PipeReader, PipeWriter, Read};
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FileType, OFlags, fcntl_getfl, fstat, makedev};
use rustix::io::Errno;
use rustix::stdio::stdin;
use stockade::{ChildStdin, Error, ErrorCode, Result};
use tokio::runtime::Handle;

use super::terminal::EscapeDetector;
use crate::console;

/// As in `Command::stdin`.
const MAX_FILE_BYTES: i64 = 256 << 20;
const READ_BYTES: usize = 64 << 10;
/// A background job gets no signal when it moves to the foreground, so it polls at this interval.
const FOREGROUND_POLL: Duration = Duration::from_millis(100);

/// The rest of stdin, if that is a regular file that the library would pass on as one. Files in `/proc` have no size,
/// and may never end.
pub fn whole_file() -> Result<Option<Vec<u8>>> {
    let is_small = |size| (1..=MAX_FILE_BYTES).contains(&size);
    let is_file =
        fstat(stdin()).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_file() && is_small(it.st_size));
    // `nohup` leaves a descriptor that is open only for writing.
    if !is_file || fcntl_getfl(stdin()).is_ok_and(|flags| flags & OFlags::RWMODE == OFlags::WRONLY) {
        return Ok(None);
    }
    let mut bytes = Vec::new();
    // It may grow meanwhile.
    let read = std::io::stdin().take(2 * MAX_FILE_BYTES.cast_unsigned()).read_to_end(&mut bytes);
    read.map(|_| Some(bytes)).map_err(|cause| console::bad_request(format!("cannot read stdin: {cause}")))
}

/// The thread is never joined, so an input that stays open does not delay the exit. If `is_needed_later`, it reads
/// no more once the returned pipe is closed.
pub fn pass_through(guest: ChildStdin, is_raw: bool, is_needed_later: bool) -> Result<Option<PipeWriter>> {
    if is_null() {
        return Ok(None);
    }
    let failed = |cause| Error::new(ErrorCode::Internal, format!("cannot relay stdin: {cause}"));
    let (stop, guard) = is_needed_later.then(std::io::pipe).transpose().map_err(failed)?.unzip();
    let runtime = Handle::current();
    let relay = move || copy(&guest, &runtime, is_raw, stop.as_ref());
    std::thread::Builder::new().name("input".into()).spawn(relay).map(|_| guard).map_err(failed)
}

/// Waits for input, and says whether `stop` was closed.
fn is_stopped(stop: &PipeReader) -> bool {
    let mut fds = [PollFd::new(stop, PollFlags::IN), PollFd::from_borrowed_fd(stdin(), PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut fds, None)).is_ok() && !fds[0].revents().is_empty()
}

fn is_null() -> bool {
    fstat(stdin()).is_ok_and(|found| {
        FileType::from_raw_mode(found.st_mode) == FileType::CharacterDevice && found.st_rdev == makedev(1, 3)
    })
}

fn copy(guest: &ChildStdin, runtime: &Handle, is_raw: bool, stop: Option<&PipeReader>) {
    // With SIGTTIN blocked, a background job's read of its terminal fails with EIO and does not stop the job.
    let _ = SigSet::from(Signal::SIGTTIN).thread_block();
    let (mut buffer, mut escape) = (vec![0; READ_BYTES], EscapeDetector::default());
    while !stop.is_some_and(is_stopped) {
        match console::when_ready(stdin(), PollFlags::IN, || rustix::io::read(stdin(), &mut buffer[..])) {
            // `nohup` leaves a descriptor that is open only for writing.
            Ok(0) | Err(Errno::BADF) => return,
            Ok(length) if is_raw && escape.is_in(&buffer[..length]) => {
                let _ = nix::sys::signal::kill(nix::unistd::getpid(), Signal::SIGINT);
            }
            Ok(length) if runtime.block_on(guest.write(&buffer[..length])).is_ok() => {}
            Ok(_) => return,
            Err(Errno::IO) if rustix::termios::tcgetpgrp(stdin()).is_ok() => {
                std::thread::sleep(FOREGROUND_POLL)
            }
            Err(cause) => {
                return console::print_note(&format!("cannot read stdin, so the input ends here: {cause}"));
            }
        }
    }
}
