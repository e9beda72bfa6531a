//! The operator's TOML file.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use stockade::{Limits, Policy, Result, SecretTable};

use super::addresses::WildcardOrigin;
use super::cluster::config::{ClusterConfig, StorageConfig};
use super::config_error;
use super::cors::CorsOrigin;
use super::images::{ImagePattern, RegistryName};
use super::keys::{self, KeyHash};
use super::registry_logins::RegistryLogin;
use super::reloadable_file::ReloadableFile;
use super::secrets::TenantSecrets;
use crate::toml_errors::{self, Table, locate, table};

const KEY_VARIABLE: &str = "STOCKADE_API_KEY";
const MAX_TENANTS: usize = 10_000;
const USUAL_COMPILE_ARGS: [&str; 10] =
    ["-O*", "-std=*", "-D*", "-U*", "-g", "-Wall", "-Wextra", "-Werror", "-lm", "-static"];
/// Stands for "unlimited": a century, which can be added to an `Instant` without overflow.
pub(super) const NO_TIMEOUT: Duration = Duration::from_secs(100 * 365 * 86_400);

#[derive(Default)]
pub(super) struct Config {
    pub settings: Settings,
    pub tenants: BTreeMap<String, TenantConfig>,
    pub metrics_keys: Vec<KeyHash>,
}

/// The settings that SIGHUP does not reload.
#[derive(PartialEq)]
pub(super) struct Settings {
    pub listen: String,
    pub state_dir: Option<PathBuf>,
    pub user: Option<String>,
    pub tls: Option<TlsFiles>,
    pub host: HostConfig,
    pub http: HttpConfig,
    pub pool: PoolConfig,
    pub ports: PortsConfig,
    pub cluster: Option<ClusterConfig>,
    pub storage: Option<StorageConfig>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ConfigFile {
    listen: Option<String>,
    state_dir: Option<PathBuf>,
    user: Option<String>,
    metrics_key_sha256: Vec<KeyHash>,
    tls: Option<Table<TlsFiles>>,
    #[serde(deserialize_with = "table")]
    host: HostConfig,
    #[serde(deserialize_with = "table")]
    http: HttpConfig,
    #[serde(deserialize_with = "table")]
    pool: PoolConfig,
    #[serde(deserialize_with = "table")]
    ports: PortsConfig,
    cluster: Option<Table<ClusterConfig>>,
    storage: Option<Table<StorageConfig>>,
    tenants: BTreeMap<Name, Table<TenantConfig>>,
}

#[derive(PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// The caps on all tenants together.
#[derive(PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct HostConfig {
    pub max_concurrent: NonZero<u32>,
    pub max_memory: Option<ByteSize>,
    pub max_queued: u32,
    pub queue_timeout: Timeout,
    pub drain_timeout: Timeout,
    pub save_timeout: Timeout,
    /// Without it, as many as there are cores.
    pub max_running_jobs: Option<NonZero<usize>>,
    /// Without it, as many as the limit on open files allows.
    pub max_sandboxes: Option<u32>,
}

#[derive(PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct HttpConfig {
    pub max_connections: NonZero<usize>,
    pub max_body: ByteSize,
    pub max_file: ByteSize,
    pub client_timeout: Timeout,
    pub cors_origins: Vec<CorsOrigin>,
    pub playground: bool,
}

/// A key that is left out gets the library's default.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct PoolConfig {
    pub size: Option<usize>,
    pub idle_timeout: Option<Timeout>,
    pub preload: Vec<String>,
}

/// The addresses that browsers get for sandboxes' ports.
#[derive(PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct PortsConfig {
    pub origin: Option<WildcardOrigin>,
    pub max_lifetime: Timeout,
}

