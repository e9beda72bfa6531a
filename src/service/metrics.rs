//! Prometheus metrics. Every label comes from the operator or from Stockade, never from a client.

use std::sync::Arc;

use axum::http::StatusCode;
use prometheus::core::Collector;
use prometheus::{
    CounterVec, GaugeVec, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry, Result,
    TextEncoder,
};

use super::Service;
use super::admission::Load;
use super::audit::Outcome;
use super::tenants::Tenant;
use super::usage::{self, Usage};

const TENANT_LABEL: &str = "tenant";
const DURATION_BUCKETS: [f64; 12] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0, 300.0];

pub(super) struct Metrics {
    host_registry: Registry,
    /// Gathered only for a client with a key.
    tenant_registry: Registry,
    responses: IntCounterVec,
    reloads: IntCounterVec,
    evictions: IntCounter,
    forwards: IntCounter,
    runs: IntCounterVec,
    refusals: IntCounterVec,
    durations: HistogramVec,
}

fn register<T: Collector + Clone + 'static>(registry: &Registry, metric: Result<T>) -> Result<T> {
    let metric = metric?;
    registry.register(Box::new(metric.clone())).map(|()| metric)
}

fn new_registry() -> Result<Registry> {
    Registry::new_custom(Some("stockade".into()), None)
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let (host_registry, tenant_registry) = (new_registry()?, new_registry()?);
        let counter = |name, help, labels: &[&str]| {
            let registry = if labels.contains(&TENANT_LABEL) { &tenant_registry } else { &host_registry };
            register(registry, IntCounterVec::new(Opts::new(name, help), labels))
        };
        let durations =
            HistogramOpts::new("tenant_run_seconds", "Wall time of runs").buckets(DURATION_BUCKETS.into());
        Ok(Self {
            responses: counter("responses_total", "HTTP responses", &["route", "status"])?,
            reloads: counter("reloads_total", "Reloads of the config", &["outcome"])?,
            evictions: register(
                &host_registry,
                IntCounter::new("evictions_total", "Connections closed to make room"),
            )?,
            forwards: register(
                &host_registry,
                IntCounter::new("forwarded_total", "Requests that another node answered"),
            )?,
            runs: counter("tenant_runs_total", "Runs, by how they ended", &[TENANT_LABEL, "status"])?,
            refusals: counter("tenant_refusals_total", "Requests that got a 429", &[TENANT_LABEL])?,
            durations: register(&tenant_registry, HistogramVec::new(durations, &[TENANT_LABEL]))?,
            host_registry,
            tenant_registry,
        })
    }

    pub fn count_response(&self, route: &str, status: StatusCode) {
        self.responses.with_label_values(&[route, status.as_str()]).inc();
    }

    pub fn count_reload(&self, is_done: bool) {
        self.reloads.with_label_values(&[if is_done { "done" } else { "refused" }]).inc();
    }

    pub fn count_eviction(&self) {
        self.evictions.inc();
    }

    pub fn count_forward(&self) {
        self.forwards.inc();
    }

    pub fn count_refusal(&self, tenant: &str) {
        self.refusals.with_label_values(&[tenant]).inc();
    }

    pub fn count_run(&self, tenant: &str, outcome: &Outcome<'_>) {
        let (status, duration_ms) = match outcome {
            Outcome::Finished { status, duration_ms, .. } => (serde_json::json!(status), Some(duration_ms)),
            Outcome::Cell { status, duration_ms, .. } => (serde_json::json!(status), Some(duration_ms)),
            Outcome::Judged { duration_ms, .. } => ("judged".into(), Some(duration_ms)),
            Outcome::Failed { .. } => ("failed".into(), None),
            Outcome::Disconnected => ("disconnected".into(), None),
        };
        duration_ms.inspect(|time| self.durations.with_label_values(&[tenant]).observe(*time / 1000.0));
        self.runs.with_label_values(&[tenant, status.as_str().unwrap_or_default()]).inc();
    }
}

