//! Cells that turn on the interpreter itself.

use std::time::Duration;

use stockade::{Cell, CellStatus, Limits};

use crate::support::process::Sleeper;
use crate::support::until;
use crate::{assert_lost, ok, policy, start, start_under, value};

/// Defines `forge`, which answers for the running cell as the interpreter would.
const FORGER: &str = r"
import os, struct, sys, time
own = display.__self__
record = lambda tag, data=b'': tag + struct.pack('<I', len(data)) + data
def forge(body, length=None, number=None):
    number = number or int(sys._getframe(1).f_code.co_filename[6:-1])
    own.replies.write(struct.pack('<II', number, length or len(body)) + body)
    own.replies.flush()
";

#[tokio::test]
async fn a_forged_reply_is_bounded_or_ends_the_interpreter() {
    let (sandbox, python) = start_under(&policy(Limits::new())).await;
    let nonsense = [
        "forge(b'', length=(16 << 20) + 1)",
        "forge(b'', number=77)",
        "forge(record(b'D') * 101)",
        "forge(record(b'N', b'a') * 1001)",
        "forge(record(b'E') + record(b'F', b'a\\0001\\0b\\0c') * 101)",
        "forge(record(b'h'))",
        "for _ in range(102): forge(record(b'C'))\npass",
        "for _ in range(2): forge(record(b'C') + record(b'D') * 51)\npass",
        "for _ in range(2): forge(record(b'C') + record(b'D') + record(b'p', bytes(9 << 20)))\npass",
        "forge(record(b'C') + record(b'D')); forge(record(b'h'))",
        "forge(b'V\\xff\\xff\\xff\\xff')",
        "own.replies.close()",
    ];
    for code in nonsense {
        ok(&python, FORGER).await;
        let out = python.run(format!("{code}; time.sleep(100)")).await.unwrap();
        assert_lost(&python, &out, CellStatus::Died).await;
    }
    let python = sandbox.interpreter();
    ok(&python, FORGER).await;
    let names = "b'../a', b'/a', b'a/../../b', b'', b'a\\0', b'\\xff', b'a' * 5000, b'fine'";
    let out =
        ok(&python, &format!("forge(b''.join(record(b'N', n) for n in [{names}])); time.sleep(100)")).await;
    assert_eq!((out.files, out.truncated), (vec!["fine".to_owned()], true));
}

#[tokio::test]
async fn an_honest_reply_is_cut_to_fit() {
    let python = start(Limits::new()).await;
    let code = "class Big:\n    _repr_png_ = lambda self: bytes(5 << 20)\n\
                for n in range(150): display(Big() if n < 5 else n)\nfor n in range(1100): open(str(n), 'w')\n1 / 0";
    let out = python.run(code).await.unwrap();
    assert_eq!((out.displays.len(), out.files.len(), out.truncated), (100, 1000, true));
    assert_eq!(out.displays.iter().filter(|shown| shown.png.is_some()).count(), 2);
    assert_eq!(out.error.unwrap().name, "ZeroDivisionError");

    let code = "class Nul:\n    _repr_html_ = lambda self: '\\0' * (1 << 20)\ndisplay(*[Nul()] * 10)\n1 / 0";
    let out = python.run(code).await.unwrap();
    assert!(
        out.truncated
            && out.status == CellStatus::Error
            && serde_json::to_vec(&out).unwrap().len() < 16 << 20
    );
}

#[tokio::test]
async fn a_cell_that_answers_early_gets_no_more_than_a_timeouts_worth_of_cpu() {
    let python = start(Limits::new().timeout(Duration::from_secs(3))).await;
    let sleeper = Sleeper::new();
    ok(&python, &format!("{FORGER}os.system('{sleeper} &')")).await;
    until("it sleeps", || sleeper.count() == 1).await;
    ok(&python, "forge(b'')\nwhile time.process_time() < 200: pass").await;
    until("all of it is killed", || sleeper.count() == 0).await;
    assert!(python.run("1").await.unwrap().state_lost);
}

#[tokio::test]
async fn a_cell_is_killed_in_time_while_its_callers_runtime_is_blocked() {
    let python = start(Limits::new()).await;
    let sleeper = Sleeper::new();
    let cell = Cell::new(format!("import os; os.system(\"trap '' INT; {sleeper}\")"))
        .timeout(Duration::from_secs(1));
    let block = async {
        until("it sleeps", || sleeper.count() == 1).await;
        crate::support::wait_until("the launcher kills it", || sleeper.count() == 0);
    };
    let (out, ()) = tokio::join!(python.run(cell), block);
    assert_lost(&python, &out.unwrap(), CellStatus::TimedOut).await;
}

#[tokio::test]
async fn the_interpreter_has_one_more_pipe_and_its_children_do_not() {
    let python = start(Limits::new()).await;
    let kinds = "import os\nfds = [f'/proc/self/fd/{n}' for n in os.listdir('/proc/self/fd')]\n\
                 sorted(os.readlink(fd).split(':')[0] for fd in fds if os.path.lexists(fd))";
    assert_eq!(value(&python, kinds).await, "['/dev/null', 'pipe', 'pipe', 'pipe', 'pipe']");
    assert_eq!(ok(&python, "os.system('ls /proc/self/fd');").await.stdout.text(), "0\n1\n2\n3\n");
}
