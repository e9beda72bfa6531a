"""The calls of background processes, with no I/O."""

import base64
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from . import _events, _results
from ._calls import (
    EVENT_STREAM,
    Call,
    SandboxCalls,
    as_segment,
    encode,
    ignore_body,
    long_polls,
    with_terminal,
)
from ._errors import from_envelope, invalid_argument
from ._options import as_int, as_seconds
from ._results import Output, Result

_MAX_WAIT = 600
_MAX_OFFSET = (1 << 53) - 1
_BASE64 = {"encoding": "base64"}


def start_process(sandbox: SandboxCalls, job: Any, terminal: tuple[int, int] | None) -> Call[Any]:
    # Whoever reads the output chooses its encoding.
    body = {name: value for name, value in with_terminal(job, terminal).items() if name != "encoding"}
    return Call("POST", f"{sandbox._route}/processes", _described, encode(body))


def list_processes(sandbox: SandboxCalls) -> Call[list[Any]]:
    return Call("GET", f"{sandbox._route}/processes", lambda data: list(map(_described, data["processes"])))


def find_process(sandbox: SandboxCalls, id: str) -> Call[Any]:
    return Call("GET", _route(sandbox, id), _described)


def _route(sandbox: SandboxCalls, id: str) -> str:
    return f"{sandbox._route}/processes/{as_segment(id, 'process')}"


def _described(data: Any) -> Any:
    return data["id"], data["command"], datetime.fromisoformat(data["started"])


def _result(data: Any) -> Result:
    if "error" in data:
        raise from_envelope(data)
    return _results.result(data["result"])


def _result_if_ended(data: Any) -> Result | None:
    return None if data["state"] == "running" else _result(data)


class ProcessCalls:
    id: str
    """Its name within its sandbox. It is not a pid."""
    command: str
    """The start of its command line, for display."""
    started: datetime

    def __init__(self, sandbox: SandboxCalls, data: Any) -> None:
        self.id, self.command, self.started = data
        self._sandbox_route, self._route = sandbox._route, _route(sandbox, self.id)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}, {self.command!r}>"

    def _is_running(self) -> Call[bool]:
        """Asks whether it is running now."""
        return Call("GET", self._route, lambda data: data["state"] == "running")

    def _read(self, offset: int = 0, *, wait: float = 0) -> Call[Output]:
        """Its output from `offset` on. If there is none, waits up to `wait` seconds for some, or for its end."""
        seconds = as_seconds("wait", wait)
        if seconds > _MAX_WAIT:
            raise invalid_argument("wait", f"give at most {_MAX_WAIT} seconds, or use follow")
        query = self._from(offset) | {"wait": f"{seconds:.3f}"}
        return Call("GET", f"{self._route}/output", _results.output, query=query)

    def _follow(self, offset: int) -> Call[None]:
        return Call(
            "GET", f"{self._route}/output", ignore_body, query=self._from(offset), accept=EVENT_STREAM
        )

    def _from(self, offset: int) -> dict[str, str]:
        return _BASE64 | {"offset": str(as_int("offset", offset, 0, _MAX_OFFSET))}

    def _join(self, offset: int) -> str:
        return _events.message(
            "join", process=self.id, offset=as_int("offset", offset, 0, _MAX_OFFSET), **_BASE64
        )

    def _write(self, piece: bytes) -> Call[None]:
        body = _BASE64 | {"data": base64.b64encode(piece).decode()}
        return Call("POST", f"{self._route}/stdin", ignore_body, encode(body))

    def _close_stdin(self) -> Call[None]:
        """Ends the input."""
        return Call("POST", f"{self._route}/stdin", ignore_body, encode({"eof": True}))

    def _signal(self, number: int) -> Call[None]:
        """Sends a signal, such as `signal.SIGINT`, to its process group."""
        return Call("POST", f"{self._route}/signal", ignore_body, encode({"signal": number}))

    def _waits(self, timeout: float | None) -> Iterator[Call[Result | None]]:
        return (
            Call("GET", self._route, _result_if_ended, query=_BASE64 | wait) for wait in long_polls(timeout)
        )

    def _stop(self) -> Call[Result]:
        """Sends SIGTERM, and SIGKILL two seconds later. Returns its result, and its output can still be read."""
        return Call("DELETE", self._route, _result, query=_BASE64)

    def _delete(self) -> Call[None]:
        return Call("DELETE", self._route, ignore_body)
