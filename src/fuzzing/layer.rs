//! The worker's reader of an image's layers.

use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, MetadataExt, symlink};
use std::path::Path;

use super::is_printable;
use crate::fs::temp_file::hidden_name;
use crate::wire::layer::LayerRules;
use crate::worker::layer::apply;

const RULES: LayerRules = LayerRules {
    max_bytes: 1 << 20,
    max_entries: 100,
    keeps_owners: false,
    keeps_modes: false,
    keeps_set_id: false,
};

/// Whether or not a layer is accepted, it changes nothing beside the root, and makes no device or set-id file.
///
/// It is applied as it is, and with its headers' checksums put right so that mutations get past them.
pub fn layer(bytes: &[u8]) -> bool {
    let mut mended = bytes.to_vec();
    for block in mended.as_chunks_mut::<512>().0.iter_mut().filter(|block| block[257..].starts_with(b"ustar"))
    {
        let mut header = tar::Header::from_byte_slice(block).clone();
        header.set_cksum();
        *block = *header.as_bytes();
    }
    (mended != bytes && apply_beside_canary(&mended)) | apply_beside_canary(bytes)
}

fn apply_beside_canary(bytes: &[u8]) -> bool {
    let scratch = std::env::temp_dir().join(hidden_name().expect("a name is made"));
    let (root, outside) = (scratch.join("root"), scratch.join("outside"));
    let set_up = || {
        [&scratch, &root, &outside].into_iter().try_for_each(fs::create_dir)?;
        fs::write(outside.join("canary"), "canary")?;
        symlink("../outside", root.join("up"))?;
        symlink(&outside, root.join("absolute"))?;
        File::open(&root)
    };
    let applied = apply(&set_up().expect("the temporary folder is writable"), bytes, &RULES);
    let count = |folder| fs::read_dir(folder).expect("the folder is there").count();
    assert_eq!((count(&scratch), count(&outside)), (2, 1));
    let canary = fs::symlink_metadata(outside.join("canary")).expect("the canary is there");
    assert_eq!((canary.len(), canary.nlink()), (6, 1));
    check_tree(&root);
    fs::remove_dir_all(&scratch).expect("the owner has all rights on each folder");
    applied.map_or_else(|fault| is_printable(&fault.into()), |applied| applied.bytes <= RULES.max_bytes)
}

fn check_tree(folder: &Path) {
    for entry in fs::read_dir(folder).expect("the owner may list a folder").flatten() {
        let found = entry.metadata().expect("the owner may search a folder");
        let kind = found.file_type();
        assert!(found.mode() & 0o6000 == 0 && !kind.is_char_device() && !kind.is_block_device());
        if kind.is_dir() {
            check_tree(&entry.path());
        }
    }
}
