//! Bounds the pages that `splice` and `sendfile` leave in pipes and sockets.
//!
//! From a device, a file in `/proc` or a datagram socket, they fill pages that no cgroup is charged for. A socket then
//! keeps a whole page for one byte of it. Nothing shows who holds these pages, so each call counts as the most that it
//! could leave, until the host's own figures clear it. While they do not, further calls are refused, and nobody is
//! killed.

use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixDatagram;

use rustix::net::sockopt;

use super::zones::KernelMemory;

/// `fs.pipe-max-size`, unless the host has changed it.
const MAX_PIPE_BYTES: u64 = 1 << 20;
/// A call's first and last pages may be nearly empty.
const PARTIAL_PAGES: u64 = 2;
/// The most threads that can be in such a call at once.
const MAX_CALLERS: usize = 1024;

#[derive(Default)]
pub(in crate::worker::init) struct SpliceBudget {
    /// The most that the guest can hold.
    held: u64,
    /// The least that the host has had since the guest's first call, and the most that one call can leave.
    baseline: Option<(u64, u64)>,
    /// What each thread's last call could leave, if it may not have ended.
    unfinished: HashMap<u32, u64>,
}

impl SpliceBudget {
    /// Counts the call, if it may go on. `target` is the descriptor that it writes to.
    pub fn admits(&mut self, thread: u32, target: u32, length: u64, allowance: u64) -> bool {
        self.unfinished.remove(&thread);
        let is_over = |this: &Self, most| this.held > most || this.unfinished.len() >= MAX_CALLERS;
        let is_known = self.baseline.is_some() && !is_over(self, allowance) || self.measure().is_ok();
        if !is_known || is_over(self, allowance) {
            // A copy to a file leaves no such page, and libraries fall back only at its start.
            let is_alone = is_only_thread(thread);
            match std::fs::metadata(format!("{thread}/fd/{target}")).ok().filter(|file| file.is_file()) {
                Some(_) if is_alone => return true,
                // Another thread could put a socket behind the descriptor now, so this has a bound too.
                Some(file) if file.len() > 0 && is_known && !is_over(self, allowance + allowance / 2) => {}
                _ => return false,
            }
        }
        let most = self.baseline.map_or(length, |(_, per_call)| length.min(per_call))
            + PARTIAL_PAGES * super::page_size();
        self.held += most;
        self.unfinished.insert(thread, most);
        true
    }

    fn measure(&mut self) -> io::Result<()> {
        // Before the host's figure, so that a call that ends meanwhile counts in one or the other.
        self.unfinished.retain(|thread, _| may_be_splicing(*thread));
        let now = KernelMemory::read()?.pages;
        let (least, per_call) = match self.baseline {
            Some((least, per_call)) => (least.min(now), per_call),
            None => (now, largest_send_buffer()?.max(MAX_PIPE_BYTES)),
        };
        self.baseline = Some((least, per_call));
        self.held = self.held.min(now - least + self.unfinished.values().sum::<u64>());
        Ok(())
    }
}

/// Then nothing can change its descriptors while it waits. The filter refuses a process that would share them.
fn is_only_thread(thread: u32) -> bool {
    let status = std::fs::read(format!("{thread}/status")).unwrap_or_default();
    status.split(|byte| *byte == b'\n').any(|line| line == b"Threads:\t1")
}

/// The file begins with the number of the call in which the thread sleeps, or else says that it is running.
fn may_be_splicing(thread: u32) -> bool {
    match std::fs::read_to_string(format!("{thread}/syscall")) {
        Ok(state) => {
            state.split(' ').next().and_then(|number| number.parse().ok()).is_none_or(|number| {
                ["splice", "sendfile"].contains(&&*crate::policy::syscalls::name(number))
            })
        }
        Err(cause) => cause.kind() == io::ErrorKind::PermissionDenied,
    }
}

/// The kernel clamps the size to `net.core.wmem_max`.
fn largest_send_buffer() -> io::Result<u64> {
    let probe = UnixDatagram::unbound()?;
    sockopt::set_socket_send_buffer_size(&probe, 1 << 30)?;
    Ok(sockopt::socket_send_buffer_size(&probe)? as u64)
}
