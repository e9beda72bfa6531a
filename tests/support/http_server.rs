//! A scripted HTTP server on loopback, for what a real one would not do.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

#[derive(Debug, Clone)]
pub struct Request {
    pub method: String,
    /// With the query.
    pub path: String,
    pub body: String,
    headers: Vec<(String, String)>,
}

pub struct HttpServer {
    pub address: SocketAddr,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    connections: AtomicUsize,
    requests: Mutex<Vec<Request>>,
    is_stopped: AtomicBool,
}

impl HttpServer {
    /// `answer` gets each connection's first request, on a thread of its own.
    pub fn start(answer: impl Fn(&Request, &mut TcpStream) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        let (state, answer) = (server.state.clone(), Arc::new(answer));
        std::thread::spawn(move || {
            for mut stream in
                listener.incoming().flatten().take_while(|_| !state.is_stopped.load(Ordering::SeqCst))
            {
                state.connections.fetch_add(1, Ordering::SeqCst);
                let (state, answer) = (state.clone(), answer.clone());
                std::thread::spawn(move || {
                    let Some(request) = Request::read(&stream) else { return };
                    state.requests.lock().unwrap().push(request.clone());
                    answer(&request, &mut stream);
                });
            }
        });
        server
    }

    pub fn connections(&self) -> usize {
        self.state.connections.load(Ordering::SeqCst)
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state.requests.lock().unwrap().clone()
    }
}

impl Drop for HttpServer {
    fn drop(&mut self) {
        self.state.is_stopped.store(true, Ordering::SeqCst);
        let _ = TcpStream::connect(self.address);
    }
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
    }

    /// `None` for what is not HTTP, such as TLS.
    fn read(stream: &TcpStream) -> Option<Self> {
        let mut stream = BufReader::new(stream);
        stream.fill_buf().ok()?.first().filter(|byte| byte.is_ascii_uppercase())?;
        let mut lines = (&mut stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let first = lines.next()?;
        let mut words = first.split(' ').map(String::from);
        let headers =
            lines.filter_map(|line| line.split_once(": ").map(|(key, value)| (key.into(), value.into())));
        let mut request = Self {
            method: words.next()?,
            path: words.next()?,
            body: String::new(),
            headers: headers.collect(),
        };
        let length = request.header("content-length").map_or(Some(0), |length| length.parse().ok())?;
        stream.take(length).read_to_string(&mut request.body).ok()?;
        Some(request)
    }
}

/// Each of `headers` is a line without its end. The client may have gone.
pub fn respond(stream: &mut TcpStream, status: u16, headers: &[&str], body: impl AsRef<[u8]>) {
    let (headers, body) =
        (String::from_iter(headers.iter().map(|line| format!("{line}\r\n"))), body.as_ref());
    let head = format!(
        "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n{headers}\r\n",
        body.len()
    );
    let _ = stream.write_all(&[head.as_bytes(), body].concat());
}
