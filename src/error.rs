//! The one error type. What a guest does is never an error: see [`ExecOutput`](crate::ExecOutput).

pub(crate) mod diagnosis;
mod hint;
mod serial;
#[cfg(test)]
mod tests;

use std::fmt;

pub(crate) use hint::Hint;
pub use hint::Setting;
use serde::{Deserialize, Serialize};

/// A result whose error is Stockade's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Stockade or the request failed.
///
/// It displays as a whole message: its [`field`](Self::field), its [`cause`](Self::cause) and its
/// [`hint`](Self::hint). Programs should use those and the [`code`](Self::code), because the words can change.
#[derive(Clone, thiserror::Error)]
#[error("{0}")]
pub struct Error(Box<Parts>);

#[derive(Clone, Serialize, Deserialize)]
struct Parts {
    code: ErrorCode,
    layer: Option<Layer>,
    origin: Option<Origin>,
    field: Option<String>,
    cause: String,
    hint: Hint,
    /// The hint is for whoever runs the host. It follows "Fix: ", and is not a sentence of its own.
    is_host_fix: bool,
}

/// What failed, where the [`ErrorCode`] alone would suggest that the request was wrong.
///
/// A server needs this: its clients choose none of these, and the cause may name a host path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Origin {
    /// A mount cannot be made.
    Mount,
    /// The sandbox stopped, and not at a limit of its policy: a caller stopped it, or its launcher died.
    StoppedSandbox,
    /// Exported files or installed packages cannot be written to their host folder.
    Export,
    /// A snapshot's archive cannot be read, is damaged, or has a newer format.
    SnapshotArchive,
    /// An image at a path on the host, `oci:` or `docker-archive:`, cannot be read or unpacked.
    #[doc(hidden)]
    LocalImage,
    /// A file with a judge's test data cannot be read, or a solution could read it.
    #[doc(hidden)]
    TestData,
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
    /// The service is shutting down or is not ready, or an image's registry cannot be used now.
    Unavailable,
    /// The host has changed a file that held-back changes would replace, so none was applied.
    Conflict,
}

