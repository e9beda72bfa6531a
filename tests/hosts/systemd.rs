//! A host that systemd runs, from a login session.

use std::path::PathBuf;

use rustix::process::Signal;
use stockade::{Policy, Stockade};

use super::*;

fn systemctl(words: &[&str]) -> String {
    let manager = if support::is_root() { "--system" } else { "--user" };
    let out = Command::new("systemctl").arg(manager).args(words).output().unwrap();
    assert!(out.status.success(), "{out:?}");
    String::from_utf8(out.stdout).unwrap().trim().into()
}

fn session() -> PathBuf {
    require_guest();
    let session = cgroup_of(std::process::id());
    assert!(unit(&session).starts_with("session-"), "{session:?} is no login session");
    session
}

fn unit(cgroup: &Path) -> &str {
    cgroup.file_name().unwrap().to_str().unwrap()
}

fn scope_of(launcher: u32) -> PathBuf {
    let scope = cgroup_of(launcher).parent().unwrap().to_owned();
    assert_eq!(systemctl(&["show", "--value", "--property=Delegate", unit(&scope)]), "yes");
    scope
}

fn wait_until_gone(scope: &Path) {
    support::wait_until("systemd has removed the scope", || {
        !scope.exists() && systemctl(&["list-units", "--all", "--no-legend", unit(scope)]).is_empty()
    });
}

mod anyone {
    use super::*;

    #[test]
    fn the_doctor_is_content() {
        let (status, report) = json(&mut command(&[], "doctor --json"));
        assert_eq!(status, 0, "{report}");
    }

    #[test]
    fn the_sandbox_is_in_a_scope_that_goes_whoever_is_killed() {
        let victims: [fn(&Running) -> u32; 3] = [|run| run.guest, |run| run.command.id(), |run| run.launcher];
        for victim in victims {
            let run = Running::start(&[], "");
            let scope = scope_of(run.launcher);
            assert!(cgroup_of(run.guest).starts_with(&scope));
            assert_eq!(cgroup_of(run.command.id()), session());
            let victim = victim(&run);
            run.end(victim, Signal::KILL);
            wait_until_gone(&scope);
        }
    }

    #[test]
    fn the_limits_outlast_a_reload_of_systemd() {
        let run = Running::start(&[], "--memory 32M --processes 7 --cpus 0.5");
        systemctl(&["daemon-reload"]);
        let limits = ["memory.max", "memory.swap.max", "pids.max", "cpu.max"];
        let limits = limits.map(|file| read(cgroup_of(run.guest).join(file)));
        assert_eq!(limits, ["33554432", "0", "7", "50000 100000"]);
        let guest = run.guest;
        run.end(guest, Signal::KILL);
    }

    #[tokio::test]
    async fn the_library_keeps_its_host_in_place_and_its_scope_through_a_memory_kill() {
        let before = session();
        let stockade = Stockade::new().await.unwrap();
        let scope = scope_of(support::process::launcher());
        let sandbox = stockade.sandbox(&Policy::default()).await.unwrap();
        let hog = stockade::Command::shell(HOG).limits(stockade::Limits::new().memory(16 << 20));
        assert_eq!(sandbox.exec(hog).await.unwrap().status, stockade::Status::MemoryLimit);
        assert_eq!(systemctl(&["is-active", unit(&scope)]), "active");
        assert!(sandbox.exec(stockade::Command::new("true")).await.unwrap().success());
        assert_eq!(session(), before);
        stockade.shutdown().await;
        wait_until_gone(&scope);
    }

    #[test]
    fn a_bare_environment_still_finds_the_manager() {
        assert_limits_memory(&["-i"], "");
    }
}

mod root {
    use super::*;

    #[test]
    fn a_delegated_service_divides_its_own_cgroup() {
        let service = "systemd-run --quiet --pipe --wait --collect --uid=nobody --property=Delegate=yes";
        assert_limits_memory(&Vec::from_iter(service.split(' ')), "");
    }

    #[test]
    fn serve_refuses_a_unit_that_is_not_delegated() {
        // The time limit ends a service that starts after all.
        let service = "systemd-run --quiet --pipe --wait --collect --property=RuntimeMaxSec=60";
        let out =
            command(&Vec::from_iter(service.split(' ')), "serve --listen 127.0.0.1:0").output().unwrap();
        let said = String::from_utf8_lossy(&out.stderr);
        assert!(!out.status.success() && said.contains("set Delegate=yes"), "{out:?}");
    }

    #[test]
    fn serve_stays_in_its_unit_beside_a_stray_v1_hierarchy() {
        require_guest();
        let stray = support::public_folder();
        let mut mount = Command::new("mount");
        assert!(
            mount
                .args(["-t", "cgroup", "-o", "none,name=stray", "none"])
                .arg(stray.path())
                .status()
                .unwrap()
                .success()
        );
        assert!(!read("/proc/self/cgroup").starts_with("0::"));

        let service =
            "systemd-run --quiet --collect --unit=stray --property=Type=notify --property=Delegate=yes";
        let started =
            command(&Vec::from_iter(service.split(' ')), "serve --listen 127.0.0.1:0").status().unwrap();
        assert!(Command::new("umount").arg(stray.path()).status().unwrap().success() && started.success());
        let front = systemctl(&["show", "--value", "--property=MainPID", "stray"]).parse().unwrap();
        let launcher = cgroup_of(support::process::children(front)[0]);
        systemctl(&["stop", "stray"]);
        assert!(launcher.starts_with("/sys/fs/cgroup/system.slice/stray.service"), "{launcher:?}");
    }

    #[test]
    fn a_user_who_has_not_logged_in_is_told_how_to_get_a_manager() {
        let su = ["-i", "setpriv", "--reuid=tester", "--regid=tester", "--clear-groups"];
        assert_fails_closed(&su, "", "cgroup", &["systemd", "enable-linger"]);
    }
}
