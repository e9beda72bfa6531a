//! A model sees only the streams and the exit code, so limits and refusals are explained in stderr.

use crate::{ExecOutput, Note, Status};

/// The guest's stderr, followed by a line for each note that may explain a failure.
pub(super) fn with_notes(out: &ExecOutput) -> String {
    let mut text = out.stderr.text().into_owned();
    let notes = out.notes.iter().map(Note::with_advice);
    let stopped =
        (out.status == Status::Cancelled).then(|| "killed, because the sandbox was stopped.".into());
    for line in notes.chain(stopped) {
        if !text.is_empty() && !text.ends_with('\n') {
            text.push('\n');
        }
        text.extend(["stockade: ", &line, "\n"]);
    }
    text
}
