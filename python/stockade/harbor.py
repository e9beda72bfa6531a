"""Stockade as an environment of Harbor, which loads it as `stockade.harbor:StockadeEnvironment`."""

import os
import posixpath
import stat
import tempfile
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from harbor.environments import definition
from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.options import EnvironmentOptions
from harbor.models.trial.config import ResourceMode
from harbor.models.trial.paths import EnvironmentPaths
from pydantic import Field

from . import InvalidRequestError, Limits, NotFoundError, Result, StockadeError, TooLargeError
from ._build import Build, Builder
from ._container import Container, ContainerSpec, check_script, explained_stderr, run_container, shell_status
from ._unpack import MAX_DOWNLOAD

__all__ = ["StockadeEnvironment", "StockadeOptions"]

# What Harbor gives a container to keep it up. An image's ENTRYPOINT gets it as its arguments.
_IDLE = ("sh", "-c", "sleep infinity")
_MAX_OUTPUT = "64MiB"


class StockadeOptions(EnvironmentOptions):
    """What `--ek NAME=VALUE` sets."""

    policy: str | None = Field(None, description="The sandbox's policy, in place of `container`.")
    build_policy: str | None = Field(
        None, description="The policy of a build's steps, in place of `build` with every public host."
    )
    read: list[str] = Field([], description="Host paths to show read-only, as PATH or PATH:AT.")
    allow_private_hosts: list[str] = Field(
        [], description="Private hosts that pulls, builds and tasks with a public network may reach."
    )
    without: list[Literal["cgroup", "landlock"]] = Field([], description="Layers that the host lacks.")
    cgroup_parent: str | None = Field(None, description="The cgroup to make cgroups beneath.")


class StockadeEnvironment(BaseEnvironment):
    """One sandbox for one trial, on a local engine of its own."""

    options_model = StockadeOptions
    options: StockadeOptions

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._exit_stack = AsyncExitStack()
        self._started: Container | None = None

    @staticmethod
    def type() -> str:
        return "stockade"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    def _validate_definition(self) -> None:
        if (compose := self.environment_dir / definition.COMPOSE_FILE_NAME).exists():
            raise ValueError(f"{compose} is not supported: Stockade runs a docker_image or a Dockerfile")
        if self._host_mounts:
            raise ValueError(
                "mounts are not supported. To show a host folder read-only, use the option `read`"
            )
        definition.require_agent_environment_definition(
            self.environment_dir, docker_image=self.task_env_config.docker_image
        )

    async def start(self, force_build: bool) -> None:
        await self.stop(delete=True)
        spec = self._spec(force_build)
        options = self.options.model_dump(include=set(StockadeOptions.__annotations__), exclude_defaults=True)
        builder = Builder(options, options.pop("build_policy", None))
        if isinstance(spec.image, Build):
            with _as_build_failure():
                await builder.build(spec.image)
        try:
            self._started = await self._exit_stack.enter_async_context(
                run_container(spec, options, builder, files_as_root=True)
            )
            await self._make_log_folders()
            await self._upload_environment_dir_after_start()
        except BaseException:
            await self.stop(delete=True)
            raise

    def _spec(self, force_build: bool) -> ContainerSpec:
        name, folder = self.task_env_config.docker_image, self.environment_dir.resolve()
        is_prebuilt = definition.should_use_prebuilt_docker_image(
            folder, docker_image=name, force_build=force_build
        )
        listed = self.network_policy.allowed_hosts if self._network_is_allowlist else []
        return ContainerSpec(
            image=name if name and is_prebuilt else Build(folder, folder / definition.DOCKERFILE_NAME),
            working_dir=self.task_env_config.workdir,
            env=self._startup_env(),
            command=_IDLE,
            limits=self._limits(),
            allow_hosts=["*"] if self._network_is_public else listed,
        )

    def _limits(self) -> Limits:
        limits = Limits(output=_MAX_OUTPUT)
        if cpus := self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT):
            limits["cpus"] = cpus
        if memory := self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT):
            limits["memory"] = f"{memory}MiB"
        if storage := self._effective_storage_mb:
            limits["disk"] = f"{storage}MiB"
        return limits

    async def _make_log_folders(self) -> None:
        paths = EnvironmentPaths()
        folders = [paths.agent_dir, paths.verifier_dir, paths.artifacts_dir, *self._mount_targets()]
        await check_script(
            self._container.sandbox, 'mkdir -p -- "$@" && chmod 777 -- "$@"', *map(str, folders)
        )

    async def stop(self, delete: bool) -> None:
        """A sandbox ends with its engine, so `delete` changes nothing. Built images stay in the cache."""
        self._started = None
        await self._exit_stack.aclose()

    @property
    def _container(self) -> Container:
        if self._started is None:
            raise RuntimeError("the environment is not running")
        return self._started

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        container, user = self._container, self._resolve_user(user)
        try:
            result = await self._run(
                command,
                cwd=container.path(cwd),
                env=self._merge_env(env),
                timeout=timeout_sec or None,
                user=container.user if user is None else user,
            )
        except StockadeError as error:
            if (status := shell_status(error)) is None:
                raise
            return ExecResult(stdout="", stderr=str(error), return_code=status)
        if result.status == "timed_out":
            # As Harbor's Docker environment reports it.
            raise RuntimeError(f"Command timed out after {result.duration_ms / 1000:.0f} seconds")
        return ExecResult(stdout=result.stdout, stderr=explained_stderr(result), return_code=result.exit_code)

    async def _run(self, command: str, **options: Any) -> Result:
        if (report := self._output_callback()) is None:
            return await self._container.sandbox.exec(command, **options)
        async with self._container.sandbox.stream(command, **options) as stream:
            async for chunk in stream:
                await report(chunk.text, chunk.stream)
            return await stream.wait()

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        """As `docker cp`, this keeps the mode, and puts the file inside a target that is a folder."""
        sandbox, target = self._container.sandbox, self._container.path(target_path)
        with suppress(NotFoundError):
            if (await sandbox.stat(target)).kind == "folder":
                target = posixpath.join(target, Path(source_path).name)
        with Path(source_path).open("rb") as file:  # noqa: ASYNC230
            await sandbox.write_file(target, file)
            mode = stat.S_IMODE(os.fstat(file.fileno()).st_mode) & 0o777
        await check_script(sandbox, 'chmod "$1" -- "$2"', f"{mode:o}", target)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._container.sandbox.upload(source_dir, self._container.path(target_dir))

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        target = Path(target_path)
        target.parent.mkdir(parents=True, exist_ok=True)
        # Renaming leaves no half file, and writes through no link.
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            with (partial := Path(folder, "file")).open("wb") as file:
                async with self._container.sandbox.open_file(self._container.path(source_path)) as pieces:
                    async for piece in pieces:
                        if file.tell() + len(piece) > MAX_DOWNLOAD:
                            raise TooLargeError(f"{source_path!r} is over the limit of {MAX_DOWNLOAD} bytes")
                        file.write(piece)
            partial.replace(target)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        Path(target_dir).mkdir(parents=True, exist_ok=True)
        if left_out := await self._container.sandbox.download(self._container.path(source_dir), target_dir):
            self.logger.warning(
                "%r has links or special files, which were left out: %r", source_dir, left_out[:10]
            )


@contextmanager
def _as_build_failure() -> Iterator[None]:
    """A fault in the task's own files, which another try would not mend."""
    try:
        yield
    except (InvalidRequestError, NotFoundError) as error:
        raise SandboxBuildFailedError(str(error)) from error
