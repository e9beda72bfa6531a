//! What stored jobs need of a database. Each call is one transaction, which is durable once it returns.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::service::cluster::Token;
use crate::service::store::StoreFuture;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum JobState {
    Queued,
    Running,
    /// It has a result, whatever the guest did.
    Finished,
    /// It could not be run, and has an error.
    Failed,
    Cancelled,
}

/// Which request a job holds.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum JobKind {
    Run,
    Judge,
    Judge0,
}

pub(crate) struct NewJob {
    pub id: String,
    pub kind: JobKind,
    pub idempotency_key: Option<String>,
    pub key_name: Option<String>,
    pub request_id: String,
    pub request: Vec<u8>,
    pub needs_callback: bool,
    pub max_attempts: u32,
}

#[derive(Clone, Copy)]
pub(crate) struct JobQuota {
    pub queued: u32,
    pub bytes: u64,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Refusal {
    QueueIsFull,
    OverBytes,
    /// A job with another request has the idempotency key.
    KeyIsTaken,
}

#[derive(Debug, Clone)]
pub(crate) struct JobInfo {
    /// Later jobs have higher ones. It follows the clock, so that it does not show how many jobs other tenants have.
    pub sequence: i64,
    pub id: String,
    pub kind: JobKind,
    pub state: JobState,
    pub attempts: u32,
    pub created: SystemTime,
    pub ended: Option<SystemTime>,
    pub expires: Option<SystemTime>,
    /// Of its request and its result.
    pub bytes: u64,
}

/// One attempt at a job.
pub(crate) struct ClaimedJob {
    pub tenant: String,
    pub info: JobInfo,
    pub key_name: Option<String>,
    pub request_id: String,
    pub request: Vec<u8>,
    pub needs_callback: bool,
    /// Of all the tenant's jobs.
    pub stored_bytes: u64,
    pub max_attempts: u32,
    /// Only in a cluster.
    pub token: Option<Token>,
}

/// A tenant that has queued jobs.
pub(crate) struct Waiting {
    pub tenant: String,
    /// On all nodes of a cluster. A lone host's dispatcher keeps both itself.
    pub running: u32,
    pub last_claim: Option<SystemTime>,
}

/// How an attempt ended.
pub(crate) enum Ending {
    /// With the JSON of a result.
    Finished(Vec<u8>),
    /// With the JSON of an error.
    Failed(Vec<u8>),
    /// The job returns to its place in the queue.
    Interrupted,
    /// The same, and it does not count as an attempt.
    NotAdmitted,
}

pub(crate) struct Page {
    pub state: Option<JobState>,
    pub before: Option<i64>,
    pub limit: u32,
}

/// How a kind or a state is stored.
pub(crate) fn name_of(variant: impl Serialize) -> Option<String> {
    serde_json::json!(variant).as_str().map(Into::into)
}

impl JobState {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }
}

/// A call that names a tenant sees only its jobs.
pub(crate) trait JobStore: Send + Sync {
    /// Adds all or none. In place of a job whose idempotency key is known, it returns the earlier one.
    fn add(
        &self,
        tenant: &str,
        jobs: Vec<NewJob>,
        quota: JobQuota,
    ) -> StoreFuture<'_, Result<Vec<JobInfo>, Refusal>>;
    fn get(&self, tenant: &str, id: &str) -> StoreFuture<'_, Option<JobInfo>>;
    fn request(&self, job: &JobInfo) -> StoreFuture<'_, Option<Vec<u8>>>;
    fn result(&self, job: &JobInfo) -> StoreFuture<'_, Option<Vec<u8>>>;
    /// Newest first.
    fn list(&self, tenant: &str, page: Page) -> StoreFuture<'_, Vec<JobInfo>>;
    /// It has no effect on a job that has ended.
    fn cancel(&self, tenant: &str, id: &str, retention: Duration) -> StoreFuture<'_, ()>;
    /// It has an effect only on a job that has ended.
    fn remove(&self, tenant: &str, id: &str) -> StoreFuture<'_, ()>;

    fn waiting_tenants(&self) -> StoreFuture<'_, Vec<Waiting>>;
    /// Starts an attempt at the tenant's oldest queued job, on this node. In a cluster, it starts none past `max_running`.
    fn claim(&self, tenant: &str, max_running: u32) -> StoreFuture<'_, Option<ClaimedJob>>;
    /// Returns false, and changes nothing, unless this is still the job's running attempt.
    fn end<'a>(
        &'a self,
        attempt: &'a ClaimedJob,
        ending: std::sync::Arc<Ending>,
        retention: Duration,
    ) -> StoreFuture<'a, bool>;
    /// Queues the jobs of nodes that have died, and removes those that have expired. Returns the tenant and the id of each
    /// job whose callback such a node left for this one to send.
    fn sweep(&self) -> StoreFuture<'_, Vec<(String, String)>>;
    fn mark_called_back(&self, id: &str) -> StoreFuture<'_, ()>;
}
