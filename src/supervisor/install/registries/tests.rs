//! Which hosts are opened. No name is looked up, and only the test's own listener is connected to.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use super::*;
use crate::packages::PackageSources;
use crate::policy::packages::PackageSource;

async fn routes(sources_of: impl Fn(Manager) -> Result<PackageSources>) -> GuestRoutes {
    let parent = std::env::var_os("STOCKADE_TEST_CGROUP").filter(|path| !path.is_empty());
    let builder = parent.into_iter().fold(Stockade::builder(), crate::Builder::cgroup_parent);
    GuestRoutes::new(builder.build().await.unwrap(), Policy::default(), Registries::new(sources_of).into())
}

async fn opened(routes: &GuestRoutes, target: &str) -> Vec<String> {
    routes.widened(&routes.policy, &Target::parse(target, Some(443)).unwrap()).await.allowed_hosts()
}

#[tokio::test]
async fn with_no_settings_each_manager_is_asked_for_its_own_hosts() {
    let routes = routes(|_| Ok(PackageSources { with_default: true, ..PackageSources::default() })).await;
    let is_installed = |manager| language_of(&routes.stockade, manager).unwrap().locate().is_ok();
    let counts = [(Manager::Pip, 2), (Manager::Npm, 1), (Manager::Cargo, 1)];
    let count: usize = counts.into_iter().filter(|(manager, _)| is_installed(*manager)).map(|it| it.1).sum();
    let hosts = opened(&routes, "a.test").await;
    assert!(hosts.len() == count && hosts.iter().all(|host| host.ends_with(":443")), "{hosts:?}");
}

#[tokio::test]
async fn cargos_index_is_asked_for_its_download_host_once_it_has_been_used() {
    let listener = TcpListener::bind("127.0.0.2:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).count();
        stream.write_all(b"HTTP/1.0 200 OK\r\n\r\n{\"dl\": \"https://files.test/{crate}\"}").unwrap();
    });
    let list = vec![("own".into(), PackageSource::parse(&format!("http://{address}/")).unwrap())];
    let routes = routes(|manager| match manager {
        Manager::Cargo => Ok(PackageSources { list: list.clone(), ..PackageSources::default() }),
        _ => Err(Error::policy("unusable")),
    })
    .await;
    for target in ["files.test", &address] {
        assert_eq!(opened(&routes, target).await, [&*address]);
    }
    assert_eq!(opened(&routes, "files.test").await, [&address, "files.test:443"]);
}

#[test]
fn a_download_host_that_an_index_names_is_public_or_its_sibling() {
    let index = Index::parse("https://index.a.test/").unwrap();
    let addresses = ["11.0.0.0", "10.0.0.1", "127.0.0.1", "169.254.0.1"];
    for (host, count) in [("files.a.test", 2), ("files.b.test", 1), ("localhost", 1), ("10.0.0.1", 0)] {
        let downloads = Index::parse(&format!("https://{host}")).unwrap();
        let policy = allow_downloads(Policy::default(), &index, &downloads);
        let target = Target::parse(host, Some(443)).unwrap();
        let admits = |text: &&str| policy.allowlist().admits(&target, text.parse().unwrap());
        assert_eq!(Vec::from_iter(addresses.into_iter().filter(admits)), addresses[..count], "{host}");
    }
}
