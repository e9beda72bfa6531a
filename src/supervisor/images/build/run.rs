//! `RUN`: a command in a sandbox of the layers so far, whose changes become the next layer.

use std::sync::Arc;

use super::{BuildEvent, ImageBuilder};
use crate::error::{Hint, Setting};
use crate::image::dockerfile::{RunStep, Step};
use crate::image::{ImageConfig, ImageRecord, Layer};
use crate::supervisor::images::layers::Reserved;
use crate::supervisor::images::pull::CachedImage;
use crate::{Background, Command, Error, Event, ExecOutput, Result, Sandbox, Status};

/// On a mount of the sandbox's own, so that it is not among the changes.
const SCRIPT: &str = "/dev/shm/stockade-script";
/// The workspace where no `WORKDIR` gives one. Every sandbox has this folder, so the step sees none that the image
/// lacks, and can make `/workspace` itself.
const NO_WORKSPACE: &str = "/dev";

impl ImageBuilder<'_> {
    pub(super) async fn run(&self, step: &Step, run: &RunStep, parents: &[Arc<Layer>]) -> Result<Arc<Layer>> {
        let key = self.cache.key(parents, &(run, self.policy.variables()))?;
        // `apt-get update` succeeds with no network. Such a layer must not outlast the allowlist that it was made under.
        let under_allowlist = (&key, self.policy.allowlist().fingerprint());
        let cached = |layer| {
            self.report_step(step, true);
            Ok(layer)
        };
        let for_any = match self.images.reserve_layer(parents, &key).await? {
            Reserved::Ready(layer) => return cached(layer),
            Reserved::Missing(reservation) => reservation,
        };
        let for_allowlist = match self.images.reserve_layer(parents, &under_allowlist).await? {
            Reserved::Ready(layer) => return cached(layer),
            Reserved::Missing(reservation) => reservation,
        };
        self.report_step(step, false);
        let sandbox = self.sandbox(run, parents).await?;
        let out = self.execute(&sandbox, run).await?;
        if !out.success() {
            sandbox.stop().await;
            return Err(failure(&out));
        }
        let was_refused = out.denials.iter().any(|denial| denial.reason.is_some());
        out.notes
            .into_iter()
            .filter(|note| note.key != Some("output"))
            .for_each(|note| self.build.report(&BuildEvent::Note(note)));
        let mut draft = self
            .images
            .draft(self.policy, parents, if was_refused { for_allowlist } else { for_any })
            .await?;
        draft.step = Some(key);
        let changed = sandbox.clone();
        let layer = draft.unpack(None, move |stream| async move { changed.write_layer(stream).await }).await;
        sandbox.stop().await;
        layer
    }

    async fn sandbox(&self, run: &RunStep, parents: &[Arc<Layer>]) -> Result<Sandbox> {
        let stockade = &self.images.stockade;
        // With one id, the sandbox is that user's alone.
        let user = if stockade.engine.planner.has_host_root || run.user.is_empty() { "0" } else { &run.user };
        let policy = self.policy.clone().for_build_step(user).background(Background::Kill);
        let working_dir =
            if ["", "/"].contains(&&*run.working_dir) { NO_WORKSPACE } else { &run.working_dir };
        let config = ImageConfig { working_dir: working_dir.into(), ..ImageConfig::default() };
        let record = ImageRecord { name: "the image so far".into(), config, ..ImageRecord::default() };
        let root = self.images.set_up(&policy, CachedImage { record, layers: parents.to_vec() }).await?;
        stockade.sandbox_on(&policy, Some(root.into())).await
    }

    async fn execute(&self, sandbox: &Sandbox, run: &RunStep) -> Result<ExecOutput> {
        let mut command = Command::new(&run.argv[0]).args(&run.argv[1..]).stdin([]).merge_output();
        command = command.cwd(if run.working_dir.is_empty() { "/" } else { &run.working_dir });
        command = run.variables.iter().fold(command, |command, (name, value)| command.env(name, value));
        if !run.user.is_empty() && self.images.stockade.engine.planner.has_host_root {
            command = command.user(&run.user);
        }
        if let Some(script) = &run.script {
            sandbox.write_file(SCRIPT, script.as_bytes()).await?;
            command = command.arg(SCRIPT);
        }
        let mut child = sandbox.spawn(command).await?;
        while let Some(Event::Stdout(chunk) | Event::Stderr(chunk)) = child.next_event().await {
            self.build.report(&BuildEvent::Output(chunk));
        }
        child.wait().await
    }
}

/// Says why a step failed, and names the setting that is most likely to mend it.
fn failure(out: &ExecOutput) -> Error {
    let mut causes = vec![match out.status {
        Status::Exited => format!("RUN exited with status {}", out.exit_code),
        _ => "RUN did not finish".into(),
    }];
    let mut hint = None;
    for note in
        out.notes.iter().filter(|note| note.key != Some("output") || out.status == Status::OutputLimit)
    {
        causes.push(note.refusal().map_or(&*note.text, Error::cause).into());
        let limit = note
            .key
            .filter(|key| ["timeout", "cpu_time", "memory", "processes", "disk", "output"].contains(key));
        let raise = limit.map(|key| Hint::using("Raise the limit", Setting::Limit(key.into())));
        hint = hint.or(raise).or(note.refusal().map(Error::remedies));
    }
    Error::request(causes.join("; ")).with_remedies(hint.unwrap_or_default())
}