async fn add_usage(registry: &Registry, service: &Service, shown: &[Arc<Tenant>]) -> Result<()> {
    let gauge = |name, help, labels| register(registry, GaugeVec::new(Opts::new(name, help), labels));
    let cpu = Opts::new("tenant_cpu_seconds_total", "CPU time of all that ran in sandboxes");
    let cpu = register(registry, CounterVec::new(cpu, &[TENANT_LABEL]))?;
    let queued = gauge("tenant_queued_jobs", "Stored jobs that wait", &[TENANT_LABEL])?;
    let stored =
        gauge("tenant_stored_bytes", "Bytes that count against each quota", &[TENANT_LABEL, "kind"])?;
    for tenant in shown {
        // The other series are most needed when the disk or the launcher has failed.
        let found = usage::of(service, tenant).await.inspect_err(|error| tracing::warn!("{error}"));
        let Ok(Usage { cpu_ms, queued_jobs, stored_bytes: bytes, .. }) = found else { break };
        cpu.with_label_values(&[&tenant.name]).inc_by(cpu_ms / 1000.0);
        queued.with_label_values(&[&tenant.name]).set(queued_jobs as f64);
        for (kind, bytes) in [("snapshots", bytes.snapshots), ("blobs", bytes.blobs), ("jobs", bytes.jobs)] {
            stored.with_label_values(&[&tenant.name, kind]).set(bytes as f64);
        }
    }
    Ok(())
}

/// The host's totals, and the series of the tenants in `shown`.
pub(super) async fn render(service: &Service, shown: &[Arc<Tenant>]) -> Result<String> {
    let now = new_registry()?;
    add_usage(&now, service, shown).await?;
    let gauge = |name: &str, help, labels| register(&now, GaugeVec::new(Opts::new(name, help), labels));
    let ((load, quota), table) = (service.admission.host(), service.tenants.table());
    let sandboxes = table.tenants.values().map(|tenant| tenant.sandboxes.count()).sum();
    let kinds = [
        ("commands", "Commands that are running"),
        ("queued", "Requests that wait for room"),
        ("memory_reserved_bytes", "Memory that is promised to commands or held by sandboxes"),
        ("sandboxes", "Long-lived sandboxes"),
    ];
    let values = |load: Load, sandboxes: usize| {
        [f64::from(load.reserved.commands), load.queued as f64, load.reserved.memory as f64, sandboxes as f64]
    };
    let per_tenant =
        Vec::from_iter(shown.iter().map(|tenant| values(tenant.account.load(), tenant.sandboxes.count())));
    let host = |name, help, value| {
        gauge(name, help, &[]).map(|gauge| gauge.with_label_values::<&str>(&[]).set(value))
    };
    for (index, ((name, help), total)) in kinds.into_iter().zip(values(load, sandboxes)).enumerate() {
        host(name, help, total)?;
        let each = gauge(&format!("tenant_{name}"), help, &[TENANT_LABEL])?;
        shown
            .iter()
            .zip(&per_tenant)
            .for_each(|(tenant, per_tenant)| each.with_label_values(&[&tenant.name]).set(per_tenant[index]));
    }
    host("memory_capacity_bytes", "Memory that can be promised", quota.memory as f64)?;
    host("connections", "Open connections", service.connections.count() as f64)?;
    host(
        "utilization",
        "The largest share of commands, memory or sandboxes that is taken or waited for",
        service.admission.utilization(),
    )?;
    if let Some(cluster) = service.state.cluster() {
        let (nodes, queued_jobs) = cluster.totals().await;
        host("cluster_nodes", "Nodes of the cluster", nodes as f64)?;
        host(
            "cluster_lease_valid",
            "1 while this node may admit work",
            u8::from(cluster.node().admits_work()).into(),
        )?;
        queued_jobs
            .map(|jobs| host("cluster_queued_jobs", "Stored jobs that wait, on all nodes", jobs as f64))
            .transpose()?;
    }
    let pool = service.stockade.pool_stats();
    host("pool_ready", "Sandboxes that are built ahead", pool.ready as f64)?;
    let totals = [
        ("pool_hits_total", "Runs that got a sandbox from the pool", pool.hits),
        ("pool_misses_total", "Runs that started cold", pool.misses),
        ("audit_dropped_total", "Audit lines that were lost", service.audit.dropped()),
        ("log_dropped_total", "Log lines that were lost", crate::logging::dropped()),
    ];
    for (name, help, total) in totals {
        register(&now, IntCounter::new(name, help))?.inc_by(total);
    }

    let names = std::collections::HashSet::<&str>::from_iter(shown.iter().map(|tenant| tenant.name.as_str()));
    let tenant_families =
        if shown.is_empty() { Vec::new() } else { service.metrics.tenant_registry.gather() };
    let mut families = [now.gather(), service.metrics.host_registry.gather(), tenant_families].concat();
    for family in &mut families {
        family.mut_metric().retain(|series| {
            series
                .get_label()
                .iter()
                .all(|label| label.name() != TENANT_LABEL || names.contains(label.value()))
        });
    }
    families.retain(|family| !family.get_metric().is_empty());
    TextEncoder::new().encode_to_string(&families)
}
