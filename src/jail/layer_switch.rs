//! Lets the guard suite see each layer alone. In a normal build [`is_off`] is the constant `false`.
//!
//! Only `--cfg stockade_layer_test` changes that, and such a build starts nowhere but in the emulated
//! guest of `scripts/guest`. Landlock and cgroups need no switch: an operator can waive them.

#[derive(Debug, Clone, Copy)]
pub(super) enum TestLayer {
    Mounts,
    Seccomp,
    Network,
    /// The pid and IPC namespaces.
    Pids,
    Identity,
}

#[cfg(not(stockade_layer_test))]
pub(super) const fn is_off(_: TestLayer) -> bool {
    false
}

#[cfg(stockade_layer_test)]
pub(super) use layer_test::{is_off, load};

#[cfg(stockade_layer_test)]
mod layer_test {
    use std::fs::read_to_string;
    use std::sync::OnceLock;

    use crate::{Error, Result};

    static OFF: OnceLock<String> = OnceLock::new();

    /// Reads names joined by `+`, once for the launcher and all of its children.
    pub fn load() -> Result<()> {
        if read_to_string("/sys/class/dmi/id/product_name").unwrap_or_default() != "stockade-guest\n" {
            return Err(Error::request("this build can switch layers off, so it runs only in scripts/guest"));
        }
        OFF.get_or_init(|| read_to_string("/run/stockade-layers-off").unwrap_or_default());
        Ok(())
    }

    pub fn is_off(layer: super::TestLayer) -> bool {
        OFF.get()
            .is_some_and(|off| off.split('+').any(|name| name.eq_ignore_ascii_case(&format!("{layer:?}"))))
    }
}
