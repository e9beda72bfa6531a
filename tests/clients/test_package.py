"""The package's calls: sync and async, on a local engine and on a service."""

import asyncio
import contextlib
import io
import logging
import multiprocessing
import pickle
import select
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from anyio.from_thread import start_blocking_portal
from support import HOST, WAIT_TIMEOUT, Blocking, entered, refused, snippets, wait_until

import stockade

FOREVER = "echo started; exec sleep 600"


@pytest.fixture(scope="module")
def service(serve, keys):
    return {"url": serve(STOCKADE_API_KEY=keys["key"]), "key": keys["key"]}


@pytest.fixture(scope="module", params=["sync-local", "async-local", "sync-service", "async-service"])
def client(request, service):
    options = (service if request.param.endswith("service") else HOST) | {"limits": {"timeout": 25}}
    if request.param.startswith("sync"):
        with stockade.Client(**options) as client:
            yield client
    else:
        with start_blocking_portal() as portal, Blocking(portal, stockade.AsyncClient(**options)) as client:
            yield client


@pytest.fixture
def sandbox(client):
    with client.sandbox() as sandbox:
        yield sandbox


def is_sleeping(sandbox):
    return "sleep" in sandbox.exec("cat /proc/[0-9]*/comm").stdout


def test_a_job_gets_its_options(client):
    code = "import os, sys; print(sys.argv[1:], os.environ['A'], os.getcwd(), sys.stdin.buffer.read())"
    result = client.run(code, args=["x", Path("y")], env={"A": "é"}, cwd=Path("/tmp"), stdin=b"\xff")
    assert result.stdout == "['x', 'y'] é /tmp b'\\xff'\n"
    assert result.ok and result.enforced["seccomp"] and result.peak_memory_bytes > 0
    assert client.exec('echo "$1"', args=["a b"]).stdout == "a b\n"
    assert client.run({"lib.py": b"x = 42", "main.py": "import lib; print(lib.x)"}).stdout == "42\n"
    built = client.run("int main() { return 3; }", "c")
    assert (built.ok, built.exit_code, built.compile.ok) == (False, 3, True)


def test_what_a_guest_does_is_a_result(client):
    assert client.exec(FOREVER, timeout=0.1).status == "timed_out"
    hog = client.run("x = b'x' * (128 << 20)", limits={"memory": "32MiB"})
    assert (hog.status, hog.limits_hit) == ("memory_limit", ("memory",))
    raw = client.exec(r"printf '\377a' >&2; kill $$")
    assert (raw.stderr, raw.raw_stderr, raw.signal) == ("\ufffda", b"\xffa", signal.SIGTERM)
    cut = client.exec("printf abcdefghij", limits={"output": "5B"})
    assert cut.stdout_truncated and cut.stdout == "abc\n[... 5 bytes truncated ...]\nij"
    [denial] = client.exec("mknod a c 0 0").denials
    assert denial.kind == "syscall" and "mknod" in denial.name


def test_files(sandbox):
    name, large = "a b/é?&#%2F+.bin", bytes(range(256)) * 4096
    for content in (large, io.BytesIO(large), [large[:5], b"", large[5:]]):
        sandbox.write_file(name, content)
        assert sandbox.read_file(name) == large
    with sandbox.open_file(Path(name)) as pieces:
        assert b"".join(pieces) == large
    [entry] = sandbox.list_dir("a b")
    assert entry == sandbox.stat(name) and (entry.kind, entry.size) == ("file", len(large))
    sandbox.make_dir("x/y")
    [change] = sandbox.apply_patch("--- /dev/null\n+++ x/new\n@@ -0,0 +1 @@\n+hi\n")
    assert (change.path, change.kind, sandbox.read_file("/workspace/x/new")) == ("x/new", "created", b"hi\n")
    assert refused(lambda: sandbox.remove("x")).code == "not_empty"
    sandbox.remove("x", recursive=True)
    assert [entry.name for entry in sandbox.list_dir()] == ["a b"]
    sandbox.exec("truncate -s 1G sparse")
    assert refused(lambda: sandbox.read_file("sparse")).code == "too_large"


def test_a_name_that_is_not_utf8_can_be_read_and_removed(sandbox):
    sandbox.exec(r"printf data > $'caf\351 %41'")
    [entry] = sandbox.list_dir()
    assert entry.name == "caf\udce9 %41" and sandbox.stat(entry.name) == entry
    assert sandbox.read_file(entry.name) == b"data"
    sandbox.remove(entry.name)
    assert sandbox.list_dir() == [] and refused(lambda: sandbox.stat("\ud800")).field == "path"


def test_a_stream_gives_whole_characters_and_then_the_result(client):
    with client.stream(r"printf '\303'; sleep 0.1; printf '\251'; echo no >&2; exit 3") as stream:
        chunks = list(stream)
        assert stream.wait().exit_code == 3
    said = {name: "".join(one.text for one in chunks if one.stream == name) for name in ("stdout", "stderr")}
    assert said == {"stdout": "é", "stderr": "no\n"}
    with client.stream(code="print('x' * 500_000)") as stream:
        assert len(stream.wait().stdout) == 500_001