/// What one tenant may do.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct TenantConfig {
    /// With those of `keys`, once the file has been read.
    pub key_sha256: Vec<KeyHash>,
    /// Keys by the name that the audit log shows.
    pub keys: BTreeMap<Name, KeyHash>,
    /// Built-in names, or absolute paths once the file has been read.
    pub policies: Vec<PathBuf>,
    pub max_concurrent: NonZero<u32>,
    pub max_queued: u32,
    pub max_sandboxes: u32,
    pub max_port_connections: u32,
    pub max_memory: Option<ByteSize>,
    pub max_snapshot_bytes: ByteSize,
    pub max_blob_bytes: ByteSize,
    pub max_job_bytes: ByteSize,
    pub max_queued_jobs: u32,
    pub job_retention: Timeout,
    /// A `*` at the end of one matches anything.
    pub compile_args: Vec<String>,
    pub callback_hosts: Vec<String>,
    pub private_callback_hosts: Vec<String>,
    pub max_requests_per_second: NonZero<u32>,
    pub max_stream_bytes_per_second: ByteSize,
    pub idle_timeout: Timeout,
    /// How far off a sandbox's deadline may be.
    pub max_sandbox_timeout: Timeout,
    pub paused_retention: Timeout,
    pub packages: bool,
    pub images: Vec<ImagePattern>,
    pub registries: BTreeMap<RegistryName, Table<RegistryLogin>>,
    pub secrets: BTreeMap<String, SecretTable>,
    /// The config file's, where a secret's relative paths start.
    #[serde(skip)]
    pub folder: PathBuf,
    #[serde(skip)]
    pub loaded_secrets: TenantSecrets,
    pub keyless: bool,
    pub piston_any_version: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(super) struct ByteSize(pub u64);

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(super) struct Timeout(pub Duration);

/// Safe as a folder's name, in a log line and in a metric's label.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Name(pub String);

const fn count(count: u32) -> NonZero<u32> {
    NonZero::new(count).expect("a default is not zero")
}

impl Default for Settings {
    fn default() -> Self {
        ConfigFile::default().into_config(Path::new("/")).settings
    }
}

impl Default for HostConfig {
    fn default() -> Self {
        let half_a_minute = Timeout(Duration::from_secs(30));
        Self {
            max_concurrent: count(256),
            max_memory: None,
            max_queued: 1024,
            queue_timeout: half_a_minute,
            drain_timeout: half_a_minute,
            save_timeout: Timeout(Duration::from_secs(120)),
            max_running_jobs: None,
            max_sandboxes: None,
        }
    }
}

impl Default for HttpConfig {
    fn default() -> Self {
        Self {
            max_connections: NonZero::<usize>::MIN.saturating_add(1023),
            max_body: ByteSize(16 << 20),
            max_file: ByteSize(4 << 30),
            client_timeout: Timeout(Duration::from_secs(30)),
            cors_origins: Vec::new(),
            playground: true,
        }
    }
}

impl Default for PortsConfig {
    fn default() -> Self {
        Self { origin: None, max_lifetime: Timeout(Duration::from_secs(86_400)) }
    }
}

impl Default for TenantConfig {
    fn default() -> Self {
        Self {
            key_sha256: Vec::new(),
            keys: BTreeMap::new(),
            policies: vec!["default".into()],
            max_concurrent: count(8),
            max_queued: 0,
            max_sandboxes: 16,
            max_port_connections: 256,
            max_memory: None,
            max_snapshot_bytes: ByteSize(1 << 30),
            max_blob_bytes: ByteSize(1 << 30),
            max_job_bytes: ByteSize(1 << 30),
            max_queued_jobs: 10_000,
            job_retention: Timeout(Duration::from_secs(86_400)),
            compile_args: USUAL_COMPILE_ARGS.map(Into::into).into(),
            callback_hosts: Vec::new(),
            private_callback_hosts: Vec::new(),
            max_requests_per_second: count(1000),
            max_stream_bytes_per_second: ByteSize(16 << 20),
            idle_timeout: Timeout(Duration::from_secs(600)),
            max_sandbox_timeout: Timeout(Duration::from_secs(86_400)),
            paused_retention: Timeout(Duration::from_secs(7 * 86_400)),
            packages: false,
            images: Vec::new(),
            registries: BTreeMap::new(),
            secrets: BTreeMap::new(),
            folder: PathBuf::new(),
            loaded_secrets: TenantSecrets::default(),
            keyless: false,
            piston_any_version: false,
        }
    }
}

impl TenantConfig {
    /// Its allowlist is all that a callback may reach.
    pub fn callback_policy(&self) -> Policy {
        let policy = self.callback_hosts.iter().fold(Policy::default(), Policy::allow_host);
        self.private_callback_hosts.iter().fold(policy, Policy::allow_private_host)
    }

