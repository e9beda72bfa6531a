//! Interpreters that are started ahead, beside cold ones that run the same programs.

use std::time::Duration;

use stockade::{ExecOutput, Limits, Manifest, Policy, Pool, Program, Status};

use crate::pool::{from_pool, pooled};
use crate::{MIB, assert_prints, policy, support};

/// The one trace that is left: the kernel's copy of the environment that the process started with.
const WAS_AHEAD: &str = "print(b'/ahead' in open('/proc/self/environ', 'rb').read())";

const MIRROR: &str = r#"
import sys
print(sorted(sys.modules), sys.argv, getattr(sys, "orig_argv", None), sys.path, sorted(sys.path_importer_cache))
print(sys.flags, sys._getframe().f_back, sys.exc_info(), sys.getrecursionlimit(), len(sys.meta_path))
print({name: type(value).__name__ for name, value in globals().items()}, __name__, __file__, __spec__)
import os, signal, subprocess
print(list(os.environ.items()), os.getcwd(), sorted(os.listdir("/proc/self/fd")))
print(signal.getsignal(signal.SIGINT), [os.get_blocking(fd) for fd in range(3)], oct(os.stat(__file__).st_mode))
print(subprocess.run("env; find /workspace /run /tmp /home", shell=True, capture_output=True).stdout)
print(open(__file__).read()[:20], ascii(sys.stdin.buffer.read()))
"#;

fn program(code: impl Into<Vec<u8>>) -> Program {
    Program::new("python", code)
}

fn seen(out: &ExecOutput) -> impl PartialEq + std::fmt::Debug {
    (out.status, out.exit_code, out.stdout.text(), out.stderr.text(), &out.denials, &out.limits_hit)
}

async fn compare(policy: &Policy, programs: impl IntoIterator<Item = Program>) {
    let (warm, cold) = (pooled(Pool::new()).await, support::stockade().await);
    assert_prints(&from_pool(&warm, policy, program(""), program(WAS_AHEAD)).await, "True\n");
    for program in programs {
        let expected = cold.run(policy, program.clone()).await.unwrap();
        assert_eq!(seen(&from_pool(&warm, policy, program.clone(), program).await), seen(&expected));
    }
}

#[tokio::test]
async fn a_program_sees_the_same_interpreter() {
    use std::os::unix::ffi::OsStrExt;
    let odd = ["a b".as_ref(), "".as_ref(), std::ffi::OsStr::from_bytes(b"\xff\xc3\xa9")];
    let files = Manifest::new().file("app/start.py", format!("import lib\n{MIRROR}")).file("app/lib.py", "");
    let long = format!("{MIRROR}{}", "#\n".repeat(100_000));
    let programs = [
        program(MIRROR),
        program(MIRROR).args(odd).stdin(vec![0; 100_000]),
        program(long.clone()).stdin("after a long script"),
        program(long.repeat(2)),
        program(crate::stdin::READS_TWICE).stdin("3 4"),
        Program::from_files("python", "app/start.py", files),
    ];
    compare(&policy(), programs).await;
    for path in ["/a:/b", ":"] {
        compare(&policy().env("PYTHONPATH", path), [program(MIRROR)]).await;
    }
}

#[tokio::test]
async fn a_program_ends_in_the_same_way() {
    let endings = [
        "",
        "def f():\n    1 / 0\nf()",
        "def f(:",
        "a\0b",
        "\u{feff}print('é')",
        "def f(n):\n    try: return f(n + 1)\n    except RecursionError: return n\nprint(f(0))",
        "import sys; sys.exit('why')",
        "raise SystemExit(7)",
        "import atexit; atexit.register(print, 'last'); raise KeyboardInterrupt",
        "import threading, time; threading.Thread(target=lambda: (time.sleep(.1), print('late'))).start()",
        "class A:\n    def __del__(self): print('gone')\na = A()",
        "import os; os.abort()",
        "import warnings; warnings.warn('old', DeprecationWarning)",
        "input()",
        "import os\ntry: os.chroot('/nowhere')\nexcept OSError as error: print(error)",
    ];
    compare(&policy(), endings.map(program)).await;
}

/// What the interpreter had before the program is frozen, and must not keep the program's objects from their end.
#[tokio::test]
async fn objects_are_finalised_at_exit_even_if_a_frozen_module_refers_to_them() {
    let (policy, _folder) = with_module("cache = []\ndef keep(value): cache.append(value)");
    let stockade = pooled(Pool::new().preload(["heavy"])).await;
    let finalised =
        "class A:\n    def __del__(self, write=__import__('os').write): write(1, b'gone')\na = A()";
    let many = "many = [[] for _ in range(300_000)]";
    for start in [
        "",
        "import heavy",
        "import heavy; heavy.keep(lambda: 0)",
        &format!("import heavy; {many}; heavy.keep(lambda: 0)"),
    ] {
        let task = program(format!("{start}\n{finalised}"));
        assert_prints(&from_pool(&stockade, &policy, task.clone(), task).await, "gone");
    }
    // A connection has no `__del__` before Python 3.13. Closing it removes the write-ahead log.
    let task = program(
        "import heavy, sqlite3\ndef f(): pass\ndb = sqlite3.connect('db')\ndb.executescript('pragma journal_mode=wal; create table t(a)')",
    );
    stockade.prepare(&policy, task.clone()).await.unwrap();
    let sandbox = stockade.sandbox_for(&policy, &task.clone().into()).await.unwrap();
    assert_prints(&sandbox.spawn(task).await.unwrap().wait().await.unwrap(), "");
    assert_eq!(sandbox.export(support::public_folder()).await.unwrap(), [std::path::PathBuf::from("db")]);
}

