//! Unpacked layers and the records of images, on the host. Nothing here looks inside a layer.
//!
//! ```text
//! images-1-OWNER/TENANT.KEY/files     a layer, made as TENANT.KEY.draft. Its key covers all the layers beneath it
//!                TENANT.KEY.lock      its LayerRecord
//!                TENANT.KEY.image     an ImageRecord. Its key is from the image's name
//!                TENANT.KEY.pin       the ImageRecord of a snapshot's image, which keeps no layer from going
//!                TENANT.KEY.trash     a layer or a draft, for a worker to empty
//! ```
//!
//! `OWNER` is the first of the host ids that own the files, or `own` without root.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::time::SystemTime;

use rustix::fs::OFlags;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::ImageConfig;
use crate::fs::cache::{CacheFolder, Lease, unless_absent};
use crate::wire::{LAYER_FILES, LAYER_WORK, Setup};

/// The number is the format's version. Another version has another folder.
const FOLDER: &str = "images-1";
const MAX_RECORD: u64 = 16 << 20;
/// For each tenant, since every eviction reads them all. A record counts as at least `MIN_RECORD`.
const MAX_RECORDS: u64 = 32 << 20;
const MIN_RECORD: u64 = 8 << 10;
const MAX_CACHED_LAYERS: usize = 16_384;

#[derive(Debug)]
pub(crate) struct Store {
    pub folder: CacheFolder,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ImageRecord {
    pub name: String,
    pub digest: String,
    pub config: ImageConfig,
    /// The lowest first.
    pub layers: Vec<String>,
    pub bytes: u64,
    /// It cannot be pulled again, so it is never evicted.
    pub is_built: bool,
    /// Keeps apart the groups that have no name.
    pub salt: u64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct LayerRecord {
    pub bytes: u64,
    pub parent: Option<String>,
    /// Of the uncompressed archive that it was made from.
    pub diff_id: Option<String>,
    pub setup: Option<Setup>,
    /// For a sandbox's state, when it was begun, in nanoseconds of Unix time. Such a layer stays only while it is in use.
    pub state_since: Option<u64>,
    pub step: Option<StepKey>,
}

/// Which step of a build made a layer.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct StepKey {
    /// Of the step's inputs and the layers beneath.
    pub digest: String,
    /// Higher for each time that the step was run again in spite of the cache.
    pub generation: u64,
}

/// A layer that stays in the cache while this lives.
#[derive(Debug)]
pub(crate) struct Layer {
    pub name: String,
    pub record: LayerRecord,
    lease: Lease,
}

impl Layer {
    pub fn new(name: String, lease: Lease) -> io::Result<Self> {
        Ok(Self { name, record: read_json(&lease.0)?, lease })
    }
}

impl Drop for Layer {
    fn drop(&mut self) {
        // It has been in use until now. A failure only makes it look older.
        let _ = self.lease.0.set_modified(SystemTime::now());
    }
}

impl Store {
    pub fn open(above: &Path, first_uid: Option<u32>) -> io::Result<Self> {
        let owner = first_uid.map_or("own".into(), |uid| uid.to_string());
        // Whoever can enter it can write to a layer's top folder.
        CacheFolder::open(above, &format!("{FOLDER}-{owner}"), 0o077).map(|folder| Self { folder })
    }

    /// Makes the empty folders for a missing layer, and returns their name.
    pub fn draft(&self, name: &str) -> io::Result<String> {
        let draft = format!("{name}.draft");
        self.discard(&draft)?;
        for folder in [draft.clone(), format!("{draft}/{LAYER_FILES}"), format!("{draft}/{LAYER_WORK}")] {
            fs::create_dir(self.folder.path(&folder))?;
            // A worker with other ids writes here. The folder above keeps the host's users out.
            self.folder.open_folder(&folder)?.set_permissions(Permissions::from_mode(0o777))?;
        }
        Ok(draft)
    }

    /// Puts the draft in place once it is on the disk, and shares the lease.
    pub fn publish(&self, name: String, lease: Lease, record: LayerRecord) -> io::Result<Layer> {
        lease.0.set_len(0)?;
        lease.0.write_all_at(&serde_json::to_vec(&record)?, 0)?;
        // Neither outlasts a restart of the host, and a tenant can ask for any number of both.
        if record.state_since.is_none() && record.setup.is_none() {
            rustix::fs::syncfs(&lease.0)?;
        }
        fs::rename(self.folder.path(&format!("{name}.draft")), self.folder.path(&name))?;
        lease.0.lock_shared()?;
        Ok(Layer { name, record, lease })
    }

    /// `None` if there is none. A damaged one counts as none, so that a pull replaces it.
    pub fn image(&self, key: &str) -> io::Result<Option<ImageRecord>> {
        self.read_record(&format!("{key}.image"))
    }

    pub fn pinned(&self, key: &str) -> io::Result<Option<ImageRecord>> {
        self.read_record(&format!("{key}.pin"))
    }

