//! Processes that SIGKILL does not end. Nobody waits on one for ever.

#[path = "../support/mod.rs"]
mod support;

use std::fmt::Debug;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use stockade::{Command, ErrorCode, Policy, Result, Sandbox};
use support::process::{Sleeper, children, launcher};

const STUCK: &str = "stuck in the kernel";

/// Keeps a process from dying, until this is dropped.
struct Tracer(std::process::Child);

impl Tracer {
    fn start(which: &str, pid: u32) -> Self {
        let mut python = std::process::Command::new("/usr/bin/python3");
        python.args(["-Sc", include_str!("tracer.py"), which, &pid.to_string()]);
        let mut tracer = Self(python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        let said = BufReader::new(tracer.0.stdout.take().unwrap()).lines().next();
        assert_eq!(said.unwrap().unwrap(), "tracing");
        tracer
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

async fn in_time<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(support::WAIT_TIMEOUT, future).await.unwrap_or_else(|_| panic!("{what} never ended"))
}

#[track_caller]
fn assert_fails<T: Debug>(what: &str, result: Result<T>, says: &str) {
    let error = result.expect_err(what);
    assert!(error.code() == ErrorCode::Internal && error.to_string().contains(says), "{what}: {error:?}");
}

/// A sandbox, and the pid of its init.
async fn another(stockade: &stockade::Stockade, launcher: u32) -> (Sandbox, u32) {
    let before = children(launcher);
    let sandbox = stockade.sandbox(&Policy::default()).await.unwrap();
    (sandbox, children(launcher).into_iter().find(|pid| !before.contains(pid)).unwrap())
}

/// Stops the sandbox once a worker is there, and stuck.
async fn fails_at_the_stop<T: Debug>(
    what: &str,
    (sandbox, init): &(Sandbox, u32),
    call: impl Future<Output = Result<T>>,
) {
    let stop = async {
        support::until("there is a worker", || !children(*init).is_empty()).await;
        in_time("the stop", sandbox.stop()).await;
    };
    assert_fails(what, tokio::join!(in_time(what, call), stop).0, STUCK);
    assert!(!children(*init).is_empty(), "{what}: the worker was not stuck");
}

/// In one test, so that they wait out the launcher's ten seconds together.
#[tokio::test]
async fn no_call_waits_for_ever_on_a_process_that_will_not_die() {
    if !support::is_root() {
        return support::skip("only root may trace a worker or an init");
    }
    let stockade = support::stockade().await;
    let (launcher, mut all, mut tracers) = (launcher(), Vec::new(), Vec::new());
    for _ in 0..9 {
        all.push(another(&stockade, launcher).await);
    }
    let [read, export, open, create, chunk, write, finish, command, late] = &all[..] else { unreachable!() };
    assert!(chunk.0.exec(Command::shell("truncate -s 32M big")).await.unwrap().success());
    let mut reader = chunk.0.open_file("big").await.unwrap();
    let mut writer = write.0.create_file("new").await.unwrap();
    let unfinished = finish.0.create_file("new").await.unwrap();
    let _open = late.0.create_file("new").await.unwrap();
    let (sleeper, out) = (Sleeper::new(), tempfile::tempdir().unwrap());
    let child = command.0.spawn(Command::shell(format!("exec {sleeper}"))).await.unwrap();
    sleeper.until_there_are(1).await;
    tracers.extend([read, export, open, create].map(|(_, init)| Tracer::start("child", *init)));
    tracers.extend(
        [chunk, write, finish, command, late].map(|(_, init)| Tracer::start("self", children(*init)[0])),
    );

    // The worker has been killed when these begin, so they cannot succeed.
    let killed = async |init: u32| {
        let is_held = || support::process::status(children(init)[0], "State").unwrap().starts_with('t');
        support::until("the worker is held at its exit", is_held).await;
    };
    drop(child);
    tokio::join!(
        fails_at_the_stop("read_file", read, read.0.read_file("file")),
        fails_at_the_stop("export", export, export.0.export(&out)),
        fails_at_the_stop("open_file", open, open.0.open_file("file")),
        fails_at_the_stop("create_file", create, create.0.create_file("file")),
        fails_at_the_stop("next_chunk", chunk, async {
            killed(chunk.1).await;
            while reader.next_chunk().await?.is_some() {}
            Ok(())
        }),
        fails_at_the_stop("write", write, async {
            killed(write.1).await;
            writer.write(vec![0; 32 << 20]).await
        }),
        fails_at_the_stop("finish", finish, async {
            killed(finish.1).await;
            unfinished.finish().await
        }),
        support::until("a command that will not die ends its sandbox", || command.0.is_stopped()),
        async {
            support::process::signal(late.1, rustix::process::Signal::KILL);
            support::until("the sandbox stops", || late.0.is_stopped()).await;
            // One call comes before the launcher gives the sandbox up, and one after.
            for _ in 0..2 {
                assert_fails("a late call", in_time("a late call", late.0.stat(".")).await, "died");
            }
        },
    );
}

#[tokio::test]
#[ignore = "it waits out the launcher's 60 seconds"]
async fn a_build_that_is_stuck_is_given_up() {
    if !support::is_root() {
        return support::skip("only root may trace a worker or an init");
    }
    let (stockade, policy) = (support::stockade().await, Policy::default());
    let tracer = Tracer::start("child", launcher());
    assert_fails("the build", in_time("the build", stockade.sandbox(&policy)).await, STUCK);
    drop(tracer);
    assert!(stockade.run(&policy, Command::new("true")).await.unwrap().success());
}
