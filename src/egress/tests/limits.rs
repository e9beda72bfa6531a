//! What one sandbox can hold, and for how long.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;

const LISTED: [&str; 2] = ["a.test:PORT", "127.0.0.2:PORT"];
const MOMENT: Duration = Duration::from_millis(100);

#[test]
fn a_connection_over_the_cap_waits_for_a_place() {
    let rig = Rig::with(&LISTED, |_, limits| limits.connections = 2);
    let _visit = rig.guard();
    let (first, _second) = (rig.tunnel("a.test:PORT"), rig.tunnel("a.test:PORT"));
    let mut third = rig.send("CONNECT a.test:PORT HTTP/1.1\n\n");
    std::thread::sleep(MOMENT);
    assert!(rig.server.accept().is_err());
    drop(first);
    assert!(head(&mut third).contains(" 200 "));
}

#[test]
fn a_request_that_the_guest_gave_up_on_yields_its_place() {
    let rig = Rig::with(&LISTED, |_, limits| (limits.connections, limits.half_closed) = (2, MOMENT));
    let _visit = rig.guard();
    let request = || (rig.send("GET http://a.test:PORT/ HTTP/1.1\n\n"), rig.accept());
    let ((waiting, mut slow), (abandoned, _silent)) = (request(), request());
    drop(abandoned);
    let _third = rig.tunnel("a.test:PORT");
    head(&mut slow);
    slow.write_all(b"HTTP/1.1 204 \r\n\r\n").and(slow.shutdown(Shutdown::Write)).unwrap();
    assert!(rest(waiting).starts_with("HTTP/1.1 204 "));
}

#[test]
fn a_slow_head_and_an_idle_tunnel_are_closed() {
    let rig = Rig::with(&LISTED, |_, limits| limits.head = MOMENT);
    let _visit = rig.guard();
    assert!(rest(rig.send("GET ")).starts_with("HTTP/1.1 408 "));
    let rig = Rig::with(&LISTED, |_, limits| limits.idle = MOMENT * 10);
    let _visit = rig.guard();
    let (guest, server) = rig.tunnel("a.test:PORT");
    assert_eq!([rest(guest), rest(server)], ["", ""]);
}

#[test]
fn lookups_that_hang_are_capped_and_hold_up_no_end() {
    static STARTED: AtomicUsize = AtomicUsize::new(0);
    static GATE: Mutex<()> = Mutex::new(());
    let _closed = lock(&GATE);
    let rig = Rig::with(&LISTED, |router, _| {
        router.resolver = |_| {
            STARTED.fetch_add(1, Ordering::SeqCst);
            drop(lock(&GATE));
            Ok(Vec::new())
        };
    });
    for _command in 0..2 {
        let _visit = rig.guard();
        let _guests = [(); 10].map(|()| rig.send("CONNECT a.test:PORT HTTP/1.1\n\n"));
        rig.tunnel("127.0.0.2:PORT");
        std::thread::sleep(MOMENT);
    }
    assert!((1..=route::MAX_LOOKUPS).contains(&STARTED.load(Ordering::SeqCst)));
}

#[test]
fn lookups_that_outlast_their_sandboxes_are_capped_for_each_group() {
    static STARTED: AtomicUsize = AtomicUsize::new(0);
    static GATE: Mutex<()> = Mutex::new(());
    let (_closed, policy) = (lock(&GATE), Policy::default().allow_host("a.test"));
    let outside = Arc::new(HostNetwork::default());
    let sandbox_of = |group, expected| {
        let rig = Rig::with(&[], |router, _| {
            let egress = Egress::new(&policy, Arc::default(), outside.clone(), group, None);
            *router = Arc::into_inner(egress.broker).unwrap().router;
            router.resolver = |_| {
                STARTED.fetch_add(1, Ordering::SeqCst);
                drop(lock(&GATE));
                Ok(Vec::new())
            };
        });
        let (_visit, start) = (rig.guard(), std::time::Instant::now());
        let _guests = [(); route::MAX_LOOKUPS].map(|()| rig.send("CONNECT a.test:443 HTTP/1.1\n\n"));
        // The answer comes after those requests have been taken.
        rig.refusal("CONNECT b.test:443 HTTP/1.1\n\n");
        while STARTED.load(Ordering::SeqCst) < expected && start.elapsed() < TIMEOUT {
            std::thread::yield_now();
        }
    };
    let most = route::MAX_GROUP_LOOKUPS;
    (1..most).for_each(|count| sandbox_of(Some(1), most.min(count * route::MAX_LOOKUPS)));
    sandbox_of(Some(2), most + route::MAX_LOOKUPS);
    std::thread::sleep(MOMENT);
    assert_eq!(STARTED.load(Ordering::SeqCst), most + route::MAX_LOOKUPS);
}

