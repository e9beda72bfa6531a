"""What calls return, and how each is read from the API's JSON."""

import base64
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, TypeAlias, TypeVar
from urllib.parse import unquote

T = TypeVar("T")
Verdict: TypeAlias = Literal[
    "accepted",
    "wrong_answer",
    "time_limit",
    "memory_limit",
    "output_limit",
    "runtime_error",
    "compile_error",
    "checker_error",
    "skipped",
]


@dataclass(frozen=True, kw_only=True)
class Denial:
    """A system call or a connection that was refused."""

    kind: str
    name: str
    count: int


@dataclass(frozen=True, kw_only=True)
class SecretUse:
    """How many requests the proxy put one of the policy's secrets in."""

    name: str
    uses: int


@dataclass(frozen=True, kw_only=True)
class Note:
    """A limit, a refusal or a signal that may explain a failure."""

    text: str
    """One line, such as `timed out after 30s`."""
    key: str | None
    """What governs it in a policy: a limit's key, `syscalls` or `network`."""
    stage: str
    advice: str | None
    """How to work within the limit, for a model or anyone else who cannot change the policy."""


@dataclass(frozen=True, kw_only=True)
class ChangedFile:
    """One file, link or folder in a set of `Changes`."""

    folder: str
    """The reviewed folder, on the host."""
    path: str
    """Relative to that folder. A guest chose it, so print its `repr`."""
    kind: str
    """`created`, `modified` or `deleted`."""
    warning: str | None = None
    """Why the host might later run or follow it."""
    conflict: str | None = None
    """Why it cannot be applied, if that was known when it was stored."""


@dataclass(frozen=True, kw_only=True)
class Changes:
    """What a sandbox has changed in its reviewed folders."""

    id: str | None
    """Its name in the `ChangeStore`. There is none if nothing was changed."""
    folders: tuple[str, ...]
    files: tuple[ChangedFile, ...]


@dataclass(frozen=True, kw_only=True)
class Result:
    """What a command or a program did."""

    status: str
    """`exited`, `signaled`, `timed_out`, `cpu_limit`, `memory_limit`, `output_limit` or `cancelled`."""
    stage: str
    """`install`, `compile` or `run`: the step that ended the job."""
    exit_code: int
    signal: int | None
    stdout: str
    """With replacement characters for what is not UTF-8, and a line where the output limit cut."""
    stderr: str
    raw_stdout: bytes = field(repr=False)
    """The bytes that were kept."""
    raw_stderr: bytes = field(repr=False)
    stdout_truncated: bool
    stderr_truncated: bool
    duration_ms: float
    cpu_ms: float | None
    peak_memory_bytes: int | None
    peak_rss_bytes: int | None = None
    """The peak of its largest process, without the page cache that `peak_memory_bytes` includes."""
    limits_hit: tuple[str, ...]
    denials: tuple[Denial, ...]
    secrets: tuple[SecretUse, ...] = ()
    notes: tuple[Note, ...] = ()
    """What may explain a failure. It is empty if the service is too old to send any."""
    enforced: Mapping[str, Any] = field(repr=False)
    """The layers that were applied. A waived one is `None`."""
    compile: "Result | None" = field(repr=False)
    """After a successful compile, its own result."""
    background: str | None = None
    """The id of the background process that holds what it left running, under a policy that keeps that."""
    changes: Changes | None = None
    """With `review`, all that the sandbox has changed there so far. If that could not be stored, a note says why."""

    @property
    def ok(self) -> bool:
        """Whether it exited with 0."""
        return self.status == "exited" and self.exit_code == 0


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """A piece of output, as it came."""

    stream: Literal["stdout", "stderr"]
    data: bytes
    text: str
    """A character that is split between two pieces is in the second."""
    next_offset: int | None = None
    """From a background process: the offset of what follows this piece."""
    skipped: int = 0
    """From a background process: how many bytes before this piece were gone."""


@dataclass(frozen=True, kw_only=True)
class Output:
    """What a background process wrote from an offset on."""

    stdout: str
    stderr: str
    raw_stdout: bytes = field(repr=False)
    raw_stderr: bytes = field(repr=False)
    next_offset: int
    """The offset to read from next."""
    skipped: int
    """How many bytes from the offset on were gone. The last 1 MiB is kept."""
    ended: bool
    """Whether the process has ended, so that no more will come."""


@dataclass(frozen=True, kw_only=True)
class Address:
    """Where a browser reaches a port of a sandbox."""

    url: str = field(repr=False)
    """Whoever has it can reach the port, with no key."""
    expires: datetime


