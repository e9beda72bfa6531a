//! npm's `npmrc` files and `npm_config_*` variables.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{HostSettings, Settings, named_file, read, unusable};
use crate::language::Languages;
use crate::packages::PackageSources;
use crate::policy::packages::{Index, PackageSource, basic};

/// Where distributions keep the global file, whatever the prefix.
const SYSTEM_FILES: [&str; 3] = ["etc/npmrc", "usr/etc/npmrc", "usr/local/etc/npmrc"];

pub(super) fn sources(host: &HostSettings) -> Result<PackageSources, String> {
    let settings = settings(host)?;
    let mut sources =
        PackageSources { with_default: !settings.contains_key("registry"), ..PackageSources::default() };
    let is_registry = |key: &str| key == "registry" || key.starts_with('@') && key.ends_with(":registry");
    for (key, url) in settings.iter().filter(|(key, _)| is_registry(key)) {
        let mut index = Index::parse(url).map_err(|why| format!("{key:?}: {why}"))?;
        let place = format!("//{}{}", index.authority, index.path);
        let mut folders =
            std::iter::successors(Some(place.trim_end_matches('/')), |place| Some(place.rsplit_once('/')?.0));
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
        sources.list.push((key.clone(), PackageSource::Index(index)));
    }
    Ok(sources)
}

/// The variables override the user's file, that the global one, and that npm's built-in one. Each but the
/// global file can say where the files that are read after it are.
pub(super) fn settings(host: &HostSettings) -> Result<Settings, String> {
    let node = (host.node)(host);
    let set = Settings::from_iter(host.variables().filter_map(|(name, value)| {
        let key = name.get(11..).filter(|_| name.to_ascii_lowercase().starts_with("npm_config_"))?;
        Some((if key.starts_with("//") { key.into() } else { key.to_ascii_lowercase() }, value))
    }));
    let built_in = node.as_deref().and_then(built_in_file).map(|file| load(host, &file)).transpose()?;
    let built_in = built_in.unwrap_or_default();
    let path = |key, layers: &[&Settings]| Some(host.path(layers.iter().find_map(|layer| layer.get(key))?));

    let own =
        path("userconfig", &[&set, &built_in]).map(|file| named_file("userconfig", file)).transpose()?;
    let own = load(host, &own.unwrap_or_else(|| host.home().join(".npmrc")))?;
    let global = match path("globalconfig", &[&set, &own]) {
        Some(file) => vec![named_file("globalconfig", file)?],
        None => {
            let prefix = path("prefix", &[&set, &own, &built_in]).filter(|prefix| prefix.is_absolute());
            let prefix = prefix.or_else(|| host.folder("PREFIX"));
            let prefix = prefix.or_else(|| Some(node.as_deref()?.parent()?.parent()?.into()));
            let last = [prefix.map(|prefix| prefix.join("etc/npmrc")), path("globalconfig", &[&built_in])];
            SYSTEM_FILES.iter().map(|file| host.root.join(file)).chain(last.into_iter().flatten()).collect()
        }
    };
    let mut settings = built_in;
    for file in global {
        settings.extend(load(host, &file)?);
    }
    settings.extend(own.into_iter().chain(set));
    Ok(settings)
}

/// The real executable, also behind a version manager.
pub(super) fn node() -> Option<PathBuf> {
    static BUILT_IN: LazyLock<Option<Languages>> = LazyLock::new(|| Languages::new(&[]).ok());
    BUILT_IN.as_ref()?.named("javascript").ok()?.locate().ok()?.canonicalize().ok()
}

/// The `npm` beside Node.js is a link to `bin/npm-cli.js` in npm's own folder.
fn built_in_file(node: &Path) -> Option<PathBuf> {
    Some(node.with_file_name("npm").canonicalize().ok()?.parent()?.parent()?.join("npmrc"))
}

fn load(host: &HostSettings, file: &Path) -> Result<Settings, String> {
    let mut settings = Settings::new();
    for (number, line) in (1_usize..).zip(read(file)?.unwrap_or_default().lines()) {
        let line = without_comment(line);
        if line.is_empty() || line.starts_with('[') && line.ends_with(']') {
            continue;
        }
        // A key alone is a flag that is on.
        let (key, value) = line.split_once('=').unwrap_or((line, "true"));
        if key.trim().contains(char::is_whitespace) || key.contains("://") {
            return Err(unusable(file, format_args!("line {number} is not key = value")));
        }
        let [key, value] =
            [key, value].map(|text| host.expanded(text.trim().trim_matches(['"', '\'']), "${", '}'));
        settings.insert(key, value);
    }
    Ok(settings)
}

fn without_comment(line: &str) -> &str {
    let mut starts = line.match_indices(['#', ';']).map(|(at, _)| &line[..at]);
    starts.find(|before| before.is_empty() || before.ends_with(char::is_whitespace)).unwrap_or(line).trim()
}
