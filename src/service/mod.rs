//! `stockade serve`: the HTTP service, a front on the library's public API.
//!
//! [`start`] is the whole order of set-up. No connection is accepted before root is given up.

mod addresses;
mod admission;
mod api;
mod audience;
mod audit;
mod blobs;
mod check;
mod cluster;
mod config;
mod connections;
mod cors;
mod database;
mod descriptors;
mod expiry;
mod failure;
mod images;
mod interpreters;
mod jobs;
pub mod keys;
mod listener;
mod live_sandboxes;
pub mod local_engine;
mod metrics;
mod parking;
mod pool;
mod privilege;
mod rate;
mod registry_logins;
mod reloadable_file;
mod request_scope;
mod reservation;
mod sandbox_account;
mod secrets;
mod shell_reservation;
mod state;
mod store;
mod tenants;
mod tls;
mod tokens;
mod usage;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use addresses::Addresses;
use admission::Admission;
use audience::Audience;
use audit::{AuditLog, Outcome, RunInfo};
pub use check::check;
use cluster::ClusterSetup;
pub use cluster::admin as cluster_admin;
use config::{Config, Settings};
use connections::{Connections, Side};
use descriptors::DescriptorBudget;
use images::ImageCache;
use listener::Listener;
use metrics::Metrics;
use privilege::ServiceUser;
use registry_logins::PasswordFiles;
use reloadable_file::ReloadableFile;
use sd_notify::NotifyState;
use secrets::SecretSources;
use state::State;
use stockade::{Builder, Error, ErrorCode, Result, Stockade};
use tenants::Tenants;
use tls::Tls;
use tokens::Tokens;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use tracing::{error, info, warn};

use crate::console;
use crate::logging::{self, LogLevel, LogOptions, STATUS};

/// At shutdown, how long the responses for killed commands get to reach their clients.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);

/// What every request shares.
struct Service {
    stockade: Stockade,
    audience: Audience,
    settings: Settings,
    /// The version of each language that starts in a sandbox.
    versions: BTreeMap<String, String>,
    tenants: Tenants,
    admission: Admission,
    state: State,
    audit: AuditLog,
    metrics: Metrics,
    connections: Connections,
    readiness: api::Readiness,
    /// Tenants' requests that are being served. It is closed when the service drains.
    requests: TaskTracker,
    /// What a drain does not wait for, since it may end only with its sandbox: background processes, and the
    /// requests that follow one or are connected to a port.
    lasting: TaskTracker,
    addresses: Option<Addresses>,
    /// The local engine has none, and so lacks E2B's routes.
    tokens: Option<Tokens>,
    tls: Option<Tls>,
    password_files: PasswordFiles,
    secret_sources: SecretSources,
}

impl Service {
    fn record_run(&self, run: &RunInfo, outcome: &Outcome<'_>) {
        self.audit.record(run, outcome);
        self.metrics.count_run(&run.tenant, outcome);
        self.tenants.table().tenants.get(&run.tenant).inspect(|tenant| tenant.usage.count_run());
    }
}

/// What the command line says.
pub struct ServeOptions<'a> {
    pub config: Option<&'a Path>,
    pub listen: Option<&'a str>,
    pub advertise: Option<&'a str>,
}

impl ServeOptions<'_> {
    fn read_config(&self) -> Result<(Option<ReloadableFile>, Config)> {
        let file = self.config.map(ReloadableFile::open).transpose()?;
        let config = file.as_ref().map_or_else(|| Ok(Config::default()), Config::read)?;
        if let Some(address) = self.advertise {
            let checked =
                config.settings.cluster.as_ref().ok_or("it goes only with a config that has [cluster]");
            checked
                .and(cluster::config::check_address(address))
                .map_err(|why| config_error(format!("--advertise: {why}")))?;
        }
        config.settings.cluster.iter().try_for_each(|it| cluster::check_advertised(it, self.advertise))?;
        Ok((file, config))
    }
}

