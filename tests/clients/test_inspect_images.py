"""Inspect's tasks that come with a Dockerfile or a compose file."""

import asyncio
import contextlib
import os
import re
from pathlib import Path

import inspect_ai
import pytest
from inspect_ai import util
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.solver import solver
from inspect_ai.tool import text_editor
from inspect_ai.util._sandbox import self_check
from support import CHECKOUT, HOST, WAIT_TIMEOUT, descendants, is_running, needs_root
from test_inspect import config, task

from stockade import StockadeError

pytestmark = pytest.mark.usefixtures("image_cache")

# Root is above a file's mode, here as in Docker.
NEED_AN_ORDINARY_USER = {
    "test_read_file_not_allowed",
    "test_write_text_file_without_permissions",
    "test_write_binary_file_without_permissions",
}


def written(folder, **files):
    """The config of the last file."""
    for name, text in files.items():
        (path := folder / name.replace("_", ".")).write_text(text)
    return config(container=str(path))


def evaluate(task, folder, monkeypatch, **options):
    monkeypatch.setenv("XDG_DATA_HOME", str(folder))
    monkeypatch.chdir(folder)
    [log] = inspect_ai.eval(task, model="mockllm/model", display="none", time_limit=WAIT_TIMEOUT, **options)
    assert log.status == "success", log.error
    assert read_eval_log(log.location).eval.sandbox == log.eval.sandbox
    return [sample.output.completion for sample in log.samples]


@solver
def doing(work):
    async def solve(state, generate):
        state.output.completion = await work()
        return state

    return solve


@pytest.fixture(scope="module")
def dockerfile(images, tmp_path_factory):
    """Its user is an ordinary one."""
    needs_root()
    text = f"FROM oci:{images}/debian:python\nRUN useradd -m agent\nUSER agent\nWORKDIR /home/agent\n"
    return written(tmp_path_factory.mktemp("task"), Dockerfile=text)


@pytest.fixture(scope="module")
def outcomes(dockerfile, images, image_cache):
    """What each check raised, as an ordinary user and as root. Those that mostly sleep do so beside the others."""

    async def in_turn(box, names):
        run = lambda name: asyncio.gather(getattr(self_check, name)(box), return_exceptions=True)
        return {name: (await run(name))[0] for name in names}

    async def check_all(settings):
        sleepers = [name for name in self_check.__all__ if "timeout" in name]
        groups = [[name for name in self_check.__all__ if name not in sleepers], *([it] for it in sleepers)]
        async with task(settings) as sample, sample() as box:
            parts = await asyncio.gather(*(in_turn(box, names) for names in groups))
        return {name: outcome for part in parts for name, outcome in part.items()}

    async def main():
        return await asyncio.gather(
            check_all(dockerfile), check_all(config(image=f"oci:{images}/debian:python"))
        )

    return asyncio.run(main())


@pytest.mark.parametrize("name", self_check.__all__)
def test_self_check(name, outcomes):
    as_user, as_root = (one[name] for one in outcomes)
    if as_user:
        raise as_user
    if name in NEED_AN_ORDINARY_USER:
        assert isinstance(as_root, AssertionError)
    elif as_root:
        raise as_root


def test_the_manual_counts_the_checks(outcomes):
    assert [(len(one), list(one.values()).count(None)) for one in outcomes] == [(50, 50), (50, 47)]


def test_the_text_editor_writes_as_the_images_user(dockerfile, tmp_path, monkeypatch):
    async def edit():
        editor, path = text_editor(), "/home/agent/notes"
        await editor(command="create", path=path, file_text="one\n")
        await editor(command="str_replace", path=path, old_str="one", new_str="two")
        remote = await util.sandbox().exec_remote(["sh", "-c", "cat notes; stat -c %U notes"], stream=False)
        return remote.stdout

    editing = inspect_ai.Task(solver=doing(edit), sandbox=util.SandboxEnvironmentSpec("stockade", dockerfile))
    assert evaluate(editing, tmp_path, monkeypatch) == ["two\nagent\n"]


def test_the_manuals_compose_file(images, tmp_path, monkeypatch):
    async def look():
        await util.sandbox().write_file("page", "served")
        script = "import urllib.request as r; print(r.urlopen('http://localhost/page').read().decode())"
        shown = await util.sandbox().exec(
            ["sh", "-c", 'python3 -c "$0"; echo $PWD $LEVEL $http_proxy', script]
        )
        return shown.stdout + shown.stderr

    compose = re.search(r"```yaml\n(.*?)```", (CHECKOUT / "docs/guides/inspect.md").read_text(), re.DOTALL)[1]
    settings = written(tmp_path, Dockerfile=f"FROM oci:{images}/debian:python", compose_yaml=compose)
    # As `--sandbox stockade` does for a task that was written for Docker.
    sandbox = util.SandboxEnvironmentSpec("stockade", settings) if HOST["cgroup_parent"] else "stockade"
    dataset = [Sample("", id=1, metadata={"level": "hard"}), Sample("", id=2)]
    looking = inspect_ai.Task(dataset, solver=doing(look), sandbox=("docker", settings.container))
    said = evaluate(looking, tmp_path, monkeypatch, sandbox=sandbox)
    assert said == ["served\n/srv/site hard\n", "served\n/srv/site easy\n"]


