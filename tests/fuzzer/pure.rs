//! Tests of the fuzzer itself. They run no generated program.

use std::collections::BTreeSet;
use std::process::Command;

use crate::case::Case;
use crate::generate::{case, grammar};
use crate::guest::{load, saved_cases};
use crate::oracle::Mode;
use crate::oracle::memory::unreclaimable;
use crate::shrink::shrink;
use crate::tally::Tally;

fn mode_of(number: u64) -> Mode {
    Mode::ALL[usize::try_from(number % 3).unwrap()]
}

fn sample() -> impl Iterator<Item = Case> {
    (0..2000).map(|number| case(mode_of(number), 1, number))
}

#[test]
fn a_case_depends_only_on_its_seed_and_number() {
    let alone = case(mode_of(1234), 1, 1234);
    assert_eq!(sample().nth(1234).unwrap(), alone);
    let texts: BTreeSet<_> =
        sample().chain((0..2000).map(|n| case(mode_of(n), 2, n))).map(|case| case.to_string()).collect();
    assert_eq!(texts.len(), 4000);
}

#[test]
fn a_case_survives_being_saved() {
    for case in sample().chain(saved_cases().iter().map(|file| load(file))) {
        assert_eq!(case.to_string().parse(), Ok(case));
    }
}

#[test]
fn a_line_holds_one_action() {
    assert_eq!(sample().find(|case| case.to_string().contains("\\n")), None);
}

#[test]
fn a_bad_case_is_refused_with_the_reason() {
    let cases = [
        ("program wait", "starts with"),
        ("stockade-case 1\nlimt memory 1M", "\"limt\" is not a setting"),
        ("stockade-case 1\n", "no program"),
    ];
    for (text, reason) in cases {
        assert!(text.parse::<Case>().unwrap_err().contains(reason), "{text:?}");
    }
}

#[test]
fn every_rule_of_the_grammar_is_used() {
    let rules = grammar(Mode::RootInside);
    let text = rules.values().flatten().cloned().collect::<String>();
    let is_used = |name: &&String| text.contains(&format!("<{name}>")) || text.contains(&format!(" {name}>"));
    assert_eq!(rules.keys().filter(|name| !is_used(name)).collect::<Vec<_>>(), ["aimed_calls", "case"]);
}

#[test]
fn no_program_names_every_process_or_an_address_of_its_own_choice() {
    let places = ["{TCP_PORT}", "{UDP_PORT}", "{ABSTRACT_SOCKET}", "{PATH_SOCKET}", "\"y\""];
    for program in sample().flat_map(|case| case.programs) {
        for action in program.parsed() {
            match action.verb {
                "kill" => assert!(!action.arguments[0].starts_with('-')),
                "dial" => assert!(places.iter().any(|place| action.arguments[1].contains(place))),
                "ask" => {
                    let text = action.arguments[0];
                    let own = text.matches(":{ORIGIN_PORT}").count() + text.matches(":{TCP_PORT}").count();
                    assert!(own >= text.matches("http://").count().max(1), "{text}");
                }
                "ask_securely" => assert!(["\"{API}\"", "\"{OTHER_API}\""].contains(&action.arguments[0])),
                verb => assert!(!["connect", "sendto", "sendmsg", "sendmmsg"].contains(&verb)),
            }
        }
    }
}

#[test]
fn the_interpreter_gets_numbers_and_no_marks() {
    let case: Case =
        "stockade-case 1\nprogram wait\nrefused a = repeat 2 unshare 0\ncat \"x\"".parse().unwrap();
    assert_eq!(case.programs[0].lowered(), "a = repeat 2 272 0\ncat \"x\"\n");
}

#[tokio::test]
async fn shrinking_keeps_only_what_the_failure_needs() {
    let mut large = sample().find(|case| case.programs.len() == 3 && case.settings.len() > 2).unwrap();
    large.settings.insert(1, "stdin 7".into());
    large.programs[1].actions.insert(0, "first".into());
    large.programs[1].actions.push("second".into());
    let fails = async |case: &Case| {
        ["stdin 7\n", "first", "second"].iter().all(|part| case.to_string().contains(part))
    };
    let small = shrink(large, fails).await;
    assert_eq!(small.to_string(), "stockade-case 1\nstdin 7\nprogram wait\n    first\n    second\n");
}

#[test]
fn a_run_that_did_nothing_falls_short() {
    assert!(Tally::default().shortfall(Mode::Host).is_some());
}

#[test]
fn memory_is_unreclaimable_unless_it_is_free_or_a_cache() {
    let meminfo = "MemTotal: 1000 kB\nMemFree: 500 kB\nCached: 300 kB\nSwapCached: 4 kB\nActive(file): 100 kB\n\
        Inactive(file): 50 kB\nSwapTotal: 80 kB\nSwapFree: 70 kB\nShmem: 150 kB\nKReclaimable: 20 kB\n";
    assert_eq!(unreclaimable(meminfo), 336 << 10);
}

#[test]
fn the_driver_refuses_to_run_outside_the_guest() {
    // With no interpreter and no seed, nothing could run even if it did not refuse.
    let mut driver = Command::new(std::env::current_exe().unwrap());
    let out = driver.env_clear().args(["--ignored", "generated_programs"]).output().unwrap();
    assert!(!out.status.success());
    assert!(String::from_utf8_lossy(&out.stdout).contains("run only in the emulated guest"), "{out:?}");
}
