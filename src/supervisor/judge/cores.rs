//! Gives each running case a core of its own, so that a busy judge does not turn load into `time_limit`.

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Limits;

#[derive(Debug)]
pub(super) struct Cores {
    count: u32,
    all: Arc<Semaphore>,
    /// A group queues here first. So it has at most `count` places in the queue for `all`, and groups take turns.
    groups: Mutex<HashMap<Option<u64>, Weak<Semaphore>>>,
}

impl Cores {
    pub fn new() -> Self {
        let count = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self::with_count(count.try_into().unwrap_or(1))
    }

    fn with_count(count: u32) -> Self {
        Self { count, all: Semaphore::new(count as usize).into(), groups: Mutex::default() }
    }

    pub fn count(&self) -> usize {
        self.count as usize
    }

    /// Waits for one core, or for as many as a `cpus` limit names.
    pub async fn take(&self, group: Option<u64>, limits: &Limits) -> [Option<OwnedSemaphorePermit>; 2] {
        let wanted = limits.command_limits().cpus.unwrap_or(1.0);
        let wanted = (1..self.count).find(|count| f64::from(*count) >= wanted).unwrap_or(self.count);
        // Neither semaphore is ever closed.
        let of_group = self.queue_of(group).acquire_many_owned(wanted).await.ok();
        [self.all.clone().acquire_many_owned(wanted).await.ok(), of_group]
    }

    fn queue_of(&self, group: Option<u64>) -> Arc<Semaphore> {
        let mut groups = self.groups.lock().unwrap_or_else(PoisonError::into_inner);
        groups.get(&group).and_then(Weak::upgrade).unwrap_or_else(|| {
            let queue = Arc::new(Semaphore::new(self.count()));
            groups.retain(|_, other| other.strong_count() > 0);
            groups.insert(group, Arc::downgrade(&queue));
            queue
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_group_with_a_long_queue_does_not_keep_another_waiting() {
        let (cores, order) = (Arc::new(Cores::with_count(2)), Arc::new(Mutex::new(Vec::new())));
        let mut tasks = tokio::task::JoinSet::new();
        for group in [1, 1, 1, 1, 1, 1, 2] {
            let (cores, order) = (cores.clone(), order.clone());
            tasks.spawn(async move {
                let _cores = cores.take(Some(group), &Limits::new()).await;
                order.lock().unwrap().push(group);
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            });
        }
        tasks.join_all().await;
        assert_eq!(*order.lock().unwrap(), [1, 1, 2, 1, 1, 1, 1]);
    }
}
