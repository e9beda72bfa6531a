//! Where a guest's own installs go. On the host's root, that is a venv, and the prefixes of npm and cargo, all in its home folder.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::venv::Venv;
use super::{Language, Toolchain};
use crate::policy::packages::{LOCAL, VENV};
use crate::wire::HOME;
use crate::{Policy, Result};

/// Caches are kept out of the home folder, and so out of snapshots.
const VARIABLES: [(&str, &str); 5] = [
    ("npm_config_prefix", LOCAL),
    ("npm_config_cache", "/tmp/.cache/npm"),
    ("PIP_CACHE_DIR", "/tmp/.cache/pip"),
    ("UV_CACHE_DIR", "/tmp/.cache/uv"),
    // No hard link crosses from there to another mount.
    ("UV_LINK_MODE", "copy"),
];

/// In an image, installs go to its own folders. The layer is private, so PEP 668 has no system to protect.
const IMAGE_VARIABLES: [(&str, &str); 3] = [
    ("PIP_BREAK_SYSTEM_PACKAGES", "1"),
    ("UV_BREAK_SYSTEM_PACKAGES", "1"),
    ("PIP_ROOT_USER_ACTION", "ignore"),
];

/// What is written at one path.
#[derive(Debug, Clone)]
pub(crate) enum HomeEntry {
    Folder,
    File { text: String, executable: bool },
    Link(PathBuf),
}

/// The toolchains of a sandbox, and what they need in its home folder.
#[derive(Debug, Default)]
pub(crate) struct Tools {
    /// In the order of their place in `PATH`.
    pub toolchains: Vec<Toolchain>,
    /// Goes behind the system's folders in `PATH`.
    pub last_path: Vec<PathBuf>,
    pub home: Vec<(PathBuf, HomeEntry)>,
    /// The host's Python, if the venv's stands in for it.
    pub replaced_python: Option<PathBuf>,
}

impl Tools {
    pub fn new(policy: &Policy, languages: &[&Language]) -> Result<Self> {
        let mut tools = Self::default();
        if policy.installs_at_home() {
            let path = vec![Path::new(LOCAL).join("bin"), Path::new(HOME).join(".cargo/bin")];
            let env = VARIABLES.map(|(name, value)| (OsString::from(name), value.into())).into();
            tools.toolchains.push(Toolchain { nodes: Vec::new(), path, env });
            tools.home.push((Path::new(LOCAL).join("lib"), HomeEntry::Folder));
        }
        if policy.has_writable_installs() && policy.has_image() {
            let env = IMAGE_VARIABLES.map(|(name, value)| (OsString::from(name), value.into())).into();
            tools.toolchains.push(Toolchain { env, ..Toolchain::default() });
        }
        for (index, language) in languages.iter().enumerate() {
            match language.venv_under(policy) {
                None => {
                    let mut toolchain = language.toolchain()?.clone();
                    // A second Python must not take `python3` from the first, which may be the system's.
                    if languages[..index].iter().any(|earlier| earlier.shares_an_extension(language)) {
                        tools.last_path.append(&mut toolchain.path);
                    }
                    tools.toolchains.push(toolchain);
                }
                Some(_) if tools.replaced_python.is_some() => {}
                Some(venv) => {
                    tools.toolchains.insert(0, venv.toolchain.clone());
                    tools.home.extend_from_slice(&venv.entries);
                    tools.replaced_python = Some(language.locate()?.into());
                }
            }
        }
        Ok(tools)
    }
}

pub(crate) fn venv_python() -> PathBuf {
    Path::new(VENV).join("bin/python3")
}

impl Language {
    /// The interpreter or compiler, as a sandbox of `policy` names it.
    pub(crate) fn program_under(&self, policy: &Policy) -> Result<PathBuf> {
        self.venv_under(policy).map_or_else(|| self.locate().map(Path::to_owned), |_| Ok(venv_python()))
    }

    fn shares_an_extension(&self, other: &Self) -> bool {
        self.extensions().iter().any(|extension| other.extensions().contains(extension))
    }

    fn venv_under(&self, policy: &Policy) -> Option<&Venv> {
        policy.installs_at_home().then(|| self.venv()).flatten()
    }

    /// `None` for another language, and for a Python whose standard library is in no usual place.
    pub(super) fn venv(&self) -> Option<&Venv> {
        let python = self.locate().ok().filter(|_| self.is_python())?;
        self.venv.get_or_init(|| Venv::of(python, &self.definition)).as_ref()
    }
}
