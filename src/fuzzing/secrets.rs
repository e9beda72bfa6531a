//! What the proxy does to a decrypted request and its answer.

use crate::policy::network::path::normalize;
use crate::worker::proxy::intercept::blank::Blanker;
use crate::worker::proxy::intercept::websocket::pass_frames;

const SECRET: &str = "sk-0123456789";

/// A normalized path stays as it is, and no decoding of it climbs out of a folder.
pub fn path(bytes: &[u8]) -> bool {
    let Ok(path) = normalize(&String::from_utf8_lossy(bytes)) else { return false };
    assert_eq!(normalize(&path).as_ref(), Ok(&path));
    assert!(path.bytes().all(|byte| byte.is_ascii_graphic()) && !path.contains("//"), "{path}");
    let mut text = path;
    for _ in 0..3 {
        text = percent_encoding::percent_decode_str(&text).decode_utf8_lossy().into();
        assert!(text.split(['/', '\\', ';']).all(|segment| segment != ".."), "{text}");
    }
    true
}

/// A stream is blanked alike wherever it is split. A WebSocket's frames come out as frames.
pub fn answer(bytes: &[u8]) -> bool {
    let new = || Blanker::new([SECRET].into_iter());
    let has_secret = |bytes: &[u8]| memchr::memmem::find(bytes, SECRET.as_bytes()).is_some();
    let whole = new().blank(bytes);
    assert!(whole.len() == bytes.len() && !has_secret(&whole));
    for size in [1, 7] {
        let mut blanker = new();
        let parts = Vec::from_iter(bytes.chunks(size).flat_map(|part| blanker.push(part)));
        assert_eq!([parts, blanker.finish()].concat(), whole);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().build().expect("a runtime needs nothing");
    let (mut passed, mut again) = (Vec::new(), Vec::new());
    let is_valid = runtime.block_on(pass_frames(bytes, &mut passed, new())).is_ok();
    runtime.block_on(pass_frames(&passed[..], &mut again, Blanker::default())).expect("they are frames");
    assert_eq!(again, passed);
    is_valid
}
