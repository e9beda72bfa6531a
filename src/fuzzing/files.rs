//! The host's parsers for snapshots and repositories.

use std::ffi::OsStr;
use std::io::{Cursor, Read};
use std::os::unix::ffi::OsStrExt;

use sha2::{Digest, Sha256};

use super::is_printable;
use crate::supervisor::files::git::{Location, check_revision, location, pointer};
use crate::supervisor::files::snapshot::{Contents, Id, TrailerWriter, verify};

/// An archive is accepted only if it starts with its body and has the checksum of all but its trailer. An id is only ever a plain
/// name.
pub fn snapshot(bytes: &[u8]) -> bool {
    let body_of = |archive: &[u8]| {
        let mut body = Vec::new();
        verify(Cursor::new(archive))?.body.read_to_end(&mut body).expect("memory reads");
        Ok::<_, crate::Error>(body)
    };
    assert_eq!(body_of(&with_trailer(bytes)).as_deref(), Ok(bytes));
    let is_archive = body_of(bytes).map(|body| {
        let (checked, trailer) = bytes.split_at(bytes.len() - 52);
        assert!(checked.starts_with(&body) && trailer[8..40] == Sha256::digest(checked)[..]);
    });
    let is_id = Id::parse(&String::from_utf8_lossy(bytes))
        .map(|_| assert!(bytes.len() == 32 && bytes.iter().all(u8::is_ascii_alphanumeric)));
    [is_archive, is_id].map(|outcome| outcome.err().is_none_or(|error| is_printable(&error))).contains(&true)
}

/// A repository's address, a revision and a work tree's `.git` file. It is accepted if it gives a path or
/// a URL.
pub fn repository(bytes: &[u8]) -> bool {
    let is_path = |path: &OsStr| !path.is_empty() && !path.as_bytes().contains(&0);
    match check_revision(&String::from_utf8_lossy(bytes)) {
        Ok(()) => assert!(is_path(OsStr::from_bytes(bytes)) && !bytes.starts_with(b"-")),
        Err(error) => _ = is_printable(&error),
    }
    let is_pointer = pointer(bytes, "gitdir: ").inspect(|path| assert!(is_path(path.as_os_str()))).is_some();
    match location(OsStr::from_bytes(bytes)) {
        Ok(Location::Remote(url, _)) => {
            assert!(url.starts_with("http") && url.bytes().all(|byte| byte.is_ascii_graphic()));
            true
        }
        Ok(Location::Host(path)) => {
            assert!(
                is_path(path.as_os_str()) && (path.is_absolute() || path.as_os_str().as_bytes() == bytes)
            );
            true
        }
        Err(error) => is_printable(&error) || is_pointer,
    }
}

pub(super) fn with_trailer(body: &[u8]) -> Vec<u8> {
    let mut writer = TrailerWriter::new(Vec::new(), &Contents::default()).expect("the list is short");
    writer.add(body).and_then(|()| writer.finish()).expect("memory takes a write")
}
