//! `open_file` and `create_file`.

use std::pin::pin;
use std::task::{Context, Waker};

use stockade::ErrorCode::*;
use stockade::FileReader;
use tempfile::tempdir;

use crate::*;

pub async fn upload(sandbox: &Sandbox, path: &str, content: &[u8]) -> stockade::Result<()> {
    let mut writer = sandbox.create_file(path).await?;
    writer.write(content).await?;
    writer.finish().await
}

pub async fn drain(reader: &mut FileReader) -> stockade::Result<Vec<u8>> {
    let mut content = Vec::new();
    while let Some(chunk) = reader.next_chunk().await? {
        content.extend(chunk);
    }
    Ok(content)
}

#[tokio::test]
async fn streams_of_every_length_come_back() {
    let sandbox = sandbox().await;
    for length in [3 * MIB + 1, 0, 1, 65_535, 65_536, 65_537] {
        let (content, mut writer) = (pattern(length), sandbox.create_file("new/data").await.unwrap());
        for part in [&content[..length / 3], &[], &content[length / 3..]] {
            writer.write(part).await.unwrap();
        }
        writer.finish().await.unwrap();
        let mut reader = sandbox.open_file("new/data").await.unwrap();
        assert_eq!(reader.size(), length as u64);
        assert!(drain(&mut reader).await.unwrap() == content, "{length} bytes");
    }
    assert_eq!(sh(&sandbox, "find . -type f -printf '%P %U %m'").await, "new/data 1000 644");
}

#[tokio::test]
async fn a_200_mib_file_goes_in_and_out_in_flat_memory() {
    if support::ran_in_own_process() {
        return;
    }
    let peak_kib = || -> usize {
        let peak = support::process::status(std::process::id(), "VmHWM").unwrap();
        peak.trim_end_matches(" kB").parse().unwrap()
    };
    let (sandbox, block) = (sandbox().await, pattern(MIB + 251));
    let before = peak_kib();
    let mut writer = sandbox.create_file("big").await.unwrap();
    for offset in (0..200 * MIB).step_by(MIB) {
        writer.write(&block[offset % 251..][..MIB]).await.unwrap();
    }
    writer.finish().await.unwrap();
    let (mut reader, mut offset) = (sandbox.open_file("big").await.unwrap(), 0);
    while let Some(chunk) = reader.next_chunk().await.unwrap() {
        assert!(chunk == block[offset % 251..][..chunk.len()], "at {offset}");
        offset += chunk.len();
    }
    assert_eq!(offset, 200 * MIB);
    let after = peak_kib();
    println!("peak memory: {before} KiB before, {after} KiB after");
    assert!(after < before + 8192, "{before} KiB grew to {after}");
}

#[tokio::test]
async fn a_replaced_file_keeps_its_mode_and_its_links() {
    let (out, sandbox) = (tempdir().unwrap(), sandbox().await);
    sh(&sandbox, "echo old > real; chmod 750 real; ln -s real soft; ln -s /tmp/new dangling").await;
    upload(&sandbox, "soft", b"one").await.unwrap();
    upload(&sandbox, "dangling", b"two").await.unwrap();
    assert_eq!(sh(&sandbox, "stat -c %a real; readlink soft; cat real /tmp/new").await, "750\nreal\nonetwo");
    assert!(sandbox.export(out.path()).await.unwrap().is_empty());
}

#[tokio::test]
async fn an_unfinished_file_leaves_no_trace() {
    let host = tempdir().unwrap();
    let sandbox = sandbox_with(Policy::default().write_at(host.path(), "/workspace")).await;
    upload(&sandbox, "old", b"kept").await.unwrap();
    let mut writers = Vec::new();
    for path in ["old", "new", "folder/new"].repeat(2) {
        let mut writer = sandbox.create_file(path).await.unwrap();
        writer.write(pattern(MIB)).await.unwrap();
        writers.push(writer);
    }
    writers.truncate(3);
    assert_eq!(sandbox.read_file("old").await.unwrap(), b"kept");
    sandbox.stop().await;
    for writer in writers {
        assert_fails(writer.finish().await, NotFound, "stopped");
    }
    assert_eq!(tree(host.path()), ["old"]);
    assert_eq!(std::fs::read(host.path().join("old")).unwrap(), b"kept");
}

#[tokio::test]
async fn a_stream_that_does_not_fit_changes_nothing() {
    let sandbox = sandbox_with_4_mib().await;
    sandbox.write_file("old", "kept").await.unwrap();
    let mut writer = sandbox.create_file("old").await.unwrap();
    assert_fails(writer.write(pattern(16 * MIB)).await, TooLarge, "--disk");
    assert_fails(writer.finish().await, TooLarge, "--disk");
    assert_eq!(sh(&sandbox, "ls -A; cat old").await, "old\nkept");
    upload(&sandbox, "new", &pattern(3 * MIB)).await.unwrap();
}

#[tokio::test]
async fn a_write_that_was_dropped_half_way_cannot_be_finished() {
    let sandbox = sandbox().await;
    let mut writer = sandbox.create_file("file").await.unwrap();
    let waker = &mut Context::from_waker(Waker::noop());
    assert!(pin!(writer.write(vec![0; 64 * MIB])).poll(waker).is_pending());
    assert_fails(writer.finish().await, InvalidRequest, "half way");
    assert_eq!(sh(&sandbox, "ls -A").await, "");
}

#[tokio::test]
async fn a_cut_stream_is_an_error() {
    let sandbox = sandbox().await;
    sh(&sandbox, "truncate -s 32M shrinks stays").await;
    let mut shrinks = sandbox.open_file("shrinks").await.unwrap();
    let mut stays = sandbox.open_file("stays").await.unwrap();
    sh(&sandbox, ": > shrinks").await;
    for _ in 0..2 {
        assert_fails(drain(&mut shrinks).await.map(drop), InvalidRequest, "shrank");
    }
    sandbox.stop().await;
    assert_fails(drain(&mut stays).await.map(drop), NotFound, "stopped");
}

#[tokio::test]
async fn failures_come_when_a_stream_is_opened() {
    let sandbox = sandbox().await;
    sh(&sandbox, "mkdir -m 555 fixed; touch locked; chmod 0 locked").await;
    assert_fails(sandbox.open_file("absent").await, NotFound, "not found");
    assert_fails(sandbox.create_file("fixed/new/file").await, PermissionDenied, "fixed");
    for (path, code) in [("fixed", IsAFolder), ("locked", PermissionDenied), ("locked/in", NotAFolder)] {
        assert_fails(sandbox.open_file(path).await, code, path);
        assert_fails(sandbox.create_file(path).await, code, path);
    }
}

#[tokio::test]
async fn the_calls_can_move_between_threads() {
    let sandbox = sandbox().await;
    let task = tokio::spawn(async move {
        sandbox.make_dir("a").await?;
        upload(&sandbox, "a/b", b"x").await?;
        let content = drain(&mut sandbox.open_file("a/b").await?).await?;
        let found = (content, sandbox.list_dir("a").await?.len(), sandbox.stat("a/b").await?.size);
        sandbox.remove_all("a").await.map(|()| found)
    });
    assert_eq!(task.await.unwrap().unwrap(), (b"x".to_vec(), 1, 1));
}
