"""A compose file with one service, as a `ContainerSpec`. A key that cannot be honoured is refused by name."""

import os
import platform
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from . import _compose_yaml
from ._build import Build
from ._container import ContainerSpec, Healthcheck
from ._errors import InvalidRequestError
from ._options import Limits

T = TypeVar("T")

# These are about Docker's own records, about stopping, or about scheduling.
_NO_EFFECT = (
    *("container_name", "expose", "init", "labels", "mem_reservation", "memswap_limit", "shm_size"),
    *("stdin_open", "stop_grace_period", "stop_signal", "tty"),
)
_REASONS = {
    "cap_add": "a sandbox gets no further capability",
    "devices": "a sandbox has none of the host's devices",
    "networks": "a sandbox joins no network. Use network_mode",
    "ports": "no port is published on the host",
    "privileged": "a sandbox is never privileged",
    "volumes": "a task mounts nothing from the host. Copy the files into the image",
}
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_DURATION_PART = r"(\d+(?:\.\d+)?)(h|ms|m|s|us|ns)"


class _Table:
    """A mapping whose keys are taken one by one, so that `finish` can refuse the rest."""

    def __init__(self, data: object, path: str) -> None:
        if not isinstance(data, dict | None):
            raise ValueError(f"{path.rstrip('.') or 'the file'}: give a mapping")  # noqa: TRY004
        self.rest, self.path = dict(data or {}), path

    def take(self, key: str, parse: Callable[[Any], T]) -> T | None:
        if (value := self.rest.pop(key, None)) is None:
            return None
        try:
            return parse(value)
        except ValueError as error:
            raise ValueError(f"{self.path}{key}: {error}") from None

    def table(self, key: str) -> "_Table":
        return _Table(self.rest.pop(key, None), f"{self.path}{key}.")

    def finish(self, *no_effect: str) -> None:
        refused = [
            f"{self.path}{key} is not supported" + (f": {_REASONS[key]}" if key in _REASONS else "")
            for key, value in self.rest.items()
            if key not in no_effect and not str(key).startswith("x-") and value not in (None, [], {}, "false")
        ]
        if refused:
            raise ValueError("; ".join(refused))


def from_file(path: Path, variables: Mapping[str, str]) -> ContainerSpec:
    """`variables` come before those of the caller, and those before the `.env` beside the file."""
    with _named(str(path)):
        env_file = path.parent / ".env"
        saved = _compose_yaml.read_env_file(env_file) if env_file.is_file() else {}
        known = {name: value for name, value in saved.items() if value is not None}
        return _parse(_compose_yaml.read_text(path), path.parent, {**known, **os.environ, **variables})


def from_data(data: object) -> ContainerSpec:
    with _named("the compose config"):
        return _parse(_compose_yaml.dump(data), Path.cwd(), os.environ)


def mentions(path: Path, text: str) -> bool:
    with _named(str(path)):
        return text in _compose_yaml.read_text(path)


