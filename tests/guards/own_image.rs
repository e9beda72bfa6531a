//! The image of a snippet that brings a layer of its own, which goes on top of busybox.

use std::collections::BTreeMap;

use serde::Deserialize;
use tar::{EntryType, Header};

use crate::images::{Image, Layer, Layout};
use crate::snippet::Snippet;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    path: String,
    #[serde(default)]
    kind: Kind,
    /// A link's target or a file's content. It may name a place, such as `$OUTSIDE`.
    #[serde(default)]
    text: String,
    /// Pads a file to this many mebibytes.
    #[serde(default)]
    mib: usize,
    mode: Option<u32>,
    #[serde(default)]
    owner: u64,
    /// Extended attributes.
    #[serde(default)]
    attributes: BTreeMap<String, String>,
}

#[derive(Default, Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    #[default]
    File,
    Folder,
    Link,
    HardLink,
    Fifo,
    /// With the numbers of `/dev/zero`, which is harmless to open.
    Device,
    /// Device 0:0, which an overlay takes for a removed name.
    Whiteout,
}

/// `None` if the snippet has no layer.
pub fn build(snippet: &Snippet, expand: impl Fn(&str) -> String) -> Option<Layout> {
    let mut archive = tar::Builder::new(Vec::new());
    for entry in snippet.layer.as_ref()? {
        entry.append_to(&mut archive, &expand(&entry.text));
    }
    let image = Image::from_busybox().unwrap().layer(Layer::from_tar(archive.into_inner().unwrap()));
    Some(snippet.config.iter().fold(image, |image, (key, value)| image.config(key, expand(value))).build())
}

impl Entry {
    fn append_to(&self, archive: &mut tar::Builder<Vec<u8>>, text: &str) {
        let names = Vec::from_iter(self.attributes.keys().map(|name| format!("SCHILY.xattr.{name}")));
        let values = self.attributes.values().map(String::as_bytes);
        archive.append_pax_extensions(names.iter().map(String::as_str).zip(values)).unwrap();

        let (kind, (major, minor)) = match self.kind {
            Kind::File => (EntryType::Regular, (0, 0)),
            Kind::Folder => (EntryType::Directory, (0, 0)),
            Kind::Link => (EntryType::Symlink, (0, 0)),
            Kind::HardLink => (EntryType::Link, (0, 0)),
            Kind::Fifo => (EntryType::Fifo, (0, 0)),
            Kind::Device => (EntryType::Char, (1, 5)),
            Kind::Whiteout => (EntryType::Char, (0, 0)),
        };
        let mut content = if kind.is_file() { text.as_bytes().to_vec() } else { Vec::new() };
        content.resize(content.len().max(self.mib << 20), b'.');
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(self.mode.unwrap_or(0o755));
        header.set_uid(self.owner);
        header.set_gid(self.owner);
        header.set_size(content.len() as u64);
        header.set_device_major(major).and(header.set_device_minor(minor)).unwrap();
        match self.kind {
            Kind::Link | Kind::HardLink => archive.append_link(&mut header, &self.path, text).unwrap(),
            _ => archive.append_data(&mut header, &self.path, &content[..]).unwrap(),
        }
    }
}
