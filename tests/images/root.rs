//! A sandbox whose root is an image: what applies from it, who the guest is, and where writes go.
//!
//! Each test holds as root and as an ordinary user.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use stockade::{
    Builder, Command, ErrorCode, Limit, Limits, Manifest, Policy, RootInside, Sandbox, Stage, Status,
    Stockade,
};
use tar::EntryType;
use tempfile::TempDir;

use crate::images::{Image, Layer, Layout};
use crate::support::caller::Caller;
use crate::support::cgroup::Cgroup;
use crate::support::{self, is_root};

const PASSWD: &str = "root:x:0:0::/root:/bin/sh\napp:x:501:20::/srv/app:/bin/sh\n";

/// An engine with a cache of its own.
struct Engine {
    stockade: Stockade,
    cache: TempDir,
}

impl Engine {
    async fn new() -> Self {
        Self::with(|builder| builder).await
    }

    async fn with(configure: impl FnOnce(Builder) -> Builder) -> Self {
        let cache = tempfile::tempdir().unwrap();
        Self { stockade: configure(support::builder().image_cache(&cache)).build().await.unwrap(), cache }
    }

    async fn sandbox(&self, policy: &Policy) -> Sandbox {
        self.stockade.sandbox(policy).await.unwrap()
    }
}

fn with_users() -> Option<Image> {
    let layer =
        Layer::new().file("etc/passwd", PASSWD).file("etc/group", "root:x:0:\nstaff:x:20:\naudio:x:29:app\n");
    let layer =
        layer.file("opt/tree/file", "old").owner(501, 20).folder("srv/app").file("srv/app/own", "own");
    Some(Image::from_busybox()?.layer(layer))
}

fn policy(layout: &Layout, keys: &str) -> Policy {
    format!("[image]\n{keys}").parse::<Policy>().unwrap().image(layout.reference())
}

fn sh(line: &str) -> Command {
    Command::new("sh").args(["-ec", line])
}

/// The words that a command prints, which has to succeed.
async fn said(sandbox: &Sandbox, command: Command) -> String {
    let out = sandbox.exec(command).await.unwrap();
    assert!(out.success(), "{out:#?}");
    Vec::from_iter(out.stdout.text().split_whitespace()).join(" ")
}

#[tokio::test]
async fn an_images_variables_folder_and_user_apply() {
    let Some(image) = with_users() else { return };
    let image = image.config("Env", ["PATH=/bin:/usr/bin", "A=image", "B=image", "OMP_NUM_THREADS=77"]);
    let (layout, engine) =
        (image.config("User", "app").config("WorkingDir", "/srv/app").build(), Engine::new().await);
    let sandbox = engine.sandbox(&policy(&layout, "").env("B", "policy")).await;
    let line =
        "id -u; id -g; pwd; echo $PATH $A $B $OMP_NUM_THREADS $HOME $USER; hostname; cat /etc/hostname";
    assert_eq!(
        said(&sandbox, sh(line)).await,
        "501 20 /srv/app /bin:/usr/bin image policy 77 /srv/app app stockade stockade"
    );
    assert_eq!(
        (sandbox.workspace(), &*sandbox.read_file("own").await.unwrap()),
        (Path::new("/srv/app"), &b"own"[..])
    );
    sandbox.seed(&Manifest::new().file("a/new", "1\n")).await.unwrap();
    sandbox.apply_patch("--- a/a/new\n+++ b/a/new\n@@ -1 +1 @@\n-1\n+2\n").await.unwrap();
    assert_eq!(said(&sandbox, sh("cat /srv/app/a/new; stat -c %u a/new")).await, "2 501");
    let out = sandbox.exec(sh("echo > /opt/tree/file")).await.unwrap();
    assert_eq!(out.success(), !is_root(), "with one id, every file is the user's");
    assert_eq!((out.enforced.image, out.enforced.root_inside), (Some(layout.digest()), None));
}

#[tokio::test]
async fn without_root_inside_an_ordinary_user_stands_in_for_root() {
    let Some(image) = with_users() else { return };
    let (layout, engine) = (image.build(), Engine::new().await);
    let sandbox = engine.sandbox(&policy(&layout, "")).await;
    let line = "id -u; whoami; pwd; echo $HOME; echo new > /opt/tree/file; cat /opt/tree/file; grep ^Cap /proc/self/status | cut -f2 | uniq";
    assert_eq!(said(&sandbox, sh(line)).await, "1000 sandbox /workspace /root new 0000000000000000");
    for (user, cause) in
        [("root", "only one user"), ("app", "only one user"), ("none", "has no user"), ("a b", "NAME or UID")]
    {
        let error = sandbox.exec(sh("true").user(user)).await.unwrap_err();
        assert!(error.cause().contains(cause) && error.field() == Some("user"), "{user}: {error}");
    }
    assert_eq!(said(&sandbox, sh("id -u").user("sandbox")).await, "1000");
}

