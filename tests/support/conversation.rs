//! Talking to a running command.

use stockade::{Child, Event};

pub async fn tell(child: &Child, text: &str) {
    child.stdin.as_ref().unwrap().write(text).await.unwrap();
}

/// Reads its stdout until `text` has come, and returns all that it read.
pub async fn expect(child: &mut Child, text: &str) -> String {
    let mut heard = String::new();
    while !heard.contains(text) {
        match child.next_event().await {
            Some(Event::Stdout(chunk)) => heard += &chunk.text(),
            other => panic!("expected {text:?}, and got {other:?} after {heard:?}"),
        }
    }
    heard
}
