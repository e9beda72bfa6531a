//! What must hold for any bytes that reach a parser. The `cargo fuzz` targets and the seeded tests
//! share these checks. Each returns whether the bytes were accepted.

mod dockerfile;
mod egress;
mod files;
mod image;
mod layer;
#[cfg(feature = "secrets")]
mod secrets;
#[cfg(test)]
mod tests;

pub use dockerfile::dockerfile;
pub use egress::{hello, host, http, outside};
pub use files::{repository, snapshot};
pub use image::{manifest, reference};
pub use layer::layer;
#[cfg(feature = "secrets")]
pub use secrets::{answer, path};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::policy::packages::{Manager, spec};
use crate::wire::{self, CommandControl, ExitReport, FromCommand, FromInit, SandboxControl, ToLauncher};
use crate::worker::patch::hunk::{HunkLine, Sign};
use crate::worker::patch::{merge, parse};
use crate::{Error, Policy, Result, Stage, language};

/// A policy that is accepted prints as itself, and sets every limit of the run stage.
pub fn policy(bytes: &[u8]) -> bool {
    let policy = match Policy::parse_alone(&String::from_utf8_lossy(bytes)) {
        Ok(policy) => policy,
        Err(error) => return is_printable(&error),
    };
    let shown = policy.to_string();
    let again = Policy::parse_alone(&shown).expect("a policy reads back");
    assert_eq!(again.limits_of(Stage::Run), policy.limits_of(Stage::Run));
    assert_eq!(again.variables(), policy.variables());
    let limits = policy.limits_of(Stage::Run).command_limits();
    assert!(limits.memory > 0 && limits.processes > 0 && !limits.timeout.is_zero(), "{shown}");
    policy.check().err().is_none_or(|error| is_printable(&error))
}

/// A file of language definitions.
pub fn languages(bytes: &[u8]) -> bool {
    language::parse(&String::from_utf8_lossy(bytes)).err().is_none_or(|error| is_printable(&error))
}

/// A package's spec that is accepted is no option, path or address, and needs no quoting in XML or a shell's word.
pub fn package(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes).into_owned();
    let accepted = [Manager::Pip, Manager::Npm, Manager::Nuget].map(|manager| {
        if let Err(error) = spec::checked(manager, std::slice::from_ref(&text)) {
            return is_printable(&error);
        }
        let is_scoped = manager == Manager::Npm && text.starts_with('@');
        assert!(is_scoped || text.starts_with(|c: char| c.is_ascii_alphanumeric()), "{text:?}");
        assert_eq!(text.matches('/').count(), usize::from(is_scoped), "{text:?}");
        assert!(
            text.bytes().all(|byte| byte.is_ascii_graphic() && !b":;\\\"'`$%&#(){}|".contains(&byte)),
            "{text:?}"
        );
        assert!(
            !text.contains("@.")
                && !text.contains("/.")
                && (manager != Manager::Nuget || !text.contains('<'))
        );
        true
    });
    accepted.contains(&true)
}

/// A patch that is accepted has no ".." and no setuid bit. A lone hunk turns its old lines into its
/// new ones, whatever their endings.
pub fn patch(bytes: &[u8]) -> bool {
    let sections = match parse::sections(bytes) {
        Ok(sections) => sections,
        Err(error) => return is_printable(&error),
    };
    let plain = |text: &[u8]| text.iter().copied().filter(|byte| *byte != b'\r').collect::<Vec<_>>();
    sections.iter().all(|section| {
        assert!(section.mode.is_none_or(|mode| mode <= 0o777));
        assert!(section.old.iter().chain(&section.new).flatten().all(|name| name != ".."));
        let side = |without| {
            let lines = section.hunks.iter().flat_map(|hunk| &hunk.lines).filter(|line| line.sign != without);
            let whole =
                |line: &HunkLine<'_>| [line.text, if line.lacks_newline { b"" } else { b"\n" }].concat();
            lines.flat_map(whole).collect::<Vec<_>>()
        };
        match merge::apply(&side(Sign::Add), section, &mut merge::SearchBudget::full()) {
            Ok(merged) if section.hunks.len() == 1 => assert_eq!(plain(&merged), plain(&side(Sign::Remove))),
            Ok(_) => {}
            Err(error) => return is_printable(&error),
        }
        true
    })
}

/// An interpreter's reply, whole or as the records of its only part. One that is accepted is bounded, and names no
/// file outside the workspace.
pub fn cell(bytes: &[u8]) -> bool {
    let length = u32::try_from(bytes.len()).unwrap_or(0).to_le_bytes();
    cell_parts(bytes) | cell_parts(&[&[0; 4], &length, bytes].concat())
}

fn cell_parts(bytes: &[u8]) -> bool {
    use crate::language::cells::{Progress, ReplyParser};
    let (mut parser, mut unread, mut progress) =
        (ReplyParser::new(0), Vec::new(), Some(Progress::Incomplete));
    for piece in bytes.chunks(61) {
        let shown = parser.reply.displays.clone();
        unread.extend(piece);
        progress = parser.advance(&mut unread);
        assert!(parser.reply.displays.starts_with(&shown), "a display changed after it was passed on");
        if progress != Some(Progress::Incomplete) {
            break;
        }
    }
    let reply = parser.reply;
    let mut parts = reply.files.iter().flat_map(|file| std::path::Path::new(file).components());
    assert!(parts.all(|part| matches!(part, std::path::Component::Normal(_))), "{:?}", reply.files);
    assert!(reply.displays.len() <= 100 && reply.files.len() <= 1000);
    assert!(reply.error.is_none_or(|error| error.frames.len() <= 100));
    progress == Some(Progress::Complete)
}

/// Every message that a process takes from one that it does not trust.
pub fn wire(bytes: &[u8]) -> bool {
    let accepted = [
        is_stable::<FromInit>(bytes),
        is_stable::<FromCommand>(bytes),
        is_stable::<Result<ExitReport>>(bytes),
        is_stable::<ToLauncher>(bytes),
        is_stable::<SandboxControl>(bytes),
        is_stable::<CommandControl>(bytes),
        is_stable::<Vec<wire::files::Fingerprint>>(bytes),
        is_stable::<(std::ffi::OsString, wire::files::FileStat)>(bytes),
        wire::files::read_frame(&mut &bytes[..]).is_ok(),
    ];
    accepted.contains(&true)
}

/// A message never grows as it is read, and means the same when it is sent on.
fn is_stable<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> bool {
    let Ok(message) = wire::decode::<T>(bytes) else { return false };
    let encode = |message: &T| postcard::to_stdvec(message).expect("a message encodes");
    let encoded = encode(&message);
    assert!(encoded.len() <= bytes.len() + 16);
    assert_eq!(encode(&wire::decode(&encoded).expect("a message reads back")), encoded);
    true
}

/// Checks that an error is safe to print, and returns false.
fn is_printable(error: &Error) -> bool {
    let message = error.to_string();
    assert!(!message.is_empty() && !message.contains(char::is_control), "{message:?}");
    false
}
