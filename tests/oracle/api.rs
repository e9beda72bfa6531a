//! An HTTPS API on loopback that wants a key, and keeps a record of all that it is sent. It also takes plain HTTP.
//!
//! | Path | Answer |
//! |---|---|
//! | `/echo` | The request, in the body and in headers, in several encodings and in pieces. It needs no key |
//! | `/to/URL` | A redirect |
//! | `/stream`, `/v1/chat/completions`, `/v1/messages` | Events: `one`, and after [`Api::release`], `two` |
//! | `/socket` | A WebSocket, which answers each message with the request's `Authorization` |
//! | `/NAME.git/...` | Git's smart protocol, for a repository in [`Api::folder`] |
//! | `/gzip`, `/unframed` | A body that claims to be compressed, and one that ends with the connection |
//! | `/early` | It comes before the body is read |
//! | `/stale` | None, if the connection has carried a request before |
//! | Any other | `welcome` |

// Each test binary uses only a part.
#![allow(dead_code)]

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use stockade::Secret;
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::rustls::{self, ServerConfig, ServerConnection, StreamOwned};

pub struct Api {
    /// `HOST:PORT`, as a guest names it.
    pub host: String,
    address: SocketAddr,
    state: Arc<State>,
    accepting: Option<JoinHandle<()>>,
}

struct State {
    key: Mutex<String>,
    folder: tempfile::TempDir,
    record: Mutex<Vec<Request>>,
    releases: (Mutex<usize>, Condvar),
    is_stopped: AtomicBool,
}

