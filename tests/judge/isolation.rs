//! A case cannot read the answers, reach the checker, or leave anything for the next.
//!
//! Each guard has a control, which shows that its probe finds what is there.

use std::fs;

use stockade::Verdict::*;
use stockade::{Case, Command, Judge, Judgement, Manifest, Program, TestData};

use crate::support::{self, process::Sleeper};
use crate::{assert_verdicts, case, judge, policy, python};

/// Prints each place in which it finds a text. That is given backwards, so that the probe does not find itself.
const SEARCH: &str = r#"
import glob, os, sys
wanted = sys.argv[1][::-1].encode()
paths = [path for part in ('cmdline', 'environ', 'fd/*') for path in glob.glob(f'/proc/[0-9]*/{part}')]
for top in '/workspace', '/tmp', '/run', '/dev/shm', '/home':
    paths += [os.path.join(folder, name) for folder, _, files in os.walk(top) for name in files]
for path in paths:
    try:
        if os.path.isfile(path) and wanted in open(path, 'rb').read(1 << 20): print(path)
    except OSError: pass
"#;

fn outputs(judgement: &Judgement) -> Vec<String> {
    let output = |case: &stockade::CaseResult| {
        let out = case.result.as_ref().unwrap();
        assert!(out.success(), "{out:#?}");
        out.stdout.text().into_owned()
    };
    judgement.cases.iter().map(output).collect()
}

#[tokio::test]
async fn a_case_finds_no_answer_no_other_case_and_no_checker() {
    let probe = python(SEARCH).args(["terces-a"]);
    let cases = [case("a-secret", "a-secret"), case("", "a-secret"), case("", "a-secret")];
    let plain = Judge::new(probe.clone()).cases(cases).parallel(1);
    // The first case finds its own input.
    let finds = |judgement| Vec::from_iter(outputs(&judgement).iter().map(|places| !places.is_empty()));
    assert_eq!(finds(judge(plain.clone()).await), [true, false, false]);
    let checker = python("open('/tmp/left', 'w').write('a-secret')").env("KEY", "a-secret");
    assert_eq!(finds(judge(plain.checker(checker)).await), [true, false, false]);

    let control = judge(Judge::new(Command::new("true")).cases([case("", "a-secret")]).checker(probe)).await;
    assert!(control.cases[0].message.as_ref().unwrap().ends_with("/answer"), "{control:#?}");
}

#[tokio::test]
async fn the_compiler_cannot_include_an_answer() {
    let folder = support::public_folder();
    let answer = folder.path().join("1.ans");
    fs::write(&answer, "42").unwrap();
    let solution = Program::new("c", format!("int main() {{ return 42 -\n#include {answer:?}\n; }}"));
    let hidden = Judge::new(solution.clone()).cases([Case::new("").expect(TestData::file(&answer))]);
    assert_eq!(judge(hidden.clone()).await.verdict, CompileError);

    let (stockade, showing) = (support::stockade().await, policy().read(folder.path()));
    let control = stockade.judge(&showing, Judge::new(solution).cases([Case::new("")])).await.unwrap();
    assert_eq!(control.verdict, Accepted);
    // A compiler's error could quote the file, so nothing is compiled.
    let broken = || Judge::new(Program::new("c", "int ("));
    let answered = broken().cases([Case::new("").expect(TestData::file(&answer))]);
    let checked = broken().cases([Case::new("")]).checker(Program::load(&answer).unwrap().language("bash"));
    for judge in [hidden, answered, checked] {
        let error = stockade.judge(&showing, judge).await.unwrap_err();
        assert!(error.to_string().contains("the solution could read"), "{error}");
    }
}

#[tokio::test]
async fn test_data_among_the_solutions_files_and_a_writable_host_folder_are_refused() {
    let (stockade, folder) = (support::stockade().await, support::public_folder());
    fs::write(folder.path().join("main.py"), "print(open('1.ans').read())").unwrap();
    fs::write(folder.path().join("1.ans"), "42").unwrap();
    let cases = [Case::new("").expect(TestData::file(folder.path().join("1.ans")))];
    let copied = Program::from_files("python", "all/main.py", Manifest::new().copy(folder.path(), "all"));
    for solution in [Program::load(folder.path()).unwrap(), copied] {
        let error = stockade.judge(&policy(), Judge::new(solution).cases(cases.clone())).await.unwrap_err();
        assert!(error.to_string().contains("the solution could read"), "{error}");
    }
    let judge = Judge::new(Command::new("true")).cases([Case::new("")]);
    let error = stockade.judge(&policy().write(folder.path()), judge).await.unwrap_err();
    assert_eq!(error.field(), Some("policy"), "{error}");
}

#[tokio::test]
async fn a_solution_cannot_see_or_signal_its_interactor() {
    let interactor = python(
        "import socket, sys
server = socket.socket(socket.AF_UNIX)
server.bind('\\0interactor')
server.listen()
print('ready', flush=True)
sys.exit(input() != 'unreachable')",
    );
    let solution = python(
        "import os, socket, sys
input()
try: os.kill(-1, 9)
except OSError: pass
reached = socket.socket(socket.AF_UNIX).connect_ex('\\0interactor') == 0
print('reached' if reached else 'unreachable', flush=True)",
    );
    let cases = [case("a-secret", "a-secret")];
    let judgement = judge(Judge::new(solution).cases(cases.clone()).interactor(interactor)).await;
    assert_verdicts(&judgement, &[Accepted]);

    let probe = python(SEARCH).args(["terces-a"]);
    let silent = python("import sys; found = sys.stdin.read(); sys.exit(found or 0)").env("KEY", "a-secret");
    assert_verdicts(&judge(Judge::new(probe).cases(cases).interactor(silent)).await, &[Accepted]);
}