#[tokio::test]
async fn root_inside_has_what_its_host_can_give() {
    let Some(image) = with_users() else { return };
    let (layout, engine) = (image.build(), Engine::new().await);
    let sandbox = engine.sandbox(&policy(&layout, "user = 'root'")).await;
    let line = "id -u; stat -c %u /srv/app/own; touch a; chown 7:8 a; chmod 4755 a; stat -c '%u %g %a' a; grep ^CapEff /proc/self/status";
    let mode = sandbox.exec(sh("true")).await.unwrap().enforced.root_inside;
    if !is_root() {
        assert_eq!(
            (&*said(&sandbox, sh(line)).await, mode),
            ("0 0 0 0 4755 CapEff: 0000000000000000", Some(RootInside::OneId))
        );
        assert!(sandbox.exec(sh("true").user("app")).await.unwrap_err().cause().contains("only one user"));
        return;
    }
    assert_eq!(
        (&*said(&sandbox, sh(line)).await, mode),
        ("0 501 7 8 4755 CapEff: 00000000000000fb", Some(RootInside::IdRange))
    );
    let line = "id -u; id -G; echo $HOME $USER > /dev/stdout; grep ^CapPrm /proc/self/status; ! touch /opt/tree/file";
    assert_eq!(said(&sandbox, sh(line).user("app")).await, "501 20 29 /srv/app app CapPrm: 0000000000000000");
    assert_eq!(said(&sandbox, sh("stat -c %u $(tty)").user("app").terminal(24, 80)).await, "501");
    sandbox.exec(sh("echo late:x:600:600::/tmp:/bin/sh >> /etc/passwd")).await.unwrap();
    assert_eq!(
        said(&sandbox, sh("id -u; echo $HOME").user("late").env("HOME", "/given")).await,
        "600 /given"
    );
    said(&sandbox, sh("httpd -p 80 -h /opt/tree; wget -qO- 127.0.0.1/file").user("app")).await;

    let as_app = engine.sandbox(&policy(&layout, "allow_root = true\nuser = 'app'")).await;
    as_app.write_file("/tmp/made", "").await.unwrap();
    assert_eq!(said(&as_app, sh("id -u; stat -c %u /tmp/made")).await, "501 501");
    assert_eq!(said(&as_app, sh("id -u; echo $HOME; touch /opt/tree/file").user("root")).await, "0 /root");
}

#[tokio::test]
async fn writes_are_private_and_within_the_disk_limit() {
    let Some(image) = with_users() else { return };
    let (layout, engine) =
        (image.layer(Layer::new().file("big", vec![1; 6 << 20])).build(), Engine::new().await);
    let policy = policy(&layout, "user = 'root'").limits(Limits::new().disk(4 << 20));
    let (first, second) = tokio::join!(engine.sandbox(&policy), engine.sandbox(&policy));
    let change = "mv /opt/tree /opt/moved; rm -r /srv/app; mkdir /srv/app; echo new > /opt/moved/file; ls /opt /srv/app";
    assert_eq!(said(&first, sh(change)).await, "/opt: moved /srv/app:");
    assert!(first.exec(sh("echo >> /big")).await.unwrap().stderr.text().contains("No space left"));
    assert_eq!(first.exec(sh("cat /big > /copy")).await.unwrap().limits_hit, [Limit::Disk]);
    for other in [second, engine.sandbox(&policy).await] {
        assert_eq!(
            said(&other, sh("cat /opt/tree/file; echo; ls /opt /srv/app; test ! -e /copy")).await,
            "old /opt: tree /srv/app: own"
        );
    }
}

