//! The audit line of one admitted run, and the errors of a run as its client sees them.

use std::sync::Arc;

use stockade::{Error, ErrorCode, ExecOutput, Origin};

use super::auth::Caller;
use super::restore::MentionsRestart;
use crate::service::audit::{Outcome, RunInfo};
use crate::service::failure::{ApiResult, Failure};
use crate::service::keys;
use crate::service::live_sandboxes::{ActivityGuard, LiveSandbox};
use crate::service::reservation::Reservation;
use crate::service::sandbox_account::Claim;

pub(super) type IdHeader = [(&'static str, String); 1];

/// Writes a job's audit line exactly once. If it is dropped first, the line says that the client disconnected.
pub(super) struct AuditRecord {
    pub caller: Caller,
    pub live: Option<ActivityGuard>,
    pub run: RunInfo,
    /// Admitted, and not yet in the audit log.
    is_open: bool,
}

impl AuditRecord {
    pub fn new(
        caller: &Caller,
        route: &'static str,
        live: Option<&Arc<LiveSandbox>>,
        policy: String,
        language: Option<String>,
    ) -> ApiResult<Self> {
        let (tenant, sandbox) = (caller.tenant.name.clone(), live.map(|live| live.id.clone()));
        let request_id = caller.scope.id.clone();
        let mut run = RunInfo {
            id: keys::new_id()?,
            request_id,
            tenant,
            key: caller.key_name.clone(),
            job: caller.job.clone(),
            labels: live.map(|live| live.labels.clone()).unwrap_or_default(),
            route,
            policy,
            sandbox,
            language,
            process: None,
            image: None,
            digest: None,
            user: None,
        };
        live.inspect(|live| run.set_sandbox(&live.sandbox));
        Ok(Self { caller: caller.clone(), live: live.map(LiveSandbox::mark_active), run, is_open: false })
    }

    /// From this call on, the job gets an audit line whatever happens.
    pub fn open(&mut self) {
        self.is_open = true;
    }

    /// Leaves the line to the job's reservation.
    pub fn hand_over(&mut self) {
        self.is_open = false;
    }

    pub fn id_header(&self) -> IdHeader {
        [("stockade-run-id", self.run.id.clone())]
    }

    /// A reservation that passes to any background process that this run leaves.
    pub fn reservation_for(&self, live: &LiveSandbox, claim: Claim) -> Reservation {
        Reservation::for_parent(claim, &live.adoptions, &self.caller.service, &self.run)
    }

    pub fn close<T: MentionsRestart>(&mut self, result: Result<T, Error>) -> ApiResult<T>
    where
        for<'a> &'a T: Into<Outcome<'a>>,
    {
        let mut result = result.map_err(|error| self.fail(error));
        if let (Ok(out), Some(live)) = (&mut result, &self.live) {
            out.mention_restart(live);
        }
        result.iter().for_each(|out| self.write(&out.into()));
        result
    }

    pub async fn close_and_release(
        mut self,
        reservation: Reservation,
        result: Result<ExecOutput, Error>,
    ) -> ApiResult<ExecOutput> {
        let result = self.close(result);
        match &result {
            Ok(out) => reservation.release_after(out).await,
            Err(_) => reservation.release().await,
        }
        result
    }

    pub async fn fail_and_release(mut self, reservation: Reservation, error: Error) -> Failure {
        let failure = self.fail(error);
        reservation.release().await;
        failure
    }

    pub fn fail(&mut self, error: Error) -> Failure {
        let failure = match &self.live {
            Some(live) => live.to_failure(error, |error| self.to_failure(error)),
            None => self.to_failure(error),
        };
        self.write(&Outcome::Failed { error: failure.code });
        failure
    }

    /// The request was valid, so a remaining client error is about the sandbox's files. It becomes a 400,
    /// because on these routes a 404 means an unknown sandbox.
    fn to_failure(&self, error: Error) -> Failure {
        if self.caller.service.requests.is_closed() && error.code() != ErrorCode::InvalidRequest {
            return Failure::draining();
        }
        let field = match &self.run.language {
            _ if self.run.route == "python" => "code",
            _ if error.origin() == Some(Origin::TestData) && error.code() == ErrorCode::NotFound => {
                return Failure::invalid("cases", "one of their blobs was deleted meanwhile");
            }
            Some(_) => "files",
            None => "command",
        };
        match Failure::from(error).at(field) {
            failure if matches!(failure.status().as_u16(), 403 | 404 | 409) => {
                failure.with_status(axum::http::StatusCode::BAD_REQUEST)
            }
            failure => failure,
        }
    }

    fn write(&mut self, outcome: &Outcome<'_>) {
        if std::mem::take(&mut self.is_open) {
            self.caller.service.record_run(&self.run, outcome);
        }
    }
}

impl Drop for AuditRecord {
    fn drop(&mut self) {
        self.write(&Outcome::Disconnected);
    }
}