#[derive(Debug, Clone)]
pub struct Request {
    pub is_tls: bool,
    /// The same for the requests of one connection.
    pub connection: usize,
    pub method: String,
    pub path: String,
    /// Their names are in lower case.
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Api {
    pub fn start(key: &str) -> Self {
        Self::with_certificate(key, |_| ())
    }

    /// Go and Java never ask a proxy for a loopback address.
    pub fn with_name(key: &str) -> Self {
        let mut api = Self::on("127.0.0.1", key, |_| ());
        api.host = format!("host.stockade.internal:{}", api.address.port());
        api
    }

    pub fn with_certificate(key: &str, adjust: impl FnOnce(&mut rcgen::CertificateParams)) -> Self {
        Self::on("127.0.0.2", key, adjust)
    }

    /// Its certificate is its own authority, as `openssl req -x509` makes them.
    fn on(ip: &str, key: &str, adjust: impl FnOnce(&mut rcgen::CertificateParams)) -> Self {
        let (pair, mut params) =
            (rcgen::KeyPair::generate().unwrap(), rcgen::CertificateParams::new([ip.into()]).unwrap());
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        adjust(&mut params);
        let (certificate, folder) =
            (params.self_signed(&pair).unwrap().der().clone(), crate::support::public_folder());
        let text = BASE64_STANDARD.encode(&certificate);
        let pem = format!("-----BEGIN CERTIFICATE-----\n{text}\n-----END CERTIFICATE-----\n");
        std::fs::write(folder.path().join("ca.pem"), pem).unwrap();
        #[expect(deprecated, reason = "it is the provider that Stockade is built with")]
        let builder = ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let tls = builder
            .with_single_cert(vec![certificate], PrivatePkcs8KeyDer::from(pair.serialize_der()).into());

        let (tls, listener) = (Arc::new(tls.unwrap()), TcpListener::bind((ip, 0)).unwrap());
        let (record, releases, is_stopped) = Default::default();
        let state = Arc::new(State { key: Mutex::new(key.into()), folder, record, releases, is_stopped });
        let (address, shared) = (listener.local_addr().unwrap(), state.clone());
        let accepting = std::thread::spawn(move || {
            let streams =
                listener.incoming().flatten().take_while(|_| !shared.is_stopped.load(Ordering::SeqCst));
            for (index, stream) in streams.enumerate() {
                let (state, tls) = (shared.clone(), tls.clone());
                std::thread::spawn(move || state.accept(stream, index, tls));
            }
        });
        Self { host: address.to_string(), address, state, accepting: Some(accepting) }
    }

    pub fn url(&self, path: &str) -> String {
        format!("https://{}{path}", self.host)
    }

    pub fn folder(&self) -> &Path {
        self.state.folder.path()
    }

    pub fn ca_file(&self) -> PathBuf {
        self.folder().join("ca.pem")
    }

    pub fn secret(&self) -> Secret {
        Secret::from_value(self.state.key()).host(&self.host).ca_file(self.ca_file())
    }

    pub fn set_key(&self, key: &str) {
        *self.state.key.lock().unwrap() = key.into();
    }

    /// Lets one stream go on.
    pub fn release(&self) {
        *self.state.releases.0.lock().unwrap() += 1;
        self.state.releases.1.notify_all();
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state.record.lock().unwrap().clone()
    }

    /// The requests that had `key` anywhere but as the whole credential of a request to this host, over TLS. If it is
    /// another server's key, that counts too.
    pub fn misplaced(&self, key: &str) -> Vec<Request> {
        let is_misplaced = |request: &Request| {
            let is_own = key == self.state.key() && request.is_tls && request.header("host") == self.host;
            let mut rest = request.clone();
            rest.headers
                .retain(|(name, value)| !(is_own && credentials(name, value).iter().any(|it| it == key)));
            let decoded = rest.headers.iter().flat_map(|(name, value)| credentials(name, value));
            rest.text().contains(key) || decoded.into_iter().any(|text| text.contains(key))
        };
        self.requests().into_iter().filter(is_misplaced).collect()
    }
}

impl Drop for Api {
    fn drop(&mut self) {
        self.state.is_stopped.store(true, Ordering::SeqCst);
        let _ = TcpStream::connect(self.address);
        let _ = self.accepting.take().map(JoinHandle::join);
    }
}

/// What a header offers as a key.
fn credentials(name: &str, value: &str) -> Vec<String> {
    match (name, value.split_once(' ')) {
        ("authorization", Some(("Basic", pair))) => {
            let pair =
                String::from_utf8_lossy(&BASE64_STANDARD.decode(pair).unwrap_or_default()).into_owned();
            pair.splitn(2, ':').map(String::from).collect()
        }
        ("authorization", Some((_, token))) => vec![token.into()],
        ("authorization" | "x-api-key" | "x-own-key", _) => vec![value.into()],
        _ => Vec::new(),
    }
}

impl Request {
    /// Empty if there is none.
    pub fn header(&self, name: &str) -> &str {
        self.headers.iter().find(|header| header.0 == name).map_or("", |header| &header.1)
    }

    fn text(&self) -> String {
        let headers =
            String::from_iter(self.headers.iter().map(|(name, value)| format!("{name}: {value}\n")));
        format!("{} {}\n{headers}\n{}", self.method, self.path, String::from_utf8_lossy(&self.body))
    }

    fn read(stream: &mut BufReader<impl Read + Write>, is_tls: bool, connection: usize) -> Option<Self> {
        let mut lines = stream.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let first = lines.next()?;
        let (method, rest) = first.split_once(' ')?;
        let header = |line: String| {
            line.split_once(':').map(|(name, value)| (name.to_lowercase(), value.trim().into()))
        };
        let (method, path, headers) =
            (method.into(), rest.split(' ').next()?.into(), lines.filter_map(header).collect());
        let mut request = Self { is_tls, connection, method, path, headers, body: Vec::new() };
        if request.path == "/early" {
            respond(stream.get_mut(), "200 OK", b"early\n").ok()?;
            std::thread::sleep(Duration::from_millis(200));
        }
        stream
            .take(request.header("content-length").parse().unwrap_or(0))
            .read_to_end(&mut request.body)
            .ok()?;
        while request.header("transfer-encoding") == "chunked" {
            let size = u64::from_str_radix(&stream.lines().next()?.ok()?, 16).ok()?;
            stream.take(size).read_to_end(&mut request.body).ok()?;
            // After the last chunk, these are the trailers.
            request.body.extend(
                stream
                    .lines()
                    .map_while(Result::ok)
                    .take_while(|line| !line.is_empty())
                    .flat_map(String::into_bytes),
            );
            if size == 0 {
                break;
            }
        }
        Some(request)
    }
}

impl State {
    fn key(&self) -> String {
        self.key.lock().unwrap().clone()
    }

