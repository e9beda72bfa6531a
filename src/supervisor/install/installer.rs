//! From specs to a set: out of the cache, or else installed once, whoever else asks meanwhile.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

use super::run::Install;
use crate::error::Context;
use crate::packages::cache::{Cache, Claim};
use crate::packages::settings::HostSettings;
use crate::packages::{InstallOutcome, PackageSet, PackageSources};
use crate::policy::packages::{Manager, PackageSource, Requirements, spec};
use crate::supervisor::compile::GroupEntries;
use crate::supervisor::images::NamedRegistry;
use crate::wire::PACKAGES;
use crate::{Error, ErrorCode, Language, Policy, Result, Stage, Stockade};

const POLL: Duration = Duration::from_millis(25);

#[derive(Debug)]
pub(crate) struct Installer {
    folder: Option<PathBuf>,
    /// What was read before this process gave up root.
    preloaded: OnceLock<Preloaded>,
    pinned: Mutex<Vec<Pinned>>,
}

/// A set that stays in the cache for as long as a policy requires it.
#[derive(Debug)]
struct Pinned {
    required: Weak<Requirements>,
    set: Arc<InstallOutcome>,
}

#[derive(Debug)]
struct Preloaded {
    cache: Option<Arc<Cache>>,
    sources: Vec<(Manager, Option<PackageSource>, Result<PackageSources>)>,
}

/// Whose packages, images and compiled programs these are.
#[derive(Debug, Clone, Default)]
pub(crate) struct Owner {
    /// Sets with one name share a size limit.
    name: Arc<str>,
    /// Keeps apart the groups that have no name.
    pub salt: u64,
    pub(in crate::supervisor) compiled: Arc<OnceLock<GroupEntries>>,
    pub(in crate::supervisor) registries: Vec<NamedRegistry>,
}

impl Owner {
    pub fn named(name: &str) -> Result<Self> {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        match name.len() {
            1..=64 if is_plain => Ok(Self { name: name.into(), ..Self::default() }),
            _ => Err(Error::request(
                "a tenant's name is 1 to 64 ASCII letters, digits, dashes and underscores",
            )),
        }
    }

    pub fn nameless() -> Self {
        Self { salt: std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ()), ..Self::default() }
    }

    /// Unlike [`prefix`](Self::prefix), it differs between the groups that have no name.
    pub fn unique_name(&self) -> String {
        if self.salt == 0 { self.prefix().into() } else { format!("@{:016x}", self.salt) }
    }

    /// No tenant can have the name that the caller's own sets go by.
    pub fn prefix(&self) -> &str {
        if self.name.is_empty() { "@own" } else { &self.name }
    }
}

impl Installer {
    pub fn new(folder: Option<PathBuf>) -> Self {
        Self { folder, preloaded: OnceLock::new(), pinned: Mutex::default() }
    }

    pub fn pin(&self, required: &Arc<Requirements>, set: Arc<InstallOutcome>) {
        self.release_unused().push(Pinned { required: Arc::downgrade(required), set });
    }

    pub fn pinned(&self, required: &Arc<Requirements>) -> Option<Arc<InstallOutcome>> {
        let is_it = |pinned: &&Pinned| pinned.required.as_ptr() == Arc::as_ptr(required);
        self.release_unused().iter().find(is_it).map(|pinned| pinned.set.clone())
    }

