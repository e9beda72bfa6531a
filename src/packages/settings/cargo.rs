//! cargo's `config.toml` and `credentials.toml` in its home folder, and `CARGO_REGISTRIES_*` variables.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{HostSettings, read, unusable};
use crate::packages::{CARGO_DEFAULT, PackageSources};
use crate::policy::packages::{Index, PackageSource};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    source: BTreeMap<String, Source>,
    registries: BTreeMap<String, Registry>,
    http: Http,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Source {
    replace_with: Option<String>,
    registry: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Registry {
    index: Option<String>,
    token: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Http {
    cainfo: Option<String>,
}

/// The replacement of cargo's own registry, and the named ones. A git index would need a way to its repository.
pub(super) fn sources(host: &HostSettings) -> Result<PackageSources, String> {
    let (sources, registries) = (load::<Config>(host, "config")?.source, registries(host)?);
    let index = |name: &str| -> Option<Result<PackageSource, String>> {
        let registry = registries.get(name);
        let replaced = sources.get(name).and_then(|source| source.registry.as_ref());
        let url = replaced.or_else(|| registry?.index.as_ref())?.strip_prefix("sparse+")?;
        let token = registry.and_then(|registry| registry.token.clone());
        let with_token = |index: Index| Index { authorization: token.or(index.authorization), ..index };
        Some(
            Index::parse(url)
                .map(with_token)
                .map(PackageSource::Index)
                .map_err(|why| format!("{name:?}: {why}")),
        )
    };
    let chain =
        std::iter::successors(Some(CARGO_DEFAULT), |name| sources.get(*name)?.replace_with.as_deref());
    // The bound ends a cycle.
    let replacement = chain.skip(1).take(sources.len()).last();
    let mut list = Vec::new();
    if let Some(name) = replacement {
        let source = index(name).ok_or_else(|| format!("the source {name:?} is not a sparse registry"))??;
        list.push((CARGO_DEFAULT.into(), source));
    }
    for name in registries.keys().filter(|name| *name != CARGO_DEFAULT) {
        list.extend(index(name).transpose()?.map(|source| (name.clone(), source)));
    }
    Ok(PackageSources { list, with_default: replacement.is_none(), ..PackageSources::default() })
}

pub(super) fn certificates(host: &HostSettings) -> Result<Option<String>, String> {
    let set = host.variables().find(|(name, _)| *name == "CARGO_HTTP_CAINFO").map(|(_, file)| file);
    Ok(set.or(load::<Config>(host, "config")?.http.cainfo))
}

fn registries(host: &HostSettings) -> Result<BTreeMap<String, Registry>, String> {
    let mut registries = load::<Config>(host, "config")?.registries;
    for (name, Registry { token, .. }) in load::<Config>(host, "credentials")?.registries {
        let registry = registries.entry(name).or_default();
        registry.token = token.or(registry.token.take());
    }
    for (variable, value) in host.variables() {
        let setting = variable.strip_prefix("CARGO_REGISTRIES_").and_then(|rest| rest.rsplit_once('_'));
        let Some((spelled, key @ ("INDEX" | "TOKEN"))) = setting else { continue };
        let known = registries.keys().find(|name| name.to_ascii_uppercase().replace('-', "_") == spelled);
        let name = known.cloned().unwrap_or_else(|| spelled.to_ascii_lowercase().replace('_', "-"));
        let registry = registries.entry(name).or_default();
        *if key == "INDEX" { &mut registry.index } else { &mut registry.token } = Some(value);
    }
    Ok(registries)
}

/// As cargo does, it prefers the file with no extension.
fn load<T: DeserializeOwned + Default>(host: &HostSettings, name: &str) -> Result<T, String> {
    let folder = host.folder("CARGO_HOME").unwrap_or_else(|| host.home().join(".cargo"));
    for file in [folder.join(name), folder.join(name).with_extension("toml")] {
        let Some(text) = read(&file)? else { continue };
        // The parser's own message quotes the file.
        return toml::from_str(&text).map_err(|error| {
            let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
            unusable(&file, format_args!("line {} is not valid", before.matches('\n').count() + 1))
        });
    }
    Ok(T::default())
}
