//! The proxy in each kind of sandbox, and what it leaves.

use std::io::Read;

use stockade::{Command, Pool, Program};

use crate::*;

const LISTENS: &str = "grep -c ' 0A ' /proc/net/tcp; env | grep -ci proxy";

#[tokio::test]
async fn an_empty_list_means_no_listener_and_no_variables() {
    let out = support::stockade().await.run(&Policy::default(), Command::shell(LISTENS)).await.unwrap();
    assert_eq!(out.stdout.text(), "0\n0\n");
}

#[tokio::test]
async fn a_guest_inherits_no_listener_and_keeps_its_own_loopback() {
    let (server, stockade) = (Server::http(""), support::stockade().await);
    let code = "import os, socket, subprocess\n\
                print(sorted(os.listdir('/proc/self/fd')))\n\
                own = socket.create_server(('127.0.0.1', 0))\n\
                subprocess.Popen(['curl', '-s', f'localhost:{own.getsockname()[1]}'])\n\
                print(own.accept()[0].recv(5))";
    let out = stockade.run(&server.policy(), Program::new("python", code)).await.unwrap();
    assert_says(&out, "['0', '1', '2', '3']\nb'GET /'\n");
}

#[tokio::test]
async fn a_pooled_sandbox_has_its_callers_list() {
    let (first, second) = (Server::http(""), Server::http(""));
    let stockade = support::builder().pool(Pool::new()).build().await.unwrap();
    let fetch = |server: &Server| {
        let code = format!(
            "import urllib.request as r; print(r.urlopen('{}/hello').read().decode(), end='')",
            server.url
        );
        [stockade::Task::from(Program::new("python", code)), server.curl().into()]
    };
    for (server, is_allowed) in [(&first, false), (&second, true)] {
        for task in fetch(server) {
            stockade.prepare(&first.policy(), task.clone()).await.unwrap();
            let out = stockade.run(&second.policy(), task).await.unwrap();
            assert_eq!((out.stdout.text() == "hello\n", refused(&out).is_empty()), (is_allowed, is_allowed));
        }
    }
    assert_eq!((stockade.pool_stats().hits, first.connections()), (4, 0));
    assert_eq!(
        stockade.run(&Policy::default(), Command::shell(LISTENS)).await.unwrap().stdout.text(),
        "0\n0\n"
    );
}

#[test]
fn a_sandbox_keeps_its_network_in_another_runtime() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let server = Server::http("");
    let sandbox =
        runtime().block_on(async { support::stockade().await.sandbox(&server.policy()).await.unwrap() });
    (0..2).for_each(|_| assert_says(&runtime().block_on(sandbox.exec(server.curl())).unwrap(), "hello\n"));
}

#[tokio::test]
async fn no_connection_outlives_its_sandbox() {
    let listener = tokio::net::TcpListener::bind("127.0.0.2:0").await.unwrap();
    let host = listener.local_addr().unwrap().to_string();
    let sandbox = support::stockade().await.sandbox(&Policy::default().allow_host(&host)).await.unwrap();
    let child = sandbox.spawn(Command::new("curl").args(["-sp", &host])).await.unwrap();
    let accepted = tokio::time::timeout(support::WAIT_TIMEOUT, listener.accept()).await;
    let (stream, proxy) = accepted.unwrap().unwrap();
    // The guest has read all that it was sent, so its end is no reset that would close the tunnel anyway.
    tokio::time::timeout(support::WAIT_TIMEOUT, stream.peek(&mut [0])).await.unwrap().unwrap();
    let mut stream = stream.into_std().unwrap();
    let ports = [proxy, stream.local_addr().unwrap()].map(|end| format!(":{:04X}", end.port()));
    let is_held = || {
        // A socket that no descriptor holds has no inode.
        std::fs::read_to_string("/proc/self/net/tcp").unwrap().lines().any(|line| {
            let fields = Vec::from_iter(line.split_whitespace());
            fields[1].ends_with(&ports[0]) && fields[2].ends_with(&ports[1]) && fields[9] != "0"
        })
    };
    support::until("the proxy's socket is found", is_held).await;
    sandbox.stop().await;
    let _ = child.wait().await;
    // Before any write, which would itself tell the proxy that the guest has gone.
    support::until("the proxy has closed it", || !is_held()).await;
    // Half a connection would still take these.
    support::until("it is reset", || {
        let _ = stream.read(&mut [0; 999]);
        std::io::Write::write(&mut stream, b"x")
            .is_err_and(|cause| cause.kind() != std::io::ErrorKind::WouldBlock)
    })
    .await;
}
