//! Judging in the library, on the real kernel.

#[path = "../support/mod.rs"]
mod support;

mod bad_input;
mod checkers;
mod interactors;
mod isolation;
mod measuring;
mod verdicts;

use stockade::{Case, Judge, Judgement, Limits, Policy, Program, Verdict};

const MIB: u64 = 1 << 20;

/// The strict policy, with time enough for an emulated machine.
fn policy() -> Policy {
    let patient = Limits::new().timeout(support::WAIT_TIMEOUT).cpu_time(support::WAIT_TIMEOUT);
    Policy::named("strict").unwrap().limits(patient).stage_limits(stockade::Stage::Compile, patient)
}

fn python(code: &str) -> Program {
    Program::new("python", code)
}

fn case(stdin: &str, expected: &str) -> Case {
    Case::new(stdin).expect(expected)
}

async fn judge(judge: Judge) -> Judgement {
    support::stockade().await.judge(&policy(), judge).await.unwrap()
}

#[track_caller]
fn assert_verdicts(judgement: &Judgement, expected: &[Verdict]) {
    let found = Vec::from_iter(judgement.cases.iter().map(|case| case.verdict));
    assert_eq!(found, expected, "{judgement:#?}");
}

#[track_caller]
fn assert_says(message: &Option<String>, part: &str) {
    assert!(message.as_deref().is_some_and(|text| text.contains(part)), "{part:?} is not in {message:?}");
}
