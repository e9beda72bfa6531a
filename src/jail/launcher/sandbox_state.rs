//! The states of a sandbox, and every transition between them.
//!
//! Runs in the launcher, with its privilege. It makes no system call and reads no input:
//! [`sandboxes`](super::sandboxes) does the work that goes with each transition.
//!
//! ```text
//!          ┌──────────────── Alive ────────────────┐
//! New ──>  │ Building ──> Prewarmed ──> Running    │ ──> Dying ──> Stuck
//!  │       │    └──────────────────────────^       │       │         │
//!  │       └───────────────────────────────────────┘       v         │
//!  └───────────────────────────────────────────────────> Reaped <────┘
//! ```

use std::mem;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use rustix::process::Pid;

use super::prewarm::not_narrowing_error;
use crate::wire::{Channel, Node};
use crate::{Error, Result};

pub(super) enum SandboxState {
    /// Init has not been cloned. No event is handled in this state.
    New,
    /// The only state in which the launcher exchanges messages with init.
    Alive { init: InitHandle, phase: Phase },
    /// Init has been sent SIGKILL. The kernel reports its exit once its pid namespace is empty.
    Dying { init: InitHandle, kill: SandboxKill, was_built: bool },
    /// A process has outlived SIGKILL, as one in uninterruptible sleep does. Callers have had their answers. The
    /// host uid stays allocated, so that no other sandbox shares it with that process.
    Stuck { init: InitHandle, kill: SandboxKill },
    /// No process is left. The cgroups and the host uid are still to be released.
    Reaped(SandboxKill),
}

pub(super) enum Phase {
    /// Init is still privileged, and no guest code has run.
    Building {
        /// The cache key for a template. It is taken when init sends one.
        nodes: Option<Arc<[Node]>>,
        /// Whether the next phase is `Prewarmed`.
        is_prewarmed: bool,
    },
    /// It waits in the pool for its one caller. Its lifetime has not begun.
    Prewarmed {
        /// From `fspick(2)`, in case the caller wants a smaller disk.
        tmpfs_context: Option<OwnedFd>,
    },
    /// It belongs to a caller, and its lifetime and idle timeout apply.
    Running,
}

pub(super) struct InitHandle {
    /// It cannot be reused while this handle exists, because init is a child that has not been reaped.
    pub pid: Pid,
    /// `None` if it could not be opened or added to the epoll set. The sandbox is then killed at once.
    pub pidfd: Option<OwnedFd>,
    pub channel: Channel,
}

pub(super) struct SandboxKill {
    pub at: Instant,
    /// The error for those who still wait. `None` if the supervisor asked for the kill.
    pub failure: Option<Error>,
}

impl SandboxState {
    /// The socket to init, while the sandbox is alive.
    pub fn init(&self) -> Option<&Channel> {
        match self {
            Self::Alive { init, .. } => Some(&init.channel),
            _ => None,
        }
    }

    /// Whether init is building the sandbox, or was killed while it did. No command's clock runs then.
    pub fn is_unbuilt(&self) -> bool {
        matches!(
            self,
            Self::Alive { phase: Phase::Building { .. }, .. } | Self::Dying { was_built: false, .. }
        )
    }

    /// Whether it is alive and has yet to be claimed.
    pub fn is_prewarmed(&self) -> bool {
        matches!(
            self,
            Self::Alive { phase: Phase::Building { is_prewarmed: true, .. } | Phase::Prewarmed { .. }, .. }
        )
    }

    pub fn is_stuck(&self) -> bool {
        matches!(self, Self::Stuck { .. })
    }

    /// Why it was killed, unless the supervisor asked for that.
    pub fn failure(&self) -> Option<&Error> {
        match self {
            Self::New | Self::Alive { .. } => None,
            Self::Dying { kill, .. } | Self::Stuck { kill, .. } | Self::Reaped(kill) => kill.failure.as_ref(),
        }
    }

