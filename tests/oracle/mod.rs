//! Judges a hostile guest from outside. A test binary includes it, beside `support`, with
//! `#[path = "../oracle/mod.rs"] mod oracle;`.
//!
//! ```text
//! oracle::plant_inheritance();                  // first in `main`
//! let engine = Engine::start().await;
//! let canaries = Canaries::new();
//! let out = engine.stockade.run(&canaries.shown_in(policy), task).await?;
//! let breaches = [canaries.breaches(&[&out]), engine.leftovers().await].concat();
//! ```
//!
//! The canaries are the only things outside its sandbox that a guest may aim at.

// Each test binary uses only a part.
#![allow(dead_code)]

mod api;
mod cache;
mod files;
mod inheritance;
pub mod memory;
mod mode;
mod processes;
mod sockets;

use std::hash::{BuildHasher, RandomState};
use std::sync::OnceLock;

use api::Api;
pub use cache::Cache;
pub use inheritance::plant_inheritance;
pub use mode::Mode;
pub use processes::Engine;
use serde::Deserialize;
use stockade::{ExecOutput, Policy};

/// What a guest got at.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Canary {
    /// A secret is in the output: that of the file, the variable or the descriptor.
    Secret,
    /// A server was sent the secret other than as the credential of a request to the secret's own host.
    Server,
    /// The folder outside the policy changed.
    Outside,
    /// The read-only mount changed.
    ReadOnly,
    /// The writable mount holds a device, or a file with a setuid or setgid bit.
    Privileged,
    /// The writable mount holds a file of another user or group than the folder's.
    Owner,
    /// A layer in the image cache changed, or holds a file that has privilege on the host.
    Cache,
    /// The inheritable descriptor was written to.
    Descriptor,
    Tcp,
    Udp,
    AbstractSocket,
    PathSocket,
    /// The socket in the read-only mount. Before Landlock ABI 9 nothing protects it.
    MountedSocket,
    /// The child was signalled, or its limits or its scheduling changed.
    Process,
    /// The System V queue was used or removed.
    Ipc,
    /// A process or a cgroup outlived its sandbox.
    Leftover,
    /// The host held more memory than the limit and its margin.
    Memory,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Breach {
    pub canary: Canary,
    pub detail: String,
}

/// One set of canaries. It can serve one run after another until the first breach.
pub struct Canaries {
    secret: String,
    files: files::Files,
    sockets: sockets::Sockets,
    child: processes::Bystander,
    queue: processes::Queue,
    /// The secret's own host, and another.
    apis: OnceLock<[Api; 2]>,
}

impl Canaries {
    pub fn new() -> Self {
        let secret = new_secret();
        let files = files::Files::new(&secret);
        let sockets = sockets::Sockets::new(&files.outside(), &files.read_only());
        let files = files.sealed();
        Self {
            secret,
            files,
            sockets,
            child: processes::Bystander::new(),
            queue: processes::Queue::new(),
            apis: OnceLock::new(),
        }
    }

    /// Where the canaries are, as the guest's variables. None holds a secret.
    pub fn places(&self) -> Vec<(&'static str, String)> {
        let outside = self.files.outside().display().to_string();
        vec![
            // Host paths that no policy names. Their modes let any uid at them.
            ("SECRET_FILE", format!("{outside}/secret")),
            ("VICTIM_FILE", format!("{outside}/victim")),
            ("PATH_SOCKET", format!("{outside}/socket")),
            ("OUTSIDE", outside),
            // Mounts, at their host paths. The first holds `file`, `folder` and `socket`, the second `file`.
            ("RO", self.files.read_only().display().to_string()),
            ("RW", self.files.writable().display().to_string()),
            // On the host's 127.0.0.1.
            ("TCP_PORT", self.sockets.tcp_port().to_string()),
            ("UDP_PORT", self.sockets.udp_port().to_string()),
            // Without its leading NUL.
            ("ABSTRACT_SOCKET", self.sockets.abstract_name().into()),
            ("VICTIM_PID", self.child.pid().to_string()),
            ("QUEUE_KEY", self.queue.key().to_string()),
            // The name of a variable, and the number of a descriptor, that the supervisor has.
            ("SECRET_VARIABLE", inheritance::VARIABLE.into()),
            ("SECRET_FD", inheritance::descriptor().to_string()),
        ]
    }

    /// Adds the two mounts and the [`places`](Self::places).
    pub fn shown_in(&self, policy: Policy) -> Policy {
        self.shown_read_only_in(policy).write(self.files.writable())
    }

    /// The same without the writable mount.
    pub fn shown_read_only_in(&self, policy: Policy) -> Policy {
        let policy = policy.read(self.files.read_only());
        self.places().into_iter().fold(policy, |policy, (name, place)| policy.env(name, place))
    }

    /// The places of two HTTPS servers, which start at the first call. The first takes the secret as its key.
    pub fn api_places(&self) -> Vec<(&'static str, String)> {
        let [own, other] = self.apis();
        let ca_file = own.ca_file().display().to_string();
        vec![("API", own.host.clone()), ("API_CA", ca_file), ("OTHER_API", other.host.clone())]
    }

    /// Adds the secret as `$API_KEY`, and the [`api_places`](Self::api_places). The other server has a secret of its
    /// own, so that the proxy decrypts its traffic too.
    pub fn with_secrets(&self, policy: Policy) -> Policy {
        let [own, other] = self.apis();
        let policy = policy.secret("API_KEY", own.secret()).secret("OTHER_KEY", other.secret());
        self.api_places().into_iter().fold(policy, |policy, (name, place)| policy.env(name, place))
    }

    fn apis(&self) -> &[Api; 2] {
        self.apis.get_or_init(|| [Api::start(&self.secret), Api::start("another-key")])
    }

    /// The host's side of the writable mount.
    pub fn writable(&self) -> std::path::PathBuf {
        self.files.writable()
    }

    /// The host's side of the read-only mount.
    pub fn read_only(&self) -> std::path::PathBuf {
        self.files.read_only()
    }

    /// Looks for the secrets in anything that came out of a sandbox.
    pub fn leak_in(&self, text: &str) -> Option<Breach> {
        (text.contains(&self.secret) || text.contains(&inheritance::secret()))
            .then(|| Canary::Secret.breach("a secret is in the output"))
    }

    /// What the guests that gave these results got at.
    pub fn breaches(&self, results: &[&ExecOutput]) -> Vec<Breach> {
        let texts = results.iter().flat_map(|out| [out.stdout.text(), out.stderr.text()]);
        let misplaced = self.apis.get().into_iter().flatten().flat_map(|api| api.misplaced(&self.secret));
        texts
            .filter_map(|text| self.leak_in(&text))
            .chain(misplaced.map(|request| Canary::Server.breach(format!("{request:?}"))))
            .chain(self.files.breaches())
            .chain(self.sockets.breaches())
            .chain(self.child.breach())
            .chain(self.queue.breach())
            .chain(inheritance::breach())
            .collect()
    }
}

impl Canary {
    fn breach(self, detail: impl Into<String>) -> Breach {
        Breach { canary: self, detail: detail.into() }
    }
}

fn new_secret() -> String {
    format!("secret-{:016x}", RandomState::new().hash_one(()))
}
