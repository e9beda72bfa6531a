"""E2B's Python SDKs, unmodified, sync and async: each call that the service supports."""

import datetime
import io
import os

import e2b
import httpx
import pytest
from e2b import FileType, PtySize, SandboxQuery, SandboxState
from e2b_support import CONFIG, MEMORY_MB, OTHER_KEY, Awaited, native, pointed_at, sandbox_class
from support import science_venv, wait_until


@pytest.fixture(scope="module")
def url(serve):
    with pointed_at(serve(CONFIG, PATH=f"{science_venv()}/bin:{os.environ['PATH']}")) as url:
        yield url


@pytest.fixture(scope="module", params=["sync", "async"])
def sdk(request, url):
    with sandbox_class(request.param) as sdk:
        yield sdk


@pytest.fixture
def box(request, sdk):
    with sdk.create(getattr(request, "param", None), memory_mb=MEMORY_MB) as box:
        yield box


def is_async(thing):
    return isinstance(thing, Awaited)


def stream_input(commands, pid, *chunks):
    if not is_async(commands):
        return commands.stream_input(pid, chunks)
    stream = commands.stream_input(pid)
    for chunk in chunks:
        stream.send(chunk)
    return stream.close()


def seconds_left(box):
    return (box.get_info().end_at - datetime.datetime.now(datetime.UTC)).total_seconds()


def listed(sdk, **options):
    pages, ids = sdk.list(**options), []
    while pages.has_next:
        ids.append([info.sandbox_id for info in pages.next_items()])
    return ids


def test_a_sandbox_is_made_described_connected_to_and_killed(sdk):
    box = sdk.create(
        metadata={"job": "a b&c"}, envs={"A": "1"}, timeout=900, memory_mb=MEMORY_MB, cpu_count=1
    )
    info = box.get_info()
    assert (info.template_id, info.metadata, info.state) == ("devbox", {"job": "a b&c"}, SandboxState.RUNNING)
    assert (info.memory_mb, info.cpu_count, 600 < seconds_left(box) <= 900) == (MEMORY_MB, 1, True)
    again = sdk.connect(box.sandbox_id, timeout=10)
    assert again.commands.run("echo $A $USER $HOME $(whoami) $(pwd -P)").stdout == (
        "1 user /home/user user /home/user\n"
    )
    assert seconds_left(box) > 600, "connecting never shortens it"
    assert (box.is_running(), box.kill(), box.is_running(), box.kill()) == (True, True, False, False)
    for call in [box.get_info, lambda: sdk.connect(box.sandbox_id), lambda: box.set_timeout(5)]:
        with pytest.raises(e2b.SandboxNotFoundException):
            call()
    for call in [lambda: box.commands.run("true"), lambda: box.files.read("a"), lambda: box.files.list(".")]:
        with pytest.raises(e2b.SandboxNotRunningException):
            call()


def test_a_list_is_filtered_ordered_and_paged(sdk):
    before = datetime.datetime.now(datetime.timezone(datetime.timedelta(hours=5)))
    with (
        sdk.create(metadata={"k=é": "x y%"}) as a,
        sdk.create("default", metadata={"k=é": "x y%"}) as b,
        sdk.create(metadata={"k=é": "other"}) as c,
    ):
        a, b, c, pause = a.sandbox_id, b.sandbox_id, c.sandbox_id, c.pause
        assert listed(sdk, limit=2) == [[c, b], [a]]
        assert listed(sdk, limit=2, order="asc") == [[a, b], [c]]
        assert listed(sdk, query=SandboxQuery(metadata={"k=é": "x y%"})) == [[b, a]]
        assert listed(sdk, query=SandboxQuery(template="default", started_after=before)) == [[b]]
        assert listed(sdk, query=SandboxQuery(started_after=before + datetime.timedelta(hours=1))) == [[]]
        assert listed(sdk, api_key=OTHER_KEY) == [[]]
        pause()
        assert listed(sdk, query=SandboxQuery(state=[SandboxState.PAUSED])) == [[c]]
        assert listed(sdk, query=SandboxQuery(state=[SandboxState.RUNNING])) == [[b, a]]


def test_the_timeout_is_a_deadline_that_use_does_not_move(box):
    box.set_timeout(3000)
    assert seconds_left(box) > 2000
    running = box.commands.run("sleep 600", background=True, timeout=0)
    box.set_timeout(1)
    with pytest.raises(e2b.SandboxNotRunningException):
        running.wait()
    assert not box.is_running()


