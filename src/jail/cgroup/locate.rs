//! Finds the cgroup hierarchies, and this process's place in each.

use std::io;
use std::path::{Path, PathBuf};

use crate::jail::process::read_text;

pub(super) struct CgroupMounts {
    mountinfo: String,
    membership: String,
}

struct MountEntry<'a> {
    /// The cgroup that is at the mount point: not "/" in some containers.
    root: &'a Path,
    point: PathBuf,
    /// `None` on v2.
    controllers: Option<&'a str>,
}

impl CgroupMounts {
    pub fn read() -> io::Result<Self> {
        Ok(Self {
            mountinfo: read_text("/proc/self/mountinfo")?,
            membership: read_text("/proc/self/cgroup")?,
        })
    }

    /// The folder of `parent`, or of this process's cgroup, for a v1 controller or (`None`) on v2.
    ///
    /// A parent is a folder in any hierarchy, or a cgroup's path as /proc/self/cgroup spells it.
    pub fn find(&self, controller: Option<&str>, parent: Option<&Path>) -> Option<PathBuf> {
        let has = |list: &str| list.split(',').any(|name| Some(name) == controller);
        let cgroup = match parent {
            Some(parent) => self
                .mounts()
                .filter_map(|mount| {
                    Some((mount.root.join(parent.strip_prefix(&mount.point).ok()?), mount.point))
                })
                .max_by_key(|(_, point)| point.as_os_str().len())
                .map_or_else(|| Path::new("/").join(parent), |(cgroup, _)| cgroup),
            None => self.membership.lines().find_map(|line| {
                let (controllers, cgroup) = line.split_once(':')?.1.split_once(':')?;
                (has(controllers) || controller.is_none() && controllers.is_empty()).then(|| cgroup.into())
            })?,
        };
        // A later mount may cover an earlier one.
        self.mounts()
            .filter(|mount| mount.controllers.map_or(controller.is_none(), has))
            .filter_map(|mount| Some(mount.point.join(cgroup.strip_prefix(mount.root).ok()?)))
            .next_back()
    }

    fn mounts(&self) -> impl DoubleEndedIterator<Item = MountEntry<'_>> {
        self.mountinfo.lines().filter_map(|line| {
            let (place, filesystem) = line.split_once(" - cgroup")?;
            let mut place = place.split(' ').skip(3);
            let (root, point) = (Path::new(place.next()?), place.next()?.replace("\\040", " ").into());
            let controllers = if filesystem.starts_with('2') { None } else { filesystem.rsplit(' ').next() };
            Some(MountEntry { root, point, controllers })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(mounted: &CgroupMounts, controller: Option<&str>, parent: Option<&str>) -> Option<String> {
        let folder = mounted.find(controller, parent.map(Path::new))?;
        Some(folder.to_str()?.trim_end_matches('/').into())
    }

    #[test]
    fn finds_each_hierarchy_of_a_hybrid_host() {
        let mounted = CgroupMounts {
            mountinfo: "1 0 0:1 / /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n\
                        2 0 0:2 /docker/a /cg/memory rw shared:1 - cgroup cgroup rw,memory\n\
                        3 0 0:3 / /cg/unified rw - cgroup2 cgroup2 rw,nsdelegate\n"
                .into(),
            membership: "2:memory:/docker/a/job\n1:cpu,cpuacct:/\n0::/user.slice\n".into(),
        };
        assert_eq!(find(&mounted, Some("memory"), None).unwrap(), "/cg/memory/job");
        assert_eq!(find(&mounted, Some("cpuacct"), None).unwrap(), "/cg/cpu,cpuacct");
        assert_eq!(find(&mounted, None, None).unwrap(), "/cg/unified/user.slice");
        assert_eq!(find(&mounted, Some("pids"), None), None);
        assert_eq!(find(&mounted, Some("cpu"), Some("/cg/unified/x")).unwrap(), "/cg/cpu,cpuacct/x");
        assert_eq!(find(&mounted, None, Some("a/b")).unwrap(), "/cg/unified/a/b");
    }
}
