//! What the other tests take for an image and a registry is one to skopeo too.

use std::process::Command;

use crate::images::registry::{Auth, PASSWORD, Registry, USER};
use crate::images::{self, Compression, Image, Layer};
use crate::support;

#[test]
fn skopeo_copies_a_built_image_from_each_kind_of_registry() {
    let Some(image) = Image::from_busybox().filter(|_| support::has_program("skopeo")) else { return };
    let layout = image.layer(Layer::new().file("a", "1").compressed(Compression::Zstd)).build();
    for auth in [Auth::Htpasswd, Auth::Token] {
        let Some(registry) =
            (if auth == Auth::Token { Registry::start(auth) } else { Registry::with_tls(auth) })
        else {
            return;
        };
        let (name, copy) = (registry.push(&layout.reference(), "private:1"), tempfile::tempdir().unwrap());
        let mut skopeo = Command::new("skopeo");
        skopeo.args(["copy", "--src-tls-verify=false", &format!("--src-creds={USER}:{PASSWORD}")]);
        let out = skopeo
            .args([format!("docker://{name}"), format!("dir:{}", copy.path().display())])
            .output()
            .unwrap();
        assert!(out.status.success(), "{out:?}");
        assert_eq!(
            images::digest_of(&std::fs::read(copy.path().join("manifest.json")).unwrap()),
            layout.digest()
        );
    }
}
