//! Admits a judge and runs it. It takes one slot under `max_concurrent`, and memory for each case that runs at once.

use std::num::NonZero;

use serde_json::value::{RawValue, to_raw_value};
use stockade::{CaseResult, ErrorCode, Judge, Judgement, Judging, Policy, Stage, Task};

use super::request::{JudgeFields, JudgeRequest};
use crate::service::admission::{Permit, Resources};
use crate::service::api::audit_record::{AuditRecord, IdHeader};
use crate::service::api::auth::Caller;
use crate::service::api::body::Object;
use crate::service::api::job::{Encoding, Job};
use crate::service::api::offload;
use crate::service::api::prepared_job::{JobKind, memory_for};
use crate::service::api::run::{self, CheckedJob};
use crate::service::blobs::BlobFiles;
use crate::service::failure::{ApiResult, Failure};
use crate::service::{descriptors, images, internal_error};

/// The library's limit on a program's sources and build products, which each case's sandbox has a copy of.
const MAX_BUILD_BYTES: u64 = 128 << 20;
/// What a judgement keeps of all streams.
const KEPT_BYTES: u64 = 64 << 20;
/// A tenant whose cap is just one command's memory limit can still judge with this much data in a case.
const SMALL_DATA: u64 = 16 << 20;

pub(in crate::service::api) struct PreparedJudge {
    judge: Judge,
    /// The operator's, with the request's image.
    policy: Policy,
    needs: Needs,
    blobs: BlobFiles,
    encoding: Encoding,
    record: AuditRecord,
}

#[derive(Default)]
struct Needs {
    /// The most that a compile or an install takes.
    to_prepare: u64,
    /// What lasts for the whole judge, and what each running case adds.
    shared: u64,
    per_case: u64,
    /// The solution, the checker and the interactor.
    programs: u64,
    /// Theirs, in that order.
    memory_limits: Vec<u64>,
    has_packages: bool,
    cases: usize,
}

/// Dropping it kills the judge, and records that its client left.
pub(in crate::service::api) struct RunningJudge {
    judging: Judging,
    encoding: Encoding,
    _permit: Permit,
    _blobs: BlobFiles,
    record: AuditRecord,
}

impl PreparedJudge {
    pub async fn new(caller: &Caller, route: &'static str, request: JudgeRequest) -> ApiResult<Self> {
        let (blobs, JudgeRequest { mut solution, own }) = (request.blobs(caller).await?, request);
        let JudgeFields { cases, compare, checker, interactor, stop_on_failure, runs } = own;
        let runs = runs.unwrap_or(1);
        if cases.len() > Judge::MAX_CASES {
            return Err(Failure::new(
                ErrorCode::TooLarge,
                format!("there are more than {}", Judge::MAX_CASES),
            )
            .at("cases"));
        }
        refuse(&[("stdin", solution.stdin.is_some())], "each case has its own")?;
        let (name, image, user) = (solution.policy.clone(), solution.image.clone(), solution.user.clone());
        let mut needs = Needs { shared: KEPT_BYTES, cases: cases.len() * runs, ..Needs::default() };
        let CheckedJob { policy: named, task, install, labels } = run::check(caller, None, &mut solution)?;
        let mut record = AuditRecord::new(caller, route, None, named.name.clone(), task.language_name())?;
        record.run.labels = labels;
        let (mut policy, limits) = (named.original.clone(), named.policy.limits_of(Stage::Run));
        let solution_job = CheckedJob { policy: named, task, install, labels: Default::default() };
        let judge =
            Judge::new(needs.add(caller, &mut policy, solution_job)?).compare(compare.unwrap_or_default());
        let mut judge = if stop_on_failure == Some(true) { judge.stop_on_failure() } else { judge };

        let has_interactor = interactor.is_some();
        let mut helper = |field: &str, Object(mut job): Object<Job>| {
            let shared = [
                ("policy", job.policy.is_some()),
                ("image", job.image.is_some()),
                ("user", job.user.is_some()),
                ("stdin", job.stdin.is_some()),
                ("encoding", job.encoding.is_some()),
                ("labels", job.labels.is_some()),
            ];
            (job.policy, job.image, job.user) = (name.clone(), image.clone(), user.clone());
            let checked = refuse(&shared, &format!("a {field} has none of its own"))
                .and_then(|()| run::check(caller, None, &mut job));
            checked
                .and_then(|job| needs.add(caller, &mut policy, job))
                .map_err(|failure| failure.beneath(field))
        };
        judge =
            checker.map(|job| helper("checker", job)).transpose()?.into_iter().fold(judge, Judge::checker);
        judge = interactor
            .map(|job| helper("interactor", job))
            .transpose()?
            .into_iter()
            .fold(judge, Judge::interactor);

        let check = |(index, Object(case)): (usize, Object<super::request::Case>)| {
            let checked =
                case.check(&blobs, &policy).and_then(|case| memory_for(caller, &case.limits).map(|_| case));
            checked.map_err(|failure| failure.beneath(&format!("cases[{index}]")))
        };
        let cases: Vec<_> = offload::if_large(cases.len() << 10, || {
            cases.into_iter().enumerate().map(check).collect::<ApiResult<_>>()
        })?;
        let most = |of: &dyn Fn(&super::request::CheckedCase) -> Option<u64>| {
            cases.iter().filter_map(of).max().unwrap_or(0)
        };
        let more_memory = most(&|case| case.limits.memory).saturating_sub(limits.memory.unwrap_or(0));
        let streams = most(&|case| case.limits.output.or(limits.output)) * 3;
        // The service has the data and the output, and so does each program.
        needs.per_case +=
            more_memory + (most(&|case| Some(case.data_bytes)) + streams) * (needs.programs + 1);

        // The rest of the reservation is an estimate, which is cut to what the tenant can get.
        let with_interactor = needs.memory_limits.last().filter(|_| has_interactor).unwrap_or(&0);
        let data = most(&|case| Some(case.data_bytes)).saturating_sub(SMALL_DATA);
        let least = limits.memory.unwrap_or(0) + more_memory + with_interactor + data;
        let cap = caller.tenant.account.max_memory();
        if least > cap {
            let why =
                format!("one needs {} MiB with its data, and you can reserve {} MiB", least >> 20, cap >> 20);
            return Err(Failure::invalid("cases", why).with_hint("Lower limits.memory, or ask the operator"));
        }

        let judge =
            judge.cases(cases.into_iter().flat_map(|checked| std::iter::repeat_n(checked.case, runs)));
        offload::if_large(needs.cases << 10, || judge.check(&policy)).map_err(|error| record.fail(error))?;
        Ok(Self { judge, policy, needs, blobs, encoding: solution.encoding.unwrap_or_default(), record })
    }

