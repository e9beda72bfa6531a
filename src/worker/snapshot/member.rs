//! One member of a pax archive, up to where its content starts.
//!
//! The tar crate's own reader cannot take a line break in a long name, and fills holes with zeros.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, BufRead, Read, Write};
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use tar::{Builder, EntryType, Header};

use super::budget::ArchiveBudget;
use crate::fs::damaged;
use crate::{Error, Result};

pub(super) const BLOCK: u64 = 512;
pub(super) const SECOND: i128 = 1_000_000_000;
/// Room for a path and a link's target.
const MAX_RECORDS: u64 = 16 << 10;
/// One of each kind.
const MAX_EXTENSIONS: usize = 4;
/// What ends an archive.
pub(super) const END: [u8; 1024] = [0; 1024];
/// The latest time that a header's own field holds.
const MAX_SECONDS: u64 = (1 << 33) - 1;

pub(super) struct Member {
    pub path: PathBuf,
    pub mode: u32,
    /// In nanoseconds of Unix time.
    pub modified: i128,
    pub kind: MemberKind,
}

pub(super) enum MemberKind {
    /// The content is the bytes of each extent in turn. The rest of the file is holes.
    File {
        size: u64,
        extents: Vec<Range<u64>>,
    },
    Folder,
    Symlink(PathBuf),
    HardLink(PathBuf),
    Fifo,
}

impl Member {
    /// `prefix` goes before its name, and before the first name of a hard link.
    pub fn write(&self, archive: &mut impl Write, prefix: &Path) -> io::Result<()> {
        let mut header = Header::new_ustar();
        let mut records = vec![("mtime", show_time(self.modified).into_bytes())];
        let mut name = prefix.join(&self.path).into_os_string().into_vec();
        let (mut map, mut content) = (Vec::new(), 0);
        header.set_entry_type(match &self.kind {
            MemberKind::File { size, extents } => {
                content = stored(extents);
                if content < *size {
                    map = show_map(*size, extents);
                    records.extend([
                        ("GNU.sparse.major", "1".into()),
                        ("GNU.sparse.minor", "0".into()),
                        ("GNU.sparse.name", std::mem::replace(&mut name, "GNUSparseFile.0/file".into())),
                        ("GNU.sparse.realsize", size.to_string().into()),
                    ]);
                }
                EntryType::Regular
            }
            MemberKind::Folder => {
                name.push(b'/');
                EntryType::Directory
            }
            MemberKind::Symlink(_) => EntryType::Symlink,
            MemberKind::HardLink(_) => EntryType::Link,
            MemberKind::Fifo => EntryType::Fifo,
        });
        let mut fill = |field: &mut [u8; 100], key, value: &[u8]| {
            field.iter_mut().zip(value).for_each(|(place, byte)| *place = *byte);
            if value.len() > field.len() {
                records.push((key, value.into()));
            }
        };
        fill(&mut header.as_old_mut().name, "path", &name);
        let target = match &self.kind {
            MemberKind::Symlink(target) => Some(target.clone()),
            MemberKind::HardLink(first) => Some(prefix.join(first)),
            _ => None,
        };
        if let Some(target) = target {
            fill(&mut header.as_old_mut().linkname, "linkpath", target.as_os_str().as_bytes());
        }
        header.set_mode(plain(self.mode));
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(u64::try_from(self.modified / SECOND).unwrap_or(0).min(MAX_SECONDS));
        header.set_size(map.len() as u64 + content);
        header.set_cksum();
        // A builder ends its archive when it is dropped, which would make one that failed look whole.
        let mut headers = Builder::new(Vec::new());
        headers.append_pax_extensions(records.iter().map(|(key, value)| (*key, value.as_slice())))?;
        headers.append(&header, map.as_slice())?;
        archive.write_all(headers.get_ref())
    }

