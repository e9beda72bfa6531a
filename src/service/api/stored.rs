//! What every front of the stored jobs shares: checking and adding a job, reading it back, and running it.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value};
use stockade::{ErrorCode, Status};
use tokio::time::Instant;

use super::auth::{Caller, MAX_BUFFERED_BODIES};
use super::events::EncodedOutput;
use super::job::Encoding;
use super::judge::{JudgeRequest, PreparedJudge};
use super::prepared_job::PreparedJob;
use super::{body, judge0, offload, run};
use crate::service::failure::{ApiResult, Failure};
use crate::service::jobs::{self, ClaimedJob, JobInfo, JobKind, JobQuota, Jobs, NewJob, Refusal};
use crate::service::tenants::Tenant;
use crate::service::{Service, internal_error};

enum Prepared {
    Run(Box<PreparedJob>, Encoding),
    Judge(Box<PreparedJudge>),
}

/// It is checked again when it runs, since the tenant's policies and blobs may have changed by then.
async fn prepare(caller: &Caller, kind: JobKind, request: &[u8]) -> ApiResult<Prepared> {
    Ok(match kind {
        JobKind::Run => {
            let (job, encoding) = run::prepare(caller, "run", None, body::parse(request)?)?;
            Prepared::Run(job.into(), encoding)
        }
        JobKind::Judge => {
            let request = JudgeRequest::read(body::parse::<Map<String, Value>>(request)?)?;
            Prepared::Judge(PreparedJudge::new(caller, "judge", request).await?.into())
        }
        JobKind::Judge0 => {
            let request = judge0::to_request(caller, body::parse(request)?)?;
            Prepared::Judge(PreparedJudge::new(caller, "judge0", request).await?.into())
        }
    })
}

pub(super) async fn check(caller: &Caller, job: &NewJob) -> ApiResult<()> {
    prepare(caller, job.kind, &job.request).await.map(drop)
}

/// The stored job with the same idempotency key and the same request, if there is one.
pub(super) async fn earlier(caller: &Caller, job: NewJob) -> ApiResult<Option<JobInfo>> {
    if job.idempotency_key.is_none() {
        return Ok(None);
    }
    let no_room = JobQuota { queued: 0, bytes: 0 };
    let found = caller.service.state.jobs.store.add(&caller.tenant.name, vec![job], no_room).await?;
    Ok(found.ok().and_then(|mut jobs| jobs.pop()))
}

pub(super) fn new_job(caller: &Caller, kind: JobKind, request: &impl serde::Serialize) -> ApiResult<NewJob> {
    let request = tokio::task::block_in_place(|| serde_json::to_vec(request));
    let request = request.map_err(|cause| internal_error("store a job", cause))?;
    Ok(NewJob {
        id: jobs::new_id()?,
        kind,
        idempotency_key: None,
        key_name: caller.key_name.clone(),
        request_id: caller.scope.id.to_string(),
        request,
        needs_callback: false,
        max_attempts: jobs::MAX_ATTEMPTS,
    })
}

/// Once this returns, they are on the disk.
pub(super) async fn add(caller: &Caller, jobs: Vec<NewJob>) -> ApiResult<Vec<JobInfo>> {
    let effective = caller.tenant.effective();
    let quota =
        JobQuota { queued: effective.config.max_queued_jobs, bytes: effective.config.max_job_bytes.0 };
    Jobs::of(&caller.service).add(&caller.tenant.name, jobs, quota).await?.map_err(|refusal| match refusal {
        Refusal::QueueIsFull => {
            Failure::over_quota(format!("you are at your cap of {} queued jobs", quota.queued))
                .with_hint("Wait for some to end")
        }
        Refusal::OverBytes => {
            Failure::over_quota(format!("your jobs would be over your quota of {} bytes", quota.bytes))
                .with_hint("Purge those that you have read, or send large data as blobs")
        }
        Refusal::KeyIsTaken => Failure::new(ErrorCode::AlreadyExists, "a job with another request has it")
            .at("Idempotency-Key")
            .with_hint("Use a new key for each job"),
    })
}

/// One of the caller's jobs, once it has ended or `wait` has passed. A drain ends the wait.
pub(super) async fn find(caller: &Caller, id: &str, wait: Duration) -> ApiResult<Option<JobInfo>> {
    let (jobs, is_draining) = (Jobs::of(&caller.service), || caller.service.requests.is_closed());
    Ok(jobs.wait(&caller.tenant.name, id, Instant::now() + wait, is_draining).await?)
}

/// Counts a job's bodies against the tenant's budget, before they are read into memory. One that is larger than that
/// takes all but the room for its own request.
pub(super) fn reserve_for(caller: &Caller, job: &JobInfo) -> ApiResult<()> {
    caller.reserve_body_bytes(
        job.bytes.min(caller.service.settings.http.max_body.0.saturating_mul(MAX_BUFFERED_BODIES - 1)),
    )
}

/// One attempt. Returns the JSON of the result.
pub(crate) async fn run_stored(
    service: &Arc<Service>,
    tenant: &Arc<Tenant>,
    job: &ClaimedJob,
) -> ApiResult<Vec<u8>> {
    match prepare(&Caller::for_job(service, tenant, job), job.info.kind, &job.request).await? {
        Prepared::Judge(judge) => {
            Ok(Box::<str>::from(judge.start().await?.finish().await?).into_boxed_bytes().into())
        }
        Prepared::Run(job, encoding) => {
            let out = job.run().await?;
            if out.status == Status::Cancelled {
                return Err(Failure::new(ErrorCode::Unavailable, "its sandbox was stopped"));
            }
            let json = offload::if_large(offload::output_size(&out), || {
                serde_json::to_vec(&EncodedOutput(out, encoding))
            });
            Ok(json.map_err(|cause| internal_error("write a result", cause))?)
        }
    }
}
