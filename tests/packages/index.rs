//! A package index on loopback, which counts its connections.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use stockade::Policy;
use tempfile::TempDir;

use crate::support;

pub const PASSWORD: &str = "hunter2-canary";
/// `me:` and the password, in base64.
pub const ENCODED: &str = "bWU6aHVudGVyMi1jYW5hcnk=";

pub struct Index {
    pub port: u16,
    address: &'static str,
    is_guarded: bool,
    folder: TempDir,
    /// A path for each connection.
    asked: Arc<Mutex<Vec<String>>>,
}

impl Index {
    /// With no packages. A guarded one wants the password.
    pub fn empty(is_guarded: bool) -> Self {
        Self::listen("127.0.0.1", is_guarded)
    }

    /// At another loopback address, which a guest does not take for its own.
    pub fn on(address: &'static str) -> Self {
        let index = Self::listen(address, false);
        index.publish("", &[index.url("")]);
        index
    }

    fn listen(address: &'static str, is_guarded: bool) -> Self {
        let listener = TcpListener::bind((address, 0)).unwrap();
        let (port, folder) = (listener.local_addr().unwrap().port(), support::public_folder());
        let asked = Arc::<Mutex<Vec<_>>>::default();
        let (top, log) = (folder.path().to_owned(), asked.clone());
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
                let path = head.split(' ').nth(1).unwrap_or_default();
                log.lock().unwrap().push(path.into());
                let is_let_in =
                    !is_guarded || head.contains(ENCODED) || head.contains(&format!("Bearer {PASSWORD}"));
                answer(stream, is_let_in.then(|| top.join(path.trim_start_matches('/'))), &head);
            }
        });
        Self { port, address, is_guarded, folder, asked }
    }

    /// For pip and npm. The install scripts aim at these canaries.
    pub fn aimed_at(is_guarded: bool, folder: &Path, port: u16) -> Self {
        let index = Self::empty(is_guarded);
        let probe = include_str!("probe.py").replace("CANARY_FOLDER", folder.to_str().unwrap());
        index.publish(&probe.replace("CANARY_PORT", &port.to_string()), &[index.url("")]);
        index
    }

    pub fn new(is_guarded: bool) -> Self {
        let index = Self::empty(is_guarded);
        index.publish("", &[index.url("")]);
        index
    }

    /// Its folder is a local feed too.
    pub fn for_nuget() -> Self {
        let index = Self::empty(true);
        index.publish("", &[]);
        let resource = serde_json::json!({"@id": index.url("/flat/"), "@type": "PackageBaseAddress/3.0.0"});
        let page = serde_json::json!({"version": "3.0.0", "resources": [resource]});
        fs::write(index.path("index.json"), page.to_string()).unwrap();
        index
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}:{}{path}", self.address, self.port)
    }

    pub fn with_password(&self, path: &str) -> String {
        self.url(path).replace("//", &format!("//me:{PASSWORD}@"))
    }

    /// A policy's text, which ends in its `[packages]` table.
    pub fn table(&self) -> String {
        format!("[packages]\npip = '{}'\nnpm = '{}'\n", self.url("/simple"), self.url("/npm/"))
    }

    pub fn policy(&self, more: &str) -> Policy {
        (self.table() + more).parse().unwrap()
    }

    /// `devbox` with this as every manager's index, so that none can reach a public one.
    pub fn devbox_text(&self) -> String {
        let url = |path| if self.is_guarded { self.with_password(path) } else { self.url(path) };
        let [pip, npm, cargo] = ["/simple", "/npm/", "/cargo/"].map(url);
        format!("extends = 'devbox'\n[packages]\npip = '{pip}'\nnpm = '{npm}'\ncargo = '{cargo}'\n")
    }

    pub fn devbox(&self) -> Policy {
        self.devbox_text().parse().unwrap()
    }

    /// Since the last call.
    pub fn asked(&self) -> Vec<String> {
        std::mem::take(&mut self.asked.lock().unwrap())
    }

    fn publish(&self, probe: &str, args: &[String]) {
        fs::write(self.path("probe.py"), probe).unwrap();
        fs::write(self.path("publish.py"), include_str!("publish.py")).unwrap();
        let mut publish = Command::new("/usr/bin/python3");
        assert!(
            publish.arg(self.path("publish.py")).arg(self.path("")).args(args).status().unwrap().success()
        );
    }
}

/// As a careless server might, it quotes the request in an error, at `/echo` as plain text, and at `/quote`
/// with a link that has the password.
fn answer(mut stream: TcpStream, file: Option<PathBuf>, head: &str) {
    let (status, kind, body) = match file {
        None => (401, "text/html", head.into()),
        Some(file) if file.ends_with("quote") => {
            let link = format!("http://me:{PASSWORD}@{}/simple/", stream.local_addr().unwrap());
            (200, "text/html", format!("{head}\n{link}").into())
        }
        Some(file) if file.ends_with("echo") => (200, "text/plain", head.into()),
        Some(file) if file.ends_with("moved") => (302, "text/html\r\nLocation: /quote", Vec::new()),
        Some(file) => {
            let pages = [("index.html", "text/html"), ("index.json", "application/json")];
            let own =
                if file.ends_with("index.json") { "application/json" } else { "application/octet-stream" };
            let mut choices =
                pages.map(|(name, kind)| (file.join(name), kind)).into_iter().chain([(file, own)]);
            let found = choices.find_map(|(file, kind)| Some((200, kind, fs::read(file).ok()?)));
            found.unwrap_or((404, "text/html", head.into()))
        }
    };
    let length = body.len();
    let head = format!(
        "HTTP/1.1 {status} -\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n"
    );
    let _ = stream.write_all(&[head.as_bytes(), &body].concat());
}
