//! Judging: a solution is compiled once, and then run on each case. `docs/guides/judging.md` has the rules.
//!
//! The pool is never used, so that every case pays for its own start-up and is timed alike.

mod case;
mod checker;
mod compare;
mod compiled;
mod cores;
mod interactor;
mod validate;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use compiled::{Compiled, Role};
use cores::{Cores, Turn};
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, JoinSet};

use super::Stockade;
use crate::error::Context;
use crate::{
    Case, CaseResult, Compare, Error, ExecOutput, Judge, Judgement, Limits, Policy, Result, Verdict,
};

/// What all of an engine's judges share.
#[derive(Debug, Default)]
pub(super) struct JudgingState {
    cores: std::sync::OnceLock<Cores>,
}

/// A judge that is running, from [`Stockade::start_judging`]. Dropping it kills all that it runs.
#[derive(Debug)]
pub struct Judging {
    /// Unbounded, so that a slow reader keeps no core waiting. What a judge keeps is bounded anyway.
    cases: mpsc::UnboundedReceiver<CaseResult>,
    job: JoinHandle<Result<Judgement>>,
}

/// A compiled solution with its cases.
struct Submission {
    stockade: Stockade,
    solution: Compiled,
    checker: Option<Compiled>,
    interactor: Option<Compiled>,
    /// Each has its final limits.
    cases: Vec<Case>,
    compare: Compare,
    stops_on_failure: bool,
    /// The next case to start.
    next: AtomicUsize,
    /// No case has done what a stateless sandbox does not allow.
    is_stateless: AtomicBool,
}

type CaseSender = mpsc::UnboundedSender<CaseResult>;

impl Stockade {
    /// Compiles a solution once, and runs it on each case with fresh files, processes and counters.
    ///
    /// Whatever the solution, the checker or the interactor does is an `Ok`. A solution that exceeds its `output` limit
    /// is always killed, and Python's output is buffered.
    ///
    /// # Errors
    /// Among others: a policy with a writable host folder, test data that a sandbox could read, and an expected output
    /// that is longer than the `output` limit.
    pub async fn judge(&self, policy: &Policy, judge: Judge) -> Result<Judgement> {
        self.start_judging(policy, judge).await?.wait().await
    }

    /// As [`judge`](Self::judge), with each case as it finishes.
    pub async fn start_judging(&self, policy: &Policy, judge: Judge) -> Result<Judging> {
        let (policy, stockade) = (policy.clone(), self.clone());
        let checked = move || validate::checked(&policy, judge).map(|judge| (policy, judge));
        let (policy, judge) = tokio::task::spawn_blocking(checked).await.doing("check the cases")??;
        let (sender, cases) = mpsc::unbounded_channel();
        Ok(Judging { cases, job: tokio::spawn(run(stockade, policy, judge, sender)) })
    }

    fn cores(&self) -> &Cores {
        self.engine.judging.cores.get_or_init(Cores::new)
    }
}

impl Judge {
    /// Finds what would make [`Stockade::judge`] fail before it compiles anything. This blocks.
    #[doc(hidden)]
    pub fn check(&self, policy: &Policy) -> Result<()> {
        validate::checked(policy, self.clone()).map(drop)
    }
}

impl Judging {
    /// The next case that has been judged, or `None` after the last. With [`Judge::stop_on_failure`] they come in their
    /// order. Skipped ones do not come. Dropping this future loses nothing.
    pub async fn next_case(&mut self) -> Option<CaseResult> {
        self.cases.recv().await
    }

    /// Waits for the judgement, which has every case.
    pub async fn wait(mut self) -> Result<Judgement> {
        self.cases.close();
        (&mut self.job).await.doing("wait for the judge")?
    }
}

impl Drop for Judging {
    fn drop(&mut self) {
        self.job.abort();
    }
}

