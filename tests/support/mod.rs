//! Everything that tests need to know about the host. A test binary includes it with
//! `#[path = "../support/mod.rs"] mod support;`.
//!
//! The tests run as root or as a plain user, on cgroup v1 or v2. On v2, `STOCKADE_TEST_CGROUP` names
//! the folder of an empty, delegated cgroup to work beneath.

// Each test binary uses only a part.
#![allow(dead_code)]

#[cfg(feature = "cli")]
pub mod caller;
pub mod cgroup;
pub mod conversation;
pub mod process;
mod skip;

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
#[allow(unused_imports)]
pub use skip::{has_language, has_program, has_toolchain, skip};
use stockade::{Builder, Stockade};
use tempfile::TempDir;

/// How long to wait for what should happen at once. It allows for an emulated, busy machine.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(2);

pub fn builder() -> Builder {
    cgroup::named_parent().into_iter().fold(Stockade::builder(), Builder::cgroup_parent)
}

pub async fn stockade() -> Stockade {
    builder().build().await.unwrap()
}

/// For a test that holds hundreds of descriptors. With the tests beside it, it can pass the usual soft limit.
pub fn raise_open_file_limit() {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn is_emulated() -> bool {
    std::fs::read_to_string("/sys/class/dmi/id/product_name").is_ok_and(|name| name == "stockade-guest\n")
}

/// Without root, a private layer needs the user attributes that tmpfs got in Linux 6.6.
pub fn can_review() -> bool {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    is_root() || release.split('.').map_while(|part| part.parse::<u32>().ok()).ge([6, 6])
}

/// Polls until `is_so`, and fails if that takes longer than [`WAIT_TIMEOUT`].
#[track_caller]
pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < WAIT_TIMEOUT, "gave up waiting until {what}");
        std::thread::sleep(POLL);
    }
}

/// [`wait_until`] that lets the runtime's other work go on.
pub async fn until(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < WAIT_TIMEOUT, "gave up waiting until {what}");
        tokio::time::sleep(POLL).await;
    }
}

/// A temporary folder that every user may enter.
pub fn public_folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
    folder
}

/// For a test that measures its own process: `if support::ran_in_own_process() { return; }`.
///
/// It runs the calling test again, alone in a new process, where it returns false.
pub fn ran_in_own_process() -> bool {
    const MARK: &str = "STOCKADE_TEST_ALONE";
    if std::env::var_os(MARK).is_some() {
        return false;
    }
    let mut again = std::process::Command::new(std::env::current_exe().unwrap());
    let out = again.args(["--exact", &test_name()]).env(MARK, "1").output().unwrap();
    let said = String::from_utf8_lossy(&[out.stdout, out.stderr].concat()).into_owned();
    assert!(out.status.success() && said.contains(" 1 passed"), "{said}");
    true
}

fn test_name() -> String {
    std::thread::current().name().unwrap().into()
}

/// Different at each call, among all tests that run on this host.
fn unique() -> String {
    use std::sync::atomic::{AtomicU32, Ordering};
    static COUNT: AtomicU32 = AtomicU32::new(0);
    format!("{:07}{:05}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed))
}
