//! File calls against what a guest can plant. Every target is a canary that the test made.

use std::fs;
use std::os::unix::fs::symlink;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use stockade::ErrorCode::{InvalidRequest, NotFound, PermissionDenied, TooLarge};
use stockade::Manifest;
use tempfile::{TempDir, tempdir};

use crate::*;

/// A host folder that no sandbox is given.
pub struct Canary(TempDir);

impl Canary {
    pub fn new() -> Self {
        let canary = Self(tempdir().unwrap());
        fs::write(canary.file(), "canary").unwrap();
        canary
    }

    pub fn folder(&self) -> &Path {
        self.0.path()
    }

    fn file(&self) -> PathBuf {
        self.folder().join("secret")
    }

    /// A script that makes the links `file` and `folder`.
    pub fn links(&self) -> String {
        format!("ln -s {:?} file; ln -s {:?} folder", self.file(), self.folder())
    }

    #[track_caller]
    pub fn assert_untouched(&self) {
        assert_eq!(tree(self.folder()), ["secret"]);
        assert_eq!(fs::read(self.file()).unwrap(), b"canary");
    }
}

#[tokio::test]
async fn a_planted_link_does_not_lead_to_the_host() {
    let (canary, sandbox) = (Canary::new(), sandbox().await);
    sh(&sandbox, &canary.links()).await;
    for path in ["file", "folder/secret"] {
        assert_fails(sandbox.read_file(path).await, NotFound, "not found");
        assert_fails(sandbox.write_file(path, "changed").await, NotFound, "not found");
    }
    assert_fails(sandbox.seed(&Manifest::new().folder("folder/new")).await, NotFound, "not found");
    canary.assert_untouched();
}

#[tokio::test]
async fn a_read_only_mount_stays_read_only() {
    let canary = Canary::new();
    let sandbox = sandbox_with(Policy::default().read_at(canary.folder(), "/data")).await;
    assert_eq!(sandbox.read_file("/data/secret").await.unwrap(), b"canary");
    for path in ["/data/secret", "/data/new", "/data/folder/new"] {
        assert_fails(sandbox.write_file(path, "changed").await, PermissionDenied, "/data/");
    }
    canary.assert_untouched();
}

#[tokio::test]
async fn magic_links_are_not_followed() {
    let sandbox = sandbox().await;
    sh(&sandbox, "printf kept > file; ln -s /proc/self/root root; ln -s /proc/self/exe exe").await;
    for path in
        ["/proc/self/exe", "/proc/1/exe", "exe", "/proc/self/cwd/workspace/file", "root/workspace/file"]
    {
        assert_fails(sandbox.read_file(path).await, PermissionDenied, "cannot read");
    }
    for path in ["root/workspace/file", "root/workspace/new", "/proc/self/root/workspace/folder/new"] {
        assert_fails(sandbox.write_file(path, "changed").await, PermissionDenied, "/proc");
    }
    assert_eq!(sh(&sandbox, "ls; cat file").await, "exe\nfile\nroot\nkept");
}

#[tokio::test]
async fn nothing_in_proc_is_read_or_written() {
    let sandbox = sandbox().await;
    sh(&sandbox, "ln -s /proc/self/maps maps; ln -s /proc/self/comm name").await;
    for path in ["/proc/self/maps", "/proc/self/mem", "/proc/self/environ", "/proc/self/status", "maps"] {
        assert_fails(sandbox.read_file(path).await, PermissionDenied, "do not reach into /proc");
    }
    for path in ["/proc/self/comm", "name"] {
        assert_fails(sandbox.write_file(path, "x").await, PermissionDenied, "do not reach into /proc");
    }
}

#[tokio::test]
async fn fifos_and_devices_are_refused_without_waiting() {
    let sandbox = sandbox().await;
    sh(&sandbox, "mkfifo pipe; ln -s pipe to-pipe").await;
    for (path, says) in [("pipe", "a FIFO"), ("to-pipe", "a FIFO"), ("/dev/zero", "a device")] {
        assert_fails(sandbox.read_file(path).await, InvalidRequest, says);
        assert_fails(sandbox.write_file(path, "x").await, InvalidRequest, says);
    }
}

#[tokio::test]
async fn a_name_that_keeps_changing_gives_the_file_or_a_refusal() {
    let policy = Policy::default().limits(Limits::new().timeout(support::WAIT_TIMEOUT));
    let (out, sandbox) = (tempdir().unwrap(), sandbox_with(policy).await);
    sh(&sandbox, "printf plain > file; mkfifo pipe; ln -s /proc/self/maps link; ln file x").await;
    let swap = "exec python3 -c \"
import os, time
end = time.time() + 60
while time.time() < end and not os.path.exists('/tmp/stop'):
    for name in ('pipe', 'file', 'link', 'file'):
        os.link(name, 'next', follow_symlinks=False)
        os.rename('next', 'x')\"";
    let has_ended = std::cell::Cell::new(false);
    let swapping = async {
        sh(&sandbox, swap).await;
        has_ended.set(true);
    };
    let read = async {
        let (mut files, mut refusals) = (0, 0);
        while !has_ended.get() {
            match sandbox.read_file("x").await {
                Ok(content) => {
                    assert_eq!(content, b"plain");
                    files += 1;
                }
                Err(error) => {
                    assert!(matches!(error.code(), InvalidRequest | PermissionDenied), "{error}");
                    refusals += 1;
                }
            }
            // A FIFO or a link that took the name after it was listed is refused.
            if let Err(error) = sandbox.export(out.path()).await {
                assert!(matches!(error.code(), InvalidRequest | PermissionDenied), "{error}");
            }
            for name in tree(out.path()) {
                assert_eq!(fs::read(out.path().join(name)).unwrap(), b"plain");
            }
            if files.min(refusals) >= 50 {
                break;
            }
        }
        sandbox.write_file("/tmp/stop", "").await.unwrap();
        assert!(files.min(refusals) > 0, "the name never changed");
    };
    tokio::join!(swapping, read);
}

