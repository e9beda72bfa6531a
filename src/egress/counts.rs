//! The refusals and the uses of secrets, for each running command.

use std::collections::BTreeMap;

use crate::output::RefusalReason;
use crate::{Denial, DenialKind, SecretUse};

/// The most targets that one result names. The rest are counted together.
pub(super) const MAX_DENIALS: usize = 32;

/// A connection does not say whose it is, so every running command gets each count.
#[derive(Debug, Default)]
pub(super) struct Counts {
    next: u64,
    open: BTreeMap<u64, CommandCounts>,
}

#[derive(Debug, Default)]
struct CommandCounts {
    refusals: BTreeMap<(String, RefusalReason), u64>,
    uses: BTreeMap<String, u64>,
}

/// What the proxy did while one command ran.
#[derive(Debug, Default)]
pub(crate) struct ProxyReport {
    pub denials: Vec<Denial>,
    pub secrets: Vec<SecretUse>,
}

impl Counts {
    /// Starts counting for one more command, and returns its id.
    pub fn open<'a>(&mut self, secrets: impl Iterator<Item = &'a str>) -> u64 {
        self.next += 1;
        let uses = secrets.map(|name| (name.into(), 0)).collect();
        self.open.insert(self.next, CommandCounts { uses, ..CommandCounts::default() });
        self.next
    }

    /// Returns whether it was the last command.
    pub fn close(&mut self, id: u64) -> bool {
        self.open.remove(&id);
        self.open.is_empty()
    }

    pub fn refuse(&mut self, name: &str, reason: RefusalReason) {
        for CommandCounts { refusals, .. } in self.open.values_mut() {
            let mut key = (name.to_owned(), reason);
            if refusals.len() >= MAX_DENIALS && !refusals.contains_key(&key) {
                key = ("(others)".into(), RefusalReason::Others);
            }
            *refusals.entry(key).or_default() += 1;
        }
    }

    pub fn use_secret(&mut self, name: &str) {
        self.open.values_mut().filter_map(|counts| counts.uses.get_mut(name)).for_each(|uses| *uses += 1);
    }

    pub fn take(&mut self, id: u64) -> ProxyReport {
        let CommandCounts { refusals, uses } = self.open.get_mut(&id).map(std::mem::take).unwrap_or_default();
        let denial =
            |((name, reason), count)| Denial { kind: DenialKind::Network, name, count, reason: Some(reason) };
        ProxyReport {
            denials: refusals.into_iter().map(denial).collect(),
            secrets: uses.into_iter().map(|(name, uses)| SecretUse { name, uses }).collect(),
        }
    }
}
