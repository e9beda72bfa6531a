//! Getting a v2 cgroup without systemd.

use std::path::PathBuf;

use rustix::process::Signal;
use stockade::{ErrorCode, Layer, Policy, Stockade};
use support::cgroup::Cgroup;

use super::*;

const LEAF: &str = "stockade-self";
const ENTER: &str = r#"echo 0 > "$0/cgroup.procs" && exec "$@""#;

/// An empty cgroup with the given controllers, as a container or a delegated service has.
struct Place {
    path: PathBuf,
    cgroup: Cgroup,
}

impl Place {
    fn new() -> Self {
        Self::with("+memory +pids +cpu")
    }

    fn with(controllers: &str) -> Self {
        require_guest();
        let cgroup = Cgroup::new().unwrap();
        fs::write(cgroup.parent().unwrap().join("cgroup.subtree_control"), controllers).unwrap();
        Self { path: cgroup.entrances().remove(0), cgroup }
    }

    /// A wrapper that starts a command as its only process.
    fn alone(&self) -> [&str; 4] {
        ["sh", "-c", ENTER, self.path.to_str().unwrap()]
    }

    fn as_parent(&self) -> String {
        format!("--cgroup-parent {}", self.path.display())
    }

    #[track_caller]
    fn assert_undivided(&self) {
        assert_eq!(self.cgroup.additions(), Vec::<PathBuf>::new());
        assert_eq!(read(self.path.join("cgroup.subtree_control")), "");
    }
}

/// The test's own process, alone in a [`Place`] until this is dropped.
struct Resident {
    place: Place,
    came_from: PathBuf,
}

impl Resident {
    /// `None` where the test has been run again in a process of its own.
    fn new() -> Option<Self> {
        if support::ran_in_own_process() {
            return None;
        }
        let this = Self { place: Place::new(), came_from: own_cgroup() };
        fs::write(this.place.path.join("cgroup.procs"), "0").unwrap();
        Some(this)
    }

    #[track_caller]
    fn assert_at_home(&self) {
        assert_eq!(own_cgroup(), self.place.path);
        self.place.assert_undivided();
    }
}

impl Drop for Resident {
    fn drop(&mut self) {
        fs::write(self.came_from.join("cgroup.procs"), "0").unwrap();
    }
}

fn own_cgroup() -> PathBuf {
    cgroup_of(std::process::id())
}

async fn movable() -> Stockade {
    Stockade::builder().may_move_process(true).build().await.unwrap()
}

async fn assert_runs(stockade: &Stockade) {
    let out = stockade.run(&Policy::default(), stockade::Command::new("true")).await.unwrap();
    assert!(out.success() && out.enforced.cgroup.is_some(), "{out:?}");
}

mod anyone {
    use super::*;

    #[test]
    fn a_named_parent_holds_the_sandbox_and_not_the_caller() {
        let place = Place::new();
        let run = Running::start(&[], &place.as_parent());
        assert!(cgroup_of(run.guest).starts_with(&place.path));
        assert_eq!([run.command.id(), run.launcher].map(cgroup_of), [own_cgroup(), own_cgroup()]);
        let guest = run.guest;
        run.end(guest, Signal::KILL);
        place.cgroup.assert_left_clean();
    }

    #[test]
    fn swap_is_no_way_past_the_memory_limit() {
        assert!(read("/proc/swaps").lines().count() > 1, "this host has no swap");
        assert_limits_memory(&[], &Place::new().as_parent());
    }

    #[test]
    fn a_lone_command_moves_to_a_leaf_and_back_even_if_killed() {
        for kill_the_command in [false, true] {
            let place = Place::new();
            let run = Running::start(&place.alone(), "");
            assert_eq!(cgroup_of(run.command.id()), place.path.join(LEAF));
            assert_eq!(cgroup_of(run.launcher), place.path.join(LEAF));
            assert_eq!(cgroup_of(run.guest).ancestors().nth(3), Some(&*place.path));
            let victim = if kill_the_command { run.command.id() } else { run.guest };
            run.end(victim, Signal::KILL);
            place.assert_undivided();
        }
    }

    #[test]
    fn a_busy_cgroup_is_refused_and_left_as_it_was() {
        let place = Place::new();
        let mut other = Command::new("sleep").arg("300").spawn().unwrap();
        fs::write(place.path.join("cgroup.procs"), other.id().to_string()).unwrap();
        let words = ["holds other processes", "--cgroup-parent"];
        assert_fails_closed(&place.alone(), "", "cgroup", &words);
        assert_fails_closed(&[], &place.as_parent(), "cgroup", &words);
        assert_eq!(cgroup_of(other.id()), place.path);
        place.assert_undivided();
        other.kill().unwrap();
        other.wait().unwrap();
    }