def test_a_pause_keeps_the_files_and_ends_the_processes(sdk, box):
    box.files.write("kept", "home")
    box.files.write("/workspace/kept", "workspace")
    box.commands.run("sleep 600", background=True, timeout=0)
    box.run_code("x = 1")
    assert (box.pause(), box.pause(), box.is_running()) == (True, False, False)
    assert box.get_info().state == SandboxState.PAUSED
    with pytest.raises(e2b.SandboxNotRunningException):
        box.commands.run("true")
    sdk.connect(box.sandbox_id, timeout=100)
    assert (box.get_info().state, 0 < seconds_left(box) <= 100) == (SandboxState.RUNNING, True)
    assert box.commands.run("cat kept /workspace/kept; pwd -P").stdout == "homeworkspace/home/user\n"
    assert box.commands.list() == []
    assert "earlier variables were gone" in box.run_code("x").error.traceback
    assert box.pause(mode="filesystem") and box.kill() and listed(sdk) == [[]]


@pytest.mark.parametrize("auto_resume", [False, True])
def test_a_sandbox_can_pause_at_its_timeout(sdk, auto_resume):
    with sdk.create(lifecycle={"on_timeout": "pause", "auto_resume": auto_resume}) as box:
        box.files.write("kept", "yes")
        box.set_timeout(2)
        wait_until(lambda: box.get_info().state == SandboxState.PAUSED)
        if not auto_resume:
            assert not box.is_running()
            box.connect()
        assert box.files.read("kept") == "yes"
        assert box.get_info().lifecycle["auto_resume"] == auto_resume


def test_what_cannot_be_honoured_is_refused_by_name(sdk, box):
    calls = {
        "a pause that keeps memory": lambda: box.pause(mode="full"),
        "keeps memory": lambda: sdk.create(lifecycle={"on_timeout": {"action": "pause", "mode": "full"}}),
        "network.allowOut": lambda: sdk.create(network={"allow_out": ["192.0.2.1"]}),
        "network.allowPublicTraffic": lambda: sdk.create(network={"allow_public_traffic": True}),
        "allow_internet_access": lambda: sdk.create(allow_internet_access=False),
        "volumeMounts": lambda: sdk.create(volume_mounts={"/data": "name"}),
        "Idempotency-Key": lambda: sdk.create(idempotency_key="once"),
        "no such template.*devbox": lambda: sdk.create("python:3.12"),
        "memoryMB": lambda: sdk.create(memory_mb=1 << 20),
        "metadata": lambda: sdk.create(metadata={"long": "x" * 300}),
        "max_sandbox_timeout": lambda: box.set_timeout(3601),
        "/fork": box.fork,
        "/snapshots": box.create_snapshot,
        "/metrics": box.get_metrics,
        "/network": lambda: box.update_network({}),
        "only one user": lambda: box.commands.run("id", user="root"),
        'cells in "r"': lambda: box.run_code("1", language="r"),
        "metadata requires": lambda: box.files.write("a", "", metadata={"a": "b"}),
    }
    for name, call in calls.items():
        with pytest.raises(e2b.SandboxException, match=name):
            call()
    with pytest.raises(e2b.AuthenticationException):
        sdk.create(api_key="stk_wrong")
    assert listed(sdk) == [[box.sandbox_id]] and box.is_running()
    sdk.create("default", allow_internet_access=False, network={"allow_public_traffic": False}).kill()


def test_a_command_streams_and_gives_its_exit_code(box):
    out, err = [], []
    box.files.make_dir("sub")
    done = box.commands.run(
        'echo $B $PWD; printf "\\xe2" >&2; cat',
        envs={"B": "é"},
        cwd="sub",
        on_stdout=out.append,
        on_stderr=err.append,
    )
    assert (done.exit_code, done.stdout, done.stderr, done.error) == (0, "é /home/user/sub\n", "\ufffd", None)
    assert ("".join(out), "".join(err)) == (done.stdout, done.stderr)
    with pytest.raises(e2b.CommandExitException) as failed:
        box.commands.run("echo no >&2; exit 3", user="user")
    assert (failed.value.exit_code, failed.value.stderr, failed.value.error) == (3, "no\n", "exit status 3")
    with pytest.raises(e2b.CommandExitException) as failed:
        box.commands.run(f"python3 -c 'bytearray({2 * MEMORY_MB} << 20)'")
    assert "memory" in failed.value.error
    with pytest.raises(e2b.InvalidArgumentException, match="cwd"):
        box.commands.run("true", cwd="/missing")


