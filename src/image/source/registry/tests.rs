//! What the command cannot show: a name that is not trusted, credentials from the caller, and stalls.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::*;
use crate::Policy;
use crate::image::Reference;
use crate::image::source::tests::{access, assert_fails};

const NOT_FOUND: &str = "HTTP/1.1 404 X\r\n\r\n";

struct Server {
    address: String,
    /// What each connection sent first.
    received: Arc<Mutex<Vec<String>>>,
    _task: JoinSet<()>,
}

impl Server {
    /// Sends `answer` to each request, and then a byte now and then until the client goes.
    async fn start(answer: &'static str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, received) =
            (listener.local_addr().unwrap().to_string(), Arc::<Mutex<Vec<_>>>::default());
        let (mut task, log) = (JoinSet::new(), received.clone());
        task.spawn(async move {
            while let Ok((mut stream, _)) = listener.accept().await {
                let mut request = Vec::with_capacity(4096);
                stream.read_buf(&mut request).await.unwrap();
                log.lock().unwrap().push(String::from_utf8_lossy(&request).into());
                if request.starts_with(b"GET") {
                    tokio::spawn(trickle(stream, answer));
                }
            }
        });
        Self { address, received, _task: task }
    }

    async fn open(&self, access: &RegistryAccess) -> Result<Source> {
        connect(&self.address, access, None).await?.into_source().await
    }

    fn take_received(&self) -> Vec<String> {
        std::mem::take(&mut *self.received.lock().unwrap())
    }
}

async fn connect(registry: &str, access: &RegistryAccess, proxy: Option<String>) -> Result<Registry> {
    let Reference::Registry(reference) = Reference::parse(&format!("{registry}/app"))? else { panic!() };
    Registry::connect(&reference, access, Dialer::on_loopback(proxy)).await
}

async fn trickle(mut stream: TcpStream, answer: &str) -> std::io::Result<()> {
    stream.write_all(answer.as_bytes()).await?;
    loop {
        tokio::time::sleep(Duration::from_millis(10)).await;
        stream.write_all(b"x").await?;
    }
}

#[tokio::test]
async fn a_name_that_is_not_trusted_reaches_loopback_only_through_allow_private() {
    let server = Server::start(NOT_FOUND).await;
    let untrusted = |policy| RegistryAccess { policy, is_name_trusted: false, ..access() };
    for policy in [Policy::default(), Policy::default().allow_host(&server.address)] {
        assert_fails(server.open(&untrusted(policy)).await, "refused a connection");
    }
    assert!(server.take_received().is_empty());
    assert_fails(server.open(&untrusted(Policy::default().allow_private_host(&server.address))).await, "404");
    assert_fails(server.open(&access()).await, "404");
}

#[tokio::test]
async fn plain_http_is_only_for_loopback_and_private_hosts() {
    let server = Server::start(NOT_FOUND).await;
    let name = server.address.replace("127.0.0.1", "registry.test");
    let registry = connect(&name, &access(), None).await.unwrap();
    let plain = Url::parse(&format!("http://{name}/token")).unwrap();
    assert_fails(registry.client.get(&plain, "*/*", None).await.map(drop), "plain HTTP is only for");
    assert_fails(registry.into_source().await, "TLS handshake");
    assert!(!server.take_received().iter().any(|sent| sent.starts_with("GET")));

    let private = RegistryAccess { policy: Policy::default().allow_private_host(&name), ..access() };
    assert_fails(connect(&name, &private, None).await.unwrap().into_source().await, "404");
}

#[tokio::test]
async fn the_hosts_proxy_carries_a_pull() {
    let (proxy, server) = (Server::start(NOT_FOUND).await, Server::start(NOT_FOUND).await);
    let name = server.address.replace("127.0.0.1", "registry.test");
    let private = RegistryAccess { policy: Policy::default().allow_private_host(&name), ..access() };
    let registry = connect(&name, &private, Some(format!("http://a:b@{}", proxy.address))).await.unwrap();
    assert_fails(registry.into_source().await, "404");
    let [tunnel, plain] = &proxy.take_received()[..] else { panic!() };
    assert!(tunnel.starts_with(&format!("CONNECT {name} ")), "{tunnel}");
    assert!(plain.starts_with(&format!("GET http://{name}/v2/app/manifests/latest ")), "{plain}");
    assert!([tunnel, plain].iter().all(|sent| sent.contains("uthorization: Basic YTpi\r\n")));
    assert!(server.take_received().is_empty());
}

#[tokio::test]
async fn a_registry_gets_its_own_credentials_and_only_when_it_asks() {
    let server = Server::start("HTTP/1.1 401 X\r\nWWW-Authenticate: Basic realm=\"a\"\r\n\r\n").await;
    let authorizations = || {
        let received = server.take_received();
        let requests = received.iter().filter(|request| request.starts_with("GET"));
        Vec::from_iter(
            requests.map(|request| request.split("authorization: ").nth(1).map(|rest| rest[..10].to_owned())),
        )
    };
    let mut access = access();
    assert_fails(server.open(&access).await, "it needs credentials");
    assert_eq!(authorizations(), [None]);
    access.credentials.push((server.address.clone(), "a".into(), "b".into()));
    assert_fails(server.open(&access).await, "the credentials are wrong");
    assert_eq!(authorizations(), [None, Some("Basic YTpi".into())]);
}

#[tokio::test]
async fn a_registry_that_only_trickles_is_given_up() {
    for answer in ["HTTP/1.1 200 X\r\nHeader: ", "HTTP/1.1 200 X\r\n\r\n"] {
        let server = Server::start(answer).await;
        let mut registry = connect(&server.address, &access(), None).await.unwrap();
        registry.client.stall_timeout = Duration::from_millis(100);
        assert_fails(registry.into_source().await, "stalled for 100ms");
    }
}
