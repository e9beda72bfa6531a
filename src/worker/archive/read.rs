//! Reading a member's headers, in the ustar, pax and GNU formats, from an archive that may be hostile.

use std::ffi::OsStr;
use std::io::{self, BufRead, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::str::FromStr;

use tar::{EntryType, Header};

use super::content::skip_padding;
use super::member::{GUESS_RECORD, Id, Member, MemberKind, Owner, SECOND, WHITEOUT_RECORD};
use super::sparse::read_map;
use crate::fs::damaged;
use crate::{Error, Result};

/// The longest extended header. Go's reader, and so Docker's, has the same limit.
const MAX_EXTENSION: u64 = 1 << 20;
/// One of each kind.
const MAX_EXTENSIONS: usize = 4;

/// The limits on what an archive holds.
pub(in crate::worker) trait Budget {
    fn spend_name(&mut self) -> Result<()>;

    /// For each run of data in the member whose name was spent last.
    fn spend_extent(&mut self, length: u64) -> Result<()>;
}

impl Member {
    /// `None` is the archive's end.
    pub fn read(archive: &mut impl BufRead, budget: &mut impl Budget) -> Result<Option<Self>> {
        let Some((extensions, header)) = Extensions::read(archive)? else { return Ok(None) };
        budget.spend_name()?;
        let records = Records::parse(&extensions.records).ok_or_else(malformed)?;
        let fields = header.as_old();
        let path = |bytes: &[u8]| PathBuf::from(OsStr::from_bytes(bytes));
        let name = records.get("GNU.sparse.name").or(records.get("path")).or(extensions.name.as_deref());
        let name = name.map_or_else(|| path(&header.path_bytes()), path);
        let target = || match records.get("linkpath").or(extensions.target.as_deref()) {
            Some(target) => path(target),
            None => path(&header.link_name_bytes().unwrap_or_default()),
        };
        let value = |key, bytes: &[u8]| records.get(key).map_or_else(|| field::<u64>(bytes), number);
        let id = |key, letter, bytes: &[u8]| Id {
            number: value(key, bytes).and_then(|id| id.try_into().ok()).unwrap_or(u32::MAX),
            is_guess: records.get(GUESS_RECORD).is_some_and(|letters| letters.contains(&letter)),
        };
        let length = value("size", &fields.size).ok_or_else(malformed)?;
        let mode = field::<u32>(&fields.mode).ok_or_else(malformed)?;
        // Only a file has content, whatever length another member gives.
        let kind = match header.entry_type() {
            // The oldest format has no type for a folder, and none has one for a socket.
            EntryType::Regular if length == 0 && name.as_os_str().as_bytes().ends_with(b"/") => {
                MemberKind::Folder
            }
            EntryType::Regular if length == 0 && mode & libc::S_IFMT == libc::S_IFSOCK => MemberKind::Device,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                read_map(archive, (&header, &records), length, budget)?
                    .map_or_else(|| dense_file(length, budget), Ok)?
            }
            EntryType::Directory => MemberKind::Folder,
            EntryType::Symlink => MemberKind::Symlink(target()),
            EntryType::Link => MemberKind::HardLink(target()),
            EntryType::Fifo => MemberKind::Fifo,
            EntryType::Char | EntryType::Block => MemberKind::Device,
            _ => return Err(damaged(format_args!("{name:?} is of a kind that is not supported"))),
        };
        let modified = match records.get("mtime") {
            Some(time) => parse_time(time),
            None => field::<i64>(&fields.mtime).map(|seconds| i128::from(seconds) * SECOND),
        };
        Ok(Some(Self {
            path: name,
            mode: mode & 0o7777,
            owner: Owner { uid: id("uid", b'u', &fields.uid), gid: id("gid", b'g', &fields.gid) },
            modified: modified.ok_or_else(malformed)?,
            is_whiteout: records.get(WHITEOUT_RECORD).map(|value| value == b"1"),
            kind,
        }))
    }
}

