//! What a cell returns.

use serde_json::json;
use stockade::{CellStatus, Command, Limits};

use crate::{ok, policy, start, start_under, support, value};

#[tokio::test]
async fn a_cell_returns_its_streams_and_its_last_expression() {
    let python = start(Limits::new()).await;
    let code = "import os, warnings\nprint('a')\nos.system('echo b')\nwarnings.warn('hm')\n'é' * 2";
    let out = ok(&python, code).await;
    assert_eq!((&*out.stdout.text(), &*out.value.unwrap().text), ("a\nb\n", "'éé'"));
    assert!(out.stderr.text().starts_with("<cell 2>:4: UserWarning: hm"), "{:?}", out.stderr);
    assert_eq!(value(&python, "_, kept, __name__").await, "('éé', 42, '__main__')");
    for silent in ["", "# nothing", "None", "kept;", "'é' ; # note", "x = 1", "exit(0)"] {
        let out = ok(&python, silent).await;
        assert_eq!((out.value, out.stdout.written(), out.stderr.written()), (None, 0, 0), "{silent}");
    }
    assert_eq!(value(&python, "kept # note;").await, "42");
    ok(&python, "from __future__ import annotations").await;
    ok(&python, "def later(n: Unknown): pass").await;
    ok(&python, "import signal; signal.signal(signal.SIGALRM, lambda *_: 1 / 0); signal.alarm(1)").await;
    tokio::time::sleep(std::time::Duration::from_millis(1500)).await;
    assert_eq!(ok(&python, "print('x' * 300_000)").await.stdout.written(), 300_001);
}

#[tokio::test]
async fn an_exception_has_the_frames_of_the_cells_and_no_other() {
    let python = start(Limits::new()).await;
    ok(&python, "def half(n):\n    return n / 0").await;
    let out = python.run("print('before')\nhalf(1)").await.unwrap();
    assert_eq!((out.status, &*out.stdout.text(), out.stderr.written()), (CellStatus::Error, "before\n", 0));
    let error = out.error.unwrap();
    assert_eq!((&*error.name, &*error.message), ("ZeroDivisionError", "division by zero"));
    let expected = json!([
        {"file": "<cell 3>", "line": 2, "function": "<module>", "code": "half(1)"},
        {"file": "<cell 2>", "line": 2, "function": "half", "code": "return n / 0"},
    ]);
    assert_eq!(json!(error.frames), expected);
    assert!(error.traceback.starts_with("Traceback (most recent call last):\n  File \"<cell 3>\", line 2"));

    let unprintable = "class Odd(Exception):\n    __str__ = None\nraise Odd";
    let failures = [
        ("x = 1\nx +", "SyntaxError"),
        ("input()", "EOFError"),
        ("import sys; sys.exit(3)", "SystemExit"),
        ("def f(): f()\nf()", "RecursionError"),
        ("raise ValueError('\\ud800\\0')", "ValueError"),
        ("class A:\n    def __repr__(self): raise KeyError\nA()", "KeyError"),
        (unprintable, "Odd"),
        ("class Empty(Exception):\n    __len__ = lambda self: 0\nraise Empty", "Empty"),
    ];
    for (code, name) in failures {
        let error = python.run(code).await.unwrap().error.unwrap();
        assert!(error.name == name && !error.frames.is_empty(), "{error:#?}");
        assert!(!error.traceback.contains("<interpreter>"), "{error:#?}");
    }
    assert_eq!(value(&python, "kept").await, "42");
}

#[tokio::test]
async fn await_works_at_the_top_and_so_do_other_ways_to_be_concurrent() {
    let python = start(Limits::new()).await;
    ok(
        &python,
        "import asyncio\nawait asyncio.sleep(0)\ntask = asyncio.ensure_future(asyncio.sleep(0.01, 7))",
    )
    .await;
    assert_eq!(value(&python, "asyncio.run(asyncio.sleep(0, 6))").await, "6");
    assert_eq!(value(&python, "await task").await, "7");
    let pool = "import multiprocessing\ndef double(n): return 2 * n\n\
                with multiprocessing.get_context('fork').Pool(2) as pool: done = pool.map(double, [1, 2])\ndone";
    assert_eq!(value(&python, pool).await, "[2, 4]");
    // The child comes to the end of the cell too, and must not answer for it.
    assert_eq!(
        value(&python, "import os\npid = os.fork()\nos.waitpid(pid, 0)[1] if pid else 'child'").await,
        "0"
    );
}

