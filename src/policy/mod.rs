//! Policies: parsed, merged, checked and turned into plans. Nothing here has any privilege.

mod document;
mod lifespan;
mod limits;
mod mount;
pub(crate) mod network;
mod notes;
mod packages;
mod plan;
pub(crate) mod syscalls;
mod system;
pub(crate) mod text;
pub(crate) mod units;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use document::Document;
use lifespan::{Lifespan, Time};
use limits::StageLimits;
pub use limits::{Limits, OnOutputLimit};
use mount::Mount;
pub(crate) use mount::resolve;
use network::Allowlist;
pub use notes::Note;
pub(crate) use plan::Identity;
use serde::{Serialize, Serializer};
pub(crate) use system::survey;

use crate::task::check_variable;
use crate::wire::{Access, Filter};
use crate::{Error, Result, Stage};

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
    lifespan: Lifespan,
    mounts: Vec<Mount>,
    toolchains: Vec<String>,
    network: Allowlist,
    allow: Vec<String>,
    deny: Vec<String>,
    env: BTreeMap<String, String>,
    packages: packages::Packages,
    filter: OnceLock<Result<Filter>>,
}

impl Rules {
    /// Of two mounts at one place, the later counts.
    fn live_mounts(&self) -> impl Iterator<Item = &Mount> {
        let last: BTreeMap<_, _> = self.mounts.iter().map(|mount| (mount.place(), mount)).collect();
        last.into_values()
    }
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
    /// A built-in policy: `default`, `strict` (for judges) or `agent` (for builds and tools).
    pub fn named(name: &str) -> Result<Self> {
        document::built_in(name)
    }

    /// Reads a TOML file of at most 256 KiB. Relative paths in it start from its folder.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        document::load(path.as_ref(), 0)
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
        self.change(|rules| rules.lifespan.lifetime = Some(Time(time)))
    }

    /// Stops a sandbox that has had no command and no file call for this long.
    #[must_use]
    pub fn idle_timeout(self, time: Duration) -> Self {
        self.change(|rules| rules.lifespan.idle_timeout = Some(Time(time)))
    }

    /// Shows a host path read-only: `PATH` at the same path, or `PATH:AT` at an absolute one.
    #[must_use]
    pub fn read(self, spec: impl AsRef<OsStr>) -> Self {
        self.mount(Mount::parse(spec.as_ref(), Access::Read))
    }

    /// Like [`read`](Self::read), and the guest can change what is there.
    #[must_use]
    pub fn write(self, spec: impl AsRef<OsStr>) -> Self {
        self.mount(Mount::parse(spec.as_ref(), Access::Write))
    }

    /// Shows the host's `path` read-only at the absolute path `at`.
    #[must_use]
    pub fn read_at(self, path: impl AsRef<Path>, at: impl AsRef<Path>) -> Self {
        self.mount(Mount { source: path.as_ref().into(), at: Some(at.as_ref().into()), access: Access::Read })
    }

    /// Like [`read_at`](Self::read_at), and the guest can change what is there.
    #[must_use]
    pub fn write_at(self, path: impl AsRef<Path>, at: impl AsRef<Path>) -> Self {
        self.mount(Mount {
            source: path.as_ref().into(),
            at: Some(at.as_ref().into()),
            access: Access::Write,
        })
    }

    /// Sets a variable for every command.
    #[must_use]
    pub fn env(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.change(|rules| drop(rules.env.insert(name.into(), value.into())))
    }

    /// Finds what would keep this policy from being used, such as a mount whose source is missing.
    pub fn check(&self) -> Result<()> {
        self.plan(self.tree(&[], std::iter::empty())?)?;
        self.0.packages.check_folders()
    }

    pub(crate) fn variables(&self) -> &BTreeMap<String, String> {
        &self.0.env
    }

    /// The languages whose toolchains every sandbox has. `*` is all that are installed.
    pub(crate) fn toolchains(&self) -> &[String] {
        &self.0.toolchains
    }

    /// The checks that do not look at the host.
    fn check_values(&self) -> Result<()> {
        let StageLimits { run, compile, install } = &self.0.limits;
        [run, compile, install].into_iter().try_for_each(Limits::check).map_err(Error::policy)?;
        self.0.lifespan.check()?;
        self.0.network.check()?;
        self.0.packages.check()?;
        if compile.disk.is_some() {
            return Err(Error::policy("disk is one limit for the whole sandbox: set it under [limits]"));
        }
        let check = |(name, value): (&String, &String)| check_variable(name.as_ref(), value.as_ref());
        self.0.env.iter().try_for_each(check).map_err(|error| Error::policy(format!("env: {error}")))
    }

    /// Reads text that may extend no file.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn parse_alone(text: &str) -> Result<Self> {
        document::parse(text, Path::new("/"), document::MAX_DEPTH)
    }

    fn blank() -> Self {
        Self(Arc::default())
    }

    fn mount(self, mount: Mount) -> Self {
        self.change(|rules| rules.mounts.push(mount.starting_from(Path::new(""))))
    }

    fn change(mut self, change: impl FnOnce(&mut Rules)) -> Self {
        let rules = Arc::make_mut(&mut self.0);
        let calls = rules.allow.len() + rules.deny.len();
        change(rules);
        if rules.allow.len() + rules.deny.len() != calls {
            rules.filter.take();
        }
        self
    }
}

impl FromStr for Policy {
    type Err = Error;

    /// Reads TOML text. Relative paths in it start from the current directory.
    fn from_str(text: &str) -> Result<Self> {
        document::parse(text, Path::new(""), 0)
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
