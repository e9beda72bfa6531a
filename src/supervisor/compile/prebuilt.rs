//! What a toolchain builds once to speed up every later compile, such as a precompiled header.
//!
//! The build takes nothing from any request, runs in a sandbox of its own, and is shared by all tenants. Sandboxes
//! mount `prebuilt-1/files` read-only. The locks, whose times tell of the last use, are in the folder above.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::OFlags;

use crate::error::Context;
use crate::fs::cache::{CacheFolder, Claim, Lease};
use crate::language::{PREBUILT_PREFIX, Step};
use crate::packages::cache::Cache;
use crate::supervisor::Stockade;
use crate::supervisor::planner::SandboxSpec;
use crate::wire::{Access, Node, NodeKind, PREBUILT, Plan};
use crate::{Command, Error, ExecOutput, Language, Policy, Result, Sandbox, Status};

/// The number is the format's version. Another version has another folder.
const FOLDER: &str = "prebuilt-1";
const FILES: &str = "files";
const MAX_BYTES: u64 = 2 << 30;
/// How long a build that failed is not tried again. Some toolchains have nothing to build.
const RETRY_DELAY: Duration = Duration::from_secs(3600);
/// Longer than a build may take.
const MAX_WAIT: Duration = Duration::from_secs(600);
/// For another's build, whose process may have been suspended.
const MAX_WAIT_FOR_ANOTHER: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(25);

pub(super) fn open(above: &Path) -> io::Result<Cache> {
    let mut folder = CacheFolder::open(above, FOLDER, 0o077)?;
    folder.entries = "files/";
    Ok(Cache(folder))
}

pub(in crate::supervisor) fn is_mounted(plan: &Plan) -> bool {
    plan.nodes.iter().any(|node| node.at == PREBUILT)
}

/// `plan` with the mount, unless a policy's own mounts are in the way or could change a toolchain's files.
fn added_to(plan: &Plan, cache: &Cache) -> Option<Plan> {
    let is_in_the_way =
        |node: &Node| Path::new(PREBUILT).starts_with(&node.at) || Path::new(&node.at).starts_with(PREBUILT);
    let is_stand_in = |node: &Node| {
        Path::new(&node.at).starts_with("/usr")
            && matches!(&node.kind, NodeKind::Bind { source, .. } if *source != node.at)
    };
    if plan.image.is_some() || plan.nodes.iter().any(|node| is_in_the_way(node) || is_stand_in(node)) {
        return None;
    }
    let kind = NodeKind::Bind { source: cache.real.join(FILES).into(), access: Access::Read, idmap: false };
    let nodes = plan.nodes.iter().cloned().chain([Node { at: PREBUILT.into(), kind }]).collect();
    Some(Plan { nodes, ..plan.clone() })
}

/// Makes the folder that is mounted, if need be. A guest with any uid can enter it.
fn make_folder(cache: &Cache) -> io::Result<()> {
    cache.check()?;
    match DirBuilder::new().create(cache.path(FILES)) {
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => cache.open_folder(FILES).map(drop),
        made => made.and_then(|()| fs::set_permissions(cache.path(FILES), Permissions::from_mode(0o711))),
    }
}

impl Stockade {
    /// Builds the prebuilt files of every installed language that lacks them. Otherwise that is done for the first
    /// program that can use them, whose tenant could tell that it was the first.
    #[doc(hidden)]
    pub async fn prebuild(&self) {
        for language in self.languages() {
            self.prebuilt(language, true).await;
        }
    }

