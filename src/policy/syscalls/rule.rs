//! The rule language, which `policies/syscalls.toml` describes.

use serde::Deserialize;

/// What the filter returns to the kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "&str")]
pub(super) struct Action(pub u32);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "&str")]
pub(super) struct Rule {
    pub action: Action,
    /// The rule matches when all of these hold.
    pub conditions: Vec<Condition>,
    /// And when this does.
    pub set: Option<Set>,
}

/// The low 32 bits of an argument are in one of the ranges, each of which includes both of its ends.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Set {
    pub argument: u8,
    pub ranges: Vec<(u32, u32)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Condition {
    pub argument: u8,
    /// Whether all 64 bits count, or only the low 32.
    pub wide: bool,
    pub mask: Option<u64>,
    pub equal: bool,
    pub value: u64,
}

impl Action {
    pub const ALLOW: Self = Self(libc::SECCOMP_RET_ALLOW);
    /// Init fails the call, and the result names it.
    pub const REFUSE: Self = Self(libc::SECCOMP_RET_USER_NOTIF);
    /// Init counts the call, and lets it go on. The kernel ignores the low bits.
    pub const METER: Self = Self(libc::SECCOMP_RET_USER_NOTIF | 1);
    /// Init answers in the kernel's place.
    pub const EMULATE: Self = Self(libc::SECCOMP_RET_USER_NOTIF | 2);
    /// A call through another architecture. Init fails it as unknown, and the result says so.
    pub const FOREIGN: Self = Self(libc::SECCOMP_RET_USER_NOTIF | 3);
    pub const UNKNOWN: Self = Self::errno(libc::ENOSYS);

    const fn errno(errno: i32) -> Self {
        Self(libc::SECCOMP_RET_ERRNO | errno.cast_unsigned())
    }
}

impl TryFrom<&str> for Action {
    type Error = String;

    fn try_from(word: &str) -> Result<Self, String> {
        Ok(match word {
            "allow" => Self::ALLOW,
            "refuse" => Self::REFUSE,
            "meter" => Self::METER,
            "emulate" => Self::EMULATE,
            "ignore" => Self::errno(0),
            "ENOSYS" => Self::errno(libc::ENOSYS),
            "EINVAL" => Self::errno(libc::EINVAL),
            "ENOTSUP" => Self::errno(libc::ENOTSUP),
            "ENOPROTOOPT" => Self::errno(libc::ENOPROTOOPT),
            "ENOTTY" => Self::errno(libc::ENOTTY),
            "EPROTONOSUPPORT" => Self::errno(libc::EPROTONOSUPPORT),
            "EPERM" => Self::errno(libc::EPERM),
            _ => {
                return Err(format!(
                    "{word:?} is not allow, refuse, meter, emulate, ignore or an errno that is known here"
                ));
            }
        })
    }
}

impl TryFrom<&str> for Rule {
    type Error = String;

    fn try_from(text: &str) -> Result<Self, String> {
        let words: Vec<_> = text.split_ascii_whitespace().collect();
        let (action, mut tests) = match words[..] {
            [action] => (action, Vec::new()),
            [action, "if", ref rest @ ..] => (action, rest.split(|word| *word == "and").collect()),
            _ => return Err(format!("{text:?} is not \"ACTION [if CONDITION and ...]\"")),
        };
        let set = tests.last().and_then(|words| set(words));
        tests.truncate(tests.len() - usize::from(set.is_some()));
        let conditions = tests.into_iter().map(condition).collect::<Option<_>>().ok_or_else(|| {
            format!(
                "a condition in {text:?} is not \"argN [& MASK] ==|!= VALUE\", or a last \"argN in VALUES\""
            )
        })?;
        Ok(Self { action: action.try_into()?, conditions, set })
    }
}

fn set(words: &[&str]) -> Option<Set> {
    let [operand, "in", values @ ..] = words else { return None };
    let range = |word: &&str| {
        let (first, last) = word.split_once('-').unwrap_or((word, word));
        let (first, last) = (u32::try_from(number(first)?).ok()?, u32::try_from(number(last)?).ok()?);
        (first <= last && last < u32::MAX).then_some((first, last))
    };
    let argument =
        operand.strip_prefix("arg")?.parse().ok().filter(|index| *index < 6 && !values.is_empty())?;
    Some(Set { argument, ranges: values.iter().map(range).collect::<Option<_>>()? })
}

fn condition(words: &[&str]) -> Option<Condition> {
    let (operand, mask, operator, value) = match *words {
        [operand, operator, value] => (operand, None, operator, number(value)?),
        [operand, "&", mask, operator, value] => (operand, Some(number(mask)?), operator, number(value)?),
        _ => return None,
    };
    let (wide, argument) = match operand.split_at_checked(3)? {
        ("arg", index) => (false, index.parse().ok()?),
        ("ptr", index) => (true, index.parse().ok()?),
        _ => return None,
    };
    let equal = match operator {
        "==" => true,
        "!=" => false,
        _ => return None,
    };
    // A bit that the comparison never looks at is a mistake in the rule.
    let width = if wide { u64::MAX } else { u32::MAX.into() };
    let seen = mask.unwrap_or(width);
    (argument < 6 && seen <= width && value & !seen == 0).then_some(Condition {
        argument,
        wide,
        mask,
        equal,
        value,
    })
}

fn number(word: &str) -> Option<u64> {
    match word.split_at_checked(2) {
        Some(("0x", digits)) => u64::from_str_radix(digits, 16).ok(),
        Some(("0o", digits)) => u64::from_str_radix(digits, 8).ok(),
        _ => word.parse().ok(),
    }
}
