//! Pausing a sandbox's commands, so that a worker sees the files of one moment.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedRwLockWriteGuard, RwLock, RwLockReadGuard};
use tokio::time::Instant;

use super::{Sandbox, ipc};
use crate::Result;
use crate::error::Context;
use crate::wire::{Channel, KillOnDrop, SandboxControl};

/// How long a sandbox has been paused in all. A pause holds the lock, and so keeps new commands waiting.
#[derive(Debug, Default)]
pub(super) struct PauseClock(Arc<RwLock<Duration>>);

/// The commands continue when this is dropped.
#[derive(Debug)]
pub(crate) struct Pause {
    channel: KillOnDrop,
    since: Instant,
    total: OwnedRwLockWriteGuard<Duration>,
}

impl Sandbox {
    /// Resolves once every command has stopped. Their timeouts wait too, and file calls go on.
    pub(crate) async fn pause(&self) -> Result<Pause> {
        let total = self.pause_clock().0.clone().write_owned().await;
        let (ours, theirs) = Channel::pair().doing("make a socket")?;
        let pause = Pause { channel: KillOnDrop(ours), since: Instant::now(), total };
        self.send(&SandboxControl::Pause, &[theirs.as_fd()]).await?;
        drop(theirs);
        match ipc::receive::<Result<()>>(&pause.channel.0).await.doing("read from the launcher")? {
            Some(answer) => answer.message.map(|()| pause),
            None => Err(self.failure()),
        }
    }
}

impl PauseClock {
    /// Waits for a pause to end, and holds off the next.
    pub async fn running(&self) -> RwLockReadGuard<'_, Duration> {
        self.0.read().await
    }

    /// Sleeps for `time`, of which no pause is a part.
    pub async fn sleep(&self, time: Duration) {
        let before = *self.running().await;
        let (start, mut left) = (Instant::now(), time);
        while !left.is_zero() {
            tokio::time::sleep(left).await;
            let paused = *self.running().await - before;
            left = time.saturating_add(paused).saturating_sub(start.elapsed());
        }
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        *self.total += self.since.elapsed();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Builder, Command, Event, Limits, Policy, Stockade};

    fn builder() -> Builder {
        let parent = std::env::var_os("STOCKADE_TEST_CGROUP").filter(|path| !path.is_empty());
        parent.into_iter().fold(Stockade::builder(), Builder::cgroup_parent)
    }

    #[tokio::test]
    async fn a_pause_stops_every_process_and_its_timeout_and_no_parent_notices() {
        tokio::join!(pause_a_writer(builder()), pause_a_writer(builder().without(crate::Layer::Cgroup)));
    }

    async fn pause_a_writer(builder: Builder) {
        const SCRIPT: &str = "
import os, signal
if not (idle := os.fork()):
    os.kill(os.getpid(), signal.SIGSTOP)
os.waitpid(idle, os.WUNTRACED)
if not (writer := os.fork()):
    with open('count', 'ab', buffering=0) as count:
        os.write(1, b'ready')
        while not os.path.exists('done'):
            count.write(b'x')
    os._exit(0)
print('', os.waitpid(writer, os.WUNTRACED)[1], open(f'/proc/{idle}/stat').read().split()[2])";
        let timeout = Duration::from_secs(4);
        let sandbox = builder.build().await.unwrap().sandbox(&Policy::default()).await.unwrap();
        let command = Command::new("/usr/bin/python3").args(["-c", SCRIPT]);
        let mut child = sandbox.spawn(command.limits(Limits::new().timeout(timeout))).await.unwrap();
        assert!(matches!(child.next_event().await, Some(Event::Stdout(_))));

        let pause = sandbox.pause().await.unwrap();
        let size = sandbox.stat("count").await.unwrap().size;
        let late = Command::new("sh").args(["-c", "echo >> count"]);
        assert!(tokio::time::timeout(timeout, sandbox.exec(late)).await.is_err());
        assert_eq!(sandbox.stat("count").await.unwrap().size, size);
        sandbox.write_file("done", "").await.unwrap();
        drop(pause);

        let out = child.wait().await.unwrap();
        assert_eq!((out.success(), &*out.stdout.text()), (true, "ready 0 T\n"), "{out:?}");
    }

    #[tokio::test]
    async fn a_paused_sandbox_can_be_stopped() {
        let sandbox = builder().build().await.unwrap().sandbox(&Policy::default()).await.unwrap();
        let kept = sandbox.spawn(Command::new("sleep").arg("300")).await.unwrap();
        let _pause = sandbox.pause().await.unwrap();
        sandbox.stop().await;
        assert_eq!(kept.wait().await.unwrap().status, crate::Status::Cancelled);
    }
}
