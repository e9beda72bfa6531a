"""The keyword arguments that several calls share, and their checks."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

from ._errors import invalid_argument

StrPath: TypeAlias = str | os.PathLike[str]
Command: TypeAlias = str | Sequence[StrPath]
"""A line for Bash, or a program and its arguments."""
Code: TypeAlias = str | Mapping[str, str | bytes]
"""A source text, or files by their paths. The `main.*` starts the program, or else the first."""


class Limits(TypedDict, total=False):
    """Written as in a policy: seconds or `"1.5s"`, bytes or `"64MiB"`."""

    timeout: float | str
    cpu_time: float | str
    cpus: float | str
    memory: int | str
    stack: int | str
    disk: int | str
    processes: int
    output: int | str


class LocalOptions(TypedDict, total=False):
    read: Sequence[StrPath]
    write: Sequence[StrPath]
    review: Sequence[StrPath]
    allow_hosts: Sequence[str]
    allow_private_hosts: Sequence[str]
    allow_registries: bool
    secrets: Sequence[str]
    venv: StrPath | None
    state_dir: StrPath | None
    without: Sequence[Literal["cgroup", "landlock"]]
    cgroup_parent: StrPath | None


class SandboxOptions(TypedDict, total=False):
    policy: str | None
    limits: Limits | None
    packages: Sequence[str] | None
    language: str
    env: Mapping[str, str] | None
    cwd: StrPath | None
    labels: Mapping[str, str] | None
    image: str | None
    user: str | int | None
    allow_root: bool | None


class ProgramOptions(TypedDict, total=False):
    """What a job and a judge both take."""

    args: Sequence[StrPath] | None
    compile_args: Sequence[str] | None
    env: Mapping[str, str] | None
    cwd: StrPath | None
    merge_output: bool | None
    timeout: float | str | None
    limits: Limits | None
    policy: str | None
    packages: Sequence[str] | None
    image: str | None
    user: str | int | None
    labels: Mapping[str, str] | None


class JobOptions(ProgramOptions, total=False):
    stdin: str | bytes | None


def check_options(options: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    """Those of `options` that are not `None`. A name that the TypedDict `kind` lacks is an error."""
    for name in options.keys() - kind.__annotations__.keys():
        raise invalid_argument(
            name, f"there is no such option. These exist: {', '.join(kind.__annotations__)}"
        )
    return {name: value for name, value in options.items() if value is not None}


def as_limits(limits: object) -> dict[str, Any]:
    if limits is not None and not isinstance(limits, Mapping):
        raise invalid_argument("limits", 'give a dict, such as {"memory": "1GiB"}')
    return dict(limits or {})


def as_user(user: object) -> str:
    is_uid = isinstance(user, int) and not isinstance(user, bool)
    return str(user) if is_uid else as_str("user", user)


def with_absolute_path(image: str) -> str:
    """A local engine stays in the folder that it started in, while its caller may move."""
    kind, _, path = image.partition(":")
    if kind not in ("oci", "docker-archive") or not path or path.startswith(("/", "~/")):
        return image
    return f"{kind}:{os.path.join(os.getcwd(), path)}"


def as_int(field: str, value: object, lowest: int, highest: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not lowest <= value <= highest:
        raise invalid_argument(field, f"give a whole number from {lowest} to {highest}")
    return value


def as_seconds(field: str, value: object) -> float:
    """`None` is no limit. Less than 0 is 0, which a caller that counts down to a deadline reaches."""
    if value is None:
        return math.inf
    if not isinstance(value, int | float) or math.isnan(value):
        raise invalid_argument(field, "give a number of seconds")
    return max(value, 0)


def as_str(field: str, value: object) -> str:
    """A string or a path as a string, checked to be encodable as UTF-8."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        raise invalid_argument(field, f"give a string, not {type(value).__name__}")
    encode_utf8(field, value)
    return value


def encode_utf8(field: str, value: str) -> bytes:
    try:
        return value.encode()
    except UnicodeEncodeError:
        raise invalid_argument(field, "it holds a lone surrogate, which UTF-8 cannot spell") from None


def as_str_list(field: str, values: object) -> list[str]:
    # A string is iterable too, and would be split into its characters.
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise invalid_argument(field, f"give a list, not {type(values).__name__}")
    return [as_str(field, value) for value in values]