#[tokio::test]
async fn a_link_in_a_copied_folder_is_not_followed() {
    let (canary, host, sandbox) = (Canary::new(), tempdir().unwrap(), sandbox().await);
    symlink(canary.file(), host.path().join("file")).unwrap();
    symlink(canary.folder(), host.path().join("folder")).unwrap();
    sandbox.seed(&Manifest::new().copy(host.path(), ".")).await.unwrap();
    assert_eq!(sh(&sandbox, "find . -mindepth 1 -printf %y").await, "ll");
}

#[tokio::test]
async fn export_leaves_out_links_and_special_files() {
    let (canary, out, sandbox) = (Canary::new(), tempdir().unwrap(), sandbox().await);
    sh(&sandbox, &canary.links()).await;
    sh(&sandbox, "touch real /tmp/other; ln -s real near; ln -s /tmp tmp; ln -s . loop; mkfifo pipe").await;
    sandbox.export(out.path()).await.unwrap();
    assert_eq!(tree(out.path()), ["real"]);
}

#[tokio::test]
async fn export_writes_through_no_link_in_the_destination() {
    let canary = Canary::new();
    for (target, script) in [
        (canary.file(), "echo changed > name"),
        (canary.folder().join("absent"), "echo changed > name"),
        (canary.folder().into(), "mkdir name; echo changed > name/secret"),
        (canary.folder().into(), "mkdir -p name/new; echo changed > name/new/file"),
    ] {
        let (out, sandbox) = (tempdir().unwrap(), sandbox().await);
        symlink(target, out.path().join("name")).unwrap();
        sh(&sandbox, script).await;
        assert_fails(sandbox.export(out.path()).await, PermissionDenied, "a link is in the way");
        canary.assert_untouched();
    }
}

#[tokio::test]
async fn a_host_path_does_not_lead_through_a_link_that_the_guest_planted() {
    let (canary, project) = (Canary::new(), tempdir().unwrap());
    let sandbox = sandbox_with(Policy::default().write_at(project.path(), "/project")).await;
    sh(&sandbox, &format!("echo changed > secret; cd /project; {}", canary.links())).await;
    for destination in ["folder", "folder/", "folder/results"] {
        assert_fails(
            sandbox.export(project.path().join(destination)).await,
            PermissionDenied,
            "guests can write",
        );
        canary.assert_untouched();
    }
    for source in ["file", "folder", "folder/secret"] {
        let copy = Manifest::new().copy(project.path().join(source), "copy");
        assert_fails(sandbox.seed(&copy).await, PermissionDenied, "guests can write");
    }
    assert_eq!(sh(&sandbox, "ls").await, "secret");
}

#[tokio::test]
async fn export_does_not_write_into_a_hard_link_or_a_fifo() {
    let (canary, out, sandbox) = (Canary::new(), tempdir().unwrap(), sandbox().await);
    fs::hard_link(canary.file(), out.path().join("hard")).unwrap();
    make_fifo(&out.path().join("pipe"));
    sh(&sandbox, "printf changed > hard; touch pipe").await;
    assert_fails(sandbox.export(out.path()).await, InvalidRequest, "a FIFO");
    assert_eq!(fs::read(out.path().join("hard")).unwrap(), b"changed");
    canary.assert_untouched();
}

#[tokio::test]
async fn export_counts_holes_and_hard_links_in_full() {
    for (script, kept) in [
        ("truncate -s 32M a; touch b", ["b"].as_slice()),
        ("head -c 1536K /dev/zero > a; for name in b c d e f; do ln a $name; done", &["a", "b"]),
    ] {
        let (out, sandbox) = (tempdir().unwrap(), sandbox_with_4_mib().await);
        sh(&sandbox, script).await;
        assert_fails(sandbox.export(out.path()).await, TooLarge, "--disk");
        assert_eq!(tree(out.path()), kept);
    }
}

/// A host program need not ignore SIGPIPE. A blocked signal stays pending even while it is ignored.
#[tokio::test]
async fn a_worker_that_stops_reading_raises_no_sigpipe() {
    let sandbox = sandbox().await;
    let pipe = SigSet::from(Signal::SIGPIPE);
    pipe.thread_block().unwrap();
    let pending = SignalFd::with_flags(&pipe, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC).unwrap();
    assert_fails(
        sandbox.write_file("/at-the-root", pattern(8 * MIB)).await,
        PermissionDenied,
        "/at-the-root",
    );
    assert!(pending.read_signal().unwrap().is_none());
}
