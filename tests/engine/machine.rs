//! A command sees its own limits where programs look for the size of the machine.

use stockade::{Limits, Policy, Status};

use crate::{MIB, assert_prints, policy, python, run_under, sh, support};

const MEMORY: &str = "import os
print(os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') >> 20,
      int(open('/proc/meminfo').readline().split()[1]) >> 10,
      int(open('/sys/fs/cgroup/memory.max').read()) >> 20)";
const CPUS: &str = "env -u OMP_NUM_THREADS nproc; getconf _NPROCESSORS_ONLN
grep -c ^processor /proc/cpuinfo; grep -c '^cpu[0-9]' /proc/stat";

#[tokio::test]
async fn each_command_sees_its_own_memory_limit() {
    let sandbox = support::stockade().await.sandbox(&policy()).await.unwrap();
    for mib in [512, 64, 300] {
        let out = sandbox.exec(python(MEMORY).limits(Limits::new().memory(mib * MIB))).await.unwrap();
        assert_prints(&out, &format!("{mib} {mib} {mib}\n"));
    }
}

#[tokio::test]
async fn a_rate_or_few_processes_show_as_fewer_cpus() {
    for (limits, files) in
        [(Limits::new().cpus(0.9), "90000 100000\n128\n"), (Limits::new().processes(20), "max 100000\n20\n")]
    {
        let line = sh(format!("{CPUS}; cd /sys/fs/cgroup; cat cpu.max pids.max"));
        assert_prints(&run_under(&policy().limits(limits), line).await, &format!("1\n1\n1\n1\n{files}"));
    }
}

#[tokio::test]
async fn with_room_for_all_cpus_a_command_sees_them_all() {
    let all = rustix::thread::sched_getaffinity(None).unwrap().count();
    let line =
        sh("env -u OMP_NUM_THREADS nproc; getconf _NPROCESSORS_ONLN; grep -c '^ctxt [1-9]' /proc/stat");
    let out = run_under(&policy().limits(Limits::new().processes(16 * all)), line).await;
    assert_prints(&out, &format!("{all}\n{all}\n1\n"));
}

#[tokio::test]
async fn sort_fits_itself_to_the_limit() {
    let policy = policy().limits(Limits::new().memory(64 * MIB));
    assert_prints(&run_under(&policy, sh("seq 1500000 >in; sort -r in | head -1")).await, "999999\n");
}

#[tokio::test]
async fn a_child_that_is_killed_for_memory_gets_a_note_though_the_command_succeeds() {
    let policy = policy().limits(Limits::new().memory(32 * MIB));
    let out = run_under(&policy, sh("python3 -c 'b\"x\" * (100 << 20)'; true")).await;
    assert_eq!((out.status, out.exit_code), (Status::Exited, 0));
    assert_eq!(out.notes[0].text, "a process was killed at the memory limit of 32MiB");
}

#[tokio::test]
async fn a_tool_that_cleans_up_after_filling_the_disk_still_gets_a_note() {
    let policy = policy().limits(Limits::new().disk(MIB));
    let out = run_under(&policy, sh("head -c 2M /dev/zero >a || { rm a; exit 1; }")).await;
    assert_eq!((out.notes[0].key, &*out.limits_hit), (Some("disk"), &[][..]), "{out:#?}");
}

#[tokio::test]
async fn python_buffers_its_output_under_strict() {
    let strict = Policy::named("strict").unwrap().limits(Limits::new().timeout(support::WAIT_TIMEOUT));
    assert_prints(
        &run_under(&strict, python("import sys; print(sys.stdout.write_through)")).await,
        "False\n",
    );
}
