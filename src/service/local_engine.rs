//! `stockade engine`: serves the HTTP API to the parent process alone. The Python package's local mode uses
//! it.
//!
//! The parent has the same privileges as this process, so none are dropped and there are no quotas. It gets
//! the socket's path and the key as a line of JSON on stdout.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::num::NonZero;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, getppid, pidfd_open};
use sha2::{Digest, Sha256};
use stockade::{Builder, Policy, Result, Setting};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio_util::task::TaskTracker;

use super::admission::Admission;
use super::audience::Audience;
use super::audit::AuditLog;
use super::config::{ByteSize, HostConfig, HttpConfig, NO_TIMEOUT, Name, Settings, TenantConfig, Timeout};
use super::connections::{self, Connections};
use super::images::ImageCache;
use super::keys::{self, KeyHash};
use super::listener::Listener;
use super::metrics::Metrics;
use super::privilege::{self, ServiceUser};
use super::registry_logins::PasswordFiles;
use super::secrets::SecretSources;
use super::tenants::{Policies, Tenants};
use super::{Service, api, config_error, internal_error, pool, state};
use crate::console::StdStream;
use crate::logging::{LogLevel, LogOptions};

/// Effectively no cap, yet small enough to add and multiply without overflow.
const UNLIMITED: ByteSize = ByteSize(1 << 50);
/// The library's largest input, in base64.
const MAX_BODY: ByteSize = ByteSize(2 << 30);
/// A socket's path has at most 107 bytes, of which the engine's names take 49.
const MAX_TEMP_DIR: usize = 56;

pub struct EngineOptions<'a> {
    pub parent: i32,
    /// The default policy's name or path, and the policy.
    pub policy: (&'a Path, Policy),
    pub state_dir: Option<&'a Path>,
}

/// Holds the socket, and is the state folder unless one is named.
struct TempFolder {
    path: PathBuf,
    /// Locked with flock(2), which makes systemd-tmpfiles skip the folder.
    _handle: File,
}

/// For [`stockade::Error::reword`]: the Python client's name for a setting.
pub fn python_keyword(setting: &Setting) -> Option<String> {
    Audience::Parent.name_of(setting)
}

/// Serves until the parent exits or closes our stdin.
pub fn serve(builder: Builder, options: EngineOptions<'_>) -> Result<()> {
    privilege::prepare()?;
    LogOptions::default().install(LogLevel::Warn)?;
    let parent_gone =
        watch_parent(options.parent).map_err(|cause| internal_error("watch the parent", cause))?;
    let runtime =
        tokio::runtime::Runtime::new().map_err(|cause| internal_error("start the runtime", cause))?;
    let outcome = runtime.block_on(run(builder, options, parent_gone));
    runtime.shutdown_background();
    outcome
}

async fn run(builder: Builder, options: EngineOptions<'_>, parent_gone: oneshot::Receiver<()>) -> Result<()> {
    let mut terminate =
        signal(SignalKind::terminate()).map_err(|cause| internal_error("watch for signals", cause))?;
    let has_lasting_state = options.state_dir.is_some();
    let (folder, key) = (TempFolder::create()?, keys::generate()?);
    let socket = folder.path.join("socket");
    let listener = Listener::bind(&format!("unix:{}", socket.display()), "--listen").await?;
    let service = Arc::new(start(builder, options, &folder, &key).await?);
    let accepting = tokio::spawn(connections::accept(service.clone(), listener, connections::Side::Clients));
    if announce(&socket, &key).is_ok() {
        tokio::select! { _ = parent_gone => (), _ = terminate.recv() => () }
    }
    service.requests.close();
    accepting.abort();
    if has_lasting_state {
        super::usage::save_all(&service).await;
    }
    super::shut_down(&service).await;
    Ok(())
}

async fn start(
    builder: Builder,
    options: EngineOptions<'_>,
    folder: &TempFolder,
    key: &str,
) -> Result<Service> {
    let (source, policy) = options.policy;
    policy.check()?;
    let mut policies = Policies::from([(source.into(), policy.clone())]);
    let mut sources = vec![source.to_owned()];
    for name in ["default", "strict", "agent", "devbox"] {
        if source.file_stem().is_none_or(|stem| stem != name) {
            policies.insert(name.into(), Policy::named(name)?);
            sources.push(name.into());
        }
    }
    let state_dir = std::path::absolute(options.state_dir.unwrap_or(&folder.path));
    let state_dir = state_dir.map_err(|cause| config_error(format!("state_dir: {cause}")))?;
    // Clients with different mounts can share a state folder, and none may run another's stored job.
    let key_name = hex::encode(&Sha256::digest(policy.to_string())[..16]);
    let state =
        state::StateFolder::open(state_dir, &ServiceUser::Current)?.into_state(Some(key_name.clone()))?;
    let settings = settings();
    let stockade = pool::configure(builder, &settings.pool).build().await?;
    let readiness = api::Readiness::new(&stockade, [&policy].into_iter()).await?;
    let admission = Admission::new(&settings.host)?;
    let tenants = Tenants::new(stockade.clone(), admission.clone(), policies, Some(ImageCache::Callers));
    tenants.update(BTreeMap::from([("local".into(), tenant_config(key, key_name, sources))]), Vec::new())?;
    Ok(Service {
        connections: Connections::new(settings.http.max_connections.get()),
        metrics: Metrics::new().map_err(|cause| internal_error("set up the metrics", cause))?,
        audit: AuditLog::start().map_err(|cause| internal_error("start the audit log", cause))?,
        requests: TaskTracker::new(),
        lasting: TaskTracker::new(),
        addresses: None,
        tokens: None,
        // Querying each toolchain would dominate the start-up time, and only the routes that list languages
        // need it.
        versions: BTreeMap::new(),
        state,
        tls: None,
        password_files: PasswordFiles::default(),
        secret_sources: SecretSources::default(),
        audience: Audience::Parent,
        stockade,
        settings,
        tenants,
        admission,
        readiness,
    })
}

