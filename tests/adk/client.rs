//! Handles, manifests and snapshots.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use adk_sandbox::SandboxError;
use adk_sandbox::workspace::{Manifest, ManifestEntry, SandboxClient, SessionHandle, SnapshotId};
use stockade::adk::Client;

use crate::rig::{Rig, advance, assert_has, assert_no_session, assert_traversal, file, policy};
use crate::support::process::Sleeper;
use crate::support::{self, WAIT_TIMEOUT};

async fn provision(client: &Client) -> SessionHandle {
    client.provision(&Manifest::new(vec![file("f", "first")])).await.unwrap()
}

fn repository(url: impl AsRef<Path>, branch: Option<&str>, path: &str) -> ManifestEntry {
    let url = url.as_ref().to_str().unwrap().into();
    ManifestEntry::GitRepo { url, branch: branch.map(Into::into), path: path.into() }
}

#[tokio::test]
async fn start_may_be_called_again_until_the_handle_is_stopped() {
    let (rig, sleeper) = (Rig::new().await, Sleeper::new());
    let client = rig.client();
    let handle = provision(&client).await;
    client.start(&handle).await.unwrap().write_file("f", b"second").await.unwrap();
    let session = client.start(&handle).await.unwrap();
    assert_eq!(session.read_file("f").await.unwrap(), b"second");

    let stop = async {
        sleeper.until_there_are(Sleeper::TREE).await;
        client.stop(&handle).await.unwrap();
        assert_eq!((rig.census(), sleeper.count()), ((0, 0, 0), 0));
    };
    let tree = sleeper.tree();
    let (killed, ()) = tokio::join!(session.exec_command(&tree, None), stop);
    assert_has(killed.unwrap().stderr, "the sandbox was stopped");

    assert_no_session(session.read_file("f").await);
    assert_no_session(session.exec_command("true", None).await);
    for handle in [handle, SessionHandle::new("unknown")] {
        assert_no_session(client.start(&handle).await);
        assert_no_session(client.snapshot(&handle).await);
        assert_no_session(client.stop(&handle).await);
    }
}

#[tokio::test]
async fn a_workspace_is_abandoned_only_without_a_session() {
    let rig = Rig::new().await;
    let client = rig.client();
    let (used, unused) = (provision(&client).await, provision(&client).await);
    let session = client.start(&used).await.unwrap();
    session.read_file("f").await.unwrap();
    advance(Duration::from_secs(601)).await;
    support::until("one sandbox is left", || rig.census().0 == 1).await;
    assert_no_session(client.start(&unused).await);
    drop(session);
    assert_eq!(client.start(&used).await.unwrap().read_file("f").await.unwrap(), b"first");
}

#[tokio::test]
async fn a_handle_ends_with_its_policys_idle_timeout() {
    let rig = Rig::new().await;
    let client = rig.client_under(policy().idle_timeout(Duration::from_secs(3)));
    let handle = provision(&client).await;
    let session = client.start(&handle).await.unwrap();
    rig.until_nothing_is_left().await;
    assert_no_session(session.list_dir(".").await);
    let forgotten = async {
        while client.start(&handle).await.is_ok() {
            tokio::task::yield_now().await;
        }
    };
    tokio::time::timeout(WAIT_TIMEOUT, forgotten).await.unwrap();
}

#[tokio::test]
async fn a_snapshot_resumes_many_times_each_under_a_new_handle() {
    let rig = Rig::new().await;
    let client = rig.client();
    let mut handles = vec![provision(&client).await];
    let id = client.snapshot(&handles[0]).await.unwrap();
    for _ in 0..2 {
        let handle = client.resume(&id).await.unwrap();
        assert!(!handles.contains(&handle));
        let session = client.start(&handle).await.unwrap();
        assert_eq!(session.read_file("f").await.unwrap(), b"first");
        session.write_file("f", b"changed").await.unwrap();
        handles.push(handle);
    }
    assert_eq!(rig.census().0, 3);
}