#[tokio::test]
async fn a_cell_shares_the_sandboxs_files_and_names_those_that_it_wrote() {
    let (sandbox, python) = start_under(&policy(Limits::new())).await;
    sandbox.write_file("mine.py", "N = 5").await.unwrap();
    let code = "import mine, os\nos.mkdir('out')\nfor name in 'out/é', 'a', '/tmp/b': open(name, 'w').write('1')\n\
                os.symlink('/etc/passwd', 'link')";
    assert_eq!(ok(&python, code).await.files, ["a", "out/é"]);
    for digit in 2..6 {
        assert_eq!(ok(&python, &format!("open('a', 'w').write('{digit}')")).await.files, ["a"]);
    }
    assert!(ok(&python, "open('a').read()").await.files.is_empty());
    assert_eq!(sandbox.exec(Command::shell("cat a")).await.unwrap().stdout.text(), "5");

    // None of these stands in for a module that the interpreter needs.
    for name in ["ast.py", "json.py", "signal.py"] {
        sandbox.write_file(name, "raise SystemExit(9)").await.unwrap();
    }
    python.restart().await;
    assert_eq!(value(&python, "import mine; mine.N, 'kept' in dir()").await, "(5, False)");
}

#[tokio::test]
async fn a_value_comes_in_each_form_that_it_offers() {
    let python = start(Limits::new()).await;
    let code = r"
import unittest.mock
class Shown:
    def __repr__(self): return 'plain'
    def _repr_html_(self): return '<b>'
    def _repr_latex_(self): raise OSError
    def _repr_json_(self): return {'a': 1}, {}
    def _repr_mimebundle_(self, **options): return {'image/png': 'AP8=', 'text/markdown': '*'}
display(Shown, 1)
display(unittest.mock.Mock())
Shown()";
    let out = ok(&python, code).await;
    let forms = json!({"text": "plain", "html": "<b>", "json": "{\"a\": 1}", "markdown": "*", "png": "AP8="});
    assert_eq!(json!(out.value), forms);
    assert_eq!(json!(out.displays[..2]), json!([{"text": "<class '__main__.Shown'>"}, {"text": "1"}]));
    assert_eq!(out.displays[2].html, None);
}

#[tokio::test]
async fn figures_come_as_png_and_a_data_frame_as_html() {
    let Some(python) = crate::displays::start_with("science").await else { return };
    let code = "import matplotlib; matplotlib.use('Agg')\nimport matplotlib.pyplot as plt, pandas\n\
                plt.plot([1, 2]); plt.show()\nplt.bar([1], [2])\npandas.DataFrame({'price': [3]})";
    let out = ok(&python, code).await;
    let images = Vec::from_iter(out.displays.iter().map(|shown| shown.png.clone().unwrap()));
    assert!(
        images.len() == 2 && images[0] != images[1] && images.iter().all(|png| png.starts_with(b"\x89PNG"))
    );
    assert!(out.value.unwrap().html.unwrap().contains("<th>price</th>"));

    let out = ok(&python, "figure, axes = plt.subplots()\nfigure").await;
    assert!(out.displays.is_empty() && out.value.unwrap().png.is_some(), "a figure comes once");
    let out = python.run("plt.title('$\\\\nonsense$');").await.unwrap();
    assert_eq!(out.status, CellStatus::Error);
    assert!(ok(&python, "1").await.displays.is_empty(), "a figure that cannot be drawn is not kept");
}

#[tokio::test(flavor = "multi_thread")]
async fn twenty_interpreters_work_at_once_and_share_nothing() {
    let stockade = support::stockade().await;
    let (mut tasks, all_there) =
        (tokio::task::JoinSet::new(), std::sync::Arc::new(tokio::sync::Barrier::new(20)));
    for own in 0..20 {
        let python = stockade.sandbox(&policy(Limits::new())).await.unwrap().interpreter();
        let all_there = all_there.clone();
        tasks.spawn(async move {
            ok(&python, &format!("import os; seen = []; open('/tmp/{own}', 'w')")).await;
            all_there.wait().await;
            for _ in 0..20 {
                ok(&python, &format!("seen.append({own})")).await;
            }
            let seen = value(&python, "len(seen), set(seen), os.listdir('/tmp')").await;
            assert_eq!(seen, format!("(20, {{{own}}}, ['{own}'])"));
        });
    }
    assert_eq!(tasks.join_all().await.len(), 20);
}

#[tokio::test]
async fn clones_take_turns_and_two_in_one_sandbox_have_their_own_variables() {
    let (sandbox, python) = start_under(&policy(Limits::new())).await;
    let clone = python.clone();
    let (_, second) =
        tokio::join!(ok(&python, "import time; time.sleep(0.1); kept += 1"), value(&clone, "kept"));
    assert_eq!(second, "43");
    assert_eq!(value(&sandbox.interpreter(), "'kept' in dir()").await, "False");
}
