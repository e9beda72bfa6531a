//! Writing a member's headers in the pax format.

use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use tar::{Builder, EntryType, Header};

use super::member::{GUESS_RECORD, Member, MemberKind, SECOND, WHITEOUT_RECORD, stored};
use super::sparse::show_map;

/// The latest time that a header's own field holds.
const MAX_SECONDS: u64 = (1 << 33) - 1;
const LEVEL: i32 = 3;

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
            MemberKind::Device => EntryType::Char,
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
        records.extend(self.is_whiteout.map(|is| (WHITEOUT_RECORD, if is { "1" } else { "0" }.into())));
        let ids = [(b'u', self.owner.uid), (b'g', self.owner.gid)].into_iter();
        let guessed = Vec::from_iter(ids.filter(|(_, id)| id.is_guess).map(|(letter, _)| letter));
        records.extend((!guessed.is_empty()).then_some((GUESS_RECORD, guessed)));
        header.set_mode(self.mode);
        header.set_uid(self.owner.uid.number.into());
        header.set_gid(self.owner.gid.number.into());
        header.set_mtime(u64::try_from(self.modified / SECOND).unwrap_or(0).min(MAX_SECONDS));
        header.set_size(map.len() as u64 + content);
        header.set_cksum();
        // A builder ends its archive when it is dropped, which would make one that failed look whole.
        let mut headers = Builder::new(Vec::new());
        headers.append_pax_extensions(records.iter().map(|(key, value)| (*key, value.as_slice())))?;
        headers.append(&header, map.as_slice())?;
        archive.write_all(headers.get_ref())
    }
}

fn show_time(time: i128) -> String {
    format!("{}{}.{:09}", if time < 0 { "-" } else { "" }, time.abs() / SECOND, time.abs() % SECOND)
}

/// Zstandard, with a checksum.
pub(in crate::worker) fn compressor<W: Write>(out: W) -> io::Result<zstd::Encoder<'static, W>> {
    let mut encoder = zstd::Encoder::new(out, LEVEL)?;
    encoder.include_checksum(true)?;
    Ok(encoder)
}