    pub fn id(&self) -> &str {
        &self.record.run.id
    }

    pub fn id_header(&self) -> IdHeader {
        self.record.id_header()
    }

    pub async fn start(self) -> ApiResult<RunningJudge> {
        let Self { judge, policy, needs, blobs, encoding, mut record } = self;
        let tenant = record.caller.tenant.clone();
        // First, so that a pull holds no slot under `max_concurrent`.
        let image = images::provide(&tenant, &policy).await?;
        let (most, reserved) = (tenant.account.max_memory(), tenant.account.load().reserved.memory);
        // Half of what is free, so that the tenant's next request finds room too.
        let fitting = (most.saturating_sub(reserved) / 2).saturating_sub(needs.shared) / needs.per_case;
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let parallel = usize::try_from(fitting).unwrap_or(cores).min(cores).min(needs.cases).max(1);
        let memory = (needs.shared + needs.per_case * parallel as u64).max(needs.to_prepare).min(most);
        let per_program = descriptors::for_command(&policy) + descriptors::PER_FILE_CALL;
        let descriptors = (per_program * needs.programs * parallel as u64).max(if needs.has_packages {
            descriptors::PER_INSTALL
        } else {
            0
        }) + image.as_ref().map_or(0, descriptors::for_image) * needs.programs;
        let permit = tenant.account.admit(Resources::command(memory).with_descriptors(descriptors)).await?;
        record.open();
        (record.run.image, record.run.digest) = image.map(|image| (image.name, image.digest)).unzip();
        match tenant.stockade_for(&policy).start_judging(&policy, judge.parallel(parallel)).await {
            Ok(judging) => Ok(RunningJudge { judging, encoding, _permit: permit, _blobs: blobs, record }),
            Err(error) => Err(record.fail(error)),
        }
    }
}

fn refuse(fields: &[(&str, bool)], why: &str) -> ApiResult<()> {
    let given = fields.iter().find(|(_, is_given)| *is_given);
    given.map_or(Ok(()), |(field, _)| Err(Failure::invalid(field, why).with_hint("Leave it out")))
}

impl Needs {
    /// Counts one program in, and returns its task. `shared` gets the limits for installing its packages.
    fn add(&mut self, caller: &Caller, shared: &mut Policy, job: CheckedJob<'_>) -> ApiResult<Task> {
        let (policy, limits) = (&job.policy.policy, job.policy.policy.limits_of(Stage::Run));
        let (task, _) = JobKind::new(caller, policy, job.task);
        if let Some(install) = job.install {
            (*shared, self.has_packages) = (shared.clone().stage_limits(Stage::Install, install), true);
        }
        // A language that is not compiled may have its syntax checked under the same limits.
        let compiler =
            policy.limits_of(Stage::Compile).memory.filter(|_| matches!(task, JobKind::Program(_)));
        let install = job.install.and_then(|limits| limits.memory);
        self.to_prepare = compiler.into_iter().chain(install).fold(self.to_prepare, u64::max);
        let build = policy.disk_in_memory().min(MAX_BUILD_BYTES);
        self.shared += build;
        self.per_case += memory_for(caller, &limits)? + build;
        self.programs += 1;
        self.memory_limits.extend(limits.memory);
        Ok(task.with_limits(limits))
    }
}

impl RunningJudge {
    /// The JSON of the next case that has been judged. Dropping this future loses nothing.
    pub async fn next_case(&mut self) -> Option<ApiResult<Box<RawValue>>> {
        let case = self.judging.next_case().await?;
        Some(to_json(size_of(&case), || match self.encoding {
            Encoding::Utf8 => to_raw_value(&case),
            Encoding::Base64 => to_raw_value(&case.with_base64()),
        }))
    }

    /// The JSON of the judgement.
    pub async fn finish(mut self) -> ApiResult<Box<RawValue>> {
        let judgement: Judgement = self.record.close(self.judging.wait().await)?;
        let size = judgement
            .cases
            .iter()
            .map(size_of)
            .chain(judgement.compile.iter().map(offload::output_size))
            .sum();
        to_json(size, || match self.encoding {
            Encoding::Utf8 => to_raw_value(&judgement),
            Encoding::Base64 => to_raw_value(&judgement.with_base64()),
        })
    }
}

fn size_of(case: &CaseResult) -> usize {
    [&case.result, &case.checker, &case.interactor]
        .into_iter()
        .flatten()
        .map(|out| 1024 + offload::output_size(out))
        .sum()
}

fn to_json(
    size: usize,
    write: impl FnOnce() -> serde_json::Result<Box<RawValue>>,
) -> ApiResult<Box<RawValue>> {
    Ok(offload::if_large(size, write).map_err(|cause| internal_error("write a judgement", cause))?)
}
