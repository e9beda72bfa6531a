//! Configures the library's pool, and prewarms it and the compilers at start-up.

use std::sync::Arc;
use std::time::Duration;

use stockade::{Builder, Command, Layer, Pool, Program, Task};

use super::{Service, config};

/// The other tenants' sandboxes are built at their first request.
const PREWARMED_TENANTS: usize = 4;
/// Building takes a core for a while, which the pool and the first requests need more.
const PREBUILD_DELAY: Duration = Duration::from_secs(60);

pub(super) fn configure(builder: Builder, config: &config::PoolConfig) -> Builder {
    if config.size == Some(0) {
        return builder;
    }
    let pool = config.size.into_iter().fold(Pool::new().preload(&config.preload), Pool::size);
    builder.pool(config.idle_timeout.iter().fold(pool, |pool, time| pool.idle_timeout(time.0)))
}

/// Makes the first requests as fast as later ones, and reports a module that cannot be preloaded.
pub(super) async fn prewarm(service: Arc<Service>) {
    let config = &service.settings.pool;
    if config.size == Some(0) || service.stockade.waives(Layer::Cgroup) {
        return;
    }
    let imports = config.preload.first().map(|module| format!("import {module}"));
    let snippets =
        [String::new()].into_iter().chain(imports).filter(|_| service.versions.contains_key("python"));
    let programs = snippets.map(|code| Task::from(Program::new("python", code)));
    let tasks = Vec::from_iter([Command::new("/bin/true").into()].into_iter().chain(programs));
    let table = service.tenants.table();
    let tenants = table.tenants.values().take(PREWARMED_TENANTS);
    let mut tenants = Vec::from_iter(
        tenants.filter_map(|tenant| Some((tenant, tenant.effective().first_policy()?.clone()))),
    );
    // An image comes last, since it may have to be pulled.
    tenants.sort_by_key(|(_, policy)| policy.image_name().is_some());
    for (tenant, policy) in tenants {
        // It may also have no Python.
        let count = if policy.image_name().is_some() && config.preload.is_empty() { 1 } else { tasks.len() };
        for task in tasks.iter().take(count) {
            match tenant.stockade_for(&policy).prepare(&policy, task.clone()).await {
                Err(_) if service.requests.is_closed() => return,
                Err(error) => tracing::warn!("some of {}'s runs will start cold: {error}", tenant.name),
                Ok(()) => {}
            }
        }
    }
}

/// Builds the toolchains' prebuilt files that no request has needed yet. From then on, no tenant can tell from them
/// which languages the others use.
pub(super) async fn prebuild(service: Arc<Service>) {
    tokio::time::sleep(PREBUILD_DELAY).await;
    service.stockade.prebuild().await;
}
