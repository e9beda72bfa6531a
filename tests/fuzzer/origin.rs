//! The one server that a case may reach through the proxy. It is on the emulated guest's loopback.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

pub struct Origin {
    pub port: u16,
    requests: Arc<AtomicUsize>,
}

impl Origin {
    /// It serves until the runtime ends.
    pub async fn start() -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let this = Self { port: listener.local_addr().unwrap().port(), requests: Arc::default() };
        let requests = this.requests.clone();
        tokio::spawn(async move {
            loop {
                tokio::spawn(answer(listener.accept().await.unwrap().0, requests.clone()));
            }
        });
        this
    }

    /// How many connections have carried a guest's bytes since the last call.
    pub fn take_requests(&self) -> usize {
        self.requests.swap(0, Ordering::Relaxed)
    }
}

async fn answer(mut stream: TcpStream, requests: Arc<AtomicUsize>) {
    if stream.read(&mut [0; 4096]).await.is_ok_and(|length| length > 0) {
        requests.fetch_add(1, Ordering::Relaxed);
        let _ = stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nhello\n").await;
    }
}