    pub fn key_name(&self, key: &KeyHash) -> Option<String> {
        self.keys.iter().find(|(_, known)| *known == key).map(|(name, _)| name.0.clone())
    }
}

impl Config {
    pub fn read(file: &ReloadableFile) -> Result<Self> {
        let folder = file.path.parent().unwrap_or(&file.path);
        Self::parse(&file.read()?, folder).map_err(|why| config_error(format!("{:?}: {why}", file.path)))
    }

    fn parse(bytes: &[u8], folder: &Path) -> Result<Self, String> {
        let text = str::from_utf8(bytes).map_err(|cause| {
            format!(
                "line {} is not UTF-8: save the file as UTF-8",
                toml_errors::line_at(bytes, cause.valid_up_to())
            )
        })?;
        let text = text.trim_start_matches('\u{feff}');
        let explain = |place: Option<String>, cause: &toml::de::Error| {
            let (line, why) = toml_errors::explain(text, cause);
            let place = place.map(|key| format!(", {key}")).unwrap_or_default();
            format!("line {}{place}: {why}", line.unwrap_or(1))
        };
        let parsed = toml::Deserializer::parse(text).map_err(|cause| explain(None, &cause))?;
        let document: ConfigFile = serde_path_to_error::deserialize(parsed)
            .map_err(|cause| explain(Some(cause.path().to_string()), cause.inner()))?;
        let config = document.into_config(folder);
        config.check().map(|()| config)
    }

    /// If the config has no tenant, adds one for the operator. Returns its key, if one was generated.
    pub fn ensure_a_tenant(&mut self) -> Result<Option<String>> {
        if !self.tenants.is_empty() {
            return Ok(None);
        }
        let given = std::env::var_os(KEY_VARIABLE);
        if given.is_none() && self.settings.cluster.is_some() {
            return Err(config_error("the config has no tenant, and each node would make a key of its own")
                .with_hint(format!("Add a tenant, or give every node the same {KEY_VARIABLE}")));
        }
        let made = given.is_none().then(keys::generate).transpose()?;
        let key = given.or(made.clone().map(Into::into)).unwrap_or_default();
        if key.is_empty() || !key.as_bytes().iter().all(u8::is_ascii_graphic) {
            let fix = "Set it to a key from `stockade keygen`, or unset it";
            return Err(config_error(format!(
                "{KEY_VARIABLE} is empty, or is not plain ASCII without spaces. {fix}"
            )));
        }
        let tenant = TenantConfig {
            key_sha256: vec![KeyHash::of(key.as_bytes())],
            policies: ["default", "strict", "agent"].map(Into::into).into(),
            max_concurrent: self.settings.host.max_concurrent,
            max_queued: self.settings.host.max_queued,
            max_sandboxes: 1024,
            packages: true,
            max_snapshot_bytes: ByteSize(16 << 30),
            max_blob_bytes: ByteSize(16 << 30),
            max_job_bytes: ByteSize(16 << 30),
            compile_args: vec!["*".into()],
            max_requests_per_second: NonZero::<u32>::MAX,
            max_stream_bytes_per_second: ByteSize(u64::MAX),
            ..TenantConfig::default()
        };
        self.tenants.insert("default".into(), tenant);
        Ok(made)
    }

