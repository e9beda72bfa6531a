//! One line on a result that may explain a failure.

use serde::ser::{Serialize, SerializeStruct, Serializer};

use super::Stage;
use crate::{Error, Setting};

/// One thing that may explain a failure, from [`ExecOutput::notes`](field@crate::ExecOutput::notes).
///
/// In JSON it also has the `advice` that [`with_advice`](Self::with_advice) adds, or null.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Note {
    /// One line with no full stop at its end, such as `timed out after 30s`.
    pub text: String,
    /// What governs it in a policy: a limit's key, such as `timeout`, `syscalls`, `network` or `background`.
    pub key: Option<&'static str>,
    /// The stage whose limit it is. The disk is the run stage's, also if the compiler filled it.
    pub stage: Stage,
    /// What `text` was made from, if it has a hint that can be reworded.
    refusal: Option<Error>,
}

impl Note {
    pub(crate) fn new(text: String, key: Option<&'static str>, stage: Stage) -> Self {
        Self { text, key, stage, refusal: None }
    }

    /// For a refused connection. Every front has policies, so the hint names a policy's key.
    pub(crate) fn network(refusal: Error, stage: Stage) -> Self {
        Self { refusal: Some(refusal), ..Self::new(String::new(), Some("network"), stage) }
            .reword(Setting::in_policy)
    }

    pub(crate) fn refusal(&self) -> Option<&Error> {
        self.refusal.as_ref()
    }

    /// Words any hint in the text for the users of another front, as [`Error::reword`] does.
    #[must_use]
    pub fn reword(mut self, name: impl Fn(&Setting) -> Option<String>) -> Self {
        if let Some(refusal) = self.refusal.clone() {
            self.text = refusal.reword(name).to_string();
        }
        self
    }

    /// As sentences for a model, which cannot change the policy and is told how to work within it.
    pub fn with_advice(&self) -> String {
        match self.advice() {
            Some(advice) => format!("{}. {advice}.", self.text),
            None => format!("{}.", self.text),
        }
    }

    fn advice(&self) -> Option<&'static str> {
        Some(match self.key? {
            "timeout" | "cpu_time" | "memory" if self.stage == Stage::Compile => {
                "Compile less code at once, and compute less at compile time"
            }
            "timeout" => "Split the work into shorter commands, and run nothing that waits forever",
            "cpu_time" => "Do less work in one command",
            "memory" => "Hold less data at once, or run fewer jobs in parallel",
            "processes" => "Run fewer processes and threads at once",
            "disk" => "Delete files that are no longer needed, in /tmp too",
            "output" => "Print less, or write to a file and read parts of it with head, tail or grep",
            "background" => "Start a server or a watcher as a background process, and not with &",
            "syscalls" | "network" => "Trying again will not help: do the task another way",
            _ => return None,
        })
    }
}

impl Serialize for Note {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut note = serializer.serialize_struct("Note", 4)?;
        note.serialize_field("text", &self.text)?;
        note.serialize_field("key", &self.key)?;
        note.serialize_field("stage", &self.stage)?;
        note.serialize_field("advice", &self.advice())?;
        note.end()
    }
}
