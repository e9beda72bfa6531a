//! Tells a host that has run out of descriptors or memory from one that refuses a layer.

use std::io;

use crate::{Error, Layer, Result};

/// The error for a step that failed for a shortage, which the step's usual advice would not cure.
pub(super) fn error(what: &str, cause: &io::Error) -> Option<Error> {
    let fix = match cause.raw_os_error()? {
        libc::EMFILE => "raise the hard limit on descriptors (ulimit -Hn, or LimitNOFILE= in a systemd unit)",
        libc::ENFILE => "raise the fs.file-max sysctl",
        libc::ENOMEM => "free memory on the host, or raise the limit of the cgroup that Stockade runs in",
        _ => return None,
    };
    Some(Error::internal(what, cause).with_host_fix(fix))
}

/// The shortage, if it is one, and otherwise the layer's refusal with `fix`.
pub(super) fn or_unavailable(layer: Layer, what: &str, cause: &io::Error, fix: &str) -> Error {
    error(what, cause)
        .unwrap_or_else(|| Error::unavailable(layer, format_args!("cannot {what}: {cause}"), fix))
}

/// `Context::applying` for a step that takes descriptors or memory.
pub(super) trait SettingUp<T> {
    fn setting_up(self, layer: Layer, what: &str, fix: &str) -> Result<T>;
}

impl<T, E: Into<io::Error>> SettingUp<T> for Result<T, E> {
    fn setting_up(self, layer: Layer, what: &str, fix: &str) -> Result<T> {
        self.map_err(|cause| or_unavailable(layer, what, &cause.into(), fix))
    }
}
