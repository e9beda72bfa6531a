//! `stockade engine`: the API for one process, the parent, which is how the Python package works locally.
//!
//! The parent could do all that this process can, so no privilege is given up and nothing is rationed,
//! as with the library. The socket and the key go to it as a line of JSON on stdout.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::num::NonZero;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, getppid, pidfd_open};
use stockade::{Builder, Policy, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio_util::task::TaskTracker;

use super::admission::Admission;
use super::audit::Audit;
use super::config::{CENTURY, Host, Http, Settings, Size, Terms, Time};
use super::connections::{self, Connections};
use super::keys::{self, Hash};
use super::listener::Listener;
use super::metrics::Metrics;
use super::privilege::{self, Identity};
use super::store::OnDisk;
use super::tenants::{Policies, Tenants};
use super::{Service, api, broken, misconfigured, pool, state};
use crate::console::{self, Stream};

/// No cap, with room to add and multiply.
const AMPLE: Size = Size(1 << 50);
/// The library's largest input, in base64.
const MAX_BODY: Size = Size(2 << 30);
/// A socket's path has at most 107 bytes, of which the engine's names take 49.
const MAX_TEMP_DIR: usize = 56;

static IS_ON: AtomicBool = AtomicBool::new(false);

pub struct Order<'a> {
    pub parent: i32,
    /// The default policy, after its name or file.
    pub policy: (&'a Path, Policy),
    pub state_dir: Option<&'a Path>,
}

/// Holds the socket, and the snapshots if they are not to last.
struct Folder {
    path: PathBuf,
    /// Its lock keeps systemd's cleaning of old temporary files away.
    handle: File,
}

/// Whether the client is the operator, from whom nothing about the host is kept.
pub(super) fn is_on() -> bool {
    IS_ON.load(Ordering::Relaxed)
}

/// Serves until the parent ends or lets go of stdin.
pub fn serve(builder: Builder, order: Order<'_>) -> Result<()> {
    IS_ON.store(true, Ordering::Relaxed);
    privilege::prepare()?;
    let released = watch(order.parent).map_err(|cause| broken("watch the parent", cause))?;
    let runtime = tokio::runtime::Runtime::new().map_err(|cause| broken("start the runtime", cause))?;
    let outcome = runtime.block_on(run(builder, order, released));
    runtime.shutdown_background();
    outcome
}

async fn run(builder: Builder, order: Order<'_>, released: oneshot::Receiver<()>) -> Result<()> {
    let mut terminate =
        signal(SignalKind::terminate()).map_err(|cause| broken("watch for signals", cause))?;
    let (folder, key) = (Folder::make()?, keys::generate()?);
    let socket = folder.path.join("socket");
    let listener = Listener::bind(&format!("unix:{}", socket.display())).await?;
    let service = Arc::new(start(builder, order, &folder, &key).await?);
    let accepting = tokio::spawn(connections::accept(service.clone(), listener));
    if announce(&socket, &key).is_ok() {
        tokio::select! { _ = released => (), _ = terminate.recv() => () }
    }
    service.visits.close();
    accepting.abort();
    super::wind_down(&service).await;
    Ok(())
}

async fn start(builder: Builder, order: Order<'_>, folder: &Folder, key: &str) -> Result<Service> {
    let (source, policy) = order.policy;
    policy.check()?;
    let mut policies = Policies::from([(source.into(), policy.clone())]);
    let mut sources = vec![source.to_owned()];
    for name in ["default", "strict", "agent"] {
        if source.file_stem().is_none_or(|stem| stem != name) {
            policies.insert(name.into(), Policy::named(name)?);
            sources.push(name.into());
        }
    }
    let store = match order.state_dir {
        Some(path) => {
            let path =
                std::path::absolute(path).map_err(|cause| misconfigured(format!("state_dir: {cause}")))?;
            state::Folder::open(path, &Identity::Same)?.into_store()?
        }
        None => folder.store().map_err(|cause| broken("keep snapshots", cause))?,
    };
    let settings = settings();
    let stockade = pool::add(builder, &settings.pool).build().await?;
    let readiness = api::Readiness::new(&stockade, [&policy].into_iter()).await?;
    let admission = Admission::new(&settings.host)?;
    let tenants = Tenants::new(stockade.clone(), admission.clone(), policies);
    tenants.update(BTreeMap::from([("local".into(), terms(key, sources))]), Vec::new())?;
    Ok(Service {
        connections: Connections::new(settings.http.max_connections.get()),
        metrics: Metrics::new().map_err(|cause| broken("set up the metrics", cause))?,
        audit: Audit::start().map_err(|cause| broken("start the audit log", cause))?,
        visits: TaskTracker::new(),
        // Asking each toolchain would be most of the start, and only the lists of languages need it.
        versions: BTreeMap::new(),
        store: Box::new(store),
        tls: None,
        stockade,
        settings,
        tenants,
        admission,
        readiness,
    })
}

fn settings() -> Settings {
    let host = Host { max_concurrent: NonZero::<u32>::MAX, max_memory: Some(AMPLE), ..Host::default() };
    // The parent may sit in a debugger.
    let client_timeout = Time(CENTURY);
    let max_connections = NonZero::<usize>::MAX;
    let http = Http { max_connections, max_body: MAX_BODY, max_file: AMPLE, client_timeout };
    Settings { host, http, ..Settings::default() }
}

fn terms(key: &str, policies: Vec<PathBuf>) -> Terms {
    Terms {
        key_sha256: vec![Hash::of(key.as_bytes())],
        policies,
        max_concurrent: NonZero::<u32>::MAX,
        max_sandboxes: u32::MAX,
        max_snapshot_bytes: AMPLE,
        max_requests_per_second: NonZero::<u32>::MAX,
        max_stream_bytes_per_second: Size(u64::MAX),
        idle_timeout: Time(CENTURY),
        packages: true,
        ..Terms::default()
    }
}

/// Nobody reads stdout after this, so the audit log goes nowhere.
fn announce(socket: &Path, key: &str) -> io::Result<()> {
    Stream::Stdout.write(format!("{}\n", serde_json::json!({"socket": socket, "key": key})).as_bytes())?;
    Ok(rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?)
}

/// A fork of the parent can keep stdin open and an exec keeps the pid, so both are watched.
fn watch(parent: i32) -> io::Result<oneshot::Receiver<()>> {
    let pid = Pid::from_raw(parent.max(0)).ok_or(io::ErrorKind::InvalidInput)?;
    let process = pidfd_open(pid, PidfdFlags::empty())?;
    // Only now is it sure that the pid had not passed to another process.
    if getppid() != Some(pid) {
        return Err(io::Error::other(format!("{parent} is not its pid")));
    }
    let (release, released) = oneshot::channel();
    std::thread::Builder::new().spawn(move || {
        let stdin = rustix::stdio::stdin();
        let mut ends = [PollFd::new(&process, PollFlags::IN), PollFd::new(&stdin, PollFlags::IN)];
        let _ = rustix::io::retry_on_intr(|| poll(&mut ends, None));
        release.send(())
    })?;
    Ok(released)
}

impl Folder {
    fn make() -> Result<Self> {
        let suits =
            |path: &PathBuf| path.is_absolute() && path.to_str().is_some_and(|it| it.len() <= MAX_TEMP_DIR);
        let above = Some(std::env::temp_dir()).filter(suits).unwrap_or_else(|| "/tmp".into());
        let path = above.join(format!("stockade-{}", keys::new_id()?));
        let made = DirBuilder::new().mode(0o700).create(&path).and_then(|()| File::open(&path));
        let handle = made.map_err(|cause| {
            misconfigured(format!("cannot make a folder in {above:?}: {cause}. Name another with TMPDIR"))
        })?;
        let _ = handle.try_lock();
        Ok(Self { path, handle })
    }

    fn store(&self) -> io::Result<OnDisk> {
        Ok(OnDisk::new(self.path.join("snapshots"), self.handle.try_clone()?))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if let Err(cause) = fs::remove_dir_all(&self.path) {
            console::say(&format!("cannot remove {:?}: {cause}", self.path));
        }
    }
}
