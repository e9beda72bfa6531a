//! `stockade changes`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, Subcommand, ValueHint};
use serde::Serialize;
use stockade::{ChangeStore, Changes, Error, ErrorCode, Result};

use crate::cli::options::HostOptions;
use crate::cli::signals::Signals;
use crate::console::changes::{extent, folders, is_flagged, shown};
use crate::console::{self, StdStream};
use crate::logging::{LogLevel, LogOptions};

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
    /// Leave out the changes at or beneath this path
    #[arg(long, value_name = "PATH", value_hint = ValueHint::AnyPath)]
    except: Vec<PathBuf>,
}

impl Selection {
    /// The paths to ask the store for. None means all.
    async fn resolve(&self, store: &ChangeStore) -> Result<Vec<PathBuf>> {
        if self.except.is_empty() {
            return Ok(self.paths.clone());
        }
        let host_paths = async |paths| {
            let files = store.get(&self.set.id, &borrowed(paths)).await?.files;
            Ok::<_, Error>(BTreeSet::from_iter(files.into_iter().map(|file| file.folder.join(file.path))))
        };
        let (chosen, left_out) = (host_paths(&self.paths).await?, host_paths(&self.except).await?);
        // A listed folder would bring all that is beneath it.
        let is_apart =
            |path: &PathBuf| left_out.range(path.clone()..).next().is_none_or(|next| !next.starts_with(path));
        let paths = Vec::from_iter(chosen.into_iter().filter(is_apart));
        match paths.is_empty() {
            true => Err(Error::new(ErrorCode::NotFound, "that leaves no change").with_field("--except")),
            false => Ok(paths),
        }
    }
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
            Self::Show(selection @ Selection { set, .. }) => {
                let paths = &selection.resolve(store).await?;
                let changes = store.get(&set.id, &borrowed(paths)).await?;
                let diff = store.diff(&set.id, &borrowed(paths)).await?;
                self.format(&Shown { changes: &changes, diff: &diff }, || shown(&changes, &diff))
            }
            Self::Apply(selection @ Selection { set, .. }) => {
                let paths = &selection.resolve(store).await?;
                let applied = apply(store, &set.id, &borrowed(paths), &mut Signals::watch()?).await?;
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

/// One signal does not leave the folder half changed. A second gives up, as a crash would.
pub async fn apply(store: &ChangeStore, id: &str, paths: &[&Path], signals: &mut Signals) -> Result<Changes> {
    let given_up = async {
        signals.next().await;
        console::print_note(
            "finishing the apply. Interrupt again to leave that to the next `stockade changes`",
        );
        signals.next().await;
    };
    tokio::select! {
        applied = store.apply(id, paths) => applied,
        () = given_up => Err(Error::new(ErrorCode::Internal, "interrupted while the changes were applied")
            .with_hint("Run `stockade changes list`, which finishes or undoes that")),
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
