//! The tools for files.

use std::num::NonZero;

use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde_json::json;
use stockade::{DirEntry, FileKind, Result};

use super::image::ImageFormat;
use super::tool_result::MAX_TEXT_BYTES;
use super::{ToolContext, ToolResult};
use crate::console::bad_request;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ReadFile {
    path: String,
    /// The first line to return, from 1. A long file comes in parts.
    line: Option<NonZero<usize>>,
    /// The most lines to return.
    count: Option<NonZero<usize>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct WriteFile {
    path: String,
    content: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ListDir {
    /// Without it, the workspace.
    path: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ApplyPatch {
    /// As `diff -u` or `git diff` writes it, or in the `*** Begin Patch` form. Paths are relative to the workspace.
    patch: String,
}

pub(super) fn check_is_text(bytes: &[u8]) -> Result<()> {
    match bytes.contains(&0) {
        true => Err(bad_request(format!("this is {} bytes of binary data", bytes.len()))
            .with_hint("Look at it with run_python")),
        false => Ok(()),
    }
}

impl ReadFile {
    pub async fn execute(self, context: &ToolContext, result: &mut ToolResult) -> Result<()> {
        let bytes = context.sandbox.read_file(context.expand_tilde(&self.path)).await?;
        if ImageFormat::of(&bytes).is_some() {
            result.is_failure = !result.push_image(&bytes).await;
            return Ok(());
        }
        check_is_text(&bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        let (first, count) = (self.line.map_or(1, NonZero::get), text.lines().count());
        if first > count.max(1) {
            return Err(bad_request(format!("the file has only {count} lines")).with_field("line"));
        }
        let (mut part, mut next) = (String::new(), first);
        for line in
            text.split_inclusive('\n').skip(first - 1).take(self.count.map_or(usize::MAX, NonZero::get))
        {
            if next > first && part.len() + line.len() > MAX_TEXT_BYTES {
                break;
            }
            part.push_str(line);
            next += 1;
        }
        let shown = &part[..part.floor_char_boundary(MAX_TEXT_BYTES)];
        result.push_text(if bytes.is_empty() { "(the file is empty)" } else { shown });
        if shown.len() < part.len() {
            let length = part.len();
            result.push_note(&format!(
                "line {first} has {length} bytes, and this is its start. Read the rest with exec."
            ));
        }
        if next <= count {
            result.push_note(&format!("the file has {count} lines. For the next part, give line {next}."));
        }
        Ok(())
    }
}

impl WriteFile {
    pub async fn execute(self, context: &ToolContext, result: &mut ToolResult) -> Result<()> {
        let _lock = context.write_lock.lock().await;
        context.sandbox.write_file(context.expand_tilde(&self.path), &self.content).await?;
        result.push_text(&format!("Wrote {} bytes to {}", self.content.len(), self.path));
        Ok(())
    }
}

impl ListDir {
    pub async fn execute(self, context: &ToolContext, result: &mut ToolResult) -> Result<()> {
        let path = self.path.as_deref().filter(|path| !path.is_empty()).unwrap_or(".");
        let entries = context.sandbox.list_dir(context.expand_tilde(path)).await?;
        let lines = Vec::from_iter(entries.iter().map(describe)).join("\n");
        result.push_text(if entries.is_empty() { "(the folder is empty)" } else { &lines });
        Ok(())
    }
}

fn describe(entry: &DirEntry) -> String {
    let name = entry.name.to_string_lossy();
    let name = if name.contains(char::is_control) { format!("{name:?}") } else { name.into() };
    match entry.kind {
        FileKind::File => format!("{name} ({} bytes)", entry.size),
        FileKind::Folder => format!("{name}/"),
        FileKind::Link => format!("{name} (link)"),
        _ => format!("{name} (special)"),
    }
}

impl ApplyPatch {
    pub async fn execute(self, context: &ToolContext, result: &mut ToolResult) -> Result<()> {
        let _lock = context.write_lock.lock().await;
        let changes = context.sandbox.apply_patch(self.patch).await?;
        let lines = changes.iter().map(|change| {
            format!("{} {}", json!(change.kind).as_str().unwrap_or_default(), change.path.display())
        });
        result.push_text(&Vec::from_iter(lines).join("\n"));
        Ok(())
    }
}
