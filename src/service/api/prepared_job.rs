//! Admits a job, runs it and writes its audit line. Every route that runs something goes through here.

use std::sync::Arc;

use stockade::{Child, Error, ErrorCode, ExecOutput, Limits, Policy, Sandbox, Stage, Task};

use super::auth::Caller;
use super::job::JobTask;
use crate::service::admission::Resources;
use crate::service::audit::{Outcome, RunInfo};
use crate::service::failure::{ApiResult, Failure};
use crate::service::live_sandboxes::{LiveSandbox, Reservation};
use crate::service::tenants::NamedPolicy;
use crate::service::{descriptors, keys};

/// A validated job, with its final limits.
pub(super) struct PreparedJob {
    task: Task,
    memory: u64,
    /// What it needs while its packages are installed.
    install_memory: Option<u64>,
    policy: Policy,
    record: AuditRecord,
}

/// A job that has started. Dropping it kills the job, and records that its client left.
pub(super) struct RunningJob {
    pub child: Child,
    /// Keeps a one-shot sandbox alive while the job runs.
    _sandbox: Sandbox,
    reservation: Reservation,
    record: AuditRecord,
}

/// Writes a job's audit line exactly once. If it is dropped first, the line says that the client disconnected.
pub(super) struct AuditRecord {
    caller: Caller,
    live: Option<Arc<LiveSandbox>>,
    run: RunInfo,
    /// Admitted, and not yet in the audit log.
    is_open: bool,
}

impl PreparedJob {
    /// `policy` has been narrowed by the request. Without `live`, the job gets a sandbox of its own.
    pub fn new(
        caller: &Caller,
        route: &'static str,
        live: Option<&Arc<LiveSandbox>>,
        policy: NamedPolicy,
        task: JobTask<'_>,
    ) -> ApiResult<Self> {
        let [run, compile] = [Stage::Run, Stage::Compile].map(|stage| policy.policy.limits_of(stage));
        let (mut memory, max) = (memory_for(caller, &run)?, caller.tenant.account.max_memory());
        let (task, language) = match task {
            JobTask::Command(command) => (command.limits(run).into(), None),
            JobTask::Program(mut program, language) => {
                if language.is_compiled() {
                    // Clamped to the tenant's cap, so that a tenant with a small cap can still compile.
                    let compiler = compile.memory.unwrap_or(0).min(max);
                    program = program.compile_limits(compile).compile_limits(Limits::new().memory(compiler));
                    // The compiler's output stays in a tmpfs while the program runs.
                    memory = (memory + run.disk.unwrap_or(0).min(compiler)).max(compiler).min(max);
                }
                (program.limits(run).into(), Some(language.name().to_owned()))
            }
        };
        let record = AuditRecord::new(caller, route, live, policy.name, language)?;
        // The request's limits go on the task and not on the policy, so that all requests under one policy
        // share a bucket of the pool.
        Ok(Self { task, memory, install_memory: None, policy: policy.original, record })
    }

    /// For a job with packages, which are installed under these limits.
    pub fn with_install_limits(self, limits: Option<Limits>) -> Self {
        let Some(limits) = limits else { return self };
        Self {
            install_memory: limits.memory,
            policy: self.policy.stage_limits(Stage::Install, limits),
            ..self
        }
    }

    /// The id that its audit line has.
    pub fn id(&self) -> &str {
        &self.record.run.id
    }

    pub async fn run(mut self) -> ApiResult<ExecOutput> {
        let (reservation, sandbox) = self.admit().await?;
        let result = match sandbox {
            Some(sandbox) => sandbox.exec(self.task).await,
            None => self.record.caller.tenant.stockade.run(&self.policy, self.task).await,
        };
        self.record.close(reservation, result).await
    }

    pub async fn spawn(mut self) -> ApiResult<RunningJob> {
        let (reservation, sandbox) = self.admit().await?;
        let start = async {
            let sandbox = match sandbox {
                Some(sandbox) => sandbox,
                None => self.record.caller.tenant.stockade.sandbox_for(&self.policy, &self.task).await?,
            };
            Ok((sandbox.spawn(self.task).await?, sandbox))
        };
        match start.await {
            Ok((child, sandbox)) => {
                Ok(RunningJob { child, _sandbox: sandbox, reservation, record: self.record })
            }
            Err(error) => {
                let failure = self.record.fail(error);
                reservation.release().await;
                Err(failure)
            }
        }
    }

    /// Also returns the sandbox to run in, if the job names one or has packages to install.
    async fn admit(&mut self) -> ApiResult<(Reservation, Option<Sandbox>)> {
        let tenant = self.record.caller.tenant.clone();
        let need = Resources::command(self.memory.max(self.install_memory.unwrap_or(0)));
        let descriptors =
            self.install_memory.map_or(descriptors::for_command(&self.policy), |_| descriptors::PER_INSTALL);
        let mut permit = tenant.account.admit(need.with_descriptors(descriptors)).await?;
        self.record.open();
        let mut sandbox = self.record.live.as_ref().map(|live| live.sandbox.clone());
        if self.install_memory.is_some() {
            let made = tenant.stockade.sandbox_for(&self.policy, &self.task).await;
            sandbox = Some(made.map_err(|error| self.record.fail(error))?);
            permit.resize(self.memory);
        }
        Ok((Reservation::new(permit, self.record.live.as_ref()), sandbox))
    }
}

/// What a command with these limits has to reserve.
pub(super) fn memory_for(caller: &Caller, limits: &Limits) -> ApiResult<u64> {
    let (memory, max) = (limits.memory.unwrap_or(0), caller.tenant.account.max_memory());
    if memory > max {
        let why = format!("{} MiB is more than you can ever get here", memory >> 20);
        return Err(
            Failure::invalid("limits.memory", why).with_hint(format!("Ask for at most {} MiB", max >> 20))
        );
    }
    Ok(memory)
}

impl RunningJob {
    pub fn caller(&self) -> &Caller {
        &self.record.caller
    }

    pub async fn finish(self) -> ApiResult<ExecOutput> {
        let result = self.child.wait().await;
        self.record.close(self.reservation, result).await
    }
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
        let run = RunInfo { id: keys::new_id()?, request_id, tenant, route, policy, sandbox, language };
        Ok(Self { caller: caller.clone(), live: live.cloned(), run, is_open: false })
    }

    /// From this call on, the job gets an audit line whatever happens.
    pub fn open(&mut self) {
        self.is_open = true;
    }

    pub async fn close<T>(mut self, reservation: Reservation, result: Result<T, Error>) -> ApiResult<T>
    where
        for<'a> &'a T: Into<Outcome<'a>>,
    {
        let result = result.map_err(|error| self.fail(error));
        result.iter().for_each(|out| self.write(&out.into()));
        reservation.release().await;
        result
    }

    fn fail(&mut self, error: Error) -> Failure {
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
            self.caller.service.audit.record(&self.run, outcome);
            self.caller.service.metrics.count_run(&self.run.tenant, outcome);
        }
    }
}

impl Drop for AuditRecord {
    fn drop(&mut self) {
        self.write(&Outcome::Disconnected);
    }
}