#[tokio::test]
async fn layers_apply_in_order_with_their_whiteouts_and_links() {
    let Some(image) = Image::from_busybox() else { return };
    let first = Layer::new().file("a/gone", "").file("a/kept", "kept").file("b/hidden", "").file("c", "file");
    let second = Layer::new()
        .file("a/.wh.gone", "")
        .file("b/new", "")
        .file("b/.wh..wh..opq", "")
        .folder("c")
        .hard_link("c/link", "a/kept");
    let third = Layer::new().symlink("to-a", "/a").file("to-a/through", "").entry(
        EntryType::Regular,
        "set-id",
        0o6755,
        "",
    );
    let (layout, engine) = (image.layer(first).layer(second).layer(third).build(), Engine::new().await);
    let sandbox = engine.sandbox(&policy(&layout, "")).await;
    assert_eq!(
        said(&sandbox, sh("cd /; ls a b; cat c/link; echo; stat -c %a set-id")).await,
        "a: kept through b: new kept 755"
    );
    assert!(
        !said(&sandbox, sh("cat /proc/mounts /proc/self/mountinfo"))
            .await
            .contains(engine.cache.path().to_str().unwrap())
    );
}

#[tokio::test]
async fn an_image_of_many_layers_starts() {
    let Some(image) = Image::from_busybox() else { return };
    let image =
        (0..126).fold(image, |image, number| image.layer(Layer::new().file(&format!("many/{number}"), "")));
    let (layout, engine) = (image.build(), Engine::new().await);
    assert_eq!(said(&engine.sandbox(&policy(&layout, "")).await, sh("ls /many | wc -l")).await, "126");
}

#[tokio::test]
async fn a_read_only_root_has_the_usual_writable_folders() {
    let Some(image) = with_users() else { return };
    let (layout, engine) = (image.config("WorkingDir", "/opt/tree").build(), Engine::new().await);
    let sandbox = engine.sandbox(&policy(&layout, "read_only = true\nuser = 'root'")).await;
    let line = "pwd; touch /tmp/a /workspace/a $HOME/a; if touch file || touch /new; then exit 1; fi";
    assert_eq!(said(&sandbox, sh(line)).await, "/opt/tree");
    assert_eq!(sandbox.read_file("a").await.unwrap(), b"");
}

#[tokio::test]
async fn a_host_folder_is_the_default_users_and_takes_no_set_id_file() {
    let Some(image) = with_users() else { return };
    let (layout, engine, folder) = (image.build(), Engine::new().await, tempfile::tempdir().unwrap());
    let sandbox = engine.sandbox(&policy(&layout, "user = 'root'").write_at(&folder, "/new/project")).await;
    let line = "cd /new/project; touch made ../beside; chown 7:7 made || true; chgrp 7 made || true; ! chmod 4755 made";
    said(&sandbox, sh(line)).await;
    let (made, own) = (folder.path().join("made").metadata().unwrap(), folder.path().metadata().unwrap());
    assert_eq!((made.uid(), made.gid(), made.permissions().mode() & 0o7777), (own.uid(), own.gid(), 0o644));
}

#[tokio::test]
async fn a_disk_folder_holds_more_than_the_memory_and_keeps_no_file() {
    let Some(image) = with_users() else { return };
    let (layout, engine, folder) = (image.build(), Engine::new().await, tempfile::tempdir().unwrap());
    let policy = policy(&layout, &format!("user = 'root'\ndisk_folder = {:?}", folder.path()));
    let made = engine.stockade.sandbox(&policy.limits(Limits::new().memory(32 << 20).disk(128 << 20))).await;
    if !is_root() {
        return assert!(made.unwrap_err().to_string().contains("run as root"));
    }
    let sandbox = made.unwrap();
    assert_eq!(
        said(
            &sandbox,
            sh("dd if=/dev/zero of=/opt/large bs=1M count=96; mv /opt /moved; stat -c %s /moved/large")
        )
        .await,
        "100663296"
    );
    let out = sandbox.exec(sh("dd if=/dev/zero of=/tmp/more bs=1M count=64")).await.unwrap();
    assert!(out.stderr.text().contains("No space left"), "{out:#?}");
    let is_attached = || {
        let devices = std::fs::read_dir("/sys/block")
            .unwrap()
            .map(|entry| entry.unwrap().path().join("loop/backing_file"));
        devices
            .filter_map(|file| std::fs::read_to_string(file).ok())
            .any(|file| Path::new(&file).starts_with(&folder))
    };
    assert!(is_attached() && folder.path().read_dir().unwrap().next().is_none());
    sandbox.stop().await;
    support::until("the loop device is free", || !is_attached()).await;
}

