"""Background processes, the shell and a sandbox's settings: sync and async, locally and on a service."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import HOST, WAIT_TIMEOUT, entered, refused, wait_until

import stockade


def read_until(stream, wanted):
    text = ""
    while wanted not in text:
        text += next(stream).text
    return text


def test_a_sandbox_has_its_settings(devbox_client):
    with devbox_client.sandbox(env={"A": "é", "B": "b"}, cwd=Path("/tmp"), labels={"task": "7"}) as sandbox:
        assert sandbox.exec("echo $A $B $PWD", env={"B": "own"}).stdout == "é own /tmp\n"
        assert sandbox.shell().run("echo $A $PWD").stdout == "é /tmp\n"
        assert sandbox.start("echo $A $PWD").wait().stdout == "é /tmp\n"
        assert sandbox.labels == {"task": "7"}
        assert [one.labels for one in devbox_client.sandboxes()] == [{"task": "7"}]
    assert refused(lambda: devbox_client.sandbox(labels={"a": 1})).field.startswith("labels")


def test_output_is_merged_wherever_a_job_runs(devbox_client, devbox):
    line = "echo 1; echo 2 >&2; echo 3"
    with devbox.stream(line, merge_output=True) as stream, devbox.spawn(line, merge_output=True) as process:
        results = [stream.wait(), process.wait()]
    results += [
        devbox_client.exec(line, merge_output=True),
        devbox.run(line, "bash", merge_output=True),
        devbox.start(line, merge_output=True).wait(),
        devbox.shell().run(line, merge_output=True),
    ]
    assert [(one.stdout, one.stderr) for one in results] == [("1\n2\n3\n", "")] * 6


def test_a_process_whose_output_nobody_reads_goes_on(devbox):
    process = devbox.start("seq 1000000; touch done; exec sleep 600")
    wait_until(lambda: "done" in [entry.name for entry in devbox.list_dir()])
    wait_until(lambda: process.read().stdout.endswith("\n1000000\n"))
    output = process.read()
    assert output.skipped + len(output.raw_stdout) == output.next_offset == 6888896
    assert output.skipped > 0 and not output.ended and process.is_running()
    with process.follow() as stream:
        assert next(stream).skipped == output.skipped
    assert process.stop().status == "cancelled"
    assert process.read(output.next_offset).ended and not process.is_running()


def test_input_output_and_offsets(devbox):
    process = devbox.start(["cat"])
    assert process.read(wait=0.01).next_offset == 0
    process.write("é")
    first = process.read(wait=WAIT_TIMEOUT)
    assert (first.stdout, first.next_offset, first.ended) == ("é", 2, False)
    for timeout in (0, 0.01, -1):
        with pytest.raises(TimeoutError, match="still running"):
            process.wait(timeout=timeout)
    data = bytes(range(256)) * 2000
    process.write(data)
    process.close_stdin()
    with process.follow(first.next_offset) as stream:
        chunks = list(stream)
        assert stream.wait().ok
    assert b"".join(chunk.data for chunk in chunks) == data == process.read(2).raw_stdout
    assert chunks[-1].next_offset == 2 + len(data)
    assert process.wait(timeout=0).raw_stdout == "é".encode() + data
    assert refused(lambda: process.write("late")).field == "data"


def test_a_character_that_is_written_in_two_parts_is_read_whole(devbox):
    process = devbox.start(r"printf 'a\303'; read; printf '\251'")
    first = process.read(wait=WAIT_TIMEOUT)
    process.write("\n")
    process.wait()
    assert first.stdout + process.read(first.next_offset).stdout == "aé"


def test_processes_are_found_signalled_and_stopped(devbox):
    started = devbox.start(code="import time; print('up', flush=True); time.sleep(600)")
    left = devbox.process(devbox.exec("sleep 600 &").background)
    assert devbox.exec("true").background is None
    assert [one.id for one in devbox.processes()] == [started.id, left.id]
    assert "sleep 600" in left.command and left.started >= started.started
    assert started.read(wait=WAIT_TIMEOUT).stdout.startswith("up")
    devbox.process(started.id).signal(signal.SIGUSR1)
    assert started.wait().signal == signal.SIGUSR1
    with left:
        assert left.is_running()
    assert not left.is_running()
    assert devbox.start("sleep 600", timeout=0.1).wait().status == "timed_out"


def test_a_terminal_is_joined_again(devbox):
    process = devbox.start(["sh"], terminal=(24, 80))
    with process.attach() as terminal:
        terminal.resize(30, 100)
        terminal.write("stty size\n")
        read_until(terminal, "30 100")
        terminal.write("kept=$((6 * 7))\n")
    assert "goes on" in str(refused(terminal.wait))
    with process.attach(process.read().next_offset) as terminal:
        terminal.write("exit $kept\n")
        assert "30 100" not in "".join(chunk.text for chunk in terminal)
        assert terminal.wait().exit_code == 42


def test_bad_arguments_name_their_field(devbox):
    process = devbox.start("sleep 600")
    for field, call in [
        ("offset", lambda: process.read(-1)),
        ("offset", lambda: entered(process.follow("0"))),
        ("offset", lambda: entered(process.attach(1.5))),
        ("wait", lambda: process.read(wait=601)),
        ("timeout", lambda: process.wait(float("nan"))),
        ("signal", lambda: process.signal(999)),
        ("data", lambda: process.write(7)),
        ("id", lambda: devbox.process("..")),
        ("id", lambda: devbox.process(None)),
        ("process", lambda: devbox.process("no/such")),
        ("terminal", lambda: devbox.start("true", terminal=24)),
        ("command", lambda: devbox.start()),
        ("command", lambda: devbox.shell().run(["ls"])),
    ]:
        assert refused(call).field == field
    assert process.is_running()
    assert refused(lambda: devbox.start(["no-such-program"]).wait()).code == "program_not_found"


def test_the_shell_lasts_until_it_is_reset(devbox):
    with devbox.shell() as shell:
        assert shell.run("cd /tmp; A=1; f() { echo $A $PWD; }").ok
        assert shell.run("sleep 600", timeout=0.2).status == "timed_out"
        assert devbox.shell().run("f").stdout == "1 /tmp\n"
        assert shell.run(r"printf '\377' >&2; false").raw_stderr == b"\xff"
        shell.reset()
        assert shell.run("echo $A $PWD; A=2").stdout == "/workspace\n"
    assert devbox.shell().run("echo $A").stdout == "\n"


def test_threads_share_processes_and_the_shell(devbox):
    def work(number):
        with devbox.start(["cat"]) as process:
            process.write(str(number))
            process.close_stdin()
            assert process.wait().stdout == str(number)
        return int(devbox.shell().run("echo $((++count))").stdout)

    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(work, range(9))) == list(range(1, 10))


def test_a_cancelled_task_leaves_the_process_and_interrupts_the_shell():
    async def follow(process):
        async with process.follow() as stream:
            await stream.wait()

    async def main():
        async with stockade.AsyncClient(policy="devbox", **HOST) as client, client.sandbox() as sandbox:
            process, shell = await sandbox.start(["cat"]), sandbox.shell()
            calls = [
                process.wait(),
                process.read(wait=600),
                follow(process),
                shell.run("A=1; >up; sleep 600"),
            ]
            tasks = list(map(asyncio.create_task, calls))
            while not await sandbox.list_dir():
                await asyncio.sleep(0.01)
            assert all([task.cancel() for task in tasks])  # noqa: C419
            await asyncio.wait(tasks)
            assert (await shell.run("echo $A")).stdout == "1\n"
            *results, _ = await asyncio.gather(process.wait(), process.wait(), process.close_stdin())
            assert [result.ok for result in results] == [True, True]

    asyncio.run(asyncio.wait_for(main(), WAIT_TIMEOUT))