fn dense_file(size: u64, budget: &mut impl Budget) -> Result<MemberKind> {
    budget.spend_extent(size)?;
    Ok(MemberKind::File { size, extents: Vec::from_iter((size > 0).then_some(0..size)) })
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
            let mut content = || {
                let length = field(&header.as_old().size).filter(|length| *length <= MAX_EXTENSION);
                let length = length.ok_or_else(|| {
                    damaged(format_args!("an extended header is malformed, or over {MAX_EXTENSION} bytes"))
                })?;
                let mut bytes = Vec::new();
                archive.take(length).read_to_end(&mut bytes).map_err(damaged)?;
                skip_padding(archive, length).map(|()| bytes)
            };
            let until_nul = |bytes: Vec<u8>| bytes.into_iter().take_while(|byte| *byte != 0).collect();
            match header.entry_type() {
                EntryType::XHeader => all.records = content()?,
                // `git archive` puts the commit's name in one.
                EntryType::XGlobalHeader => drop(content()?),
                EntryType::GNULongName => all.name = Some(until_nul(content()?)),
                EntryType::GNULongLink => all.target = Some(until_nul(content()?)),
                _ => return Ok(Some((all, header))),
            }
        }
        Err(malformed())
    }
}

/// The keys and values of a pax header, in order.
pub(super) struct Records<'a>(Vec<(&'a [u8], &'a [u8])>);

impl<'a> Records<'a> {
    /// Each record is `LENGTH KEY=VALUE\n`, and its length counts all of that.
    fn parse(mut text: &'a [u8]) -> Option<Self> {
        let mut records = Vec::new();
        while !text.is_empty() {
            let (length, _) = split_at_byte(text, b' ')?;
            let (record, rest) = text.split_at_checked(number(length)?)?;
            records.push(split_at_byte(split_at_byte(record.strip_suffix(b"\n")?, b' ')?.1, b'=')?);
            text = rest;
        }
        Some(Self(records))
    }

    /// The last one counts, and an empty value leaves the header's own.
    pub fn get(&self, key: &str) -> Option<&'a [u8]> {
        self.all(&[key]).last().filter(|value| !value.is_empty())
    }

    pub fn all(&self, keys: &[&str]) -> impl Iterator<Item = &'a [u8]> {
        let is_wanted = |key: &[u8]| keys.iter().any(|wanted| wanted.as_bytes() == key);
        self.0.iter().filter(move |(key, _)| is_wanted(key)).map(|(_, value)| *value)
    }
}

pub(super) fn read_block(archive: &mut impl Read) -> Result<[u8; 512]> {
    let mut block = [0; 512];
    archive.read_exact(&mut block).map_err(|cause| match cause.kind() {
        io::ErrorKind::UnexpectedEof => damaged("it ends too early"),
        _ => damaged(cause),
    })?;
    Ok(block)
}

fn read_header(archive: &mut impl Read) -> Result<Option<Header>> {
    let mut header = Header::new_old();
    *header.as_mut_bytes() = read_block(archive)?;
    if header.as_bytes() == &[0; 512] {
        return if read_block(archive)? == [0; 512] { Ok(None) } else { Err(malformed()) };
    }
    let claimed = header.cksum().ok();
    header.set_cksum();
    if claimed == header.cksum().ok() { Ok(Some(header)) } else { Err(malformed()) }
}

/// A number in a header: octal, or GNU's signed base 256 if the first bit is set. A blank one is zero.
pub(super) fn field<T: TryFrom<i128>>(bytes: &[u8]) -> Option<T> {
    let (first, rest) = bytes.split_first()?;
    let value = if first & 0x80 == 0 {
        let digits = str::from_utf8(bytes).ok()?.trim_start_matches([' ', '\0']).split([' ', '\0']).next()?;
        if digits.is_empty() { 0 } else { u64::from_str_radix(digits, 8).ok()?.into() }
    } else {
        let top = i128::from((first << 1).cast_signed() >> 1);
        rest.iter().fold(top, |value, byte| value << 8 | i128::from(*byte))
    };
    value.try_into().ok()
}

fn parse_time(text: &[u8]) -> Option<i128> {
    let (sign, text) = text.strip_prefix(b"-").map_or((1, text), |rest| (-1, rest));
    let (seconds, fraction) = split_at_byte(text, b'.').unwrap_or((text, b""));
    let fraction = &Vec::from_iter(fraction.iter().copied().chain([b'0'; 9]).take(9));
    Some(sign * (i128::from(number::<u64>(seconds)?) * SECOND + i128::from(number::<u32>(fraction)?)))
}

pub(super) fn number<T: FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

fn split_at_byte(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let mut parts = text.splitn(2, |byte| *byte == separator);
    parts.next().zip(parts.next())
}

pub(super) fn malformed() -> Error {
    damaged("a member's header is malformed")
}
