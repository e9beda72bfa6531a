"""The private local engine: its options, and that it ends with its parent and leaves nothing."""

import contextlib
import http.server
import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import zipfile
from pathlib import Path

import pytest
from support import HOST, descendants, is_running, wait_until

import stockade
from stockade import StockadeError

PARENT = f"""
import os, sys, threading, stockade

made = []
starter = threading.Thread(target=lambda: made.append(stockade.Client(**{HOST})))
starter.start()
starter.join()
client = made.pop()
sandbox = client.sandbox()
sandbox.snapshot()
job = sandbox.spawn(["sleep", "600"])
job.__enter__()
print(client._link.engine._process.pid, flush=True)
exec(input())
"""


@pytest.fixture
def temp(monkeypatch):
    """The engines' temporary folder. pytest's own has too long a name for a socket."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield Path(folder)


def cgroup_of(pid):
    """The name of a guest's sandbox among the cgroups, on v1 or v2."""
    groups = dict(line.split(":", 2)[1:] for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    return next(part for part in groups.get("memory", groups.get("")).split("/")[::-1] if "stockade-" in part)


@pytest.mark.parametrize(
    "ending",
    [
        "os.kill(os.getpid(), 9)",
        # The fork holds every descriptor of its parent until the test closes its stdin.
        "os.kill(os.getpid(), 9) if os.fork() else sys.stdin.read()",
        "(client.close(), sys.stdin.read()) if os.fork() else sys.stdin.read()",
        "os.execv('/bin/cat', ['cat'])",
        "sys.exit()",
    ],
)
def test_the_engine_ends_with_its_parent_and_leaves_nothing(ending, temp):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PARENT], **pipes) as parent:
        engine = int(parent.stdout.readline())
        family = [engine, *descendants(engine)]
        [guest] = [pid for pid in family if Path(f"/proc/{pid}/comm").read_text() == "sleep\n"]
        cgroup = cgroup_of(guest)
        [folder] = temp.iterdir()
        assert folder.stat().st_mode & 0o777 == 0o700
        assert b"stk_" not in Path(f"/proc/{engine}/cmdline").read_bytes()
        find = ["find", "/sys/fs/cgroup", "-name", cgroup]
        assert subprocess.run(find, capture_output=True, check=False).stdout
        print(ending, file=parent.stdin, flush=True)
        # Before the guest's timeout could do the work.
        wait_until(lambda: not any(map(is_running, family)), timeout=20)
        assert list(temp.iterdir()) == []
        assert not subprocess.run(find, capture_output=True, check=False).stdout


