//! NuGet's `NuGet.Config` files, merged as NuGet merges them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use roxmltree::{Document, Node};

use super::{HostSettings, Settings, is_there, read, unusable};
use crate::host::Folder;
use crate::packages::PackageSources;
use crate::policy::packages::{PackageSource, basic};

/// The sections that matter, each by its items' keys.
#[derive(Default)]
struct Merged {
    /// Whether a file has decided the sources, so that NuGet's own is not wanted.
    has_sources: bool,
    /// Each with the folder of its file, from which a relative one starts.
    sources: BTreeMap<String, (String, PathBuf)>,
    disabled: Settings,
    credentials: BTreeMap<String, Settings>,
    /// Each `packageSource` element, as it was written.
    mapping: Settings,
}

pub(super) fn sources(host: &HostSettings) -> Result<PackageSources, String> {
    let (mut merged, own) = (Merged::default(), own_folder(host).join("NuGet/NuGet.Config"));
    for file in files(host)? {
        if let Some(text) = read(&file)? {
            merged.add(host, &file, &text).map_err(|why| unusable(&file, why))?;
            // NuGet's own source comes from the file that it writes here if there is none.
            merged.has_sources |= file == own;
        }
    }
    let mut sources = PackageSources { with_default: !merged.has_sources, ..PackageSources::default() };
    if !merged.mapping.is_empty() {
        let elements = String::from_iter(merged.mapping.into_values());
        sources.mapping = format!("<packageSourceMapping>{elements}</packageSourceMapping>");
    }
    for (name, (value, folder)) in merged.sources {
        if merged.disabled.get(&name).is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            continue;
        }
        let source = PackageSource::parse(&value).map_err(|why| format!("{name:?}: {why}"))?;
        let mut source = source.located(&Folder::new(&folder));
        let own = merged.credentials.get(&name.replace(' ', "_x0020_"));
        if let (PackageSource::Index(index), Some((user, password))) =
            (&mut source, own.and_then(|own| own.get("Username").zip(own.get("ClearTextPassword"))))
        {
            index.authorization = Some(basic(user, password));
        }
        sources.list.push((name, source));
    }
    Ok(sources)
}

fn own_folder(host: &HostSettings) -> PathBuf {
    host.folder("DOTNET_CLI_HOME").unwrap_or_else(|| host.home()).join(".nuget")
}

/// The computer's, then the user's for Mono, then the user's for .NET. A later one overrides an earlier.
fn files(host: &HostSettings) -> Result<Vec<PathBuf>, String> {
    let common = host.folder("NUGET_COMMON_APPLICATION_DATA").unwrap_or_else(|| host.root.join("etc/opt"));
    let (mono, own) = (host.config().join("NuGet"), own_folder(host));
    let lists = [
        vec![common.join("NuGet/NuGetDefaults.Config")],
        configs_in(&common.join("NuGet/Config"))?,
        configs_in(&mono.join("config"))?,
        vec![mono.join("NuGet.Config")],
        // NuGet's manual names the first, and its code the second.
        configs_in(&own.join("config"))?,
        configs_in(&own.join("NuGet/config"))?,
        vec![own.join("NuGet/NuGet.Config")],
    ];
    Ok(lists.concat())
}

/// The first by name comes last, because it overrides the others.
fn configs_in(folder: &Path) -> Result<Vec<PathBuf>, String> {
    if !is_there(folder)? {
        return Ok(Vec::new());
    }
    let listed = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = listed.map_err(|cause| unusable(folder, cause))?;
    files.retain(|file| file.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("config")));
    files.sort_unstable_by(|a, b| b.cmp(a));
    Ok(files)
}

impl Merged {
    fn add(&mut self, host: &HostSettings, file: &Path, text: &str) -> Result<(), String> {
        let document =
            Document::parse(text).map_err(|cause| format!("it is not XML, at line {}", cause.pos().row))?;
        if !is(document.root_element(), "configuration") {
            return Err("its root element is not <configuration>".into());
        }
        let pair = |item: Node<'_, '_>| -> Result<_, String> {
            let pair = || Ok((attribute(item, "key")?, host.expanded(&attribute(item, "value")?, "%", '%')));
            is(item, "add").then(pair).transpose()
        };
        let folder = file.parent().unwrap_or(file);
        for section in document.root_element().children() {
            if is(section, "packageSources") {
                self.has_sources |= section.children().any(|item| item.is_element());
                merge(&mut self.sources, section, |item| {
                    Ok(pair(item)?.map(|(name, value)| (name, (value, folder.into()))))
                })?;
            } else if is(section, "disabledPackageSources") {
                merge(&mut self.disabled, section, pair)?;
            } else if is(section, "packageSourceCredentials") {
                merge(&mut self.credentials, section, |item| {
                    let mut own = Settings::new();
                    merge(&mut own, item, pair).map(|()| Some((item.tag_name().name().into(), own)))
                })?;
            } else if is(section, "packageSourceMapping") {
                merge(&mut self.mapping, section, |item| {
                    Ok(Some((attribute(item, "key")?, text[item.range()].into())))
                })?;
            }
        }
        Ok(())
    }
}

/// An item replaces one with its key, and `<clear/>` drops all that came before.
fn merge<T>(
    items: &mut BTreeMap<String, T>,
    section: Node<'_, '_>,
    parse: impl Fn(Node<'_, '_>) -> Result<Option<(String, T)>, String>,
) -> Result<(), String> {
    for item in section.children().filter(Node::is_element) {
        if is(item, "clear") {
            items.clear();
        } else {
            items.extend(parse(item)?);
        }
    }
    Ok(())
}

fn is(node: Node<'_, '_>, name: &str) -> bool {
    node.tag_name().name().eq_ignore_ascii_case(name)
}

fn attribute(item: Node<'_, '_>, name: &str) -> Result<String, String> {
    let line = || item.document().text_pos_at(item.range().start).row;
    item.attribute(name)
        .map(Into::into)
        .ok_or_else(|| format!("the element at line {} has no {name}", line()))
}