async fn run(stockade: Stockade, policy: Policy, judge: Judge, events: CaseSender) -> Result<Judgement> {
    let hidden = Vec::from_iter(validate::hidden_paths(&judge).map(Into::into));
    let Judge { solution, cases, compare, checker, interactor, stops_on_failure, parallel } = judge;
    let count = cases.len();
    let not_run = |verdict, message, compile| {
        Ok(Judgement { verdict, message, compile, cases: (0..count).map(CaseResult::skipped).collect() })
    };
    let (solution, compile) = Compiled::new(&stockade, &policy, solution, Role::Solution, hidden).await?;
    let Some(solution) = solution else { return not_run(Verdict::CompileError, None, compile) };

    let mut helpers = [None, None];
    for ((task, role), helper) in
        [(checker, Role::Checker), (interactor, Role::Interactor)].into_iter().zip(&mut helpers)
    {
        let Some(task) = task else { continue };
        match Compiled::new(&stockade, &policy, task, role, Vec::new())
            .await
            .map_err(|error| error.within(role))?
        {
            (None, out) => {
                return not_run(Verdict::CheckerError, out.map(|out| did_not_compile(role, &out)), compile);
            }
            (compiled, _) => *helper = compiled,
        }
    }
    let [checker, interactor] = helpers;
    let lanes = parallel.min(stockade.cores().count()).min(count);
    let is_stateless = (interactor.is_none() && solution.can_be_stateless() && count > lanes).into();
    let next = AtomicUsize::new(0);
    let submission = Submission {
        stockade,
        solution,
        checker,
        interactor,
        cases,
        compare,
        stops_on_failure,
        next,
        is_stateless,
    };
    let cases = Arc::new(submission).run_cases(lanes, &events).await?;
    let failure = cases.iter().map(|case| case.verdict).find(|verdict| *verdict != Verdict::Accepted);
    Ok(Judgement { verdict: failure.unwrap_or(Verdict::Accepted), message: None, compile, cases })
}

fn did_not_compile(role: Role, out: &ExecOutput) -> String {
    format!("the {role} did not compile: {}", checker::explanation(out))
}

impl Submission {
    /// Each of the `lanes` tasks runs one case after another.
    async fn run_cases(self: Arc<Self>, lanes: usize, events: &CaseSender) -> Result<Vec<CaseResult>> {
        let (sender, mut finished) = mpsc::unbounded_channel();
        // Dropping this kills the cases that are still running.
        let mut tasks = JoinSet::new();
        for _ in 0..lanes {
            tasks.spawn(self.clone().run_lane(sender.clone()));
        }
        drop(sender);
        let (mut results, mut waiting) = (Vec::new(), std::collections::BTreeMap::new());
        let report = |result: &CaseResult| {
            if !events.is_closed() {
                let _ = events.send(result.clone());
            }
        };
        while results.len() < self.cases.len() {
            let result: CaseResult = finished
                .recv()
                .await
                .unwrap_or_else(|| Err(Error::internal("judge a case", "its task failed")))?;
            if !self.stops_on_failure {
                report(&result);
            }
            waiting.insert(result.index, result);
            // In their order, so that which cases are skipped does not depend on which finished first.
            while let Some(result) = waiting.remove(&results.len()) {
                let has_failed = result.verdict != Verdict::Accepted;
                if self.stops_on_failure {
                    report(&result);
                }
                results.push(result);
                if self.stops_on_failure && has_failed {
                    results.extend((results.len()..self.cases.len()).map(CaseResult::skipped));
                }
            }
        }
        Ok(results)
    }

    async fn run_lane(self: Arc<Self>, results: mpsc::UnboundedSender<Result<CaseResult>>) {
        let (mut stateless_sandbox, mut turn) = (None, None);
        loop {
            let index = self.next.fetch_add(1, Ordering::Relaxed);
            let Some(case) = self.cases.get(index) else { return };
            turn.take_if(|turn: &mut Turn| !turn.serves(&case.limits));
            if turn.is_none() {
                turn = Some(self.stockade.cores().take(self.stockade.group, &case.limits).await);
            }
            let result = self.judge_case(index, case, &mut stateless_sandbox).await;
            if self.stops_on_failure
                && !result.as_ref().is_ok_and(|result| result.verdict == Verdict::Accepted)
            {
                self.next.fetch_max(self.cases.len(), Ordering::Relaxed);
            }
            let _ = results.send(result);
        }
    }
}

/// The limits of a solution's run under `policy`. Truncated output could not be compared.
fn solution_limits(policy: &Policy, narrowed: &Limits) -> Result<Limits> {
    let limits = policy.limits_of(crate::Stage::Run).narrowed(narrowed)?;
    Ok(limits.on_output_limit(crate::OnOutputLimit::Kill))
}
