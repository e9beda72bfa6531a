//! Reads the verdict on a call straight from the text of the data, with none of the compiler's code.

use std::sync::LazyLock;

use toml::{Table, Value};

use super::Arch;
use super::machine::{
    ALLOW, EINVAL, EMULATE, ENOPROTOOPT, ENOSYS, ENOTSUP, ENOTTY, EPERM, IGNORE, METER, REFUSE,
};

pub static DATA: LazyLock<Table> = LazyLock::new(|| super::super::table::SOURCE.parse().unwrap());

/// Past the last call of every architecture.
pub const NUMBERS: u32 = 600;

pub fn audit_id(arch: Arch) -> u32 {
    const IS_64_BIT_LITTLE_ENDIAN: u32 = 0x8000_0000 | 0x4000_0000;
    let machine = if arch == Arch::X86_64 { libc::EM_X86_64 } else { libc::EM_AARCH64 };
    IS_64_BIT_LITTLE_ENDIAN | u32::from(machine)
}

pub fn name(arch: Arch, number: u32) -> Option<&'static str> {
    if arch == Arch::X86_64 {
        return Some(syscalls::x86_64::Sysno::new(number as usize)?.name());
    }
    match syscalls::aarch64::Sysno::new(number as usize)?.name() {
        "fstatat" => Some("newfstatat"),
        name if name.ends_with("time64") => None,
        name => Some(name),
    }
}

pub fn number(arch: Arch, call: &str) -> Option<u32> {
    (0..NUMBERS).find(|&number| name(arch, number) == Some(call))
}

pub fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().unwrap().iter().map(|item| item.as_str().unwrap())
}

pub fn section(name: &str) -> &'static Table {
    DATA[name].as_table().unwrap()
}

/// The rules for one call under a policy. The last one always matches.
pub fn rules(call: Option<&str>, allow: &[String], deny: &[String]) -> Vec<&'static str> {
    let Some(call) = call else { return vec!["ENOSYS"] };
    let lists = |list: &Value| strings(list).any(|name| name == call);
    if deny.iter().any(|name| name == call) && !lists(&DATA["locked"]) {
        return vec!["refuse"];
    }
    if !allow.iter().any(|name| name == call) {
        if let Some((answer, _)) = section("answer").iter().find(|(_, list)| lists(list)) {
            return vec![answer];
        }
        if !section("allow").values().any(lists) {
            return vec!["refuse"];
        }
    }
    let parts = deny.iter().filter(|name| name.starts_with(&format!("{call}:")));
    let kept = section("unless")
        .iter()
        .filter(|(key, _)| !allow.contains(key))
        .filter_map(|(_, rules)| rules.get(call));
    let lists = parts.map(|part| &section("parts")[part]).chain(kept).chain(section("rules").get(call));
    lists.flat_map(strings).chain(["allow"]).collect()
}

pub fn verdict(rules: &[&str], args: [u64; 6]) -> u32 {
    let action = rules.iter().find_map(|rule| match rule.split_once(" if ") {
        Some((action, tests)) => tests.split(" and ").all(|test| holds(test, args)).then_some(action),
        None => Some(rule),
    });
    match action.unwrap() {
        "allow" => ALLOW,
        "refuse" => REFUSE,
        "meter" => METER,
        "emulate" => EMULATE,
        "ignore" => IGNORE,
        "ENOTTY" => ENOTTY,
        "ENOPROTOOPT" => ENOPROTOOPT,
        "EPERM" => EPERM,
        "EINVAL" => EINVAL,
        "ENOSYS" => ENOSYS,
        "ENOTSUP" => ENOTSUP,
        other => panic!("unexpected action {other}"),
    }
}

fn holds(test: &str, args: [u64; 6]) -> bool {
    let (index, numbers) = operands(test);
    let mut seen = args[index];
    if test.starts_with("arg") {
        seen %= 1 << 32;
    }
    if let Some((_, values)) = test.split_once(" in ") {
        let ends = |value: &str| {
            value.split_once('-').map_or_else(|| [read(value); 2], |(first, last)| [read(first), read(last)])
        };
        return values.split(' ').map(ends).any(|[first, last]| first <= seen && seen <= last);
    }
    if test.contains('&') {
        seen &= numbers[0];
    }
    (Some(&seen) == numbers.last()) == test.contains("==")
}

/// The argument that a test reads, and the numbers in it.
fn operands(test: &str) -> (usize, Vec<u64>) {
    let numbers = test.split([' ', '-']).filter(|word| word.as_bytes()[0].is_ascii_digit());
    (test[3..4].parse().unwrap(), numbers.map(read).collect())
}

fn read(word: &str) -> u64 {
    let radix = [("0x", 16), ("0o", 8), ("", 10)].into_iter().find(|(prefix, _)| word.starts_with(prefix));
    radix.and_then(|(prefix, radix)| u64::from_str_radix(&word[prefix.len()..], radix).ok()).unwrap()
}

/// Every combination of the values that the rules name, each also with one argument at an edge.
pub fn edges(rules: &[&str]) -> Vec<[u64; 6]> {
    let mut values: [Vec<u64>; 6] = Default::default();
    for (_, tests) in rules.iter().filter_map(|rule| rule.split_once(" if ")) {
        for (index, numbers) in tests.split(" and ").map(operands) {
            values[index].extend(numbers);
            values[index].push(u64::MAX);
        }
    }
    let with = |mut args: [u64; 6], index: usize, value| {
        args[index] = value;
        args
    };
    let mut named = vec![[0; 6]];
    for (index, values) in values.iter_mut().enumerate().filter(|(_, values)| !values.is_empty()) {
        values.sort_unstable();
        values.dedup();
        named = named.iter().flat_map(|&args| values.iter().map(move |&v| with(args, index, v))).collect();
    }
    let mut all = vec![[0; 6], [u64::MAX; 6]];
    for &args in &named {
        all.push(args);
        for index in (0..6).filter(|&index| !values[index].is_empty()) {
            let flipped = (0..64).map(|bit| args[index] ^ (1 << bit));
            let near = [args[index].wrapping_sub(1), args[index].wrapping_add(1)];
            all.extend(flipped.chain(near).map(|value| with(args, index, value)));
        }
    }
    all
}
