//! A handle on one live sandbox.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::background::ProcessTable;
use super::child::ChildIo;
use super::environment::Environment;
use super::images::{RootImage, StoredState};
use super::job::Job;
use super::launcher::Launcher;
use super::pause::PauseClock;
use super::pipe::SpliceGate;
use super::planner::SandboxSpec;
use super::ports::PortSlots;
use super::prewarm::Prewarmed;
use super::process::{Process, ProcessSockets};
use super::programs::Programs;
use super::review::Review;
use super::shell::ShellState;
use super::{Child, Stockade, ipc, job};
use crate::egress::Egress;
use crate::error::Context;
use crate::packages::InstallOutcome;
use crate::supervisor::files::FileState;
use crate::wire::{
    Channel, CommandLimits, CommandSpec, HOME, HostLayers, KillOnDrop, Plan, Role, SandboxControl, User,
};
use crate::{Error, ExecOutput, Policy, Result, Task};

/// A sandbox that keeps its files between commands. Cloning is cheap, and it stops with its last clone.
#[derive(Debug, Clone)]
pub struct Sandbox(Arc<Shared>, Option<Arc<StopOnDrop>>, FileAccess);

/// How one handle's file calls are made.
#[derive(Debug, Clone, Default)]
struct FileAccess {
    /// Whom they run as, in place of the default user.
    user: Option<String>,
    /// Its maker holds the sandbox's file lock and its pause, so they take neither.
    is_exclusive: bool,
    /// It is a job's own, so its processes are part of that one use.
    is_for_job: bool,
}

/// Shared by the caller's handles. The tasks that serve background processes have handles without it, or they
/// would keep the sandbox alive.
#[derive(Debug)]
struct StopOnDrop(Weak<Shared>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        if let Some(shared) = self.0.upgrade() {
            shared.failure.get_or_init(Error::stopped);
            shared.channel.0.shutdown_write();
        }
    }
}

/// An engine's sandboxes that have reviewed folders.
#[derive(Debug, Default)]
pub(super) struct ReviewedSandboxes(Mutex<Vec<Weak<Shared>>>);

impl ReviewedSandboxes {
    pub async fn stop_all(&self) {
        let all = self.0.lock().map(|mut all| std::mem::take(&mut *all)).unwrap_or_default();
        for shared in all.iter().filter_map(Weak::upgrade) {
            Sandbox(shared, None, FileAccess::default()).stop().await;
        }
    }
}

#[derive(Debug)]
struct Shared {
    stockade: Stockade,
    launcher: Arc<Launcher>,
    channel: KillOnDrop,
    spec: SandboxSpec,
    stored_state: StoredState,
    programs: Programs,
    egress: Option<Egress>,
    failure: OnceLock<Error>,
    file_state: FileState,
    pause_clock: PauseClock,
    splice_gate: Arc<SpliceGate>,
    /// Counts the jobs, and the processes that were started for anything else, since it was given to its caller.
    uses: AtomicU64,
    processes: ProcessTable,
    shell: ShellState,
    ports: PortSlots,
    review: OnceLock<Review>,
    /// The prewarmed process for its first command.
    prewarmed: Mutex<Option<Prewarmed>>,
}

impl Sandbox {
    /// Runs a [`Command`](crate::Command) or a [`Program`](crate::Program) to its end. What it leaves running
    /// ends with it, unless the policy [keeps](crate::Background::Keep) that. Dropping the future kills all of it.
    pub async fn exec(&self, task: impl Into<Task>) -> Result<ExecOutput> {
        job::run(self, Job::new(self.policy(), task.into())?, ChildIo::default()).await
    }

    /// Starts a command or a program, with its output as events and its input open.
    pub async fn spawn(&self, task: impl Into<Task>) -> Result<Child> {
        Child::start(self.clone(), Job::new(self.policy(), task.into())?, false).await
    }

    /// Kills everything in the sandbox, for all of its clones, and waits until nothing of it is left. Any
    /// held-back [changes](Self::changes) are stored first.
    pub async fn stop(&self) {
        match self.review() {
            Some(review) => Box::pin(review.stop(self)).await,
            None => self.kill().await,
        }
    }

    pub(super) async fn kill(&self) {
        if !self.is_stopped() {
            self.0.failure.get_or_init(Error::stopped);
        }
        self.0.channel.0.shutdown_write();
        self.stopped().await;
    }

