//! Repositories that hold secrets, or that try to reach other files of the test's.

use stockade::Manifest;

use crate::git::{assert_no_staging, repository};
use crate::*;

#[tokio::test]
async fn configuration_hooks_and_uncommitted_work_stay_out_and_never_run() {
    let (host, canary, rig) = (repository(""), Canary::new(), Rig::new().await);
    let work = host.path().join("work");
    let script = r#"
        echo '* filter=trap' > .gitattributes; git add .; git commit -qm attributes
        echo password > file; git stash -q; echo password | tee untracked > .git/objects/info/note
        printf '#!/bin/sh\ntouch %s/ran /workspace/ran\n' "$1" > .git/hooks/post-checkout; chmod +x .git/hooks/*
        git remote add origin https://user:password@git.invalid/a.git
        for key in core.fsmonitor uploadpack.packObjectsHook filter.trap.smudge core.alternateRefsCommand; do
            git config $key "touch $1/ran /workspace/ran"
        done"#;
    on_host(&work, script, &[canary.path().to_str().unwrap()]);

    // A stand-in for git shows what is staged while the real one runs.
    let spy = support::public_folder();
    let line = r#"grep -rl password /run/stockade >> /tmp/seen; find /run/stockade >> /tmp/staged; PATH=${PATH#*:} exec git "$@""#;
    on_host(spy.path(), r#"printf '#!/bin/sh\n%s\n' "$1" > git; chmod 755 git"#, &[line]);
    let policy = policy().read_at(&spy, "/spy").env("PATH", "/spy:/usr/local/bin:/usr/bin:/bin");
    let sandbox = rig.stockade.sandbox(&policy).await.unwrap();
    sh(&sandbox, "git config --global filter.trap.smudge 'touch /workspace/ran'").await;
    sandbox.seed(&Manifest::new().git(&work, "a")).await.unwrap();

    let staged = sh(&sandbox, "cat /tmp/staged").await;
    assert!(staged.contains("/objects/pack/") && !staged.contains("hooks"), "{staged}");
    assert_eq!(sh(&sandbox, "ls; cat /tmp/seen; grep -rl password . || true").await, "a");
    let objects = sh(&sandbox, "git -C a cat-file --batch-all-objects --batch").await;
    assert!(objects.contains("three") && !objects.contains("password"));
    canary.assert_untouched();
}

#[tokio::test]
async fn a_repository_cannot_point_at_other_host_files() {
    let (other, sandbox) = (repository(""), Rig::new().await.sandbox().await);
    on_host(other.path(), "git -C work worktree add -q ../linked side", &[]);
    let private = other.path().join("work/.git");
    let cases = [
        ("rm -rf .git; echo gitdir: $1 > .git", InvalidRequest, "does not lead to a repository"),
        (
            "rm -rf .git; echo gitdir: $1/worktrees/linked > .git",
            InvalidRequest,
            "does not lead to a repository",
        ),
        ("rm -rf .git; mkfifo .git", InvalidRequest, "does not lead to a repository"),
        ("rm -rf .git; ln -s $1 .git", PermissionDenied, "link"),
        ("echo $1/objects > .git/objects/info/alternates", InvalidRequest, "borrows objects"),
        ("rm -rf .git/objects; ln -s $1/objects .git/objects", PermissionDenied, "link"),
        ("ln -s $1/config .git/packed-refs", PermissionDenied, "link"),
        ("ln -s $1/config .git/refs/heads/leak", PermissionDenied, "link"),
        ("mkfifo .git/refs/heads/wait", InvalidRequest, "FIFO"),
        ("truncate -s 1G .git/objects/pack/pack-0.pack", TooLarge, "limits.disk"),
    ];
    for (plant, code, says) in cases {
        let host = tempdir().unwrap();
        on_host(host.path(), &format!("git init -q; {plant}"), &[private.to_str().unwrap()]);
        assert_fails(sandbox.seed(&Manifest::new().git(host.path(), "a")).await, code, says);
    }
    assert_eq!(sh(&sandbox, "ls -A").await, "");
    assert_no_staging(&sandbox).await;
}
