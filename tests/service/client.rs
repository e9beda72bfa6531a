//! HTTP on bare sockets, so that a test can also stall, hang up or break the rules.

use std::fmt::Display;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};
use tungstenite::client::IntoClientRequest;
use tungstenite::protocol::frame::coding::CloseCode;
use tungstenite::{Message, WebSocket};

use crate::harness::{Server, key_of};
use crate::support::process::Sleeper;
use crate::support::{WAIT_TIMEOUT, wait_until};

pub const EVENTS: &str = "Accept: text/event-stream";
pub const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
                           Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==";

#[derive(Clone)]
pub struct Client {
    address: String,
    /// Where requests for sandboxes go instead, if there are any.
    fronts: Vec<String>,
    host: String,
    headers: Vec<String>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    head: String,
    pub body: Vec<u8>,
}

pub struct Socket(pub WebSocket<TcpStream>);

pub fn sh(line: impl Display) -> Value {
    json!({"command": ["sh", "-c", line.to_string()]})
}

/// `job` with more fields.
pub fn with(mut job: Value, more: Value) -> Value {
    job.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    job
}

impl Server {
    pub fn stranger(&self) -> Client {
        Client {
            fronts: self.fronts.iter().map(|front| front.address().into()).collect(),
            ..Client::at(self.address())
        }
    }

    pub fn with_key(&self, key: &str) -> Client {
        self.stranger().header(&format!("Authorization: Bearer {key}"))
    }

    pub fn client(&self, tenant: &str) -> Client {
        self.with_key(&key_of(tenant))
    }

    /// Waits for one of the host's totals.
    #[track_caller]
    pub fn until_metric(&self, name: &str, value: u64) {
        let line = format!("\nstockade_{name} {value}\n");
        wait_until(&line, || self.stranger().get("/metrics").text().contains(&line));
    }
}

impl Client {
    pub fn at(address: &str) -> Self {
        Self { address: address.into(), fronts: Vec::new(), host: "test".into(), headers: Vec::new() }
    }

    fn connect_for(&self, method: &str, path: &str) -> TcpStream {
        let is_for_sandbox = path.starts_with("/v1/sandboxes/")
            || (method, path) == ("POST", "/v1/sandboxes")
            || path.trim_start_matches("/v2").starts_with("/sandboxes")
            || self.headers.iter().any(|line| line.starts_with("E2b-Sandbox-Id"))
            || self.host != "test";
        let front = fastrand::choice(&self.fronts).filter(|_| is_for_sandbox);
        Self::at(front.unwrap_or(&self.address)).connect()
    }

    pub fn header(&self, line: &str) -> Self {
        Self { headers: [&self.headers[..], &[line.into()]].concat(), ..self.clone() }
    }

    /// Changes only the header. The connection still goes to the service.
    pub fn host(&self, host: &str) -> Self {
        Self { host: host.into(), ..self.clone() }
    }

