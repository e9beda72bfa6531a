//! The tenants, and their keys and quotas as of the last reload.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use stockade::{Error, Policy, Result, Stage, Stockade};

use super::admission::{Account, Admission, Caps};
use super::config::{Size, Terms};
use super::failure::{Failure, Reply};
use super::keys::Hash;
use super::live::Sandboxes;
use super::rate::{Pace, Rate};
use super::{lock, misconfigured};

/// By built-in name or by path.
pub(super) type Policies = BTreeMap<PathBuf, Policy>;

pub(super) struct Tenants {
    stockade: Stockade,
    admission: Admission,
    policies: Policies,
    roll: Mutex<Arc<Roll>>,
}

#[derive(Default)]
pub(super) struct Roll {
    pub tenants: BTreeMap<String, Arc<Tenant>>,
    pub metrics_keys: Vec<Hash>,
    keys: Vec<(Vec<Hash>, Arc<Tenant>)>,
    pub keyless: Option<Arc<Tenant>>,
}

pub(super) struct Tenant {
    pub name: String,
    /// Its own share of the CPU, and its own packages.
    pub stockade: Stockade,
    pub account: Account,
    pub sandboxes: Sandboxes,
    pub traffic: Mutex<Traffic>,
    /// Saves take turns, so that each knows how much room is left.
    pub saving: tokio::sync::Mutex<()>,
    /// So do listings, whose size is not known until they are in memory.
    pub listing: tokio::sync::Mutex<()>,
    grant: Mutex<Arc<Grant>>,
}

/// A tenant's requests that are being served.
#[derive(Default)]
pub(super) struct Traffic {
    pub rate: Rate,
    pub requests: u64,
    /// Of its requests and its responses.
    pub body_bytes: u64,
    pub stream: Pace,
}

#[derive(Default)]
pub(super) struct Grant {
    pub terms: Terms,
    descriptors: u64,
    /// The first is the tenant's default.
    policies: Vec<NamedPolicy>,
}

#[derive(Clone)]
pub(super) struct NamedPolicy {
    pub name: String,
    pub source: PathBuf,
    pub policy: Policy,
    /// As the operator gave it, before any request narrowed it.
    pub whole: Policy,
}

pub(super) fn load_policies(tenants: &BTreeMap<String, Terms>) -> Result<Policies> {
    let mut policies = Policies::new();
    for (name, source) in
        tenants.iter().flat_map(|(name, terms)| terms.policies.iter().map(move |one| (name, one)))
    {
        if !policies.contains_key(source) {
            let policy = if source.is_absolute() {
                Policy::load(source)
            } else {
                Policy::named(&source.to_string_lossy())
            };
            let checked = policy.and_then(|policy| policy.check().map(|()| policy));
            let placed = |error: Error| Error::new(error.code(), format!("tenants.{name}.policies: {error}"));
            policies.insert(source.clone(), checked.map_err(placed)?);
        }
    }
    Ok(policies)
}

impl Tenants {
    pub fn new(stockade: Stockade, admission: Admission, policies: Policies) -> Self {
        Self { stockade, admission, policies, roll: Mutex::default() }
    }

    pub fn roll(&self) -> Arc<Roll> {
        lock(&self.roll).clone()
    }

    /// All or nothing. A sandbox stops if its tenant or its policy has been taken away.
    pub fn update(&self, tenants: BTreeMap<String, Terms>, metrics_keys: Vec<Hash>) -> Result<()> {
        if tenants.is_empty() {
            return Err(misconfigured("the file has no tenant"));
        }
        let count = tenants.len();
        let grant = |(name, terms)| match self.grant(terms, count) {
            Ok(grant) => Ok((name, Arc::new(grant))),
            Err(why) => Err(misconfigured(format!("tenants.{name}: {why}"))),
        };
        let grants: Vec<(String, _)> = tenants.into_iter().map(grant).collect::<Result<_>>()?;
        let (old, mut roll) = (self.roll(), Roll { metrics_keys, ..Roll::default() });
        let enrolled = grants
            .iter()
            .map(|(name, _)| old.tenants.get(name).cloned().map_or_else(|| self.enrol(name), Ok));
        let enrolled: Vec<_> = enrolled.collect::<Result<_>>()?;
        for ((name, grant), tenant) in grants.into_iter().zip(enrolled) {
            roll.keys.push((grant.terms.key_sha256.clone(), tenant.clone()));
            roll.keyless = roll.keyless.or(grant.terms.keyless.then(|| tenant.clone()));
            tenant.regrant(grant);
            roll.tenants.insert(name, tenant);
        }
        let gone = old.tenants.values().filter(|tenant| !roll.tenants.contains_key(&tenant.name));
        gone.for_each(|tenant| tenant.regrant(Arc::default()));
        *lock(&self.roll) = Arc::new(roll);
        Ok(())
    }

