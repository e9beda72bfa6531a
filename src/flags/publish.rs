//! `--publish`, which the command and the MCP server share.

use std::net::{Ipv4Addr, SocketAddr};
use std::str::FromStr;

use stockade::{Forward, Result, Sandbox};

/// A port in the sandbox, and the one on the host's loopback that leads to it.
#[derive(Clone, Copy)]
pub struct PublishedPort {
    /// 0 until a free one has been chosen.
    host_port: u16,
    pub port: u16,
}

impl PublishedPort {
    /// Keeps the host's port that it got, so that the next sandbox has the same address.
    pub async fn open(&mut self, sandbox: &Sandbox) -> Result<Forward> {
        let opened = sandbox.forward_from(self.host_port, self.port).await;
        let forward = opened.map_err(|error| error.with_field("--publish"))?;
        self.host_port = forward.address().port();
        Ok(forward)
    }

    pub fn address(self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.host_port).into()
    }

    pub fn announcement(self) -> String {
        format!("port {} is published at {}", self.port, self.address())
    }
}

impl FromStr for PublishedPort {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (host_port, port) = text.split_once(':').unwrap_or(("0", text));
        match (host_port.parse(), port.parse()) {
            (Ok(host_port), Ok(port @ 1..)) => Ok(Self { host_port, port }),
            _ => Err(
                "write a port from 1 to 65535, or two as in 8080:8000. The host's address is always 127.0.0.1",
            ),
        }
    }
}