#[tokio::test]
async fn an_unknown_snapshot_is_not_found_and_a_damaged_one_says_so() {
    let rig = Rig::new().await;
    let client = rig.client();
    for given in ["", "../elsewhere", &"0".repeat(32)] {
        let result = client.resume(&SnapshotId::new(given)).await;
        assert!(matches!(&result, Err(SandboxError::SnapshotNotFound { id }) if id == given), "{result:?}");
    }
    let handle = provision(&client).await;
    let id = client.snapshot(&handle).await.unwrap();
    client.stop(&handle).await.unwrap();
    std::fs::write(rig.store().path(id.as_str()).unwrap(), "no archive").unwrap();
    assert_has(client.resume(&id).await.unwrap_err(), "damaged");
    assert_eq!(rig.census(), (0, 0, 1));
}

#[tokio::test]
async fn the_default_folder_is_private_and_made_by_the_first_snapshot() {
    const FOLDER: &str = "STOCKADE_TEST_SNAPSHOTS";
    let Some(folder) = std::env::var_os(FOLDER) else {
        // Only a new process can safely have other variables.
        let home = tempfile::tempdir().unwrap();
        let state = home.path().join("state");
        for (variable, base) in [(&*state, &*state), ("relative".as_ref(), &home.path().join(".local/state"))]
        {
            let folder = base.join("stockade/snapshots");
            let mut again = Command::new(std::env::current_exe().unwrap());
            again.args(["--exact", std::thread::current().name().unwrap()]).env(FOLDER, &folder);
            let out = again.env("HOME", home.path()).env("XDG_STATE_HOME", variable).output().unwrap();
            assert!(out.status.success(), "{out:?}");
            assert_eq!(folder.metadata().unwrap().permissions().mode() & 0o777, 0o700);
        }
        return;
    };
    let new = async || Client::new(support::stockade().await, policy());
    let client = new().await;
    let handle = provision(&client).await;
    let unknown = client.resume(&SnapshotId::new("0".repeat(32))).await;
    assert!(matches!(unknown, Err(SandboxError::SnapshotNotFound { .. })), "{unknown:?}");
    assert!(!Path::new(&folder).exists());
    let id = client.snapshot(&handle).await.unwrap();
    new().await.resume(&id).await.unwrap();
}

#[tokio::test]
async fn a_manifest_applies_in_order_with_its_repositories() {
    let origin = tempfile::tempdir().unwrap();
    let history = "git init -qb main && echo main > a && echo main > b && git add . && git commit -qm one \
        && git checkout -qb topic && echo topic > a && git commit -qam two && git checkout -q main";
    let script = format!(r#"git() {{ command git -c user.name=test -c user.email=test "$@"; }}; {history}"#);
    assert!(Command::new("sh").args(["-c", &script]).current_dir(&origin).status().unwrap().success());

    let rig = Rig::new().await;
    let client = rig.client();
    let entries = vec![
        ManifestEntry::Directory { path: "empty/inner".into() },
        repository(&origin, None, "plain"),
        repository(format!("file://{}", origin.path().display()), Some("topic"), "branch"),
        file("plain/b", "replaced\n"),
    ];
    let handle = client.provision(&Manifest::new(entries)).await.unwrap();
    let session = client.start(&handle).await.unwrap();
    let out = session.exec_command("cat plain/a plain/b branch/a; ls empty", None).await.unwrap();
    assert_eq!(out.stdout, "main\nreplaced\ntopic\ninner\n");
    client.stop(&handle).await.unwrap();

    let error = client.provision(&Manifest::new(vec![repository(&origin, Some("absent"), "r")])).await;
    assert!(matches!(error, Err(SandboxError::ProvisionFailed { .. })), "{error:?}");
    assert_eq!(rig.census(), (0, 0, 0));
}

#[tokio::test]
async fn no_kind_of_entry_may_leave_the_workspace() {
    let rig = Rig::new().await;
    for path in ["", "/tmp/x", "a/../../x"] {
        let folder = ManifestEntry::Directory { path: path.into() };
        let repositories = [None, Some("main")].map(|branch| repository(&rig.folder, branch, path));
        for entry in [file(path, ""), folder].into_iter().chain(repositories) {
            assert_traversal(rig.client().provision(&Manifest::new(vec![entry])).await, path);
        }
    }
}
