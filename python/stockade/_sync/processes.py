"""Background processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import httpx2

from .. import _events
from .._calls import SandboxCalls
from .._link import Link
from .._process_calls import ProcessCalls
from .._results import Result
from .streams import Process, Stream, attach, open_events
from .transport import method, run_deletion, send


class BackgroundProcess(ProcessCalls):
    """A job that belongs to its sandbox, and never waits for a reader. Leaving its block stops it."""

    def __init__(self, link: Link[httpx2.Client], sandbox: SandboxCalls, data: Any) -> None:
        super().__init__(sandbox, data)
        self._link = link

    is_running = method(ProcessCalls._is_running)
    read = method(ProcessCalls._read)
    close_stdin = method(ProcessCalls._close_stdin)
    signal = method(ProcessCalls._signal)
    stop = method(ProcessCalls._stop)

    def write(self, data: str | bytes) -> None:
        """Sends input. As with a pipe, this waits while the process is not reading, and fails after its end."""
        for piece in _events.inputs(data):
            send(self._link, self._write(piece))

    def wait(self, timeout: float | None = None) -> Result:
        """Waits for its end. After `timeout` seconds it raises `TimeoutError`, and the process goes on."""
        for call in self._waits(timeout):
            if result := send(self._link, call):
                return result
        raise TimeoutError(f"process {self.id} is still running after {timeout} seconds")

    @contextmanager
    def follow(self, offset: int = 0) -> Iterator[Stream]:
        """Gives its output from `offset` on, as that comes. The process goes on after the block."""
        with open_events(self._link, self._follow(offset), _events.of_process()) as source:
            yield Stream(*source)

    @contextmanager
    def attach(self, offset: int = 0) -> Iterator[Process]:
        """As `follow`, with input, signals and the size of its terminal on the same connection."""
        join = self._join(offset)
        with attach(self._link, self._sandbox_route, join, _events.of_process(), goes_on=True) as process:
            yield process

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        run_deletion(self._link, self._delete())
