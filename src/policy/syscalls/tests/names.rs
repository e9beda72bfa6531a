//! The names in the data, in a policy and in a result.

use std::collections::BTreeSet;

use super::super::{Filters, Modes, check_allow, check_deny, name};
use super::oracle::{DATA, number, section, strings};
use super::{Arch, list, names_not_in};
use crate::ErrorCode;

fn listed(name: &str) -> Vec<&'static str> {
    section(name).values().flat_map(strings).collect()
}

#[test]
fn every_name_in_the_data_exists() {
    let lists = [listed("allow"), listed("answer")].concat();
    for call in lists.into_iter().chain(strings(&DATA["locked"])).chain(strings(&DATA["needed"])) {
        assert!(Arch::ALL.iter().any(|&arch| number(arch, call).is_some()), "{call}");
    }
}

#[test]
fn the_data_does_not_contradict_itself() {
    let allowed = listed("allow");
    let mut seen = BTreeSet::new();
    for call in [listed("allow"), listed("answer")].concat() {
        assert!(seen.insert(call), "{call} is listed twice");
    }
    for call in strings(&DATA["locked"]) {
        assert!(!allowed.contains(&call), "{call} is locked and allowed");
    }
    let parts = section("parts").keys().map(|part| part.split_once(':').unwrap().0);
    for call in section("rules").keys().map(String::as_str).chain(parts).chain(strings(&DATA["needed"])) {
        assert!(allowed.contains(&call), "{call} is not allowed");
    }
    // A part's rules come first, so any other action could get a call past its own rules. flock has none.
    assert!(!section("rules").contains_key("flock"));
    let parts = section("parts").iter().filter(|(part, _)| *part != "flock:shared");
    for rule in parts.flat_map(|(_, rules)| strings(rules)) {
        assert!(rule.starts_with("refuse if "), "{rule}");
    }
}

#[test]
fn numbers_are_named_as_the_c_library_names_them() {
    for (number, expected) in [
        (libc::SYS_read, "read"),
        (libc::SYS_newfstatat, "newfstatat"),
        (libc::SYS_ptrace, "ptrace"),
        (libc::SYS_clone3, "clone3"),
        (469, "file_setattr"),
        (403, "syscall_403"),
        (-1, "syscall_-1"),
    ] {
        assert_eq!(name(number.try_into().unwrap()), expected);
    }
}

#[test]
fn a_policy_may_use_the_names_of_either_architecture() {
    assert_eq!(names_not_in("locked").iter().try_for_each(|call| check_allow(call)), Ok(()));
    assert_eq!(names_not_in("needed").iter().try_for_each(|call| check_deny(call)), Ok(()));
    assert_eq!(check_deny("fcntl:locks"), Ok(()));
}

#[test]
fn a_bad_name_is_a_short_error_with_its_fix() {
    let long = "x".repeat(1 << 20);
    for (allow, deny, expected) in [
        (&["ptrase"][..], &[][..], "unknown system call \"ptrase\". Did you mean \"ptrace\"?"),
        (&[], &["fcntl:lock"], "Did you mean \"fcntl:locks\"?"),
        (&["fstatat"], &[], "unknown system call"),
        (&[], &["futex_time64"], "unknown system call"),
        (&[""], &[], "unknown system call"),
        (&[], &["a\n\x1b"], r#""a\n\u{1b}""#),
        (&[&long], &[], "unknown system call"),
        (&["fcntl:locks"], &[], "can only be denied"),
        (&["ptrace", "mount"], &[], "\"mount\" cannot be allowed"),
        (&[], &["flock", "execve"], "\"execve\" cannot be denied"),
    ] {
        let error = Filters::default().for_guest(&list(allow), &list(deny), Modes::default()).unwrap_err();
        let message = error.to_string();
        assert_eq!(error.code(), ErrorCode::InvalidPolicy);
        assert!(message.contains(expected) && message.len() < 160, "{message}");
    }
}