    pub fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        stream.set_nodelay(true).unwrap();
        stream
    }

    fn head(&self, method: &str, path: &str, length: usize) -> String {
        let mut headers = String::from_iter(self.headers.iter().map(|line| format!("{line}\r\n")));
        if !headers.contains("Transfer-Encoding") {
            headers += &format!("Content-Length: {length}\r\n");
        }
        format!("{method} {path} HTTP/1.1\r\nHost: {}\r\n{headers}\r\n", self.host)
    }

    /// Sends the head of a request that has a body of `length` bytes.
    pub fn begin(&self, method: &str, path: &str, length: usize) -> TcpStream {
        let mut stream = self.connect_for(method, path);
        stream.write_all(self.head(method, path, length).as_bytes()).unwrap();
        stream
    }

    /// As [`Self::open`], to a service that may have died.
    pub fn try_open(&self, method: &str, path: &str, body: String) -> Option<TcpStream> {
        let mut stream = TcpStream::connect(&self.address).ok()?;
        stream.write_all((self.head(method, path, body.len()) + &body).as_bytes()).ok().map(|()| stream)
    }

    /// Sends a request, and leaves the answer unread.
    pub fn open(&self, method: &str, path: &str, body: impl AsRef<[u8]>) -> TcpStream {
        let mut stream = self.begin(method, path, body.as_ref().len());
        stream.write_all(body.as_ref()).unwrap();
        stream
    }

    pub fn send(&self, method: &str, path: &str, body: impl AsRef<[u8]>) -> Answer {
        Answer::read(self.open(method, path, body))
    }

    pub fn get(&self, path: &str) -> Answer {
        self.send("GET", path, "")
    }

    pub fn delete(&self, path: &str) -> Answer {
        self.send("DELETE", path, "")
    }

    pub fn post(&self, path: &str, body: Value) -> Answer {
        self.send("POST", path, body.to_string())
    }

    pub fn run(&self, job: Value) -> Answer {
        self.post("/v1/run", job)
    }

    pub fn exec(&self, sandbox: &str, job: Value) -> Answer {
        self.post(&format!("{sandbox}/exec"), job)
    }

    /// The path of a new sandbox.
    #[track_caller]
    pub fn sandbox(&self, fields: Value) -> String {
        format!("/v1/sandboxes/{}", self.post("/v1/sandboxes", fields).id())
    }

    /// The path of a new background process.
    #[track_caller]
    pub fn process(&self, sandbox: &str, job: Value) -> String {
        format!("{sandbox}/processes/{}", self.post(&format!("{sandbox}/processes"), job).id())
    }

    /// The path of a new stored run.
    #[track_caller]
    pub fn submit(&self, job: Value) -> String {
        format!("/v1/jobs/{}", self.post("/v1/jobs", json!({"run": job})).json(202)["id"].as_str().unwrap())
    }

    #[track_caller]
    pub fn ended(&self, job: &str) -> Value {
        self.get(&format!("{job}?wait=100s")).json(200)
    }

    /// Submits a job that runs until it is cancelled.
    pub fn block_queue(&self) -> (String, Sleeper) {
        let sleeper = Sleeper::new();
        let job = self.submit(sh(&sleeper));
        wait_until("the job runs", || sleeper.count() == 1);
        (job, sleeper)
    }

    pub fn shell(&self, sandbox: &str, line: impl Display) -> Answer {
        self.post(&format!("{sandbox}/shell"), json!({"command": line.to_string()}))
    }

    pub fn save(&self, sandbox: &str) -> Answer {
        self.send("POST", &format!("{sandbox}/snapshots"), "")
    }

    /// The ids of its `sandboxes` or `snapshots`.
    #[track_caller]
    pub fn list(&self, kind: &str) -> Vec<String> {
        let all = self.get(&format!("/v1/{kind}")).json(200);
        all[kind].as_array().unwrap().iter().map(|one| one["id"].as_str().unwrap().into()).collect()
    }

    /// Starts a command that runs until the connection is dropped.
    pub fn occupy(&self, path: &str) -> (TcpStream, Sleeper) {
        let sleeper = Sleeper::new();
        let stream = self.open("POST", path, sh(&sleeper).to_string());
        wait_until("the command runs", || sleeper.count() == 1);
        (stream, sleeper)
    }

    pub fn attach(&self, sandbox: &str) -> Socket {
        self.websocket(&format!("{sandbox}/attach"))
    }

    pub fn websocket(&self, path: &str) -> Socket {
        let mut request = format!("ws://{}{path}", self.host).into_client_request().unwrap();
        if let Some(key) = self.headers.iter().find_map(|line| line.strip_prefix("Authorization: ")) {
            request.headers_mut().insert("authorization", key.parse().unwrap());
        }
        Socket(tungstenite::client(request, self.connect_for("GET", path)).unwrap().0)
    }
}

impl Answer {
    #[track_caller]
    pub fn read(stream: impl Read) -> Self {
        Self::try_read(stream).expect("a whole answer")
    }

