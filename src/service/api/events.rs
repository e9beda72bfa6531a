//! The events of a running job, sent as server-sent events or over a WebSocket.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;
use stockade::{CellEvent, CellOutput, Chunk, Event, ExecOutput, Rich};

use super::job::Encoding;
use crate::service::failure::{ApiResult, Failure};

/// A result that serializes its streams in the encoding that the client asked for.
pub(super) struct EncodedOutput(pub ExecOutput, pub Encoding);

#[derive(Serialize)]
pub(super) struct Piece {
    pub data: String,
    /// Where a background process's output goes on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_offset: Option<u64>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum JobEvent {
    Start {
        id: String,
    },
    Stdout(Piece),
    Stderr(Piece),
    /// This much of a background process's output was gone before it could be sent.
    Skipped {
        bytes: u64,
    },
    Display(Box<Rich>),
    Result(Box<EncodedOutput>),
    CellResult(Box<CellOutput>),
    Case(Box<RawValue>),
    Judgement(Box<RawValue>),
    Error {
        error: Failure,
    },
    /// A WebSocket message was not understood, and the command goes on.
    Rejected {
        error: Failure,
    },
}

impl Serialize for EncodedOutput {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.1 {
            Encoding::Utf8 => self.0.serialize(serializer),
            Encoding::Base64 => self.0.with_base64().serialize(serializer),
        }
    }
}

impl JobEvent {
    /// `None` for a chunk that holds only the start of a UTF-8 character.
    pub fn from_event(event: &Event, encoding: Encoding) -> Option<Self> {
        match event {
            Event::Stdout(chunk) => Self::from_chunk(chunk, encoding, Self::Stdout),
            Event::Stderr(chunk) => Self::from_chunk(chunk, encoding, Self::Stderr),
            _ => None,
        }
    }

    pub fn from_cell_event(event: CellEvent) -> Option<Self> {
        match event {
            CellEvent::Stdout(chunk) => Self::from_chunk(&chunk, Encoding::Utf8, Self::Stdout),
            CellEvent::Stderr(chunk) => Self::from_chunk(&chunk, Encoding::Utf8, Self::Stderr),
            CellEvent::Display(rich) => Some(Self::Display(rich)),
            _ => None,
        }
    }

    fn from_chunk(chunk: &Chunk, encoding: Encoding, job_event: fn(Piece) -> Self) -> Option<Self> {
        let data = match encoding {
            Encoding::Utf8 => chunk.text().into_owned(),
            Encoding::Base64 => BASE64_STANDARD.encode(chunk.bytes()),
        };
        (!data.is_empty()).then(|| job_event(Piece { data, next_offset: None }))
    }

    pub fn from_result(result: ApiResult<ExecOutput>, encoding: Encoding) -> Self {
        match result {
            Ok(out) => Self::Result(Box::new(EncodedOutput(out, encoding))),
            Err(error) => Self::Error { error },
        }
    }

    /// Its approximate length as JSON, plus a fixed cost for each event.
    pub fn throttle_cost(&self) -> usize {
        match self {
            Self::Stdout(piece) | Self::Stderr(piece) => 1024 + escaped_length(piece.data.as_bytes()),
            _ => 1024 + self.size(),
        }
    }

    /// The bytes of guest output in it.
    pub fn size(&self) -> usize {
        match self {
            Self::Stdout(piece) | Self::Stderr(piece) => piece.data.len(),
            Self::Result(result) => super::offload::output_size(&result.0),
            Self::Display(rich) => super::offload::rich_size(rich),
            Self::Case(json) | Self::Judgement(json) => json.get().len(),
            Self::CellResult(out) => super::offload::cell_size(out),
            _ => 0,
        }
    }

    pub fn is_last(&self) -> bool {
        matches!(self, Self::Result(_) | Self::CellResult(_) | Self::Judgement(_) | Self::Error { .. })
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Start { .. } => "start",
            Self::Stdout(_) => "stdout",
            Self::Stderr(_) => "stderr",
            Self::Skipped { .. } => "skipped",
            Self::Display(_) => "display",
            Self::Case(_) => "case",
            Self::Result(_) | Self::CellResult(_) | Self::Judgement(_) => "result",
            Self::Error { .. } => "error",
            Self::Rejected { .. } => "rejected",
        }
    }
}

/// An upper bound on the text's length once escaped for JSON.
pub(super) fn escaped_length(text: &[u8]) -> usize {
    text.iter()
        .map(|byte| {
            if matches!(byte, b'\n' | b'"' | b'\\') {
                2
            } else if *byte < 0x20 {
                6
            } else {
                1
            }
        })
        .sum()
}
