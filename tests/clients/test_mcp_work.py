"""The MCP tools that a coding agent works with, through the official client."""

import asyncio
import json
import re
import signal
import subprocess
import urllib.request

import pytest
from conftest import CHECKOUT, STOCKADE, WAIT_TIMEOUT
from test_mcp import CGROUP, connect, run


async def cancel_once_begun(tools, name, **arguments):
    call = asyncio.ensure_future(tools.call(name, **arguments))
    while "begun" not in await tools.text("list_dir"):
        await asyncio.sleep(0.02)
    call.cancel()
    await tools.text("exec", command="rm begun")


async def read_until(tools, id, words, seen=""):
    while words not in seen:
        assert not seen or "is running" in seen.splitlines()[-1], seen
        seen += await tools.text("process", action="read", id=id, timeout=60)
    return seen


def test_the_shell_keeps_its_state_through_timeouts_cancels_and_parallel_calls():
    async def test():
        async with connect("mcp") as tools:
            await tools.text("shell", command="mkdir src; cd src; n=0")
            await asyncio.gather(*(tools.text("shell", command="n=$((n + 1))") for _ in range(8)))
            assert "timed out" in await tools.text("shell", fails=True, command="sleep 1000", timeout=0.2)
            await cancel_once_begun(tools, "shell", command="touch ../begun; sleep 1000")
            said = await tools.text("shell", command="echo $n; echo $PWD >&2; echo end")
            assert said.endswith("8\n/workspace/src\nend\n")

            await tools.text("run_python", code="x = 1")
            await tools.text("reset", target="shell")
            assert await tools.text("shell", command="echo $PWD $n; ls") == "/workspace\nsrc\n"
            assert await tools.text("run_python", code="x") == "1"
            await tools.text("reset", target="python")
            assert "NameError" in await tools.text("run_python", fails=True, code="x")
            assert "exit code 3" in await tools.text("shell", fails=True, command="exit 3")

    run(test())


def test_a_call_has_a_folder_ordered_streams_true_sizes_and_progress():
    async def test():
        async with connect("mcp", "-e", "MINE", "--output-limit", "100KiB", MINE="1") as tools:
            line = "echo $MINE; pwd >&2; echo 3"
            assert await tools.text("exec", command=line, cwd="/tmp") == "1\n3\n[stderr]\n/tmp\n"
            assert await tools.text("exec", command=line, cwd="/tmp", merge_output=True) == "1\n/tmp\n3\n"
            said = await tools.text("run_code", language="bash", code=line, cwd="~", merge_output=True)
            assert said == "1\n/home/sandbox\n3\n"
            code = "import sys; print(1); print(2, file=sys.stderr); print(3)"
            assert await tools.text("run_python", code=code, merge_output=True) == "1\n2\n3\n"
            said = await tools.text("run_python", code="print('a' + '€' * 100000 + 'z')", merge_output=True)
            assert re.match(r"a€+\n\[... truncated from 300003 bytes.*\]\n€+z\n", said) and len(said) < 9000
            code = "import time; open('begun', 'w'); time.sleep(1000)"
            await cancel_once_begun(tools, "run_python", code=code, merge_output=True)
            assert await tools.text("run_python", code="time.__name__") == "'time'"
            assert "nowhere" in await tools.text("exec", fails=True, command="true", cwd="nowhere")
            assert "truncated from 588895 bytes" in await tools.text("exec", command="seq 100000 | tee n")
            part = await tools.text("read_file", path="n", line=5, count=2)
            assert part == "5\n6\nstockade: the file has 100000 lines. For the next part, give line 7."

            reports = []

            async def on_progress(progress, total, message):
                reports.append(progress)
                if len(reports) == 2:
                    asyncio.ensure_future(tools.call("write_file", path="go", content=""))

            arguments = {"command": "until [ -e go ]; do sleep 0.05; done"}
            result = await tools.session.call_tool("exec", arguments, progress_callback=on_progress)
            assert not result.is_error and reports[0] < reports[1]

    run(test())


