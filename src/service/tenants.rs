//! The tenants, and their keys and quotas as of the last reload.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use stockade::{Error, Policy, Result, Stage, Stockade};

use super::admission::{Account, Admission, Quota};
use super::config::{ByteSize, TenantConfig};
use super::failure::{ApiResult, Failure};
use super::keys::KeyHash;
use super::live_sandboxes::SandboxTable;
use super::rate::{ByteThrottle, RequestLimiter};
use super::{config_error, lock};

/// By built-in name or by path.
pub(super) type Policies = BTreeMap<PathBuf, Policy>;

pub(super) struct Tenants {
    stockade: Stockade,
    admission: Admission,
    policies: Policies,
    table: Mutex<Arc<TenantTable>>,
}

/// The tenants as of one reload. The next reload replaces the whole table.
#[derive(Default)]
pub(super) struct TenantTable {
    pub tenants: BTreeMap<String, Arc<Tenant>>,
    pub metrics_keys: Vec<KeyHash>,
    keys: Vec<(Vec<KeyHash>, Arc<Tenant>)>,
    pub keyless: Option<Arc<Tenant>>,
}

pub(super) struct Tenant {
    pub name: String,
    /// Its own share of the CPU, and its own packages.
    pub stockade: Stockade,
    pub account: Account,
    pub sandboxes: SandboxTable,
    pub traffic: Mutex<Traffic>,
    /// Serializes snapshot saves, so that each knows how much of the quota is left.
    pub save_lock: tokio::sync::Mutex<()>,
    /// Serializes folder listings, whose size is not known until they are in memory.
    pub list_lock: tokio::sync::Mutex<()>,
    effective: Mutex<Arc<EffectiveConfig>>,
}

/// A tenant's requests that are being served.
#[derive(Default)]
pub(super) struct Traffic {
    pub rate: RequestLimiter,
    pub requests: u64,
    /// These are not among `requests`, so that visitors to a port leave room for the tenant's own calls.
    pub port_connections: u32,
    /// The request and response bodies that are in memory.
    pub body_bytes: u64,
    pub stream: ByteThrottle,
}

/// A tenant's config, with its share of the host's caps and its policies filled in.
#[derive(Default)]
pub(super) struct EffectiveConfig {
    pub config: TenantConfig,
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
    pub original: Policy,
}

pub(super) fn load_policies(tenants: &BTreeMap<String, TenantConfig>) -> Result<Policies> {
    let mut policies = Policies::new();
    for (name, source) in
        tenants.iter().flat_map(|(name, config)| config.policies.iter().map(move |one| (name, one)))
    {
        if !policies.contains_key(source) {
            let policy = if source.is_absolute() {
                Policy::load(source)
            } else {
                Policy::named(&source.to_string_lossy())
            };
            let checked = policy.and_then(|policy| policy.check().map(|()| policy));
            let with_key = |error: Error| error.within(format!("tenants.{name}.policies"));
            policies.insert(source.clone(), checked.map_err(with_key)?);
        }
    }
    Ok(policies)
}

impl Tenants {
    pub fn new(stockade: Stockade, admission: Admission, policies: Policies) -> Self {
        Self { stockade, admission, policies, table: Mutex::default() }
    }

    pub fn table(&self) -> Arc<TenantTable> {
        lock(&self.table).clone()
    }

    /// All or nothing. A sandbox stops if its tenant or its policy has been taken away.
    pub fn update(&self, tenants: BTreeMap<String, TenantConfig>, metrics_keys: Vec<KeyHash>) -> Result<()> {
        if tenants.is_empty() {
            return Err(config_error("the file has no tenant"));
        }
        let count = tenants.len();
        let resolve = |(name, config)| match self.resolve(config, count) {
            Ok(effective) => Ok((name, Arc::new(effective))),
            Err(why) => Err(config_error(format!("tenants.{name}: {why}"))),
        };
        let resolved: Vec<(String, _)> = tenants.into_iter().map(resolve).collect::<Result<_>>()?;
        let (old, mut table) = (self.table(), TenantTable { metrics_keys, ..TenantTable::default() });
        let tenants = resolved
            .iter()
            .map(|(name, _)| old.tenants.get(name).cloned().map_or_else(|| self.new_tenant(name), Ok));
        let tenants: Vec<_> = tenants.collect::<Result<_>>()?;
        for ((name, effective), tenant) in resolved.into_iter().zip(tenants) {
            table.keys.push((effective.config.key_sha256.clone(), tenant.clone()));
            table.keyless = table.keyless.or(effective.config.keyless.then(|| tenant.clone()));
            tenant.set_effective(effective);
            table.tenants.insert(name, tenant);
        }
        let removed = old.tenants.values().filter(|tenant| !table.tenants.contains_key(&tenant.name));
        removed.for_each(|tenant| tenant.set_effective(Arc::default()));
        *lock(&self.table) = Arc::new(table);
        Ok(())
    }

