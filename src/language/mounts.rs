//! The least of the host that a sandbox must see for a program to run at its own path.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use rustix::io::Errno;

use super::version_managers::{folder_in, setting};
use super::{discover, unavailable};
use crate::discovery::settings;
use crate::wire::{Access, HOME, Node, NodeKind, WORKSPACE};
use crate::{Error, Result};

/// What `policies/root.toml` gives every sandbox whole. Of `/usr` it gives parts, and the plan adds no path twice.
const SYSTEM: [&str; 6] = ["/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives"];

/// Folders that may hold a `bin` and a `lib`, and much else besides.
const SHARED: [&str; 11] = [
    "/",
    "/opt",
    "/root",
    "/srv",
    "/tmp",
    "/usr",
    "/usr/local",
    "/usr/local/src",
    "/usr/src",
    "/var",
    "/var/tmp",
];
const SHARED_NAMES: [&str; 3] = [".local", ".cargo", ".config"];

/// Folders that the sandbox makes for itself, so that a host's link cannot take their place.
const OWN: [&str; 8] = ["/etc", "/home", HOME, "/run", "/tmp", "/var", "/var/tmp", WORKSPACE];

/// A venv can be made in a project's own folder, so only its parts are shown.
const VENV_PARTS: [&str; 6] = ["pyvenv.cfg", "bin", "include", "lib", "lib64", "share"];

/// The kernel's limit on the links in one path.
pub(super) const MAX_LINKS: u32 = 40;

#[derive(Debug, Default)]
pub(super) struct ToolchainMounts {
    binds: BTreeSet<PathBuf>,
    links: BTreeMap<PathBuf, PathBuf>,
}

impl ToolchainMounts {
    /// Shows a program with the installation that it belongs to, and returns its real path.
    pub fn program(&mut self, path: &Path) -> Result<PathBuf> {
        if let Some(venv) = path.ancestors().nth(2).filter(|folder| folder.join("pyvenv.cfg").is_file()) {
            self.venv(venv)?;
        }
        self.installed(path)
    }

    fn installed(&mut self, path: &Path) -> Result<PathBuf> {
        let real = self.follow(path)?;
        if is_python(path) && !is_python(&real) {
            return Err(unavailable(format!("{path:?} leads to {real:?}, which is not a Python"))
                .with_hint("Fix the link"));
        }
        self.binds.insert(installation(&real).unwrap_or(&real).to_owned());
        Ok(real)
    }

    /// Shows a file or a whole folder, if it exists.
    pub fn path(&mut self, path: &Path) -> Result<()> {
        if path.is_absolute() && path.exists() {
            let real = self.follow(path)?;
            if !is_shared(&real) {
                self.binds.insert(real);
            }
        }
        Ok(())
    }

    pub fn into_nodes(self) -> Vec<Node> {
        let is_shown = |path: &Path| {
            SYSTEM.iter().any(|folder| path.starts_with(folder))
                || path.ancestors().skip(1).any(|folder| self.binds.contains(folder))
        };
        let binds = self.binds.iter().map(|source| {
            let kind =
                NodeKind::Bind { source: source.into(), access: Access::Read, idmap: is_private(source) };
            (source, kind)
        });
        let links = self.links.iter().map(|(at, target)| (at, NodeKind::Link(target.into())));
        binds
            .chain(links)
            .filter(|(at, _)| !is_shown(at))
            .map(|(at, kind)| Node { at: at.into(), kind })
            .collect()
    }

    /// A venv often lies in a project that a guest has written to, so it may lead only to a Python.
    fn venv(&mut self, venv: &Path) -> Result<()> {
        let venv = self.follow(venv)?;
        for part in VENV_PARTS.map(|part| venv.join(part)) {
            match fs::read_link(&part) {
                Ok(target) => _ = self.links.insert(part, target),
                Err(_) => self.binds.extend(part.exists().then_some(part)),
            }
        }
        // A venv made with --copies has no link that leads to its base.
        let config = settings(&venv.join("pyvenv.cfg"));
        let base =
            setting(&config, "home").and_then(|home| discover::newest(&Path::new(home).join("python3")));
        base.map_or(Ok(()), |base| self.installed(&base).map(drop))
    }

    /// Resolves a path as the kernel does, and notes each link on the way.
    fn follow(&mut self, path: &Path) -> Result<PathBuf> {
        let (mut real, mut rest, mut followed) = (PathBuf::new(), path.to_owned(), 0);
        loop {
            let mut parts = rest.components();
            let Some(part) = parts.next() else { return Ok(real) };
            let mut next = parts.as_path().to_owned();
            match part {
                Component::CurDir => {}
                Component::ParentDir => _ = real.pop(),
                _ => real.push(part),
            }
            if let Ok(target) = fs::read_link(&real) {
                followed += 1;
                if followed > MAX_LINKS {
                    return Err(Error::file("resolve", path, Errno::LOOP));
                }
                self.note_link(real.clone(), target.clone(), &next);
                next = target.join(next);
                real.pop();
            }
            rest = next;
        }
    }

    /// Where `/home` is a link to `/var/home`, the sandbox gets `/home/ann` as a link to `/var/home/ann`. `rest` is
    /// the part of the path that follows the link.
    fn note_link(&mut self, mut at: PathBuf, mut target: PathBuf, rest: &Path) {
        let mut names = rest.iter();
        while OWN.iter().any(|own| at == Path::new(own)) {
            let (Some(parent), Some(name)) = (at.parent(), names.next().filter(|name| *name != "..")) else {
                return;
            };
            target = parent.join(target).join(name);
            at.push(name);
        }
        self.links.insert(at, target);
    }
}

/// The folder that was installed with a program: a conda prefix, a `node_modules`, or the parent
/// of `bin` and `lib`. A program that lies anywhere else stands alone.
fn installation(program: &Path) -> Option<&Path> {
    // Most programs are here, and every check below costs system calls.
    if program.parent() == Some("/usr/bin".as_ref()) {
        return None;
    }
    let folders = Vec::from_iter(program.ancestors().skip(1).take_while(|folder| !is_shared(folder)));
    let above = || folders.iter().copied();
    let is_prefix = |folder: &&Path| {
        program.parent() == Some(&folder.join("bin"))
            && folder.join("lib").is_dir()
            && !folder.join("pyvenv.cfg").exists()
    };
    above()
        .find(|folder| folder.join("conda-meta").is_dir())
        .or_else(|| above().rfind(|folder| folder.ends_with("node_modules")))
        .or_else(|| above().find(is_prefix))
}

fn is_python(program: &Path) -> bool {
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    ["python", "platform-python", "pypy", "graalpy"].iter().any(|start| name.starts_with(start))
}

/// Whether this is a home folder, holds one, or is another place where unrelated things gather.
fn is_shared(folder: &Path) -> bool {
    let home = || folder_in("HOME").and_then(|home| fs::canonicalize(home).ok());
    SHARED.iter().any(|shared| folder == Path::new(shared))
        || SHARED_NAMES.iter().any(|name| folder.ends_with(name))
        || folder.ancestors().take(2).any(|folder| folder.ends_with("home"))
        || home().is_some_and(|home| home.starts_with(folder))
        || fs::canonicalize("/home")
            .is_ok_and(|homes| folder.ancestors().take(2).any(|folder| folder == homes))
}

/// Whether only the owner's rights would let the guest read it.
fn is_private(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| {
        let needed = if found.is_dir() { 0o005 } else { 0o004 };
        found.permissions().mode() & needed != needed
    })
}