    /// Resolves once the sandbox is gone, for any reason, such as the end of its
    /// [`lifetime`](Policy::lifetime). Every later call is then an error.
    pub async fn stopped(&self) {
        while let Ok(Some(answer)) = ipc::receive::<Result<()>>(&self.0.channel.0).await {
            if let Err(error) = answer.message {
                self.0.failure.get_or_init(|| error);
            }
        }
    }

    /// Whether it has stopped or is stopping. That tells a sandbox that is gone from a missing file,
    /// which are both [`NotFound`](crate::ErrorCode::NotFound).
    pub fn is_stopped(&self) -> bool {
        loop {
            match self.0.channel.0.try_receive::<Result<()>>() {
                Ok(Some(answer)) => drop(answer.message.map_err(|error| self.0.failure.set(error))),
                Ok(None) => return true,
                Err(_) => return self.0.failure.get().is_some(),
            }
        }
    }

    /// The bytes of memory that outlast its commands: its files, shared memory, the kernel's records of them,
    /// and the output of its background processes. Without cgroups, that is not known.
    pub async fn memory_held(&self) -> Result<Option<u64>> {
        let answer = ipc::ask(&self.0.channel.0, &SandboxControl::MeasureMemory).await;
        let held: Option<u64> = answer.doing("read from the launcher")?.ok_or_else(|| self.failure())?;
        Ok(held.map(|bytes| bytes + self.0.processes.bytes_held()))
    }

    /// The layers that its commands get, as each result shows them.
    pub fn enforced(&self) -> crate::Enforced {
        super::verdict::enforced(self.host(), self.image())
    }

    /// Where commands start, and what a relative path in a file call is beneath: `/workspace`, or an image's `WORKDIR`.
    pub fn workspace(&self) -> &Path {
        &self.0.file_state.workspace
    }

    /// Whether its workspace is a host folder.
    #[doc(hidden)]
    pub fn is_workspace_on_host(&self) -> bool {
        self.0.file_state.is_on_host()
    }

    /// The default user's home folder: `/home/sandbox`, or the one that an image gives.
    pub fn home(&self) -> &Path {
        self.environment().variables().get(OsStr::new("HOME")).map_or(HOME.as_ref(), Path::new)
    }

    pub(super) fn shared_image(&self) -> Option<&Arc<RootImage>> {
        self.0.spec.image.as_ref()
    }

    pub(super) fn image(&self) -> Option<&RootImage> {
        self.0.spec.image.as_deref()
    }

    pub(super) fn with_review(self, review: Review) -> Self {
        self.0.review.get_or_init(|| review);
        if let Ok(mut reviewed) = self.0.stockade.engine.reviewed.0.lock() {
            reviewed.retain(|other| other.strong_count() > 0);
            reviewed.push(Arc::downgrade(&self.0));
        }
        self
    }

    pub(super) fn review(&self) -> Option<&Review> {
        self.0.review.get()
    }

    pub(super) fn stored_state(&self) -> &StoredState {
        &self.0.stored_state
    }

    pub(super) fn new(
        stockade: Stockade,
        launcher: Arc<Launcher>,
        channel: Channel,
        spec: &SandboxSpec,
    ) -> Self {
        let file_state = spec.file_state();
        Self::owning(Arc::new(Shared {
            egress: spec.egress(&stockade),
            stockade,
            launcher,
            channel: KillOnDrop(channel),
            prewarmed: Mutex::default(),
            spec: spec.clone(),
            stored_state: StoredState::default(),
            programs: Programs::new(spec),
            failure: OnceLock::new(),
            file_state,
            pause_clock: PauseClock::default(),
            splice_gate: Arc::default(),
            uses: AtomicU64::new(0),
            processes: ProcessTable::default(),
            shell: ShellState::default(),
            ports: PortSlots::default(),
            review: OnceLock::new(),
        }))
    }

    fn owning(shared: Arc<Shared>) -> Self {
        let stop = StopOnDrop(Arc::downgrade(&shared));
        Self(shared, Some(Arc::new(stop)), FileAccess::default())
    }

    /// A handle that does not keep the sandbox from stopping with the caller's last one.
    pub(super) fn unowned(&self) -> Self {
        Self(self.0.clone(), None, FileAccess::default())
    }

    /// A handle whose file calls run as `user`, or as the default user.
    #[doc(hidden)]
    #[must_use]
    pub fn with_file_user(&self, user: Option<String>) -> Self {
        Self(self.0.clone(), self.1.clone(), FileAccess { user, ..self.2 })
    }

    pub(super) fn exclusive(&self) -> Self {
        Self(self.0.clone(), self.1.clone(), FileAccess { is_exclusive: true, ..self.2.clone() })
    }

