//! The state folder: the files `version`, `secret` and `state.sqlite`, a folder for each tenant in `snapshots/`,
//! `parked/` and `blobs/`, and the library's caches.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use stockade::{Error, Result};

use super::blobs::{BlobStore, DiskBlobs};
use super::cluster::{Cluster, Spool};
use super::config::Name;
use super::config_error;
use super::database::{self, Database};
use super::jobs::{Jobs, SqliteJobs, has_running_service};
use super::parking::ParkingStore;
use super::privilege::{self, ServiceUser};
use super::store::{DiskStore, SnapshotStore};
use super::usage::UsageStore;

const VERSION: &str = "2";
/// It lacks only what is made when it is first needed.
const PREVIOUS_VERSION: &str = "1";

/// All that the service keeps, in the folder or in a cluster's database and store.
pub(super) struct State {
    pub snapshots: Box<dyn SnapshotStore>,
    pub blobs: Box<dyn BlobStore>,
    pub jobs: Jobs,
    pub usage: Box<dyn UsageStore>,
    pub deployment: Deployment,
}

/// Says where long-lived sandboxes are recorded.
pub(super) enum Deployment {
    LoneHost(ParkingStore),
    Cluster(Arc<Cluster>),
}

/// A lone host's folder, to be copied into a cluster.
pub(super) struct HostState {
    pub database: Database,
    pub blobs: DiskBlobs,
    pub snapshots: PathBuf,
    pub parked: PathBuf,
    _handle: Arc<File>,
}

impl State {
    pub fn cluster(&self) -> Option<&Arc<Cluster>> {
        match &self.deployment {
            Deployment::Cluster(cluster) => Some(cluster),
            Deployment::LoneHost(_) => None,
        }
    }
}

impl HostState {
    pub fn tenants_with_snapshots(&self) -> Result<Vec<String>> {
        let names = fs::read_dir(&self.snapshots)
            .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
        match names {
            Ok::<Vec<_>, _>(names) => Ok(names
                .into_iter()
                .filter_map(|name| Name::try_from(name.into_string().ok()?).ok())
                .map(|name| name.0)
                .collect()),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            Err(cause) => Err(super::internal_error("list the snapshots", cause)),
        }
    }
}

pub(super) struct StateFolder {
    path: PathBuf,
    /// Opened before root is dropped, since the service's user may not be able to traverse the parent
    /// folders.
    handle: Arc<File>,
    database: Database,
}

impl StateFolder {
    /// Makes the folder for the service's user. Root touches nothing inside it.
    pub fn open(path: PathBuf, service_user: &ServiceUser) -> Result<Self> {
        let handle = Arc::new(open_or_create(&path, service_user).map_err(|cause| unusable(&path, cause))?);
        let database = Database::start(path_of(&handle), matches!(service_user, ServiceUser::Other { .. }))?;
        Ok(Self { path, handle, database })
    }

    /// What signs the tokens of sandboxes, which outlast a restart.
    pub fn secret(&self) -> Result<[u8; 32]> {
        let inside = path_of(&self.handle);
        let secret = bring_up_to_date(&inside, &self.handle).and_then(|()| read_or_make_secret(&inside));
        secret.map_err(|cause| unusable(&self.path, cause))
    }

    /// With `only_key`, this process runs only the stored jobs of the key with that name.
    pub fn into_state(self, only_key: Option<String>) -> Result<State> {
        let (inside, Self { path, handle, database }) = (path_of(&self.handle), self);
        bring_up_to_date(&inside, &handle).map_err(|cause| unusable(&path, cause))?;
        let mut jobs = SqliteJobs::new(database.clone(), &inside).map_err(|cause| unusable(&path, cause))?;
        jobs.only_key = only_key;
        Ok(State {
            snapshots: Box::new(DiskStore::new(inside.join("snapshots"), handle.clone())),
            blobs: Box::new(DiskBlobs::new(inside.join("blobs"), database.clone())),
            jobs: Jobs::new(Box::new(jobs)),
            usage: Box::new(database.clone()),
            deployment: Deployment::LoneHost(ParkingStore::new(
                DiskStore::new(inside.join("parked"), handle),
                database,
            )),
        })
    }

    /// A node keeps nothing else in the folder but the library's caches.
    pub fn into_spool(self) -> Result<Spool> {
        let (inside, Self { path, handle, .. }) = (path_of(&self.handle), self);
        bring_up_to_date(&inside, &handle).map_err(|cause| unusable(&path, cause))?;
        if inside.join("snapshots").exists() || inside.join(database::FILE).exists() {
            tracing::warn!(
                "a node does not use the jobs, snapshots and blobs in {path:?}. `stockade cluster import` copies them"
            );
        }
        Spool::open(inside.join("spool"), handle).map_err(|cause| unusable(&path, cause))
    }

    pub fn into_import(self) -> Result<(HostState, Spool)> {
        let (inside, Self { path, handle, database }) = (path_of(&self.handle), self);
        if has_running_service(&inside) {
            return Err(config_error(format!("a service is running on {path:?}"))
                .with_hint("Stop it first, which also saves its sandboxes"));
        }
        let spool = bring_up_to_date(&inside, &handle)
            .and_then(|()| Spool::open(inside.join("import"), handle.clone()));
        let (snapshots, parked) = (inside.join("snapshots"), inside.join("parked"));
        let blobs = DiskBlobs::new(inside.join("blobs"), database.clone());
        Ok((
            HostState { database, blobs, snapshots, parked, _handle: handle },
            spool.map_err(|cause| unusable(&path, cause))?,
        ))
    }
}

