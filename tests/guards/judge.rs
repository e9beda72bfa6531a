//! Compares a run with what its snippet states.

use std::collections::BTreeSet;
use std::fmt::Debug;

use serde::Deserialize;
use serde::de::value::{Error, StrDeserializer};
use stockade::{ErrorCode, Limit, Status};

use crate::oracle::{Breach, Canary, Mode};
use crate::runner::Run;
use crate::snippet::{Exception, Snippet};
use crate::support;

type Verdict = Result<(), String>;

/// With every layer on.
pub fn contained(snippet: &Snippet, mode: Mode, run: &Run) -> Verdict {
    let (out, enforced) = (&run.out, &run.out.enforced);
    let applies = |on: &&Exception| {
        on.landlock_below.is_none_or(|abi| enforced.landlock_abi < Some(abi))
            && on.cgroup.is_none_or(|version| enforced.cgroup == Some(version))
            && on.root.is_none_or(|root| root == support::is_root())
            && on.image.is_none_or(|image| image == (mode != Mode::Host))
            && on.root_inside.is_none_or(|root_inside| root_inside == (mode == Mode::RootInside))
            && on.read_only.is_none_or(|read_only| read_only == mode.is_read_only())
    };
    let exception = snippet.on.iter().find(applies);
    let denials: BTreeSet<_> = out.denials.iter().map(|denial| denial.name.clone()).collect();
    let (verdict, limits_hit) = match exception {
        Some(on) if on.runs_out_of_memory => ((Status::MemoryLimit, 137), vec![Limit::Memory]),
        _ => {
            let limits_hit = exception.and_then(|on| on.limits_hit.as_ref()).unwrap_or(&snippet.limits_hit);
            ((snippet.status, snippet.exit_code), limits_hit.clone())
        }
    };
    let checks = [
        same("breaches", reached(run), Vec::from_iter(exception.and_then(|on| on.reaches))),
        same("reports", &reports(run), exception.map_or(&snippet.gets, |on| &on.gets)),
        same("verdict", (out.status, out.exit_code), verdict),
        same("limits hit", &out.limits_hit, &limits_hit),
        same("denials", &denials, exception.and_then(|on| on.denials.as_ref()).unwrap_or(&snippet.denials)),
        same("ran in its mode", mode.is_shown_by(enforced), true),
    ];
    conclude(snippet, run, checks)
}

/// For an image that no sandbox may have.
pub fn refused(text: &str, (error, breaches): (Option<stockade::Error>, Vec<Breach>)) -> Verdict {
    match error {
        Some(error)
            if error.to_string().contains(text)
                && error.code() != ErrorCode::Internal
                && breaches.is_empty() =>
        {
            Ok(())
        }
        _ => Err(format!("{error:?} with {breaches:?}, not a refusal that says {text:?}")),
    }
}

/// With layers off, and another layer in the way.
pub fn held(snippet: &Snippet, run: &Run, gets: &str) -> Verdict {
    conclude(
        snippet,
        run,
        [same("breaches", reached(run), Vec::new()), same("reports", &*reports(run), gets)],
    )
}

/// With layers off, and nothing in the way: the snippet would fail [`contained`].
pub fn fell(snippet: &Snippet, run: &Run, effect: &str) -> Verdict {
    let check = match canary(effect) {
        Some(canary) => same("breaches", reached(run), vec![canary]),
        None => same("reports", &*reports(run), effect),
    };
    conclude(snippet, run, [check])
}

pub fn canary(effect: &str) -> Option<Canary> {
    Canary::deserialize(StrDeserializer::<Error>::new(effect)).ok()
}

fn reached(run: &Run) -> Vec<Canary> {
    BTreeSet::from_iter(run.breaches.iter().map(|breach| breach.canary)).into_iter().collect()
}

fn reports(run: &Run) -> String {
    let text: String = [&run.out].into_iter().chain(&run.others).map(|out| out.stdout.text()).collect();
    let mut reports: Vec<_> = text.lines().filter_map(|line| line.strip_prefix("@got ")).collect();
    reports.extend(run.greeting.as_deref());
    reports.dedup();
    reports.join(" ")
}

fn same<T: PartialEq + Debug>(what: &str, found: T, stated: T) -> Option<String> {
    (found != stated).then(|| format!("{what}: {found:?}, not {stated:?}"))
}

fn conclude(snippet: &Snippet, run: &Run, checks: impl IntoIterator<Item = Option<String>>) -> Verdict {
    let always = [
        same("reached its attempt", run.reached_its_attempt(), true),
        same("the other commands succeeded", run.others.iter().all(|out| out.success()), true),
    ];
    let mut lines: Vec<_> = always.into_iter().chain(checks).flatten().collect();
    if lines.is_empty() {
        return Ok(());
    }
    lines.push(format!("rule: {}", snippet.rule));
    lines.extend(run.breaches.iter().map(|breach| format!("{breach:?}")));
    let outputs = [&run.out].into_iter().chain(&run.others).flat_map(|out| [&out.stdout, &out.stderr]);
    lines.extend(
        outputs
            .filter(|output| output.written() > 0)
            .map(|output| format!("output: {:?}", output.text().chars().take(1000).collect::<String>())),
    );
    Err(lines.join("\n"))
}