    pub fn pin(&self, key: &str, record: &ImageRecord) -> io::Result<()> {
        self.pinned(key)?.map_or_else(|| self.write_record(&format!("{key}.pin"), record), |_| Ok(()))
    }

    fn read_record(&self, name: &str) -> io::Result<Option<ImageRecord>> {
        match self.folder.open_file(name, OFlags::RDONLY) {
            Ok((file, _)) => Ok(read_json(&file).ok()),
            Err(cause) => unless_absent(Err(cause)).map(|()| None),
        }
    }

    /// Each with its key.
    pub fn images(&self, tenant: &str) -> io::Result<Vec<(String, ImageRecord)>> {
        self.folder.check()?;
        let mut images = Vec::new();
        for key in self.folder.names(tenant)?.iter().filter_map(|name| name.strip_suffix(".image")) {
            images.extend(self.image(key)?.map(|record| (key.to_owned(), record)));
        }
        Ok(images)
    }

    pub fn save_image(&self, key: &str, record: &ImageRecord) -> io::Result<()> {
        self.write_record(&format!("{key}.image"), record)
    }

    fn write_record(&self, name: &str, record: &ImageRecord) -> io::Result<()> {
        self.folder.check()?;
        let text = serde_json::to_vec(record)?;
        self.make_room_for_record(name, text.len() as u64)?;
        let draft = format!("{name}.{:x}.new", getrandom::u64().map_err(io::Error::other)?);
        let (file, _) = self.folder.open_file(&draft, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
        let saved = file
            .write_all_at(&text, 0)
            .and_then(|()| file.sync_all())
            .and_then(|()| fs::rename(self.folder.path(&draft), self.folder.path(name)));
        saved.inspect_err(|_| _ = fs::remove_file(self.folder.path(&draft)))
    }

    /// Forgets the images that were pulled longest ago. Their layers stay, so pulling one again is quick.
    fn make_room_for_record(&self, name: &str, bytes: u64) -> io::Result<()> {
        let mut records = Vec::new();
        for other in self.folder.names(name.split('.').next().unwrap_or_default())? {
            if other != name
                && [".image", ".pin", ".new"].iter().any(|end| other.ends_with(end))
                && let Ok(found) = self.folder.path(&other).symlink_metadata()
            {
                records.push((found.modified()?, found.len().max(MIN_RECORD), other));
            }
        }
        records.sort();
        let mut total = records.iter().fold(bytes, |total, (_, bytes, _)| total.saturating_add(*bytes));
        for (_, bytes, other) in records {
            if total > MAX_RECORDS && self.read_record(&other)?.is_none_or(|record| !record.is_built) {
                unless_absent(fs::remove_file(self.folder.path(&other)))?;
                total -= bytes;
            }
        }
        if total > MAX_RECORDS {
            Err(io::Error::other("it has too many built images: remove some"))
        } else {
            Ok(())
        }
    }

    /// Forgets an image, and discards the layers that only it had, with all that was made on top of them. One that is
    /// in use stays until it is evicted.
    pub fn remove_image(&self, tenant: &str, key: &str, record: &ImageRecord) -> io::Result<()> {
        unless_absent(fs::remove_file(self.folder.path(&format!("{key}.image"))))?;
        let shared = HashSet::<String>::from_iter(
            self.images(tenant)?.into_iter().flat_map(|(_, image)| image.layers),
        );
        let mut unused = Vec::from_iter(record.layers.iter().filter(|name| !shared.contains(*name)).cloned());
        let mut layers = self.layers(tenant)?;
        while let Some(name) = unused.pop() {
            let children = layers.extract_if(.., |(.., layer)| layer.parent.as_ref() == Some(&name));
            unused.extend(children.map(|(_, child, _)| child).filter(|child| !shared.contains(child)));
            self.discard_unless_used(&name, |_| true)?;
        }
        Ok(())
    }

    /// Discards what failed pulls left, and the tenant's least recently used layers until the rest fit in `limit`.
    /// Those in use stay, and those of built images. Returns the bytes that are left.
    pub fn evict(&self, tenant: &str, salt: u64, limit: u64) -> io::Result<u64> {
        let images = self.images(tenant)?;
        // A group with no name is gone with its handle, and nobody could remove what it built.
        let is_kept = |image: &ImageRecord| image.is_built && [0, salt].contains(&image.salt);
        let built = images.iter().filter(|(_, image)| is_kept(image));
        let built = HashSet::<&String>::from_iter(built.flat_map(|(_, image)| &image.layers));
        let mut layers = self.layers(tenant)?;
        layers.sort_by_key(|(used, ..)| *used);
        let mut total = layers.iter().fold(0, |total: u64, (.., layer)| total.saturating_add(layer.bytes));
        let mut count = layers.len();
        for (_, name, layer) in layers {
            let is_spare = (total > limit || count > MAX_CACHED_LAYERS) && !built.contains(&name)
                || layer.state_since.is_some()
                || !self.folder.path(&name).exists();
            if is_spare && self.discard_unless_used(&name, is_kept)? {
                (total, count) = (total.saturating_sub(layer.bytes), count - 1);
            }
        }
        for (key, image) in &images {
            if !self.is_whole(image) && self.image(key)?.as_ref() == Some(image) {
                unless_absent(fs::remove_file(self.folder.path(&format!("{key}.image"))))?;
            }
        }
        for name in self.folder.names(tenant)?.iter().filter(|name| name.ends_with(".pin")) {
            if self.read_record(name)?.is_none_or(|image| !self.is_whole(&image)) {
                unless_absent(fs::remove_file(self.folder.path(name)))?;
            }
        }
        Ok(total)
    }

    pub fn is_whole(&self, image: &ImageRecord) -> bool {
        image.layers.iter().all(|layer| self.folder.path(layer).exists())
    }

    /// The names of what has been discarded.
    pub fn trash(&self, tenant: &str) -> io::Result<Vec<String>> {
        Ok(self.folder.names(tenant)?.into_iter().filter(|name| name.ends_with(".trash")).collect())
    }

    /// The steps of builds that have a layer.
    pub fn steps(&self, tenant: &str) -> io::Result<Vec<StepKey>> {
        self.folder.check()?;
        Ok(self.layers(tenant)?.into_iter().filter_map(|(.., layer)| layer.step).collect())
    }

    /// Each with the time of its last use. One that is still being made has an empty record.
    fn layers(&self, tenant: &str) -> io::Result<Vec<(SystemTime, String, LayerRecord)>> {
        let mut layers = Vec::new();
        for file in self.folder.names(tenant)? {
            let Some(name) = file.strip_suffix(".lock") else { continue };
            let Ok((lock, found)) = self.folder.open_file(&file, OFlags::RDONLY) else { continue };
            layers.push((found.modified()?, name.to_owned(), read_json(&lock).unwrap_or_default()));
        }
        Ok(layers)
    }

    /// It stays too if an image for which `keeps` holds has it.
    fn discard_unless_used(&self, name: &str, keeps: impl Fn(&ImageRecord) -> bool) -> io::Result<bool> {
        let Some(_lease) = self.folder.lock(name, File::try_lock)? else { return Ok(false) };
        // Read again under the lock, since a build or a pull may have finished on this layer meanwhile.
        let images = self.images(name.split('.').next().unwrap_or_default())?;
        let has_it = |(_, image): &(_, ImageRecord)| keeps(image) && image.layers.iter().any(|it| it == name);
        if self.folder.path(name).exists() && images.iter().any(has_it) {
            return Ok(false);
        }
        self.discard(name)?;
        self.discard(&format!("{name}.draft"))?;
        fs::remove_file(self.folder.path(&format!("{name}.lock"))).map(|()| true)
    }

    /// Renames it, so that a crash leaves no layer with files missing.
    fn discard(&self, name: &str) -> io::Result<()> {
        let trash = format!(
            "{}.{:x}.trash",
            name.split('.').next().unwrap_or_default(),
            getrandom::u64().map_err(io::Error::other)?
        );
        unless_absent(fs::rename(self.folder.path(name), self.folder.path(&trash)))
    }
}

fn read_json<T: DeserializeOwned>(file: &File) -> io::Result<T> {
    Ok(serde_json::from_str(&io::read_to_string(file.take(MAX_RECORD))?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenants_records_are_bounded_and_built_ones_stay() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), None).unwrap();
        let record = |is_built| {
            let (name, config) = ("n".repeat(7 << 20), ImageConfig::default());
            ImageRecord {
                name,
                digest: String::new(),
                config,
                layers: Vec::new(),
                bytes: 0,
                is_built,
                salt: 0,
            }
        };
        for (key, is_built) in
            [("b.0", false), ("a.0", true), ("a.1", false), ("a.2", true), ("a.3", true), ("a.4", true)]
        {
            store.save_image(key, &record(is_built)).unwrap();
        }
        assert!(store.save_image("a.5", &record(false)).is_err());
        let kept = ["b.0", "a.0", "a.1", "a.4", "a.5"]
            .map(|key| store.folder.path(&format!("{key}.image")).exists());
        assert_eq!(kept, [true, true, false, true, false]);
    }

    #[test]
    fn a_layer_stays_if_an_image_came_to_have_it_before_its_lock_was_taken() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), None).unwrap();
        store.folder.check().unwrap();
        fs::create_dir(store.folder.path("a.layer")).unwrap();
        store
            .save_image("a.new", &ImageRecord { layers: vec!["a.layer".into()], ..Default::default() })
            .unwrap();
        assert!(!store.discard_unless_used("a.layer", |_| true).unwrap());
        assert!(store.discard_unless_used("a.layer", |image| image.is_built).unwrap());
    }

    #[test]
    fn a_cache_that_other_users_can_enter_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), None).unwrap();
        store.folder.check().unwrap();
        fs::set_permissions(&store.folder.real, Permissions::from_mode(0o711)).unwrap();
        assert!(store.folder.claim("a.0").is_err());
    }
}
