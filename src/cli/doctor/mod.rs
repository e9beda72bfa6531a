//! `stockade doctor`: sets a sandbox up for real, then looks at each layer from inside it.

mod images;
mod probes;
mod warnings;

use clap::Args;
use images::ImageFinding;
use serde::Serialize;
use stockade::{Builder, Layer, Policy, Result, Stockade};

use crate::cli::options::HostOptions;
use crate::console::{self, StdStream};
use crate::flags::flag;

const LAYERS: [Layer; 6] =
    [Layer::Namespaces, Layer::Identity, Layer::Root, Layer::Landlock, Layer::Seccomp, Layer::Cgroup];
const UNTRIED: &str = "no sandbox could be made to try it in";

#[derive(Args)]
pub struct Doctor {
    /// Print the findings as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    host: HostOptions,
}

#[derive(Serialize)]
struct Report {
    ok: bool,
    layers: Vec<Finding>,
    images: ImageFinding,
    /// Host settings that weaken the sandbox even though every layer applies.
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct Finding {
    layer: Layer,
    status: LayerStatus,
    /// The evidence, or the cause of a failure.
    detail: String,
    fix: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum LayerStatus {
    Ok,
    Failed,
    Waived,
    Untried,
}

impl Doctor {
    pub async fn execute(self) -> Result<u8> {
        let waived = self.host.waived().map(|layer| Finding::new(layer, LayerStatus::Waived, "by --without"));
        let report = check_layers(self.host.builder(), waived.collect()).await?;
        let text = if self.json { console::json_line(&report)? } else { report.text() };
        console::print_result(StdStream::Stdout, text, u8::from(!report.ok))
    }
}

/// If a layer that can be waived fails, tries again without it, so that one run finds as many faults as it
/// can.
async fn check_layers(mut builder: Builder, mut findings: Vec<Finding>) -> Result<Report> {
    loop {
        let error = match try_layers(builder.clone(), &mut findings).await {
            Ok(images) => return Ok(Report::new(findings, images)),
            Err(error) => error,
        };
        let Some(layer) = error.layer().filter(|layer| !is_known(&findings, *layer)) else {
            return Err(error);
        };
        let error = error.reword(flag);
        findings
            .push(Finding { fix: error.hint(), ..Finding::new(layer, LayerStatus::Failed, error.cause()) });
        if !matches!(layer, Layer::Cgroup | Layer::Landlock) {
            let images = ImageFinding { status: LayerStatus::Untried, detail: UNTRIED.into(), fix: None };
            return Ok(Report::new(findings, images));
        }
        builder = builder.without(layer);
    }
}

async fn try_layers(builder: Builder, findings: &mut Vec<Finding>) -> Result<ImageFinding> {
    let stockade = builder.build().await?;
    let probed = probe_remaining(&stockade, findings).await;
    stockade.shutdown().await;
    probed
}

async fn probe_remaining(stockade: &Stockade, findings: &mut Vec<Finding>) -> Result<ImageFinding> {
    let sandbox = stockade.sandbox_for(&Policy::default(), &probes::shell("").into()).await?;
    // The sandbox above mounts no toolchain, so also try one that mounts them all.
    if let Err(error) = stockade.sandbox(&Policy::default()).await {
        let cause = format!("no sandbox with the installed toolchains can be built: {}", error.reword(flag));
        let fix =
            "`stockade languages` shows which toolchain is at fault. Move it, or correct its definition";
        findings.push(Finding::failed(Layer::Root, &cause, fix));
    }
    for layer in LAYERS {
        if !is_known(findings, layer) {
            findings.push(match probes::probe(layer, &sandbox).await? {
                Ok(evidence) => Finding::new(layer, LayerStatus::Ok, &evidence),
                Err(fault) => Finding::failed(layer, &fault, probes::FIX),
            });
        }
    }
    Ok(images::probe(stockade).await)
}

fn is_known(findings: &[Finding], layer: Layer) -> bool {
    findings.iter().any(|finding| finding.layer == layer)
}

impl Finding {
    fn new(layer: Layer, status: LayerStatus, detail: &str) -> Self {
        Self { layer, status, detail: detail.into(), fix: None }
    }

    fn failed(layer: Layer, cause: &str, fix: &str) -> Self {
        Self { fix: Some(fix.into()), ..Self::new(layer, LayerStatus::Failed, cause) }
    }
}

impl Report {
    fn new(mut findings: Vec<Finding>, images: ImageFinding) -> Self {
        let ok = findings.iter().all(|finding| finding.status != LayerStatus::Failed);
        let take = |layer| match findings.iter().position(|finding| finding.layer == layer) {
            Some(index) => findings.swap_remove(index),
            None => Finding::new(layer, LayerStatus::Untried, UNTRIED),
        };
        Self { ok, layers: LAYERS.map(take).into(), images, warnings: warnings::all() }
    }

    fn text(&self) -> String {
        let layer = |found: &Finding| row(found.layer, found.status, &found.detail, found.fix.as_deref());
        let layers: String = self.layers.iter().map(layer).collect();
        let images = row("images", self.images.status, &self.images.detail, self.images.fix.as_deref());
        let verdict = match (self.ok, self.images.status) {
            (true, LayerStatus::Ok) => "This host can run sandboxes.",
            (true, _) => "This host can run sandboxes. Those of an image need the fix above.",
            (false, _) => "Fix what failed, then try again.",
        };
        let warning = |text: &String| format!("\nWarning: {}\n", console::escape(text));
        let warnings: String = self.warnings.iter().map(warning).collect();
        format!("{layers}{images}{warnings}\n{verdict}\n")
    }
}

fn row(name: impl std::fmt::Display, status: LayerStatus, detail: &str, fix: Option<&str>) -> String {
    let status = match status {
        LayerStatus::Ok => "ok",
        LayerStatus::Failed => "FAILED",
        LayerStatus::Waived => "waived",
        LayerStatus::Untried => "untried",
    };
    let fix = fix.map(|fix| format!("{:21}Fix: {}\n", "", console::escape(fix)));
    format!("{name:12}{status:9}{}\n{}", console::escape(detail), fix.unwrap_or_default())
}
