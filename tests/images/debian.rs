//! Installing Debian's packages as root, in an image from a registry.

use crate::command::Cli;
use crate::images::registry::{Auth, Registry};
use crate::{images, support};

struct Debian {
    cli: Cli,
    options: [String; 2],
    _registry: Registry,
}

impl Debian {
    fn new() -> Option<Self> {
        let registry = Registry::start(Auth::None)?;
        let name = registry.push(&images::debian("base")?, "debian:12");
        let options = [format!("--image={name}"), format!("--ro={}:/repo", images::repo()?.display())];
        Some(Self { cli: Cli::new(), options, _registry: registry })
    }

    /// `rest` has further options, `--` and the command.
    #[track_caller]
    fn as_root(&self, rest: &[&str]) -> String {
        let [image, repo] = &self.options;
        self.cli
            .stdout("exec", &[&[image, repo, "--user=root", "--timeout=5m", "--cpu-time=5m"], rest].concat())
    }
}

#[test]
fn apt_installs_tmux_in_one_sandbox_only() {
    let Some(debian) = Debian::new() else { return };
    assert!(debian.as_root(&["--", "apt-get", "install", "-y", "tmux"]).contains("Setting up tmux"));
    let script = "! command -v tmux && apt-get update && apt-get install -y tmux && tmux -V";
    assert!(debian.as_root(&["--", "sh", "-c", script]).ends_with("\ntmux 3.3a\n"));
}

#[test]
#[ignore = "slow: scripts/test-release runs it"]
fn release_tier_postgresql_starts_as_its_own_user_and_answers() {
    if !support::is_root() {
        return support::skip("a second user needs root on the host");
    }
    let Some(debian) = Debian::new() else { return };
    let script = "apt-get install -y postgresql && pg_ctlcluster 15 main start && \
        stat -c %U /proc/$(head -1 /run/postgresql/15-main.pid) && su postgres -c \"psql -Atc 'select current_user, 6 * 7'\"";
    let out = debian.as_root(&[
        "--memory=2GiB",
        "--disk=1GiB",
        "-e",
        "DEBIAN_FRONTEND=noninteractive",
        "--",
        "sh",
        "-c",
        script,
    ]);
    assert!(out.ends_with("\npostgres\npostgres|42\n"), "{out}");
}
