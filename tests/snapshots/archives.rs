//! Folders into and out of a sandbox as tar archives.

use stockade::ErrorCode::{IsAFolder, NotAFolder};
use tar::EntryType::{Char, Directory, Link, Regular, Symlink};
use tokio::task::JoinSet;

use crate::crafted::{END, compressed, file, header, member};
use crate::*;

async fn download(sandbox: &Sandbox, path: &str) -> Result<Vec<u8>> {
    let (mut reader, mut archive) = (sandbox.read_archive(path).await?, Vec::new());
    while let Some(chunk) = reader.next_chunk().await? {
        archive.extend(chunk);
    }
    assert_eq!(reader.next_chunk().await?, None);
    Ok(archive)
}

async fn upload(sandbox: &Sandbox, path: &str, archive: &[u8]) -> Result<()> {
    let mut writer = sandbox.write_archive(path).await?;
    writer.write(archive).await?;
    writer.finish().await
}

fn archive(members: &[Vec<u8>]) -> Vec<u8> {
    [&members.concat()[..], &END].concat()
}

#[tokio::test]
async fn an_odd_tree_goes_out_and_comes_in_again() {
    let rig = Rig::new().await;
    let (source, target) = (rig.sandbox().await, rig.sandbox().await);
    python(&source, ODD_TREE).await;
    assert_fails(download(&source, ".").await, PermissionDenied, "cannot read");
    sh(&source, "chmod -R u+rX .").await;
    let archive = download(&source, ".").await.unwrap();
    upload(&target, "/tmp/new/folder", &archive).await.unwrap();
    let copied = python(&target, &format!("import os; os.chdir('/tmp/new/folder')\n{DESCRIBE}")).await;
    assert_same(&copied, &python(&source, DESCRIBE).await);
    assert!(download(&target, "/tmp/new/folder").await.unwrap() == archive);
}

#[tokio::test]
async fn archives_of_gnu_tar_python_and_git_are_unpacked_and_python_reads_ours() {
    const MAKE: &str = r#"
        mkdir tree; cd tree; long=$(printf 'é%.0s' {1..100})
        mkdir -p "a/$long"; echo text > "a/$long/$long"; ln -s "a/$long/$long" link; echo 'echo ran' > run; chmod +x run
        tar --format=gnu -cf ../gnu .; tar --format=posix -cf ../posix .; find . ! -type d | tar -cf ../bare -T -
        python3 -c 'import tarfile; t = tarfile.open("../python", "w"); t.add("."); t.close()'
        git init -q; git add .; git commit -qm first; git archive -o ../git HEAD"#;
    let (sandbox, host) = (Rig::new().await.sandbox().await, tempdir().unwrap());
    on_host(host.path(), MAKE, &[]);
    for name in ["gnu", "posix", "bare", "python", "git"] {
        upload(&sandbox, name, &fs::read(host.path().join(name)).unwrap()).await.unwrap();
        assert_eq!(
            sh(&sandbox, &format!("cd {name}; ls -A; cat link; ./run")).await,
            "a\nlink\nrun\ntext\nran"
        );
    }
    fs::write(host.path().join("ours"), download(&sandbox, "gnu").await.unwrap()).unwrap();
    on_host(host.path(), "python3 -m tarfile -e ours back; diff -r --no-dereference -x .git tree back", &[]);
}

#[tokio::test]
async fn an_archive_replaces_files_and_links_and_keeps_the_rest() {
    let sandbox = Rig::new().await.sandbox().await;
    sh(&sandbox, "mkdir -m 750 folder; echo old | tee old other folder/kept; ln old twin; ln -s other link")
        .await;
    let members =
        [member(Directory, "folder", ""), file("old"), file("link"), header(Link, "link", "link", 0)];
    upload(&sandbox, ".", &archive(&members)).await.unwrap();
    assert_fails(upload(&sandbox, ".", &archive(&[file("folder")])).await, IsAFolder, "folder");
    let look = "ls -A | xargs; stat -c %a folder old; cat twin other folder/kept old link";
    assert_eq!(
        sh(&sandbox, look).await,
        "folder link old other twin\n750\n755\nold\nold\nold\nchangedchanged"
    );
}