    /// Reads from an archive that may be hostile. `None` is its end.
    pub fn read(archive: &mut impl BufRead, budget: &mut ArchiveBudget) -> Result<Option<Self>> {
        let Some((extensions, header)) = Extensions::read(archive)? else { return Ok(None) };
        budget.spend_name()?;
        let records = parse_records(&extensions.records).ok_or_else(malformed)?;
        let path = |bytes: &[u8]| PathBuf::from(OsStr::from_bytes(bytes));
        let target = || match records.get("linkpath").or(extensions.target.as_deref().as_ref()) {
            Some(target) => path(target),
            None => path(&header.link_name_bytes().unwrap_or_default()),
        };
        let length = records.get("size").map_or_else(|| header.entry_size().ok(), |size| number(size));
        let length = length.ok_or_else(malformed)?;
        let kind = match (header.entry_type(), records.get("GNU.sparse.realsize")) {
            (EntryType::Regular, Some(size)) => {
                let size = number(size).ok_or_else(malformed)?;
                MemberKind::File { size, extents: read_map(archive, length, size, budget)? }
            }
            (EntryType::Regular, None) => {
                budget.spend_bytes(length)?;
                MemberKind::File { size: length, extents: std::iter::once(0..length).collect() }
            }
            (EntryType::Directory, _) if length == 0 => MemberKind::Folder,
            (EntryType::Symlink, _) if length == 0 => MemberKind::Symlink(target()),
            (EntryType::Link, _) if length == 0 => MemberKind::HardLink(target()),
            (EntryType::Fifo, _) if length == 0 => MemberKind::Fifo,
            _ => return Err(damaged("it holds a device, or another kind of member that is not supported")),
        };
        let modified = match records.get("mtime") {
            Some(time) => parse_time(time),
            None => header.mtime().ok().map(|seconds| i128::from(seconds) * SECOND),
        };
        let name = records.get("GNU.sparse.name").or(records.get("path")).copied();
        let name = name.or(extensions.name.as_deref());
        Ok(Some(Self {
            path: name.map_or_else(|| path(&header.path_bytes()), path),
            mode: plain(header.mode().map_err(|_| malformed())?),
            modified: modified.ok_or_else(malformed)?,
            kind,
        }))
    }
}

/// What the headers before a member's own say about it.
#[derive(Default)]
struct Extensions {
    records: Vec<u8>,
    /// GNU tar's own format has these in place of records.
    name: Option<Vec<u8>>,
    target: Option<Vec<u8>>,
}

impl Extensions {
    /// Also returns the member's own header.
    fn read(archive: &mut impl Read) -> Result<Option<(Self, Header)>> {
        let mut all = Self::default();
        for count in 0..=MAX_EXTENSIONS {
            let Some(header) = read_header(archive)? else {
                return if count == 0 { Ok(None) } else { Err(malformed()) };
            };
            let length = header.entry_size().ok().filter(|length| *length <= MAX_RECORDS);
            let mut content = || {
                let (length, mut bytes) = (length.ok_or_else(malformed)?, Vec::new());
                archive.take(length).read_to_end(&mut bytes).map_err(damaged)?;
                skip_padding(archive, length).map(|()| bytes)
            };
            let until_nul = |bytes: Vec<u8>| bytes.into_iter().take_while(|byte| *byte != 0).collect();
            match header.entry_type() {
                EntryType::XHeader => all.records = content()?,
                // `git archive` puts the commit's name in one.
                EntryType::XGlobalHeader => drop(content()?),
                EntryType::GNULongName if length.is_some() => all.name = Some(until_nul(content()?)),
                EntryType::GNULongLink if length.is_some() => all.target = Some(until_nul(content()?)),
                _ => return Ok(Some((all, header))),
            }
        }
        Err(malformed())
    }
}

/// How many bytes of content a file has in the archive.
pub(super) fn stored(extents: &[Range<u64>]) -> u64 {
    extents.iter().map(|extent| extent.end - extent.start).sum()
}

/// The zeros that fill the last block of `length` bytes.
pub(super) fn padding(length: u64) -> Vec<u8> {
    vec![0; usize::try_from(length.wrapping_neg() % BLOCK).unwrap_or(0)]
}

pub(super) fn skip_padding(archive: &mut impl Read, length: u64) -> Result<()> {
    archive.read_exact(&mut padding(length)).map_err(damaged)
}

/// Passes over the content of a member that has just been read.
pub(super) fn skip_content(archive: &mut impl Read, member: &Member) -> Result<()> {
    let MemberKind::File { extents, .. } = &member.kind else { return Ok(()) };
    let length = stored(extents);
    if io::copy(&mut archive.take(length), &mut io::sink()).map_err(damaged)? < length {
        return Err(damaged("it ends in the middle of a file"));
    }
    skip_padding(archive, length)
}

