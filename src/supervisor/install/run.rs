//! One install, in sandboxes of its own: one with no network that asks the manager for its defaults,
//! and one that can reach the indexes.

use super::relay::{self, Connectivity};
use crate::packages::PackageSources;
use crate::packages::registries::DefaultIndex;
use crate::policy::packages::{Index, Manager, PackageSource};
use crate::{Child, Command, Error, ExecOutput, Language, Policy, Result, Sandbox, Stockade};

/// What a step gives, or the result of the command that failed.
type Attempt<T> = Result<Result<T, Box<ExecOutput>>>;

pub(super) struct Install<'a> {
    pub stockade: &'a Stockade,
    pub policy: &'a Policy,
    pub language: &'a Language,
    pub manager: Manager,
}

/// A policy for each plan that an install can ask for. A plan does not say which hosts are allowed.
pub(super) fn policies(policy: &Policy, sources: &PackageSources) -> Vec<Policy> {
    let with_feeds = with_feeds(policy, sources);
    vec![policy.for_installing(), with_feeds.clone().allow_host("localhost"), with_feeds]
}

fn with_feeds(policy: &Policy, sources: &PackageSources) -> Policy {
    let add = |policy: Policy, (number, (_, source)): (_, &(_, PackageSource))| match source {
        PackageSource::Folder(folder) => policy.read_at(folder, feed(number)),
        PackageSource::Index(_) => policy,
    };
    sources.list.iter().enumerate().fold(policy.for_installing(), add)
}

fn feed(number: usize) -> String {
    format!("/feeds/{number}")
}

/// Starts the relay if an index has credentials, and puts the relay's address in that index's place.
async fn relay_guarded(
    sandbox: &Sandbox,
    connectivity: &Connectivity,
    sources: &mut PackageSources,
) -> Result<Option<Child>> {
    let guarded = Vec::from_iter(sources.list.iter_mut().filter_map(|(_, source)| match source {
        PackageSource::Index(index) if index.authorization.is_some() => Some(index),
        _ => None,
    }));
    if guarded.is_empty() {
        return Ok(None);
    }
    let indexes = Vec::from_iter(guarded.iter().map(|index| &**index));
    let (relay, origins) = relay::start(sandbox, connectivity, &indexes, None).await?;
    for (index, local) in guarded.into_iter().zip(origins) {
        *index = Index { path: std::mem::take(&mut index.path), ..local };
    }
    Ok(Some(relay))
}

impl Install<'_> {
    /// The sandbox whose workspace holds the set.
    pub async fn run(&self, mut sources: PackageSources, specs: &[String]) -> Attempt<Sandbox> {
        let mut hosts = Vec::from_iter(sources.indexes().map(Index::endpoint));
        if sources.needs_default(self.manager) {
            let DefaultIndex { index, downloads } = match self.defaults().await? {
                Ok(defaults) => defaults,
                Err(out) => return Ok(Err(out)),
            };
            hosts.extend(downloads.filter(|_| sources.includes(&index)).map(|host| host.endpoint()));
            if sources.with_default {
                hosts.push(index.endpoint());
                let source = PackageSource::Index(index);
                sources.list.push((self.manager.role(&source).into(), source));
            }
        }
        let feeds = with_feeds(self.policy, &sources);
        let policy = hosts
            .iter()
            .map(String::as_str)
            .fold(feeds, Policy::allow_index_host)
            .allow_downloads_of(self.policy);
        let sandbox = self.stockade.sandbox_to_install(policy, self.language).await?;
        let connectivity = Connectivity::new(&sandbox, &sources.certificates).await?;
        let _relay = relay_guarded(&sandbox, &connectivity, &mut sources).await?;
        let command = connectivity.apply(self.script("install")?).args(self.arguments(&sources)).args(specs);
        let out = sandbox.install(command).await?;
        Ok(if out.success() { Ok(sandbox) } else { Err(out.into()) })
    }

    pub async fn defaults(&self) -> Attempt<DefaultIndex> {
        let sandbox = self.stockade.sandbox_to_install(self.policy.for_installing(), self.language).await?;
        let out = sandbox.install(self.script("default")?).await?;
        if !out.success() {
            return Ok(Err(out.into()));
        }
        let text = out.stdout.text();
        let mut named = text.split_whitespace().filter_map(|word| Index::parse(word).ok());
        let (manager, index) = (self.manager, named.next());
        let unknown = || {
            Error::policy(format!("{manager} names no index"))
                .with_hint(format!("Set packages.{manager} in a policy"))
        };
        Ok(Ok(DefaultIndex { index: index.ok_or_else(unknown)?, downloads: named.next() }))
    }

    fn script(&self, action: &str) -> Result<Command> {
        let own = match self.manager {
            Manager::Pip => include_str!("scripts/pip.sh"),
            Manager::Npm => include_str!("scripts/npm.sh"),
            Manager::Nuget => include_str!("scripts/nuget.sh"),
            Manager::Cargo => include_str!("scripts/cargo.sh"),
        };
        let script = [own, include_str!("scripts/finish.sh")].concat();
        let command = Command::new("/bin/sh").args(["-c", &script, &self.manager.to_string(), action]);
        Ok(command.env("TOOLCHAIN", self.language.program_under(self.policy)?).cwd("/tmp"))
    }

    /// What goes ahead of the specs.
    fn arguments(&self, sources: &PackageSources) -> Vec<String> {
        let places = sources.list.iter().enumerate().map(|(number, (role, source))| match source {
            PackageSource::Index(_) => (role, source.to_string()),
            PackageSource::Folder(_) => (role, feed(number)),
        });
        if self.manager == Manager::Nuget {
            let escaped = |text: &str| text.replace('&', "&amp;").replace('<', "&lt;").replace('"', "&quot;");
            let add = |(name, place): (&String, String)| {
                format!(r#"<add key="{}" value="{place}" allowInsecureConnections="true"/>"#, escaped(name))
            };
            let (added, mapping) = (String::from_iter(places.map(add)), &sources.mapping);
            return vec![format!(
                "<configuration><packageSources><clear/>{added}</packageSources>{mapping}</configuration>"
            )];
        }
        let mut arguments = Vec::new();
        for (role, place) in places {
            // To pip, a folder is an index only as a URL.
            arguments
                .push(format!("--{role}={}{place}", if place.starts_with('/') { "file://" } else { "" }));
        }
        if self.manager == Manager::Pip {
            let plain = sources.indexes().filter(|index| !index.is_tls);
            arguments.extend(plain.map(|index| format!("--trusted-host={}", index.authority)));
            arguments.extend(
                sources.list.iter().all(|(role, _)| role != "index-url").then(|| "--no-index".into()),
            );
        }
        arguments.push("--".into());
        arguments
    }
}