/// Tries one way to leave a trace, by its number, and prints whether the trace was there before and is there after.
/// It is in C, so that it is short enough for a stateless sandbox.
const TRACES: &str = r#"
#define _GNU_SOURCE
#include <fcntl.h>
#include <mqueue.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>
static struct stat of(const char *path) { struct stat found = {0}; stat(path, &found); return found; }
static int has(const char *path) { return of(path).st_ino != 0; }
static struct rlimit files(void) { struct rlimit now; getrlimit(RLIMIT_NOFILE, &now); return now; }
#define TRACE(is_there, leave) if (way-- == 0) { printf("%d", !!(is_there)); leave; printf("%d", !!(is_there)); return 0; }
int main(int count, char **args) {
    int way = atoi(args[1]);
    struct timespec old[2] = {{7, 0}, {7, 0}};
    TRACE(has("left"), creat("left", 0600))
    TRACE(has("/tmp/left"), open("/tmp/left", O_RDONLY | O_CREAT, 0600))
    TRACE(has("/dev/shm/left"), mkdir("/dev/shm/left", 0700))
    TRACE(has("link"), (void)!symlink("/", "link"))
    TRACE(has("fifo"), mkfifo("fifo", 0600))
    TRACE(!has("main.c"), unlink("main.c"))
    TRACE(of("main.c").st_size == 0, open("main.c", O_RDONLY | O_TRUNC))
    TRACE(of("main.c").st_mtime == 7, futimens(open("main.c", O_RDONLY), old))
    TRACE((of("main.c").st_mode & 0777) == 0400, fchmod(open("main.c", O_RDONLY), 0400))
    TRACE(shmget(7, 0, 0) >= 0, shmget(7, 4096, IPC_CREAT | 0600))
    TRACE(files().rlim_cur == 7, setrlimit(RLIMIT_NOFILE, &(struct rlimit){7, 7}))
    TRACE(getpriority(PRIO_PROCESS, 0) == 19, setpriority(PRIO_PROCESS, 0, 19))
    return 1;
}"#;

#[tokio::test]
async fn no_case_finds_what_the_one_before_it_left() {
    let (stockade, policy) = (support::stockade().await, policy());
    let folder = support::public_folder();
    let [source, probe] = ["main.c", "probe"].map(|name| folder.path().join(name));
    fs::write(&source, TRACES).unwrap();
    assert!(std::process::Command::new("cc").arg("-o").args([&probe, &source]).status().unwrap().success());
    let files =
        Manifest::new().copy(source, "main.c").copy(probe, "probe").file("run.sh", r#"exec ./probe "$1""#);
    for way in 0..12 {
        let solution = Program::from_files("bash", "run.sh", files.clone()).args([way.to_string()]);
        let judge = Judge::new(solution).cases(vec![Case::new(""); 3]).parallel(1);
        assert_eq!(outputs(&stockade.judge(&policy, judge).await.unwrap()), ["01"; 3], "way {way}");
    }
}

#[tokio::test]
async fn short_cases_share_a_stateless_sandbox() {
    let judge =
        Judge::new(Command::new("readlink").arg("/proc/self")).cases(vec![Case::new(""); 3]).parallel(1);
    let mut pids = outputs(&crate::judge(judge).await);
    pids.dedup();
    assert_eq!(pids.len(), 3, "without one, the other guards here would not test it");
}

#[tokio::test]
async fn reading_a_hole_leaves_no_block_for_the_next_case() {
    let code = r#"
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
__attribute__((section(".far"), aligned(1 << 20))) char far = 1;
int main(int count, char **args) {
    struct stat before, after;
    int fd = open(args[0], O_RDONLY);
    fstat(fd, &before);
    ((volatile char *)mmap(0, 1 << 20, PROT_READ, MAP_SHARED, fd, 0))[1 << 19];
    fstat(fd, &after);
    printf("%d", after.st_blocks > before.st_blocks);
}"#;
    // A program from the compile cache has no holes.
    let (stockade, policy) = (crate::support::stockade().await, crate::policy().compile_cache(0));
    let judge = || Judge::new(Program::new("c", code)).cases(vec![Case::new(""); 3]).parallel(1);
    // Many, since the order in which init reaps its children varies.
    for _ in 0..25 {
        assert_eq!(outputs(&stockade.judge(&policy, judge()).await.unwrap()), ["1"; 3]);
    }
}

#[tokio::test]
async fn reading_a_file_leaves_no_access_time_for_the_next_case() {
    let code = r#"
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>
int main() {
    struct stat file;
    char byte;
    if (stat("main.c", &file) || read(open("main.c", O_RDONLY), &byte, 1) != 1) return 1;
    printf("%d", file.st_atim.tv_sec * 1000000000 + file.st_atim.tv_nsec > file.st_ctim.tv_sec * 1000000000 + file.st_ctim.tv_nsec);
}"#;
    let solution = Program::from_files("c", "main.c", Manifest::new().file("main.c", code));
    let judgement = judge(Judge::new(solution).cases(vec![Case::new(""); 8]).parallel(1)).await;
    assert_eq!(outputs(&judgement), ["0"; 8]);
}

#[tokio::test]
async fn no_process_outlives_its_case() {
    let sleeper = Sleeper::new();
    let script = format!("cat /proc/[0-9]*/comm | grep -c ^sleep; setsid {sleeper} >&- 2>&- &");
    let solution = Command::new("sh").args(["-c", &script]);
    let keeping = policy().background(stockade::Background::Keep);
    let judge = Judge::new(solution).cases(vec![case("", "0"); 4]).parallel(1);
    let stockade = support::stockade().await;
    assert_verdicts(&stockade.judge(&keeping, judge).await.unwrap(), &[Accepted; 4]);
    support::until("they are gone", || sleeper.count() == 0).await;
}
