//! `stockade image`.

use std::ffi::OsString;

use clap::{Args, Subcommand, ValueHint};
use serde::Serialize;
use stockade::{Image, Policy, Result, Stockade};

use crate::cli::image_build::ImageBuild;
use crate::cli::options::{self, HostOptions};
use crate::cli::progress;
use crate::cli::signals::Signals;
use crate::console::{self, EXIT_FAILED, StdStream};

/// `sha256:` and as many digits as Docker shows.
const SHORT_DIGEST: usize = 19;

#[derive(Subcommand)]
pub enum ImageCommand {
    /// Build an image from a Dockerfile, with each RUN in a sandbox
    Build(Box<ImageBuild>),
    #[command(flatten)]
    Cache(Box<CacheCommand>),
}

#[derive(Subcommand)]
pub enum CacheCommand {
    /// Put an image in the cache, or follow its tag if that has moved
    Pull(Pull),
    /// List the images in the cache
    List(CommonOptions),
    /// Remove an image from the cache, with the layers that no other has
    Remove(Remove),
}

#[derive(Args)]
pub struct Pull {
    /// A registry's image such as python:3.12-slim, oci:DIR[:TAG] or docker-archive:FILE[:TAG]
    #[arg(value_name = "REF")]
    name: String,
    /// The policy whose image.cache and network.allow_private apply
    #[arg(long, value_name = "NAME|FILE", value_hint = ValueHint::FilePath)]
    policy: Option<OsString>,
    /// Let the pull reach this private host, also by plain HTTP
    #[arg(long, value_name = "HOST[:PORT]", value_hint = ValueHint::Hostname)]
    allow_private_host: Vec<String>,
    #[command(flatten)]
    common: CommonOptions,
}

#[derive(Args)]
pub struct Remove {
    /// The name that it was pulled or built with
    #[arg(value_name = "REF")]
    name: String,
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

impl ImageCommand {
    pub fn wants_json(&self) -> bool {
        match self {
            Self::Build(build) => build.json,
            Self::Cache(command) => command.common().json,
        }
    }

    pub async fn execute(self) -> Result<u8> {
        match self {
            Self::Build(build) => build.execute().await,
            Self::Cache(command) => command.execute().await,
        }
    }
}

impl CacheCommand {
    async fn execute(self) -> Result<u8> {
        let stockade = self.common().host.builder().build().await?;
        let mut signals = Signals::watch()?;
        let answer = tokio::select! {
            answer = self.answer(&stockade) => Some(answer),
            () = signals.next() => None,
        };
        stockade.shutdown().await;
        match answer {
            Some(answer) => console::print_result(StdStream::Stdout, answer?, 0),
            None => Ok(signals.status().unwrap_or(EXIT_FAILED)),
        }
    }

    async fn answer(&self, stockade: &Stockade) -> Result<String> {
        match self {
            Self::Pull(pull) => {
                let policy = pull.policy()?;
                let image =
                    progress::pulling(stockade, &pull.name, async |images| images.pull(&policy).await)
                        .await?;
                self.format(&image, format!("{} {}\n", console::escape(&image.name), image.digest))
            }
            Self::List(_) => {
                let images = stockade.images().list().await?;
                self.format(&images, table(&images))
            }
            Self::Remove(remove) => {
                stockade.images().remove(&remove.name).await?;
                self.format(&serde_json::json!({ "ok": true }), String::new())
            }
        }
    }

    fn format(&self, json: &impl Serialize, text: String) -> Result<String> {
        if self.common().json { console::json_line(json) } else { Ok(text) }
    }

    fn common(&self) -> &CommonOptions {
        match self {
            Self::Pull(Pull { common, .. }) | Self::List(common) | Self::Remove(Remove { common, .. }) => {
                common
            }
        }
    }
}

impl Pull {
    fn policy(&self) -> Result<Policy> {
        let policy = options::find_policy(self.policy.as_deref())?.image(&self.name);
        options::allow_each(
            policy,
            &self.allow_private_host,
            Policy::allow_private_host,
            "--allow-private-host",
        )
    }
}

fn table(images: &[Image]) -> String {
    let cells = |image: &Image| {
        let origin = if image.built { "built" } else { "pulled" };
        let digest = image.digest.chars().take(SHORT_DIGEST).collect();
        [console::escape(&image.name), digest, progress::size(image.size_bytes), origin.into()]
    };
    console::table(["NAME", "DIGEST", "SIZE", "ORIGIN"], images.iter().map(cells))
}
