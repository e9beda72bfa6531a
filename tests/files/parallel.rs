//! Many file calls at once, and calls beside open streams.

use std::pin::pin;
use std::task::{Context, Waker};

use stockade::ErrorCode::{InvalidRequest, OverQuota};
use tokio::task::JoinSet;

use crate::patches::{create, delete, edit};
use crate::streams::{drain, upload};
use crate::support::process::Sleeper;
use crate::*;

#[tokio::test]
async fn five_hundred_calls_wait_their_turn_beside_64_commands() {
    support::raise_open_file_limit();
    let sandbox = sandbox_with(Policy::default().limits(Limits::new().timeout(support::WAIT_TIMEOUT))).await;
    let (sleeper, mut commands, mut calls) = (Sleeper::new(), Vec::new(), JoinSet::new());
    for _ in 0..64 {
        commands.push(sandbox.spawn(Command::shell(format!("exec {sleeper}"))).await.unwrap());
    }
    for number in 0..500 {
        let (sandbox, name) = (sandbox.clone(), number.to_string());
        calls.spawn(async move {
            match number % 3 {
                0 => sandbox.write_file(&name, &name).await,
                1 => upload(&sandbox, &name, name.as_bytes()).await,
                _ => sandbox.stat(".").await.map(drop),
            }
        });
    }
    calls.join_all().await.into_iter().for_each(Result::unwrap);
    let entries = sandbox.list_dir(".").await.unwrap();
    assert_eq!(entries.iter().filter(|entry| entry.size == entry.name.len() as u64).count(), 334);
}

#[tokio::test]
async fn idle_streams_hold_up_no_other_call_and_one_too_many_is_refused() {
    support::raise_open_file_limit();
    let (sandbox, mut writers) = (sandbox().await, Vec::new());
    for number in 0..63 {
        writers.push(sandbox.create_file(number.to_string()).await.unwrap());
    }
    sandbox.write_file("other", "x").await.unwrap();
    assert_fails(sandbox.open_file("other").await, OverQuota, "63 streams");
    let (opened, finished) = tokio::join!(sandbox.open_file("other"), writers.pop().unwrap().finish());
    assert_eq!((opened.unwrap().size(), finished), (1, Ok(())));
}

#[tokio::test]
async fn a_call_that_is_not_polled_holds_up_no_other() {
    let sandbox = sandbox().await;
    let mut first = pin!(sandbox.write_file("first", pattern(4 * MIB)));
    assert!(first.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    tokio::time::timeout(support::WAIT_TIMEOUT, sandbox.write_file("second", "x")).await.unwrap().unwrap();
    first.await.unwrap();
}

#[tokio::test]
async fn a_download_keeps_its_bytes_while_the_file_is_rewritten() {
    let (sandbox, old) = (sandbox().await, pattern(2 * MIB));
    sandbox.write_file("file", &old).await.unwrap();
    sh(&sandbox, "chmod 750 file; ln -s file soft; cp file linked; ln linked hard").await;
    let mut readers = [sandbox.open_file("file").await.unwrap(), sandbox.open_file("hard").await.unwrap()];
    sandbox.write_file("soft", vec![b'x'; 2 * MIB]).await.unwrap();
    assert_fails(sandbox.write_file("linked", "new").await, InvalidRequest, "being streamed");
    for reader in &mut readers {
        assert!(drain(reader).await.unwrap() == old);
    }
    sandbox.write_file("linked", "new").await.unwrap();
    assert_eq!(sh(&sandbox, "stat -c %a file; tail -c 2 file; cat hard").await, "750\nxxnew");
}

#[tokio::test]
async fn an_upload_takes_effect_at_its_finish_whatever_became_of_its_place() {
    let sandbox = sandbox().await;
    sh(&sandbox, "mkdir removed pruned; touch removed/f pruned/old mode link; chmod 600 removed/f").await;
    let mut writers = Vec::new();
    for path in ["removed/f", "pruned/f", "mode", "link"] {
        writers.push(sandbox.create_file(path).await.unwrap());
    }
    sandbox.remove_all("removed").await.unwrap();
    sandbox.apply_patch(delete("pruned/old")).await.unwrap();
    sh(&sandbox, "chmod 700 mode; ln -sf target link").await;
    for writer in writers {
        writer.finish().await.unwrap();
    }
    let found = sh(&sandbox, "find . -type f -printf '%P %m,\\n' | sort | xargs").await;
    assert_eq!(found, "mode 700, pruned/f 644, removed/f 644, target 644,");
}

#[tokio::test]
async fn a_command_never_sees_half_a_patch() {
    let sandbox = sandbox_with(Policy::default().limits(Limits::new().timeout(support::WAIT_TIMEOUT))).await;
    sandbox.apply_patch(String::from_iter((0..100).map(|n| create(&n.to_string(), "0")))).await.unwrap();
    let watch = "touch /tmp/began; until [ -e /tmp/stop ]; do read a < 0; read b < 99; [ $a -le $b ]; done";
    let patch = async {
        sh(&sandbox, "until [ -e /tmp/began ]; do sleep 0.01; done").await;
        for round in 0..10 {
            let (old, new) = (round.to_string(), (round + 1).to_string());
            let patch = String::from_iter((0..100).map(|n| edit(&n.to_string(), &old, &new)));
            sandbox.apply_patch(patch).await.unwrap();
        }
        sandbox.write_file("/tmp/stop", "").await.unwrap();
    };
    tokio::join!(sh(&sandbox, watch), patch);
}