    /// The handle with which one job does all its work.
    pub(super) fn for_job(&self) -> Self {
        self.0.uses.fetch_add(1, Ordering::SeqCst);
        Self(self.0.clone(), self.1.clone(), FileAccess { is_for_job: true, ..self.2.clone() })
    }

    /// For a new sandbox, in which only Stockade has prepared anything.
    pub(super) fn unused(self) -> Self {
        self.0.uses.store(0, Ordering::SeqCst);
        self
    }

    /// Whether all that has happened in it so far is the work of this handle's job.
    pub(super) fn is_one_jobs(&self) -> bool {
        self.is_one_shot() && self.2.is_for_job && self.0.uses.load(Ordering::SeqCst) == 1
    }

    pub(super) fn is_exclusive(&self) -> bool {
        self.2.is_exclusive
    }

    pub(super) fn file_user(&self) -> Option<User> {
        self.2.user.clone().map(User::Named).or_else(|| self.image().map(RootImage::default_user))
    }

    pub(super) async fn built(self) -> Result<Self> {
        match ipc::receive::<Result<()>>(&self.0.channel.0).await.doing("read from the launcher")? {
            Some(answer) => answer.message.map(|()| self),
            None => Err(Error::internal("build the sandbox", "the launcher died, or is out of descriptors")),
        }
    }

    /// Gives a sandbox that was built ahead to its one caller, whose plan is the same or narrower.
    pub(super) async fn claimed(self, spec: &SandboxSpec, prewarmed: Option<Prewarmed>) -> Option<Self> {
        let limits = spec.plan.limits;
        // With the `Arc` gone first, dropping the rest of the handle stops nothing.
        let mut shared = Arc::into_inner(self.0)?;
        let (claim, is_smaller) =
            (SandboxControl::Claim(limits), limits.disk != shared.spec.plan.limits.disk);
        match is_smaller {
            true => ipc::ask::<Result<()>>(&shared.channel.0, &claim).await.ok()??.ok()?,
            false => shared.channel.0.send(&claim, &[]).ok()?,
        }
        (shared.file_state, shared.programs) = (spec.file_state(), Programs::new(spec));
        (shared.egress, shared.spec) = (spec.egress(&shared.stockade), spec.clone());
        shared.prewarmed = prewarmed.into();
        Self::owning(Arc::new(shared)).with_certificates().await.ok().map(Self::unused)
    }

    pub(super) fn take_prewarmed(&self, is_wanted: impl FnOnce(&mut Prewarmed) -> bool) -> Option<Prewarmed> {
        self.0.prewarmed.lock().ok()?.take_if(is_wanted)
    }

    /// Starts a process whose first message is `job`.
    pub(super) async fn open(
        &self,
        request: CommandSpec,
        job: &impl serde::Serialize,
        fds: &[OwnedFd],
    ) -> Result<Process> {
        let (reports, theirs) = Channel::pair().doing("make a socket")?;
        ipc::send(&reports, job, &Vec::from_iter(fds.iter().map(AsFd::as_fd))).await.doing("send the job")?;
        self.open_on(request, reports, theirs).await
    }

    /// Starts a process that reads its job from `theirs`.
    pub(super) async fn open_on(
        &self,
        request: CommandSpec,
        reports: Channel,
        theirs: Channel,
    ) -> Result<Process> {
        self.0.uses.fetch_add((!self.2.is_for_job && request.role != Role::Proxy).into(), Ordering::SeqCst);
        let (control, their_control) = Channel::pair().doing("make a socket")?;
        let _running = match request.role {
            Role::Guest => {
                self.0.splice_gate.check_room()?;
                Some(self.0.pause_clock.running().await)
            }
            Role::Worker | Role::Proxy => None,
        };
        self.send(&SandboxControl::StartCommand(request), &[their_control.as_fd(), theirs.as_fd()]).await?;
        Process::new(
            self.unowned(),
            ProcessSockets { control: KillOnDrop(control), reports, proxy: None, pid: 0 },
        )
        .doing("watch a command")
    }

