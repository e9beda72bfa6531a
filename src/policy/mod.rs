//! Policies: parsed, merged, checked and turned into plans.
//!
//! A policy is plain data, and nothing here reads the host. `host/` loads policy files and resolves mounts.

mod document;
pub(crate) mod image;
mod install_notes;
mod limits;
mod mount;
pub(crate) mod network;
mod notes;
pub(crate) mod packages;
mod plan;
mod sandbox;
pub(crate) mod secrets;
pub(crate) mod strings;
pub(crate) mod syscalls;
pub(crate) mod text;
pub(crate) mod units;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use document::Document;
pub(crate) use document::{Location, parse};
use limits::StageLimits;
pub use limits::{Limits, OnOutputLimit};
pub(crate) use mount::Mount;
use network::Allowlist;
pub use sandbox::Background;
use sandbox::{SandboxTable, Time};
pub use secrets::Secret;
use serde::{Serialize, Serializer};
use strings::check_variable;

use crate::{Error, ErrorCode, Result, Stage};

/// What a sandbox may see and use. Cloning is cheap.
///
/// It is read from TOML, or built from another with the methods below. It displays as TOML.
///
/// ```
/// use stockade::{Limits, Policy, Stage};
///
/// let policy: Policy = "extends = 'strict'\n[limits]\nmemory = '64M'".parse()?;
/// let policy = policy.limits(Limits::new().processes(16)).read("/usr/share:/data").env("TZ", "UTC");
/// policy.check()?;
/// assert_eq!(policy.limits_of(Stage::Run).memory, Some(64 << 20));
/// # Ok::<(), stockade::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Policy(Arc<Rules>);

#[derive(Debug, Clone, Default)]
struct Rules {
    limits: StageLimits,
    sandbox: SandboxTable,
    mounts: Vec<Mount>,
    toolchains: Vec<String>,
    network: Allowlist,
    allow: Vec<String>,
    deny: Vec<String>,
    env: BTreeMap<String, String>,
    secrets: BTreeMap<String, Secret>,
    packages: packages::Packages,
    image: image::ImageTable,
    account: Option<&'static str>,
    /// Shared with the policies that are made from this one, while their calls are the same.
    filters: Arc<syscalls::Filters>,
}

impl Default for Policy {
    /// The built-in `default` policy.
    fn default() -> Self {
        static DEFAULT: LazyLock<Policy> =
            LazyLock::new(|| document::built_in("default").expect("the embedded default policy is valid"));
        DEFAULT.clone()
    }
}

impl Policy {
    /// A built-in policy: `default`, `strict` (for judges), `agent` (for builds and tools), `devbox` (for
    /// coding agents), `build` (for [building images](crate::Images::build)) or `container` (for Docker's tasks).
    pub fn named(name: &str) -> Result<Self> {
        document::built_in(name)
    }

    /// Changes the limits of the run stage.
    #[must_use]
    pub fn limits(self, limits: Limits) -> Self {
        self.stage_limits(Stage::Run, limits)
    }

    /// Changes the limits of one stage.
    #[must_use]
    pub fn stage_limits(self, stage: Stage, limits: Limits) -> Self {
        let limits = self.limits_of(stage).overlaid(&limits);
        self.change(|rules| match stage {
            Stage::Run => rules.limits.run = limits,
            Stage::Compile => rules.limits.compile = limits,
            Stage::Install => rules.limits.install = limits,
        })
    }

    /// The limits of one stage. The run stage's `disk` is for the whole sandbox, and the install stage's for
    /// the one that installs packages.
    pub fn limits_of(&self, stage: Stage) -> Limits {
        match stage {
            Stage::Run => self.0.limits.run,
            Stage::Compile => self.0.limits.compile,
            Stage::Install => self.0.limits.install,
        }
    }

    /// Stops a sandbox this long after it was made. Commands that are running then time out.
    #[must_use]
    pub fn lifetime(self, time: Duration) -> Self {
        self.change(|rules| rules.sandbox.lifetime = Some(Time(time)))
    }

    /// Stops a sandbox that has had no command and no file call for this long.
    #[must_use]
    pub fn idle_timeout(self, time: Duration) -> Self {
        self.change(|rules| rules.sandbox.idle_timeout = Some(Time(time)))
    }

    /// Says what happens to the processes that a command leaves running in a long-lived sandbox.
    #[must_use]
    pub fn background(self, background: Background) -> Self {
        self.change(|rules| rules.sandbox.background = Some(background))
    }

    /// Sets the working directory of every command that names none. A relative one is beneath the workspace.
    #[must_use]
    pub fn cwd(self, folder: impl AsRef<Path>) -> Self {
        self.change(|rules| rules.sandbox.cwd = Some(folder.as_ref().into()))
    }

