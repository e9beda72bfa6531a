//! Images for tests: those of `scripts/install-toolchains`, a builder for others, and a real registry. A test
//! binary includes it beside `support`, with `#[path = "../support/images.rs"] mod images;`.
//!
//! What returns an `Option` gives `None` after a skip.

// Each test binary uses only a part.
#![allow(dead_code)]

pub mod http_server;
pub mod registry;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};
use tempfile::TempDir;

use crate::support;

pub const ARCHITECTURE: &str = if cfg!(target_arch = "x86_64") { "amd64" } else { "arm64" };
pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";
const TAG: &str = "org.opencontainers.image.ref.name";
/// The modification time of every entry that [`Layer`] writes.
pub const MTIME: u64 = 1_700_000_000;

/// The folder with `debian/`, `busybox/` and `repo/`.
pub fn folder() -> Option<PathBuf> {
    let folder = std::env::var_os("STOCKADE_TEST_IMAGES").map(PathBuf::from).filter(|folder| folder.is_dir());
    if folder.is_none() {
        support::skip("scripts/install-toolchains has not provided images");
    }
    folder
}

/// The reference of an image with only a static busybox.
pub fn busybox() -> Option<String> {
    Some(format!("oci:{}/busybox", folder()?.display()))
}

/// The reference of Debian 12: `base`, or `python`, which adds python3, git and procps. Only
/// `scripts/test-release images` makes `tools`.
pub fn debian(tag: &str) -> Option<String> {
    Some(format!("oci:{}/debian:{tag}", folder()?.display()))
}

/// The apt repository with tmux, jq and postgresql, which [`debian`] expects at `/repo`.
pub fn repo() -> Option<PathBuf> {
    Some(folder()?.join("repo"))
}

pub fn digest_of(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Compression {
    Plain,
    Gzip,
    Zstd,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Damage {
    /// One byte of the blob differs from what its digest says.
    WrongDigest,
    /// The blob is half as long as its descriptor says.
    TruncatedBlob,
    /// The blob was cut in half before its digest was taken, so only unpacking it can tell.
    TruncatedArchive,
    WrongDiffId,
}

/// One layer. Names are written as they are given, even with `..`. It is gzip unless it is told otherwise.
#[must_use]
pub struct Layer {
    archive: Vec<u8>,
    owner: (u64, u64),
    compression: Compression,
    damage: Option<Damage>,
}

impl Layer {
    pub fn new() -> Self {
        Self::from_tar(Vec::new())
    }

    /// The end-of-archive blocks are added.
    pub fn from_tar(archive: Vec<u8>) -> Self {
        Self { archive, owner: (0, 0), compression: Compression::Gzip, damage: None }
    }

    /// For the entries that follow.
    pub fn owner(self, uid: u64, gid: u64) -> Self {
        Self { owner: (uid, gid), ..self }
    }

    /// A whiteout is an empty file named `.wh.NAME`.
    pub fn file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, 0o644, content)
    }

    pub fn executable(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, 0o755, content)
    }

    pub fn folder(self, path: &str) -> Self {
        self.entry(EntryType::Directory, path, 0o755, "")
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Symlink, path, 0o777, target)
    }

    pub fn hard_link(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Link, path, 0o644, target)
    }

    /// A link's `content` is its target.
    pub fn entry(mut self, kind: EntryType, path: &str, mode: u32, content: impl AsRef<[u8]>) -> Self {
        let is_link = kind.is_symlink() || kind.is_hard_link();
        let (target, content) =
            if is_link { (content.as_ref(), &[][..]) } else { (&[][..], content.as_ref()) };
        let mut header = Header::new_gnu();
        let fields = header.as_old_mut();
        for (field, text, long) in [
            (&mut fields.name, path.as_bytes(), EntryType::GNULongName),
            (&mut fields.linkname, target, EntryType::GNULongLink),
        ] {
            field.iter_mut().zip(text).for_each(|(to, from)| *to = *from);
            if text.len() > field.len() {
                self = self.entry(long, "././@LongLink", 0o644, [text, b"\0"].concat());
            }
        }
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(self.owner.0);
        header.set_gid(self.owner.1);
        header.set_mtime(MTIME);
        header.set_size(content.len() as u64);
        header.set_cksum();
        self.archive.extend(header.as_bytes());
        self.archive.extend(content);
        self.archive.resize(self.archive.len().next_multiple_of(512), 0);
        self
    }

    pub fn compressed(self, compression: Compression) -> Self {
        Self { compression, ..self }
    }

    pub fn damaged(self, damage: Damage) -> Self {
        Self { damage: Some(damage), ..self }
    }

    pub fn into_tar(self) -> Vec<u8> {
        [self.archive, vec![0; 1024]].concat()
    }

    /// Its descriptor and its diff id.
    fn write(self, layout: &Layout) -> (Value, String) {
        let (compression, damage, archive) = (self.compression, self.damage, self.into_tar());
        let diff_id = digest_of(if damage == Some(Damage::WrongDiffId) { b"another" } else { &archive });
        let (suffix, mut blob) = match compression {
            Compression::Plain => ("", archive),
            Compression::Zstd => ("+zstd", zstd::encode_all(&archive[..], 1).unwrap()),
            Compression::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
                encoder.write_all(&archive).unwrap();
                ("+gzip", encoder.finish().unwrap())
            }
        };
        if damage == Some(Damage::TruncatedArchive) {
            blob.truncate(blob.len() / 2);
        }
        let descriptor = layout.add_blob(&format!("application/vnd.oci.image.layer.v1.tar{suffix}"), &blob);
        damage.inspect(|damage| damage.apply_to(&layout.blob(&descriptor)));
        (descriptor, diff_id)
    }
}

