//! Checks from inside a sandbox that each layer works. A probe does no harm even if its layer is broken.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use stockade::{CgroupVersion, Command, ExecOutput, Layer, Limit, Limits, Result, Sandbox, Status};

pub const FIX: &str = "check that /bin/sh and coreutils are installed. If they are, run no untrusted code on \
                       this host, and report this as a bug in Stockade";

/// The evidence that a layer holds, or what is wrong with it.
type ProbeResult = Result<String, String>;

pub fn shell(script: &str) -> Command {
    Command::new("/bin/sh").args(["-c", script])
}

pub async fn probe(layer: Layer, sandbox: &Sandbox) -> Result<ProbeResult> {
    let run = |script| sandbox.exec(shell(script));
    Ok(match layer {
        Layer::Namespaces => namespaces(&run("readlink /proc/self/ns/*").await?),
        Layer::Identity => identity(&run("cat /proc/self/status /proc/self/uid_map").await?),
        Layer::Root => root(&run("stat -c %d:%i / && cat /proc/self/mounts").await?),
        Layer::Landlock => landlock(&run("true").await?),
        // Device 0:0 is a whiteout, which needs no capability and opens nothing.
        Layer::Seccomp => seccomp(&run("mknod probe c 0 0").await?),
        Layer::Cgroup => {
            let hog = shell("exec dd if=/dev/zero of=/dev/null bs=64M count=1");
            let forks = shell("for i in 1 2 3 4 5 6 7 8; do sleep 5 & done");
            // Where sh is Bash, it retries a refused fork for many seconds.
            let few = Limits::new().processes(4).timeout(Duration::from_secs(2));
            let hog = sandbox.exec(hog.limits(Limits::new().memory(16 << 20))).await?;
            cgroup(&hog, &sandbox.exec(forks.limits(few)).await?)
        }
        _ => Err("there is no probe for this layer".into()),
    })
}

fn require(holds: bool, fault: impl Into<String>) -> Result<(), String> {
    if holds { Ok(()) } else { Err(fault.into()) }
}

fn stdout_of(out: &ExecOutput) -> Result<String, String> {
    require(out.success(), format!("the probe ended with {}: {:?}", out.exit_code, out.stderr.text()))?;
    Ok(out.stdout.text().into())
}

fn namespaces(out: &ExecOutput) -> ProbeResult {
    let inside = stdout_of(out)?;
    for name in ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"] {
        let ours = std::fs::read_link(format!("/proc/self/ns/{name}"))
            .map_err(|cause| format!("cannot read the host's {name} namespace: {cause}"))?;
        let theirs = inside.lines().find(|line| line.starts_with(&format!("{name}:")));
        let differs = theirs.is_some_and(|theirs| ours.as_os_str() != theirs);
        require(differs, format!("the guest has no {name} namespace of its own"))?;
    }
    Ok(format!("{} all differ from the host's", out.enforced.namespaces.join(", ")))
}

fn identity(out: &ExecOutput) -> ProbeResult {
    let text = stdout_of(out)?;
    let field = |name: &str| {
        let mut lines = text.lines().map(str::split_whitespace);
        lines.find_map(|mut words| words.next().filter(|first| *first == name).and(words.next()))
    };
    for set in ["CapInh:", "CapPrm:", "CapEff:", "CapBnd:", "CapAmb:"] {
        let is_empty = field(set).is_some_and(|mask| u64::from_str_radix(mask, 16) == Ok(0));
        require(is_empty, format!("the guest has capabilities in {}", set.trim_end_matches(':')))?;
    }
    require(field("NoNewPrivs:") == Some("1"), "the guest could gain privileges")?;
    // A line of the uid map starts with the uid inside.
    let uids = field("Uid:").and_then(|inside| Some((inside, field(inside)?)));
    let (inside, outside) = uids.ok_or("the guest's uid is not mapped")?;
    require(inside != "0" && outside != "0", "the guest is root")?;
    Ok(format!("uid {inside} inside and {outside} outside, no capabilities, no_new_privs"))
}

fn root(out: &ExecOutput) -> ProbeResult {
    let text = stdout_of(out)?;
    let ours = std::fs::metadata("/").map_err(|cause| format!("cannot inspect the host's root: {cause}"))?;
    let is_ours = text.lines().next() == Some(&format!("{}:{}", ours.dev(), ours.ino()));
    require(!is_ours, "the guest has the host's root")?;
    let mounts = Vec::from_iter(text.lines().filter_map(|line| match Vec::from_iter(line.split(' '))[..] {
        [_, mount_point, _, options, ..] => {
            Some((mount_point, options.split(',').any(|option| option == "ro")))
        }
        _ => None,
    }));
    require(
        mounts.iter().rfind(|(mount_point, _)| *mount_point == "/").is_some_and(|top| top.1),
        "/ is not read-only",
    )?;
    for (mount_point, is_read_only) in
        mounts.iter().filter(|(mount_point, _)| Path::new(mount_point).starts_with("/usr"))
    {
        require(*is_read_only, format!("{mount_point} is not read-only"))?;
    }
    Ok("a root of its own, with / and /usr read-only".into())
}

fn landlock(out: &ExecOutput) -> ProbeResult {
    stdout_of(out)?;
    let abi = out.enforced.landlock_abi.ok_or("no rules were enforced")?;
    Ok(format!("the kernel enforces the rules at ABI {abi}"))
}

fn seccomp(out: &ExecOutput) -> ProbeResult {
    let refused = out.denials.iter().find(|denial| denial.name.contains("mknod")).filter(|_| !out.success());
    let refused =
        refused.ok_or_else(|| format!("making a device was not refused: {:?}", out.stderr.text()))?;
    Ok(format!("{} of a device was refused and recorded", refused.name))
}

fn cgroup(hog: &ExecOutput, forks: &ExecOutput) -> ProbeResult {
    let fault =
        format!("using 64MiB under a limit of 16MiB ended as {:?}: {:?}", hog.status, hog.stderr.text());
    require(hog.status == Status::MemoryLimit, fault)?;
    require(forks.limits_hit.contains(&Limit::Processes), "8 processes started under a limit of 4")?;
    let version = if hog.enforced.cgroup == Some(CgroupVersion::V1) { "v1" } else { "v2" };
    Ok(format!("{version}: a memory hog was killed, and a fork past the limit was refused"))
}
