//! The file calls that only the service uses: watching, describing and renaming.

use stockade::ErrorCode::{NotFound, OverQuota, PermissionDenied};
use stockade::{Watch, WatchEventKind};

use crate::guards::Canary;
use crate::*;

async fn waiting(watch: &mut Watch) -> stockade::Result<Vec<(String, WatchEventKind)>> {
    let mut events = Vec::new();
    while let Some((path, kind)) = watch.next_waiting().await? {
        events.push((path.display().to_string(), kind));
    }
    Ok(events)
}

#[tokio::test]
async fn no_watch_description_or_rename_reaches_the_host_or_the_worker() {
    let (canary, sandbox) = (Canary::new(), sandbox().await);
    sh(
        &sandbox,
        &format!("{}; ln -s /proc/self/exe exe; ln -s /proc/self/fd fds; touch own", canary.links()),
    )
    .await;
    assert_fails(sandbox.watch("folder", true).await, NotFound, "not found");
    assert_fails(sandbox.describe("folder", 1).await, NotFound, "not found");
    assert_fails(sandbox.rename("folder/secret", "taken").await, NotFound, "not found");
    assert!(sandbox.rename("own", "folder/planted").await.is_err());
    for path in ["/proc/self", "fds"] {
        assert_fails(sandbox.watch(path, false).await, PermissionDenied, "/proc");
        assert_fails(sandbox.describe(path, 1).await, PermissionDenied, "/proc");
    }
    assert_fails(sandbox.describe("/proc/self/exe", 0).await, PermissionDenied, "/proc");
    let all = sandbox.describe(".", 5).await.unwrap();
    assert_eq!(
        Vec::from_iter(all.iter().map(|it| it.path.to_str().unwrap())),
        ["exe", "fds", "file", "folder", "own"]
    );
    assert_eq!(all[0].link, Some(("/proc/self/exe".into(), None)));
    canary.assert_untouched();
}

#[tokio::test]
async fn a_watch_shows_no_read_and_keeps_to_the_policys_denial_of_inotify() {
    let canary = Canary::new();
    let sandbox = sandbox_with(Policy::default().read_at(canary.folder(), "/data")).await;
    let mut watch = sandbox.watch("/data", true).await.unwrap();
    canary.assert_untouched();
    assert_fails(sandbox.rename("/data/secret", "/data/moved").await, PermissionDenied, "/data/");
    assert_eq!(waiting(&mut watch).await.unwrap(), []);
    let strict = sandbox_with(Policy::named("strict").unwrap()).await;
    assert_fails(strict.watch(".", false).await, PermissionDenied, "inotify");
}

#[tokio::test]
async fn a_watch_follows_a_folder_that_is_renamed_and_forgets_one_that_leaves() {
    let sandbox = sandbox().await;
    sh(&sandbox, "mkdir -p top/a/deep top/b").await;
    let mut watch = sandbox.watch("top", true).await.unwrap();
    sh(&sandbox, "mv top/a top/c; mv top/b out").await;
    waiting(&mut watch).await.unwrap();
    sh(&sandbox, "mkdir top/c/deep/new out/unseen").await;
    assert_eq!(waiting(&mut watch).await.unwrap(), [("c/deep/new".into(), WatchEventKind::Created)]);
}

#[tokio::test]
async fn a_watch_that_falls_behind_says_so_and_holds_up_nothing() {
    let sandbox = sandbox().await;
    let mut watch = sandbox.watch(".", false).await.unwrap();
    let flood = "import os\nfor name in 'ab': open(name * 200, 'w')\nfor n in range(60000): os.utime('ab'[n % 2] * 200)";
    assert!(sandbox.exec(Command::new("python3").args(["-c", flood])).await.unwrap().success());
    let error = loop {
        if let Err(error) = watch.next().await {
            break error;
        }
    };
    assert_fails::<()>(Err(error), OverQuota, "some are lost");
}

#[tokio::test]
#[ignore = "it waits for more than 10 minutes"]
async fn release_tier_a_watch_outlasts_the_time_limit_of_a_file_call() {
    let sandbox = sandbox().await;
    let mut watch = sandbox.watch(".", false).await.unwrap();
    tokio::time::sleep(std::time::Duration::from_secs(610)).await;
    sandbox.make_dir("late").await.unwrap();
    assert_eq!(waiting(&mut watch).await.unwrap(), [("late".into(), WatchEventKind::Created)]);
}
