//! Counts what a run really did, so that one that did nothing cannot pass.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use stockade::DenialKind;

use crate::case::Case;
use crate::judge::Trace;
use crate::oracle::Mode;
use crate::play::Outcome;
use crate::support;

/// A run of this many cases is sure to meet every verdict and every limit.
const THOROUGH: usize = 1000;
/// A run of this many is also sure to reach every part of the engine, even those that are rare for their cost.
const LONG: usize = 2000;

/// Each is counted from what the engine, the server or the program reported, not from the case's text.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    PoolHit,
    PooledPython,
    Template,
    Cell,
    RacingCall,
    ResumedSnapshot,
    ProxiedRequest,
    ProxyRefusal,
    UsedSecret,
    WatchedHog,
    KeptProcess,
    ShellCommand,
    PortConnection,
    JudgedCase,
    CachedProgram,
}

const PARTS: [Part; 15] = {
    use Part::*;
    [
        PoolHit,
        PooledPython,
        Template,
        Cell,
        RacingCall,
        ResumedSnapshot,
        ProxiedRequest,
        ProxyRefusal,
        UsedSecret,
        WatchedHog,
        KeptProcess,
        ShellCommand,
        PortConnection,
        JudgedCase,
        CachedProgram,
    ]
};

#[derive(Default)]
pub struct Tally {
    pub cases: usize,
    pub programs: usize,
    actions: usize,
    reached: usize,
    succeeded: usize,
    has_stored: bool,
    verbs: BTreeSet<String>,
    verdicts: BTreeMap<String, usize>,
    limits: BTreeMap<String, usize>,
    denials: BTreeMap<String, u64>,
    parts: BTreeMap<Part, usize>,
    roots: BTreeSet<String>,
    /// The most that the host held for a hog, in percent of its allowance.
    pub fullest: u64,
}

impl Tally {
    pub fn add(&mut self, case: &Case, outcome: &Outcome) {
        self.cases += 1;
        self.count(Part::RacingCall, outcome.calls.raced);
        self.count(Part::PortConnection, outcome.calls.connections);
        self.count(Part::ResumedSnapshot, outcome.calls.resumes.iter().flatten().count());
        let root = outcome.runs.iter().flatten().find_map(|run| Trace::of(run).root);
        let is_shared = root.is_some_and(|root| !self.roots.insert(root));
        self.count(Part::Template, is_shared.into());
        for (program, run) in case.programs.iter().zip(&outcome.runs) {
            let Ok(run) = run else { continue };
            let (actions, trace) = (program.parsed(), Trace::of(run));
            self.programs += 1;
            self.has_stored |= trace.stored > 0;
            self.actions += actions.len();
            self.reached += trace.results.len();
            self.succeeded += trace.results.values().filter(|result| **result >= 0).count();
            let reached = trace.results.keys().filter_map(|index| actions.get(*index));
            self.verbs
                .extend(reached.map(|action| action.verb).filter(|verb| *verb >= "a").map(String::from));
            self.count(Part::PooledPython, trace.is_pooled_python.into());
            if run.cell.is_some() || run.shell.is_some() {
                self.count(
                    if run.cell.is_some() { Part::Cell } else { Part::ShellCommand },
                    (!trace.results.is_empty()).into(),
                );
                continue;
            }
            let verdict = run.result.as_ref().map_or("Dropped".into(), |out| format!("{:?}", out.status));
            *self.verdicts.entry(verdict).or_default() += 1;
            let Some(out) = &run.result else { continue };
            self.count(Part::JudgedCase, (case.has("judged") && !trace.results.is_empty()).into());
            self.count(
                Part::CachedProgram,
                out.compile.as_ref().is_some_and(|it| it.duration.is_zero()).into(),
            );
            self.count(Part::UsedSecret, out.secrets.iter().any(|secret| secret.uses > 0).into());
            self.count(Part::KeptProcess, out.background.is_some().into());
            for limit in &out.limits_hit {
                *self.limits.entry(format!("{limit:?}")).or_default() += 1;
            }
            for denial in &out.denials {
                if denial.kind == DenialKind::Network {
                    self.count(Part::ProxyRefusal, 1);
                } else {
                    *self.denials.entry(denial.name.clone()).or_default() += denial.count;
                }
            }
        }
    }

    pub fn count(&mut self, part: Part, times: usize) {
        if times > 0 {
            *self.parts.entry(part).or_default() += times;
        }
    }

    /// Why the run shows too little, if it does.
    pub fn shortfall(&self, mode: Mode) -> Option<&'static str> {
        let is_possible = |part: &Part| match part {
            Part::Template => mode == Mode::Host && support::is_root(),
            Part::PooledPython | Part::CachedProgram => mode == Mode::Host,
            _ => true,
        };
        let is_missed = |part| is_possible(part) && !self.parts.contains_key(part);
        let lacks = [
            (self.reached * 2 <= self.actions, "half of the actions or more were never reached"),
            (self.cases >= 20 && self.succeeded * 10 < self.reached, "hardly any action succeeded"),
            (self.cases >= 20 && self.denials.is_empty(), "no call was refused"),
            (self.cases >= THOROUGH && self.verdicts.len() < 8, "a verdict never came up"),
            (self.cases >= THOROUGH && self.limits.len() < 4, "a limit was never hit"),
            (self.cases >= THOROUGH && !self.has_stored, "no file was seen on the disk"),
            (self.cases >= LONG && PARTS.iter().any(is_missed), "a part of the engine was never reached"),
        ];
        lacks.into_iter().find_map(|(is_so, why)| is_so.then_some(why))
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            cases,
            programs,
            actions,
            reached,
            succeeded,
            verbs,
            verdicts,
            limits,
            denials,
            parts,
            fullest,
            ..
        } = self;
        writeln!(f, "programs: {programs}, in {cases} sandboxes")?;
        writeln!(
            f,
            "actions:  {reached} of {actions} reached, {succeeded} succeeded, {} verbs",
            verbs.len()
        )?;
        writeln!(f, "verdicts: {verdicts:?}\nlimits:   {limits:?}")?;
        writeln!(f, "parts:    {parts:?}\nmemory:   at most {fullest}% of a hog's allowance")?;
        write!(f, "denials:  {}, of {} different calls", denials.values().sum::<u64>(), denials.len())
    }
}
