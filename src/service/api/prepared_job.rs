//! Admits a job and runs it. Every route that takes a job goes through here.

use std::sync::Arc;
use std::time::Duration;

use stockade::{BackgroundProcess, Child, ExecOutput, Limits, Policy, Sandbox, Stage, Subscription, Task};

use super::audit_record::{AuditRecord, IdHeader};
use super::auth::Caller;
use super::events::JobEvent;
use super::job::{Encoding, JobTask};
use super::labels::Labels;
use crate::service::admission::Resources;
use crate::service::failure::{ApiResult, Failure, audience};
use crate::service::live_sandboxes::{LiveSandbox, no_such_sandbox};
use crate::service::reservation::Reservation;
use crate::service::tenants::NamedPolicy;
use crate::service::{descriptors, images};

/// A validated job, with its final limits.
pub(super) struct PreparedJob {
    task: JobKind,
    limits: Limits,
    needs: Needs,
    record: AuditRecord,
}

struct Needs {
    memory: u64,
    /// What it needs while its packages are installed.
    install_memory: Option<u64>,
    policy: Policy,
}

pub(super) enum JobKind {
    Command(stockade::Command),
    Program(stockade::Program),
}

/// A job that has started. Dropping it kills the job, and records that its client left.
pub(super) struct RunningJob {
    pub child: Child,
    /// Keeps a one-shot sandbox alive while the job runs.
    _sandbox: Sandbox,
    reservation: Reservation,
    record: AuditRecord,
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
        let run = policy.policy.limits_of(Stage::Run);
        let mut memory = memory_for(caller, &run)?;
        let (language, (task, compiler)) = (task.language_name(), JobKind::new(caller, &policy.policy, task));
        if let Some(compiler) = compiler {
            // The compiler's output stays in a tmpfs while the program runs.
            memory += policy.policy.disk_in_memory().min(compiler);
            memory = memory.max(compiler).min(caller.tenant.account.max_memory());
        }
        let record = AuditRecord::new(caller, route, live, policy.name, language)?;
        // The request's limits go on the task and not on the policy, so that all requests under one policy
        // share a bucket of the pool.
        Ok(Self {
            task,
            limits: run,
            needs: Needs { memory, install_memory: None, policy: policy.original },
            record,
        })
    }

    /// For a job with packages, which are installed under these limits.
    pub fn with_install_limits(self, limits: Option<Limits>) -> Self {
        let Some(limits) = limits else { return self };
        let policy = self.needs.policy.stage_limits(Stage::Install, limits);
        Self { needs: Needs { install_memory: limits.memory, policy, ..self.needs }, ..self }
    }

    /// For a job that names a user other than its sandbox's.
    pub fn with_user(mut self, user: Option<String>) -> Self {
        self.record.run.user = user.or(self.record.run.user.take());
        self
    }

    pub fn with_labels(mut self, labels: Labels) -> Self {
        self.record.run.labels.extend(labels);
        self
    }

    /// The id that its audit line has.
    pub fn id(&self) -> &str {
        &self.record.run.id
    }

    pub fn id_header(&self) -> IdHeader {
        self.record.id_header()
    }

    pub async fn run(mut self) -> ApiResult<ExecOutput> {
        let task = self.task.with_limits(self.limits);
        let (reservation, sandbox) = self.needs.admit(&mut self.record, &task).await?;
        let result = match sandbox {
            Some(sandbox) => sandbox.exec(task).await,
            None => self.record.caller.tenant.stockade.run(&self.needs.policy, task).await,
        };
        self.record.close_and_release(reservation, result).await
    }

    pub async fn spawn(mut self) -> ApiResult<RunningJob> {
        let task = self.task.with_limits(self.limits);
        let (reservation, sandbox) = self.needs.admit(&mut self.record, &task).await?;
        let start = async {
            let sandbox = match sandbox {
                Some(sandbox) => sandbox,
                None => self.record.caller.tenant.stockade.sandbox_for(&self.needs.policy, &task).await?,
            };
            Ok((sandbox.spawn(task).await?, sandbox))
        };
        match start.await {
            Ok((child, sandbox)) => {
                Ok(RunningJob { child, _sandbox: sandbox, reservation, record: self.record })
            }
            Err(error) => Err(self.record.fail_and_release(reservation, error).await),
        }
    }

    /// Starts it as a background process. Without `timeout`, it has whatever the library gives one.
    pub async fn start(mut self, timeout: Option<Duration>) -> ApiResult<(BackgroundProcess, Subscription)> {
        self.limits.timeout = timeout;
        let task = self.task.with_limits(self.limits);
        let (reservation, sandbox) = self.needs.admit(&mut self.record, &task).await?;
        match sandbox.ok_or_else(no_such_sandbox)?.start_subscribed(task).await {
            Ok((process, output)) => {
                // The reservation writes the line, when the process ends.
                self.record.hand_over();
                reservation.pass_to(process.clone());
                Ok((process, output))
            }
            Err(error) if error.field() == Some("timeout") => {
                let error = error.with_hint(audience().how_to_raise_a_limit());
                self.record.fail_and_release(reservation, error.clone()).await;
                Err(Failure::invalid_value("limits.timeout", &error))
            }
            Err(error) => Err(self.record.fail_and_release(reservation, error).await),
        }
    }
}

