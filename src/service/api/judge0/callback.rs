//! Sends a finished submission to its `callback_url`, which has to be on a host that the operator listed.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::submission::Submission;
use super::view;
use crate::service::Service;
use crate::service::api::body;
use crate::service::api::job::Encoding;
use crate::service::failure::{ApiResult, Failure};
use crate::service::tenants::Tenant;

pub(super) const MAX_TRIES: u32 = 3;
pub(super) const TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// If the service stops first, its next start does this again.
pub(crate) fn call_back(service: &Arc<Service>, tenant: &str, id: String) {
    let Some(tenant) = service.tenants.table().tenants.get(tenant).cloned() else { return };
    let service = service.clone();
    tokio::spawn(async move {
        let _turn = tenant.callbacks.acquire().await;
        let sent = async {
            despite_outages(|| send(&service, &tenant, &id)).await?;
            despite_outages(|| async { Ok(service.state.jobs.store.mark_called_back(&id).await?) }).await
        };
        if let Err(Failure { message, .. }) = sent.await {
            tracing::warn!(tenant = tenant.name, job = id, "cannot send a callback: {message}");
        }
    });
}

/// Waits for a cluster's database that is down, since no other node would take over the callback.
async fn despite_outages<F: Future<Output = ApiResult<()>>>(step: impl Fn() -> F) -> ApiResult<()> {
    loop {
        match step().await {
            Err(failure) if failure.code == stockade::ErrorCode::Unavailable => {
                tokio::time::sleep(5 * RETRY_DELAY).await
            }
            outcome => return outcome,
        }
    }
}

async fn send(service: &Service, tenant: &Tenant, id: &str) -> ApiResult<()> {
    let store = &service.state.jobs.store;
    let Some(job) = store.get(&tenant.name, id).await? else { return Ok(()) };
    let Submission { callback_url, .. } = body::parse(&store.request(&job).await?.unwrap_or_default())?;
    let Some((url, shown)) = callback_url.zip(view::show(service, &job, None, Encoding::Base64).await?)
    else {
        return Ok(());
    };
    for tries_left in (0..MAX_TRIES).rev() {
        let policy = tenant.effective().config.callback_policy();
        let cause = match timeout(TIMEOUT, policy.put_json(&url, shown.to_string())).await {
            Ok(Ok(())) => break,
            Ok(Err(error)) => error.cause().to_owned(),
            Err(_) => format!("there was no answer in {TIMEOUT:?}"),
        };
        match tries_left {
            0 => tracing::warn!(tenant = tenant.name, job = id, "gave up on a callback: {cause}"),
            _ => tokio::time::sleep(RETRY_DELAY).await,
        }
    }
    Ok(())
}
