//! `stockade changes`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, Subcommand, ValueHint};
use serde::Serialize;
use stockade::{ChangeKind, ChangeStore, ChangedFile, Changes, Result};

use crate::cli::options::HostOptions;
use crate::console::{self, StdStream};
use crate::logging::{LogLevel, LogOptions};

/// The most files that a summary lists, without counting those that it flags.
const MAX_LISTED: usize = 20;
const MAX_FLAGGED: usize = 50;

#[derive(Subcommand)]
pub enum ChangesCommand {
    /// List the sets of changes that wait
    List(CommonOptions),
    /// Print a set as a diff, and flag what this host would later run or follow
    Show(Selection),
    /// Make all of a set's changes on this host, or those at some paths
    Apply(Selection),
    /// Delete a set, and leave the folder as it is
    Discard(OneSet),
}

#[derive(Args)]
pub struct Selection {
    #[command(flatten)]
    set: OneSet,
    /// Only the changes at or beneath this path, which is relative to the reviewed folder
    #[arg(value_name = "PATH", value_hint = ValueHint::AnyPath)]
    paths: Vec<PathBuf>,
}

#[derive(Args)]
pub struct OneSet {
    /// As the run or `stockade changes list` gave it
    id: String,
    #[command(flatten)]
    common: CommonOptions,
}

#[derive(Args)]
pub struct CommonOptions {
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    host: HostOptions,
}

#[derive(Serialize)]
struct Shown<'a> {
    #[serde(flatten)]
    changes: &'a Changes,
    diff: &'a str,
}

impl ChangesCommand {
    pub fn wants_json(&self) -> bool {
        self.common().json
    }

    /// A signal ends it at once, like a crash: the next call finishes or undoes an apply.
    pub async fn execute(self) -> Result<u8> {
        LogOptions::default().install(LogLevel::Warn)?;
        let store = self.common().host.builder().lazy_change_store();
        let answer = self.answer(&store).await;
        store.close().await;
        console::print_result(StdStream::Stdout, answer?, 0)
    }

    async fn answer(&self, store: &ChangeStore) -> Result<String> {
        match self {
            Self::List(_) => {
                let sets = store.list().await?;
                self.format(&sets, || table(&sets))
            }
            Self::Show(Selection { set, paths }) => {
                let changes = store.get(&set.id, &borrowed(paths)).await?;
                let diff = store.diff(&set.id, &borrowed(paths)).await?;
                self.format(&Shown { changes: &changes, diff: &diff }, || shown(&changes, &diff))
            }
            Self::Apply(Selection { set, paths }) => {
                let applied = store.apply(&set.id, &borrowed(paths)).await?;
                self.format(&applied, || format!("Applied {}\n", extent(&applied)))
            }
            Self::Discard(set) => {
                store.discard(&set.id).await?;
                self.format(&serde_json::json!({ "ok": true }), String::new)
            }
        }
    }

    fn format(&self, json: &impl Serialize, text: impl FnOnce() -> String) -> Result<String> {
        if self.wants_json() { console::json_line(json) } else { Ok(text()) }
    }

    fn common(&self) -> &CommonOptions {
        match self {
            Self::List(common) => common,
            Self::Show(Selection { set, .. }) | Self::Apply(Selection { set, .. }) | Self::Discard(set) => {
                &set.common
            }
        }
    }
}

fn borrowed(paths: &[PathBuf]) -> Vec<&Path> {
    paths.iter().map(AsRef::as_ref).collect()
}

fn table(sets: &[Changes]) -> String {
    let cells = |set: &Changes| {
        let age = set.stored.map(|time| time.elapsed().unwrap_or_default().as_secs());
        let age = age.map(|age| humantime::format_duration(Duration::from_secs(age)).to_string());
        [
            set.id.clone().unwrap_or_default(),
            age.as_deref().and_then(|age| age.split(' ').next()).unwrap_or("-").into(),
            set.files.len().to_string(),
            set.files.iter().filter(is_flagged).count().to_string(),
            if set.folders.is_empty() { "(cannot be read)".into() } else { folders(set) },
        ]
    };
    console::table(["ID", "AGE", "FILES", "FLAGGED", "FOLDER"], sets.iter().map(cells))
}

/// The flagged files come again at the end, where a long diff cannot push them off the screen.
pub fn shown(changes: &Changes, diff: &str) -> String {
    let flagged = changes.files.iter().filter(is_flagged).map(|file| format!("  {}\n", line(changes, file)));
    let flagged = String::from_iter(flagged);
    format!("{diff}\n{}{}\n{flagged}", extent(changes), if flagged.is_empty() { "" } else { ". Flagged:" })
}

/// A line for each of the first files, with the flagged ones last.
pub fn summary(changes: &Changes) -> Vec<String> {
    let (flagged, plain): (Vec<_>, Vec<_>) = changes.files.iter().partition(is_flagged);
    let mut lines = Vec::new();
    for (files, most, rest) in [(plain, MAX_LISTED, "more"), (flagged, MAX_FLAGGED, "more that are flagged")]
    {
        lines.extend(files.iter().take(most).map(|file| format!("  {}", line(changes, file))));
        lines.extend((files.len() > most).then(|| format!("  and {} {rest}", files.len() - most)));
    }
    lines
}

/// Such as "3 changes in /home/a/project".
pub fn extent(changes: &Changes) -> String {
    let count = changes.files.len();
    format!("{count} {} in {}", if count == 1 { "change" } else { "changes" }, folders(changes))
}

fn folders(changes: &Changes) -> String {
    Vec::from_iter(changes.folders.iter().map(|folder| console::escape(&folder.to_string_lossy()))).join(", ")
}

fn is_flagged(file: &&ChangedFile) -> bool {
    file.warning.is_some() || file.conflict.is_some()
}

fn line(changes: &Changes, file: &ChangedFile) -> String {
    let kind = match file.kind {
        ChangeKind::Created => "created",
        ChangeKind::Deleted => "deleted",
        _ => "modified",
    };
    let path = if changes.folders.len() > 1 { file.folder.join(&file.path) } else { file.path.clone() };
    let flags =
        String::from_iter(file.warning.iter().chain(&file.conflict).map(|text| format!("  ! {text}")));
    format!("{kind:8} {path:?}{flags}")
}
