//! Clients keep working while a seeded series of faults hits the nodes, the database and the store. `history` judges
//! what they saw, and knows nothing of the cluster's insides.

mod clients;
mod history;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, RwLock};
use std::thread::sleep;
use std::time::Duration;

use clients::Clients;
use history::{History, MAX_CONCURRENT, MAX_SANDBOXES, MAX_SNAPSHOT_BYTES, seconds_now};
use rustix::process::Signal;

use crate::backends::{Postgres, Seaweed, are_installed, free_port};
use crate::harness::Server;
use crate::link::Link;
use crate::setup::{both, tenant};
use crate::support::wait_until;
use crate::{Backends, SHORT_LEASE};

#[derive(Debug, Clone, Copy)]
enum Fault {
    Kill,
    Pause,
    CutOff,
    Drain,
    CrashDatabase,
    RestartStore,
}

const ALL_FAULTS: [Fault; 6] =
    [Fault::Kill, Fault::Pause, Fault::CutOff, Fault::Drain, Fault::CrashDatabase, Fault::RestartStore];

struct Node {
    server: Server,
    /// To the database, and from the other nodes.
    links: [Link; 2],
}

struct Rig {
    nodes: [Node; 3],
    cluster: Backends,
    postgres: Postgres,
    /// A restart takes 20 seconds, so a short run has the shared store and closes its link instead.
    own_store: Option<Seaweed>,
    store_link: Link,
}

impl Rig {
    fn new(own_store: Option<Seaweed>) -> Self {
        let postgres = Postgres::new("");
        let cluster = own_store.as_ref().map_or_else(
            || Backends::new().with_database_on(&postgres),
            |store| Backends::on(&postgres, store),
        );
        let store_link = Link::to(cluster.store_port);
        let cluster = Backends { store_port: store_link.port, ..cluster };
        let caps = format!("max_sandboxes = {MAX_SANDBOXES}\nmax_snapshot_bytes = {MAX_SNAPSHOT_BYTES}");
        let tenants = both(&format!("max_concurrent = {MAX_CONCURRENT}"))
            + &tenant("saver", "max_sandboxes = 1000")
            + &tenant("greedy", &caps);
        let nodes = [(); 3].map(|()| {
            let port = free_port();
            let links = [cluster.database_port, port].map(Link::to);
            let own = format!(
                "cluster.peer_listen = '127.0.0.1:{port}'\ncluster.advertise = '127.0.0.1:{}'",
                links[1].port
            );
            Node { server: cluster.through(&links[0]).node(&own, &format!("{SHORT_LEASE}{tenants}")), links }
        });
        Self { nodes, cluster, postgres, own_store, store_link }
    }

    fn inflict(&mut self, fault: Fault, victim: usize, clients: &Clients) {
        let Node { server, links } = &mut self.nodes[victim];
        let id = self.cluster.sql(&format!(
            "SELECT id FROM nodes WHERE address = '127.0.0.1:{}' ORDER BY started DESC LIMIT 1",
            links[1].port
        ));
        let until_replaced = || {
            wait_until("the node is removed", || {
                self.cluster.sql(&format!("SELECT count(*) FROM nodes WHERE id = '{id}'")) == "0"
            });
            // For another node to run its jobs again, and for a client to read their results.
            sleep(Duration::from_secs(2));
        };
        match fault {
            Fault::Kill | Fault::Drain => {
                server.signal(if let Fault::Kill = fault { Signal::KILL } else { Signal::TERM });
                server.wait();
                server.launch(server.serve());
                clients.addresses.write().unwrap()[victim] = server.address().into();
            }
            Fault::Pause => {
                server.signal(Signal::STOP);
                until_replaced();
                server.signal(Signal::CONT);
            }
            Fault::CutOff => {
                links[0].cut_at_next("end_job");
                // An idle node ends no job.
                (0..200).find(|_| (sleep(Duration::from_millis(10)), links[0].is_holding("end_job")).1);
                links.iter().for_each(Link::cut);
                until_replaced();
                links.iter().for_each(Link::mend);
            }
            Fault::CrashDatabase => {
                let from = seconds_now();
                self.postgres.crash();
                self.postgres.start();
                clients.history.lock().unwrap().database_crashes.push((from, seconds_now()));
            }
            Fault::RestartStore if let Some(store) = &mut self.own_store => {
                store.stop();
                store.start();
            }
            Fault::RestartStore => {
                self.store_link.close();
                sleep(Duration::from_secs(1));
                self.store_link.mend();
            }
        }
        wait_until("all nodes are back", || {
            self.nodes.iter().all(|node| node.server.metric("cluster_lease_valid") == 1.0)
        });
    }

    /// Goes through `faults`, shuffled, until `is_enough`. Returns what the checker finds.
    fn run(&mut self, faults: &[Fault], is_enough: impl Fn(&History) -> bool) -> Vec<String> {
        let seed = std::env::var("STOCKADE_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
        let (mut random, mut faults, mut count) = (fastrand::Rng::with_seed(seed), faults.to_vec(), 0);
        let addresses = RwLock::new(self.nodes.each_ref().map(|node| node.server.address().into()));
        let clients = Clients { addresses, history: Mutex::default(), is_over: AtomicBool::new(false) };
        std::thread::scope(|scope| {
            clients.start(scope, &mut random);
            let faulting = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                loop {
                    random.shuffle(&mut faults);
                    for fault in &faults {
                        sleep(Duration::from_millis(random.u64(300..1500)));
                        self.inflict(*fault, random.usize(..3), &clients);
                        count += 1;
                    }
                    let seen = clients.history.lock().unwrap();
                    if is_enough(&seen) && (seen.has_reached_the_cap() || count >= 18) {
                        break;
                    }
                }
            }));
            clients.is_over.store(true, Ordering::Relaxed);
            faulting.unwrap();
        });
        clients.read_everything_again();
        let history = clients.history.into_inner().unwrap();
        println!("seed {seed}, {count} faults: {history}");
        history.check()
    }
}

#[test]
fn a_short_run_with_each_fault_breaks_no_promise() {
    if are_installed() {
        assert_eq!(
            Rig::new(None).run(&ALL_FAULTS, |seen| seen.jobs.len() >= 100 && seen.snapshots.len() >= 10),
            [""; 0]
        );
    }
}

#[test]
#[ignore = "it takes a quarter of an hour"]
fn release_tier_ten_thousand_jobs_and_five_hundred_saves_break_no_promise() {
    if are_installed() {
        assert_eq!(
            Rig::new(Some(Seaweed::new()))
                .run(&ALL_FAULTS, |seen| seen.jobs.len() >= 10_000 && seen.snapshots.len() >= 500),
            [""; 0]
        );
    }
}

#[test]
#[ignore = "it takes a minute"]
fn release_tier_the_checker_finds_two_results_once_the_fence_is_removed() {
    if !are_installed() {
        return;
    }
    let mut rig = Rig::new(None);
    let fenced = rig.cluster.sql("SELECT pg_get_functiondef('end_job'::regproc)");
    let unfenced = fenced.replace(" AND node = _node AND token = _token AND state = 'running'", "");
    assert_ne!(fenced, unfenced);
    rig.cluster.sql(&unfenced);
    let found = rig.run(&[Fault::CutOff; 5], |_| true);
    assert!(found.iter().any(|finding| finding.contains("two results")), "{found:?}");
}
