//! What a guest sees of `/etc` and `/var`, on a made-up host in a mount namespace of the test's own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::sched::{CloneFlags, unshare};
use stockade::{Policy, Stockade};

use crate::support::caller::Caller;
use crate::{finish, shell, support};

const AGENT: &[&str] = &["--policy=agent"];
const READ_KEPT: &str = "cat /etc/tool/kept.conf 2>/dev/null || echo absent";

/// The folder whose parts stand in for the host's. Tests change it by this path, never by `/etc`.
struct Host(PathBuf);

impl Host {
    fn change(&self, script: &str) {
        let (code, _, stderr) = finish(Command::new("sh").args(["-ec", script]).current_dir(&self.0));
        assert_eq!(code, 0, "{script}: {stderr}");
    }

    /// As dpkg does at the end of every change.
    fn replace_status(&self) {
        self.change("cd var/lib/dpkg; cp status new; echo >>new; mv new status");
    }

    fn cache(&self) -> PathBuf {
        self.0.join("var/cache/stockade/packaged-1")
    }

    fn copies(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.cache()).unwrap().map(|entry| entry.unwrap().path());
        entries.filter(|path| path.is_dir()).collect()
    }
}

fn on_made_up_host(body: impl AsyncFnOnce(&Host) + Send) {
    if !support::is_root() {
        return support::skip("only root can give a thread mounts of its own");
    }
    let folder = support::public_folder();
    let host = Host(folder.path().into());
    host.change(include_str!("made-up-host.sh"));
    let run = || {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        host.change("mount --make-rprivate /; for at in etc var/lib var/cache usr/local; do mount --bind $at /$at; done");
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(body(&host));
    };
    std::thread::scope(|scope| drop(scope.spawn(run)));
}

#[track_caller]
fn prints(options: &[&str], script: &str) -> String {
    let (code, stdout, stderr) = finish(&mut shell(options, script));
    assert_eq!((code, &*stderr), (0, ""), "{stdout}");
    stdout
}

fn agent() -> Policy {
    Policy::named("agent").unwrap()
}

fn read_kept() -> stockade::Command {
    stockade::Command::new("sh").args(["-c", READ_KEPT])
}

async fn kept_conf(stockade: &Stockade, policy: &Policy) -> String {
    stockade.run(policy, read_kept()).await.unwrap().stdout.text().into()
}

#[test]
fn needs_root_only_what_packages_shipped_is_shown() {
    on_made_up_host(async |_| {
        let shown = "./etc/other.conf\n./etc/papersize\n./etc/tool/kept.conf\n./etc/tool/link\n\
            ./etc/tool/link-to-link\n./etc/tool/link-to-usr\n./etc/tool/old one.conf\n./etc/tool/ucf.ini\n\
            ./var/lib/tool/deep/index\n";
        assert_eq!(prints(AGENT, "cd /run/packaged; find . ! -type d | LC_ALL=C sort"), shown);
        let read =
            "cd /etc/tool; cat link-to-link link-to-usr ucf.ini /usr/local/share/tool/index /etc/hostname";
        assert_eq!(prints(AGENT, read), "shipped\ntemplate\ntemplate\ngenerated\nstockade\n");
        assert_eq!(prints(AGENT, "grep -Rsl private /etc /var/lib /run/packaged /usr/local; true"), "");
        assert_eq!(prints(&[], READ_KEPT), "absent\n");
    });
}

#[test]
fn needs_root_a_later_edit_on_the_host_shows_nothing() {
    on_made_up_host(async |host| {
        let stockade = support::stockade().await;
        let sandbox = stockade.sandbox(&agent()).await.unwrap();
        host.change("echo private | tee etc/tool/kept.conf var/lib/tool/deep/index var/lib/tool/new");
        assert_eq!(
            prints(AGENT, "cat /etc/tool/kept.conf /var/lib/tool/*/*; ls /var/lib/tool"),
            "shipped\ngenerated\ndeep\n"
        );

        host.replace_status();
        assert_eq!(prints(AGENT, READ_KEPT), "absent\n");
        assert_eq!(kept_conf(&stockade, &agent()).await, "absent\n");
        // Another process has made a copy since, and left the one that is in use.
        host.replace_status();
        assert_eq!(prints(AGENT, READ_KEPT), "absent\n");
        assert_eq!(sandbox.exec(read_kept()).await.unwrap().stdout.text(), "shipped\n");
    });
}

