//! Shell commands and magics.

use std::time::Duration;

use stockade::{Cell, CellStatus, Exception, Interpreter, Limits};

use crate::streaming::transcript;
use crate::support::process::Sleeper;
use crate::support::until;
use crate::{ok, policy, start, start_under, value};

async fn printed(python: &Interpreter, code: &str) -> String {
    ok(python, code).await.stdout.text().into()
}

async fn error(python: &Interpreter, code: &str) -> Exception {
    let out = python.run(code).await.unwrap();
    let error = out.error.unwrap_or_else(|| panic!("{code} did not fail"));
    assert!(
        !error.traceback.contains("<interpreter>") && !error.traceback.contains("__magic__"),
        "{error:#?}"
    );
    error
}

#[tokio::test]
async fn a_shell_command_runs_wherever_a_statement_can_and_takes_pythons_values() {
    let python = start(Limits::new()).await;
    ok(&python, "import types; name = 'é b'; box = types.SimpleNamespace(size=3); d = {}").await;
    let cases = [
        ("!echo a; echo b >&2; echo c", "a\nb\nc\n"),
        ("!exit 3\nprint(_exit_code)", "3\n"),
        ("!echo {kept + 1} $kept \"$name\" $box.size $kept.txt", "43 42 é b 3 42.txt\n"),
        ("!echo $USER ${USER} '$kept' '{kept}' \"it's $kept\"", "sandbox sandbox $kept 42 it's 42\n"),
        ("!kept=1; echo $$kept {{kept}} \\$kept", "1 {kept} $kept\n"),
        (r#"!echo '{"a":{"b":1}}' {x,y} $kept"#, "{\"a\":{\"b\":1}} x y 42\n"),
        ("!echo a b | awk '{print $2}' | awk '{print}'", "b\n"),
        ("!echo {kept} {} 'a{2}'", "42 {} a{2}\n"),
        ("!echo \"it's (\" # ['''\n!echo a \\\n  b\nprint(1)", "it's (\na b\n1\n"),
        ("for n in 1, 2:\n    # a comment\n\n    if n:\n        !echo {n}\n    !echo .", "1\n.\n2\n.\n"),
        ("def f(own):\n\tgot = !echo $own {own * kept}\n\treturn got\nprint(f(2))", "['2 84']\n"),
        ("x = !echo a; echo b >&2\nprint(x, x.s, repr(x.n))", "['a', 'b'] a b 'a\\nb'\n"),
        ("a, d['k'] = !seq 2\r\nprint(a, d)\r\n", "1 {'k': '2'}\n"),
        ("import asyncio\nawait asyncio.sleep(0)\n!cat\n%ls -d /tmp", "/tmp\n"),
    ];
    for (code, expected) in cases {
        assert_eq!(printed(&python, code).await, expected, "{code}");
    }
    assert_eq!(value(&python, "!!echo a").await, "['a']");
    assert!(error(&python, &format!("!echo {}", "a".repeat(3 << 20))).await.message.contains("128 KiB"));
}

#[tokio::test]
async fn python_is_never_changed_even_beside_a_magic() {
    let python = start(Limits::new()).await;
    ok(&python, "time = pwd = 5; pip = 1").await;
    let cases = [
        ("(kept\n%time)", "2"),
        ("kept \\\n%pwd", "2"),
        ("[kept\n  # a comment\n\n!= 1,\n kept\n  %time]", "[True, 2]"),
        (
            "'''\n!ls\n%pwd\nx = !ls\n%%time\npip install a\n'''",
            r"'\n!ls\n%pwd\nx = !ls\n%%time\npip install a\n'",
        ),
        ("'a\\\n!b'", "'a!b'"),
        ("f'''{kept\n%time} {kept\n!r}'''", "'2 42'"),
        ("x = '%s = !' % pip; x", "'1 = !'"),
        ("x = kept %time; x", "2"),
    ];
    for (code, expected) in cases {
        assert_eq!(value(&python, code).await, expected, "{code}");
        assert_eq!(value(&python, &format!("%matplotlib inline\n{code}")).await, expected, "{code}");
        assert_eq!(printed(&python, &format!("{code}\n!echo after")).await, "after\n", "{code}");
    }
    for code in ["x = [\n!ls\n]", "kept\n!= 1", "% kept", "'''\n!ls", "print(%pwd)"] {
        assert_eq!(error(&python, code).await.name, "SyntaxError", "{code}");
    }
}

#[tokio::test]
async fn an_error_has_the_line_as_it_was_written() {
    let python = start(Limits::new()).await;
    let cases = [
        ("!true \\\n  && true\n%matplotlib inline\n1 / 0", "ZeroDivisionError", 4, "1 / 0"),
        ("# first\n\n%%time\n!true\n1 / 0", "ZeroDivisionError", 5, "1 / 0"),
        ("%%capture\n%%time\n1 / 0", "ZeroDivisionError", 3, "1 / 0"),
        ("pass\n%time 1 / 0", "ZeroDivisionError", 2, "%time 1 / 0"),
        ("if kept:\n    %cd /nowhere", "FileNotFoundError", 2, "%cd /nowhere"),
        ("!true\nx +", "SyntaxError", 2, "x +"),
        ("%%time\n\nx +", "SyntaxError", 3, "x +"),
        ("pass\n  !true", "IndentationError", 2, "!true"),
        ("%%bash\nexit 3", "CalledProcessError", 1, "%%bash"),
    ];
    for (code, name, line, text) in cases {
        let error = error(&python, code).await;
        let frame = error.frames.last().unwrap();
        assert_eq!((&*error.name, frame.line, &*frame.code), (name, line, text), "{error:#?}");
        assert!(!error.traceback.contains("During handling"), "{error:#?}");
    }
    let chained = error(&python, "try:\n    %cd /nowhere\nexcept OSError: 1 / 0").await;
    assert!(chained.traceback.contains("line 2, in <module>\n    %cd /nowhere\n"), "{chained:#?}");
}

#[tokio::test]
async fn a_magic_that_is_unknown_or_misused_is_named() {
    let python = start(Limits::new()).await;
    let cases = [
        ("%sql select 1", "no magic %sql. These exist: %autoreload "),
        ("%%sql\nselect 1", "no magic %%sql"),
        ("%nothing", " %%bash "),
        ("x = 1\n%%time", "%%time has to be the first line"),
        ("%%writefile\na", "%%writefile [-a] PATH"),
        ("%%bash --bg\ntrue", "cannot use '--bg'"),
        ("%load_ext sql", "no extension 'sql'"),
        ("%env MISSING", "no variable MISSING"),
        ("%cd 'a", "unclosed quote"),
    ];
    for (code, why) in cases {
        let error = error(&python, code).await;
        assert!(error.name == "UsageError" && error.message.contains(why), "{error:#?}");
    }
}

#[tokio::test]
async fn the_folder_the_environment_and_files_change_for_one_interpreter() {
    let (sandbox, python) = start_under(&policy(Limits::new())).await;
    // None of these stands in for a module that magics need.
    for name in ["subprocess.py", "shlex.py", "random.py", "timeit.py"] {
        sandbox.write_file(name, "raise SystemExit(9)").await.unwrap();
    }
    assert_eq!(printed(&python, "%mkdir 'a b'\n%cd a b # it's new").await, "/workspace/a b\n");
    assert_eq!(
        printed(&python, "%env A={kept} b\n!echo $A; pwd").await,
        "env: A=42 b\n42 b\n/workspace/a b\n"
    );
    assert_eq!(value(&python, "a = %env A\nall = %env\na, all['A']").await, "('42 b', '42 b')");
    assert_eq!(value(&sandbox.interpreter(), "%pwd").await, "'/workspace'");

    let out = ok(&python, "%%writefile job.py\nimport sys\ntext = '''\n!{kept}'''").await;
    assert_eq!((&*out.stdout.text(), &*out.files[0]), ("Writing job.py\n", "a b/job.py"));
    ok(&python, "%%writefile -a job.py\nprint(__name__, sys.argv[1:])\n").await;
    assert_eq!(printed(&python, "%run job.py $kept 'x y'").await, "__main__ ['42', 'x y']\n");
    assert_eq!(value(&python, "text").await, r"'\n!{kept}'");
    assert_eq!(value(&python, "%cd -q -\n%pwd").await, "'/workspace'");
    assert_eq!(printed(&python, "%reset -f\nonly = 1\n%who").await, "only\n");
}

#[tokio::test]
async fn a_cell_can_be_timed_captured_or_given_to_bash() {
    let python = start(Limits::new()).await;
    let out = ok(&python, "%%time\nimport asyncio\nx = await asyncio.sleep(0, 6)\nx * 7").await;
    assert!(out.stdout.text().starts_with("CPU times: user ") && out.stdout.text().contains("\nWall time: "));
    assert_eq!(out.value.unwrap().text, "42");
    assert_eq!(value(&python, "%time y = x + 1\nz = %time y + 1\nx, y, z").await, "(6, 7, 8)");
    assert_eq!(ok(&python, "%time x;").await.value, None);
    let out = ok(&python, "calls = []\n%timeit -n 5 -r2 calls.append(1)\nlen(calls)").await;
    assert!(out.stdout.text().ends_with("of 2 runs, 5 loops each)\n") && out.value.unwrap().text == "10");

    let out = ok(&python, "%%bash -s $kept\nx=1\ncat\necho $x {x} $1\nnothing_here\ntrue").await;
    assert_eq!(out.stdout.text(), "1 {x} 42\n");
    assert!(out.stderr.text().contains("line 5: nothing_here"), "{out:#?}");
    ok(&python, "%%bash --no-raise-error\nfalse").await;

    let out = ok(&python, "%%capture got\nprint('a')\n!echo b\ndisplay(1)\n2").await;
    assert_eq!((out.stdout.written(), out.displays.len(), out.value), (0, 0, None));
    let out = ok(&python, "got.show()").await;
    assert_eq!((&*out.stdout.text(), out.displays.len()), ("a\nb\n", 2));
    assert_eq!(ok(&python, "%%html\n<b>").await.displays[0].html.as_deref(), Some("<b>"));
    assert!(
        ok(&python, "%config InlineBackend.figure_format = 'retina'")
            .await
            .stderr
            .text()
            .contains("no effect")
    );
}

#[tokio::test]
async fn autoreload_updates_what_was_imported() {
    let (sandbox, python) = start_under(&policy(Limits::new())).await;
    let write = async |n: &str| {
        let text =
            format!("def f(): return {n}\nclass A:\n    def m(self): return super().__eq__(self) and {n}");
        sandbox.write_file("mine.py", text).await.unwrap();
    };
    write("1").await;
    ok(&python, "%load_ext autoreload\n%autoreload 2\nimport mine\nfrom mine import f\na = mine.A()").await;
    for n in ["2", "3"] {
        write(n).await;
        assert_eq!(value(&python, "mine.f(), f(), a.m()").await, format!("({n}, {n}, {n})"));
    }
    write("(").await;
    assert!(ok(&python, "f()").await.stderr.text().starts_with("autoreload of mine failed: SyntaxError"));
    ok(&python, "%autoreload 0").await;
    write("4").await;
    assert_eq!(value(&python, "f()").await, "3");
}

#[tokio::test]
async fn a_shell_command_is_streamed_in_order_and_a_timeout_stops_it() {
    let python = start(Limits::new()).await;
    let code = "import sys\nfor n in range(9):\n  print(n, file=sys.stderr)\n  !echo $n\n  display(n)";
    let expected = String::from_iter((0..9).map(|n| format!("<err>{n}\n<out>{n}\n<display>{n}")));
    assert_eq!(transcript(&mut python.spawn(code).await.unwrap()).await, expected);

    let sleeper = Sleeper::new();
    for start in ["!", "x = !", "%%bash\n", "%%capture\n!"] {
        let cell = Cell::new(format!("{start}{sleeper} | cat\nkept = 0")).timeout(Duration::from_millis(300));
        assert_eq!(python.run(cell).await.unwrap().status, CellStatus::TimedOut);
        until("it is gone", || sleeper.count() == 0).await;
        assert_eq!(printed(&python, "print(kept)").await, "42\n");
    }
}

/// Writes a wheel whose module is reached only through a `.pth` file, as that of an editable install is.
const WHEEL: &str = r"
import zipfile
with zipfile.ZipFile('demo-1-py3-none-any.whl', 'w') as wheel:
    wheel.writestr('demo.py', 'N = 1')
    wheel.writestr('demo.pth', 'demo_source')
    wheel.writestr('demo_source/linked.py', 'N = 2')
    wheel.writestr('demo-1.dist-info/METADATA', 'Metadata-Version: 2.1\nName: demo\nVersion: 1\n')
    wheel.writestr('demo-1.dist-info/WHEEL', 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n')
    wheel.writestr('demo-1.dist-info/RECORD', '')
";

#[tokio::test]
async fn what_pip_installs_can_be_imported_at_once() {
    let (sandbox, python) = start_under(&policy(Limits::new()).writable_installs(true)).await;
    let other = sandbox.interpreter();
    ok(&other, WHEEL).await;
    assert_eq!(error(&python, "import demo").await.name, "ModuleNotFoundError");
    let code = "%pip install -q --no-index --find-links . demo>=1\nimport demo, linked\ndemo.N, linked.N";
    let out = ok(&python, code).await;
    assert_eq!((&*out.value.unwrap().text, out.files), ("(1, 2)", vec![]));
    assert_eq!(value(&other, "import linked; linked.N").await, "2");
    assert!(printed(&python, "pip show demo").await.contains("Version: 1\n"));
}
