//! Sizes, times and counts as people write them. An error is a sentence with the fix.

use std::time::Duration;

pub(super) const UNLIMITED: &str = "unlimited";
const SIZES: [(&str, u64); 4] = [("T", 1 << 40), ("G", 1 << 30), ("M", 1 << 20), ("K", 1 << 10)];
const BILLION: u128 = 1_000_000_000;

/// A number in billionths, and the unit after it in lower case.
fn split(text: &str) -> Option<(u128, String)> {
    let text = text.trim();
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.' && c != '_').unwrap_or(text.len());
    let number = text[..end].replace('_', "");
    let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
    if whole.len() > 18 || whole.len() + fraction.len() == 0 || fraction.contains('.') {
        return None;
    }
    Some((format!("{whole}{fraction:0<9.9}").parse().ok()?, text[end..].trim_start().to_lowercase()))
}

fn is_unlimited(text: &str) -> bool {
    text.trim().eq_ignore_ascii_case(UNLIMITED)
}

fn not_a(kind: &str, text: &str, examples: &str) -> String {
    format!("{:?} is not {kind}: write it as {examples}", text.chars().take(64).collect::<String>())
}

pub(super) fn size(text: &str) -> Result<u64, String> {
    let bad = || not_a("a size", text, "512MiB, 1.5G or 64K");
    let (number, unit) = split(text).ok_or_else(bad)?;
    let scale = match unit.as_str() {
        "" if (1..4096 * BILLION).contains(&number) => {
            let number = text.trim();
            return Err(format!(
                "{number} would be bytes: add a unit, as in {number}MiB, or write {number}B"
            ));
        }
        "" | "b" | "byte" | "bytes" => 1,
        _ => {
            let spelled = |letter: &str| {
                ["", "b", "i", "ib"].iter().any(|end| unit.eq_ignore_ascii_case(&format!("{letter}{end}")))
            };
            SIZES.iter().find(|(letter, _)| spelled(letter)).ok_or_else(bad)?.1
        }
    };
    number.checked_mul(scale.into()).and_then(|bytes| u64::try_from(bytes / BILLION).ok()).ok_or_else(bad)
}

/// `Duration::MAX` stands for no limit.
pub(super) fn time(text: &str) -> Result<Duration, String> {
    if is_unlimited(text) {
        return Ok(Duration::MAX);
    }
    let bad = || not_a("a time", text, "30s, 500ms, 2m, 1h30m or unlimited");
    let mut nanoseconds = 0_u128;
    let mut rest = text.trim();
    loop {
        // A term ends where a digit follows its unit.
        let unit_start = rest.find(char::is_alphabetic).unwrap_or(rest.len());
        let end =
            rest[unit_start..].find(|c: char| c.is_ascii_digit()).map_or(rest.len(), |at| unit_start + at);
        let (number, unit) = split(&rest[..end]).ok_or_else(bad)?;
        let milliseconds = match unit.as_str() {
            "ms" | "msec" | "millisecond" | "milliseconds" => 1,
            "" if rest.len() == text.trim().len() => 1000,
            "s" | "sec" | "secs" | "second" | "seconds" => 1000,
            "m" | "min" | "mins" | "minute" | "minutes" => 60_000,
            "h" | "hr" | "hrs" | "hour" | "hours" => 3_600_000,
            "d" | "day" | "days" => 86_400_000,
            _ => return Err(bad()),
        };
        nanoseconds = nanoseconds.saturating_add(number * milliseconds / 1000);
        rest = &rest[end..];
        if rest.is_empty() {
            return u64::try_from(nanoseconds).map(Duration::from_nanos).map_err(|_| bad());
        }
    }
}

/// Infinity stands for no limit.
pub(super) fn cpus(text: &str) -> Result<f64, String> {
    match split(text) {
        Some((number, unit)) if unit.is_empty() => Ok(number as f64 / 1e9),
        _ if is_unlimited(text) => Ok(f64::INFINITY),
        _ => Err(not_a("a number of CPUs", text, "2, 0.5 or unlimited")),
    }
}

pub(super) fn count(text: &str) -> Result<u32, String> {
    text.trim().parse().map_err(|_| not_a("a count", text, "a whole number, such as 128"))
}

pub(crate) fn show_size(bytes: u64) -> String {
    match SIZES.iter().find(|(_, scale)| bytes != 0 && bytes.is_multiple_of(*scale)) {
        Some((letter, scale)) => format!("{}{letter}iB", bytes / scale),
        None => format!("{bytes}B"),
    }
}

pub(crate) fn show_time(time: Duration) -> String {
    match (time.as_secs(), time.subsec_nanos()) {
        _ if time == Duration::MAX => UNLIMITED.into(),
        (seconds @ 1.., 0) if seconds % 3600 == 0 => format!("{}h", seconds / 3600),
        (seconds @ 1.., 0) if seconds % 60 == 0 => format!("{}m", seconds / 60),
        (0, nanoseconds @ 1..) if nanoseconds % 1_000_000 == 0 => format!("{}ms", time.as_millis()),
        (seconds, 0) => format!("{seconds}s"),
        (seconds, nanoseconds) => format!("{}s", format!("{seconds}.{nanoseconds:09}").trim_end_matches('0')),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn sizes_take_their_ordinary_spellings() {
        for text in ["512M", "512 mb", "512MiB", " 512Mi ", "0.5G", ".5g", "524_288k", "536870912"] {
            assert_eq!(size(text), Ok(512 << 20), "{text}");
        }
        assert_eq!((size("100B"), size("0")), (Ok(100), Ok(0)));
        assert!(size("512").unwrap_err().contains("512MiB"));
        for text in ["", "M", "-1M", "1.2.3M", "5 parsecs", "1e9", "99999999999T", "1,5G"] {
            assert!(size(text).unwrap_err().contains("not a size"), "{text}");
        }
    }

    #[test]
    fn times_take_their_ordinary_spellings() {
        for text in ["90", "90s", "1.5m", "90000 ms", "1m30s", "1 min 30 sec", "90 Seconds"] {
            assert_eq!(time(text), Ok(Duration::from_secs(90)), "{text}");
        }
        assert_eq!(time("Unlimited"), Ok(Duration::MAX));
        for text in ["", "s", "-1", "1m30", "5 MiB", "nan", "999999999999d"] {
            assert!(time(text).unwrap_err().contains("not a time"), "{text}");
        }
    }

    proptest! {
        #[test]
        fn what_is_shown_reads_back(number in 0..1_u64 << 50, shift in 0..50_u32) {
            let number = number >> shift << (shift / 2);
            prop_assert_eq!(size(&show_size(number)), Ok(number));
            for duration in [Duration::from_nanos(number), Duration::from_secs(number >> 20)] {
                prop_assert_eq!(time(&show_time(duration)), Ok(duration));
            }
        }

        #[test]
        fn a_value_has_a_digit(text in "[0-9._ a-zé-]{0,24}") {
            if size(&text).is_ok() || time(&text).is_ok() || cpus(&text).is_ok() {
                prop_assert!(text.contains(|c: char| c.is_ascii_digit()) || is_unlimited(&text));
            }
        }
    }
}
