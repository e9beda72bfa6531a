//! The rule for what of `/etc` and `/var` holds nothing private.
//!
//! Only what every user can read is shown, and of that:
//! - a file in `/etc` whose content is what its package shipped;
//! - a folder in `/var/lib` or `/var/cache` that a package's link in `/usr` leads into, if all of it is root's;
//! - what `root.toml` lists as generated, on the same condition;
//! - a link among these, or in `/etc`, that leads to something that is shown.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use md5::{Digest, Md5};
use rustix::fs::OFlags;

use super::covers;
use super::dpkg::{self, Database};
use crate::fs::open::PathResolver;
use crate::fs::paths::within_root;
use crate::host::system::{Data, matches};

/// For a file in `/etc`.
const MAX_FILE_BYTES: u64 = 16 << 20;
/// For the whole copy. What does not fit is left out.
const MAX_BYTES: u64 = 1 << 30;
/// For `/etc`, and for each other folder.
const MAX_ENTRIES: usize = 50_000;
/// In a user namespace, every owner that is not mapped has this uid.
const OVERFLOW_UID: u32 = 65534;

pub(super) enum Entry {
    Folder(Metadata),
    /// With the bytes that were checked.
    Checked(Metadata, Vec<u8>),
    /// To be opened with [`reopen`].
    File(Metadata),
    /// Its target is absolute, since the copy is mounted at another path.
    Link(PathBuf),
}

struct Selection {
    rules: Data,
    /// Each folder sorts before what is beneath it.
    entries: BTreeMap<PathBuf, Entry>,
    /// Each link and its target, until it is known to lead to something shown.
    links: Vec<(PathBuf, PathBuf)>,
    bytes: u64,
}

pub(super) fn select(rules: Data) -> io::Result<BTreeMap<PathBuf, Entry>> {
    let database = Database::read()?;
    let root = fs::metadata(dpkg::STATUS)?.uid();
    let mut whole = BTreeSet::from_iter(rules.packaged.generated.iter().flat_map(|pattern| matches(pattern)));
    // An administrator may have replaced a package's folder by a link to their own data.
    let linked = database.links_and_folders.iter().filter_map(|link| state_folder(&target_of(link)?));
    whole.extend(linked.filter(|folder| database.state.contains(folder)));

    let mut selection = Selection { rules, entries: BTreeMap::new(), links: Vec::new(), bytes: 0 };
    selection.add_shipped(&database);
    if root != OVERFLOW_UID {
        whole.iter().for_each(|top| selection.add_whole(top, root));
    }
    selection.add_links();
    Ok(selection.entries)
}

/// Opens a file that was listed, unless it has since been replaced or its rights have changed.
pub(super) fn reopen(path: &Path, listed: &Metadata) -> Option<File> {
    let (file, found) = PathResolver::REAL.regular(path, OFlags::RDONLY).ok()?;
    let identity = |it: &Metadata| (it.dev(), it.ino(), it.uid(), it.mode());
    (identity(&found) == identity(listed)).then_some(file)
}

impl Selection {
    fn add_shipped(&mut self, database: &Database) {
        let Data { read, packaged, links, files, .. } = &self.rules;
        // The host's version of a generated file, such as its time zone, stays out of the copy too.
        let left_out =
            Vec::from_iter(read.iter().chain(&packaged.skipped).chain(links.keys()).chain(files.keys()));
        let is_wanted = |path: &Path| !left_out.iter().any(|pattern| covers(pattern, path));
        let (listed, _) = list_public("/etc".as_ref(), is_wanted);
        for (path, found) in listed {
            if found.is_symlink() {
                self.links.extend(target_of(&path).map(|target| (path, target)));
            } else if database.lists(&path)
                && let Some(bytes) = read_small(&path, &found)
                && database.shipped(&path, &hex::encode(Md5::digest(&bytes)))
                && self.reserve(found.len())
            {
                self.insert(path, Entry::Checked(found, bytes));
            }
        }
    }