impl Damage {
    /// Changes a stored blob, if it is that kind of damage.
    pub fn apply_to(self, file: &Path) {
        let mut blob = fs::read(file).unwrap();
        match self {
            Self::WrongDigest => *blob.last_mut().unwrap() ^= 1,
            Self::TruncatedBlob => blob.truncate(blob.len() / 2),
            Self::TruncatedArchive | Self::WrongDiffId => {}
        }
        fs::write(file, blob).unwrap();
    }
}

#[must_use]
pub struct Image {
    /// A layout and a tag.
    base: Option<(PathBuf, &'static str)>,
    layers: Vec<Layer>,
    config: Value,
}

impl Image {
    pub fn from_scratch() -> Self {
        let config = json!({
            "os": "linux",
            "architecture": ARCHITECTURE,
            "config": { "Env": ["PATH=/usr/local/bin:/usr/bin:/bin"] },
            "rootfs": { "type": "layers", "diff_ids": [] },
        });
        Self { base: None, layers: Vec::new(), config }
    }

    pub fn from_busybox() -> Option<Self> {
        Some(Self { base: Some((folder()?.join("busybox"), "latest")), ..Self::from_scratch() })
    }

    pub fn from_debian(tag: &'static str) -> Option<Self> {
        Some(Self { base: Some((folder()?.join("debian"), tag)), ..Self::from_scratch() })
    }

    pub fn layer(mut self, layer: Layer) -> Self {
        self.layers.push(layer);
        self
    }

    /// Sets `Env`, `User`, `WorkingDir`, `Cmd` or another key of the image's `config`.
    pub fn config(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.config["config"][key] = value.into();
        self
    }

    pub fn platform(mut self, os: &str, architecture: &str) -> Self {
        (self.config["os"], self.config["architecture"]) = (os.into(), architecture.into());
        self
    }

    /// A new layout in which it is tagged `latest`.
    pub fn build(self) -> Layout {
        let layout = Layout::new();
        layout.tag("latest", self.write(&layout));
        layout
    }

    /// Adds it to a layout with no tag, and returns the descriptor of its manifest.
    pub fn write(mut self, layout: &Layout) -> Value {
        let mut layers = Vec::new();
        if let Some((base, tag)) = &self.base {
            let manifest = read_json(&blob_in(base, &tagged(base, tag)));
            for layer in manifest["layers"].as_array().unwrap() {
                fs::copy(blob_in(base, layer), layout.blob(layer)).unwrap();
                layers.push(layer.clone());
            }
            self.config["rootfs"] = read_json(&blob_in(base, &manifest["config"]))["rootfs"].take();
        }
        for (descriptor, diff_id) in self.layers.into_iter().map(|layer| layer.write(layout)) {
            layers.push(descriptor);
            self.config["rootfs"]["diff_ids"].as_array_mut().unwrap().push(diff_id.into());
        }
        let config =
            layout.add_blob("application/vnd.oci.image.config.v1+json", self.config.to_string().as_bytes());
        let mut descriptor = layout.add_json(
            &json!({ "schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers }),
        );
        descriptor["platform"] =
            json!({ "os": self.config["os"], "architecture": self.config["architecture"] });
        descriptor
    }
}

/// An OCI layout in a temporary folder that every user may read.
pub struct Layout(TempDir);

impl Layout {
    pub fn new() -> Self {
        let layout = Self(support::public_folder());
        fs::create_dir_all(layout.path().join("blobs/sha256")).unwrap();
        fs::write(layout.path().join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        fs::write(layout.path().join("index.json"), r#"{"schemaVersion":2,"manifests":[]}"#).unwrap();
        layout
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// `oci:DIR`
    pub fn reference(&self) -> String {
        format!("oci:{}", self.path().display())
    }

    /// The digest of what is tagged `latest`.
    pub fn digest(&self) -> String {
        tagged(self.path(), "latest")["digest"].as_str().unwrap().into()
    }

    /// The manifest that is tagged `latest`.
    pub fn manifest(&self) -> Value {
        read_json(&self.blob(&tagged(self.path(), "latest")))
    }

    pub fn blob(&self, descriptor: &Value) -> PathBuf {
        blob_in(self.path(), descriptor)
    }

    /// Returns its descriptor, as the next two do.
    pub fn add_blob(&self, media_type: &str, bytes: &[u8]) -> Value {
        let descriptor = json!({ "mediaType": media_type, "digest": digest_of(bytes), "size": bytes.len() });
        fs::write(self.blob(&descriptor), bytes).unwrap();
        descriptor
    }

    pub fn add_json(&self, document: &Value) -> Value {
        self.add_blob(document["mediaType"].as_str().unwrap(), document.to_string().as_bytes())
    }

    pub fn add_index(&self, manifests: &[Value]) -> Value {
        self.add_json(&json!({ "schemaVersion": 2, "mediaType": INDEX, "manifests": manifests }))
    }

    /// Moves the tag, if it is in use.
    pub fn tag(&self, tag: &str, mut descriptor: Value) {
        let path = self.path().join("index.json");
        let mut index = read_json(&path);
        let entries = index["manifests"].as_array_mut().unwrap();
        entries.retain(|entry| entry["annotations"][TAG] != tag);
        descriptor["annotations"] = json!({ TAG: tag });
        entries.push(descriptor);
        fs::write(path, index.to_string()).unwrap();
    }
}

fn tagged(layout: &Path, tag: &str) -> Value {
    let index = read_json(&layout.join("index.json"));
    index["manifests"]
        .as_array()
        .unwrap()
        .iter()
        .find(|entry| entry["annotations"][TAG] == tag)
        .unwrap()
        .clone()
}

fn blob_in(layout: &Path, descriptor: &Value) -> PathBuf {
    layout.join("blobs").join(descriptor["digest"].as_str().unwrap().replace(':', "/"))
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}