    /// Gives the guest's account this name, and starts commands in its home folder, `/home/NAME`. It has no effect in an
    /// image, and is for long-lived sandboxes only.
    #[doc(hidden)]
    #[must_use]
    pub fn account(self, name: &'static str) -> Self {
        let named = self.change(|rules| rules.account = Some(name));
        let Some(home) = named.account_home() else { return named };
        named.env("HOME", home.to_string_lossy()).env("USER", name).env("LOGNAME", name).cwd(home)
    }

    pub(crate) fn account_name(&self) -> Option<&'static str> {
        self.0.account.filter(|_| !self.has_image())
    }

    /// The home folder that [`account`](Self::account) gives.
    #[doc(hidden)]
    pub fn account_home(&self) -> Option<std::path::PathBuf> {
        self.account_name().map(|name| Path::new("/home").join(name))
    }

    /// Sets how many bytes of a tenant's compiled programs are kept, so that the same source is not compiled again.
    /// With 0, none are kept or used.
    #[must_use]
    pub fn compile_cache(self, bytes: u64) -> Self {
        self.change(|rules| rules.sandbox.compile_cache = Some(packages::Size(bytes)))
    }

    pub(crate) fn compile_cache_bytes(&self) -> u64 {
        self.0.sandbox.compile_cache.map_or(0, |size| size.0)
    }

    /// Whether what a command leaves running goes on.
    #[doc(hidden)]
    pub fn keeps_background(&self) -> bool {
        self.0.sandbox.background == Some(Background::Keep)
    }

    /// Where a command starts, if it asked for `cwd`. `base` is where it starts by default.
    pub(crate) fn working_directory(&self, base: &Path, cwd: Option<&Path>) -> PathBuf {
        [base].into_iter().chain(cwd.or(self.0.sandbox.cwd.as_deref())).collect()
    }

    /// The run stage's limits for a process that outlasts its call. Where a command could leave one running
    /// for ever, there is no point in a timeout.
    pub(crate) fn background_limits(&self) -> Limits {
        if self.keeps_background() { self.0.limits.run.timeout(Duration::MAX) } else { self.0.limits.run }
    }

    /// Sets a variable for every command.
    #[must_use]
    pub fn env(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.change(|rules| drop(rules.env.insert(name.into(), value.into())))
    }

    pub(crate) fn mounts(&self) -> &[Mount] {
        &self.0.mounts
    }

    /// Of two mounts at one place, the later counts.
    pub(crate) fn live_mounts(&self) -> impl Iterator<Item = &Mount> {
        let last: BTreeMap<_, _> = self.0.mounts.iter().map(|mount| (mount.place(), mount)).collect();
        last.into_values()
    }

    pub(crate) fn with_mount(self, mount: Mount) -> Self {
        self.change(|rules| rules.mounts.push(mount))
    }

    pub(crate) fn variables(&self) -> &BTreeMap<String, String> {
        &self.0.env
    }

    /// The languages whose toolchains every sandbox has. `*` is all that are installed.
    pub(crate) fn toolchains(&self) -> &[String] {
        &self.0.toolchains
    }

    /// The part of [`check`](Self::check) that reads nothing from the host.
    #[doc(hidden)]
    pub fn check_values(&self) -> Result<()> {
        let StageLimits { run, compile, install } = &self.0.limits;
        [run, compile, install].into_iter().try_for_each(|limits| limits.check(ErrorCode::InvalidPolicy))?;
        self.0.sandbox.check()?;
        self.0.image.check()?;
        self.0.network.check()?;
        self.check_secrets()?;
        self.0.packages.check()?;
        if compile.disk.is_some() {
            return Err(Error::policy("disk is one limit for the whole sandbox: set it under [limits]"));
        }
        let check = |(name, value): (&String, &String)| check_variable(name.as_ref(), value.as_ref());
        self.0
            .env
            .iter()
            .try_for_each(check)
            .map_err(|error| Error::policy(error.to_string()).with_field("env"))
    }

    fn blank() -> Self {
        Self(Arc::default())
    }

    fn change(mut self, change: impl FnOnce(&mut Rules)) -> Self {
        let rules = Arc::make_mut(&mut self.0);
        let calls = rules.allow.len() + rules.deny.len();
        change(rules);
        if rules.allow.len() + rules.deny.len() != calls {
            rules.filters = Arc::default();
        }
        self
    }
}

impl Serialize for Policy {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Document::from(self).serialize(serializer)
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&toml::to_string(self).map_err(|_| fmt::Error)?)
    }
}
