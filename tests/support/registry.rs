//! Debian's docker-registry, on a free port of loopback.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::http_server::{HttpServer, respond};
use super::{blob_in, read_json, tagged};
use crate::support;

pub const USER: &str = "reader";
pub const PASSWORD: &str = "open-sesame";
pub const REFRESH_TOKEN: &str = "refresh-sesame";
/// [`PASSWORD`] at bcrypt's lowest cost.
const PASSWORD_HASH: &str = "$2b$04$StockadeTestSaltStockesvLYc.zqJC9r0CLYrTZNGp0laCr2o9i";
/// What a token gives access to. Anyone gets one for the first.
const REPOSITORIES: [&str; 2] = ["public", "private"];
const CERTIFICATE: &str = "req -x509 -newkey rsa:2048 -nodes -days 1 -keyout key.pem -out certificate.pem \
    -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Auth {
    None,
    /// [`USER`] and [`PASSWORD`].
    Htpasswd,
    /// From a server on another port, for the repository `public`. With the password or [`REFRESH_TOKEN`], for
    /// `private` too.
    Token,
}

pub struct Registry {
    /// `127.0.0.1:PORT`
    pub address: String,
    pub token_server: Option<HttpServer>,
    origin: String,
    authorization: String,
    folder: TempDir,
    process: Child,
}

impl Registry {
    pub fn start(auth: Auth) -> Option<Self> {
        Self::launch(auth, "http")
    }

    /// A client needs to trust [`certificate`](Self::certificate).
    pub fn with_tls(auth: Auth) -> Option<Self> {
        Self::launch(auth, "https")
    }

