"""Sends the calls that both clients build."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import (
    closing,
    contextmanager,
)
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import httpx2

from .._calls import (
    Call,
    Pages,
)
from .._errors import from_response
from .._lifecycle import CANCEL_GRACE, Deletion, Operation
from .._link import Link
from .._sockets import trace

P = ParamSpec("P")
T = TypeVar("T")


class _HasLink(Protocol):
    _link: Link[httpx2.Client]


def send(link: Link[httpx2.Client], call: Call[T]) -> T:
    with link.translate_errors():
        return call.read(link.http.request(**call.request(trace), content=call.body))


def send_pages(link: Link[httpx2.Client], pages: Pages[T]) -> list[T]:
    for call in pages:
        send(link, call)
    return pages.items


def run_operation(operation: Operation[T]) -> T:
    try:
        operation.start()
        return operation.outcome.result()
    except BaseException:
        # Also a KeyboardInterrupt, or whatever a signal's handler raises.
        operation.abandon()
        wait([operation.finished], CANCEL_GRACE)
        raise


def run_deletion(link: Link[httpx2.Client], call: Call[None]) -> None:
    run_operation(Deletion(link, call))


@contextmanager
def open_response(link: Link[httpx2.Client], call: Call[Any]) -> Iterator[httpx2.Response]:
    with link.translate_errors():
        response = link.http.send(
            link.http.build_request(**call.request(trace), content=call.body), stream=True
        )
    with closing(response):
        if not response.is_success:
            raise from_response(response.status_code, b"".join(read_body(link, response)))
        yield response


def read_body(link: Link[httpx2.Client], response: httpx2.Response) -> Iterator[bytes]:
    with link.translate_errors(httpx2.StreamError):
        yield from response.iter_bytes()


def method(build: Callable[Concatenate[Any, P], Call[T]]) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(build, assigned=["__doc__"])
    def call(self: _HasLink, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return send(self._link, build(self, *args, **kwargs))

    return call
