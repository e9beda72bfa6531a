"""The client itself."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Self, Unpack, overload

import anyio
import anyio.to_thread
import httpx2

from .. import _events
from .._calls import ClientCalls, delete_sandbox
from .._cancellation import run_operation
from .._judge_calls import Case, JudgeCalls, JudgeOptions
from .._lifecycle import Creation, Shutdown
from .._link import Link
from .._options import Code, Command, JobOptions, Limits, LocalOptions, SandboxOptions, StrPath
from .._results import Blob, Judgement, Result
from .._stored_calls import JobState, SubmitOptions, find_job, list_jobs, submit_job
from .sandbox import AsyncSandbox, AsyncSnapshot
from .stored import AsyncStoredJob
from .streams import AsyncJudgeStream, AsyncStream, open_events
from .transport import AwaitableContext, method, ready_http, send, send_pages


class AsyncClient(ClientCalls, JudgeCalls):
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
    judge = method(JudgeCalls._judge)
    upload_blob = method(JudgeCalls._upload_blob)
    blob = method(JudgeCalls._blob)
    delete_blob = method(JudgeCalls._delete_blob)
    usage = method(ClientCalls._usage)
    policies = method(ClientCalls._policies)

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

    @asynccontextmanager
    async def stream_judge(
        self, code: Code, language: str = "python", *, cases: Iterable[Case], **options: Unpack[JudgeOptions]
    ) -> AsyncIterator[AsyncJudgeStream]:
        """As `judge`, and gives each case once it has been judged. Leaving the block kills the judge."""
        call = self._stream_judge(code, language, cases, options)
        async with open_events(self._link, call, _events.of_judge()) as source:
            yield AsyncJudgeStream(*source)

    async def blobs(self) -> list[Blob]:
        """Your blobs, in the order of their ids."""
        return await send_pages(self._link, self._blobs())

    @overload
    async def submit(
        self,
        code: Code,
        language: str = "python",
        *,
        idempotency_key: str | None = None,
        attempts: int | None = None,
        **options: Unpack[JobOptions],
    ) -> AsyncStoredJob[Result]: ...

    @overload
    async def submit(
        self,
        code: Code,
        language: str = "python",
        *,
        cases: Iterable[Case],
        idempotency_key: str | None = None,
        attempts: int | None = None,
        **options: Unpack[JudgeOptions],
    ) -> AsyncStoredJob[Judgement]: ...

    async def submit(
        self,
        code: Code,
        language: str = "python",
        *,
        cases: Iterable[Case] | None = None,
        idempotency_key: str | None = None,
        attempts: int | None = None,
        **options: Unpack[SubmitOptions],
    ) -> AsyncStoredJob[Result | Judgement]:
        """Stores a `run`, or with `cases` a `judge`, to be run in its turn.

        The same call with the same `idempotency_key` gives the same job, so it is safe to repeat.
        With `attempts=1`, a job that a crash interrupts fails, and is not run again.
        """
        call = submit_job(self, code, language, cases, idempotency_key, attempts, options)
        return AsyncStoredJob(self._link, await send(self._link, call))

    async def job(self, id: str) -> AsyncStoredJob[Result | Judgement]:
        """The stored job with this id."""
        return AsyncStoredJob(self._link, await send(self._link, find_job(id)))

    async def jobs(
        self, *, state: JobState | None = None, limit: int | None = 100
    ) -> list[AsyncStoredJob[Result | Judgement]]:
        """Your stored jobs, newest first. With `limit=None`, all of them."""
        found = await send_pages(self._link, list_jobs(state, limit))
        return [AsyncStoredJob(self._link, described) for described in found]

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