@dataclass(frozen=True, kw_only=True)
class Entry:
    """What is at a path."""

    name: str
    """As from `os.listdir`, a byte that is not UTF-8 is a lone surrogate, which the file calls take back."""
    kind: str
    """`file`, `folder`, `link` or `other`."""
    size: int
    mode: int
    modified: datetime


@dataclass(frozen=True, kw_only=True)
class Change:
    """What a patch did to one file."""

    path: str
    kind: str
    """`created`, `modified`, `deleted` or `renamed`."""
    source: str | None
    """The file that it was renamed or copied from."""


@dataclass(frozen=True, kw_only=True)
class Rich:
    """A value in each form that it has. The guest wrote them all, so do not trust its HTML or SVG."""

    text: str
    html: str | None = field(default=None, repr=False)
    markdown: str | None = field(default=None, repr=False)
    latex: str | None = field(default=None, repr=False)
    svg: str | None = field(default=None, repr=False)
    json: str | None = field(default=None, repr=False)
    png: bytes | None = field(default=None, repr=False)
    jpeg: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class Frame:
    """One step of a traceback."""

    file: str
    line: int
    function: str
    code: str


@dataclass(frozen=True, kw_only=True)
class CellError:
    """The exception that ended a cell."""

    name: str
    message: str
    traceback: str = field(repr=False)
    frames: tuple[Frame, ...] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Cell:
    """What a cell of the interpreter did."""

    status: str
    """`ok`, `error`, `timed_out`, `cpu_limit`, `memory_limit`, `output_limit` or `died`."""
    stdout: str
    stderr: str
    value: Rich | None
    """The last expression, unless that is `None`."""
    displays: tuple[Rich, ...]
    """Figures, and whatever went to `display()`."""
    error: CellError | None
    files: tuple[str, ...]
    """The files in the workspace that it made or changed."""
    truncated: bool
    state_lost: bool
    """The interpreter ended, in this cell or since the one before. Its variables are gone."""
    exit_code: int | None
    """The interpreter's, if it ended in this cell."""
    duration_ms: float
    limits_hit: tuple[str, ...]
    denials: tuple[Denial, ...]
    secrets: tuple[SecretUse, ...] = ()
    notes: tuple[Note, ...] = ()
    """What may explain a failure. It is empty if the service is too old to send any."""

    @property
    def ok(self) -> bool:
        """Whether it ran to its end."""
        return self.status == "ok"


@dataclass(frozen=True, kw_only=True)
class CaseResult:
    """What happened in one case."""

    index: int
    """Its place among the cases, from 0."""
    verdict: Verdict
    message: str | None
    """The first difference, or what the checker or the interactor said. It can quote the expected output."""
    result: Result | None = field(repr=False)
    """What the solution did, if it ran."""
    checker: Result | None = field(repr=False)
    interactor: Result | None = field(repr=False)

    @property
    def ok(self) -> bool:
        """Whether it was accepted."""
        return self.verdict == "accepted"


@dataclass(frozen=True, kw_only=True)
class Judgement:
    """What a judge found."""

    verdict: Verdict
    """That of the first case that was not accepted, unless no case could run."""
    message: str | None
    """Why no case could run."""
    compile: Result | None = field(repr=False)
    """The solution's compile stage, if it had one."""
    cases: tuple[CaseResult, ...]
    """One for each case, in their order."""

    @property
    def ok(self) -> bool:
        """Whether every case was accepted."""
        return self.verdict == "accepted"


@dataclass(frozen=True, kw_only=True)
class Blob:
    """Stored test data, which a `Case` takes as its input or its expected output."""

    id: str
    """The SHA-256 of its content, in hex."""
    size: int
    created: datetime


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What a tenant has used since the state folder was made."""

    runs: int
    """The commands, cells and judges that have ended or were abandoned."""
    cpu_ms: float
    queued_jobs: int
    stored_bytes: Mapping[str, int]
    """What counts against each quota now: `snapshots`, `blobs` and `jobs`."""


@dataclass(frozen=True, kw_only=True)
class PolicyInfo:
    """What a policy allows. Its mounts and variables are not shown."""

    name: str
    limits: Mapping[str, Any]
    """The run stage's, with those of the other stages under `compile` and `install`."""
    allow_hosts: tuple[str, ...]
    secrets: tuple[str, ...] = ()
    """The variables that hold a placeholder for one of the operator's secrets."""
    allow_registries: bool
    allow_root: bool
    image: str | None
    compile_args: tuple[str, ...]
    """What `compile_args` may hold. A `*` at the end matches anything."""