    pub(super) async fn send(&self, message: &SandboxControl, fds: &[BorrowedFd<'_>]) -> Result<()> {
        ipc::send(&self.0.channel.0, message, fds).await.map_err(|cause| match cause.raw_os_error() {
            Some(_) => self.failure(),
            None => Error::internal("start a command", cause),
        })
    }

    pub(super) fn is_one_shot(&self) -> bool {
        self.0.spec.is_one_shot
    }

    /// A sandbox for one task has nobody to keep anything for.
    pub(super) fn keeps_background(&self) -> bool {
        self.policy().keeps_background() && !self.is_one_shot()
    }

    pub(super) fn process_table(&self) -> &ProcessTable {
        &self.0.processes
    }

    pub(super) fn shell_state(&self) -> &ShellState {
        &self.0.shell
    }

    pub(super) fn port_slots(&self) -> &PortSlots {
        &self.0.ports
    }

    pub(super) fn spec(&self) -> &SandboxSpec {
        &self.0.spec
    }

    pub(super) fn plan(&self) -> &Plan {
        &self.0.spec.plan
    }

    pub(super) fn splice_gate(&self) -> &Arc<SpliceGate> {
        &self.0.splice_gate
    }

    pub(super) fn pause_clock(&self) -> &PauseClock {
        &self.0.pause_clock
    }

    /// Why the launcher closed this sandbox's socket, or that of a request to it.
    pub(super) fn failure(&self) -> Error {
        let known = self.is_stopped().then(|| self.0.failure.get().cloned());
        known.flatten().unwrap_or_else(Error::stopped)
    }

    pub(crate) async fn install(&self, command: crate::Command) -> Result<ExecOutput> {
        job::install(self, command).await
    }

    pub(super) fn egress(&self) -> Option<&Egress> {
        self.0.egress.as_ref()
    }

    pub(super) fn packages(&self) -> Option<&InstallOutcome> {
        self.0.spec.packages.as_deref()
    }

    pub(super) fn programs(&self) -> &Programs {
        &self.0.programs
    }

    pub(crate) fn disk(&self) -> u64 {
        self.plan().limits.disk
    }

    pub(super) fn worker_limits(&self) -> CommandLimits {
        self.plan().limits.worker
    }

    pub(crate) fn file_state(&self) -> &FileState {
        &self.0.file_state
    }

    pub(super) fn stockade(&self) -> &Stockade {
        &self.0.stockade
    }

    pub(crate) fn policy(&self) -> &Policy {
        &self.0.spec.policy
    }

    pub(super) fn environment(&self) -> &Environment {
        &self.0.spec.environment
    }

    pub(super) fn host(&self) -> HostLayers {
        self.0.launcher.host
    }
}

/// What a supervisor that was taken over could send, and no public call does.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorCode;
    use crate::wire::{ClockMode, CommandControl, SandboxLimits};

    #[tokio::test]
    async fn the_launcher_lets_nothing_be_claimed_twice_or_widened() {
        let parent = std::env::var_os("STOCKADE_TEST_CGROUP").filter(|path| !path.is_empty());
        let builder = parent.into_iter().fold(Stockade::builder(), crate::Builder::cgroup_parent);
        let stockade = builder.build().await.unwrap();
        let spec = stockade.engine.planner.spec(Policy::default(), &[], None, true).unwrap();
        let ahead = async || stockade.create_prewarmed(&spec).await.unwrap();
        let code = |answer: Result<()>| answer.err().map(|error| error.code());
        let (sandbox_limits, refused) = (spec.plan.limits, Some(ErrorCode::PermissionDenied));
        let limits = sandbox_limits.guest;
        let wider = CommandLimits { processes: limits.processes + 1, ..limits };

        let claim = async |sandbox: &Sandbox, sandbox_limits| {
            code(
                ipc::ask(&sandbox.0.channel.0, &SandboxControl::Claim(sandbox_limits))
                    .await
                    .unwrap()
                    .unwrap(),
            )
        };
        let sandbox = ahead().await;
        assert_eq!(
            [claim(&sandbox, sandbox_limits).await, claim(&sandbox, sandbox_limits).await],
            [None, refused]
        );
        assert_eq!(claim(&ahead().await, SandboxLimits { guest: wider, ..sandbox_limits }).await, refused);

        let open = async |limits| {
            let (reports, theirs) = Channel::pair().unwrap();
            let request = CommandSpec {
                role: Role::Guest,
                limits,
                clock_mode: ClockMode::Prewarmed,
                keeps_background: false,
            };
            let sandbox = ahead().await;
            let mut process = sandbox.open_on(request, reports, theirs).await?;
            process.confined().await?;
            match process.is_confined {
                true => Ok((sandbox, process)),
                false => Err(process.wait().await.unwrap_err()),
            }
        };
        assert_eq!(code(open(wider).await.map(drop)), refused);
        let (_sandbox, process) = open(limits).await.unwrap();
        let sockets = process.into_sockets();
        assert_eq!(
            code(ipc::ask(&sockets.control.0, &CommandControl::Narrow(wider)).await.unwrap().unwrap()),
            refused
        );
    }
}
