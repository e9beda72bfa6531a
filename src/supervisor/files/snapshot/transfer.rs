//! The host's end of a save and of a resume. To it an archive is a bounded run of bytes.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use super::contents::Contents;
use super::store::PendingArchive;
use super::trailer::{self, READ, TrailerWriter, Verified};
use crate::error::Context;
use crate::fs::over_disk_limit;
use crate::fs::stream::{BUFFER, TransferError};
use crate::supervisor::files::FileState;
use crate::supervisor::files::exchange::{LockMode, on_thread};
use crate::supervisor::images::{RootImage, WholeChanges};
use crate::wire::files::{FileCall, SavedHome};
use crate::{Error, ErrorCode, Policy, Result, Sandbox, Stage, Stockade};

const WRITE: &str = "write the snapshot";

pub(super) async fn save(sandbox: &Sandbox, pending: PendingArchive, room: u64) -> Result<PendingArchive> {
    let (contents, limit) = (Contents::of(sandbox), LengthLimit::of(sandbox.policy()));
    let writer = TrailerWriter::new(pending, &contents)?;
    let receive = move |stream| on_thread(stream, move |stream| receive(stream, writer, limit, room));
    let packed = async {
        if let Some(root) = sandbox.image() {
            sandbox.stockade().images().pin(root).await?;
            if contents.has_layer() {
                let WholeChanges { mut changes, held: _held } = Box::pin(sandbox.whole_changes(root)).await?;
                changes.request.is_compressed = true;
                return changes.read(receive).await;
            }
        }
        let call = |state: &FileState| FileCall::Pack {
            capacity: state.capacity.clone(),
            is_on_host: state.is_on_host(),
            is_compressed: true,
        };
        // Packing changes the modes of locked files for a moment, which no other call may see.
        sandbox.exchange(LockMode::WritePaused, call, receive).await
    };
    Ok(packed.await.map_err(|error| error.within("cannot save a snapshot"))?.0)
}

fn receive(
    mut stream: &UnixStream,
    mut writer: TrailerWriter<PendingArchive>,
    limit: LengthLimit,
    room: u64,
) -> Result<PendingArchive, TransferError> {
    let (mut buffer, mut length) = (vec![0; BUFFER], writer.overhead());
    loop {
        let count = match stream.read(&mut buffer) {
            Ok(0) => return Ok(writer.finish().doing(WRITE)?),
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
            count => count?,
        };
        length += count as u64;
        limit.check(length)?;
        if length > room {
            let message = format!("it is over the {room} bytes that are left");
            return Err(Error::new(ErrorCode::OverQuota, message)
                .with_hint("Delete a snapshot, or some files")
                .into());
        }
        writer.add(&buffer[..count]).doing(WRITE)?;
    }
}

/// Checks a whole archive, before anything is installed or unpacked for it.
pub(super) fn verify(archive: File, limit: LengthLimit) -> Result<Verified<File>> {
    limit.check(archive.metadata().doing(READ)?.len())?;
    trailer::verify(archive)
}

pub(super) async fn restore(sandbox: &Sandbox, body: io::Take<File>, home: SavedHome) -> Result<()> {
    if sandbox.file_state().is_on_host() {
        return Err(Error::request(
            "the policy mounts a host folder at /workspace, and a resume writes to no host folder",
        )
        .with_hint("Mount it elsewhere, or unpack the archive there with tar"));
    }
    let send = move |stream: &UnixStream| send(stream, body);
    let call = move |state: &FileState| FileCall::Unpack {
        capacity: state.capacity.clone(),
        home,
        is_compressed: true,
    };
    sandbox.exchange(LockMode::Write, call, |stream| on_thread(stream, send)).await.map(drop)
}

/// `root` with a body that is a layer on top.
pub(super) async fn restore_layer(
    stockade: &Stockade,
    on: (&Policy, &RootImage),
    (body, checksum): (io::Take<File>, [u8; 32]),
) -> Result<RootImage> {
    let send = |stream| async { Ok(on_thread(stream, |stream| send(stream, body)).await?.1) };
    stockade.images().with_saved_state(on, checksum, send).await
}

fn send(mut stream: &UnixStream, mut body: io::Take<File>) -> Result<(), TransferError> {
    let mut buffer = vec![0; BUFFER];
    while let count @ 1.. = body.read(&mut buffer).doing(READ)? {
        stream.write_all(&buffer[..count])?;
    }
    Ok(stream.shutdown(Shutdown::Write)?)
}

/// The policy's setting that bounds an archive.
#[derive(Clone, Copy)]
pub(super) enum LengthLimit {
    Disk(u64),
    ImageCache(u64),
}

impl LengthLimit {
    pub fn of(policy: &Policy) -> Self {
        match policy.has_image() && !policy.image_table().is_read_only() {
            true => Self::ImageCache(policy.image_table().cache()),
            false => Self::Disk(policy.limits_of(Stage::Run).disk.unwrap_or(u64::MAX)),
        }
    }

    fn check(self, length: u64) -> Result<()> {
        // Leaves room for a disk full of bytes that do not compress, and for the names.
        let most = |disk: u64| disk.saturating_add(disk / 2).saturating_add(1 << 20);
        match self {
            Self::Disk(disk) if length > most(disk) => Err(over_disk_limit(format!(
                "the archive is over {} bytes, the most for a disk limit of {disk}",
                most(disk)
            ))),
            Self::ImageCache(cache) if length > cache => {
                Err(Error::too_large(format!("the archive is over {cache} bytes, the image cache's limit"))
                    .with_hint("Raise image.cache in the policy"))
            }
            _ => Ok(()),
        }
    }
}
