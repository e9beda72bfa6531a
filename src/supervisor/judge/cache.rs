//! Keeps compiled checkers and interactors, which a judge sends again with every submission.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

use super::compiled::Build;
use crate::supervisor::job::Job;
use crate::supervisor::planner::SandboxSpec;
use crate::task::{ManifestItem, TaskKind};

const MAX_BYTES: usize = 64 << 20;
const MAX_ENTRIES: usize = 256;
/// A compiler, or a header in a mount, may have changed meanwhile.
const MAX_AGE: Duration = Duration::from_secs(600);

pub(super) type Key = [u8; 32];

/// The oldest is first.
#[derive(Debug, Default)]
pub(super) struct CompileCache(Mutex<VecDeque<(Key, Instant, Arc<Build>)>>);

impl CompileCache {
    pub fn get(&self, key: &Key) -> Option<Arc<Build>> {
        self.entries().iter().find(|entry| entry.0 == *key).map(|entry| entry.2.clone())
    }

    pub fn insert(&self, key: Key, build: Arc<Build>) {
        let mut entries = self.entries();
        if build.size() <= MAX_BYTES / 4 {
            entries.push_back((key, Instant::now(), build));
        }
        while entries.len() > MAX_ENTRIES
            || entries.iter().map(|entry| entry.2.size()).sum::<usize>() > MAX_BYTES
        {
            entries.pop_front();
        }
    }

    fn entries(&self) -> MutexGuard<'_, VecDeque<(Key, Instant, Arc<Build>)>> {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        entries.retain(|entry| entry.1.elapsed() < MAX_AGE);
        entries
    }
}

/// All that a build depends on, and the group, so that no tenant gets another's. `None` for a program with files on
/// the host, which may change.
pub(super) fn key(group: Option<u64>, spec: &SandboxSpec, job: &Job) -> Option<Key> {
    let (TaskKind::Program(source), options) = (&job.task.kind, &job.task.options) else { return None };
    let entry = source.entry(|_| false).ok()?;
    let settings = (
        (
            group,
            spec.policy.to_string(),
            &spec.plan.nodes,
            spec.image.as_ref().map(|root| &root.image.record.digest),
        ),
        (
            &source.language,
            entry,
            &source.compile_args,
            &source.compile_command,
            &options.user,
            job.compile_limits,
        ),
    );
    let mut hash = Sha256::new_with_prefix(format!("{settings:?}"));
    for (path, item) in source.files(entry).items() {
        let ManifestItem::Bytes { content, executable } = item else { return None };
        hash.update(format!("{:?}", (path, executable, content.len())));
        hash.update(&**content);
    }
    Some(hash.finalize().into())
}
