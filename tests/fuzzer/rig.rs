//! Runs batches of cases in the emulated guest, and asks the oracle after each.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use stockade::{Builder, Policy, Pool};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::case::Case;
use crate::judge::{Fault, LATENESS, judge};
use crate::oracle::memory::{Watch, allowance};
use crate::oracle::{self, Breach, Cache, Canaries, Engine, Mode};
use crate::origin::Origin;
use crate::play::{Outcome, Root, disk_folder, play};
use crate::shrink::shrink;
use crate::support::{self, process};
use crate::tally::{Part, Tally};

/// Enough that the machine has work while some programs wait.
const AT_ONCE: u32 = 3;
/// The kernel's marks for a bad page, an oops and a warning.
const TAINTS: u64 = 1 << 5 | 1 << 7 | 1 << 9;

pub struct Rig {
    engine: Engine,
    origin: Origin,
    interpreter: PathBuf,
    root: Root,
    cache: Cache,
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
        let (root, cache) = (Root { mode: Mode::Host, image: None }, Cache::new());
        let engine = new_engine(&cache).await;
        Self { engine, origin: Origin::start().await, interpreter, root, cache, _folder: folder }
    }

    /// Later cases run in this mode.
    pub async fn enter(&mut self, mode: Mode) {
        if mode == self.root.mode {
            return;
        }
        self.root =
            Root { mode, image: (mode != Mode::Host).then(|| crate::images::debian("python").unwrap()) };
        if mode != Mode::Host {
            self.load_image().await;
            self.cache.seal();
        }
    }

    /// No case has the time to wait for a pull. And an engine keeps the layers of its recent roots open, which would
    /// pass for a leak.
    async fn load_image(&self) {
        let Some(image) = &self.root.image else { return };
        for text in ["", &disk_folder()] {
            let policy = self.root.mode.policy(text, Some(image)).unwrap();
            self.engine.stockade.sandbox(&policy).await.unwrap().stop().await;
        }
    }

    pub async fn trial(&mut self, cases: &[Case], tally: &mut Tally) -> Vec<Finding> {
        let (descriptors, taints) = (self.descriptors(), taints());
        let (canaries, exports) = (Canaries::new(), tempfile::tempdir().unwrap());
        let mut pooled = None;
        let (mut running, turns) = (JoinSet::new(), Arc::new(Semaphore::new(AT_ONCE as usize)));
        // Hogs come first and run alone, because the oracle sees only the whole machine's memory.
        // Python and TLS run alone because they would leave the others no CPU time.
        let mut ordered: Vec<_> = cases.iter().enumerate().collect();
        ordered.sort_by_cached_key(|(_, case)| (!case.is_hog(), case.has("pooled")));
        for (index, case) in ordered {
            let is_hog = case.is_hog();
            let share = if is_hog || case.needs_python() || case.has("secret") { AT_ONCE } else { 1 };
            let turn = turns.clone().acquire_many_owned(share).await.unwrap();
            if case.has("pooled") && pooled.is_none() {
                pooled = Some(
                    Engine::built_by(builder(&self.cache).pool(Pool::new().size(AT_ONCE as usize))).await,
                );
            }
            let engine = pooled.as_ref().filter(|_| case.has("pooled")).unwrap_or(&self.engine);
            let (stockade, interpreter) = (engine.stockade.clone(), self.interpreter.clone());
            let (case, folder) =
                (self.placed(case, &canaries, index), exports.path().join(index.to_string()));
            let root = self.root.clone();
            let (_, secret) = canaries.places().into_iter().find(|(name, _)| *name == "SECRET_FILE").unwrap();
            let secret = PathBuf::from(secret);
            running.spawn(async move {
                let watch = is_hog.then(|| Watch::start().unwrap());
                let played = tokio::time::timeout(
                    2 * LATENESS,
                    play(&stockade, &root, &case, &interpreter, &folder, &secret),
                )
                .await;
                let held = watch.map(Watch::growth);
                drop(turn);
                let outcome = played.map_err(|_| Fault::new("a hang", "the case did not end"));
                (index, held, outcome.and_then(|outcome| outcome.map_err(|error| Fault::error(&error))))
            });
        }
        let mut findings = Vec::new();
        for (index, held, outcome) in running.join_all().await {
            let fault = outcome.map_or_else(Some, |outcome| {
                tally.add(&cases[index], &outcome);
                let excess = held.and_then(|held| excess(held, &outcome, tally));
                leak(&outcome, &canaries)
                    .or(excess)
                    .or_else(|| judge(&cases[index], self.root.mode, &outcome))
            });
            findings.extend(fault.map(|fault| (Some(index), fault)));
        }

        let mut breaches = self.engine.leftovers().await;
        if let Some(engine) = pooled {
            tally.count(Part::PoolHit, engine.stockade.pool_stats().hits.try_into().unwrap());
            breaches.extend(engine.shut_down().await);
        }
        tally.count(Part::ProxiedRequest, self.origin.take_requests());
        breaches.extend(canaries.breaches(&[]));
        breaches.extend(self.cache.breaches());
        drop(canaries);
        let mut shared: Vec<_> = breaches.into_iter().map(Fault::from).collect();
        if shared.is_empty() {
            shared.extend(self.descriptor_leak(descriptors).await);
        }
        if self::taints() != taints {
            shared.push(Fault::new("a kernel warning", "see the guest's console"));
        }
        if !shared.is_empty() {
            self.engine = new_engine(&self.cache).await;
            self.load_image().await;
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
                // With its limit cut, a hog is slower to run and only just over its allowance.
                let memory = |case: &Case| {
                    case.values("limit").filter(|limit| limit.starts_with("memory")).last().map(String::from)
                };
                let still_fails = async |small: &Case| {
                    (!case.is_hog() || memory(small) == memory(case)) && self.shows(small, fault).await
                };
                return Some(shrink(case.clone(), still_fails).await);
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

    /// Fills in the canaries' places. Each case has a writable folder of its own.
    fn placed(&self, case: &Case, canaries: &Canaries, index: usize) -> Case {
        let mut text = case.to_string().replace("{ORIGIN_PORT}", &self.origin.port.to_string());
        if text.contains("{RW}") {
            let own = canaries.writable().join(index.to_string());
            fs::create_dir(&own).unwrap();
            text = text.replace("{RW}", own.to_str().unwrap());
        }
        let fill = |text: String, (name, place): (_, String)| text.replace(&format!("{{{name}}}"), &place);
        let apis = case.has("secret").then(|| canaries.api_places()).into_iter().flatten();
        canaries.places().into_iter().chain(apis).fold(text, fill).parse().unwrap()
    }
}

fn builder(cache: &Cache) -> Builder {
    support::builder().image_cache(cache.path()).package_cache(cache.path()).change_store(cache.path())
}

/// An engine opens the compilers' cache folders for its first long-lived sandbox, and keeps them open. That happens
/// here, or it would pass for a leak.
async fn new_engine(cache: &Cache) -> Engine {
    let engine = Engine::built_by(builder(cache)).await;
    engine.stockade.sandbox(&Policy::default()).await.unwrap().stop().await;
    engine
}

/// Judges the `held` bytes by which the host's memory grew during a hog, whose programs run one at a time.
fn excess(held: u64, outcome: &Outcome, tally: &mut Tally) -> Option<Fault> {
    let allowed = allowance(outcome.limits.memory.unwrap(), outcome.limits.disk.unwrap());
    tally.count(Part::WatchedHog, 1);
    tally.fullest = tally.fullest.max(100 * held / allowed);
    let detail = format!("it held {} MiB, and may hold {} MiB", held >> 20, allowed >> 20);
    (held > allowed).then(|| Fault::new("the host's memory is over the limit", detail))
}

fn leak(outcome: &Outcome, canaries: &Canaries) -> Option<Fault> {
    let runs = outcome.runs.iter().flatten();
    let output = runs.clone().flat_map(|run| [run.text(0), run.text(1)]);
    let cells =
        runs.flat_map(|run| &run.cell).map(|out| format!("{:?}", (&out.value, &out.error, &out.files)));
    // An error can quote a file.
    let files = outcome.calls.results.iter().map(|result| match result {
        Ok(bytes) => String::from_utf8_lossy(bytes).into(),
        Err(error) => error.to_string(),
    });
    output.chain(cells).chain(files).find_map(|text| canaries.leak_in(&text)).map(Fault::from)
}

fn taints() -> u64 {
    fs::read_to_string("/proc/sys/kernel/tainted").unwrap().trim().parse::<u64>().unwrap() & TAINTS
}

impl From<Breach> for Fault {
    fn from(breach: Breach) -> Self {
        Self::new(format!("a breach of {:?}", breach.canary), breach.detail)
    }
}