#[tokio::test]
async fn no_interpreter_starts_ahead_where_a_guest_can_leave_it_code() {
    let (stockade, home) = (pooled(Pool::new()).await, support::public_folder());
    let policy = policy().write_at(&home, "/home/sandbox");
    assert_prints(&from_pool(&stockade, &policy, program(""), program(WAS_AHEAD)).await, "False\n");
}

#[tokio::test]
async fn what_an_interpreter_reads_at_its_start_makes_it_a_new_one() {
    let stockade = pooled(Pool::new()).await;
    let probe = || program(format!("import os, sys; print(sys.flags.optimize, os.getcwd()); {WAS_AHEAD}"));
    let cases = [
        (probe().env("PYTHONOPTIMIZE", "1"), "1 /workspace\nFalse\n"),
        (probe().cwd("/tmp"), "0 /tmp\nFalse\n"),
    ];
    for (task, expected) in cases {
        stockade.prepare(&policy(), program("")).await.unwrap();
        assert_prints(&stockade.run(&policy(), task).await.unwrap(), expected);
    }
    let optimized = stockade.run(&policy().env("PYTHONOPTIMIZE", "2"), probe()).await.unwrap();
    assert_prints(&optimized, "2 /workspace\nFalse\n");
}

#[tokio::test]
async fn a_streamed_program_gets_its_input_and_its_script_is_no_output() {
    let (stockade, folder) = (pooled(Pool::new()).await, support::public_folder());
    let task = program(format!("open(input(), 'w'); {WAS_AHEAD}")).into();
    stockade.prepare(&policy(), program("")).await.unwrap();
    let sandbox = stockade.sandbox_for(&policy(), &task).await.unwrap();
    let child = sandbox.spawn(task).await.unwrap();
    child.stdin.as_ref().unwrap().write("made\n").await.unwrap();
    assert_prints(&child.wait().await.unwrap(), "True\n");
    assert_eq!(sandbox.export(&folder).await.unwrap(), ["made"].map(std::path::PathBuf::from));
}

/// A policy whose Python finds one module, `heavy`, with this text.
fn with_module(text: &str) -> (Policy, tempfile::TempDir) {
    let folder = support::public_folder();
    std::fs::write(folder.path().join("heavy.py"), text).unwrap();
    (policy().read_at(&folder, "/modules").env("PYTHONPATH", "/modules"), folder)
}

#[tokio::test]
async fn only_a_program_that_imports_a_module_gets_it_and_does_not_pay_for_its_import() {
    let (policy, _folder) = with_module("import time\nwhile time.process_time() < 3: pass");
    let stockade = pooled(Pool::new().preload(["heavy"])).await;
    let limit = Duration::from_secs(2);
    let user = program("import heavy; print('hi')");
    let out = from_pool(
        &stockade,
        &policy,
        user.clone(),
        user.limits(Limits::new().timeout(limit).cpu_time(limit)),
    )
    .await;
    assert_prints(&out, "hi\n");
    assert!(out.usage.cpu.unwrap() < limit, "{out:#?}");

    let other = program("import sys\nprint('heavy' in sys.modules)");
    assert_prints(&from_pool(&stockade, &policy, other.clone(), other).await, "False\n");
}

#[tokio::test]
async fn a_module_that_cannot_be_preloaded_is_reported_and_programs_still_run() {
    for (text, said) in [("raise ValueError('broken')", "ValueError: broken"), ("print('noise')", "printed")]
    {
        let (policy, _folder) = with_module(text);
        let (stockade, user) = (pooled(Pool::new().preload(["heavy"])).await, program("import heavy"));
        let error = stockade.prepare(&policy, user.clone()).await.unwrap_err();
        assert!(error.to_string().contains(said), "{error}");
        let expected = support::stockade().await.run(&policy, user.clone()).await.unwrap();
        assert_eq!(seen(&from_pool(&stockade, &policy, program(""), user).await), seen(&expected));
    }
}

#[tokio::test]
async fn limits_hold_in_an_interpreter_that_was_started_under_wider_ones() {
    let (stockade, limits) = (pooled(Pool::new()).await, Limits::new);
    let cases = [
        ("b'x' * (256 << 20)", limits().memory(64 * MIB), Status::MemoryLimit),
        ("import time; time.sleep(60)", limits().timeout(Duration::from_secs(2)), Status::TimedOut),
    ];
    for (code, limits, status) in cases {
        let out = from_pool(
            &stockade,
            &policy(),
            program(""),
            program(format!("{WAS_AHEAD}\n{code}")).limits(limits),
        )
        .await;
        assert_eq!((out.status, out.stdout.text().as_ref()), (status, "True\n"));
    }
    // It has used more than this already, so a new one has to try.
    let out =
        from_pool(&stockade, &policy(), program(""), program("print(1)").limits(limits().memory(MIB))).await;
    assert_eq!((out.status, out.stdout.written()), (Status::MemoryLimit, 0));
}
