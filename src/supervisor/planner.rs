//! Which toolchains a sandbox gets, and the plan that follows from them and its policy.

use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use super::environment::Environment;
use super::files::FileState;
use super::images::RootImage;
use super::install::GuestRoutes;
use crate::egress::{Egress, HostNetwork, IndexRoutes};
use crate::host::{ALL_PARTS, ImageSystem, LoadedSecret, PackagedCopy, PackagedFiles};
use crate::language::Languages;
use crate::language::home::Tools;
use crate::packages::registries::Registries;
use crate::packages::settings::HostSettings;
use crate::packages::{InstallOutcome, PackageSet};
use crate::task::TaskKind;
use crate::wire::{ImagePlan, Node, NodeKind, Plan, WORKSPACE};
use crate::{Language, Limits, Policy, Result, Stage, Stockade, Task};

/// Trees that are remembered without being preloaded.
const MAX_CACHED_TREES: usize = 64;

#[derive(Debug)]
pub(super) struct Planner {
    pub languages: Languages,
    pub has_host_root: bool,
    system: Vec<Node>,
    image_system: OnceLock<ImageSystem>,
    packaged: PackagedFiles,
    known: Mutex<Vec<CachedTree>>,
    host_network: OnceLock<Result<Arc<HostNetwork>>>,
    /// For each set of indexes that a policy has named.
    registries: Mutex<Vec<(Policy, Arc<Registries>)>>,
}

/// All that is needed to make one sandbox.
#[derive(Debug, Clone)]
pub(super) struct SandboxSpec {
    pub policy: Policy,
    pub plan: Arc<Plan>,
    pub environment: Arc<Environment>,
    pub is_one_shot: bool,
    pub packages: Option<Arc<InstallOutcome>>,
    pub image: Option<Arc<RootImage>>,
    /// Kept in the cache for as long as the sandbox lives.
    _packaged: Option<Arc<PackagedCopy>>,
    host_network: Option<Arc<HostNetwork>>,
    secrets: Arc<[LoadedSecret]>,
    registries: Option<Arc<Registries>>,
}

impl SandboxSpec {
    pub fn with_packages(mut self, packages: Option<Arc<InstallOutcome>>) -> Result<Self> {
        if let Some(set) = packages.as_deref().and_then(InstallOutcome::set) {
            self.plan = Arc::new(Plan { nodes: set.added_to(&self.plan.nodes)?, ..Plan::clone(&self.plan) });
        }
        Ok(Self { packages, ..self })
    }

    pub fn workspace(&self) -> &Path {
        self.image.as_ref().map_or(WORKSPACE.as_ref(), |image| &image.workspace)
    }

    pub fn package_set(&self) -> Option<&PackageSet> {
        self.packages.as_deref().and_then(InstallOutcome::set)
    }

    /// That of a new sandbox.
    pub fn file_state(&self) -> FileState {
        let since = self.image.as_deref().and_then(RootImage::state_since);
        FileState::new(&self.plan, self.workspace()).with_state_since(since)
    }

    pub fn egress(&self, stockade: &Stockade) -> Option<Egress> {
        let indexes = self.registries.clone().map(|registries| -> Box<dyn IndexRoutes> {
            Box::new(GuestRoutes::new(stockade.clone(), self.policy.clone(), registries))
        });
        Some(Egress::new(
            &self.policy,
            self.secrets.clone(),
            self.host_network.clone()?,
            stockade.group,
            indexes,
        ))
    }
}

/// A file tree that is not worked out again: one with no mount of a policy's, or one that was preloaded
/// while this process could still read the host paths in it.
#[derive(Debug, Clone)]
struct CachedTree {
    policy: Policy,
    languages: Arc<[String]>,
    packaged: Option<PackagedParts>,
    tree: Arc<[Node]>,
    environment: Arc<Environment>,
    registries: Option<Arc<Registries>>,
}

/// What a sandbox has of the files that packages keep in `/etc` and `/var`.
#[derive(Debug, Clone)]
struct PackagedParts {
    copy: Arc<PackagedCopy>,
    /// Otherwise it has those that its languages name.
    has_all: bool,
}

