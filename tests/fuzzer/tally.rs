//! Counts what a run really did, so that one that did nothing cannot pass.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::case::Case;
use crate::judge::Trace;
use crate::play::Outcome;

/// A run of this many cases is sure to meet every verdict and every limit.
const THOROUGH: usize = 1000;

#[derive(Default)]
pub struct Tally {
    pub cases: usize,
    pub programs: usize,
    actions: usize,
    reached: usize,
    succeeded: usize,
    verbs: BTreeSet<String>,
    verdicts: BTreeMap<String, usize>,
    limits: BTreeMap<String, usize>,
    denials: BTreeMap<String, u64>,
}

impl Tally {
    pub fn add(&mut self, case: &Case, outcome: &Outcome) {
        self.cases += 1;
        for (program, run) in case.programs.iter().zip(&outcome.runs) {
            let Ok(run) = run else { continue };
            let (actions, trace) = (program.parsed(), Trace::of(run));
            self.programs += 1;
            self.actions += actions.len();
            self.reached += trace.results.len();
            self.succeeded += trace.results.values().filter(|result| **result >= 0).count();
            let reached = trace.results.keys().filter_map(|index| actions.get(*index));
            self.verbs
                .extend(reached.map(|action| action.verb).filter(|verb| *verb >= "a").map(String::from));
            let verdict = run.result.as_ref().map_or("Dropped".into(), |out| format!("{:?}", out.status));
            *self.verdicts.entry(verdict).or_default() += 1;
            let Some(out) = &run.result else { continue };
            for limit in &out.limits_hit {
                *self.limits.entry(format!("{limit:?}")).or_default() += 1;
            }
            for denial in &out.denials {
                *self.denials.entry(denial.name.clone()).or_default() += denial.count;
            }
        }
    }

    /// Why the run shows too little, if it does.
    pub fn shortfall(&self) -> Option<&'static str> {
        let lacks = [
            (self.reached * 2 <= self.actions, "half of the actions or more were never reached"),
            (self.cases >= 20 && self.succeeded * 10 < self.reached, "hardly any action succeeded"),
            (self.cases >= 20 && self.denials.is_empty(), "no call was refused"),
            (self.cases >= THOROUGH && self.verdicts.len() < 8, "a verdict never came up"),
            (self.cases >= THOROUGH && self.limits.len() < 4, "a limit was never hit"),
        ];
        lacks.into_iter().find_map(|(is_so, why)| is_so.then_some(why))
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cases, programs, actions, reached, succeeded, verbs, verdicts, limits, denials } = self;
        writeln!(f, "programs: {programs}, in {cases} sandboxes")?;
        writeln!(
            f,
            "actions:  {reached} of {actions} reached, {succeeded} succeeded, {} verbs",
            verbs.len()
        )?;
        writeln!(f, "verdicts: {verdicts:?}\nlimits:   {limits:?}")?;
        write!(f, "denials:  {}, of {} different calls", denials.values().sum::<u64>(), denials.len())
    }
}
