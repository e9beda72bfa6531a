//! Passes the caller's standard input to the program.

use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};
use rustix::event::PollFlags;
use rustix::fs::{FileType, fstat, makedev};
use rustix::io::Errno;
use rustix::stdio::stdin;
use stockade::{ChildStdin, Error, ErrorCode, Result};
use tokio::runtime::Handle;

use super::terminal::EscapeDetector;
use crate::console;

const READ_BYTES: usize = 64 << 10;
/// A background job gets no signal when it moves to the foreground, so it polls at this interval.
const FOREGROUND_POLL: Duration = Duration::from_millis(100);

/// The thread is never joined, so an input that stays open does not delay the exit.
pub fn pass_through(guest: ChildStdin, is_raw: bool) -> Result<()> {
    if is_null() {
        return Ok(());
    }
    let runtime = Handle::current();
    let thread =
        std::thread::Builder::new().name("input".into()).spawn(move || copy(&guest, &runtime, is_raw));
    thread.map(drop).map_err(|cause| Error::new(ErrorCode::Internal, format!("cannot relay stdin: {cause}")))
}

fn is_null() -> bool {
    fstat(stdin()).is_ok_and(|found| {
        FileType::from_raw_mode(found.st_mode) == FileType::CharacterDevice && found.st_rdev == makedev(1, 3)
    })
}

fn copy(guest: &ChildStdin, runtime: &Handle, is_raw: bool) {
    // With SIGTTIN blocked, a background job's read of its terminal fails with EIO and does not stop the job.
    let _ = SigSet::from(Signal::SIGTTIN).thread_block();
    let (mut buffer, mut escape) = (vec![0; READ_BYTES], EscapeDetector::default());
    loop {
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
