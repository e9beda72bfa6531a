//! Starting `scripts/relay.py`, which adds an index's credentials to the requests for it.

use crate::policy::packages::Index;
use crate::{Child, Command, Error, ErrorCode, Event, Result, Sandbox};

const SCRIPT: &str = include_str!("scripts/relay.py");
/// Where it listens in an install's sandbox. That alone bypasses the proxy, so an index on the host's loopback
/// can be reached.
pub(super) const ADDRESS: &str = "127.0.1.1";
const CERTIFICATES: &str = "/tmp/certificates.pem";

/// What the commands of a sandbox that talks to indexes need.
pub(super) struct Connectivity {
    has_certificates: bool,
}

impl Connectivity {
    pub async fn new(sandbox: &Sandbox, certificates: &str) -> Result<Self> {
        if !certificates.is_empty() {
            sandbox.write_file(CERTIFICATES, certificates).await?;
        }
        Ok(Self { has_certificates: !certificates.is_empty() })
    }

    pub fn apply(&self, mut command: Command) -> Command {
        for name in ["CERTIFICATES", "SSL_CERT_FILE"].into_iter().filter(|_| self.has_certificates) {
            command = command.env(name, CERTIFICATES);
        }
        command.env("no_proxy", ADDRESS).env("NO_PROXY", ADDRESS)
    }

    /// Isolated, it imports nothing from a folder that an install script can write.
    pub fn python(&self, sandbox: &Sandbox, script: &str) -> Result<Command> {
        let python = sandbox.stockade().language("python")?.program_under(sandbox.policy());
        let python = python.map_err(|error| error.within("this index needs Python"))?;
        Ok(self.apply(Command::new(python).args(["-I", "-S", "-c", script]).cwd("/")))
    }
}

/// Returns the relay, and the local origin that stands for each index. With an `alias`, it serves a guest of
/// another sandbox, which knows the index by that host name.
pub(super) async fn start(
    sandbox: &Sandbox,
    connectivity: &Connectivity,
    indexes: &[&Index],
    alias: Option<&str>,
) -> Result<(Child, Vec<Index>)> {
    let mut input = String::new();
    for index in indexes {
        let secret = index.authorization.as_deref().unwrap_or_default();
        if !secret.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()) {
            return Err(
                Error::policy(format!("the token for {index:?} is not plain ASCII")).with_hint("Correct it")
            );
        }
        input += &format!("{}{} {secret}\n", index.origin(), index.path);
    }
    let mut relay = sandbox.spawn(connectivity.python(sandbox, SCRIPT)?.args(alias).stdin(input)).await?;
    let mut line = String::new();
    while !line.ends_with('\n') {
        match relay.next_event().await {
            Some(Event::Stdout(chunk)) => line += &chunk.text(),
            Some(_) => {}
            None => {
                let why = "the relay for the index's credentials did not start";
                return Err(Error::new(ErrorCode::OverQuota, why).with_hint("Raise limits.install"));
            }
        }
    }
    let origins = line.split_whitespace().map(Index::parse).collect::<Result<_, _>>();
    Ok((relay, origins.map_err(|why| Error::internal("read the relay's address", why))?))
}