@pytest.mark.parametrize("how", ["stream", "spawn"])
def test_leaving_the_block_kills_the_job(client, how):
    with client.sandbox() as sandbox:
        with getattr(sandbox, how)(FOREVER) as job:
            assert next(job).text == "started\n"
            wait_until(lambda: is_sleeping(sandbox))
        wait_until(lambda: not is_sleeping(sandbox), timeout=15)
        assert "inside the block" in str(refused(job.wait))


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("how", ["stream", "spawn"])
def test_a_fork_does_not_keep_a_job_alive(sandbox, how):
    worker = multiprocessing.get_context("fork").Process(target=signal.pause, daemon=True)
    try:
        with getattr(sandbox, how)(FOREVER):
            wait_until(lambda: is_sleeping(sandbox))
            worker.start()
        wait_until(lambda: not is_sleeping(sandbox), timeout=15)
    finally:
        worker.kill()
        worker.join()


def test_the_debug_log_does_not_hold_the_key(sandbox, caplog):
    with caplog.at_level(logging.DEBUG), sandbox.spawn("true") as process:
        assert process.wait().ok and sandbox.exec("true").ok
    assert caplog.records and "stk_" not in caplog.text


def test_a_process_takes_input_and_signals(sandbox):
    with sandbox.spawn(["wc", "-c"]) as process:
        process.write(bytes(3 << 20))
        process.close_stdin()
        assert process.wait().stdout == f"{3 << 20}\n"
        process.cancel()
    with sandbox.spawn("stty size; read; stty size", terminal=(24, 80)) as process:
        said = ""
        while "\n" not in said:
            said += next(process).text
        process.resize(30, 100)
        process.write("\n")
        assert process.wait().stdout.split() == ["24", "80", "30", "100"]
    with sandbox.spawn(["sleep", "600"]) as process:
        process.signal(999)
        assert refused(process.wait).field == "signal"
        process.signal(signal.SIGUSR1)
        assert process.wait().signal == signal.SIGUSR1
    with sandbox.spawn(["sleep", "600"]) as process:
        process.cancel()
        assert process.wait().status == "cancelled"


def test_snapshots_and_sandboxes_end_with_their_blocks(client):
    with client.sandbox() as sandbox:
        sandbox.write_file("a", "kept")
        with sandbox.snapshot() as saved, client.sandbox(snapshot=saved) as copy:
            assert copy.read_file("a") == b"kept"
            assert [one.id for one in client.snapshots()] == [saved.id]
            assert [one.id for one in client.sandboxes()] == [sandbox.id, copy.id]
    assert client.snapshots() == client.sandboxes() == []
    sandbox.close()
    for call in (lambda: sandbox.exec("true"), lambda: entered(sandbox.spawn("true"))):
        assert refused(call).code == "not_found"


def test_the_interpreter(sandbox):
    with sandbox.interpreter() as python:
        cell = python.run("x = 6; print('hi'); open('made', 'w').close(); x * 7")
        assert (cell.ok, cell.stdout, cell.value.text, cell.files) == (True, "hi\n", "42", ("made",))
        error = python.run("x / 0").error
        assert (error.name, error.frames[-1].code) == ("ZeroDivisionError", "x / 0")
        cell = python.run("while True: pass", timeout=0.2)
        assert (cell.status, cell.state_lost, python.run("x").value.text) == ("timed_out", False, "6")
    assert python.run("x").error.name == "NameError"


