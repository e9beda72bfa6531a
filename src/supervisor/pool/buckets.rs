//! How many sandboxes of each kind to keep, and which to build next.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{BucketKey, Pool, PoolStats, PooledSandbox};
use crate::error::Origin;
use crate::host::Identity;
use crate::wire::MAX_PREWARM_AGE;
use crate::{Error, Result};

/// A sandbox shows the host's system files as they were mounted, so an old one is replaced.
const MAX_AGE: Duration = Duration::from_secs(MAX_PREWARM_AGE.as_secs() / 2);
/// How long to wait before building again for a key whose build failed.
const RETRY_DELAY: Duration = Duration::from_secs(60);
/// The same if the launcher had died, which a request may be replacing just then.
const LAUNCHER_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_PER_BUCKET: usize = 8;
const MAX_BUCKETS_PER_GROUP: usize = 16;

#[derive(Debug)]
pub(super) struct Buckets {
    pub is_closed: bool,
    size: usize,
    idle_timeout: Duration,
    /// The one that was asked for last comes first.
    buckets: VecDeque<Bucket>,
    building: usize,
    hits: u64,
    misses: u64,
}

#[derive(Debug)]
struct Bucket {
    key: Arc<BucketKey>,
    ready: VecDeque<PooledSandbox>,
    is_building: bool,
    wanted: usize,
    used: Instant,
    failure: Option<(Instant, Error)>,
}

impl Bucket {
    /// A build that failed because the launcher died is retried without waiting for another request.
    fn retry_at(&self) -> Option<Instant> {
        self.failure
            .as_ref()
            .filter(|(_, error)| error.origin() == Some(Origin::StoppedSandbox))
            .map(|(at, _)| *at + LAUNCHER_RETRY_DELAY)
    }
}

impl Buckets {
    pub fn new(options: &Pool) -> Self {
        let Pool { size, idle_timeout, .. } = *options;
        Self {
            is_closed: false,
            size,
            idle_timeout,
            buckets: VecDeque::new(),
            building: 0,
            hits: 0,
            misses: 0,
        }
    }

    pub fn stats(&self) -> PoolStats {
        PoolStats {
            ready: self.buckets.iter().map(|bucket| bucket.ready.len()).sum(),
            hits: self.hits,
            misses: self.misses,
        }
    }

    pub fn clear(&mut self) {
        self.buckets.clear();
    }

    pub fn remove(&mut self, is_unwanted: impl Fn(&BucketKey) -> bool) {
        self.buckets.retain(|bucket| !is_unwanted(&bucket.key));
    }

    /// Takes a sandbox for the first of `keys` whose builds are not failing. Also says whether its bucket is
    /// now empty.
    pub fn take(&mut self, keys: Vec<BucketKey>, mounts: &[Identity]) -> (Option<PooledSandbox>, bool) {
        for key in keys {
            let bucket = self.bucket_for(&key);
            if bucket.retry_at().is_none()
                && bucket.failure.as_ref().is_some_and(|(at, _)| at.elapsed() < RETRY_DELAY)
            {
                continue;
            }
            bucket.failure = None;
            let ready = std::iter::from_fn(|| bucket.ready.pop_front()).find(|ready| ready.is_good(mounts));
            // A kind that was asked for once gets one sandbox, and each miss after that gets it another.
            bucket.wanted =
                if ready.is_some() { bucket.wanted.max(2) } else { (bucket.wanted + 1).min(MAX_PER_BUCKET) };
            let is_low = bucket.ready.is_empty();
            *if ready.is_some() { &mut self.hits } else { &mut self.misses } += 1;
            return (ready, is_low);
        }
        self.misses += 1;
        (None, false)
    }

    /// `None` until the key's bucket has a sandbox, or a build has failed since `start`.
    pub fn prepare(&mut self, key: &BucketKey, mounts: &[Identity], start: Instant) -> Option<Result<()>> {
        let bucket = self.bucket_for(key);
        bucket.wanted = bucket.wanted.max(1);
        bucket.ready.retain(|ready| ready.is_good(mounts));
        bucket.failure.take_if(|(at, _)| *at < start);
        match &bucket.failure {
            Some((_, error)) => Some(Err(error.clone())),
            _ => (!bucket.ready.is_empty()).then_some(Ok(())),
        }
    }