impl JobKind {
    /// Also returns the compiler's memory limit, if the language has one.
    pub fn new(caller: &Caller, policy: &Policy, task: JobTask<'_>) -> (Self, Option<u64>) {
        let (program, language) = match task {
            JobTask::Command(command) => return (Self::Command(command), None),
            JobTask::Program(program, language) => (program, language),
        };
        let compile = policy.limits_of(Stage::Compile);
        // Clamped to the tenant's cap, so that a tenant with a small cap can still compile.
        let memory = compile.memory.unwrap_or(0).min(caller.tenant.account.max_memory());
        // An image's toolchain may compile what the host's does not.
        let is_compiled = language.is_compiled() || policy.image_name().is_some() && language.may_compile();
        (Self::Program(program.compile_limits(compile.memory(memory))), is_compiled.then_some(memory))
    }

    pub fn with_limits(self, limits: Limits) -> Task {
        match self {
            Self::Command(command) => command.limits(limits).into(),
            Self::Program(program) => program.limits(limits).into(),
        }
    }
}

impl Needs {
    /// Also returns the sandbox to run in, if the job names one, has packages to install or has an image.
    async fn admit(
        &self,
        record: &mut AuditRecord,
        task: &Task,
    ) -> ApiResult<(Reservation, Option<Sandbox>)> {
        if let Some(live) = record.live.as_deref().cloned() {
            let need = Resources::command(self.memory).with_descriptors(descriptors::PER_COMMAND);
            let claim = live.account.claim(need).await?;
            record.open();
            return Ok((record.reservation_for(&live, claim), Some(live.sandbox.clone())));
        }
        let tenant = record.caller.tenant.clone();
        let need = Resources::command(self.memory.max(self.install_memory.unwrap_or(0)));
        let descriptors =
            self.install_memory.map_or(descriptors::for_command(&self.policy), |_| descriptors::PER_INSTALL);
        // First, so that a pull holds no slot under `max_concurrent`.
        let image = images::provide(&tenant, &self.policy).await?;
        let descriptors = descriptors + image.as_ref().map_or(0, descriptors::for_image);
        let mut permit = tenant.account.admit(need.with_descriptors(descriptors)).await?;
        record.open();
        let mut sandbox = None;
        if self.install_memory.is_some() || image.is_some() {
            (record.run.image, record.run.digest) = image.map(|image| (image.name, image.digest)).unzip();
            let made = tenant.stockade_for(&self.policy).sandbox_for(&self.policy, task).await;
            let made = sandbox.insert(made.map_err(|error| record.fail(error))?);
            record.run.set_sandbox(made);
            permit.set(Resources { memory: self.memory, ..permit.resources() });
        }
        Ok((permit.into(), sandbox))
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
    /// `None` once it has ended. Dropping this future loses nothing.
    pub async fn next_event(&mut self, encoding: Encoding) -> Option<JobEvent> {
        loop {
            if let Some(job_event) = JobEvent::from_event(&self.child.next_event().await?, encoding) {
                return Some(job_event);
            }
        }
    }

    pub async fn finish(self) -> ApiResult<ExecOutput> {
        let result = self.child.wait().await;
        self.record.close_and_release(self.reservation, result).await
    }
}
