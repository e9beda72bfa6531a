//! A model sees only the streams and the exit code, so limits and refusals are explained in stderr.

use crate::{ExecOutput, Note, Policy, Status};

/// What the guest wrote, then a line for each thing that may explain a failure.
pub(super) fn explained(out: &ExecOutput, policy: &Policy) -> String {
    let mut text = out.stderr.text().into_owned();
    let notes = out.notes(policy).into_iter().map(with_advice);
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

/// A model cannot change the policy, so it is told how to do with what there is.
fn with_advice(Note { text, key, .. }: Note) -> String {
    let advice = match key {
        Some("timeout") => " Split the work into shorter commands, and run nothing that waits forever.",
        Some("cpu_time") => " Do less work in one command.",
        Some("memory") => " Hold less data at once, or run fewer jobs in parallel.",
        Some("processes") => " Run fewer processes and threads at once.",
        Some("disk") => " Delete files that are no longer needed, in /tmp too.",
        Some("output") => " Print less, or write to a file and read parts of it with head, tail or grep.",
        Some("syscalls" | "network") => " Trying again will not help: do the task another way.",
        _ => "",
    };
    format!("{text}.{advice}")
}
