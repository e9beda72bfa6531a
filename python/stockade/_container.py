"""A sandbox that stands in for a task's Docker container. Inspect's provider and Harbor's environment share it."""

import posixpath
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import anyio

from . import AsyncBackgroundProcess, AsyncClient, AsyncSandbox, Limits, Result, StockadeError
from ._async.transport import send
from ._build import Build, Builder
from ._errors import InvalidRequestError, UnavailableError, with_hint
from ._notes import note_lines

_POLICY = "container"
_COMMAND_FIELDS = ("command", "cwd", "env", "body", "user")
# The image's PATH may lead through a folder that another user can write to.
_PRELUDE = "export LC_ALL=C PATH=/usr/sbin:/usr/bin:/sbin:/bin"
_OUTPUT_TAIL = 2000


@dataclass(frozen=True, kw_only=True)
class Healthcheck:
    """Times are in seconds."""

    command: Sequence[str]
    interval: float
    timeout: float
    retries: int
    start_period: float


@dataclass(frozen=True, kw_only=True)
class ContainerSpec:
    """`None` is the image's own setting."""

    image: str | Build
    always_pull: bool = False
    user: str | None = None
    working_dir: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    entrypoint: Sequence[str] | None = None
    command: Sequence[str] | None = None
    healthcheck: Healthcheck | None = None
    limits: Limits = field(default_factory=lambda: Limits())
    allow_hosts: Sequence[str] = ()


@dataclass(frozen=True)
class Container:
    sandbox: AsyncSandbox
    user: str | None
    """Who runs a command that names no user, if that is not the sandbox's default user."""
    working_dir: str

    def path(self, path: str | None) -> str:
        return posixpath.join(self.working_dir, path) if path else self.working_dir


def connect(spec: ContainerSpec, options: Mapping[str, Any]) -> AsyncClient:
    """`options` are a client's. A local engine is this container's alone, since it holds the limits and the hosts."""
    hosts = {} if "url" in options else {"allow_hosts": spec.allow_hosts}
    merged: dict[str, Any] = {"policy": _POLICY, "limits": spec.limits, **hosts, **options}
    return AsyncClient(**merged)


async def provide_image(client: AsyncClient, spec: ContainerSpec, builder: Builder) -> Any:
    """Builds or pulls it, and returns the API's description."""
    if isinstance(spec.image, str):
        return await send(client._link, client._pull(spec.image, None, if_missing=not spec.always_pull))
    if not client._is_local:
        why, hint = "a service builds no image", "Push it to a registry, and name it as the image"
        raise with_hint(InvalidRequestError, why, hint, "build")
    return await send(client._link, client._pull(await builder.build(spec.image), None, if_missing=True))


@asynccontextmanager
async def run_container(
    spec: ContainerSpec, options: Mapping[str, Any], builder: Builder, *, files_as_root: bool = False
) -> AsyncIterator[Container]:
    """Starts its main process, and waits until that is healthy. File calls run as its user or as root."""
    if options.get("allow_private_hosts") and "allow_hosts" not in options and "*" not in spec.allow_hosts:
        # The image may come from those hosts, but an engine that has them would open them to the sandbox too.
        if isinstance(spec.image, str):
            async with connect(spec, options) as client:
                await provide_image(client, spec, builder)
        spec, options = replace(spec, always_pull=False), {**options, "allow_private_hosts": ()}
    async with connect(spec, options) as client:
        image = await provide_image(client, spec, builder)
        name = spec.image if isinstance(spec.image, str) else spec.image.tag
        user = spec.user or image["user"] or "root"
        default_user = "root" if files_as_root else user
        async with client.sandbox(image=name, user=default_user, allow_root=True, env=spec.env) as sandbox:
            has_users = sandbox.enforced.get("root_inside") == "id_range"
            working_dir = spec.working_dir or image["working_dir"] or "/"
            container = Container(sandbox, user if files_as_root and has_users else None, working_dir)
            if spec.working_dir:
                await check_script(sandbox, 'mkdir -p -- "$1"', working_dir)
            await _start_main_process(container, _main_command(spec, image), spec.healthcheck)
            yield container


def script(text: str, *args: str) -> list[str]:
    """A command that runs only the system's own programs, with their messages in English."""
    return ["/bin/sh", "-c", f"{_PRELUDE}; {text}", "sh", *args]


async def check_script(sandbox: AsyncSandbox, text: str, *args: str) -> None:
    """Runs it as root, and raises if it fails."""
    result = await sandbox.exec(script(text, *args), user="root", cwd="/")
    if not result.ok:
        raise InvalidRequestError(f"cannot prepare the sandbox: {explained_stderr(result).strip()}")


def shell_status(error: StockadeError) -> int | None:
    """What a shell would exit with, if the error is the command's own fault."""
    if error.field not in _COMMAND_FIELDS:
        return None
    return 127 if error.code == "program_not_found" else 126


def explained_stderr(result: Result) -> str:
    notes = [] if result.ok else note_lines(result)
    return result.stderr + "".join(f"\nstockade: {note}" for note in notes)


def _main_command(spec: ContainerSpec, image: Any) -> list[str]:
    """As in Docker, another entry point also drops the image's CMD."""
    if spec.entrypoint is not None:
        return [*spec.entrypoint, *(spec.command or ())]
    return [*image["entrypoint"], *(image["cmd"] if spec.command is None else spec.command)]


async def _start_main_process(container: Container, command: list[str], check: Healthcheck | None) -> None:
    main = None
    if command:
        main = await container.sandbox.start(command, user=container.user, cwd=container.working_dir)
    if check:
        await _wait_until_healthy(container, check, main)


async def _wait_until_healthy(
    container: Container, check: Healthcheck, main: AsyncBackgroundProcess | None
) -> None:
    """Docker would fail after `retries` checks, an `interval` apart. This asks more often until that time."""
    deadline = anyio.current_time() + check.start_period + check.retries * check.interval
    pause = 0.05
    while True:
        is_last = anyio.current_time() >= deadline
        result = await container.sandbox.exec(
            check.command, user=container.user, cwd=container.working_dir, timeout=check.timeout
        )
        if result.ok:
            return
        if main and not await main.is_running() and not (ended := await main.wait()).ok:
            raise _not_started("the service's command", ended)
        if is_last:
            raise _not_started("the service's healthcheck", result)
        await anyio.sleep(min(pause, check.interval))
        pause = min(2 * pause, 2)


def _not_started(what: str, result: Result) -> StockadeError:
    output = (result.stdout + explained_stderr(result)).strip()[-_OUTPUT_TAIL:]
    return UnavailableError(f"{what} failed with {result.exit_code}: {output or 'no output'}")
