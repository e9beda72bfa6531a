//! The entry point: one launcher, and the sandboxes made through it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use tokio::sync::Mutex;

use super::child::Wires;
use super::launcher::Launcher;
use super::{Builder, Sandbox, job};
use crate::error::Context;
use crate::language::{Languages, Toolchain};
use crate::task::Subject;
use crate::wire::{Channel, Node, Plan, ToLauncher};
use crate::{Command, Error, ErrorCode, ExecOutput, Language, Layer, Policy, Result, Stage, Task, policy};

/// Makes sandboxes. Keep one for the life of the program; cloning is cheap.
#[derive(Debug, Clone)]
pub struct Stockade {
    engine: Arc<Engine>,
    group: Option<u64>,
}

#[derive(Debug)]
struct Engine {
    builder: Builder,
    launcher: Mutex<Arc<Launcher>>,
    system: Vec<Node>,
    languages: Languages,
    groups: AtomicU64,
    /// Set once the launcher accepts nothing else.
    preloaded: OnceLock<Vec<Preloaded>>,
}

/// A file tree that was worked out while this process could still read the host paths in it.
#[derive(Debug)]
struct Preloaded {
    policy: Policy,
    languages: Vec<String>,
    tree: Arc<[Node]>,
}

impl Stockade {
    /// Starts the launcher with every layer on.
    pub async fn new() -> Result<Self> {
        Self::builder().build().await
    }