    /// Drops sandboxes that are too old or over their bucket's share. Returns the keys to build for, and
    /// when to call this again.
    pub fn plan_builds(&mut self) -> (Vec<Arc<BucketKey>>, Option<Instant>) {
        let (now, idle, quiet) = (Instant::now(), self.idle_timeout, self.idle_timeout / 60);
        self.buckets.retain(|bucket| bucket.is_building || now - bucket.used < idle);
        for bucket in &mut self.buckets {
            bucket.ready.retain(|ready| now - ready.since < MAX_AGE);
            if bucket.retry_at().is_some_and(|at| at <= now) {
                bucket.failure = None;
            }
            bucket.wanted = bucket.wanted.min(if now - bucket.used < quiet { MAX_PER_BUCKET } else { 1 });
        }
        let shares = self.shares();
        self.buckets.iter_mut().zip(&shares).for_each(|(bucket, share)| bucket.ready.truncate(*share));
        let room = self.size.saturating_sub(self.stats().ready + self.building);
        let short = self
            .buckets
            .iter_mut()
            .zip(shares)
            .filter(|(bucket, share)| bucket.ready.len() < *share && !bucket.is_building);
        let keys = Vec::from_iter(short.take(room).map(|(bucket, _)| {
            bucket.is_building = true;
            bucket.key.clone()
        }));
        self.building += keys.len();
        let times = self.buckets.iter().flat_map(|bucket| {
            let oldest = bucket.ready.front().map(|ready| ready.since + MAX_AGE);
            [bucket.used.checked_add(quiet), bucket.used.checked_add(idle), oldest, bucket.retry_at()]
        });
        (keys, times.flatten().filter(|at| *at > now).min())
    }

    pub fn finish_build(&mut self, key: &Arc<BucketKey>, built: Result<PooledSandbox>) {
        self.building -= 1;
        let Some(bucket) = self.buckets.iter_mut().find(|bucket| Arc::ptr_eq(&bucket.key, key)) else {
            return;
        };
        bucket.is_building = false;
        match built {
            Ok(ready) => bucket.ready.push_back(ready),
            Err(error) => bucket.failure = Some((Instant::now(), error)),
        }
    }

    /// Each bucket's share of the pool's size: round-robin between groups, and then between a group's
    /// buckets.
    fn shares(&self) -> Vec<usize> {
        let working = || self.buckets.iter().enumerate().filter(|(_, bucket)| bucket.failure.is_none());
        let places =
            (0..MAX_PER_BUCKET).flat_map(|depth| working().filter(move |(_, bucket)| bucket.wanted > depth));
        let mut rounds = HashMap::new();
        let mut places = Vec::from_iter(places.map(|(index, bucket)| {
            (*rounds.entry(bucket.key.group).and_modify(|round| *round += 1).or_insert(0), index)
        }));
        places.sort_unstable();
        let mut shares = vec![0; self.buckets.len()];
        places.iter().take(self.size).for_each(|(_, index)| shares[*index] += 1);
        shares
    }

    /// Finds or adds a bucket, and counts it as used.
    fn bucket_for(&mut self, key: &BucketKey) -> &mut Bucket {
        let found = self.buckets.iter().position(|bucket| bucket.key.serves(key));
        let mut bucket = found.and_then(|index| self.buckets.remove(index)).unwrap_or_else(|| {
            let mut own = self.buckets.iter().enumerate().filter(|(_, bucket)| bucket.key.group == key.group);
            if let Some((last, _)) = own.nth(MAX_BUCKETS_PER_GROUP - 1) {
                self.buckets.remove(last);
            }
            // Each group's share is at least one sandbox, so further buckets would get none.
            self.buckets.truncate(self.size * MAX_BUCKETS_PER_GROUP);
            let (key, ready) = (Arc::new(key.clone()), VecDeque::new());
            Bucket { key, ready, is_building: false, wanted: 0, used: Instant::now(), failure: None }
        });
        bucket.used = Instant::now();
        self.buckets.push_front_mut(bucket)
    }
}