/// One of the layers that confine a guest.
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
    pub fn new(code: ErrorCode, cause: impl Into<String>) -> Self {
        let (cause, hint) = (cause.into(), Hint::default());
        Self(Box::new(Parts {
            code,
            layer: None,
            origin: None,
            field: None,
            cause,
            hint,
            is_host_fix: false,
        }))
    }

    /// The kind of error.
    pub fn code(&self) -> ErrorCode {
        self.0.code
    }

    /// The layer that could not be applied, when the code is [`ErrorCode::LayerUnavailable`].
    pub fn layer(&self) -> Option<Layer> {
        self.0.layer
    }

    /// What failed, if it is one of the few things that the code does not tell apart.
    pub fn origin(&self) -> Option<Origin> {
        self.0.origin
    }

    /// The argument or key that is at fault, such as `memory` or `cwd`, if one is known.
    pub fn field(&self) -> Option<&str> {
        self.0.field.as_deref()
    }

    /// What went wrong, without the field, the layer or the hint.
    pub fn cause(&self) -> &str {
        &self.0.cause
    }

    /// What to do about it, if that is known. It names Rust methods, unless it was [reworded](Self::reword).
    pub fn hint(&self) -> Option<String> {
        self.0.hint_text()
    }

    /// The same error, with this field in place of any other.
    #[must_use]
    pub fn with_field(mut self, field: impl Into<String>) -> Self {
        self.0.field = Some(field.into());
        self
    }

    /// The same error, with this hint in place of any other.
    #[must_use]
    pub fn with_hint(self, hint: impl Into<String>) -> Self {
        self.with_remedies(hint.into().into())
    }

    /// The same error with `context` in front of its cause. Its field, which belongs to the inner
    /// operation, becomes part of the cause.
    #[must_use]
    pub fn within(mut self, context: impl fmt::Display) -> Self {
        let field = self.0.field.take().map(|field| format!("{field}: ")).unwrap_or_default();
        self.0.cause = format!("{context}: {field}{}", self.0.cause);
        self
    }

    /// Words the hint for the users of another front, such as a command or a server.
    ///
    /// `name` gives their name for a setting. Where it gives `None`, they cannot change that setting, and
    /// the hint no longer suggests it.
    ///
    /// ```
    /// use stockade::{Error, Setting};
    ///
    /// fn message(error: Error) -> String {
    ///     let flag = |setting: &Setting| match setting {
    ///         Setting::Limit(key) => Some(format!("--max-{key}")),
    ///         _ => None,
    ///     };
    ///     error.reword(flag).to_string()
    /// }
    /// ```
    #[must_use]
    pub fn reword(mut self, name: impl Fn(&Setting) -> Option<String>) -> Self {
        self.0.hint = std::mem::take(&mut self.0.hint).reword(name);
        self
    }

    /// As [`with_hint`](Self::with_hint), for a hint that names settings.
    pub(crate) fn with_remedies(mut self, hint: Hint) -> Self {
        self.0.hint = hint;
        self
    }

    pub(crate) fn remedies(&self) -> Hint {
        self.0.hint.clone()
    }

    /// As [`with_hint`](Self::with_hint), for a change to the host.
    pub(crate) fn with_host_fix(mut self, fix: impl Into<Hint>) -> Self {
        self.0.is_host_fix = true;
        self.with_remedies(fix.into())
    }

    pub(crate) fn with_origin(mut self, origin: Origin) -> Self {
        self.0.origin = Some(origin);
        self
    }

    pub(crate) fn request(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::InvalidRequest, message)
    }

    pub(crate) fn policy(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::InvalidPolicy, message)
    }

    pub(crate) fn stopped() -> Self {
        Self::new(ErrorCode::NotFound, "the sandbox has stopped").with_origin(Origin::StoppedSandbox)
    }

    pub(crate) fn too_large(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::TooLarge, message)
    }

    pub(crate) fn internal(what: &str, cause: impl fmt::Display) -> Self {
        Self::new(ErrorCode::Internal, format!("cannot {what}: {cause}"))
    }

    /// A layer that can be waived gets that as its last remedy.
    pub(crate) fn unavailable(layer: Layer, cause: impl fmt::Display, fix: impl Into<Hint>) -> Self {
        let waiver = match layer {
            Layer::Cgroup => Hint::using("waive the limits", Setting::Without(layer)),
            Layer::Landlock => Hint::using("waive the layer", Setting::Without(layer)),
            _ => Hint::default(),
        };
        let mut error = Self::new(ErrorCode::LayerUnavailable, cause.to_string());
        error.0.layer = Some(layer);
        error.with_host_fix(fix.into().or(waiver))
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

    /// Drops the middle of each part that a long path has made too long, so that it fits in one packet.
    pub(crate) fn shortened(mut self) -> Self {
        let Parts { field, cause, hint, .. } = &mut *self.0;
        shorten(cause, 4000);
        field.iter_mut().chain(hint.strings()).for_each(|text| shorten(text, 400));
        self
    }

    /// For an error from inside a sandbox, whose sender a guest may have taken over. Its text cannot act on a
    /// terminal, and it cannot blame the host for anything but the archive that it was given.
    pub(crate) fn sanitized(mut self) -> Self {
        let Parts { origin, field, cause, hint, .. } = &mut *self.0;
        origin.take_if(|origin| *origin != Origin::SnapshotArchive);
        field.iter_mut().chain([cause]).chain(hint.strings()).for_each(|text| *text = escape_controls(text));
        self
    }

    /// The same error with one more sentence in its cause.
    pub(crate) fn adding(mut self, sentence: impl fmt::Display) -> Self {
        self.0.cause = format!("{}. {sentence}", self.0.cause);
        self
    }
}

fn shorten(text: &mut String, max_bytes: usize) {
    if text.len() > max_bytes {
        let end = max_bytes / 2;
        text.replace_range(text.floor_char_boundary(end)..text.ceil_char_boundary(text.len() - end), "…");
    }
}

impl Parts {
    fn hint_text(&self) -> Option<String> {
        let mut text = self.hint.text()?;
        // Rewording may have dropped the remedy that began the sentence.
        if let Some(first) = text.get_mut(..1).filter(|_| !self.is_host_fix) {
            first.make_ascii_uppercase();
        }
        Some(text)
    }
}

impl fmt::Display for Parts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.field.iter().try_for_each(|field| write!(f, "{field}: "))?;
        // An error that was read from its text form has its whole message as its cause.
        if let Some(layer) = self.layer.filter(|_| self.is_host_fix) {
            write!(f, "the {layer} layer cannot be applied: ")?;
        }
        f.write_str(&self.cause)?;
        let label = if self.is_host_fix { "Fix: " } else { "" };
        self.hint_text().iter().try_for_each(|hint| write!(f, ". {label}{hint}"))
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

pub(crate) fn escape_controls(text: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
    text.chars().map(escape).collect()
}

/// The start of a text that anyone may have chosen, as printable ASCII.
pub(crate) fn excerpt(text: &str) -> String {
    /// Room for the longest host name and its port.
    const MAX: usize = 260;
    text.as_bytes().escape_ascii().take(MAX).map(char::from).collect()
}
