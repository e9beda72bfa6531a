//! Snapshots and forks of a sandbox whose root is an image.
//!
//! Each test holds as root and as an ordinary user.

mod model;

use std::fs;
use std::path::PathBuf;

use sha2::{Digest, Sha256};
use stockade::{Command, Error, ErrorCode, Limits, Policy, Sandbox, Snapshots, Stockade};
use tar::EntryType;
use tempfile::TempDir;

use crate::images::registry::{Auth, Registry};
use crate::images::{Image, Layer, Layout};
use crate::support::caller::Caller;
use crate::support::cgroup::Cgroup;
use crate::support::{self, is_root};

const ID: &str = "0123456789abcdef0123456789abcdef";

/// An engine with a cache and a folder of snapshots of its own.
struct Rig {
    stockade: Stockade,
    snapshots: Snapshots,
    folder: TempDir,
}

impl Rig {
    async fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let stockade = support::builder().image_cache(folder.path().join("cache")).build().await.unwrap();
        Self { stockade, snapshots: Snapshots::open(folder.path().join("snapshots")).unwrap(), folder }
    }

    /// A new sandbox in which `line` has run.
    async fn after(&self, policy: &Policy, line: &str) -> Sandbox {
        let sandbox = self.stockade.sandbox(policy).await.unwrap();
        run(&sandbox, line).await;
        sandbox
    }

    async fn save(&self, sandbox: &Sandbox) -> String {
        self.snapshots.save(sandbox).await.unwrap().id
    }

    async fn resume(&self, policy: &Policy, id: &str) -> stockade::Result<Sandbox> {
        self.snapshots.resume(&self.stockade, policy, id).await
    }

    async fn resume_bytes(&self, policy: &Policy, archive: &[u8]) -> stockade::Result<Sandbox> {
        fs::write(self.folder.path().join(format!("snapshots/{ID}.tar.zst")), archive).unwrap();
        self.resume(policy, ID).await
    }

    async fn saved_bytes(&self, sandbox: &Sandbox) -> Vec<u8> {
        fs::read(self.snapshots.path(&self.save(sandbox).await).unwrap()).unwrap()
    }

    /// The cache's layers, with its drafts and what waits to be removed.
    fn layers(&self) -> Vec<PathBuf> {
        let list = |folder| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        list(self.folder.path().join("cache")).flat_map(list).filter(|path| path.is_dir()).collect()
    }

    async fn until_layers(&self, count: usize) {
        support::until("the cache has only the layers in use", || self.layers().len() == count).await;
    }
}

/// With the same small tree for root, in `/opt`, and for `app`, in `/srv/app`.
fn image() -> Option<Image> {
    let passwd = "root:x:0:0::/root:/bin/sh\napp:x:501:20::/srv/app:/bin/sh\n";
    let mut layer = Layer::new().file("etc/passwd", passwd).file("etc/group", "root:x:0:\nstaff:x:20:\n");
    layer = layer.owner(0, 42).entry(EntryType::Regular, "etc/shadow", 0o640, "old");
    for (top, uid, gid) in [("opt", 0, 0), ("srv/app", 501, 20)] {
        layer = layer.owner(uid, gid).folder(top);
        for folder in ["a", "a/a", "b", "b/a"] {
            layer = layer.folder(&format!("{top}/{folder}")).file(&format!("{top}/{folder}/c"), folder);
        }
    }
    Some(Image::from_busybox()?.layer(layer))
}

fn policy(layout: &Layout, keys: &str) -> Policy {
    format!("[image]\n{keys}").parse::<Policy>().unwrap().image(layout.reference())
}

/// What a line prints, which has to succeed.
async fn run(sandbox: &Sandbox, line: &str) -> String {
    let out = sandbox.exec(Command::new("sh").args(["-ec", line])).await.unwrap();
    assert!(out.success(), "{out:#?}");
    out.stdout.text().trim().into()
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T, Error>, code: ErrorCode, says: &str) {
    let error = outcome.unwrap_err();
    assert!(error.code() == code && error.to_string().contains(says), "{error:?} should say {says:?}");
}

/// Replaces text of the same length, and puts the checksum right.
fn resealed(archive: &[u8], old: &[u8], new: &[u8]) -> Vec<u8> {
    let (mut archive, end) = (archive.to_vec(), archive.len() - 52);
    let start = archive.windows(old.len()).rposition(|found| found == old).unwrap();
    archive[start..start + old.len()].copy_from_slice(new);
    let checksum = Sha256::digest(&archive[..end]);
    archive[end + 8..end + 40].copy_from_slice(&checksum);
    archive
}

