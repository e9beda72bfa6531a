//! `splice` and `sendfile` work, and a guest that sleeps in one holds up nobody else.

use stockade::{Background, Limits};

use crate::{MIB, assert_prints, policy, python, run, run_under, sh, support};

/// Defines `hold(pipe)`, which keeps that pipe locked until SIGUSR1.
const HOLD: &str = "import os, signal, socket, threading, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
ours, theirs = socket.socketpair()
def hold(pipe):
    thread = threading.Thread(target=os.splice, args=[ours.fileno(), pipe, 1])
    thread.start()
    while 'unix_stream' not in open(f'/proc/self/task/{thread.native_id}/wchan').read():
        time.sleep(0.01)
    open('held', 'w').close()
    signal.sigwait([signal.SIGUSR1])
    theirs.send(b'!')
    thread.join()
";

async fn until_held(sandbox: &stockade::Sandbox) {
    assert_prints(&sandbox.exec(sh("until [ -e held ]; do sleep 0.01; done")).await.unwrap(), "");
}

#[tokio::test]
async fn they_move_data_between_files_pipes_sockets_and_the_standard_streams() {
    let code = "import os, socket
open('a', 'w').write('file ')
ours, theirs = socket.socketpair()
os.sendfile(1, os.open('a', os.O_RDONLY), None, 5)
os.sendfile(theirs.fileno(), os.open('a', os.O_RDONLY), 0, 5)
os.splice(ours.fileno(), 1, 5)
while os.splice(0, 1, 1 << 20): pass";
    let policy = policy().limits(Limits::new().output(8 * MIB));
    let (stockade, input) = (support::stockade().await, "0123456789".repeat(300_000));
    let mut child = stockade.spawn(&policy, python(code)).await.unwrap();
    let stdin = child.stdin.take().unwrap();
    let (written, out) = tokio::join!(async { { stdin }.write(&input).await }, child.wait());
    written.unwrap();
    assert!(out.unwrap().stdout.text() == format!("file file {input}"));
}

#[tokio::test]
async fn far_more_than_the_allowance_can_be_sent() {
    let _alone = crate::uncharged::KERNEL_GROWTH.lock().await;
    let code = "import os
open('a', 'wb').write(bytes(1 << 20))
source, null = os.open('a', os.O_RDONLY), os.open('/dev/null', os.O_WRONLY)
print(sum(os.sendfile(null, source, 0, 1 << 30) for _ in range(1000)) >> 20)";
    let out = run(python(code)).await;
    assert_prints(&out, "1000\n");
    assert_eq!(out.denials, []);
}

/// Its own pipes stand in for a neighbour's: init cannot tell them from pages that the calls left.
#[tokio::test]
async fn a_copy_to_a_file_works_while_others_are_refused() {
    let _alone = crate::uncharged::KERNEL_GROWTH.lock().await;
    let code = "import errno, fcntl, os, shutil
open('a', 'wb').write(bytes(3 << 20))
shutil.copyfile('a', 'b')
for _ in range(40):
    _, pipe = os.pipe()
    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20), os.write(pipe, bytes(1 << 20))
source, null = os.open('a', os.O_RDONLY), os.open('/dev/null', os.O_WRONLY)
try:
    for _ in range(100): os.sendfile(null, source, 0, 1 << 20)
except OSError as error: print(errno.errorcode[error.errno])
print(os.sendfile(os.open('b', os.O_WRONLY | os.O_TRUNC), source, 0, 3 << 20) >> 20)";
    let out = run_under(&policy().limits(Limits::new().memory(72 * MIB)), python(code)).await;
    assert_prints(&out, "EINVAL\n3\n");
}

/// The runtime has one thread. If that waited for the lock, the guest would end by its timeout.
#[tokio::test]
async fn a_locked_output_holds_up_no_other_sandbox_and_loses_nothing() {
    let sandbox = support::stockade().await.sandbox(&policy()).await.unwrap();
    // The events are not taken yet, so the last bytes stay in the pipe.
    let code = format!("{HOLD}for digit in range(10): os.write(1, b'%d' % digit); time.sleep(0.05)\nhold(1)");
    let mut child = sandbox.spawn(python(code)).await.unwrap();
    until_held(&sandbox).await;
    let take = async { while child.next_event().await.is_some() {} };
    tokio::select! {
        biased;
        () = take => panic!("the guest ended"),
        other = run(sh("echo served")) => assert_prints(&other, "served\n"),
    }
    child.signal(libc::SIGUSR1).unwrap();
    assert_prints(&child.wait().await.unwrap(), "0123456789!");
}

#[tokio::test]
async fn a_locked_input_holds_up_no_other_sandbox() {
    let sandbox = support::stockade().await.sandbox(&policy()).await.unwrap();
    let code = format!(
        "{HOLD}pipe = os.open('/dev/stdin', os.O_WRONLY)\nhold(pipe)\nos.close(pipe)\nprint(input())"
    );
    let mut child = sandbox.spawn(python(code)).await.unwrap();
    until_held(&sandbox).await;
    child.stdin.take().unwrap().write("late\n").await.unwrap();
    assert_prints(&run(sh("echo served")).await, "served\n");
    child.signal(libc::SIGUSR1).unwrap();
    assert_prints(&child.wait().await.unwrap(), "!late\n");
}

#[tokio::test]
async fn a_lock_that_outlasts_its_command_holds_up_neither_the_result_nor_the_end() {
    let sandbox = support::stockade().await.sandbox(&policy().background(Background::Keep)).await.unwrap();
    let line = sh(r#"python3 -c "$CODE" & until [ -e held ]; do sleep 0.01; done; echo done >&2"#);
    let out = sandbox.exec(line.env("CODE", format!("{HOLD}hold(1)"))).await.unwrap();
    assert_eq!((out.exit_code, &*out.stderr.text()), (0, "done\n"));
    sandbox.stop().await;
    assert_prints(&run_under(&policy(), sh("echo served")).await, "served\n");
}
