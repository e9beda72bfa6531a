//! Several nodes as one service, on a real PostgreSQL and a real SeaweedFS.
//!
//! `STOCKADE_TEST_CLUSTER=1` runs the service's own suite through nodes that do not own the sandboxes.

#[path = "../service/backends.rs"]
mod backends;
#[allow(dead_code)]
#[path = "../service/client.rs"]
mod client;
#[path = "../service/harness.rs"]
mod harness;
#[allow(dead_code)]
#[path = "../service/setup.rs"]
mod setup;
#[path = "../support/mod.rs"]
mod support;
#[path = "../support/images.rs"]
mod test_images;

mod fault_run;
mod faults;
mod link;
mod operations;
mod placement;
mod quotas;
mod security;
mod sharing;

use backends::Backends;
use harness::Server;
use serde_json::Value;

/// For tests that wait for one to expire.
const SHORT_LEASE: &str = "cluster.lease = '4s'\n";

impl Backends {
    /// `None`, after a skip, if the servers are not installed.
    fn if_installed() -> Option<Self> {
        backends::are_installed().then(Self::new)
    }

    /// The same cluster, for a node that reaches the database over `link`.
    fn through(&self, link: &link::Link) -> Self {
        Self { database_port: link.port, ..self.clone() }
    }

    fn with_database_on(self, postgres: &backends::Postgres) -> Self {
        Self { database_port: postgres.port, ..self }.created()
    }

    /// A node that has not been launched. `own` goes before all else in its config.
    fn prepared_node(&self, own: &str, config: &str) -> Server {
        let mut node = setup::prepared();
        self.enrol(&mut node);
        node.overrides("pool.size = 0").overrides(own).configure(config);
        node
    }

    #[track_caller]
    fn node(&self, own: &str, config: &str) -> Server {
        let mut node = self.prepared_node(own, config);
        node.launch(node.serve());
        node
    }

    /// They start at once, so they also race to make the tables.
    fn nodes<const N: usize>(&self, config: &str) -> [Server; N] {
        std::thread::scope(|scope| {
            [(); N].map(|()| scope.spawn(|| self.node("", config))).map(|it| it.join().unwrap())
        })
    }
}

impl Server {
    fn metric(&self, name: &str) -> f64 {
        let (text, start) = (self.stranger().get("/metrics").text(), format!("stockade_{name} "));
        text.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok()).unwrap()
    }

    /// `stockade cluster`, with this node's config.
    fn cluster_command(&self, arguments: &[&str]) -> (bool, Value) {
        let mut command = std::process::Command::new(harness::BINARY);
        let out = command
            .arg("cluster")
            .args(arguments)
            .arg("--json")
            .arg("--config")
            .arg(self.path("config.toml"))
            .output();
        let out = out.unwrap();
        (out.status.success(), serde_json::from_slice(&out.stdout).unwrap())
    }
}