def test_forks_share_a_client_and_their_exit_leaves_it_running():
    code = f"""
        import os, signal, sys, stockade

        client = stockade.Client(**{HOST})
        client.exec("true")
        child = os.fork()
        for _ in range(20):
            assert client.exec(["echo", str(child)]).stdout == f"{{child}}\\n"
        if not child:
            sys.exit()
        assert os.wait()[1] == 0
        signal.signal(signal.SIGINT, lambda *_: None)
        os.killpg(os.getpid(), signal.SIGINT)
        assert client.exec("sleep 0.1").ok
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], check=True, start_new_session=True)


def test_a_dropped_client_stops_once_its_sandboxes_are_dropped(temp):
    sandbox = stockade.Client(**HOST).sandbox()
    assert sandbox.exec("true").ok and list(temp.iterdir())
    del sandbox
    assert list(temp.iterdir()) == []


def test_a_killed_engine_is_reported_and_cleared_away(temp):
    with (
        stockade.Client(**HOST) as client,
        client.sandbox() as sandbox,
        sandbox.stream(["sleep", "600"]) as job,
    ):
        os.kill(client._link.engine._process.pid, signal.SIGKILL)
        for call in (job.wait, lambda: client.exec("true")):
            with pytest.raises(StockadeError, match="local engine") as caught:
                call()
            assert caught.value.code == "unavailable"
    assert list(temp.iterdir()) == []


def test_nobody_can_take_the_place_of_an_engine_that_has_ended(temp):
    with stockade.Client(**HOST) as client, socket.socket(socket.AF_UNIX) as impostor:
        [folder] = temp.iterdir()
        client._link.engine._process.terminate()
        client._link.engine._process.wait()
        folder.mkdir()
        impostor.bind(str(folder / "socket"))
        impostor.listen()
        callers = []

        def answer():
            with contextlib.suppress(OSError), impostor.accept()[0] as caller:
                callers.append(caller)

        (answering := threading.Thread(target=answer)).start()
        with pytest.raises(StockadeError, match="local engine"):
            client.exec("true")
        impostor.shutdown(socket.SHUT_RDWR)
        answering.join()
        assert callers == []


def test_only_the_key_opens_the_socket(temp):
    with stockade.Client(**HOST), pytest.raises(StockadeError) as caught:
        stockade.Client(f"unix:{next(temp.iterdir())}/socket", key="guess").exec("true")
    assert caught.value.code == "unauthorized"


def test_a_long_temporary_folder_will_do(tmp_path, monkeypatch):
    (long := tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setenv("TMPDIR", str(long))
    with stockade.Client(**HOST) as client:
        assert client.exec("true").ok


def test_a_policy_mounts_and_wider_limits(tmp_path):
    for name in ("in", "out"):
        (tmp_path / name).mkdir()
    (tmp_path / "in/a").write_text("data")
    (policy := tmp_path / "agent.toml").write_text("env.A = 'set'\nfilesystem.read = ['in:/in']")
    limits = {"timeout": "2h", "memory": "1TiB"}
    with stockade.Client(policy=policy, write=[f"{tmp_path}/out:/out"], limits=limits, **HOST) as client:
        assert client.exec("cp /in/a /out/$A", timeout="1h").ok
        assert client.exec("echo $A", policy="strict").stdout == "\n"
        with pytest.raises(StockadeError, match="the client's limits"):
            client.exec("true", timeout="3h")
        # The caller is the operator, so it is told what a tenant is not.
        shutil.rmtree(tmp_path / "in")
        with pytest.raises(StockadeError, match=str(tmp_path)):
            client.exec("true")
    assert (tmp_path / "out/set").read_text() == "data"


def test_allowed_hosts(tmp_path):
    handler = lambda *args: http.server.SimpleHTTPRequestHandler(*args, directory=tmp_path)
    (tmp_path / "page").write_text("reached")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        for hosts, said in (([address], "reached"), ([], ""), (["*"], "")):
            with stockade.Client(allow_hosts=hosts, **HOST) as client:
                assert client.exec(["curl", "-sf", "--noproxy", "", f"http://{address}/page"]).stdout == said
        server.shutdown()


def test_packages(tmp_path, monkeypatch):
    (tmp_path / "feed").mkdir()
    with zipfile.ZipFile(tmp_path / "feed/answer-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("answer.py", "VALUE = 42")
        wheel.writestr("answer-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: answer\nVersion: 1\n")
        wheel.writestr("answer-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("answer-1.dist-info/RECORD", "")
    (policy := tmp_path / "policy.toml").write_text("packages.pip = './feed'")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    code = "import answer; print(answer.VALUE)"
    with stockade.Client(policy=policy, **HOST) as client, client.sandbox(packages=["answer"]) as sandbox:
        assert sandbox.run(code).stdout == client.run(code, packages=["answer"]).stdout == "42\n"
        assert sandbox.interpreter().run(code).stdout == "42\n"
        assert not sandbox.exec("ls /feeds/*/answer-1*").ok
    with stockade.Client(policy=policy, allow_registries=True, **HOST) as client:
        assert client.exec("ls /feeds/*/answer-1*").ok


def test_snapshots_last_in_a_state_folder(tmp_path):
    with stockade.Client(state_dir=tmp_path / "state", **HOST) as client, client.sandbox() as sandbox:
        sandbox.write_file("a", "kept")
        saved = sandbox.snapshot().id
    with stockade.Client(state_dir=tmp_path / "state", **HOST) as client:
        assert client.sandbox(snapshot=saved).read_file("a") == b"kept"


def test_relative_paths_start_from_the_folder_where_the_client_was_made(temp, monkeypatch):
    for name in ("in", "out", "elsewhere"):
        (temp / name).mkdir()
    (temp / "in/a").write_text("data")
    (temp / "own.toml").write_text("env.A = 'set'")
    (temp / "venv").symlink_to("/usr")
    monkeypatch.chdir(temp)
    paths = {"policy": "own.toml", "read": ["in:/in"], "write": ["out:/out"], "venv": "venv"}
    with stockade.Client(state_dir="state", **paths, **HOST) as client:
        [socket] = Path().glob("stockade-*/socket")
        with stockade.Client(f"unix:{socket}", key=client._link._key) as second:
            monkeypatch.chdir("elsewhere")
            assert second.run("import os; os.system('cp /in/a /out/$A')").ok
        client.sandbox().snapshot()
    assert (temp / "out/set").read_text() == "data" and list((temp / "state/snapshots/local").iterdir())


@pytest.mark.parametrize("kind", ["tasks", "threads"])
def test_hundreds_of_file_calls_at_once_wait_their_turn(kind):
    code = f"""
        import asyncio, resource, stockade
        from concurrent.futures import ThreadPoolExecutor
        from threading import Barrier

        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 4096))
        names = [f"{{n:03}}" for n in range(500)]

        async def tasks():
            async with stockade.AsyncClient(**{HOST}) as client, client.sandbox() as sandbox:
                await asyncio.gather(*(sandbox.write_file(name, name) for name in names))
                return await sandbox.exec("grep . *")

        def threads():
            def write(name, start=Barrier(len(names))):
                start.wait()
                sandbox.write_file(name, name)

            with stockade.Client(**{HOST}) as client, client.sandbox() as sandbox:
                with ThreadPoolExecutor(len(names)) as pool:
                    list(pool.map(write, names))
                return sandbox.exec("grep . *")

        found = asyncio.run(tasks()) if {kind!r} == "tasks" else threads()
        assert found.stdout.split() == [f"{{name}}:{{name}}" for name in names], found
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], check=True)


