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
    let outside =
        HostNetwork { upstream: Arc::default(), lookups: Lookups::default(), ..HostNetwork::default() };
    let sandbox_of = |group, expected| {
        let rig = Rig::with(&[], |router, _| {
            *router = Arc::into_inner(Proxy::new(&policy, &outside, group, None).router).unwrap();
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
    let denials = guard.into_denials();
    assert_eq!((denials.len(), denials.iter().map(|denial| denial.count).sum()), (MAX_DENIALS + 1, 50_u64));
    assert_eq!(reasons(rig.guard()), []);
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
