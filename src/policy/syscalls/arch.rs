//! The names and numbers of each architecture's system calls.

use std::ops::RangeInclusive;

use syscalls::{aarch64, x86_64};

/// The `*_time64` calls of 32-bit machines, which the `syscalls` crate lists for aarch64 too.
const ONLY_32_BIT: RangeInclusive<u32> = 403..=423;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Arch {
    X86_64,
    Aarch64,
}

impl Arch {
    pub const ALL: [Self; 2] = [Self::X86_64, Self::Aarch64];
    #[cfg(target_arch = "x86_64")]
    pub const NATIVE: Self = Self::X86_64;
    #[cfg(target_arch = "aarch64")]
    pub const NATIVE: Self = Self::Aarch64;

    /// The kernel's `AUDIT_ARCH_*` value.
    pub fn audit_id(self) -> u32 {
        match self {
            Self::X86_64 => 0xc000_003e,
            Self::Aarch64 => 0xc000_00b7,
        }
    }

    pub fn name(self, number: u32) -> Option<&'static str> {
        match self {
            Self::X86_64 => x86_64::Sysno::new(number as usize).map(|call| call.name()),
            Self::Aarch64 if ONLY_32_BIT.contains(&number) => None,
            Self::Aarch64 => aarch64::Sysno::new(number as usize).map(|call| match call {
                aarch64::Sysno::fstatat => "newfstatat",
                call => call.name(),
            }),
        }
    }

    /// The name of each number from 0 to the last call. `Sysno::iter` would leave the last one out.
    pub fn names(self) -> impl Iterator<Item = Option<&'static str>> {
        let last = match self {
            Self::X86_64 => x86_64::Sysno::last().id(),
            Self::Aarch64 => aarch64::Sysno::last().id(),
        };
        (0..=last.cast_unsigned()).map(move |number| self.name(number))
    }

    pub fn has(self, name: &str) -> bool {
        let number = match self {
            Self::X86_64 => name.parse().map(|call: x86_64::Sysno| call.id()),
            Self::Aarch64 if name == "newfstatat" => return true,
            Self::Aarch64 => name.parse().map(|call: aarch64::Sysno| call.id()),
        };
        number.is_ok_and(|number| self.name(number.cast_unsigned()) == Some(name))
    }
}
