//! `stockade image build`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use clap::{Args, ValueHint};
use stockade::{Build, BuildEvent, Error, ErrorCode, PullProgress, Result};

use crate::cli::options::{HostOptions, PolicyOptions};
use crate::cli::signals::Signals;
use crate::cli::{progress, variables};
use crate::console::{self, StdStream, bad_request};
use crate::flags::flag;
use crate::logging::{LogLevel, LogOptions};

const POLICY: &str = "\
The policy is for the RUN steps, and is `build` unless you name another. It allows no network: add
--allow-host for each host that a step needs, or --allow-host '*' for every public one.";

#[derive(Args)]
#[command(after_help = POLICY, mut_arg("image", |it| it.hide(true)), mut_arg("user", |it| it.hide(true)))]
pub struct ImageBuild {
    /// The context: the folder with the Dockerfile and the files that it copies
    #[arg(value_name = "DIR", value_hint = ValueHint::DirPath)]
    context: PathBuf,
    /// The image's name, such as task:1
    #[arg(short, long, value_name = "NAME")]
    tag: String,
    /// The Dockerfile [default: DIR/Dockerfile]
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    file: Option<PathBuf>,
    /// Give an ARG a value, or that of your own variable if you give none
    #[arg(long, value_name = "NAME[=VALUE]")]
    build_arg: Vec<OsString>,
    /// Build this stage in place of the last
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Run every step again
    #[arg(long)]
    no_cache: bool,
    /// Print the image as one JSON object
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    policy: PolicyOptions,
    #[command(flatten)]
    host: HostOptions,
    #[command(flatten)]
    log: LogOptions,
}

impl ImageBuild {
    pub async fn execute(mut self) -> Result<u8> {
        self.log.install(LogLevel::Off)?;
        if self.policy.image.is_some() || self.policy.user.is_some() {
            return Err(bad_request("--image and --user do not apply to a build")
                .with_hint("Write FROM and USER in the Dockerfile"));
        }
        self.policy.policy.get_or_insert_with(|| "build".into());
        let policy = self.policy.load()?;
        let (printer, mut signals) = (Arc::new(Printer::default()), Signals::watch()?);
        let listener = printer.clone();
        let build = self.build()?.on_event(move |event| listener.print(event));
        let stockade = self.host.builder().build().await?;
        let listener = printer.clone();
        let images = stockade.images().on_progress(move |progress| listener.print_pull(progress));
        let outcome = tokio::select! {
            built = images.build(&policy, &build) => built,
            () = signals.next() => Err(printer.cancelled()),
        };
        printer.end_line();
        stockade.shutdown().await;
        match (outcome, signals.status()) {
            (Ok(image), _) if self.json => {
                console::print_result(StdStream::Stdout, console::json_line(&image)?, 0)
            }
            (Ok(image), _) => {
                console::print_result(StdStream::Stdout, format!("{} {}\n", image.name, image.digest), 0)
            }
            (Err(error), Some(status)) => Ok(status.max(console::report_error(&error, self.json))),
            (Err(error), None) if error.field() == Some("tag") => Err(error.with_field("--tag")),
            (Err(error), None) => Err(error),
        }
    }

    fn build(&self) -> Result<Build> {
        let mut build = Build::new(&self.context, &self.tag).no_cache(self.no_cache);
        for argument in &self.build_arg {
            let (name, value) =
                variables::resolve(argument).map_err(|error| error.with_field("--build-arg"))?;
            let texts = name.to_str().zip(value.to_str());
            let (name, value) =
                texts.ok_or_else(|| bad_request("it is not UTF-8").with_field("--build-arg"))?;
            build = build.arg(name, value);
        }
        Ok(self.target.iter().fold(self.file.iter().fold(build, Build::file), Build::target))
    }
}

/// Shows a build on stderr, which leaves stdout to its result.
#[derive(Default)]
struct Printer {
    /// Of the last step, or 0 before the first.
    line: AtomicUsize,
    /// The one that was last pulled.
    layer: AtomicUsize,
    is_mid_line: AtomicBool,
}

impl Printer {
    fn print(&self, event: &BuildEvent) {
        let note = match event {
            BuildEvent::Output(chunk) => {
                chunk
                    .bytes()
                    .last()
                    .inspect(|last| self.is_mid_line.store(**last != b'\n', Ordering::Relaxed));
                // A build outlives the reader of its log.
                let _ = StdStream::Stderr.write(chunk.bytes());
                return;
            }
            BuildEvent::Step { line, instruction, cached, .. } => {
                self.line.store(*line, Ordering::Relaxed);
                format!("line {line}{}: {instruction}", if *cached { " (cached)" } else { "" })
            }
            BuildEvent::Note(note) => note.clone().reword(flag).text,
            BuildEvent::UnusedArgument(name) => {
                format!("--build-arg {name} is not used: no ARG has that name")
            }
            _ => return,
        };
        self.end_line();
        console::print_note(&note);
    }

    fn print_pull(&self, PullProgress { layer, layers, total_bytes, .. }: &PullProgress) {
        if self.layer.swap(*layer, Ordering::Relaxed) != *layer {
            console::print_note(&format!(
                "pulling layer {layer} of {layers}, {}",
                progress::size(*total_bytes)
            ));
        }
    }

    fn end_line(&self) {
        if self.is_mid_line.swap(false, Ordering::Relaxed) {
            let _ = StdStream::Stderr.write(b"\n");
        }
    }

    fn cancelled(&self) -> Error {
        let place = match self.line.load(Ordering::Relaxed) {
            0 => "before its first step".into(),
            line => format!("at line {line}"),
        };
        Error::new(ErrorCode::Unavailable, format!("the build was cancelled {place}"))
    }
}