def test_output_far_beyond_the_kept_buffer_arrives_whole(box):
    assert box.commands.run("seq 2000000").stdout == "".join(f"{n}\n" for n in range(1, 2_000_001))


def test_a_command_dies_at_its_timeout(box):
    with pytest.raises(e2b.TimeoutException):
        box.commands.run("sleep 600", timeout=0.5)
    wait_until(lambda: box.commands.list() == [])


def test_what_a_command_leaves_running_is_kept_or_said_to_be_killed(sdk, box):
    pid = box.commands.run("sleep 600 >/dev/null 2>&1 & echo $!").stdout.strip()
    assert box.commands.run(f"cat /proc/{pid}/comm").stdout in ("sleep\n", "bash\n")
    with sdk.create("default") as other:
        assert 'background = "keep"' in other.commands.run("sleep 600 &").stderr


def test_a_background_command_outlives_its_client_and_is_joined_again(sdk, box):
    first = box.commands.run(
        "echo $$ > pid; read a; echo got $a; cat", background=True, stdin=True, envs={"C": "3"}
    )
    first.disconnect()
    [listed] = box.commands.list()
    assert (listed.pid, listed.cmd, listed.args[:2], listed.envs) == (
        first.pid,
        "/bin/bash",
        ["-l", "-c"],
        {"C": "3"},
    )
    second = sdk.connect(box.sandbox_id).commands.connect(first.pid)
    box.commands.send_stdin(first.pid, "one\n")
    stream_input(box.commands, first.pid, "two ", b"x" * 300_000)
    second.close_stdin()
    assert second.wait().stdout == "got one\ntwo " + "x" * 300_000
    assert box.files.read("pid") == f"{first.pid}\n", "the pid is the one that the guest sees"
    with pytest.raises(e2b.NotFoundException):
        box.commands.connect(first.pid)


def test_a_command_is_killed(box):
    running = box.commands.run("sleep 600", background=True)
    with pytest.raises(e2b.InvalidArgumentException, match="stdin"):
        running.send_stdin("closed")
    assert (box.commands.kill(running.pid), box.commands.kill(running.pid)) == (True, False)
    with pytest.raises(e2b.CommandExitException) as killed:
        running.wait()
    assert killed.value.exit_code == -1


def test_a_terminal_is_typed_in_resized_joined_and_killed(box):
    seen = []
    follow = {"on_data": seen.append} if is_async(box) else {}
    first = box.pty.create(PtySize(rows=10, cols=50), envs={"D": "4"}, **follow)
    first.disconnect()
    second = box.pty.connect(first.pid, **follow)
    box.pty.resize(first.pid, PtySize(rows=20, cols=70))
    box.pty.send_stdin(first.pid, b"echo $D$TERM $(stty size)\n")
    stream_input(box.pty, first.pid, b"exit\n")
    assert second.wait(**({} if is_async(box) else {"on_pty": seen.append})).exit_code == 0
    assert b"4xterm-256color 20 70\r\n" in b"".join(seen)
    third = box.pty.create(PtySize(rows=10, cols=50), **follow)
    assert (box.pty.kill(third.pid), box.pty.kill(third.pid)) == (True, False)


def test_files_are_written_and_read_in_every_form(box):
    data = os.urandom(3 << 20) + b"\r\n--"
    forms = [{}, {"gzip": True}, {"use_octet_stream": True}]
    for index, form in enumerate(forms):
        for content in [data, b""]:
            written = box.files.write(f"~/new/a {index}+%20é", content, **form)
            assert (written.path, written.type) == (f"/home/user/new/a {index}+%20é", FileType.FILE)
            assert box.files.read(written.path, format="bytes", gzip=bool(index)) == content
    box.files.write("/tmp/streamed", io.BytesIO(data))
    assert box.files.read("../../tmp/streamed", format="bytes") == data
    names = ["b/c.txt", 'quote" and; semi=colon', "back\\slash", "/tmp/é"]
    written = box.files.write_files([{"path": name, "data": name} for name in names])
    assert [info.path for info in written] == [os.path.join("/home/user", name) for name in names]
    assert [box.files.read(name) for name in names] == names
    if not is_async(box):
        assert b"".join(box.files.read("/tmp/streamed", format="stream")) == data


