//! The parts of programs that Debian's packages keep in `/etc` and `/var`.
//!
//! A guest sees a copy of those that hold nothing private, so a later edit on the host shows nothing. `dpkg` reads the
//! database, `select` has the rule, `store` keeps the copy, and `links` puts it in a sandbox's tree.

mod dpkg;
mod links;
mod select;
mod store;

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub(crate) use store::PackagedCopy;

/// The parts for a policy with every toolchain.
pub(crate) const ALL_PARTS: [&str; 3] = ["/etc/*", "/var/lib/*", "/var/cache/*"];

/// This process's hold on the copy.
#[derive(Debug, Default)]
pub(crate) struct PackagedFiles(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    /// The entry that was last tried. One that failed is not tried again.
    name: String,
    copy: Option<Arc<PackagedCopy>>,
    is_frozen: bool,
}

impl PackagedFiles {
    /// The copy for the packages that are installed now, which is made if need be. A host with no dpkg or no writable
    /// cache has none.
    pub fn current(&self) -> Option<Arc<PackagedCopy>> {
        let mut state = self.lock();
        if state.is_frozen {
            return state.copy.clone().filter(|copy| copy.is_in_place());
        }
        let name = store::entry_name()?;
        if state.name != name || state.copy.as_ref().is_some_and(|copy| !copy.is_in_place()) {
            // Released first, so that it can be removed.
            state.copy = None;
            let opened = store::open(&name).inspect_err(|cause| {
                tracing::warn!("cannot copy what packages keep in /etc and /var: {cause}")
            });
            (state.copy, state.name) = (opened.ok().flatten().map(Arc::new), name);
        }
        state.copy.clone()
    }

    /// From here on there is the present copy or none, since a sealed launcher would mount no other.
    pub fn freeze(&self, is_needed: bool) {
        let copy = is_needed.then(|| self.current()).flatten();
        *self.lock() = State { name: String::new(), copy, is_frozen: true };
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Whether `path` is at or beneath `pattern`, in which a trailing `*` matches the rest of a name.
fn covers(pattern: &str, path: &Path) -> bool {
    match pattern.strip_suffix('*') {
        Some(start) => path.as_os_str().as_encoded_bytes().starts_with(start.as_bytes()),
        None => path.starts_with(pattern),
    }
}
