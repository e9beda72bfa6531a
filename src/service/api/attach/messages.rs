//! The messages that a client sends.

use axum::extract::ws::{Message, WebSocket};
use futures_util::StreamExt;
use futures_util::stream::SplitStream;
use serde::Deserialize;
use serde_json::{Map, Value};
use stockade::ErrorCode;

use crate::service::api::body;
use crate::service::api::job::{Encoding, Job, TerminalSize};
use crate::service::api::processes::Signal;
use crate::service::failure::{ApiResult, Failure};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Join {
    pub process: String,
    pub offset: Option<u64>,
    pub encoding: Option<Encoding>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StdinFields {
    data: String,
    encoding: Option<Encoding>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NoFields {}

pub(super) enum ClientMessage {
    Start(Box<Job>),
    Join(Join),
    Stdin(Vec<u8>),
    Eof,
    Resize(TerminalSize),
    Signal(i32),
    Cancel,
}

pub(super) async fn receive(incoming: &mut SplitStream<WebSocket>) -> Option<ApiResult<ClientMessage>> {
    loop {
        return Some(match incoming.next().await? {
            Ok(Message::Text(text)) => parse(text.as_bytes()),
            Ok(Message::Binary(bytes)) => Ok(ClientMessage::Stdin(bytes.into())),
            Ok(Message::Ping(_) | Message::Pong(_)) => continue,
            // axum does not export this error's type, so only its text can be matched.
            Err(cause) if cause.to_string().contains("Message too long") => {
                Err(Failure::new(ErrorCode::TooLarge, "a message has at most 1 MiB")
                    .with_hint("Send input in pieces"))
            }
            Ok(Message::Close(_)) | Err(_) => return None,
        });
    }
}

fn parse(text: &[u8]) -> ApiResult<ClientMessage> {
    fn read<T: serde::de::DeserializeOwned>(fields: Map<String, Value>) -> ApiResult<T> {
        body::read(Value::Object(fields), "message")
    }
    let mut fields: Map<String, Value> = body::parse(text)?;
    match fields.remove("type").as_ref().and_then(Value::as_str) {
        Some("start") => Job::with_terminal(fields, "message").map(|job| ClientMessage::Start(job.into())),
        Some("join") => read(fields).map(ClientMessage::Join),
        Some("stdin") => read(fields)
            .and_then(|input: StdinFields| input.encoding.unwrap_or_default().decode(input.data, "data"))
            .map(ClientMessage::Stdin),
        Some("eof") => read(fields).map(|NoFields {}| ClientMessage::Eof),
        Some("resize") => read(fields).map(ClientMessage::Resize),
        Some("signal") => read(fields).map(|Signal { signal }| ClientMessage::Signal(signal)),
        Some("cancel") => read(fields).map(|NoFields {}| ClientMessage::Cancel),
        _ => Err(Failure::invalid("type", "write start, join, stdin, eof, resize, signal or cancel")),
    }
}
