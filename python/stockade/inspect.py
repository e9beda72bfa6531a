"""Stockade as a sandbox of Inspect AI, which finds it under the name `stockade`."""

import asyncio
import errno
import os
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, overload

from inspect_ai import util
from pydantic import BaseModel

from . import AsyncClient, AsyncSandbox, InvalidRequestError, Result, StockadeError, _compose, _container
from ._build import Build, Builder
from ._container import Container, ContainerSpec
from ._errors import invalid_argument

__all__ = ["StockadeConfig", "StockadeEnvironment"]

_USERS = (None, "sandbox", "1000")
_TASK_FIELDS = {"packages", "image", "container", "build_policy"}
_METADATA_PREFIX = "SAMPLE_METADATA_"
# What Inspect gives a container to keep it up. An image's ENTRYPOINT gets it as its arguments.
_IDLE = ("tail", "-f", "/dev/null")
_TRANSFER_TIMEOUT = 600
# One byte past the limit shows that it was passed.
_READ = 'exec head -c "$2" -- "$1"'
_WRITE = 'mkdir -p -- "$(dirname -- "$1")" && exec tee -- "$1" >/dev/null'
# With no policy, Inspect's own limits are the ones that count.
_WIDE_LIMITS = {"timeout": "unlimited", "output": "1GiB"}
# Runs its arguments. If they succeed, it prints a line and then sleeps until it is killed.
_RUN_THEN_SLEEP = '"$@" </dev/null >/dev/null 2>&1 && echo && exec sleep infinity'
_ERRNOS = {
    "not_found": errno.ENOENT,
    "permission_denied": errno.EACCES,
    "not_executable": errno.EACCES,
    "is_a_folder": errno.EISDIR,
    "not_a_folder": errno.ENOTDIR,
    "already_exists": errno.EEXIST,
    "too_large": errno.EFBIG,
    "invalid_request": errno.EINVAL,
}

# Inspect gives each configuration's samples the context that its `task_init` left.
_shared: ContextVar["_Shared | None"] = ContextVar("stockade_shared", default=None)


class StockadeConfig(BaseModel, frozen=True, extra="forbid"):
    """The arguments of `stockade.Client`, and the image or the packages of each sample's sandbox.

    Inspect writes it to its logs, so a service's key comes from `STOCKADE_API_KEY`.
    """

    url: str | None = None
    policy: str | None = None
    packages: tuple[str, ...] = ()
    read: tuple[str, ...] = ()
    allow_hosts: tuple[str, ...] = ()
    venv: str | None = None
    without: tuple[Literal["cgroup", "landlock"], ...] = ()
    cgroup_parent: str | None = None
    allow_private_hosts: tuple[str, ...] = ()
    image: str | None = None
    container: str | None = None
    """The path of a Dockerfile or a compose file."""
    build_policy: str | None = None


@dataclass(frozen=True)
class _Shared:
    """What the samples of one configuration share."""

    config: object
    builder: Builder
    client: AsyncClient | None = None


def _settings(config: util.SandboxEnvironmentConfigType | None) -> StockadeConfig:
    if isinstance(config, str):
        if config.startswith(("http://", "https://", "unix:")):
            return StockadeConfig(url=config)
        is_container = _is_compose(config) or (util.is_dockerfile(config) and not config.endswith(".toml"))
        return StockadeConfig(container=config) if is_container else StockadeConfig(policy=config)
    if config is None or isinstance(config, util.ComposeConfig):
        return StockadeConfig()
    if not isinstance(config, StockadeConfig):
        raise InvalidRequestError(
            "the config is a Dockerfile, a compose file, a policy, a URL, a ComposeConfig or a StockadeConfig"
        )
    if config.image and config.container:
        raise invalid_argument("image", "give either it or a container")
    if config.packages and (config.image or config.container):
        raise invalid_argument("packages", "they go only with the host's Python. Install them in the image")
    return config


def _is_compose(path: str) -> bool:
    return path.endswith((".yaml", ".yml"))


def _container_spec(
    config: util.SandboxEnvironmentConfigType | None, metadata: Mapping[str, object]
) -> ContainerSpec | None:
    if isinstance(config, util.ComposeConfig):
        return _compose.from_data(config.model_dump(mode="json", by_alias=True, exclude_none=True))
    settings = _settings(config)
    if settings.container is None:
        return ContainerSpec(image=settings.image, command=_IDLE) if settings.image else None
    path = Path(settings.container).absolute()
    if not _is_compose(path.name):
        folder = path.parent.resolve()
        return ContainerSpec(image=Build(folder, folder / path.name), command=_IDLE)
    variables = {_METADATA_PREFIX + key.replace(" ", "_").upper(): str(one) for key, one in metadata.items()}
    return _compose.from_file(path, variables)


