//! The two pipes on which an interpreter takes cells and answers them.

use std::io;
use std::os::fd::OwnedFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::language::cells::{self, Heard, Reply};
use crate::supervisor::streams::{self, Inlet, OpenInlet};

const CHUNK: usize = 64 << 10;

pub(super) struct Line {
    requests: OpenInlet,
    replies: AsyncFd<OwnedFd>,
}

pub(super) enum Silence {
    Closed,
    Nonsense,
}

impl Line {
    pub fn new(requests: Inlet, replies: OwnedFd) -> io::Result<Self> {
        Ok(Self { requests: requests.open()?, replies: streams::watch(replies, Interest::READABLE)? })
    }

    pub async fn ask(&self, number: u32, request: &[u8]) -> Result<Box<Reply>, Silence> {
        self.requests.write(request).await.map_err(|_| Silence::Closed)?;
        let mut bytes = Vec::new();
        loop {
            bytes.reserve(CHUNK);
            let mut ready = self.replies.readable().await.map_err(|_| Silence::Closed)?;
            // A hang-up stays ready for good, so waiting for more after one would spin.
            let is_hung_up = ready.ready().is_read_closed();
            match ready.try_io(|fd| Ok(rustix::io::read(fd, rustix::buffer::spare_capacity(&mut bytes))?)) {
                Ok(Ok(1..)) => {}
                Err(_) if !is_hung_up => continue,
                _ => return Err(Silence::Closed),
            }
            match cells::hear(number, &bytes) {
                Heard::Part => tokio::task::coop::consume_budget().await,
                Heard::Whole(reply) => return Ok(reply),
                Heard::Nonsense => return Err(Silence::Nonsense),
            }
        }
    }
}
