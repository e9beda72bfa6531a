//! The host's cgroups, read without the crate's help so that the two can disagree.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use stockade::CgroupVersion;

const CONTROLLERS: [&str; 4] = ["memory", "pids", "cpu", "cpuacct"];
/// On v2, the leaf for a command whose sandboxes go beside it.
const CALLER: &str = "caller";

pub fn named_parent() -> Option<PathBuf> {
    std::env::var_os("STOCKADE_TEST_CGROUP").filter(|path| !path.is_empty()).map(Into::into)
}

pub fn version() -> CgroupVersion {
    if locate(std::process::id(), Some("memory")).is_some() { CgroupVersion::V1 } else { CgroupVersion::V2 }
}

/// The folder of a process's cgroup for `controller`.
pub fn folder_of(pid: u32, controller: &str) -> PathBuf {
    locate(pid, (version() == CgroupVersion::V1).then_some(controller)).unwrap()
}

/// The cgroups that a launcher has now, or has left. Their names hold its pid.
pub struct OfLauncher {
    parents: Vec<PathBuf>,
    pid: String,
}

impl OfLauncher {
    pub fn new(pid: u32) -> Self {
        let mut parents = parents(pid);
        for parent in parents.iter_mut().filter(|parent| parent.ends_with("stockade-self")) {
            parent.pop();
        }
        Self { parents, pid: pid.to_string() }
    }

    /// One for each sandbox, in each hierarchy.
    pub fn list(&self) -> Vec<PathBuf> {
        let is_its = |folder: &PathBuf| {
            let name = folder.file_name().unwrap().to_string_lossy();
            matches!(name.split('-').collect::<Vec<_>>()[..], ["stockade", _, pid, _] if pid == self.pid)
        };
        self.parents.iter().flat_map(|parent| subfolders(parent)).filter(is_its).collect()
    }

    /// Those, and all that are beneath them.
    pub fn count(&self) -> usize {
        self.list().iter().flat_map(|folder| tree(folder)).count()
    }
}

/// A cgroup of the test's own, which holds one command and all that it makes.
pub struct Cgroup {
    folders: Vec<PathBuf>,
}

impl Cgroup {
    /// `None`, after a [`skip`](super::skip), where the test may not make one.
    pub fn new() -> Option<Self> {
        let mut this = Self { folders: Vec::new() };
        let name = format!("test-{}", super::unique());
        let made = parents(std::process::id()).into_iter().try_for_each(|parent| {
            if version() == CgroupVersion::V2 {
                enable_controllers(&parent)?;
            }
            fs::create_dir(parent.join(&name))?;
            this.folders.push(parent.join(&name));
            this.entrances().iter().try_for_each(fs::create_dir_all)
        });
        if let Err(cause) = &made {
            super::skip(&format!(
                "cannot make a cgroup ({cause}): name an empty, delegated one in STOCKADE_TEST_CGROUP"
            ));
        }
        made.ok().map(|()| this)
    }

    /// The folders that a command joins before it starts.
    pub fn entrances(&self) -> Vec<PathBuf> {
        self.parent().map_or_else(|| self.folders.clone(), |parent| vec![parent.join(CALLER)])
    }

    /// For `--cgroup-parent`. On v1, sandboxes go beneath the command's cgroups without it.
    pub fn parent(&self) -> Option<&Path> {
        (version() == CgroupVersion::V2).then(|| self.folders[0].as_path())
    }

    pub fn hand_to(&self, uid: u32) {
        for folder in self.all() {
            let files = ["", "cgroup.procs", "tasks", "cgroup.subtree_control"].map(|file| folder.join(file));
            for path in files.iter().filter(|path| path.exists()) {
                std::os::unix::fs::chown(path, Some(uid), Some(uid)).unwrap();
            }
        }
    }

