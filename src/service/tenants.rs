//! The tenants, and their keys and quotas as of the last reload.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use stockade::{Error, ErrorCode, Policy, Result, Stage, Stockade};

use super::admission::{Account, Admission, Quota};
use super::blobs::Uploads;
use super::cluster::{GrantRecord, RecentImages};
use super::config::{ByteSize, TenantConfig};
use super::failure::{ApiResult, Failure};
use super::images::{ImageCache, ImagePattern, Pulls, RegistryName};
use super::keys::KeyHash;
use super::live_sandboxes::SandboxTable;
use super::rate::{ByteThrottle, RequestLimiter};
use super::usage::UsageCounters;
use super::{config_error, lock};
use crate::toml_errors::Table;

/// How many callbacks of one tenant are sent at once.
const MAX_CALLBACKS: usize = 8;

/// By built-in name or by path.
pub(super) type Policies = BTreeMap<PathBuf, Policy>;

pub(super) struct Tenants {
    stockade: Stockade,
    admission: Admission,
    policies: Policies,
    /// `None` if the launcher was sealed without images.
    pub image_cache: Option<ImageCache>,
    pub recent_images: Arc<RecentImages>,
    table: Arc<Mutex<Arc<TenantTable>>>,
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
    /// The handle that has the caller's own images, under the local engine.
    own_images: Option<Stockade>,
    pub pulls: Pulls,
    /// The host's, for all tenants.
    pub recent_images: Arc<RecentImages>,
    pub account: Account,
    pub grant: tokio::sync::Mutex<GrantRecord>,
    pub sandboxes: SandboxTable,
    pub traffic: Mutex<Traffic>,
    pub usage: UsageCounters,
    pub uploads: Uploads,
    /// A permit for each callback that is being sent.
    pub callbacks: tokio::sync::Semaphore,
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
    /// The requests that this node passes to another.
    pub forwarded: u64,
    pub forwarding_rate: RequestLimiter,
}

impl Traffic {
    pub fn is_idle(&self) -> bool {
        self.requests == 0 && self.port_connections == 0 && self.forwarded == 0
    }
}

/// A tenant's config, with its share of the host's caps and its policies filled in.
#[derive(Default)]
pub(super) struct EffectiveConfig {
    pub config: TenantConfig,
    /// As the operator wrote them, for a whole cluster.
    pub cluster_memory: Option<u64>,
    pub cluster_sandboxes: u32,
    descriptors: u64,
    /// The first is the tenant's default.
    policies: Vec<NamedPolicy>,
    /// Those that its patterns and its policies name literally.
    registries: BTreeSet<RegistryName>,
}

#[derive(Clone)]
pub(super) struct NamedPolicy {
    pub name: String,
    pub source: PathBuf,
    pub policy: Policy,
    /// With the operator's limits, before any request narrowed them.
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
            let checked = policy.and_then(|policy| check(&policy).map(|()| policy));
            let with_key = |error: Error| error.within(format!("tenants.{name}.policies"));
            policies.insert(source.clone(), checked.map_err(with_key)?);
        }
    }
    Ok(policies)
}

fn check(policy: &Policy) -> Result<()> {
    if policy.has_review() {
        let cause =
            "the service cannot hold changes back, since no person on its host reviews a tenant's work";
        return Err(Error::new(ErrorCode::InvalidPolicy, cause)
            .with_field("filesystem.review")
            .with_hint("Use filesystem.read, and have clients download what they change"));
    }
    policy.check()
}

impl Tenants {
    pub fn new(
        stockade: Stockade,
        admission: Admission,
        policies: Policies,
        image_cache: Option<ImageCache>,
    ) -> Self {
        Self {
            stockade,
            admission,
            policies,
            image_cache,
            recent_images: Arc::default(),
            table: Arc::default(),
        }
    }

    pub fn policies(&self) -> impl Iterator<Item = &Policy> {
        self.policies.values()
    }

    pub fn table(&self) -> Arc<TenantTable> {
        lock(&self.table).clone()
    }

