//! A policy's `[sandbox]` table: how long a whole sandbox may last.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::text::Scalar;
use super::units;
use crate::{Error, Result};

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct SandboxTimeouts {
    pub lifetime: Option<Time>,
    pub idle_timeout: Option<Time>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "Scalar", into = "String")]
pub(super) struct Time(pub Duration);

impl SandboxTimeouts {
    pub fn overlaid(self, other: Self) -> Self {
        Self {
            lifetime: other.lifetime.or(self.lifetime),
            idle_timeout: other.idle_timeout.or(self.idle_timeout),
        }
    }

    pub fn check(&self) -> Result<()> {
        for (key, time) in [("lifetime", self.lifetime), ("idle_timeout", self.idle_timeout)] {
            if Time::or_unlimited(time) < Duration::from_millis(1) {
                return Err(Error::policy(format!("{key}: the limit must be at least 1ms, or unlimited")));
            }
        }
        Ok(())
    }
}

impl Time {
    pub fn or_unlimited(time: Option<Self>) -> Duration {
        time.map_or(Duration::MAX, |time| time.0)
    }
}

impl TryFrom<Scalar> for Time {
    type Error = String;

    fn try_from(text: Scalar) -> Result<Self, String> {
        units::time(&text.0).map(Self)
    }
}

impl From<Time> for String {
    fn from(time: Time) -> Self {
        units::show_time(time.0)
    }
}