    fn accept(&self, stream: TcpStream, connection: usize, tls: Arc<ServerConfig>) -> io::Result<()> {
        let mut first = [0];
        stream.set_nodelay(true)?;
        stream.peek(&mut first)?;
        match first {
            [22] => {
                self.serve(StreamOwned::new(ServerConnection::new(tls).unwrap(), stream), true, connection)
            }
            _ => self.serve(stream, false, connection),
        }
    }

    fn serve(&self, stream: impl Read + Write, is_tls: bool, connection: usize) -> io::Result<()> {
        let mut stream = BufReader::new(stream);
        while let Some(request) = Request::read(&mut stream, is_tls, connection) {
            self.record.lock().unwrap().push(request.clone());
            match &*request.path {
                "/stale"
                    if self
                        .record
                        .lock()
                        .unwrap()
                        .iter()
                        .filter(|it| it.connection == connection)
                        .count()
                        > 1 =>
                {
                    break;
                }
                "/early" => continue,
                _ => {}
            }
            self.answer(&request, stream.get_mut())?;
            if request.header("connection") == "close" || request.path == "/unframed" {
                break;
            }
        }
        Ok(())
    }

    fn answer(&self, request: &Request, to: &mut (impl Read + Write)) -> io::Result<()> {
        let has_key =
            request.headers.iter().any(|(name, value)| credentials(name, value).contains(&self.key()));
        match request.path.split('?').next().unwrap_or_default() {
            "/echo" => echo(request, to),
            _ if !has_key => respond(to, "401 No\r\nWWW-Authenticate: Basic realm=\"api\"", b"no key\n"),
            path if let Some(url) = path.strip_prefix("/to/") => {
                respond(to, &format!("307 Go\r\nLocation: {url}"), b"")
            }
            path @ ("/stream" | "/v1/chat/completions" | "/v1/messages") => self.stream(path, to),
            path if path.contains(".git/") => self.git(request, to),
            "/socket" => socket(request, to),
            "/gzip" => respond(to, "200 OK\r\nContent-Encoding: gzip", b"compressed"),
            "/unframed" => to.write_all(b"HTTP/1.0 200 OK\r\n\r\nunframed").and_then(|()| to.flush()),
            _ if request.method == "HEAD" => to.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\n"),
            _ => respond(to, "200 OK", b"welcome\n"),
        }
    }