    /// For one of `count` tenants. With no cap of its own on memory it gets its share, or what one of its
    /// sandboxes needs if that is more.
    fn grant(&self, mut terms: Terms, count: usize) -> Result<Grant, String> {
        let host = self.admission.host().1;
        let usual_memory = (count > 1).then(|| share_of(host.memory, count));
        let mut policies: Vec<NamedPolicy> = Vec::new();
        for source in &terms.policies {
            let policy = self.policies.get(source).ok_or_else(|| {
                format!("the policy {source:?} was not in use at the start, and only a restart can add one")
            })?;
            let name = name_of(source);
            if policies.iter().any(|other| other.name == name && other.source != *source) {
                return Err(format!("two policies are named {name:?}. Rename a file"));
            }
            if terms.max_memory.is_some_and(|cap| Some(cap.0) < policy.limits_of(Stage::Run).memory) {
                return Err(format!(
                    "max_memory is less than one command gets under the policy {name:?}. Raise it"
                ));
            }
            policies.push(NamedPolicy {
                name,
                source: source.clone(),
                policy: policy.clone(),
                whole: policy.clone(),
            });
        }
        let needs = policies.iter().map(|named| named.policy.limits_of(Stage::Run));
        let needs = needs.filter_map(|limits| Some(limits.memory? + limits.disk?));
        terms.max_memory = terms.max_memory.or(usual_memory.map(|usual| Size(needs.fold(usual, u64::max))));
        let sandboxes = share_of(self.admission.max_sandboxes.into(), count);
        terms.max_sandboxes = terms.max_sandboxes.min(sandboxes.try_into().unwrap_or(u32::MAX));
        Ok(Grant { terms, descriptors: share_of(host.descriptors, count), policies })
    }

    fn enrol(&self, name: &str) -> Result<Arc<Tenant>> {
        Ok(Arc::new(Tenant {
            name: name.into(),
            stockade: self.stockade.tenant(name)?,
            account: self.admission.open_account(),
            sandboxes: Sandboxes::default(),
            traffic: Mutex::default(),
            saving: tokio::sync::Mutex::default(),
            listing: tokio::sync::Mutex::default(),
            grant: Mutex::default(),
        }))
    }
}

/// The most of the host's `total` that one of `tenants` gets, so that it cannot shut out the others.
pub(super) fn share_of(total: u64, tenants: usize) -> u64 {
    if tenants > 1 { total / 2 } else { total }
}

fn name_of(source: &Path) -> String {
    source.file_stem().unwrap_or_default().to_string_lossy().into()
}

impl Roll {
    /// Goes through every hash, so the time tells nothing of which one matched.
    pub fn owner_of(&self, key: &Hash) -> Option<&Arc<Tenant>> {
        self.keys
            .iter()
            .fold(None, |found, (hashes, tenant)| key.is_among(hashes).then_some(tenant).or(found))
    }
}

impl Tenant {
    pub fn grant(&self) -> Arc<Grant> {
        lock(&self.grant).clone()
    }

    fn regrant(&self, grant: Arc<Grant>) {
        let Terms { max_concurrent, max_memory, max_queued, .. } = grant.terms;
        let memory = max_memory.map_or(u64::MAX, |size| size.0);
        self.account.set_caps(Caps {
            commands: max_concurrent.get(),
            memory,
            descriptors: grant.descriptors,
            queued: max_queued,
        });
        *lock(&self.grant) = grant;
        self.sandboxes.review();
    }
}

impl Grant {
    /// The named policy, or the first.
    pub fn policy(&self, name: Option<&str>) -> Reply<NamedPolicy> {
        let found = self.policies.iter().find(|policy| name.is_none_or(|name| policy.name == name));
        found.cloned().ok_or_else(|| {
            let names = Vec::from_iter(self.policies.iter().map(|policy| &policy.name));
            Failure::invalid("policy", format!("you have no such policy. Name one of {names:?}"))
        })
    }

    pub fn first_policy(&self) -> Option<&Policy> {
        self.policies.first().map(|named| &named.policy)
    }

    pub fn has(&self, policy: &NamedPolicy) -> bool {
        self.policies.iter().any(|own| own.source == policy.source)
    }
}
