//! The launcher that the command forks, and what it leaves to do after the command has exited.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Stdio;

use crate::harness::{Launch, Scene};
use crate::support::cgroup::OfLauncher;
use crate::support::{self, process, wait_until};

const CANARIES: [&str; 3] = ["canary-in-an-argument", "canary-in-a-variable", "canary-in-a-policy"];

/// Each range of its memory that it can write, and its name.
fn writable_memory(pid: u32) -> Vec<(u64, u64, String)> {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let range = |line: &str| {
        let words = Vec::from_iter(line.split_whitespace());
        let (start, end) = words[0].split_once('-').unwrap();
        let [start, end] = [start, end].map(|address| u64::from_str_radix(address, 16).unwrap());
        words[1].starts_with("rw").then(|| (start, end, words.get(5).unwrap_or(&"").to_string()))
    };
    maps.lines().filter_map(range).collect()
}

fn canaries_in(pid: u32) -> [bool; 3] {
    let (memory, mut text) = (File::open(format!("/proc/{pid}/mem")).unwrap(), String::new());
    for (start, end, _) in writable_memory(pid) {
        let mut bytes = vec![0; usize::try_from(end - start).unwrap()];
        memory.read_exact_at(&mut bytes, start).unwrap();
        text += &String::from_utf8_lossy(&bytes);
    }
    CANARIES.map(|canary| text.contains(canary))
}

#[test]
fn needs_root_neither_the_launcher_nor_init_has_any_of_the_commands_input() {
    if !support::is_root() {
        return support::skip("only root can read init's memory");
    }
    let scene = Scene::new();
    scene.write("own.toml", format!("env.FROM_POLICY = {:?}", CANARIES[2]));
    let mut command = scene.shell("--policy own.toml", "tr '\\0' . </proc/1/cmdline; echo; cat");
    let mut running = command.arg(CANARIES[0]).env("UNRELATED", CANARIES[1]).stdin(Stdio::piped()).start();
    assert_eq!(running.line(), "stockade-launcher.\n");

    let supervisor = running.child.id();
    let launcher = process::children(supervisor)[0];
    let init = process::children(launcher)[0];
    assert_eq!([supervisor, launcher, init].map(canaries_in), [[true; 3], [false; 3], [false; 3]]);
    let top_of_stack = |pid| writable_memory(pid).into_iter().find(|range| range.2 == "[stack]").unwrap().1;
    let is_forked = top_of_stack(launcher) == top_of_stack(supervisor);
    assert!(is_forked || Path::new("/run/systemd/system").exists());
    assert_eq!(fs::read_link(format!("/proc/{launcher}/cwd")).unwrap(), Path::new("/"));
}

#[test]
fn the_guest_is_dead_when_the_command_exits_and_the_rest_follows() {
    let mut running =
        Scene::new().shell("", "setsid sleep 600 & echo started; read line").stdin(Stdio::piped()).start();
    running.line();
    let launcher = process::children(running.child.id())[0];
    let shell = process::children(process::children(launcher)[0])[0];
    let (guests, cgroups) = ([shell, process::children(shell)[0]], OfLauncher::new(launcher));
    assert!(cgroups.count() > 0);
    running.child.stdin = None;
    running.child.wait().unwrap();
    assert_eq!(guests.map(|pid| Path::new(&format!("/proc/{pid}")).exists()), [false; 2]);
    wait_until("the launcher has cleared away the rest", || cgroups.count() == 0);
}
