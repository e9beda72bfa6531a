//! The host's own pip, npm and NuGet settings, read as files and variables.
//!
//! No relative path counts, and no project's or venv's file: those may lie beside the untrusted code.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::Manager;
use super::source::{Index, Source, Sources, basic};
use crate::egress::only_certificates;
use crate::{Error, Result};

const MAX_FILE: u64 = 2 << 20;
const MAX_SOURCES: usize = 32;

type Settings = BTreeMap<String, String>;

/// The caller's environment.
pub(super) struct Host(Settings);

impl Host {
    pub fn new() -> Self {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            name.into_string().ok().zip(value.into_string().ok())
        };
        Self(std::env::vars_os().filter_map(text).collect())
    }

    /// `chosen` is the operator's index, which stands in for all of the host's.
    pub fn sources(&self, manager: Manager, chosen: Option<&Source>) -> Result<Sources> {
        let mut sources = match (chosen, manager) {
            (Some(source), _) => Ok(Sources { list: vec![(manager.role(source).into(), source.clone())], ..Sources::default() }),
            (None, Manager::Pip) => self.pip(),
            (None, Manager::Npm) => self.npm(),
            (None, Manager::Nuget) => self.nuget(),
        }
        .and_then(|sources| match sources.list.len() {
            ..=MAX_SOURCES => Ok(sources),
            _ => Err(format!("they name more than {MAX_SOURCES} sources")),
        })
        .map_err(|why| {
            Error::policy(format!(
                "cannot use this host's {manager} settings: {why}. Correct them, or set packages.{manager} in a policy"
            ))
        })?;
        let own = match manager {
            Manager::Pip => self.pip_settings().remove("cert"),
            Manager::Npm => self.npm_settings().remove("cafile"),
            Manager::Nuget => None,
        };
        sources.certificates = own.map(|file| only_certificates(&read(file.as_ref()))).unwrap_or_default();
        Ok(sources)
    }

    fn pip_settings(&self) -> Settings {
        let shared = self.0.get("XDG_CONFIG_DIRS").map_or("/etc/xdg", String::as_str).split(':');
        let mut files = Vec::from_iter(shared.map(|folder| Path::new(folder).join("pip/pip.conf")));
        files.push("/etc/pip.conf".into());
        match self.0.get("PIP_CONFIG_FILE").map(PathBuf::from) {
            Some(file) if file == Path::new("/dev/null") => files.clear(),
            Some(file) if file.is_absolute() && file.exists() => files.push(file),
            _ => files.extend([self.home().join(".pip/pip.conf"), self.config().join("pip/pip.conf")]),
        }
        let texts = Vec::from_iter(files.iter().map(|file| read(file)));
        let filed =
            ["global", "install"].iter().flat_map(|name| texts.iter().flat_map(|text| section(text, name)));
        let set = self
            .0
            .iter()
            .filter_map(|(name, value)| Some((name.strip_prefix("PIP_")?.into(), value.clone())));
        let all = filed.chain(set).filter(|(_, value)| !value.is_empty());
        all.map(|(key, value)| (key.to_ascii_lowercase().replace('_', "-"), value)).collect()
    }

    fn pip(&self) -> Result<Sources, String> {
        let settings = self.pip_settings();
        let is_on =
            |value: &String| ["1", "y", "yes", "t", "true", "on"].contains(&&*value.to_ascii_lowercase());
        let has_index = !settings.get("no-index").is_some_and(is_on);
        let mut sources =
            Sources { with_default: has_index && !settings.contains_key("index-url"), ..Sources::default() };
        for key in ["index-url", "extra-index-url", "find-links"] {
            let values = settings.get(key).filter(|_| has_index || key == "find-links");
            for value in values.into_iter().flat_map(|values| values.split_whitespace()) {
                match Source::parse(value, None) {
                    Ok(Source::Folder(folder)) if !folder.exists() && key == "find-links" => {}
                    Err(_) if !value.contains("://") && key == "find-links" => {}
                    source => sources.list.push((key.into(), source.map_err(|why| format!("{key}: {why}"))?)),
                }
            }
        }
        Ok(sources)
    }

    fn npm_settings(&self) -> Settings {
        let named = self.0.iter().filter_map(|(name, value)| {
            let key = name.get(11..).filter(|_| name.to_ascii_lowercase().starts_with("npm_config_"))?;
            let key = if key.starts_with("//") { key.into() } else { key.to_ascii_lowercase() };
            (!value.is_empty()).then(|| (key, value.clone()))
        });
        let set: Settings = named.collect();
        let global = match set.get("globalconfig") {
            Some(file) => vec![file.into()],
            None => ["/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc"].map(PathBuf::from).into(),
        };
        let own = set.get("userconfig").map_or_else(|| self.home().join(".npmrc"), PathBuf::from);
        let mut settings = Settings::new();
        for text in global.iter().chain([&own]).map(|file| read(file)) {
            let lines = text.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';']));
            settings.extend(lines.filter_map(|line| line.split_once('=')).map(|(key, value)| {
                (
                    self.expanded(key.trim(), "${", '}'),
                    self.expanded(value.trim().trim_matches(['"', '\'']), "${", '}'),
                )
            }));
        }
        settings.extend(set);
        settings
    }

    fn npm(&self) -> Result<Sources, String> {
        let settings = self.npm_settings();
        let mut sources = Sources { with_default: !settings.contains_key("registry"), ..Sources::default() };
        let is_registry = |key: &str| key == "registry" || key.starts_with('@') && key.ends_with(":registry");
        for (key, url) in settings.iter().filter(|(key, _)| is_registry(key)) {
            let mut index = Index::parse(url).map_err(|why| format!("{key:?}: {why}"))?;
            let place = format!("//{}{}", index.authority, index.path);
            let mut folders = std::iter::successors(Some(place.trim_end_matches('/')), |place| {
                Some(place.rsplit_once('/')?.0)
            });
            let filed = folders.find_map(|folder| {
                let get =
                    |key| ["/:", ":"].iter().find_map(|joint| settings.get(&format!("{folder}{joint}{key}")));
                let pair = || {
                    let password = BASE64_STANDARD.decode(get("_password")?).ok()?;
                    Some(basic(get("username")?, &String::from_utf8_lossy(&password)))
                };
                let token = get("_authToken").map(|token| format!("Bearer {token}"));
                token.or_else(|| get("_auth").map(|pair| format!("Basic {pair}"))).or_else(pair)
            });
            index.authorization = index.authorization.or(filed);
            sources.list.push((key.clone(), Source::Index(index)));
        }
        Ok(sources)
    }

    fn nuget(&self) -> Result<Sources, String> {
        let folder = self.home().join(".nuget/NuGet");
        let text = read(&folder.join("NuGet.Config"));
        if text.is_empty() {
            return Ok(Sources { with_default: true, ..Sources::default() });
        }
        let document = roxmltree::Document::parse(&text)
            .map_err(|cause| format!("NuGet.Config is not XML, at line {}", cause.pos().row))?;
        let element = |name: &str| document.root_element().children().find(|node| node.has_tag_name(name));
        let pairs = |parent: Option<roxmltree::Node<'_, '_>>| {
            let added =
                parent.iter().flat_map(|parent| parent.children()).filter(|node| node.has_tag_name("add"));
            let pair = |node: roxmltree::Node<'_, '_>| {
                Some((node.attribute("key")?.to_owned(), self.expanded(node.attribute("value")?, "%", '%')))
            };
            added.filter_map(pair).collect::<Settings>()
        };
        let mapping = element("packageSourceMapping").map(|node| text[node.range()].to_owned());
        let mut sources = Sources { mapping: mapping.unwrap_or_default(), ..Sources::default() };
        let disabled = pairs(element("disabledPackageSources"));
        for (name, value) in pairs(element("packageSources")) {
            if disabled.get(&name).is_some_and(|value| value.eq_ignore_ascii_case("true")) {
                continue;
            }
            let mut source =
                Source::parse(&value, Some(&folder)).map_err(|why| format!("{name:?}: {why}"))?;
            let tag = name.replace(' ', "_x0020_");
            let all = element("packageSourceCredentials");
            let own = pairs(all.and_then(|all| all.children().find(|node| node.has_tag_name(tag.as_str()))));
            if let (Source::Index(index), Some((user, password))) =
                (&mut source, own.get("Username").zip(own.get("ClearTextPassword")))
            {
                index.authorization = Some(basic(user, password));
            }
            sources.list.push((name, source));
        }
        Ok(sources)
    }

    /// Fills in the variables that are set.
    fn expanded(&self, text: &str, open: &str, close: char) -> String {
        let fill =
            |text: String, (name, value): (_, &String)| text.replace(&format!("{open}{name}{close}"), value);
        if text.contains(open) { self.0.iter().fold(text.into(), fill) } else { text.into() }
    }

    fn home(&self) -> PathBuf {
        self.0.get("HOME").map(PathBuf::from).or_else(std::env::home_dir).unwrap_or_default()
    }

    fn config(&self) -> PathBuf {
        self.0.get("XDG_CONFIG_HOME").map_or_else(|| self.home().join(".config"), PathBuf::from)
    }
}