def _from_json(kind: type[T], data: Any, **converted: Any) -> T:
    """Builds a dataclass, ignoring any fields that a newer service has added."""
    names = {one.name for one in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in (data | converted).items() if name in names})


def _shared_fields(data: Any) -> dict[str, Any]:
    denials = tuple(_from_json(Denial, denial) for denial in data["denials"])
    notes = tuple(_from_json(Note, note) for note in data.get("notes", ()))
    secrets = tuple(_from_json(SecretUse, one) for one in data.get("secrets", ()))
    return {"denials": denials, "secrets": secrets, "notes": notes, "limits_hit": tuple(data["limits_hit"])}


def _with_truncation_marker(kept: bytes, written: int) -> str:
    """Decodes a stream, and marks the gap between the two halves that are kept of one over its limit."""
    if written > len(kept):
        gap = (len(kept) + 1) // 2
        head, tail = kept[:gap], kept[gap:]
        line = f"[... {written - len(kept)} bytes truncated ...]\n".encode()
        kept = head + (b"" if head.endswith(b"\n") else b"\n") + line + tail
    return kept.decode(errors="replace")


def changes(data: Any) -> Changes:
    folders = tuple(data["folders"])
    files = tuple(_from_json(ChangedFile, {"folder": folders[0]} | file) for file in data["files"])
    return Changes(id=data["id"], folders=folders, files=files)


def result(data: Any) -> Result:
    streams: dict[str, Any] = {}
    for name in ("stdout", "stderr"):
        # Another client may have submitted a stored job, and asked for text.
        if data.get("encoding") == "utf8":
            streams[f"raw_{name}"] = data[name].encode()
            continue
        kept = base64.b64decode(data[name])
        streams |= {name: _with_truncation_marker(kept, data[f"{name}_bytes"]), f"raw_{name}": kept}
    compiled = data.get("compile") and result(data["compile"])
    parts = {"compile": compiled, "changes": data.get("changes") and changes(data["changes"])}
    return _from_json(Result, data | data["usage"], **parts, **streams, **_shared_fields(data))


def case_result(data: Any) -> CaseResult:
    results = {name: data.get(name) and result(data[name]) for name in ("result", "checker", "interactor")}
    return _from_json(CaseResult, data, **results)


def judgement(data: Any) -> Judgement:
    compiled = data["compile"] and result(data["compile"])
    return _from_json(Judgement, data, compile=compiled, cases=tuple(map(case_result, data["cases"])))


def blob(data: Any) -> Blob:
    return _from_json(Blob, data, created=datetime.fromisoformat(data["created"]))


def usage(data: Any) -> Usage:
    return _from_json(Usage, data)


def policies(data: Any) -> list[PolicyInfo]:
    allowed = tuple(data["compile_args"])
    return [
        _from_json(
            PolicyInfo,
            one,
            allow_hosts=tuple(one["allow_hosts"]),
            secrets=tuple(one.get("secrets", ())),
            compile_args=allowed,
        )
        for one in data["policies"]
    ]


def time_or_none(text: str | None) -> datetime | None:
    return None if text is None else datetime.fromisoformat(text)


def output(data: Any) -> Output:
    streams: dict[str, Any] = {}
    for name in ("stdout", "stderr"):
        raw = base64.b64decode(data[name])
        streams |= {name: raw.decode(errors="replace"), f"raw_{name}": raw}
    return _from_json(Output, data, ended=data["state"] == "ended", **streams)


def address(data: Any) -> Address:
    return _from_json(Address, data, expires=datetime.fromisoformat(data["expires"]))


def entry(data: Any) -> Entry:
    if escaped := data.get("escaped_name"):
        data = data | {"name": unquote(escaped, errors="surrogateescape")}
    return _from_json(Entry, data, modified=datetime.fromisoformat(data["modified"]))


def change(data: Any) -> Change:
    return _from_json(Change, data, source=data.get("from"))


def rich(data: Any) -> Rich:
    images = {form: base64.b64decode(data[form]) for form in ("png", "jpeg") if data.get(form)}
    return _from_json(Rich, data, **images)


def cell(data: Any) -> Cell:
    value, error = data["value"], data["error"]
    return _from_json(
        Cell,
        data,
        value=value and rich(value),
        displays=tuple(map(rich, data["displays"])),
        error=error
        and _from_json(CellError, error, frames=tuple(_from_json(Frame, one) for one in error["frames"])),
        files=tuple(data["files"]),
        **_shared_fields(data),
    )
