//! Takes init's reports on one command's system calls, and names the refused ones in its result.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use tokio::io::Interest;

use super::pipe::SpliceGate;
use crate::jail::register_fd;
use crate::policy::syscalls;
use crate::wire::{CallReport, Channel};
use crate::{Denial, DenialKind, Error};

/// More than there are system calls, and than the socket can hold reports.
const MAX_REPORTS: usize = 4096;

/// The default is for a command that died before it was confined.
#[derive(Debug, Default)]
pub(super) struct Denials {
    /// To init.
    channel: Option<Channel>,
    gate: Arc<SpliceGate>,
    counts: BTreeMap<CallReport, u64>,
}

impl Denials {
    pub fn new(socket: OwnedFd, gate: Arc<SpliceGate>) -> Self {
        Self { channel: Some(socket.into()), gate, counts: BTreeMap::new() }
    }

    /// Returns only if the socket fails, and the guest must then be killed. Dropping the future loses nothing.
    pub async fn serve(&mut self) -> Error {
        match self.take_all().await {
            Ok(()) => std::future::pending().await,
            Err(cause) => Error::internal("hear of refused system calls", cause),
        }
    }

    async fn take_all(&mut self) -> io::Result<()> {
        let Some(watched) = self.socket()? else { return Ok(()) };
        let watched = register_fd(watched, Interest::READABLE)?;
        while watched.async_io(Interest::READABLE, |_| self.take_one()).await? {
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }

    /// Returns false at the end.
    fn take_one(&mut self) -> io::Result<bool> {
        let Some(channel) = &self.channel else { return Ok(false) };
        match channel.try_receive()?.map(|received| received.message) {
            None => return Ok(false),
            Some(CallReport::Splice) => {
                self.gate.open();
                // It fails only once the command has ended.
                let _ = channel.send(&(), &[]);
            }
            Some(report) if self.counts.len() < MAX_REPORTS => *self.counts.entry(report).or_default() += 1,
            Some(_) => return Err(io::ErrorKind::InvalidData.into()),
        }
        Ok(true)
    }

    /// A copy of the socket, which hangs up once no process is left under the command's filter.
    pub fn socket(&self) -> io::Result<Option<OwnedFd>> {
        self.channel.as_ref().map(|channel| channel.as_fd().try_clone_to_owned()).transpose()
    }

    /// The refused calls, by name.
    pub fn take_list(&mut self) -> Vec<Denial> {
        let _ = (0..MAX_REPORTS).find(|_| !matches!(self.take_one(), Ok(true)));
        let denial = |(report, count)| {
            let name = match report {
                CallReport::Refused(number) => syscalls::name(number),
                _ => syscalls::FOREIGN_CALLS.into(),
            };
            Denial { kind: DenialKind::Syscall, name, count, reason: None }
        };
        let mut list: Vec<_> = std::mem::take(&mut self.counts).into_iter().map(denial).collect();
        list.sort_by(|a, b| a.name.cmp(&b.name));
        list
    }
}