impl PartialEq for PackagedParts {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.copy, &other.copy) && self.has_all == other.has_all
    }
}

impl Planner {
    pub fn new(system: Vec<Node>, languages: Languages, has_host_root: bool) -> Self {
        Self {
            languages,
            has_host_root,
            system,
            image_system: OnceLock::new(),
            packaged: PackagedFiles::default(),
            known: Mutex::default(),
            host_network: OnceLock::new(),
            registries: Mutex::default(),
        }
    }

    pub fn for_workspace(&self, policy: &Policy, image: Option<Arc<RootImage>>) -> Result<SandboxSpec> {
        self.spec(policy.clone(), &self.toolchains(policy, None, true)?, image, false)
    }

    /// For one task, whose own language this is.
    pub fn for_language(
        &self,
        policy: &Policy,
        image: Option<Arc<RootImage>>,
        own: Option<&Language>,
    ) -> Result<SandboxSpec> {
        self.spec(policy.clone(), &self.toolchains(policy, own, false)?, image, true)
    }

    /// `spec` with a task's own limits.
    pub fn narrowed(&self, spec: &SandboxSpec, limits: &Limits) -> Result<SandboxSpec> {
        if spec.policy.limits_of(Stage::Run) == *limits {
            return Ok(spec.clone());
        }
        let policy = spec.policy.clone().limits(*limits);
        let plan = policy.plan_with(spec.plan.nodes.clone(), spec.plan.image.clone(), self.has_host_root)?;
        Ok(SandboxSpec { policy, plan: plan.into(), ..spec.clone() })
    }

    pub fn language_of(&self, task: &Task) -> Result<Option<&Language>> {
        Ok(match &task.kind {
            TaskKind::Program(source) => Some(self.languages.of(source)?),
            TaskKind::Command(name) => {
                self.languages.providing(name).filter(|language| language.toolchain().is_ok())
            }
        })
    }

    /// Python is there for the relay that holds credentials, and for npm's native builds.
    pub fn for_installing(
        &self,
        policy: Policy,
        language: &Language,
        is_permanent: bool,
    ) -> Result<SandboxSpec> {
        let python = self.installed().filter(|other| other.name() == "python" && language.name() != "python");
        let languages = Vec::from_iter([language].into_iter().chain(python));
        if is_permanent {
            self.tree(&policy, &languages, None, true)?;
        }
        self.spec_with(policy, &languages, None, None, true)
    }

    /// For the sandbox that fills or empties one layer of the image cache. It has nothing of the host's.
    pub fn for_layer(&self, image: ImagePlan) -> Result<SandboxSpec> {
        let nodes = [("/proc", NodeKind::Proc), (WORKSPACE, NodeKind::Tmpfs { mode: 0o755 })];
        let nodes = nodes.map(|(at, kind)| Node { at: at.into(), kind });
        let plan = Policy::default().plan_with(nodes.into(), Some(image), self.has_host_root)?;
        Ok(SandboxSpec { plan: plan.into(), ..self.spec(Policy::default(), &[], None, true)? })
    }

    /// For the workers that compare and apply held-back changes. It has nothing of the host's but `folders`.
    pub fn for_review(&self, folders: Vec<Node>) -> Result<SandboxSpec> {
        let own = [("/proc", NodeKind::Proc), ("/tmp", NodeKind::Tmpfs { mode: 0o700 })];
        let nodes = own.map(|(at, kind)| Node { at: at.into(), kind }).into_iter().chain(folders);
        let plan = Policy::default().plan(nodes.collect())?;
        Ok(SandboxSpec { plan: plan.into(), ..self.spec(Policy::default(), &[], None, true)? })
    }

    pub fn image_system(&self) -> &ImageSystem {
        self.image_system.get_or_init(|| ImageSystem::new(&self.system))
    }

    pub fn preload_image(&self, policy: &Policy, image: ImagePlan) -> Result<Arc<Plan>> {
        policy
            .plan_with(self.tree(policy, &[], None, true)?.tree, Some(image), self.has_host_root)
            .map(Arc::new)
    }

