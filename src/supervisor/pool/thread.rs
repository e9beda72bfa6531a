//! The pool's own thread, so that it refills whatever the caller's runtime is doing.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;

use super::{Kind, Order, Ready, Shared};
use crate::supervisor::standby::Standby;
use crate::{Result, Stockade};

const NEVER: Duration = Duration::from_secs(86_400);

pub(super) fn start(shared: Arc<Shared>, stockade: Stockade) -> io::Result<()> {
    let (started, has_started) = std::sync::mpsc::channel();
    std::thread::Builder::new().name("stockade-pool".into()).spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let (runtime, outcome) =
            runtime.map_or_else(|cause| (None, Err(cause)), |runtime| (Some(runtime), Ok(())));
        let _ = started.send(outcome);
        runtime.iter().for_each(|runtime| runtime.block_on(keep(&shared, &stockade)));
    })?;
    has_started.recv().map_err(io::Error::other)?
}

async fn keep(shared: &Arc<Shared>, stockade: &Stockade) {
    let mut builds = JoinSet::new();
    while !shared.shelves().is_closed {
        let (orders, wake) = shared.shelves().review();
        for order in orders {
            let (shared, stockade) = (shared.clone(), stockade.in_group(order.group));
            builds.spawn(async move {
                let built = build(&stockade, &order, &shared.options.preload).await;
                shared.shelves().deliver(&order, built);
                shared.built.notify_waiters();
            });
        }
        tokio::select! {
            () = shared.changed.notified() => {}
            Some(_) = builds.join_next() => {}
            () = tokio::time::sleep_until(wake.unwrap_or(Instant::now() + NEVER).into()) => {}
        }
    }
}

async fn build(stockade: &Stockade, order: &Order, modules: &[String]) -> Result<Ready> {
    // Before the build, so that a change during it counts as one after it.
    let (since, mounts) = (Instant::now(), order.mounts()?);
    let sandbox = stockade.create_ahead(&order.design).await?;
    let standby = match &order.kind {
        Kind::Plain => Standby::plain(&sandbox).await?,
        Kind::Python { exec, preloads } => {
            Standby::python(&sandbox, exec, if *preloads { modules } else { &[] }).await?
        }
    };
    Ok(Ready { sandbox, standby, since, mounts })
}
