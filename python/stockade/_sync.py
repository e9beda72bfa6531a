"""The blocking client. `_async` has the same names, and `_calls` what they share."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, closing, contextmanager, suppress
from socket import SHUT_RDWR
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, Unpack

import httpx2
from websockets.exceptions import ConnectionClosed
from websockets.sync import client as websockets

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
from ._errors import from_response
from ._lifecycle import CANCEL_GRACE, Creation, Deletion, Operation, Shutdown
from ._link import Link
from ._options import Code, Command, JobOptions, Limits, LocalOptions, SandboxOptions, StrPath
from ._results import Chunk, Result
from ._sockets import trace
from ._websocket import Connection

P = ParamSpec("P")
T = TypeVar("T")


class _HasLink(Protocol):
    _link: Link[httpx2.Client]


def _send(link: Link[httpx2.Client], call: Call[T]) -> T:
    with link.translate_errors():
        return call.read(link.http.request(**call.request(trace), content=call.body))


def _run_operation(operation: Operation[T]) -> T:
    try:
        operation.start()
        return operation.outcome.result()
    except BaseException:
        # Also a KeyboardInterrupt, or whatever a signal's handler raises.
        operation.abandon()
        wait([operation.finished], CANCEL_GRACE)
        raise


def _run_deletion(link: Link[httpx2.Client], call: Call[None]) -> None:
    _run_operation(Deletion(link, call))


@contextmanager
def _open(link: Link[httpx2.Client], call: Call[None]) -> Iterator[httpx2.Response]:
    with link.translate_errors():
        response = link.http.send(
            link.http.build_request(**call.request(trace), content=call.body), stream=True
        )
    with closing(response):
        if not response.is_success:
            raise from_response(response.status_code, b"".join(_body(link, response)))
        yield response


def _body(link: Link[httpx2.Client], response: httpx2.Response) -> Iterator[bytes]:
    with link.translate_errors(httpx2.StreamError):
        yield from response.iter_bytes()


def _method(build: Callable[Concatenate[Any, P], Call[T]]) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(build, assigned=["__doc__"])
    def method(self: _HasLink, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _send(self._link, build(self, *args, **kwargs))

    return method


class Stream:
    """A running job. Iterate over it for its output as that comes."""

    def __init__(self, events: _events.EventParser, receive_more: Callable[[], None]) -> None:
        self._events, self._receive_more = events, receive_more

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        while self._events.needs_data:
            self._receive_more()
        if chunk := self._events.next():
            return chunk
        raise StopIteration

    def wait(self) -> Result:
        """Skips the output that is left, and returns the result, which holds it too."""
        for _ in self:
            pass
        assert self._events.result
        return self._events.result


class Process(Stream):
    """A running job that takes input and signals. After its end, they do nothing."""

    def __init__(self, link: Link[httpx2.Client], socket: websockets.ClientConnection) -> None:
        super().__init__(_events.EventParser(), self._receive)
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
def _stream(link: Link[httpx2.Client], call: Call[None]) -> Iterator[Stream]:
    with _open(link, call) as response:
        events, body = _events.EventParser(), _body(link, response)
        try:
            yield Stream(events, lambda: events.feed_stream(next(body, b"")))
        finally:
            events.abort(_events.BLOCK_ENDED)


class Interpreter(InterpreterCalls):
    """A sandbox's Python, whose variables last between cells. Leaving its block forgets them."""

    def __init__(self, sandbox: "Sandbox") -> None:
        super().__init__(sandbox)
        self._link = sandbox._link

    run = _method(InterpreterCalls._run)
    reset = _method(InterpreterCalls._reset)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _run_deletion(self._link, self._reset())


class Snapshot(SnapshotCalls):
    """A saved workspace. Used as a context manager, it is deleted at the end of the block."""

    def __init__(self, link: Link[httpx2.Client], data: Any) -> None:
        super().__init__(data)
        self._link = link

    delete = _method(SnapshotCalls._delete)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _run_deletion(self._link, self._delete())


