//! The lines that say which limit or refusal may be behind a failure, and what lifts it.

use serde_json::json;
use stockade::{ExecOutput, Note, Policy, Stage, Status};

use crate::options::option_for;

pub fn notes(out: &ExecOutput, policy: &Policy, is_all_streamed: bool) -> Vec<String> {
    let is_whole = is_all_streamed && out.stage == Stage::Run && out.status != Status::OutputLimit;
    let notes = out.notes(policy).into_iter();
    notes.filter(|note| !(is_whole && note.key == Some("output"))).map(with_remedy).collect()
}

fn with_remedy(Note { text, key, stage, .. }: Note) -> String {
    match key {
        None | Some("syscalls" | "network") => text,
        Some(key) if stage == Stage::Run => format!("{text}. Raise it with {}", option_for(key)),
        Some(key) => {
            let stage = json!(stage);
            format!("{text}. Raise {key} under [limits.{}] in a policy", stage.as_str().unwrap_or_default())
        }
    }
}
