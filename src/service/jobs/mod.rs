//! Stored jobs: work that belongs to the service, and outlasts its request and a crash.
//!
//! A job runs at least once and has exactly one result. `store` says what a database must do for that, `sqlite` does
//! it on a lone host, and `dispatcher` gives the tenants turns.

mod dispatcher;
mod sqlite;
mod store;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub(super) use sqlite::{SqliteJobs, has_running_service};
use stockade::Result;
pub(super) use store::{
    ClaimedJob, Ending, JobInfo, JobKind, JobQuota, JobState, JobStore, NewJob, Page, Refusal, Waiting,
    name_of,
};
use tokio::sync::{Notify, broadcast};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::{Service, keys};

/// How often the store is asked for what another process may have changed.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A wait asks sooner at first, since a short job may have gone to another node.
const FIRST_POLL_INTERVAL: Duration = Duration::from_millis(125);
/// A job that was interrupted this often may be the cause.
pub(super) const MAX_ATTEMPTS: u32 = 32;

pub(super) struct Jobs {
    pub store: Box<dyn JobStore>,
    submitted: Notify,
    /// The id of each job that this process has ended.
    ended: broadcast::Sender<String>,
    started: OnceLock<()>,
    stopping: CancellationToken,
    tasks: TaskTracker,
}

impl Jobs {
    pub fn new(store: Box<dyn JobStore>) -> Self {
        let (ended, submitted, started) = (broadcast::Sender::new(1024), Notify::new(), OnceLock::new());
        Self {
            store,
            submitted,
            ended,
            started,
            stopping: CancellationToken::new(),
            tasks: TaskTracker::new(),
        }
    }

    /// Starts the dispatcher, unless that has been done.
    pub fn of(service: &Arc<Service>) -> &Self {
        let jobs = &service.state.jobs;
        jobs.started.get_or_init(|| drop(jobs.tasks.spawn(dispatcher::dispatch(service.clone()))));
        jobs
    }

    pub async fn add(
        &self,
        tenant: &str,
        jobs: Vec<NewJob>,
        quota: JobQuota,
    ) -> Result<Result<Vec<JobInfo>, Refusal>> {
        self.store.add(tenant, jobs, quota).await.inspect(|_| self.submitted.notify_one())
    }

    pub async fn cancel(&self, tenant: &str, id: &str, retention: Duration) -> Result<()> {
        self.store.cancel(tenant, id, retention).await.map(|()| self.announce_end(id))
    }

    /// The job once it has ended, or as it is when `is_over` or the deadline says so.
    pub async fn wait(
        &self,
        tenant: &str,
        id: &str,
        deadline: Instant,
        is_over: impl Fn() -> bool,
    ) -> Result<Option<JobInfo>> {
        let (mut ended, mut interval) = (self.ended.subscribe(), FIRST_POLL_INTERVAL);
        loop {
            let job = self.store.get(tenant, id).await?;
            if job.as_ref().is_none_or(|job| job.state.has_ended()) || Instant::now() >= deadline || is_over()
            {
                return Ok(job);
            }
            // A receiver that has fallen behind gets an error, and asks the store too.
            let own_end = async { while ended.recv().await.is_ok_and(|other| other != id) {} };
            let _ = timeout_at(deadline.min(Instant::now() + interval), own_end).await;
            interval = POLL_INTERVAL.min(interval * 2);
        }
    }

    /// Kills the jobs that are running, and returns them to the queue.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    fn announce_end(&self, id: &str) {
        // It fails only if nobody waits.
        let _ = self.ended.send(id.into());
    }
}

/// The hex digits of a random UUID, which Judge0's clients require of a token.
pub(super) fn new_id() -> Result<String> {
    let mut id = keys::new_id()?;
    id.replace_range(12..13, "4");
    id.replace_range(16..17, "a");
    Ok(id)
}
