//! The files that every sandbox has: `policies/root.toml`, matched against this host.

use std::collections::BTreeMap;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::Result;
use crate::policy::text;
use crate::wire::{Access, HOME, Node, NodeKind, PROGRAMS, WORKSPACE};

pub(super) const ROOT_TOML: &str = include_str!("../../policies/root.toml");
const MAX_COPIED_BYTES: u64 = 4096;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Data {
    pub read: Vec<String>,
    pub hidden: Vec<PathBuf>,
    pub packaged: PackagedRules,
    copied: Vec<String>,
    devices: Vec<String>,
    masked: Vec<String>,
    pub links: BTreeMap<String, String>,
    pub files: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PackagedRules {
    pub generated: Vec<String>,
    pub skipped: Vec<String>,
}

impl Data {
    pub fn parse() -> Result<Self> {
        text::parse(ROOT_TOML)
    }
}

pub(crate) fn system_nodes() -> Result<Vec<Node>> {
    let data = Data::parse()?;
    let node = |at: &str, kind| Node { at: at.into(), kind };
    let device =
        |source: &str| NodeKind::Bind { source: source.into(), access: Access::Device, idmap: false };
    let exists = |path: &&String| Path::new(path).exists();

    let mut nodes = vec![
        node("/proc", NodeKind::Proc),
        node("/dev/pts", NodeKind::Devpts),
        node("/sys/fs/cgroup", NodeKind::Limits),
    ];
    for (at, mode) in
        [(WORKSPACE, 0o755), (HOME, 0o700), (PROGRAMS, 0o700), ("/tmp", 0o1777), ("/dev/shm", 0o1777)]
    {
        nodes.push(node(at, NodeKind::Tmpfs { mode }));
    }
    let read = data.read.iter().flat_map(|pattern| matches(pattern));
    let mut real_folders = BTreeMap::new();
    nodes.extend(
        read.flat_map(|path| without(path, &data.hidden))
            .filter_map(|path| read_only(path, &mut real_folders)),
    );
    nodes.extend(data.devices.iter().filter(exists).map(|path| node(path, device(path))));
    nodes.extend(data.masked.iter().filter(exists).map(|path| node(path, device("/dev/null"))));
    nodes.extend(data.links.into_iter().map(|(at, target)| node(&at, NodeKind::Link(target.into()))));
    nodes.extend(data.files.into_iter().map(|(at, text)| node(&at, NodeKind::File(text))));
    nodes.extend(data.copied.iter().filter_map(|at| Some(node(at, NodeKind::File(public_text(at)?)))));
    Ok(nodes)
}

fn public_text(path: &str) -> Option<String> {
    let file = std::fs::File::open(path).ok()?;
    let found = file.metadata().ok()?;
    let mut text = String::new();
    (found.mode() & 0o004 != 0 && found.len() <= MAX_COPIED_BYTES).then_some(())?;
    file.take(found.len()).read_to_string(&mut text).ok().map(|_| text)
}

pub(super) fn matches(pattern: &str) -> Vec<PathBuf> {
    let Some((folder, start)) = pattern.strip_suffix('*').and_then(|rest| rest.rsplit_once('/')) else {
        return vec![pattern.into()];
    };
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(start.as_bytes()))
        .map(|entry| entry.path())
        .collect()
}

/// `path`, or its entries one by one if something hidden is beneath it. A mask would take fewer mounts, but
/// the kernel drops one when the host replaces the folder under it, and Landlock could not repeat it.
fn without(path: PathBuf, hidden: &[PathBuf]) -> Vec<PathBuf> {
    if hidden.contains(&path) {
        return Vec::new();
    }
    if !hidden.iter().any(|folder| folder.starts_with(&path)) || path.is_symlink() {
        return vec![path];
    }
    let entries = std::fs::read_dir(path).into_iter().flatten().flatten();
    entries.flat_map(|entry| without(entry.path(), hidden)).collect()
}

/// `real_folders` remembers where each parent leads, since most paths share a few.
fn read_only(path: PathBuf, real_folders: &mut BTreeMap<PathBuf, Option<PathBuf>>) -> Option<Node> {
    let kind = match std::fs::read_link(&path) {
        Ok(target) => NodeKind::Link(target.into()),
        Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => {
            let (parent, name) = path.parent().zip(path.file_name())?;
            let real = real_folders.entry(parent.into()).or_insert_with(|| parent.canonicalize().ok());
            NodeKind::Bind { source: real.as_ref()?.join(name).into(), access: Access::Read, idmap: false }
        }
        Err(_) => return None,
    };
    Some(Node { at: path.into(), kind })
}
