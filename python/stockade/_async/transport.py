"""Sends the calls that both clients build."""

import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    aclosing,
    asynccontextmanager,
)
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

import anyio
import anyio.to_thread
import httpx2

from .._calls import (
    Call,
    Pages,
)
from .._cancellation import run_operation
from .._errors import from_response
from .._lifecycle import DELETE_TIMEOUT, Deletion
from .._link import Link
from .._sockets import async_trace

P = ParamSpec("P")
T = TypeVar("T")
Resource = TypeVar("Resource", bound=AbstractAsyncContextManager[Any])


class _HasLink(Protocol):
    _link: Link[httpx2.AsyncClient]


async def ready_http(link: Link[httpx2.AsyncClient]) -> httpx2.AsyncClient:
    if link.engine and not link.engine.is_ready:
        await anyio.to_thread.run_sync(link.wait_until_ready)
    return link.http


async def _iterate_in_thread(pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    while (piece := await anyio.to_thread.run_sync(next, pieces, None)) is not None:
        yield piece


async def send(link: Link[httpx2.AsyncClient], call: Call[T]) -> T:
    body = _iterate_in_thread(call.body) if isinstance(call.body, Iterator) else call.body
    with link.translate_errors():
        return call.read(await (await ready_http(link)).request(**call.request(async_trace), content=body))


async def send_pages(link: Link[httpx2.AsyncClient], pages: Pages[T]) -> list[T]:
    for call in pages:
        await send(link, call)
    return pages.items


async def send_once(link: Link[httpx2.Client], call: Call[T]) -> T:
    """Sends a blocking client's call from any event loop, on a connection of its own."""
    with link.translate_errors():
        async with link.new_async_http() as http:
            return call.read(await http.request(**call.request(async_trace), content=call.body))


async def run_deletion(link: Link[httpx2.AsyncClient], call: Call[None]) -> None:
    """Shielded, so that it also runs in a task that is being cancelled."""
    with anyio.move_on_after(DELETE_TIMEOUT, shield=True):
        await run_operation(Deletion(link, call))


@asynccontextmanager
async def open_response(
    link: Link[httpx2.AsyncClient], call: Call[Any]
) -> AsyncIterator[tuple[httpx2.Response, AsyncIterator[bytes]]]:
    async def body() -> Any:
        with link.translate_errors(httpx2.StreamError):
            async for piece in response.aiter_bytes():
                yield piece

    http = await ready_http(link)
    with link.translate_errors():
        response = await http.send(
            http.build_request(**call.request(async_trace), content=call.body), stream=True
        )
    async with aclosing(response), aclosing(body()) as pieces:
        if not response.is_success:
            raise from_response(response.status_code, b"".join([piece async for piece in pieces]))
        yield response, pieces


def method(
    build: Callable[Concatenate[Any, P], Call[T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @functools.wraps(build, assigned=["__doc__"])
    async def call(self: _HasLink, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await send(self._link, build(self, *args, **kwargs))

    return call


class AwaitableContext(Generic[Resource]):
    """Await it, or use it in `async with` to close what it makes at the end."""

    def __init__(self, create: Callable[[], Coroutine[Any, Any, Resource]]) -> None:
        self._create = create

    def __await__(self) -> Generator[Any, None, Resource]:
        return self._create().__await__()

    async def __aenter__(self) -> Resource:
        self._resource = await self._create()
        return self._resource

    async def __aexit__(self, *_: object) -> None:
        await self._resource.__aexit__(None, None, None)
