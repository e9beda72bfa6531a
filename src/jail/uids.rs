//! Host uids for sandboxes, each held by one sandbox among all Stockade processes that share `/run`.
//!
//! Holding uid N is holding a lock on byte N of one file. The kernel drops a process's locks when it
//! dies and does not pass them to its children, so nothing is ever left to clean up.

use std::fs::{DirBuilder, File};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use crate::error::{Context, Setting};
use crate::wire::{IMAGE_IDS, Ids, ImagePlan};
use crate::{Error, ErrorCode, Layer, Result};

const LOCK_FOLDER: &str = "/run/stockade";

/// One sandbox's ids on the host.
#[derive(Clone, Copy)]
pub(super) struct HostIds {
    pub init: Ids,
    /// The default user's. They differ from init's only with root inside.
    pub user: Ids,
    pub image: Option<ImageIds>,
}

/// The first ids of two ranges of [`IMAGE_IDS`].
#[derive(Clone, Copy)]
pub(super) struct ImageIds {
    /// These own the cache's files, so that no file from an image belongs to a user of the host.
    pub cache: u32,
    /// The sandbox's own, unless it fills or empties a layer: then they are the cache's.
    pub own: u32,
}

pub(super) struct HostUids {
    single: UidAllocator,
    image_range: Range<u32>,
    /// Opened for the first image, since a host in a user namespace may lack these ids.
    ranges: Option<UidAllocator>,
}

impl HostUids {
    pub fn open(uids: Range<u32>, image_range: Range<u32>) -> Result<Self> {
        Ok(Self { single: UidAllocator::open(uids, 1)?, image_range, ranges: None })
    }

    /// The allowlist has checked that the ids in `image` are below [`IMAGE_IDS`].
    pub fn allocate(&mut self, image: Option<&ImagePlan>) -> Result<HostIds> {
        let Some(image) = image else {
            let ids = self.single.allocate().map(|id| Ids { uid: id, gid: id })?;
            return Ok(HostIds { init: ids, user: ids, image: None });
        };
        let Range { start: cache, end } = self.image_range;
        let ranges = match &mut self.ranges {
            Some(ranges) => ranges,
            unopened => {
                super::identity::check_mapped(&self.image_range, Setting::ImageUidRange)?;
                unopened.insert(UidAllocator::open(cache.saturating_add(IMAGE_IDS)..end, IMAGE_IDS)?)
            }
        };
        let (own, identity) = (if image.is_root() { ranges.allocate()? } else { cache }, image.identity());
        let user = Ids { uid: own + identity.owner.uid, gid: own + identity.owner.gid };
        let init = if identity.has_root { Ids { uid: own, gid: own } } else { user };
        Ok(HostIds { init, user, image: Some(ImageIds { cache, own }) })
    }

    pub fn release(&mut self, ids: HostIds) -> nix::Result<()> {
        match ids.image.zip(self.ranges.as_mut()) {
            Some((image, ranges)) => ranges.release(image.own),
            None => self.single.release(ids.init.uid),
        }
    }
}

struct UidAllocator {
    locks: File,
    range: Range<u32>,
    /// How many ids each sandbox gets. It is known by the first.
    step: u32,
    /// Counts up, so that a uid rests as long as possible before it is used again.
    next: u32,
    /// A process never conflicts with its own locks, so it has to remember them.
    held: std::collections::HashSet<u32>,
}

impl UidAllocator {
    fn open(range: Range<u32>, step: u32) -> Result<Self> {
        let locks = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(LOCK_FOLDER)
            .and_then(|()| {
                File::options().append(true).create(true).mode(0o600).open(format!("{LOCK_FOLDER}/uids"))
            })
            .applying(Layer::Identity, "open /run/stockade/uids", "make /run/stockade writable by root")?;
        // Launchers in two containers share no lock file, so a random start makes a collision unlikely.
        let random = getrandom::u32().doing("choose the first uid")?;
        let offset = random.checked_rem(range.end.saturating_sub(range.start) / step);
        Ok(Self {
            locks,
            next: range.start + offset.unwrap_or(0) * step,
            range,
            step,
            held: Default::default(),
        })
    }

    fn allocate(&mut self) -> Result<u32> {
        for uid in (self.next..self.range.end).chain(self.range.start..self.next).step_by(self.step as usize)
        {
            if self.held.contains(&uid) {
                continue;
            }
            match self.lock(uid, libc::F_WRLCK) {
                Ok(()) => {
                    self.held.insert(uid);
                    self.next = uid + self.step;
                    return Ok(uid);
                }
                Err(Errno::EAGAIN | Errno::EACCES) => {}
                Err(cause) => return Err(Error::internal("lock a uid", cause)),
            }
        }
        let message =
            format!("every uid in {:?} is in use: stop a sandbox or widen the uid range", self.range);
        Err(Error::new(ErrorCode::OverQuota, message))
    }

    fn release(&mut self, uid: u32) -> nix::Result<()> {
        self.lock(uid, libc::F_UNLCK)?;
        self.held.remove(&uid);
        Ok(())
    }

    fn lock(&self, uid: u32, kind: libc::c_int) -> nix::Result<()> {
        let l_type = kind.try_into().map_err(|_| Errno::EINVAL)?;
        let byte =
            libc::flock { l_type, l_whence: 0, l_start: uid.into(), l_len: self.step.into(), l_pid: 0 };
        fcntl(&self.locks, FcntlArg::F_SETLK(&byte)).map(drop)
    }
}
