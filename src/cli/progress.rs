//! The line that a terminal shows while an image is pulled or packages are installed.

use std::time::Duration;

use rustix::stdio::stderr;
use rustix::termios::{isatty, tcgetwinsize};
use stockade::{Images, Policy, PullProgress, Result, Stockade};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

/// What is cached is ready before the first refresh, so it shows no line.
const REFRESH_INTERVAL: Duration = Duration::from_millis(200);

/// Erases the line when it is dropped.
struct ProgressLine;

pub async fn installing<T>(specs: &[String], work: impl Future<Output = T>) -> T {
    if specs.is_empty() {
        return work.await;
    }
    show_during(|| format!("installing {}", specs.join(", ")), work).await
}

/// `pull` gets images that report their progress.
pub async fn pulling<T>(stockade: &Stockade, name: &str, pull: impl AsyncFnOnce(Images) -> T) -> T {
    let (report, latest) = watch::channel(None);
    let images = stockade.images().on_progress(move |progress| drop(report.send(Some(progress.clone()))));
    let describe = || match &*latest.borrow() {
        Some(PullProgress { layer, layers, bytes, total_bytes, .. }) => {
            format!("pulling layer {layer} of {layers}, {} of {}: {name}", size(*bytes), size(*total_bytes))
        }
        None => format!("pulling {name}"),
    };
    show_during(describe, pull(images)).await
}

/// A sandbox pulls its image by itself, so this does it first only where the progress can be seen.
pub async fn pull_ahead(stockade: &Stockade, policy: &Policy) -> Result<()> {
    let Some(name) = policy.image_name().filter(|_| isatty(stderr())) else { return Ok(()) };
    pulling(stockade, name, async |images| images.pull_if_missing(policy).await).await.map(drop)
}

/// Rounded, in the largest unit that fits.
pub fn size(bytes: u64) -> String {
    match [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter().find(|(shift, _)| bytes >> shift > 0) {
        Some((shift, unit)) => format!("{:.1}{unit}", bytes as f64 / f64::from(1 << shift)),
        None => format!("{bytes}B"),
    }
}

async fn show_during<T>(describe: impl Fn() -> String, work: impl Future<Output = T>) -> T {
    if !isatty(stderr()) {
        return work.await;
    }
    let (start, mut work, mut line) = (Instant::now(), std::pin::pin!(work), None);
    loop {
        tokio::select! {
            done = &mut work => return done,
            () = sleep(REFRESH_INTERVAL) => {}
        }
        let seconds = start.elapsed().as_secs_f32();
        let mut text = format!("stockade: [{seconds:.1}s] {}", describe().escape_default());
        // A line that wraps cannot be erased.
        let columns = tcgetwinsize(stderr()).ok().and_then(|size| size.ws_col.checked_sub(1));
        text.truncate(columns.unwrap_or(79).into());
        show(&text);
        line.get_or_insert_with(|| ProgressLine);
    }
}

fn show(text: &str) {
    let _ = rustix::io::write(stderr(), format!("\r{text}\x1b[K").as_bytes());
}

impl Drop for ProgressLine {
    fn drop(&mut self) {
        show("");
    }
}