def test_background_processes_are_started_read_fed_signalled_and_stopped():
    async def test():
        async with connect("mcp", "--policy", "devbox") as tools:

            async def process(action, fails=False, **arguments):
                return await tools.text("process", fails=fails, action=action, **arguments)

            said = await process("start", command="pwd; cat; echo bye >&2; exit 3", cwd="/tmp")
            await read_until(tools, "p1", "/tmp\n", said)
            assert (
                await process("input", id="p1", text="é\n", timeout=60)
                == "é\n[p1 is running. Next offset: 8]"
            )
            assert await process("read", id="p1", offset=5) == "é\n[p1 is running. Next offset: 8]"
            assert await process("wait", id="p1", timeout=0.01) == "[p1 is running. Next offset: 8]"
            await tools.call("process", action="input", id="p1", close=True)
            assert await process("wait", fails=True, id="p1", offset=8) == "bye\n[p1 exited with code 3]"

            said = await process("start", command="python3 -q", terminal=True)
            await read_until(tools, "p2", ">>>", said)
            said = await process("input", id="p2", text="print(6 * 7, flush=True); input()\n")
            await read_until(tools, "p2", "42", said)
            waiting = asyncio.ensure_future(process("wait", id="p2"))
            assert "p2 is running: python3 -q" in await process("list")
            waiting.cancel()
            await read_until(tools, "p2", "KeyboardInterrupt", await process("signal", id="p2", signal="int"))
            assert "[p2 was stopped]" in await process("stop", id="p2")

            said = await tools.text("exec", command="(until [ -e go ]; do sleep 0.05; done; echo late) &")
            assert "background process p3" in said and "process tool" in said
            await tools.text("write_file", path="go", content="")
            assert await process("wait", id="p3") == "late\n[p3 exited with code 0]"

            await tools.call("process", action="start", command="sleep 1000", timeout=0.1)
            assert "timed out after 100ms" in await process("wait", fails=True, id="p4")
            started = await asyncio.gather(*(process("start", command="sleep 1000") for _ in range(4)))
            ids = {re.search(r"\[(p\d+) is running", said)[1] for said in started}
            assert len(ids) == 4
            await process("start", command="sleep 1000 &")
            assert "background process p10" in await process("wait", id="p9")
            ids.add("p10")
            for arguments, words in [
                ({"action": "start"}, "needs `command`"),
                ({"action": "read"}, "needs `id`"),
                ({"action": "read", "id": "p99"}, "no such background process"),
                ({"action": "input", "id": "p5"}, "needs `text`"),
                ({"action": "input", "id": "p1", "text": "x"}, "has ended"),
                ({"action": "signal", "id": "p5", "signal": "LOUD"}, "no such signal"),
                ({"action": "signal", "id": "p5", "signal": 99}, "1 to 64"),
                ({"action": "kill"}, "expected one of `start`"),
            ]:
                assert words in await process(fails=True, **arguments)
            await asyncio.gather(*(process("stop", id=id) for id in ids))
            assert "is running" not in await process("list")

    run(test())


def test_long_output_of_a_process_is_read_in_parts_without_a_gap():
    async def test():
        async with connect("mcp") as tools:
            code = "input(); print('x' + '€' * 20000, end='')"
            await tools.text("process", action="start", command=f'python3 -c "{code}"')
            await tools.text("process", action="input", id="p1", text="\n", timeout=0, offset=10**9)
            whole, offset = "", 0
            while offset is not None:
                said = await tools.text("process", action="wait", id="p1", offset=offset)
                whole += said.partition("\n")[0]
                offset = int(found[1]) if (found := re.search(r"give offset (\d+)", said)) else None
            assert whole == "x" + "€" * 20000

            await tools.text("process", action="start", command="read; seq 400000")
            await tools.text("process", action="input", id="p2", text="\n", timeout=0, offset=0)
            while "is running" in await tools.text("process", action="list"):
                await asyncio.sleep(0.02)
            said = await tools.text("process", action="read", id="p2")
            assert re.match(
                r"stockade: \d+ bytes before .* no longer kept.\n.* earlier bytes are left out", said
            )
            assert said.endswith("400000\n[p2 exited with code 0]") and len(said) < 25_000

    run(test())