/// Serves until SIGTERM or SIGINT, and returns the exit status.
pub fn serve(builder: Builder, options: &ServeOptions<'_>, log: &LogOptions) -> Result<u8> {
    privilege::prepare()?;
    log.install(LogLevel::Info)?;
    // The last error goes through the log too, so that it is in the log's format and cannot block the exit.
    let outcome = serve_and_flush_audit(builder, options).inspect_err(log_fatal);
    Ok(outcome.map_or_else(|error| console::exit_status(&error), |()| 0))
}

fn log_fatal(error: &Error) {
    error!(target: STATUS, "{}", error.clone().reword(crate::flags::flag));
}

fn serve_and_flush_audit(builder: Builder, options: &ServeOptions<'_>) -> Result<()> {
    let runtime =
        tokio::runtime::Runtime::new().map_err(|cause| internal_error("start the runtime", cause))?;
    let ended = runtime.block_on(run(builder, options));
    // This drops the unfinished requests, which writes their audit lines.
    runtime.shutdown_timeout(Duration::from_secs(1));
    let (service, outcome) = ended?;
    match service.audit.flush() {
        0 => outcome,
        lost => {
            outcome.unwrap_or_else(|error| log_fatal(&error));
            Err(internal_error(
                "write the audit log",
                format_args!("{lost} lines were lost, as stdout failed or was not read"),
            ))
        }
    }
}

/// An outer error means that the service did not start. The inner result says how it ended.
async fn run(builder: Builder, options: &ServeOptions<'_>) -> Result<(Arc<Service>, Result<()>)> {
    let watch = |kind| signal(kind).map_err(|cause| internal_error("watch for signals", cause));
    let (mut hang_up, mut terminate, mut interrupt) =
        (watch(SignalKind::hangup())?, watch(SignalKind::terminate())?, watch(SignalKind::interrupt())?);
    let mut stop = async || tokio::select! { _ = terminate.recv() => (), _ = interrupt.recv() => () };

    let (config_file, config) = options.read_config()?;
    let listener = Listener::bind(options.listen.unwrap_or(&config.settings.listen), "--listen").await?;
    let service = Arc::new(start(builder, config).await?);
    parking::load(&service).await?;
    // Only now, or other nodes would wait on a socket that nothing serves yet.
    let (for_peers, mut accepting) = (cluster::bind(&service.settings, options.advertise).await?, Vec::new());
    if let Some((cluster, (listener, address))) = service.state.cluster().zip(for_peers) {
        cluster.join(&service, address.clone()).await?;
        accepting.push(AbortOnDropHandle::new(tokio::spawn(connections::accept(
            service.clone(),
            listener,
            Side::Peers,
        ))));
        cluster.check_address(&address).await?;
    }
    let address = listener.address(service.tls.is_some());
    if listener.is_public() && service.tls.is_none() {
        warn!(
            "keys and code will cross the network in the clear. Set [tls], or put a proxy with TLS in front"
        );
    }
    tokio::spawn(pool::prewarm(service.clone()));
    let prebuilding = tokio::spawn(pool::prebuild(service.clone()));
    tokio::spawn(parking::expire(service.clone()));
    tokio::spawn(usage::keep_saving(service.clone()));
    jobs::Jobs::of(&service);
    accepting.push(AbortOnDropHandle::new(tokio::spawn(connections::accept(
        service.clone(),
        listener,
        Side::Clients,
    ))));
    info!(target: STATUS, "listening on {address}");
    notify_systemd(NotifyState::Ready);

    let outcome = loop {
        tokio::select! {
            _ = hang_up.recv() => reload(&service, config_file.as_ref()).await,
            () = stop() => break Ok(()),
            () = service.stockade.stopped() => {
                break Err(internal_error("go on", "the launcher died, and only a restart can make another"));
            }
        }
    };

    notify_systemd(NotifyState::Stopping);
    service.requests.close();
    prebuilding.abort();
    if outcome.is_ok() {
        drain(&service, accepting, stop).await;
    } else {
        drop(accepting);
    }
    shut_down(&service).await;
    Ok((service, outcome))
}