    #[test]
    fn a_cgroup_without_the_memory_controller_is_refused() {
        let place = Place::with("+pids +cpu");
        assert_fails_closed(&[], &place.as_parent(), "cgroup", &["memory", "cgroup.subtree_control"]);
    }

    #[test]
    fn only_a_rate_limit_needs_the_cpu_controller() {
        let place = Place::with("+memory +pids");
        let (_, out) = exec(&[], &format!("--cpu-time 0.2 {}", place.as_parent()), "while :; do :; done");
        assert_eq!(out["status"], "cpu_limit", "{out}");
        let (status, out) = exec(&[], &format!("--cpus 1 {}", place.as_parent()), "true");
        assert!(status == 125 && out["error"]["message"].to_string().contains("cpu controller"), "{out}");
    }

    #[tokio::test]
    async fn the_library_does_not_move_its_host_unasked() {
        let Some(resident) = Resident::new() else { return };
        let error = Stockade::new().await.unwrap_err();
        assert_eq!((error.code(), error.layer()), (ErrorCode::LayerUnavailable, Some(Layer::Cgroup)));
        assert!(error.to_string().contains("may_move_process"), "{error}");
        resident.assert_at_home();
    }

    #[tokio::test]
    async fn a_host_that_allows_it_moves_to_a_leaf_and_back_each_time() {
        let Some(resident) = Resident::new() else { return };
        for _ in 0..3 {
            let stockade = movable().await;
            assert_eq!(own_cgroup(), resident.place.path.join(LEAF));
            assert_runs(&stockade).await;
            stockade.shutdown().await;
            resident.assert_at_home();
        }
    }

    #[tokio::test]
    async fn the_leaf_stays_until_the_last_launcher_ends() {
        let Some(resident) = Resident::new() else { return };
        let (first, second) = (movable().await, movable().await);
        first.shutdown().await;
        assert_runs(&second).await;
        second.shutdown().await;
        resident.assert_at_home();
    }

    #[tokio::test]
    async fn launchers_can_start_at_the_same_time() {
        let Some(_resident) = Resident::new() else { return };
        let (first, second) = tokio::join!(movable(), movable());
        for stockade in [first, second] {
            assert_runs(&stockade).await;
            stockade.shutdown().await;
        }
    }

    #[tokio::test]
    async fn a_killed_launchers_successor_moves_the_host_back() {
        let Some(resident) = Resident::new() else { return };
        let stockade = movable().await;
        let launcher = support::process::launcher();
        support::process::signal(launcher, Signal::KILL);
        support::until("the launcher is dead", || !support::process::is_alive(launcher)).await;
        assert_runs(&stockade).await;
        stockade.shutdown().await;
        resident.assert_at_home();
    }
}

mod root {
    use super::*;

    #[test]
    fn the_true_root_is_divided_as_it_is() {
        let run = Running::start(&["sh", "-c", ENTER, "/sys/fs/cgroup"], "");
        assert_eq!(cgroup_of(run.command.id()), Path::new("/sys/fs/cgroup"));
        let sandbox = cgroup_of(run.guest).ancestors().nth(2).unwrap().to_owned();
        assert_eq!(sandbox.parent(), Some(Path::new("/sys/fs/cgroup")));
        let guest = run.guest;
        run.end(guest, Signal::KILL);
        assert!(!sandbox.exists());
    }

    #[test]
    fn a_containers_only_process_divides_the_containers_cgroup() {
        let place = Place::new();
        let mount = r#"umount /sys/fs/cgroup && mount -t cgroup2 none /sys/fs/cgroup && exec "$@""#;
        // `unshare` itself stays outside, as a container's runtime does.
        let runtime = ["unshare", "--pid", "--fork", "--mount-proc"];
        let container = [&runtime[..], &place.alone(), &["unshare", "--cgroup", "sh", "-c", mount, "sh"]];
        assert_limits_memory(&container.concat(), "");
        // The launcher dies with the container's pid 1, unless it has tidied up by then.
        place.assert_undivided();
    }
}

mod user {
    use super::*;

    #[test]
    fn a_cgroup_that_is_not_delegated_is_refused() {
        assert_fails_closed(&[], "--cgroup-parent /", "cgroup", &["Permission denied", "delegated"]);
    }
}