def _differs_by_sample(settings: StockadeConfig) -> bool:
    path = settings.container
    return path is not None and _is_compose(path) and _compose.mentions(Path(path), _METADATA_PREFIX)


def _client_options(settings: StockadeConfig) -> dict[str, Any]:
    return settings.model_dump(exclude=_TASK_FIELDS, exclude_defaults=True)


def _connect(settings: StockadeConfig) -> AsyncClient:
    options = _client_options(settings)
    if settings.url is None and settings.policy is None:
        options |= {"policy": "agent", "limits": _WIDE_LIMITS}
    return AsyncClient(**options)


def _shared_for(config: util.SandboxEnvironmentConfigType | None) -> _Shared:
    """A context can be inherited from another configuration, whose client has another policy."""
    if (shared := _shared.get()) and shared.config == config:
        return shared
    settings = _settings(config)
    return _Shared(config, Builder(_client_options(settings), settings.build_policy))


@contextmanager
def _as_inspect_errors(name: str) -> Iterator[None]:
    try:
        yield
    except StockadeError as error:
        if error.field == "limit":
            raise util.OutputLimitExceededError(
                util.SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None
            ) from None
        if error.field == "user":
            raise util.SandboxUserUnsupportedError(str(error)) from error
        if error.field == "id" or error.code not in _ERRNOS:
            raise util.SandboxUnavailableError(str(error)) from error
        raise _os_error(_ERRNOS[error.code], str(error), name) from None


def _os_error(number: int, detail: str, name: str) -> OSError:
    """OSError picks the subclass, such as FileNotFoundError."""
    return OSError(number, f"{os.strerror(number)} ({detail})", name)


