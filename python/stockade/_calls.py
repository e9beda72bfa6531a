"""Each API call as a request and a parser for its response, with no I/O. Both clients are built on these."""

import base64
import json
import os
import time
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
    as_int,
    as_limits,
    as_seconds,
    as_str,
    as_str_list,
    as_user,
    check_options,
    encode_utf8,
    with_absolute_path,
)
from ._pack import pack
from ._results import Address, Change, Entry, PolicyInfo, Result, Usage

T = TypeVar("T")
Content: TypeAlias = str | bytes | IO[bytes] | Iterable[bytes]

MAX_READ = 64 << 20
CHUNK_SIZE = 256 << 10
EVENT_STREAM = "text/event-stream"
_PAGE_SIZE = 1000
# Less than the minute after which reverse proxies commonly give up on a request.
_WAIT_INTERVAL = 50
_BASH_OR_SH = 'shell=sh; command -v bash >/dev/null && shell=bash; exec $shell -c -- "$0" $shell "$@"'


@dataclass(frozen=True)
class Call(Generic[T]):
    method: str
    route: str
    parse: Callable[[Any], T]
    body: bytes | Iterator[bytes] | None = None
    query: Mapping[str, str | bytes] = field(default_factory=dict)
    accept: str = "application/json"
    headers: Mapping[str, str] = field(default_factory=dict)

    def request(self, trace: Callable[[str, Any], object]) -> dict[str, Any]:
        extras = {"headers": {"Accept": self.accept, **self.headers}, "extensions": {"trace": trace}}
        url = f"{self.route}?{urlencode(self.query)}" if self.query else self.route
        return {"method": self.method, "url": url, **extras}

    def read(self, response: httpx2.Response) -> T:
        if not response.is_success:
            raise from_response(response.status_code, response.content)
        try:
            return self.parse(None if response.status_code == 204 else response.json())
        except (ValueError, LookupError, TypeError) as error:
            raise unexpected_response(repr(response.content[:200])) from error


@dataclass
class Pages(Generic[T]):
    """A list that comes in pages. Send each of its calls in turn, and `items` then has the list."""

    route: str
    key: str
    parse_item: Callable[[Any], T]
    query: dict[str, str] = field(default_factory=dict)
    limit: int | None = None
    items: list[T] = field(default_factory=list)
    _has_more: bool = True

    def __iter__(self) -> Iterator[Call[None]]:
        while self._has_more and len(self.items) != self.limit:
            size = _PAGE_SIZE if self.limit is None else min(_PAGE_SIZE, self.limit - len(self.items))
            yield Call("GET", self.route, self._add, query=self.query | {"limit": str(size)})

    def _add(self, page: Any) -> None:
        self.items += map(self.parse_item, page[self.key])
        self.query["after"], self._has_more = page["next"], page["next"] is not None


def long_polls(timeout: float | None) -> Iterator[dict[str, str]]:
    """The queries of at least one request, and of more until the time has passed."""
    left = as_seconds("timeout", timeout)
    deadline = time.monotonic() + left
    while True:
        yield {"wait": f"{min(left, _WAIT_INTERVAL):.3f}"}
        if (left := deadline - time.monotonic()) <= 0:
            return


def as_segment(id: str, kind: str) -> str:
    # In a URL, these would name another route.
    if as_str("id", id) in ("", ".", ".."):
        raise invalid_argument("id", f"{id!r} is not the id of a {kind}")
    return quote(id, safe="")


def ignore_body(_: object) -> None:
    return None


