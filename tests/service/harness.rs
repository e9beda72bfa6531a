//! A real `stockade serve`, with a port and a state folder of its own. It needs no other file of the
//! tests, so a benchmark can include it with `#[path]`.

// Each program that includes it uses only a part.
#![allow(dead_code)]

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_stockade");
const WAIT_TIMEOUT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(5);
const CONFIG: &str = "config.toml";

pub fn key_of(tenant: &str) -> String {
    format!("key-of-{tenant}")
}

pub fn hash_of(key: &str) -> String {
    hex::encode(Sha256::digest(key))
}

/// A config's table for a tenant whose key is [`key_of`] its name.
pub fn tenant(name: &str, terms: &str) -> String {
    format!("[tenants.{name}]\nkey_sha256 = [\"{}\"]\n{terms}\n", hash_of(&key_of(name)))
}

/// `stockade serve`, beneath `STOCKADE_TEST_CGROUP` if that is set.
pub fn serve() -> Command {
    let mut command = Command::new(BINARY);
    command.arg("serve").env_remove("STOCKADE_API_KEY");
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"AWS_")) {
        command.env_remove(name);
    }
    if let Some(parent) = std::env::var_os("STOCKADE_TEST_CGROUP").filter(|path| !path.is_empty()) {
        command.arg("--cgroup-parent").arg(parent);
    }
    command
}

/// Dropping it kills the service.
pub struct Server {
    child: Option<Child>,
    /// As the service printed it, such as `http://127.0.0.1:4000`.
    pub url: String,
    /// For the next launch, in place of the file that [`Self::audit`] reads.
    pub stdout: Option<Stdio>,
    /// Other nodes of its cluster, which take no sandbox. A client sends them its requests for sandboxes.
    pub fronts: Vec<Server>,
    overrides: toml::Table,
    folder: TempDir,
}

impl Server {
    pub fn start(config: &str) -> Self {
        let mut server = Self::new();
        server.configure(config).launch(serve());
        server
    }

    /// Only its folder, which no other user may enter.
    pub fn new() -> Self {
        let folder = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir().unwrap();
        Self {
            child: None,
            url: String::new(),
            stdout: None,
            fronts: Vec::new(),
            overrides: toml::Table::new(),
            folder,
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn state(&self) -> PathBuf {
        self.path("stockade")
    }

    pub fn write(&mut self, name: &str, content: impl AsRef<[u8]>) -> &mut Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
        self
    }

    pub fn configure(&mut self, config: &str) -> &mut Self {
        match config.parse() {
            Ok(mut table) if !self.overrides.is_empty() => {
                merge(&mut table, self.overrides.clone());
                self.write(CONFIG, table.to_string())
            }
            _ => self.write(CONFIG, config),
        }
    }

    /// Keys that go before those of each later config.
    pub fn overrides(&mut self, config: &str) -> &mut Self {
        merge(&mut self.overrides, config.parse().unwrap());
        self
    }

    #[track_caller]
    pub fn launch(&mut self, serve: Command) {
        if let Err(status) = self.try_launch(serve) {
            panic!("the service ended with {status}: {}", self.log());
        }
    }

    /// Returns once it listens or has exited.
    pub fn try_launch(&mut self, serve: Command) -> Result<(), ExitStatus> {
        self.spawn(serve, File::create(self.path("log")).unwrap().into());
        let listening = || match self.said("listening on ") {
            // In a JSON log, a quote ends the message.
            Some(rest) => Some(Ok(rest.split('"').next().unwrap().to_owned())),
            None => self.exit().map(Err),
        };
        self.url = poll("the service listens", listening)?;
        Ok(())
    }

    /// Does not wait. Without `--listen`, it gets a free port on loopback.
    pub fn spawn(&mut self, mut serve: Command, stderr: Stdio) {
        assert!(self.child.is_none(), "it is running already");
        if !serve.get_args().any(|word| word == "--listen") {
            serve.args(["--listen", "127.0.0.1:0"]);
        }
        if self.path(CONFIG).exists() {
            serve.arg("--config").arg(self.path(CONFIG));
        }
        let audit = File::create(self.path("audit")).unwrap();
        serve.env("XDG_STATE_HOME", self.folder.path()).env("XDG_CONFIG_HOME", self.folder.path());
        let audit = self.stdout.take().unwrap_or(audit.into());
        self.child = Some(serve.stdin(Stdio::null()).stdout(audit).stderr(stderr).spawn().unwrap());
    }

    /// `HOST:PORT`.
    pub fn address(&self) -> &str {
        self.url.split_once("://").unwrap().1
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(self.child.as_ref().unwrap()), signal).unwrap();
    }

    pub fn wait(&mut self) -> ExitStatus {
        poll("the service exits", || self.exit())
    }

    /// Rewrites the config in place, and returns what the service says of it after SIGHUP.
    pub fn reload(&mut self, config: &str) -> String {
        self.fronts.iter_mut().for_each(|front| drop(front.reload(config)));
        let before = self.log().len();
        self.configure(config).signal(Signal::HUP);
        poll("the service reloads", || {
            Some(self.log().split_off(before)).filter(|new| new.contains("reloaded"))
        })
    }

    /// Its stderr.
    pub fn log(&self) -> String {
        whole_lines(&self.path("log"))
    }

    /// The rest of the first line of the log that has `words`.
    pub fn said(&self, words: &str) -> Option<String> {
        self.log().lines().find_map(|line| Some(line.split_once(words)?.1.into()))
    }

    /// The audit lines, once there are at least `count`.
    pub fn audit(&self, count: usize) -> Vec<Value> {
        poll("the audit lines are written", || {
            let text = whole_lines(&self.path("audit"));
            let lines = Vec::from_iter(text.lines().map(|line| serde_json::from_str(line).unwrap()));
            (lines.len() >= count).then_some(lines)
        })
    }

    fn exit(&mut self) -> Option<ExitStatus> {
        let status = self.child.as_mut().unwrap().try_wait().unwrap()?;
        self.child = None;
        Some(status)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = (child.kill(), child.wait());
            if std::thread::panicking() && self.path("log").exists() {
                eprintln!("the service's log:\n{}", self.log());
            }
        }
    }
}

fn merge(table: &mut toml::Table, more: toml::Table) {
    for (key, value) in more {
        match (table.get_mut(&key), value) {
            (Some(toml::Value::Table(own)), toml::Value::Table(more)) => merge(own, more),
            (_, value) => drop(table.insert(key, value)),
        }
    }
}

fn whole_lines(file: &Path) -> String {
    let bytes = fs::read(file).unwrap();
    let end = bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
    String::from_utf8_lossy(&bytes[..end]).into()
}

fn poll<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < WAIT_TIMEOUT, "gave up waiting until {what}");
        std::thread::sleep(POLL);
    }
}
