//! Lays treatments out as classic BPF: the architecture check, then a binary search on the number.
//!
//! The search reads nothing but the number, so the kernel can cache its verdict on a call that is
//! allowed outright and skip the filter from then on. Loading takes longer the longer the program
//! is, so neighbours that are treated alike form one range and equal treatments share their code.

use std::collections::BTreeMap;
use std::mem::offset_of;

use libc::seccomp_data;
use seccompiler::{BpfProgram, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};

use super::rule::{Action, Condition, Rule, Set};
use super::table::Treatment;
use crate::error::Context;
use crate::wire::{Filter, Instruction};
use crate::{Error, Result};

pub(super) const LOAD: u16 = 0x20;
pub(super) const AND: u16 = 0x54;
pub(super) const JUMP: u16 = 0x05;
pub(super) const JUMP_IF_EQUAL: u16 = 0x15;
pub(super) const JUMP_IF_AT_LEAST: u16 = 0x35;
pub(super) const RETURN: u16 = 0x06;

const MAX_INSTRUCTIONS: usize = libc::BPF_MAXINSNS as usize;
const COMPILE: &str = "compile the system call filter";

/// `treatments` is indexed by call number. Every later number is unknown, which covers x32's.
pub(super) fn assemble(audit_id: u32, treatments: &[Treatment<'_>]) -> Result<Filter> {
    let unknown = Treatment::always(Action::UNKNOWN);
    let mut ranges: Vec<_> = (0..).zip(treatments.iter().chain([&unknown])).collect();
    ranges.dedup_by_key(|(_, treatment)| *treatment);

    let mut program = Assembler::default();
    let search = program.search(&ranges)?;
    program.fall_into(search)?;
    let native = program.push(LOAD, offset_of!(seccomp_data, nr))?;
    let foreign = program.push(RETURN, Action::FOREIGN.0)?;
    program.branch(JUMP_IF_EQUAL, audit_id, native, foreign)?;
    program.push(LOAD, offset_of!(seccomp_data, arch))?;

    if program.reversed.len() > MAX_INSTRUCTIONS {
        return Err(Error::internal(
            COMPILE,
            format_args!("it is over {MAX_INSTRUCTIONS} instructions long"),
        ));
    }
    Ok(program.reversed.into_iter().rev().collect())
}

/// An instruction's place, counted from the end of the program.
type Label = usize;

/// BPF jumps only forwards, so a program that is written from its end always knows its targets.
#[derive(Default)]
struct Assembler<'a> {
    reversed: Vec<Instruction>,
    written: BTreeMap<&'a Treatment<'a>, Label>,
    /// For a target that fell out of reach, the latest instruction that does the same.
    stand_ins: BTreeMap<Label, Label>,
}

impl<'a> Assembler<'a> {
    /// Each range is its first number and its treatment. There is at least one.
    fn search(&mut self, ranges: &[(u32, &'a Treatment<'a>)]) -> Result<Label> {
        let (low, high) = ranges.split_at(ranges.len() / 2);
        let (middle, treatment) = high[0];
        if low.is_empty() {
            return self.treatment(treatment);
        }
        let (high, low) = (self.search(high)?, self.search(low)?);
        self.branch(JUMP_IF_AT_LEAST, middle, high, low)
    }

    fn treatment(&mut self, treatment: &'a Treatment<'a>) -> Result<Label> {
        if let Some(&label) = self.written.get(treatment) {
            return Ok(label);
        }
        if treatment.rules.last().is_none_or(|rule| !rule.conditions.is_empty() || rule.set.is_some()) {
            self.push(RETURN, treatment.otherwise.0)?;
        }
        treatment.rules.iter().rev().try_for_each(|rule| self.rule(rule))?;
        self.written.insert(treatment, self.first());
        Ok(self.first())
    }

