//! Notes for installs that cannot work in a sandbox, which are known by what their programs print.

use std::borrow::Cow;

use super::Policy;
use crate::{Note, Output, Stage};

/// How much of a stream's end is read.
const TAIL: usize = 4 << 10;

/// Each is the start and a later part of one line.
type Signs = &'static [(&'static str, &'static str)];

const APT: Signs = &[("E: ", "/var/lib/dpkg/lock"), ("E: ", "/var/lib/apt/lists")];
const SUDO: Signs = &[
    ("", " sudo: command not found"),
    ("", " sudo: not found"),
    ("sudo: ", "no new privileges"),
    ("sudo: ", "must be owned by uid 0"),
    ("sudo: ", "effective uid is not 0"),
];
const NOT_ROOT: Signs = &[("dpkg: ", "requires superuser privilege"), ("Error: ", "superuser privileges")];
const READ_ONLY: Signs = &[
    ("ERROR: Could not install packages", "Read-only file system"),
    ("error: externally-managed-environment", ""),
    ("error: The interpreter at ", "is externally managed"),
    ("  Caused by: ", "Read-only file system"),
    ("npm ", "code EROFS"),
    ("npm ", "mkdir '/usr/"),
];
const USER_SITE: Signs = &[("ERROR: Can not perform a '--user' install", "")];

/// A pipe to `tail` hides an exit code, so these do not wait for a failure.
pub(super) fn notes(policy: &Policy, streams: [&Output; 2]) -> Vec<Note> {
    let tails = streams.map(tail);
    let shows = |signs: Signs| {
        let is_sign =
            |line: &str| signs.iter().any(|(start, part)| line.starts_with(start) && line.contains(part));
        tails.iter().flat_map(|tail| tail.lines()).any(is_sign)
    };
    if policy.has_image() {
        let text = match policy.allows_root() {
            true => shows(SUDO)
                .then_some("sudo cannot raise a user in a sandbox. Run the command as root, without it"),
            false => (shows(SUDO) || shows(APT) || shows(NOT_ROOT)).then_some(
                "this sandbox has no root user. Set image.user = \"root\" in a policy, or pass --user root",
            ),
        };
        return Vec::from_iter(text.map(|text| Note::new(text.into(), None, Stage::Run)));
    }
    let texts = [
        shows(SUDO).then(|| format!("a sandbox has no root user, so run the command without sudo. In place of system packages, {}", remedy(policy))),
        shows(APT).then(|| {
            format!("system packages can be installed only on the host. In the sandbox, {}", remedy(policy))
        }),
        shows(READ_ONLY)
            .then(|| format!("the host's toolchains are read-only. To install, {}", remedy(policy))),
        shows(USER_SITE).then(|| "this Python is in a venv of its own. Install without --user".into()),
    ];
    texts.into_iter().flatten().map(|text| Note::new(text, None, Stage::Run)).collect()
}

/// Go and Node write the C library's words in lower case.
pub(super) fn shows_no_space(streams: [&Output; 2]) -> bool {
    streams.map(tail).iter().any(|tail| tail.contains("o space left on device"))
}

fn tail(stream: &Output) -> Cow<'_, str> {
    let bytes = stream.bytes();
    String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(TAIL)..])
}

fn remedy(policy: &Policy) -> &'static str {
    match (policy.installs_at_home(), policy.has_network()) {
        (true, _) => "use pip, uv, npm or cargo from PATH, with no other prefix",
        (false, true) => {
            "make a venv (python3 -m venv .venv) or run npm without -g, or else use a policy with \
             packages.writable, such as devbox"
        }
        (false, false) => {
            "use the packages that it was made with, or a policy that allows installs, such as devbox"
        }
    }
}
