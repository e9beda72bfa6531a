"""Each API call as a request and a parser for its response, with no I/O. Both clients are built on these."""

import base64
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import PurePosixPath
from typing import IO, Any, Generic, Protocol, TypeAlias, TypeVar, Unpack
from urllib.parse import quote, urlencode

import httpx2

from . import _results
from ._errors import TooLargeError, from_response, invalid_argument, unexpected_response, with_hint
from ._options import (
    Code,
    Command,
    JobOptions,
    SandboxOptions,
    StrPath,
    as_limits,
    as_str,
    as_str_list,
    check_options,
    encode_utf8,
)
from ._results import Cell, Change, Entry, Result

T = TypeVar("T")
Content: TypeAlias = str | bytes | IO[bytes] | Iterable[bytes]

MAX_READ = 64 << 20
CHUNK_SIZE = 256 << 10


@dataclass(frozen=True)
class Call(Generic[T]):
    method: str
    route: str
    parse: Callable[[Any], T]
    body: bytes | Iterator[bytes] | None = None
    query: Mapping[str, str | bytes] = field(default_factory=dict)
    accept: str = "application/json"

    def request(self, trace: Callable[[str, Any], object]) -> dict[str, Any]:
        extras = {"headers": {"Accept": self.accept}, "extensions": {"trace": trace}}
        url = f"{self.route}?{urlencode(self.query)}" if self.query else self.route
        return {"method": self.method, "url": url, **extras}

    def read(self, response: httpx2.Response) -> T:
        if not response.is_success:
            raise from_response(response.status_code, response.content)
        try:
            return self.parse(None if response.status_code == 204 else response.json())
        except (ValueError, LookupError, TypeError) as error:
            raise unexpected_response(repr(response.content[:200])) from error


def _ignore_body(_: object) -> None:
    return None


def encode(body: Mapping[str, Any]) -> bytes:
    for name, value in body.items():
        if name not in ("code", "stdin", "files", "command"):
            try:
                json.dumps(value, allow_nan=False)
            except (TypeError, ValueError) as error:
                raise invalid_argument(name, str(error)) from None
    return encode_utf8("body", json.dumps(body, ensure_ascii=False))


def _encode_content(field: str, content: object) -> tuple[str, str]:
    """The content and its encoding."""
    if isinstance(content, bytes | bytearray | memoryview):
        return base64.b64encode(content).decode(), "base64"
    if isinstance(content, str):
        return content, "utf8"
    raise invalid_argument(field, f"give a string or bytes, not {type(content).__name__}")