def test_bad_input_names_its_cause_and_the_sandbox_lives_on(client, sandbox):
    invalid = "invalid_request"
    cases = [
        (lambda: client.run("1", "cobol"), "language_unavailable", "language"),
        (lambda: client.run(None), invalid, "command"),
        (lambda: client.run(b"1"), invalid, "code"),
        (lambda: client.run(Path("a.py")), invalid, "code"),
        (lambda: client.run("\ud800"), invalid, "code"),
        (lambda: client.run("1", timout=1), invalid, "timout"),
        (lambda: client.run("1", timeout=-1), invalid, "limits.timeout"),
        (lambda: client.run("1", timeout=3600), invalid, "limits.timeout"),
        (lambda: client.run("1", timeout=float("nan")), invalid, "limits"),
        (lambda: client.run("1", limits="1GiB"), invalid, "limits"),
        (lambda: client.run("1", limits={"memry": "1GiB"}), invalid, "limits.memry"),
        (lambda: client.run("1", args="abc"), invalid, "args"),
        (lambda: client.run("1", packages="numpy"), invalid, "packages"),
        (lambda: client.run("1", env={"A": 1}), invalid, "env.A"),
        (lambda: client.run("1", stdin=1), invalid, "stdin"),
        (lambda: client.run("1", policy="none"), invalid, "policy"),
        (lambda: client.exec([]), invalid, "command"),
        (lambda: client.exec(["echo", 1]), invalid, "command"),
        (lambda: client.exec(["echo", *["x" * 100_000] * 21]), "too_large", "command"),
        (lambda: client.exec(["no-such"]), "program_not_found", "command"),
        (lambda: entered(client.stream(["no-such"])), "program_not_found", "command"),
        (lambda: client.sandbox(snapshot="0" * 32), "not_found", "snapshot"),
        (lambda: entered(sandbox.spawn(["no-such"])), "program_not_found", "command"),
        (lambda: entered(sandbox.spawn("cat", terminal=True)), invalid, "terminal"),
        (lambda: entered(sandbox.spawn("cat", stdin="x" * (2 << 20))), "too_large", "stdin"),
        (lambda: sandbox.read_file("none"), "not_found", "path"),
        (lambda: sandbox.read_file(None), invalid, "path"),
        (lambda: sandbox.read_file("a" * 100_000), "too_large", "path"),
        (lambda: sandbox.write_file("/usr/x", bytes(8 << 20)), "permission_denied", "path"),
        (lambda: sandbox.write_file("a", 1), invalid, "content"),
        (lambda: sandbox.write_file("a", io.StringIO("text")), invalid, "content"),
        (lambda: sandbox.apply_patch("nonsense"), invalid, "body"),
    ]
    errors = [refused(call) for call, _, _ in cases]
    assert [(error.code, error.field) for error in errors] == [case[1:] for case in cases]
    assert sandbox.list_dir() == []
    assert vars(pickle.loads(pickle.dumps(errors[0]))) == vars(errors[0])


def test_threads_share_a_client(client):
    with ThreadPoolExecutor(16) as threads:
        said = list(threads.map(lambda n: client.exec(["echo", str(n)]).stdout, range(48)))
    assert said == [f"{n}\n" for n in range(48)]


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_late_reader_gets_all_output_and_the_result(kind, serve, keys):
    url = serve("http.client_timeout = 2", STOCKADE_API_KEY=keys["key"])
    with contextlib.ExitStack() as held:
        if kind == "sync":
            client = stockade.Client(url, key=keys["key"])
        else:
            portal = held.enter_context(start_blocking_portal())
            client = Blocking(portal, stockade.AsyncClient(url, key=keys["key"]))
        sandbox = held.enter_context(held.enter_context(client).sandbox())
        process = held.enter_context(sandbox.spawn("for n in {1..40}; do echo $n; sleep 0.005; done"))
        watch, inner = select.poll(), process._socket
        watch.register(
            inner.socket if kind == "sync" else inner.transport.get_extra_info("socket"), select.POLLRDHUP
        )
        assert watch.poll(WAIT_TIMEOUT * 1000)
        for _ in range(3):
            process.write("too late")
        assert "".join(chunk.text for chunk in process).split() == [str(n + 1) for n in range(40)]
        assert process.wait().ok


def test_cancelling_a_call_kills_its_job():
    async def is_sleeping(sandbox):
        return "sleep" in (await sandbox.exec("cat /proc/[0-9]*/comm")).stdout

    async def main():
        async with asyncio.timeout(20), stockade.AsyncClient(**HOST) as client, client.sandbox() as sandbox:
            job = asyncio.create_task(sandbox.exec(FOREVER))
            while not await is_sleeping(sandbox):
                pass
            job.cancel()
            while await is_sleeping(sandbox):
                pass

    asyncio.run(main())


def test_a_wrong_address_or_key_is_explained(service, monkeypatch, tmp_path):
    def error(**options):
        return refused(lambda: stockade.Client(**service | options).exec("true"))

    monkeypatch.delenv("STOCKADE_API_KEY", raising=False)
    for url in ("", "localhost:7878", "ftp://localhost", "http://", "http://localhost:x", "unix:", 7878):
        assert error(url=url).field == "url"
    assert {error(key=key).code for key in (None, "", "wrong", "é", "a\nb")} == {"unauthorized"}
    assert "STOCKADE_API_KEY" in error(key="wrong").hint
    assert error(url=None).field == "key"
    assert error(read=["/srv"]).field == "read"
    assert error(url=f"unix:{tmp_path}/none").code == "unavailable"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert error(url=f"http://127.0.0.1:{deaf.getsockname()[1]}").code == "unavailable"
    monkeypatch.setenv("STOCKADE_API_KEY", service["key"])
    with stockade.Client(service["url"] + "/") as client:
        assert client.exec("true").ok
    assert "closed" in str(refused(lambda: client.exec("true")))


@pytest.mark.parametrize("index", range(3))
def test_the_manual(index, tmp_path):
    subprocess.run(
        [sys.executable, "-W", "error", "-c", snippets("docs/guides/python.md")[index]],
        check=True,
        cwd=tmp_path,
    )
