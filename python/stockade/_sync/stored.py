"""Stored jobs."""

from typing import Any

import httpx2

from .._link import Link
from .._stored_calls import Outcome, StoredJobCalls
from .transport import method, send


class StoredJob(StoredJobCalls[Outcome]):
    """A run or a judge that waits its turn in the service, and needs no connection."""

    def __init__(self, link: Link[httpx2.Client], described: Any) -> None:
        super().__init__(described)
        self._link = link

    refresh = method(StoredJobCalls._refresh)
    cancel = method(StoredJobCalls._cancel)
    delete = method(StoredJobCalls._delete)

    def wait(self, timeout: float | None = None) -> Outcome:
        """Waits for its result. After `timeout` seconds it raises `TimeoutError`, and the job goes on.

        A job that failed raises its error, and one that was cancelled raises `JobCancelledError`.
        """
        for call in self._waits(timeout):
            if outcome := send(self._link, call):
                return outcome
        raise TimeoutError(f"job {self.id} is still {self.state} after {timeout} seconds")