/// Without setuid and setgid.
fn plain(mode: u32) -> u32 {
    mode & 0o1777
}

fn read_header(archive: &mut impl Read) -> Result<Option<Header>> {
    let mut header = Header::new_old();
    let mut read = |header: &mut Header| {
        archive.read_exact(header.as_mut_bytes()).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => damaged("it ends too early"),
            _ => damaged(cause),
        })
    };
    read(&mut header)?;
    if header.as_bytes() == &[0; 512] {
        read(&mut header)?;
        return if header.as_bytes() == &[0; 512] { Ok(None) } else { Err(malformed()) };
    }
    let claimed = header.cksum().ok();
    header.set_cksum();
    if claimed == header.cksum().ok() { Ok(Some(header)) } else { Err(malformed()) }
}

/// Each record is `LENGTH KEY=VALUE\n`, and its length counts all of that.
fn parse_records(mut text: &[u8]) -> Option<HashMap<&str, &[u8]>> {
    let mut records = HashMap::new();
    while !text.is_empty() {
        let (length, _) = split_at_byte(text, b' ')?;
        let (record, rest) = text.split_at_checked(number(length)?)?;
        let (key, value) = split_at_byte(split_at_byte(record.strip_suffix(b"\n")?, b' ')?.1, b'=')?;
        records.insert(str::from_utf8(key).ok()?, value);
        text = rest;
    }
    Some(records)
}

/// A count, then each extent's start and length, in lines. An empty extent marks the file's end.
fn show_map(size: u64, extents: &[Range<u64>]) -> Vec<u8> {
    let mut map = format!("{}\n", extents.len() + 1).into_bytes();
    for extent in extents.iter().chain([&(size..size)]) {
        map.extend(format!("{}\n{}\n", extent.start, extent.end - extent.start).bytes());
    }
    map.extend(padding(map.len() as u64));
    map
}

/// `length` is that of the map and the content together.
fn read_map(
    archive: &mut impl BufRead,
    length: u64,
    size: u64,
    budget: &mut ArchiveBudget,
) -> Result<Vec<Range<u64>>> {
    let mut member = archive.take(length);
    let mut next = || {
        let mut line = Vec::new();
        member.by_ref().take(21).read_until(b'\n', &mut line).map_err(damaged)?;
        line.strip_suffix(b"\n").and_then(number::<u64>).ok_or_else(malformed)
    };
    let (mut extents, mut reached) = (Vec::new(), 0);
    for remaining in (0..next()?).rev() {
        let (start, count) = (next()?, next()?);
        let end = start.checked_add(count).filter(|end| reached <= start && *end <= size);
        reached = end.ok_or_else(malformed)?;
        // Every extent but the last two costs a block, so the budget bounds the map too.
        if remaining > 1 && count < BLOCK {
            return Err(malformed());
        }
        budget.spend_bytes(count)?;
        extents.push(start..reached);
    }
    let map_length = length - member.limit();
    skip_padding(&mut member, map_length)?;
    if member.limit() == stored(&extents) { Ok(extents) } else { Err(malformed()) }
}

fn show_time(time: i128) -> String {
    format!("{}{}.{:09}", if time < 0 { "-" } else { "" }, time.abs() / SECOND, time.abs() % SECOND)
}

fn parse_time(text: &[u8]) -> Option<i128> {
    let (sign, text) = text.strip_prefix(b"-").map_or((1, text), |rest| (-1, rest));
    let (seconds, fraction) = split_at_byte(text, b'.').unwrap_or((text, b""));
    let fraction = &Vec::from_iter(fraction.iter().copied().chain([b'0'; 9]).take(9));
    Some(sign * (i128::from(number::<u64>(seconds)?) * SECOND + i128::from(number::<u32>(fraction)?)))
}

fn number<T: FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

fn split_at_byte(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let mut parts = text.splitn(2, |byte| *byte == separator);
    parts.next().zip(parts.next())
}

fn malformed() -> Error {
    damaged("a member's header is malformed")
}
