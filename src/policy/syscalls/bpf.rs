//! Lays treatments out as classic BPF: the architecture check, then a binary search on the number.
//!
//! The search reads nothing but the number, so the kernel can cache its verdict on a call that is
//! allowed outright and skip the filter from then on. Loading takes longer the longer the program
//! is, so neighbours that are treated alike form one range and equal treatments share their code.

use std::collections::BTreeMap;
use std::mem::offset_of;

use libc::seccomp_data;

use super::low;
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

/// Where an argument's low half is. Both architectures are little-endian, so the high half follows.
fn argument(index: u8) -> usize {
    offset_of!(seccomp_data, args) + 8 * usize::from(index)
}

/// An instruction's place, counted from the end of the program.
type Label = usize;

/// BPF jumps only forwards, so a program that is written from its end always knows its targets.
#[derive(Default)]
struct Assembler<'a> {
    reversed: Vec<Instruction>,
    written: BTreeMap<&'a Treatment<'a>, Label>,
    exits: BTreeMap<Action, Label>,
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
        let mut next = self.exit(treatment.otherwise)?;
        for rule in treatment.rules.iter().rev() {
            next = self.rule(rule, next)?;
        }
        self.written.insert(treatment, next);
        Ok(next)
    }

    /// Returns the rule's action on a match, and otherwise goes to `mismatch`.
    fn rule(&mut self, rule: &Rule, mismatch: Label) -> Result<Label> {
        let mut next = self.exit(rule.action)?;
        for condition in &rule.conditions {
            next = self.condition(condition, next, mismatch)?;
        }
        rule.set.as_ref().map_or(Ok(next), |set| self.set(set, next, mismatch))
    }

    fn set(&mut self, set: &Set, matched: Label, mut next: Label) -> Result<Label> {
        for &(first, last) in set.ranges.iter().rev() {
            next = if first == last {
                self.branch(JUMP_IF_EQUAL, first, matched, next)?
            } else {
                let at_most = self.branch(JUMP_IF_AT_LEAST, last + 1, next, matched)?;
                self.branch(JUMP_IF_AT_LEAST, first, at_most, next)?
            };
        }
        self.push(LOAD, argument(set.argument))
    }

    fn condition(&mut self, condition: &Condition, holds: Label, fails: Label) -> Result<Label> {
        let (mut equal, unequal) = if condition.equal { (holds, fails) } else { (fails, holds) };
        for half in 0..if condition.wide { 2 } else { 1 } {
            let part = |word: u64| low(word >> (32 * half));
            self.branch(JUMP_IF_EQUAL, part(condition.value), equal, unequal)?;
            condition.mask.map(|mask| self.push(AND, part(mask))).transpose()?;
            equal = self.push(LOAD, argument(condition.argument) + 4 * half)?;
        }
        Ok(equal)
    }

    /// The one instruction that returns `action`. The kernel compiles a return to far more code than a jump.
    fn exit(&mut self, action: Action) -> Result<Label> {
        match self.exits.get(&action) {
            Some(&label) => Ok(label),
            None => self.push(RETURN, action.0).inspect(|label| _ = self.exits.insert(action, *label)),
        }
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
