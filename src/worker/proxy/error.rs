//! Why a connection ends early, and what the guest is told.

use std::fmt::Display;
use std::io;

use serde::{Deserialize, Serialize};

use crate::error::{Setting, excerpt};
use crate::output::RefusalReason;

/// The longest name in a refusal.
pub(crate) const MAX_CAUSE: usize = 512;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ProxyError {
    /// The policy's answer, which is counted as a denial. The name is safe to print.
    Refused(String, RefusalReason),
    /// A status and its explanation, which holds nothing that the host's own proxy said.
    Failed(u16, String),
    /// A peer has gone.
    Closed,
}

impl ProxyError {
    pub fn refused(name: impl Display, reason: RefusalReason) -> Self {
        Self::Refused(excerpt(&name.to_string()), reason)
    }

    /// The name is the cause, which goes into a status line.
    pub fn no_index(cause: &crate::Error) -> Self {
        let printable = |c: char| if c == ' ' || c.is_ascii_graphic() { c } else { '?' };
        Self::Refused(
            cause.to_string().chars().take(MAX_CAUSE).map(printable).collect(),
            RefusalReason::NoIndex,
        )
    }

    pub(super) fn bad(why: impl Display) -> Self {
        Self::Failed(400, format!("cannot read the request: {why}"))
    }

    pub fn gateway(why: impl Display) -> Self {
        Self::Failed(502, why.to_string())
    }

    /// The status for the guest, and one line that says why.
    pub fn explain(&self) -> Option<(u16, String)> {
        let (status, why) = match self {
            Self::Refused(name, reason) => (403, reason.to_error(name).reword(flag).to_string()),
            Self::Failed(status, why) => (*status, why.clone()),
            Self::Closed => return None,
        };
        Some((status, format!("stockade: {why}")))
    }

    /// The whole HTTP response.
    pub fn response(&self) -> Option<String> {
        let (status, why) = self.explain()?;
        // For a tunnel, most clients show only the status line.
        Some(format!(
            "HTTP/1.1 {status} {why}\r\nContent-Type: text/plain\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{why}\n",
            why.len() + 1
        ))
    }
}

/// The proxy does not know which front started it, and the guest's output is most often read in a terminal.
fn flag(setting: &Setting) -> Option<String> {
    match setting {
        Setting::AllowPrivateHost(host) => Some(format!("--allow-private-host {host}")),
        Setting::AllowHost(host) => Some(format!("--allow-host {host}")),
        _ => None,
    }
}

impl From<io::Error> for ProxyError {
    fn from(_: io::Error) -> Self {
        Self::Closed
    }
}
