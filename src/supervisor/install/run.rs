//! One install, in sandboxes of its own: one with no network that asks the manager for its defaults,
//! and one that can reach the indexes.

use crate::packages::PackageSources;
use crate::policy::packages::{Index, Manager, PackageSource};
use crate::{
    Child, Command, Error, ErrorCode, Event, ExecOutput, Language, Policy, Result, Sandbox, Stockade,
};

const RELAY: &str = include_str!("scripts/relay.py");
/// Where the relay listens. It alone bypasses the proxy, so an index on the host's loopback can be reached.
const RELAY_ADDRESS: &str = "127.0.1.1";
const CERTIFICATES: &str = "/tmp/certificates.pem";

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

fn indexes(sources: &PackageSources) -> impl Iterator<Item = &Index> {
    sources.list.iter().filter_map(|(_, source)| match source {
        PackageSource::Index(index) => Some(index),
        PackageSource::Folder(_) => None,
    })
}

impl Install<'_> {
    /// The sandbox whose workspace holds the set.
    pub async fn run(&self, mut sources: PackageSources, specs: &[String]) -> Attempt<Sandbox> {
        let mut hosts = Vec::from_iter(indexes(&sources).map(Index::endpoint));
        // pip's own index has a download host, also where a file names that index.
        if sources.with_default || self.manager == Manager::Pip && indexes(&sources).any(|index| index.is_tls)
        {
            let (index, downloads) = match self.defaults().await? {
                Ok(defaults) => defaults,
                Err(out) => return Ok(Err(out)),
            };
            if sources.with_default {
                hosts.push(index.endpoint());
                let source = PackageSource::Index(index.clone());
                sources.list.push((self.manager.role(&source).into(), source));
            }
            hosts.extend(downloads.filter(|_| hosts.contains(&index.endpoint())).map(|host| host.endpoint()));
        }
        let feeds = with_feeds(self.policy, &sources);
        let policy = hosts
            .iter()
            .map(String::as_str)
            .fold(feeds, Policy::allow_index_host)
            .allow_downloads_of(self.policy);
        let sandbox = self.stockade.sandbox_to_install(policy, self.language).await?;
        if !sources.certificates.is_empty() {
            sandbox.write_file(CERTIFICATES, &sources.certificates).await?;
        }
        let has_certificates = !sources.certificates.is_empty();
        let networked = |mut command: Command| {
            for name in ["CERTIFICATES", "SSL_CERT_FILE"].into_iter().filter(|_| has_certificates) {
                command = command.env(name, CERTIFICATES);
            }
            command.env("no_proxy", RELAY_ADDRESS).env("NO_PROXY", RELAY_ADDRESS)
        };
        let _relay = self.relay(&sandbox, &mut sources, networked).await?;
        let command = networked(self.script("install")?).args(self.arguments(&sources)).args(specs);
        let out = sandbox.install(command).await?;
        Ok(if out.success() { Ok(sandbox) } else { Err(out.into()) })
    }

    /// The manager's own index, and its download host if that is another.
    async fn defaults(&self) -> Attempt<(Index, Option<Index>)> {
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
        Ok(Ok((index.ok_or_else(unknown)?, named.next())))
    }

    /// Starts the relay if an index has credentials, and puts the relay's address in that index's place.
    async fn relay(
        &self,
        sandbox: &Sandbox,
        sources: &mut PackageSources,
        networked: impl Fn(Command) -> Command,
    ) -> Result<Option<Child>> {
        let (mut guarded, mut input) = (Vec::new(), String::new());
        for (_, source) in &mut sources.list {
            if let PackageSource::Index(index) = source
                && let Some(secret) = index.authorization.take()
            {
                if !secret.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()) {
                    return Err(Error::policy(format!("the token for {index:?} is not plain ASCII"))
                        .with_hint("Correct it"));
                }
                input += &format!("{} {secret}\n", index.origin());
                guarded.push(index);
            }
        }
        if guarded.is_empty() {
            return Ok(None);
        }
        let python = self.stockade.language("python").and_then(Language::locate);
        let python = python.map_err(|error| error.within("an index with credentials needs Python"))?;
        // Isolated, it imports nothing from a folder that an install script can write.
        let command = Command::new(python).args(["-I", "-S", "-c", RELAY]).cwd("/").stdin(input);
        let mut relay = sandbox.spawn(networked(command)).await?;
        let mut line = String::new();
        while !line.ends_with('\n') {
            match relay.next_event().await {
                Some(Event::Stdout(chunk)) => line += &chunk.text(),
                Some(_) => {}
                None => {
                    let why = "the relay for the index's credentials did not start";
                    return Err(Error::new(ErrorCode::OverQuota, why).with_hint("Raise limits.install"));
                }
            }
        }
        for (index, origin) in guarded.into_iter().zip(line.split_whitespace()) {
            let local =
                Index::parse(origin).map_err(|why| Error::internal("read the relay's address", why))?;
            *index = Index { path: std::mem::take(&mut index.path), ..local };
        }
        Ok(Some(relay))
    }

    fn script(&self, action: &str) -> Result<Command> {
        let own = match self.manager {
            Manager::Pip => include_str!("scripts/pip.sh"),
            Manager::Npm => include_str!("scripts/npm.sh"),
            Manager::Nuget => include_str!("scripts/nuget.sh"),
        };
        let script = [own, include_str!("scripts/finish.sh")].concat();
        let command = Command::new("/bin/sh").args(["-c", &script, &self.manager.to_string(), action]);
        Ok(command.env("TOOLCHAIN", self.language.locate()?).cwd("/tmp"))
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
            let plain = indexes(sources).filter(|index| !index.is_tls);
            arguments.extend(plain.map(|index| format!("--trusted-host={}", index.authority)));
            arguments.extend(
                sources.list.iter().all(|(role, _)| role != "index-url").then(|| "--no-index".into()),
            );
        }
        arguments.push("--".into());
        arguments
    }
}
