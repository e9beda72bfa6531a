//! A real PostgreSQL and a real SeaweedFS on loopback, and the config that makes a node of them.

// Each program that includes it uses only a part.
#![allow(dead_code)]

use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::json;

use crate::harness::Server;
use crate::support::{self, has_toolchain, is_root, wait_until};

pub const PASSWORD: &str = "password of the database";
pub const SECRET: &str = "a secret of the test's own, with over 32 bytes";
pub const S3_SECRET: &str = "secret-of-the-test";
/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;
/// Runs a server until stdin gives a signal's name or closes. So it also ends if the tests are killed.
const SUPERVISE: &str = r#""$@" & if read -r signal; then kill -s "$signal" $!; wait; else kill -s "$LAST" $!; wait; rm -rf $FILES; fi"#;

/// A server that can be stopped, and started again on the same files and ports.
struct Daemon {
    folder: PathBuf,
    command: Vec<String>,
    /// The signal that ends it soonest, and the sockets that it then leaves outside its folder.
    last_signal: &'static str,
    sockets: String,
    shell: Option<Child>,
}

pub struct Postgres {
    daemon: Daemon,
    pub port: u16,
}

pub struct Seaweed {
    daemon: Daemon,
    pub port: u16,
    filer_port: u16,
}

/// A database and a prefix in the bucket, for one cluster.
#[derive(Clone)]
pub struct Backends {
    pub database: String,
    pub database_port: u16,
    pub store_port: u16,
    pub filer_port: u16,
}

fn program(toolchain: &str, name: &str) -> String {
    format!("{}/{toolchain}/bin/{name}", std::env::var("STOCKADE_TOOLCHAINS").unwrap())
}

/// False, after a skip, if either server is not installed.
pub fn are_installed() -> bool {
    has_toolchain("postgresql") && has_toolchain("seaweedfs")
}

/// Below the range that the kernel chooses from, so that it stays free while its server is stopped.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| (std::process::id() * 251).into());
    let candidates = std::iter::repeat_with(|| 12_000 + NEXT.fetch_add(1, Ordering::Relaxed) % 20_000);
    candidates
        .map(|port| port.try_into().unwrap())
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

