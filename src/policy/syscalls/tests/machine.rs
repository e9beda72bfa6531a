//! Runs classic BPF as the kernel does for seccomp.

use crate::wire::Instruction;

pub const ALLOW: u32 = 0x7fff_0000;
pub const REFUSE: u32 = 0x7fc0_0000;
pub const METER: u32 = REFUSE | 1;
pub const EMULATE: u32 = REFUSE | 2;
pub const FOREIGN: u32 = REFUSE | 3;
pub const IGNORE: u32 = 0x0005_0000;
pub const EPERM: u32 = IGNORE | 1;
pub const EINVAL: u32 = IGNORE | 22;
pub const ENOTTY: u32 = IGNORE | 25;
pub const ENOPROTOOPT: u32 = IGNORE | 92;
pub const ENOSYS: u32 = IGNORE | 38;
pub const ENOTSUP: u32 = IGNORE | 95;

pub struct Run {
    pub verdict: u32,
    pub steps: usize,
    /// Whether only the number and the architecture were read, as the kernel's cache requires.
    pub cacheable: bool,
}

pub fn run(program: &[Instruction], audit_id: u32, number: u32, args: [u64; 6]) -> Run {
    let mut data = [0; 64];
    data[..4].copy_from_slice(&number.to_le_bytes());
    data[4..8].copy_from_slice(&audit_id.to_le_bytes());
    for (slot, arg) in data[16..].chunks_mut(8).zip(args) {
        slot.copy_from_slice(&arg.to_le_bytes());
    }
    let (mut next, mut steps, mut accumulator, mut cacheable) = (0, 0, 0, true);
    loop {
        let Instruction { code, jt, jf, k } = program[next];
        (next, steps) = (next + 1, steps + 1);
        match code {
            0x20 => {
                accumulator = u32::from_le_bytes(data[k as usize..][..4].try_into().unwrap());
                cacheable &= k < 8;
            }
            0x54 => accumulator &= k,
            0x05 => next += k as usize,
            0x15 => next += usize::from(if accumulator == k { jt } else { jf }),
            0x35 => next += usize::from(if accumulator >= k { jt } else { jf }),
            0x06 => return Run { verdict: k, steps, cacheable },
            _ => panic!("unexpected opcode {code:#x}"),
        }
    }
}

/// The checks that the kernel makes on a whole program, taken paths or not, before it loads it.
pub fn assert_loadable(program: &[Instruction]) {
    assert!((1..=4096).contains(&program.len()));
    for (at, instruction) in program.iter().enumerate() {
        let Instruction { code, jt, jf, k } = *instruction;
        let after = program.len() - at - 1;
        let sound = match code {
            0x20 => k < 64 && k % 4 == 0 && after > 0,
            0x54 => after > 0,
            0x05 => (k as usize) < after,
            0x15 | 0x35 => usize::from(jt.max(jf)) < after,
            _ => code == 0x06,
        };
        assert!(sound, "instruction {at} is {instruction:?}");
    }
}