def test_a_service_has_its_user_limits_entry_point_and_background_processes(images, tmp_path):
    needs_root()
    settings = written(
        tmp_path,
        Dockerfile=f"""
            FROM oci:{images}/busybox
            ENTRYPOINT ["sh", "-c", "echo $(id -un) $0 >/tmp/new && mv /tmp/new /tmp/started"]
            CMD ["argument"]
        """,
        compose_yaml="""
            services:
              default: {build: ., user: nobody, mem_limit: 32m, healthcheck: {test: cat /tmp/started}}
        """,
    )

    async def main():
        async with task(settings) as sample, sample() as box:
            assert await box.read_file("tmp/started") == "nobody argument\n"
            assert (await box.exec(["sh", "-c", "echo $PWD $http_proxy"])).stdout.startswith(
                "/ http://127.0.0.1:"
            )
            hog = await box.exec(["dd", "if=/dev/zero", "of=/dev/null", "bs=128M", "count=1"])
            assert hog.returncode == 137 and "memory limit" in hog.stderr
            await box.exec(["sh", "-c", "sleep 987 &"], user="root")
            assert "sleep 987" in (await box.exec(["ps"])).stdout
            unknown = await box.exec(["true"], user="nemo")
            assert unknown.returncode == 126 and "nemo" in unknown.stderr
            await box.write_file("root/new/secret", b"\xff" * 100, user="root")
            assert await box.read_file("/root/new/secret", text=False, user="0") == b"\xff" * 100
            with pytest.raises(PermissionError):
                await box.write_file("/root/new/secret", "")
            with pytest.raises(FileNotFoundError, match="missing"):
                await box.read_file("missing", user="root")
            with pytest.raises(IsADirectoryError):
                await box.write_file("/tmp", "", user="root")
            with self_check.override_max_read_file_size(99), pytest.raises(util.OutputLimitExceededError):
                await box.read_file("/root/new/secret", user="root")

    asyncio.run(main())


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("build: .", r"(?s)cannot build .*Dockerfile.*line 2.*the cause"),
        ("build: nowhere", "there is no file .*nowhere/Dockerfile"),
        ("image: IMAGE, command: no-such", "no-such"),
        ("image: IMAGE, command: ls /gone, healthcheck: {test: exit 1}", "command failed with 1: ls: /gone"),
        (
            "image: IMAGE, healthcheck: {test: echo ill; exit 3, interval: 10ms}",
            "healthcheck failed with 3: ill",
        ),
    ],
)
def test_a_service_that_cannot_start_says_why_and_leaves_nothing(keys, said, images, tmp_path):
    image, before = f"oci:{images}/busybox", set(descendants(os.getpid()))
    settings = written(
        tmp_path,
        Dockerfile=f"FROM {image}\nRUN echo the $(echo cause) && false",
        compose_yaml=f"services: {{default: {{{keys.replace('IMAGE', image)}}}}}",
    )

    async def main():
        async with task(settings) as sample, sample():
            pass

    with pytest.raises(StockadeError, match=said):
        asyncio.run(main())
    assert not any(map(is_running, set(descendants(os.getpid())) - before))


@pytest.mark.parametrize("mode", ["bridge", "none"])
def test_only_a_service_with_a_network_reaches_the_operators_private_host(mode, images, tmp_path):
    (path := tmp_path / "compose.yaml").write_text(
        f"services: {{default: {{image: 'oci:{images}/busybox', network_mode: {mode}}}}}"
    )

    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.0 200 OK\r\n\r\nreached")
        writer.close()

    async def main():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
            address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
            settings = config(container=str(path), allow_private_hosts=(address,))
            async with task(settings) as sample, sample() as box:
                return (await box.exec(["sh", "-c", f"wget -qO- http://{address}/ 2>&1"])).stdout

    assert {"bridge": "reached", "none": "Connection refused"}[mode] in asyncio.run(main())


def test_parallel_samples_share_one_build_until_the_task_changes(images, tmp_path):
    text = f"FROM oci:{images}/busybox\nCOPY input /\nRUN cat /proc/sys/kernel/random/uuid >/built"
    settings = written(tmp_path, input="one", Dockerfile=text)

    async def built():
        async with task(settings) as sample, sample() as box:
            return await box.read_file("/built")

    async def main():
        first = await asyncio.gather(*(built() for _ in range(4)))
        assert len({*first, await built()}) == 1
        (tmp_path / "input").write_text("two")
        assert await built() != first[0]

    asyncio.run(main())


def test_cancelling_a_task_stops_its_build(images, tmp_path):
    settings = written(tmp_path, Dockerfile=f'FROM oci:{images}/busybox\nRUN ["sleep", "654"]')

    def is_the_step(pid):
        return Path(f"/proc/{pid}/cmdline").read_bytes() == b"sleep\x00654\x00"

    async def start():
        async with task(settings):
            pass

    async def main():
        starting, steps = asyncio.create_task(start()), []
        async with asyncio.timeout(WAIT_TIMEOUT):
            while not steps:
                assert not (await asyncio.wait([starting], timeout=0.05))[0]
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                    steps = list(filter(is_the_step, descendants(os.getpid())))
        starting.cancel()
        await asyncio.wait([starting])
        assert starting.cancelled() and not is_running(steps[0])

    asyncio.run(main())


def test_a_service_refuses_a_build(serve, keys, tmp_path, monkeypatch):
    from stockade.inspect import StockadeConfig

    async def main():
        async with task(StockadeConfig(url=serve(), container=str(tmp_path / "Dockerfile"))):
            pass

    monkeypatch.setenv("STOCKADE_API_KEY", keys["key"])
    with pytest.raises(StockadeError, match="a service builds no image"):
        asyncio.run(main())
