"""The one exception, and how other failures become it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx2
from websockets.exceptions import WebSocketException


class StockadeError(Exception):
    """Stockade or the request failed. Whatever a guest does is a result, never this."""

    code: str
    """Such as `not_found` or `layer_unavailable`. Match on this, not on the message."""
    field: str | None
    """The part of the request that is at fault, such as `limits.memory`, if one is."""

    def __init__(self, code: str, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.code, self.field = code, field

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, str(self), self.field)


def invalid(field: str, why: str) -> StockadeError:
    return StockadeError("invalid_request", f"{field}: {why}", field)


def reported(envelope: Any) -> StockadeError:
    error = envelope["error"]
    return StockadeError(error["code"], error["message"], error.get("field"))


def refusal(status: int, body: bytes) -> StockadeError:
    try:
        return reported(json.loads(body))
    except (ValueError, LookupError, TypeError):
        if status in (413, 414, 431):
            return StockadeError("too_large", f"the request or its path is too large (HTTP {status})")
        return foreign(f"HTTP {status}, {body[:200]!r}")


def foreign(answer: str) -> StockadeError:
    return StockadeError("unavailable", f"the answer is not Stockade's ({answer}). Check the URL")


@contextmanager
def reaching(place: str, *others: type[Exception]) -> Iterator[None]:
    """Turns the failures of a connection, and `others`, into `StockadeError`."""
    broken: tuple[type[Exception], ...] = (httpx2.RequestError, WebSocketException, *others)
    try:
        yield
    except httpx2.InvalidURL as error:
        raise StockadeError("too_large", f"path: it is too long ({error})", "path") from None
    except broken as error:
        why = str(error) or type(error).__name__
        raise StockadeError("unavailable", f"cannot talk to {place}: {why}") from error
