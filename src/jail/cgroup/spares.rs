//! Keeps the v1 cgroups of a finished command for the next, since renaming one costs far less than making one.
//!
//! No guest can see or change them, and their counters are reset. They stay in their group, and the memory cgroup, whose
//! charges outlast its processes, is never among them.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use super::v1::Hierarchies;

const MAX_AGE: Duration = Duration::from_secs(2);
const MAX_SPARES: usize = 32;

/// Oldest first.
#[derive(Default)]
pub(super) struct Spares {
    names: VecDeque<(String, Instant)>,
    made: u64,
}

impl Spares {
    /// Removes an empty leaf from the memory hierarchy. The others become a spare if they can, named from `start`.
    pub fn keep(&mut self, hierarchies: &Hierarchies, leaf: &str, start: &str) -> io::Result<()> {
        if self.names.len() < MAX_SPARES && hierarchies.reset(leaf)? {
            hierarchies.memory().remove(leaf)?;
            self.made += 1;
            let name = format!("{start}{}", self.made);
            self.names.push_back((name.clone(), Instant::now()));
            hierarchies
                .rename(leaf, &name)
                .inspect_err(|_| self.discard(hierarchies, self.names.len() - 1))?;
        }
        Ok(())
    }

    /// Gives the newest spare whose name begins with `start` the name `leaf`. Returns whether there was one.
    pub fn take(&mut self, hierarchies: &Hierarchies, leaf: &str, start: &str) -> io::Result<bool> {
        let Some(index) = self.names.iter().rposition(|(name, _)| name.starts_with(start)) else {
            return Ok(false);
        };
        hierarchies.rename(&self.names[index].0, leaf).inspect_err(|_| self.discard(hierarchies, index))?;
        Ok(self.names.remove(index).is_some())
    }

    /// Removes those that are old, and those that `is_unwanted` names. Returns when the next is due.
    pub fn expire(
        &mut self,
        hierarchies: &Hierarchies,
        is_unwanted: impl Fn(&str) -> bool,
    ) -> Option<Instant> {
        while let Some(index) =
            self.names.iter().position(|(name, since)| since.elapsed() >= MAX_AGE || is_unwanted(name))
        {
            self.discard(hierarchies, index);
        }
        self.names.front().map(|(_, since)| *since + MAX_AGE)
    }

    /// It is empty, so nothing stands in the way of its removal.
    fn discard(&mut self, hierarchies: &Hierarchies, index: usize) {
        if let Some((name, _)) = self.names.remove(index) {
            hierarchies.all().iter().for_each(|folder| _ = folder.remove(&name));
        }
    }
}
