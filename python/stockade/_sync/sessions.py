"""A sandbox's shell and its interpreters."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import httpx2

from .. import _events
from .._calls import SandboxCalls
from .._link import Link
from .._session_calls import InterpreterCalls, ShellCalls
from .streams import CellStream, open_events
from .transport import method, run_deletion


class Interpreter(InterpreterCalls):
    """A sandbox's Python, whose variables last between cells. Leaving its block forgets them."""

    def __init__(self, link: Link[httpx2.Client], sandbox: SandboxCalls, name: str | None) -> None:
        super().__init__(sandbox, name)
        self._link = link

    run = method(InterpreterCalls._run)
    reset = method(InterpreterCalls._reset)

    @contextmanager
    def stream(self, code: str, *, timeout: float | str | None = None) -> Iterator[CellStream]:
        """Starts a cell, and gives its output and displays as they come. Leaving the block interrupts it."""
        with open_events(self._link, self._stream(code, timeout), _events.of_cell()) as source:
            yield CellStream(*source)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        run_deletion(self._link, self._reset())


class Shell(ShellCalls):
    """A sandbox's Bash, whose folder, variables and jobs last between commands. Leaving its block resets it."""

    def __init__(self, link: Link[httpx2.Client], sandbox: SandboxCalls) -> None:
        super().__init__(sandbox)
        self._link = link

    run = method(ShellCalls._run)
    reset = method(ShellCalls._reset)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        run_deletion(self._link, self._reset())
