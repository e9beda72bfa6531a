//! Notes on paths that a failed run's output calls missing, and that the host has.
//!
//! Only the command does this, since its user can see the host's files anyway. The run is over by then, and the paths
//! are looked up in a new sandbox in which nothing runs, so no guest learns the answers.

use std::fs::File;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Mode, OFlags, PROC_SUPER_MAGIC, fstatfs};
use stockade::{Command, ErrorCode, ExecOutput, Policy, Sandbox, Stage, Status, Stockade, Task};

/// How much of the end of each stream is searched.
const TAIL_BYTES: usize = 16 << 10;
const MAX_PATH_BYTES: usize = 512;
/// The most paths that are looked up.
const MAX_PATHS: usize = 16;
const MAX_NOTES: usize = 3;
const MAX_LINKS: usize = 8;
/// For the host's lookups, which hang on a filesystem that does not answer.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// In lower case. Only a line with one of these is searched.
const COMPLAINTS: [&str; 12] = [
    "no such",
    "not found",
    "notfound",
    "not exist",
    "n't exist",
    "enoent",
    "cannot",
    "can't",
    "could not",
    "couldn't",
    "unable to",
    "not a git repository",
];
/// The host's files of these names are not what a guest is after.
const OWN: [&str; 6] = ["/dev", "/proc", "/sys", "/workspace", "/home/sandbox", "/run/stockade"];
/// Nor, in an image, are these.
const IMAGE_OWN: [&str; 7] = ["/bin", "/etc", "/lib", "/lib64", "/sbin", "/usr", "/var"];

/// The end of a stream.
#[derive(Default)]
pub struct Tail(Vec<u8>);

impl Tail {
    pub fn push(&mut self, bytes: &[u8]) {
        let bytes = &bytes[bytes.len().saturating_sub(TAIL_BYTES)..];
        if self.0.len() + bytes.len() > 2 * TAIL_BYTES {
            self.0.drain(..self.0.len() - TAIL_BYTES);
        }
        self.0.extend(bytes);
    }
}

/// What the run was made from.
pub struct Request<'a> {
    pub stockade: &'a Stockade,
    pub policy: &'a Policy,
    pub task: &'a Task,
}

/// A path that the host has.
struct HostPath {
    /// As the guest named it.
    named: PathBuf,
    /// Each link on the way, with the whole path as it reads at that point.
    links: Vec<(PathBuf, PathBuf)>,
    real: PathBuf,
    /// The repository's folder, if this is a linked worktree's part of it.
    repository: Option<PathBuf>,
}

/// `streamed` holds the ends of stderr and stdout, which `out` may not have kept.
pub async fn notes(
    Request { stockade, policy, task }: Request<'_>,
    out: &ExecOutput,
    mut streamed: [Tail; 2],
) -> Vec<String> {
    // A note that no key governs, such as the one on system packages, is the better advice.
    let has_advice = out.status == Status::Exited && out.notes.iter().any(|note| note.key.is_none());
    if out.success()
        || has_advice
        || out.stage == Stage::Install
        || !matches!(out.status, Status::Exited | Status::Signaled)
    {
        return Vec::new();
    }
    for (tail, kept) in streamed.iter_mut().zip([&out.stderr, &out.stdout]) {
        if tail.0.is_empty() {
            tail.push(kept.bytes());
        }
    }
    let has_image = policy.image_name().is_some();
    let found = find_on_host(paths_in(&streamed), has_image).await;
    if found.is_empty() {
        return Vec::new();
    }
    let Ok(sandbox) = stockade.sandbox_for(policy, task).await else { return Vec::new() };
    let mut missing = Vec::new();
    for path in found {
        if missing.len() < MAX_NOTES
            && sandbox.stat(&path.named).await.is_err_and(|error| error.code() == ErrorCode::NotFound)
            && !sandbox.is_stopped()
        {
            missing.push(path);
        }
    }
    let agent = if missing.is_empty() || has_image { None } else { agent_sandbox(stockade).await };
    let mut notes = Vec::new();
    for path in &missing {
        notes.extend(note(path, &sandbox, agent.as_ref()).await);
    }
    notes.dedup();
    notes
}

async fn agent_sandbox(stockade: &Stockade) -> Option<Sandbox> {
    stockade.sandbox_for(&Policy::named("agent").ok()?, &Command::new("true").into()).await.ok()
}

