//! The allowance for memory that no cgroup counts is no cause to kill an honest program. The guard suite has the hogs.

use stockade::{Limit, Limits, Status};

use crate::{MIB, assert_prints, policy, python, run_under, sh, support};

/// The estimates are bounded by the growth of the whole host's kernel memory, which these tests cause on purpose.
pub static KERNEL_GROWTH: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

async fn prints_under_64_mib(code: &str, expected: &str) {
    let _alone = KERNEL_GROWTH.lock().await;
    let out = run_under(&policy().limits(Limits::new().memory(64 * MIB)), python(code)).await;
    assert_prints(&out, expected);
    assert_eq!((out.denials, out.limits_hit), (vec![], vec![]));
}

#[tokio::test]
async fn name_lookups_go_on_working_beside_traffic_and_a_growing_kernel() {
    // The empty files make the host's figures grow, so that they do not clear the guest.
    let code = "
import os, socket
ours, theirs = (server := socket.create_server(('127.0.0.1', 0))), socket.create_connection(server.getsockname())
ours, files = ours.accept()[0], []
for index in range(4000):
    assert socket.getaddrinfo('localhost', 80) and socket.if_nameindex() == [(1, 'lo')]
    theirs.sendall(bytes(20000))
    assert len(ours.recv(20000, socket.MSG_WAITALL)) == 20000
    for part in range(4):
        os.close(os.open(f'{index}.{part}', os.O_CREAT))
print('done')";
    prints_under_64_mib(code, "done\n").await;
}

#[tokio::test]
async fn a_thousand_connections_and_a_thousand_unused_sockets_are_no_hog() {
    let code = "
import socket, time
unused = [socket.socket() for _ in range(1000)]
server = socket.create_server(('127.0.0.1', 0), backlog=1000)
clients = [socket.create_connection(server.getsockname()) for _ in range(1000)]
time.sleep(0.2)
accepted = [server.accept()[0] for _ in clients]
for client in clients:
    client.send(b'ping', socket.MSG_MORE)
    client.send(b'!')
time.sleep(0.2)
print(sum(one.recv(5, socket.MSG_WAITALL) == b'ping!' for one in accepted))";
    prints_under_64_mib(code, "1000\n").await;
}

#[tokio::test]
async fn sqlite_works_under_a_stream_of_signals() {
    let code = "
import signal, sqlite3
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
for mode in ['delete', 'wal']:
    base = sqlite3.connect(mode, timeout=0, isolation_level=None)
    base.executescript(f'pragma journal_mode = {mode}; create table t(n)')
    for n in range(1000):
        base.execute('insert into t values (?)', [n])
    print(*base.execute('select count(*) from t').fetchone())
signal.setitimer(signal.ITIMER_REAL, 0)";
    prints_under_64_mib(code, "1000\n1000\n").await;
}

#[tokio::test]
async fn metered_calls_do_what_they_would_outside() {
    let code = "
import fcntl, os, select, socket, struct, threading, time
udp = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
udp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 150000)
assert udp.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) == 300000
one, other = (os.open('file', os.O_RDWR | os.O_CREAT) for _ in range(2))
lock = lambda fd, kind: fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack('hhqqi4x', kind, 0, 0, 1, 0))
for _ in range(4000):
    lock(one, fcntl.F_UNLCK), lock(one, fcntl.F_WRLCK)
try:
    lock(other, fcntl.F_WRLCK)
except BlockingIOError:
    print('held')
poll = select.poll()
for _ in range(100):
    threading.Thread(target=time.sleep, args=[60], daemon=True).start()
for _ in range(2000):
    poll.register(os.dup(one))
print(len(poll.poll()))
time.sleep(0.2)";
    prints_under_64_mib(code, "held\n2000\n").await;
}

#[tokio::test]
async fn a_hog_costs_its_sandbox_nothing_afterwards() {
    let _alone = KERNEL_GROWTH.lock().await;
    let policy = policy().limits(Limits::new().memory(32 * MIB));
    let sandbox = support::stockade().await.sandbox(&policy).await.unwrap();
    let hog = "
import socket, time
sockets = [socket.socket(socket.AF_INET, socket.SOCK_DGRAM) for _ in range(1000)]
for udp in sockets:
    udp.sendto(bytes(60000), socket.MSG_MORE, ('127.0.0.1', 9))
time.sleep(60)";
    let out = sandbox.exec(python(hog)).await.unwrap();
    assert_eq!((out.status, out.limits_hit), (Status::MemoryLimit, vec![Limit::Memory]));
    assert_prints(&sandbox.exec(sh("sleep 0.2; echo served")).await.unwrap(), "served\n");
}

#[cfg(feature = "cli")]
#[test]
fn running_out_of_memory_around_stockade_is_no_verdict_on_the_guest() {
    let Some(cgroup) = support::cgroup::Cgroup::new() else { return };
    let limit = (96 * MIB).to_string();
    let (folder, settings) = match cgroup.parent() {
        Some(parent) => (parent.to_owned(), [("memory.max", &*limit), ("memory.swap.max", "0")]),
        None => (
            cgroup.entrances().remove(0),
            [("memory.limit_in_bytes", &*limit), ("memory.memsw.limit_in_bytes", &limit)],
        ),
    };
    settings.iter().for_each(|(file, value)| std::fs::write(folder.join(file), value).unwrap());
    let args = ["--timeout=120", "--memory=512M", "--", "python3", "-c", "len(b'x' * (200 << 20))"];
    let (_, out) = support::caller::Caller::inside(&cgroup).json("exec", &args);
    assert_eq!((out["status"].as_str(), out["signal"].as_i64()), (Some("signaled"), Some(9)), "{out}");
    assert_eq!(out["limits_hit"], serde_json::json!([]));
}