/// Lets the requests in progress end, and parks the sandboxes. Each further signal skips a step.
async fn drain(service: &Arc<Service>, accepting: Vec<AbortOnDropHandle<()>>, mut stop: impl AsyncFnMut()) {
    info!("draining. Requests in progress: {}", service.requests.len());
    service.state.cluster().inspect(|cluster| cluster.announce_drain());
    let (host, ended) = (&service.settings.host, CancellationToken::new());
    let parking = AbortOnDropHandle::new(tokio::spawn(parking::park_all(service.clone(), ended.clone())));
    let mut deadline = Instant::now() + host.drain_timeout.0;
    tokio::select! {
        _ = timeout_at(deadline, service.requests.wait()) => {}
        () = stop() => deadline = Instant::now(),
    }
    service.state.jobs.stop().await;
    ended.cancel();
    tokio::select! {
        saved = timeout(host.save_timeout.0, parking) => {
            saved.map(drop).unwrap_or_else(|_| error!("host.save_timeout has passed, so the other sandboxes' files are lost"));
        }
        () = stop() => {
            warn!("stopping at once, so the other sandboxes' files are lost");
            deadline = Instant::now();
        }
    }
    usage::save_all(service).await;
    drop(accepting);
    // A node has gone on passing requests to the others.
    if let Some(cluster) = service.state.cluster() {
        service.connections.start_closing();
        cluster.forwards.close();
        tokio::select! { _ = timeout_at(deadline, cluster.forwards.wait()) => (), () = stop() => () }
    }
}

/// Kills all sandboxes, and gives their clients time to get a response.
async fn shut_down(service: &Service) {
    // First, or a job would store that it was killed.
    service.state.jobs.stop().await;
    service.admission.close();
    service.stockade.clone().shutdown().await;
    service.lasting.close();
    let responses_sent = async {
        tokio::join!(service.requests.wait(), service.connections.close());
        service.lasting.wait().await;
    };
    let _ = timeout(SHUTDOWN_GRACE, responses_sent).await;
    if let Some(cluster) = service.state.cluster() {
        cluster.leave().await;
    }
}

async fn start(builder: Builder, mut config: Config) -> Result<Service> {
    let made_key = config.ensure_a_tenant()?;
    let budget = DescriptorBudget::new(&config.settings)?;
    config.warnings().chain(budget.shortfall(&config)).for_each(|warning| warn!("{warning}"));
    let Config { settings, tenants: mut tenant_configs, metrics_keys } = config;
    let mut policies = tenants::load_policies(&tenant_configs)?;
    let secret_sources = SecretSources::take_from(&mut policies)?;
    secret_sources.read_into(&mut tenant_configs)?;
    let password_files = PasswordFiles::default();
    password_files.read_into(&mut tenant_configs)?;
    let service_user = ServiceUser::choose(settings.user.as_deref())?;
    let tls = settings.tls.as_ref().map(Tls::load).transpose()?;
    let cluster = ClusterSetup::read(&settings)?;
    let addresses = settings.ports.origin.clone().map(|origin| match &cluster {
        Some(cluster) => Ok(Addresses::for_cluster(origin, cluster.secret.derive("addresses").as_ref())),
        None => Addresses::new(origin),
    });
    let state_path = state::folder_path(settings.state_dir.as_deref())?;
    let builder = pool::configure(builder, &budget.pool).package_cache(&state_path);
    // Only then, since the cache lets this process ask the launcher for more.
    let has_images = tenant_configs.values().any(|tenant| !tenant.images.is_empty())
        || policies.values().any(|policy| policy.image_name().is_some());
    let stockade = if has_images { builder.image_cache(&state_path) } else { builder }.build().await?;
    let readiness = api::Readiness::new(&stockade, policies.values()).await?;
    let versions = language_versions(&stockade).await;
    let admission =
        Admission::new(&settings.host)?.with_descriptor_budget(&budget).with_grants(cluster.is_some());
    let folder = state::StateFolder::open(state_path, &service_user)?;

    let for_e2b = policies.values().map(api::with_e2b_account).filter(|it| it.account_home().is_some());
    let allowed = policies.values().chain(readiness.stand_in()).cloned().chain(for_e2b);
    stockade.restrict_to(&Vec::from_iter(allowed)).await?;
    service_user.switch_to()?;

    let tokens = match &cluster {
        Some(cluster) => Tokens::new(cluster.secret.derive("tokens").as_ref()),
        None => Tokens::new(&folder.secret()?),
    };
    let state = match cluster {
        Some(cluster) => cluster.into_state(folder.into_spool()?).await?,
        None => folder.into_state(None)?,
    };
    let image_cache = has_images.then_some(ImageCache::PerTenant);
    let tenants = Tenants::new(stockade.clone(), admission.clone(), policies, image_cache);
    tenants.update(tenant_configs, metrics_keys)?;
    if let Some(key) = made_key {
        // Output for the operator, who has no other way to get the key. It is never a `tracing` event.
        logging::write(console::format_note(&format!("the API key is {key}")));
    }
    Ok(Service {
        connections: Connections::new(budget.connections),
        metrics: Metrics::new().map_err(|cause| internal_error("set up the metrics", cause))?,
        audit: AuditLog::start().map_err(|cause| internal_error("start the audit log", cause))?,
        requests: TaskTracker::new(),
        lasting: TaskTracker::new(),
        addresses: addresses.transpose()?,
        tokens: Some(tokens),
        audience: Audience::Tenant,
        stockade,
        settings,
        versions,
        tenants,
        admission,
        state,
        readiness,
        tls,
        password_files,
        secret_sources,
    })
}

