//! Sees through version managers by reading their settings, as they would from a neutral folder.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

use super::mounts::MAX_LINKS;
use super::{discover, unavailable};
use crate::Result;
use crate::discovery::{is_program, settings};

/// Programs that choose a version as they run, from state that no sandbox has.
const DISPATCHERS: [&str; 3] = ["mise", "snap", "volta-shim"];

/// The program that `name` in `folder` stands for, or `None` if the search should go on.
pub(super) fn resolve(folder: &Path, name: &str) -> Result<Option<PathBuf>> {
    let path = folder.join(name);
    if !is_program(&path) {
        return Ok(None);
    }
    if folder.ends_with("shims") {
        return behind_shim(&path, name);
    }
    // A proxy is a link to rustup or a copy of it.
    let size = |path: &Path| fs::metadata(path).ok().map(|found| found.len());
    if size(&folder.join("rustup")).is_some_and(|rustup| size(&path) == Some(rustup)) {
        return behind_rustup(folder, name);
    }
    // Only the last name matters, so the folders on the way are not resolved.
    let next = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let real = std::iter::successors(Some(path.clone()), next).take(MAX_LINKS as usize + 1).last();
    let dispatches = real.is_some_and(|real| DISPATCHERS.iter().any(|name| real.ends_with(name)));
    Ok((!dispatches).then_some(path))
}

/// The value on a `key = value` line, without its quotes.
pub(super) fn setting<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let (_, value) =
        text.lines().filter_map(|line| line.split_once('=')).find(|(name, _)| name.trim() == key)?;
    Some(value.trim().trim_matches(['"', '\'']))
}

/// A variable that holds an absolute path. A relative one would depend on the working directory.
pub(super) fn folder_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute())
}

fn chosen_by(variable: &str) -> Option<String> {
    env::var(variable).ok().filter(|value| !value.is_empty())
}

/// pyenv, and rbenv and the others of its family, whose shims say `export PYENV_ROOT="..."`.
fn behind_shim(shim: &Path, name: &str) -> Result<Option<PathBuf>> {
    let script = settings(shim);
    let export = script.lines().find_map(|line| line.strip_prefix("export ")?.split_once("_ROOT="));
    let Some((manager, root)) = export else { return Ok(None) };
    let (variable, root) = (format!("{manager}_VERSION"), Path::new(root.trim_matches(['"', '\''])));
    let chosen = chosen_by(&variable).unwrap_or_else(|| settings(&root.join("version")));
    let versions =
        chosen.lines().filter(|line| !line.starts_with('#')).flat_map(|line| line.split([':', ' ']));
    for version in versions.filter(|version| !version.is_empty()).take_while(|version| *version != "system") {
        let installed = |name: &str| discover::newest(&root.join("versions").join(name));
        let prefix = installed(version).or_else(|| installed(&format!("{version}.*"))).ok_or_else(|| {
            unavailable(format!("{root:?} has no version {version:?}"))
                .with_hint(format!("Install it, or set {variable} to another"))
        })?;
        let program = prefix.join("bin").join(name);
        if is_program(&program) {
            return Ok(Some(program));
        }
    }
    Ok(None)
}

fn behind_rustup(proxies: &Path, name: &str) -> Result<Option<PathBuf>> {
    // Under sudo, HOME is root's while PATH may still lead to the user's ~/.cargo/bin.
    let homes = [folder_in("HOME"), proxies.ancestors().nth(2).map(Path::to_owned)];
    let usual = || homes.into_iter().flatten().map(|home| home.join(".rustup")).find(|root| root.is_dir());
    let Some(root) = folder_in("RUSTUP_HOME").or_else(usual) else { return Ok(None) };
    let default = || setting(&settings(&root.join("settings.toml")), "default_toolchain").map(str::to_owned);
    let Some(chosen) = chosen_by("RUSTUP_TOOLCHAIN").or_else(default) else { return Ok(None) };
    let installed = |name: &str| discover::newest(&root.join("toolchains").join(name));
    let prefix = installed(&chosen).or_else(|| installed(&format!("{chosen}-{}-*", env::consts::ARCH)));
    let prefix = prefix.ok_or_else(|| {
        unavailable(format!("{root:?} has no toolchain {chosen:?}"))
            .with_hint("Install it, or set RUSTUP_TOOLCHAIN to another")
    })?;
    Ok(Some(prefix.join("bin").join(name)).filter(|program| is_program(program)))
}
