//! `stockade serve`, `stockade engine` and `stockade keygen`.

use std::path::{Path, PathBuf};

use clap::{Args, ValueHint};
use stockade::{Builder, Error, Result};

use crate::cli::options::{HostOptions, PolicyOptions};
use crate::console::{self, StdStream};
use crate::flags::{LIMITS, limit_flag};
use crate::logging::LogOptions;
use crate::service::{self, ServeOptions, keys, local_engine};

#[derive(Args)]
pub struct Serve {
    /// The tenants and their quotas, in TOML. Without it there is one, whose key is STOCKADE_API_KEY or is printed
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    config: Option<PathBuf>,
    /// Where to listen [default: 127.0.0.1:7878]
    #[arg(long, value_name = "ADDR|unix:PATH")]
    listen: Option<String>,
    /// In a cluster, where the other nodes reach this one's peer_listen
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,
    /// Check the config, its policies and this host, and exit. It can run beside the service
    #[arg(long)]
    check: bool,
    /// With --check, print the answer as JSON
    #[arg(long, requires = "check")]
    pub json: bool,
    #[command(flatten)]
    host: HostOptions,
    #[command(flatten)]
    log: LogOptions,
}

#[derive(Args)]
pub struct Engine {
    /// The parent's pid
    #[arg(long, value_name = "PID")]
    parent: i32,
    /// Keep snapshots here, and not in a temporary folder
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Print an error as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    policy: PolicyOptions,
    #[command(flatten)]
    host: HostOptions,
}

#[derive(Args)]
pub struct Keygen {
    /// Print the key and its hash as JSON
    #[arg(long)]
    pub json: bool,
}

impl Serve {
    pub fn execute(self) -> Result<u8> {
        let builder = self.host.builder_with_default_parent(systemd_unit_cgroup());
        if self.check {
            return super::block_on(self.check(builder));
        }
        service::serve(builder, &self.options(), &self.log)
    }

    fn options(&self) -> ServeOptions<'_> {
        ServeOptions {
            config: self.config.as_deref(),
            listen: self.listen.as_deref(),
            advertise: self.advertise.as_deref(),
        }
    }

    async fn check(&self, builder: Builder) -> Result<u8> {
        let report = service::check(builder, &self.options()).await?;
        if self.json {
            return console::print_result(StdStream::Stdout, console::json_line(&report)?, 0);
        }
        report.warnings.iter().for_each(|warning| console::print_note(warning));
        let answer = format!("The service can start, with the tenants {}.\n", report.tenants.join(", "));
        console::print_result(StdStream::Stdout, answer, 0)
    }
}

impl Engine {
    pub fn execute(self) -> Result<u8> {
        self.serve().map_err(in_python)
    }

    fn serve(self) -> Result<u8> {
        let policy =
            (self.policy.policy.as_deref().map_or(Path::new("default"), Path::new), self.policy.load()?);
        let options =
            local_engine::EngineOptions { parent: self.parent, policy, state_dir: self.state_dir.as_deref() };
        local_engine::serve(self.host.builder(), options).map(|()| 0)
    }
}

/// The Python client turned its arguments into flags, so its errors name the arguments.
fn in_python(error: Error) -> Error {
    let error = error.reword(local_engine::python_keyword);
    let argument = match error.field() {
        Some("--allow-host") => Some("allow_hosts".into()),
        Some("--allow-private-host") => Some("allow_private_hosts".into()),
        Some(flag) => LIMITS.iter().find(|key| limit_flag(key) == flag).map(|key| format!("limits.{key}")),
        None => None,
    };
    argument.into_iter().fold(error, Error::with_field)
}

/// On cgroup v2, the cgroup of this process's systemd service. Sandboxes go beneath it, because in a separate
/// scope they would escape the unit's limits and outlive its stop.
fn systemd_unit_cgroup() -> Option<PathBuf> {
    std::env::var("SYSTEMD_EXEC_PID").ok().filter(|pid| *pid == std::process::id().to_string())?;
    let membership = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    // `0::` marks the v2 hierarchy.
    membership.lines().find_map(|line| line.strip_prefix("0::")).map(PathBuf::from)
}

impl Keygen {
    pub fn execute(self) -> Result<u8> {
        let key = keys::generate()?;
        let hash = keys::KeyHash::of(key.as_bytes()).to_string();
        let answer = match self.json {
            true => console::json_line(&serde_json::json!({"key": key, "key_sha256": hash}))?,
            false => format!(
                "# For the client, and stored nowhere:\nkey = \"{key}\"\n# For the config:\nkey_sha256 = [\"{hash}\"]\n"
            ),
        };
        console::print_result(StdStream::Stdout, answer, 0)
    }
}
