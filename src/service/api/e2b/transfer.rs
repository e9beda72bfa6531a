//! `/files`: downloads, and uploads that are raw or multipart, with or without gzip.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::Response;
use flate2::write::MultiGzDecoder;
use serde::Deserialize;
use serde_json::{Value, json};
use stockade::{Error, ErrorCode, FileWriter};

use super::guest::{Guest, Running};
use super::multipart::{Parts, Piece};
use super::not_supported;
use crate::service::api::auth::Caller;
use crate::service::api::body::{BodyReader, GuestPath, Query, cut_short};
use crate::service::api::files;
use crate::service::failure::{ApiResult, Failure};

const MAX_PARTS: usize = 10_000;

/// The user comes from here alone, since a signature covers no header.
#[derive(Deserialize)]
pub(super) struct FileQuery {
    path: Option<GuestPath>,
    username: Option<String>,
}

/// An upload's bytes, after any gzip.
struct Content {
    body: BodyReader,
    gzip: Option<Gunzip>,
}

struct Gunzip {
    decoder: MultiGzDecoder<Vec<u8>>,
    unread: Bytes,
    /// How much more may come out.
    room: u64,
}

/// The files that one request writes.
struct Upload<'a> {
    guest: &'a Guest,
    open: Option<(PathBuf, FileWriter)>,
    written: Vec<Value>,
}

fn no_path() -> Failure {
    Failure::invalid("path", "it is missing")
}

pub(super) async fn download(
    caller: Caller,
    running: Running,
    Query(query): Query<FileQuery>,
) -> ApiResult<Response> {
    let guest = Guest::new(caller, running, query.username).await?;
    let path = guest.locate(query.path.ok_or_else(no_path)?.0);
    files::send_file(guest.caller, guest.live, &guest.files, &path).await
}

/// Each file appears whole or not at all. Those before a failure stay.
pub(super) async fn upload(
    caller: Caller,
    running: Running,
    Query(query): Query<FileQuery>,
    headers: HeaderMap,
    body: Body,
) -> ApiResult<Json<Vec<Value>>> {
    let guest = Guest::new(caller, running, query.username).await?;
    let (caller, live) = (&guest.caller, &guest.live);
    let gzip = match headers.get(header::CONTENT_ENCODING).map(|name| name.as_bytes()) {
        None | Some(b"identity") => None,
        Some(b"gzip") => {
            let room = files::max_upload(caller, live);
            Some(Gunzip { decoder: MultiGzDecoder::new(Vec::new()), unread: Bytes::new(), room })
        }
        Some(_) => return Err(not_supported("a Content-Encoding other than gzip")),
    };
    let parts = headers.get(header::CONTENT_TYPE).and_then(|kind| Parts::new(kind.as_bytes()));
    let parts = parts.transpose().map_err(|why| Failure::invalid("body", why))?;
    let content = Content { body: files::file_body(caller, live, body)?, gzip };
    let length = content.body.length().filter(|_| content.gzip.is_none());
    let growth = length.unwrap_or(u64::MAX).min(files::disk_in_memory(live)).max(1);
    let upload = Upload { guest: &guest, open: None, written: Vec::new() };
    let receive = upload.receive(query.path.map(|path| path.0), parts, content);
    files::with_reservation(caller, live, growth, receive).await.map(Json)
}

