//! The service with several tenants: beside a hog, and under load. Every hog is bounded by its limits.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::contenders::TRUE;
use crate::harness::{Server, key_of, tenant};
use crate::http::Client;
use crate::rounds::{REST, Times};
use crate::support::cgroup::OfLauncher;
use crate::support::{process, wait_until};

const CPU_HOG: &str = "for i in $(seq 32); do while :; do :; done & done; wait";
const MEMORY_HOG: &str = "for i in 1 2 3 4 5 6 7 8; do head -c 600M /dev/zero | tail -n 1 >/dev/null; done";
const FORK_HOG: &str = "for i in $(seq 200); do (for j in $(seq 5000); do /usr/bin/true; done) & done; wait";
const OUTPUT_HOG: &str = "head -c 20G /dev/zero";
/// As many as the hog's quota allows.
const HOGS: [&str; 8] = [CPU_HOG, CPU_HOG, MEMORY_HOG, MEMORY_HOG, FORK_HOG, FORK_HOG, FORK_HOG, OUTPUT_HOG];

pub fn fairness() {
    let server = Server::start(&(tenant("hog", "max_concurrent = 8") + &tenant("quiet", "")));
    let jobs = [
        ("/usr/bin/true", json!({"command": [TRUE]}), ""),
        ("print(1)", json!({"language": "python", "code": "print(1)"}), "1\n"),
    ];
    let (mut client, mut times) =
        (Client::new(&server, key_of("quiet")), [(); 2].map(|()| [Times::default(), Times::default()]));
    let mut measure = |times: &mut [Times; 2]| {
        for _ in 0..100 {
            for ((_, job, expected), times) in jobs.iter().zip(&mut *times) {
                std::thread::sleep(REST);
                times.time(|| client.run("/v1/run", job, expected));
            }
        }
    };
    let runs = AtomicUsize::new(0);
    for _ in 0..10 {
        measure(&mut times[0]);
        let is_over = AtomicBool::new(false);
        std::thread::scope(|scope| {
            HOGS.iter().for_each(|line| _ = scope.spawn(|| hog(&server, line, &is_over, &runs)));
            std::thread::sleep(Duration::from_millis(500));
            let measured = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| measure(&mut times[1])));
            is_over.store(true, Relaxed);
            measured.unwrap();
        });
        std::thread::sleep(Duration::from_secs(1));
    }
    println!(
        "\n{:<34} {:>18} {:>18} {:>10}",
        "a quiet tenant: median, p99 (ms)", "alone", "beside the hog", "p99 ratio"
    );
    for (index, (name, ..)) in jobs.iter().enumerate() {
        let [alone, beside] =
            [&times[0][index], &times[1][index]].map(|times| [times.percentile(50), times.percentile(99)]);
        println!(
            "{name:<34} {:>9.2}{:>9.2} {:>9.2}{:>9.2} {:>10.2}",
            alone[0],
            alone[1],
            beside[0],
            beside[1],
            beside[1] / alone[1]
        );
    }
    println!(
        "All {} requests beside the hog succeeded. It made {} runs.",
        times[1][0].0.len() * 2,
        runs.into_inner()
    );
}

fn hog(server: &Server, line: &str, is_over: &AtomicBool, runs: &AtomicUsize) {
    let mut client = Client::new(server, key_of("hog"));
    let job = json!({"command": ["bash", "-c", line], "limits": {"timeout": "2s"}});
    while !is_over.load(Relaxed) {
        if line == OUTPUT_HOG {
            client.drain_events(&job)
        } else {
            drop(client.json("POST", "/v1/run", &job))
        }
        runs.fetch_add(1, Relaxed);
    }
}

pub fn load() {
    const REQUESTS: usize = 50_000;
    let names = ["a", "b", "c", "d"];
    let terms = "max_sandboxes = 125\nmax_concurrent = 8\nmax_queued = 16\nmax_requests_per_second = 100000";
    // The pool empties by itself, so that what is left can be counted.
    let server = Server::start(&format!(
        "[pool]\nidle_timeout = '3s'\n{}",
        names.map(|name| tenant(name, terms)).concat()
    ));
    let client = |index: usize| Client::new(&server, key_of(names[index % 4]));
    let before = footprint(&server);

    let make = |index| {
        let (mut client, name) = (client(index), format!("sandbox {index}"));
        let path = format!(
            "/v1/sandboxes/{}",
            client.json("POST", "/v1/sandboxes", &json!({}))["id"].as_str().unwrap()
        );
        assert_eq!(client.send("PUT", &format!("{path}/files?path=name"), &name).0, 204);
        (path, name)
    };
    let sandboxes = Vec::from_iter((0..500).map(make));
    let (next, start) = (AtomicUsize::new(0), Instant::now());
    let work = |connection: usize| {
        let (mut client, mut times) = (client(connection), Times::default());
        while let number @ ..REQUESTS = next.fetch_add(1, Relaxed) {
            let (path, name) = &sandboxes[number / 8 % 125 * 4 + connection % 4];
            times.time(|| request(&mut client, number, path, name));
        }
        times.0
    };
    let times = std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..64).map(|connection| scope.spawn(move || work(connection))));
        Times(threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect())
    });
    let (seconds, heap) = (start.elapsed().as_secs_f64(), process::heap_kb(server.pid()));
    assert_eq!(client(0).metric("sandboxes"), 500.0);
    sandboxes
        .iter()
        .enumerate()
        .for_each(|(index, (path, _))| assert_eq!(client(index).send("DELETE", path, "").0, 204));

    println!(
        "\n{} requests at 64 connections, with 500 live sandboxes: every answer was right.",
        times.0.len()
    );
    println!(
        "{:.0} a second, median {:.1} ms, p99 {:.1} ms.",
        REQUESTS as f64 / seconds,
        times.percentile(50),
        times.percentile(99)
    );
    let after = footprint(&server);
    println!(
        "Descriptors of the service and of its launcher: {before:?} before, {after:?} after. Its heap was {heap} kB."
    );
    assert_eq!((after, client(0).metric("memory_reserved_bytes")), (before, 0.0));
}

/// Half are commands in the live sandboxes, and each answer is one that no other request has.
fn request(client: &mut Client, number: usize, path: &str, name: &str) {
    let echo = |job: Value| (job, format!("{number}\n"));
    let (route, (job, expected)) = match number % 8 {
        0 => {
            return assert_eq!(
                client.send("GET", &format!("{path}/files?path=name"), ""),
                (200, name.into())
            );
        }
        1 if number % 80 == 1 => {
            ("/v1/run".into(), echo(json!({"language": "python", "code": format!("print({number})")})))
        }
        1..=3 => ("/v1/run".into(), echo(json!({"command": ["echo", number.to_string()]}))),
        _ => (
            format!("{path}/exec"),
            (
                json!({"command": ["cat", "name", "-"], "stdin": number.to_string()}),
                format!("{name}{number}"),
            ),
        ),
    };
    client.run(&route, &job, &expected);
}

/// Waits until no sandbox and no cgroup is left, and counts descriptors.
fn footprint(server: &Server) -> [usize; 2] {
    let threads = std::fs::read_dir(format!("/proc/{}/task", server.pid())).unwrap().flatten();
    let children = String::from_iter(
        threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok()),
    );
    let launcher = children.trim().parse().unwrap();
    std::thread::sleep(Duration::from_secs(4));
    wait_until("nothing is left", || {
        process::children(launcher).is_empty() && OfLauncher::new(launcher).count() == 0
    });
    [server.pid(), launcher].map(process::descriptors)
}
