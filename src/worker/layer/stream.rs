//! A layer's bytes: decompressed, hashed and counted, up to its last member and then to its end.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Cursor, ErrorKind, Read};

use flate2::bufread::MultiGzDecoder;
use sha2::{Digest, Sha256};

use super::budget::too_long;
use crate::fs::damaged;
use crate::fs::stream::{BUFFER, TransferError};
use crate::worker::archive::{BLOCK, Budget, Member};
use crate::{Error, Result};

/// 128 MiB: the most memory that a layer can ask the decoder for. `zstd --long` and `--ultra` need that.
const MAX_WINDOW_LOG: u32 = 27;

/// Why reading stopped, if the layer is not damaged. Decoders and the tar reader pass on only an error's text.
pub(super) type Fault = Cell<Option<TransferError>>;

pub(super) struct LayerStream<'a> {
    pub archive: BufReader<Hashed<Capped<'a, Box<dyn Read + 'a>>>>,
}

impl<'a> LayerStream<'a> {
    pub fn new(layer: impl Read + 'a, max_bytes: u64, fault: &'a Fault) -> Result<Self> {
        // The cap on the compressed bytes ends a run of frames that hold nothing.
        let source = Capped { inner: Source { inner: layer, fault }, count: 0, max_bytes, fault };
        let plain = Capped { inner: decompress(source)?, count: 0, max_bytes, fault };
        Ok(Self { archive: BufReader::with_capacity(BUFFER, Hashed { inner: plain, hash: Sha256::new() }) })
    }

    /// Some tools end a layer without the two blocks of zeros, or within them.
    pub fn next_member(&mut self, budget: &mut impl Budget) -> Result<Option<Member>> {
        let mut start = read_up_to(&mut self.archive, BLOCK)?;
        if start.iter().all(|byte| *byte == 0) {
            start.extend(read_up_to(&mut self.archive, BLOCK)?);
        }
        if start.iter().all(|byte| *byte == 0) {
            return Ok(None);
        }
        Member::read(&mut start.as_slice().chain(&mut self.archive), budget)
    }

    /// Reads the rest, at whose end a decoder compares its checksum, and returns the DiffID.
    pub fn finish(mut self) -> Result<String> {
        while let length @ 1.. = self.archive.fill_buf().map_err(damaged)?.len() {
            self.archive.consume(length);
        }
        Ok(format!("sha256:{}", hex::encode(self.archive.into_inner().hash.finalize())))
    }
}

fn decompress<'a>(mut layer: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let start = read_up_to(&mut layer, 10)?;
    let layer = BufReader::with_capacity(BUFFER, Cursor::new(start.clone()).chain(layer));
    let unsupported = |format| {
        Error::request(format!("it is compressed with {format}, which is not supported"))
            .with_hint("Compress it with gzip or zstd")
    };
    Ok(match start[..] {
        [0x1f, 0x8b, 8, ..] => Box::new(Decoder(MultiGzDecoder::new(layer))),
        // The second is a skippable frame.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut decoder = zstd::Decoder::with_buffer(layer).map_err(damaged)?;
            decoder.window_log_max(MAX_WINDOW_LOG).map_err(damaged)?;
            Box::new(Decoder(decoder))
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => return Err(unsupported("xz")),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => return Err(unsupported("bzip2")),
        _ => Box::new(layer),
    })
}

fn read_up_to(stream: &mut impl Read, count: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(512);
    stream.take(count).read_to_end(&mut bytes).map_err(damaged)?;
    Ok(bytes)
}

fn stop(fault: &Fault, cause: TransferError) -> io::Error {
    fault.set(Some(cause));
    ErrorKind::Other.into()
}

/// Tells a stream that broke from a layer that is damaged.
struct Source<'a, R> {
    inner: R,
    fault: &'a Fault,
}

impl<R: Read> Read for Source<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.inner.read(buffer) {
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                read => return read.map_err(|cause| stop(self.fault, cause.into())),
            }
        }
    }
}

/// Gives each decoder's word for a truncated stream the same text.
struct Decoder<R>(R);

impl<R: Read> Read for Decoder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|cause| match cause.kind() {
            ErrorKind::UnexpectedEof => io::Error::other("it ends in the middle of its compressed data"),
            _ => io::Error::other(format!("it cannot be decompressed: {cause}")),
        })
    }
}

pub(super) struct Capped<'a, R> {
    inner: R,
    count: u64,
    max_bytes: u64,
    fault: &'a Fault,
}

impl<R: Read> Read for Capped<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.count += count as u64;
        if self.count > self.max_bytes {
            return Err(stop(self.fault, too_long(self.max_bytes).into()));
        }
        Ok(count)
    }
}

pub(super) struct Hashed<R> {
    inner: R,
    hash: Sha256,
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.hash.update(&buffer[..count]);
        Ok(count)
    }
}