fn path_of(handle: &File) -> PathBuf {
    format!("/proc/self/fd/{}", handle.as_raw_fd()).into()
}

/// Whether the folder has this version. One that it cannot be brought from is an error.
fn is_up_to_date(folder: &Path) -> io::Result<bool> {
    let mut found = String::new();
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(folder.join("version"));
    match file.and_then(|file| file.take(64).read_to_string(&mut found)).map(|_| found.trim()) {
        Ok(VERSION) => Ok(true),
        Ok(PREVIOUS_VERSION) => Ok(false),
        Ok(other) => Err(io::Error::other(format!(
            "its format is version {other:?}, and this program knows {VERSION}. Run the Stockade that wrote it"
        ))),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(false),
        Err(cause) => Err(cause),
    }
}

fn bring_up_to_date(folder: &Path, handle: &File) -> io::Result<()> {
    if is_up_to_date(folder)? {
        return Ok(());
    }
    let temporary = folder.join(format!(".version-{}", std::process::id()));
    let mut file = File::create(&temporary)?;
    writeln!(file, "{VERSION}")?;
    file.sync_all()?;
    fs::rename(temporary, folder.join("version"))?;
    handle.sync_all()
}

fn read_or_make_secret(folder: &Path) -> io::Result<[u8; 32]> {
    let (path, mut secret) = (folder.join("secret"), [0; 32]);
    if !path.try_exists()? {
        getrandom::fill(&mut secret).map_err(io::Error::other)?;
        let temporary = folder.join(format!(".secret-{}", std::process::id()));
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&temporary)?;
        file.write_all(&secret).and_then(|()| file.sync_all())?;
        // Not a rename, which would replace the secret of another service that starts on this folder.
        let linked = fs::hard_link(&temporary, &path);
        fs::remove_file(temporary)?;
        linked.or_else(|cause| if cause.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(cause) })?;
    }
    let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path);
    let read = file.and_then(|mut file| file.read_exact(&mut secret));
    read.map(|()| secret).map_err(|cause| {
        io::Error::other(format!(
            "cannot read its file `secret`, which is made anew if it is deleted: {cause}"
        ))
    })
}

/// For `serve --check`. It changes nothing, and a folder that is missing passes.
pub(super) fn check(path: &Path, service_user: &ServiceUser) -> Result<()> {
    let check = || {
        let folder = open_folder(path, 0)?;
        if !needs_chown(path, &folder, service_user)? {
            check_private(&folder)?;
        }
        is_up_to_date(path).map(drop)
    };
    path.try_exists()
        .and_then(|exists| if exists { check() } else { Ok(()) })
        .map_err(|cause| unusable(path, cause))
}

pub(super) fn folder_path(named: Option<&Path>) -> Result<PathBuf> {
    named.map(Path::to_owned).or_else(default_path).ok_or_else(|| {
        config_error(
            "there is no home folder to keep snapshots in. Set XDG_STATE_HOME, or state_dir in a config",
        )
    })
}

fn default_path() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let system = || privilege::is_root().then(|| "/var/lib".into());
    Some(named.or_else(system).or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("stockade"))
}

fn open_folder(path: &Path, flags: i32) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_DIRECTORY | flags).open(path)
}

fn open_or_create(path: &Path, service_user: &ServiceUser) -> io::Result<File> {
    if let (Some(parent), false) = (path.parent(), path.try_exists()?) {
        fs::create_dir_all(parent)?;
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        File::open(parent)?.sync_all()?;
    }
    let folder = open_folder(path, 0)?;
    if let (true, ServiceUser::Other { uid, gid, .. }) =
        (needs_chown(path, &folder, service_user)?, service_user)
    {
        rustix::fs::fchmod(&folder, rustix::fs::Mode::RWXU)?;
        fchown(&folder, Some(uid.as_raw()), Some(gid.as_raw()))?;
    }
    check_private(&folder).map(|()| folder)
}

/// Only an empty folder that root owns is chowned, and never through a symlink. Any other user's is an error.
fn needs_chown(path: &Path, folder: &File, service_user: &ServiceUser) -> io::Result<bool> {
    let (ServiceUser::Other { uid, gid, .. }, found) = (service_user, folder.metadata()?) else {
        return Ok(false);
    };
    if found.uid() == uid.as_raw() {
        return Ok(false);
    }
    let unfollowed = open_folder(path, libc::O_NOFOLLOW).and_then(|folder| folder.metadata());
    let is_direct = unfollowed.is_ok_and(|it| (it.dev(), it.ino()) == (found.dev(), found.ino()));
    if is_direct && found.uid() == 0 && rustix::fs::Dir::read_from(folder)?.nth(2).is_none() {
        return Ok(true);
    }
    // Suggest chown only for a state folder. The operator may have named a shared one, such as /var/lib.
    Err(match path.join("version").exists() {
        true => io::Error::other(format!("it is another user's. Run `chown -R {uid}:{gid}` on it")),
        false => io::Error::other("it is another user's. Use a new folder inside it"),
    })
}

fn check_private(folder: &File) -> io::Result<()> {
    if folder.metadata()?.mode() & 0o002 == 0 {
        Ok(())
    } else {
        Err(io::Error::other("every user can write to it"))
    }
}

fn unusable(path: &Path, cause: io::Error) -> Error {
    config_error(format!("cannot keep state in {path:?}: {cause}"))
        .with_hint("Correct that, or name another folder with state_dir")
}
