//! Collecting a sandbox's changes: one worker reports its private layers, and another compares that with the host.

use std::ffi::OsString;
use std::future::pending;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::pin::Pin;

use serde::Serialize;
use tokio::sync::Mutex;

use super::blocking;
use super::files::{Lock, Store};
use crate::error::Context;
use crate::fs::record::Record;
use crate::fs::temp_file::TempFile;
use crate::supervisor::ipc;
use crate::wire::files::FileCall;
use crate::wire::review::{CompareRequest, HOST_FOLDERS, ReviewCall};
use crate::wire::{Access, Channel, Node, NodeKind, Plan};
use crate::{Changes, Error, ErrorCode, ExecOutput, Result, Sandbox, Stockade};

/// A sandbox that has reviewed folders as they are on the host, and never a guest.
#[derive(Debug)]
pub(super) struct Workers(Sandbox);

impl Workers {
    pub async fn start(
        stockade: &Stockade,
        folders: Vec<(usize, &OsString)>,
        access: Access,
    ) -> Result<Self> {
        let nodes = folders.into_iter().map(|(number, source)| Node {
            at: format!("{HOST_FOLDERS}/{number}").into(),
            kind: NodeKind::Bind { source: source.clone(), access, idmap: true },
        });
        let spec = stockade.engine.planner.for_review(nodes.collect())?;
        Ok(Self(stockade.create(&spec).await?.built().await?))
    }

    /// Returns the channel, which has the worker's answer if it gives one.
    pub async fn call(
        &self,
        call: ReviewCall,
        message: &impl Serialize,
        fds: &[BorrowedFd<'_>],
    ) -> Result<Channel> {
        let (ours, theirs) = Channel::pair().doing("make a socket")?;
        ipc::send(&ours, message, fds).await.doing("send a worker its call")?;
        self.0.work(&FileCall::Review(call), theirs.into(), pending()).await.map(|()| ours)
    }

    pub async fn stop(&self) {
        self.0.kill().await;
    }
}

/// What a sandbox with reviewed folders has besides.
#[derive(Debug)]
pub(in crate::supervisor) struct Review {
    /// It lasts as long as the guest's sandbox. So it keeps the baseline, and the same folders even if they are moved.
    workers: Workers,
    store: Store,
    places: Vec<OsString>,
    request: CompareRequest,
    latest: Mutex<Latest>,
}

#[derive(Debug, Default)]
struct Latest {
    id: Option<String>,
    /// Of the private layers, at that time.
    stamp: Option<u64>,
    /// The sandbox was stopped after that.
    is_final: bool,
}

impl Review {
    /// This comes before the guest's sandbox is built, so that any later change of the host's is noticed.
    ///
    /// It is boxed because it makes a sandbox in turn.
    pub fn start<'a>(
        stockade: &'a Stockade,
        plan: &'a Plan,
    ) -> Pin<Box<dyn Future<Output = Result<Self>> + Send + 'a>> {
        Box::pin(Self::new(stockade, plan))
    }

    async fn new(stockade: &Stockade, plan: &Plan) -> Result<Self> {
        let store = stockade.change_store().recovered().await?;
        let mut writable = binds(plan, Access::Write).chain(binds(plan, Access::Review));
        if let Some((_, folder)) =
            writable.find(|(_, it)| store.path().starts_with(it) || Path::new(it).starts_with(store.path()))
        {
            return Err(Error::policy(format!(
                "the guest could alter the stored changes, which are in {folder:?}"
            ))
            .with_hint("Set XDG_STATE_HOME to a folder that the sandbox does not have"));
        }
        let (places, folders): (Vec<_>, Vec<_>) = binds(plan, Access::Review).unzip();
        let workers = Workers::start(stockade, folders.iter().enumerate().collect(), Access::Read).await?;
        workers.call(ReviewCall::Baseline { folders: folders.len() }, &(), &[]).await?;
        let mut salt = [0; 16];
        getrandom::fill(&mut salt).doing("name the changes")?;
        let request = CompareRequest {
            salt,
            folders,
            mounts: mounts_within(plan, &places),
            // The record has some bytes of its own for each chunk.
            max_bytes: plan.limits.disk.saturating_mul(2),
        };
        Ok(Self { workers, store, places, request, latest: Mutex::default() })
    }

    /// Stores the changes a last time. No command runs between that and the sandbox's end.
    pub async fn stop(&self, sandbox: &Sandbox) {
        let still = sandbox.hold_still().await;
        if still.is_ok() {
            match self.collect(sandbox, false).await {
                Ok(()) => self.latest.lock().await.is_final = true,
                Err(error) => tracing::warn!("cannot store the changes: {error}"),
            }
        }
        tokio::join!(sandbox.kill(), self.workers.stop());
    }

    /// `sandbox` is held still. If `trusts_times`, nothing is read unless some file's metadata has changed.
    async fn collect(&self, sandbox: &Sandbox, trusts_times: bool) -> Result<()> {
        let (mut latest, stamp) = (self.latest.lock().await, self.stamp(sandbox).await?);
        if !(trusts_times && stamp.is_some() && stamp == latest.stamp) {
            // The lock comes first, or an apply that is half done would pass for the host's folder.
            let (lock, file) = (self.store.lock().await?, self.store.new_file()?);
            self.compare(sandbox, &file).await?;
            *latest =
                Latest { id: self.replace(latest.id.clone(), file, lock).await?, stamp, is_final: false };
        }
        Ok(())
    }

    /// What is left of the set that was stored last.
    async fn stored(&self) -> Result<Changes> {
        let latest = self.latest.lock().await;
        let folders = self.request.folders.iter().map(PathBuf::from).collect();
        let none = Changes { id: None, folders, stored: None, files: Vec::new() };
        let Some(id) = &latest.id else { return Ok(none) };
        let (store, id) = (self.store.clone(), id.clone());
        match blocking(move || store.read(&id).map(|set| set.summary(&set.pending()))).await {
            Err(error) if error.code() == ErrorCode::NotFound => Ok(none),
            summary => summary,
        }
    }

    async fn stamp(&self, sandbox: &Sandbox) -> Result<Option<u64>> {
        let (ours, theirs) = Channel::pair().doing("make a socket")?;
        let call = FileCall::Review(ReviewCall::Stamp { folders: self.places.len() });
        sandbox.work(&call, theirs.into(), pending()).await?;
        Ok(ours.try_receive().ok().flatten().and_then(|answer| answer.message))
    }

    async fn compare(&self, sandbox: &Sandbox, record: &TempFile) -> Result<()> {
        let (scanning, comparing) = UnixStream::pair().doing("make a socket")?;
        let scan = FileCall::Review(ReviewCall::Scan { places: self.places.clone() });
        let compare = async {
            let fds = [comparing.as_fd(), record.file.as_fd()];
            let compared = self.workers.call(ReviewCall::Compare(self.request.clone()), &(), &fds).await;
            // Fails only when the other end is gone already.
            let _ = comparing.shutdown(std::net::Shutdown::Both);
            compared.map(drop)
        };
        match tokio::join!(sandbox.work(&scan, scanning.into(), pending()), compare) {
            // The worker that failed first closed the socket, which is all that the other saw.
            (Err(error), Err(_)) if error.code() != ErrorCode::Internal => Err(error),
            (scanned, compared) => compared.and(scanned),
        }
    }

    /// Stores the record in place of the sandbox's earlier one, and returns its id. The same changes are not stored
    /// twice, so those that were discarded stay so.
    async fn replace(&self, earlier: Option<String>, file: TempFile, lock: Lock) -> Result<Option<String>> {
        let written = file.file.try_clone().doing("read the changes")?;
        let record = blocking(move || Record::read(written)).await?;
        let id = (!record.index.entries.is_empty()).then_some(record.id);
        if id == earlier {
            return Ok(id);
        }
        let store = self.store.clone();
        blocking(move || {
            let _lock = lock;
            id.as_deref().map_or(Ok(()), |id| store.add(file, id))?;
            earlier.iter().filter(|id| !store.is_interrupted(id)).try_for_each(|id| store.remove(id))?;
            Ok(id)
        })
        .await
    }
}

