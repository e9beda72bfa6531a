//! Ordinary things that other sandboxes have broken.

use stockade::{Limits, Program, Status};

use crate::support::process::Sleeper;
use crate::{assert_prints, policy, python, run, sh, support};

#[tokio::test]
async fn a_script_with_a_main_guard_uses_a_process_pool() {
    // With "spawn", each worker imports the script again from its file.
    let code = "
import multiprocessing, os, sys
def square(n): return n * n
if __name__ == '__main__':
    assert os.path.samefile(sys.argv[0], __file__)
    for method in 'fork', 'spawn':
        with multiprocessing.get_context(method).Pool(2) as pool:
            print(pool.map(square, range(4)))
";
    let out = run(Program::new("python", code)).await;
    assert_prints(&out, "[0, 1, 4, 9]\n[0, 1, 4, 9]\n");
    assert_eq!(out.denials, []);
}

#[tokio::test]
async fn shared_memory_is_writable_and_private() {
    let _on_host = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    let stockade = support::stockade().await;
    let first = stockade.sandbox(&policy()).await.unwrap();
    let name = format!("guest-of-{}", std::process::id());
    let out = first.exec(sh(format!("cd /dev/shm; touch {name}; ls -A"))).await.unwrap();
    assert_prints(&out, &format!("{name}\n"));
    assert!(!std::path::Path::new("/dev/shm").join(name).exists());
    assert_prints(&stockade.run(&policy(), sh("ls -A /dev/shm")).await.unwrap(), "");
}

#[tokio::test]
async fn the_guest_has_a_name_and_a_home() {
    assert_prints(&run(sh("whoami; id -u; echo ~")).await, "sandbox\n1000\n/home/sandbox\n");
    let code = "
import fcntl, os, pwd
print(pwd.getpwuid(os.getuid()).pw_dir)
os.makedirs(os.path.expanduser('~/.cache'), exist_ok=True)
with open(os.path.expanduser('~/.cache/lock'), 'w') as file:
    fcntl.flock(file, fcntl.LOCK_EX)
    fcntl.lockf(file, fcntl.LOCK_EX)
";
    assert_prints(&run(python(code)).await, "/home/sandbox\n");
}

#[tokio::test]
async fn streams_reopen_by_name() {
    // The last part is what a shell makes of <(...).
    let line = "echo x > /dev/stderr; cat /dev/stdin > /dev/stdout; echo y | cat /dev/fd/7 7<&0";
    let out = run(sh(line).stdin("in\n")).await;
    assert_prints(&out, "in\ny\n");
    assert_eq!(out.stderr.text(), "x\n");
}

#[tokio::test]
async fn files_move_and_link_between_folders() {
    // mv would hide a refused rename by copying.
    let code = "
import os
os.mkdir('a'); os.mkdir('b'); open('a/f', 'w').close()
os.rename('a/f', 'b/f'); os.link('b/f', 'a/g')
print(os.stat('a/g').st_nlink)
";
    assert_prints(&run(python(code)).await, "2\n");
}

#[tokio::test]
async fn nothing_limits_address_space_or_file_size() {
    assert_prints(&run(sh("ulimit -v; ulimit -f")).await, "unlimited\nunlimited\n");
}

#[tokio::test]
async fn asyncio_waits_for_a_thread() {
    let code = "
import asyncio, time
print(asyncio.run(asyncio.to_thread(lambda: time.sleep(1) or 'woken')))
";
    assert_prints(&run(python(code)).await, "woken\n");
}

#[tokio::test]
async fn a_server_and_a_client_talk_on_localhost() {
    let code = "
import socket
server = socket.create_server(('localhost', 0))
socket.create_connection(('localhost', server.getsockname()[1])).sendall(b'hello')
print(server.accept()[0].recv(5).decode())
";
    assert_prints(&run(python(code)).await, "hello\n");
}

#[tokio::test]
async fn threads_start_because_clone3_is_enosys() {
    let code = format!(
        "
import ctypes, errno, threading
ctypes.CDLL(None, use_errno=True).syscall({}, 0, 0)
threading.Thread(target=print, args=[errno.errorcode[ctypes.get_errno()]]).start()
",
        libc::SYS_clone3
    );
    let out = run(python(code)).await;
    assert_prints(&out, "ENOSYS\n");
    assert_eq!(out.denials, []);
}

#[tokio::test]
async fn a_background_process_neither_delays_nor_survives_its_command() {
    let sandbox = support::stockade().await.sandbox(&policy()).await.unwrap();
    let sleeper = Sleeper::new();
    let child = sandbox.spawn(sh(format!("{sleeper} & setsid {sleeper} & cat; echo hi"))).await.unwrap();
    sleeper.until_there_are(2).await;
    assert_prints(&child.wait().await.unwrap(), "hi\n");
    assert_eq!(sleeper.count(), 0);
}

#[test]
fn a_run_outlives_the_thread_that_started_it() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let handle = runtime.handle().clone();
    let starter = std::thread::spawn(move || {
        let start = async { support::stockade().await.sandbox(&policy()).await?.spawn(sh("cat")).await };
        (handle.block_on(start).unwrap(), std::fs::canonicalize("/proc/thread-self").unwrap())
    });
    let (child, thread) = starter.join().unwrap();
    support::wait_until("the thread is gone", || !thread.exists());
    runtime.block_on(async {
        child.stdin.as_ref().unwrap().write("still here").await.unwrap();
        assert_prints(&child.wait().await.unwrap(), "still here");
    });
}

#[tokio::test]
async fn what_python_printed_before_a_timeout_is_returned() {
    let sandbox = support::stockade().await.sandbox(&policy()).await.unwrap();
    let program = Program::new("python", "import time\nprint('a')\nopen('printed', 'w')\ntime.sleep(300)");
    // The timeout grows until the interpreter gets that far, however slow the machine.
    for milliseconds in [250, 1000, 4000, 16_000, 64_000] {
        let limits = Limits::new().timeout(std::time::Duration::from_millis(milliseconds));
        let out = sandbox.exec(program.clone().limits(limits)).await.unwrap();
        assert_eq!(out.status, Status::TimedOut);
        if sandbox.exec(sh("test -e printed")).await.unwrap().success() {
            return assert_eq!(out.stdout.text(), "a\n");
        }
    }
    panic!("Python never started");
}

#[tokio::test]
async fn posix_message_queues_work() {
    let code = "import ctypes, os
libc, text = ctypes.CDLL('librt.so.1'), ctypes.create_string_buffer(8192)
queue = libc.mq_open(b'/queue', os.O_CREAT | os.O_RDWR, 0o600, None)
libc.mq_send(queue, b'hi', 2, 0)
print(libc.mq_receive(queue, text, 8192, None), text.value, libc.mq_unlink(b'/queue'))";
    crate::assert_prints(&crate::run(crate::python(code)).await, "2 b'hi' 0\n");
}

#[tokio::test]
async fn a_missing_elf_loader_is_told_from_a_missing_interpreter() {
    let sandbox = crate::support::stockade().await.sandbox(&crate::policy()).await.unwrap();
    let build = "echo 'int main(void) {}' | cc -x c -o binary -Wl,--dynamic-linker=/lib/absent.so - &&
        echo '#!/absent' > script && chmod +x script";
    assert_prints(&sandbox.exec(sh(build)).await.unwrap(), "");
    for (program, cause) in [("./binary", "ELF loader"), ("./script", "#! line")] {
        let error = sandbox.exec(stockade::Command::new(program)).await.unwrap_err();
        assert!(
            error.code() == stockade::ErrorCode::NotExecutable && error.to_string().contains(cause),
            "{error}"
        );
    }
}
