//! Answers the system calls that the commands' filters refer to init. Each is refused, counted or emulated.
//!
//! Whether a call may go on rests only on its registers, because another thread can change the memory behind a pointer,
//! or the file behind a descriptor, after a check: see seccomp_unotify(2). Where those matter, init takes its own copy
//! and makes the call itself.

mod caller;
mod files;
mod machine;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use files::FileCalls;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::RawCalls;
use super::limit_files::LimitView;
use super::uncharged::{Scanner, SpliceBudget};
use crate::policy::syscalls::{Referral, referral};
use crate::wire::{CallReport, Channel, CommandLimits, CommandSpec, Plan, Role, uncharged_allowance};

const SECCOMP_USER_NOTIF_FLAG_CONTINUE: u32 = 1;
/// Init's CPU time is charged to no guest, so answers may take only this share of it.
const TIME_DIVISOR: u32 = 3;
/// Each refusal is work for the supervisor too, so it counts as this much longer.
const REFUSAL_COST: Duration = Duration::from_micros(50);
/// How far the calls may run ahead of that rate.
const BURST: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
enum Answer {
    Continue,
    Return(i64),
    Fail(Errno),
    /// It fails, and the result names it.
    Refuse(Errno),
}

pub(super) struct Listeners<'a> {
    plan: &'a Plan,
    raw: RawCalls,
    commands: Vec<Listener>,
    /// GCRA's theoretical arrival time.
    paid_until: Instant,
    /// The supervisor has agreed to treat the sandbox's pipes as ones whose lock a guest may hold.
    may_splice: bool,
    splices: SpliceBudget,
    files: FileCalls<'a>,
}

/// One command's. It lasts as long as any process is under that command's filter.
struct Listener {
    id: u64,
    spec: CommandSpec,
    /// The command sends the seccomp listener on it. From then on it leads to the supervisor.
    channel: Channel,
    seccomp: Option<OwnedFd>,
    /// No call is taken while the supervisor is too far behind to be told of this one.
    unsent: Option<CallReport>,
    /// Or while this one waits for the answer to [`CallReport::Splice`].
    held: Option<libc::seccomp_notif>,
}

impl<'a> Listeners<'a> {
    pub fn new(plan: &'a Plan, disk: &'a OwnedFd, raw: RawCalls) -> Self {
        let (splices, files) = (SpliceBudget::default(), FileCalls::new(disk));
        Self {
            plan,
            raw,
            commands: Vec::new(),
            paid_until: Instant::now(),
            may_splice: false,
            splices,
            files,
        }
    }

    pub fn add(&mut self, id: u64, spec: CommandSpec, channel: Channel) {
        self.commands.push(Listener { id, spec, channel, seccomp: None, unsent: None, held: None });
    }

    pub fn narrow(&mut self, id: u64, limits: CommandLimits) {
        self.commands.iter_mut().filter(|it| it.id == id).for_each(|it| it.spec.limits = limits);
    }

    /// For the start of a command that runs alone, by when every pipe and socket has gone.
    pub fn reset(&mut self) {
        self.splices = SpliceBudget::default();
    }

    /// How long until calls are taken again, if they have come too fast.
    pub fn delay(&self) -> Option<Duration> {
        self.paid_until.checked_duration_since(Instant::now() + BURST)
    }