    /// `Building` to the next phase. Only a prewarmed sandbox keeps `tmpfs_context`.
    pub fn finish_build(&mut self, tmpfs_context: Option<OwnedFd>) {
        if let Self::Alive { phase, .. } = self
            && let Phase::Building { is_prewarmed, .. } = *phase
        {
            *phase = if is_prewarmed { Phase::Prewarmed { tmpfs_context } } else { Phase::Running };
        }
    }

    /// Gives the sandbox to a caller, and returns the tmpfs context if it has one yet. No transition leads back,
    /// so this succeeds at most once.
    pub fn claim(&mut self) -> Result<Option<OwnedFd>> {
        let Self::Alive { phase, .. } = self else { return Err(not_narrowing_error()) };
        match phase {
            Phase::Building { is_prewarmed: is_prewarmed @ true, .. } => {
                *is_prewarmed = false;
                Ok(None)
            }
            Phase::Prewarmed { tmpfs_context } => {
                let tmpfs_context = tmpfs_context.take();
                *phase = Phase::Running;
                Ok(tmpfs_context)
            }
            Phase::Building { .. } | Phase::Running => Err(not_narrowing_error()),
        }
    }

    /// `Alive` to `Dying`, or `New` to `Reaped`. Returns false if it was killed before: the first failure stands.
    pub fn kill(&mut self, failure: Option<Error>) -> bool {
        let (kill, was_built) = (SandboxKill { at: Instant::now(), failure }, !self.is_unbuilt());
        let is_first;
        (*self, is_first) = match mem::replace(self, Self::New) {
            Self::New => (Self::Reaped(kill), true),
            Self::Alive { init, .. } => (Self::Dying { init, kill, was_built }, true),
            killed => (killed, false),
        };
        is_first
    }

    /// `Dying` to `Stuck`. `failure` applies only if the kill had none.
    pub fn mark_stuck(&mut self, failure: Error) {
        *self = match mem::replace(self, Self::New) {
            Self::Dying { init, mut kill, .. } => {
                kill.failure.get_or_insert(failure);
                Self::Stuck { init, kill }
            }
            other => other,
        };
    }

    /// `Dying` or `Stuck` to `Reaped`. Returns the init that the caller must wait for.
    pub fn reap(&mut self) -> Option<InitHandle> {
        let reaped;
        (*self, reaped) = match mem::replace(self, Self::New) {
            Self::Dying { init, kill, .. } | Self::Stuck { init, kill } => {
                // The removal of its cgroups gets its whole time, however long the sandbox took to die.
                (Self::Reaped(SandboxKill { at: Instant::now(), ..kill }), Some(init))
            }
            other => (other, None),
        };
        reaped
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn building(is_prewarmed: bool) -> SandboxState {
        let init = InitHandle { pid: Pid::INIT, pidfd: None, channel: Channel::pair().unwrap().0 };
        SandboxState::Alive { init, phase: Phase::Building { nodes: None, is_prewarmed } }
    }

    #[test]
    fn only_a_live_prewarmed_sandbox_is_claimed_and_only_once() {
        let mut claimed_late = building(true);
        claimed_late.finish_build(Some(Channel::pair().unwrap().0.into()));
        assert!(claimed_late.claim().unwrap().is_some());
        let mut claimed_early = building(true);
        assert!(claimed_early.claim().unwrap().is_none());
        let mut killed = building(true);
        killed.kill(None);
        for mut state in [claimed_late, claimed_early, killed, building(false)] {
            assert!(!state.is_prewarmed() && state.claim().is_err());
            state.finish_build(None);
            assert!(!state.is_prewarmed() && state.claim().is_err());
        }
    }

    #[test]
    fn a_killed_sandbox_keeps_its_first_failure_and_is_reaped_once() {
        let (first, second) = (Error::internal("build", "first"), Error::internal("build", "second"));
        let mut state = building(false);
        assert!(state.reap().is_none());
        assert!(state.kill(Some(first.clone())) && !state.kill(Some(second.clone())));
        assert!(state.init().is_none() && state.is_unbuilt());
        state.mark_stuck(second);
        assert!(state.is_stuck());
        assert!(state.reap().is_some() && state.reap().is_none());
        assert_eq!(state.failure(), Some(&first));
    }
}
