//! Output and displays as they come.

use std::time::Duration;

use stockade::{Cell, CellEvent, CellStatus, Limits, RunningCell};

use crate::support::process::Sleeper;
use crate::support::until;
use crate::{assert_lost, ok, policy, start, start_under, value};

/// All of the events, with a mark at each display and wherever the stream changes.
pub async fn transcript(cell: &mut RunningCell) -> String {
    let (mut all, mut last) = (String::new(), "");
    while let Some(event) = cell.next_event().await {
        let (mark, text) = match &event {
            CellEvent::Stdout(chunk) => ("<out>", chunk.text()),
            CellEvent::Stderr(chunk) => ("<err>", chunk.text()),
            CellEvent::Display(shown) => ("<display>", shown.text.as_str().into()),
            _ => panic!("{event:?}"),
        };
        if std::mem::replace(&mut last, mark) != mark || mark == "<display>" {
            all += mark;
        }
        all += &text;
    }
    all
}

#[tokio::test]
async fn output_and_displays_come_while_the_cell_runs() {
    let (sandbox, python) = start_under(&policy(Limits::new())).await;
    let code = "import os, time\nprint('é', end='')\ndisplay(1)\nwhile not os.path.exists('go'): time.sleep(0.01)\n2";
    let mut cell = python.spawn(code).await.unwrap();
    assert!(matches!(cell.next_event().await, Some(CellEvent::Stdout(chunk)) if chunk.text() == "é"));
    assert!(matches!(cell.next_event().await, Some(CellEvent::Display(shown)) if shown.text == "1"));
    sandbox.write_file("go", "").await.unwrap();
    assert_eq!(cell.next_event().await, None);
    let out = cell.wait().await.unwrap();
    assert_eq!((&*out.stdout.text(), &*out.displays[0].text, &*out.value.unwrap().text), ("é", "1", "2"));
}

#[tokio::test(flavor = "multi_thread")]
async fn interpreters_in_one_sandbox_stream_at_once_and_each_in_its_own_order() {
    let (sandbox, _) = start_under(&policy(Limits::new())).await;
    let mut tasks = tokio::task::JoinSet::new();
    for own in 0..4 {
        let python = sandbox.interpreter();
        tasks.spawn(async move {
            // No cell gets past its first lines until all four run.
            let code = format!(
                "import os, sys, time\nopen('{own}', 'w')\nwhile len(os.listdir()) < 4: time.sleep(0.01)\n\
                 for n in range(40):\n  print({own}, n); print(n, file=sys.stderr); print('a'); display(n, {own})"
            );
            let mut cell = python.spawn(code).await.unwrap();
            let round = |n| format!("<out>{own} {n}\n<err>{n}\n<out>a\n<display>{n}<display>{own}");
            assert_eq!(transcript(&mut cell).await, String::from_iter((0..40).map(round)));
            assert_eq!(cell.wait().await.unwrap().displays.len(), 80);
        });
    }
    assert_eq!(tasks.join_all().await.len(), 4);
}

#[tokio::test]
async fn events_have_all_of_the_output_and_no_more_displays_than_the_result() {
    let python = start(Limits::new().output(4096)).await;
    let mut cell = python.spawn("print('a' * 3_000_000)\ndisplay(*range(150))\n1 / 0").await.unwrap();
    let all = transcript(&mut cell).await;
    assert!(all.starts_with(&format!("<out>{}\n<display>0", "a".repeat(3_000_000))) && all.ends_with(">99"));
    let out = cell.wait().await.unwrap();
    assert_eq!((out.status, out.truncated, out.displays.len()), (CellStatus::Error, true, 100));

    let code = "class Nul:\n    _repr_html_ = lambda self: '\\0' * (1 << 20)\ndisplay(*[Nul()] * 20)\n1 / 0";
    let out = python.spawn(code).await.unwrap().wait().await.unwrap();
    assert!(out.truncated && serde_json::to_vec(&out).unwrap().len() < 16 << 20);
    assert_eq!(out.error.unwrap().name, "ZeroDivisionError");
    assert!(python.spawn(Cell::new("1").timeout(Duration::MAX)).await.is_err());
}

#[tokio::test]
async fn a_cell_whose_events_are_not_taken_waits_and_keeps_its_state_at_the_timeout() {
    let python = start(Limits::new()).await;
    let flood = Cell::new("for n in range(100_000): print('a' * 999)").timeout(Duration::from_secs(1));
    let mut cell = python.spawn(flood).await.unwrap();
    assert_eq!(value(&python, "n < 1000").await, "True");
    let all = transcript(&mut cell).await;
    let out = cell.wait().await.unwrap();
    assert_eq!((out.status, out.state_lost), (CellStatus::TimedOut, false));
    assert_eq!((all.len() - "<out>".len()) as u64, out.stdout.written());
}

#[tokio::test]
async fn an_interrupt_in_the_middle_of_a_display_keeps_the_state() {
    let python = start(Limits::new()).await;
    ok(&python, "import time\nclass Big:\n    _repr_png_ = lambda self: bytes(1 << 20)").await;
    for milliseconds in 1..12 {
        let cell =
            Cell::new("display(*[Big()] * 10); time.sleep(99)").timeout(Duration::from_millis(milliseconds));
        let out = python.spawn(cell).await.unwrap().wait().await.unwrap();
        assert_eq!((out.status, out.state_lost), (CellStatus::TimedOut, false));
    }
}

#[tokio::test]
async fn dropping_a_running_cell_interrupts_it_and_a_crash_keeps_what_came_before() {
    let python = start(Limits::new()).await;
    let sleeper = Sleeper::new();
    let cell = python.spawn(format!("import os; os.system('{sleeper}')")).await.unwrap();
    until("it sleeps", || sleeper.count() == 1).await;
    drop(cell);
    assert_eq!((value(&python, "kept").await, sleeper.count()), ("42".into(), 0));

    let mut cell = python.spawn("display(1); print('last'); os._exit(3)").await.unwrap();
    assert_eq!(transcript(&mut cell).await, "<display>1<out>last\n");
    let out = cell.wait().await.unwrap();
    assert_eq!(out.displays.len(), 1);
    assert_lost(&python, &out, CellStatus::Died).await;
}
