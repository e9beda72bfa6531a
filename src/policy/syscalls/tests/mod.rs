//! The compiled filter of each architecture, run in an evaluator and compared with an oracle.

mod machine;
mod names;
mod oracle;
mod promises;

use machine::{ALLOW, ENOSYS, FOREIGN, assert_loadable, run};
use oracle::{DATA, NUMBERS, audit_id, strings};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;

use super::arch::Arch;
use super::rule::{Action, Rule};
use super::table::Treatment;
use super::{Filters, Modes, bpf, compile, worker_filter};
use crate::wire::Filter;

const X32: u32 = 0x4000_0000;

fn list(names: &[&str]) -> Vec<String> {
    names.iter().map(ToString::to_string).collect()
}

fn strict_deny() -> Vec<String> {
    let strict: toml::Table = include_str!("../../../../policies/strict.toml").parse().unwrap();
    strings(&strict["syscalls"]["deny"]).map(String::from).collect()
}

/// Every name of any architecture, but for those in one of the data's lists.
fn names_not_in(list: &str) -> Vec<String> {
    let all = Arch::ALL.into_iter().flat_map(|arch| (0..NUMBERS).filter_map(move |n| oracle::name(arch, n)));
    let all: std::collections::BTreeSet<_> = all.collect();
    all.into_iter()
        .filter(|&name| strings(&DATA[list]).all(|other| other != name))
        .map(String::from)
        .collect()
}

/// Tries every number, and every `stride`th edge of its arguments.
fn assert_matches_oracle(filter: &Filter, arch: Arch, allow: &[String], deny: &[String], stride: usize) {
    assert_loadable(filter);
    for number in 0..NUMBERS {
        let call = oracle::name(arch, number);
        let rules = oracle::rules(call, allow, deny);
        for args in oracle::edges(&rules).into_iter().step_by(stride) {
            let ran = run(filter, audit_id(arch), number, args);
            assert_eq!(ran.verdict, oracle::verdict(&rules, args), "{arch:?} {number} {call:?} {args:x?}");
            let call_data = libc::seccomp_data {
                nr: number.cast_signed(),
                arch: audit_id(arch),
                instruction_pointer: 0,
                args,
            };
            assert_eq!(super::referral::evaluate(filter, &call_data), Some(Action(ran.verdict)));
            assert!(ran.cacheable || rules.len() > 1, "{arch:?} {call:?} reads an argument");
        }
        for unknown in [number | X32, number | 1 << 31, number | 1 << 16, !number, X32 - 1 - number] {
            assert_eq!(run(filter, audit_id(arch), unknown, [0; 6]).verdict, ENOSYS, "{arch:?} {unknown:#x}");
        }
        // i386, 32-bit Arm, none, and the other architecture.
        for foreign in [0x4000_0003, 0x4000_0028, 0].into_iter().chain(Arch::ALL.map(audit_id)) {
            let verdict = run(filter, foreign, number, [0; 6]).verdict;
            assert!(
                foreign == audit_id(arch) || verdict == FOREIGN,
                "{arch:?} {number} through {foreign:#x}"
            );
        }
    }
}

fn assert_both_match_oracle(allow: &[String], deny: &[String], stride: usize) {
    for arch in Arch::ALL {
        assert_matches_oracle(&compile(arch, allow, deny).unwrap(), arch, allow, deny, stride);
    }
}

#[test]
fn the_default_filter_matches_the_data() {
    assert_both_match_oracle(&[], &[], 1);
}

#[test]
fn the_strict_filter_matches_the_data() {
    assert_both_match_oracle(&[], &strict_deny(), 1);
}

#[test]
fn the_widest_and_the_narrowest_filter_match_the_data() {
    assert_both_match_oracle(&names_not_in("locked"), &[], 7);
    assert_both_match_oracle(&names_not_in("locked"), &names_not_in("needed"), 7);
}

#[test]
fn the_entry_points_compile_for_this_machine() {
    let (allow, deny) = (list(&["ptrace", "sync"]), list(&["flock", "fcntl:locks"]));
    for (allow, deny) in [(&[][..], &[][..]), (&allow, &[]), (&[], &deny), (&allow, &deny)] {
        assert_matches_oracle(
            &Filters::default().for_guest(allow, deny, Modes::default()).unwrap(),
            Arch::NATIVE,
            allow,
            deny,
            7,
        );
    }
    assert_matches_oracle(
        &worker_filter(Modes::default()).unwrap(),
        Arch::NATIVE,
        &list(&["openat2"]),
        &[],
        7,
    );
}