fn unprivileged(program: &str, folder: &Path) -> Command {
    let mut command = Command::new(program);
    command.current_dir(folder).env_clear().env("PATH", "/usr/bin:/bin").env("HOME", folder);
    if is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

fn new_folder() -> PathBuf {
    let folder = support::public_folder().keep();
    if is_root() {
        std::os::unix::fs::chown(&folder, Some(NOBODY), Some(NOBODY)).unwrap();
    }
    folder
}

impl Daemon {
    fn start(&mut self) {
        let log = File::options().create(true).append(true).open(self.folder.join("log")).unwrap();
        let mut shell = unprivileged("sh", &self.folder);
        shell.args(["-c", SUPERVISE, "sh"]).args(&self.command).process_group(0);
        shell
            .env("LAST", self.last_signal)
            .env("FILES", format!("{} {}", self.folder.display(), self.sockets));
        self.shell =
            Some(shell.stdin(Stdio::piped()).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
    }

    fn stop(&mut self, signal: &str) {
        let Some(mut shell) = self.shell.take() else { return };
        std::io::Write::write_all(shell.stdin.as_mut().unwrap(), format!("{signal}\n").as_bytes()).unwrap();
        shell.wait().unwrap();
    }
}

impl Postgres {
    /// `settings` are lines of `postgresql.conf`.
    pub fn new(settings: &str) -> Self {
        let (folder, port) = (new_folder(), free_port());
        fs::write(folder.join("password"), PASSWORD).unwrap();
        let mut initdb = unprivileged(&program("postgresql", "initdb"), &folder);
        initdb.args([
            "--no-sync",
            "--auth=scram-sha-256",
            "--pwfile=password",
            "--username=stockade",
            "-E",
            "UTF8",
            "data",
        ]);
        let made = initdb.output().unwrap();
        assert!(made.status.success(), "{made:?}");
        let own = format!(
            "listen_addresses = '127.0.0.1'\nport = {port}\nunix_socket_directories = ''\nmax_connections = 200\n"
        );
        fs::write(folder.join("data/postgresql.conf"), own + settings).unwrap();
        let command = [&program("postgresql", "postgres"), "-D", "data"].map(Into::into).into();
        let mut postgres = Self {
            daemon: Daemon { folder, command, last_signal: "QUIT", sockets: String::new(), shell: None },
            port,
        };
        postgres.start();
        postgres
    }

    pub fn folder(&self) -> &Path {
        &self.daemon.folder
    }

    pub fn start(&mut self) {
        self.daemon.start();
        wait_until("PostgreSQL is up", || psql(self.port, "postgres", "SELECT 1").is_ok());
    }

    pub fn stop(&mut self) {
        self.daemon.stop("INT");
    }

    /// It writes nothing more, and has to recover from its log.
    pub fn crash(&mut self) {
        self.daemon.stop("QUIT");
    }
}

fn psql(port: u16, database: &str, sql: &str) -> Result<String, String> {
    let mut psql = Command::new(program("postgresql", "psql"));
    psql.env_clear().env("PGPASSWORD", PASSWORD).args([
        "-XqAt",
        "-h",
        "127.0.0.1",
        "-U",
        "stockade",
        "-p",
        &port.to_string(),
    ]);
    let out = psql.args(["-d", database, "-c", sql]).output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end().to_owned();
    if out.status.success() { Ok(text(&out.stdout)) } else { Err(text(&out.stderr)) }
}

/// Whether it succeeded.
fn curl(arguments: &[&str]) -> bool {
    let out = Command::new("curl")
        .args(["-q", "--silent", "--fail", "--noproxy", "*", "-m", "60"])
        .args(arguments)
        .output()
        .unwrap();
    out.status.success()
}

impl Seaweed {
    pub fn new() -> Self {
        let folder = new_folder();
        let keys = json!([{"accessKey": "test", "secretKey": S3_SECRET}]);
        let identities = json!({"identities": [{"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}]});
        fs::write(folder.join("identities.json"), identities.to_string()).unwrap();
        let options = "server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.config=identities.json -s3.port.iceberg=0 \
            -master.telemetry=false -master.volumeSizeLimitMB=2000 -volume.max=32 -volume.preStopSeconds=0 \
            -volume.minFreeSpace=0 -filer.localSocket=filer.sock -s3.localSocket=s3.sock";
        let (mut command, mut sockets) = (vec![program("seaweedfs", "weed")], String::new());
        command.extend(options.split_whitespace().map(Into::into));
        let [_, _, filer_port, port] = ["master", "volume", "filer", "s3"].map(|part| {
            let (port, grpc) = (free_port(), free_port());
            command.extend([format!("-{part}.port={port}"), format!("-{part}.port.grpc={grpc}")]);
            sockets += &format!(" /tmp/seaweedfs-{part}-grpc-{grpc}.sock");
            port
        });
        let mut seaweed = Self {
            daemon: Daemon { folder, command, last_signal: "KILL", sockets, shell: None },
            port,
            filer_port,
        };
        seaweed.start();
        seaweed
    }

    pub fn start(&mut self) {
        self.daemon.start();
        wait_until("SeaweedFS listens", || TcpStream::connect(("127.0.0.1", self.port)).is_ok());
        let user = format!("test:{S3_SECRET}");
        let put = |path: &str, body: &str| {
            let (url, payload) =
                (format!("http://127.0.0.1:{}/{path}", self.port), "x-amz-content-sha256: UNSIGNED-PAYLOAD");
            curl(&[
                "-X",
                "PUT",
                "--aws-sigv4",
                "aws:amz:us-east-1:s3",
                "--user",
                &user,
                "-H",
                payload,
                "--data-binary",
                body,
                &url,
            ])
        };
        // In its first 15 seconds it holds up every write but the first.
        wait_until("SeaweedFS stores objects", || {
            (put("stockade", ""), (0..3).all(|_| put("stockade/ready", "x"))).1
        });
    }

    pub fn stop(&mut self) {
        self.daemon.stop("KILL");
    }
}

impl Backends {
    /// On servers that all tests of this process share.
    pub fn new() -> Self {
        static SHARED: LazyLock<(Postgres, Seaweed)> = LazyLock::new(|| start_both("fsync = off"));
        Self::on(&SHARED.0, &SHARED.1)
    }

    pub fn on(postgres: &Postgres, seaweed: &Seaweed) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let database = format!("cluster_{}", COUNT.fetch_add(1, Ordering::Relaxed));
        Self {
            database,
            database_port: postgres.port,
            store_port: seaweed.port,
            filer_port: seaweed.filer_port,
        }
        .created()
    }

    pub fn created(self) -> Self {
        psql(self.database_port, "postgres", &format!("CREATE DATABASE {}", self.database)).unwrap();
        self
    }

    #[track_caller]
    pub fn sql(&self, sql: &str) -> String {
        psql(self.database_port, &self.database, sql).unwrap()
    }

    /// Whether the store has the object.
    pub fn has_object(&self, key: &str) -> bool {
        curl(&["--head", &self.filer_url(key)])
    }

    pub fn overwrite_object(&self, key: &str, content: &str) {
        assert!(curl(&["-X", "PUT", "--data-binary", content, "-H", "Content-Type:", &self.filer_url(key)]));
    }

    fn filer_url(&self, key: &str) -> String {
        format!("http://127.0.0.1:{}/buckets/stockade/{}/{key}", self.filer_port, self.database)
    }

    /// Makes `server` a node of this cluster, whatever config it is given.
    pub fn enrol(&self, server: &mut Server) {
        let Self { database, database_port, store_port, .. } = self;
        server
            .write("database.password", format!("{PASSWORD}\n"))
            .write("cluster.key", SECRET)
            .write("s3.key", S3_SECRET);
        server.overrides(&format!(
            "[cluster]
             database = 'postgres://stockade@127.0.0.1:{database_port}/{database}'
             password_file = 'database.password'
             peer_listen = '127.0.0.1:0'
             secret_file = 'cluster.key'
             [storage]
             url = 's3://stockade/{database}'
             endpoint = 'http://127.0.0.1:{store_port}'
             access_key_id = 'test'
             secret_access_key_file = 's3.key'"
        ));
    }
}

pub fn start_both(settings: &str) -> (Postgres, Seaweed) {
    std::thread::scope(|scope| {
        let seaweed = scope.spawn(Seaweed::new);
        (Postgres::new(settings), seaweed.join().unwrap())
    })
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // Waiting closes its stdin.
        self.shell
            .take()
            .map_or_else(|| drop(fs::remove_dir_all(&self.folder)), |mut shell| drop(shell.wait()));
    }
}
