//! The host changes the folder too, during the run or after it.

use stockade::{Changes, ErrorCode};

use crate::{Scene, changes_of, listed, shell, tree};

const SET_UP: &str =
    "mkdir d gone ../outside; echo old | tee d/edited d/deleted gone/f untouched ../outside/edited";
const GUEST: &str = "echo new | tee d/edited d/created other; rm -r d/deleted gone";

/// Each must keep the whole set from being applied.
const CONFLICTS: [&str; 12] = [
    "echo host >> d/edited",
    "cp -p d/edited ../time; echo OLD > d/edited; touch -r ../time d/edited",
    "chmod 600 d/edited",
    "rm d/edited",
    "echo host > d/created",
    "echo host > d/deleted",
    "echo host > gone/added",
    "ln -sf ../../outside/edited d/edited",
    "mv d ../moved; ln -s ../outside d",
    "mv d ../moved; cp -a ../moved d",
    "cd ..; mv project moved; cp -a moved project",
    "cd ..; mv project moved; ln -s moved project",
];

async fn assert_refused(scene: &Scene, changes: &Changes, host: &str) {
    let outside_store = || {
        let mut all = tree::exact(scene.top.path());
        all.retain(|path, _| !path.starts_with("state"));
        all
    };
    let before = outside_store();
    let error = scene.apply(changes, &[]).await.expect_err(host);
    assert_eq!(error.code(), ErrorCode::Conflict, "{host}: {error}");
    assert_eq!(tree::differences(&before, &outside_store()), [].into(), "{host}");
    assert_eq!(scene.store.list().await.unwrap(), std::slice::from_ref(changes), "{host}");
}

#[tokio::test]
async fn a_change_of_the_hosts_after_the_run_refuses_the_whole_set() {
    for host in CONFLICTS.into_iter().chain(["rm d/deleted", "cd ..; rm -r project"]) {
        let Some(scene) = Scene::new(SET_UP).await else { return };
        let changes = scene.run(GUEST).await;
        scene.host(host);
        assert_refused(&scene, &changes, host).await;
    }
}

#[tokio::test]
async fn a_change_of_the_hosts_during_the_run_refuses_the_whole_set() {
    for host in CONFLICTS {
        let Some(scene) = Scene::new(SET_UP).await else { return };
        let sandbox = scene.sandbox().await;
        changes_of(sandbox.exec(shell(GUEST)).await.unwrap());
        scene.host(host);
        assert_refused(&scene, &sandbox.changes().await.unwrap(), host).await;
    }
}

#[tokio::test]
async fn the_hosts_other_work_is_neither_listed_nor_undone() {
    let Some(scene) = Scene::new(SET_UP).await else { return };
    let sandbox = scene.sandbox().await;
    changes_of(sandbox.exec(shell(&format!("cat untouched; {GUEST}"))).await.unwrap());
    scene.host("echo host > new; mv new untouched; echo host > d/during; chmod 700 d");
    let changes = sandbox.changes().await.unwrap();
    assert_eq!(listed(&changes), "+d/created -d/deleted ~d/edited -gone/f +other");
    scene.host("echo host > d/after; touch d/edited");
    scene.apply(&changes, &[]).await.unwrap();
    let left = scene.host("cat untouched d/during d/after d/edited; stat -c %a d; ls -A");
    assert_eq!(left, "host\nhost\nhost\nnew\n700\nd\nother\nuntouched\n");
}

#[tokio::test]
async fn a_conflict_is_listed_and_the_other_paths_can_be_applied() {
    let Some(scene) = Scene::new(SET_UP).await else { return };
    let sandbox = scene.sandbox().await;
    scene.host("echo host > d/edited");
    let changes = changes_of(sandbox.exec(shell(GUEST)).await.unwrap());
    let conflicts = changes.files.iter().filter_map(|file| Some((file.path.to_str()?, file.conflict?)));
    assert_eq!(Vec::from_iter(conflicts), [("d/edited", "the host changed it during the run")]);
    scene.apply(&changes, &["d/created", "other"]).await.unwrap();
    assert_eq!(scene.host("cat d/edited d/created other"), "host\nnew\nnew\n");
}

#[tokio::test]
async fn a_folder_that_the_host_cannot_read_is_not_guessed_at() {
    let Some(scene) = Scene::new("mkdir locked; echo old > locked/f; chmod 0 locked").await else { return };
    let changes = scene.run("chmod 700 locked; echo new > locked/f; touch other").await;
    let error = scene.apply(&changes, &[]).await.unwrap_err();
    assert!(error.cause().ends_with("its folder on the host cannot be read"), "{error}");
    assert_eq!(listed(&scene.apply(&changes, &["other"]).await.unwrap()), "+other");
}