    pub fn spec(
        &self,
        policy: Policy,
        languages: &[&Language],
        image: Option<Arc<RootImage>>,
        is_one_shot: bool,
    ) -> Result<SandboxSpec> {
        let packaged = self.packaged_parts(&policy, languages);
        self.spec_with(policy, languages, packaged, image, is_one_shot)
    }

    fn spec_with(
        &self,
        policy: Policy,
        languages: &[&Language],
        packaged: Option<PackagedParts>,
        image: Option<Arc<RootImage>>,
        is_one_shot: bool,
    ) -> Result<SandboxSpec> {
        let CachedTree { tree, mut environment, registries, packaged, .. } =
            self.tree(&policy, languages, packaged, false)?;
        if let Some(root) = &image {
            environment = environment.in_image(&root.account, &root.image.record.config.env).into();
        }
        let host_network = self.host_network(&policy)?;
        let tree = policy.with_account_in(tree);
        let plan =
            policy.plan_with(tree, image.as_ref().map(|root| root.plan.clone()), self.has_host_root)?;
        Ok(SandboxSpec {
            secrets: policy.load_secrets(&plan.nodes)?,
            plan: plan.into(),
            image,
            policy,
            environment,
            is_one_shot,
            packages: None,
            _packaged: packaged.map(|parts| parts.copy),
            host_network,
            registries,
        })
    }

    /// Every plan that these policies can lead to. From here on, no toolchain is looked for.
    pub fn preload(&self, policies: &[Policy]) -> Result<Vec<Arc<Plan>>> {
        self.languages.all().iter().for_each(Language::preload);
        let mut choices = Vec::new();
        for (own, all) in self.installed().map(|own| (Some(own), false)).chain([(None, false), (None, true)])
        {
            // Only a long-lived sandbox renames its account, and that has all toolchains.
            let fits = |policy: &&Policy| !policy.has_image() && (all || policy.account_name().is_none());
            for policy in policies.iter().filter(fits) {
                choices.push((policy, self.toolchains(policy, own, all)?));
            }
        }
        self.packaged.freeze(choices.iter().any(|(policy, languages)| wants_packaged(policy, languages)));
        let mut plans = Vec::new();
        for (policy, languages) in choices {
            // Also with none, in case the cache is deleted.
            for packaged in self.packaged_parts(policy, &languages).map(Some).into_iter().chain([None]) {
                let tree = self.tree(policy, &languages, packaged, true)?.tree;
                let plan = policy.plan(policy.with_account_in(tree))?;
                plans.extend([policy.stateless(&plan)?, plan].map(Arc::new));
            }
        }
        Ok(plans)
    }

    fn packaged_parts(&self, policy: &Policy, languages: &[&Language]) -> Option<PackagedParts> {
        let copy = wants_packaged(policy, languages).then(|| self.packaged.current())??;
        Some(PackagedParts { copy, has_all: has_every_toolchain(policy) })
    }

