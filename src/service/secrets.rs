//! The operator's secrets: those of each tenant, and those of its policies.
//!
//! Their files are read at the start and at each reload, since a request may come when they can no longer be opened. A
//! sandbox asks for the value at each use, so a reload also reaches those that are running.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use stockade::{Error, Policy, Result, Secret};

use super::config::TenantConfig;
use super::reloadable_file::{ReloadableFile, ReloadableFiles};
use super::tenants::{Policies, TenantTable};
use super::{config_error, lock};

/// One tenant's secrets as of one reload, by the source of the policy that has them, and by name.
#[derive(Debug, Clone, Default)]
pub(super) struct TenantSecrets(BTreeMap<PathBuf, BTreeMap<String, Loaded>>);

#[derive(Clone)]
struct Loaded {
    secret: Secret,
    value: String,
}

impl fmt::Debug for Loaded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.secret.fmt(f)
    }
}

#[derive(Default)]
pub(super) struct SecretSources {
    /// As their files give them.
    policies: Policies,
    files: ReloadableFiles,
}

impl SecretSources {
    /// Leaves `policies` with secrets that have no value, for the sandboxes that are no tenant's.
    pub fn take_from(policies: &mut Policies) -> Result<Self> {
        let sources = Self { policies: policies.clone(), files: ReloadableFiles::default() };
        for policy in policies.values_mut() {
            for (name, secret) in policy.secrets().clone() {
                let secret = sources.load(&name, secret)?.secret.provided_by(|_| None);
                *policy = policy.clone().secret(name, secret);
            }
        }
        Ok(sources)
    }

    pub fn read_into(&self, tenants: &mut BTreeMap<String, TenantConfig>) -> Result<()> {
        for (name, tenant) in tenants {
            let read = self.read(tenant);
            tenant.loaded_secrets = read.map_err(|error| error.within(format_args!("tenants.{name}")))?;
        }
        Ok(())
    }

    fn read(&self, tenant: &TenantConfig) -> Result<TenantSecrets> {
        // An unknown policy is reported with the tenant's other faults.
        let policies = || tenant.policies.iter().filter_map(|source| self.policies.get_key_value(source));
        let mut all = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (source, policy) in policies() {
            for (name, secret) in policy.secrets() {
                all.entry(source.clone()).or_default().insert(name.clone(), self.load(name, secret.clone())?);
            }
        }
        for (name, table) in &tenant.secrets {
            let secret = table.clone().into_secret(name, &tenant.folder);
            Policy::default().secret(name, secret.clone()).check_values()?;
            let loaded = self.load(name, secret)?;
            // The sealed launcher gives no network to a policy that had none, and `strict` should stay strict.
            let mut allowing =
                policies().filter(|(_, policy)| policy.allows_hosts_of(&loaded.secret)).peekable();
            if allowing.peek().is_none() {
                return Err(config_error("none of the tenant's policies allows all of its hosts")
                    .with_hint("Add them to network.allow in one of those")
                    .with_field(format!("secrets.{name}")));
            }
            allowing.for_each(|(source, _)| {
                drop(all.entry(source.clone()).or_default().insert(name.clone(), loaded.clone()))
            });
        }
        Ok(TenantSecrets(all))
    }

    fn load(&self, name: &str, mut secret: Secret) -> Result<Loaded> {
        let read = |file: &Path| {
            let bytes = self.files.read(file, ReloadableFile::read);
            bytes.map_err(|error: Error| error.with_field(format!("secrets.{name}")))
        };
        // Another tenant's policy counts too.
        self.policies.values().try_for_each(|policy| policy.check_hides(name, &secret))?;
        if let Some(file) = secret.ca_path() {
            secret = secret.clone().with_ca_pem(name, &read(file)?)?;
        }
        let value = match secret.file() {
            Some(file) => Secret::parse_value(name, &read(file)?)?,
            None => secret.read(name)?.unwrap_or_default(),
        };
        Ok(Loaded { secret, value })
    }
}

impl TenantSecrets {
    /// `policy`, which came from `source`, with these secrets. `table` leads to their latest values.
    pub fn added_to(
        &self,
        policy: &Policy,
        source: &Path,
        tenant: &str,
        table: &Weak<Mutex<Arc<TenantTable>>>,
    ) -> Result<Policy> {
        let add = |policy: Policy, (name, loaded): (&String, &Loaded)| {
            let (table, tenant, source, own) =
                (table.clone(), tenant.to_owned(), source.to_owned(), name.clone());
            let latest = move |host: &str| {
                let effective = lock(&*table.upgrade()?).tenants.get(&tenant)?.effective();
                let Loaded { secret, value } = effective.config.loaded_secrets.0.get(&source)?.get(&own)?;
                secret.hosts().iter().any(|own| own == host).then(|| value.clone())
            };
            policy.secret(name, loaded.secret.clone().provided_by(latest))
        };
        let policy = self.0.get(source).into_iter().flatten().fold(policy.clone(), add);
        policy.check_values().map(|()| policy)
    }
}