    pub fn try_read(stream: impl Read) -> Option<Self> {
        let (mut stream, mut head) = (BufReader::new(stream), String::new());
        while !head.ends_with("\r\n\r\n") {
            stream.read_line(&mut head).ok().filter(|length| *length > 0)?;
        }
        let mut answer = Self { status: head[9..12].parse().unwrap(), head, body: Vec::new() };
        if answer.header("transfer-encoding").is_none() {
            answer.body =
                vec![0; answer.header("content-length").map_or(0, |length| length.parse().unwrap())];
            return stream.read_exact(&mut answer.body).ok().map(|()| answer);
        }
        loop {
            let mut line = String::new();
            stream.read_line(&mut line).ok()?;
            let length = usize::from_str_radix(line.trim(), 16).ok()?;
            let mut chunk = vec![0; length + 2];
            stream.read_exact(&mut chunk).ok()?;
            answer.body.extend(&chunk[..length]);
            if length == 0 {
                return Some(answer);
            }
        }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    #[track_caller]
    pub fn is(&self, status: u16) -> &Self {
        assert_eq!(self.status, status, "{}", self.text());
        self
    }

    #[track_caller]
    pub fn json(&self, status: u16) -> Value {
        assert_eq!(self.is(status).header("content-type"), Some("application/json"));
        serde_json::from_slice(&self.body).unwrap()
    }

    /// Of what was made.
    #[track_caller]
    pub fn id(&self) -> String {
        self.json(201)["id"].as_str().unwrap().into()
    }

    /// The output of a run that succeeded.
    #[track_caller]
    pub fn stdout(&self) -> String {
        let result = self.json(200);
        assert_eq!(result["exit_code"], 0, "{result}");
        result["stdout"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn error(&self, status: u16, code: &str) -> Value {
        let mut error = self.json(status)["error"].take();
        // Taken out, so that a test can compare the errors of two requests.
        let request_id = error.as_object_mut().unwrap().remove("request_id").unwrap();
        assert_eq!(request_id, self.header("x-request-id").unwrap());
        assert!(error["code"] == code && error["message"].is_string(), "{error}");
        error
    }

    #[track_caller]
    pub fn over_quota(&self, cap: &str) {
        assert!(self.error(429, "over_quota")["message"].as_str().unwrap().contains(cap), "{}", self.text());
        assert!(self.header("retry-after").unwrap().parse::<u32>().unwrap() > 0);
    }

    /// Server-sent events, by name.
    #[track_caller]
    pub fn events(&self) -> Vec<(String, Value)> {
        assert_eq!(self.is(200).header("content-type"), Some("text/event-stream"));
        let event = |text: &str| {
            let (name, data) = text.strip_prefix("event: ")?.split_once("\ndata: ")?;
            Some((name.into(), serde_json::from_str(data).unwrap()))
        };
        self.text().split("\n\n").filter_map(event).collect()
    }
}

impl Socket {
    pub fn say(&mut self, kind: &str, fields: Value) -> &mut Self {
        self.0.send(Message::text(with(fields, json!({"type": kind})).to_string())).unwrap();
        self
    }

    #[track_caller]
    pub fn start(mut self, job: Value) -> Self {
        self.say("start", job).expect("start");
        self
    }

    pub fn hear(&mut self) -> Value {
        loop {
            if let Message::Text(text) = self.0.read().unwrap() {
                return serde_json::from_str(&text).unwrap();
            }
        }
    }

    pub fn close_code(&mut self) -> CloseCode {
        loop {
            if let Message::Close(frame) = self.0.read().unwrap() {
                return frame.unwrap().code;
            }
        }
    }

    /// The next message that is not output.
    #[track_caller]
    pub fn expect(&mut self, kind: &str) -> Value {
        loop {
            let message = self.hear();
            if message["type"] != "stdout" && message["type"] != "stderr" {
                assert_eq!(message["type"], kind, "{message}");
                return message;
            }
        }
    }

    #[track_caller]
    pub fn until_it_prints(&mut self, text: &str) -> &mut Self {
        let mut seen = String::new();
        while !seen.contains(text) {
            let message = self.hear();
            assert_eq!(message["type"], "stdout", "{message} after {seen:?}");
            seen += message["data"].as_str().unwrap();
        }
        self
    }
}
