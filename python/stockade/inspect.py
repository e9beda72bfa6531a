"""Stockade as a sandbox of Inspect AI, which finds it under the name `stockade`."""

import asyncio
import errno
import os
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Literal, overload

from inspect_ai import util
from pydantic import BaseModel

from . import AsyncClient, AsyncSandbox, InvalidRequestError, Result, StockadeError
from ._notes import note_lines

__all__ = ["StockadeConfig", "StockadeEnvironment"]

_USERS = (None, "sandbox", "1000")
_COMMAND_FIELDS = ("command", "cwd", "env", "body")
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
_shared: ContextVar["tuple[StockadeConfig, AsyncClient] | None"] = ContextVar("stockade_client", default=None)


class StockadeConfig(BaseModel, frozen=True, extra="forbid"):
    """The arguments of `stockade.Client`, and the packages of each sample's sandbox.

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


def _settings(config: util.SandboxEnvironmentConfigType | None) -> StockadeConfig:
    if isinstance(config, str):
        is_url = config.startswith(("http://", "https://", "unix:"))
        return StockadeConfig(url=config) if is_url else StockadeConfig(policy=config)
    if config is None or isinstance(config, StockadeConfig):
        return config or StockadeConfig()
    raise InvalidRequestError("the config is a policy, a URL or a StockadeConfig")


def _connect(settings: StockadeConfig) -> AsyncClient:
    options = settings.model_dump(exclude={"packages"}, exclude_defaults=True)
    if settings.url is None and settings.policy is None:
        options |= {"policy": "agent", "limits": _WIDE_LIMITS}
    return AsyncClient(**options)


def _client_for(settings: StockadeConfig) -> AsyncClient | None:
    """A context can be inherited from another configuration, whose client has another policy."""
    shared = _shared.get()
    return shared[1] if shared and shared[0] == settings else None


def _check_user(user: str | None) -> None:
    if user not in _USERS:
        raise util.SandboxUserUnsupportedError(
            f"a Stockade sandbox has only the user 'sandbox', not {user!r}"
        )


@contextmanager
def _as_inspect_errors(name: str) -> Iterator[None]:
    try:
        yield
    except StockadeError as error:
        if error.field == "limit":
            raise util.OutputLimitExceededError(
                util.SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None
            ) from None
        if error.field == "id" or error.code not in _ERRNOS:
            raise util.SandboxUnavailableError(str(error)) from error
        # OSError picks the subclass, such as FileNotFoundError.
        number = _ERRNOS[error.code]
        raise OSError(number, f"{os.strerror(number)} ({error})", name) from None


@util.sandboxenv(name="stockade")
class StockadeEnvironment(util.SandboxEnvironment):
    """One sandbox for one sample."""

    def __init__(self, sandbox: AsyncSandbox, exit_stack: AsyncExitStack) -> None:
        super().__init__()
        self._sandbox, self._exit_stack = sandbox, exit_stack

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return StockadeConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: util.SandboxEnvironmentConfigType | None) -> None:
        settings = _settings(config)
        client = _connect(settings)
        try:
            # A wrong key or package fails here, once, and the packages are cached for the samples.
            await (await client.sandbox(packages=settings.packages)).close()
        except BaseException:
            await client.close()
            raise
        _shared.set((settings, client))

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: util.SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        if client := _client_for(_settings(config)):
            _shared.set(None)
            await client.close()

    @classmethod
    async def sample_init(
        cls, task_name: str, config: util.SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, util.SandboxEnvironment]:
        settings = _settings(config)
        async with AsyncExitStack() as exit_stack:
            client = _client_for(settings) or await exit_stack.enter_async_context(_connect(settings))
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
        _check_user(user)
        if self._starts_daemon(cmd) and await self._keep_daemon_alive(cmd):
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
                        cmd, limits, {"stdin": input, "cwd": cwd, "env": env}
                    )
                except StockadeError as error:
                    if error.code == "not_executable" or error.field not in _COMMAND_FIELDS:
                        raise
                    # As a shell would report it, so that the model can correct itself.
                    return util.ExecResult(
                        False, 127 if error.code == "program_not_found" else 126, "", str(error)
                    )
        return _to_exec_result(result)

    def _starts_daemon(self, cmd: list[str]) -> bool:
        """On a service, each sample's daemon would count against the tenant's `max_concurrent`."""
        is_start = len(cmd) == 2 and cmd[0].endswith("/inspect-sandbox-tools") and cmd[1] == "start-server"
        return is_start and bool(self._sandbox._link.engine) and _is_asyncio()

    async def _keep_daemon_alive(self, cmd: list[str]) -> bool:
        """Background processes end with their command, so this one lasts as long as the sample."""
        with _as_inspect_errors(cmd[0]):
            job = await self._exit_stack.enter_async_context(self._sandbox.spawn(_RUN_THEN_SLEEP, args=cmd))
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
        _check_user(user)
        with _as_inspect_errors(file):
            await self._sandbox.write_file(file, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        _check_user(user)
        with _as_inspect_errors(file):
            content = await self._sandbox.read_file(
                file, limit=util.SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
            )
        return content.decode() if text else content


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
    notes = [] if result.ok else note_lines(result)
    stderr = result.stderr + "".join(f"\nstockade: {note}" for note in notes)
    return util.ExecResult(result.ok, result.exit_code, result.stdout, stderr)