/// The start of a regular file at an absolute path, or nothing.
fn read(file: &Path) -> String {
    let mut bytes = Vec::new();
    if file.is_absolute() && file.is_file() {
        let _ = File::open(file).and_then(|file| file.take(MAX_FILE).read_to_end(&mut bytes));
    }
    String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').into()
}

/// One section of an INI file, in which an indented line goes on with the value above it.
fn section(text: &str, wanted: &str) -> Vec<(String, String)> {
    let (mut pairs, mut is_inside, mut depth) = (Vec::<(String, String)>::new(), false, usize::MAX);
    for whole in text.lines() {
        let (line, indent) = (whole.trim(), whole.len() - whole.trim_start().len());
        if line.starts_with(['#', ';']) {
            continue;
        }
        if let Some(name) = line.strip_prefix('[').and_then(|line| line.strip_suffix(']')) {
            (is_inside, depth) = (name == wanted, usize::MAX);
        } else if let Some((_, value)) = pairs.last_mut().filter(|_| indent > depth) {
            value.extend([" ", line]);
        } else if let Some((key, value)) = line.split_once(['=', ':']).filter(|_| is_inside) {
            pairs.push((key.trim().into(), value.trim().into()));
            depth = indent;
        }
    }
    pairs
}

#[cfg(test)]
mod tests;