    /// Resolves the config of one of `count` tenants. Without `max_memory`, it gets its share of the host's
    /// memory, or enough for one sandbox if that is more.
    fn resolve(&self, mut config: TenantConfig, count: usize) -> Result<EffectiveConfig, String> {
        let host = self.admission.host().1;
        let usual_memory = (count > 1).then(|| share_of(host.memory, count));
        let mut policies: Vec<NamedPolicy> = Vec::new();
        for source in &config.policies {
            let policy = self.policies.get(source).ok_or_else(|| {
                format!("the policy {source:?} was not in use at the start, and only a restart can add one")
            })?;
            let name = name_of(source);
            if policies.iter().any(|other| other.name == name && other.source != *source) {
                return Err(format!("two policies are named {name:?}. Rename a file"));
            }
            if config.max_memory.is_some_and(|cap| Some(cap.0) < policy.limits_of(Stage::Run).memory) {
                return Err(format!(
                    "max_memory is less than one command gets under the policy {name:?}. Raise it"
                ));
            }
            policies.push(NamedPolicy {
                name,
                source: source.clone(),
                policy: policy.clone(),
                original: policy.clone(),
            });
        }
        let needs = policies.iter().map(|named| named.policy.limits_of(Stage::Run));
        let needs = needs.filter_map(|limits| Some(limits.memory? + limits.disk?));
        config.max_memory =
            config.max_memory.or(usual_memory.map(|usual| ByteSize(needs.fold(usual, u64::max))));
        let sandboxes = share_of(self.admission.max_sandboxes.into(), count);
        config.max_sandboxes = config.max_sandboxes.min(sandboxes.try_into().unwrap_or(u32::MAX));
        Ok(EffectiveConfig { config, descriptors: share_of(host.descriptors, count), policies })
    }

    fn new_tenant(&self, name: &str) -> Result<Arc<Tenant>> {
        Ok(Arc::new(Tenant {
            name: name.into(),
            stockade: self.stockade.tenant(name)?,
            account: self.admission.open_account(),
            sandboxes: SandboxTable::default(),
            traffic: Mutex::default(),
            save_lock: tokio::sync::Mutex::default(),
            list_lock: tokio::sync::Mutex::default(),
            effective: Mutex::default(),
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

impl TenantTable {
    /// Compares against every hash, so that the timing does not reveal which one matched.
    pub fn owner_of(&self, key: &KeyHash) -> Option<&Arc<Tenant>> {
        self.keys
            .iter()
            .fold(None, |found, (hashes, tenant)| key.is_among(hashes).then_some(tenant).or(found))
    }
}

impl Tenant {
    pub fn effective(&self) -> Arc<EffectiveConfig> {
        lock(&self.effective).clone()
    }

    fn set_effective(&self, effective: Arc<EffectiveConfig>) {
        let TenantConfig { max_concurrent, max_memory, max_queued, .. } = effective.config;
        let memory = max_memory.map_or(u64::MAX, |size| size.0);
        self.account.set_quota(Quota {
            commands: max_concurrent.get(),
            memory,
            descriptors: effective.descriptors,
            queued: max_queued,
        });
        *lock(&self.effective) = effective;
        self.sandboxes.notify_config_changed();
    }
}

impl EffectiveConfig {
    /// The named policy, or the first.
    pub fn policy(&self, name: Option<&str>) -> ApiResult<NamedPolicy> {
        let found = self.policies.iter().find(|policy| name.is_none_or(|name| policy.name == name));
        found.cloned().ok_or_else(|| {
            let names = Vec::from_iter(self.policies.iter().map(|policy| &policy.name));
            Failure::invalid("policy", "you have no such policy").with_hint(format!("Name one of {names:?}"))
        })
    }

    pub fn first_policy(&self) -> Option<&Policy> {
        self.policies.first().map(|named| &named.policy)
    }

    pub fn has(&self, policy: &NamedPolicy) -> bool {
        self.policies.iter().any(|own| own.source == policy.source)
    }
}