#[test]
fn the_default_filter_is_short_and_shallow() {
    for arch in Arch::ALL {
        let filter = compile(arch, &[], &[]).unwrap();
        assert!(filter.len() <= 540, "{arch:?} has {} instructions", filter.len());
        for ran in (0..NUMBERS).map(|number| run(&filter, audit_id(arch), number, [0; 6])) {
            assert!(!ran.cacheable || ran.steps <= 14, "{arch:?} takes {} steps", ran.steps);
        }
    }
}

#[test]
fn a_program_over_the_kernels_limit_is_an_error() {
    let treatments: Vec<_> = (0..3000).map(|errno| Treatment::always(Action(errno))).collect();
    assert_loadable(&bpf::assemble(0, &treatments[..1500]).unwrap());
    assert!(bpf::assemble(0, &treatments).unwrap_err().to_string().contains("over 4096 instructions"));
}

#[test]
fn a_malformed_rule_is_an_error() {
    let conditions = [
        "",
        "arg0",
        "arg6 == 0",
        "reg0 == 0",
        "arg0 < 1",
        "arg0 == -1",
        "arg0 == 0o8",
        "arg0 == 0x100000000",
        "arg0 & 0x100000000 == 0",
        "arg0 & 1 == 2",
        "arg0 == 1 and",
        "arg0 in",
        "arg0 in 2-1",
        "ptr0 in 1",
        "arg0 in 0x100000000",
        "arg0 in 1 and arg1 == 1",
        "arg0 == 1 or arg0 == 2",
    ];
    for text in conditions.map(|condition| format!("allow if {condition}")) {
        assert!(Rule::try_from(&*text).is_err(), "{text}");
    }
    for text in ["", "permit", "EFOO if arg0 == 1", "allow when arg0 == 1"] {
        assert!(Rule::try_from(text).is_err(), "{text}");
    }
}

/// Any rule of the language, with forms that the data does not use today.
fn any_rule() -> impl Strategy<Value = String> {
    let bits = || select(&[0, 1, 6, 0x8000_0000, 1 << 32, 0x3_0000_0001, u64::MAX]);
    let parts =
        (select(&["arg", "ptr"]), select(&[0, 5]), any::<bool>(), bits(), select(&["==", "!="]), bits());
    let condition = parts.prop_map(|(kind, index, masked, mask, operator, value)| {
        let width = if kind == "arg" { u32::MAX.into() } else { u64::MAX };
        let (mask, value) = (mask & width, value & width);
        if masked {
            format!("{kind}{index} & {mask:#o} {operator} {:#x}", value & mask)
        } else {
            format!("{kind}{index} {operator} {value}")
        }
    });
    let set = select(&["", "", " and arg0 in 1", " and arg5 in 0-6 0x80000000"]);
    (select(&["allow", "refuse", "ignore", "EPERM"]), vec(condition, 1..4), set)
        .prop_map(|(action, conditions, set)| format!("{action} if {}{set}", conditions.join(" and ")))
}

fn some_of(names: Vec<String>) -> impl Strategy<Value = Vec<String>> {
    let count = names.len();
    subsequence(names, 0..=count)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 64,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_policy_matches_the_data(
        allow in some_of(names_not_in("locked")),
        deny in some_of(names_not_in("needed")),
        parts in some_of(oracle::section("parts").keys().cloned().collect()),
    ) {
        assert_both_match_oracle(&allow, &[deny, parts].concat(), 37);
    }

    /// Many calls share a few long blocks, which puts most targets beyond a branch's 8 bits.
    #[test]
    fn any_rules_survive_long_jumps(texts in vec(vec(any_rule(), 0..4), 40), picks in vec(0..40usize, 500)) {
        let parse = |texts: &Vec<String>| texts.iter().map(|text| Rule::try_from(&**text).unwrap()).collect();
        let rules: Vec<Vec<_>> = texts.iter().map(parse).collect();
        let treat = |&pick: &usize| Treatment { rules: rules[pick].iter().collect(), otherwise: Action(ALLOW) };
        let filter = bpf::assemble(7, &picks.iter().map(treat).collect::<Vec<_>>()).unwrap();
        assert_loadable(&filter);
        for (pick, texts) in texts.iter().enumerate() {
            let texts: Vec<_> = texts.iter().map(String::as_str).chain(["allow"]).collect();
            for args in oracle::edges(&texts).into_iter().step_by(17) {
                let expected = oracle::verdict(&texts, args);
                for (number, _) in (0..).zip(&picks).filter(|(_, other)| **other == pick) {
                    assert_eq!(run(&filter, 7, number, args).verdict, expected, "{texts:?} {args:x?}");
                }
            }
        }
    }
}
