"""A running job's messages in both directions, with no I/O."""

import base64
import codecs
import json
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from . import _results
from ._calls import CHUNK_SIZE, encode, with_terminal
from ._errors import (
    StockadeError,
    TooLargeError,
    UnavailableError,
    from_envelope,
    invalid_argument,
    with_hint,
)
from ._options import encode_utf8
from ._results import CaseResult, Cell, Chunk, Judgement, Result, Rich

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

_MAX_MESSAGE = 1 << 20


class EventParser(Generic[Item, Outcome]):
    """Parses server-sent events or WebSocket messages into chunks of output, and then the result."""

    def __init__(self, parse_result: Callable[[Any], Outcome], is_base64: bool, after_block: str) -> None:
        self._parse_result, self._is_base64, self._after_block = parse_result, is_base64, after_block
        self.result: Outcome | None = None
        self._failure: StockadeError | None = None
        self._pending: deque[Any] = deque()
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {"stdout": decoder("replace"), "stderr": decoder("replace")}
        self._line, self._name = bytearray(), ""
        self._skipped = 0

    @property
    def needs_data(self) -> bool:
        return not (self._pending or self.result or self._failure)

    def next(self) -> Item | None:
        """`None` after the last."""
        item: Item | StockadeError | None = self._pending.popleft() if self._pending else self._failure
        if isinstance(item, StockadeError):
            raise item
        return item

    def feed_stream(self, data: bytes) -> None:
        """Takes a piece of a server-sent event stream, or nothing at its end."""
        if not data:
            self.abort("the connection ended before the result")
        *ends, rest = data.split(b"\n")
        for end in ends:
            kind, _, value = bytes(self._line + end).partition(b":")
            self._line.clear()
            if kind == b"event":
                self._name = value.strip().decode()
            elif kind == b"data":
                self._handle_event(self._name, json.loads(value))
        self._line += rest

    def feed_message(self, message: str | bytes) -> None:
        data = json.loads(message)
        self._handle_event(data["type"], data)

    def raise_if_failed(self) -> None:
        if self._failure:
            raise self._failure

    def end_block(self) -> None:
        self.abort(self._after_block)

    def abort(self, why: str) -> None:
        if not (self.result or self._failure):
            self._failure = UnavailableError(why)

    def _handle_event(self, name: Any, data: Any) -> None:
        if name in self._decoders:
            piece = base64.b64decode(data["data"]) if self._is_base64 else data["data"].encode()
            text, offset = self._decoders[name].decode(piece), data.get("next_offset")
            self._pending.append(
                Chunk(stream=name, data=piece, text=text, next_offset=offset, skipped=self._skipped)
            )
            self._skipped = 0
        elif name == "skipped":
            self._skipped += data["bytes"]
            for decoder in self._decoders.values():
                decoder.reset()
        elif name == "display":
            self._pending.append(_results.rich(data))
        elif name == "case":
            self._pending.append(_results.case_result(data))
        elif name == "result":
            self.result = self._parse_result(data)
        elif name == "error":
            self._failure = from_envelope(data)
        elif name == "rejected":
            self._pending.append(from_envelope(data))


def of_job() -> EventParser[Chunk, Result]:
    return EventParser(
        _results.result, True, "the job was killed when its block ended. Wait for it inside the block"
    )


def of_process() -> EventParser[Chunk, Result]:
    return EventParser(_results.result, True, "its block has ended, and the process goes on. Follow it again")


def of_cell() -> EventParser[Chunk | Rich, Cell]:
    return EventParser(
        _results.cell, False, "the cell was interrupted when its block ended. Wait for it inside the block"
    )


def of_judge() -> EventParser[CaseResult, Judgement]:
    return EventParser(
        _results.judgement, True, "the judge was killed when its block ended. Wait for it inside the block"
    )


def message(type: str, **fields: Any) -> str:
    return encode({"type": type, **fields}).decode()


def start(job: Any, terminal: tuple[int, int] | None) -> str:
    first = message("start", **with_terminal(job, terminal))
    # The service would disconnect in the middle of a longer message, and its error would be lost.
    if len(first.encode()) > _MAX_MESSAGE:
        hint = "Send its input with write, and its code with write_file"
        raise with_hint(
            TooLargeError, "a spawned job has at most 1 MiB", hint, "stdin" if "stdin" in job else None
        )
    return first


def inputs(data: str | bytes) -> Iterator[bytes]:
    """Splits input into chunks that each fit one WebSocket message."""
    if isinstance(data, str):
        data = encode_utf8("data", data)
    if not isinstance(data, bytes | bytearray):
        raise invalid_argument("data", f"give a string or bytes, not {type(data).__name__}")
    return (data[start : start + CHUNK_SIZE] for start in range(0, len(data), CHUNK_SIZE))