class Sandbox(SandboxCalls):
    """A sandbox that keeps its files between commands. A path is relative to `/workspace`, or absolute."""

    def __init__(self, link: Link[httpx2.Client], id: str) -> None:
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

    def read_file(self, path: StrPath, *, limit: int | None = MAX_READ) -> bytes:
        """Reads a whole file. One of more than `limit` bytes is `too_large`."""
        content = bytearray()
        with _open(self._link, self._download(path)) as response:
            for piece in _body(self._link, response):
                content += piece
                check_size(response, len(content), limit, path)
        return bytes(content)

    @contextmanager
    def open_file(self, path: StrPath) -> Iterator[Iterator[bytes]]:
        """Gives a file in pieces. A guest can make one of any length, so count them as you store them."""
        with _open(self._link, self._download(path)) as response:
            yield _body(self._link, response)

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
        with _stream(self._link, self._stream(self._job(command, code, language, options))) as stream:
            yield stream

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
        with ExitStack() as stack:
            with self._link.translate_errors(OSError):
                socket = stack.enter_context(
                    self._link.websocket(websockets, Connection, f"{self._route}/attach")
                )
            process = Process(self._link, socket)
            try:
                process._send_message(start)
                process._receive()
                process._events.raise_if_failed()
                yield process
            finally:
                process._events.abort(_events.BLOCK_ENDED)
                # Skip the closing handshake, whose reply would queue behind unread output.
                with suppress(OSError):
                    socket.socket.shutdown(SHUT_RDWR)
                socket.close_timeout = 0

    def interpreter(self) -> Interpreter:
        """The sandbox's one Python interpreter, which starts with its first cell."""
        return Interpreter(self)

    def snapshot(self) -> Snapshot:
        """Saves the files in `/workspace`."""
        return Snapshot(self._link, _run_operation(Creation(self._link, self._save(), delete_snapshot)))

    def close(self) -> None:
        """Stops it, with all that runs in it."""
        _run_deletion(self._link, self._delete())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Client(ClientCalls):
    """With no `url`, starts a private engine on this host. Threads can share a client.

    Args:
        url: A service, as `http://HOST:PORT`, `https://HOST` or `unix:PATH`.
        key: The service's key, by default `STOCKADE_API_KEY`.
        policy: Locally a built-in name or a file. On a service, the name of one of your policies.
        limits: Locally they replace the policy's. On a service they can only narrow them.
        local: For a local engine: `read` and `write` (host paths, as `PATH` or `PATH:AT`), `allow_hosts`,
            `venv` (the guest's Python, by default this one), `state_dir`, `without` and `cgroup_parent`.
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
        self._link = Link((httpx2.Client, httpx2.HTTPTransport), url, key, policy, limits, local)
        self._defaults = self._link.defaults
        try:
            self._link.wait_until_ready()
        except BaseException:
            self.close()
            raise

    run = _method(ClientCalls._run)
    exec = _method(ClientCalls._exec)

    @contextmanager
    def stream(
        self,
        command: Command | None = None,
        *,
        code: Code | None = None,
        language: str = "python",
        **options: Unpack[JobOptions],
    ) -> Iterator[Stream]:
        """As `Sandbox.stream`, in a sandbox of its own."""
        with _stream(self._link, self._stream(self._job(command, code, language, options))) as stream:
            yield stream

    def sandbox(
        self, *, snapshot: Snapshot | str | None = None, **options: Unpack[SandboxOptions]
    ) -> Sandbox:
        """Makes a sandbox, empty or from a snapshot. Its `packages` are Python's, or those of `language`."""
        creation = Creation(self._link, self._create(snapshot, options), delete_sandbox)
        return Sandbox(self._link, _run_operation(creation))

    def sandboxes(self) -> list[Sandbox]:
        """Your live sandboxes, oldest first."""
        return [Sandbox(self._link, id) for id in _send(self._link, self._sandboxes())]

    def snapshots(self) -> list[Snapshot]:
        """Your snapshots, oldest first."""
        return [Snapshot(self._link, data) for data in _send(self._link, self._snapshots())]

    def close(self) -> None:
        """Closes the connections, and stops a local engine with all of its sandboxes."""
        pool = self._link.release()
        try:
            _run_operation(Shutdown(self._link))
        finally:
            if pool:
                pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