    /// For a host that needs more than the defaults.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(super) async fn start(builder: Builder) -> Result<Self> {
        let languages = Languages::new(&builder.languages)?;
        let mut system = Ok(Vec::new());
        let prepare = || {
            system = policy::survey();
            // Only fills the caches: an error shows when a policy is used.
            let _ = (Policy::default().check(), languages.all());
        };
        let launcher = Launcher::start(builder.helper.as_deref(), &builder.options()?, prepare).await?;
        let engine = Engine {
            builder,
            launcher: Mutex::new(Arc::new(launcher)),
            system: system?,
            languages,
            groups: AtomicU64::new(0),
            preloaded: OnceLock::new(),
        };
        Ok(Self { engine: Arc::new(engine), group: None })
    }

    /// Runs one [`Command`] or [`Program`](crate::Program) in a new sandbox, which ends with it.
    pub async fn run(&self, policy: &Policy, task: impl Into<Task>) -> Result<ExecOutput> {
        let task = task.into();
        // The job is sent while the sandbox is still being built.
        let sandbox = self.create_for(policy, &task).await?;
        job::run(&sandbox, task, Wires::default()).await
    }

    /// A sandbox for many commands, with the toolchain of every installed language.
    pub async fn sandbox(&self, policy: &Policy) -> Result<Sandbox> {
        self.create(policy, self.toolchains(policy, None, true)?, false).await?.built().await
    }

    /// The sandbox that [`run`](Self::run) would make for `task`, for a caller that also wants to add
    /// files, stream the output or take files out. It has only the toolchains that the task and the
    /// policy name, and a program's sources go into `/workspace`.
    pub async fn sandbox_for(&self, policy: &Policy, task: &Task) -> Result<Sandbox> {
        self.create_for(policy, task).await?.built().await
    }

    /// A handle for one tenant of a service. The sandboxes that are made through it and its clones get
    /// one share of the CPU between them, however many processes they run.
    #[must_use]
    pub fn group(&self) -> Self {
        Self { engine: self.engine.clone(), group: Some(self.engine.groups.fetch_add(1, Ordering::Relaxed)) }
    }

    /// Has the launcher refuse, for good, every sandbox that is not of one of these policies, with the
    /// same limits or narrower ones.
    ///
    /// This process can then give up root. Whoever takes it over gets no mount, system call or limit
    /// that these policies lack. Toolchains are not looked for again, and a launcher that dies is not
    /// replaced: see [`stopped`](Self::stopped).
    pub async fn restrict_to(&self, policies: &[Policy]) -> Result<()> {
        let launcher = self.engine.launcher.lock().await;
        if self.engine.preloaded.get().is_some() {
            return Err(Error::request("the launcher is restricted already, and that cannot be changed"));
        }
        self.languages().iter().for_each(Language::settle);
        let installed = self.languages().iter().filter(|language| language.toolchain().is_ok());
        let choices = installed.map(|own| (Some(own), false)).chain([(None, false), (None, true)]);
        let (mut preloaded, mut plans) = (Vec::new(), Vec::new());
        for (own, all) in choices {
            for policy in policies {
                let languages = self.toolchains(policy, own, all)?;
                let plan = self.plan(policy, &languages)?;
                let languages = languages.iter().map(|language| language.name().to_owned()).collect();
                preloaded.push(Preloaded { policy: policy.clone(), languages, tree: plan.nodes.clone() });
                plans.push(ToLauncher::Allow(plan));
            }
        }
        // First, so that no unrestricted launcher can follow one that dies half way.
        self.engine.preloaded.get_or_init(|| preloaded);
        for message in plans.iter().chain([&ToLauncher::Seal]) {
            launcher.tell(message).await?;
        }
        Ok(())
    }

    /// Resolves when the launcher has exited, and with it every sandbox. Unless it was
    /// [restricted](Self::restrict_to), the next sandbox starts a new one.
    pub async fn stopped(&self) {
        let launcher = self.engine.launcher.lock().await.clone();
        launcher.stopped().await;
    }

    /// Whether the operator [waived](Builder::without) this layer. Nothing runs without any other.
    pub fn waives(&self, layer: Layer) -> bool {
        self.engine.builder.waived.contains(&layer)
    }

    /// The languages that are defined, installed or not.
    pub fn languages(&self) -> &[Language] {
        self.engine.languages.all()
    }

    /// The language with this name or alias, in any case.
    pub fn language(&self, name: &str) -> Result<&Language> {
        self.engine.languages.named(name)
    }

    /// The version of a language's toolchain, which is run in a sandbox to find out.
    pub async fn language_version(&self, name: &str) -> Result<String> {
        let language = self.engine.languages.named(name)?;
        let step = language.version_step()?;
        let (program, args) =
            step.argv.split_first().ok_or_else(|| Error::policy("the version command is empty"))?;
        let command =
            step.env.iter().fold(Command::new(program).args(args), |command, (k, v)| command.env(k, v));
        let sandbox = self.create(&Policy::default(), vec![language], true).await?;
        let out = sandbox.exec(command).await?;
        let text = format!("{}{}", out.stdout.text(), out.stderr.text());
        language.version_in(&text).filter(|_| out.success()).ok_or_else(|| {
            let said: String = text.chars().take(300).collect();
            Error::new(
                ErrorCode::LanguageUnavailable,
                format!("{name} does not start in a sandbox: {said:?}"),
            )
        })
    }

    /// Stops every sandbox, also those of this value's clones, and waits until nothing of them is left.
    ///
    /// The same happens, without the wait, when the last handle is dropped or the process dies.
    pub async fn shutdown(self) {
        self.engine.launcher.lock().await.stop().await;
    }

    pub(super) fn registry(&self) -> &Languages {
        &self.engine.languages
    }

    async fn create_for(&self, policy: &Policy, task: &Task) -> Result<Sandbox> {
        task.check()?;
        let policy = policy.clone().limits(policy.limits_of(Stage::Run).narrowed(&task.options.limits)?);
        let own = match &task.subject {
            Subject::Program(source) => Some(self.engine.languages.of(source)?),
            Subject::Command(name) => {
                self.engine.languages.providing(name).filter(|language| language.toolchain().is_ok())
            }
        };
        self.create(&policy, self.toolchains(&policy, own, false)?, true).await
    }

    /// The languages whose toolchains a sandbox has, in the order of their place in `PATH`.
    fn toolchains<'a>(
        &'a self,
        policy: &Policy,
        own: Option<&'a Language>,
        mut all: bool,
    ) -> Result<Vec<&'a Language>> {
        let mut toolchains = Vec::from_iter(own);
        for name in policy.toolchains() {
            match name.as_str() {
                "*" => all = true,
                name => toolchains.push(self.engine.languages.named(name)?),
            }
        }
        if all {
            toolchains.extend(self.languages().iter().filter(|language| language.toolchain().is_ok()));
        }
        Ok(toolchains)
    }

    fn plan(&self, policy: &Policy, languages: &[&Language]) -> Result<Arc<Plan>> {
        let is_it = |known: &&Preloaded| {
            known.policy.has_mounts_of(policy)
                && known.languages.iter().eq(languages.iter().map(|one| one.name()))
        };
        let tree = match self.engine.preloaded.get().into_iter().flatten().find(is_it) {
            Some(known) => known.tree.clone(),
            None => {
                let toolchains = toolchains_of(languages)?;
                policy.tree(&self.engine.system, toolchains.iter().flat_map(|toolchain| &toolchain.nodes))?
            }
        };
        policy.plan(tree).map(Arc::new)
    }

    async fn create(&self, policy: &Policy, languages: Vec<&Language>, is_one_shot: bool) -> Result<Sandbox> {
        let (plan, toolchains) = (self.plan(policy, &languages)?, toolchains_of(&languages)?);
        let (launcher, channel) =
            self.ask(&ToLauncher::Create { plan: plan.clone(), group: self.group }).await?;
        Ok(Sandbox::new(self.clone(), launcher, channel, policy, plan, &toolchains, is_one_shot))
    }

    /// Sends the request, to a new launcher if the last one has died.
    async fn ask(&self, request: &ToLauncher) -> Result<(Arc<Launcher>, Channel)> {
        let mut launcher = self.engine.launcher.lock().await;
        let channel = match launcher.create(request).await {
            Err(cause)
                if matches!(cause.raw_os_error(), Some(libc::EPIPE | libc::ECONNRESET | libc::ENOTCONN))
                    && self.engine.preloaded.get().is_none() =>
            {
                let builder = &self.engine.builder;
                *launcher =
                    Arc::new(Launcher::start(builder.helper.as_deref(), &builder.options()?, || ()).await?);
                launcher.create(request).await
            }
            other => other,
        };
        Ok((launcher.clone(), channel.doing("ask the launcher for a sandbox")?))
    }
}

fn toolchains_of<'a>(languages: &[&'a Language]) -> Result<Vec<&'a Toolchain>> {
    languages.iter().map(|language| language.toolchain()).collect()
}
