"""Building a Dockerfile with `stockade image build`, into the cache that local engines use."""

import fcntl
import hashlib
import json
import os
import re
import subprocess
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import anyio
from anyio.abc import Process

from ._engine import as_flags, find_binary
from ._errors import InternalError, NotFoundError, StockadeError, from_envelope

_HOST_OPTIONS = ("read", "allow_private_hosts", "without", "cgroup_parent")
_LOCK_INTERVAL = 0.05
_STOP_TIMEOUT = 30
_LOG_TAIL = 4000


@dataclass(frozen=True)
class Build:
    """Its paths are absolute."""

    context: Path
    dockerfile: Path
    args: tuple[tuple[str, str], ...] = ()
    target: str | None = None
    no_cache: bool = False
    has_network: bool = True

    @property
    def tag(self) -> str:
        """An edited task keeps its tag, so old images do not pile up. No registry can have this host name."""
        identity = json.dumps([str(self.context), str(self.dockerfile), self.args, self.target])
        words = re.findall(r"[a-z0-9]+", " ".join(self.context.parts[-2:]).lower()[-80:])
        name = "-".join(words) or "task"
        return f"stockade.invalid/{name}:{hashlib.sha256(identity.encode()).hexdigest()[:16]}"


class Builder:
    """Runs each build once. `options` are a local engine's, of which those about the host apply here too."""

    def __init__(self, options: Mapping[str, Any], policy: str | None) -> None:
        self._options = {name: options[name] for name in _HOST_OPTIONS if options.get(name)}
        self._policy = policy
        self._built: set[Build] = set()

    async def build(self, build: Build) -> str:
        """Returns the image's name. Cancelling this stops the build."""
        if build not in self._built:
            async with _locked(build.dockerfile):
                if build not in self._built:
                    await _run(self._command(build), build)
                    self._built.add(build)
        return build.tag

    def _command(self, build: Build) -> list[str]:
        options = dict(self._options)
        if self._policy is not None:
            options["policy"] = self._policy
        elif build.has_network:
            options["allow_hosts"] = ["*"]
        if not build.has_network:
            options.pop("allow_private_hosts", None)
        return [
            *(find_binary(), "image", "build", "--json", str(build.context)),
            *(f"--tag={build.tag}", f"--file={build.dockerfile}"),
            *(_build_arg(name, value) for name, value in build.args),
            *([f"--target={build.target}"] if build.target else []),
            *(["--no-cache"] if build.no_cache else []),
            *as_flags(options, {}),
        ]


def _build_arg(name: str, value: str) -> str:
    """Every user of the host can read a command line. So a variable of the caller's goes by its name alone."""
    return f"--build-arg={name}" if os.environ.get(name) == value else f"--build-arg={name}={value}"


@asynccontextmanager
async def _locked(dockerfile: Path) -> AsyncIterator[None]:
    """Builds of one file take turns, in any process, so that the later ones find their steps cached."""
    if not dockerfile.is_file():
        raise NotFoundError(f"there is no file {str(dockerfile)!r} to build", "dockerfile")
    with dockerfile.open("rb") as file:
        # Some network filesystems have no such locks. Parallel builds are still safe there.
        with suppress(OSError):
            while not _try_lock(file):
                await anyio.sleep(_LOCK_INTERVAL)
        yield


def _try_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


async def _run(command: list[str], build: Build) -> None:
    log = bytearray()
    with tempfile.TemporaryFile() as answer:
        process = await anyio.open_process(command, stdin=subprocess.DEVNULL, stdout=answer)
        try:
            await _wait_keeping_tail(process, log)
        finally:
            with anyio.move_on_after(_STOP_TIMEOUT, shield=True):
                async with process:
                    if process.returncode is None:
                        # Unlike SIGKILL, this lets it remove its cgroups.
                        with suppress(ProcessLookupError):
                            process.terminate()
                        await _wait_keeping_tail(process, log)
        if process.returncode != 0:
            error = _read_error(answer, process.returncode)
            # A harness shows only the message, and the last output usually holds the cause.
            output = log.decode(errors="replace")
            error.args = (f"cannot build {build.dockerfile}: {error}\n{output}".rstrip(),)
            raise error


async def _wait_keeping_tail(process: Process, log: bytearray) -> None:
    """A step's output has no limit, so only its end is kept."""
    assert process.stderr
    async for piece in process.stderr:
        log += piece
        del log[:-_LOG_TAIL]
    await process.wait()


def _read_error(answer: IO[bytes], status: int | None) -> StockadeError:
    answer.seek(0)
    try:
        return from_envelope(json.load(answer))
    except (ValueError, LookupError, TypeError):
        return InternalError(f"the build ended with {status}")
