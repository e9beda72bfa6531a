//! The trees that were built lately, and the template of each that was asked for twice.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::jail::root::{Reuse, Template};
use crate::wire::Node;

/// A template misses what the host mounts beneath its sources, and keeps their filesystems busy.
const MAX_AGE: Duration = Duration::from_secs(2);
const MAX_TREES: usize = 16;

/// Oldest first.
#[derive(Default)]
pub(super) struct Templates(VecDeque<Tree>);

struct Tree {
    nodes: Arc<[Node]>,
    since: Instant,
    template: Option<Template>,
}

impl Templates {
    pub fn reuse(&mut self, nodes: &Arc<[Node]>) -> Reuse<'_> {
        let Some(index) = self.0.iter().position(|tree| tree.nodes == *nodes) else {
            if self.0.len() == MAX_TREES {
                self.0.pop_front();
            }
            self.0.push_back(Tree { nodes: nodes.clone(), since: Instant::now(), template: None });
            return Reuse::Never;
        };
        self.0[index].template.as_ref().map_or(Reuse::Wanted, Reuse::Kept)
    }

    pub fn keep(&mut self, nodes: &Arc<[Node]>, template: Template) {
        if let Some(tree) = self.0.iter_mut().find(|tree| tree.nodes == *nodes) {
            tree.template = Some(template);
        }
    }

    /// Returns when the next one is due.
    pub fn expire(&mut self) -> Option<Instant> {
        while self.0.pop_front_if(|tree| tree.since.elapsed() >= MAX_AGE).is_some() {}
        self.0.front().map(|tree| tree.since + MAX_AGE)
    }
}
