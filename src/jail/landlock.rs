//! Enforces the mount plan a second time, so that it holds even if a mount leaks into the sandbox.

use std::os::fd::{AsFd, IntoRawFd};

use landlock::{
    ABI, Access as _, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, RulesetStatus, Scope,
};
use nix::errno::Errno;
use rustix::fs::{FileType, fstat};

use super::mounts;
use crate::error::Context;
use crate::wire::Access;
use crate::{Error, Layer, Result};

/// ABI 1 cannot allow a rename between folders, which ordinary programs need.
const OLDEST_ABI: i32 = 2;
const NEWEST_ABI: ABI = ABI::V10;
const FIX: &str = "use Linux 5.19 or later with landlock in its lsm= list";

/// What the guest may do beneath one node of its tree.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum PathRights {
    List,
    Host(Access),
    Tmpfs,
    Proc,
}

/// The newest ABI that both the kernel and this build know.
pub(super) fn probe_abi() -> Result<u32> {
    const VERSION: u32 = 1;
    // SAFETY: with this flag the call reads no attributes and only returns a number.
    let answer = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0_usize, 0_usize, VERSION) };
    let abi = Errno::result(answer).applying(Layer::Landlock, "find Landlock in this kernel", FIX)?;
    match i32::try_from(abi) {
        Ok(abi @ OLDEST_ABI..) => Ok(abi.min(NEWEST_ABI as i32).cast_unsigned()),
        _ => Err(Error::unavailable(
            Layer::Landlock,
            format!("the kernel has ABI {abi}, and 2 is needed"),
            FIX,
        )),
    }
}

/// A ruleset being filled. It is empty when the operator has waived the layer.
pub(super) struct LandlockRules(Option<(ABI, RulesetCreated)>);

impl LandlockRules {
    /// Handles every file right and scope of `abi`. The network rights name single ports and so cannot allow
    /// all of loopback. The network is left to its namespace.
    pub fn new(abi: Option<u32>) -> Result<Self> {
        let Some(abi) = abi.map(|abi| ABI::from(abi.cast_signed())) else { return Ok(Self(None)) };
        let create = || {
            let mut ruleset = new_ruleset().handle_access(AccessFs::from_all(abi))?;
            if !Scope::from_all(abi).is_empty() {
                ruleset = ruleset.scope(Scope::from_all(abi))?;
            }
            ruleset.create()
        };
        Ok(Self(Some((abi, create().applying(Layer::Landlock, "make a ruleset", FIX)?))))
    }

    pub fn grant(&mut self, fd: impl AsFd, wanted: PathRights) -> Result<()> {
        use AccessFs::*;
        let Some((abi, ruleset)) = &mut self.0 else { return Ok(()) };
        let rights: BitFlags<AccessFs> = match wanted {
            PathRights::List => ReadDir.into(),
            PathRights::Host(Access::Read) => ReadFile | ReadDir | Execute,
            PathRights::Host(Access::Device) => ReadFile | WriteFile | IoctlDev,
            // Without ResolveUnix, a host's socket in the folder is out of reach and the guest's own are not.
            PathRights::Host(Access::Write | Access::Review) | PathRights::Tmpfs => {
                !(MakeChar | MakeBlock | IoctlDev | ResolveUnix)
            }
            // Programs name their threads by writing to /proc.
            PathRights::Proc => ReadFile | ReadDir | WriteFile | Truncate,
        };
        let is_folder = FileType::from_raw_mode(fstat(&fd).doing("inspect a mount")?.st_mode).is_dir();
        let known = if is_folder { AccessFs::from_all(*abi) } else { AccessFs::from_file(*abi) };
        ruleset.add_rule(PathBeneath::new(fd, rights & known)).applying(
            Layer::Landlock,
            "add a rule",
            FIX,
        )?;
        Ok(())
    }

    /// POSIX message queues are files of the IPC namespace, on a filesystem that is mounted nowhere.
    pub fn grant_message_queues(&mut self) -> Result<()> {
        match self.0.as_ref().map(|_| mounts::new("mqueue", &[], mounts::NOEXEC)) {
            // Init leaves it open, because closing it would wait for an RCU grace period.
            Some(Ok(queues)) => self.grant(&queues, PathRights::Tmpfs).map(|()| _ = queues.into_raw_fd()),
            // A kernel may have none, and without the grant the guest only has less.
            _ => Ok(()),
        }
    }

    /// Confines init, and so every command. They share its scopes, and can signal each other.
    pub fn enforce(self) -> Result<()> {
        self.0.map_or(Ok(()), |(_, ruleset)| enforce(ruleset))
    }
}

/// Puts a command in a domain beneath init's. Landlock then keeps it from tracing init, or opening
/// init's descriptors and executable through /proc. It takes away nothing else that init has.
pub(super) fn enter_nested_domain() -> Result<()> {
    let root = PathFd::new("/").applying(Layer::Landlock, "open the root", FIX)?;
    // Every ruleset forbids moves between folders unless it allows them.
    let ruleset = new_ruleset()
        .handle_access(AccessFs::Refer)
        .and_then(Ruleset::create)
        .and_then(|ruleset| ruleset.add_rule(PathBeneath::new(root, AccessFs::Refer)));
    enforce(ruleset.applying(Layer::Landlock, "make a ruleset", FIX)?)
}

/// The crate's default is best effort, which reports success even on a kernel without Landlock.
fn new_ruleset() -> Ruleset {
    Ruleset::default().set_compatibility(CompatLevel::HardRequirement)
}

fn enforce(ruleset: RulesetCreated) -> Result<()> {
    match ruleset.restrict_self().applying(Layer::Landlock, "enforce the rules", FIX)?.ruleset {
        RulesetStatus::FullyEnforced => Ok(()),
        status => Err(Error::unavailable(Layer::Landlock, format!("the rules are {status:?}"), FIX)),
    }
}
