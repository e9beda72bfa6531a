//! Tells a call that the filter refers to the supervisor to be counted from one that it refers to be refused.

use libc::seccomp_data;

use super::arch::Arch;
use super::bpf::{AND, JUMP, JUMP_IF_AT_LEAST, JUMP_IF_EQUAL, LOAD, RETURN};
use super::rule::Action;
use crate::wire::Instruction;

/// The most entries that `poll` takes, and `select` looks at, under a guest's limit on descriptors.
const MAX_POLL_WIDTH: u32 = 65_536;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Meter {
    Lock,
    Cork,
    Buffer,
    Poll { width: u32 },
}

/// What to count for a call, or `None` if it is to be refused. The kernel does not say which rule matched, so this
/// runs the same filter on the same registers.
pub(crate) fn meter(filter: &[Instruction], call: &seccomp_data) -> Option<Meter> {
    let poll = |index: usize| Some(Meter::Poll { width: low(call.args[index]).min(MAX_POLL_WIDTH) });
    if evaluate(filter, call)? != Action::METER {
        return None;
    }
    match Arch::NATIVE.name(call.nr.try_into().ok()?)? {
        "fcntl" => Some(Meter::Lock),
        "sendto" | "sendmsg" | "sendmmsg" => Some(Meter::Cork),
        "setsockopt" => Some(Meter::Buffer),
        "poll" | "ppoll" => poll(1),
        "select" | "pselect6" => poll(0),
        _ => None,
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

fn low(word: u64) -> u32 {
    u32::try_from(word & u64::from(u32::MAX)).unwrap_or_default()
}
