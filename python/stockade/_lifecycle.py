"""Requests that create or delete a sandbox, a snapshot or a background process, which must not be interrupted.

A client that disconnects during one cannot know whether it took effect. So they run on background threads,
which neither a cancellation nor a KeyboardInterrupt reaches. If the caller has gone by the time something
is created, it is deleted again.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, Generic, TypeVar

from ._calls import Call
from ._errors import NotFoundError, UnavailableError
from ._link import Link
from ._sockets import trace

T = TypeVar("T")

CANCEL_GRACE = 2
"""How long a cancelled or interrupted call waits for its request, which then goes on without it."""
DELETE_TIMEOUT = 30
_ABANDON_TIMEOUT = 10

# The unfinished operations that closing a client, or exiting, waits for: each with its client and deadline.
_pending: dict[Future[None], tuple[Link[Any], float]] = {}


class Operation(Generic[T]):
    """Call `start` inside a `try` whose handler calls `abandon`, so that no interrupt falls between them."""

    def __init__(self, link: Link[Any]) -> None:
        self._link = link
        self.outcome: Future[T] = Future()
        self.finished: Future[None] = Future()
        """After `abandon`, it is done when nothing more will be sent."""

    def start(self) -> None:
        raise NotImplementedError

    def abandon(self) -> None:
        raise NotImplementedError

    def _send(self, call: Call[Any]) -> Any:
        with self._link.translate_errors(), self._link.blocking_http() as http:
            return call.read(http.request(**call.request(trace), content=call.body))

    def _track(self, timeout: float) -> None:
        if self._link.is_persistent:
            _pending[self.finished] = self._link, time.monotonic() + timeout
            self.finished.add_done_callback(lambda finished: _pending.pop(finished, None))


class Creation(Operation[T]):
    def __init__(self, link: Link[Any], call: Call[T], undo: Callable[[T], Call[None]]) -> None:
        super().__init__(link)
        self._call, self._undo = call, undo

    def start(self) -> None:
        self._link.thread_pool("create").submit(self._run)

    def abandon(self) -> None:
        self._track(_ABANDON_TIMEOUT)
        # One that is still in the queue is never sent.
        self.outcome.cancel()
        self.outcome.add_done_callback(self._undo_if_created)

    def _run(self) -> None:
        if self.outcome.set_running_or_notify_cancel():
            try:
                self._link.wait_until_ready()
                self.outcome.set_result(self._send(self._call))
            except Exception as error:  # noqa: BLE001
                self.outcome.set_exception(error)

    def _undo_if_created(self, outcome: Future[T]) -> None:
        if outcome.cancelled() or outcome.exception():
            self.finished.set_result(None)
            return
        deletion = Deletion(self._link, self._undo(outcome.result()))
        deletion.finished.add_done_callback(lambda _: self.finished.set_result(None))
        deletion.start()


class Deletion(Operation[None]):
    """Works on a closed client too, because a task or thread may clean up after its client has closed."""

    def __init__(self, link: Link[Any], call: Call[None]) -> None:
        super().__init__(link)
        self._call = call
        self._run_once = threading.Lock()
        self._is_queued = False

    def start(self) -> None:
        self._track(DELETE_TIMEOUT)
        self._link.thread_pool("delete").submit(self._run)
        self._is_queued = True

    def abandon(self) -> None:
        if not self._is_queued:
            self.start()

    def _run(self) -> None:
        # An interrupted `start` may have queued it twice.
        if not self._run_once.acquire(blocking=False):
            return
        try:
            self.outcome.set_result(self._send(self._call))
        except Exception as error:  # noqa: BLE001
            # It is gone already, or its service cannot be reached to delete it.
            if isinstance(error, NotFoundError | UnavailableError):
                self.outcome.set_result(None)
            else:
                self.outcome.set_exception(error)
        self.finished.set_result(None)


class Shutdown(Operation[None]):
    """Lets a client's deletions finish, and then stops its engine."""

    def start(self) -> None:
        self._link.thread_pool("shutdown").submit(self._run)

    def abandon(self) -> None:
        """Stops waiting. The shutdown goes on, and an exit still waits for the deletions."""
        self.finished.set_result(None)

    def _run(self) -> None:
        try:
            _wait_for_pending(self._link)
            if self._link.engine:
                self._link.engine.stop()
            self.outcome.set_result(None)
        except Exception as error:  # noqa: BLE001
            self.outcome.set_exception(error)


def _wait_for_pending(only: Link[Any] | None = None) -> None:
    for finished, (link, deadline) in _pending.copy().items():
        if only in (None, link):
            wait([finished], max(0, deadline - time.monotonic()))


atexit.register(_wait_for_pending)
os.register_at_fork(after_in_child=_pending.clear)