async fn note(path: &HostPath, sandbox: &Sandbox, agent: Option<&Sandbox>) -> Option<String> {
    let named = &path.named;
    if let Some(repository) = &path.repository {
        return Some(format!(
            "this git worktree's repository is outside the sandbox. Add --ro {0}, or --rw {0} to commit",
            argument(repository)?
        ));
    }
    // The guest follows the links that it has, so the mount goes where they end.
    let mut place = &path.real;
    for (link, whole) in &path.links {
        let entries = sandbox.list_dir(link.parent()?).await.unwrap_or_default();
        if !entries.iter().any(|entry| Some(&*entry.name) == link.file_name()) {
            place = whole;
            break;
        }
    }
    let other = match agent {
        Some(agent) if agent.stat(named).await.is_ok() => "use --policy agent or ",
        _ => "",
    };
    let place = argument(place)?;
    Some(format!(
        "the host has {named:?} and the sandbox does not. If the program should read it, {other}add --ro {place}"
    ))
}

/// The absolute paths in the lines that complain, the last line first.
fn paths_in(tails: &[Tail]) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for text in tails.iter().map(|tail| String::from_utf8_lossy(&tail.0)) {
        let complains = |line: &&str| {
            let line = line.to_ascii_lowercase();
            COMPLAINTS.iter().any(|complaint| line.contains(complaint))
        };
        for line in text.lines().rev().filter(complains) {
            let is_quote = |c: char| "'\"`‘’“”".contains(c);
            // A path with a space is whole only between quotes or colons.
            let phrases = line.split(|c| is_quote(c) || c == ':').map(str::trim);
            let words = line.split(|c: char| is_quote(c) || c.is_whitespace() || ":;,=()[]<>".contains(c));
            for word in phrases.chain(words.map(|word| word.trim_end_matches(['.', '!']))) {
                let path = PathBuf::from(word);
                if path.is_absolute() && word.len() <= MAX_PATH_BYTES && !paths.contains(&path) {
                    paths.push(path);
                }
                if paths.len() == MAX_PATHS {
                    return paths;
                }
            }
        }
    }
    paths
}

async fn find_on_host(paths: Vec<PathBuf>, has_image: bool) -> Vec<HostPath> {
    if paths.is_empty() {
        return Vec::new();
    }
    let is_mountable = move |path: &Path| {
        let mut own = OWN.iter().chain(IMAGE_OWN.iter().filter(|_| has_image));
        path.parent().is_some() && !own.any(|folder| path.starts_with(folder))
    };
    let lookups = tokio::task::spawn_blocking(move || {
        let found = paths.into_iter().filter(|path| is_mountable(path)).filter_map(resolve);
        found.filter(|path| is_mountable(&path.real)).collect()
    });
    tokio::time::timeout(LOOKUP_TIMEOUT, lookups).await.ok().and_then(Result::ok).unwrap_or_default()
}

/// One name at a time, to stop at an automount point: a lookup there would send the guest's text to a server.
fn resolve(named: PathBuf) -> Option<HostPath> {
    let (mut real, mut rest, mut links) = (PathBuf::new(), named.clone(), Vec::new());
    loop {
        let mut parts = rest.components();
        let Some(part) = parts.next() else { break };
        let mut after = parts.as_path().to_owned();
        if part == Component::ParentDir {
            _ = real.pop()
        } else {
            real.push(part)
        }
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let handle = File::from(rustix::fs::open(&real, flags, Mode::empty()).ok()?);
        let filesystem = fstatfs(&handle).ok()?.f_type;
        if filesystem == PROC_SUPER_MAGIC || i128::from(filesystem) == i128::from(libc::AUTOFS_SUPER_MAGIC) {
            return None;
        }
        if handle.metadata().ok()?.is_symlink() {
            if links.len() == MAX_LINKS {
                return None;
            }
            links.push((real.clone(), real.join(&after).components().collect()));
            after = real.read_link().ok()?.join(after);
            real.pop();
        }
        rest = after;
    }
    let is_worktree =
        real.parent().is_some_and(|above| above.ends_with("worktrees")) && real.join("commondir").is_file();
    let repository = named.ancestors().nth(2).filter(|_| is_worktree).map(Path::to_owned);
    Some(HostPath { named, links, real, repository })
}

/// A path as a shell word, unless `--ro` would take it for `PATH:AT`.
fn argument(path: &Path) -> Option<String> {
    let text = path.to_str().filter(|text| !text.contains(":/"))?;
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-+@".contains(c));
    Some(if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) })
}
