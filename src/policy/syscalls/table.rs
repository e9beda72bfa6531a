//! The built-in list of system calls, and what a policy's changes make of each call.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::OnceLock;

use serde::Deserialize;

use super::arch::Arch;
use super::rule::{Action, Rule};
use crate::Result;
use crate::error::Context;

pub(super) const SOURCE: &str = include_str!("../../../policies/syscalls.toml");

/// The mode of the table's `[stateless]`.
pub(super) const STATELESS: &str = "@stateless";
/// The mode of its `[proxy]`.
pub(super) const PROXY: &str = "@proxy";

type Name = &'static str;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, bound(deserialize = "'de: 'static"))]
pub(super) struct Table {
    locked: Vec<Name>,
    needed: Vec<Name>,
    allow: BTreeMap<Name, Vec<Name>>,
    answer: BTreeMap<Action, Vec<Name>>,
    rules: HashMap<Name, Vec<Rule>>,
    parts: BTreeMap<Name, Vec<Rule>>,
    unless: BTreeMap<Name, HashMap<Name, Vec<Rule>>>,
    modes: BTreeMap<Name, HashMap<Name, Vec<Rule>>>,
    stateless: Subset,
    proxy: Subset,
}

/// The only calls that a mode leaves, with rules that go ahead of the others.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, bound(deserialize = "'de: 'static"))]
struct Subset {
    allow: Vec<Name>,
    rules: HashMap<Name, Vec<Rule>>,
}

/// What happens to one call: the first rule that matches decides, and `otherwise` if none does.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Treatment<'a> {
    pub rules: Vec<&'a Rule>,
    pub otherwise: Action,
}

impl<'a> Treatment<'a> {
    /// Leaves out what follows a rule that always matches, so that equal treatments share their code.
    fn of(all: impl Iterator<Item = &'a Rule>) -> Self {
        let mut rules = Vec::new();
        for rule in all {
            if rule.conditions.is_empty() && rule.set.is_none() {
                return Self { rules, otherwise: rule.action };
            }
            rules.push(rule);
        }
        Self { rules, otherwise: Action::ALLOW }
    }

    pub fn always(action: Action) -> Self {
        Self { rules: Vec::new(), otherwise: action }
    }
}

impl Table {
    pub fn get() -> Result<&'static Self> {
        static TABLE: OnceLock<Result<Table>> = OnceLock::new();
        let table = TABLE.get_or_init(|| toml::from_str(SOURCE).doing("read the built-in system call list"));
        table.as_ref().map_err(Clone::clone)
    }

    pub fn is_locked(&self, name: &str) -> bool {
        self.locked.contains(&name)
    }

    pub fn has_rules(&self, name: &str) -> bool {
        self.rules.contains_key(name)
    }

    pub fn is_needed(&self, name: &str) -> bool {
        self.needed.contains(&name)
    }

    pub fn parts(&self) -> impl Iterator<Item = Name> {
        self.parts.keys().copied()
    }

    /// The treatment of each number from 0 to the architecture's last call. `allow` also names the modes.
    pub fn treatments(&self, arch: Arch, allow: &[String], deny: &[String]) -> Vec<Treatment<'_>> {
        let deny: HashSet<_> = deny.iter().map(String::as_str).collect();
        let mut actions = HashMap::with_capacity(self.allow.values().map(Vec::len).sum());
        actions.extend(self.allow.values().flatten().map(|&name| (name, Action::ALLOW)));
        for (&action, names) in &self.answer {
            actions.extend(names.iter().map(|&name| (name, action)));
        }
        actions.extend(allow.iter().map(|name| (name.as_str(), Action::ALLOW)));
        // A locked call never runs anyway, and C libraries fall back only on the answer that it has.
        actions.extend(deny.iter().filter(|name| !self.is_locked(name)).map(|&name| (name, Action::REFUSE)));

        let denied_parts = self.parts.iter().filter(|(part, _)| deny.contains(*part));
        let denied_parts: Vec<_> =
            denied_parts.filter_map(|(part, rules)| Some((part.split_once(':')?.0, rules))).collect();
        let is_allowed = |key: &str| allow.iter().any(|name| name == key);
        let modes = self.modes.iter().filter(|(key, _)| is_allowed(key));
        let kept = modes.chain(self.unless.iter().filter(|(key, _)| !is_allowed(key)));
        let kept: Vec<_> = kept.map(|(_, rules)| rules).collect();
        let subsets = [(STATELESS, &self.stateless), (PROXY, &self.proxy)];
        let subset = subsets.into_iter().find_map(|(mode, subset)| is_allowed(mode).then_some(subset));
        let treat = |name| match actions.get(name).copied().unwrap_or(Action::REFUSE) {
            Action::ALLOW | Action::EMULATE if subset.is_some_and(|only| !only.allow.contains(&name)) => {
                Treatment::always(Action::REFUSE)
            }
            Action::ALLOW => {
                let first = subset.and_then(|only| only.rules.get(name)).into_iter();
                let parts = denied_parts.iter().filter(|(call, _)| *call == name).map(|(_, rules)| *rules);
                let more = kept.iter().filter_map(|rules| rules.get(name));
                Treatment::of(first.chain(parts).chain(more).chain(self.rules.get(name)).flatten())
            }
            action => Treatment::always(action),
        };
        arch.names().map(|name| name.map_or(Treatment::always(Action::UNKNOWN), treat)).collect()
    }
}