#[tokio::test]
async fn an_archive_that_is_bad_or_dropped_changes_nothing() {
    let sandbox = Rig::new().await.stockade.sandbox(&policy_with_4_mib()).await.unwrap();
    let after_a_file = |bad| archive(&[file("first"), bad]);
    for (archive, code, says) in [
        (Vec::new(), InvalidRequest, "ends too early"),
        (file("no end"), InvalidRequest, "ends too early"),
        (compressed(&archive(&[file("first")])), InvalidRequest, "uncompressed"),
        (after_a_file(file("../out")), InvalidRequest, "not allowed"),
        (after_a_file(file("/tmp/out")), InvalidRequest, "not allowed"),
        (after_a_file(header(Link, "hard", "../out", 0)), InvalidRequest, "not allowed"),
        (after_a_file(member(Char, "device", "")), InvalidRequest, "a device"),
        (after_a_file(header(Regular, "short", "", 9999)), InvalidRequest, "middle of a file"),
        (after_a_file(member(Regular, "large", &"x".repeat(5 << 20))), TooLarge, "limits.disk"),
    ] {
        assert_fails(upload(&sandbox, "new", &archive).await, code, says);
    }
    let mut dropped = sandbox.write_archive("new").await.unwrap();
    dropped.write(archive(&[file("first")])).await.unwrap();
    drop(dropped);
    assert_eq!(sh(&sandbox, "find . /tmp -mindepth 1; touch file").await, "");

    assert_fails(sandbox.write_archive("file").await, NotAFolder, "file");
    assert_fails(sandbox.read_archive("file").await, NotAFolder, "file");
    assert_fails(sandbox.read_archive("missing").await, NotFound, "not found");
    assert_fails(sandbox.read_archive("/proc/self").await, PermissionDenied, "/proc");
    assert_fails(sandbox.write_archive("/usr/new").await, PermissionDenied, "/usr/new");
    // The disk need not hold an archive and its files at once.
    upload(&sandbox, "new", &archive(&[member(Regular, "large", &"x".repeat(3 << 20))])).await.unwrap();
}

#[tokio::test]
async fn an_archive_follows_no_link_and_enters_no_mount() {
    let (rig, canary) = (Rig::new().await, Canary::new());
    let sandbox = rig.stockade.sandbox(&policy().write_at(canary.path(), "/workspace/mount")).await.unwrap();
    sh(&sandbox, "ln -s mount planted").await;
    for (members, code, says) in [
        (vec![file("planted/new")], PermissionDenied, "a link is in the way"),
        (
            vec![header(Symlink, "link", "mount", 0), file("link/new")],
            PermissionDenied,
            "a link is in the way",
        ),
        (vec![member(Directory, "planted", "")], PermissionDenied, "a link is in the way"),
        (vec![header(Link, "hard", "mount/secret", 0)], InvalidRequest, "mount in the way"),
        (vec![file("mount/secret")], InvalidRequest, "mount in the way"),
    ] {
        assert_fails(upload(&sandbox, ".", &archive(&members)).await, code, says);
        canary.assert_untouched();
    }
    let has_secret =
        async |path| String::from_utf8_lossy(&download(&sandbox, path).await.unwrap()).contains(Canary::TEXT);
    assert_eq!((has_secret(".").await, has_secret("mount").await), (false, true));
}

#[tokio::test]
async fn a_stalled_reader_holds_nothing_up_and_a_stream_that_is_cut_short_fails() {
    let sandbox = Rig::new().await.sandbox().await;
    for (cut, code, says) in [(Some(": > large"), InvalidRequest, "shrank"), (None, NotFound, "stopped")] {
        sh(&sandbox, "head -c 16M /dev/zero > large").await;
        let mut reader = sandbox.read_archive(".").await.unwrap();
        reader.next_chunk().await.unwrap();
        sandbox.write_file("meanwhile", "").await.unwrap();
        match cut {
            Some(script) => drop(sh(&sandbox, script).await),
            None => sandbox.stop().await,
        }
        while let Ok(chunk) = reader.next_chunk().await {
            assert!(chunk.is_some());
        }
        assert_fails(reader.next_chunk().await, code, says);
    }
}

#[tokio::test]
async fn many_archives_move_at_once() {
    let sandbox = Rig::new().await.sandbox().await;
    let moves = JoinSet::from_iter((0..24).map(|n| {
        let (sandbox, text) = (sandbox.clone(), format!("<{n}>").repeat(50_000));
        async move {
            upload(&sandbox, &format!("in/{n}"), &archive(&[member(Regular, "a/file", &text)]))
                .await
                .unwrap();
            let out = download(&sandbox, &format!("in/{n}")).await.unwrap();
            upload(&sandbox, &format!("again/{n}"), &out).await.unwrap();
            assert!(sandbox.read_file(format!("again/{n}/a/file")).await.unwrap() == text.as_bytes());
        }
    }));
    moves.join_all().await;
}
