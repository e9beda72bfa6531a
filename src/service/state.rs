//! The state folder: a file named `version`, `snapshots/TENANT/`, and the library's cache of packages.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use stockade::{Error, Result};

use super::config_error;
use super::privilege::{self, ServiceUser};
use super::store::DiskStore;

const VERSION: &str = "1";

pub(super) struct StateFolder {
    path: PathBuf,
    /// Opened before root is dropped, since the service's user may not be able to traverse the parent
    /// folders.
    handle: File,
}

impl StateFolder {
    /// Makes the folder for the service's user. Root touches nothing inside it.
    pub fn open(path: PathBuf, service_user: &ServiceUser) -> Result<Self> {
        let handle = open_or_create(&path, service_user).map_err(|cause| unusable(&path, cause))?;
        Ok(Self { path, handle })
    }

    pub fn into_store(self) -> Result<DiskStore> {
        let inside = PathBuf::from(format!("/proc/self/fd/{}", self.handle.as_raw_fd()));
        self.check_or_write_version(&inside).map_err(|cause| unusable(&self.path, cause))?;
        Ok(DiskStore::new(inside.join("snapshots"), self.handle))
    }

    fn check_or_write_version(&self, inside: &Path) -> io::Result<()> {
        let mut found = String::new();
        match File::open(inside.join("version")).and_then(|file| file.take(64).read_to_string(&mut found)) {
            Ok(_) if found.trim() == VERSION => Ok(()),
            Ok(_) => Err(io::Error::other(format!(
                "its format is version {:?}, and this program knows {VERSION}. Run the Stockade that wrote it",
                found.trim()
            ))),
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                let temporary = inside.join(format!(".version-{}", std::process::id()));
                let mut file = File::create(&temporary)?;
                writeln!(file, "{VERSION}")?;
                file.sync_all()?;
                fs::rename(temporary, inside.join("version"))?;
                self.handle.sync_all()
            }
            Err(cause) => Err(cause),
        }
    }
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

fn open_or_create(path: &Path, service_user: &ServiceUser) -> io::Result<File> {
    let open = |flags| File::options().read(true).custom_flags(libc::O_DIRECTORY | flags).open(path);
    if let (Some(parent), false) = (path.parent(), path.exists()) {
        fs::create_dir_all(parent)?;
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        File::open(parent)?.sync_all()?;
    }
    let mut folder = open(0)?;
    if let ServiceUser::Other { uid, gid, .. } = service_user
        && folder.metadata()?.uid() != uid.as_raw()
    {
        // Suggest chown only for a state folder. The operator may have named a shared one, such as /var/lib.
        let wrong_owner = || match path.join("version").exists() {
            true => io::Error::other(format!("it is another user's. Run `chown -R {uid}:{gid}` on it")),
            false => io::Error::other("it is another user's. Use a new folder inside it"),
        };
        // Only an empty folder that root owns is chowned, and never through a symlink.
        folder = open(libc::O_NOFOLLOW).map_err(|_| wrong_owner())?;
        let mut names = rustix::fs::Dir::read_from(&folder)?;
        if folder.metadata()?.uid() != 0 || names.nth(2).is_some() {
            return Err(wrong_owner());
        }
        rustix::fs::fchmod(&folder, rustix::fs::Mode::RWXU)?;
        fchown(&folder, Some(uid.as_raw()), Some(gid.as_raw()))?;
    }
    if folder.metadata()?.mode() & 0o002 != 0 {
        return Err(io::Error::other("every user can write to it"));
    }
    Ok(folder)
}

fn unusable(path: &Path, cause: io::Error) -> Error {
    config_error(format!("cannot keep state in {path:?}: {cause}"))
        .with_hint("Correct that, or name another folder with state_dir")
}
