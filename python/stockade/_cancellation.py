"""Waiting in a task that may be cancelled, by asyncio or by a cancel scope, once or many times."""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import anyio

from ._lifecycle import CANCEL_GRACE, Operation

T = TypeVar("T")


async def run_operation(operation: Operation[T]) -> T:
    try:
        operation.start()
        await _wait(operation.outcome)
    except BaseException as error:
        operation.abandon()
        if not isinstance(error, GeneratorExit):
            with anyio.move_on_after(CANCEL_GRACE, shield=True):
                await _wait(operation.finished)
        raise
    return operation.outcome.result()


async def _wait(future: Future[Any]) -> None:
    """Waits without one of anyio's worker threads, which are few and shared with the caller's own code."""
    done = anyio.Event()
    call_soon: Callable[[Callable[[], None]], object]
    try:
        call_soon = asyncio.get_running_loop().call_soon_threadsafe
    except RuntimeError:
        call_soon = sys.modules["trio"].lowlevel.current_trio_token().run_sync_soon

    def wake(_: object) -> None:
        # The loop may have ended.
        with suppress(RuntimeError):
            call_soon(done.set)

    future.add_done_callback(wake)
    await done.wait()
