"""The Harbor environment, under Harbor's own runner. scripts/test-harbor runs this."""

import asyncio
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from harbor.environments.base import SandboxBuildFailedError
from harbor.models.task.config import EnvironmentConfig, NetworkPolicy
from harbor.models.trial.paths import TrialPaths
from support import CHECKOUT, HOST, WAIT_TIMEOUT, descendants, is_running, needs_root

from stockade import NotFoundError
from stockade.harbor import StockadeEnvironment

pytestmark = pytest.mark.usefixtures("image_cache")

TASK = """
[agent]
timeout_sec = 120
[verifier]
timeout_sec = 120
[environment]
cpus = 1
memory_mb = 256
storage_mb = 256
network_mode = "no-network"
"""
DOCKERFILE = """
FROM oci:{images}/debian:base
RUN apt-get install -y jq && useradd -m agent
WORKDIR /home/agent
COPY numbers.json .
USER agent
"""
VERIFIER = """#!/bin/bash
if [ "$(cat sum) $(stat -c %U sum)" = "6 agent" ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_the_runner_scores_a_right_and_a_wrong_solution(images, tmp_path):
    needs_root()
    for name, operation in {"right": "add", "wrong": "max"}.items():
        files = {
            "task.toml": TASK,
            "instruction.md": "Write the sum of numbers.json to the file sum.",
            "environment/Dockerfile": DOCKERFILE.format(images=images),
            "environment/numbers.json": "[1, 2, 3]",
            "solution/solve.sh": f"#!/bin/bash\njq {operation} numbers.json | tee sum\n",
            "tests/test.sh": VERIFIER,
        }
        write(tmp_path / "tasks" / name, files)
    program, *args = shlex.split(
        re.search(r"harbor run .*", (CHECKOUT / "docs/guides/harbor.md").read_text())[0]
    )
    for name, value in (HOST | {"read": [f"{images}/repo:/repo"]}).items():
        args += ["--ek", f"{name}={json.dumps(value)}"]
    command = [Path(sys.executable).with_name(program), *args, "--n-attempts", "2"]
    subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, check=True, timeout=4 * WAIT_TIMEOUT)

    scored = []
    for path in tmp_path.glob("jobs/*/*/result.json"):
        trial = json.loads(path.read_text())
        assert trial["exception_info"] is None
        said = (path.parent / "agent/oracle.txt").read_text()
        scored.append((trial["task_name"], trial["verifier_result"]["rewards"]["reward"], said))
    assert sorted(scored) == [("right", 1, "6\n")] * 2 + [("wrong", 0, "3\n")] * 2


def environment(folder, network=None, options=None, **task):
    (folder / "environment").mkdir(exist_ok=True)
    return StockadeEnvironment(
        environment_dir=folder / "environment",
        environment_name="test",
        session_id="test",
        trial_paths=TrialPaths(folder / "trial"),
        task_env_config=EnvironmentConfig(**task),
        network_policy=NetworkPolicy(**network or {"network_mode": "no-network"}),
        **HOST | (options or {}),
    )


@asynccontextmanager
async def started(box, force_build=False):
    """Gives a function that runs a line and returns its output."""

    async def run(command, **options):
        result = await box.exec(command, **options)
        assert result.return_code == 0, result
        return result.stdout

    before = set(descendants(os.getpid()))
    try:
        await box.start(force_build)
        yield run
    finally:
        await box.stop(delete=True)
        assert not any(map(is_running, set(descendants(os.getpid())) - before))


def test_a_tmux_lives_between_commands(images, tmp_path):
    box = environment(
        tmp_path, options={"read": [f"{images}/repo:/repo"]}, docker_image=f"oci:{images}/debian:base"
    )

    async def main():
        async with started(box) as run:
            await run("apt-get install -y tmux")
            await run("tmux new-session -d -s agent")
            await run("tmux send-keys -t agent x=6 Enter")
            await run("tmux send-keys -t agent 'echo is$((x * 7)); tmux wait-for -S done' Enter")
            await run("tmux wait-for done", timeout_sec=WAIT_TIMEOUT)
            assert "is42" in await run("tmux capture-pane -p -t agent")

    asyncio.run(main())


def test_a_command_has_its_user_folder_variables_and_limits(images, tmp_path):
    needs_root()
    write(tmp_path, {"environment/given": "with the task"})
    limits = {"cpus": 0.5, "memory_mb": 64, "storage_mb": 16}
    box = environment(
        tmp_path, docker_image=f"oci:{images}/debian:base", workdir="/app", env={"A": "a"}, **limits
    )
    heard = []

    async def hear(text, stream):
        heard.append((stream, text))

    async def main():
        async with started(box) as run:
            show = "echo $(whoami) $PWD $A $B"
            assert await run(f"{show}; cat given") == "root /app a\nwith the task"
            assert await run(show, user="nobody", cwd="/tmp", env={"B": "b"}) == "nobody /tmp a b\n"
            with box.with_default_user(1):
                assert await run("touch /logs/{agent,verifier,artifacts}/mine; whoami") == "daemon\n"
            with box.scoped_output_callback(hear):
                assert await run(
                    "echo out; (until [ -e go ]; do sleep 0.05; done; touch kept) &"
                ) == "out\n" and heard == [("stdout", "out\n")]
            await run("touch go; until [ -e kept ]; do sleep 0.05; done", timeout_sec=WAIT_TIMEOUT)
            assert (await box.exec("exit 3")).return_code == 3
            assert "nowhere" in (await box.exec("true", cwd="nowhere")).stderr
            assert "nemo" in (await box.exec("true", user="nemo")).stderr
            with pytest.raises(RuntimeError, match="timed out after 1 seconds"):
                await box.exec("sleep 600", timeout_sec=1)
            assert (
                "memory limit"
                in (await box.exec("dd if=/dev/zero of=/dev/null bs=256M count=1 iflag=fullblock")).stderr
            )
            assert "No space" in (await box.exec("head -c 32M /dev/zero >big")).stderr
            assert box._limits()["cpus"] == 0.5
        with pytest.raises(RuntimeError, match="not running"):
            await box.exec("true")

    asyncio.run(main())


def test_files_go_up_and_come_down_as_root(images, tmp_path):
    needs_root()
    dockerfile = (
        f'FROM oci:{images}/debian:base\nUSER nobody\nENTRYPOINT ["sh", "-c", "whoami >/tmp/entered"]'
    )
    write(tmp_path, {"environment/Dockerfile": dockerfile, "up/sub/tool": "#!/bin/sh\necho ran"})
    (tool := tmp_path / "up/sub/tool").chmod(0o755)
    box, down = environment(tmp_path, docker_image="oci:/is/not/used"), tmp_path / "down"

    async def main():
        async with started(box, force_build=True) as run:
            entered = "until [ -s /tmp/entered ]; do sleep 0.05; done; cat /tmp/entered; pwd"
            assert await run(entered, timeout_sec=WAIT_TIMEOUT) == "nobody\n/\n"
            await box.upload_dir(tmp_path / "up", "/tests")
            await box.upload_file(tool, "/new/name")
            await box.upload_file(tool, "/usr/local/bin")
            assert (
                await run("/tests/sub/tool; /new/name; tool; stat -c %U /new/name") == "ran\n" * 3 + "root\n"
            )
            await run("cd /tests; echo secret >mine; chmod 600 mine; ln -s /etc/passwd link", user="root")
            await box.download_dir("/tests", down / "all")
            await box.download_dir_with_exclusions(
                source_dir="/tests", target_dir=down / "some", exclude=["link", "sub"]
            )
            await box.download_file("/tests/mine", down / "one/mine")
            with pytest.raises(NotFoundError):
                await box.download_file("/missing", down / "one/mine")

    asyncio.run(main())
    files = {str(path.relative_to(down)): path.read_text() for path in down.rglob("*") if not path.is_dir()}
    secrets = dict.fromkeys(["all/mine", "some/mine", "one/mine"], "secret\n")
    assert files == secrets | {"all/sub/tool": tool.read_text()}


@pytest.mark.parametrize("mode", ["public", "allowlist", "no-network"])
def test_only_a_public_network_reaches_the_operators_private_host(mode, images, tmp_path):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.0 200 OK\r\n\r\nreached")
        writer.close()

    async def main():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
            address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
            network = {"network_mode": mode, "allowed_hosts": ["*.stockade.invalid"] * (mode == "allowlist")}
            box = environment(
                tmp_path, network, {"allow_private_hosts": [address]}, docker_image=f"oci:{images}/busybox"
            )
            async with started(box) as run:
                return await run(f"wget -qO- http://{address}/ 2>&1 || true"), box._spec(False).allow_hosts

    said, hosts = asyncio.run(main())
    assert {"public": "reached", "allowlist": "403", "no-network": "Connection refused"}[mode] in said
    assert hosts == {"public": ["*"], "allowlist": ["*.stockade.invalid"], "no-network": []}[mode]


def test_what_cannot_be_honoured_is_refused(images, tmp_path):
    with pytest.raises(FileNotFoundError, match="no environment definition"):
        environment(tmp_path)
    write(
        tmp_path, {"environment/Dockerfile": f"FROM oci:{images}/busybox\nRUN echo the $(echo cause); false"}
    )
    with pytest.raises(SandboxBuildFailedError, match="the cause"):
        asyncio.run(environment(tmp_path).start(False))
    with pytest.raises(RuntimeError, match="GPU"):
        environment(tmp_path, gpus=1)
    with pytest.raises(ValueError, match="IPv4 CIDR"):
        environment(tmp_path, {"network_mode": "allowlist", "allowed_hosts": ["127.0.0.0/8"]})
    with pytest.raises(ValueError, match="Unknown option 'polcy'"):
        environment(tmp_path, options={"polcy": "a"})
    with pytest.raises(ValueError, match="mounts are not supported"):
        environment(tmp_path, options={"mounts": [{"type": "bind", "source": str(tmp_path), "target": "/a"}]})
    write(tmp_path, {"environment/docker-compose.yaml": "services: {}"})
    with pytest.raises(ValueError, match="docker-compose.yaml is not supported"):
        environment(tmp_path)