    pub fn processes(&self) -> Vec<u32> {
        let lists = self.all().filter_map(|folder| fs::read_to_string(folder.join("cgroup.procs")).ok());
        lists.collect::<String>().lines().map(|pid| pid.parse().unwrap()).collect()
    }

    /// The cgroups that something other than the test made in it.
    pub fn additions(&self) -> Vec<PathBuf> {
        self.all().filter(|folder| !self.folders.contains(folder) && !folder.ends_with(CALLER)).collect()
    }

    /// Waits for its last process to end. Nothing can tidy up after that, so nothing may be left.
    #[track_caller]
    pub fn assert_left_clean(&self) {
        super::wait_until("the test's cgroup has no process", || self.processes().is_empty());
        assert_eq!(self.additions(), Vec::<PathBuf>::new());
    }

    fn all(&self) -> impl Iterator<Item = PathBuf> {
        self.folders.iter().flat_map(|folder| tree(folder))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let start = Instant::now();
        while self.all().filter(|folder| fs::remove_dir(folder).is_err() && folder.exists()).count() > 0
            && start.elapsed() < super::WAIT_TIMEOUT
        {
            std::thread::sleep(super::POLL);
        }
    }
}

/// Whether a process's cgroup keeps it from using swap to get past its memory limit.
pub fn counts_swap(pid: u32) -> bool {
    let read = |file| fs::read_to_string(folder_of(pid, "memory").join(file)).ok();
    match version() {
        CgroupVersion::V1 => read("memory.memsw.limit_in_bytes") == read("memory.limit_in_bytes"),
        _ => read("memory.swap.max").as_deref() == Some("0\n"),
    }
}

/// How many CPUs' worth of time a process's cgroup may use, if there is a limit.
pub fn cpu_rate(pid: u32) -> Option<f64> {
    let read = |file| fs::read_to_string(folder_of(pid, "cpu").join(file)).unwrap();
    let text = match version() {
        CgroupVersion::V1 => read("cpu.cfs_quota_us") + &read("cpu.cfs_period_us"),
        _ => read("cpu.max"),
    };
    let mut numbers = text.split_whitespace().map(|number| number.parse::<u32>().ok().map(f64::from));
    Some(numbers.next()?? / numbers.next()??)
}

/// Where a launcher that is in the same cgroups as `pid` makes its own.
fn parents(pid: u32) -> Vec<PathBuf> {
    let mut folders =
        named_parent().map_or_else(|| CONTROLLERS.map(|name| folder_of(pid, name)).into(), |p| vec![p]);
    folders.dedup();
    folders
}

fn locate(pid: u32, controller: Option<&str>) -> Option<PathBuf> {
    let has = |list: &str| list.split(',').any(|name| name == controller.unwrap_or(""));
    let membership = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
    let (_, group) = membership
        .lines()
        .filter_map(|line| line.split_once(':')?.1.split_once(':'))
        .find(|(list, _)| has(list))?;
    fs::read_to_string("/proc/self/mountinfo").unwrap().lines().rev().find_map(|line| {
        let (place, filesystem) = line.split_once(" - cgroup")?;
        let is_it = if controller.is_some() {
            has(filesystem.rsplit(' ').next()?)
        } else {
            filesystem.starts_with('2')
        };
        let mut place = place.split(' ').skip(3).map(Path::new);
        let (root, point) = (place.next()?, place.next()?);
        Some(point.join(Path::new(group).strip_prefix(root).ok()?)).filter(|_| is_it)
    })
}

/// In one write, which the kernel refuses whole if `parent` has processes.
fn enable_controllers(parent: &Path) -> std::io::Result<()> {
    fs::write(parent.join("cgroup.subtree_control"), "+memory +pids +cpu")
}

fn subfolders(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| path.is_dir())
}

/// Children come before their parents.
fn tree(folder: &Path) -> Vec<PathBuf> {
    subfolders(folder).flat_map(|child| tree(&child)).chain([folder.into()]).collect()
}
