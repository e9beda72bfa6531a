//! A tool's result, in words and sizes that suit a model.

use base64::prelude::{BASE64_STANDARD, Engine};
use rmcp::model::{CallToolResult, ContentBlock};
use stockade::{Note, Result};

/// The bytes of one part, such as a stream. A policy's `output` limit would fill a model's context.
pub(super) const MAX_TEXT: usize = 24 << 10;
const MAX_IMAGES: usize = 16;
/// In base64, this is the 5 MiB that model providers commonly accept.
pub(super) const MAX_IMAGE: usize = 15 << 18;

#[derive(Default)]
pub(super) struct Answer {
    text: String,
    images: Vec<ContentBlock>,
    pub is_failure: bool,
}

/// By its first bytes, since a guest can call anything an image.
pub(super) fn image_kind(bytes: &[u8]) -> Option<&'static str> {
    let kinds = [(&b"\x89PNG\r\n\x1a\n"[..], "image/png"), (b"\xff\xd8\xff", "image/jpeg")];
    kinds.into_iter().find(|(start, _)| bytes.starts_with(start)).map(|(_, kind)| kind)
}

impl Answer {
    /// Adds text on a line of its own. Of a long one, that is the start and the end.
    pub fn say(&mut self, text: &str) {
        if !self.text.is_empty() && !self.text.ends_with('\n') && !text.is_empty() {
            self.text.push('\n');
        }
        if text.len() <= MAX_TEXT {
            return self.text.push_str(text);
        }
        let (head, tail) =
            (text.floor_char_boundary(MAX_TEXT / 2), text.ceil_char_boundary(text.len() - MAX_TEXT / 2));
        let gap = "\n[... truncated. To see it all, write it to a file and read that in parts ...]\n";
        self.text.extend([&text[..head], gap, &text[tail..]]);
    }

    pub fn part(&mut self, label: &str, text: &str) {
        if !text.is_empty() {
            self.say(&format!("[{label}]"));
            self.say(text);
        }
    }

    pub fn note(&mut self, text: &str) {
        self.say(&format!("stockade: {text}"));
    }

    pub fn explain(&mut self, notes: Vec<Note>) {
        notes.iter().for_each(|note| self.note(&note.with_advice()));
    }

    pub fn image(&mut self, bytes: &[u8]) {
        match image_kind(bytes) {
            None => self.note("an image was left out, because it is neither PNG nor JPEG."),
            Some(_) if bytes.len() > MAX_IMAGE => {
                self.note("an image over 3.75 MiB was left out. Make it smaller.")
            }
            Some(_) if self.images.len() >= MAX_IMAGES => {
                self.note("an image was left out. Show 16 at a time.")
            }
            Some(kind) => self.images.push(ContentBlock::image(BASE64_STANDARD.encode(bytes), kind)),
        }
    }

    pub fn finish(mut self, done: Result<()>) -> CallToolResult {
        if let Err(error) = &done {
            self.note(&error.to_string());
        }
        if self.text.is_empty() && self.images.is_empty() {
            self.say("(no output)");
        }
        let text = (!self.text.is_empty()).then(|| ContentBlock::text(self.text));
        let content = text.into_iter().chain(self.images).collect();
        if self.is_failure || done.is_err() {
            CallToolResult::error(content)
        } else {
            CallToolResult::success(content)
        }
    }
}
