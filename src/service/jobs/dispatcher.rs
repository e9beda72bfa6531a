//! Starts stored jobs. The next one is that of the tenant with the fewest running, and among those the longest wait.

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use stockade::{ErrorCode, Result};
use tokio::task::{Id, JoinSet};
use tokio::time::{Instant, MissedTickBehavior, sleep};
use tracing::error;

use super::{ClaimedJob, Ending, POLL_INTERVAL, Waiting};
use crate::service::config::NO_TIMEOUT;
use crate::service::failure::Failure;
use crate::service::request_scope::RequestScope;
use crate::service::tenants::Tenant;
use crate::service::{Service, api};

/// After a fault of the host, a job is tried again if it has had fewer attempts.
const MIN_ATTEMPTS: u32 = 3;
/// How long a tenant's jobs wait after one found no room, or met a fault.
const BACK_OFF: Duration = Duration::from_millis(250);

#[derive(Default)]
struct Turn {
    running: u32,
    last_started: Option<Instant>,
    not_before: Option<Instant>,
}

#[derive(Default)]
struct Dispatcher {
    turns: HashMap<String, Turn>,
    /// Each says whether its job went back to the queue.
    attempts: JoinSet<bool>,
    owners: HashMap<Id, String>,
}

pub(super) async fn dispatch(service: Arc<Service>) {
    let (jobs, mut dispatcher) = (&service.state.jobs, Dispatcher::default());
    let report =
        |result: Result<()>| result.unwrap_or_else(|cause| error!("stored jobs are held up: {cause}"));
    let call_back = |all: Vec<(String, String)>| {
        all.into_iter().for_each(|(tenant, id)| api::call_back(&service, &tenant, id))
    };
    let mut sweeps = tokio::time::interval(POLL_INTERVAL);
    sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let now = Instant::now();
        let retry = dispatcher.turns.values().filter_map(|turn| turn.not_before).filter(|at| *at > now).min();
        tokio::select! {
            biased;
            () = jobs.stopping.cancelled() => break,
            _ = sweeps.tick() => report(jobs.store.sweep().await.map(call_back)),
            Some(ended) = dispatcher.attempts.join_next_with_id() => dispatcher.note_end(ended.unwrap_or_else(|cause| (cause.id(), true))),
            () = jobs.submitted.notified() => {}
            () = tokio::time::sleep_until(retry.unwrap_or(now)), if retry.is_some() => {}
        }
        report(dispatcher.start_jobs(&service).await);
    }
    while dispatcher.attempts.join_next().await.is_some() {}
}

impl Dispatcher {
    fn note_end(&mut self, (task, was_returned): (Id, bool)) {
        if let Some(turn) = self.owners.remove(&task).and_then(|tenant| self.turns.get_mut(&tenant)) {
            turn.running -= 1;
            turn.not_before = was_returned.then(|| Instant::now() + BACK_OFF);
        }
    }

    async fn start_jobs(&mut self, service: &Arc<Service>) -> Result<()> {
        let cores = || std::thread::available_parallelism().map_or(1, NonZero::get);
        let most = service.settings.host.max_running_jobs.map_or_else(cores, NonZero::get);
        let store = &service.state.jobs.store;
        while !service.requests.is_closed() {
            let (waiting, table) = (store.waiting_tenants().await?, service.tenants.table());
            let ready = waiting.into_iter().filter_map(
                |Waiting { tenant: name, running: on_all_nodes, last_claim }| {
                    let tenant = table.tenants.get(&name)?;
                    let Turn { running, last_started, not_before } = *self.turns.entry(name).or_default();
                    let running = running.max(on_all_nodes);
                    // Every tenant may run one, so that another's long jobs cannot stop its queue.
                    let has_room = running == 0
                        || self.attempts.len() < most
                            && running < tenant.effective().config.max_concurrent.get();
                    (has_room && not_before <= Some(Instant::now()))
                        .then_some(((running, last_claim, last_started), tenant))
                },
            );
            let Some((_, tenant)) = ready.min_by_key(|(order, _)| *order) else { break };
            let Some(job) = store.claim(&tenant.name, tenant.effective().config.max_concurrent.get()).await?
            else {
                break;
            };
            let turn = self.turns.entry(tenant.name.clone()).or_default();
            (turn.running, turn.last_started) = (turn.running + 1, Some(Instant::now()));
            let scope = RequestScope::with_id(job.request_id.as_str().into(), service.audience);
            scope.set_tenant(&tenant.name);
            let task = self.attempts.spawn(scope.run(attempt(service.clone(), tenant.clone(), job)));
            self.owners.insert(task.id(), tenant.name.clone());
        }
        Ok(())
    }
}

/// Returns whether the job went back to the queue.
async fn attempt(service: Arc<Service>, tenant: Arc<Tenant>, job: ClaimedJob) -> bool {
    let (jobs, _drain) = (&service.state.jobs, service.requests.token());
    let cancelled = async {
        while jobs.wait(&job.tenant, &job.info.id, Instant::now() + NO_TIMEOUT, || false).await.is_err() {
            sleep(POLL_INTERVAL).await;
        }
    };
    let ending = Arc::new(tokio::select! {
        biased;
        () = jobs.stopping.cancelled() => Ending::Interrupted,
        ending = run(&service, &tenant, &job) => ending,
        () = cancelled => return false,
        // The cluster has queued the job again.
        Some(()) = async { job.token.as_ref()?.node.removed.cancelled().await; Some(()) } => return false,
    });
    let was_returned = matches!(*ending, Ending::Interrupted | Ending::NotAdmitted);
    loop {
        match jobs.store.end(&job, ending.clone(), tenant.job_retention()).await {
            Ok(is_stored) => {
                if is_stored && !was_returned {
                    jobs.announce_end(&job.info.id);
                    job.needs_callback.then(|| api::call_back(&service, &job.tenant, job.info.id.clone()));
                }
                return was_returned;
            }
            Err(cause) => error!(job = job.info.id, "cannot store how a job ended: {cause}"),
        }
        // The next start finds that this node has died, and queues the job.
        if jobs.stopping.run_until_cancelled(sleep(POLL_INTERVAL)).await.is_none() {
            return true;
        }
    }
}

async fn run(service: &Arc<Service>, tenant: &Arc<Tenant>, job: &ClaimedJob) -> Ending {
    let result = if job.info.attempts > job.max_attempts {
        Err(Failure::new(
            ErrorCode::Internal,
            format!("the service stopped during each attempt, of which it could have {}", job.max_attempts),
        ))
    } else if job.stored_bytes / 2 > tenant.effective().config.max_job_bytes.0 {
        // The size of a result is not known when its job is accepted.
        Err(Failure::over_quota("the results of your jobs take twice your quota, so this one was not run")
            .with_hint("Purge those that you have read"))
    } else {
        api::run_stored(service, tenant, job).await
    };
    match result {
        Ok(result) => Ending::Finished(result),
        Err(failure) if failure.is_lack_of_room() => Ending::NotAdmitted,
        Err(failure)
            if failure.status().is_server_error()
                && job.info.attempts < MIN_ATTEMPTS.min(job.max_attempts) =>
        {
            Ending::Interrupted
        }
        Err(failure) if failure.status().is_server_error() && is_stopping(service).await => {
            Ending::Interrupted
        }
        Err(failure) => Ending::Failed(serde_json::json!(failure).to_string().into()),
    }
}

/// A job can notice that the launcher has died before the service does.
async fn is_stopping(service: &Service) -> bool {
    service.requests.is_closed() || tokio::time::timeout(BACK_OFF, service.stockade.stopped()).await.is_ok()
}
