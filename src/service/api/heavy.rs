//! Reading and writing large JSON, which would otherwise hold up every request on the same thread.

use axum::response::{IntoResponse, Response};
use serde::Serialize;

/// The most bytes that take less than a millisecond, whatever they are.
const LIGHT: usize = 128 << 10;

/// Does `work` on this many bytes. If they are many, the runtime's other tasks move to another thread first.
pub(super) fn aside<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes > LIGHT { tokio::task::block_in_place(work) } else { work() }
}

pub(super) fn json(bytes: usize, answer: impl Serialize) -> Response {
    aside(bytes, || axum::Json(answer).into_response())
}

/// The bytes that a result has kept.
pub(super) fn size_of(out: &stockade::ExecOutput) -> usize {
    out.stdout.bytes().len() + out.stderr.bytes().len() + out.compile.as_deref().map_or(0, size_of)
}

#[cfg(test)]
mod tests {
    #[test]
    fn other_tasks_go_on_beside_heavy_work() {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).build().unwrap();
        let heard = runtime.spawn(async {
            let (tell, hear) = std::sync::mpsc::channel();
            tokio::spawn(async move { tell.send(()) });
            super::aside(super::LIGHT + 1, || hear.recv_timeout(std::time::Duration::from_secs(60)))
        });
        assert_eq!(runtime.block_on(heard).unwrap(), Ok(()));
    }
}