EDITS = [
    (b"a\nb\nc", {"old_text": "b\n", "new_text": ""}, b"a\nc"),
    (b"a\r\nb\r\nc\r\n", {"old_text": "a\nb", "new_text": "x\ny\nz"}, b"x\r\ny\r\nz\r\nc\r\n"),
    (b"a\r\nb\r\n", {"old_text": "\nb", "new_text": ""}, b"a\r\n"),
    (b"a\r\nb\r\n", {"old_text": "b", "new_text": "b\nc"}, b"a\r\nb\r\nc\r\n"),
    (b"a\r\nb\nc\r\n", {"old_text": "b\nc", "new_text": "x\ny"}, b"a\r\nx\ny\r\n"),
    (b"a\r\nb\r\n", {"old_text": "\r\n", "new_text": "\n", "replace_all": True}, b"a\nb\n"),
    (
        b"\xef\xbb\xbf\xff a \xe9\r a",
        {"old_text": "a", "new_text": "é", "replace_all": True},
        b"\xef\xbb\xbf\xff \xc3\xa9 \xe9\r \xc3\xa9",
    ),
    (b"a\nb\na\n", {"old_text": "a", "new_text": "x"}, "2 times, at lines 1, 3.*replace_all"),
    (b"aaa", {"old_text": "aa", "new_text": "x"}, "more than once"),
    (b"a\nif b:\n\tc\n", {"old_text": "if b:\n    c", "new_text": ""}, r'Line 2 on has "if b:\\n\\tc"'),
    (b"a", {"old_text": "z", "new_text": ""}, "not in the file.*Read the file again"),
    (b"a", {"old_text": "", "new_text": "x"}, "empty.*write_file"),
    (b"a\0", {"old_text": "a", "new_text": "x"}, "binary data"),
    (b"a" * 1000, {"old_text": "a", "new_text": "x" * 100_000, "replace_all": True}, "over 64 MiB"),
]


def test_an_edit_changes_only_its_text_or_says_what_is_wrong(tmp_path):
    file = tmp_path / "file"

    async def test():
        async with connect("mcp", "--rw", f"{tmp_path}:/workspace") as tools:
            for before, arguments, after in EDITS:
                file.write_bytes(before)
                file.chmod(0o755)
                fails = isinstance(after, str)
                said = await tools.text("edit_file", fails=fails, path="file", **arguments)
                assert not fails or re.search(after, said), said
                assert file.read_bytes() == (before if fails else after)
                assert file.stat().st_mode & 0o777 == 0o755

            file.write_text("".join(f"<{n}>" for n in range(16)))
            edits = (tools.text("edit_file", path="file", old_text=f"<{n}>", new_text="x") for n in range(16))
            await asyncio.gather(*edits)
            assert file.read_text() == "x" * 16

    run(test())


def test_a_published_port_keeps_its_address_through_resets():
    async def test():
        async with connect("mcp", "--publish", "8000") as tools:
            address = re.search(
                r"port 8000 of the sandbox at (127\.0\.0\.1:\d+)", tools.greeting.instructions
            )[1]
            for content in ("first", "second"):
                await tools.text("write_file", path="page", content=content)
                said = await tools.text("process", action="start", command="python3 -um http.server 8000")
                await read_until(tools, "p1", "Serving", said)
                page = await asyncio.to_thread(
                    urllib.request.urlopen, f"http://{address}/page", None, WAIT_TIMEOUT
                )
                with page:
                    assert page.read().decode() == content
                running = asyncio.ensure_future(
                    tools.text("exec", fails=True, command="touch begun; sleep 1000")
                )
                while "begun" not in await tools.text("list_dir"):
                    await asyncio.sleep(0.02)
                resets = await asyncio.gather(*(tools.text("reset", target="sandbox") for _ in range(3)))
                assert not any("not published" in said for said in resets)
                assert "stopped" in await running
                assert await tools.text("list_dir") == "(the folder is empty)"

    run(test())


