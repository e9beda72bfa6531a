//! The `[cluster]` and `[storage]` tables of the operator's file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;

use crate::service::config::{ByteSize, Timeout};
use crate::toml_errors::locate;

const LEASES: std::ops::RangeInclusive<Duration> = Duration::from_secs(2)..=Duration::from_secs(600);

#[derive(PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ClusterConfig {
    pub database: String,
    pub password_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub peer_listen: String,
    /// Without it, the address that `peer_listen` was bound to.
    pub advertise: Option<String>,
    pub secret_file: PathBuf,
    #[serde(default = "usual_lease")]
    pub lease: Timeout,
}

#[derive(PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct StorageConfig {
    pub url: String,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub access_key_id: Option<String>,
    pub secret_access_key_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    /// Whether the cloud's metadata address may be asked for keys.
    #[serde(default)]
    pub instance_role: bool,
    #[serde(default = "usual_blob_cache")]
    pub blob_cache: ByteSize,
}

fn usual_lease() -> Timeout {
    Timeout(Duration::from_secs(15))
}

fn usual_blob_cache() -> ByteSize {
    ByteSize(4 << 30)
}

impl ClusterConfig {
    pub fn relative_to(mut self, folder: &Path) -> Self {
        let files = [&mut self.password_file, &mut self.ca_file].into_iter().flatten();
        files.chain([&mut self.secret_file]).for_each(|file| *file = locate(folder, &file));
        self
    }

    pub fn check(&self) -> Result<(), String> {
        if !LEASES.contains(&self.lease.0) {
            return Err("cluster.lease: write a time from 2s to 10m".into());
        }
        if self.peer_listen.starts_with("unix:") {
            return Err("cluster.peer_listen: nodes talk over TCP. Write HOST:PORT".into());
        }
        self.advertise
            .as_deref()
            .map_or(Ok(()), check_address)
            .map_err(|why| format!("cluster.advertise: {why}"))
    }
}

impl StorageConfig {
    pub fn relative_to(mut self, folder: &Path) -> Self {
        let files = [&mut self.secret_access_key_file, &mut self.ca_file].into_iter().flatten();
        files.for_each(|file| *file = locate(folder, &file));
        self
    }
}

/// Whether other nodes could connect to it.
pub(crate) fn check_address(address: &str) -> Result<(), &'static str> {
    let parsed = address.parse::<axum::http::uri::Authority>().ok().filter(|_| !address.contains('@'));
    let is_unspecified = address.parse::<std::net::SocketAddr>().is_ok_and(|it| it.ip().is_unspecified());
    match parsed.filter(|parsed| !parsed.host().is_empty()).and_then(|parsed| parsed.port_u16()) {
        Some(1..) if address.len() <= 260 && !is_unspecified => Ok(()),
        _ => Err("write the HOST:PORT at which the other nodes reach this one's peer_listen"),
    }
}
