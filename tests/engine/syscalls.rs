//! Refused calls are named and counted, and a policy changes which they are.

use stockade::{DenialKind, ErrorCode, ExecOutput, Limits, Policy};

use crate::{assert_prints, policy, python, run, run_under, sh, support};

/// Makes each call with arguments that the kernel would reject anyway, and prints the errors.
fn probe(calls: &[libc::c_long]) -> stockade::Command {
    python(format!(
        "
import ctypes, errno
libc = ctypes.CDLL(None, use_errno=True)
for number in {calls:?}:
    libc.syscall(number, *[ctypes.c_long(-1)] * 6)
    print(errno.errorcode[ctypes.get_errno()], end=' ')
"
    ))
}

fn denials(out: &ExecOutput) -> Vec<(&str, u64)> {
    assert!(out.denials.iter().all(|denial| denial.kind == DenialKind::Syscall));
    out.denials.iter().map(|denial| (denial.name.as_str(), denial.count)).collect()
}

fn with_syscalls(table: &str) -> stockade::Result<Policy> {
    let policy: Policy = format!("[syscalls]\n{table}").parse()?;
    policy.check()?;
    Ok(policy.limits(Limits::new().timeout(support::WAIT_TIMEOUT)))
}

#[tokio::test]
async fn refused_calls_are_named_and_counted_for_each_command() {
    let sandbox = support::stockade().await.sandbox(&policy()).await.unwrap();
    let out = sandbox.exec(probe(&[libc::SYS_mount, libc::SYS_bpf, libc::SYS_mount, 9999])).await.unwrap();
    assert_prints(&out, "EPERM EPERM EPERM ENOSYS ");
    assert_eq!(denials(&out), [("bpf", 1), ("mount", 2)]);
    assert_eq!(denials(&sandbox.exec(sh("true")).await.unwrap()), []);
}

#[tokio::test]
async fn refusals_in_many_processes_add_up() {
    let code = format!(
        "
import ctypes, os
for _ in range(4):
    if os.fork() == 0:
        for _ in range(400):
            ctypes.CDLL(None).syscall({}, -1, 0)
        os._exit(0)
for _ in range(4):
    os.wait()
",
        libc::SYS_setns
    );
    assert_eq!(denials(&run(python(code)).await), [("setns", 1600)]);
}

#[tokio::test]
async fn a_policy_allows_and_denies_calls_and_deny_wins() {
    for (table, errors, refused) in [
        ("", "EPERM EBADF ", &[("ptrace", 1)][..]),
        ("allow = ['ptrace']", "ESRCH EBADF ", &[]),
        ("deny = ['fsync']", "EPERM EPERM ", &[("fsync", 1), ("ptrace", 1)]),
        ("allow = ['ptrace']\ndeny = ['ptrace']", "EPERM EBADF ", &[("ptrace", 1)]),
    ] {
        let out =
            run_under(&with_syscalls(table).unwrap(), probe(&[libc::SYS_ptrace, libc::SYS_fsync])).await;
        assert_prints(&out, errors);
        assert_eq!(denials(&out), refused, "{table}");
    }
}

#[test]
fn no_policy_unlocks_namespaces_or_mounts() {
    for call in ["unshare", "setns", "mount", "fsopen", "clone3"] {
        let error = with_syscalls(&format!("allow = ['{call}']")).unwrap_err();
        assert_eq!(error.code(), ErrorCode::InvalidPolicy);
        assert!(error.to_string().contains(call), "{error}");
    }
}

#[tokio::test]
async fn a_command_starts_whatever_a_policy_may_deny() {
    // A refusal before the exec would wait for a supervisor that does not listen yet.
    let calls = "'write', 'sendto', 'getpid', 'newfstatat', 'statx', 'rt_sigprocmask', 'futex', 'getrandom'";
    let policy = with_syscalls(&format!("deny = [{calls}]")).unwrap();
    let stockade = support::stockade().await;
    let error = stockade.run(&policy, stockade::Command::new("/no/such")).await.unwrap_err();
    assert_eq!(error.code(), ErrorCode::ProgramNotFound);
    let out = stockade.run(&policy, sh("echo lost")).await.unwrap();
    assert_eq!((out.status, out.stdout.written()), (stockade::Status::Exited, 0), "{out:#?}");
}

#[tokio::test]
async fn another_id_is_not_permitted_and_the_guests_own_is() {
    let code = "import errno, os
open('f', 'w').close()
for change in os.setuid, os.setgid, os.seteuid, lambda id: os.chown('f', id, -1), lambda id: os.lchown('f', -1, id):
    change(os.getuid())
    try: change(0)
    except OSError as error: print(errno.errorcode[error.errno])";
    let out = crate::run(crate::python(code)).await;
    crate::assert_prints(&out, &"EPERM\n".repeat(5));
    assert_eq!(denials(&out), []);
}

#[tokio::test]
async fn a_correct_program_passes_under_each_sanitizer_and_a_wrong_one_fails() {
    let line = r#"echo '#include <stdlib.h>
int main(int count, char **_) { volatile int *p = calloc(1, sizeof *p); int value = p[count - 1]; free((int *)p); return value; }' >t.c
for kind in undefined thread leak address; do cc -fsanitize=$kind t.c && setarch -R ./a.out; echo $?; done
./a.out beyond 2>&1 | grep -o -m1 heap-buffer-overflow"#;
    crate::assert_prints(&crate::run(crate::sh(line)).await, "0\n0\n0\n0\nheap-buffer-overflow\n");
}

#[cfg(target_arch = "x86_64")]
#[tokio::test]
async fn a_32_bit_program_gets_a_note() {
    let line = r#"echo '.globl _start; _start: mov $1, %eax; xor %ebx, %ebx; int $0x80; hlt' | as --32 -o t.o
ld -m elf_i386 t.o && ./a.out"#;
    let out = crate::run(crate::sh(line)).await;
    assert_eq!(denials(&out), [("32-bit", 1)], "{out:#?}");
    assert!(out.notes[0].text.starts_with("a 32-bit program cannot run"), "{out:#?}");
}

#[tokio::test]
async fn a_flood_of_refusals_leaves_the_supervisor_s_memory_flat() {
    if crate::support::ran_in_own_process() {
        return;
    }
    // With no flags the call would do nothing, even if it were let through.
    let flood = |calls| {
        crate::python(format!("import ctypes\nc = ctypes.CDLL(None)\nfor _ in range({calls}): c.unshare(0)"))
    };
    let stockade = crate::support::stockade().await;
    stockade.run(&crate::policy(), flood(2000)).await.unwrap();
    let before = crate::support::process::heap_kb(std::process::id());
    let out = stockade.run(&crate::policy(), flood(20_000)).await.unwrap();
    assert_eq!(denials(&out), [("unshare", 20_000)]);
    assert!(crate::support::process::heap_kb(std::process::id()) < before + 128);
}
