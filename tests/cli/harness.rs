//! A scratch folder to run the command in, and ways to look at what it did.

use std::ffi::{OsStr, OsString};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{cgroup, wait_until};

pub const BINARY: &str = env!("CARGO_BIN_EXE_stockade");

pub struct Scene(TempDir);

impl Scene {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> &Self {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
        self
    }

    pub fn read(&self, name: impl AsRef<Path>) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Any program, in this folder and with none of the user's own configuration.
    pub fn program(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.path("")).env("XDG_CONFIG_HOME", self.path("config"));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// `stockade` with these words, which are split at spaces.
    pub fn command(&self, words: &str) -> Command {
        let mut command = self.program(BINARY);
        command.args(arguments(words));
        command
    }

    /// `stockade exec OPTIONS -- sh -c SCRIPT`.
    pub fn shell(&self, options: &str, script: impl AsRef<OsStr>) -> Command {
        let mut command = self.command(&format!("exec {options} -- sh -c"));
        command.arg(script);
        command
    }
}

/// The words, with the tests' own cgroup after a subcommand that makes sandboxes.
pub fn arguments(words: &str) -> Vec<OsString> {
    let mut arguments: Vec<OsString> = words.split_whitespace().map(Into::into).collect();
    let makes_sandboxes =
        ["run", "exec", "judge", "doctor", "languages", "mcp"].iter().any(|name| words.starts_with(name));
    if let Some(parent) = cgroup::named_parent().filter(|_| makes_sandboxes) {
        arguments.splice(1..1, ["--cgroup-parent".into(), parent.into()]);
    }
    arguments
}

pub trait Launch {
    fn start(&mut self) -> Running;

    fn finish(&mut self) -> Ended {
        self.start().finish()
    }
}

impl Launch for Command {
    fn start(&mut self) -> Running {
        let mut child = self.spawn().unwrap();
        Running { stdout: child.stdout.take().map(BufReader::new), child }
    }
}

pub fn stockade(words: &str) -> Ended {
    Scene::new().command(words).finish()
}

pub fn shell(options: &str, script: &str) -> Ended {
    Scene::new().shell(options, script).finish()
}

pub struct Running {
    pub child: Child,
    pub stdout: Option<BufReader<ChildStdout>>,
}

impl Running {
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.stdout.as_mut().unwrap().read_line(&mut line).unwrap();
        line
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Whether one of its threads is waiting in a write to stdout.
    pub fn is_stuck_writing(&self) -> bool {
        let call = format!("{} 0x1 ", libc::SYS_write);
        let mut threads = fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap().flatten();
        threads.any(|thread| {
            fs::read_to_string(thread.path().join("syscall")).is_ok_and(|now| now.starts_with(&call))
        })
    }

    /// Reads both streams to their ends. An open stdin stays open until the exit.
    pub fn finish(mut self) -> Ended {
        fn drain(stream: Option<impl Read + Send + 'static>) -> thread::JoinHandle<Vec<u8>> {
            thread::spawn(|| {
                let mut bytes = Vec::new();
                stream.map(|mut stream| stream.read_to_end(&mut bytes).unwrap());
                bytes
            })
        }
        let (stdout, stderr) = (drain(self.stdout.take()), drain(self.child.stderr.take()));
        wait_until("the command exits", || self.child.try_wait().unwrap().is_some());
        let status = self.child.wait().unwrap();
        Ended {
            code: status.code().unwrap_or_else(|| panic!("the command ended with {status}")),
            bytes: stdout.join().unwrap(),
            stderr: String::from_utf8_lossy(&stderr.join().unwrap()).into(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub struct Ended {
    pub code: i32,
    pub bytes: Vec<u8>,
    pub stderr: String,
}

impl Ended {
    pub fn stdout(&self) -> &str {
        str::from_utf8(&self.bytes).unwrap()
    }

    pub fn all(&self) -> (i32, &str, &str) {
        (self.code, self.stdout(), &self.stderr)
    }

    /// Stdout, of a run that exited with 0 and wrote nothing to stderr.
    #[track_caller]
    pub fn ok(&self) -> &str {
        assert_eq!((self.code, &*self.stderr), (0, ""), "stdout: {}", self.stdout());
        self.stdout()
    }

    /// Stdout, which must be one JSON value and nothing else.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.bytes).unwrap_or_else(|cause| panic!("{cause}: {:?}", self.all()))
    }

    /// The request failed, with one line that has all of these parts.
    #[track_caller]
    pub fn assert_refused(&self, parts: &[&str]) {
        assert_eq!((self.code, self.stdout(), self.stderr.lines().count()), (125, "", 1), "{}", self.stderr);
        assert_has(&self.stderr, parts);
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in {text:?}");
    }
}