@util.sandboxenv(name="stockade")
class StockadeEnvironment(util.SandboxEnvironment):
    """One sandbox for one sample."""

    def __init__(
        self, sandbox: AsyncSandbox, exit_stack: AsyncExitStack, container: Container | None = None
    ) -> None:
        super().__init__()
        self._sandbox, self._exit_stack, self._container = sandbox, exit_stack, container

    @classmethod
    def is_docker_compatible(cls) -> bool:
        """There are no `config_files`, so a Dockerfile that merely lies beside a task changes nothing."""
        return True

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return StockadeConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: util.SandboxEnvironmentConfigType | None) -> None:
        settings = _settings(config)
        builder = Builder(_client_options(settings), settings.build_policy)
        _shared.set(_Shared(config, builder))
        if _differs_by_sample(settings):
            return
        if spec := _container_spec(config, {}):
            async with _container.connect(spec, _client_options(settings)) as client:
                await _container.provide_image(client, spec, builder)
            return
        client = _connect(settings)
        try:
            # A wrong key or package fails here, once, and the packages are cached for the samples.
            await (await client.sandbox(packages=settings.packages)).close()
        except BaseException:
            await client.close()
            raise
        _shared.set(_Shared(config, builder, client))

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: util.SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        if client := _shared_for(config).client:
            _shared.set(None)
            await client.close()

    @classmethod
    async def sample_init(
        cls, task_name: str, config: util.SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, util.SandboxEnvironment]:
        settings, shared = _settings(config), _shared_for(config)
        async with AsyncExitStack() as exit_stack:
            if spec := _container_spec(config, metadata):
                running = _container.run_container(spec, _client_options(settings), shared.builder)
                container = await exit_stack.enter_async_context(running)
                return {"default": cls(container.sandbox, exit_stack.pop_all(), container)}
            client = shared.client or await exit_stack.enter_async_context(_connect(settings))
            sandbox = await exit_stack.enter_async_context(client.sandbox(packages=settings.packages))
            return {"default": cls(sandbox, exit_stack.pop_all())}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: util.SandboxEnvironmentConfigType | None,
        environments: dict[str, util.SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls)._exit_stack.aclose()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> util.ExecResult[str]:
        user = self._other_user(user)
        if self._starts_daemon(cmd) and await self._keep_daemon_alive(cmd, user):
            return util.ExecResult(True, 0, "", "")
        limits = {"output": util.SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE}
        limits |= {"timeout": timeout} if timeout else {}
        is_throttled = concurrency and self._sandbox._link.engine
        async with (
            util.concurrency("stockade", _max_concurrent_commands()) if is_throttled else nullcontext()
        ):
            with _as_inspect_errors(cmd[0] if cmd else ""):
                try:
                    result = await self._exec_within_policy(
                        cmd, limits, {"stdin": input, "cwd": self._path(cwd), "env": env, "user": user}
                    )
                except StockadeError as error:
                    status = _container.shell_status(error)
                    lacks_users = error.field == "user" and not self._has_users
                    if status is None or error.code == "not_executable" or lacks_users:
                        raise
                    # As a shell would report it, so that the model can correct itself.
                    return util.ExecResult(False, status, "", str(error))
        return _to_exec_result(result)

    @property
    def _has_users(self) -> bool:
        return self._sandbox.enforced.get("root_inside") == "id_range"

    def _other_user(self, user: str | None) -> str | None:
        """`None` for the default user. In an image, the engine decides which others there are."""
        if self._sandbox.image is not None:
            return None if user == self._sandbox.user else user
        if user not in _USERS:
            raise util.SandboxUserUnsupportedError(
                f"a Stockade sandbox has only the user 'sandbox', not {user!r}. Other users need an image"
            )
        return None

    def _path(self, path: str | None) -> str | None:
        return self._container.path(path) if self._container else path

    def _starts_daemon(self, cmd: list[str]) -> bool:
        """On a service, each sample's daemon would count against the tenant's `max_concurrent`."""
        is_start = len(cmd) == 2 and cmd[0].endswith("/inspect-sandbox-tools") and cmd[1] == "start-server"
        return is_start and not self._container and bool(self._sandbox._link.engine) and _is_asyncio()

    async def _keep_daemon_alive(self, cmd: list[str], user: str | None) -> bool:
        """Background processes end with their command, so this one lasts as long as the sample."""
        with _as_inspect_errors(cmd[0]):
            job = await self._exit_stack.enter_async_context(
                self._sandbox.spawn(_RUN_THEN_SLEEP, args=cmd, user=user)
            )
            return await anext(job, None) is not None

    async def _exec_within_policy(self, cmd: list[str], limits: Any, options: Mapping[str, Any]) -> Result:
        """Inspect asks for wide limits. Where the policy refuses one, this retries with the policy's own."""
        while True:
            try:
                return await self._sandbox.exec(cmd, limits=limits, **options)
            except StockadeError as error:
                if limits.pop((error.field or "").removeprefix("limits."), None) is None:
                    raise

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        if other := self._other_user(user):
            await self._transfer_as(other, _WRITE, file, contents)
            return
        with _as_inspect_errors(file):
            await self._sandbox.write_file(self._path(file) or file, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        if other := self._other_user(user):
            content = await self._transfer_as(other, _READ, file)
        else:
            with _as_inspect_errors(file):
                content = await self._sandbox.read_file(
                    self._path(file) or file, limit=util.SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
                )
        return content.decode() if text else content

    async def _transfer_as(
        self, user: str, script: str, file: str, stdin: str | bytes | None = None
    ) -> bytes:
        """File calls run as the default user, so another's go through a command."""
        limit = util.SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        limits = {"output": limit, "timeout": _TRANSFER_TIMEOUT}
        # With the full path, the user needs no right to enter the working directory.
        path = os.path.join(self._path(None) or self._sandbox.workspace, file)
        with _as_inspect_errors(file):
            command = _container.script(script, path, str(limit + 1))
            options = {"stdin": stdin, "user": user, "cwd": "/"}
            result = await self._exec_within_policy(command, limits, options)
        if result.stdout_truncated or len(result.raw_stdout) > limit:
            raise util.OutputLimitExceededError(util.SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        if not result.ok:
            said = _to_exec_result(result).stderr.strip()
            known = (number for number in errno.errorcode if said.endswith(f": {os.strerror(number)}"))
            raise _os_error(next(known, errno.EIO), said, file)
        return result.raw_stdout


def _is_asyncio() -> bool:
    """Inspect can also run on trio, where there is no `spawn`."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _max_concurrent_commands() -> int:
    return max(8, 2 * len(os.sched_getaffinity(0)))


def _to_exec_result(result: Result) -> util.ExecResult[str]:
    if result.status == "timed_out":
        why = f"the command timed out after {result.duration_ms / 1000:.0f} s"
        raise util.SandboxTimeoutError(why, result.stdout + result.stderr, reason="command")
    if result.stdout_truncated or result.stderr_truncated:
        kept = result.raw_stdout if result.stdout_truncated else result.raw_stderr
        raise util.OutputLimitExceededError(f"{len(kept)} bytes", result.stdout + result.stderr)
    return util.ExecResult(result.ok, result.exit_code, result.stdout, _container.explained_stderr(result))