    fn launch(auth: Auth, scheme: &str) -> Option<Self> {
        let needs_key = auth == Auth::Token || scheme == "https";
        if !support::has_toolchain("registry") || needs_key && !support::has_program("openssl") {
            return None;
        }
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name);
        if needs_key {
            run(Command::new("openssl").args(CERTIFICATE.split(' ')).current_dir(&folder));
        }
        let mut config = json!({
            "version": 0.1,
            "storage": { "filesystem": { "rootdirectory": path("storage") } },
            "http": { "addr": "127.0.0.1:0" },
            "validation": { "disabled": true },
        });
        if scheme == "https" {
            config["http"]["tls"] = json!({ "certificate": path("certificate.pem"), "key": path("key.pem") });
        }
        let (mut authorization, mut token_server) = (basic_authorization(), None);
        if auth == Auth::Htpasswd {
            fs::write(path("htpasswd"), format!("{USER}:{PASSWORD_HASH}\n")).unwrap();
            config["auth"]["htpasswd"] = json!({ "realm": "test", "path": path("htpasswd") });
        } else if auth == Auth::Token {
            let tokens = [&REPOSITORIES[..1], &REPOSITORIES].map(|names| sign_token(folder.path(), names));
            authorization = format!("Bearer {}", tokens[1]);
            let realm = format!("http://{}/token", token_server.insert(serve_tokens(tokens)).address);
            config["auth"]["token"] = json!({
                "realm": realm, "service": "test", "issuer": "test", "rootcertbundle": path("certificate.pem"),
            });
        }
        fs::write(path("config.yml"), config.to_string()).unwrap();
        let program =
            Path::new(&std::env::var_os("STOCKADE_TOOLCHAINS")?).join("registry/usr/bin/docker-registry");
        let log = File::create(path("log")).unwrap();
        let mut command = Command::new(program);
        command.arg("serve").arg(path("config.yml")).env_clear().stdin(Stdio::null());
        let process = command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let mut registry = Self {
            address: String::new(),
            origin: String::new(),
            token_server,
            authorization,
            folder,
            process,
        };
        registry.address = registry.wait_for_address();
        registry.origin = format!("{scheme}://{}", registry.address);
        Some(registry)
    }

    fn wait_for_address(&mut self) -> String {
        let mut address = None;
        support::wait_until("the registry listens", || {
            let log = self.log();
            assert!(self.process.try_wait().unwrap().is_none(), "the registry has ended: {log}");
            address = log
                .split_once("listening on ")
                .and_then(|(_, rest)| Some(rest[..rest.find(['"', ','])?].into()));
            address.is_some()
        });
        address.unwrap()
    }

    /// Pushes `oci:DIR[:TAG]` as `REPOSITORY:TAG`, byte for byte, and returns its reference.
    pub fn push(&self, from: &str, name: &str) -> String {
        let from = from.strip_prefix("oci:").unwrap();
        let (layout, tag) = from.split_once(':').unwrap_or((from, "latest"));
        let (repository, new_tag) = name.split_once(':').unwrap();
        self.push_manifest(layout.as_ref(), &tagged(layout.as_ref(), tag), repository, new_tag);
        format!("{}/{name}", self.address)
    }

    /// Where it keeps a blob or a manifest, for a test to damage.
    pub fn blob(&self, digest: &str) -> PathBuf {
        let hex = digest.strip_prefix("sha256:").unwrap();
        self.folder.path().join(format!("storage/docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]))
    }

    pub fn certificate(&self) -> PathBuf {
        self.folder.path().join("certificate.pem")
    }

    /// It has a line such as `"GET /v2/REPOSITORY/blobs/DIGEST HTTP/1.1" 200` for each request.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path().join("log")).unwrap()).into()
    }

    fn push_manifest(&self, layout: &Path, descriptor: &Value, repository: &str, tag: &str) {
        let (file, base) = (blob_in(layout, descriptor), format!("{}/v2/{repository}", self.origin));
        let document = read_json(&file);
        for inner in document["manifests"].as_array().into_iter().flatten() {
            self.push_manifest(layout, inner, repository, inner["digest"].as_str().unwrap());
        }
        for blob in document["layers"].as_array().into_iter().flatten().chain(document.get("config")) {
            let upload =
                run(self.curl().args(["-XPOST", "-w%header{location}", &format!("{base}/blobs/uploads/")]));
            let url =
                format!("{}&digest={}", String::from_utf8(upload).unwrap(), blob["digest"].as_str().unwrap());
            run(self.curl().arg("-T").arg(blob_in(layout, blob)).arg(url));
        }
        let media_type = format!("-HContent-Type: {}", descriptor["mediaType"].as_str().unwrap());
        run(self.curl().args([&media_type, "-T"]).arg(file).arg(format!("{base}/manifests/{tag}")));
    }

    fn curl(&self) -> Command {
        let mut curl = Command::new("curl");
        curl.args([
            "-qsS",
            "--fail-with-body",
            "--noproxy",
            "*",
            &format!("-HAuthorization: {}", self.authorization),
        ]);
        if self.origin.starts_with("https") {
            curl.arg("--cacert").arg(self.certificate());
        }
        curl
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// The `Authorization` header's value for [`USER`] and [`PASSWORD`].
pub fn basic_authorization() -> String {
    format!("Basic {}", STANDARD.encode(format!("{USER}:{PASSWORD}")))
}

fn serve_tokens([anonymous, full]: [String; 2]) -> HttpServer {
    HttpServer::start(move |request, stream| {
        let is_refresh =
            request.body.split('&').any(|field| field == format!("refresh_token={REFRESH_TOKEN}"));
        let answer = match (request.method.as_str(), request.header("authorization")) {
            ("GET", None) => json!({ "token": anonymous }),
            ("GET", Some(given)) if given == basic_authorization() => json!({ "token": full }),
            ("POST", None) if is_refresh => json!({ "access_token": full }),
            _ => return respond(stream, 401, &[], ""),
        };
        respond(stream, 200, &[], answer.to_string());
    })
}

/// A JWT, signed with the key in `folder`.
fn sign_token(folder: &Path, repositories: &[&str]) -> String {
    let pem = fs::read_to_string(folder.join("certificate.pem")).unwrap();
    let certificate = String::from_iter(pem.lines().filter(|line| !line.starts_with('-')));
    let access = |name| json!({ "type": "repository", "name": name, "actions": ["pull", "push"] });
    let header = json!({ "typ": "JWT", "alg": "RS256", "x5c": [certificate] });
    let claims = json!({
        "iss": "test", "aud": "test", "exp": u32::MAX, "access": Vec::from_iter(repositories.iter().map(access)),
    });
    let signed = [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    fs::write(folder.join("signed"), &signed).unwrap();
    let signature = run(Command::new("openssl")
        .args(["dgst", "-sha256", "-sign", "key.pem", "signed"])
        .current_dir(folder));
    format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature))
}

#[track_caller]
fn run(command: &mut Command) -> Vec<u8> {
    let out = command.output().unwrap();
    assert!(out.status.success(), "{command:?}: {out:?}");
    out.stdout
}
