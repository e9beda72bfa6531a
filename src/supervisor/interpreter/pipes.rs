//! The two pipes on which an interpreter takes cells and answers them.

use super::events::EventQueue;
use crate::language::cells::{Progress, ReplyParser};
use crate::supervisor::supervised::RequestPipes;

pub(super) struct CellPipes(pub RequestPipes);

pub(super) enum NoReply {
    Closed,
    Invalid,
}

impl CellPipes {
    /// Returns once `parser` has the whole reply. Until then it passes on the cell's events.
    pub async fn ask(
        &self,
        request: &[u8],
        parser: &mut ReplyParser,
        events: &mut EventQueue,
    ) -> Result<(), NoReply> {
        tokio::select! {
            written = self.0.requests.write(request) => written.map_err(|_| NoReply::Closed)?,
            never = events.forward() => never,
        }
        let mut bytes = Vec::new();
        loop {
            let is_open = tokio::select! {
                is_open = self.0.read(&mut bytes) => is_open,
                never = events.forward() => never,
            };
            if !is_open {
                return Err(NoReply::Closed);
            }
            let shown = parser.reply.displays.len();
            let progress = parser.advance(&mut bytes).ok_or(NoReply::Invalid)?;
            events.display(&parser.reply.displays[shown..]);
            if progress == Progress::Complete {
                return Ok(());
            }
        }
    }
}
