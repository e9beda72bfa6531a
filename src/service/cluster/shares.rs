//! Keeps one tenant from taking all of a node's connections to the database, or all of its transfers.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::service::lock;
use crate::service::request_scope::RequestScope;

pub(super) struct TenantShares {
    each: usize,
    by_tenant: Mutex<HashMap<String, Arc<Semaphore>>>,
}

impl TenantShares {
    pub fn half_of(total: usize) -> Self {
        Self { each: total.div_ceil(2), by_tenant: Mutex::default() }
    }

    /// For the tenant of the current request. Requests whose tenant is not known yet count as one more tenant, and the
    /// node's own work as none.
    pub async fn take(&self) -> Option<OwnedSemaphorePermit> {
        let tenant = RequestScope::current()?.tenant().to_owned();
        let share =
            lock(&self.by_tenant).entry(tenant).or_insert_with(|| Semaphore::new(self.each).into()).clone();
        share.acquire_owned().await.ok()
    }
}
