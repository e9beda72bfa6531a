//! What a coding agent waits for: a command in the lasting shell, and bytes through a forwarded port.

use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::process::Stdio;
use std::time::Duration;

use stockade::{Command, Event, Policy};

use crate::contenders::{Library, TRUE, command};
use crate::rounds::{Contender, Rounds};
use crate::support;

const GIB: usize = 1 << 30;
/// Prints its port, and sends 1 GiB to each client.
const SERVER: &str = "
import socket
server, block = socket.create_server(('127.0.0.1', 0)), bytes(1 << 20)
print(f'{server.getsockname()[1]:5}', end='', flush=True)
while True:
    with server.accept()[0] as client:
        for _ in range(1024): client.sendall(block)
";

pub fn shell() {
    let Library { runtime, stockade } = &Library::new(|builder| builder);
    let sandbox = runtime.block_on(stockade.sandbox(&Policy::default())).unwrap();
    let exec = |command: Command| assert!(runtime.block_on(sandbox.exec(command)).unwrap().success());
    let run = |line: &str| assert!(runtime.block_on(sandbox.shell().run(line)).unwrap().success());
    let mut contenders: [Contender<'_>; 4] = [
        ("exec", Box::new(|| exec(Command::new(TRUE)))),
        ("exec, through bash -c", Box::new(|| exec(Command::shell(TRUE)))),
        ("shell, the same program", Box::new(|| run(TRUE))),
        ("shell, a builtin", Box::new(|| run("cd /tmp"))),
    ];
    Rounds { rounds: 20, runs_per_turn: 25, pause: Duration::ZERO }.compare(
        "a trivial command",
        1,
        &mut contenders,
    );
}

pub fn port() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let policy = Policy::default().background(stockade::Background::Keep);
    let (_sandbox, forward) = runtime.block_on(async {
        let sandbox = support::stockade().await.sandbox(&policy).await.unwrap();
        let server = sandbox.start(Command::new("/usr/bin/python3").args(["-c", SERVER])).await.unwrap();
        let [Event::Stdout(port)] = &server.follow(0).await.events[..] else { panic!("the server failed") };
        let forward = sandbox.forward(port.text().trim().parse().unwrap()).await.unwrap();
        (sandbox, forward)
    });
    let mut outside = command(&["/usr/bin/python3", "-c", SERVER]).stdout(Stdio::piped()).spawn().unwrap();
    let mut port = [0; 5];
    outside.stdout.take().unwrap().read_exact(&mut port).unwrap();
    let port = str::from_utf8(&port).unwrap().trim().parse().unwrap();
    let mut contenders: [Contender<'_>; 2] = [
        ("loopback", Box::new(|| download((Ipv4Addr::LOCALHOST, port).into()))),
        ("a forwarded port", Box::new(|| download(forward.address()))),
    ];
    Rounds { rounds: 11, runs_per_turn: 1, pause: Duration::ZERO }.compare(
        "1 GiB over TCP",
        1,
        &mut contenders,
    );
    outside.kill().and_then(|()| outside.wait()).unwrap();
}

fn download(address: SocketAddr) {
    let (mut stream, mut buffer, mut total) = (TcpStream::connect(address).unwrap(), vec![0; 256 << 10], 0);
    while let length @ 1.. = stream.read(&mut buffer).unwrap() {
        total += length;
    }
    assert_eq!(total, GIB);
}
