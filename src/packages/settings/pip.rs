//! pip's `pip.conf` files and `PIP_*` variables.

use std::path::{Path, PathBuf};

use super::{HostSettings, Settings, is_there, named_file, read, unusable};
use crate::packages::PackageSources;
use crate::policy::packages::PackageSource;

/// An INI file's sections, each with its keys and values.
type Sections = Vec<(String, Vec<(String, String)>)>;

pub(super) fn sources(host: &HostSettings) -> Result<PackageSources, String> {
    let settings = settings(host)?;
    let is_on = |value: &String| ["1", "y", "yes", "t", "true", "on"].contains(&&*value.to_ascii_lowercase());
    let has_index = !settings.get("no-index").is_some_and(is_on);
    let mut sources = PackageSources {
        with_default: has_index && !settings.contains_key("index-url"),
        ..PackageSources::default()
    };
    for key in ["index-url", "extra-index-url", "find-links"] {
        let values = settings.get(key).filter(|_| has_index || key == "find-links");
        for value in values.into_iter().flat_map(|values| values.split_whitespace()) {
            match PackageSource::parse_absolute(value) {
                Ok(PackageSource::Folder(folder)) if !folder.exists() && key == "find-links" => {}
                Err(_) if !value.contains("://") && key == "find-links" => {}
                source => sources.list.push((key.into(), source.map_err(|why| format!("{key}: {why}"))?)),
            }
        }
    }
    Ok(sources)
}

pub(super) fn settings(host: &HostSettings) -> Result<Settings, String> {
    let mut parsed = Vec::new();
    for file in files(host)? {
        let text = read(&file)?.unwrap_or_default();
        parsed.push(parse(&text).map_err(|why| unusable(&file, why))?);
    }
    let filed =
        ["global", "install"].iter().flat_map(|name| parsed.iter().flat_map(|all| section(all, name)));
    let set = host.variables().filter_map(|(name, value)| Some((name.strip_prefix("PIP_")?.into(), value)));
    let all = filed.chain(set).filter(|(_, value)| !value.is_empty());
    let normal = |key: String| key.to_ascii_lowercase().replace('_', "-").trim_start_matches("--").into();
    Ok(all.map(|(key, value)| (normal(key), value)).collect())
}

/// A later one overrides an earlier.
fn files(host: &HostSettings) -> Result<Vec<PathBuf>, String> {
    let set = |name| host.variables.get(name).filter(|value| !value.is_empty());
    let shared = set("XDG_CONFIG_DIRS")
        .map_or_else(|| vec![host.root.join("etc/xdg")], |list| std::env::split_paths(list).collect());
    let mut files = Vec::from_iter(shared.iter().map(|folder| folder.join("pip/pip.conf")));
    files.push(host.root.join("etc/pip.conf"));
    match set("PIP_CONFIG_FILE").map(|file| named_file("PIP_CONFIG_FILE", file.into())).transpose()? {
        Some(file) if file == Path::new("/dev/null") => files.clear(),
        Some(file) if is_there(&file)? => files.push(file),
        _ => files.extend([host.home().join(".pip/pip.conf"), host.config().join("pip/pip.conf")]),
    }
    Ok(files)
}

/// A section that exists inherits from `[DEFAULT]`.
fn section(all: &Sections, wanted: &str) -> Vec<(String, String)> {
    let exists = all.iter().any(|(name, _)| name == wanted);
    let named = |wanted| all.iter().filter(move |(name, _)| exists && name == wanted);
    named("DEFAULT").chain(named(wanted)).flat_map(|(_, pairs)| pairs.clone()).collect()
}

/// As Python's `configparser` does: an indented line goes on with the value above it.
fn parse(text: &str) -> Result<Sections, String> {
    let (mut sections, mut depth) = (Sections::new(), usize::MAX);
    for (number, whole) in (1_usize..).zip(text.lines()) {
        let (line, indent) = (whole.trim(), whole.len() - whole.trim_start().len());
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        let above = sections.last_mut().and_then(|(_, pairs)| pairs.last_mut());
        if let Some((_, value)) = above.filter(|_| indent > depth) {
            value.extend([" ", line]);
        } else if let Some((name, _)) = line.strip_prefix('[').and_then(|line| line.rsplit_once(']')) {
            sections.push((name.into(), Vec::new()));
        } else {
            let pair = line.split_once(['=', ':']).map(|(key, value)| (key.trim(), value.trim()));
            // With its `=` missing, a line would be split at its URL's colon.
            let (key, value) = pair
                .filter(|(key, _)| !key.is_empty() && !key.contains(char::is_whitespace))
                .ok_or_else(|| format!("line {number} is neither [section] nor key = value"))?;
            let (_, pairs) = sections
                .last_mut()
                .ok_or_else(|| format!("line {number} needs a section, such as [global], above it"))?;
            pairs.push((key.into(), value.into()));
            depth = indent;
        }
    }
    Ok(sections)
}
