//! Tells why the filter referred a call to init: to be refused, counted or emulated.

use libc::seccomp_data;

use super::arch::Arch;
use super::bpf::{AND, JUMP, JUMP_IF_AT_LEAST, JUMP_IF_EQUAL, LOAD, RETURN};
use super::rule::Action;
use crate::wire::Instruction;

/// The most entries that `poll` takes, and `select` looks at, under a guest's limit on descriptors.
const MAX_POLL_WIDTH: u32 = 65_536;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Referral {
    Refuse,
    Foreign,
    Meter(Meter),
    /// `target` is the descriptor that it writes to.
    Splice {
        length: u64,
        target: u32,
    },
    /// With the call's name.
    Emulate(&'static str),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Meter {
    Lock,
    Cork,
    Buffer,
    Poll { width: u32 },
}

/// The kernel does not say which rule matched, so this runs the same filter on the same registers.
pub(crate) fn referral(filter: &[Instruction], call: &seccomp_data) -> Referral {
    let poll = |index: usize| Meter::Poll { width: low(call.args[index]).min(MAX_POLL_WIDTH) };
    let name = call.nr.try_into().ok().and_then(|number| Arch::NATIVE.name(number));
    match (evaluate(filter, call), name) {
        (Some(Action::FOREIGN), _) => Referral::Foreign,
        (Some(Action::EMULATE), Some(name)) => Referral::Emulate(name),
        (Some(Action::METER), Some(name)) => match name {
            "fcntl" => Referral::Meter(Meter::Lock),
            "sendto" | "sendmsg" | "sendmmsg" => Referral::Meter(Meter::Cork),
            "setsockopt" => Referral::Meter(Meter::Buffer),
            "poll" | "ppoll" => Referral::Meter(poll(1)),
            "select" | "pselect6" => Referral::Meter(poll(0)),
            "sendfile" => Referral::Splice { length: call.args[3], target: low(call.args[0]) },
            "splice" => Referral::Splice { length: call.args[4], target: low(call.args[2]) },
            _ => Referral::Refuse,
        },
        _ => Referral::Refuse,
    }
}

pub(super) fn evaluate(filter: &[Instruction], call: &seccomp_data) -> Option<Action> {
    let wide =
        [call.instruction_pointer].into_iter().chain(call.args).flat_map(|word| [low(word), low(word >> 32)]);
    let words = Vec::from_iter([call.nr.cast_unsigned(), call.arch].into_iter().chain(wide));
    let (mut next, mut accumulator) = (0, 0);
    loop {
        let Instruction { code, jt, jf, k } = *filter.get(next)?;
        let branch = |is_taken| usize::from(if is_taken { jt } else { jf });
        next += 1;
        match code {
            LOAD => accumulator = *words.get(k as usize / 4)?,
            AND => accumulator &= k,
            JUMP => next += k as usize,
            JUMP_IF_EQUAL => next += branch(accumulator == k),
            JUMP_IF_AT_LEAST => next += branch(accumulator >= k),
            RETURN => return Some(Action(k)),
            _ => return None,
        }
    }
}

/// An `int` argument, as the kernel reads it.
pub(crate) fn low(word: u64) -> u32 {
    u32::try_from(word & u64::from(u32::MAX)).unwrap_or_default()
}
