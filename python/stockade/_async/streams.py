"""Output as it comes, over server-sent events or a WebSocket."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, Generic, Self

import httpx2
from websockets.asyncio import client as websockets
from websockets.exceptions import ConnectionClosed

from .. import _events
from .._calls import Call
from .._events import EventParser, Item, Outcome
from .._link import Link
from .._results import CaseResult, Cell, Chunk, Judgement, Result, Rich
from .._websocket import AsyncConnection
from .transport import open_response


class _AsyncEvents(Generic[Item, Outcome]):
    def __init__(
        self, events: EventParser[Item, Outcome], receive_more: Callable[[], Awaitable[None]]
    ) -> None:
        self._events, self._receive_more = events, receive_more

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        while self._events.needs_data:
            await self._receive_more()
        if chunk := self._events.next():
            return chunk
        raise StopAsyncIteration

    async def wait(self) -> Outcome:
        """Skips the output that is left, and returns the result, which holds it too."""
        async for _ in self:
            pass
        assert self._events.result
        return self._events.result


class AsyncStream(_AsyncEvents[Chunk, Result]):
    """As `Stream`, with `async for`."""


class AsyncCellStream(_AsyncEvents[Chunk | Rich, Cell]):
    """As `CellStream`, with `async for`."""


class AsyncJudgeStream(_AsyncEvents[CaseResult, Judgement]):
    """As `JudgeStream`, with `async for`."""


class AsyncProcess(AsyncStream):
    """As `Process`."""

    def __init__(
        self,
        link: Link[httpx2.AsyncClient],
        socket: websockets.ClientConnection,
        events: EventParser[Chunk, Result],
    ) -> None:
        super().__init__(events, self._receive)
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
async def open_events(
    link: Link[httpx2.AsyncClient], call: Call[Any], events: EventParser[Item, Outcome]
) -> AsyncIterator[tuple[EventParser[Item, Outcome], Callable[[], Awaitable[None]]]]:
    """Gives the arguments for a stream of server-sent events."""

    async def receive_more() -> None:
        events.feed_stream(await anext(body, b""))

    async with open_response(link, call) as (_, body):
        try:
            yield events, receive_more
        finally:
            events.end_block()


@asynccontextmanager
async def attach(
    link: Link[httpx2.AsyncClient],
    route: str,
    first: str,
    events: EventParser[Chunk, Result],
    *,
    goes_on: bool,
) -> AsyncIterator[AsyncProcess]:
    """`goes_on` says that the process outlasts the block, and so has to get the last of its input."""
    with link.translate_errors(OSError):
        socket = await link.websocket(websockets, AsyncConnection, f"{route}/attach")
    process = AsyncProcess(link, socket, events)
    try:
        await process._send_message(first)
        await process._receive()
        events.raise_if_failed()
        yield process
        if goes_on:
            await socket.close()
    finally:
        events.end_block()
        # Skip the closing handshake, which a cancelled task could not wait for.
        socket.transport.abort()