#[tokio::test]
async fn removing_an_image_frees_its_layers_and_spares_a_running_sandbox() {
    let Some(image) = with_users() else { return };
    let locked = Layer::new()
        .owner(9, 9)
        .entry(EntryType::Directory, "locked", 0, "")
        .file("locked/a", "")
        .file("opt/.wh.tree", "");
    let (layout, engine) = (image.layer(locked).build(), Engine::new().await);
    let (policy, images) = (policy(&layout, ""), engine.stockade.images());
    let entries = || {
        engine
            .cache
            .path()
            .read_dir()
            .unwrap()
            .flat_map(|store| store.unwrap().path().read_dir().unwrap())
            .count()
    };
    let sandbox = engine.sandbox(&policy).await;
    assert_eq!(
        Vec::from_iter(images.list().await.unwrap().into_iter().map(|image| image.digest)),
        [layout.digest()]
    );
    images.remove(&layout.reference()).await.unwrap();
    assert_eq!(
        (images.list().await.unwrap(), &*said(&sandbox, sh("cat /srv/app/own")).await),
        (vec![], "own")
    );
    sandbox.stop().await;
    drop(sandbox);
    images.pull(&policy).await.unwrap();
    images.remove(&layout.reference()).await.unwrap();
    assert_eq!(entries(), 0);
    assert_eq!(images.remove(&layout.reference()).await.unwrap_err().code(), ErrorCode::NotFound);
}

#[tokio::test]
async fn a_cache_can_be_deleted_by_hand_while_its_engine_runs() {
    let Some(image) = with_users() else { return };
    let (layout, engine) = (image.build(), Engine::new().await);
    for _ in 0..2 {
        assert_eq!(said(&engine.sandbox(&policy(&layout, "")).await, sh("cat /srv/app/own")).await, "own");
        std::fs::remove_dir_all(&engine.cache).unwrap();
    }
}

#[tokio::test]
async fn a_guest_that_locks_its_root_does_not_end_init() {
    let Some(image) = with_users() else { return };
    let (layout, engine) = (image.build(), Engine::new().await);
    let sandbox = engine.sandbox(&policy(&layout, "").limits(Limits::new().memory(16 << 20))).await;
    // The loop lasts for many of init's scans.
    let line = "chmod 0 /; i=0; while [ $i -lt 100000 ]; do i=$((i + 1)); done; echo done";
    assert_eq!(said(&sandbox, sh(line)).await, "done");
}

/// Each round makes the overlay keep another listing of about 2 MB, and 100 rounds are the most.
#[tokio::test]
async fn listings_of_open_folders_count_against_the_allowance() {
    const HOG: &str = "
import os, socket, sys, time
way = sys.argv[1]
for number in range(4000): open(f'/tmp/{number:0240}', 'w').close()
if way == 'another user': os.setuid(7)
sender, receiver = socket.socketpair()
for _ in range(100):
    open('/tmp/change', 'w').close(); os.remove('/tmp/change')
    folder = os.open('/tmp', os.O_RDONLY); next(os.scandir(folder))
    if way == 'queued': socket.send_fds(sender, [b'x'], [folder])
    if way in ('queued', 'closed'): os.close(folder)
while time.process_time() < 3 and way != 'closed': pass
";
    let (Some(image), engine) = (crate::images::debian("python"), Engine::new().await) else { return };
    let policy = Policy::default().image(image).user("root").limits(Limits::new().memory(48 << 20));
    for way in ["open", "queued", "another user", "closed"] {
        let out = engine.stockade.run(&policy, Command::new("python3").args(["-c", HOG, way])).await.unwrap();
        assert_eq!(
            out.status,
            if way == "closed" { Status::Exited } else { Status::MemoryLimit },
            "{way}: {out:#?}"
        );
        assert_eq!(out.stderr.text(), "");
    }
}

#[tokio::test]
async fn needs_two_cpus_a_hog_whose_processes_can_change_user_keeps_every_cpu() {
    let Some(image) = with_users().filter(|_| is_root()) else { return };
    let cpus = rustix::thread::sched_getaffinity(None).unwrap().count();
    if cpus < 2 {
        return support::skip("there is only one CPU");
    }
    let (layout, engine) = (image.build(), Engine::new().await);
    let as_user =
        |user| policy(&layout, &format!("user = '{user}'")).limits(Limits::new().processes(32 * cpus));
    let (hogs, quiet) = (engine.stockade.group(), engine.stockade.group());
    let (plain, with_root) =
        (hogs.sandbox(&as_user("app")).await.unwrap(), hogs.sandbox(&as_user("root")).await.unwrap());
    let quiet = quiet.sandbox(&as_user("app")).await.unwrap();
    let spin = "timeout 200 sh -c 'while :; do :; done'";
    let line = format!("for i in $(seq {}); do sleep 200 & done; {spin} & {spin}", 8 * cpus);
    let _busy = plain.spawn(sh(&line)).await.unwrap();

    let (start, look) = (Instant::now(), || sh("grep Cpus_allowed: /proc/self/status"));
    let all = loop {
        assert!(start.elapsed() < support::WAIT_TIMEOUT, "no CPU was reserved");
        let all = said(&quiet, look()).await;
        if said(&plain, look()).await != all {
            break all;
        }
        tokio::time::sleep(Duration::from_millis(300)).await;
    };
    assert_eq!(said(&with_root, look()).await, all);
}