/// The place and the source of each mount with this access.
fn binds(plan: &Plan, wanted: Access) -> impl Iterator<Item = (OsString, OsString)> {
    plan.nodes.iter().filter_map(move |node| match &node.kind {
        NodeKind::Bind { source, access, .. } if *access == wanted => Some((node.at.clone(), source.clone())),
        _ => None,
    })
}

fn mounts_within(plan: &Plan, places: &[OsString]) -> Vec<OsString> {
    let mut mounts = Vec::new();
    for (number, place) in places.iter().enumerate() {
        let inner = plan.nodes.iter().filter(|node| node.at != *place);
        let inner = inner.filter_map(|node| Path::new(&node.at).strip_prefix(place).ok());
        mounts.extend(inner.map(|at| Path::new(&number.to_string()).join(at).into()));
    }
    mounts
}

impl Sandbox {
    /// Stores all that has been changed in its [reviewed](crate::Policy::review) folders, in place of the set that it
    /// stored before. Its commands are paused meanwhile.
    ///
    /// The end of each [`exec`](Self::exec) and [`spawn`](Self::spawn) does the same, and so do [`stop`](Self::stop)
    /// and [`Stockade::shutdown`]. Dropping the sandbox does not.
    pub async fn changes(&self) -> Result<Changes> {
        self.collect_changes(false).await
    }

    /// The same, but quick if no file has a new time. It can miss a write through a mapping.
    #[doc(hidden)]
    pub async fn recent_changes(&self) -> Result<Changes> {
        self.collect_changes(true).await
    }

    async fn collect_changes(&self, trusts_times: bool) -> Result<Changes> {
        let review = self.review().ok_or_else(|| {
            Error::request("the sandbox has no reviewed folder").with_hint("Name one with Policy::review")
        })?;
        let collect = async {
            let _still = self.hold_still().await?;
            review.collect(self, trusts_times).await
        };
        match collect.await {
            Err(error) if !review.latest.lock().await.is_final => {
                Err(error.within("cannot store the changes"))
            }
            _ => review.stored().await,
        }
    }

    /// Refuses a host folder through which an export could write to a reviewed one.
    pub(in crate::supervisor) fn check_outside_review(&self, destination: &Path) -> Result<()> {
        // The export itself reports a path that it cannot use.
        let Ok(real) = self.file_state().writable.real_path(destination) else { return Ok(()) };
        let mut reviewed = binds(self.plan(), Access::Review).map(|(_, folder)| folder);
        reviewed.find(|folder| real.starts_with(folder) || Path::new(folder).starts_with(&real)).map_or(
            Ok(()),
            |folder| {
                Err(Error::request(format!(
                    "cannot export to {destination:?}: that would change {folder:?} without a review"
                ))
                .with_hint("Name a folder apart from it"))
            },
        )
    }

    /// A failure becomes a note, so that the rest of the result is not lost.
    pub(in crate::supervisor) async fn with_changes(&self, mut out: ExecOutput) -> ExecOutput {
        if self.review().is_some() {
            match Box::pin(self.recent_changes()).await {
                Ok(changes) => out.changes = Some(changes),
                Err(error) => out.add_remark(error.to_string(), None),
            }
        }
        out
    }
}
