//! `stockade languages`.

use clap::Args;
use serde::Serialize;
use stockade::{ErrorCode, Language, Result, Stockade};
use tokio::task::JoinSet;

use crate::cli::options::HostOptions;
use crate::console::{self, StdStream};
use crate::flags::flag;

/// How many toolchains are asked for their versions at once.
const MAX_PARALLEL_PROBES: usize = 16;

#[derive(Args)]
pub struct Languages {
    /// Print the list as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    host: HostOptions,
}

#[derive(Serialize)]
struct LanguageRow {
    name: String,
    aliases: Vec<String>,
    extensions: Vec<String>,
    compiled: bool,
    installed: bool,
    path: Option<String>,
    version: Option<String>,
    /// What to install, or why the toolchain does not start.
    problem: Option<String>,
}

impl Languages {
    pub async fn execute(self) -> Result<u8> {
        let builder = self.host.builder();
        let mut rows: Vec<_> = builder.defined_languages()?.iter().map(LanguageRow::new).collect();
        rows.sort_by(|a, b| a.name.cmp(&b.name));
        let probe = async {
            let stockade = builder.build().await?;
            let probed = add_versions(&stockade, &mut rows).await;
            stockade.shutdown().await;
            probed
        };
        match probe.await {
            Err(error) if error.code() == ErrorCode::LayerUnavailable => {
                console::print_note(&format!("no versions are shown, because {}", error.reword(flag)));
            }
            other => other?,
        }
        console::print_result(
            StdStream::Stdout,
            if self.json { console::json_line(&rows)? } else { table(&rows) },
            0,
        )
    }
}

impl LanguageRow {
    fn new(language: &Language) -> Self {
        let path = language.locate().map(|path| path.display().to_string());
        Self {
            name: language.name().into(),
            aliases: language.aliases().into(),
            extensions: language.extensions().into(),
            compiled: language.is_compiled(),
            installed: path.is_ok(),
            problem: path.as_ref().err().map(ToString::to_string),
            path: path.ok(),
            version: None,
        }
    }

    fn cells(&self) -> [String; 5] {
        let extensions: Vec<_> = self.extensions.iter().map(|extension| format!(".{extension}")).collect();
        let toolchain: Vec<_> = self.path.iter().chain(&self.problem).map(String::as_str).collect();
        let version = self.version.clone().unwrap_or_default();
        [self.name.clone(), self.aliases.join(" "), extensions.join(" "), version, toolchain.join(": ")]
            .map(|cell| if cell.is_empty() { "-".into() } else { console::escape(&cell) })
    }
}

async fn add_versions(stockade: &Stockade, rows: &mut [LanguageRow]) -> Result<()> {
    for rows in rows.chunks_mut(MAX_PARALLEL_PROBES) {
        let mut probes = JoinSet::new();
        for (index, row) in rows.iter().enumerate().filter(|(_, row)| row.installed) {
            let (stockade, name) = (stockade.clone(), row.name.clone());
            probes.spawn(async move { (index, stockade.language_version(&name).await) });
        }
        for (index, version) in probes.join_all().await {
            match version {
                Ok(version) => rows[index].version = Some(version),
                Err(error) if error.code() == ErrorCode::LayerUnavailable => return Err(error),
                Err(error) => rows[index].problem = Some(error.reword(flag).to_string()),
            }
        }
    }
    Ok(())
}

fn table(rows: &[LanguageRow]) -> String {
    console::table(
        ["LANGUAGE", "ALIASES", "EXTENSIONS", "VERSION", "TOOLCHAIN"],
        rows.iter().map(LanguageRow::cells),
    )
}
