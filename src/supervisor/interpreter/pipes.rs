//! The two pipes on which an interpreter takes cells and answers them.

use crate::language::cells::{self, ParsedReply, Reply};
use crate::supervisor::supervised::RequestPipes;

pub(super) struct CellPipes(pub RequestPipes);

pub(super) enum NoReply {
    Closed,
    Invalid,
}

impl CellPipes {
    pub async fn ask(&self, number: u32, request: &[u8]) -> Result<Box<Reply>, NoReply> {
        self.0.requests.write(request).await.map_err(|_| NoReply::Closed)?;
        let mut bytes = Vec::new();
        while self.0.read(&mut bytes).await {
            match cells::parse_reply(number, &bytes) {
                ParsedReply::Incomplete => {}
                ParsedReply::Complete(reply) => return Ok(reply),
                ParsedReply::Invalid => return Err(NoReply::Invalid),
            }
        }
        Err(NoReply::Closed)
    }
}
