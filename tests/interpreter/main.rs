//! The stateful interpreter, on the real kernel and a real Python.

#[path = "../support/mod.rs"]
mod support;

mod cells;
mod displays;
mod guards;
mod limits;
mod magics;
mod streaming;

use stockade::{CellOutput, CellStatus, Interpreter, Limits, Policy, Sandbox};

/// The default policy, with time enough for an emulated machine.
fn policy(limits: Limits) -> Policy {
    Policy::default().limits(Limits::new().timeout(support::WAIT_TIMEOUT)).limits(limits)
}

async fn start_under(policy: &Policy) -> (Sandbox, Interpreter) {
    let sandbox = support::stockade().await.sandbox(policy).await.unwrap();
    let python = sandbox.interpreter();
    ok(&python, "kept = 42").await;
    (sandbox, python)
}

/// An interpreter with the variable `kept`.
async fn start(limits: Limits) -> Interpreter {
    start_under(&policy(limits)).await.1
}

async fn ok(python: &Interpreter, code: &str) -> CellOutput {
    let out = python.run(code).await.unwrap();
    assert!(out.success() && !out.state_lost, "{code}: {out:#?}");
    out
}

async fn value(python: &Interpreter, code: &str) -> String {
    ok(python, code).await.value.unwrap().text
}

/// Checks that `out` says that the state is gone, that it is, and that the next cell does not say so again.
async fn assert_lost(python: &Interpreter, out: &CellOutput, status: CellStatus) {
    assert_eq!((out.status, out.state_lost), (status, true), "{out:#?}");
    assert_eq!(value(python, "'kept' in dir()").await, "False");
}
