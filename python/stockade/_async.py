"""The client for asyncio. `_sync` has the same names, and `_calls` what they share."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator, Iterator
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, Unpack

import anyio
import anyio.to_thread
import httpx2
from websockets.asyncio import client as websockets
from websockets.exceptions import ConnectionClosed

from . import _events
from ._calls import (
    MAX_READ,
    Call,
    ClientCalls,
    InterpreterCalls,
    SandboxCalls,
    SnapshotCalls,
    check_size,
    delete_sandbox,
    delete_snapshot,
)
from ._cancellation import run_operation
from ._errors import from_response
from ._lifecycle import DELETE_TIMEOUT, Creation, Deletion, Shutdown
from ._link import Link
from ._options import Code, Command, JobOptions, Limits, LocalOptions, SandboxOptions, StrPath
from ._results import Chunk, Result
from ._sockets import async_trace
from ._websocket import AsyncConnection

P = ParamSpec("P")
T = TypeVar("T")
Resource = TypeVar("Resource", bound=AbstractAsyncContextManager[Any])


class _HasLink(Protocol):
    _link: Link[httpx2.AsyncClient]


async def _http(link: Link[httpx2.AsyncClient]) -> httpx2.AsyncClient:
    if link.engine and not link.engine.is_ready:
        await anyio.to_thread.run_sync(link.wait_until_ready)
    return link.http


async def _iterate_in_thread(pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    while (piece := await anyio.to_thread.run_sync(next, pieces, None)) is not None:
        yield piece


async def _send(link: Link[httpx2.AsyncClient], call: Call[T]) -> T:
    body = _iterate_in_thread(call.body) if isinstance(call.body, Iterator) else call.body
    with link.translate_errors():
        return call.read(await (await _http(link)).request(**call.request(async_trace), content=body))


async def _run_deletion(link: Link[httpx2.AsyncClient], call: Call[None]) -> None:
    """Shielded, so that it also runs in a task that is being cancelled."""
    with anyio.move_on_after(DELETE_TIMEOUT, shield=True):
        await run_operation(Deletion(link, call))


@asynccontextmanager
async def _open(
    link: Link[httpx2.AsyncClient], call: Call[None]
) -> AsyncIterator[tuple[httpx2.Response, AsyncIterator[bytes]]]:
    async def body() -> Any:
        with link.translate_errors(httpx2.StreamError):
            async for piece in response.aiter_bytes():
                yield piece

    http = await _http(link)
    with link.translate_errors():
        response = await http.send(
            http.build_request(**call.request(async_trace), content=call.body), stream=True
        )
    async with aclosing(response), aclosing(body()) as pieces:
        if not response.is_success:
            raise from_response(response.status_code, b"".join([piece async for piece in pieces]))
        yield response, pieces


def _method(
    build: Callable[Concatenate[Any, P], Call[T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @functools.wraps(build, assigned=["__doc__"])
    async def method(self: _HasLink, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await _send(self._link, build(self, *args, **kwargs))

    return method


class AwaitableContext(Generic[Resource]):
    """Await it, or use it in `async with` to close what it makes at the end."""

    def __init__(self, create: Callable[[], Coroutine[Any, Any, Resource]]) -> None:
        self._create = create

    def __await__(self) -> Generator[Any, None, Resource]:
        return self._create().__await__()

    async def __aenter__(self) -> Resource:
        self._resource = await self._create()
        return self._resource

    async def __aexit__(self, *_: object) -> None:
        await self._resource.__aexit__(None, None, None)


class AsyncStream:
    """As `Stream`, with `async for`."""

    def __init__(self, events: _events.EventParser, receive_more: Callable[[], Awaitable[None]]) -> None:
        self._events, self._receive_more = events, receive_more

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        while self._events.needs_data:
            await self._receive_more()
        if chunk := self._events.next():
            return chunk
        raise StopAsyncIteration

    async def wait(self) -> Result:
        """Skips the output that is left, and returns the result, which holds it too."""
        async for _ in self:
            pass
        assert self._events.result
        return self._events.result


class AsyncProcess(AsyncStream):
    """As `Process`."""

    def __init__(self, link: Link[httpx2.AsyncClient], socket: websockets.ClientConnection) -> None:
        super().__init__(_events.EventParser(), self._receive)
        self._link, self._socket = link, socket

    async def write(self, data: str | bytes) -> None:
        """Sends input. As with a pipe, this waits while the job is not reading."""
        for piece in _events.inputs(data):
            await self._send_message(piece)

    async def close_stdin(self) -> None:
        """Ends the input."""
        await self._send_message(_events.message("eof"))

    async def resize(self, rows: int, columns: int) -> None:
        """Changes the size of its terminal."""
        await self._send_message(_events.message("resize", rows=rows, columns=columns))

    async def signal(self, number: int) -> None:
        """Sends a signal, such as `signal.SIGINT`."""
        await self._send_message(_events.message("signal", signal=number))

    async def cancel(self) -> None:
        """Ends it, with the status `cancelled`."""
        await self._send_message(_events.message("cancel"))

    async def _send_message(self, message: str | bytes) -> None:
        with suppress(ConnectionClosed):
            await self._socket.send(message)

    async def _receive(self) -> None:
        with self._link.translate_errors():
            self._events.feed_message(await self._socket.recv())


@asynccontextmanager
async def _stream(link: Link[httpx2.AsyncClient], call: Call[None]) -> AsyncIterator[AsyncStream]:
    async def receive_more() -> None:
        events.feed_stream(await anext(body, b""))

    events = _events.EventParser()
    async with _open(link, call) as (_, body):
        try:
            yield AsyncStream(events, receive_more)
        finally:
            events.abort(_events.BLOCK_ENDED)


class AsyncInterpreter(InterpreterCalls):
    """As `Interpreter`."""

    def __init__(self, sandbox: "AsyncSandbox") -> None:
        super().__init__(sandbox)
        self._link = sandbox._link

    run = _method(InterpreterCalls._run)
    reset = _method(InterpreterCalls._reset)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await _run_deletion(self._link, self._reset())


class AsyncSnapshot(SnapshotCalls):
    """As `Snapshot`."""

    def __init__(self, link: Link[httpx2.AsyncClient], data: Any) -> None:
        super().__init__(data)
        self._link = link

    delete = _method(SnapshotCalls._delete)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await _run_deletion(self._link, self._delete())


class AsyncSandbox(SandboxCalls):
    """As `Sandbox`."""

    def __init__(self, link: Link[httpx2.AsyncClient], id: str) -> None:
        super().__init__(id)
        self._link = link

    run = _method(SandboxCalls._run)
    exec = _method(SandboxCalls._exec)
    write_file = _method(SandboxCalls._write_file)
    list_dir = _method(SandboxCalls._list_dir)
    stat = _method(SandboxCalls._stat)
    make_dir = _method(SandboxCalls._make_dir)
    remove = _method(SandboxCalls._remove)
    apply_patch = _method(SandboxCalls._apply_patch)

    async def read_file(self, path: StrPath, *, limit: int | None = MAX_READ) -> bytes:
        """Reads a whole file. One of more than `limit` bytes is `too_large`."""
        content = bytearray()
        async with _open(self._link, self._download(path)) as (response, body):
            async for piece in body:
                content += piece
                check_size(response, len(content), limit, path)
        return bytes(content)

    @asynccontextmanager
    async def open_file(self, path: StrPath) -> AsyncIterator[AsyncIterator[bytes]]:
        """Gives a file in pieces. A guest can make one of any length, so count them as you store them."""
        async with _open(self._link, self._download(path)) as (_, body):
            yield body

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
        async with _stream(self._link, self._stream(self._job(command, code, language, options))) as stream:
            yield stream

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
        with self._link.translate_errors(OSError):
            socket = await self._link.websocket(websockets, AsyncConnection, f"{self._route}/attach")
        process = AsyncProcess(self._link, socket)
        try:
            await process._send_message(start)
            await process._receive()
            process._events.raise_if_failed()
            yield process
        finally:
            process._events.abort(_events.BLOCK_ENDED)
            # Skip the closing handshake, which a cancelled task could not wait for.
            socket.transport.abort()

    def interpreter(self) -> AsyncInterpreter:
        """The sandbox's one Python interpreter, which starts with its first cell."""
        return AsyncInterpreter(self)

    def snapshot(self) -> AwaitableContext[AsyncSnapshot]:
        """Saves the files in `/workspace`."""

        async def save() -> AsyncSnapshot:
            creation = Creation(self._link, self._save(), delete_snapshot)
            return AsyncSnapshot(self._link, await run_operation(creation))

        return AwaitableContext(save)

    async def close(self) -> None:
        """Stops it, with all that runs in it."""
        await _run_deletion(self._link, self._delete())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class AsyncClient(ClientCalls):
    """As `Client`, for one event loop. Cancelling a call kills its job.

    If a local engine cannot start, that is raised by `async with` or by the first call.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        key: str | None = None,
        policy: StrPath | None = None,
        limits: Limits | None = None,
        **local: Unpack[LocalOptions],
    ) -> None:
        self._link = Link((httpx2.AsyncClient, httpx2.AsyncHTTPTransport), url, key, policy, limits, local)
        self._defaults = self._link.defaults

    run = _method(ClientCalls._run)
    exec = _method(ClientCalls._exec)

    @asynccontextmanager
    async def stream(
        self,
        command: Command | None = None,
        *,
        code: Code | None = None,
        language: str = "python",
        **options: Unpack[JobOptions],
    ) -> AsyncIterator[AsyncStream]:
        """As `AsyncSandbox.stream`, in a sandbox of its own."""
        async with _stream(self._link, self._stream(self._job(command, code, language, options))) as stream:
            yield stream

    def sandbox(
        self, *, snapshot: AsyncSnapshot | str | None = None, **options: Unpack[SandboxOptions]
    ) -> AwaitableContext[AsyncSandbox]:
        """Makes a sandbox, empty or from a snapshot. Its `packages` are Python's, or those of `language`."""

        async def create() -> AsyncSandbox:
            creation = Creation(self._link, self._create(snapshot, options), delete_sandbox)
            return AsyncSandbox(self._link, await run_operation(creation))

        return AwaitableContext(create)

    async def sandboxes(self) -> list[AsyncSandbox]:
        """Your live sandboxes, oldest first."""
        return [AsyncSandbox(self._link, id) for id in await _send(self._link, self._sandboxes())]

    async def snapshots(self) -> list[AsyncSnapshot]:
        """Your snapshots, oldest first."""
        return [AsyncSnapshot(self._link, data) for data in await _send(self._link, self._snapshots())]

    async def close(self) -> None:
        """Closes the connections, and stops a local engine with all of its sandboxes."""
        pool = self._link.release()
        with anyio.CancelScope(shield=True):
            try:
                await run_operation(Shutdown(self._link))
            finally:
                if pool:
                    await pool.aclose()

    async def __aenter__(self) -> Self:
        try:
            await _http(self._link)
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