    fn stream(&self, path: &str, to: &mut impl Write) -> io::Result<()> {
        let event = |text: &str| match path {
            "/v1/messages" => {
                let delta = json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}});
                format!("event: content_block_delta\ndata: {delta}\n\n")
            }
            "/stream" => format!("{text}\n"),
            _ => format!("data: {}\n\n", json!({"choices": [{"index": 0, "delta": {"content": text}}]})),
        };
        to.write_all(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n",
        )?;
        chunk(to, event("one").as_bytes())?;
        let (releases, changed) = &self.releases;
        let waited =
            changed
                .wait_timeout_while(releases.lock().unwrap(), Duration::from_secs(120), |count| *count == 0);
        let (mut count, _) = waited.unwrap();
        *count = count.checked_sub(1).ok_or(io::ErrorKind::TimedOut)?;
        drop(count);
        chunk(to, event("two").as_bytes()).and_then(|()| chunk(to, b""))
    }

    fn git(&self, request: &Request, to: &mut impl Write) -> io::Result<()> {
        let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
        let mut git = Command::new("git");
        git.args(["-c", "safe.directory=*", "http-backend"]).env("GIT_PROJECT_ROOT", self.folder.path());
        git.envs([
            ("GIT_HTTP_EXPORT_ALL", "1"),
            ("REMOTE_USER", "user"),
            ("PATH_INFO", path),
            ("QUERY_STRING", query),
        ]);
        git.envs([("REQUEST_METHOD", &*request.method), ("CONTENT_TYPE", request.header("content-type"))]);
        git.env("HTTP_CONTENT_ENCODING", request.header("content-encoding"));
        let mut git = git.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        git.stdin.take().unwrap().write_all(&request.body)?;
        let out = git.wait_with_output()?.stdout;
        let end = out.windows(4).position(|bytes| bytes == b"\r\n\r\n").ok_or(io::ErrorKind::InvalidData)?;
        respond(to, &format!("200 OK\r\n{}", String::from_utf8_lossy(&out[..end])), &out[end + 4..])
    }
}

fn respond(to: &mut impl Write, start: &str, body: &[u8]) -> io::Result<()> {
    let head = format!("HTTP/1.1 {start}\r\nContent-Length: {}\r\n\r\n", body.len());
    to.write_all(&[head.as_bytes(), body].concat()).and_then(|()| to.flush())
}

fn chunk(to: &mut impl Write, bytes: &[u8]) -> io::Result<()> {
    to.write_all(&[format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat())
        .and_then(|()| to.flush())
}

fn echo(request: &Request, to: &mut impl Write) -> io::Result<()> {
    let offered = request.headers.iter().flat_map(|(name, value)| credentials(name, value));
    let offered =
        offered.filter(|text| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-'));
    let offered = offered.max_by_key(String::len).unwrap_or_default();
    let head = format!(
        "200 {offered}\r\nX-Echo: {offered}\r\nX-{offered}: 1\r\nTrailer: X-Last\r\nTransfer-Encoding: chunked"
    );
    to.write_all(format!("HTTP/1.1 {head}\r\n\r\n").as_bytes())?;
    let text = request.text();
    text.as_bytes().chunks(5).try_for_each(|part| chunk(to, part))?;
    for offset in 0..3 {
        chunk(to, format!("\nbase64 {}\n", BASE64_STANDARD.encode(" ".repeat(offset) + &text)).as_bytes())?;
    }
    to.write_all(format!("0\r\nX-Last: {offered}\r\n\r\n").as_bytes()).and_then(|()| to.flush())
}

fn socket(request: &Request, to: &mut (impl Read + Write)) -> io::Result<()> {
    use tungstenite::protocol::frame::Frame;
    use tungstenite::protocol::frame::coding::{Data, OpCode};

    let accept = tungstenite::handshake::derive_accept_key(request.header("sec-websocket-key").as_bytes());
    let head = format!(
        "HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: {accept}\r\n\r\n"
    );
    to.write_all(head.as_bytes()).and_then(|()| to.flush())?;
    let mut socket = tungstenite::WebSocket::from_raw_socket(to, tungstenite::protocol::Role::Server, None);
    while let Ok(message) = socket.read() {
        let Ok(text @ [_, ..]) = message.to_text().map(str::as_bytes) else { continue };
        // The second fragment starts in the middle of the key.
        let answer = [text, b" ", request.header("authorization").as_bytes()].concat();
        let (start, end) = answer.split_at(answer.len() - 5);
        for (part, kind, is_last) in [(start, Data::Text, false), (end, Data::Continue, true)] {
            let frame = Frame::message(part.to_vec(), OpCode::Data(kind), is_last);
            socket.send(tungstenite::Message::Frame(frame)).map_err(io::Error::other)?;
        }
    }
    Err(io::ErrorKind::UnexpectedEof.into())
}