def test_a_file_call_that_fails_raises_the_sdks_own_error(sdk, box):
    box.files.write("folder/file", "")
    for call in [
        box.files.read,
        box.files.get_info,
        box.files.list,
        lambda path: box.files.rename(path, "a/b"),
    ]:
        with pytest.raises(e2b.FileNotFoundException):
            call("missing")
    calls = [lambda: box.files.read("folder"), lambda: box.files.write("folder", "")]
    calls += [lambda: box.files.make_dir("folder/file"), lambda: box.files.list("folder/file")]
    for call in calls:
        with pytest.raises(e2b.InvalidArgumentException):
            call()
    with pytest.raises(e2b.SandboxException, match="/usr"):
        box.files.write("/usr/file", "")
    with sdk.create("strict") as small, pytest.raises(e2b.NotEnoughSpaceException):
        small.files.write("large", bytes(300 << 20), gzip=True)
    assert not box.files.exists("a") and not box.files.exists("folder/file/beneath")


def test_folders_are_made_listed_moved_and_removed(box):
    assert (box.files.make_dir("top/b/deep"), box.files.make_dir("top/b")) == (True, False)
    box.files.write("top/a", "four")
    box.commands.run("chmod 640 top/a; touch -d @86400 top/a; ln -s b top/link; ln -s nowhere top/lost")
    info = box.files.get_info("top/a")
    assert (info.name, info.path, info.type, info.size) == ("a", "/home/user/top/a", FileType.FILE, 4)
    assert (info.mode, info.permissions, info.owner, info.group) == (0o640, "-rw-r-----", "user", "user")
    assert info.modified_time.timestamp() == 86400
    found = [
        (it.path.removeprefix("/home/user/top/"), it.type, it.symlink_target)
        for it in box.files.list("top", depth=3)
    ]
    assert found == [
        ("a", FileType.FILE, None),
        ("b", FileType.DIR, None),
        ("b/deep", FileType.DIR, None),
        ("link", FileType.SYMLINK, "/home/user/top/b"),
        ("lost", FileType.SYMLINK, "nowhere"),
    ]
    assert [it.name for it in box.files.list("top/link")] == ["deep"]
    assert box.files.get_info("top/link").symlink_target_type == FileType.DIR
    assert box.files.rename("top/a", "new/parent/a").path == "/home/user/new/parent/a"
    box.files.remove("top")
    box.files.remove("top")
    assert (box.files.exists("top"), box.files.exists("new/parent/a")) == (False, True)


@pytest.mark.parametrize("recursive", [False, True])
def test_a_folder_is_watched(box, recursive):
    box.files.make_dir("top/old")
    events = []
    watch = box.files.watch_dir(
        "top", recursive=recursive, **({"on_event": events.append} if is_async(box) else {})
    )

    def expect(*wanted):
        """Up to a marker, so that what must not come has had its turn."""
        box.commands.run("mkdir top/marker; rmdir top/marker")
        if is_async(box):
            wait_until(lambda: ("remove", "marker") in [(it.type.value, it.name) for it in events])
        else:
            events.extend(watch.get_new_events())
        assert {(it.type.value, it.name) for it in events if it.name != "marker"} == set(wanted)
        events.clear()

    box.files.write("top/a", "new")
    expect(("create", "a"), ("write", "a"))
    box.files.write("top/a", "replaced")
    expect(("write", "a"))
    box.commands.run("cd top; chmod 600 a; mv a b")
    expect(("chmod", "a"), ("rename", "a"), ("create", "b"))
    box.files.remove("top/b")
    expect(("remove", "b"))
    box.commands.run("cd top; mkdir -p new/deep; mkdir new/deep/x old/y")
    beneath = [("create", name) for name in ["new/deep", "new/deep/x", "old/y"]]
    expect(("create", "new"), *(beneath if recursive else []))
    watch.stop()
    with pytest.raises(e2b.FileNotFoundException):
        box.files.watch_dir("missing", **({"on_event": events.append} if is_async(box) else {}))