def test_the_guests_python_is_the_callers_unless_one_is_named():
    for venv, prefix in ((None, sys.prefix), ("/usr", "/usr")):
        with stockade.Client(venv=venv, **HOST) as client:
            assert client.run("import sys; print(sys.prefix)").stdout == f"{prefix}\n"


def test_one_user_meets_no_quota():
    with stockade.Client(policy="agent", **HOST) as client:
        jobs = [client.sandbox().spawn(["cat"]) for _ in range(20)]
        processes = [job.__enter__() for job in jobs]
        assert client.exec(["wc", "-c"], stdin="x" * (17 << 20)).stdout == f"{17 << 20}\n"
        for job, process in zip(jobs, processes, strict=True):
            process.close_stdin()
            assert process.wait().ok
            job.__exit__(None, None, None)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"policy": "agnet"}, 'did you mean "agent"'),
        ({"policy": "none.toml"}, "none.toml"),
        ({"policy": "a\0"}, "null byte"),
        ({"limits": {"memory": "lots"}}, "limits.memory"),
        ({"limits": {"memry": "1G"}}, "memry: there is no such option"),
        ({"read": "/srv"}, "read: give a list"),
        ({"read": ["/no/such"]}, "/no/such"),
        ({"allow_hosts": ["http://a/"]}, "allow_hosts"),
        ({"allow_private_hosts": ["http://a/"]}, "allow_private_hosts"),
        ({"allow_registries": "no"}, "allow_registries: give True or False"),
        ({"without": ["seccomp"]}, "cgroup, landlock"),
        ({"without": ["cgroupz"]}, "^'cgroupz' cannot be waived"),
        ({"venv": "/no/such"}, "bin/python3"),
        ({"state_dir": "/dev/null"}, "state_dir"),
        ({"polcy": "agent"}, "polcy: there is no such option"),
    ],
)
def test_a_wrong_option_is_explained(options, said, temp):
    with pytest.raises(StockadeError, match=said):
        stockade.Client(**HOST | options)
    assert list(temp.iterdir()) == []


def test_an_ordinary_user_with_no_cgroup_is_told_the_fix_and_it_works(temp):
    """The venv may be in a folder that only root can enter, so this is laid out as by `pip install --target`."""
    (site := temp / "site").mkdir()
    for name in ("stockade", "anyio", "h11", "httpcore2", "httpx2", "idna", "truststore", "websockets"):
        shutil.copytree(Path(importlib.util.find_spec(name).origin).parent, site / name)
    installed = Path(importlib.util.find_spec("httpx2").origin).parents[1]
    shutil.copy(installed / "typing_extensions.py", site)
    for metadata in installed.glob("http*2-*.dist-info"):
        shutil.copytree(metadata, site / metadata.name)
    subprocess.run(["install", "-D", Path(sys.prefix, "bin/stockade"), site / "bin/stockade"], check=True)
    (own := temp / "own").mkdir()
    user = {"user": 0x6FFF0001, "group": 0x6FFF0001, "extra_groups": []} if os.geteuid() == 0 else {}
    subprocess.run(["chmod", "-R", "a+rX", temp], check=True)
    own.chmod(0o777)
    code = """
        import stockade

        try:
            stockade.Client(cgroup_parent="/")
        except stockade.StockadeError as error:
            print(error.code, error)
        with stockade.Client(without=["cgroup"]) as client, client.sandbox() as sandbox:
            sandbox.snapshot()
            result = sandbox.run("print(6 * 7)")
            print(result.stdout.strip(), result.enforced["cgroup"])
    """
    variables = {"PYTHONPATH": site, "TMPDIR": own, "HOME": own}
    command = ["/usr/bin/python3", "-c", textwrap.dedent(code)]
    refusal, result = subprocess.check_output(command, env=variables, cwd=own, text=True, **user).splitlines()
    assert refusal.startswith("layer_unavailable the cgroup layer") and 'without=["cgroup"]' in refusal
    assert result == "42 None" and {path.name for path in own.iterdir()} <= {".cache"}
