//! The files that point a guest's pip, uv, npm and cargo at their indexes.
//!
//! Each is where its manager looks last, so a project's or the guest's own settings still win. None is in the
//! home folder, so a snapshot that is resumed on another host gets that host's.

use toml::{Table, Value};

use super::ALIAS_DOMAIN;
use crate::language::Toolchain;
use crate::packages::{CARGO_DEFAULT, PackageSources};
use crate::policy::packages::{Manager, PackageSource};
use crate::wire::{Node, NodeKind};

const NPMRC: &str = "/etc/npmrc";

/// `sources` are as the guest sees them.
pub(super) fn add(toolchain: &mut Toolchain, manager: Manager, sources: &PackageSources) {
    let mut write = |at: &str, text| toolchain.nodes.push(Node { at: at.into(), kind: NodeKind::File(text) });
    let certificates = (!sources.certificates.is_empty()).then(|| format!("/etc/stockade/{manager}.pem"));
    certificates.iter().for_each(|file| write(file, sources.certificates.clone()));
    match manager {
        Manager::Pip => {
            write("/etc/pip.conf", pip(sources, certificates.as_deref()));
            write("/etc/uv/uv.toml", uv(sources).to_string());
            // uv would trust only the authorities that are built into it.
            toolchain.env.push(("UV_SYSTEM_CERTS".into(), "1".into()));
        }
        Manager::Npm => {
            write(NPMRC, npm(sources, certificates.as_deref()));
            toolchain.env.push(("npm_config_globalconfig".into(), NPMRC.into()));
        }
        Manager::Cargo => write("/.cargo/config.toml", cargo(sources, certificates.as_deref()).to_string()),
        Manager::Nuget => {}
    }
}

fn urls(sources: &PackageSources, wanted: &str) -> Vec<String> {
    let url = |source: &PackageSource| match source {
        PackageSource::Folder(_) => format!("file://{source}"),
        PackageSource::Index(_) => source.to_string(),
    };
    sources.list.iter().filter(|(role, _)| role == wanted).map(|(_, source)| url(source)).collect()
}

fn has_no_index(sources: &PackageSources) -> bool {
    !sources.with_default && urls(sources, "index-url").is_empty()
}

fn pip(sources: &PackageSources, certificates: Option<&str>) -> String {
    let plain = sources.indexes().filter(|index| !index.is_tls).map(|index| index.authority.clone());
    let lists = ["index-url", "extra-index-url", "find-links"].map(|role| (role, urls(sources, role)));
    let others = [
        ("trusted-host", plain.collect()),
        ("cert", Vec::from_iter(certificates.map(String::from))),
        ("no-index", Vec::from_iter(has_no_index(sources).then(|| "true".into()))),
    ];
    let set = lists.into_iter().chain(others).filter(|(_, values)| !values.is_empty());
    let lines = String::from_iter(set.map(|(key, values)| format!("{key} = {}\n", values.join(" "))));
    format!("[global]\ndisable-pip-version-check = true\n{lines}")
}

fn uv(sources: &PackageSources) -> Table {
    let mut table =
        Table::from_iter(urls(sources, "index-url").pop().map(|url| ("index-url".into(), url.into())));
    for role in ["extra-index-url", "find-links"] {
        let urls = urls(sources, role);
        table.extend((!urls.is_empty()).then(|| (role.into(), urls.into())));
    }
    table.extend(has_no_index(sources).then(|| ("no-index".into(), true.into())));
    table
}

fn npm(sources: &PackageSources, certificates: Option<&str>) -> String {
    let mut text = String::from("update-notifier=false\n");
    text.extend(sources.list.iter().map(|(key, source)| format!("{key}={source}\n")));
    text.extend(certificates.map(|file| format!("cafile={file}\n")));
    if sources.indexes().any(|index| index.authority.ends_with(ALIAS_DOMAIN)) {
        // An alias means nothing outside the sandbox, and an audit is a POST.
        text += "omit-lockfile-registry-resolved=true\naudit=false\n";
    }
    text
}

fn cargo(sources: &PackageSources, certificates: Option<&str>) -> Table {
    let one = |key: &str, value: String| Value::Table(Table::from_iter([(key.into(), value.into())]));
    let (mut table, mut registries) = (Table::new(), Table::new());
    for (role, source) in &sources.list {
        let url = format!("sparse+{}/", source.to_string().trim_end_matches('/'));
        if role != CARGO_DEFAULT {
            registries.insert(role.clone(), one("index", url));
            continue;
        }
        // With a replacement, a lock file still names cargo's own registry.
        let pair = [
            (role.clone(), one("replace-with", "stockade".into())),
            ("stockade".into(), one("registry", url)),
        ];
        table.insert("source".into(), Table::from_iter(pair).into());
    }
    table.insert("registries".into(), registries.into());
    table.extend(certificates.map(|file| ("http".into(), one("cainfo", file.into()))));
    table
}