def _with_defaults(defaults: Mapping[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    limits = defaults.get("limits", {}) | as_limits(options.get("limits"))
    if "timeout" in options:
        limits["timeout"] = options.pop("timeout")
    if "packages" in options:
        options["packages"] = as_str_list("packages", options["packages"])
    return {**defaults, **options, "limits": limits}


def _read_chunks(content: Any) -> Iterator[bytes]:
    for piece in iter(lambda: content.read(CHUNK_SIZE), b"") if hasattr(content, "read") else content:
        if not isinstance(piece, bytes):
            raise invalid_argument(
                "content", f"give pieces of bytes, not {type(piece).__name__}. Open a file with 'rb'"
            )
        yield piece


def _encode_path(path: object) -> bytes:
    """As in `os`, a lone surrogate stands for a byte that is not UTF-8."""
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    with suppress(UnicodeEncodeError):
        if isinstance(name, str):
            return name.encode(errors="surrogateescape")
    return as_str("path", name).encode()


def _check_code(code: object) -> str:
    if isinstance(code, os.PathLike):
        raise invalid_argument("code", "give the source, not its path: path.read_text()")
    return as_str("code", code)


class JobCalls:
    """The calls that run a job, which a client and a sandbox both have."""

    _job_route: str
    _defaults: Mapping[str, Any]

    def _job(self, command: Command | None, code: Code | None, language: str, options: JobOptions) -> Any:
        job = _with_defaults(self._defaults, check_options(options, JobOptions))
        job["encoding"] = "base64"
        if (command is None) == (code is None):
            raise invalid_argument("command", "give either a command or code")
        if isinstance(command, str):
            # With -c, the next argument becomes $0, so that the job's `args` start at $1.
            job["command"] = ["bash", "-c", "--", command, "bash"]
        elif command is not None:
            job["command"] = as_str_list("command", command)
        elif isinstance(code, Mapping):
            files = (
                (as_str("code", path), *_encode_content("code", content)) for path, content in code.items()
            )
            job["files"] = [dict(zip(("path", "content", "encoding"), file, strict=True)) for file in files]
        else:
            job["code"] = _check_code(code)
        if command is None:
            job["language"] = language
        if "stdin" in job:
            job["stdin"], job["stdin_encoding"] = _encode_content("stdin", job["stdin"])
        if "args" in job:
            job["args"] = as_str_list("args", job["args"])
        if "cwd" in job:
            job["cwd"] = as_str("cwd", job["cwd"])
        if isinstance(job.get("env"), Mapping):
            job["env"] = dict(job["env"])
        return job

    def _run(self, code: Code, language: str = "python", **options: Unpack[JobOptions]) -> Call[Result]:
        """Runs source code, compiling it if need be. `code` is a text, or a dict of files."""
        return Call(
            "POST", self._job_route, _results.result, encode(self._job(None, code, language, options))
        )

    def _exec(self, command: Command, **options: Unpack[JobOptions]) -> Call[Result]:
        """Runs a program with its arguments, or a line of Bash if `command` is a string."""
        return Call("POST", self._job_route, _results.result, encode(self._job(command, None, "", options)))

    def _stream(self, job: Any) -> Call[None]:
        return Call("POST", self._job_route, _ignore_body, encode(job), accept="text/event-stream")


class HasId(Protocol):
    @property
    def id(self) -> str: ...


class ClientCalls(JobCalls):
    _job_route = "/v1/run"

    def _create(self, snapshot: HasId | str | None, options: SandboxOptions) -> Call[str]:
        body = _with_defaults(self._defaults, check_options(options, SandboxOptions))
        if body.get("packages"):
            body.setdefault("language", "python")
        if snapshot is not None:
            body["snapshot"] = getattr(snapshot, "id", snapshot)
        return Call("POST", "/v1/sandboxes", lambda data: str(data["id"]), encode(body))

    def _sandboxes(self) -> Call[list[str]]:
        return Call("GET", "/v1/sandboxes", lambda data: [one["id"] for one in data["sandboxes"]])

    def _snapshots(self) -> Call[list[Any]]:
        return Call("GET", "/v1/snapshots", lambda data: list(data["snapshots"]))


class SandboxCalls(JobCalls):
    id: str

    def __init__(self, id: str) -> None:
        self.id = id
        self._route = f"/v1/sandboxes/{quote(id, safe='')}"
        self._job_route, self._defaults = f"{self._route}/exec", {}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    def _file_call(
        self, method: str, tail: str, path: StrPath, parse: Callable[[Any], T], body: Any = None
    ) -> Call[T]:
        return Call(method, f"{self._route}/{tail}", parse, body, {"path": _encode_path(path)})

    def _download(self, path: StrPath) -> Call[None]:
        return self._file_call("GET", "files", path, _ignore_body)

    def _write_file(self, path: StrPath, content: Content) -> Call[None]:
        """Writes a text, bytes, a binary file or chunks of bytes, atomically. Makes its folders."""
        if isinstance(content, str):
            content = encode_utf8("content", content)
        if isinstance(content, bytes | bytearray | memoryview):
            return self._file_call("PUT", "files", path, _ignore_body, bytes(content))
        if not isinstance(content, Iterable) and not hasattr(content, "read"):
            raise invalid_argument(
                "content", f"give a string, bytes or a binary file, not {type(content).__name__}"
            )
        return self._file_call("PUT", "files", path, _ignore_body, _read_chunks(content))

    def _list_dir(self, path: StrPath = ".") -> Call[list[Entry]]:
        """Lists a folder, sorted by name. Links are not followed."""
        return self._file_call("GET", "dir", path, lambda data: list(map(_results.entry, data["entries"])))

    def _stat(self, path: StrPath) -> Call[Entry]:
        """Describes what is at a path, following links."""
        return self._file_call(
            "GET", "stat", path, lambda data: _results.entry(data | {"name": PurePosixPath(path).name})
        )

    def _make_dir(self, path: StrPath) -> Call[None]:
        """Makes a folder and its parents."""
        return self._file_call("PUT", "dir", path, _ignore_body)

    def _remove(self, path: StrPath, *, recursive: bool = False) -> Call[None]:
        """Removes a file, a link or an empty folder, or with `recursive` a whole tree."""
        query: dict[str, str | bytes] = {
            "path": _encode_path(path),
            "recursive": "true" if recursive else "false",
        }
        return Call("DELETE", f"{self._route}/files", _ignore_body, query=query)

    def _apply_patch(self, diff: str | bytes) -> Call[list[Change]]:
        """Applies a unified diff, whole or not at all."""
        body = diff if isinstance(diff, bytes) else as_str("diff", diff).encode()
        return Call(
            "POST", f"{self._route}/patch", lambda data: list(map(_results.change, data["changes"])), body
        )

    def _save(self) -> Call[Any]:
        return Call("POST", f"{self._route}/snapshots", dict)

    def _delete(self) -> Call[None]:
        return Call("DELETE", self._route, _ignore_body)


class InterpreterCalls:
    def __init__(self, sandbox: SandboxCalls) -> None:
        self._route = f"{sandbox._route}/python"

    def _run(self, code: str, *, timeout: float | str | None = None) -> Call[Cell]:
        """Runs a cell. Its variables stay for the next, also after an exception or a timeout."""
        body = {"code": _check_code(code)} | ({} if timeout is None else {"timeout": timeout})
        return Call("POST", self._route, _results.cell, encode(body))

    def _reset(self) -> Call[None]:
        """Forgets all variables. The sandbox's files stay."""
        return Call("DELETE", self._route, _ignore_body)


class SnapshotCalls:
    id: str
    size: int
    """Compressed, in bytes."""
    created: datetime

    def __init__(self, data: Any) -> None:
        self.id, self.size, self.created = data["id"], data["size"], datetime.fromisoformat(data["created"])

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}, {self.size} bytes>"

    def _delete(self) -> Call[None]:
        """Deletes it. Sandboxes that were made from it keep their files."""
        return Call("DELETE", f"/v1/snapshots/{quote(self.id, safe='')}", _ignore_body)


def delete_sandbox(id: str) -> Call[None]:
    return SandboxCalls(id)._delete()


def delete_snapshot(data: Any) -> Call[None]:
    return SnapshotCalls(data)._delete()


def check_size(response: httpx2.Response, size: int, limit: int | None, path: StrPath) -> None:
    """Enforces `limit` on a download. The disk limit does not bound it, because a file can be sparse."""
    if limit is not None and max(size, int(response.headers.get("content-length", 0))) > limit:
        why = f"{os.fspath(path)!r} is over the limit of {limit} bytes"
        raise with_hint(TooLargeError, why, "Raise limit, or use open_file", "limit")