def test_work_is_saved_restored_and_resumed_by_the_next_connection(tmp_path):
    arguments = ["mcp", "--state-dir", str(tmp_path)]

    async def test():
        async with connect("mcp") as tools:
            assert "--state-dir" in await tools.text("snapshot", fails=True, action="save")
        async with connect(*arguments) as tools:
            [tool] = [tool for tool in (await tools.session.list_tools()).tools if tool.name == "snapshot"]
            row = "| `snapshot` | " + ", ".join(f"`{name}`" for name in tool.input_schema["properties"])
            assert row in (CHECKOUT / "docs/guides/mcp.md").read_text()
            assert "no snapshot" in await tools.text("snapshot", fails=True, action="restore")
            await asyncio.gather(*(tools.text("snapshot", action="save") for _ in range(6)))
            await tools.text("write_file", path="work", content="saved")
            id = (await tools.text("snapshot", action="save")).split()[-1]
            listed = (await tools.text("snapshot", action="list")).splitlines()
            assert len(listed) == 5 and listed[-1].startswith(id)
            await tools.text("write_file", path="work", content="spoilt")
            assert "not found" in await tools.text("snapshot", fails=True, action="restore", id="../x")
            assert await tools.text("read_file", path="work") == "spoilt"
            await tools.text("snapshot", action="restore", id=id)
            await tools.text("shell", command="echo ' and more' >> work")
        async with connect(*arguments) as tools:
            assert "earlier connection" in tools.greeting.instructions
            assert await tools.text("read_file", path="work") == "saved and more\n"

    run(test())


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_work_is_saved_at_sigterm_or_its_loss_is_told_and_a_folder_serves_one_server(tmp_path, ending):
    arguments = ["mcp", "--state-dir", str(tmp_path)]
    command = [STOCKADE, *arguments, *CGROUP]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        client = {"name": "test", "version": "1"}
        for method, params in [
            ("initialize", {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}),
            ("tools/call", {"name": "write_file", "arguments": {"path": "work", "content": "kept"}}),
        ]:
            request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            print(json.dumps(request), file=server.stdin, flush=True)
            assert "result" in json.loads(server.stdout.readline())
        second = subprocess.run(command, input="", check=False, capture_output=True, text=True)
        assert second.returncode == 125 and "another stockade mcp" in second.stderr
        server.send_signal(ending)
        is_saved = ending == signal.SIGTERM
        assert server.wait(WAIT_TIMEOUT) == (128 + ending if is_saved else -ending)

    async def test():
        async with connect(*arguments) as tools:
            assert ("before its work was saved" in tools.greeting.instructions) != is_saved
            assert (await tools.text("read_file", fails=not is_saved, path="work") == "kept") == is_saved

    run(test())


def test_the_instructions_name_the_hosts_and_say_how_to_install(tmp_path):
    (tmp_path / "writable.toml").write_text("packages.writable = true\nsandbox.cwd = '/tmp'")
    many = [f"--allow-host=h{n}.test" for n in range(60)]
    cases = [
        (
            ["--allow-host", "a.test", "--allow-private-host", "b.test:81"],
            r"a.test, b.test:81\. .*venv.*only from those",
        ),
        (["--allow-host", "*", "--allow-host", "*:22"], "any public host, any public host on port 22"),
        (many, r"\.test, 10 more\."),
        (
            ["--policy", str(tmp_path / "writable.toml"), "--allow-registries"],
            "start in /tmp.*package registries.*as usual",
        ),
    ]

    async def test():
        for options, words in cases:
            async with connect("mcp", *options) as tools:
                assert re.search(words, tools.greeting.instructions)

    run(test())


def test_a_sandbox_that_expires_comes_back_with_its_snapshot_its_mount_and_its_port(tmp_path):
    (tmp_path / "policy.toml").write_text("sandbox.idle_timeout = '2s'")
    (project := tmp_path / "project").mkdir()
    options = [f"--policy={tmp_path}/policy.toml", f"--state-dir={tmp_path}", f"--rw={project}:/workspace/p"]

    async def test():
        async with connect("mcp", "--publish", "8000", *options) as tools:
            await tools.text("exec", command="touch saved p/mine")
            await tools.text("snapshot", action="save")
            while True:
                await asyncio.sleep(2.5)
                if "a new one" in (said := await tools.text("exec", command="echo * p/*")):
                    break
            assert said.endswith("snapshot. Variables and processes are gone.\np saved p/mine\n")

    run(test())
