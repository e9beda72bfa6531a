//! The entry point: one launcher, and the sandboxes made through it.

use std::sync::Arc;

use tokio::sync::Mutex;

use super::child::Wires;
use super::launcher::Launcher;
use super::{Builder, Sandbox, job};
use crate::error::Context;
use crate::language::{Languages, Toolchain};
use crate::task::Subject;
use crate::wire::{Channel, Create, Node};
use crate::{Command, Error, ErrorCode, ExecOutput, Language, Layer, Policy, Result, Stage, Task, policy};

/// Makes sandboxes. Keep one for the life of the program; cloning is cheap.
#[derive(Debug, Clone)]
pub struct Stockade(Arc<Engine>);

#[derive(Debug)]
struct Engine {
    builder: Builder,
    launcher: Mutex<Arc<Launcher>>,
    system: Vec<Node>,
    languages: Languages,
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
        Ok(Self(Arc::new(Engine {
            builder,
            launcher: Mutex::new(Arc::new(launcher)),
            system: system?,
            languages,
        })))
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

    /// Whether the operator [waived](Builder::without) this layer. Nothing runs without any other.
    pub fn waives(&self, layer: Layer) -> bool {
        self.0.builder.waived.contains(&layer)
    }

    /// The languages that are defined, installed or not.
    pub fn languages(&self) -> &[Language] {
        self.0.languages.all()
    }

    /// The version of a language's toolchain, which is run in a sandbox to find out.
    pub async fn language_version(&self, name: &str) -> Result<String> {
        let language = self.0.languages.named(name)?;
        let step = language.version_step()?;
        let (program, args) =
            step.argv.split_first().ok_or_else(|| Error::policy("the version command is empty"))?;
        let command =
            step.env.iter().fold(Command::new(program).args(args), |command, (k, v)| command.env(k, v));
        let sandbox = self.create(&Policy::default(), vec![language.toolchain()?], true).await?;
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
        self.0.launcher.lock().await.stop().await;
    }

    pub(super) fn registry(&self) -> &Languages {
        &self.0.languages
    }

    async fn create_for(&self, policy: &Policy, task: &Task) -> Result<Sandbox> {
        task.check()?;
        let policy = policy.clone().limits(policy.limits_of(Stage::Run).narrowed(&task.options.limits)?);
        let own = match &task.subject {
            Subject::Program(source) => Some(self.0.languages.of(source)?.toolchain()?),
            Subject::Command(name) => {
                self.0.languages.providing(name).and_then(|language| language.toolchain().ok())
            }
        };
        self.create(&policy, self.toolchains(&policy, own, false)?, true).await
    }

    /// In the order of their place in `PATH`.
    fn toolchains<'a>(
        &'a self,
        policy: &Policy,
        own: Option<&'a Toolchain>,
        mut all: bool,
    ) -> Result<Vec<&'a Toolchain>> {
        let mut toolchains = Vec::from_iter(own);
        for name in policy.toolchains() {
            match name.as_str() {
                "*" => all = true,
                name => toolchains.push(self.0.languages.named(name)?.toolchain()?),
            }
        }
        if all {
            toolchains.extend(self.languages().iter().filter_map(|language| language.toolchain().ok()));
        }
        Ok(toolchains)
    }

    async fn create(
        &self,
        policy: &Policy,
        toolchains: Vec<&Toolchain>,
        is_one_shot: bool,
    ) -> Result<Sandbox> {
        let plan = policy.plan(&self.0.system, toolchains.iter().flat_map(|toolchain| &toolchain.nodes))?;
        let request = Create { plan };
        let (launcher, channel) = self.ask(&request).await?;
        Ok(Sandbox::new(self.clone(), launcher, channel, policy, &request.plan, &toolchains, is_one_shot))
    }

    /// Sends the request, to a new launcher if the last one has died.
    async fn ask(&self, request: &Create) -> Result<(Arc<Launcher>, Channel)> {
        let mut launcher = self.0.launcher.lock().await;
        let channel = match launcher.create(request).await {
            Err(cause)
                if matches!(cause.raw_os_error(), Some(libc::EPIPE | libc::ECONNRESET | libc::ENOTCONN)) =>
            {
                let builder = &self.0.builder;
                *launcher =
                    Arc::new(Launcher::start(builder.helper.as_deref(), &builder.options()?, || ()).await?);
                launcher.create(request).await
            }
            other => other,
        };
        Ok((launcher.clone(), channel.doing("ask the launcher for a sandbox")?))
    }
}
