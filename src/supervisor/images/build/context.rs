//! The host's files that a build reads: its Dockerfile, its `.dockerignore` and its context.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use super::Build;
use crate::error::{Context, escape_controls};
use crate::fs::copy_sources::SourceTree;
use crate::fs::dockerignore::Dockerignore;
use crate::fs::open::PathResolver;
use crate::image::dockerfile::Dockerfile;
use crate::policy::text;
use crate::{Error, ErrorCode, Result};

const DOCKERFILE: &str = "Dockerfile";
const DOCKERIGNORE: &str = ".dockerignore";
const MAX_TEXT: u64 = text::MAX_BYTES as u64;

pub(super) struct BuildContext {
    pub tree: Arc<SourceTree>,
    pub dockerfile: Dockerfile,
    /// The Dockerfile's, for errors.
    pub file_name: String,
    folder: PathBuf,
}

impl BuildContext {
    /// One step copies at most `max_bytes`.
    pub async fn open(build: &Build, max_bytes: u64) -> Result<Self> {
        let (folder, file) = (build.context.clone(), build.file.clone());
        tokio::task::spawn_blocking(move || Self::read(folder, file, max_bytes))
            .await
            .doing("read the context")?
    }

    fn read(folder: PathBuf, file: Option<PathBuf>, max_bytes: u64) -> Result<Self> {
        let root = PathResolver::HOST.listing(&folder).map_err(|cause| {
            Error::file("open the context", &folder, cause)
                .with_hint("Name the folder that holds the Dockerfile")
        })?;
        let mut tree = SourceTree { root, ignore: Dockerignore::default(), is_context: true, max_bytes };
        let path = file.as_deref().unwrap_or(DOCKERFILE.as_ref());
        let own_ignore = path.with_added_extension("dockerignore");
        let (bytes, own_ignore) = match &file {
            Some(file) => (read_named(file)?, read_ignore_beside(&own_ignore)?),
            None => (
                tree.read(path, MAX_TEXT)?.ok_or_else(|| no_dockerfile(&folder))?,
                tree.read(&own_ignore, MAX_TEXT)?,
            ),
        };
        let ignore =
            own_ignore.map_or_else(|| tree.read(DOCKERIGNORE.as_ref(), MAX_TEXT), |own| Ok(Some(own)))?;
        tree.ignore = Dockerignore::parse(
            &decode(ignore.unwrap_or_default()).map_err(|error| error.within(DOCKERIGNORE))?,
        );
        let file_name = escape_controls(&path.to_string_lossy());
        let dockerfile = decode(bytes)
            .and_then(|text| Dockerfile::parse(&text))
            .map_err(|error| error.within(&file_name))?;
        Ok(Self { tree: tree.into(), dockerfile, file_name, folder })
    }

    /// A relative path in an image's name starts at the context, as every other path in a Dockerfile does.
    pub fn locate(&self, image: &str) -> String {
        match image.split_once(':') {
            Some((kind @ ("oci" | "docker-archive"), path)) if !path.is_empty() => {
                format!("{kind}:{}", self.folder.join(path).display())
            }
            _ => image.into(),
        }
    }

    /// Of what `patterns` match. Dropping the future stops the reading.
    pub async fn hash(&self, patterns: &[String]) -> Result<[u8; 32]> {
        let (tree, patterns, caller) = (self.tree.clone(), patterns.to_vec(), Arc::new(()));
        let mut sink = SinkWhileAlive(Arc::downgrade(&caller));
        let task = tokio::task::spawn_blocking(move || tree.send(&patterns, &mut sink));
        Ok(task.await.doing("read the context")??)
    }
}

struct SinkWhileAlive(Weak<()>);

impl Write for SinkWhileAlive {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.strong_count() > 0 { Ok(bytes.len()) } else { Err(ErrorKind::BrokenPipe.into()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The caller chose this path, so it may be a link or a pipe.
fn read_named(file: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(file).and_then(|file| file.take(MAX_TEXT + 1).read_to_end(&mut bytes));
    read.map(|_| bytes).map_err(|cause| Error::file("read", file, cause))
}

/// The caller did not choose this one, so no link leads out of its folder.
fn read_ignore_beside(path: &Path) -> Result<Option<Vec<u8>>> {
    let (Ok(root), Some(name)) =
        (PathResolver::HOST.listing(&Path::new(".").join(path.with_file_name(""))), path.file_name())
    else {
        return Ok(None);
    };
    SourceTree { root, ignore: Dockerignore::default(), is_context: true, max_bytes: 0 }
        .read(name.as_ref(), MAX_TEXT)
}

fn decode(bytes: Vec<u8>) -> Result<String> {
    match text::decode(bytes) {
        // Its lines end in CR alone, so a comment at its start would hide all the rest.
        Ok(text) if !text.contains('\n') => Ok(text.replace('\r', "\n")),
        Err(error) if error.code() == ErrorCode::InvalidPolicy => Err(Error::request(error.cause())),
        decoded => decoded,
    }
}

fn no_dockerfile(folder: &Path) -> Error {
    Error::new(ErrorCode::NotFound, format!("{folder:?} has no {DOCKERFILE}")).with_hint(
        "Add one that is not a link out of the folder, or name the file with Build::file or --file",
    )
}
