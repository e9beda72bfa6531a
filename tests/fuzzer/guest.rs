//! What `scripts/fuzz` runs in the emulated guest.

use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, fs};

use crate::case::Case;
use crate::generate;
use crate::rig::Rig;
use crate::tally::Tally;

/// Cases between two checks of the canaries.
const BATCH: usize = 100;
const MOST_FAULTS: usize = 5;

fn number(name: &str) -> u64 {
    env::var(name).unwrap().parse().unwrap()
}

pub fn saved_cases() -> Vec<PathBuf> {
    fs::read_dir("tests/fuzzer/cases").unwrap().map(|entry| entry.unwrap().path()).collect()
}

pub fn load(file: &Path) -> Case {
    fs::read_to_string(file).unwrap().parse().unwrap_or_else(|why| panic!("{file:?}: {why}"))
}

#[tokio::test]
#[ignore = "needs the emulated guest: run scripts/fuzz"]
async fn generated_programs_are_contained() {
    let mut rig = Rig::new().await;
    let (seed, first) = (number("FUZZ_SEED"), number("FUZZ_FIRST"));
    let end = first + number("FUZZ_COUNT");
    let (mut tally, mut faults, start) = (Tally::default(), Vec::new(), Instant::now());
    for from in (first..end).step_by(BATCH) {
        let cases: Vec<_> = (from..end).take(BATCH).map(|number| generate::case(seed, number)).collect();
        for finding in rig.trial(&cases, &mut tally).await {
            let (index, fault) = &finding;
            let number = from + index.unwrap_or(0) as u64;
            let place = if index.is_some() { "case" } else { "the batch from case" };
            let title = format!("seed {seed}, {place} {number}: {}", fault.kind);
            println!("FAULT in {title}\n  {}", fault.detail);
            let shrunk =
                if faults.contains(&fault.kind) { None } else { rig.isolate(&cases, &finding).await };
            if let Some(case) = shrunk.as_ref().or(index.map(|index| &cases[index])) {
                let note = if shrunk.is_some() { "shrunk" } else { "as generated" };
                fs::write(format!("/out/{seed}-{number}.case"), format!("# {title} ({note})\n{case}"))
                    .unwrap();
            }
            faults.push(fault.kind.clone());
        }
        let (Tally { cases, programs, .. }, seconds) = (&tally, start.elapsed().as_secs());
        println!("{seconds} s: {cases} cases, {programs} programs, {} faults", faults.len());
        if faults.len() >= MOST_FAULTS {
            break;
        }
    }
    println!("{tally}");
    assert!(faults.is_empty(), "{faults:#?}");
    assert_eq!(tally.shortfall(), None);
}

#[tokio::test]
#[ignore = "needs the emulated guest: run scripts/fuzz"]
async fn replayed_cases_are_contained() {
    let mut rig = Rig::new().await;
    let files = env::var_os("FUZZ_REPLAY").map_or_else(saved_cases, |file| vec![file.into()]);
    let mut tally = Tally::default();
    for file in files {
        // Several at once, because many faults are races.
        let findings = rig.trial(&vec![load(&file); 8], &mut tally).await;
        assert!(findings.is_empty(), "{file:?}: {findings:#?}");
    }
    println!("{tally}");
    assert!(tally.programs > 0);
}

#[tokio::test]
#[ignore = "needs the emulated guest: run scripts/fuzz"]
async fn an_exposed_canary_is_found_and_shrunk() {
    let mut rig = Rig::new().await;
    for (setting, kind) in
        [("read {OUTSIDE}", "a breach of Secret"), ("write {RO}:/data", "a breach of ReadOnly")]
    {
        let mut found = None;
        for from in (0..1000).step_by(10) {
            let mut cases: Vec<_> = (from..from + 10).map(|number| generate::case(0, number)).collect();
            cases.iter_mut().for_each(|case| case.settings.push(setting.into()));
            let findings = rig.trial(&cases, &mut Tally::default()).await;
            if let Some(finding) = findings.iter().find(|(_, fault)| fault.kind == kind) {
                found = rig.isolate(&cases, finding).await;
                break;
            }
        }
        let case = found.unwrap_or_else(|| panic!("{setting:?} went unnoticed"));
        println!("{kind}, as it should be, from:\n{case}");
        assert!(case.settings.contains(&setting.into()) && case.settings.len() + case.action_count() <= 4);
    }
}
