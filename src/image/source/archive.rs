//! The tar archive that `docker save` writes. Its members are read in place, and nothing is extracted.
//!
//! Layers are `ID/layer.tar` before Docker 25 and `blobs/sha256/HEX` since. `manifest.json` lists them in both.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::OFlags;
use serde::Deserialize;
use tar::EntryType;

use super::blob::{Blob, FileRange, check_digest, digest_of, parse_json};
use super::manifest::Configuration;
use super::{BlobStore, Source, damaged, tags};
use crate::error::{Context, excerpt};
use crate::fs::open::PathResolver;
use crate::fs::paths::normalize;
use crate::image::reference::is_digest;
use crate::{Error, Result};

/// Bounds the number of members and the length of their names.
const MAX_HEADER_BYTES: u64 = 16 << 20;
const MAX_LINKS: usize = 8;
const COMPRESSIONS: [(&[u8], &str); 4] =
    [(b"\x1f\x8b", "gzip"), (b"\x28\xb5\x2f\xfd", "zstd"), (b"\xfd7zXZ", "xz"), (b"BZh9", "bzip2")];

/// The chosen image's layers, by digest.
pub(super) struct Archive(HashMap<String, FileRange>);

/// An entry of `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedImage {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

struct Members {
    file: Arc<File>,
    path: PathBuf,
    by_name: HashMap<PathBuf, Member>,
}

enum Member {
    File(Range<u64>),
    /// To another member. Docker stores a repeated layer so.
    Link(PathBuf),
}

pub(super) async fn open(path: &Path, tag: Option<&str>) -> Result<Source> {
    let path = path.to_owned();
    let members = tokio::task::spawn_blocking(|| Members::list(path)).await.doing("read an image")??;
    let manifest = members.get("manifest.json").map_err(|_| {
        Error::request("the archive has no manifest.json, so `docker save` did not write it")
            .with_hint("If it holds an OCI layout, extract it and write oci:DIR")
    })?;
    let images: Vec<SavedImage> =
        parse_json("manifest.json", &Blob::File(manifest).read("manifest.json").await?)?;
    let image = choose(&images, tag)?;

    let bytes = Blob::File(members.get(&image.config)?).read("configuration").await?;
    let digest = digest_of(&bytes);
    digest_in_name(&image.config).map_or(Ok(()), |named| check_digest(&named, &digest))?;
    let configuration: Configuration = parse_json("configuration", &bytes)?;

    let names = image.layers.as_deref().unwrap_or_default();
    configuration.check_layer_count(names.len())?;
    let (mut blobs, mut layers) = (Vec::new(), HashMap::new());
    for (name, diff_id) in names.iter().zip(configuration.diff_ids()) {
        // A layer that is not named by its digest is not compressed.
        let (digest, member) = (digest_in_name(name).unwrap_or_else(|| diff_id.clone()), members.get(name)?);
        blobs.push((digest.clone(), member.len()));
        layers.insert(digest, member);
    }
    configuration.into_source(digest, blobs, BlobStore::Archive(Archive(layers)))
}

fn choose<'a>(images: &'a [SavedImage], tag: Option<&str>) -> Result<&'a SavedImage> {
    let names = |image: &'a SavedImage| image.repo_tags.iter().flatten().map(String::as_str);
    let image = match (images, tag) {
        ([] | [_], None) => images.first(),
        _ => {
            let name = tags::choose(&Vec::from_iter(images.iter().flat_map(names)), tag)?;
            images.iter().find(|image| names(image).any(|other| other == name))
        }
    };
    image.ok_or_else(|| damaged("its manifest.json lists no image"))
}

/// From a name such as `blobs/sha256/HEX`, `HEX.json`, `HEX.tar.gz` or `sha256:HEX`.
fn digest_in_name(name: &str) -> Option<String> {
    let hex = name.rsplit(['/', ':']).next()?.split('.').next()?;
    Some(format!("sha256:{hex}")).filter(|digest| is_digest(digest))
}

impl Archive {
    pub fn blob(&self, digest: &str) -> Result<FileRange> {
        self.0.get(digest).cloned().ok_or_else(|| damaged(format_args!("it lacks {digest}")))
    }
}

impl Members {
    fn list(path: PathBuf) -> Result<Self> {
        let opened = PathResolver::HOST.regular(&path, OFlags::RDONLY);
        let (file, metadata) = opened.map_err(|cause| Error::file("read", &path, cause))?;
        let mut start = [0; 8];
        file.read_at(&mut start, 0).map_err(|cause| Error::file("read", &path, cause))?;
        if let Some((_, name)) = COMPRESSIONS.iter().find(|(magic, _)| start.starts_with(magic)) {
            return Err(Error::request(format!("the archive is compressed with {name}"))
                .with_hint(format!("Decompress it first, with `{name} -d`")));
        }
        let by_name = read_headers(&file, metadata.len()).map_err(|why| {
            damaged(format_args!("cannot read it as a tar archive: {}", excerpt(&why.to_string())))
        })?;
        Ok(Self { file: file.into(), path, by_name })
    }

    fn get(&self, name: &str) -> Result<FileRange> {
        let mut key = &member_name(name.as_ref());
        for _ in 0..MAX_LINKS {
            match self.by_name.get(key) {
                Some(Member::File(range)) => {
                    return Ok(FileRange {
                        file: self.file.clone(),
                        path: self.path.clone(),
                        range: range.clone(),
                    });
                }
                Some(Member::Link(target)) => key = target,
                None => break,
            }
        }
        Err(damaged(format_args!("the archive lacks \"{}\"", excerpt(name))))
    }
}

fn read_headers(file: &File, length: u64) -> io::Result<HashMap<PathBuf, Member>> {
    let mut archive = tar::Archive::new(HeaderReader(file.take(MAX_HEADER_BYTES)));
    let mut members = HashMap::new();
    for entry in archive.entries_with_seek()? {
        let entry = entry?;
        let name = member_name(&entry.path()?);
        let member = match (entry.header().entry_type(), entry.link_name()?) {
            (EntryType::Regular, _) => {
                let start = entry.raw_file_position();
                let end = start.checked_add(entry.size()).filter(|end| *end <= length);
                Member::File(start..end.ok_or_else(|| io::Error::other("it is truncated"))?)
            }
            (EntryType::Symlink, Some(target)) => Member::Link(member_name(&name.with_file_name(&*target))),
            (EntryType::Link, Some(target)) => Member::Link(member_name(&target)),
            _ => continue,
        };
        members.insert(name, member);
    }
    Ok(members)
}

fn member_name(path: &Path) -> PathBuf {
    normalize(&Path::new("/").join(path))
}

/// Counts what is read and not what is skipped. `tar` would read a name of any length into memory.
struct HeaderReader<'a>(io::Take<&'a File>);

impl Read for HeaderReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.0.limit() == 0 {
            return Err(io::Error::other(format!("its headers are over {} MiB", MAX_HEADER_BYTES >> 20)));
        }
        self.0.read(buffer)
    }
}

impl Seek for HeaderReader<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.get_mut().seek(to)
    }
}
