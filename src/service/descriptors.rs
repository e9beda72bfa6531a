//! Budgets the limit on open files (`RLIMIT_NOFILE`), so that neither the service nor the launcher runs out.
//!
//! The limit is per process, so each cost here is the larger of the two processes' costs.

use rustix::process::{Resource, getrlimit};
use stockade::{Image, Policy, Result};

use super::config::{self, Config};
use super::config_error;
use super::connections::SPARE_CONNECTIONS;

/// A command's streams, sockets, seccomp listener and one-shot sandbox, and a few more while it starts.
pub(super) const PER_COMMAND: u64 = 16;
/// The proxy's runtime, and both ends of its 64 connections.
const PER_PROXY: u64 = 136;
/// The install, the relay for an index's credentials, their proxy, and the copy to the cache.
pub(super) const PER_INSTALL: u64 = 2 * PER_COMMAND + PER_PROXY + PER_FILE_CALL;
/// The worker's sockets and listener, its stream, and a snapshot's folder and file.
pub(super) const PER_FILE_CALL: u64 = 10;
/// The sandbox that unpacks a layer, the registry's connection, and the locks on a usual number of layers.
pub(super) const PER_PULL: u64 = PER_COMMAND + PER_FILE_CALL + 32;
/// Both ends. Counting the client's keeps one tenant's port connections from taking all of the service's.
pub(super) const PER_PORT_CONNECTION: u64 = 2;
/// A long-lived sandbox in which nothing runs.
const PER_SANDBOX: u64 = 3;
/// A prewarmed sandbox, with an interpreter started.
const PER_POOLED_SANDBOX: u64 = 10;
/// The runtimes, the operator's files, the cgroups, the templates and a readiness check.
const FIXED_OVERHEAD: u64 = 64;
const MIN_LIMIT: u64 = 256;
/// The library's default pool size.
const DEFAULT_POOL: usize = 32;
const FIX: &str = "Raise it with `ulimit -n`, or with LimitNOFILE= in the unit";

/// How the limit is divided.
pub(super) struct DescriptorBudget {
    limit: u64,
    pub connections: usize,
    pub pool: config::PoolConfig,
    pub sandboxes: u32,
    /// The operator's cap, which may be lower.
    pub host_sandboxes: u32,
    /// The descriptors that commands, interpreters and file calls reserve from.
    pub work: u64,
}

/// What a command or an interpreter reserves.
pub(super) fn for_command(policy: &Policy) -> u64 {
    PER_COMMAND + if policy.has_network() { PER_PROXY } else { 0 }
}

/// What keeps an image in the cache for one sandbox: a lock on each layer, and on the one that sets it up.
pub(super) fn for_image(image: &Image) -> u64 {
    image.layers as u64 + 1
}

impl DescriptorBudget {
    /// Connections get at most a quarter, and the pool an eighth. The rest is split evenly between sandboxes
    /// and `work`.
    pub fn new(settings: &config::Settings) -> Result<Self> {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        // A node's connection may have a second one to another node.
        let (min_limit, overhead, per_connection) = match settings.cluster {
            Some(_) => (4 * MIN_LIMIT, FIXED_OVERHEAD + super::cluster::DESCRIPTORS, 2),
            None => (MIN_LIMIT, FIXED_OVERHEAD, 1),
        };
        if limit < min_limit {
            return Err(config_error(format!(
                "the limit of {limit} open files is under the {min_limit} that the service needs. {FIX}"
            )));
        }
        let available = limit - overhead;
        let count = |count: u64| usize::try_from(count).unwrap_or(usize::MAX);
        let connections = settings
            .http
            .max_connections
            .get()
            .min(count(available / 4 / per_connection) - SPARE_CONNECTIONS);
        let pool = settings.pool.size.unwrap_or(DEFAULT_POOL).min(count(available / 8 / PER_POOLED_SANDBOX));
        let half = (available
            - (connections + SPARE_CONNECTIONS) as u64 * per_connection
            - pool as u64 * PER_POOLED_SANDBOX)
            / 2;
        Ok(Self {
            limit,
            connections,
            pool: config::PoolConfig { size: Some(pool), ..settings.pool.clone() },
            sandboxes: u32::try_from(half / PER_SANDBOX).unwrap_or(u32::MAX),
            host_sandboxes: settings.host.max_sandboxes.unwrap_or(u32::MAX),
            work: half,
        })
    }

    /// A warning, if the config asks for more than the limit allows.
    pub fn shortfall(&self, Config { settings, tenants, .. }: &Config) -> Option<String> {
        let Self { limit, connections, sandboxes, .. } = *self;
        let (pool, commands) = (self.pool.size.unwrap_or_default(), self.work / PER_COMMAND);
        let share = super::tenants::share_of(sandboxes.into(), tenants.len());
        let wanted = || tenants.values().map(|config| u64::from(config.max_sandboxes));
        let is_short = connections < settings.http.max_connections.get()
            || pool < settings.pool.size.unwrap_or(DEFAULT_POOL)
            || commands < settings.host.max_concurrent.get().into()
            || wanted().sum::<u64>() > sandboxes.into()
            || wanted().any(|wanted| wanted > share);
        is_short.then(|| {
            format!(
                "the limit of {limit} open files lowers the caps to {connections} connections, a pool of {pool}, \
                 {sandboxes} sandboxes and {commands} commands at once. {FIX}"
            )
        })
    }
}
