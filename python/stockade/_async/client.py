"""The client itself."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self, Unpack

import anyio
import anyio.to_thread
import httpx2

from .. import _events
from .._calls import ClientCalls, delete_sandbox
from .._cancellation import run_operation
from .._lifecycle import Creation, Shutdown
from .._link import Link
from .._options import Code, Command, JobOptions, Limits, LocalOptions, SandboxOptions, StrPath
from .sandbox import AsyncSandbox, AsyncSnapshot
from .streams import AsyncStream, open_events
from .transport import AwaitableContext, method, ready_http, send


class AsyncClient(ClientCalls):
    """As `Client`, for one event loop. Cancelling a call kills its job.

    If a local engine cannot start, that is raised by `async with` or by the first call.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        key: str | None = None,
        policy: StrPath | None = None,
        limits: Limits | None = None,
        **local: Unpack[LocalOptions],
    ) -> None:
        self._link = Link((httpx2.AsyncClient, httpx2.AsyncHTTPTransport), url, key, policy, limits, local)
        self._defaults, self._is_local = self._link.defaults, url is None

    run = method(ClientCalls._run)
    exec = method(ClientCalls._exec)

    @asynccontextmanager
    async def stream(
        self,
        command: Command | None = None,
        *,
        code: Code | None = None,
        language: str = "python",
        **options: Unpack[JobOptions],
    ) -> AsyncIterator[AsyncStream]:
        """As `AsyncSandbox.stream`, in a sandbox of its own."""
        call = self._stream(self._job(command, code, language, options))
        async with open_events(self._link, call, _events.of_job()) as source:
            yield AsyncStream(*source)

    def sandbox(
        self, *, snapshot: AsyncSnapshot | str | None = None, **options: Unpack[SandboxOptions]
    ) -> AwaitableContext[AsyncSandbox]:
        """Makes a sandbox, empty or from a snapshot. Its `packages` are Python's, or those of `language`.

        With `image`, that is its root, and is pulled if need be. `user="root"` or `allow_root` gives root inside it.
        """

        async def create() -> AsyncSandbox:
            creation = Creation(self._link, self._create(snapshot, options), delete_sandbox)
            if pull := self._pull_for(options):
                await send(self._link, pull)
            return AsyncSandbox(self._link, **await run_operation(creation))

        return AwaitableContext(create)

    async def sandboxes(self) -> list[AsyncSandbox]:
        """Your live sandboxes, oldest first."""
        return [AsyncSandbox(self._link, **data) for data in await send(self._link, self._sandboxes())]

    async def snapshots(self) -> list[AsyncSnapshot]:
        """Your snapshots, oldest first."""
        return [AsyncSnapshot(self._link, data) for data in await send(self._link, self._snapshots())]

    async def close(self) -> None:
        """Closes the connections, and stops a local engine with all of its sandboxes."""
        pool = self._link.release()
        with anyio.CancelScope(shield=True):
            try:
                await run_operation(Shutdown(self._link))
            finally:
                if pool:
                    await pool.aclose()

    async def __aenter__(self) -> Self:
        try:
            await ready_http(self._link)
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
