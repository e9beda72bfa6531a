//! Building an image from a Dockerfile.
//!
//! `context` reads the host's files. Each step then becomes a layer in `copy` or `run`, unless `cache` has it.

mod cache;
mod context;
mod copy;
mod run;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use self::cache::{StepCache, digest_of};
use self::context::BuildContext;
use super::pull::CachedImage;
use super::{Image, Images};
use crate::error::excerpt;
use crate::image::dockerfile::{Action, Base, StageSteps, Stages, Step, at_line};
use crate::image::{Layer, Reference};
use crate::{Chunk, Error, Note, Policy, Result};

/// What [`Images::build`] builds.
///
/// ```no_run
/// # async fn example(stockade: stockade::Stockade) -> stockade::Result<()> {
/// use stockade::{Build, Policy};
///
/// let policy = Policy::named("build")?.allow_host("example.com");
/// let image = stockade.images().build(&policy, &Build::new("./task", "task:1").arg("VERSION", "2")).await?;
/// let sandbox = stockade.sandbox(&Policy::default().image(image.name)).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Build {
    context: PathBuf,
    tag: String,
    file: Option<PathBuf>,
    arguments: BTreeMap<String, String>,
    target: Option<String>,
    no_cache: bool,
    listener: Option<Listener>,
}

type Listener = Arc<dyn Fn(&BuildEvent) + Send + Sync>;

/// Something that happened in a [`Build`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum BuildEvent {
    /// An instruction that makes a layer starts, or is taken from the cache.
    #[non_exhaustive]
    Step {
        /// Its line in the Dockerfile, from 1.
        line: usize,
        /// Its text, or the start of that, on one line.
        instruction: String,
        /// Whether the cache has its layer, so that nothing runs.
        cached: bool,
    },
    /// A `RUN` wrote to its standard output or its standard error.
    Output(Chunk),
    /// A `RUN` met a limit or a refusal, and succeeded all the same.
    Note(Note),
    /// No `ARG` has the name of this argument.
    UnusedArgument(String),
}

impl Build {
    /// Builds from the files in the folder `context`, and names the image `tag`, such as `task:1`.
    pub fn new(context: impl Into<PathBuf>, tag: impl Into<String>) -> Self {
        let (context, tag) = (context.into(), tag.into());
        Self {
            context,
            tag,
            file: None,
            arguments: BTreeMap::new(),
            target: None,
            no_cache: false,
            listener: None,
        }
    }

    /// Reads this file in place of the context's `Dockerfile`.
    #[must_use]
    pub fn file(self, file: impl Into<PathBuf>) -> Self {
        Self { file: Some(file.into()), ..self }
    }

    /// Gives an `ARG` its value.
    #[must_use]
    pub fn arg(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.arguments.insert(name.into(), value.into());
        self
    }

    /// Builds the stage of this name in place of the last.
    #[must_use]
    pub fn target(self, stage: impl Into<String>) -> Self {
        Self { target: Some(stage.into()), ..self }
    }

    /// Runs every step again. Later builds then take the new layers.
    #[must_use]
    pub fn no_cache(self, no_cache: bool) -> Self {
        Self { no_cache, ..self }
    }

    /// Has the build report to `listener`, and wait for it to return.
    #[must_use]
    pub fn on_event(self, listener: impl Fn(&BuildEvent) + Send + Sync + 'static) -> Self {
        Self { listener: Some(Arc::new(listener)), ..self }
    }

    fn report(&self, event: &BuildEvent) {
        self.listener.iter().for_each(|listener| listener(event));
    }

    fn full_tag(&self) -> Result<String> {
        match Reference::parse(&self.tag)? {
            reference if reference.is_local() || reference.digest().is_some() => {
                let cause = format!("\"{}\" names a path or a digest", excerpt(&self.tag));
                Err(Error::request(cause).with_hint("Give a name such as task:1"))
            }
            reference => Ok(reference.to_string()),
        }
    }
}

