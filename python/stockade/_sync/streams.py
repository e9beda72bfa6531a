"""Output as it comes, over server-sent events or a WebSocket."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from socket import SHUT_RDWR
from typing import Any, Generic, Self

import httpx2
from websockets.exceptions import ConnectionClosed
from websockets.sync import client as websockets

from .. import _events
from .._calls import Call
from .._events import EventParser, Item, Outcome
from .._link import Link
from .._results import CaseResult, Cell, Chunk, Judgement, Result, Rich
from .._websocket import Connection
from .transport import open_response, read_body


class _Events(Generic[Item, Outcome]):
    def __init__(self, events: EventParser[Item, Outcome], receive_more: Callable[[], None]) -> None:
        self._events, self._receive_more = events, receive_more

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        while self._events.needs_data:
            self._receive_more()
        if chunk := self._events.next():
            return chunk
        raise StopIteration

    def wait(self) -> Outcome:
        """Skips the output that is left, and returns the result, which holds it too."""
        for _ in self:
            pass
        assert self._events.result
        return self._events.result


class Stream(_Events[Chunk, Result]):
    """A running job. Iterate over it for its output as that comes."""


class CellStream(_Events[Chunk | Rich, Cell]):
    """A running cell. Iterate over it for its output and its displays, in their order."""


class JudgeStream(_Events[CaseResult, Judgement]):
    """A running judge. Iterate over it for each case, once that has been judged."""


class Process(Stream):
    """A running job that takes input and signals. After its end, they do nothing."""

    def __init__(
        self,
        link: Link[httpx2.Client],
        socket: websockets.ClientConnection,
        events: EventParser[Chunk, Result],
    ) -> None:
        super().__init__(events, self._receive)
        self._link, self._socket = link, socket

    def write(self, data: str | bytes) -> None:
        """Sends input. As with a pipe, this waits while the job is not reading."""
        for piece in _events.inputs(data):
            self._send_message(piece)

    def close_stdin(self) -> None:
        """Ends the input."""
        self._send_message(_events.message("eof"))

    def resize(self, rows: int, columns: int) -> None:
        """Changes the size of its terminal."""
        self._send_message(_events.message("resize", rows=rows, columns=columns))

    def signal(self, number: int) -> None:
        """Sends a signal, such as `signal.SIGINT`."""
        self._send_message(_events.message("signal", signal=number))

    def cancel(self) -> None:
        """Ends it, with the status `cancelled`."""
        self._send_message(_events.message("cancel"))

    def _send_message(self, message: str | bytes) -> None:
        with suppress(ConnectionClosed):
            self._socket.send(message)

    def _receive(self) -> None:
        with self._link.translate_errors():
            self._events.feed_message(self._socket.recv())


@contextmanager
def open_events(
    link: Link[httpx2.Client], call: Call[Any], events: EventParser[Item, Outcome]
) -> Iterator[tuple[EventParser[Item, Outcome], Callable[[], None]]]:
    """Gives the arguments for a stream of server-sent events."""
    with open_response(link, call) as response:
        body = read_body(link, response)
        try:
            yield events, lambda: events.feed_stream(next(body, b""))
        finally:
            events.end_block()


@contextmanager
def attach(
    link: Link[httpx2.Client], route: str, first: str, events: EventParser[Chunk, Result], *, goes_on: bool
) -> Iterator[Process]:
    """`goes_on` says that the process outlasts the block, and so has to get the last of its input."""
    with ExitStack() as stack:
        with link.translate_errors(OSError):
            socket = stack.enter_context(link.websocket(websockets, Connection, f"{route}/attach"))
        process = Process(link, socket, events)
        try:
            process._send_message(first)
            process._receive()
            events.raise_if_failed()
            yield process
            if goes_on:
                socket.close()
        finally:
            events.end_block()
            # Skip the closing handshake, whose reply would queue behind unread output.
            with suppress(OSError):
                socket.socket.shutdown(SHUT_RDWR)
            socket.close_timeout = 0
