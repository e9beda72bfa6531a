//! Compiles `policies/syscalls.toml`, with a policy's changes, into a seccomp filter.
//!
//! Nothing here touches the kernel, so the tests check the filter of every architecture on any.

mod arch;
mod bpf;
mod referral;
mod rule;
mod table;
#[cfg(test)]
mod tests;

use std::sync::OnceLock;

use arch::Arch;
pub(crate) use referral::{Meter, Referral, low, referral};
use table::Table;

use crate::toml_errors::nearest;
use crate::wire::Filter;
use crate::{Error, Result};

/// What a result calls the calls that were made through another architecture.
pub(crate) const FOREIGN_CALLS: &str = "32-bit";

/// Which of the table's modes apply.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Modes {
    pub has_writable_layer: bool,
    pub has_root: bool,
    pub allows_set_id: bool,
    pub has_one_id: bool,
    /// A guest without root inside has one of these two.
    pub has_guest_id: bool,
    pub has_image_id: bool,
    pub is_stateless: bool,
}

/// A filter for each value of [`Modes`], compiled when it is first needed.
#[derive(Debug)]
pub(crate) struct Filters([OnceLock<Result<Filter>>; 128]);

impl Default for Filters {
    fn default() -> Self {
        Self::new()
    }
}

impl Filters {
    const fn new() -> Self {
        Self([const { OnceLock::new() }; 128])
    }

    /// The filter for a guest whose policy allows and denies these names, which must be the same in every call. Deny
    /// beats allow.
    pub fn for_guest(&self, allow: &[String], deny: &[String], modes: Modes) -> Result<Filter> {
        static DEFAULT: Filters = Filters::new();

        let check = || {
            allow
                .iter()
                .try_for_each(|name| check_allow(name))
                .and(deny.iter().try_for_each(|name| check_deny(name)))
        };
        let filters = if allow.is_empty() && deny.is_empty() { &DEFAULT } else { self };
        filters.get(allow, deny, modes, check)
    }

    fn get(
        &self,
        allow: &[String],
        deny: &[String],
        modes: Modes,
        check: impl Fn() -> Result<()>,
    ) -> Result<Filter> {
        let modes = [
            ("@writable", modes.has_writable_layer),
            ("@root", modes.has_root),
            ("@set_id", modes.allows_set_id),
            ("@one_id", modes.has_one_id),
            ("@guest_id", modes.has_guest_id),
            ("@image_id", modes.has_image_id),
            (table::STATELESS, modes.is_stateless),
        ];
        let index = modes.iter().fold(0, |index, (_, is_on)| index * 2 + usize::from(*is_on));
        let names = modes.into_iter().filter(|(_, is_on)| *is_on).map(|(name, _)| name.into());
        let make = || {
            check()?;
            compile(Arch::NATIVE, &Vec::from_iter(allow.iter().cloned().chain(names)), deny)
        };
        self.0[index].get_or_init(make).clone()
    }
}

/// The filter for Stockade's own file worker, which confines its paths with `openat2`.
pub(crate) fn worker_filter(modes: Modes) -> Result<Filter> {
    static WORKER: Filters = Filters::new();
    WORKER.get(
        &["openat2".into()],
        &[],
        Modes { allows_set_id: modes.allows_set_id && modes.has_root, ..Modes::default() },
        || Ok(()),
    )
}

/// The filter for the proxy, which only moves bytes between the sockets that it is given.
pub(crate) fn proxy_filter() -> Result<Filter> {
    static PROXY: OnceLock<Result<Filter>> = OnceLock::new();
    PROXY.get_or_init(|| compile(Arch::NATIVE, &[table::PROXY.into()], &[])).clone()
}

/// Checks one name in a policy's `allow` list.
pub(crate) fn check_allow(name: &str) -> Result<()> {
    let table = Table::get()?;
    if table.is_locked(name) {
        return Err(Error::policy(format!(
            "the system call {name:?} cannot be allowed: it would let a guest past another rule"
        ))
        .with_hint("Remove it"));
    }
    if table.parts().any(|part| part == name) {
        return Err(Error::policy(format!("{name:?} is part of a call, and can only be denied"))
            .with_hint("Remove it"));
    }
    check_known(name, [])
}

/// Checks one name in a policy's `deny` list.
pub(crate) fn check_deny(name: &str) -> Result<()> {
    let table = Table::get()?;
    if table.is_needed(name) {
        return Err(Error::policy(format!(
            "the system call {name:?} cannot be denied: Stockade needs it to start the program"
        ))
        .with_hint("Remove it"));
    }
    if table.parts().any(|part| part == name) { Ok(()) } else { check_known(name, table.parts()) }
}

/// The name of a call on this machine, or `syscall_N` if it has none.
pub(crate) fn name(number: i32) -> String {
    let known = u32::try_from(number).ok().and_then(|number| Arch::NATIVE.name(number));
    known.map_or_else(|| format!("syscall_{number}"), String::from)
}

/// Says whether a policy with this `deny` list could let a refused call through, and how.
pub(super) fn remedy(name: &str, deny: &[String]) -> &'static str {
    let table = Table::get().ok();
    if table.is_some_and(|table| table.is_locked(name)) {
        "No policy allows that"
    } else if deny.iter().any(|entry| entry.split(':').next() == Some(name)) {
        "The policy lists that under [syscalls] deny"
    } else if name == "splice" || name == "sendfile" {
        "The host's kernel memory has grown by more than this sandbox's allowance. Use read and write"
    } else if name == "clone" {
        "No policy allows a new namespace. A sanitizer's leak check needs ptrace under [syscalls] allow"
    } else if table.is_some_and(|table| table.has_rules(name)) {
        "No policy allows the arguments that were used"
    } else {
        "A policy can list that under [syscalls] allow"
    }
}

/// One policy serves every architecture, so a name that any of them has is valid.
fn check_known(name: &str, also_valid: impl IntoIterator<Item = &'static str>) -> Result<()> {
    if Arch::ALL.iter().any(|arch| arch.has(name)) {
        return Ok(());
    }
    let calls = Arch::ALL.into_iter().flat_map(Arch::names).flatten();
    let shown: String = name.chars().take(64).collect();
    let error = Error::policy(format!("unknown system call {shown:?}"));
    Err(match nearest(name, calls.chain(also_valid)) {
        Some(near) => error.with_hint(format!("Did you mean {near:?}?")),
        None => error,
    })
}

/// Takes both lists on trust.
fn compile(arch: Arch, allow: &[String], deny: &[String]) -> Result<Filter> {
    bpf::assemble(arch.audit_id(), &Table::get()?.treatments(arch, allow, deny))
}