#[tokio::test]
async fn a_snapshot_holds_the_changes_and_nothing_of_the_image_or_of_a_mount() {
    let Some(image) = image() else { return };
    let (layout, rig, mounted) = (image.build(), Rig::new().await, support::public_folder());
    fs::write(mounted.path().join("host"), "host").unwrap();
    let policy = policy(&layout, "").read_at(mounted.path(), "/opt/b/deep/mount");
    let line =
        "rm -r /opt/a/a; echo new > /opt/a/new; echo > /dev/shm/x; cat /opt/b/c /opt/b/deep/mount/host";
    let archive = rig.saved_bytes(&rig.after(&policy, line).await).await;
    let body = zstd::decode_all(&archive[..]).unwrap();
    let mut body = tar::Archive::new(&body[..]);
    let names = body.entries().unwrap().map(|entry| entry.unwrap().path().unwrap().display().to_string());
    assert_eq!(Vec::from_iter(names), ["opt/", "opt/a/", "opt/a/.wh.a", "opt/a/new"]);
}

#[tokio::test]
async fn forks_of_one_state_store_it_once_and_leave_nothing() {
    let Some(image) = image() else { return };
    let (layout, rig) = (image.build(), Rig::new().await);
    let policy = policy(&layout, "").limits(Limits::new().disk(4 << 20));
    let source =
        rig.after(&policy, "head -c 3000000 /dev/urandom > big; truncate -s 1G holes; echo 0 > n").await;
    let base = rig.layers().len();
    let forking = Vec::from_iter(
        (0..10).map(|_| source.clone()).map(|it| tokio::spawn(async move { it.fork().await })),
    );
    let mut forks = Vec::new();
    for fork in forking {
        forks.push(fork.await.unwrap().unwrap());
    }
    forks.push(forks[0].fork().await.unwrap());
    rig.until_layers(base + 1).await;

    // Each has a whole disk of its own.
    run(&forks[0], "echo 1 > n; head -c 3000000 /dev/urandom > more").await;
    run(&source, "echo 2 > n").await;
    let later = source.fork().await.unwrap();
    drop(source);
    let resumed = rig.resume(&policy, &rig.save(&forks[0]).await).await.unwrap();
    for (sandbox, says) in [(&forks[0], "1"), (&forks[10], "0"), (&later, "2"), (&resumed, "1")] {
        assert_eq!(
            run(sandbox, "cat n; stat -c %s holes; stat -c %b holes").await,
            format!("{says}\n1073741824\n0")
        );
    }
    assert_eq!(run(&resumed, "md5sum big more").await, run(&forks[0], "md5sum big more").await);
    drop((forks, later, resumed));
    rig.until_layers(base).await;
}

#[tokio::test]
async fn a_long_line_of_forks_is_whole_and_keeps_few_layers() {
    let Some(image) = image() else { return };
    let (layout, rig) = (image.config("WorkingDir", "/opt").build(), Rig::new().await);
    let mut sandbox = rig.after(&policy(&layout, ""), "rm -r a; mkdir -m 500 locked").await;
    let base = rig.layers().len();
    for step in 0..10 {
        run(&sandbox, &format!("chmod 700 locked; echo {step} > locked/{step}; chmod 500 locked")).await;
        sandbox = sandbox.fork().await.unwrap();
    }
    assert_eq!(
        run(&sandbox, "echo * $(cat locked/*) $(stat -c %a locked)").await,
        "b locked 0 1 2 3 4 5 6 7 8 9 500"
    );
    rig.until_layers(base + 2).await;
    let out = tempfile::tempdir().unwrap();
    assert_eq!(
        sandbox.export(&out).await.unwrap().len(),
        10,
        "the state's files are new, and the image's are not"
    );
}

#[tokio::test]
async fn a_fork_beside_a_busy_command_holds_one_moment_and_a_dropped_one_leaves_nothing() {
    let Some(image) = image() else { return };
    let (layout, rig) = (image.build(), Rig::new().await);
    let source = rig.after(&policy(&layout, ""), "echo > /opt/a/token").await;
    let base = rig.layers().len();
    let line = "while :; do mv /opt/a/token /tmp/token; mv /tmp/token /opt/a/token; done";
    let busy = source.spawn(Command::new("sh").args(["-c", line])).await.unwrap();
    for millis in [1, 5, 15, 30, 60] {
        drop(tokio::time::timeout(std::time::Duration::from_millis(millis), source.fork()).await);
        assert_eq!(run(&source.fork().await.unwrap(), "find /opt /tmp -name token | wc -l").await, "1");
    }
    drop((busy, source));
    rig.until_layers(base).await;
}

