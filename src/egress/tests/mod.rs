//! The proxy, on a thread, between sockets of the test's own. Names go to a stand-in resolver, which gives only the
//! address that the test's server is on.

mod host_network;
mod limits;
mod plain;
pub(crate) mod tunnels;

use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown, TcpListener, TcpStream};
use std::time::Duration;

use super::*;
use crate::output::RefusalReason;
use crate::worker::proxy::{self, ProxyError};

const SERVER: [u8; 4] = [127, 0, 0, 2];
const TIMEOUT: Duration = Duration::from_secs(60);

struct Rig {
    proxy: Egress,
    front: TcpListener,
    server: TcpListener,
    port: u16,
}

impl Rig {
    /// `a.test` and the server's address are listed, on the server's port.
    fn new() -> Self {
        Self::with(&["a.test:PORT", "127.0.0.2:PORT"], |_, _| ())
    }

    fn with(hosts: &[&str], adjust: impl FnOnce(&mut Router, &mut ProxyLimits)) -> Self {
        Self::build(hosts, None, adjust)
    }

    /// The server stands for the host's proxy, and no name resolves.
    fn behind(url: &str) -> Self {
        Self::build(&["a.test"], Some(url), |router, _| router.resolver = |_| Err(io::Error::other("no")))
    }

    fn build(
        hosts: &[&str],
        upstream: Option<&str>,
        adjust: impl FnOnce(&mut Router, &mut ProxyLimits),
    ) -> Self {
        let server = TcpListener::bind((IpAddr::from(SERVER), 0)).unwrap();
        server.set_nonblocking(true).unwrap();
        let port = server.local_addr().unwrap().port();
        let fill = |text: &&str| text.replace("PORT", &port.to_string());
        let policy = hosts.iter().map(fill).fold(Policy::default(), Policy::allow_host);
        let upstream = Upstream::new(|name| upstream.as_ref().filter(|_| name == "all_proxy").map(fill));
        let (mut router, mut limits) = (
            Router::new(policy, upstream.unwrap().into(), Lookups::default().of(None)),
            ProxyLimits::DEFAULT,
        );
        router.resolver = |_| Ok(vec![SERVER.into()]);
        adjust(&mut router, &mut limits);
        Self {
            proxy: Egress {
                broker: Arc::new(Broker::new(router, Arc::default())),
                limits,
                host_network: Arc::default(),
                interception: Arc::default(),
                server: Arc::default(),
            },
            front: TcpListener::bind("127.0.0.1:0").unwrap(),
            server,
            port,
        }
    }

    fn guard(&self) -> ProxyGuard {
        let guard = self.proxy.guard();
        let start: StartProxy = Box::new(|job, connections| {
            std::thread::spawn(move || proxy::serve(ProxyJob::clone(&job), connections));
            Box::pin(async { Ok(()) })
        });
        guard.serve(self.front.try_clone().unwrap().into(), start).unwrap();
        guard
    }

    fn fill(&self, text: &str) -> String {
        text.replace("PORT", &self.port.to_string()).replace('\n', "\r\n")
    }

    fn send(&self, text: &str) -> TcpStream {
        let mut guest = patient(TcpStream::connect(self.front.local_addr().unwrap()).unwrap());
        guest.write_all(self.fill(text).as_bytes()).unwrap();
        guest
    }

    fn accept(&self) -> TcpStream {
        let start = std::time::Instant::now();
        loop {
            if let Ok((stream, _)) = self.server.accept() {
                return patient(stream);
            }
            assert!(start.elapsed() < TIMEOUT, "the server saw no connection");
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// The answer to a request that must not reach the server.
    #[track_caller]
    fn refusal(&self, text: &str) -> String {
        let guest = self.send(text);
        // So that the proxy does not linger.
        guest.shutdown(Shutdown::Write).unwrap();
        let answer = rest(guest);
        assert!(self.server.accept().is_err(), "{text:?} reached the server");
        answer
    }

    fn tunnel(&self, target: &str) -> (TcpStream, TcpStream) {
        let mut guest = self.send(&format!("CONNECT {target} HTTP/1.1\n\n"));
        assert!(head(&mut guest).starts_with("HTTP/1.1 200 "));
        (guest, self.accept())
    }
}

fn patient(stream: TcpStream) -> TcpStream {
    stream.set_read_timeout(Some(TIMEOUT)).and(stream.set_nodelay(true)).unwrap();
    stream
}

fn head(stream: &mut TcpStream) -> String {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.extend(take(stream, 1));
    }
    String::from_utf8(head).unwrap()
}

fn take(stream: &mut TcpStream, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    stream.read_exact(&mut bytes).unwrap();
    bytes
}

fn rest(mut stream: TcpStream) -> String {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    String::from_utf8_lossy(&bytes).into()
}

fn reasons(guard: ProxyGuard) -> Vec<RefusalReason> {
    guard.into_report().denials.iter().filter_map(|denial| denial.reason).collect()
}
