//! Checks an image by decoding it. A provider refuses a whole conversation for one that it cannot decode.

use std::io::Cursor;

use tokio::sync::Semaphore;
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

/// In base64, this is the 5 MiB that model providers commonly accept.
const MAX_BYTES: usize = 15 << 18;
/// Providers commonly refuse more.
const MAX_SIDE: usize = 8000;
/// This bounds a JPEG's decoder, which holds up to 11 bytes for each pixel. A PNG's holds a few rows.
const MAX_PIXELS: usize = 25_000_000;
/// For a PNG's rows and other chunks.
const MAX_PNG_MEMORY: usize = 16 << 20;

/// One at a time, so that parallel calls do not multiply the memory.
static DECODER: Semaphore = Semaphore::const_new(1);

#[derive(Clone, Copy)]
pub(super) enum ImageFormat {
    Png,
    Jpeg,
}

impl ImageFormat {
    /// Detects the format by its magic number, since a guest chooses the file's name.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        let formats = [(&b"\x89PNG\r\n\x1a\n"[..], Self::Png), (b"\xff\xd8\xff", Self::Jpeg)];
        formats.into_iter().find(|(start, _)| bytes.starts_with(start)).map(|(_, format)| format)
    }

    pub fn media_type(self) -> &'static str {
        match self {
            Self::Png => "image/png",
            Self::Jpeg => "image/jpeg",
        }
    }
}

/// The error says why the image is left out, and what to do.
pub(super) async fn check(bytes: &[u8]) -> Result<ImageFormat, String> {
    let format = ImageFormat::of(bytes).ok_or("it is neither PNG nor JPEG.")?;
    if bytes.len() > MAX_BYTES {
        return Err("it is over 3.75 MiB. Make it smaller.".into());
    }
    let (permit, bytes) = (DECODER.acquire().await, bytes.to_vec());
    let decoding = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        match format {
            ImageFormat::Png => decode_png(&bytes),
            ImageFormat::Jpeg => decode_jpeg(&bytes),
        }
    });
    decoding.await.map_err(damaged)?.map(|()| format)
}

fn decode_png(bytes: &[u8]) -> Result<(), String> {
    let mut decoder =
        png::Decoder::new_with_limits(Cursor::new(bytes), png::Limits { bytes: MAX_PNG_MEMORY });
    decoder.ignore_checksums(false);
    // Without this, the decoder would not notice a missing palette.
    decoder.set_transformations(png::Transformations::EXPAND);
    let (width, height) = decoder.read_header_info().map_err(damaged)?.size();
    check_size(width as usize, height as usize)?;
    let mut reader = decoder.read_info().map_err(damaged)?;
    while reader.next_row().map_err(damaged)?.is_some() {}
    reader.finish().map_err(damaged)
}

fn decode_jpeg(bytes: &[u8]) -> Result<(), String> {
    let options = DecoderOptions::default()
        .set_strict_mode(true)
        .set_max_width(usize::MAX)
        .set_max_height(usize::MAX)
        .jpeg_set_out_colorspace(ColorSpace::RGB);
    let mut decoder = JpegDecoder::new_with_options(Cursor::new(bytes), options);
    decoder.decode_headers().map_err(damaged)?;
    let (width, height) = decoder.dimensions().unwrap_or_default();
    check_size(width, height)?;
    decoder.decode().map(drop).map_err(damaged)
}

fn check_size(width: usize, height: usize) -> Result<(), String> {
    match (width, height) {
        (0, _) | (_, 0) => Err(damaged(())),
        (..=MAX_SIDE, ..=MAX_SIDE) if width * height <= MAX_PIXELS => Ok(()),
        _ => Err(format!(
            "it has {width} by {height} pixels. Scale it down to {MAX_SIDE} a side and {} million in all.",
            MAX_PIXELS / 1_000_000
        )),
    }
}

/// The decoders' error messages would not help a model.
fn damaged<T>(_: T) -> String {
    "it is damaged or incomplete. Write it again.".into()
}
