//! The allowlist, with real clients in real sandboxes. Every address is that of a server that the test
//! started on loopback, mostly on 127.0.0.2, which does not bypass the proxy.

#[path = "../support/mod.rs"]
mod support;

#[path = "../oracle/api.rs"]
mod api;

mod api_clients;
mod clients;
mod command;
mod git;
mod proxy_process;
mod sandboxes;
mod secrets;

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use stockade::{DenialKind, ExecOutput, Policy};
use tempfile::TempDir;

const CERTIFICATE: &str = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 \
    -subj /CN=test -addext subjectAltName=IP:127.0.0.2 -keyout key -out cert 2>/dev/null; cat key cert > both.pem";

struct Server {
    child: Child,
    folder: TempDir,
    /// `ADDRESS:PORT`.
    host: String,
    url: String,
}

impl Server {
    /// Serves `/hello`, and what `script` puts in its folder.
    fn http(script: &str) -> Self {
        Self::start("http", script, &[])
    }

    fn https(script: &str) -> Self {
        Self::start("https", &format!("{CERTIFICATE}\n{script}"), &["both.pem"])
    }

    fn start(scheme: &str, script: &str, pem: &[&str]) -> Self {
        let folder = support::public_folder();
        let script = format!("touch log; echo hello > hello\n{script}");
        assert!(Command::new("sh").args(["-ec", &script]).current_dir(&folder).status().unwrap().success());
        let mut python = Command::new("python3");
        python.args(["-c", include_str!("server.py"), "log"]).args(pem).current_dir(&folder);
        let mut child = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let port = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let host = format!("127.0.0.2:{port}");
        Self { child, folder, url: format!("{scheme}://{host}"), host }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn connections(&self) -> usize {
        std::fs::read_to_string(self.path("log")).unwrap().lines().count()
    }

    fn policy(&self) -> Policy {
        Policy::default().allow_host(&self.host)
    }

    fn curl(&self) -> stockade::Command {
        stockade::Command::new("curl").args(["-fsS", &format!("{}/hello", self.url)])
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

fn refused(out: &ExecOutput) -> Vec<&str> {
    out.denials
        .iter()
        .filter(|denial| denial.kind == DenialKind::Network)
        .map(|denial| &*denial.name)
        .collect()
}

#[track_caller]
fn assert_says(out: &ExecOutput, text: &str) {
    assert_eq!((out.exit_code, &*out.stdout.text()), (0, text), "{}", out.stderr.text());
}
