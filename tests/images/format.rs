//! A cache that an earlier release wrote still opens.

use std::process::Command;

use stockade::Policy;

use crate::support;

#[tokio::test]
async fn a_cache_of_version_1_is_read() {
    let (cache, owner) =
        (tempfile::tempdir().unwrap(), if support::is_root() { "1879179264" } else { "own" });
    // Git keeps neither owners nor private modes.
    let copy =
        r#"cp -r "$0" "$1" && chmod 700 "$1" && { [ "$2" = own ] || chown -R "$2:$2" "$1"/*/files/*; }"#;
    let mut shell = Command::new("sh");
    shell.args(["-c", copy, concat!(env!("CARGO_MANIFEST_DIR"), "/tests/images/cache-1")]);
    assert!(shell.arg(cache.path().join(format!("images-1-{owner}"))).arg(owner).status().unwrap().success());

    let stockade = support::builder().image_cache(&cache).build().await.unwrap();
    let [image] = &stockade.images().list().await.unwrap()[..] else { panic!("it has one image") };
    assert_eq!((&*image.name, image.size_bytes, image.built), ("registry.invalid/old:1", 20480, true));
    let sandbox = stockade.sandbox(&Policy::default().image(&image.name)).await.unwrap();
    assert_eq!(sandbox.read_file("kept").await.unwrap(), b"lower\n");
    assert_eq!(sandbox.read_file("/app/changed").await.unwrap(), b"upper\n");
    sandbox.write_file("kept", "the guest owns it").await.unwrap();
}
