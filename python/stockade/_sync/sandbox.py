"""A sandbox, with its snapshots and forwards."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, Self, Unpack

import httpx2

from .. import _events
from .._calls import MAX_READ, SandboxCalls, SnapshotCalls, check_size, delete_sandbox, delete_snapshot
from .._forward import Forwarder
from .._lifecycle import Creation
from .._link import Link
from .._options import Code, Command, JobOptions, StrPath
from .._process_calls import ProcessCalls, find_process, list_processes, start_process
from .._unpack import MAX_DOWNLOAD, Unpacker
from .processes import BackgroundProcess
from .sessions import Interpreter, Shell
from .streams import Process, Stream, attach, open_events
from .transport import method, open_response, read_body, run_deletion, run_operation, send


class Snapshot(SnapshotCalls):
    """A saved workspace. Used as a context manager, it is deleted at the end of the block."""

    def __init__(self, link: Link[httpx2.Client], data: Any) -> None:
        super().__init__(data)
        self._link = link

    delete = method(SnapshotCalls._delete)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        run_deletion(self._link, self._delete())


class Forward(Forwarder):
    """A local port that leads into a sandbox. It ends with its block, its sandbox or its client."""

    def close(self) -> None:
        """Stops listening, and breaks its connections."""
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end()


class Sandbox(SandboxCalls):
    """A sandbox that keeps its files between commands. A path is relative to its `workspace`, or absolute."""

    def __init__(
        self,
        link: Link[httpx2.Client],
        id: str,
        labels: Mapping[str, str] | None = None,
        described: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(id, labels, described)
        self._link = link

    run = method(SandboxCalls._run)
    exec = method(SandboxCalls._exec)
    write_file = method(SandboxCalls._write_file)
    list_dir = method(SandboxCalls._list_dir)
    stat = method(SandboxCalls._stat)
    make_dir = method(SandboxCalls._make_dir)
    remove = method(SandboxCalls._remove)
    apply_patch = method(SandboxCalls._apply_patch)
    upload = method(SandboxCalls._upload)
    address = method(SandboxCalls._address)

    def read_file(self, path: StrPath, *, limit: int | None = MAX_READ) -> bytes:
        """Reads a whole file. One of more than `limit` bytes is `too_large`."""
        content = bytearray()
        with open_response(self._link, self._download(path)) as response:
            for piece in read_body(self._link, response):
                content += piece
                check_size(response, len(content), limit, path)
        return bytes(content)

    @contextmanager
    def open_file(self, path: StrPath) -> Iterator[Iterator[bytes]]:
        """Gives a file in pieces. A guest can make one of any length, so count them as you store them."""
        with open_response(self._link, self._download(path)) as response:
            yield read_body(self._link, response)

    def download(self, path: StrPath, folder: StrPath, *, limit: int | None = MAX_DOWNLOAD) -> list[str]:
        """Copies the regular files and folders in `path` into a local folder, up to `limit` bytes in all.

        Returns the paths that it left out, such as links.
        """
        with closing(Unpacker(folder, limit)) as unpacker:
            with open_response(self._link, self._read_archive(path)) as response:
                for piece in read_body(self._link, response):
                    unpacker.feed(piece)
            return unpacker.finish()

    @contextmanager
    def stream(
        self,
        command: Command | None = None,
        *,
        code: Code | None = None,
        language: str = "python",
        **options: Unpack[JobOptions],
    ) -> Iterator[Stream]:
        """Starts a command or code, and gives its output as it comes. Leaving the block kills it."""
        call = self._stream(self._job(command, code, language, options))
        with open_events(self._link, call, _events.of_job()) as source:
            yield Stream(*source)

    @contextmanager
    def spawn(
        self,
        command: Command | None = None,
        *,
        code: Code | None = None,
        language: str = "python",
        terminal: tuple[int, int] | None = None,
        **options: Unpack[JobOptions],
    ) -> Iterator[Process]:
        """As `stream`, with input, signals, and optionally a terminal of so many rows and columns."""
        start = _events.start(self._job(command, code, language, options), terminal)
        with attach(self._link, self._route, start, _events.of_job(), goes_on=False) as process:
            yield process

    def start(
        self,
        command: Command | None = None,
        *,
        code: Code | None = None,
        language: str = "python",
        terminal: tuple[int, int] | None = None,
        **options: Unpack[JobOptions],
    ) -> BackgroundProcess:
        """Starts a command or code in the background, such as a server. It needs no block and no reader."""
        call = start_process(self, self._job(command, code, language, options), terminal)
        creation = Creation(self._link, call, lambda data: ProcessCalls(self, data)._delete())
        return BackgroundProcess(self._link, self, run_operation(creation))

    def processes(self) -> list[BackgroundProcess]:
        """Its background processes, oldest first, with those that ended lately."""
        found = send(self._link, list_processes(self))
        return [BackgroundProcess(self._link, self, data) for data in found]

    def process(self, id: str) -> BackgroundProcess:
        """The background process with this id, such as a result's `background`."""
        return BackgroundProcess(self._link, self, send(self._link, find_process(self, id)))

    def shell(self) -> Shell:
        """The sandbox's one lasting shell, which starts with its first command."""
        return Shell(self._link, self)

    def interpreter(self, name: str | None = None) -> Interpreter:
        """The sandbox's Python interpreter, or another with this name. Each starts with its first cell."""
        return Interpreter(self._link, self, name)

    def forward(self, port: int, *, local_port: int = 0) -> Forward:
        """Listens on 127.0.0.1, by default on a free port, and passes each connection to `port` inside."""
        send(self._link, self._describe())
        return Forward(self._link, self, port, local_port)

    def fork(self, *, labels: Mapping[str, str] | None = None) -> "Sandbox":
        """Makes a sandbox with a copy of this one's files and settings, and none of its processes."""
        creation = Creation(self._link, self._fork(labels), delete_sandbox)
        return Sandbox(self._link, **run_operation(creation))

    def snapshot(self) -> Snapshot:
        """Saves the workspace and the home folder, with what was installed."""
        return Snapshot(self._link, run_operation(Creation(self._link, self._save(), delete_snapshot)))

    def close(self) -> None:
        """Stops it, with all that runs in it, and ends its forwards."""
        self._link.end_forwards(self.id)
        run_deletion(self._link, self._delete())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