    /// Returns the rule's action on a match, and otherwise goes on to what was written before.
    fn rule(&mut self, rule: &Rule) -> Result<()> {
        let mismatch = self.first();
        self.push(RETURN, rule.action.0)?;
        // seccompiler has no masked "not equal", so a match of its opposite leaves the rule.
        let (opposites, direct): (Vec<_>, Vec<_>) =
            rule.conditions.iter().partition(|condition| condition.mask.is_some() && !condition.equal);
        if !direct.is_empty() {
            self.skip_one_unless(&direct)?;
        }
        for condition in opposites {
            self.push(JUMP, self.distance(mismatch))?;
            self.skip_one_unless(&[condition])?;
        }
        rule.set.as_ref().map_or(Ok(()), |set| self.leave_unless_in(set, mismatch))
    }

    fn leave_unless_in(&mut self, set: &Set, mismatch: Label) -> Result<()> {
        let (matched, mut next) = (self.first(), mismatch);
        for &(first, last) in set.ranges.iter().rev() {
            next = if first == last {
                self.branch(JUMP_IF_EQUAL, first, matched, next)?
            } else {
                let at_most = self.branch(JUMP_IF_AT_LEAST, last + 1, next, matched)?;
                self.branch(JUMP_IF_AT_LEAST, first, at_most, next)?
            };
        }
        // Both architectures are little-endian, so an argument's low half comes first.
        self.push(LOAD, offset_of!(seccomp_data, args) + 8 * usize::from(set.argument)).map(drop)
    }

    /// Writes a test that skips the next instruction unless all hold. A mask always tests for equality.
    fn skip_one_unless(&mut self, conditions: &[&Condition]) -> Result<()> {
        let conditions = conditions.iter().map(|condition| {
            let width = if condition.wide { SeccompCmpArgLen::Qword } else { SeccompCmpArgLen::Dword };
            let operator = match condition.mask {
                Some(mask) => SeccompCmpOp::MaskedEq(mask),
                None if condition.equal => SeccompCmpOp::Eq,
                None => SeccompCmpOp::Ne,
            };
            SeccompCondition::new(condition.argument, width, operator, condition.value)
        });
        let rule = conditions.collect::<Result<_, _>>().and_then(SeccompRule::new).doing(COMPILE)?;
        let block = BpfProgram::from(rule);
        let block = match &block[..] {
            // It opens by jumping over an exit that only seccompiler's own chains of rules use.
            [first, _, rest @ ..] if (first.code, first.k) == (JUMP, 1) => rest,
            whole => whole,
        };
        self.reversed.extend(block.iter().rev().map(|i| Instruction {
            code: i.code,
            jt: i.jt,
            jf: i.jf,
            k: i.k,
        }));
        Ok(())
    }

    fn branch(&mut self, code: u16, k: u32, yes: Label, no: Label) -> Result<Label> {
        let (yes, no) = (self.within_reach(yes)?, self.within_reach(no)?);
        let offset = |target| u8::try_from(self.distance(target)).doing(COMPILE);
        let instruction = Instruction { code, jt: offset(yes)?, jf: offset(no)?, k };
        self.reversed.push(instruction);
        Ok(self.first())
    }

    /// A branch has 8 bits for each offset. This leaves room for a stand-in for its other target.
    fn within_reach(&mut self, target: Label) -> Result<Label> {
        let nearest = self.stand_ins.get(&target).copied().unwrap_or(target);
        if self.distance(nearest) < u8::MAX.into() {
            return Ok(nearest);
        }
        self.fall_into(target)?;
        self.stand_ins.insert(target, self.first());
        Ok(self.first())
    }

    /// Makes the start of the program so far do what `target` does.
    fn fall_into(&mut self, target: Label) -> Result<Label> {
        match self.reversed[target] {
            _ if target == self.first() => Ok(target),
            Instruction { code: RETURN, k, .. } => self.push(RETURN, k),
            _ => self.push(JUMP, self.distance(target)),
        }
    }

    fn push(&mut self, code: u16, k: impl TryInto<u32, Error: std::fmt::Display>) -> Result<Label> {
        self.reversed.push(Instruction { code, jt: 0, jf: 0, k: k.try_into().doing(COMPILE)? });
        Ok(self.first())
    }

    fn first(&self) -> Label {
        self.reversed.len().saturating_sub(1)
    }

    /// How many instructions the next one to be written must skip to land on `target`.
    fn distance(&self, target: Label) -> usize {
        self.first() - target
    }
}
