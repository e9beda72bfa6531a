//! One kept-alive connection, with as little work as can be on the client's side.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use crate::harness::{self, Server};

const KEY: &str = "bench";

pub struct Client {
    stream: BufReader<TcpStream>,
    key: String,
}

/// A service with no tenants in its config, or with no config.
pub fn plain_server(config: &str, prepare: impl FnOnce(&mut std::process::Command)) -> (Server, Client) {
    let (mut server, mut serve) = (Server::new(), harness::serve());
    prepare(serve.env("STOCKADE_API_KEY", KEY).env_remove("LD_LIBRARY_PATH"));
    if !config.is_empty() {
        server.configure(config);
    }
    server.launch(serve);
    let client = Client::new(&server, KEY.into());
    (server, client)
}

impl Client {
    pub fn new(server: &Server, key: String) -> Self {
        let stream = TcpStream::connect(server.address()).unwrap();
        stream.set_nodelay(true).unwrap();
        Self { stream: BufReader::new(stream), key }
    }

    /// A second connection, with the same key.
    pub fn another(&self, server: &Server) -> Self {
        Self::new(server, self.key.clone())
    }

    /// The status and the body.
    pub fn send(&mut self, method: &str, path: &str, body: &str) -> (u16, Vec<u8>) {
        self.begin(method, path, "*/*", body);
        let head = Vec::from_iter(
            (&mut self.stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()),
        );
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        self.stream.read_exact(&mut body).unwrap();
        (head[0].split(' ').nth(1).unwrap().parse().unwrap(), body)
    }

    /// For a request that must succeed.
    pub fn json(&mut self, method: &str, path: &str, body: &Value) -> Value {
        let (status, answer) = self.send(method, path, &body.to_string());
        assert!(status < 300, "{status} {}", String::from_utf8_lossy(&answer));
        serde_json::from_slice(&answer).unwrap()
    }

    /// Runs a job that must print `expected`.
    pub fn run(&mut self, path: &str, job: &Value, expected: &str) {
        let out = self.json("POST", path, job);
        assert_eq!((&out["exit_code"], &out["stdout"]), (&0.into(), &expected.into()), "{out}");
    }

    /// Takes a job's events as fast as they come, until the last.
    pub fn drain_events(&mut self, job: &Value) {
        self.begin("POST", "/v1/run", "text/event-stream", &job.to_string());
        let mut line = Vec::new();
        while line != b"0\r\n" {
            line.clear();
            assert!(self.stream.read_until(b'\n', &mut line).unwrap() > 0);
            assert!(!line.starts_with(b"HTTP/1.1") || line.starts_with(b"HTTP/1.1 200"));
        }
        self.stream.read_until(b'\n', &mut line).unwrap();
    }

    /// A host-wide metric.
    pub fn metric(&mut self, name: &str) -> f64 {
        let text = String::from_utf8(self.send("GET", "/metrics", "").1).unwrap();
        text.lines().find_map(|line| line.strip_prefix(&format!("stockade_{name} "))?.parse().ok()).unwrap()
    }

    fn begin(&mut self, method: &str, path: &str, accept: &str, body: &str) {
        let (key, length) = (&self.key, body.len());
        let request = format!(
            "{method} {path} HTTP/1.1\r\nHost: bench\r\nAuthorization: Bearer {key}\r\nAccept: {accept}\r\n\
             Content-Length: {length}\r\n\r\n{body}"
        );
        self.stream.get_mut().write_all(request.as_bytes()).unwrap();
    }
}
