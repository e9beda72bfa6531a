//! The worker: all of Stockade's code that runs inside a sandbox, behind every layer.
//!
//! Init serves the launcher from here, once it has no privilege. Any other confined process execs the guest,
//! is the proxy, or serves one file call with the guest's identity and view. So
//! no host code walks or unpacks a tree that a guest has written. `supervisor/files/` is the other end of a
//! file call, and trusts nothing that a worker sends.

mod archive;
mod command;
mod create;
mod describe;
mod exec;
mod export;
mod fingerprint;
mod init;
mod inspect;
pub(crate) mod layer;
pub(crate) mod patch;
pub(crate) mod proxy;
mod remove;
mod review;
mod setup_layer;
mod snapshot;
mod sockets;
mod toolchains;
mod unzip;
mod upload;
mod users;
mod watch;

use std::io::{BufReader, BufWriter, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::fs::OFlags;

pub(crate) use self::command::CommandSetup;
use self::fingerprint::fingerprint;
pub(crate) use self::init::{InitSetup, RawCalls};
use crate::error::{Context, Hint, Setting};
use crate::fs::open::PathResolver;
use crate::fs::stream::{BUFFER, TransferError, send_bytes, send_exactly, send_reply};
use crate::fs::{MAX_ENTRIES, MAX_READ, too_many};
use crate::wire::files::{EntryKind, FileCall, FileId, FileRequest, read_frame};
use crate::wire::{Channel, FromCommand, Received, Role};
use crate::{Error, Result};

/// Runs in a child of init, once every layer applies to it. `pipes` are a guest's ends of its streams.
fn serve(role: Role, job: &Channel, pipes: Vec<OwnedFd>) -> Result<(), FromCommand> {
    match role {
        Role::Guest => exec::exec(job, pipes).map(|never| match never {}),
        Role::Worker => serve_file_call(job).map_err(FromCommand::Failed),
        Role::Proxy => proxy::run(job).map_err(FromCommand::Failed),
    }
}

fn serve_file_call(job: &Channel) -> Result<()> {
    let received = job.receive().doing("read the file call")?;
    let Some((FileRequest { call, workspace, user }, Some(stream))) =
        received.map(|Received { message, mut fds }| (message, fds.pop()))
    else {
        return Err(Error::internal("read the file call", "it is incomplete"));
    };
    if let Some(user) = user {
        users::switch_to(&user.look_up()?)?;
    }
    let (stream, workspace) = (UnixStream::from(stream), Path::new(&workspace));
    let root =
        |path: &Path| PathResolver::GUEST.listing(path).map_err(|cause| Error::file("open", path, cause));
    let outcome = match call {
        FileCall::Seed { protected } => seed(&stream, &protected),
        FileCall::Read { path } => read(&stream, Path::new(&path)),
        FileCall::Open { path } => open(&stream, Path::new(&path)),
        FileCall::Create { path } => upload::receive(&stream, Path::new(&path)),
        FileCall::Stat { path } => inspect::stat(&stream, Path::new(&path)),
        FileCall::List { path } => inspect::list(BufWriter::new(&stream), Path::new(&path)),
        FileCall::Describe { path, depth } => describe::serve(BufWriter::new(&stream), path.as_ref(), depth),
        FileCall::Watch { path, is_recursive } => watch::serve(&stream, path.as_ref(), is_recursive),
        FileCall::Rename { from, to } => Ok(create::rename(from.as_ref(), to.as_ref())?),
        FileCall::MakeFolder { path } => Ok(create::new_folder(Path::new(&path))?),
        FileCall::Remove { path } => Ok(remove::one(Path::new(&path))?),
        FileCall::RemoveAll { path } => Ok(remove::all(Path::new(&path))?),
        FileCall::Patch { length } => patch::serve(&stream, workspace, length),
        FileCall::Export { seeded, since, limit } => {
            export::send(&stream, &[(workspace, Path::new(""))], seeded, since, limit)
        }
        FileCall::ExportProducts { folders, seeded, limit } => {
            let roots = Vec::from_iter(folders.iter().map(|folder| (Path::new(folder), Path::new(folder))));
            export::send(&stream, &roots, seeded, None, limit)
        }
        FileCall::Pack { capacity, is_on_host, is_compressed } => {
            snapshot::save(&stream, &capacity, is_on_host, is_compressed)
        }
        FileCall::Unpack { capacity, home, is_compressed } => {
            snapshot::restore(&stream, &capacity, home, is_compressed)
        }
        FileCall::ReadArchive { path, limit } => snapshot::send_folder(&stream, Path::new(&path), limit),
        FileCall::WriteArchive { path, limit } => snapshot::receive_folder(&stream, Path::new(&path), limit),
        FileCall::Unzip { path, length, limit } => unzip::serve(&stream, Path::new(&path), length, limit),
        FileCall::FindToolchains => toolchains::find(&stream),
        FileCall::Review(call) => review::serve(call, stream),
        FileCall::Sockets => sockets::send(stream),
        FileCall::ApplyLayer(rules) => {
            send_reply(&mut &stream, &layer::apply(&root(workspace)?, &stream, &rules)?)
        }
        FileCall::WriteLayer(request) => {
            layer::send_changes(&stream, &root(request.root.as_ref())?, &request)
        }
        FileCall::ListPristine { root: path } => {
            layer::answer_listings(&stream, &root(path.as_ref())?);
            Ok(())
        }
        FileCall::CopyOut { patterns, max_bytes } => {
            layer::copy_out(root(workspace)?, &stream, &patterns, max_bytes)
        }
        FileCall::CopyIn(target, rules) => {
            send_reply(&mut &stream, &layer::copy_in(&root(workspace)?, &stream, &target, &rules)?)
        }
        FileCall::SetUpImage(request) => {
            send_reply(&mut &stream, &setup_layer::add(&root(workspace)?, &request)?)
        }
    };
    Ok(outcome?)
}

fn seed(mut stream: &UnixStream, protected: &[FileId]) -> Result<(), TransferError> {
    let mut entries = BufReader::with_capacity(BUFFER, stream);
    let (mut fingerprints, mut count) = (Vec::new(), 0);
    while let Some(entry) = read_frame(&mut entries)? {
        count += 1;
        if count > MAX_ENTRIES {
            return Err(too_many().into());
        }
        let path = Path::new(&entry.path);
        match entry.kind {
            EntryKind::File { size, executable } => {
                fingerprints
                    .push(fingerprint(path, &create::file(path, size, executable, &mut entries, protected)?));
            }
            EntryKind::Folder => drop(create::folder(path)?),
            EntryKind::Link(target) => create::link(path, &target)?,
        }
    }
    send_reply(&mut stream, &fingerprints)
}

fn read(mut stream: &UnixStream, path: &Path) -> Result<(), TransferError> {
    let opened = PathResolver::GUEST.regular(path, OFlags::RDONLY);
    let (file, metadata) = opened.map_err(|cause| Error::file("read", path, cause))?;
    // The second test is for a file that grows meanwhile.
    if metadata.len() > MAX_READ || send_bytes(&mut stream, path, file, MAX_READ + 1)? > MAX_READ {
        let limit = MAX_READ >> 20;
        let message = format!("cannot read {path:?}: it is over {limit} MiB");
        return Err(Error::too_large(message)
            .with_remedies(Hint::using("Read it in parts", Setting::OpenFile))
            .into());
    }
    Ok(())
}

fn open(mut stream: &UnixStream, path: &Path) -> Result<(), TransferError> {
    let opened = PathResolver::GUEST.regular(path, OFlags::RDONLY);
    let (file, metadata) = opened.map_err(|cause| Error::file("read", path, cause))?;
    stream
        .write_all([metadata.len(), metadata.dev(), metadata.ino()].map(u64::to_le_bytes).as_flattened())?;
    send_exactly(&mut stream, path, file, metadata.len())
}