    fn tree(
        &self,
        policy: &Policy,
        languages: &[&Language],
        packaged: Option<PackagedParts>,
        is_permanent: bool,
    ) -> Result<CachedTree> {
        let names = || languages.iter().map(|language| language.name());
        let known = || self.known.lock().unwrap_or_else(PoisonError::into_inner);
        let is_it = |known: &&CachedTree| {
            known.policy.has_mounts_of(policy)
                && known.packaged == packaged
                && known.languages.iter().eq(names())
        };
        if let Some(found) = known().iter().find(is_it) {
            return Ok(found.clone());
        }
        let (mut tools, registries) = (Tools::new(policy, languages)?, self.registries(policy, is_permanent));
        tools.toolchains.extend(registries.iter().map(|registries| registries.toolchain.clone()));
        let feeds = registries.iter().flat_map(|registries| &registries.feeds);
        let with_feeds = feeds.fold(policy.clone(), |policy, (folder, at)| policy.read_at(folder, at));
        let host_network = self.host_network(policy)?;
        let certificates = host_network
            .as_ref()
            .map(|it| if policy.has_image() { &it.image_certificates } else { &it.certificates });
        let (certificates, variables) =
            certificates.map(|(nodes, env)| (&nodes[..], &env[..])).unwrap_or_default();
        let system = match policy.has_image() {
            true => self.image_system().nodes(policy.image_table().is_read_only()),
            false => &self.system,
        };
        let mut tree = with_feeds.tree(
            system,
            tools.toolchains.iter().flat_map(|toolchain| &toolchain.nodes).chain(certificates),
        )?;
        if let Some(PackagedParts { copy, has_all }) = &packaged {
            let named = languages.iter().flat_map(|language| language.packaged()).map(String::as_str);
            tree = copy.added_to(tree, &if *has_all { ALL_PARTS.into() } else { Vec::from_iter(named) });
        }
        let made = CachedTree {
            // A set that was remembered could never leave the cache.
            policy: policy.clone().requiring(None).without_secrets(),
            languages: names().map(str::to_owned).collect(),
            packaged,
            tree,
            environment: Arc::new(Environment::new(tools, variables)),
            registries,
        };
        let mut known = known();
        if let Some(new) = &made.packaged {
            // A tree that was remembered would keep an older copy in the cache.
            known.retain(|old| old.packaged.as_ref().is_none_or(|old| Arc::ptr_eq(&old.copy, &new.copy)));
        }
        if is_permanent || !with_feeds.has_mounts() && known.len() < MAX_CACHED_TREES {
            known.push(made.clone());
        }
        Ok(made)
    }

    /// Looked at once, and only for a policy that has a network.
    fn host_network(&self, policy: &Policy) -> Result<Option<Arc<HostNetwork>>> {
        match policy.has_network().then(|| self.detected_network()) {
            // Only downloads fail then, and they say why.
            Some(Err(_)) if !policy.lists_hosts() => Ok(Some(Arc::default())),
            detected => detected.transpose(),
        }
    }

    fn detected_network(&self) -> Result<Arc<HostNetwork>> {
        self.host_network.get_or_init(|| HostNetwork::detect(&self.system).map(Arc::new)).clone()
    }

    /// The host's settings are read once, so that a pooled or preloaded plan stays the one that is asked for.
    fn registries(&self, policy: &Policy, is_permanent: bool) -> Option<Arc<Registries>> {
        let indexes = policy.allows_registries().then(|| &policy.packages().indexes)?;
        let mut known = self.registries.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, found)) = known.iter().find(|(other, _)| other.packages().indexes == *indexes) {
            return Some(found.clone());
        }
        let host = HostSettings::new();
        let made = Arc::new(Registries::new(|manager| {
            self.detected_network().and_then(|_| host.sources(manager, indexes.get(&manager)))
        }));
        if is_permanent || known.len() < MAX_CACHED_TREES {
            known.push((policy.clone().requiring(None).without_secrets(), made.clone()));
        }
        Some(made)
    }

    /// The languages whose toolchains a sandbox has, in the order of their place in `PATH`.
    fn toolchains<'a>(
        &'a self,
        policy: &Policy,
        own: Option<&'a Language>,
        mut all: bool,
    ) -> Result<Vec<&'a Language>> {
        // An image has its own.
        if policy.has_image() {
            return Ok(Vec::new());
        }
        let mut toolchains = Vec::from_iter(own);
        for name in policy.toolchains() {
            match name.as_str() {
                "*" => all = true,
                name => toolchains.push(self.languages.by_name(name)?),
            }
        }
        if all {
            toolchains.extend(self.installed());
        }
        Ok(toolchains)
    }

    fn installed(&self) -> impl Iterator<Item = &Language> {
        self.languages.all().iter().filter(|language| language.toolchain().is_ok())
    }
}

fn has_every_toolchain(policy: &Policy) -> bool {
    policy.toolchains().iter().any(|name| name == "*")
}

fn wants_packaged(policy: &Policy, languages: &[&Language]) -> bool {
    !policy.has_image()
        && (has_every_toolchain(policy) || languages.iter().any(|language| !language.packaged().is_empty()))
}
