//! Gives each running case a core of its own, so that a busy judge does not turn load into `time_limit`.

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use crate::Limits;

/// The longest that a turn goes on to further cases.
const MAX_TURN: Duration = Duration::from_secs(2);

/// Cores that have been taken. After a wait they serve further cases for as long again, so that a judge of short cases
/// does not wait behind another's long case for each of its own.
pub(super) struct Turn {
    _permits: [Option<OwnedSemaphorePermit>; 2],
    cpus: Option<f64>,
    end: Instant,
}

impl Turn {
    pub fn serves(&self, limits: &Limits) -> bool {
        Instant::now() < self.end && self.cpus == limits.command_limits().cpus
    }
}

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
    pub async fn take(&self, group: Option<u64>, limits: &Limits) -> Turn {
        let (start, cpus) = (Instant::now(), limits.command_limits().cpus);
        let wanted = cpus.unwrap_or(1.0);
        let wanted = (1..self.count).find(|count| f64::from(*count) >= wanted).unwrap_or(self.count);
        // Neither semaphore is ever closed.
        let of_group = self.queue_of(group).acquire_many_owned(wanted).await.ok();
        let _permits = [self.all.clone().acquire_many_owned(wanted).await.ok(), of_group];
        Turn { _permits, cpus, end: Instant::now() + start.elapsed().min(MAX_TURN) }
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

    #[tokio::test(start_paused = true)]
    async fn a_turn_lasts_as_long_as_its_wait_up_to_a_limit() {
        let (cores, limits) = (Cores::with_count(1), Limits::new());
        let first = cores.take(Some(1), &limits).await;
        assert!(!first.serves(&limits));
        let release = async {
            tokio::time::sleep(10 * MAX_TURN).await;
            drop(first);
        };
        let (second, ()) = tokio::join!(cores.take(Some(2), &limits), release);
        assert!(second.serves(&limits) && !second.serves(&limits.cpus(2.0)));
        tokio::time::sleep(MAX_TURN).await;
        assert!(!second.serves(&limits));
    }
}
