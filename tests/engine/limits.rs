//! Each limit holds, and gives its own verdict.

use std::time::Duration;

use stockade::{Command, ErrorCode, ExecOutput, Limit, Limits, OnOutputLimit, Status};

use crate::support::cgroup;
use crate::support::process::{self, Sleeper};
use crate::{MIB, assert_prints, policy, python, run, run_under, sh, support};

const SPIN: &str = "while :; do :; done";

/// Touches this many MiB at once.
fn hog(mebibytes: u64) -> String {
    format!("dd if=/dev/zero of=/dev/null bs={mebibytes}M count=1 iflag=fullblock status=none")
}

fn milliseconds(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[track_caller]
fn assert_verdict(out: &ExecOutput, status: Status, exit_code: i32, hit: &[Limit]) {
    assert_eq!((out.status, out.exit_code, &out.limits_hit[..]), (status, exit_code, hit), "{out:#?}");
    assert_eq!(out.timed_out, status == Status::TimedOut);
}

#[tokio::test]
async fn wall_time_ends_the_whole_tree_and_spares_the_sandbox() {
    let sandbox = support::stockade().await.sandbox(&policy()).await.unwrap();
    let sleeper = Sleeper::new();
    for line in [sleeper.tree(), "kill -STOP $$".into(), format!("exec <&- >&- 2>&-; {sleeper}")] {
        let out = sandbox.exec(sh(line).limits(Limits::new().timeout(milliseconds(300)))).await.unwrap();
        assert_verdict(&out, Status::TimedOut, 124, &[]);
        assert!(out.duration >= milliseconds(300));
        assert_eq!(sleeper.count(), 0);
    }
    assert_prints(&sandbox.exec(sh("echo next")).await.unwrap(), "next\n");
}

#[tokio::test]
async fn a_timeout_during_set_up_is_still_a_timeout() {
    let (stockade, sleeper) = (support::stockade().await, Sleeper::new());
    for timeout in 1..20 {
        let command = sh(sleeper.tree()).limits(Limits::new().timeout(milliseconds(timeout)));
        let out = stockade.run(&policy(), command).await.unwrap();
        assert_verdict(&out, Status::TimedOut, 124, &[]);
        assert!(out.duration >= milliseconds(timeout), "building the sandbox took its time: {out:#?}");
    }
    assert_eq!(sleeper.count(), 0);
}

#[tokio::test]
async fn cpu_time_counts_the_command_and_all_of_its_children() {
    let limit = milliseconds(300);
    // In the last two the main process only waits, and in the last no child lives long.
    let brief = "while :; do sh -c 'i=0; while [ $i -lt 2000 ]; do i=$((i+1)); done'; done";
    for line in [SPIN, &format!("({SPIN}) & (({SPIN}) &); wait"), brief] {
        let out = run(sh(line).limits(Limits::new().cpu_time(limit))).await;
        assert_verdict(&out, Status::CpuLimit, 137, &[]);
        assert!(out.usage.cpu >= Some(limit), "{out:#?}");
    }
}

#[tokio::test]
async fn waiting_costs_no_cpu_time() {
    let limits = Limits::new().cpu_time(Duration::from_secs(2));
    assert_prints(&run(Command::new("sleep").arg("2.2").limits(limits)).await, "");
}

#[tokio::test]
async fn the_cpu_rate_is_set_in_the_kernel() {
    let sandbox = support::stockade().await.sandbox(&policy()).await.unwrap();
    for (limits, rate) in [(Limits::new().cpus(0.5), Some(0.5)), (Limits::new(), None)] {
        let sleeper = Sleeper::new();
        let _child = sandbox.spawn(sh(sleeper.to_string()).limits(limits)).await.unwrap();
        sleeper.until_there_are(1).await;
        assert_eq!(cgroup::cpu_rate(sleeper.pids()[0]), rate);
    }
}

#[tokio::test]
async fn the_cpu_rate_bounds_all_processes_together() {
    let limits = Limits::new().cpus(0.1).cpu_time(milliseconds(200));
    let out = run(sh(format!("({SPIN}) & ({SPIN}) & wait")).limits(limits)).await;
    assert_verdict(&out, Status::CpuLimit, 137, &[]);
    // Load only makes it slower. The kernel's slack is a period and a tick for each process.
    assert!(out.duration > milliseconds(200) * 4, "{out:#?}");
}

#[tokio::test]
async fn a_throttled_command_does_not_die_slowly() {
    let sandbox = support::stockade().await.sandbox(&policy()).await.unwrap();
    let line = format!("for i in $(seq 40); do ({SPIN}) & done; wait");
    let out = sandbox.exec(sh(line).limits(Limits::new().cpus(0.01).timeout(milliseconds(2000)))).await;
    assert_verdict(&out.unwrap(), Status::TimedOut, 124, &[]);
    // A command that lingers costs its sandbox its life.
    assert_prints(&sandbox.exec(sh("echo next")).await.unwrap(), "next\n");
}

#[tokio::test]
async fn a_growing_heap_meets_the_memory_limit() {
    let code = "heap = [b'x' * 65536 + bytes([i % 256]) for i in range(4096)]";
    let out = run(python(code).limits(Limits::new().memory(64 * MIB))).await;
    assert_verdict(&out, Status::MemoryLimit, 137, &[Limit::Memory]);
    assert_eq!(out.signal, Some(libc::SIGKILL));
    assert!((60 * MIB..66 * MIB).contains(&out.usage.peak_memory_bytes.unwrap()), "{out:#?}");
}

#[tokio::test]
async fn swap_is_no_way_past_the_memory_limit() {
    let sandbox = support::stockade().await.sandbox(&policy()).await.unwrap();
    let sleeper = Sleeper::new();
    // Where swap is not counted, this pages out and succeeds.
    let line = format!("{sleeper} & cat; exec {}", hog(64));
    let child = sandbox.spawn(sh(line).limits(Limits::new().memory(32 * MIB))).await.unwrap();
    sleeper.until_there_are(1).await;
    // This part also tells on a host that has no swap.
    assert!(cgroup::counts_swap(sleeper.pids()[0]));
    assert_verdict(&child.wait().await.unwrap(), Status::MemoryLimit, 137, &[Limit::Memory]);
}

#[tokio::test]
async fn a_command_that_outlives_its_child_s_memory_kill_has_exited() {
    let out = run(sh(format!("{}; echo $?", hog(64))).limits(Limits::new().memory(32 * MIB))).await;
    assert_verdict(&out, Status::Exited, 0, &[Limit::Memory]);
    assert_eq!(out.stdout.text(), "137\n");
}

#[tokio::test]
async fn a_command_s_files_count_as_its_memory() {
    let sandbox = support::stockade().await.sandbox(&policy()).await.unwrap();
    let fill = sh("exec head -c 64M /dev/zero > big").limits(Limits::new().memory(16 * MIB));
    assert_verdict(&sandbox.exec(fill).await.unwrap(), Status::MemoryLimit, 137, &[Limit::Memory]);
    assert_prints(&sandbox.exec(sh("rm big")).await.unwrap(), "");
}

#[tokio::test]
async fn a_tiny_memory_limit_is_a_verdict_and_never_an_error() {
    let stockade = support::stockade().await;
    let pages = (1..64).chain((64..=512).step_by(8));
    let mut wrong = Vec::new();
    for memory in [1, 4095].into_iter().chain(pages.map(|pages| pages * 4096)) {
        let result = stockade.run(&policy(), Command::new("true").limits(Limits::new().memory(memory))).await;
        let is_right = result.as_ref().is_ok_and(|out| match out.status {
            Status::MemoryLimit => out.exit_code == 137 && out.limits_hit == [Limit::Memory],
            _ => out.success() && memory > 4096,
        });
        if !is_right {
            wrong.push(format!("{memory}: {result:?}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[tokio::test]
async fn each_command_reports_only_its_own_usage() {
    let sandbox = support::stockade().await.sandbox(&policy()).await.unwrap();
    let line = format!("head -c 48M /dev/zero > kept; {}; {SPIN}", hog(64));
    let mut heavy = sandbox.exec(sh(&line).limits(Limits::new().cpu_time(milliseconds(500)))).await.unwrap();
    if heavy.usage.peak_memory_bytes < Some(112 * MIB) {
        // A slow machine was out of CPU time before it got to the memory.
        heavy = sandbox.exec(sh(line.replace(SPIN, ""))).await.unwrap();
    }
    assert!(heavy.usage.peak_memory_bytes >= Some(112 * MIB), "{heavy:#?}");
    let light = sandbox.exec(Command::new("true")).await.unwrap();
    assert_verdict(&light, Status::Exited, 0, &[]);
    assert!((1..16 * MIB).contains(&light.usage.peak_memory_bytes.unwrap()), "{light:#?}");
    assert!(light.usage.cpu.unwrap() < heavy.usage.cpu.unwrap(), "{light:#?}");
}

#[tokio::test]
async fn the_caller_s_memory_is_not_the_guest_s() {
    if support::ran_in_own_process() {
        return;
    }
    let ballast = std::hint::black_box(vec![1_u8; 1 << 30]);
    let out = run(Command::new("true")).await;
    assert!((1..16 * MIB).contains(&out.usage.peak_memory_bytes.unwrap()), "{out:#?}");
    drop(ballast);
}

/// Prints how many processes it could add, of at most 40.
pub const FORKS: &str = "
import os, signal
made = 0
try:
    while made < 40:
        os.fork() or signal.pause()
        made += 1
except BlockingIOError:
    pass
print(made)
";

#[tokio::test]
async fn the_task_limit_is_exact_for_processes_and_threads() {
    let threads = "
import threading, time
try:
    for _ in range(40):
        threading.Thread(target=time.sleep, args=[300], daemon=True).start()
except RuntimeError:
    print(threading.active_count() - 1)
";
    let sandbox = support::stockade().await.sandbox(&policy()).await.unwrap();
    for (code, processes, made, hit) in [
        (FORKS, 8, "7\n", &[Limit::Processes][..]),
        (threads, 8, "7\n", &[Limit::Processes]),
        (FORKS, 1, "0\n", &[Limit::Processes]),
        (FORKS, 41, "40\n", &[]),
    ] {
        let out = sandbox.exec(python(code).limits(Limits::new().processes(processes))).await.unwrap();
        assert_prints(&out, made);
        assert_eq!(out.limits_hit, hit);
    }
}

#[tokio::test]
async fn one_disk_limit_covers_every_writable_folder() {
    let policy = policy().limits(Limits::new().disk(4 * MIB));
    let sandbox = support::stockade().await.sandbox(&policy).await.unwrap();
    let fill = "for at in . /tmp ~; do head -c 1M /dev/zero > $at/f; done; head -c 8M /dev/zero > /dev/shm/f";
    let out = sandbox.exec(sh(fill)).await.unwrap();
    assert_verdict(&out, Status::Exited, 1, &[Limit::Disk]);
    assert!(out.stderr.text().contains("No space left"), "{out:#?}");
    let out = sandbox.exec(sh("wc -c < /dev/shm/f; rm /dev/shm/f")).await.unwrap();
    assert_prints(&out, &format!("{MIB}\n"));
    assert_eq!(out.limits_hit, []);
}

#[tokio::test]
async fn empty_files_meet_the_disk_limit_too() {
    let out =
        run_under(&policy().limits(Limits::new().disk(MIB)), sh("touch $(seq 4000) 2>&-; ls | wc -l")).await;
    assert_verdict(&out, Status::Exited, 0, &[Limit::Disk]);
    assert!((1000..=1024).contains(&out.stdout.text().trim().parse().unwrap()), "{out:#?}");
}

#[tokio::test]
async fn a_long_stream_keeps_its_first_and_last_halves() {
    let all: String = (1..=50_000).map(|number| format!("{number}\n")).collect();
    let out = run(sh("seq 50000; printf %0100d 0 >&2").limits(Limits::new().output(100))).await;
    assert_verdict(&out, Status::Exited, 0, &[Limit::Output]);
    assert_eq!(out.stdout.halves(), (&all.as_bytes()[..50], &all.as_bytes()[all.len() - 50..]));
    assert_eq!(out.stdout.written(), all.len() as u64);
    assert_eq!((out.stderr.written(), out.stderr.is_truncated()), (100, false));
}

#[tokio::test]
async fn a_long_stream_can_kill() {
    let limits = Limits::new().output(100).on_output_limit(OnOutputLimit::Kill);
    // The second may be over before it can be killed. A shell that outlived its child would print "Killed".
    for line in ["exec yes", "printf %0101d 0", "printf %0101d 0 >&2; exec sleep 300"] {
        let out = run(sh(line).limits(limits)).await;
        assert_verdict(&out, Status::OutputLimit, 137, &[Limit::Output]);
        assert_eq!(out.stdout.bytes().len() + out.stderr.bytes().len(), 100);
    }
    assert_verdict(&run(sh("printf %0100d 0").limits(limits)).await, Status::Exited, 0, &[]);
}

#[tokio::test]
async fn endless_output_leaves_the_supervisor_s_memory_flat() {
    if support::ran_in_own_process() {
        return;
    }
    let peak_kib = || -> u64 {
        process::status(std::process::id(), "VmHWM").unwrap().trim_end_matches(" kB").parse().unwrap()
    };
    let stockade = support::stockade().await;
    stockade.run(&policy(), sh("yes | head -c 2M")).await.unwrap();
    let before = peak_kib();
    let out = stockade.run(&policy(), sh("yes | head -c 128M")).await.unwrap();
    assert_eq!((out.stdout.written(), out.stdout.bytes().len() as u64), (128 * MIB, MIB));
    assert!(peak_kib() < before + 8192, "from {before} KiB to {}", peak_kib());
}

#[tokio::test]
async fn a_request_can_only_narrow() {
    let limits = Limits::new().cpu_time(support::WAIT_TIMEOUT).cpus(1.0).on_output_limit(OnOutputLimit::Kill);
    let (stockade, policy) = (support::stockade().await, policy().limits(limits));
    let sandbox = stockade.sandbox(&policy).await.unwrap();
    for (key, wider) in [
        ("timeout", "1h"),
        ("timeout", "unlimited"),
        ("cpu_time", "unlimited"),
        ("cpus", "1.01"),
        ("memory", "513MiB"),
        ("disk", "257MiB"),
        ("processes", "129"),
        ("output", "2MiB"),
        ("on_output_limit", "truncate"),
    ] {
        let command = sh("touch ran").limits(Limits::new().set(key, wider).unwrap());
        for result in [stockade.run(&policy, command.clone()).await, sandbox.exec(command).await] {
            let error = result.unwrap_err();
            assert_eq!(error.code(), ErrorCode::InvalidRequest);
            assert!(error.to_string().starts_with(&format!("{key}: a request can only narrow")), "{error}");
        }
    }
    let the_same = policy.limits_of(stockade::Stage::Run);
    assert_prints(&sandbox.exec(sh("ls").limits(the_same)).await.unwrap(), "");
}

#[tokio::test]
async fn the_stack_limit_decides_how_deep_a_program_goes() {
    let code = "#include <stdio.h>
int depth(int left) { volatile char frame[1024] = {1}; return left ? depth(left - 1) + frame[0] : 0; }
int main(void) { printf(\"%d\\n\", depth(20000)); }";
    let deep = || stockade::Program::new("c", code);
    assert_eq!(run_under(&policy(), deep()).await.signal, Some(libc::SIGSEGV));
    let roomy = policy().limits(Limits::new().stack(64 * MIB));
    assert_prints(&run_under(&roomy, deep()).await, "20000\n");
    assert_prints(&run_under(&roomy, sh("ulimit -s").limits(Limits::new().stack(MIB))).await, "1024\n");
    let wider = sh("true").limits(Limits::new().stack(65 * MIB));
    assert_eq!(crate::support::stockade().await.run(&roomy, wider).await.unwrap_err().field(), Some("stack"));
}
