//! Accepting connections, and what a slow or idle client can hold.
//!
//! A connection is busy while it carries a tenant's request, and idle otherwise. When there are too many,
//! the longest idle is closed. Those that have never shown a key go first, once they are many.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use tokio_io_timeout::TimeoutWriter;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::Layer;

use super::listener::{Listener, Stream};
use super::{Service, api, lock};

const MAX_HEADER_BYTES: usize = 32 << 10;
const MAX_HEADERS: usize = 100;
const BUFFER: usize = 128 << 10;
/// Room to tell clients that the service is full, and to answer health checks meanwhile.
const SPARE: usize = 32;
/// How long an unread request is discarded, so that the answer to it is not lost in a reset.
const LINGER: Duration = Duration::from_secs(5);

pub(super) struct Connections {
    roster: Arc<Mutex<Roster>>,
    tasks: TaskTracker,
    closing: CancellationToken,
}

struct Roster {
    most: usize,
    busy: usize,
    /// By the order in which they fell idle.
    idle: BTreeMap<u64, CancellationToken>,
    /// Likewise, those that have never been busy.
    strangers: BTreeMap<u64, CancellationToken>,
    last_place: u64,
}

/// One connection. It is in the extensions of each of its requests.
pub(super) struct Line {
    roster: Arc<Mutex<Roster>>,
    evicted: CancellationToken,
    place: Mutex<u64>,
}

/// Keeps a connection from being closed for another.
pub(super) struct Busy(Arc<Line>);

impl Connections {
    pub fn new(most: usize) -> Self {
        let roster =
            Roster { most, busy: 0, idle: BTreeMap::new(), strangers: BTreeMap::new(), last_place: 0 };
        Self {
            roster: Arc::new(Mutex::new(roster)),
            tasks: TaskTracker::new(),
            closing: CancellationToken::new(),
        }
    }

    pub fn count(&self) -> usize {
        lock(&self.roster).count()
    }

    /// Waits until each has sent the answer that it was working on.
    pub async fn close(&self) {
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    fn open(&self) -> Arc<Line> {
        let line =
            Line { roster: self.roster.clone(), evicted: CancellationToken::new(), place: Mutex::new(0) };
        let mut roster = lock(&self.roster);
        let place = line.next_place(&mut roster);
        roster.strangers.insert(place, line.evicted.clone());
        while roster.count() > roster.most.saturating_add(SPARE)
            && let Some(oldest) = roster.evict()
        {
            oldest.cancel();
        }
        Arc::new(line)
    }
}

impl Roster {
    fn count(&self) -> usize {
        self.busy + self.idle.len() + self.strangers.len()
    }

    /// A tenant's new connection is a stranger too, so strangers keep some room.
    fn evict(&mut self) -> Option<CancellationToken> {
        let are_many = self.strangers.len() > SPARE.max(self.most / 2) || self.idle.is_empty();
        if are_many { &mut self.strangers } else { &mut self.idle }.pop_first().map(|(_, evicted)| evicted)
    }

    fn forget(&mut self, place: u64) {
        self.idle.remove(&place).or_else(|| self.strangers.remove(&place));
    }
}

impl Line {
    /// `None` if too many connections are busy. A tenant's only request always has room.
    pub fn occupy(self: &Arc<Self>, is_only: bool) -> Option<Busy> {
        let mut roster = lock(&self.roster);
        (is_only || roster.busy < roster.most).then(|| {
            roster.forget(*lock(&self.place));
            roster.busy += 1;
            Busy(self.clone())
        })
    }

    fn next_place(&self, roster: &mut Roster) -> u64 {
        roster.last_place += 1;
        let old = std::mem::replace(&mut *lock(&self.place), roster.last_place);
        roster.forget(old);
        roster.last_place
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut roster = lock(&self.0.roster);
        roster.busy -= 1;
        let place = self.0.next_place(&mut roster);
        roster.idle.insert(place, self.0.evicted.clone());
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        lock(&self.roster).forget(*lock(&self.place));
    }
}

pub(super) async fn accept(service: Arc<Service>, listener: Listener) {
    let router = api::router(&service);
    loop {
        match listener.accept().await {
            Ok(stream) => {
                let line = service.connections.open();
                let evicted = line.evicted.clone();
                let serving = serve(service.clone(), router.clone(), stream, line);
                service.connections.tasks.spawn(evicted.run_until_cancelled_owned(serving));
            }
            // Out of descriptors or memory, which others will give back.
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}

/// When the client goes away, hyper drops the request's future or body, and that kills its command.
async fn serve(service: Arc<Service>, router: Router, stream: Stream, line: Arc<Line>) -> Option<()> {
    let patience = service.settings.http.client_timeout.0;
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(patience));
    let stream = match &service.tls {
        Some(tls) => {
            Either::Left(timeout(patience, tls.acceptor().accept(Box::pin(stream))).await.ok()?.ok()?)
        }
        None => Either::Right(Box::pin(stream)),
    };
    let handler = TowerToHyperService::new(Extension(line.clone()).layer(router));
    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(patience)
        .max_header_size(MAX_HEADER_BYTES)
        .max_headers(MAX_HEADERS)
        .max_buf_size(BUFFER)
        .serve_connection(TokioIo::new(stream), handler)
        .with_upgrades();
    let closing = &service.connections.closing;
    if closing.run_until_cancelled(&mut connection).await.is_none() {
        Pin::new(&mut connection).graceful_shutdown();
        return connection.await.ok();
    }
    // Taking it apart drops the request that a vanished client left.
    let mut stream = connection.into_parts()?.io.into_inner();
    let linger = async {
        stream.shutdown().await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    closing.run_until_cancelled(timeout(LINGER, linger)).await;
    None
}
