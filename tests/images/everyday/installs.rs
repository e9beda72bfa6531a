//! `devbox` with an image: the image's own package managers, and indexes on loopback.

use stockade::{Manifest, Program};

use super::index::Index;
use super::*;
use crate::images;

#[tokio::test]
async fn pip_installs_into_the_images_own_python() {
    let wheels = std::fs::read_dir("/usr/share/python-wheels").into_iter().flatten().flatten();
    let Some(pip) = wheels.map(|wheel| wheel.path()).find(|path| path.to_string_lossy().contains("/pip-"))
    else {
        return support::skip("python3-venv is not installed");
    };
    let Some(debian) = images::debian("python") else { return };
    let (stockade, index) = (stockade().await, Index::new(true));
    let install = async |policy| {
        let sandbox = stockade.sandbox(&policy).await.unwrap();
        sandbox.seed(&Manifest::new().copy(&pip, "/tmp/pip.whl")).await.unwrap();
        sh(&sandbox, "python3 -m zipfile -e /tmp/pip.whl /usr/lib/python3/dist-packages").await;
        let out = sandbox
            .interpreter()
            .run("%pip install -q greeter\nimport greeter; greeter.main()")
            .await
            .unwrap();
        assert_eq!(out.stdout.text(), "hello\n", "{out:?}");
        assert_eq!(sh(&sandbox, "command -v greet").await, "/usr/local/bin/greet\n");
    };
    let [default, root] = both_modes(index.devbox().image(debian));
    tokio::join!(install(default), install(root));
}

#[tokio::test]
#[ignore = "it needs the image with every toolchain"]
async fn with_tools_pip_and_npm_install_commands() {
    let Some(tools) = images::debian("tools") else { return };
    let (stockade, index) = (stockade().await, Index::new(true));
    for policy in both_modes(index.devbox().image(tools)) {
        for install in ["pip install greeter", "npm install -g greeter"] {
            let sandbox = stockade.sandbox(&policy).await.unwrap();
            sh(&sandbox, install).await;
            assert_eq!(sh(&sandbox, "command -v greet; greet").await, "/usr/local/bin/greet\nhello\n");
        }
    }
}

#[tokio::test]
async fn a_tasks_own_packages_are_refused() {
    let Some(debian) = images::debian("python") else { return };
    let (index, program) = (Index::empty(false), Program::new("python", "").packages(["greeter"]));
    let error = stockade().await.run(&index.policy("").image(debian), program).await.unwrap_err();
    assert_has(&error.to_string(), &["build an image that has them"]);
}