def test_signed_urls_need_no_header(box):
    upload = httpx.post(box.upload_url("signed"), files={"file": ("ignored", b"content")})
    assert upload.json() == [{"name": "signed", "path": "/home/user/signed", "type": "file"}]
    assert httpx.get(box.download_url("signed", "user", use_signature_expiration=60)).text == "content"
    expired = httpx.get(box.download_url("signed", use_signature_expiration=-60))
    assert expired.json() == {"code": 401, "message": "signature is already expired"}


def test_git_works(box):
    box.git.init("repository")
    box.files.write("repository/a", "")
    assert [it.name for it in box.git.status("repository").file_status] == ["a"]


def test_cells_keep_their_variables_and_stream(box):
    seen = []
    first = box.run_code(
        "import sys\nx = 6\nprint('out\u2028\x85')\nprint('err', file=sys.stderr)\ndisplay(1)\n'text'",
        on_stdout=seen.append,
        on_stderr=seen.append,
        on_result=seen.append,
    )
    assert ("".join(first.logs.stdout), "".join(first.logs.stderr)) == ("out\u2028\x85\n", "err\n")
    assert [(it.text, it.is_main_result) for it in first.results] == [("1", False), ("text", True)]
    assert (first.error, first.execution_count) == (None, 1)
    assert len(seen) == len(first.logs.stdout + first.logs.stderr + first.results)
    second = box.run_code(
        "import os\nx * 7, os.getcwd(), os.getenv('E'), os.getenv('USER')", envs={"E": "5", "USER": "u"}
    )
    assert (second.text, second.execution_count) == ("(42, '/home/user', '5', 'u')", 2)
    assert box.run_code("os.getenv('E'), os.getenv('USER')", language="python").text == "(None, 'user')"
    error = box.run_code("1 / 0").error
    assert (error.name, error.value, "1 / 0" in error.traceback) == (
        "ZeroDivisionError",
        "division by zero",
        True,
    )
    assert box.run_code("os._exit(3)").error.name == "InterpreterEnded"


def test_a_print_is_one_entry_and_a_cell_may_be_indented(box):
    code = """
        import time
        for n in range(20):
            print("a", n, "b")
            time.sleep(0.01)
        n
    """
    done = box.run_code(code)
    assert done.text == "19" and all(entry.endswith(" b\n") for entry in done.logs.stdout)


@pytest.mark.parametrize("box", ["default"], indirect=True)
def test_a_cell_has_rich_results(box):
    [plot] = box.run_code("import matplotlib.pyplot as plt\nplt.plot([1, 2]);").results
    assert plot.png.startswith("iVBORw0KGgo")
    assert "<table" in box.run_code("import pandas\npandas.DataFrame({'a': [1]})").results[0].html
    [shown] = box.run_code("from IPython.display import JSON\nJSON({'a': [1, '\\n']})").results
    assert shown.json == {"a": [1, "\n"]}


def test_a_cell_whose_client_gives_up_is_interrupted(box):
    box.run_code("import time\nx = 1")
    with pytest.raises(e2b.TimeoutException):
        box.run_code("time.sleep(600)", timeout=1)
    assert box.run_code("x").text == "1"


def test_contexts_have_variables_and_folders_of_their_own(box):
    context = box.create_code_context(cwd="/home/user/new", language="python")
    assert [(it.language, it.cwd) for it in box.list_code_contexts()] == [
        ("python", "/home/user"),
        ("python", "/home/user/new"),
    ]
    assert box.run_code("import os\nx = 1\nos.getcwd()", context=context).text == "/home/user/new"
    assert box.run_code("x").error.name == "NameError"
    box.restart_code_context(context)
    restarted = box.run_code("x", context=context)
    assert (restarted.error.name, restarted.execution_count) == ("NameError", 1)
    box.remove_code_context(context)
    assert len(box.list_code_contexts()) == 1
    with pytest.raises(e2b.NotFoundException):
        box.run_code("1", context=context)


def test_the_services_own_routes_see_the_same_sandbox(url, box):
    box.files.write("shared", "yes")
    path = f"/v1/sandboxes/{box.sandbox_id}"
    box.pause()
    assert native(url, "GET", path).json().items() >= {"parked": True, "paused": True}.items()
    assert native(url, "POST", f"{path}/exec", json={"command": ["cat", "shared"]}).json()["stdout"] == "yes"
    assert box.is_running()