#[tokio::test]
async fn without_cgroups_the_process_limit_covers_all_ids_together() {
    let Some(image) = with_users().filter(|_| is_root()) else { return };
    let users = String::from_iter((1..=40).map(|id| format!("u{id}:x:{id}:{id}::/:/bin/sh\n")));
    let layout = image.layer(Layer::new().file("etc/passwd", users)).build();
    let engine = Engine::with(|builder| builder.without(stockade::Layer::Cgroup)).await;
    let few = |policy: Policy, stage| policy.stage_limits(stage, Limits::new().processes(8));
    let sandbox = engine
        .sandbox(
            &[Stage::Run, Stage::Compile, Stage::Install]
                .into_iter()
                .fold(policy(&layout, "user = 'root'"), few),
        )
        .await;
    // Each child has changed its user before the next is forked.
    let line = "for i in $(seq 40); do su u$i -c 'exec sleep 60' & until [ -e /proc/$! ] && [ ! -O /proc/$! ]; do :; done; done";
    let out = sandbox.exec(sh(line)).await.unwrap();
    assert!(out.stderr.text().contains("can't fork"), "{out:#?}");
}

#[tokio::test]
async fn a_restricted_launcher_takes_any_image_and_no_root_that_its_policies_lack() {
    let Some(image) = with_users() else { return };
    let (layout, engine) = (image.build(), Engine::new().await);
    engine.stockade.restrict_to(&[Policy::default()]).await.unwrap();
    assert_eq!(said(&engine.sandbox(&policy(&layout, "user = 'app'")).await, sh("id -u")).await, "501");
    for keys in ["user = 'root'", "allow_root = true", "disk_folder = '/tmp'"] {
        let error = engine.stockade.sandbox(&policy(&layout, keys)).await.unwrap_err();
        assert_eq!(error.code(), ErrorCode::PermissionDenied, "{keys}: {error}");
    }
    engine.stockade.images().remove(&layout.reference()).await.unwrap();
}

#[tokio::test]
async fn image_uids_that_would_overlap_are_refused() {
    for uids in [0..200_000, 0x7001_0000..0x7004_0000, 0x6000_0000..0x6001_8000] {
        let error = support::builder().image_uid_range(uids).build().await.unwrap_err();
        assert!(error.cause().contains("will not do for images"), "{error}");
    }
}

#[test]
fn the_same_holds_for_an_ordinary_user() {
    let Some(cgroup) = is_root().then(Cgroup::new).flatten() else { return };
    let out = Caller::unprivileged(&cgroup)
        .own_tests()
        .args(["root::", "--skip", "the_same_holds", "--skip", "many_layers", "--skip", "listings"])
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&out.stdout);
    assert!(
        out.status.success() && !said.contains(" 0 passed"),
        "{said}{}",
        String::from_utf8_lossy(&out.stderr)
    );
}

#[tokio::test]
async fn a_write_or_a_patch_by_root_keeps_a_files_owner() {
    let Some(busybox) = crate::images::busybox() else { return };
    let engine = Engine::new().await;
    let sandbox = engine.sandbox(&Policy::default().image(busybox).user("root")).await;
    sandbox.exec(Command::shell("echo 1 | tee a b; chown 7:8 a b")).await.unwrap();
    sandbox.write_file("a", "2\n").await.unwrap();
    sandbox.apply_patch("--- a/b\n+++ b/b\n@@ -1 +1 @@\n-1\n+2\n").await.unwrap();
    let out = sandbox.exec(Command::shell("cat a b; stat -c %u:%g a b")).await.unwrap();
    let owner = if is_root() { "7:8" } else { "0:0" };
    assert_eq!(out.stdout.text(), format!("2\n2\n{owner}\n{owner}\n"));
}
