//! The one error type. What a guest does is never an error: see [`ExecOutput`](crate::ExecOutput).

use std::fmt;

use serde::{Deserialize, Serialize};

/// A result whose error is Stockade's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Stockade or the request failed. The message names the cause and, where there is one, the fix.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Error {
    code: ErrorCode,
    layer: Option<Layer>,
    message: String,
}

/// The kind of an [`Error`], for programs to match on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorCode {
    /// An argument, a path or a limit in the request is wrong.
    InvalidRequest,
    /// A policy or a language definition is wrong.
    InvalidPolicy,
    /// This host cannot apply a layer, so nothing ran.
    LayerUnavailable,
    /// The language is unknown, or its toolchain is not installed.
    LanguageUnavailable,
    /// The sandbox has no such program.
    ProgramNotFound,
    /// The program exists but cannot be run.
    NotExecutable,
    /// A file, or the sandbox itself, does not exist.
    NotFound,
    /// The guest, or the caller, may not use this file.
    PermissionDenied,
    /// An input is over its size limit.
    TooLarge,
    /// The sandbox has no room for this now.
    OverQuota,
    /// A fault in Stockade, or a host that ran out of something.
    Internal,
    /// The path names a folder, and a file is needed.
    IsAFolder,
    /// The path, or a part of it, is not a folder and needs to be.
    NotAFolder,
    /// Something else has this name.
    AlreadyExists,
    /// The folder still holds something.
    NotEmpty,
    /// The service got no key, or one that it does not know.
    Unauthorized,
    /// The service is shutting down, or is not ready.
    Unavailable,
}

/// One of the walls around a guest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Layer {
    /// The user, mount, pid, net, ipc, uts and cgroup namespaces.
    Namespaces,
    /// An unprivileged uid with no capabilities.
    Identity,
    /// The fresh root and its mounts.
    Root,
    /// The Landlock rules. The operator can waive them.
    Landlock,
    /// The system call filter.
    Seccomp,
    /// The limits on memory, tasks and CPU. The operator can waive them.
    Cgroup,
}

impl Error {
    /// An error of the given kind, for code that builds on Stockade and reports in its form.
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { code, layer: None, message: message.into() }
    }

    /// The kind of error.
    pub fn code(&self) -> ErrorCode {
        self.code
    }

    /// The layer that could not be applied, when the code is [`ErrorCode::LayerUnavailable`].
    pub fn layer(&self) -> Option<Layer> {
        self.layer
    }

    pub(crate) fn request(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::InvalidRequest, message)
    }

    pub(crate) fn policy(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::InvalidPolicy, message)
    }

    pub(crate) fn stopped() -> Self {
        Self::new(ErrorCode::NotFound, "the sandbox has stopped")
    }

    pub(crate) fn too_large(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::TooLarge, message)
    }

    pub(crate) fn internal(what: &str, cause: impl fmt::Display) -> Self {
        Self::new(ErrorCode::Internal, format!("cannot {what}: {cause}"))
    }

    pub(crate) fn unavailable(layer: Layer, cause: impl fmt::Display, fix: &str) -> Self {
        let message = format!("the {layer} layer cannot be applied: {cause}. Fix: {fix}");
        Self { code: ErrorCode::LayerUnavailable, layer: Some(layer), message }
    }

    /// A failed file operation. The path is quoted and escaped, because a guest may have chosen it.
    pub(crate) fn file(
        verb: &str,
        path: impl AsRef<std::path::Path>,
        cause: impl Into<std::io::Error>,
    ) -> Self {
        use std::io::ErrorKind as Kind;
        let (path, cause) = (path.as_ref(), cause.into());
        let code = match cause.kind() {
            Kind::NotFound => {
                return Self::new(ErrorCode::NotFound, format!("cannot {verb} {path:?}: not found"));
            }
            Kind::PermissionDenied | Kind::ReadOnlyFilesystem => ErrorCode::PermissionDenied,
            Kind::StorageFull | Kind::QuotaExceeded | Kind::FileTooLarge => ErrorCode::TooLarge,
            Kind::IsADirectory => ErrorCode::IsAFolder,
            Kind::NotADirectory => ErrorCode::NotAFolder,
            Kind::AlreadyExists => ErrorCode::AlreadyExists,
            Kind::DirectoryNotEmpty => ErrorCode::NotEmpty,
            // No other path or request would fare better.
            _ if matches!(cause.raw_os_error(), Some(libc::EIO | libc::EMFILE | libc::ENFILE)) => {
                ErrorCode::Internal
            }
            _ => ErrorCode::InvalidRequest,
        };
        Self::new(code, format!("cannot {verb} {path:?}: {cause}"))
    }

    /// Drops the middle of a message that a long path has swollen, so that it fits in one packet.
    pub(crate) fn shortened(mut self) -> Self {
        const END: usize = 2000;
        if self.message.len() > 2 * END {
            let cut = self.message.floor_char_boundary(END)
                ..self.message.ceil_char_boundary(self.message.len() - END);
            self.message.replace_range(cut, "…");
        }
        self
    }

    /// The same error with `place` in front of its message.
    pub(crate) fn within(mut self, place: impl fmt::Display) -> Self {
        self.message = format!("{place}: {}", self.message);
        self
    }

    /// The same error with one more sentence.
    pub(crate) fn adding(mut self, sentence: impl fmt::Display) -> Self {
        self.message = format!("{}. {sentence}", self.message);
        self
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Namespaces => "namespaces",
            Self::Identity => "identity",
            Self::Root => "root",
            Self::Landlock => "landlock",
            Self::Seccomp => "seccomp",
            Self::Cgroup => "cgroup",
        })
    }
}

/// Turns a low-level failure into an [`Error`] that says what was being done.
pub(crate) trait Context<T> {
    fn doing(self, what: &str) -> Result<T>;
    fn applying(self, layer: Layer, what: &str, fix: &str) -> Result<T>;
}

impl<T, E: fmt::Display> Context<T> for Result<T, E> {
    fn doing(self, what: &str) -> Result<T> {
        self.map_err(|cause| Error::internal(what, cause))
    }

    fn applying(self, layer: Layer, what: &str, fix: &str) -> Result<T> {
        self.map_err(|cause| Error::unavailable(layer, format_args!("cannot {what}: {cause}"), fix))
    }
}

/// The start of a text that anyone may have chosen, as printable ASCII.
pub(crate) fn excerpt(text: &str) -> String {
    /// Room for the longest host name and its port.
    const MAX: usize = 260;
    text.as_bytes().escape_ascii().take(MAX).map(char::from).collect()
}