def without_none(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def encode(body: Mapping[str, Any]) -> bytes:
    for name, value in body.items():
        if name not in ("code", "stdin", "files", "command"):
            try:
                json.dumps(value, allow_nan=False)
            except (TypeError, ValueError) as error:
                raise invalid_argument(name, str(error)) from None
    return encode_utf8("body", json.dumps(body, ensure_ascii=False))


def encode_content(field: str, content: object) -> tuple[str, str]:
    """The content and its encoding."""
    if isinstance(content, bytes | bytearray | memoryview):
        return base64.b64encode(content).decode(), "base64"
    if isinstance(content, str):
        return content, "utf8"
    raise invalid_argument(field, f"give a string or bytes, not {type(content).__name__}")


def with_terminal(job: Any, terminal: tuple[int, int] | None) -> Any:
    if terminal is None:
        return job
    if not isinstance(terminal, tuple | list) or len(terminal) != 2:
        raise invalid_argument("terminal", "give its rows and columns, such as (24, 80)")
    return job | {"terminal": {"rows": terminal[0], "columns": terminal[1]}}


def _described_sandbox(data: Any) -> Any:
    return {"id": str(data["id"]), "labels": data.get("labels", {}), "described": data}


def _read_chunks(content: Any) -> Iterator[bytes]:
    for piece in iter(lambda: content.read(CHUNK_SIZE), b"") if hasattr(content, "read") else content:
        if not isinstance(piece, bytes):
            raise invalid_argument(
                "content", f"give pieces of bytes, not {type(piece).__name__}. Open a file with 'rb'"
            )
        yield piece


def as_body(content: Content) -> bytes | Iterator[bytes]:
    """A file is read while it is sent."""
    if isinstance(content, str):
        return encode_utf8("content", content)
    if isinstance(content, bytes | bytearray | memoryview):
        return bytes(content)
    if not isinstance(content, Iterable) and not hasattr(content, "read"):
        raise invalid_argument(
            "content", f"give a string, bytes or a binary file, not {type(content).__name__}"
        )
    return _read_chunks(content)


def _encode_path(path: object) -> bytes:
    """As in `os`, a lone surrogate stands for a byte that is not UTF-8."""
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    with suppress(UnicodeEncodeError):
        if isinstance(name, str):
            return name.encode(errors="surrogateescape")
    return as_str("path", name).encode()


def check_code(code: object) -> str:
    if isinstance(code, os.PathLike):
        raise invalid_argument("code", "give the source, not its path: path.read_text()")
    return as_str("code", code)


class JobCalls:
    """The calls that run a job, which a client and a sandbox both have."""

    _job_route: str
    _defaults: Mapping[str, Any]
    _is_local = False
    _has_image = False

    def _with_defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        limits = self._defaults.get("limits", {}) | as_limits(options.get("limits"))
        if "timeout" in options:
            limits["timeout"] = options.pop("timeout")
        if "packages" in options:
            options["packages"] = as_str_list("packages", options["packages"])
        if "cwd" in options:
            options["cwd"] = as_str("cwd", options["cwd"])
        if "user" in options:
            options["user"] = as_user(options["user"])
        if "image" in options:
            image = as_str("image", options["image"])
            options["image"] = with_absolute_path(image) if self._is_local else image
        for name in ("env", "labels"):
            if isinstance(options.get(name), Mapping):
                options[name] = dict(options[name])
        return {**self._defaults, **options, "limits": limits}

    def _job(self, command: Command | None, code: Code | None, language: str, options: JobOptions) -> Any:
        job = self._with_defaults(check_options(options, JobOptions))
        job["encoding"] = "base64"
        if (command is None) == (code is None):
            raise invalid_argument("command", "give either a command or code")
        if isinstance(command, str) and (self._has_image or "image" in job):
            job["command"] = ["sh", "-c", _BASH_OR_SH, command]
        elif isinstance(command, str):
            # With -c, the next argument becomes $0, so that the job's `args` start at $1.
            job["command"] = ["bash", "-c", "--", command, "bash"]
        elif command is not None:
            job["command"] = as_str_list("command", command)
        elif isinstance(code, Mapping):
            files = (
                (as_str("code", path), *encode_content("code", content)) for path, content in code.items()
            )
            job["files"] = [dict(zip(("path", "content", "encoding"), file, strict=True)) for file in files]
        else:
            job["code"] = check_code(code)
        if command is None:
            job["language"] = language
        if "stdin" in job:
            job["stdin"], job["stdin_encoding"] = encode_content("stdin", job["stdin"])
        for name in ("args", "compile_args"):
            if name in job:
                job[name] = as_str_list(name, job[name])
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
        return Call("POST", self._job_route, ignore_body, encode(job), accept=EVENT_STREAM)


class HasId(Protocol):
    @property
    def id(self) -> str: ...


class ClientCalls(JobCalls):
    _job_route = "/v1/run"

    def _create(self, snapshot: HasId | str | None, options: SandboxOptions) -> Call[Any]:
        body = self._with_defaults(check_options(options, SandboxOptions))
        if body.get("packages"):
            body.setdefault("language", "python")
        if snapshot is not None:
            body["snapshot"] = getattr(snapshot, "id", snapshot)
        return Call("POST", "/v1/sandboxes", _described_sandbox, encode(body))

    def _pull_for(self, options: SandboxOptions) -> Call[Any] | None:
        """Fetches a new sandbox's image first. Unlike the creation, this stops if its caller is cancelled."""
        if options.get("image") is None:
            return None
        return self._pull(options["image"], options.get("policy"), if_missing=True)

    def _pull(self, image: str | None, policy: str | None, *, if_missing: bool) -> Call[Any]:
        asked = self._with_defaults(without_none(image=image, policy=policy))
        body = without_none(image=asked["image"], policy=asked.get("policy"), if_missing=if_missing)
        return Call("POST", "/v1/images", dict, encode(body))

    def _sandboxes(self) -> Call[list[Any]]:
        return Call("GET", "/v1/sandboxes", lambda data: list(map(_described_sandbox, data["sandboxes"])))

    def _snapshots(self) -> Call[list[Any]]:
        return Call("GET", "/v1/snapshots", lambda data: list(data["snapshots"]))

    def _usage(self) -> Call[Usage]:
        """Your runs and CPU time so far, and what you have stored."""
        return Call("GET", "/v1/usage", _results.usage)

    def _policies(self) -> Call[list[PolicyInfo]]:
        """The policies that you may name. The first is the service's default for you."""
        return Call("GET", "/v1/policies", _results.policies)


class SandboxCalls(JobCalls):
    id: str
    labels: Mapping[str, str]
    workspace: str
    """Where commands start, and what a relative path is beneath: `/workspace`, or an image's `WORKDIR`."""
    image: str | None
    """The full name of its image."""
    digest: str | None
    """The digest of its image."""
    user: str | None
    """In an image, who runs the file calls and each command that names no user."""
    enforced: Mapping[str, Any]
    """The layers that its commands get, as in a result. It has `root_inside` if the guest can be root."""
    parked: bool
    """When it was listed, a restart of the service had saved it. Its next use restores it."""
    restored: datetime | None
    """When it came back from a restart, with its files and without its processes, as of when it was listed."""

    def __init__(
        self, id: str, labels: Mapping[str, str] | None = None, described: Mapping[str, Any] | None = None
    ) -> None:
        self.id, self.labels = id, labels or {}
        # An older service sends none of these.
        known = described or {}
        self.workspace, self.enforced = known.get("workspace", "/workspace"), known.get("enforced", {})
        self.image, self.digest, self.user = known.get("image"), known.get("digest"), known.get("user")
        self.parked, self.restored = known.get("parked", False), _results.time_or_none(known.get("restored"))
        self._has_image = self.digest is not None
        self._route = f"/v1/sandboxes/{quote(id, safe='')}"
        self._job_route, self._defaults = f"{self._route}/exec", {}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    def _file_call(
        self, method: str, tail: str, path: StrPath, parse: Callable[[Any], T], body: Any = None
    ) -> Call[T]:
        return Call(method, f"{self._route}/{tail}", parse, body, {"path": _encode_path(path)})

    def _download(self, path: StrPath) -> Call[None]:
        return self._file_call("GET", "files", path, ignore_body)

    def _write_file(self, path: StrPath, content: Content) -> Call[None]:
        """Writes a text, bytes, a binary file or chunks of bytes, atomically. Makes its folders."""
        return self._file_call("PUT", "files", path, ignore_body, as_body(content))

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
        return self._file_call("PUT", "dir", path, ignore_body)

    def _remove(self, path: StrPath, *, recursive: bool = False) -> Call[None]:
        """Removes a file, a link or an empty folder, or with `recursive` a whole tree."""
        query: dict[str, str | bytes] = {
            "path": _encode_path(path),
            "recursive": "true" if recursive else "false",
        }
        return Call("DELETE", f"{self._route}/files", ignore_body, query=query)

    def _apply_patch(self, diff: str | bytes) -> Call[list[Change]]:
        """Applies a unified diff or a `*** Begin Patch` envelope, whole or not at all."""
        body = diff if isinstance(diff, bytes) else as_str("diff", diff).encode()
        return Call(
            "POST", f"{self._route}/patch", lambda data: list(map(_results.change, data["changes"])), body
        )

    def _read_archive(self, path: StrPath) -> Call[None]:
        return self._file_call("GET", "tar", path, ignore_body)

    def _upload(self, folder: StrPath, path: StrPath = ".") -> Call[None]:
        """Copies what a local folder holds into the folder `path`, which it makes or adds to. Links stay links."""
        return self._file_call("PUT", "tar", path, ignore_body, pack(folder, CHUNK_SIZE))

    def _address(self, port: int, *, expires_in: float | str | None = None) -> Call[Address]:
        """Makes an address at which a browser reaches a port with no key, by default for an hour."""
        body = without_none(port=as_int("port", port, 1, 65535), expires_in=expires_in)
        return Call("POST", f"{self._route}/addresses", _results.address, encode(body))

    def _describe(self) -> Call[None]:
        return Call("GET", self._route, ignore_body)

    def _fork(self, labels: Mapping[str, str] | None) -> Call[Any]:
        body = without_none(labels=dict(labels) if isinstance(labels, Mapping) else labels)
        return Call("POST", f"{self._route}/fork", _described_sandbox, encode(body))

    def _save(self) -> Call[Any]:
        return Call("POST", f"{self._route}/snapshots", dict)

    def _delete(self) -> Call[None]:
        return Call("DELETE", self._route, ignore_body)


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
        return Call("DELETE", f"/v1/snapshots/{quote(self.id, safe='')}", ignore_body)


def delete_sandbox(data: Any) -> Call[None]:
    return SandboxCalls(data["id"])._delete()


def delete_snapshot(data: Any) -> Call[None]:
    return SnapshotCalls(data)._delete()


def check_size(response: httpx2.Response, size: int, limit: int | None, path: StrPath) -> None:
    """Enforces `limit` on a download. The disk limit does not bound it, because a file can be sparse."""
    if limit is not None and max(size, int(response.headers.get("content-length", 0))) > limit:
        why = f"{os.fspath(path)!r} is over the limit of {limit} bytes"
        raise with_hint(TooLargeError, why, "Raise limit, or use open_file", "limit")
