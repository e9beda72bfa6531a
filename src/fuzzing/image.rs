//! Images' names, manifests and configurations.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::is_printable;
use crate::Policy;
use crate::fs::temp_file::hidden_name;
use crate::image::{Reference, RegistryAccess, Source};

/// A name that is accepted has one spelling, and a registry's needs no escaping in a URL.
pub fn reference(bytes: &[u8]) -> bool {
    let reference = match Reference::parse(&String::from_utf8_lossy(bytes)) {
        Ok(reference) => reference,
        Err(error) => return is_printable(&error),
    };
    let shown = reference.to_string();
    assert_eq!(Reference::parse(&shown).ok().as_ref(), Some(&reference));
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-/:@[]".contains(&byte);
    if let Reference::Registry(name) = &reference {
        assert!(shown.bytes().all(is_plain), "{shown}");
        assert!(!name.registry.contains("..") && !name.repository.contains(".."), "{shown}");
        // A tag may hold two dots in a row. It must be one segment of a URL, and neither `.` nor `..`.
        assert!(!name.tag_or_digest.starts_with('.') && !name.tag_or_digest.contains('/'), "{shown}");
    }
    true
}

/// The bytes are a manifest, in which `$` stands for the configuration's descriptor, a `|`, and the configuration.
/// An image that is accepted has digests that are safe in a path, and no NUL byte.
pub fn manifest(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let (manifest, config) = text.split_once('|').unwrap_or((&text, ""));
    let layout = std::env::temp_dir().join(hidden_name().expect("a name is made"));
    fs::create_dir_all(layout.join("blobs/sha256")).expect("the temporary folder is writable");
    let manifest = manifest.replace('$', &add(&layout, "config", config).to_string());
    let index = json!({ "manifests": [add(&layout, "manifest", &manifest)] });
    fs::write(layout.join("index.json"), index.to_string()).expect("the layout is writable");

    let reference = Reference::Layout { folder: layout.clone(), tag: None };
    let access = RegistryAccess {
        policy: Policy::default(),
        uses_docker_credentials: false,
        credentials: Vec::new(),
        is_name_trusted: false,
    };
    let runtime = tokio::runtime::Builder::new_current_thread().build().expect("a runtime starts");
    let opened = runtime.block_on(Source::open(&reference, &access));
    fs::remove_dir_all(&layout).expect("the layout is writable");
    opened.map_or_else(
        |error| is_printable(&error),
        |source| {
            for digest in source.layers.iter().flat_map(|layer| [&layer.digest, &layer.diff_id]) {
                assert!(
                    digest
                        .strip_prefix("sha256:")
                        .and_then(|digits| hex::decode(digits).ok())
                        .is_some_and(|hash| hash.len() == 32)
                );
            }
            assert!(source.config.env.iter().all(|(name, value)| !name.is_empty()
                && !name.contains(['=', '\0'])
                && !value.contains('\0')));
            true
        },
    )
}

fn add(layout: &Path, kind: &str, text: &str) -> Value {
    let hex = hex::encode(Sha256::digest(text));
    fs::write(layout.join("blobs/sha256").join(&hex), text).expect("the layout is writable");
    json!({ "mediaType": format!("application/vnd.oci.image.{kind}.v1+json"), "digest": format!("sha256:{hex}"), "size": text.len() })
}
