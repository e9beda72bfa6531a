//! Reading and writing the cgroups beneath one folder.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, Dir, Mode, OFlags, Uid};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

pub(super) struct ParentCgroup {
    fd: OwnedFd,
    pub path: PathBuf,
    /// This hierarchy has no level for the sandbox: `stockade-ID/command-N` is named `stockade-ID.N`.
    pub is_flat: bool,
}

impl ParentCgroup {
    /// Opens a cgroup that this process may add cgroups to.
    pub fn open(path: &Path) -> io::Result<Self> {
        let failed = |cause| path_error(cause, "make cgroups in", path);
        let fd = rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        let fd = fd.map_err(failed)?;
        rustix::fs::accessat(&fd, "cgroup.procs", Access::EXISTS, AtFlags::empty()).map_err(failed)?;
        rustix::fs::accessat(&fd, ".", Access::WRITE_OK, AtFlags::EACCESS).map_err(failed)?;
        Ok(Self { fd, path: path.into(), is_flat: false })
    }

    pub fn make(&self, cgroup: &str) -> io::Result<()> {
        rustix::fs::mkdirat(&self.fd, &*self.name(cgroup), Mode::from_raw_mode(0o755))
            .map_err(|cause| path_error(cause, "make", &self.path.join(cgroup)))
    }

    /// Makes a cgroup that may be there already.
    pub fn ensure(&self, cgroup: &str) -> io::Result<()> {
        self.make(cgroup)
            .or_else(|cause| if cause.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(cause) })
    }

    /// Removes `cgroup` and the cgroups beneath it. One that does not exist counts as removed.
    pub fn remove(&self, cgroup: &str) -> io::Result<()> {
        let remove = || rustix::fs::unlinkat(&self.fd, &*self.name(cgroup), AtFlags::REMOVEDIR);
        match remove() {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            Err(_) => {
                self.children(cgroup)?
                    .iter()
                    .try_for_each(|child| self.remove(&format!("{cgroup}/{child}")))?;
                remove().map_err(|cause| path_error(cause, "remove", &self.path.join(&*self.name(cgroup))))
            }
        }
    }

    pub fn children(&self, cgroup: &str) -> io::Result<Vec<String>> {
        let entries = Dir::new(self.file(cgroup, ".", OFlags::DIRECTORY)?)?.flatten();
        let folders = entries.filter(|entry| entry.file_type().is_dir());
        let names = folders.filter_map(|entry| entry.file_name().to_str().map(String::from).ok());
        Ok(names.filter(|name| name != "." && name != "..").collect())
    }

    pub fn file(&self, cgroup: &str, file: &str, flags: OFlags) -> io::Result<OwnedFd> {
        let name = format!("{}/{file}", self.name(cgroup));
        rustix::fs::openat(&self.fd, &name, flags | OFlags::CLOEXEC, Mode::empty())
            .map_err(|cause| path_error(cause, "open", &self.path.join(name)))
    }

    pub fn write(&self, cgroup: &str, file: &str, value: impl Display) -> io::Result<()> {
        let value = value.to_string();
        match rustix::io::write(self.file(cgroup, file, OFlags::WRONLY)?, value.as_bytes()) {
            Ok(_) => Ok(()),
            Err(cause) => {
                Err(path_error(cause, &format!("write {value:?} to"), &self.path.join(cgroup).join(file)))
            }
        }
    }

    pub fn read(&self, cgroup: &str, file: &str) -> io::Result<String> {
        let mut text = String::with_capacity(512);
        // `take` skips the size probe that a plain file read begins with.
        File::from(self.file(cgroup, file, OFlags::RDONLY)?).take(u64::MAX).read_to_string(&mut text)?;
        Ok(text)
    }

    pub fn read_number(&self, cgroup: &str, file: &str) -> io::Result<u64> {
        let mut text = [0; 32];
        let length = rustix::io::read(self.file(cgroup, file, OFlags::RDONLY)?, &mut text)?;
        String::from_utf8_lossy(&text[..length]).trim().parse().map_err(io::Error::other)
    }

    pub fn read_field(&self, cgroup: &str, file: &str, key: &str) -> io::Result<u64> {
        Ok(parse_field(&self.read(cgroup, file)?, key).ok_or(io::ErrorKind::NotFound)?)
    }

    /// Zombies are not among them.
    pub fn processes(&self, cgroup: &str) -> io::Result<BTreeSet<i32>> {
        Ok(self.read(cgroup, "cgroup.procs")?.lines().filter_map(|pid| pid.parse().ok()).collect())
    }

    /// Lowest pid first, which is nearly always a parent. A shell that outlived its child would report that.
    pub fn signal(&self, cgroup: &str, signal: Signal) -> io::Result<()> {
        for batch in Vec::from_iter(self.processes(cgroup)?).chunks(256) {
            let pin = |&pid| Some((pid, pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?));
            let pinned = Vec::from_iter(batch.iter().filter_map(pin));
            // A pid may have been reused by a host process before its pidfd was opened. So signal only those
            // that the cgroup still lists afterwards.
            let listed = self.processes(cgroup)?;
            for (_, pidfd) in pinned.iter().filter(|(pid, _)| listed.contains(pid)) {
                let _ = pidfd_send_signal(pidfd, signal);
            }
        }
        Ok(())
    }

    fn name<'a>(&self, cgroup: &'a str) -> Cow<'a, str> {
        if self.is_flat { cgroup.replace("/command-", ".").into() } else { cgroup.into() }
    }

    /// Lets `owner` start processes in `cgroup`, as `CLONE_INTO_CGROUP` from init needs. Only `cgroup.procs`
    /// changes owner, so the limits stay the launcher's.
    pub fn delegate(&self, cgroup: &str, owner: Option<u32>) -> io::Result<()> {
        let Some(owner) = owner else { return Ok(()) };
        let procs = format!("{cgroup}/cgroup.procs");
        Ok(rustix::fs::chownat(&self.fd, procs, Some(Uid::from_raw(owner)), None, AtFlags::empty())?)
    }
}

/// The number after `key` in "key value" lines.
pub(super) fn parse_field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}

fn path_error(cause: Errno, verb: &str, path: &Path) -> io::Error {
    if [Errno::MFILE, Errno::NFILE, Errno::NOMEM].contains(&cause) {
        // `shortage_error` needs the errno, and the path has nothing to do with a shortage.
        return cause.into();
    }
    io::Error::new(cause.kind(), format!("cannot {verb} {}: {cause}", path.display()))
}
