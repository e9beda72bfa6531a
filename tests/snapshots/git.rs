//! Repositories in manifests.

use stockade::Manifest;

use crate::*;

/// `work` has "one" (tagged `v1`) and "two" on `main`, and "three" on `side`. Some of it is packed.
pub fn repository(options: &str) -> TempDir {
    let folder = tempdir().unwrap();
    let script = r#"
        git init -q -b main $1 work; cd work
        commit() { echo $1 > file; git add file; git commit -qm $1; }
        commit one; git tag -am tagged v1; git gc -q
        commit two; git checkout -qb side; commit three; git checkout -q main"#;
    on_host(folder.path(), script, &[options]);
    folder
}

pub async fn assert_no_staging(sandbox: &Sandbox) {
    assert_eq!(sh(sandbox, "find /run/stockade /tmp ~ -name '*git*'").await, "");
}

/// The branch, the history and the checked-out file of a clean and sound clone.
async fn state(sandbox: &Sandbox, at: &str) -> String {
    let script = "git fsck --no-progress; git status -s; git rev-parse --abbrev-ref HEAD; git log --format=%s; cat file";
    sh(sandbox, &format!("cd {at}; {script}")).await.replace('\n', " ")
}

#[tokio::test]
async fn a_clone_has_history_and_takes_its_turn_in_the_manifest() {
    let (host, sandbox) = (repository(""), Rig::new().await.sandbox().await);
    let manifest =
        Manifest::new().folder("a/b").git(host.path().join("work"), "a/b").file("a/b/file", "mine");
    sandbox.seed(&manifest).await.unwrap();
    assert_eq!(state(&sandbox, "a/b").await, " M file main two one mine");
    sh(&sandbox, "cd a/b; git checkout -qf side").await;
    assert_eq!(state(&sandbox, "a/b").await, "side three two one three");

    let late = Manifest::new().file("c/first", "").git(host.path().join("work"), "c");
    assert_fails(sandbox.seed(&late).await, InvalidRequest, "not an empty directory");
    assert_no_staging(&sandbox).await;
}

#[tokio::test]
async fn a_revision_is_a_branch_a_tag_or_any_commit() {
    let (host, sandbox) = (repository(""), Rig::new().await.sandbox().await);
    let work = host.path().join("work");
    let tip = on_host(&work, "git rev-parse --short main", &[]);
    let loose = on_host(&work, "git commit-tree -m loose -p v1^{} side^{tree}", &[]);
    let cases = [
        ("side", "side three two one three"),
        ("v1", "HEAD one one"),
        (&tip, "HEAD two one two"),
        (&loose, "HEAD loose one three"),
    ];
    for (revision, expected) in cases {
        sandbox.seed(&Manifest::new().git_revision(&work, revision, revision)).await.unwrap();
        assert_eq!(state(&sandbox, revision).await, expected);
    }
    for absent in ["absent", "^main", "main..side", "main:file", "HEAD@{9}"] {
        assert_fails(sandbox.seed(&Manifest::new().git_revision(&work, "x", absent)).await, NotFound, absent);
    }
    assert_no_staging(&sandbox).await;
}

#[tokio::test]
async fn every_layout_of_a_local_repository_clones() {
    let (host, sha256, rig) = (repository(""), repository("--object-format=sha256"), Rig::new().await);
    let script = r#"
        git clone -q --bare work "bare one.git"; git clone -q --depth 1 "file://$PWD/work" shallow
        git -C work worktree add -q ../linked side; git init -q empty"#;
    on_host(host.path(), script, &[]);
    let top = host.path().display();
    let cases = [
        (format!("file://{top}/bare%20one.git"), "main two one two"),
        (format!("{top}/work/.git"), "main two one two"),
        (format!("{top}/shallow/"), "main two two"),
        (format!("{top}/linked"), "side three two one three"),
        (format!("{}/work", sha256.path().display()), "main two one two"),
    ];
    for (repository, expected) in cases {
        let sandbox = rig.sandbox().await;
        sandbox.seed(&Manifest::new().git(repository, ".")).await.unwrap();
        assert_eq!(state(&sandbox, ".").await, expected);
    }
    let sandbox = rig.sandbox().await;
    sandbox.seed(&Manifest::new().git(format!("{top}/empty"), ".")).await.unwrap();
    assert_eq!(sh(&sandbox, "git status -s; ls -A").await, ".git");
}

#[tokio::test]
async fn bad_input_is_refused_before_anything_is_written() {
    let (host, sandbox) = (repository(""), Rig::new().await.sandbox().await);
    let (work, first) = (host.path().join("work"), || Manifest::new().file("first", ""));
    for remote in
        ["https://user:password@git.invalid/a.git", "git@git.invalid:a", "ext::true", "file://git.invalid/a"]
    {
        let error = sandbox.seed(&first().git(remote, "a")).await.unwrap_err();
        assert!(!error.to_string().contains("password"));
        assert_fails(Err::<(), _>(error), InvalidRequest, "remote repository");
    }
    for revision in ["--upload-pack=touch /workspace/ran", "-q", "", "a\nb", "a\0"] {
        assert_fails(
            sandbox.seed(&first().git_revision(&work, "a", revision)).await,
            InvalidRequest,
            "revision",
        );
    }
    assert_fails(sandbox.seed(&first().git(&work, "../a")).await, InvalidRequest, "out of the workspace");
    assert_fails(
        sandbox.seed(&Manifest::new().git(host.path(), "a")).await,
        InvalidRequest,
        "not a git repository",
    );
    assert_fails(sandbox.seed(&Manifest::new().git(work.join("absent"), "a")).await, NotFound, "not found");
    assert_eq!(sh(&sandbox, "ls -A").await, "");
}

#[tokio::test]
async fn a_clone_that_does_not_fit_or_is_dropped_leaves_no_staging() {
    let (host, rig) = (repository(""), Rig::new().await);
    let work = host.path().join("work");
    let manifest = Manifest::new().git(&work, "a");
    let small = rig.stockade.sandbox(&policy_with_4_mib()).await.unwrap();
    // First the checkout does not fit, then the clone, then the staging.
    for _ in 0..3 {
        on_host(&work, "head -c 1500K /dev/urandom > file; git commit -qam noise", &[]);
        assert_fails(small.seed(&manifest).await, TooLarge, "limits.disk");
        assert_no_staging(&small).await;
    }

    let sandbox = rig.sandbox().await;
    let watcher = sh(&sandbox, "until [ -e /run/stockade/git-* ]; do :; done");
    tokio::pin!(watcher);
    for attempt in 0.. {
        let manifest = Manifest::new().git(&work, attempt.to_string());
        tokio::select! {
            _ = &mut watcher => break,
            seeded = sandbox.seed(&manifest) => seeded.unwrap(),
        }
    }
    sh(&sandbox, "while [ -e /run/stockade/git-* ]; do sleep 0.01; done").await;
}
