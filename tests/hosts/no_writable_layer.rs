//! A plain user on Linux 6.1, where an overlay on a tmpfs mounts and then does not work.

use stockade::{ErrorCode, Policy};

use super::*;

#[tokio::test]
async fn a_writable_layer_is_refused_with_its_cause_and_a_read_only_root_works() {
    require_guest();
    let (cache, image) = (tempfile::tempdir().unwrap(), images::busybox().unwrap());
    let stockade = support::builder().image_cache(cache.path()).build().await.unwrap();
    let run = async |policy: Policy| {
        stockade
            .run(&policy.image(&image), stockade::Command::new("sh").args(["-c", "touch new /new; ls"]))
            .await
    };
    for allows_root in [false, true] {
        let error = run(Policy::default().allow_root(allows_root)).await.unwrap_err();
        assert_eq!(error.code(), ErrorCode::LayerUnavailable, "{error}");
        for words in ["tmpfs lacks the attributes", "Linux 6.6", "run as root", "image.read_only"] {
            assert!(error.to_string().contains(words), "{error} should say {words:?}");
        }
    }
    let out = run("image.read_only = true".parse().unwrap()).await.unwrap();
    assert_eq!(out.stdout.text(), "new\n");
    assert!(out.stderr.text().contains("/new: Read-only file system"), "{out:?}");
}