fn settings() -> Settings {
    let host = HostConfig {
        max_concurrent: NonZero::<u32>::MAX,
        max_memory: Some(UNLIMITED),
        ..HostConfig::default()
    };
    // The parent may be paused in a debugger.
    let client_timeout = Timeout(NO_TIMEOUT);
    let max_connections = NonZero::<usize>::MAX;
    let http = HttpConfig {
        max_connections,
        max_body: MAX_BODY,
        max_file: UNLIMITED,
        client_timeout,
        cors_origins: Vec::new(),
        playground: false,
    };
    Settings { host, http, ..Settings::default() }
}

fn tenant_config(key: &str, key_name: String, policies: Vec<PathBuf>) -> TenantConfig {
    TenantConfig {
        key_sha256: vec![KeyHash::of(key.as_bytes())],
        keys: BTreeMap::from([(Name(key_name), KeyHash::of(key.as_bytes()))]),
        policies,
        max_concurrent: NonZero::<u32>::MAX,
        max_sandboxes: u32::MAX,
        max_port_connections: u32::MAX,
        max_snapshot_bytes: UNLIMITED,
        max_blob_bytes: UNLIMITED,
        max_job_bytes: UNLIMITED,
        max_queued_jobs: u32::MAX,
        compile_args: vec!["*".into()],
        max_requests_per_second: NonZero::<u32>::MAX,
        max_stream_bytes_per_second: ByteSize(u64::MAX),
        idle_timeout: Timeout(NO_TIMEOUT),
        packages: true,
        ..TenantConfig::default()
    }
}

/// Sends the socket and the key to the parent. It reads no more, so stdout and the audit log then go to
/// /dev/null.
fn announce(socket: &Path, key: &str) -> io::Result<()> {
    StdStream::Stdout.write(format!("{}\n", serde_json::json!({"socket": socket, "key": key})).as_bytes())?;
    Ok(rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?)
}

/// Watches both a pidfd and stdin: a fork of the parent can keep stdin open after it exits, and after an exec
/// the pid lives on.
fn watch_parent(parent: i32) -> io::Result<oneshot::Receiver<()>> {
    let pid = Pid::from_raw(parent.max(0)).ok_or(io::ErrorKind::InvalidInput)?;
    let process = pidfd_open(pid, PidfdFlags::empty())?;
    // Checked after pidfd_open, to rule out that the pid was reused.
    if getppid() != Some(pid) {
        return Err(io::Error::other(format!("{parent} is not its pid")));
    }
    let (notify, parent_gone) = oneshot::channel();
    std::thread::Builder::new().spawn(move || {
        let stdin = rustix::stdio::stdin();
        let mut ends = [PollFd::new(&process, PollFlags::IN), PollFd::new(&stdin, PollFlags::IN)];
        let _ = rustix::io::retry_on_intr(|| poll(&mut ends, None));
        notify.send(())
    })?;
    Ok(parent_gone)
}

impl TempFolder {
    fn create() -> Result<Self> {
        let is_usable =
            |path: &PathBuf| path.is_absolute() && path.to_str().is_some_and(|it| it.len() <= MAX_TEMP_DIR);
        let parent = Some(std::env::temp_dir()).filter(is_usable).unwrap_or_else(|| "/tmp".into());
        let path = parent.join(format!("stockade-{}", keys::new_id()?));
        let made = DirBuilder::new().mode(0o700).create(&path).and_then(|()| File::open(&path));
        let handle = made.map_err(|cause| {
            config_error(format!("cannot make a folder in {parent:?}: {cause}. Name another with TMPDIR"))
        })?;
        let _ = handle.try_lock();
        Ok(Self { path, _handle: handle })
    }
}

impl Drop for TempFolder {
    fn drop(&mut self) {
        if let Err(cause) = fs::remove_dir_all(&self.path) {
            tracing::warn!("cannot remove {:?}: {cause}", self.path);
        }
    }
}