    /// Releases the sets whose policies have been dropped, and returns the rest.
    fn release_unused(&self) -> MutexGuard<'_, Vec<Pinned>> {
        let mut pinned = self.pinned.lock().unwrap_or_else(PoisonError::into_inner);
        pinned.retain(|pinned| pinned.required.strong_count() > 0);
        pinned
    }

    /// Reads the host's settings now, for a process that is about to give up root. Returns the folder of the
    /// sets, if the operator named a cache.
    pub fn preload(&self, policies: &[Policy]) -> Result<Option<PathBuf>> {
        let cache = self.folder.as_deref().map(open).transpose()?;
        let (host, mut sources) = (HostSettings::new(), Vec::new());
        for policy in policies.iter().filter(|_| cache.is_some()) {
            for manager in [Manager::Pip, Manager::Npm, Manager::Nuget] {
                let chosen = policy.packages().indexes.get(&manager);
                sources.push((manager, chosen.cloned(), host.sources(manager, chosen)));
            }
        }
        let preloaded = self.preloaded.get_or_init(|| Preloaded { cache, sources });
        Ok(preloaded.cache.as_ref().map(|cache| cache.real.clone()))
    }

    /// The policies of the sandboxes that an install makes, or none if it could not get that far.
    pub fn policies(&self, policy: &Policy, manager: Manager) -> Vec<Policy> {
        self.sources(policy, manager)
            .map(|sources| super::run::policies(policy, &sources))
            .unwrap_or_default()
    }

    pub async fn provide(
        &self,
        stockade: &Stockade,
        owner: &Owner,
        policy: &Policy,
        language: &Language,
        specs: &[String],
    ) -> Result<InstallOutcome> {
        let manager = language.manager()?;
        let specs = spec::checked(manager, specs)?;
        let (cache, sources) = (self.cache()?, self.sources(policy, manager)?);
        let places = Vec::from_iter(sources.list.iter().map(|(role, source)| format!("{role} {source}")));
        // A set's commands name their interpreter, which may be the guest's venv.
        let program = language.program_under(policy)?;
        let venv = if program == language.locate()? { "".into() } else { program.to_string_lossy() };
        let fingerprint = format!("{}{venv}", language.fingerprint()?);
        // With no credentials in it: a guest can read the name of its set's folder.
        let key = (
            owner.salt,
            manager.to_string(),
            fingerprint,
            places,
            policy.packages().download_hosts(),
            sources.with_default,
            &sources.mapping,
            &specs,
        );
        let key = Sha256::digest(postcard::to_stdvec(&key).doing("name a set of packages")?);
        let name = format!("{}.{}", owner.prefix(), hex::encode(&key[..16]));
        let unusable = |cause| unusable(&cache.real, &cause);

        let (since, timeout) = (Instant::now(), policy.limits_of(Stage::Install).timeout.unwrap_or_default());
        let ready = |specs, lease| {
            InstallOutcome::Ready(PackageSet {
                manager,
                specs,
                folder: cache.real.join(&name),
                _lease: lease,
            })
        };
        let lease = loop {
            match cache.claim(&name).map_err(unusable)? {
                Claim::Ready(lease) => return Ok(ready(specs, lease)),
                Claim::Missing(lease) => break lease,
                Claim::Busy if since.elapsed() < timeout => tokio::time::sleep(POLL).await,
                Claim::Busy => {
                    let why = "another run is still installing these packages";
                    return Err(Error::new(ErrorCode::OverQuota, why).with_hint("Try again"));
                }
            }
        };

        let evict = || {
            drop(self.release_unused());
            let (owner, limit) = (owner.clone(), policy.packages().cache);
            on_thread(&cache, move |cache| cache.evict(owner.prefix(), limit))
        };
        // Evict before the install too. Otherwise a caller that always cancels would fill the disk.
        evict().await?;
        let made = async {
            let sandbox = match (Install { stockade, policy, language, manager }).run(sources, &specs).await?
            {
                Ok(sandbox) => sandbox,
                Err(out) => return Ok(InstallOutcome::Failed(out)),
            };
            let files = sandbox.export_into(cache.draft(&name).map_err(unusable)?, PACKAGES.as_ref()).await;
            let files = files.map_err(|error| error.within("cannot keep the installed packages"))?;
            drop(sandbox);
            let name = name.clone();
            let lease = on_thread(&cache, move |cache| cache.publish(&name, &lease, &files).map(|()| lease));
            Ok(ready(specs, lease.await?))
        };
        let made = made.await;
        evict().await.and(made)
    }

    fn cache(&self) -> Result<Arc<Cache>> {
        match self.preloaded.get() {
            Some(preloaded) => preloaded.cache.clone().ok_or_else(|| {
                Error::request(
                    "a restricted launcher has packages only if Builder::package_cache names a folder",
                )
            }),
            None => {
                open(&self.folder.clone().or_else(crate::fs::cache::default_location).ok_or_else(|| {
                    Error::request("there is no home folder to keep packages in")
                        .with_hint("Set XDG_CACHE_HOME")
                })?)
            }
        }
    }

    fn sources(&self, policy: &Policy, manager: Manager) -> Result<PackageSources> {
        let chosen = policy.packages().indexes.get(&manager);
        let Some(preloaded) = self.preloaded.get() else {
            return HostSettings::new().sources(manager, chosen);
        };
        let found =
            preloaded.sources.iter().find(|(own, source, _)| *own == manager && source.as_ref() == chosen);
        found.map_or_else(
            || {
                Err(Error::new(
                    ErrorCode::PermissionDenied,
                    "no policy that the launcher was restricted to has this index",
                ))
            },
            |(.., sources)| sources.clone(),
        )
    }
}

async fn on_thread<T: Send + 'static>(
    cache: &Arc<Cache>,
    work: impl FnOnce(&Cache) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let cache = cache.clone();
    let task =
        tokio::task::spawn_blocking(move || work(&cache).map_err(|cause| unusable(&cache.real, &cause)));
    task.await.doing("keep the packages")?
}

fn open(folder: &Path) -> Result<Arc<Cache>> {
    Cache::open(folder).map(Arc::new).map_err(|cause| unusable(folder, &cause))
}

fn unusable(folder: &Path, cause: &io::Error) -> Error {
    Error::internal(&format!("keep packages in {folder:?}"), cause)
        .with_hint("Mend that folder, or choose another")
}
