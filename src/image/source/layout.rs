//! An OCI image layout: a folder with `index.json` and `blobs/`. No link in it is followed.

use std::fs::File;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use super::blob::{Blob, FileRange, parse_json};
use super::manifest::{self, Descriptor, Document};
use super::{BlobStore, Source, tags};
use crate::fs::open::PathResolver;
use crate::{Error, ErrorCode, Result};

/// The annotations that name an image. Docker puts only the tag in the first.
const NAMES: [&str; 2] = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];

pub(super) struct Layout {
    folder: File,
    path: PathBuf,
}

pub(super) async fn open(path: &Path, tag: Option<&str>) -> Result<Source> {
    let explain = |error: Error| match error.code() {
        ErrorCode::NotFound | ErrorCode::NotAFolder => error.with_hint(
            "After oci:, name a folder that has index.json. For a file, write docker-archive:FILE",
        ),
        _ => error,
    };
    let folder = PathResolver::HOST.handle(path, OFlags::DIRECTORY);
    let folder = folder.map_err(|cause| explain(Error::file("open", path, cause)))?;
    let layout = Layout { folder, path: path.into() };
    let bytes = Blob::File(layout.file("index.json").map_err(explain)?).read("index.json").await?;
    let mut index: Document = parse_json("index.json", &bytes)?;
    let entries = index.manifests.get_or_insert_default();
    // Entries with the same name are one image, for several platforms.
    let mut named =
        entries.iter().map(|entry| Vec::from_iter(names(entry))).filter(|names| !names.is_empty());
    let first = named.next();
    if tag.is_some() || named.any(|other| Some(other) != first) {
        let name = tags::choose(&Vec::from_iter(entries.iter().flat_map(names)), tag)?.to_owned();
        entries.retain(|entry| names(entry).any(|other| other == name));
    }
    // An index is never the image, so its own digest is not needed.
    manifest::resolve(BlobStore::Layout(layout), index, String::new()).await
}

fn names(entry: &Descriptor) -> impl Iterator<Item = &str> {
    NAMES.iter().filter_map(|key| entry.annotation(key))
}

impl Layout {
    pub fn blob(&self, digest: &str) -> Result<FileRange> {
        self.file(&format!("blobs/{}", digest.replace(':', "/")))
    }

    fn file(&self, name: &str) -> Result<FileRange> {
        let path = self.path.join(name);
        let opened = PathResolver::beneath(&self.folder).regular(name.as_ref(), OFlags::RDONLY);
        let (file, metadata) = opened.map_err(|cause| Error::file("read", &path, cause))?;
        Ok(FileRange { file: file.into(), path, range: 0..metadata.len() })
    }
}
