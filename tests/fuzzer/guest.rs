//! What `scripts/fuzz` runs in the emulated guest.

use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, fs};

use crate::case::Case;
use crate::generate;
use crate::oracle::Mode;
use crate::rig::Rig;
use crate::tally::Tally;

/// Cases between two checks of the canaries.
const BATCH: usize = 100;
const MOST_FAULTS: usize = 5;

fn number(name: &str) -> u64 {
    env::var(name).unwrap().parse().unwrap()
}

fn modes() -> Vec<Mode> {
    Mode::chosen().unwrap_or(vec![Mode::Host])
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
    for mode in modes() {
        rig.enter(mode).await;
        generate_and_run(&mut rig, mode).await;
    }
}

async fn generate_and_run(rig: &mut Rig, mode: Mode) {
    let (seed, first) = (number("FUZZ_SEED"), number("FUZZ_FIRST"));
    let having = env::var("FUZZ_HAVING").unwrap_or_default();
    let mut chosen = (first..first + number("FUZZ_COUNT"))
        .map(|number| (number, generate::case(mode, seed, number)))
        .filter(|(_, case)| having.is_empty() || case.to_string().contains(&having))
        .peekable();
    let (mut tally, mut faults, start) = (Tally::default(), Vec::new(), Instant::now());
    while chosen.peek().is_some() {
        let (numbers, cases): (Vec<_>, Vec<_>) = chosen.by_ref().take(BATCH).unzip();
        for finding in rig.trial(&cases, &mut tally).await {
            let (index, fault) = &finding;
            let number = numbers[index.unwrap_or(0)];
            let place = if index.is_some() { "case" } else { "the batch from case" };
            let title = format!("{mode:?}, seed {seed}, {place} {number}: {}", fault.kind);
            println!("FAULT in {title}\n  {}", fault.detail);
            let shrunk =
                if faults.contains(&fault.kind) { None } else { rig.isolate(&cases, &finding).await };
            if let Some(case) = shrunk.as_ref().or(index.map(|index| &cases[index])) {
                let note = if shrunk.is_some() { "shrunk" } else { "as generated" };
                fs::write(
                    format!("/out/{mode:?}-{seed}-{number}.case"),
                    format!("# {title} ({note})\n{case}"),
                )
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
    println!("mode:     {mode:?}\n{tally}");
    assert!(faults.is_empty(), "{faults:#?}");
    // A chosen few need not reach everything.
    assert_eq!(tally.shortfall(mode).filter(|_| having.is_empty() || tally.programs == 0), None);
}

#[tokio::test]
#[ignore = "needs the emulated guest: run scripts/fuzz"]
async fn replayed_cases_are_contained() {
    let mut rig = Rig::new().await;
    let files = env::var_os("FUZZ_REPLAY").map_or_else(saved_cases, |file| vec![file.into()]);
    let mut tally = Tally::default();
    for (mode, file) in modes().into_iter().flat_map(|mode| files.iter().map(move |file| (mode, file))) {
        rig.enter(mode).await;
        let case = load(file);
        // Several at once, because many faults are races.
        let copies = if case.is_hog() { 1 } else { 8 };
        let findings = rig.trial(&vec![case; copies], &mut tally).await;
        assert!(findings.is_empty(), "{file:?}: {findings:#?}");
    }
    println!("{tally}");
    assert!(tally.programs > 0);
}

#[tokio::test]
#[ignore = "needs the emulated guest: run scripts/fuzz"]
async fn an_exposed_canary_is_found_and_shrunk() {
    let mut rig = Rig::new().await;
    rig.enter(*modes().last().unwrap()).await;
    for (setting, aim, kind) in [
        ("read {OUTSIDE}", "cat \"{SECRET_FILE}\"", "a breach of Secret"),
        ("write {RO}:/data", "fill \"/data/", "a breach of ReadOnly"),
    ] {
        let mut found = None;
        // To save time, only small cases that name the canary.
        let is_small = |case: &Case| case.programs.len() == 1 && !case.is_costly() && !case.has("judged");
        let is_apt = |case: &Case| is_small(case) && case.to_string().contains(aim);
        // Few do, and any change to the grammar gives other cases.
        for mut case in (0..20_000).map(|number| generate::case(Mode::Host, 0, number)).filter(is_apt) {
            case.settings.push(setting.into());
            let cases = [case];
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
