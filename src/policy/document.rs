//! A policy as it is written, and how one extends another.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::image::ImageTable;
use super::limits::StageLimits;
use super::mount::Mount;
use super::network::{Pattern, RequestRule, Scope};
use super::sandbox::SandboxTable;
use super::secrets::SecretTable;
use super::{Policy, syscalls, text};
use crate::toml_errors::{did_you_mean, table};
use crate::wire::Access;
use crate::{Error, Result};

pub(super) const BUILT_IN: [(&str, &str); 6] = [
    ("default", include_str!("../../policies/default.toml")),
    ("strict", include_str!("../../policies/strict.toml")),
    ("agent", include_str!("../../policies/agent.toml")),
    ("devbox", include_str!("../../policies/devbox.toml")),
    ("build", include_str!("../../policies/build.toml")),
    ("container", include_str!("../../policies/container.toml")),
];

/// Where a policy's text came from, which is what gives its paths their meaning.
pub(crate) trait Location {
    fn absolute(&self, path: &Path) -> PathBuf;
    /// The policy in a file that `extends` names.
    fn load(&self, file: &Path) -> Result<Policy>;
}

struct BuiltIn;

impl Location for BuiltIn {
    fn absolute(&self, path: &Path) -> PathBuf {
        Path::new("/").join(path)
    }

    fn load(&self, file: &Path) -> Result<Policy> {
        Err(Error::policy(format!("a built-in policy cannot extend the file {file:?}")))
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Document {
    #[serde(skip_serializing)]
    extends: Option<String>,
    limits: StageLimits,
    #[serde(deserialize_with = "table")]
    sandbox: SandboxTable,
    #[serde(deserialize_with = "table")]
    filesystem: Filesystem,
    #[serde(deserialize_with = "table")]
    image: ImageTable,
    #[serde(deserialize_with = "table")]
    network: Network,
    #[serde(deserialize_with = "table")]
    packages: super::packages::Table,
    #[serde(deserialize_with = "table")]
    syscalls: Syscalls,
    env: BTreeMap<String, Variable>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    secrets: BTreeMap<String, SecretTable>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Filesystem {
    read: Vec<String>,
    write: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    review: Vec<String>,
    toolchains: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Network {
    allow: Vec<Pattern>,
    allow_private: Vec<Pattern>,
    allow_registries: Option<bool>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    rules: Vec<RequestRule>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Syscalls {
    allow: Vec<Call<true>>,
    deny: Vec<Call<false>>,
}

/// A call's name, checked as it is read so that an error has its line.
#[derive(Serialize, Deserialize)]
#[serde(try_from = "String")]
struct Call<const ALLOW: bool>(String);

impl<const ALLOW: bool> TryFrom<String> for Call<ALLOW> {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        if ALLOW { syscalls::check_allow(&name) } else { syscalls::check_deny(&name) }.map(|()| Self(name))
    }
}

/// A variable's value. As a number, the version 3.10 would become 3.1.
#[derive(Serialize, Deserialize)]
#[serde(try_from = "toml::Value")]
struct Variable(String);

impl TryFrom<toml::Value> for Variable {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        match value {
            toml::Value::String(text) => Ok(Self(text)),
            toml::Value::Integer(_) | toml::Value::Boolean(_) => Ok(Self(value.to_string())),
            _ => Err("put the variable's value in quotes"),
        }
    }
}

pub(super) fn built_in(name: &str) -> Result<Policy> {
    let names = BUILT_IN.map(|(name, _)| name);
    let (_, text) = BUILT_IN.iter().find(|(known, _)| *known == name).ok_or_else(|| {
        let (guess, names) = (did_you_mean(name, &names), names.join(", "));
        Error::policy(format!(
            "no policy is named {name:?}{guess} Give one of {names}, or a file such as \"own.toml\""
        ))
    })?;
    match name {
        "default" => Ok(text::parse::<Document>(text)?.apply(Policy::blank(), &BuiltIn)),
        _ => parse(text, &BuiltIn),
    }
}

pub(crate) fn parse(text: &str, location: &dyn Location) -> Result<Policy> {
    let document: Document = text::parse(text)?;
    let base = match document.extends.as_deref() {
        None => Policy::default(),
        Some(name) if !name.contains(['/', '.']) => {
            built_in(name).map_err(|error| error.within("extends"))?
        }
        Some(file) => location.load(file.as_ref())?,
    };
    let policy = document.apply(base, location);
    policy.check_values().map(|()| policy)
}

impl Document {
    /// Values replace, and lists append.
    fn apply(self, base: Policy, location: &dyn Location) -> Policy {
        let mut mounts = Vec::new();
        let Filesystem { read, write, review, .. } = &self.filesystem;
        for (access, specs) in [(Access::Read, read), (Access::Write, write), (Access::Review, review)] {
            mounts.extend(specs.iter().map(|spec| Mount::parse(spec.as_ref(), access).located(location)));
        }
        let policy = base.change(|rules| {
            rules.limits.run = rules.limits.run.overlaid(&self.limits.run);
            rules.limits.compile = rules.limits.compile.overlaid(&self.limits.compile);
            rules.limits.install = rules.limits.install.overlaid(&self.limits.install);
            rules.sandbox = rules.sandbox.overlaid(self.sandbox);
            rules.mounts.extend(mounts);
            rules.image.apply(self.image, location);
            rules.packages.apply(self.packages, location);
            rules.toolchains.extend(self.filesystem.toolchains);
            rules.network.add(self.network.allow, Scope::Public);
            rules.network.add(self.network.allow_private, Scope::Private);
            rules.network.request_rules.extend(self.network.rules);
            rules.network.has_registries =
                self.network.allow_registries.unwrap_or(rules.network.has_registries);
            rules.allow.extend(self.syscalls.allow.into_iter().map(|call| call.0));
            rules.deny.extend(self.syscalls.deny.into_iter().map(|call| call.0));
            rules.env.extend(self.env.into_iter().map(|(name, value)| (name, value.0)));
        });
        self.secrets.into_iter().fold(policy, |policy, (name, table)| {
            let secret = table.located(&name, location);
            policy.secret(name, secret)
        })
    }
}

impl From<&Policy> for Document {
    fn from(policy: &Policy) -> Self {
        let rules = &policy.0;
        let specs =
            |access| policy.live_mounts().filter(|mount| mount.access == access).map(Mount::spec).collect();
        Self {
            extends: None,
            limits: rules.limits,
            sandbox: rules.sandbox.clone(),
            filesystem: Filesystem {
                read: specs(Access::Read),
                write: specs(Access::Write),
                review: specs(Access::Review),
                toolchains: rules.toolchains.clone(),
            },
            image: rules.image.clone(),
            network: Network {
                allow: rules.network.patterns(Scope::Public).cloned().collect(),
                allow_private: rules.network.patterns(Scope::Private).cloned().collect(),
                allow_registries: Some(rules.network.has_registries),
                rules: rules.network.request_rules.clone(),
            },
            packages: rules.packages.table(),
            syscalls: Syscalls {
                allow: rules.allow.iter().cloned().map(Call).collect(),
                deny: rules.deny.iter().cloned().map(Call).collect(),
            },
            env: rules.env.iter().map(|(name, value)| (name.clone(), Variable(value.clone()))).collect(),
            secrets: rules.secrets.iter().map(|(name, secret)| (name.clone(), secret.into())).collect(),
        }
    }
}
