"""The exceptions, and how other failures become them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx2
from websockets.exceptions import WebSocketException


class StockadeError(Exception):
    """Stockade or the request failed. Whatever a guest does is a result, never this.

    Each code has a subclass. A code that this version does not know is raised as this class.
    """

    code: str
    """Such as `not_found` or `layer_unavailable`. Match on this or on the class, not on the message."""
    field: str | None
    """The part of the request that is at fault, such as `limits.memory`, if one is."""
    hint: str | None
    """What to do about it, if that is known. The message ends with it too."""
    request_id: str | None
    """The request's id in the service's log, if the service sent one."""
    last_snapshot: str | None = None
    """If a cluster has lost the sandbox with its node: the id of its newest snapshot, if it has any."""

    def __init__(
        self,
        code: str,
        message: str,
        field: str | None = None,
        *,
        hint: str | None = None,
        request_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.code, self.field, self.hint, self.request_id = code, field, hint, request_id

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would call __init__ with `args`, which holds only the message.
        return _unpickle, (type(self), *self.args), vars(self)


def _unpickle(kind: type[StockadeError], *args: object) -> StockadeError:
    return kind.__new__(kind, *args)


class _KnownError(StockadeError):
    """An error whose class fixes its code."""

    def __init__(
        self,
        message: str,
        field: str | None = None,
        *,
        hint: str | None = None,
        request_id: str | None = None,
    ) -> None:
        super().__init__(self.code, message, field, hint=hint, request_id=request_id)


class InvalidRequestError(_KnownError):
    """An argument, a path or a limit in the request is wrong."""

    code = "invalid_request"


class InvalidPolicyError(_KnownError):
    """A policy or a language definition is wrong."""

    code = "invalid_policy"


class LayerUnavailableError(_KnownError):
    """The host cannot apply a layer, so nothing ran."""

    code = "layer_unavailable"


class LanguageUnavailableError(_KnownError):
    """The language is unknown, or its toolchain is not installed."""

    code = "language_unavailable"


class ProgramNotFoundError(_KnownError):
    """The sandbox has no such program."""

    code = "program_not_found"


class NotExecutableError(_KnownError):
    """The program exists but cannot be run."""

    code = "not_executable"


class NotFoundError(_KnownError):
    """A file, a snapshot or the sandbox itself does not exist."""

    code = "not_found"


class PermissionDeniedError(_KnownError):
    """The guest, or the caller, may not do this."""

    code = "permission_denied"


class TooLargeError(_KnownError):
    """An input or a file is over its size limit."""

    code = "too_large"


class OverQuotaError(_KnownError):
    """The sandbox or the tenant has no room for this now. A later try may succeed."""

    code = "over_quota"


class InternalError(_KnownError):
    """A fault in Stockade, or a host that ran out of something."""

    code = "internal"


class IsAFolderError(_KnownError):
    """The path names a folder, and a file is needed."""

    code = "is_a_folder"


class NotAFolderError(_KnownError):
    """The path, or a part of it, is not a folder and needs to be."""

    code = "not_a_folder"


class AlreadyExistsError(_KnownError):
    """Something else has this name."""

    code = "already_exists"


class NotEmptyError(_KnownError):
    """The folder still holds something."""

    code = "not_empty"


class ConflictError(_KnownError):
    """The host has changed a file that held-back changes would replace, so none was applied."""

    code = "conflict"


class UnauthorizedError(_KnownError):
    """The service got no key, or one that it does not know."""

    code = "unauthorized"


class UnavailableError(_KnownError):
    """The service or the local engine cannot be reached, is not ready, or is shutting down."""

    code = "unavailable"


class JobCancelledError(_KnownError):
    """The stored job that you waited for was cancelled."""

    code = "job_cancelled"


_BY_CODE = {kind.code: kind for kind in _KnownError.__subclasses__()}


def with_hint(kind: type[_KnownError], cause: str, hint: str, field: str | None = None) -> StockadeError:
    return kind(f"{cause}. {hint}", field, hint=hint)


def invalid_argument(field: str, why: str) -> StockadeError:
    return InvalidRequestError(f"{field}: {why}", field)


def from_envelope(envelope: Any) -> StockadeError:
    error = envelope["error"]
    code, message = error["code"], error["message"]
    details = {name: error.get(name) for name in ("field", "hint", "request_id")}
    kind = _BY_CODE.get(code)
    if kind is UnauthorizedError and details["hint"]:
        # The service's own hint names a header, which this client sets.
        hint = "Give the client a key of this service, as key= or in STOCKADE_API_KEY"
        return kind(
            f"the key is missing or unknown. {hint}", "key", hint=hint, request_id=details["request_id"]
        )
    raised = kind(message, **details) if kind else StockadeError(code, message, **details)
    if "last_snapshot" in error:
        raised.last_snapshot = error["last_snapshot"]
    return raised


def from_response(status: int, body: bytes) -> StockadeError:
    try:
        return from_envelope(json.loads(body))
    except (ValueError, LookupError, TypeError):
        if status in (413, 414, 431):
            return TooLargeError(f"the request or its path is too large (HTTP {status})")
        return unexpected_response(f"HTTP {status}, {body[:200]!r}")


def unexpected_response(answer: str) -> StockadeError:
    return with_hint(UnavailableError, f"the answer is not Stockade's ({answer})", "Check the URL")


@contextmanager
def translate_errors(peer: str, *others: type[Exception]) -> Iterator[None]:
    """Turns the failures of a connection, and `others`, into `StockadeError`."""
    broken: tuple[type[Exception], ...] = (httpx2.RequestError, WebSocketException, *others)
    try:
        yield
    except httpx2.InvalidURL as error:
        raise TooLargeError(f"path: it is too long ({error})", "path") from None
    except broken as error:
        why = str(error) or type(error).__name__
        raise UnavailableError(f"cannot talk to {peer}: {why}") from error