@contextmanager
def _named(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidRequestError(f"{name}: {error}", "compose") from None
    except RecursionError:
        raise InvalidRequestError(f"{name}: it is nested too deeply", "compose") from None


def _parse(text: str, folder: Path, variables: Mapping[str, str]) -> ContainerSpec:
    file = _Table(_compose_yaml.load(text, variables), "")
    services = file.table("services")
    names = list(services.rest)
    if len(names) != 1:
        found = ", ".join(map(str, names)) or "none"
        raise ValueError(f"services: a sandbox runs exactly one service, and this has {found}")
    spec = _service(services.table(names[0]), folder, variables)
    file.finish("name", "version")
    return spec


def _service(service: _Table, folder: Path, variables: Mapping[str, str]) -> ContainerSpec:
    env: dict[str, str | None] = {}
    for name in service.take("env_file", lambda it: _texts([it] if isinstance(it, str) else it)) or ():
        env |= _compose_yaml.read_env_file(folder / name)
    env |= service.take("environment", _pairs) or {}
    network = service.take("network_mode", _one_of("none", "bridge"))
    service.take("restart", _one_of("no"))
    service.take("platform", _platform)
    service.take("security_opt", _security_options)
    pull_policy = service.take(
        "pull_policy", _one_of("always", "missing", "if_not_present", "build", "never")
    )
    spec = ContainerSpec(
        image=_image(service, folder, variables, may_pull=pull_policy != "never"),
        always_pull=pull_policy == "always",
        user=service.take("user", _text),
        working_dir=service.take("working_dir", _absolute_path),
        env=_with_values(env, variables),
        entrypoint=service.take("entrypoint", _words),
        command=service.take("command", _words),
        healthcheck=_healthcheck(service.table("healthcheck")),
        limits=_limits(service),
        allow_hosts=() if network == "none" else ("*",),
    )
    service.finish(*_NO_EFFECT)
    return spec


def _image(service: _Table, folder: Path, variables: Mapping[str, str], *, may_pull: bool) -> str | Build:
    name = service.take("image", _text)
    if isinstance(context := service.rest.get("build"), str):
        service.rest["build"] = {"context": context}
    if service.rest.get("build") is not None:
        return _build(service.table("build"), folder, variables)
    if not name:
        raise ValueError(f"{service.path.rstrip('.')}: give an image or a build")
    # A registry's image of the same name would be a stranger's.
    if service.take("x-local", _flag) or not may_pull:
        raise ValueError(
            f"{service.path}image: x-local and `pull_policy: never` mean Docker's own store, which Stockade does "
            "not read. Give a build, or name the file of `docker save` as docker-archive:FILE"
        )
    kind, _, path = name.partition(":")
    is_relative = kind in ("oci", "docker-archive") and path and not path.startswith("~/")
    return f"{kind}:{os.path.join(folder, path)}" if is_relative else name


def _build(table: _Table, folder: Path, variables: Mapping[str, str]) -> Build:
    context = (folder / (table.take("context", _local_path) or ".")).resolve()
    build = Build(
        context,
        context / (table.take("dockerfile", _text) or "Dockerfile"),
        args=tuple(sorted(_with_values(table.take("args", _pairs) or {}, variables).items())),
        target=table.take("target", _text),
        no_cache=bool(table.take("no_cache", _flag)),
        has_network=table.take("network", _one_of("none", "default")) != "none",
    )
    table.finish("labels", "tags")
    return build


def _healthcheck(table: _Table) -> Healthcheck | None:
    command, is_disabled = table.take("test", _test), table.take("disable", _flag)
    check = Healthcheck(
        command=command or (),
        interval=table.take("interval", _duration) or 30,
        timeout=table.take("timeout", _duration) or 30,
        retries=table.take("retries", _count) or 3,
        start_period=table.take("start_period", _duration) or 0,
    )
    table.finish("start_interval")
    return check if command and not is_disabled else None


def _limits(service: _Table) -> Limits:
    """As in Docker, 0 sets no limit. The policy's applies then."""
    deploy = service.table("deploy")
    resources = deploy.table("resources")
    deployed = resources.table("limits")
    limits = Limits()
    if memory := max(service.take("mem_limit", _size) or 0, deployed.take("memory", _size) or 0):
        limits["memory"] = f"{memory}B"
    if cpus := max(service.take("cpus", _number) or 0, deployed.take("cpus", _number) or 0):
        limits["cpus"] = cpus
    if processes := max(service.take("pids_limit", _count) or 0, deployed.take("pids", _count) or 0):
        limits["processes"] = processes
    resources.table("reservations").finish("cpus", "memory")
    for table in deployed, resources, deploy:
        table.finish()
    return limits


def _with_values(pairs: Mapping[str, str | None], variables: Mapping[str, str]) -> dict[str, str]:
    """A name alone takes the caller's value, if there is one."""
    given = {name: variables.get(name) if value is None else value for name, value in pairs.items()}
    return {name: value for name, value in given.items() if value is not None}


def _text(value: object) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise ValueError("give a text")
    return value


def _texts(value: object) -> list[str]:
    if not isinstance(value, list):
        raise ValueError("give a list")  # noqa: TRY004
    return list(map(_text, value))


def _words(value: object) -> list[str]:
    return shlex.split(value) if isinstance(value, str) else _texts(value)


def _pairs(value: object) -> dict[str, str | None]:
    if isinstance(value, dict):
        return {_text(name): None if one is None else _text(one) for name, one in value.items()}
    parts = (pair.partition("=") for pair in _texts(value))
    return {name: one if equals else None for name, equals, one in parts}


def _one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if _text(value) not in choices:
            raise ValueError(f"{value!r} is not supported. Give {' or '.join(choices)}")
        return _text(value)

    return parse


def _flag(value: object) -> bool:
    return _one_of("true", "false", "yes", "no")(_text(value).lower()) in ("true", "yes")


def _matching(pattern: str, value: object, example: str) -> re.Match[str]:
    if not (found := re.fullmatch(pattern, _text(value), re.IGNORECASE)):
        raise ValueError(f"{value!r} is not {example}")
    return found


def _count(value: object) -> int:
    return max(0, int(_matching(r"-1|\d{1,9}", value, "a whole number")[0]))


def _number(value: object) -> float:
    return float(_matching(r"\d{1,9}\.?\d*|\.\d+", value, "a number, such as 1.5")[0])


def _size(value: object) -> int:
    found = _matching(r"(\d{1,18}(?:\.\d+)?) ?([kmgt]?)i?b?", value, "a size, such as 512m")
    return int(float(found[1]) * (1 << 10 * " kmgt".index(found[2].lower() or " ")))


def _duration(value: object) -> float:
    found = _matching(rf"0|(?:{_DURATION_PART})+", value, "a time, such as 1m30s")
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_DURATION_PART, found[0].lower()))


def _absolute_path(value: object) -> str:
    return _matching(r"/.*", value, "an absolute path")[0]


def _local_path(value: object) -> str:
    return _matching(r"(?!git@|\w+://).*", value, "a local folder")[0]


def _platform(value: object) -> str:
    own = _ARCHITECTURES.get(platform.machine(), platform.machine())
    return _matching(rf"linux(/({own}|{platform.machine()})(/v\d)?)?", value, f"this host's, linux/{own}")[0]


def _security_options(value: object) -> None:
    for option in _texts(value):
        _matching(r"no-new-privileges([:=]true)?", option, "supported")


def _test(value: object) -> list[str]:
    kind, *words = ["CMD-SHELL", value] if isinstance(value, str) else _texts(value) or ["NONE"]
    if _one_of("CMD", "CMD-SHELL", "NONE")(kind) == "CMD-SHELL":
        return ["/bin/sh", "-c", " ".join(words)]
    return words if kind == "CMD" else []