#[tokio::test]
async fn owners_that_the_guest_cannot_see_are_kept() {
    let Some(image) = image().filter(|_| is_root()) else { return };
    let (layout, rig) = (image.build(), Rig::new().await);
    let set_up = "mkdir -m 700 /opt/db; echo 1 > /opt/db/f; chown -R 70:71 /opt/db";
    let mut id = rig.save(&rig.after(&policy(&layout, "user = 'root'"), set_up).await).await;
    let steps = [
        ("", "echo new > /etc/shadow; echo > /opt/root"),
        ("user = 'app'", "echo > /srv/app/app"),
        ("user = '65534:65534'", "echo > /tmp/nobody"),
    ];
    for (keys, line) in steps {
        let sandbox = rig.resume(&policy(&layout, keys), &id).await.unwrap();
        run(&sandbox, line).await;
        id = rig.save(&sandbox).await;
    }
    let resumed = rig.resume(&policy(&layout, "user = 'root'"), &id).await.unwrap();
    let line = "echo $(stat -c %u:%g /opt/db/f /etc/shadow /opt/root /srv /srv/app/app /tmp /tmp/nobody)";
    assert_eq!(run(&resumed, line).await, "70:71 0:42 0:0 0:0 501:20 0:0 65534:65534");
}

#[tokio::test]
async fn folders_that_trade_places_are_saved_although_their_files_look_alike() {
    let Some(image) = image() else { return };
    let files = |layer: Layer, n| layer.file(&format!("x/{n}"), "x").file(&format!("y/{n}"), "y");
    let (layout, rig) = (image.layer((0..20).fold(Layer::new(), files)).build(), Rig::new().await);
    let source = rig.after(&policy(&layout, ""), "mv /x /z; mv /y /x; mv /z /y").await;
    assert_eq!(run(&source.fork().await.unwrap(), "cat /x/* /y/*").await, "y".repeat(20) + &"x".repeat(20));
}

#[tokio::test]
async fn no_set_id_bit_reaches_the_cache() {
    let Some(image) = image() else { return };
    let (layout, rig) = (image.build(), Rig::new().await);
    let source = rig.after(&policy(&layout, "user = 'root'"), "echo > f; chmod 6755 f; test -u f").await;
    assert_eq!(run(&source.fork().await.unwrap(), "stat -c %a f").await, "755");
}

#[tokio::test]
async fn a_snapshot_resumes_on_its_own_image_after_the_tag_has_moved() {
    let (Some(old), Some(new)) = (image(), image()) else { return };
    let (layout, rig) = (old.build(), Rig::new().await);
    let Some(registry) = Registry::start(Auth::None) else { return };
    let remote = Policy::default().image(registry.push(&layout.reference(), "moving:1"));
    let mut saved = Vec::new();
    for policy in [policy(&layout, ""), remote] {
        let sandbox = rig.after(&policy, "echo kept > /opt/own").await;
        saved.push((rig.save(&sandbox).await, policy, sandbox));
    }
    layout.tag("latest", new.layer(Layer::new().file("opt/a/c", "moved")).write(&layout));
    registry.push(&layout.reference(), "moving:1");
    for (id, policy, source) in &saved {
        assert_eq!(rig.stockade.images().pull(policy).await.unwrap().digest, layout.digest());
        for copy in [rig.resume(policy, id).await.unwrap(), source.fork().await.unwrap()] {
            assert_eq!(run(&copy, "cat /opt/own /opt/a/c").await, "kept\na");
        }
    }
    // With an empty cache, only a registry still has it.
    let other = Rig { snapshots: rig.snapshots.clone(), ..Rig::new().await };
    assert_fails(other.resume(&saved[0].1, &saved[0].0).await, ErrorCode::NotFound, "has left the cache");
    let resumed = other.resume(&saved[1].1, &saved[1].0).await.unwrap();
    let again = other.resume(&saved[1].1, &other.save(&resumed).await).await.unwrap();
    assert_eq!(run(&again, "cat /opt/own /opt/a/c").await, "kept\na");
}

