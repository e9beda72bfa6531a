//! A tool's result, in words and sizes that suit a model.

use base64::prelude::{BASE64_STANDARD, Engine};
use rmcp::model::{CallToolResult, ContentBlock};
use stockade::{ExecOutput, Note, Output, Result, Setting};

use super::image;

/// The limit on one section, such as stdout. A policy's `output` limit is large enough to fill a model's
/// context.
pub(super) const MAX_TEXT_BYTES: usize = 24 << 10;
const MAX_IMAGES: usize = 16;

#[derive(Default)]
pub(super) struct ToolResult {
    text: String,
    images: Vec<ContentBlock>,
    /// Counts rejected images too, since each had to be decoded.
    images_seen: usize,
    pub is_failure: bool,
}

impl ToolResult {
    /// Adds text on a new line. Long text keeps only its start and its end.
    pub fn push_text(&mut self, text: &str) {
        self.push_shortened(text, text.len() as u64);
    }

    /// As [`push_text`](Self::push_text), for a stream that the policy may have truncated already.
    pub fn push_stream(&mut self, label: Option<&str>, stream: &Output) {
        let text = stream.text();
        if let Some(label) = label.filter(|_| !text.is_empty()) {
            self.push_whole(&format!("[{label}]"));
        }
        self.push_shortened(&text, stream.written());
    }

    /// Adds text on a new line. The caller has bounded it.
    pub fn push_whole(&mut self, text: &str) {
        if !self.text.is_empty() && !self.text.ends_with('\n') && !text.is_empty() {
            self.text.push('\n');
        }
        self.text.push_str(text);
    }

    /// As [`push_text`](Self::push_text), for what is left of a text of `true_size` bytes.
    pub fn push_shortened(&mut self, text: &str, true_size: u64) {
        if text.len() <= MAX_TEXT_BYTES {
            return self.push_whole(text);
        }
        let (head, tail) = (
            &text[..text.floor_char_boundary(MAX_TEXT_BYTES / 2)],
            &text[text.ceil_char_boundary(text.len() - MAX_TEXT_BYTES / 2)..],
        );
        let advice = "To see it all, write it to a file and read that in parts";
        self.push_whole(&format!("{head}\n[... truncated from {true_size} bytes. {advice} ...]\n{tail}"));
    }

    pub fn push_section(&mut self, label: &str, text: &str) {
        if !text.is_empty() {
            self.push_text(&format!("[{label}]"));
            self.push_text(text);
        }
    }

    pub fn push_note(&mut self, text: &str) {
        self.push_text(&format!("stockade: {text}"));
    }

    pub fn push_notes(&mut self, notes: &[Note]) {
        notes.iter().for_each(|note| self.push_note(&note.with_advice()));
    }

    /// Names the background process that holds what a command left running, if there is one.
    pub fn push_background(&mut self, out: &ExecOutput) {
        if let Some(id) = &out.background {
            self.push_note(&format!(
                "what it left running is the background process {id}. Read or stop it with the process tool."
            ));
        }
    }

    /// Adds an image. If it is rejected, adds a note with the reason and returns false.
    pub async fn push_image(&mut self, bytes: &[u8]) -> bool {
        self.images_seen += 1;
        let checked = match self.images_seen {
            ..=MAX_IMAGES => image::check(bytes).await,
            _ => Err(format!("there are too many. Show {MAX_IMAGES} at a time.")),
        };
        match &checked {
            Ok(format) => {
                self.images.push(ContentBlock::image(BASE64_STANDARD.encode(bytes), format.media_type()))
            }
            Err(why) => self.push_note(&format!("an image was left out, because {why}")),
        }
        checked.is_ok()
    }

    pub fn finish(mut self, done: Result<()>) -> CallToolResult {
        if let Err(error) = &done {
            self.push_note(&error.clone().reword(for_a_model).to_string());
        }
        if self.text.is_empty() && self.images.is_empty() {
            self.push_text("(no output)");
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

/// A model has its tools and their arguments, and cannot change the policy or the host.
fn for_a_model(setting: &Setting) -> Option<String> {
    match setting {
        Setting::OpenFile | Setting::Command => Some("exec".into()),
        Setting::Language => Some("language".into()),
        _ => None,
    }
}
