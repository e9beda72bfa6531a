//! Runs batches of cases in the emulated guest, and asks the oracle after each.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::case::Case;
use crate::judge::{Fault, LATENESS, judge};
use crate::oracle::{self, Breach, Canaries, Engine};
use crate::play::{Outcome, play};
use crate::shrink::shrink;
use crate::support::{self, process};
use crate::tally::Tally;

/// Enough that the machine has work while some programs wait.
const AT_ONCE: usize = 3;
/// The kernel's marks for a bad page, an oops and a warning.
const TAINTS: u64 = 1 << 5 | 1 << 7 | 1 << 9;

pub struct Rig {
    engine: Engine,
    interpreter: PathBuf,
    _folder: tempfile::TempDir,
}

/// A fault, with its case's index unless only the whole batch can be blamed.
pub type Finding = (Option<usize>, Fault);

impl Rig {
    /// The only way to run a case, and it refuses outside the guest.
    pub async fn new() -> Self {
        let product = fs::read_to_string("/sys/class/dmi/id/product_name").unwrap_or_default();
        assert!(
            product == "stockade-guest\n",
            "generated programs run only in the emulated guest: use scripts/fuzz"
        );
        oracle::plant_inheritance();
        // A shared folder is slow, and cannot be idmapped.
        let folder = support::public_folder();
        let interpreter = folder.path().join("interpreter");
        fs::copy(std::env::var_os("FUZZ_INTERPRETER").unwrap(), &interpreter).unwrap();
        Self { engine: Engine::start().await, interpreter, _folder: folder }
    }

    pub async fn trial(&mut self, cases: &[Case], tally: &mut Tally) -> Vec<Finding> {
        let (descriptors, taints) = (self.descriptors(), taints());
        let (canaries, exports) = (Canaries::new(), tempfile::tempdir().unwrap());
        let (mut running, turns) = (JoinSet::new(), Arc::new(Semaphore::new(AT_ONCE)));
        for (index, case) in cases.iter().enumerate() {
            let (stockade, interpreter) = (self.engine.stockade.clone(), self.interpreter.clone());
            let (case, exports) = (placed(case, &canaries, index), exports.path().join(index.to_string()));
            let turn = turns.clone().acquire_owned().await.unwrap();
            running.spawn(async move {
                let played =
                    tokio::time::timeout(2 * LATENESS, play(&stockade, &case, &interpreter, exports)).await;
                drop(turn);
                let outcome = played.map_err(|_| Fault::new("a hang", "the case did not end"));
                (index, outcome.and_then(|outcome| outcome.map_err(|error| Fault::error(&error))))
            });
        }
        let mut findings = Vec::new();
        for (index, outcome) in running.join_all().await {
            let fault = outcome.map_or_else(Some, |outcome| {
                tally.add(&cases[index], &outcome);
                leak(&outcome, &canaries).or_else(|| judge(&cases[index], &outcome))
            });
            findings.extend(fault.map(|fault| (Some(index), fault)));
        }

        let breaches = [self.engine.leftovers().await, canaries.breaches(&[])].concat();
        drop(canaries);
        let mut shared: Vec<_> = breaches.into_iter().map(Fault::from).collect();
        if shared.is_empty() {
            shared.extend(self.descriptor_leak(descriptors).await);
        }
        if self::taints() != taints {
            shared.push(Fault::new("a kernel warning", "see the guest's console"));
        }
        if !shared.is_empty() {
            self.engine = Engine::start().await;
        }
        findings.extend(shared.into_iter().map(|fault| ((cases.len() == 1).then_some(0), fault)));
        findings
    }

    pub async fn shows(&mut self, case: &Case, fault: &Fault) -> bool {
        let findings = self.trial(std::slice::from_ref(case), &mut Tally::default()).await;
        findings.iter().any(|(_, found)| found.kind == fault.kind)
    }

    /// The smallest case that shows a batch's finding alone, if there is one.
    pub async fn isolate(&mut self, cases: &[Case], (index, fault): &Finding) -> Option<Case> {
        for case in index.map_or(cases, |index| &cases[index..=index]) {
            if self.shows(case, fault).await {
                return Some(shrink(case.clone(), async |case| self.shows(case, fault).await).await);
            }
        }
        None
    }

    /// The supervisor's and the launcher's.
    fn descriptors(&self) -> [usize; 2] {
        [std::process::id(), self.engine.launcher].map(process::descriptors)
    }

    async fn descriptor_leak(&self, before: [usize; 2]) -> Option<Fault> {
        let start = Instant::now();
        while self.descriptors().iter().zip(before).any(|(now, before)| *now > before) {
            if start.elapsed() > LATENESS {
                return Some(Fault::new(
                    "a descriptor leak",
                    format!("{before:?} became {:?}", self.descriptors()),
                ));
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        None
    }
}

/// Fills in the canaries' places. Each case has a writable folder of its own.
fn placed(case: &Case, canaries: &Canaries, index: usize) -> Case {
    let mut text = case.to_string();
    if text.contains("{RW}") {
        let own = canaries.writable().join(index.to_string());
        fs::create_dir(&own).unwrap();
        text = text.replace("{RW}", own.to_str().unwrap());
    }
    let fill = |text: String, (name, place): (_, String)| text.replace(&format!("{{{name}}}"), &place);
    canaries.places().into_iter().fold(text, fill).parse().unwrap()
}

fn leak(outcome: &Outcome, canaries: &Canaries) -> Option<Fault> {
    let output = outcome.runs.iter().flatten().flat_map(|run| [run.text(0), run.text(1)]);
    let files = outcome.file_calls.iter().flatten().map(|bytes| String::from_utf8_lossy(bytes).into());
    output.chain(files).find_map(|text| canaries.leak_in(&text)).map(Fault::from)
}

fn taints() -> u64 {
    fs::read_to_string("/proc/sys/kernel/tainted").unwrap().trim().parse::<u64>().unwrap() & TAINTS
}

impl From<Breach> for Fault {
    fn from(breach: Breach) -> Self {
        Self::new(format!("a breach of {:?}", breach.canary), breach.detail)
    }
}
