//! Running `/usr/bin/true`: how long it takes, where the time goes, and how many runs fit in a second.

use std::time::{Duration, Instant};

use serde_json::json;
use stockade::{Command, Policy, Pool};

use crate::contenders::{Library, TRUE, bubblewrap, command, finish, nsjail, stockade_exec};
use crate::http::plain_server;
use crate::rounds::{Contender, REST, Rounds, Times};

pub fn latency() {
    let (cold, pooled) = (Library::new(|builder| builder), Library::new(|builder| builder.pool(Pool::new())));
    let (_server, mut client) = plain_server("", |_| ());
    let (policy, job) = (Policy::default(), json!({"command": [TRUE]}));
    let mut contenders: Vec<Contender<'_>> = vec![
        ("bubblewrap", Box::new(|| finish(&mut command(&bubblewrap())))),
        ("bare exec", Box::new(|| finish(&mut command(&[TRUE])))),
        ("stockade exec", Box::new(|| finish(stockade_exec().args(["--", TRUE])))),
        ("library, cold", Box::new(|| drop(cold.run(&policy, Command::new(TRUE))))),
        ("library, from the pool", Box::new(|| drop(pooled.run(&policy, Command::new(TRUE))))),
        ("POST /v1/run, from the pool", Box::new(|| client.run("/v1/run", &job, ""))),
    ];
    contenders.extend(
        nsjail().map(|argv| -> Contender<'_> { ("nsjail", Box::new(move || finish(&mut command(&argv)))) }),
    );
    for (title, pause, rounds) in [("back to back", Duration::ZERO, 15), ("after 50 ms idle", REST, 10)] {
        Rounds { rounds, runs_per_turn: 10, pause }.compare(title, 2, &mut contenders);
    }
}

/// The public calls that `Stockade::run` is made of, one at a time. `run` overlaps the first two and skips the last.
pub fn steps() {
    let names =
        ["start the launcher", "build the sandbox", "start the command", "run and report", "clear away"];
    let (policy, mut columns) = (Policy::default(), [(); 2].map(|()| names.map(|_| Times::default())));
    for round in 0..20 {
        let ([launch, build, start, run, clear], is_pooled) = (&mut columns[round % 2], round % 2 == 1);
        let library = launch
            .time(|| Library::new(|builder| if is_pooled { builder.pool(Pool::new()) } else { builder }));
        let (Library { runtime, stockade }, task) = (&library, Command::new(TRUE).into());
        for _ in 0..10 {
            std::thread::sleep(REST);
            let sandbox = build.time(|| runtime.block_on(stockade.sandbox_for(&policy, &task))).unwrap();
            let child = start.time(|| runtime.block_on(sandbox.spawn(Command::new(TRUE)))).unwrap();
            assert!(run.time(|| runtime.block_on(child.wait())).unwrap().success());
            clear.time(|| runtime.block_on(sandbox.stop()));
        }
    }
    println!("\n{:<34} {:>9} {:>9}", "steps, median ms", "cold", "pooled");
    for (index, name) in names.iter().enumerate() {
        println!(
            "{name:<34} {:>9.2} {:>9.2}",
            columns[0][index].percentile(50),
            columns[1][index].percentile(50)
        );
    }
}

pub fn sustained() {
    let (cold, pooled) = (Library::new(|builder| builder), Library::new(|builder| builder.pool(Pool::new())));
    let of_library = |library: &Library| {
        let (library, policy) = (library.another(), Policy::default());
        move || drop(library.run(&policy, Command::new(TRUE)))
    };
    println!(
        "\n{:<34} {:>10} {:>10} {:>10} {:>14}",
        "runs a second", "bubblewrap", "cold", "pool", "× bubblewrap"
    );
    for at_once in [2, 8] {
        let mut rates = [(); 3].map(|()| Vec::new());
        for _ in 0..5 {
            rates[0].push(rate(at_once, || || finish(&mut command(&bubblewrap()))));
            rates[1].push(rate(at_once, || of_library(&cold)));
            rates[2].push(rate(at_once, || of_library(&pooled)));
        }
        let [base, cold, pooled] = rates.map(|mut rates| *rates.select_nth_unstable_by(2, f64::total_cmp).1);
        let title = format!("{at_once} at a time");
        println!(
            "{title:<34} {base:>10.0} {cold:>10.0} {pooled:>10.0} {:>8.2}, {:.2}",
            cold / base,
            pooled / base
        );
    }
}

fn rate<F: FnMut() + Send>(at_once: usize, worker: impl Fn() -> F) -> f64 {
    std::thread::sleep(4 * REST);
    let (workers, start) = (Vec::from_iter((0..at_once).map(|_| worker())), Instant::now());
    let count = |mut run: F| {
        std::iter::repeat_with(&mut run).take_while(|()| start.elapsed().as_secs() < 1).count() + 1
    };
    let runs: usize = std::thread::scope(|scope| {
        let threads = Vec::from_iter(workers.into_iter().map(|run| scope.spawn(|| count(run))));
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    runs as f64 / start.elapsed().as_secs_f64()
}

/// The whole host's CPU time for each run, with the kernel's deferred clean-up. Each contender has a stretch to
/// itself, for a profiler.
pub fn cpu() {
    const RUNS: u32 = 1000;
    let (library, policy) = (Library::new(|builder| builder), Policy::default());
    let contenders: [Contender<'_>; 3] = [
        ("bubblewrap", Box::new(|| finish(&mut command(&bubblewrap())))),
        ("library, cold", Box::new(|| drop(library.run(&policy, Command::new(TRUE))))),
        ("stockade exec", Box::new(|| finish(stockade_exec().args(["--", TRUE])))),
    ];
    println!("\nCPU ms for each run");
    for (name, mut run) in contenders {
        let before = busy_ms();
        (0..RUNS).for_each(|_| run());
        std::thread::sleep(Duration::from_secs(1));
        println!("{name:<34} {:>9.2}", (busy_ms() - before) / f64::from(RUNS));
    }
}

/// Idle time is measured exactly, where busy time is only sampled.
fn busy_ms() -> f64 {
    let uptime = std::fs::read_to_string("/proc/uptime").unwrap();
    let (up, idle) = uptime.trim().split_once(' ').unwrap();
    let cores = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN).unwrap().unwrap() as f64;
    (up.parse::<f64>().unwrap() * cores - idle.parse::<f64>().unwrap()) * 1000.0
}
