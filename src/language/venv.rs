//! A guest's own venv, laid out as PEP 405 says, so that no Python has to run to make it.
//!
//! It has the standard library and the pip of the host's Python, and none of the caller's packages.

use std::fs;
use std::path::{Path, PathBuf};

use super::definition::Definition;
use super::home::{HomeEntry, venv_python};
use super::mounts::ToolchainMounts;
use super::version_managers::setting;
use super::{Toolchain, discover};
use crate::discovery::{locate, settings};
use crate::policy::packages::VENV;
use crate::wire::{Node, NodeKind};

/// Read-only, and on the venv's search path. A snapshot names only this, and no folder of the host's pip.
const MODULES: &str = "/etc/stockade/python";
const COMMANDS: &str = "/etc/stockade/bin";
const PIP_SCRIPT: &str = "import sys\nfrom pip._internal.cli.main import main\nsys.exit(main())\n";

#[derive(Debug, Clone)]
pub(super) struct Venv {
    /// Stands in for the language's own, which may be the caller's venv.
    pub toolchain: Toolchain,
    pub entries: Vec<(PathBuf, HomeEntry)>,
}

impl Venv {
    pub fn of(python: &Path, definition: &Definition) -> Option<Self> {
        let mut mounts = ToolchainMounts::default();
        let base = mounts.program(&base_of(python)?).ok()?;
        let library = standard_library(&base)?;
        let link = |folder: &str, name: &Path, target: PathBuf| Node {
            at: Path::new(folder).join(name).into(),
            kind: NodeKind::Link(target.into()),
        };
        let hook = NodeKind::File(include_str!("late_installs.py").into());
        let mut nodes = vec![Node { at: format!("{MODULES}/_stockade_late_installs.py").into(), kind: hook }];
        let mut search_path = format!("{MODULES}\n");
        match installed_pip(&library) {
            Some(parts) => nodes.extend(
                parts.iter().filter_map(|part| Some(link(MODULES, part.file_name()?.as_ref(), part.clone()))),
            ),
            None => {
                nodes.extend(pip_wheel(&library).map(|wheel| link(MODULES, "pip.whl".as_ref(), wheel)));
                search_path += &format!("{MODULES}/pip.whl\n");
            }
        }
        if let Some(uv) = uv(definition).filter(|uv| mounts.path(uv).is_ok()) {
            nodes.push(link(COMMANDS, "uv".as_ref(), uv));
        }
        nodes.extend(mounts.into_nodes());
        // Without VIRTUAL_ENV, so that uv still prefers a `.venv` in the working directory.
        let env = Vec::new();
        Some(Self {
            toolchain: Toolchain { nodes, path: vec![Path::new(VENV).join("bin"), COMMANDS.into()], env },
            entries: entries(&base, library.file_name()?.to_str()?, &search_path)?,
        })
    }
}

/// `name` is that of the standard library's folder, such as `python3.12`.
fn entries(base: &Path, name: &str, search_path: &str) -> Option<Vec<(PathBuf, HomeEntry)>> {
    let version = name.trim_matches(|c: char| !c.is_ascii_digit());
    let config = format!(
        "home = {}\ninclude-system-site-packages = false\nversion = {version}\n",
        base.parent()?.to_str()?
    );
    let file = |text| HomeEntry::File { text, executable: false };
    let pip =
        HomeEntry::File { text: format!("#!{}\n{PIP_SCRIPT}", venv_python().display()), executable: true };
    let entries = [
        ("pyvenv.cfg", file(config)),
        ("bin/python3", HomeEntry::Link(base.into())),
        ("bin/python", HomeEntry::Link("python3".into())),
        (&format!("bin/{name}"), HomeEntry::Link("python3".into())),
        ("bin/pip", pip.clone()),
        ("bin/pip3", pip),
        (
            &format!("lib/{name}/site-packages/stockade.pth"),
            file(format!("{search_path}import _stockade_late_installs\n")),
        ),
        ("lib64", HomeEntry::Link("lib".into())),
    ];
    Some(entries.map(|(path, entry)| (Path::new(VENV).join(path), entry)).into())
}

/// The Python behind a venv's. One that was made with `--copies` has no link that leads there.
fn base_of(python: &Path) -> Option<PathBuf> {
    let real = fs::canonicalize(python).ok()?;
    let config = settings(&real.ancestors().nth(2)?.join("pyvenv.cfg"));
    let Some(home) = setting(&config, "home").map(Path::new) else { return Some(real) };
    let version = setting(&config, "version").and_then(|full| Some(full.rsplit_once('.')?.0));
    let names = [format!("python{}", version.unwrap_or("3")), "python3".into()];
    names.iter().find_map(|name| discover::newest(&home.join(name)))
}

fn standard_library(base: &Path) -> Option<PathBuf> {
    let prefix = base.ancestors().nth(2)?;
    let names = [base.file_name()?.to_str()?, "python3.*", "pypy3.*"];
    let landmark =
        names.iter().find_map(|name| discover::newest(&prefix.join("lib*").join(name).join("os.py")));
    Some(landmark?.parent()?.into())
}

/// Its package and its metadata. Unlike a wheel, it has bytecode, and so starts quickly.
fn installed_pip(library: &Path) -> Option<Vec<PathBuf>> {
    let (name, prefix) = (library.file_name()?, library.ancestors().nth(2)?);
    let sites =
        [prefix.join("lib").join(name).join("site-packages"), prefix.join("lib/python3/dist-packages")];
    let site = sites.into_iter().find(|site| site.join("pip/__main__.py").is_file())?;
    Some([site.join("pip")].into_iter().chain(discover::newest(&site.join("pip-*.dist-info"))).collect())
}

fn pip_wheel(library: &Path) -> Option<PathBuf> {
    let folders = [library.join("ensurepip/_bundled"), "/usr/share/python-wheels".into()];
    folders.iter().find_map(|folder| discover::newest(&folder.join("pip-*.whl")))
}

/// The caller's uv, which is one file. A link in a venv may be an earlier guest's, so it leads only to a `uv`.
fn uv(definition: &Definition) -> Option<PathBuf> {
    let found = locate(&discover::Host, &["uv".into()], &definition.query().folders(&discover::Host).ok()?)
        .ok()??;
    fs::canonicalize(found).ok().filter(|real| real.ends_with("uv"))
}
