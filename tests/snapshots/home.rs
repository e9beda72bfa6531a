//! The home folder, and what is installed there, comes back with the workspace.

use crate::*;

const LIST: &str = "cd; find . -mindepth 1 | sort";

/// A project that needs no index to build, and whose editable wheel points at its sources.
const BACKEND: &str = r#"
import os, zipfile
def build_editable(folder, *_, **__):
    with zipfile.ZipFile(folder + "/own-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("own.pth", os.getcwd() + "/src\n")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: own\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": "[console_scripts]\nown = own:main\n",
            "RECORD": "",
        }.items():
            wheel.writestr("own-1.dist-info/" + name, text)
    return "own-1-py3-none-any.whl"
"#;

pub async fn describe_home(sandbox: &Sandbox) -> String {
    python(sandbox, &format!("import os; os.chdir(os.environ['HOME'])\n{DESCRIBE}")).await
}

pub async fn fill_home(sandbox: &Sandbox) {
    python(sandbox, &format!("import os; os.chdir(os.environ['HOME'])\n{ODD_TREE}")).await;
}

#[tokio::test]
async fn an_odd_home_folder_survives_and_tar_unpacks_it_only_when_asked() {
    let rig = Rig::new().await;
    let sandbox = rig.sandbox().await;
    fill_home(&sandbox).await;
    // More than a pipe holds, since tar stops reading at the end of the workspace.
    sh(&sandbox, "touch own; head -c 2M /dev/urandom > ~/noise").await;
    let (id, before) = (rig.save(&sandbox).await, describe_home(&sandbox).await);
    assert_same(&describe_home(&rig.resume(&id).await.unwrap()).await, &before);

    if support::has_program("zstd") {
        let script = r#"
            trap 'chmod -R u+rwx "$top"' EXIT; top=$PWD
            tar --zstd -xf "$1"; test "$(ls -A)" = own
            tar --zstd --delay-directory-restore --warning=no-timestamp -xipf "$1" home/sandbox 2>&1
            cd home/sandbox; python3 -c "$2""#;
        let archive = rig.snapshots.path(&id).unwrap();
        assert_same(
            &on_host(tempdir().unwrap().path(), script, &[archive.to_str().unwrap(), DESCRIBE]),
            &before,
        );
    }
}

#[tokio::test]
async fn an_editable_install_works_after_a_resume_and_in_a_fork() {
    let rig = Rig::new().await;
    let sandbox = rig.sandbox().await;
    let build = "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']\n";
    sandbox.write_file("pyproject.toml", build).await.unwrap();
    sandbox.write_file("backend.py", BACKEND).await.unwrap();
    sandbox.write_file("src/own.py", "def main(): print('first')").await.unwrap();
    let install = "python3 -m venv --without-pip ~/venv; python3 -m pip --python ~/venv/bin/python install -q --no-index -e .";
    sh(&sandbox, install).await;
    for copy in [rig.resume(&rig.save(&sandbox).await).await.unwrap(), sandbox.fork().await.unwrap()] {
        let said = sh(&copy, "~/venv/bin/own; sed -i s/first/edited/ src/own.py; ~/venv/bin/own").await;
        assert_eq!(said, "first\nedited");
    }
}

#[tokio::test]
async fn only_download_caches_are_left_out() {
    let rig = Rig::new().await;
    let sandbox = rig.sandbox().await;
    let fill = "mkdir -p .cache/pip; cd; mkdir -p .cache/{pip,uv,pypoetry} .npm/_cacache; \
                echo linked > .cache/uv/file; ln .cache/uv/file installed";
    sh(&sandbox, fill).await;
    let resumed = rig.resume(&rig.save(&sandbox).await).await.unwrap();
    assert_eq!(sh(&resumed, LIST).await, "./.cache\n./.cache/pypoetry\n./.npm\n./installed");
    assert_eq!(sh(&resumed, "ls .cache; cat ~/installed").await, "pip\nlinked");
}

