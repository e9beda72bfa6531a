//! Exit statuses, and the lines that explain them.

use crate::harness::{Launch, Scene, assert_has, shell, stockade};

#[test]
fn each_way_to_end_has_its_status() {
    assert_eq!(shell("", "exit 139").all(), (139, "", ""));
    let notes =
        "stockade: killed by signal 11 (SIGSEGV)\nstockade: if the program recurses deeply, raise --stack\n";
    assert_eq!(shell("", "kill -SEGV $$").all(), (139, "", notes));
    assert_eq!(shell("", "exit 127").all(), (127, "", ""));
    for (program, status, code) in
        [("nothing", 127, "program_not_found"), ("/etc/passwd", 126, "not_executable")]
    {
        let plain = stockade(&format!("exec -- {program}"));
        assert_eq!(plain.code, status);
        assert_has(&plain.stderr, &[program]);
        let json = stockade(&format!("exec --json -- {program}"));
        assert_eq!((json.code, json.json()["error"]["code"].as_str()), (status, Some(code)));
    }
}

#[test]
fn a_timeout_is_explained_on_a_line_of_its_own() {
    let ended = shell("--timeout 2s", "echo a; printf b >&2; sleep 20");
    assert_eq!(ended.all(), (124, "a\n", "b\nstockade: timed out after 2s. Raise it with --timeout\n"));
}

#[test]
fn each_limit_names_the_option_that_lifts_it() {
    let cases = [
        ("--memory", "16MiB", "exec dd if=/dev/zero of=/dev/null bs=64M count=1 iflag=fullblock", 137),
        ("--memory", "16MiB", "dd if=/dev/zero of=/dev/null bs=64M count=1 iflag=fullblock; exit 9", 9),
        ("--cpu-time", "100ms", "while :; do :; done", 137),
        ("--disk", "1MiB", "head -c 4M /dev/zero > big", 1),
        ("--processes", "1", "exec timeout 5 true", 125),
    ];
    for (option, value, script, status) in cases {
        let ended = shell(&format!("{option} {value}"), script);
        let notes: Vec<_> = ended.stderr.lines().filter(|line| line.starts_with("stockade: ")).collect();
        assert_eq!((ended.code, notes.len()), (status, 1), "{}", ended.stderr);
        assert_has(notes[0], &[&format!("{value}. Raise it with {option}")]);
    }
}

#[test]
fn an_option_can_widen_the_policy() {
    let hog = "exec dd if=/dev/zero of=/dev/null bs=64M count=1 iflag=fullblock status=none";
    let scene = Scene::new();
    scene.write("small.toml", "limits.memory = '16M'");
    assert_eq!(scene.shell("--policy small.toml", hog).finish().code, 137);
    assert_eq!(scene.shell("--policy small.toml --memory 128M", hog).finish().ok(), "");
}

#[test]
fn a_compile_limit_names_its_policy_key() {
    let scene = Scene::new();
    scene.write("p.toml", "limits.compile.memory = '1M'").write("a.c", "int main(void) {}");
    let ended = scene.command("run --policy p.toml a.c").finish();
    assert_has(&ended.stderr, &["1MiB. Raise memory under [limits.compile]"]);
}

#[test]
fn a_refused_call_gets_the_remedy_that_fits_it() {
    let cases = [
        ("", "chroot /nowhere true", "chroot. No policy allows that"),
        ("", "mknod f c 0 0", "No policy allows the arguments"),
        ("--policy strict", "flock /usr/bin/env true", "flock. The policy lists that under [syscalls] deny"),
    ];
    for (options, script, note) in cases {
        assert_has(&shell(options, script).stderr, &["stockade: refused the system call ", note]);
    }
    // The kernel itself refuses these arguments.
    let code = format!("__import__('ctypes').CDLL(None).syscall({},-1,0,0,0);exit(1)", libc::SYS_ptrace);
    let ended = stockade(&format!("run --lang python -c {code}"));
    assert_has(&ended.stderr, &["ptrace. A policy can list that under [syscalls] allow"]);
}

#[test]
fn a_run_that_succeeds_gets_no_note() {
    let script = "exec 2>/dev/null; mknod f c 0 0 || head -c 4M /dev/zero > big || echo fine";
    assert_eq!(shell("--disk 1M", script).ok(), "fine\n");
}