    pub fn poll_fds(&self, is_throttled: bool) -> impl Iterator<Item = PollFd<'_>> {
        self.commands.iter().map(move |listener| match &listener.seccomp {
            _ if listener.unsent.is_some() => PollFd::new(&listener.channel, PollFlags::OUT),
            Some(seccomp) if listener.held.is_none() => {
                PollFd::new(seccomp, if is_throttled { PollFlags::empty() } else { PollFlags::IN })
            }
            _ => PollFd::new(&listener.channel, PollFlags::IN),
        })
    }

    /// `events` are those of [`poll_fds`](Self::poll_fds).
    pub fn serve(&mut self, events: &[PollFlags], scanner: &mut Scanner, view: &LimitView) -> io::Result<()> {
        for (mut listener, events) in std::mem::take(&mut self.commands).into_iter().zip(events) {
            if events.is_empty() || self.advance(&mut listener, *events, scanner, view)? {
                self.commands.push(listener);
            }
        }
        Ok(())
    }

    /// Returns whether the listener is still needed.
    fn advance(
        &mut self,
        listener: &mut Listener,
        events: PollFlags,
        scanner: &mut Scanner,
        view: &LimitView,
    ) -> io::Result<bool> {
        let start = Instant::now();
        if let Some(report) = listener.unsent.take() {
            listener.report(report);
            return Ok(true);
        }
        let Some(seccomp) = &listener.seccomp else {
            listener.seccomp =
                listener.channel.try_receive::<()>().ok().flatten().and_then(|mut sent| sent.fds.pop());
            // An older kernel is only slower.
            listener.seccomp.iter().for_each(|seccomp| _ = (self.raw.wake_in_sync)(seccomp.as_fd()));
            return Ok(listener.seccomp.is_some());
        };
        let (call, was_held) = match listener.held.take() {
            Some(call) => {
                self.may_splice |= matches!(listener.channel.try_receive::<()>(), Ok(Some(_)));
                (call, true)
            }
            None if !events.contains(PollFlags::IN) => return Ok(false),
            None => match (self.raw.receive)(seccomp.as_fd()) {
                // The caller was interrupted or killed meanwhile.
                Err(nix::Error::ENOENT | nix::Error::EINTR) => return Ok(true),
                call => (call?, false),
            },
        };
        let CommandSpec { role, limits, .. } = listener.spec;
        let mut report = CallReport::Refused(call.data.nr);
        let answer = match referral(self.plan.filter(role), &call.data) {
            Referral::Refuse => Answer::Refuse(Errno::PERM),
            Referral::Foreign => {
                report = CallReport::Foreign;
                Answer::Refuse(Errno::NOSYS)
            }
            Referral::Meter(meter) => {
                scanner.count(meter, call.pid);
                Answer::Continue
            }
            Referral::Splice { .. } if role == Role::Guest && !self.may_splice && !was_held => {
                listener.held = Some(call);
                listener.report(CallReport::Splice);
                return Ok(true);
            }
            // Callers take this error to mean "use read and write".
            Referral::Splice { .. } if role != Role::Guest || !self.may_splice => Answer::Fail(Errno::INVAL),
            Referral::Splice { length, target } => {
                match self.splices.admits(call.pid, target, length, uncharged_allowance(limits.memory)) {
                    true => Answer::Continue,
                    false => Answer::Refuse(Errno::INVAL),
                }
            }
            Referral::Emulate(name) => {
                scanner.count_emulated();
                machine::emulate(name, &call, &limits, view)
                    .or_else(|| self.files.emulate(name, &call))
                    .unwrap_or(Answer::Refuse(Errno::PERM))
            }
        };
        let mut cost = Duration::ZERO;
        if let Answer::Refuse(_) = answer {
            // Before the answer, so that it is there when the command's result is made.
            listener.report(report);
            cost = REFUSAL_COST;
        }
        // Before the answer too, which may give this CPU to the caller.
        self.paid_until = self.paid_until.max(start) + cost + start.elapsed() * TIME_DIVISOR;
        listener.respond(self.raw, call.id, answer).map(|()| true)
    }
}

impl Listener {
    fn report(&mut self, report: CallReport) {
        // Any other error means that the supervisor has given up on the command.
        if self.channel.send(&report, &[]).is_err_and(|cause| cause.kind() == io::ErrorKind::WouldBlock) {
            self.unsent = Some(report);
        }
    }

    fn respond(&self, raw: RawCalls, id: u64, answer: Answer) -> io::Result<()> {
        let (val, error, flags) = match answer {
            Answer::Continue => (0, 0, SECCOMP_USER_NOTIF_FLAG_CONTINUE),
            Answer::Return(value) => (value, 0, 0),
            Answer::Fail(errno) | Answer::Refuse(errno) => (0, -errno.raw_os_error(), 0),
        };
        let seccomp = self.seccomp.as_ref().ok_or(Errno::BADF)?;
        loop {
            match (raw.respond)(seccomp.as_fd(), libc::seccomp_notif_resp { id, val, error, flags }) {
                Err(nix::Error::EINTR) => {}
                // The caller was killed meanwhile.
                Ok(()) | Err(nix::Error::ENOENT) => return Ok(()),
                Err(cause) => return Err(cause.into()),
            }
        }
    }
}
