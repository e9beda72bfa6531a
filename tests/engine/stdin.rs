//! Input that is given whole is a regular file.

use stockade::{Background, Limits};

use crate::{MIB, assert_prints, policy, python, run, run_under, sh, support};

pub const READS_TWICE: &str = "import os, sys
print(os.read(0, os.fstat(0).st_size), sys.stdin.seek(1), sys.stdin.read(), open('/dev/stdin').read(), sys.stdin.name)
print(sorted(os.listdir('/proc/self/fd')), 'STOCKADE_INPUT' in os.environ)";
const PRINTED: &str = "b'3 4' 1  4 3 4 <stdin>\n['0', '1', '2', '3'] False\n";

#[tokio::test]
async fn it_has_a_size_and_can_be_read_again() {
    assert_prints(&run(python(READS_TWICE).stdin("3 4")).await, PRINTED);
}

#[tokio::test]
async fn it_cannot_be_changed_and_is_not_the_guests_memory() {
    let line = sh("wc -c; cat /dev/stdin | wc -c; echo more >&0 || echo more >>/dev/stdin || echo sealed");
    let policy = policy().limits(Limits::new().memory(16 * MIB));
    let out = run_under(&policy, line.stdin(vec![b'x'; 64 << 20])).await;
    assert_prints(&out, "67108864\n67108864\nsealed\n");
}

#[tokio::test]
async fn a_process_that_outlives_the_command_keeps_none_of_it() {
    let sandbox = support::stockade().await.sandbox(&policy().background(Background::Keep)).await.unwrap();
    let keep = sh(
        "exec 5<&0; mkfifo ask size; stat -Lc %s /dev/fd/5; { cat ask; while [ -s /dev/fd/5 ]; do sleep 0.01; done; echo 0 >size; } &",
    );
    assert_prints(&sandbox.exec(keep.stdin("kept")).await.unwrap(), "4\n");
    assert_prints(&sandbox.exec(sh(": >ask; cat size")).await.unwrap(), "0\n");
}