impl fmt::Debug for Build {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Build")
            .field("context", &self.context)
            .field("tag", &self.tag)
            .finish_non_exhaustive()
    }
}

impl Images {
    /// Builds an image from a Dockerfile, and puts it in the cache in place of any other with its tag.
    ///
    /// Each `RUN` has a sandbox of `policy` with [root inside](Policy::allow_root). The built-in policy `build` has
    /// limits that suit it. If the build fails or the future is dropped, the tag stays as it was.
    pub async fn build(&self, policy: &Policy, build: &Build) -> Result<Image> {
        let name = build.full_tag().map_err(|error| error.with_field("tag"))?;
        policy.check()?;
        let context = BuildContext::open(build, policy.image_table().cache()).await?;
        let builder = ImageBuilder {
            images: self,
            policy,
            build,
            cache: StepCache::open(self, build.no_cache).await?,
            context: &context,
            pulled: BTreeMap::new(),
            built: BTreeMap::new(),
        };
        let built = Box::pin(builder.build(name)).await.map_err(|error| error.within(&context.file_name))?;
        Ok(Image::from_record(&built.record))
    }
}

/// One build in progress.
struct ImageBuilder<'a> {
    images: &'a Images,
    policy: &'a Policy,
    build: &'a Build,
    context: &'a BuildContext,
    cache: StepCache,
    pulled: BTreeMap<String, CachedImage>,
    /// The layers of each finished stage, by its place in the file.
    built: BTreeMap<usize, Vec<Arc<Layer>>>,
}

impl ImageBuilder<'_> {
    async fn build(mut self, name: String) -> Result<CachedImage> {
        let stages = self.plan().await?;
        // Before any step runs, so that a missing file is reported at once.
        let mut hashes = BTreeMap::new();
        for step in stages.iter().flat_map(|stage| &stage.steps) {
            if let Action::Copy(copy) = &step.action
                && copy.from.is_none()
            {
                hashes
                    .insert(step.line, self.context.hash(&copy.patterns).await.map_err(at_line(step.line))?);
            }
        }
        let (mut layers, mut config) = Default::default();
        for stage in stages {
            (layers, config) = (self.layers_of(&stage.base).to_vec(), stage.config);
            for step in &stage.steps {
                let layer = match &step.action {
                    Action::Run(run) => self.run(step, run, &layers).await,
                    Action::Copy(copy) => {
                        self.copy(step, copy, hashes.get(&step.line).copied(), &layers).await
                    }
                };
                layers.push(layer.map_err(at_line(step.line))?);
            }
            self.built.insert(stage.index, layers.clone());
        }
        let digest = digest_of(&(&config, diff_ids(&layers)))?;
        self.images.save(name, digest, config, layers, true).await
    }

    /// Pulls the images that are named, since a step may use their variables.
    async fn plan(&mut self) -> Result<Vec<StageSteps>> {
        let Build { arguments, target, .. } = self.build;
        let stages = Stages::select(&self.context.dockerfile, arguments, target.as_deref())?;
        stages
            .unused_arguments()
            .for_each(|name| self.build.report(&BuildEvent::UnusedArgument(name.clone())));
        for (name, line) in &stages.images {
            let policy = self.policy.clone().image(self.context.locate(name));
            self.pulled.insert(name.clone(), self.images.cached(&policy).await.map_err(at_line(*line))?);
        }
        stages.steps(|name| self.pulled[name].record.config.clone())
    }

    fn layers_of(&self, base: &Base) -> &[Arc<Layer>] {
        match base {
            Base::Scratch => &[],
            Base::Stage(index) => &self.built[index],
            Base::Image(name) => &self.pulled[name].layers,
        }
    }

    fn report_step(&self, step: &Step, cached: bool) {
        self.build.report(&BuildEvent::Step { line: step.line, instruction: step.text.clone(), cached });
    }
}

fn diff_ids(layers: &[Arc<Layer>]) -> Vec<Option<&str>> {
    layers.iter().map(|layer| layer.record.diff_id.as_deref()).collect()
}