#[test]
fn needs_root_processes_share_one_copy_and_clear_what_others_left() {
    on_made_up_host(async |host| {
        assert_eq!(prints(AGENT, READ_KEPT), "shipped\n");
        let old = host.copies();
        host.replace_status();
        // What a process leaves that is killed half way.
        fs::create_dir_all(host.cache().join("draft/etc/half")).unwrap();
        let script = format!("{READ_KEPT}; test -e /etc/half && echo half");
        let start = |_| shell(AGENT, &script).stdout(Stdio::piped()).spawn().unwrap();
        for child in Vec::from_iter((0..6).map(start)) {
            assert_eq!(child.wait_with_output().unwrap().stdout, b"shipped\n");
        }
        let new = host.copies();
        assert!(new.len() == 1 && new != old, "{new:?}");
    });
}

#[test]
fn needs_root_a_policys_mount_wins_and_hides_nothing_beside_it() {
    on_made_up_host(async |_| {
        let read = "cat /etc/tool/edited.conf /etc/tool/kept.conf";
        assert_eq!(prints(&[AGENT[0], "--ro=/etc/tool/edited.conf"], read), "private\nshipped\n");
        assert_eq!(prints(&[AGENT[0], "--ro=/etc/tool"], read), "private\nshipped\n");
        assert_eq!(prints(&[AGENT[0], "--ro=/var/lib/tool:/etc/tool"], "ls /etc/tool"), "deep\n");
    });
}

#[test]
fn needs_root_a_language_gets_only_the_parts_that_it_names() {
    on_made_up_host(async |host| {
        let mut command = Caller::new().command("run");
        command.arg("--languages").arg(host.0.join("languages.toml"));
        command.args([
            "--lang=tool",
            "-c",
            "cat /etc/tool/* /var/lib/*/*/*; echo /etc/oth* /etc/tool/* /var/lib/*",
        ]);
        let expected = "shipped\ngenerated\n/etc/oth* /etc/tool/kept.conf /var/lib/tool\n";
        assert_eq!(finish(&mut command), (0, expected.into(), "".into()));
    });
}

#[test]
fn needs_root_a_deleted_cache_is_made_again_or_done_without() {
    on_made_up_host(async |host| {
        let (open, sealed) = (support::stockade().await, support::stockade().await);
        let policies = [agent(), agent().read("/etc/tool/edited.conf")];
        sealed.restrict_to(&policies).await.unwrap();
        let check = async |stockade, expected| {
            for policy in &policies {
                assert_eq!(kept_conf(stockade, policy).await, expected);
            }
        };
        check(&open, "shipped\n").await;
        host.replace_status();
        check(&sealed, "shipped\n").await;
        // First the copy alone, whose lock is still held, and then the whole cache.
        for folder in [host.copies().remove(0), host.0.join("var/cache/stockade")] {
            fs::remove_dir_all(folder).unwrap();
            check(&sealed, "absent\n").await;
            assert_eq!(prints(AGENT, READ_KEPT), "shipped\n");
        }
        check(&open, "shipped\n").await;
        host.copies().iter().for_each(|copy| fs::remove_dir_all(copy).unwrap());
        check(&open, "shipped\n").await;
    });
}

#[test]
fn needs_root_sandboxes_work_with_no_cache_and_with_no_dpkg() {
    on_made_up_host(async |host| {
        let with_cache =
            |folder: &str| finish(shell(AGENT, READ_KEPT).env("XDG_CACHE_HOME", host.0.join(folder)));
        host.change("mkdir -m 777 var/cache/stockade; touch file");
        assert_eq!(with_cache("file"), (0, "absent\n".into(), "".into()));
        assert_eq!(with_cache("own").1, "shipped\n");
        assert!(Path::exists(&host.0.join("own/stockade/packaged-1")));
        host.change("rm -r var/lib/dpkg");
        assert_eq!(with_cache("own"), (0, "absent\n".into(), "".into()));
    });
}

#[test]
fn needs_root_the_pool_serves_sandboxes_with_the_copy() {
    on_made_up_host(async |_| {
        let stockade = support::builder().pool(stockade::Pool::new()).build().await.unwrap();
        stockade.prepare(&agent(), read_kept()).await.unwrap();
        assert_eq!(kept_conf(&stockade, &agent()).await, "shipped\n");
        assert_eq!(stockade.pool_stats().hits, 1);
    });
}

#[test]
fn needs_root_the_note_names_the_agent_policy_only_if_that_helps() {
    on_made_up_host(async |_| {
        let note = |options, path| finish(&mut shell(options, &format!("cat {path}"))).2;
        let said = note(&[], "/usr/local/share/tool/index");
        assert!(said.ends_with("it, use --policy agent or add --ro /var/lib/tool/deep/index\n"), "{said}");
        for options in [&[], AGENT] {
            let said = note(options, "/etc/tool/edited.conf");
            assert!(said.ends_with("it, add --ro /etc/tool/edited.conf\n"), "{said}");
        }
    });
}
