//! Sending what a clone needs of a host repository, which may be hostile. No link is followed.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use super::parse::pointer;
use crate::fs::host_paths::WritableMounts;
use crate::fs::open::PathResolver;
use crate::fs::paths;
use crate::fs::stream::{TransferError, send_entry, send_file};
use crate::fs::walk::{Mounts, Walk};
use crate::wire::files::EntryKind;
use crate::{Error, Result};

const MAX_POINTER: u64 = 8 << 10;
/// The length of a SHA-1 object's id in hexadecimal.
const SHA1_DIGITS: usize = 40;

/// Sends a bare repository with a configuration of its own, as entries beneath `at`. This blocks.
pub(super) fn send(
    mut stream: &mut dyn Write,
    source: &Path,
    at: &Path,
    writable: &WritableMounts,
) -> Result<(), TransferError> {
    let real = writable.real_path(source).map_err(unreadable(source))?;
    let (own, common) = locate(&real)?;
    let has_reftable = exists(&common.join("reftable"));
    if exists(&common.join("objects/info/alternates")) {
        let why = "it borrows objects from another repository";
        return Err(Error::request(why).with_hint("Name a clone made with --dissociate").into());
    }
    if has_reftable && own != common {
        return Err(Error::request("it is a linked work tree with a reftable")
            .with_hint(format!("Name {common:?}"))
            .into());
    }
    // References go first, so that a commit made meanwhile leaves none without its objects.
    for (folder, name) in [(&own, "HEAD"), (&common, "packed-refs"), (&common, "shallow")] {
        let path = folder.join(name);
        match PathResolver::REAL.regular(&path, OFlags::RDONLY) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            file => send_file(&mut stream, &at.join(name), &path, file.map_err(unreadable(&path))?)?,
        }
    }
    send_folder(stream, &common, at, if has_reftable { "reftable" } else { "refs" }, |_| true)?;
    send_entry(&mut stream, &at.join("refs"), EntryKind::Folder)?;
    let mut is_sha256 = false;
    send_folder(stream, &common, at, "objects", |path| {
        object_digits(path).inspect(|digits| is_sha256 |= *digits > SHA1_DIGITS).is_some()
    })?;
    let config = [
        "[core]\nrepositoryformatversion = 1\nbare = true\n[extensions]\n",
        if is_sha256 { "objectformat = sha256\n" } else { "" },
        if has_reftable { "refstorage = reftable\n" } else { "" },
    ]
    .concat();
    send_entry(
        &mut stream,
        &at.join("config"),
        EntryKind::File { size: config.len() as u64, executable: false },
    )?;
    Ok(stream.write_all(config.as_bytes())?)
}

/// The folder that has `HEAD`, and the one that has the objects and references.
fn locate(top: &Path) -> Result<(PathBuf, PathBuf)> {
    let dot_git = top.join(".git");
    let (own, common) =
        match PathResolver::REAL.handle(&dot_git, OFlags::empty()).and_then(|found| found.metadata()) {
            Ok(found) if found.is_dir() => (dot_git.clone(), dot_git),
            Ok(_) => locate_linked(&dot_git).ok_or_else(|| {
                Error::request("its .git file does not lead to a repository that lists it")
                    .with_hint("Name the repository itself")
            })?,
            Err(cause) if cause.kind() == io::ErrorKind::NotFound && exists(top) => (top.into(), top.into()),
            Err(cause) => return Err(unreadable(top)(cause)),
        };
    if !exists(&own.join("HEAD")) || !exists(&common.join("objects")) {
        return Err(Error::request("it is not a git repository")
            .with_hint("Name the top of a work tree, or a bare repository"));
    }
    Ok((own, common))
}

/// A `.git` file could name any repository on the host, so that one has to name it in return.
fn locate_linked(dot_git: &Path) -> Option<(PathBuf, PathBuf)> {
    let own = follow(dot_git, "gitdir: ")?;
    let common = own.parent().filter(|parent| parent.ends_with("worktrees"))?.parent()?.to_owned();
    (follow(&own.join("gitdir"), "")? == dot_git).then_some((own, common))
}

fn follow(file: &Path, prefix: &str) -> Option<PathBuf> {
    let mut text = Vec::new();
    PathResolver::REAL.regular(file, OFlags::RDONLY).ok()?.0.take(MAX_POINTER).read_to_end(&mut text).ok()?;
    Some(paths::normalize(&file.parent()?.join(pointer(&text, prefix)?)))
}

fn send_folder(
    mut stream: &mut dyn Write,
    repository: &Path,
    at: &Path,
    name: &str,
    mut is_needed: impl FnMut(&Path) -> bool,
) -> Result<(), TransferError> {
    let (source, at) = (repository.join(name), at.join(name));
    send_entry(&mut stream, &at, EntryKind::Folder)?;
    for found in Walk::new(PathResolver::REAL, &source, Mounts::Enter)? {
        let found = found?;
        if !found.metadata.is_dir() && is_needed(&found.path) {
            let path = source.join(&found.path);
            send_file(&mut stream, &at.join(&found.path), &path, found.open().map_err(unreadable(&path))?)?;
        }
    }
    Ok(())
}

/// For a loose object, a pack or a pack's index: the length of the id in its name.
fn object_digits(path: &Path) -> Option<usize> {
    let id = match path.to_str()?.split_once('/')? {
        ("pack", name) => {
            name.strip_suffix(".pack").or(name.strip_suffix(".idx"))?.rsplit('-').next()?.into()
        }
        (start, rest) => [start, rest].concat(),
    };
    id.bytes().all(|byte| byte.is_ascii_hexdigit()).then_some(id.len())
}

fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::file("read", path, cause)
}
