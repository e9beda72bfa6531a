"""A sandbox's shell and its interpreters."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

import httpx2

from .. import _events
from .._calls import SandboxCalls
from .._link import Link
from .._session_calls import InterpreterCalls, ShellCalls
from .streams import AsyncCellStream, open_events
from .transport import method, run_deletion


class AsyncInterpreter(InterpreterCalls):
    """As `Interpreter`."""

    def __init__(self, link: Link[httpx2.AsyncClient], sandbox: SandboxCalls, name: str | None) -> None:
        super().__init__(sandbox, name)
        self._link = link

    run = method(InterpreterCalls._run)
    reset = method(InterpreterCalls._reset)

    @asynccontextmanager
    async def stream(
        self, code: str, *, timeout: float | str | None = None
    ) -> AsyncIterator[AsyncCellStream]:
        """Starts a cell, and gives its output and displays as they come. Leaving the block interrupts it."""
        async with open_events(self._link, self._stream(code, timeout), _events.of_cell()) as source:
            yield AsyncCellStream(*source)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await run_deletion(self._link, self._reset())


class AsyncShell(ShellCalls):
    """As `Shell`."""

    def __init__(self, link: Link[httpx2.AsyncClient], sandbox: SandboxCalls) -> None:
        super().__init__(sandbox)
        self._link = link

    run = method(ShellCalls._run)
    reset = method(ShellCalls._reset)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await run_deletion(self._link, self._reset())