impl Content {
    async fn next(&mut self, caller: &Caller) -> ApiResult<Option<Bytes>> {
        let Some(gzip) = &mut self.gzip else { return self.body.next().await };
        let damaged =
            |cause: std::io::Error| Failure::invalid("body", format!("it is not whole gzip: {cause}"));
        if gzip.unread.is_empty() {
            match self.body.next().await? {
                Some(bytes) => gzip.unread = bytes,
                None => {
                    gzip.decoder.try_finish().map_err(damaged)?;
                    return Ok(Some(std::mem::take(gzip.decoder.get_mut()))
                        .filter(|it| !it.is_empty())
                        .map(Into::into));
                }
            }
        }
        // One write inflates at most one buffer, however well its input is compressed.
        let taken = gzip.decoder.write(&gzip.unread).map_err(damaged)?;
        let inflated = std::mem::take(gzip.decoder.get_mut());
        if taken == 0 && inflated.is_empty() && !gzip.unread.is_empty() {
            return Err(damaged(std::io::ErrorKind::InvalidData.into()));
        }
        gzip.unread = gzip.unread.split_off(taken);
        let too_large =
            || Failure::new(ErrorCode::TooLarge, "it inflates to more than one upload may have").at("body");
        gzip.room = gzip.room.checked_sub(inflated.len() as u64).ok_or_else(too_large)?;
        // Inflating uses the service's CPU time, which no tenant's cgroup counts.
        caller.throttle_bytes(inflated.len().max(taken)).await;
        tokio::task::yield_now().await;
        Ok(Some(inflated.into()))
    }
}

impl Upload<'_> {
    /// `path` takes the place of the names in a multipart body.
    async fn receive(
        mut self,
        path: Option<PathBuf>,
        parts: Option<Parts>,
        mut content: Content,
    ) -> ApiResult<Vec<Value>> {
        let caller = &self.guest.caller;
        let Some(mut parts) = parts else {
            self.begin(path.ok_or_else(no_path)?).await?;
            while let Some(bytes) = content.next(caller).await? {
                self.write(&bytes).await?;
            }
            return self.finish().await.map(|()| self.written);
        };
        let mut count = 0;
        while let Some(bytes) = content.next(caller).await? {
            parts.push(&bytes);
            while let Some(piece) = parts.next_piece().map_err(|why| Failure::invalid("body", why))? {
                match piece {
                    Piece::Start(_) if count == MAX_PARTS => {
                        let why = format!("it has more than {MAX_PARTS} parts");
                        return Err(Failure::new(ErrorCode::TooLarge, why).at("body").with_hint("Split it"));
                    }
                    Piece::Start(name) => {
                        count += 1;
                        // A part with no file name is a form's other field.
                        if let Some(name) = name {
                            self.begin(path.clone().unwrap_or_else(|| OsString::from_vec(name).into()))
                                .await?;
                        }
                    }
                    Piece::Data(bytes) => self.write(&bytes).await?,
                    Piece::End => self.finish().await?,
                }
            }
        }
        if parts.is_done() { Ok(self.written) } else { Err(cut_short()) }
    }

    async fn begin(&mut self, path: PathBuf) -> ApiResult<()> {
        let path = self.guest.locate(path);
        self.guest.caller.reserve_body_bytes(2 * path.as_os_str().len() as u64)?;
        let writer = self.guest.files.create_file(&path).await;
        let writer = writer.map_err(|error| match files::failure_at(&self.guest.live, "path")(error) {
            failure
                if failure.code == ErrorCode::PermissionDenied && self.guest.files.base_image().is_none() =>
            {
                failure.with_hint("Write beneath /home/user, /workspace or /tmp")
            }
            failure => failure,
        })?;
        self.open = Some((path, writer));
        Ok(())
    }

    async fn write(&mut self, bytes: &[u8]) -> ApiResult<()> {
        let Some((_, writer)) = &mut self.open else { return Ok(()) };
        writer.write(bytes).await.map_err(|error| self.failure(error))
    }

    async fn finish(&mut self) -> ApiResult<()> {
        let Some((path, writer)) = self.open.take() else { return Ok(()) };
        writer.finish().await.map_err(|error| self.failure(error))?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        self.written.push(json!({"name": name, "path": path.to_string_lossy(), "type": "file"}));
        Ok(())
    }

    fn failure(&self, error: Error) -> Failure {
        match files::failure_at(&self.guest.live, "path")(error) {
            failure if failure.code == ErrorCode::TooLarge => {
                failure.with_status(StatusCode::INSUFFICIENT_STORAGE)
            }
            failure => failure,
        }
    }
}
