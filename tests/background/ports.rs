//! Reaching a guest's server from the host.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use stockade::ErrorCode;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::*;

/// Starts a server that greets with `name`, and echoes until the end of its input.
async fn serve(sandbox: &Sandbox, host: &str, port: u16, name: &str) {
    let code = format!(
        "import asyncio
async def echo(reader, writer):
    writer.write(b'{name}')
    while data := await reader.read(65536):
        writer.write(data)
        await writer.drain()
    writer.close()
async def main():
    server = await asyncio.start_server(echo, '{host}', {port}, backlog=256)
    print('ready')
    await server.serve_forever()
asyncio.run(main())"
    );
    until_printed(&sandbox.start(Command::new("python3").args(["-c", &code])).await.unwrap(), "ready").await;
}

async fn exchange(address: SocketAddr, request: &[u8]) -> Vec<u8> {
    let (mut reader, mut writer) = TcpStream::connect(address).await.unwrap().into_split();
    let mut answer = Vec::new();
    let send = async { writer.write_all(request).await.and(writer.shutdown().await) };
    let _ = tokio::join!(send, reader.read_to_end(&mut answer));
    answer
}

#[tokio::test]
async fn a_forward_reaches_a_server_on_any_local_address() {
    let sandbox = sandbox(&policy()).await;
    for (port, host) in [(8000, "127.0.0.1"), (8001, "0.0.0.0"), (8002, "::1")] {
        let forward = sandbox.forward(port).await.unwrap();
        assert_eq!(forward.address().ip(), Ipv4Addr::LOCALHOST);
        assert_eq!(exchange(forward.address(), b"early").await, b"");
        serve(&sandbox, host, port, host).await;
        let request = Vec::from_iter((0..251).cycle().take(2_000_000));
        assert!(exchange(forward.address(), &request).await == [host.as_bytes(), &request].concat());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn connections_beyond_the_cap_wait_and_each_sandbox_has_its_own_port() {
    support::raise_open_file_limit();
    let (mut clients, mut owners) = (tokio::task::JoinSet::new(), Vec::new());
    for (name, connections) in [("a", 160), ("b", 8)] {
        let sandbox = sandbox(&policy()).await;
        serve(&sandbox, "127.0.0.1", 8000, name).await;
        let forward = sandbox.forward(8000).await.unwrap();
        for (number, address) in std::iter::repeat_n(forward.address(), connections).enumerate() {
            let (request, expected) = (number.to_string(), format!("{name}{number}"));
            clients.spawn(async move {
                assert_eq!(exchange(address, request.as_bytes()).await, expected.as_bytes())
            });
        }
        owners.push((sandbox, forward));
    }
    clients.join_all().await;
}

#[tokio::test]
async fn a_port_leads_only_into_the_sandbox_and_opens_no_way_out() {
    let canary = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    canary.set_nonblocking(true).unwrap();
    let (port, sandbox) = (canary.local_addr().unwrap().port(), sandbox(&policy()).await);
    let error = sandbox.connect(port).await.unwrap_err();
    assert!(error.code() == ErrorCode::NotFound && error.to_string().contains("nothing listens"), "{error}");
    let forward = sandbox.forward(port).await.unwrap();
    assert_eq!(exchange(forward.address(), b"x").await, b"");
    for port in [port, forward.address().port()] {
        assert!(!sh(&sandbox, &format!("echo >/dev/tcp/127.0.0.1/{port}")).await.success());
    }
    assert!(canary.accept().is_err());
    assert_prints(&sh(&sandbox, "grep -c : /proc/net/dev").await, &format!("{}\n", interfaces().await));
}

/// Some kernels put tunnel devices that are down in every network namespace.
async fn interfaces() -> String {
    sh(&sandbox(&policy()).await, "grep -c : /proc/net/dev").await.stdout.text().trim().into()
}

#[tokio::test]
async fn closing_a_forward_or_its_sandbox_ends_its_connections() {
    let sandbox = sandbox(&policy()).await;
    serve(&sandbox, "127.0.0.1", 8000, "a").await;
    let open = async || {
        let forward = sandbox.forward(8000).await.unwrap();
        let mut client = TcpStream::connect(forward.address()).await.unwrap();
        assert_eq!(client.read_u8().await.unwrap(), b'a');
        (forward, client)
    };
    let ((first, mut first_client), (_second, mut second_client)) = (open().await, open().await);
    drop(first);
    assert!(first_client.read_u8().await.is_err());
    sandbox.stop().await;
    assert!(second_client.read_u8().await.is_err());
    assert_eq!(sandbox.forward(8000).await.unwrap_err().code(), ErrorCode::NotFound);
}

#[tokio::test]
async fn bad_ports_and_too_many_are_refused() {
    let sandbox = sandbox(&policy().allow_host("127.0.0.1:9")).await;
    for port in [0, 61080] {
        assert_eq!(sandbox.connect(port).await.unwrap_err().field(), Some("port"));
        assert_eq!(sandbox.forward(port).await.unwrap_err().field(), Some("port"));
    }
    let mut forwards = vec![sandbox.forward(1).await.unwrap()];
    let taken = sandbox.forward_from(forwards[0].address().port(), 1).await.unwrap_err();
    assert!(taken.to_string().contains("in use"), "{taken}");
    for port in 2..=32 {
        forwards.push(sandbox.forward(port).await.unwrap());
    }
    assert_eq!(sandbox.forward(33).await.unwrap_err().code(), ErrorCode::OverQuota);
    let freed = forwards.pop().unwrap().address().port();
    sandbox.forward_from(freed, 33).await.unwrap();
}

#[tokio::test]
async fn a_client_that_leaves_during_a_download_frees_its_connection() {
    let sandbox = sandbox(&policy()).await;
    let code = "import socket\nserver = socket.create_server(('127.0.0.1', 8000))\nprint('ready')\n\
                client = server.accept()[0]\nwhile True: client.sendall(bytes(65536))";
    let server = sandbox.start(Command::new("python3").args(["-c", code])).await.unwrap();
    until_printed(&server, "ready").await;
    let forward = sandbox.forward(8000).await.unwrap();
    let mut client = TcpStream::connect(forward.address()).await.unwrap();
    client.shutdown().await.unwrap();
    client.read_exact(&mut [0; 200_000]).await.unwrap();
    drop(client);
    let out = server.wait().await.unwrap();
    assert!(
        ["ConnectionResetError", "BrokenPipeError"].iter().any(|name| out.stderr.text().contains(name)),
        "{out:#?}"
    );
}
