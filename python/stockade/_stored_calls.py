"""The calls of stored jobs, with no I/O."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from . import _results
from ._calls import Call, Pages, as_segment, encode, ignore_body, long_polls, without_none
from ._errors import JobCancelledError, from_envelope, invalid_argument
from ._judge_calls import Case, JudgeCalls, JudgeOptions
from ._options import Code, JobOptions, as_int, as_str
from ._results import Judgement, Result

Outcome = TypeVar("Outcome", bound=Result | Judgement, covariant=True)  # noqa: PLC0105
JobState: TypeAlias = Literal["queued", "running", "finished", "failed", "cancelled"]

_MAX_KEY = 255
_MAX_ATTEMPTS = 32
_MAX_LISTED = (1 << 53) - 1


class SubmitOptions(JobOptions, JudgeOptions, total=False):
    pass


def submit_job(
    client: JudgeCalls,
    code: Code,
    language: str,
    cases: Iterable[Case] | None,
    idempotency_key: str | None,
    attempts: int | None,
    options: Any,
) -> Call[Any]:
    headers = {} if idempotency_key is None else {"Idempotency-Key": _as_key(idempotency_key)}
    more = b"" if attempts is None else b',"attempts":%d' % as_int("attempts", attempts, 1, _MAX_ATTEMPTS)
    if cases is None:
        body = b'{"run":%b%b}' % (encode(client._job(None, code, language, options)), more)
    else:
        body = b'{"judge":%b%b}' % (encode(client._judge_request(code, language, cases, options)), more)
    return Call("POST", "/v1/jobs", _described, body, headers=headers)


def find_job(id: str) -> Call[Any]:
    return Call("GET", _route(id), _described)


def list_jobs(state: JobState | None, limit: int | None) -> Pages[Any]:
    most = None if limit is None else as_int("limit", limit, 1, _MAX_LISTED)
    return Pages("/v1/jobs", "jobs", _described, without_none(state=state), most)


def _as_key(value: object) -> str:
    key = as_str("idempotency_key", value)
    # HTTP drops the spaces around a header's value, which would make two keys one.
    if not (0 < len(key) <= _MAX_KEY and key.isascii() and key.isprintable() and key == key.strip()):
        why = f"give 1 to {_MAX_KEY} printable characters of ASCII, with no space at either end"
        raise invalid_argument("idempotency_key", why)
    return key


def _route(id: str) -> str:
    return f"/v1/jobs/{as_segment(id, 'job')}"


def _described(data: Any) -> dict[str, Any]:
    times = {name: _results.time_or_none(data[name]) for name in ("created", "ended", "expires")}
    return {name: data[name] for name in ("id", "kind", "state", "attempts")} | times


class StoredJobCalls(Generic[Outcome]):
    id: str
    kind: str
    """`run`, `judge`, or `judge0` for one that came through Judge0's routes."""
    state: JobState
    """As of the last call on this object, like the attributes below."""
    attempts: int
    """How often it was started. A restart of the service makes it run again."""
    created: datetime
    ended: datetime | None
    expires: datetime | None
    """When it will be removed, with its result."""

    def __init__(self, described: Any) -> None:
        vars(self).update(described)
        self._route = _route(self.id)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}, {self.state}>"

    def _update(self, data: Any) -> None:
        vars(self).update(_described(data))

    def _outcome_if_ended(self, data: Any) -> Any:
        self._update(data)
        if self.state == "failed":
            raise from_envelope(data)
        if self.state == "cancelled":
            raise JobCancelledError(f"job {self.id} was cancelled, and has no result")
        if self.state == "finished":
            return (_results.result if self.kind == "run" else _results.judgement)(data["result"])
        return None

    def _waits(self, timeout: float | None) -> Iterator[Call[Outcome | None]]:
        return (Call("GET", self._route, self._outcome_if_ended, query=wait) for wait in long_polls(timeout))

    def _refresh(self) -> Call[None]:
        """Brings `state` and the other attributes up to date."""
        return Call("GET", self._route, self._update)

    def _cancel(self) -> Call[None]:
        """Takes it out of the queue, or kills it. One that has ended already keeps its result."""
        return Call("DELETE", self._route, self._update)

    def _delete(self) -> Call[None]:
        """Cancels it and removes it, with its result. That frees its idempotency key."""
        return Call("DELETE", self._route, ignore_body, query={"purge": "true"})
