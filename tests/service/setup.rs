//! The policies, languages and tenants that most tests start a service with.

use crate::backends::Backends;
use crate::harness::{self, Server};
use crate::support;

/// Its timeout is longer than a test waits, so it never does the work of a guard that is broken.
pub const POLICY: &str = "[limits]\ntimeout = '10m'\nmemory = '128MiB'\n";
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

/// These get no cluster. `tests/cluster` has what a cluster does instead.
const LONE_HOST_TESTS: [&str; 13] = [
    // They look into the state folder.
    "a_snapshot_that_is_unreadable_or_damaged",
    "a_blob_is_stored_once_for_its_tenant",
    "snapshots_stop_at_their_cap_of_bytes",
    "state::",
    // They fill or stop the host, and other nodes would take its work.
    "the_hosts_memory_is_not_overcommitted",
    "a_full_host_serves_its_bounded_queue",
    "cancelling_ends_a_job_wherever_it_is",
    "one_tenants_long_jobs_do_not_hold_up_anothers",
    "a_job_runs_again_each_time_that_the_launcher_dies",
    "sigterm_lets_running_commands_finish",
    "a_drain_that_runs_out",
    "restart::",
    "a_restart_keeps_tokens",
];

/// A tenant with [`POLICY`].
pub fn tenant(name: &str, terms: &str) -> String {
    harness::tenant(name, &format!("policies = ['patient.toml']\n{terms}"))
}

/// The tenants `acme` and `bolt`.
pub fn both(terms: &str) -> String {
    tenant("acme", terms) + &tenant("bolt", terms)
}

/// The same two, whose second policy keeps what a command leaves running.
pub fn both_keeping(terms: &str) -> String {
    both(terms).replace("'patient.toml'", "'patient.toml', 'keeping.toml'")
}

/// A server that has not been launched.
pub fn prepared() -> Server {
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
    pub fn serve(&self) -> std::process::Command {
        self.with_languages(harness::serve())
    }

    pub fn with_languages(&self, mut serve: std::process::Command) -> std::process::Command {
        serve.arg("--languages").arg(self.path("languages.toml"));
        serve
    }

    #[track_caller]
    pub fn started(mut self, config: &str) -> Self {
        let is_lone = LONE_HOST_TESTS
            .iter()
            .any(|name| std::thread::current().name().is_some_and(|own| own.contains(name)));
        if std::env::var_os("STOCKADE_TEST_CLUSTER").is_some() && !is_lone {
            self.add_fronts(config);
        }
        let serve = self.serve();
        self.configure(config).launch(serve);
        self
    }

    fn add_fronts(&mut self, config: &str) {
        let backends = Backends::new();
        backends.enrol(self);
        for _ in 0..2 {
            let mut front = Self::new();
            let copied =
                std::process::Command::new("cp").arg("-a").arg(self.path(".")).arg(front.path("")).status();
            assert!(copied.unwrap().success());
            backends.enrol(front.overrides("host.max_sandboxes = 0\npool.size = 0"));
            let serve = front.serve();
            front.configure(config).launch(serve);
            self.fronts.push(front);
        }
    }

    /// Any node of a cluster may take a stored job. This is for a test that needs this service to run it.
    pub fn without_fronts(mut self) -> Self {
        self.fronts.clear();
        self
    }

    pub fn launcher(&self) -> u32 {
        let children = support::process::children(self.pid());
        assert_eq!(children.len(), 1, "the service's children are {children:?}");
        children[0]
    }
}

#[track_caller]
pub fn start(config: &str) -> Server {
    prepared().started(config)
}