#[tokio::test]
async fn a_snapshot_gives_no_image_but_the_one_that_the_policy_names() {
    let Some(image) = image() else { return };
    let (layout, other, rig) = (image.build(), Image::from_scratch().build(), Rig::new().await);
    let id = rig.save(&rig.after(&policy(&layout, ""), "true").await).await;
    for policy in [Policy::default(), policy(&other, "")] {
        assert_fails(rig.resume(&policy, &id).await, ErrorCode::InvalidRequest, &layout.reference());
        let error = rig.snapshots.resume(&rig.stockade.group(), &policy, &id).await.unwrap_err();
        assert!(!error.to_string().contains(&layout.reference()), "{error}");
    }
    assert_fails(
        rig.resume(&policy(&layout, "read_only = true"), &id).await,
        ErrorCode::InvalidRequest,
        "read_only",
    );

    // It names the policy's image, with the digest of another that is in the cache.
    let archive = fs::read(rig.snapshots.path(&id).unwrap()).unwrap();
    let crafted = resealed(&archive, layout.reference().as_bytes(), other.reference().as_bytes());
    assert_fails(
        rig.resume_bytes(&policy(&other, ""), &crafted).await,
        ErrorCode::NotFound,
        "no longer stands",
    );

    let plain = rig.saved_bytes(&rig.after(&Policy::default(), "true").await).await;
    assert!(plain.ends_with(b"\x02\0\0\0stockade") && archive.ends_with(b"\x03\0\0\0stockade"));
    assert_fails(
        rig.resume_bytes(&policy(&layout, ""), &plain).await,
        ErrorCode::InvalidRequest,
        "with no image",
    );
}

#[tokio::test]
async fn a_read_only_image_keeps_its_workspace_and_home_folder() {
    let Some(image) = image() else { return };
    let (layout, rig) = (image.build(), Rig::new().await);
    let policy = policy(&layout, "read_only = true");
    let source = rig.after(&policy, "echo 1 > f; echo 2 > ~/f").await;
    for copy in [source.fork().await.unwrap(), rig.resume(&policy, &rig.save(&source).await).await.unwrap()] {
        assert_eq!(run(&copy, "cat f ~/f /opt/a/c").await, "1\n2\na");
    }
}

#[tokio::test]
async fn a_save_that_could_not_resume_is_refused() {
    let Some(image) = image() else { return };
    let (layout, rig, mounted) = (image.build(), Rig::new().await, support::public_folder());
    let small = policy(&layout, "cache = '8MiB'");
    let sandbox = rig.after(&small, "head -c 9000000 /dev/zero > big").await;
    assert_fails(rig.snapshots.save(&sandbox).await, ErrorCode::TooLarge, "image.cache");
    assert_fails(sandbox.fork().await, ErrorCode::TooLarge, "image.cache");
    run(&sandbox, "truncate -s 3000000 big").await;
    let id = rig.save(&sandbox).await;
    assert_eq!(run(&rig.resume(&small, &id).await.unwrap(), "wc -c < big").await, "3000000");

    let policy = policy(&layout, "").read_at(mounted.path(), "/new/mount");
    let sandbox = rig.after(&policy, "mv /new /moved; ln -s /opt /new").await;
    assert_fails(
        rig.snapshots.save(&sandbox).await,
        ErrorCode::InvalidRequest,
        "in the way of \"/new/mount\"",
    );
    run(&sandbox, "rm /new").await;
    run(&rig.resume(&policy, &rig.save(&sandbox).await).await.unwrap(), "test -d /new/mount -a -d /moved")
        .await;
}

#[tokio::test]
async fn version_3_resumes() {
    const VERSION_3: &[u8] = include_bytes!("version-3.tar.zst");
    let Some(image) = image() else { return };
    let (layout, rig) = (image.build(), Rig::new().await);
    assert_fails(
        rig.resume_bytes(&Policy::default(), VERSION_3).await,
        ErrorCode::InvalidRequest,
        "names no image",
    );
    // The digest depends on the host's architecture and its busybox.
    let start = VERSION_3.windows(7).rposition(|found| found == b"sha256:").unwrap();
    let archive = resealed(VERSION_3, &VERSION_3[start..start + 71], layout.digest().as_bytes());
    let resumed = rig.resume_bytes(&policy(&layout, "user = 'root'"), &archive).await.unwrap();
    let line = "cd /opt; echo $(ls -A . a) $(cat .wh.b link) $(stat -c '%a %h %s %Y' hard holes) $(stat -c %g /etc/shadow)";
    let group = if is_root() { 42 } else { 0 };
    let expected = ".: .wh.b a b hard holes link a: c own own 400 2 4 1000000000 644 1 1048576 1000000000";
    assert_eq!(run(&resumed, line).await, format!("{expected} {group}"));
}

#[test]
fn the_same_holds_for_an_ordinary_user() {
    run_unprivileged(&[]);
}

#[test]
#[ignore = "it makes 720 copies"]
fn release_tier_the_same_holds_for_an_ordinary_user() {
    run_unprivileged(&["--ignored"]);
}

fn run_unprivileged(options: &[&str]) {
    let Some(cgroup) = is_root().then(Cgroup::new).flatten() else { return };
    let out = Caller::unprivileged(&cgroup)
        .own_tests()
        .args(["saved::", "--skip", "the_same_holds"])
        .args(options)
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&[out.stdout, out.stderr].concat()).into_owned();
    assert!(out.status.success() && !said.contains(" 0 passed"), "{said}");
}
