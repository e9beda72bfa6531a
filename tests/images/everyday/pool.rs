//! The pool, with images.

use stockade::{Pool, Program};

use super::*;

/// With a cache of its own, from which it removes images.
async fn pooled(cache: &tempfile::TempDir) -> Stockade {
    support::builder().image_cache(cache.path()).pool(Pool::new()).build().await.unwrap()
}

fn marked(mark: &str) -> Option<Image> {
    Some(Image::from_busybox()?.layer(Layer::new().file("mark", mark)))
}

#[tokio::test]
async fn a_prewarmed_python_is_the_images_own_and_stands_still_until_it_is_claimed() {
    // Its thread would count the time in the pool.
    const HOOK: &str = "import threading, time, traceback
was_prewarmed, ticks = 'ahead' in str(traceback.extract_stack()), []
def tick():
    while not time.sleep(0.002):
        ticks.append(time.monotonic())
threading.Thread(target=tick, daemon=True).start()";
    const CODE: &str = "import own, sitecustomize as hook, sys
print(own.NAME, hook.was_prewarmed, [tick for tick in hook.ticks if float(sys.argv[1]) < tick < float(sys.argv[2])])";
    let Some(image) = Image::from_debian("python") else { return };
    let layer = Layer::new().file("app/own.py", "NAME = 'own'").file("app/sitecustomize.py", HOOK);
    let layout = image.layer(layer).config("WorkingDir", "/app").build();
    let stockade = builder().pool(Pool::new()).build().await.unwrap();
    let now = || {
        let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
        format!("{}.{:09}", time.tv_sec, time.tv_nsec)
    };
    for policy in both_modes(of(&layout)) {
        stockade.prepare(&policy, Program::new("python", CODE)).await.unwrap();
        let since = now();
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        assert_eq!(
            run(&stockade, &policy, Program::new("python", CODE).args([since, now()])).await,
            "own True []\n"
        );
    }
}

#[tokio::test]
async fn no_sandbox_is_served_once_its_image_is_replaced_or_removed() {
    let (Some(old), Some(new)) = (marked("old"), marked("new")) else { return };
    let (layout, cache, read) = (old.build(), support::public_folder(), || Command::new("cat").arg("/mark"));
    let (stockade, policy) = (pooled(&cache).await, of(&layout));
    let served = async || (run(&stockade, &policy, read()).await, stockade.pool_stats().hits);
    stockade.prepare(&policy, read()).await.unwrap();
    assert_eq!(served().await, ("old".into(), 1));

    stockade.prepare(&policy, read()).await.unwrap();
    layout.tag("latest", new.write(&layout));
    stockade.images().pull(&policy).await.unwrap();
    assert_eq!(stockade.pool_stats().ready, 0);
    assert_eq!(served().await, ("new".into(), 1));

    stockade.prepare(&policy, read()).await.unwrap();
    stockade.images().remove(&layout.reference()).await.unwrap();
    assert_eq!(stockade.pool_stats().ready, 0);
    drop(layout);
    assert!(stockade.run(&policy, read()).await.is_err());
}

#[tokio::test]
async fn a_sandbox_serves_only_its_own_user_mode_and_tenant() {
    let Some(layout) = marked("").map(Image::build) else { return };
    let (cache, who) = (support::public_folder(), || Command::shell("id -un"));
    let (stockade, policy) = (pooled(&cache).await, of(&layout));
    stockade.prepare(&policy, who()).await.unwrap();
    assert_eq!(run(&stockade, &policy.clone().user("nobody"), who()).await, "nobody\n");
    assert_eq!(run(&stockade, &policy.clone().user("root"), who()).await, "root\n");
    assert_eq!(run(&stockade.tenant("other").unwrap(), &policy, who()).await, "sandbox\n");
    assert_eq!(stockade.pool_stats().hits, 0);
    assert_eq!((run(&stockade, &policy, who()).await, stockade.pool_stats().hits), ("sandbox\n".into(), 1));
    if support::is_root() {
        let root = policy.user("root");
        stockade.prepare(&root, who()).await.unwrap();
        assert_eq!(
            (run(&stockade, &root, who().user("nobody")).await, stockade.pool_stats().hits),
            ("nobody\n".into(), 2)
        );
    }
}