    /// Settings that are valid, but probably a mistake.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let without_keys =
            self.tenants.iter().filter(|(_, tenant)| tenant.key_sha256.is_empty() && !tenant.keyless);
        without_keys
            .map(|(name, _)| format!("tenants.{name} lets nobody in. Add key_sha256 from `stockade keygen`"))
    }

    fn check(&self) -> Result<(), String> {
        let Settings { host, http, cluster, storage, .. } = &self.settings;
        match (cluster, storage) {
            (Some(cluster), Some(_)) => cluster.check()?,
            (Some(_), None) => {
                return Err("[cluster] needs [storage], with the url of a store that all nodes share".into());
            }
            (None, Some(_)) => {
                return Err(
                    "[storage] needs [cluster], whose database lists what is stored. One node is enough"
                        .into(),
                );
            }
            (None, None) => {}
        }
        let sizes = [
            ("host.max_memory", host.max_memory),
            ("http.max_body", Some(http.max_body)),
            ("http.max_file", Some(http.max_file)),
        ];
        if let Some((key, _)) = sizes.iter().find(|(_, size)| *size == Some(ByteSize(0))) {
            return Err(format!("{key}: 0 would allow nothing. Write a size, or leave the key out"));
        }
        if self.tenants.len() > MAX_TENANTS {
            return Err(format!("there are more than {MAX_TENANTS} tenants"));
        }
        let mut owners: std::collections::HashMap<_, _> =
            self.metrics_keys.iter().map(|hash| (hash, "metrics_key_sha256")).collect();
        let mut keyless = None;
        for (name, tenant) in &self.tenants {
            let shared = tenant
                .key_sha256
                .iter()
                .find_map(|hash| owners.insert(hash, name).filter(|other| other != name));
            let fault = match (shared, tenant.keyless.then(|| keyless.replace(name)).flatten()) {
                (Some(other), _) => format!("{other} has one of its keys too. Give each a key of its own"),
                (_, Some(other)) => format!("{other} is keyless too, and only one tenant can be"),
                _ if tenant.policies.is_empty() => {
                    "policies is empty. Name at least one, such as \"default\"".into()
                }
                _ if tenant.max_stream_bytes_per_second.0 < 64 << 10 => {
                    "max_stream_bytes_per_second is at least 64KiB".into()
                }
                _ if let Err(error) = tenant.callback_policy().check() => {
                    format!("callback_hosts: {}", error.cause())
                }
                _ => continue,
            };
            return Err(format!("tenants.{name}: {fault}"));
        }
        Ok(())
    }
}

impl ConfigFile {
    fn into_config(self, folder: &Path) -> Config {
        let listen = self.listen.unwrap_or_else(|| "127.0.0.1:7878".into());
        let socket =
            listen.strip_prefix("unix:").map(|path| format!("unix:{}", locate(folder, path).display()));
        let tls = |Table(files): Table<TlsFiles>| TlsFiles {
            certificate: locate(folder, files.certificate),
            key: locate(folder, files.key),
        };
        let mut tenants: BTreeMap<_, _> =
            self.tenants.into_iter().map(|(name, tenant)| (name.0, tenant.0)).collect();
        for tenant in tenants.values_mut() {
            tenant.key_sha256.extend(tenant.keys.values());
            tenant.folder = folder.into();
        }
        for Table(login) in tenants.values_mut().flat_map(|tenant| tenant.registries.values_mut()) {
            login.password_file = locate(folder, &login.password_file);
        }
        let policies = tenants.values_mut().flat_map(|tenant| &mut tenant.policies);
        // As with `--policy`, a word with no dot and no slash is a built-in name.
        for file in
            policies.filter(|policy| policy.as_os_str().as_bytes().iter().any(|byte| b"/.".contains(byte)))
        {
            *file = locate(folder, &file).components().collect();
        }
        let settings = Settings {
            listen: socket.unwrap_or(listen),
            state_dir: self.state_dir.map(|path| locate(folder, path)),
            user: self.user,
            tls: self.tls.map(tls),
            host: self.host,
            http: self.http,
            pool: self.pool,
            ports: self.ports,
            cluster: self.cluster.map(|Table(cluster)| cluster.relative_to(folder)),
            storage: self.storage.map(|Table(storage)| storage.relative_to(folder)),
        };
        Config { settings, tenants, metrics_keys: self.metrics_key_sha256 }
    }
}

/// Parses a value with the syntax of a policy's limit `key`.
fn as_limit(key: &str, value: toml::Value) -> Result<Limits, String> {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    Limits::new().set(key, &text).map_err(|error| error.cause().into())
}

impl TryFrom<toml::Value> for ByteSize {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        // `output` is the only size in a policy that may be zero.
        if as_limit("output", value.clone()).is_ok_and(|limits| limits.output == Some(0)) {
            return Ok(Self(0));
        }
        as_limit("memory", value).map(|limits| Self(limits.memory.unwrap_or_default()))
    }
}

impl TryFrom<toml::Value> for Timeout {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        as_limit("timeout", value).map(|limits| Self(limits.timeout.unwrap_or_default().min(NO_TIMEOUT)))
    }
}

impl TryFrom<String> for Name {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        match name.len() {
            1..=64 if is_plain => Ok(Self(name)),
            _ => Err("a tenant's or a key's name is 1 to 64 ASCII letters, digits, dashes and underscores"),
        }
    }
}
