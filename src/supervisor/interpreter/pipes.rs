//! The two pipes on which an interpreter takes cells and answers them.

use std::io;
use std::os::fd::OwnedFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::language::cells::{self, ParsedReply, Reply};
use crate::supervisor::streams::{self, StdinPipe, StdinWriter};

const CHUNK: usize = 64 << 10;

pub(super) struct CellPipes {
    requests: StdinWriter,
    replies: AsyncFd<OwnedFd>,
}

pub(super) enum NoReply {
    Closed,
    Invalid,
}

impl CellPipes {
    pub fn new(requests: StdinPipe, replies: OwnedFd) -> io::Result<Self> {
        Ok(Self { requests: requests.open()?, replies: streams::watch(replies, Interest::READABLE)? })
    }

    pub async fn ask(&self, number: u32, request: &[u8]) -> Result<Box<Reply>, NoReply> {
        self.requests.write(request).await.map_err(|_| NoReply::Closed)?;
        let mut bytes = Vec::new();
        loop {
            bytes.reserve(CHUNK);
            let mut ready = self.replies.readable().await.map_err(|_| NoReply::Closed)?;
            // `EPOLLHUP` never clears, so waiting for more after one would spin.
            let is_hung_up = ready.ready().is_read_closed();
            match ready.try_io(|fd| Ok(rustix::io::read(fd, rustix::buffer::spare_capacity(&mut bytes))?)) {
                Ok(Ok(1..)) => {}
                Err(_) if !is_hung_up => continue,
                _ => return Err(NoReply::Closed),
            }
            match cells::parse_reply(number, &bytes) {
                ParsedReply::Incomplete => tokio::task::coop::consume_budget().await,
                ParsedReply::Complete(reply) => return Ok(reply),
                ParsedReply::Invalid => return Err(NoReply::Invalid),
            }
        }
    }
}
