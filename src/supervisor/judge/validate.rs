//! Refuses a judge whose verdicts could not be trusted, before any case runs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::solution_limits;
use crate::error::Context;
use crate::policy::units::show_size;
use crate::supervisor::job::Job;
use crate::task::program::Body;
use crate::task::{ManifestItem, TaskKind, TaskOptions};
use crate::wire::{NodeKind, Plan};
use crate::{Case, Error, ErrorCode, Judge, Policy, Result, Task};

/// Returns the judge with the final limits in each case. This blocks.
pub(super) fn checked(policy: &Policy, mut judge: Judge) -> Result<Judge> {
    match judge.cases.len() {
        0 => return Err(Error::request("there are none").with_field("cases").with_hint("Give at least one")),
        1..=Judge::MAX_CASES => {}
        _ => {
            return Err(
                Error::too_large(format!("there are more than {}", Judge::MAX_CASES)).with_field("cases")
            );
        }
    }
    if policy.live_mounts().any(|mount| mount.access.is_writable()) {
        return Err(Error::request(
            "it has a writable host folder, in which one case could leave files for the next",
        )
        .with_field("policy")
        .with_hint("Judge under one that has none"));
    }
    let tasks = [
        ("", Some(&judge.solution)),
        ("checker.", judge.checker.as_ref()),
        ("interactor.", judge.interactor.as_ref()),
    ];
    for (prefix, task) in tasks {
        task.map_or(Ok(()), |task| check_task(policy, task)).map_err(|error| beneath(prefix, error))?;
    }
    let mut helpers = tasks[1..].iter();
    if let Some((prefix, _)) = helpers.find(|(_, task)| task.is_some_and(|task| task.options.merges_output)) {
        let error = Error::request("its stderr has to stay apart, for its message").with_hint("Leave it out");
        return Err(error.with_field(format!("{prefix}merge_output")));
    }
    let is_compared = judge.checker.is_none() && judge.interactor.is_none();
    for (index, case) in judge.cases.iter_mut().enumerate() {
        settle(policy, &judge.solution, case, is_compared)
            .map_err(|error| beneath(&format!("cases[{index}]."), error))?;
    }
    // Once, because the solution's own may be long.
    let size = |(_, case): &(usize, &Case)| case.args.iter().map(|arg| arg.len() + 1).sum::<usize>();
    if let Some((index, longest)) = judge.cases.iter().enumerate().max_by_key(size) {
        check_args(judge.solution.options.clone(), longest)
            .map_err(|error| beneath(&format!("cases[{index}]."), error))?;
    }
    check_outside(&host_paths(&judge.solution), hidden_paths(&judge), "among the solution's own files")?;
    Ok(judge)
}

/// The host's files and folders that are copied for this task.
fn host_paths(task: &Task) -> Vec<&Path> {
    let TaskKind::Program(source) = &task.kind else { return Vec::new() };
    match &source.body {
        Body::Folder { host, .. } | Body::File { host, .. } => vec![host.as_path()],
        Body::Files { manifest, .. } => {
            Vec::from_iter(manifest.items().iter().filter_map(|(_, item)| match item {
                ManifestItem::Host(path) => Some(path.as_path()),
                _ => None,
            }))
        }
        Body::Snippet(_) => Vec::new(),
    }
}

/// What the solution must not read on the host: the test data, the checker and the interactor.
pub(super) fn hidden_paths(judge: &Judge) -> impl Iterator<Item = &Path> {
    let data = judge.cases.iter().flat_map(|case| case.expected.iter().chain([&case.stdin]));
    let helpers = judge.checker.iter().chain(&judge.interactor).flat_map(host_paths);
    data.filter_map(|data| data.path()).chain(helpers)
}

fn check_args(mut options: TaskOptions, case: &Case) -> Result<()> {
    options.args.extend(case.args.iter().cloned());
    Task { kind: TaskKind::Command("solution".into()), options }
        .check()
        .map_err(|error| error.with_field("args"))
}

fn check_task(policy: &Policy, task: &Task) -> Result<()> {
    let unfit = [("stdin", task.options.stdin.is_some()), ("terminal", task.options.terminal.is_some())];
    if let Some((field, _)) = unfit.into_iter().find(|(_, is_given)| *is_given) {
        return Err(Error::request("each case has its own input")
            .with_field(field)
            .with_hint("Leave it out"));
    }
    Job::new(policy, task.clone()).map(drop)
}

fn settle(policy: &Policy, solution: &Task, case: &mut Case, is_compared: bool) -> Result<()> {
    let in_limits = |error| beneath("limits.", error);
    case.limits.check(ErrorCode::InvalidRequest).map_err(in_limits)?;
    case.limits =
        solution_limits(policy, &solution.options.limits.overlaid(&case.limits)).map_err(in_limits)?;
    check_args(TaskOptions::default(), case)?;
    case.stdin.checked_length().map_err(|error| error.with_field("stdin"))?;
    let Some(expected) = &case.expected else { return Ok(()) };
    let length = expected.checked_length().map_err(|error| error.with_field("expected_output"))?;
    let limit = case.limits.output.unwrap_or(0);
    if is_compared && length > limit {
        let why = format!(
            "it has {length} bytes, so no solution could stay within the output limit of {}",
            show_size(limit)
        );
        return Err(Error::request(why).with_field("expected_output").with_hint("Raise that limit"));
    }
    Ok(())
}

fn beneath(prefix: &str, error: Error) -> Error {
    match error.field().map(|field| format!("{prefix}{field}")) {
        Some(field) => error.with_field(field),
        None if prefix.is_empty() => error,
        None => error.with_field(prefix.trim_end_matches('.')),
    }
}

/// Refuses files in a host folder that the solution's sandbox has.
pub(super) async fn check_hidden(plan: Arc<Plan>, files: Vec<PathBuf>) -> Result<()> {
    if files.is_empty() {
        return Ok(());
    }
    let check = move || {
        let mounted = plan.nodes.iter().filter_map(|node| match &node.kind {
            NodeKind::Bind { source, .. } => Some(Path::new(source)),
            _ => None,
        });
        check_outside(
            &Vec::from_iter(mounted),
            files.iter().map(PathBuf::as_path),
            "mounted in the solution's sandbox",
        )
    };
    tokio::task::spawn_blocking(check).await.doing("check the cases")?
}

/// This blocks.
fn check_outside<'a>(shown: &[&Path], files: impl Iterator<Item = &'a Path>, how: &str) -> Result<()> {
    if shown.is_empty() {
        return Ok(());
    }
    // A process that has given up root may be unable to resolve a mount's source, which has no link in it anyway.
    let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
    let shown = BTreeSet::from_iter(shown.iter().copied().map(real));
    match files.map(real).find(|file| file.ancestors().any(|folder| shown.contains(folder))) {
        Some(file) => Err(Error::request(format!("the solution could read {file:?}, which is {how}"))
            .with_origin(crate::Origin::TestData)
            .with_field("cases")
            .with_hint("Keep the test data and the checker in another folder")),
        None => Ok(()),
    }
}
