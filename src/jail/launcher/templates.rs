//! The trees that were built lately, and the template of each that was asked for twice.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::jail::root::{Template, TemplateMode};
use crate::wire::Node;

/// A template misses what the host mounts beneath its sources, and keeps their filesystems busy.
const MAX_AGE: Duration = Duration::from_secs(2);
const MAX_ENTRIES: usize = 16;

/// Oldest first.
#[derive(Default)]
pub(super) struct TemplateCache(VecDeque<CacheEntry>);

struct CacheEntry {
    nodes: Arc<[Node]>,
    since: Instant,
    template: Option<Template>,
}

impl TemplateCache {
    pub fn look_up(&mut self, nodes: &Arc<[Node]>) -> TemplateMode<'_> {
        let Some(index) = self.0.iter().position(|entry| entry.nodes == *nodes) else {
            if self.0.len() == MAX_ENTRIES {
                self.0.pop_front();
            }
            self.0.push_back(CacheEntry { nodes: nodes.clone(), since: Instant::now(), template: None });
            return TemplateMode::Skip;
        };
        self.0[index].template.as_ref().map_or(TemplateMode::Create, TemplateMode::Copy)
    }

    pub fn store(&mut self, nodes: &Arc<[Node]>, template: Template) {
        if let Some(entry) = self.0.iter_mut().find(|entry| entry.nodes == *nodes) {
            entry.template = Some(template);
        }
    }

    /// Returns when the next one is due.
    pub fn expire(&mut self) -> Option<Instant> {
        while self.0.pop_front_if(|entry| entry.since.elapsed() >= MAX_AGE).is_some() {}
        self.0.front().map(|entry| entry.since + MAX_AGE)
    }
}
