//! Why a connection ends early, and what the guest is told.

use std::fmt::Display;
use std::io;

use crate::error::{Setting, excerpt};
use crate::output::RefusalReason;

const MAX_CAUSE: usize = 512;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum ProxyError {
    /// The policy's answer, which is counted as a denial. The name is safe to print.
    Refused(String, RefusalReason),
    /// A status and its explanation, which holds nothing that the host's own proxy said.
    Failed(u16, String),
    /// A peer has gone.
    Closed,
}

impl ProxyError {
    pub(super) fn refused(name: impl Display, reason: RefusalReason) -> Self {
        Self::Refused(excerpt(&name.to_string()), reason)
    }

    /// The name is the cause, which goes into a status line.
    pub(super) fn no_index(cause: &crate::Error) -> Self {
        let printable = |c: char| if c == ' ' || c.is_ascii_graphic() { c } else { '?' };
        Self::Refused(
            cause.to_string().chars().take(MAX_CAUSE).map(printable).collect(),
            RefusalReason::NoIndex,
        )
    }

    pub(super) fn bad(why: impl Display) -> Self {
        Self::Failed(400, format!("cannot read the request: {why}"))
    }

    pub(super) fn gateway(why: impl Display) -> Self {
        Self::Failed(502, why.to_string())
    }

    /// The whole HTTP response.
    pub(crate) fn response(&self) -> Option<String> {
        let (status, why) = match self {
            Self::Refused(name, reason) => (403, reason.to_error(name).reword(flag).to_string()),
            Self::Failed(status, why) => (*status, why.clone()),
            Self::Closed => return None,
        };
        // For a tunnel, most clients show only the status line.
        let body = format!("stockade: {why}\n");
        Some(format!(
            "HTTP/1.1 {status} {}\r\nContent-Type: text/plain\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
            body.trim_end(),
            body.len()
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