    /// `spec` with the mount, if one of these languages has a use for it and there is a cache.
    pub(in crate::supervisor) fn with_prebuilt<'a>(
        &self,
        mut spec: SandboxSpec,
        languages: impl IntoIterator<Item = &'a Language>,
    ) -> SandboxSpec {
        if spec.image.is_none()
            && languages.into_iter().any(Language::has_prebuild)
            && let Some(caches) = self.engine.compile_caches()
            && make_folder(&caches.prebuilt).is_ok()
            && let Some(plan) = added_to(&spec.plan, &caches.prebuilt)
        {
            spec.plan = plan.into();
        }
        spec
    }

    /// Adds the plans that a restricted launcher needs for all this.
    pub(in crate::supervisor) fn preload_prebuilt(&self, plans: &mut Vec<Arc<Plan>>) {
        let Some(caches) = self.engine.compile_caches() else { return };
        plans.extend(Vec::from_iter(
            plans.iter().filter_map(|plan| added_to(plan, &caches.prebuilt).map(Arc::new)),
        ));
        let languages = self.languages().iter().filter(|language| language.has_prebuild());
        let specs = languages
            .filter_map(|language| self.engine.planner.for_installing(policy(), language, true).ok());
        plans.extend(specs.map(|spec| spec.plan));
    }

    pub(super) fn has_prebuilt(&self, language: &Language) -> bool {
        let name = language.on_host().ok().and_then(|installed| installed.prebuild_step());
        name.zip(self.engine.compile_caches())
            .is_some_and(|((_, name), caches)| caches.prebuilt.entry(&name).is_dir())
    }

    /// Has a language's prebuilt files built if they are missing. They stay for as long as the lease does. A compiler
    /// works without them, so a failure is only logged.
    pub(in crate::supervisor) async fn prebuilt(&self, language: &Language, may_wait: bool) -> Option<Lease> {
        let (step, name) = language.on_host().ok()?.prebuild_step()?;
        let cache = self.engine.compile_caches()?.prebuilt.clone();
        let wait = async {
            let mut since = None;
            loop {
                match cache.claim(&name).ok()? {
                    Claim::Ready(lease) => return Some(lease),
                    Claim::Busy => {
                        let since = since.get_or_insert_with(|| {
                            tracing::info!(
                                language = language.name(),
                                "another run is building the prebuilt files"
                            );
                            Instant::now()
                        });
                        if since.elapsed() > MAX_WAIT_FOR_ANOTHER {
                            return None;
                        }
                        tokio::time::sleep(POLL).await;
                    }
                    Claim::Missing(_) if has_failed(&cache, &name) => return None,
                    Claim::Missing(lease) => {
                        // In a group and on a task of its own, so that no tenant pays for it or can cancel it.
                        let build =
                            Build { stockade: self.group(), language: language.name().into(), cache, name };
                        return tokio::spawn(build.run_or_log(step, lease)).await.ok()?;
                    }
                }
            }
        };
        tokio::time::timeout(if may_wait { MAX_WAIT } else { Duration::ZERO }, wait).await.ok()?
    }
}

fn policy() -> Policy {
    Policy::default().for_installing()
}

fn failure_marker(name: &str) -> String {
    format!("{name}.failed")
}

fn has_failed(cache: &Cache, name: &str) -> bool {
    let found =
        cache.open_file(&failure_marker(name), OFlags::RDONLY).and_then(|(_, found)| found.modified());
    found.is_ok_and(|at| at.elapsed().is_ok_and(|age| age < RETRY_DELAY))
}

struct Build {
    stockade: Stockade,
    language: String,
    cache: Arc<Cache>,
    name: String,
}

impl Build {
    async fn run_or_log(self, step: Step, lease: Lease) -> Option<Lease> {
        const WITHOUT: &str = "programs are compiled without prebuilt files";
        let language = &self.language;
        tracing::info!(language, "building the toolchain's prebuilt files");
        let built = match self.run(step).await {
            Ok((_, out)) if out.status == Status::Cancelled => return None,
            Ok((sandbox, out)) => self.keep(&sandbox, &out, lease).await,
            // The build is not at fault, as in a shutdown, so the next try need not wait.
            Err(error) => {
                tracing::warn!(language, "{WITHOUT}: {error}");
                return None;
            }
        };
        let cache = self.cache.clone();
        let _ = tokio::task::spawn_blocking(move || cache.evict(PREBUILT_PREFIX, MAX_BYTES)).await;
        // Runs that have waited are about to mount the folder, and it may have been deleted meanwhile.
        let _ = make_folder(&self.cache);
        if let Some(error) = built.as_ref().err().filter(|error| **error != Error::stopped()) {
            tracing::warn!(language, "{WITHOUT}: {error}");
            let marker = self.cache.open_file(&failure_marker(&self.name), OFlags::WRONLY | OFlags::CREATE);
            let _ = marker.and_then(|(file, _)| file.set_modified(std::time::SystemTime::now()));
        }
        built.ok()
    }

    async fn run(&self, step: Step) -> Result<(Sandbox, ExecOutput)> {
        let Self { stockade, language, .. } = self;
        let spec = stockade.engine.planner.for_installing(policy(), stockade.language(language)?, false)?;
        let sandbox = stockade.create(&spec).await?;
        let (program, args) = step.argv.split_first().ok_or("its command is empty").doing("prebuild")?;
        let out = sandbox.install(Command::new(program).args(args)).await?;
        Ok((sandbox, out))
    }

    async fn keep(&self, sandbox: &Sandbox, out: &ExecOutput, lease: Lease) -> Result<Lease> {
        const KEEP: &str = "keep the prebuilt files";
        let Self { cache, name, .. } = self;
        if !out.success() {
            let said = String::from_iter(out.stderr.text().chars().take(300));
            return Err(Error::internal(
                "prebuild",
                format_args!("it ended with {} and said {said:?}", out.exit_code),
            ));
        }
        let draft = make_folder(cache).and_then(|()| cache.draft(name)).doing(KEEP)?;
        let files = sandbox.export_into(draft, PREBUILT.as_ref()).await?;
        let (cache, name) = (cache.clone(), name.clone());
        let publish = move || cache.publish(&name, &lease, &files).map(|()| lease);
        tokio::task::spawn_blocking(publish).await.doing(KEEP)?.doing(KEEP)
    }
}
