//! Lists of held-back changes, for the command and for MCP.

use stockade::{ChangeKind, ChangedFile, Changes};

use super::escape;

/// The most files that a summary lists, without counting those that it flags.
const GENERATED: [&str; 5] = [".git", ".venv", "__pycache__", "node_modules", "target"];
const MAX_LISTED: usize = 20;
const MAX_FLAGGED: usize = 50;

/// The flagged files come again at the end, where a long diff cannot push them off the screen.
pub fn shown(changes: &Changes, diff: &str) -> String {
    let flagged = changes.files.iter().filter(is_flagged).map(|file| format!("  {}\n", line(changes, file)));
    let flagged = String::from_iter(flagged);
    format!("{diff}\n{}{}\n{flagged}", extent(changes), if flagged.is_empty() { "" } else { ". Flagged:" })
}

/// A line for each of the first files, with the flagged ones last.
pub fn summary(changes: &Changes) -> Vec<String> {
    let (flagged, mut plain): (Vec<_>, Vec<_>) = changes.files.iter().partition(is_flagged);
    // What tools write comes last, so that it does not fill the list.
    plain.sort_by_key(|file| file.path.iter().any(|name| GENERATED.iter().any(|known| name == *known)));
    let mut lines = Vec::new();
    for (files, most, rest) in [(plain, MAX_LISTED, "more"), (flagged, MAX_FLAGGED, "more that are flagged")]
    {
        lines.extend(files.iter().take(most).map(|file| format!("  {}", line(changes, file))));
        lines.extend((files.len() > most).then(|| format!("  and {} {rest}", files.len() - most)));
    }
    lines
}

/// Such as "3 changes in /home/a/project".
pub fn extent(changes: &Changes) -> String {
    let count = changes.files.len();
    format!("{count} {} in {}", if count == 1 { "change" } else { "changes" }, folders(changes))
}

pub fn folders(changes: &Changes) -> String {
    Vec::from_iter(changes.folders.iter().map(|folder| escape(&folder.to_string_lossy()))).join(", ")
}

pub fn is_flagged(file: &&ChangedFile) -> bool {
    file.warning.is_some() || file.conflict.is_some()
}

fn line(changes: &Changes, file: &ChangedFile) -> String {
    let kind = match file.kind {
        ChangeKind::Created => "created",
        ChangeKind::Deleted => "deleted",
        _ => "modified",
    };
    let path = if changes.folders.len() > 1 { file.folder.join(&file.path) } else { file.path.clone() };
    let flags =
        String::from_iter(file.warning.iter().chain(&file.conflict).map(|text| format!("  ! {text}")));
    format!("{kind:8} {path:?}{flags}")
}
