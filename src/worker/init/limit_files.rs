//! What a guest reads about the size of its machine: the limits of the command that started last.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::time::UNIX_EPOCH;

use super::affinity::Affinity;
use crate::wire::{CommandLimits, LimitFile, usable_cpus};

/// What `free`, psutil and their like look for. The sandbox has no swap, and nothing counts its use of memory here.
const EMPTY_FIELDS: &str =
    "Buffers Cached SwapCached Active Inactive SwapTotal SwapFree Dirty Shmem Slab SReclaimable";
const CPU_PERIOD: f64 = 100_000.0;

pub(super) struct LimitView {
    files: Vec<(LimitFile, File)>,
    /// The kernel's, and the entries that have been read from it.
    cpuinfo: Option<BufReader<File>>,
    processors: Vec<String>,
    shown: Option<CommandLimits>,
    /// Without cgroups, no limit on memory applies.
    has_cgroups: bool,
    host_memory: u64,
    pub host_cpus: u32,
    pub affinity: Affinity,
}

impl LimitView {
    pub fn new(files: Vec<(LimitFile, File)>, cpuinfo: Option<File>, has_cgroups: bool) -> Self {
        let (cpuinfo, host_memory) = (cpuinfo.map(BufReader::new), rustix::system::sysinfo().totalram);
        Self {
            files,
            cpuinfo,
            processors: Vec::new(),
            shown: None,
            has_cgroups,
            host_memory,
            host_cpus: usable_cpus(),
            affinity: Affinity::new(),
        }
    }

    /// In bytes.
    pub fn memory(&self, limits: &CommandLimits) -> u64 {
        if self.has_cgroups { limits.memory.min(self.host_memory) } else { self.host_memory }
    }

    /// What a command may plan to allocate. The rest is for the files that it writes, which count as its memory too.
    pub fn free_memory(&self, limits: &CommandLimits) -> u64 {
        self.memory(limits) / 2
    }

    pub fn show(&mut self, limits: &CommandLimits) -> io::Result<()> {
        let before = self.shown.replace(*limits);
        if before.is_some_and(|before| before.has_same_cgroup_limits(limits)) {
            return Ok(());
        }
        let cpus = limits.thread_count_on(self.host_cpus);
        self.read_processors(cpus as usize)?;
        for (kind, file) in &self.files {
            let text = self.text(*kind, limits, cpus);
            file.write_all_at(text.as_bytes(), 0)?;
            before.map_or(Ok(()), |_| file.set_len(text.len() as u64))?;
        }
        Ok(())
    }

    fn text(&self, kind: LimitFile, limits: &CommandLimits, cpus: u32) -> String {
        let or_max = |limit: Option<String>| limit.filter(|_| self.has_cgroups).unwrap_or("max".into());
        match kind {
            LimitFile::MemoryMax => or_max(Some(limits.memory.to_string())) + "\n",
            LimitFile::CpuMax => {
                format!(
                    "{} {CPU_PERIOD}\n",
                    or_max(limits.cpus.map(|cpus| format!("{:.0}", cpus * CPU_PERIOD)))
                )
            }
            LimitFile::PidsMax => format!("{}\n", limits.processes),
            LimitFile::MemInfo => {
                let free = self.free_memory(limits) >> 10;
                let whole =
                    [("MemTotal", self.memory(limits) >> 10), ("MemFree", free), ("MemAvailable", free)];
                let fields = whole.into_iter().chain(EMPTY_FIELDS.split(' ').map(|name| (name, 0)));
                fields.map(|(name, size)| format!("{:<16}{size:>8} kB\n", format!("{name}:"))).collect()
            }
            LimitFile::CpusOnline if cpus == 1 => "0\n".into(),
            LimitFile::CpusOnline => format!("0-{}\n", cpus - 1),
            LimitFile::CpuInfo => self.processors.iter().take(cpus as usize).cloned().collect(),
            LimitFile::Stat => {
                let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
                let boot = now.saturating_sub(rustix::system::sysinfo().uptime.unsigned_abs());
                let names = [" ".into()].into_iter().chain((0..cpus).map(|cpu| cpu.to_string()));
                let times: String =
                    names.map(|name: String| format!("cpu{name}{}\n", " 0".repeat(10))).collect();
                format!(
                    "{times}intr 0\nctxt 0\nbtime {boot}\nprocesses 0\nprocs_running 1\nprocs_blocked 0\n"
                )
            }
        }
    }

    /// The kernel makes each entry as it is read, so the rest of a large host's cost nothing.
    fn read_processors(&mut self, count: usize) -> io::Result<()> {
        let Some(cpuinfo) = &mut self.cpuinfo else { return Ok(()) };
        while self.processors.len() < count {
            let mut entry = String::new();
            // An empty line ends each.
            while cpuinfo.read_line(&mut entry)? > 1 {}
            self.processors.push(entry);
        }
        Ok(())
    }
}