#[tokio::test]
async fn a_mount_in_the_home_folder_is_never_saved_or_written_and_hides_what_was() {
    let (rig, canary) = (Rig::new().await, Canary::new());
    let mounted = |at: &str| policy().write_at(canary.path(), at);
    let (inner, whole) = (mounted("/home/sandbox/tools/host"), mounted("/home/sandbox"));
    let resume = async |policy, id: String| rig.snapshots.resume(&rig.stockade, policy, &id).await.unwrap();

    for (fill, own) in [
        ("mkdir -p tools/host; touch tools/own; echo changed > tools/host/secret", "\n./tools/own"),
        ("mkdir tools; ln -s /tmp tools/host", ""),
        ("ln -s /tmp tools", ""),
    ] {
        let plain = rig.sandbox().await;
        sh(&plain, &format!("touch work; cd; touch kept; {fill}")).await;
        let resumed = resume(&inner, rig.save(&plain).await).await;
        assert_eq!(
            sh(&resumed, LIST).await,
            format!("./kept\n./tools\n./tools/host\n./tools/host/secret{own}")
        );
        let unmounted = rig.resume(&rig.save(&resumed).await).await.unwrap();
        assert_eq!(sh(&unmounted, LIST).await, format!("./kept\n./tools{own}"));

        let resumed = resume(&whole, rig.save(&plain).await).await;
        let unmounted = rig.resume(&rig.save(&resumed).await).await.unwrap();
        assert_eq!(sh(&unmounted, &format!("ls; {LIST}")).await, "work");
        canary.assert_untouched();
    }
}

#[tokio::test]
async fn the_workspace_and_the_home_folder_share_the_disk() {
    let (rig, folder) = (Rig::new().await, tempdir().unwrap());
    let sandbox = rig.stockade.sandbox(&policy_with_4_mib()).await.unwrap();
    sh(&sandbox, "head -c 2000K /dev/urandom | tee half > ~/half").await;
    let resumed = rig.snapshots.resume(&rig.stockade, &policy_with_4_mib(), &rig.save(&sandbox).await).await;
    sh(&resumed.unwrap(), "cmp half ~/half").await;

    fs::write(folder.path().join("large"), vec![1; 3 << 20]).unwrap();
    let sandbox = rig.stockade.sandbox(&policy_with_4_mib().read_at(&folder, "/workspace")).await.unwrap();
    sh(&sandbox, "cp large ~").await;
    assert_fails(rig.snapshots.save(&sandbox).await, TooLarge, "limits.disk");
}

#[tokio::test]
async fn what_a_new_sandbox_starts_with_gives_way_to_the_snapshot() {
    let (rig, writable) = (Rig::new().await, policy().writable_installs(true));
    let resume = async |id: String| rig.snapshots.resume(&rig.stockade, &writable, &id).await.unwrap();
    let sandbox = rig.stockade.sandbox(&writable).await.unwrap();
    let first_names = sh(&sandbox, LIST).await;
    assert!(first_names.contains(".venv/bin/python3"), "{first_names}");
    sh(&sandbox, "cd; rm -r .local .venv/lib64; mkdir .venv/lib64; echo changed > .venv/bin/pip").await;
    let before = describe_home(&sandbox).await;
    for copy in [resume(rig.save(&sandbox).await).await, sandbox.fork().await.unwrap()] {
        assert_same(&describe_home(&copy).await, &before);
    }

    // These never had a venv, so they get the new sandbox's.
    let old = rig.resume_bytes(&writable, include_bytes!("version-1.tar.zst")).await.unwrap();
    assert_eq!(sh(&old, LIST).await, first_names);
    let plain = rig.sandbox().await;
    sh(&plain, "cd; echo own > .local; mkdir -p .venv/lib64").await;
    let look = "cd; cat .local; stat -c %F .venv/lib64; python3 -c 'import sys; print(sys.prefix)'";
    assert_eq!(sh(&resume(rig.save(&plain).await).await, look).await, "own\ndirectory\n/home/sandbox/.venv");
}
