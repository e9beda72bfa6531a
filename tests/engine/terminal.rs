//! Commands with a terminal of their own.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use stockade::{Child, Command, Status};

use crate::support::conversation::{expect, tell};
use crate::{assert_prints, policy, run, sh, support};

async fn spawn(command: Command) -> Child {
    support::stockade().await.sandbox(&policy()).await.unwrap().spawn(command.terminal(24, 80)).await.unwrap()
}

#[tokio::test]
async fn all_three_streams_are_one_private_controlling_terminal() {
    let out =
        run(sh("tty; stty size; test -t 1 && echo out; echo err >&2; echo own > /dev/tty").terminal(30, 100))
            .await;
    assert_prints(&out, "/dev/pts/0\r\n30 100\r\nout\r\nerr\r\nown\r\n");
    assert_eq!(out.stderr.written(), 0);
}

#[tokio::test]
async fn a_resize_reaches_the_program() {
    let mut child = spawn(sh("trap 'stty size; exit' WINCH; echo ready; while :; do sleep 0.05; done")).await;
    expect(&mut child, "ready").await;
    child.resize(50, 132);
    assert_prints(&child.wait().await.unwrap(), "ready\r\n50 132\r\n");
}

#[tokio::test(flavor = "multi_thread")]
async fn each_of_many_resizes_reaches_the_program() {
    let mut child = spawn(sh("while read line; do stty size; done")).await;
    for rows in 1..40 {
        child.resize(rows, 99);
        tell(&child, "\n").await;
        expect(&mut child, &format!("\n{rows} 99")).await;
    }
}

/// Polls a future as soon as it is woken, and so inside the turn of the task that woke it. Another
/// thread can run at that moment too, but seldom does.
struct Inline(Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>);

impl Wake for Inline {
    fn wake(self: Arc<Self>) {
        // The supervisor stands still, and the guest answers the input that it has.
        std::thread::sleep(Duration::from_millis(30));
        let waker = Waker::from(self.clone());
        self.0
            .lock()
            .unwrap()
            .take_if(|future| future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready());
    }
}

/// Types ten lines, each after `burst` resizes that add a row each.
async fn assert_no_line_overtakes(burst: u16) {
    let mut child =
        spawn(sh("stty -echo; echo ready; for i in $(seq 10); do read line; stty size; done")).await;
    expect(&mut child, "ready").await;
    let (done, typed) = tokio::sync::oneshot::channel();
    let typist = async move {
        for line in 0..10 {
            (1..=burst).for_each(|step| child.resize(100 + line * burst + step, 80));
            tell(&child, "\n").await;
        }
        done.send(child).unwrap();
    };
    Arc::new(Inline(Mutex::new(Some(Box::pin(typist))))).wake();
    let out = typed.await.unwrap().wait().await.unwrap();
    let text = out.stdout.text();
    let rows = Vec::from_iter(text.lines().filter_map(|line| line.strip_suffix(" 80")?.parse::<u16>().ok()));
    assert!(
        rows.len() == 10 && rows.iter().zip(1..).all(|(rows, line)| *rows >= 100 + line * burst),
        "{rows:?}"
    );
}

#[tokio::test]
async fn input_cannot_overtake_a_resize() {
    assert_no_line_overtakes(1).await;
}

/// More than the runtime lets a task receive in one turn.
#[tokio::test]
async fn input_cannot_overtake_a_burst_of_resizes() {
    assert_no_line_overtakes(500).await;
}

#[tokio::test]
async fn a_resize_while_compiling_reaches_the_program() {
    let code = "#include <stdlib.h>\nint main(void) { return system(\"read line; stty size\"); }";
    let sandbox = crate::support::stockade().await.sandbox(&crate::policy()).await.unwrap();
    let child = sandbox.spawn(stockade::Program::new("c", code).terminal(24, 80)).await.unwrap();
    child.resize(50, 132);
    assert_prints(&child.wait().await.unwrap(), "50 132\r\n");
}

#[tokio::test]
async fn a_shell_has_job_control() {
    let mut child = spawn(Command::new("bash").arg("--norc").env("PS1", "prompt> ")).await;
    for (keys, answer) in [
        ("", "prompt> "),
        ("sh -c 'echo $((6 * 7)); exec sleep 300'\n", "42"),
        ("\x1a", "Stopped"),
        ("sh -c 'echo $((6 * 8)); exec sleep 300'\n", "48"),
        ("\x03", "prompt> "),
        ("echo status $?\n", "status 130"),
    ] {
        tell(&child, keys).await;
        expect(&mut child, answer).await;
    }
    child.cancel();
    assert_eq!(child.wait().await.unwrap().status, Status::Cancelled);
}

#[tokio::test]
async fn the_end_of_input_reaches_every_reader() {
    let out = run(sh("wc -c; cat; bash --norc; echo over").stdin("abc").terminal(24, 80)).await;
    let text = out.stdout.text();
    assert!(out.success() && text.contains("3\r\n") && text.ends_with("over\r\n"), "{out:#?}");
}

#[tokio::test]
async fn the_last_output_is_not_lost() {
    let out = run(Command::new("seq").arg("50000").terminal(24, 80)).await;
    assert_eq!(
        (out.stdout.text().lines().count(), out.stdout.text().lines().last()),
        (50_000, Some("50000"))
    );
}
