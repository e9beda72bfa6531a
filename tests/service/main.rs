//! `stockade serve` as its clients and its operator see it: the real binary, on the real kernel.

#[path = "../support/mod.rs"]
mod support;

#[path = "../support/images.rs"]
mod test_images;

mod accounts;
mod attach;
mod bad_input;
mod cells;
mod client;
mod connections;
mod copies;
mod descriptors;
mod disconnects;
mod harness;
mod host_faults;
mod image_pulls;
mod images;
mod jobs;
mod judge;
mod judge0;
mod lasting_work;
mod logging;
mod network;
mod operations;
mod pool;
mod ports;
mod privilege;
mod processes;
mod quotas;
mod restart;
mod routes;
mod shell;
mod slips;
mod starting;
mod state;
mod tenancy;

use harness::Server;

/// Its timeout is longer than a test waits, so it never does the work of a guard that is broken.
const POLICY: &str = "[limits]\ntimeout = '10m'\nmemory = '128MiB'\n";
/// Each start asks every toolchain for its version, and these are slow to answer.
const UNUSED: [&str; 17] = [
    "javascript",
    "typescript",
    "cpp",
    "rust",
    "java",
    "csharp",
    "go",
    "ruby",
    "php",
    "perl",
    "lua",
    "r",
    "kotlin",
    "haskell",
    "pascal",
    "fortran",
    "sql",
];

/// A tenant with [`POLICY`].
fn tenant(name: &str, terms: &str) -> String {
    harness::tenant(name, &format!("policies = ['patient.toml']\n{terms}"))
}

/// The tenants `acme` and `bolt`.
fn both(terms: &str) -> String {
    tenant("acme", terms) + &tenant("bolt", terms)
}

/// The same two, whose second policy keeps what a command leaves running.
fn both_keeping(terms: &str) -> String {
    both(terms).replace("'patient.toml'", "'patient.toml', 'keeping.toml'")
}

/// A server that has not been launched.
fn prepared() -> Server {
    let absent = |name| {
        format!(
            "[{name}]\nextensions = ['{name}']\n[[{name}.toolchain]]\nprogram = ['no-{name}']\nrun = ['x']\n"
        )
    };
    let mut server = Server::new();
    server.write("patient.toml", POLICY).write("languages.toml", UNUSED.map(absent).concat());
    server.write("keeping.toml", format!("{POLICY}[sandbox]\nbackground = 'keep'\n"));
    server
}

impl Server {
    fn serve(&self) -> std::process::Command {
        self.with_languages(harness::serve())
    }

    fn with_languages(&self, mut serve: std::process::Command) -> std::process::Command {
        serve.arg("--languages").arg(self.path("languages.toml"));
        serve
    }

    #[track_caller]
    fn started(mut self, config: &str) -> Self {
        let serve = self.serve();
        self.configure(config).launch(serve);
        self
    }

    fn launcher(&self) -> u32 {
        let children = support::process::children(self.pid());
        assert_eq!(children.len(), 1, "the service's children are {children:?}");
        children[0]
    }
}

#[track_caller]
fn start(config: &str) -> Server {
    prepared().started(config)
}
