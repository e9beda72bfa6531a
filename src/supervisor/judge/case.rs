//! One case: where the solution runs, and its verdict.
//!
//! Building a sandbox takes longer than a trivial case does. So short cases take turns in a stateless sandbox, whose
//! filter refuses every call that could leave something behind. A case that is refused a call there, or is not short,
//! has that run thrown away. It and all later cases then get a new sandbox each.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::checker::{self, CaseFiles};
use super::{Submission, compare, interactor};
use crate::error::Context;
use crate::supervisor::Sandbox;
use crate::{Case, CaseResult, ExecOutput, Limit, Manifest, Result, Status, TestData, Verdict};

/// The limits in a stateless sandbox. They are low, so that a run that is thrown away is no real second try.
const SHORT_CPU_TIME: Duration = Duration::from_millis(100);
const SHORT_TIMEOUT: Duration = Duration::from_secs(1);
/// How much of each of the solution's streams all cases keep together.
const KEPT_BYTES: usize = 16 << 20;
/// The most that one case keeps of each stream of a checker or an interactor.
const KEPT_OF_HELPER: usize = 16 << 10;
/// More than this is compared off the runtime's threads.
const MAX_INLINE: usize = 256 << 10;

impl Submission {
    /// `stateless` is the sandbox of this lane's earlier cases, if they had one.
    pub(super) async fn judge_case(
        &self,
        index: usize,
        case: &Case,
        stateless: &mut Option<Sandbox>,
    ) -> Result<CaseResult> {
        let input = load(&case.stdin).await?;
        let mut judged = CaseResult { verdict: Verdict::Accepted, ..CaseResult::skipped(index) };
        let output = match &self.interactor {
            Some(interactor) => {
                let files = CaseFiles {
                    input: input.clone(),
                    output: Arc::default(),
                    answer: answer_of(case).await?,
                };
                let wants_output = self.checker.is_some();
                interactor::interact((&self.solution, case), interactor, &files, wants_output, &mut judged)
                    .await
            }
            None => self.run_solution(case, &input, stateless).await.map(|out| {
                judged.verdict = failure_of(&out).unwrap_or(Verdict::Accepted);
                judged.result.insert(out).stdout.bytes().to_vec()
            }),
        };
        match output {
            Err(error) if self.solution.lacks_executable(&error) => {
                judged.verdict = Verdict::RuntimeError;
                judged.message = Some("the compiler made no program that can be run".into());
            }
            Err(error) => return Err(error),
            Ok(_) if judged.verdict != Verdict::Accepted => {}
            Ok(output) => self.check_output(case, input, output, &mut judged).await?,
        }
        let kept = KEPT_BYTES / self.cases.len();
        let of_helper = KEPT_OF_HELPER.min(kept / 2);
        for (out, cap) in [
            (&mut judged.result, kept),
            (&mut judged.checker, of_helper),
            (&mut judged.interactor, of_helper),
        ] {
            out.iter_mut()
                .flat_map(|out| [&mut out.stdout, &mut out.stderr])
                .for_each(|stream| stream.cut_to(cap));
        }
        Ok(judged)
    }

    async fn run_solution(
        &self,
        case: &Case,
        input: &Arc<Vec<u8>>,
        stateless: &mut Option<Sandbox>,
    ) -> Result<ExecOutput> {
        if self.is_stateless.load(Ordering::Relaxed) && case.limits.disk == self.solution.limits().disk {
            match self.run_stateless(case, input, stateless).await {
                Some(out) => return Ok(out),
                None => self.is_stateless.store(false, Ordering::Relaxed),
            }
        }
        *stateless = None;
        let sandbox = self.solution.sandbox(&case.limits, false, &Manifest::new()).await?;
        self.solution.run(&sandbox, &case.args, &case.limits, input.clone()).await
    }

    /// `None` unless the result is the one that a new sandbox would give. An error shows again in the new one.
    async fn run_stateless(
        &self,
        case: &Case,
        input: &Arc<Vec<u8>>,
        stateless: &mut Option<Sandbox>,
    ) -> Option<ExecOutput> {
        let sandbox = match stateless {
            Some(sandbox) => sandbox,
            None => stateless.insert(self.solution.sandbox(&case.limits, true, &Manifest::new()).await.ok()?),
        };
        let limits = case.limits.cpu_time(case.limits.cpu_time?.min(SHORT_CPU_TIME));
        let limits = limits.timeout(limits.timeout?.min(SHORT_TIMEOUT));
        let out = self.solution.run(sandbox, &case.args, &limits, input.clone()).await.ok()?;
        let is_unchanged = out.denials.is_empty() && !out.limits_hit.contains(&Limit::Disk);
        let was_cut_short = match out.status {
            Status::CpuLimit => limits.cpu_time != case.limits.cpu_time,
            Status::TimedOut => limits.timeout != case.limits.timeout,
            _ => false,
        };
        (is_unchanged && !was_cut_short).then_some(out)
    }

    async fn check_output(
        &self,
        case: &Case,
        input: Arc<Vec<u8>>,
        output: Vec<u8>,
        judged: &mut CaseResult,
    ) -> Result<()> {
        if let Some(checker) = &self.checker {
            let files = CaseFiles { input, output: output.into(), answer: answer_of(case).await? };
            return checker::check(checker, &files, judged).await;
        }
        let Some(expected) = case.expected.as_ref().filter(|_| self.interactor.is_none()) else {
            return Ok(());
        };
        let (compare, expected) = (self.compare, load(expected).await?);
        let is_large = expected.len() + output.len() > MAX_INLINE;
        let difference = move || compare::difference(compare, &expected, &output);
        judged.message = match is_large {
            true => tokio::task::spawn_blocking(difference).await.doing("compare the output")?,
            false => difference(),
        };
        if judged.message.is_some() {
            judged.verdict = Verdict::WrongAnswer;
        }
        Ok(())
    }
}

/// The verdict for a solution that did not exit with 0 within its limits.
pub(super) fn failure_of(out: &ExecOutput) -> Option<Verdict> {
    Some(match out.status {
        _ if out.success() => return None,
        Status::TimedOut | Status::CpuLimit => Verdict::TimeLimit,
        Status::OutputLimit => Verdict::OutputLimit,
        _ if out.limits_hit.contains(&Limit::Memory) => Verdict::MemoryLimit,
        _ => Verdict::RuntimeError,
    })
}

async fn answer_of(case: &Case) -> Result<Arc<Vec<u8>>> {
    match &case.expected {
        Some(expected) => load(expected).await,
        None => Ok(Arc::default()),
    }
}

async fn load(data: &TestData) -> Result<Arc<Vec<u8>>> {
    if let Some(bytes) = data.in_memory() {
        return Ok(bytes);
    }
    let data = data.clone();
    tokio::task::spawn_blocking(move || data.read()).await.doing("read a case")?
}
