//! The host's end of a save and of a resume. To it an archive is a bounded run of bytes.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use super::contents::Contents;
use super::store::PendingArchive;
use super::trailer::{self, READ, TrailerWriter};
use crate::error::Context;
use crate::fs::over_disk_limit;
use crate::fs::stream::{BUFFER, TransferError};
use crate::supervisor::files::FileState;
use crate::supervisor::files::exchange::{LockMode, on_thread};
use crate::wire::files::{FileCall, SavedHome};
use crate::{Error, ErrorCode, Result, Sandbox};

const WRITE: &str = "write the snapshot";

pub(super) async fn save(sandbox: &Sandbox, pending: PendingArchive, room: u64) -> Result<PendingArchive> {
    let disk = sandbox.disk();
    let call = |state: &FileState| FileCall::Pack {
        capacity: state.capacity.clone(),
        is_on_host: state.is_on_host(),
        is_compressed: true,
    };
    let writer = TrailerWriter::new(pending, &Contents::of(sandbox))?;
    let receive = move |stream: &UnixStream| receive(stream, writer, disk, room);
    // Packing changes the modes of locked files for a moment, which no other call may see.
    let packed = sandbox.exchange(LockMode::WritePaused, call, |stream| on_thread(stream, receive)).await;
    Ok(packed.map_err(|error| error.within("cannot save a snapshot"))?.0)
}

fn receive(
    mut stream: &UnixStream,
    mut writer: TrailerWriter<PendingArchive>,
    disk: u64,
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
        check_length(length, disk)?;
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
pub(super) fn verify(archive: File, disk: u64) -> Result<(io::Take<File>, Contents)> {
    check_length(archive.metadata().doing(READ)?.len(), disk)?;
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

fn send(mut stream: &UnixStream, mut body: io::Take<File>) -> Result<(), TransferError> {
    let mut buffer = vec![0; BUFFER];
    while let count @ 1.. = body.read(&mut buffer).doing(READ)? {
        stream.write_all(&buffer[..count])?;
    }
    Ok(stream.shutdown(Shutdown::Write)?)
}

/// Leaves room for a disk full of bytes that do not compress, and for the names.
fn check_length(length: u64, disk: u64) -> Result<()> {
    let most = disk.saturating_add(disk / 2).saturating_add(1 << 20);
    if length > most {
        return Err(over_disk_limit(format!(
            "the archive is over {most} bytes, the most for a disk limit of {disk}"
        )));
    }
    Ok(())
}
