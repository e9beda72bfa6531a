//! The pool's own thread, so that it refills whatever the caller's runtime is doing.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;

use super::{BucketKey, PooledSandbox, PrewarmKind, Shared};
use crate::supervisor::prewarm::Prewarmed;
use crate::{Error, Result, Stockade};

/// The time that a result has to reach its caller before the refill competes for the CPU.
const REFILL_DELAY: Duration = Duration::from_millis(1);
const NEVER: Duration = Duration::from_secs(86_400);

pub(super) fn start(shared: Arc<Shared>, stockade: Stockade) -> io::Result<()> {
    let (started, has_started) = std::sync::mpsc::channel();
    std::thread::Builder::new().name("stockade-pool".into()).spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let (runtime, outcome) =
            runtime.map_or_else(|cause| (None, Err(cause)), |runtime| (Some(runtime), Ok(())));
        let _ = started.send(outcome);
        runtime.iter().for_each(|runtime| runtime.block_on(refill(&shared, &stockade)));
    })?;
    has_started.recv().map_err(io::Error::other)?
}

async fn refill(shared: &Arc<Shared>, stockade: &Stockade) {
    let mut builds = JoinSet::new();
    while !shared.buckets().is_closed {
        let (keys, wake) = shared.buckets().plan_builds();
        for key in keys {
            let (shared, mut stockade) = (shared.clone(), stockade.in_group(key.group));
            stockade.owner = key.owner.clone();
            builds.spawn(async move {
                let built = build(&stockade, &key, &shared.options.preload).await;
                // A launcher that has stopped is logged once where that is noticed, and not at each retry here.
                if let Some(error) = built.as_ref().err().filter(|error| **error != Error::stopped()) {
                    tracing::warn!(error = error.to_string(), "cannot refill the pool");
                }
                shared.buckets().finish_build(&key, built);
                shared.built.notify_waiters();
            });
        }
        tokio::select! {
            () = shared.changed.notified() => {}
            () = shared.has_served.notified() => tokio::time::sleep(REFILL_DELAY).await,
            Some(_) = builds.join_next() => {}
            () = tokio::time::sleep_until(wake.unwrap_or(Instant::now() + NEVER).into()) => {}
        }
    }
}

async fn build(stockade: &Stockade, key: &BucketKey, modules: &[String]) -> Result<PooledSandbox> {
    let _lease = match &key.kind {
        PrewarmKind::Compiler { language, .. } => stockade.prebuilt(stockade.language(language)?, true).await,
        _ => None,
    };
    // Before the build, so that a change during it counts as one after it.
    let (since, mounts) = (Instant::now(), key.mounts()?);
    let sandbox = stockade.create_prewarmed(&key.spec).await?;
    let prewarmed = match &key.kind {
        PrewarmKind::LongLived => None,
        PrewarmKind::Plain => Some(Prewarmed::plain(&sandbox).await?),
        PrewarmKind::Python { exec, preloads } => {
            Some(Prewarmed::python(&sandbox, exec, if *preloads { modules } else { &[] }).await?)
        }
        PrewarmKind::Compiler { exec, language } => {
            Some(Prewarmed::compiler(&sandbox, exec, language).await?)
        }
    };
    let pause = match matches!(key.kind, PrewarmKind::Python { .. }) && key.spec.image.is_some() {
        true => Some(sandbox.pause().await?),
        false => None,
    };
    Ok(PooledSandbox { sandbox, prewarmed, pause, since, mounts })
}
