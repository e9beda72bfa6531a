//! Keeps the parsing and encoding of large JSON from blocking the other requests on the same runtime thread.

use axum::response::{IntoResponse, Response};
use serde::Serialize;

/// Up to this size, any content takes under a millisecond.
const MAX_INLINE_BYTES: usize = 128 << 10;

/// Runs `work`, which processes `bytes` bytes, under `block_in_place` if that is large.
pub(super) fn if_large<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes > MAX_INLINE_BYTES { tokio::task::block_in_place(work) } else { work() }
}

pub(super) fn json(bytes: usize, value: impl Serialize) -> Response {
    if_large(bytes, || axum::Json(value).into_response())
}

/// The bytes of guest output in a result.
pub(super) fn output_size(out: &stockade::ExecOutput) -> usize {
    out.stdout.bytes().len() + out.stderr.bytes().len() + out.compile.as_deref().map_or(0, output_size)
}

pub(super) fn cell_size(out: &stockade::CellOutput) -> usize {
    let of_error = |error: &stockade::Exception| {
        let frames = error.frames.iter().flat_map(|frame| [&frame.file, &frame.function, &frame.code]);
        frames.chain([&error.name, &error.message, &error.traceback]).map(String::len).sum::<usize>()
    };
    let streams = [out.stdout.bytes().len(), out.stderr.bytes().len()];
    let shown = out.value.iter().chain(&out.displays).map(rich_size);
    shown.chain(out.error.iter().map(of_error)).chain(out.files.iter().map(String::len)).chain(streams).sum()
}

pub(super) fn rich_size(rich: &stockade::Rich) -> usize {
    let texts = [&rich.html, &rich.markdown, &rich.latex, &rich.svg, &rich.json].into_iter().flatten();
    let images = rich.png.iter().chain(&rich.jpeg).map(Vec::len);
    texts.chain([&rich.text]).map(String::len).chain(images).sum::<usize>()
}

#[cfg(test)]
mod tests {
    #[test]
    fn other_tasks_run_during_large_work() {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).build().unwrap();
        let received = runtime.spawn(async {
            let (sender, receiver) = std::sync::mpsc::channel();
            tokio::spawn(async move { sender.send(()) });
            super::if_large(super::MAX_INLINE_BYTES + 1, || {
                receiver.recv_timeout(std::time::Duration::from_secs(60))
            })
        });
        assert_eq!(runtime.block_on(received).unwrap(), Ok(()));
    }
}
