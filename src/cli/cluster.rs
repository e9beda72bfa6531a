//! `stockade cluster`.

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueHint};
use stockade::Result;

use crate::console::{self, StdStream};
use crate::service::cluster_admin::{self, ImportReport, NodeReport};

#[derive(Subcommand)]
pub enum ClusterCommand {
    /// List the nodes, with their state and load
    Nodes(Options),
    /// Copy a stopped host's snapshots, blobs, saved sandboxes, jobs and usage into the cluster
    Import {
        /// The host's state folder
        #[arg(value_name = "DIR", value_hint = ValueHint::DirPath)]
        folder: PathBuf,
        #[command(flatten)]
        options: Options,
    },
}

#[derive(Args)]
pub struct Options {
    /// The config that the nodes have
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    config: PathBuf,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
}

impl ClusterCommand {
    pub fn wants_json(&self) -> bool {
        let (Self::Nodes(options) | Self::Import { options, .. }) = self;
        options.json
    }

    pub async fn execute(self) -> Result<u8> {
        let answer = match &self {
            Self::Nodes(options) => match cluster_admin::nodes(&options.config).await? {
                nodes if options.json => console::json_line(&serde_json::json!({"nodes": nodes}))?,
                nodes => {
                    let heading = [
                        "ADDRESS",
                        "STATE",
                        "RELEASE",
                        "SETUP",
                        "STARTED",
                        "USED",
                        "SANDBOXES",
                        "JOBS",
                        "ID",
                    ];
                    console::table(heading, nodes.into_iter().map(cells))
                }
            },
            Self::Import { folder, options } => match cluster_admin::import(&options.config, folder).await? {
                report if options.json => console::json_line(&report)?,
                ImportReport { snapshots, blobs, sandboxes, jobs } => {
                    format!(
                        "Imported snapshots: {snapshots}, blobs: {blobs}, sandboxes: {sandboxes}, jobs: {jobs}.\n"
                    )
                }
            },
        };
        console::print_result(StdStream::Stdout, answer, 0)
    }
}

fn cells(
    NodeReport { id, address, state, release, setup, started, utilization, sandboxes, jobs }: NodeReport,
) -> [String; 9] {
    let used = format!("{:.0}%", utilization * 100.0);
    [address, state, release, setup, started, used, sandboxes.to_string(), jobs.to_string(), id]
        .map(|cell| console::escape(&cell))
}
