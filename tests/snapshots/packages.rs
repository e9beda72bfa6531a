//! The list of packages in a snapshot, and who installs from it.

use crate::crafted::{END, compressed, contents_frame, sealed_as};
use crate::home::describe_home;
use crate::*;

const VERSION_2: &[u8] = include_bytes!("version-2.tar.zst");
const GREET: &str = "python3 -c 'import greeter' 2>/dev/null || echo missing";

/// A rig with a package cache of its own, and a policy whose feed is a folder with one wheel.
async fn rig_with_feed() -> (Rig, Policy, TempDir) {
    const PUBLISH: &str = r#"
import zipfile
with zipfile.ZipFile("feed/greeter-1.0-py3-none-any.whl", "w") as wheel:
    wheel.writestr("greeter.py", "print('hello')")
    wheel.writestr("greeter-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeter\nVersion: 1.0\n")
    wheel.writestr("greeter-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    wheel.writestr("greeter-1.0.dist-info/RECORD", "")
"#;
    let (folder, top) = (tempdir().unwrap(), support::public_folder());
    on_host(top.path(), "mkdir feed; python3 -c \"$1\"", &[PUBLISH]);
    let stockade = support::builder().package_cache(top.path().join("cache")).build().await.unwrap();
    let with_feed: Policy = format!("packages.pip = {:?}", top.path().join("feed")).parse().unwrap();
    let with_feed = with_feed.limits(Limits::new().timeout(support::WAIT_TIMEOUT));
    (Rig { stockade, snapshots: Snapshots::open(&folder).unwrap(), folder }, with_feed, top)
}

#[tokio::test]
async fn packages_follow_a_resume_and_a_fork_but_a_tenant_has_to_ask() {
    let (rig, plain, _feed) = rig_with_feed().await;
    let with_packages = rig.stockade.install(&plain, "python", ["greeter==1.*"]).await.unwrap();
    let sandbox = rig.stockade.sandbox(&with_packages).await.unwrap();
    let id = rig.save(&sandbox).await;
    let list = Some(("python".to_owned(), vec!["greeter==1.*".to_owned()]));
    assert_eq!(rig.snapshots.packages(&id).await.unwrap(), list);

    let resumed = rig.snapshots.resume(&rig.stockade, &plain, &id).await.unwrap();
    for copy in [resumed.fork().await.unwrap(), resumed] {
        assert_eq!(sh(&copy, GREET).await, "hello");
        assert_eq!(rig.snapshots.packages(&rig.save(&copy).await).await.unwrap(), list);
    }
    for handle in [rig.stockade.group(), rig.stockade.tenant("acme").unwrap()] {
        assert_eq!(sh(&rig.snapshots.resume(&handle, &plain, &id).await.unwrap(), GREET).await, "missing");
    }

    // A policy's own packages win, so a list that can no longer be installed loses no file.
    let gone = with_list("home = false\npackages = { language = 'python', specs = ['gone'] }");
    assert_fails(rig.resume_bytes(&plain, &gone).await, InvalidRequest, "the install failed");
    assert_eq!(sh(&rig.resume_bytes(&with_packages, &gone).await.unwrap(), GREET).await, "hello");
    let with_none = rig.stockade.install(&plain, "python", [""; 0]).await.unwrap();
    assert_eq!(sh(&rig.resume_bytes(&with_none, &gone).await.unwrap(), GREET).await, "missing");
}

fn with_list(text: &str) -> Vec<u8> {
    sealed_as(2, &[compressed(&END), contents_frame(text)].concat())
}

#[tokio::test]
async fn a_crafted_list_is_checked_and_a_body_cannot_pass_for_one() {
    let (rig, policy, _feed) = rig_with_feed().await;
    let list = |language: &str, spec: &str| {
        format!("home = false\npackages = {{ language = '{language}', specs = ['{spec}'] }}")
    };
    for (text, says) in [
        (list("python", "--pre"), "not a package"),
        (list("python", "/workspace/own"), "not a package"),
        (list("bash", "greeter"), "has no packages"),
        (list("python", &"a".repeat(70_000)), "list of contents"),
        ("home = 1".into(), "list of contents"),
        ("home = true".into(), "damaged"),
    ] {
        assert_fails(rig.resume_bytes(&policy, &with_list(&text)).await, InvalidRequest, says);
    }

    // A worker that a guest has taken over chooses all of the body.
    let forged = [compressed(&END), contents_frame(&list("python", "greeter"))].concat();
    for archive in [sealed_as(1, &forged), sealed_as(2, &[forged, contents_frame("home = false")].concat())] {
        assert_eq!(sh(&rig.resume_bytes(&policy, &archive).await.unwrap(), GREET).await, "missing");
        assert_eq!(rig.snapshots.packages(ID).await.unwrap(), None);
    }
}

/// Never make this fixture again: it stands for the snapshots that users have.
#[tokio::test]
async fn version_2_resumes() {
    let (rig, policy, _feed) = rig_with_feed().await;
    let resumed = rig.resume_bytes(&policy, VERSION_2).await.unwrap();
    assert_same(&describe_home(&resumed).await, include_str!("version-2.txt"));
    assert_eq!(sh(&resumed, &format!("ls -A; cat notes; {GREET}")).await, "notes\nso far\nhello");
}