/// Must run before `restrict_to`, because the version probes use a policy that no tenant has.
async fn language_versions(stockade: &Stockade) -> BTreeMap<String, String> {
    let installed = stockade.languages().iter().filter(|language| language.locate().is_ok());
    let asked = installed.map(async |language| {
        let version = stockade.language_version(language.name()).await.inspect_err(|error| warn!("{error}"));
        Some((language.name().to_owned(), version.ok()?))
    });
    futures_util::future::join_all(asked).await.into_iter().flatten().collect()
}

/// An invalid config changes nothing. The certificate is reloaded separately, so that a bad one cannot delay
/// revoking a key.
async fn reload(service: &Service, config_file: Option<&ReloadableFile>) {
    let Some(config_file) = config_file else { return warn!("there is no config file to reload") };
    let certificate = service.tls.as_ref().map_or(Ok(()), Tls::reload);
    let reloaded = Config::read(config_file).and_then(|mut config| {
        service.password_files.read_into(&mut config.tenants)?;
        service.secret_sources.read_into(&mut config.tenants)?;
        let has_files =
            config.tenants.values().flat_map(|tenant| &tenant.policies).any(|one| one.is_absolute());
        let warnings = Vec::from_iter(config.warnings());
        service.tenants.update(config.tenants, config.metrics_keys)?;
        warnings.iter().for_each(|warning| warn!("{warning}"));
        Ok(match (config.settings != service.settings, has_files) {
            (true, _) => ". The other changes need a restart",
            // Otherwise an operator who removed a host from an allowlist would think that it is blocked.
            (false, true) => ". An edit to a policy file needs a restart",
            (false, false) => "",
        })
    });
    if let Some(cluster) = service.state.cluster() {
        cluster.keep_grants(service.tenants.table().tenants.values().cloned());
    }
    if let Err(error) = parking::load(service).await {
        error!("cannot list the saved sandboxes of new tenants: {error}");
    }
    service.metrics.count_reload(reloaded.is_ok() && certificate.is_ok());
    if let Err(error) = certificate {
        error!("the old certificate stays: {error}");
    }
    match reloaded {
        Ok(rest) => info!("reloaded the keys and quotas{rest}"),
        Err(error) => error!("nothing was reloaded: {error}"),
    }
}

fn notify_systemd(state: NotifyState<'_>) {
    if let Err(cause) = sd_notify::notify(&[state]) {
        warn!("cannot notify systemd: {cause}");
    }
}

fn internal_error(what: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::Internal, format!("cannot {what}: {cause}"))
}

/// An error in the operator's config, options or environment.
fn config_error(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::InvalidRequest, message)
}

/// Ignores poisoning: a panic in one tenant's request must not fail the other tenants.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
