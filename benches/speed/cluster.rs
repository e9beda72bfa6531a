//! What being a node costs a request, and what many nodes cost the database.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::backends::{Backends, Postgres, are_installed, start_both};
use crate::contenders::TRUE;
use crate::harness::{Server, key_of};
use crate::http::Client;
use crate::rounds::{Contender, REST, Rounds};
use crate::{setup, support};

const NODES: usize = 200;
const TENANTS: usize = 20;
const PHASE: Duration = Duration::from_secs(60);

fn launched(backends: Option<&Backends>, config: &str) -> Server {
    let mut server = setup::prepared();
    backends.inspect(|backends| backends.enrol(&mut server));
    let serve = server.configure(config).serve();
    server.launch(serve);
    server
}

pub fn latency() {
    if !are_installed() {
        return;
    }
    let (postgres, seaweed) = start_both("");
    let (backends, config) = (Backends::on(&postgres, &seaweed), setup::tenant("acme", ""));
    let [lone, owner, other] =
        [None, Some(&backends), Some(&backends)].map(|backends| launched(backends, &config));
    let (client, job) = (|server| Client::new(server, key_of("acme")), json!({"command": [TRUE]}));
    let sandbox = client(&owner).json("POST", "/v1/sandboxes", &json!({}));
    let exec = format!("/v1/sandboxes/{}/exec", sandbox["id"].as_str().unwrap());
    let contender = |name, server, path| -> Contender<'_> {
        let (mut client, job) = (client(server), &job);
        (name, Box::new(move || client.run(path, job, "")))
    };
    // After the longest pause, the node has given its grant back.
    for (title, pause, rounds, runs_per_turn) in [
        ("back to back", Duration::ZERO, 30, 10),
        ("spaced", REST, 20, 10),
        ("2.5 s apart", REST * 50, 21, 1),
    ] {
        let rounds = Rounds { rounds, runs_per_turn, pause };
        rounds.compare(
            &format!("a run, {title}"),
            1,
            &mut [contender("a lone host", &lone, "/v1/run"), contender("a node", &owner, "/v1/run")],
        );
        if runs_per_turn > 1 {
            rounds.compare(
                &format!("a command, {title}"),
                1,
                &mut [contender("local", &owner, &exec), contender("forwarded", &other, &exec)],
            );
        }
    }
}

/// Each node is a whole `stockade serve`, with no pool.
pub fn database_load() {
    if !are_installed() {
        return;
    }
    support::raise_open_file_limit();
    let (postgres, seaweed) =
        start_both("max_connections = 2000\nshared_preload_libraries = 'pg_stat_statements'\n");
    let backends = Backends::on(&postgres, &seaweed);
    backends.sql("CREATE EXTENSION pg_stat_statements");
    let tenants = String::from_iter((0..TENANTS).map(|number| setup::tenant(&format!("t{number}"), "")));
    let nodes =
        Vec::from_iter((0..NODES).map(|_| launched(Some(&backends), &format!("pool.size = 0\n{tenants}"))));
    // Until the connections that only the start needed have been closed.
    std::thread::sleep(Duration::from_secs(35));
    let any = || {
        Client::new(fastrand::choice(&nodes).unwrap(), key_of(&format!("t{}", fastrand::usize(..TENANTS))))
    };
    let job = json!({"command": [TRUE]});
    let phase = |title: &str, per_second: u32, request: &dyn Fn()| {
        backends.sql("SELECT pg_stat_statements_reset()");
        let (start, cpu, log) =
            (Instant::now(), cpu_seconds(&postgres), backends.sql("SELECT pg_current_wal_insert_lsn()"));
        for count in 1..=per_second * 60 {
            request();
            std::thread::sleep((PHASE * count / (per_second * 60)).saturating_sub(start.elapsed()));
        }
        let (seconds, cpu) = (start.elapsed().as_secs_f64(), cpu_seconds(&postgres) - cpu);
        let totals = backends.sql(&format!(
            "SELECT format('%s statements and %s KiB of log a second, %s connections, %s nodes',
                round(sum(calls) / {seconds}), round((pg_current_wal_insert_lsn() - '{log}') / 1024 / {seconds}),
                (SELECT count(*) FROM pg_stat_activity WHERE application_name = 'stockade'), (SELECT count(*) FROM nodes))
             FROM pg_stat_statements"
        ));
        println!("\n{NODES} nodes, {title}: {totals}, {:.3} cores", cpu / seconds);
        println!("{}", backends.sql(&format!(
            "SELECT format('%8s a second, %6s ms each: %s', round(calls / {seconds}, 1), round(mean_exec_time::numeric, 2),
                           left(regexp_replace(query, '\\s+', ' ', 'g'), 70))
             FROM pg_stat_statements WHERE calls > {seconds} / 2 ORDER BY calls DESC"
        )));
    };
    phase("idle", 1, &|| ());
    phase("20 runs a second", 20, &|| any().run("/v1/run", &job, ""));
    phase("20 stored jobs a second", 20, &|| drop(any().json("POST", "/v1/jobs", &json!({"run": job}))));
    assert_eq!(
        backends
            .sql("SELECT count(*) FROM jobs WHERE state <> 'finished' AND created < now() - interval '5 s'"),
        "0"
    );
    assert!(nodes.iter().all(|node| node.said("removed this node").is_none()));
}

/// Of the server and all its children, live or not.
fn cpu_seconds(postgres: &Postgres) -> f64 {
    let pids = std::fs::read_to_string(postgres.folder().join("data/postmaster.pid")).unwrap();
    let server = pids.lines().next().unwrap().parse().unwrap();
    let ticks = |pid: u32| -> Option<u64> {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        stat.rsplit_once(") ")?.1.split(' ').skip(11).take(4).map(|ticks| ticks.parse::<u64>().ok()).sum()
    };
    let total: u64 = support::process::children(server).into_iter().chain([server]).filter_map(ticks).sum();
    total as f64 / nix::unistd::sysconf(nix::unistd::SysconfVar::CLK_TCK).unwrap().unwrap() as f64
}