#[test]
fn refusals_are_all_counted_and_only_some_are_named() {
    let rig = Rig::new();
    let guard = rig.guard();
    (0..50).for_each(|index| drop(rig.refusal(&format!("CONNECT x{index}.test:PORT HTTP/1.1\n\n"))));
    let denials = guard.into_report().denials;
    assert_eq!(
        (denials.len(), denials.iter().map(|denial| denial.count).sum()),
        (counts::MAX_DENIALS + 1, 50_u64)
    );
    assert_eq!(reasons(rig.guard()), []);
}

#[test]
fn a_proxy_that_was_taken_over_gets_no_other_host_and_no_other_secret() {
    use proxy::protocol::{Opened, Request, SecretValues, Traffic};

    let server = TcpListener::bind((IpAddr::from(SERVER), 0)).unwrap();
    let own = server.local_addr().unwrap().to_string();
    let secret = |host: &str| crate::Secret::from_value("value").host(host);
    let policy = Policy::default().secret("OWN", secret(&own)).secret("OTHER", secret("a.test"));
    let secrets = policy.secrets().iter().map(|(name, secret)| LoadedSecret {
        name: name.clone(),
        secret: secret.clone(),
        provider: crate::policy::secrets::Provider(Arc::new(|_| Some("value".into()))),
    });
    let broker = Egress::new(&policy, secrets.collect(), Arc::default(), None, None).broker;
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let connect = || {
        let ((ours, theirs), broker) = (crate::wire::Channel::pair().unwrap(), broker.clone());
        runtime.spawn(async move { broker.serve(theirs).await });
        ours
    };
    let open = |channel: &crate::wire::Channel, target: &str| {
        channel.send(&Request::Open(target.to_owned().try_into().unwrap(), Traffic::Tunnel), &[]).unwrap();
        let answer = channel.receive::<Result<Opened, ProxyError>>().unwrap().unwrap();
        (answer.message.is_ok(), answer.fds.len())
    };
    let names = |channel: &crate::wire::Channel| {
        channel.send(&Request::Secrets { used: vec!["OTHER".into()] }, &[]).unwrap();
        let answer = channel.receive::<SecretValues>().unwrap();
        answer.map(|answer| Vec::from_iter(answer.message.current.into_iter().map(|secret| secret.name)))
    };
    let channel = connect();
    assert_eq!(open(&channel, "127.0.0.2:1"), (false, 0));
    assert_eq!(names(&channel), None);
    let channel = connect();
    assert_eq!(open(&channel, &own), (true, 1));
    assert_eq!(names(&channel).unwrap(), ["OWN"]);
    channel.send(&Request::Refused("\x1b[2J".into(), RefusalReason::NotListed), &[]).unwrap();
    assert!(channel.receive::<()>().unwrap().is_none());
}

#[test]
fn connections_end_with_the_last_command_and_not_before() {
    let rig = Rig::new();
    let (first, second) = (rig.guard(), rig.guard());
    let (mut guest, mut server) = rig.tunnel("a.test:PORT");
    drop(first);
    guest.write_all(b"x").unwrap();
    assert_eq!(take(&mut server, 1), b"x");
    drop(second);
    assert_eq!(rest(server), "");
}
