//! `--publish`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use crate::harness::{Launch, Scene, shell};

/// Answers one connection on each of two ports, and exits at once.
const SERVER: &str = "
import socket
servers = [socket.create_server(('127.0.0.1', port)) for port in (8000, 8001)]
print('ready', flush=True)
for server in servers:
    client = server.accept()[0]
    client.sendall(client.recv(1) + b' %d' % server.getsockname()[1])
    client.close()
";

#[test]
fn published_ports_reach_the_program_until_it_ends() {
    let scene = Scene::new();
    let mut running =
        scene.command("run --publish 8000 --publish 0:8001 --lang python -c").arg(SERVER).start();
    assert_eq!(running.line(), "ready\n");
    let mut stderr = BufReader::new(running.child.stderr.take().unwrap()).lines();
    for port in [8000, 8001] {
        let line = stderr.next().unwrap().unwrap();
        let host_port = line.strip_prefix(&format!("stockade: port {port} is published at 127.0.0.1:"));
        let mut stream = TcpStream::connect(("127.0.0.1", host_port.unwrap().parse().unwrap())).unwrap();
        let mut answer = String::new();
        stream.write_all(b"x").unwrap();
        stream.read_to_string(&mut answer).unwrap();
        assert_eq!(answer, format!("x {port}"));
    }
    running.finish().ok();
}

#[test]
fn a_host_port_that_is_taken_is_refused_before_anything_runs() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    shell(&format!("--publish {port}:8000"), "echo ran").assert_refused(&[
        "--publish",
        &port,
        "Choose another",
    ]);
}
