//! The operator's choices, which hold for every sandbox.

use std::ops::Range;
use std::path::{Path, PathBuf};

use super::{Pool, Stockade};
use crate::language::Languages;
use crate::wire::{IMAGE_IDS, LauncherOptions};
use crate::{Error, Language, Layer, Result};

/// Above the ranges that distributions give to users, containers and systemd.
const UIDS: Range<u32> = 0x7001_0000..0x7002_0000;
/// The rest of that gap, which is enough for about 4,000 sandboxes of images.
const IMAGE_UIDS: Range<u32> = UIDS.end..0x7ffe_0000;

/// Options for a [`Stockade`], from [`Stockade::builder`].
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Builder {
    pub(super) waived: Vec<Layer>,
    pub(super) cgroup_parent: Option<PathBuf>,
    may_move_process: bool,
    uids: Option<Range<u32>>,
    pub(super) helper: Option<PathBuf>,
    pub(super) languages: Vec<PathBuf>,
    pub(super) package_cache: Option<PathBuf>,
    pub(super) image_cache: Option<PathBuf>,
    pub(super) change_store: Option<PathBuf>,
    image_uids: Option<Range<u32>>,
    pub(super) pool: Option<Pool>,
}

impl Builder {
    /// Waives [`Layer::Cgroup`] or [`Layer::Landlock`], which every result then says.
    ///
    /// Without cgroups, memory and the CPU rate are not limited.
    pub fn without(mut self, layer: Layer) -> Self {
        self.waived.push(layer);
        self
    }

    /// Makes cgroups beneath this one, given as a folder or as `/proc/self/cgroup` spells it.
    pub fn cgroup_parent(mut self, path: impl AsRef<Path>) -> Self {
        self.cgroup_parent = Some(path.as_ref().into());
        self
    }

    /// On cgroup v2, lets Stockade move this process into a leaf of its own cgroup, if it is alone
    /// there. That suits a program that is the only process of a container or a delegated service.
    pub fn may_move_process(mut self, may: bool) -> Self {
        self.may_move_process = may;
        self
    }

    /// Under root, the host uids and gids for sandboxes. Nothing else on the host may use them.
    pub fn uid_range(mut self, uids: Range<u32>) -> Self {
        self.uids = Some(uids);
        self
    }

    /// Starts the launcher from this `stockade` command of the same version, not from this program.
    /// A shared library or a setuid program needs it.
    pub fn helper(mut self, path: impl AsRef<Path>) -> Self {
        self.helper = Some(path.as_ref().into());
        self
    }

    /// Adds or replaces languages, from a TOML file.
    pub fn languages(mut self, file: impl AsRef<Path>) -> Self {
        self.languages.push(file.as_ref().into());
        self
    }

    /// Keeps installed packages beneath this folder, and not beneath `stockade` in `$XDG_CACHE_HOME` or
    /// `~/.cache`. A launcher that is [restricted](Stockade::restrict_to) has no packages without this.
    pub fn package_cache(mut self, folder: impl AsRef<Path>) -> Self {
        self.package_cache = Some(folder.as_ref().into());
        self
    }

    /// Keeps images beneath this folder, and not beneath `stockade` in `$XDG_CACHE_HOME` or `~/.cache`. A launcher that
    /// is [restricted](Stockade::restrict_to) has no images without this, and with it each policy can have any image.
    pub fn image_cache(mut self, folder: impl AsRef<Path>) -> Self {
        self.image_cache = Some(folder.as_ref().into());
        self
    }

    /// Keeps [held-back changes](crate::ChangeStore) beneath this folder, and not beneath `stockade-review` in
    /// `$XDG_STATE_HOME` or `~/.local/state`.
    pub fn change_store(mut self, folder: impl AsRef<Path>) -> Self {
        self.change_store = Some(folder.as_ref().into());
        self
    }

    /// Under root, the host uids and gids for images. The first 65,536 own the cache's files, and each sandbox of an
    /// image gets as many of the rest. Nothing else on the host may use them.
    pub fn image_uid_range(mut self, uids: Range<u32>) -> Self {
        self.image_uids = Some(uids);
        self
    }

    /// Keeps single-use sandboxes built ahead for [`Stockade::run`] and [`Stockade::sandbox_for`]. It has no
    /// effect without cgroups.
    pub fn pool(mut self, pool: Pool) -> Self {
        self.pool = Some(pool);
        self
    }

    /// The languages that [`Stockade::languages`] would give. It starts nothing, so it also works on a
    /// host that lacks a layer.
    pub fn defined_languages(&self) -> Result<Vec<Language>> {
        Ok(Languages::new(&self.languages)?.all().to_vec())
    }

    /// Starts the launcher.
    pub async fn build(self) -> Result<Stockade> {
        Stockade::start(self).await
    }

    /// By default they are clear of the other sandboxes' uids, wherever those are.
    pub(super) fn image_uids(&self) -> Range<u32> {
        let clear_of = |taken: Range<u32>| {
            let parts = [
                IMAGE_UIDS.start..taken.start.min(IMAGE_UIDS.end),
                taken.end.max(IMAGE_UIDS.start)..IMAGE_UIDS.end,
            ];
            parts.into_iter().max_by_key(ExactSizeIterator::len).unwrap_or_default()
        };
        let Range { start, end } =
            self.image_uids.clone().unwrap_or_else(|| clear_of(self.uids.clone().unwrap_or(UIDS)));
        start..start + end.saturating_sub(start) / IMAGE_IDS * IMAGE_IDS
    }

    pub(super) fn options(&self) -> Result<LauncherOptions> {
        if let Some(layer) =
            self.waived.iter().find(|layer| !matches!(layer, Layer::Cgroup | Layer::Landlock))
        {
            return Err(Error::request(format!(
                "the {layer} layer cannot be waived: only cgroup and landlock can"
            )));
        }
        let uids = self.uids.clone().unwrap_or(UIDS);
        // 65534 is "nobody", and stands for every id that a namespace does not map.
        if uids.is_empty() || uids.start < 1000 || uids.contains(&65534) {
            return Err(Error::request(format!(
                "the uids {uids:?} will not do: give unused ones from 1000 up, without 65534"
            )));
        }
        let image_uids = self.image_uids();
        let overlaps = image_uids.start < uids.end && uids.start < image_uids.end;
        if self.image_uids.is_some()
            && (image_uids.len() < 2 * IMAGE_IDS as usize || image_uids.start < IMAGE_IDS || overlaps)
        {
            return Err(Error::request(format!(
                "the uids {image_uids:?} will not do for images: give at least 131072 unused ones from 65536 up, apart from {uids:?}"
            )));
        }
        if self.cgroup_parent.as_ref().is_some_and(|path| path.as_os_str().len() > 4096) {
            return Err(Error::too_large("the cgroup parent's path is over the limit of 4096 bytes"));
        }
        Ok(LauncherOptions {
            cgroup: !self.waived.contains(&Layer::Cgroup),
            landlock: !self.waived.contains(&Layer::Landlock),
            cgroup_parent: self.cgroup_parent.clone().map(Into::into),
            may_move_supervisor: self.may_move_process,
            uids,
            image_uids,
        })
    }
}