    /// Adds all of a file or folder, or none of it.
    fn add_whole(&mut self, top: &Path, root: u32) {
        let is_open = |folder: &Path| folder.symlink_metadata().is_ok_and(|it| it.is_dir() && is_public(&it));
        if !top.ancestors().skip(1).all(is_open) {
            return;
        }
        let (listed, is_complete) = list_public(top, |_| true);
        let bytes = listed.iter().fold(0, |sum: u64, (_, found)| sum.saturating_add(found.len()));
        if !is_complete || listed.iter().any(|(_, found)| found.uid() != root) || !self.reserve(bytes) {
            return;
        }
        for (path, found) in listed {
            if found.is_symlink() {
                self.links.extend(target_of(&path).map(|target| (path, target)));
            } else {
                self.insert(path, if found.is_dir() { Entry::Folder(found) } else { Entry::File(found) });
            }
        }
    }

    /// In rounds, because a link may lead to another.
    fn add_links(&mut self) {
        loop {
            let links = std::mem::take(&mut self.links).into_iter();
            let (shown, rest): (Vec<_>, _) = links.partition(|(_, target)| self.shows(target));
            if shown.is_empty() {
                return;
            }
            self.links = rest;
            shown.into_iter().for_each(|(path, target)| self.insert(path, Entry::Link(target)));
        }
    }

    fn shows(&self, path: &Path) -> bool {
        let Data { read, hidden, .. } = &self.rules;
        self.entries.contains_key(path)
            || read.iter().any(|pattern| covers(pattern, path))
                && !hidden.iter().any(|folder| path.starts_with(folder))
    }

    fn reserve(&mut self, bytes: u64) -> bool {
        let fits = bytes <= MAX_BYTES - self.bytes;
        self.bytes += if fits { bytes } else { 0 };
        fits
    }

    /// With the folders above it.
    fn insert(&mut self, path: PathBuf, entry: Entry) {
        for folder in path.ancestors().skip(1).filter(|folder| folder.parent().is_some()) {
            if !self.entries.contains_key(folder) {
                let Ok(found) = folder.symlink_metadata() else { return };
                self.entries.insert(folder.into(), Entry::Folder(found));
            }
        }
        self.entries.insert(path, entry);
    }
}

/// What every user can read at and beneath `top`, with no link followed, and whether that is all that is wanted.
fn list_public(top: &Path, is_wanted: impl Fn(&Path) -> bool) -> (Vec<(PathBuf, Metadata)>, bool) {
    let (mut listed, mut waiting, mut is_complete) = (Vec::new(), vec![top.to_owned()], true);
    while let Some(path) = waiting.pop() {
        let found = path.symlink_metadata().ok().filter(is_public);
        let Some(found) = found.filter(|_| listed.len() < MAX_ENTRIES) else {
            is_complete = false;
            continue;
        };
        if found.is_dir() {
            let names = fs::read_dir(&path).and_then(|names| names.collect::<io::Result<Vec<_>>>());
            is_complete &= names.is_ok();
            waiting.extend(names.iter().flatten().map(fs::DirEntry::path).filter(|path| is_wanted(path)));
        }
        listed.push((path, found));
    }
    (listed, is_complete)
}

/// A socket, a FIFO or a device never is.
fn is_public(found: &Metadata) -> bool {
    found.is_symlink()
        || found.is_file() && found.mode() & 0o004 != 0
        || found.is_dir() && found.mode() & 0o005 == 0o005
}

fn read_small(path: &Path, listed: &Metadata) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    reopen(path, listed)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok().map(|_| bytes)
}

fn target_of(link: &Path) -> Option<PathBuf> {
    Some(Path::new("/").join(within_root(&link.parent()?.join(link.read_link().ok()?))))
}

/// The `/var/lib/NAME` or `/var/cache/NAME` that holds `path`.
fn state_folder(path: &Path) -> Option<PathBuf> {
    let is_top = |folder: &Path| folder == Path::new("/var/lib") || folder == Path::new("/var/cache");
    path.ancestors().find(|folder| folder.parent().is_some_and(is_top)).map(Path::to_owned)
}
