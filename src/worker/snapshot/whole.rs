//! The files of a snapshot or a fork: an archive of the workspace, and then one of the home folder.
//!
//! Commands are paused during a save, and none has run before a restore.

use std::fs;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::Path;

use super::budget::ArchiveBudget;
use super::footprint::Footprint;
use super::pack::pack;
use super::tree::Tree;
use super::unpack::{check, unpack};
use crate::Result;
use crate::fs::damaged;
use crate::fs::stream::{BUFFER, TransferError};
use crate::wire::files::{Capacity, SavedHome};
use crate::worker::archive::compressor;
use crate::worker::remove;

/// 8 MiB: the most memory that an archive can ask the decoder for.
const MAX_WINDOW_LOG: u32 = 23;
/// The most that may follow the end of the members.
const MAX_TAIL: u64 = 64 << 10;

pub(in crate::worker) fn save(
    stream: impl Write,
    capacity: &Capacity,
    is_on_host: bool,
    is_compressed: bool,
) -> Result<(), TransferError> {
    if !is_compressed {
        let mut archives = BufWriter::with_capacity(BUFFER, stream);
        pack_trees(&mut archives, capacity, is_on_host)?;
        return Ok(archives.flush()?);
    }
    let mut encoder = compressor(stream)?;
    pack_trees(&mut encoder, capacity, is_on_host)?;
    encoder.finish()?;
    Ok(())
}

fn pack_trees(archives: &mut impl Write, capacity: &Capacity, is_on_host: bool) -> Result<(), TransferError> {
    let (mut budget, mut footprint) = (ArchiveBudget::new(capacity.disk), Footprint::new(capacity));
    let home = capacity.has_home().then(|| Tree::home(capacity));
    let mut met_all_mounts = true;
    for tree in [Tree::workspace(capacity, is_on_host)].into_iter().chain(home) {
        met_all_mounts &= pack(archives, (&tree, &tree.open()?), &mut budget, Some(&mut footprint))?;
    }
    // A resume makes the folders that lead to each mount, also to one that has been moved.
    if is_on_host || !met_all_mounts {
        footprint.check_names()?;
    }
    Ok(())
}

pub(in crate::worker) fn restore(
    stream: impl Read,
    capacity: &Capacity,
    saved: SavedHome,
    is_compressed: bool,
) -> Result<(), TransferError> {
    if !is_compressed {
        return Ok(unpack_trees(BufReader::with_capacity(BUFFER, stream), capacity, saved)?);
    }
    let mut decoder = zstd::Decoder::new(stream)?;
    decoder.window_log_max(MAX_WINDOW_LOG)?;
    Ok(unpack_trees(BufReader::with_capacity(BUFFER, decoder), capacity, saved)?)
}

fn unpack_trees(mut archives: impl BufRead, capacity: &Capacity, saved: SavedHome) -> Result<()> {
    let (workspace, home) = (Tree::workspace(capacity, false), Tree::home(capacity));
    let mut budget = ArchiveBudget::new(capacity.disk);
    // First, because the workspace may need the room.
    if saved == SavedHome::Replace && capacity.has_home() {
        clear(&home, Path::new(""))?;
    }
    unpack(&mut archives, (&workspace, &workspace.open()?), &mut budget)?;
    match (saved != SavedHome::Absent, capacity.has_home()) {
        (true, true) => unpack(&mut archives, (&home, &home.open()?), &mut budget)?,
        (true, false) => check(&mut archives, &home, &mut budget)?,
        (false, _) => {}
    }
    // Only at its end does the decoder compare its own checksum.
    if io::copy(&mut archives.take(MAX_TAIL), &mut io::sink()).map_err(damaged)? == MAX_TAIL {
        return Err(damaged("it goes on after its last member"));
    }
    Ok(())
}

/// Empties a folder of a new sandbox, but for its mounts and the folders that lead to them.
fn clear(tree: &Tree<'_>, folder: &Path) -> Result<()> {
    for entry in fs::read_dir(tree.path.join(folder)).map_err(tree.unreadable(folder))? {
        let path = folder.join(entry.map_err(tree.unreadable(folder))?.file_name());
        match tree.mounts().filter(|at| at.starts_with(&path)).min() {
            None => remove::all(&tree.path.join(path))?,
            Some(at) if at == path => {}
            Some(_) => clear(tree, &path)?,
        }
    }
    Ok(())
}
