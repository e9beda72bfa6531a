//! Limits as callers state them, and as one stage is held to them.

use std::fmt;
use std::time::Duration;

use serde::de::{self, DeserializeSeed, MapAccess, Visitor};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::text::Scalar;
use super::units::{self, UNLIMITED, show_size, show_time};
use crate::toml_errors::nearest;
use crate::wire::CommandLimits;
use crate::{Error, ErrorCode, Result};

const KEYS: [&str; 9] =
    ["timeout", "cpu_time", "cpus", "memory", "stack", "disk", "processes", "output", "on_output_limit"];

/// Limits to change. One that is `None` stays as the policy has it.
///
/// It serializes as a policy's `[limits]` table.
///
/// ```
/// use std::time::Duration;
///
/// let limits = stockade::Limits::new().timeout(Duration::from_secs(5)).set("memory", "64MiB")?;
/// assert_eq!(limits.memory, Some(64 << 20));
/// # Ok::<(), stockade::Error>(())
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct Limits {
    /// Wall time. `Duration::MAX` is no limit.
    pub timeout: Option<Duration>,
    /// CPU time, of all processes together. `Duration::MAX` is no limit.
    pub cpu_time: Option<Duration>,
    /// How many CPUs' worth of time may be used at once. Infinity is no limit.
    pub cpus: Option<f64>,
    /// Bytes of memory for each command, with the files that it writes.
    pub memory: Option<u64>,
    /// Bytes of stack for each process. What it uses of them counts as `memory`.
    pub stack: Option<u64>,
    /// Bytes for the sandbox's own files. Host folders do not count.
    pub disk: Option<u64>,
    /// Processes and threads at once, for each command.
    pub processes: Option<u32>,
    /// Bytes kept of each output stream.
    pub output: Option<u64>,
    /// What happens when a stream is longer than `output`.
    pub on_output_limit: Option<OnOutputLimit>,
}

/// What happens to a command that writes more than its `output` limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum OnOutputLimit {
    /// It goes on, and the middle of the stream is left out of the result.
    Truncate,
    /// It is killed.
    Kill,
}

macro_rules! fields {
    ($($name:ident: $kind:ty),*) => {
        impl Limits {
            $(
                #[doc = concat!("Sets [`", stringify!($name), "`](field@Self::", stringify!($name), ").")]
                #[must_use]
                pub fn $name(mut self, $name: $kind) -> Self {
                    self.$name = Some($name);
                    self
                }
            )*

            /// These limits, with those that `other` sets replaced.
            pub(crate) fn overlaid(&self, other: &Self) -> Self {
                Self { $($name: other.$name.or(self.$name)),* }
            }
        }
    };
}

fields!(
    timeout: Duration, cpu_time: Duration, cpus: f64, memory: u64, stack: u64, disk: u64, processes: u32,
    output: u64, on_output_limit: OnOutputLimit
);

impl Limits {
    /// No changes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a limit by its key, from a value as a policy spells it, such as `"512MiB"` or `"1.5s"`.
    pub fn set(self, key: &str, value: &str) -> Result<Self> {
        let changed = match key {
            "timeout" => units::time(value).map(|time| self.timeout(time)),
            "cpu_time" => units::time(value).map(|time| self.cpu_time(time)),
            "cpus" => units::cpus(value).map(|cpus| self.cpus(cpus)),
            "memory" => units::size(value).map(|size| self.memory(size)),
            "stack" => units::size(value).map(|size| self.stack(size)),
            "disk" => units::size(value).map(|size| self.disk(size)),
            "processes" => units::count(value).map(|count| self.processes(count)),
            "output" => units::size(value).map(|size| self.output(size)),
            "on_output_limit" => match value.trim().to_lowercase().as_str() {
                "truncate" => Ok(self.on_output_limit(OnOutputLimit::Truncate)),
                "kill" => Ok(self.on_output_limit(OnOutputLimit::Kill)),
                _ => Err("write \"truncate\" or \"kill\"".into()),
            },
            _ => {
                return Err(Error::request(format!(
                    "unknown limit {key:?}: did you mean {:?}?",
                    nearest(key, KEYS).unwrap_or("")
                )));
            }
        };
        let changed = changed.map_err(|why| Error::request(why).with_field(key))?;
        changed.check(ErrorCode::InvalidRequest).map(|()| changed)
    }

    /// Zero means "no limit" to the kernel in several places, so it never gets that far.
    /// `code` says whose fault a limit out of range is.
    pub(crate) fn check(&self, code: ErrorCode) -> Result<()> {
        fn outside<T: PartialOrd>(value: Option<T>, least: T, most: T) -> bool {
            value.is_some_and(|value| !(least..=most).contains(&value))
        }
        let (millisecond, forever) = (Duration::from_millis(1), Duration::MAX);
        let cpus = self.cpus.filter(|cpus| *cpus != f64::INFINITY);
        let ranges = [
            ("timeout", outside(self.timeout, millisecond, forever), "at least 1ms, or unlimited"),
            ("cpu_time", outside(self.cpu_time, millisecond, forever), "at least 1ms, or unlimited"),
            ("cpus", outside(cpus, 0.01, 4096.0), "from 0.01 to 4096, or unlimited"),
            ("memory", outside(self.memory, 1, 1 << 50), "from 1B to 1024TiB"),
            ("stack", outside(self.stack, 256 << 10, 4 << 30), "from 256KiB to 4GiB"),
            ("disk", outside(self.disk, 1, 1 << 50), "from 1B to 1024TiB"),
            ("processes", outside(self.processes, 1, 1 << 22), "from 1 to 4194304"),
            ("output", outside(self.output, 0, 4 << 30), "at most 4GiB"),
        ];
        match ranges.iter().find(|(_, is_outside, _)| *is_outside) {
            Some((key, _, range)) => {
                Err(Error::new(code, format!("the limit must be {range}")).with_field(*key))
            }
            None => Ok(()),
        }
    }

