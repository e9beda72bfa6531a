"""A sandbox, with its snapshots and forwards."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing
from typing import Any, Self, Unpack

import anyio
import anyio.to_thread
import httpx2

from .. import _events
from .._calls import MAX_READ, SandboxCalls, SnapshotCalls, check_size, delete_sandbox, delete_snapshot
from .._cancellation import run_operation
from .._forward import Forwarder
from .._lifecycle import Creation
from .._link import Link
from .._options import Code, Command, JobOptions, StrPath
from .._process_calls import ProcessCalls, find_process, list_processes, start_process
from .._unpack import MAX_DOWNLOAD, Unpacker
from .processes import AsyncBackgroundProcess
from .sessions import AsyncInterpreter, AsyncShell
from .streams import AsyncProcess, AsyncStream, attach, open_events
from .transport import AwaitableContext, method, open_response, run_deletion, send


class AsyncSnapshot(SnapshotCalls):
    """As `Snapshot`."""

    def __init__(self, link: Link[httpx2.AsyncClient], data: Any) -> None:
        super().__init__(data)
        self._link = link

    delete = method(SnapshotCalls._delete)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await run_deletion(self._link, self._delete())


class AsyncForward(Forwarder):
    """As `Forward`."""

    async def close(self) -> None:
        """Stops listening, and breaks its connections."""
        self._end()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._end()


class AsyncSandbox(SandboxCalls):
    """As `Sandbox`."""

    def __init__(
        self,
        link: Link[httpx2.AsyncClient],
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

    async def read_file(self, path: StrPath, *, limit: int | None = MAX_READ) -> bytes:
        """Reads a whole file. One of more than `limit` bytes is `too_large`."""
        content = bytearray()
        async with open_response(self._link, self._download(path)) as (response, body):
            async for piece in body:
                content += piece
                check_size(response, len(content), limit, path)
        return bytes(content)

    @asynccontextmanager
    async def open_file(self, path: StrPath) -> AsyncIterator[AsyncIterator[bytes]]:
        """Gives a file in pieces. A guest can make one of any length, so count them as you store them."""
        async with open_response(self._link, self._download(path)) as (_, body):
            yield body

    async def download(
        self, path: StrPath, folder: StrPath, *, limit: int | None = MAX_DOWNLOAD
    ) -> list[str]:
        """Copies the regular files and folders in `path` into a local folder, up to `limit` bytes in all.

        Returns the paths that it left out, such as links.
        """
        with closing(Unpacker(folder, limit)) as unpacker:
            async with open_response(self._link, self._read_archive(path)) as (_, body):
                async for piece in body:
                    await anyio.to_thread.run_sync(unpacker.feed, piece)
            return unpacker.finish()

    @asynccontextmanager
    async def stream(
        self,
        command: Command | None = None,
        *,
        code: Code | None = None,
        language: str = "python",
        **options: Unpack[JobOptions],
    ) -> AsyncIterator[AsyncStream]:
        """Starts a command or code, and gives its output as it comes. Leaving the block kills it."""
        call = self._stream(self._job(command, code, language, options))
        async with open_events(self._link, call, _events.of_job()) as source:
            yield AsyncStream(*source)

    @asynccontextmanager
    async def spawn(
        self,
        command: Command | None = None,
        *,
        code: Code | None = None,
        language: str = "python",
        terminal: tuple[int, int] | None = None,
        **options: Unpack[JobOptions],
    ) -> AsyncIterator[AsyncProcess]:
        """As `stream`, with input, signals, and optionally a terminal of so many rows and columns."""
        start = _events.start(self._job(command, code, language, options), terminal)
        async with attach(self._link, self._route, start, _events.of_job(), goes_on=False) as process:
            yield process

    def start(
        self,
        command: Command | None = None,
        *,
        code: Code | None = None,
        language: str = "python",
        terminal: tuple[int, int] | None = None,
        **options: Unpack[JobOptions],
    ) -> AwaitableContext[AsyncBackgroundProcess]:
        """Starts a command or code in the background, such as a server. It needs no block and no reader."""

        async def create() -> AsyncBackgroundProcess:
            call = start_process(self, self._job(command, code, language, options), terminal)
            creation = Creation(self._link, call, lambda data: ProcessCalls(self, data)._delete())
            return AsyncBackgroundProcess(self._link, self, await run_operation(creation))

        return AwaitableContext(create)

    async def processes(self) -> list[AsyncBackgroundProcess]:
        """Its background processes, oldest first, with those that ended lately."""
        found = await send(self._link, list_processes(self))
        return [AsyncBackgroundProcess(self._link, self, data) for data in found]

    async def process(self, id: str) -> AsyncBackgroundProcess:
        """The background process with this id, such as a result's `background`."""
        return AsyncBackgroundProcess(self._link, self, await send(self._link, find_process(self, id)))

    def shell(self) -> AsyncShell:
        """The sandbox's one lasting shell, which starts with its first command."""
        return AsyncShell(self._link, self)

    def interpreter(self, name: str | None = None) -> AsyncInterpreter:
        """The sandbox's Python interpreter, or another with this name. Each starts with its first cell."""
        return AsyncInterpreter(self._link, self, name)

    def forward(self, port: int, *, local_port: int = 0) -> AwaitableContext[AsyncForward]:
        """Listens on 127.0.0.1, by default on a free port, and passes each connection to `port` inside."""

        async def create() -> AsyncForward:
            await send(self._link, self._describe())
            return AsyncForward(self._link, self, port, local_port)

        return AwaitableContext(create)

    def fork(self, *, labels: Mapping[str, str] | None = None) -> "AwaitableContext[AsyncSandbox]":
        """Makes a sandbox with a copy of this one's files and settings, and none of its processes."""

        async def create() -> AsyncSandbox:
            creation = Creation(self._link, self._fork(labels), delete_sandbox)
            return AsyncSandbox(self._link, **await run_operation(creation))

        return AwaitableContext(create)

    def snapshot(self) -> AwaitableContext[AsyncSnapshot]:
        """Saves the workspace and the home folder, with what was installed."""

        async def save() -> AsyncSnapshot:
            creation = Creation(self._link, self._save(), delete_snapshot)
            return AsyncSnapshot(self._link, await run_operation(creation))

        return AwaitableContext(save)

    async def close(self) -> None:
        """Stops it, with all that runs in it, and ends its forwards."""
        self._link.end_forwards(self.id)
        await run_deletion(self._link, self._delete())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