    /// All or nothing. A sandbox stops if its tenant, its policy or its image has been taken away.
    pub fn update(&self, tenants: BTreeMap<String, TenantConfig>, metrics_keys: Vec<KeyHash>) -> Result<()> {
        if tenants.is_empty() {
            return Err(config_error("the file has no tenant"));
        }
        let count = tenants.len();
        let resolve = |(name, config): (String, _)| match self.resolve(&name, config, count) {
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
    fn resolve(
        &self,
        tenant: &str,
        mut config: TenantConfig,
        count: usize,
    ) -> Result<EffectiveConfig, String> {
        if self.image_cache.is_none() && !config.images.is_empty() {
            return Err("no tenant had images at the start, and only a restart can turn them on".into());
        }
        let host = self.admission.host().1;
        let (cluster_memory, cluster_sandboxes) =
            (config.max_memory.map(|size| size.0), config.max_sandboxes);
        let usual_memory = (count > 1).then(|| share_of(host.memory, count));
        let mut policies: Vec<NamedPolicy> = Vec::new();
        for source in &config.policies {
            let policy = self.policies.get(source).ok_or_else(|| {
                format!("the policy {source:?} was not in use at the start, and only a restart can add one")
            })?;
            let with_secrets =
                config.loaded_secrets.added_to(policy, source, tenant, &Arc::downgrade(&self.table));
            let policy = &with_secrets.map_err(|error| error.to_string())?;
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
        let of_policies = policies.iter().filter_map(|named| RegistryName::of(named.policy.image_name()?));
        let registries =
            config.images.iter().filter_map(ImagePattern::registry).cloned().chain(of_policies).collect();
        let needs = policies.iter().filter_map(|NamedPolicy { policy, .. }| {
            Some(policy.limits_of(Stage::Run).memory? + policy.disk_in_memory())
        });
        config.max_memory =
            config.max_memory.or(usual_memory.map(|usual| ByteSize(needs.fold(usual, u64::max))));
        let sandboxes = share_of_sandboxes(self.admission.max_sandboxes.into(), count);
        config.max_sandboxes = config.max_sandboxes.min(sandboxes.try_into().unwrap_or(u32::MAX));
        let descriptors = share_of(host.descriptors, count);
        Ok(EffectiveConfig { config, cluster_memory, cluster_sandboxes, descriptors, policies, registries })
    }

    fn new_tenant(&self, name: &str) -> Result<Arc<Tenant>> {
        Ok(Arc::new(Tenant {
            name: name.into(),
            stockade: self.stockade.tenant(name)?,
            own_images: (self.image_cache == Some(ImageCache::Callers)).then(|| self.stockade.clone()),
            pulls: Pulls::default(),
            recent_images: self.recent_images.clone(),
            account: self.admission.open_account(),
            grant: tokio::sync::Mutex::default(),
            sandboxes: SandboxTable::default(),
            traffic: Mutex::default(),
            usage: UsageCounters::default(),
            uploads: Uploads::default(),
            callbacks: tokio::sync::Semaphore::new(MAX_CALLBACKS),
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

pub(super) fn share_of_sandboxes(total: u64, tenants: usize) -> u64 {
    share_of(total, tenants).max(1)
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

    pub fn job_retention(&self) -> std::time::Duration {
        self.effective().config.job_retention.0
    }

    /// The handle that has its images, and can reach the registries that the operator named for it.
    pub fn with_images(&self) -> Stockade {
        self.own_images.clone().unwrap_or_else(|| {
            let EffectiveConfig { config, registries, .. } = &*self.effective();
            let named = registries.iter().map(|registry| (registry, None));
            let logins =
                config.registries.iter().map(|(registry, Table(login))| (registry, Some(login.pair())));
            let add = |handle: Stockade, (registry, login): (&RegistryName, _)| match login {
                Some((user, password)) => handle.with_registry_login(registry.as_str(), user, password),
                None => handle.with_registry(registry.as_str()),
            };
            logins.chain(named).fold(self.stockade.clone(), add)
        })
    }

    /// The handle that makes its sandboxes of `policy`.
    pub fn stockade_for(&self, policy: &Policy) -> Stockade {
        if policy.image_name().is_some() { self.with_images() } else { self.stockade.clone() }
    }

    /// Whether a request may name the image whose canonical name this is.
    pub fn may_name(&self, image: &str) -> bool {
        self.own_images.is_some()
            || self.effective().config.images.iter().any(|pattern| pattern.matches(image))
    }

    /// Whether it could still get a sandbox of `policy`.
    pub fn has(&self, named: &NamedPolicy) -> bool {
        let image = named.policy.image_name();
        let allows = |own: &NamedPolicy| {
            own.policy.image_name() == image || image.is_some_and(|name| self.may_name(name))
        };
        self.effective().policies.iter().any(|own| own.source == named.source && allows(own))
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

    pub fn policies(&self) -> &[NamedPolicy] {
        &self.policies
    }

    pub fn has_images(&self) -> bool {
        !self.config.images.is_empty()
            || self.policies.iter().any(|named| named.policy.image_name().is_some())
    }

    pub fn first_policy(&self) -> Option<&Policy> {
        self.policies.first().map(|named| &named.policy)
    }
}