    /// These limits under a request's, which may only be narrower.
    ///
    /// # Errors
    /// [`InvalidRequest`](crate::ErrorCode::InvalidRequest), naming the first limit that is wider.
    pub fn narrowed(&self, request: &Self) -> Result<Self> {
        let kills = |limits: &Self| limits.on_output_limit.map(|action| action == OnOutputLimit::Kill);
        let wider = [
            request.timeout > self.timeout,
            request.cpu_time > self.cpu_time,
            request.cpus > self.cpus,
            request.memory > self.memory,
            request.stack > self.stack,
            request.disk > self.disk,
            request.processes > self.processes,
            request.output > self.output,
            kills(request) == Some(false) && kills(self) == Some(true),
        ];
        match self.shown().zip(wider).find(|(_, is_wider)| *is_wider) {
            Some(((key, Some(limit)), _)) => {
                Err(Error::request(format!("a request can only narrow the policy's limit, which is {limit}"))
                    .with_hint("Change the policy for more")
                    .with_field(key))
            }
            _ => Ok(self.overlaid(request)),
        }
    }

    /// A policy sets every limit. If one were missing, the narrowest value would stand in.
    pub(crate) fn command_limits(&self) -> CommandLimits {
        CommandLimits {
            timeout: self.timeout.unwrap_or_default(),
            cpu_time: self.cpu_time.filter(|time| *time != Duration::MAX),
            cpus: self.cpus.filter(|cpus| cpus.is_finite()),
            memory: self.memory.unwrap_or(1),
            processes: self.processes.unwrap_or(1),
        }
    }

    pub(super) fn shown(&self) -> impl Iterator<Item = (&'static str, Option<toml::Value>)> {
        let values = [
            self.timeout.map(|time| show_time(time).into()),
            self.cpu_time.map(|time| show_time(time).into()),
            self.cpus.map(|cpus| if cpus.is_finite() { cpus.into() } else { UNLIMITED.into() }),
            self.memory.map(|size| show_size(size).into()),
            self.stack.map(|size| show_size(size).into()),
            self.disk.map(|size| show_size(size).into()),
            self.processes.map(Into::into),
            self.output.map(|size| show_size(size).into()),
            self.on_output_limit.and_then(|action| toml::Value::try_from(action).ok()),
        ];
        KEYS.into_iter().zip(values)
    }
}

impl Serialize for Limits {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        for (key, value) in self.shown() {
            value.map_or(Ok(()), |value| map.serialize_entry(key, &value))?;
        }
        map.end()
    }
}

impl<'de> Deserialize<'de> for Limits {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(deserializer.deserialize_map(Table(&KEYS))?.run)
    }
}

/// A policy's `[limits]` table, with the tables of the other stages inside it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub(super) struct StageLimits {
    #[serde(flatten)]
    pub run: Limits,
    pub compile: Limits,
    pub install: Limits,
}

impl<'de> Deserialize<'de> for StageLimits {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const ALL: [&str; 11] = {
            let [a, b, c, d, e, f, g, h, i] = KEYS;
            [a, b, c, d, e, f, g, h, i, "compile", "install"]
        };
        deserializer.deserialize_map(Table(&ALL))
    }
}

/// Reads a table with these keys. Keys and values are checked as they are read, which is what gives
/// an error its line.
struct Table(&'static [&'static str]);

impl<'de> Visitor<'de> for Table {
    type Value = StageLimits;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table of limits")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<StageLimits, M::Error> {
        let mut all = StageLimits::default();
        while let Some(key) = map.next_key_seed(Key(self.0))? {
            match key {
                "compile" => all.compile = map.next_value()?,
                "install" => all.install = map.next_value()?,
                _ => all.run = map.next_value_seed(Value(all.run, key))?,
            }
        }
        Ok(all)
    }
}

struct Key(&'static [&'static str]);

impl<'de> DeserializeSeed<'de> for Key {
    type Value = &'static str;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        let key = String::deserialize(deserializer)?;
        self.0
            .iter()
            .copied()
            .find(|known| *known == key)
            .ok_or_else(|| de::Error::unknown_field(&key, self.0))
    }
}

struct Value(Limits, &'static str);

impl<'de> DeserializeSeed<'de> for Value {
    type Value = Limits;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Limits, D::Error> {
        self.0.set(self.1, &Scalar::deserialize(deserializer)?.0).map_err(de::Error::custom)
    }
}
