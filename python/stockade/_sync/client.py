"""The client itself."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self, Unpack, overload

import httpx2

from .. import _events
from .._calls import ClientCalls, delete_sandbox
from .._judge_calls import Case, JudgeCalls, JudgeOptions
from .._lifecycle import Creation, Shutdown
from .._link import Link
from .._options import Code, Command, JobOptions, Limits, LocalOptions, SandboxOptions, StrPath
from .._results import Blob, Judgement, Result
from .._stored_calls import JobState, SubmitOptions, find_job, list_jobs, submit_job
from .sandbox import Sandbox, Snapshot
from .stored import StoredJob
from .streams import JudgeStream, Stream, open_events
from .transport import method, run_operation, send, send_pages


class Client(ClientCalls, JudgeCalls):
    """With no `url`, starts a private engine on this host. Threads can share a client.

    Args:
        url: A service, as `http://HOST:PORT`, `https://HOST` or `unix:PATH`.
        key: The service's key, by default `STOCKADE_API_KEY`.
        policy: Locally a built-in name or a file. On a service, the name of one of your policies.
        limits: Locally they replace the policy's. On a service they can only narrow them.
        local: For a local engine: `read`, `write` and `review` (host paths, as `PATH` or `PATH:AT`),
            `allow_hosts`, `allow_private_hosts`, `allow_registries`, `secrets` (as `NAME@HOST`), `venv` (the
            guest's Python, by default this one), `state_dir`, `without` and `cgroup_parent`.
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
        self._link = Link((httpx2.Client, httpx2.HTTPTransport), url, key, policy, limits, local)
        self._defaults, self._is_local = self._link.defaults, url is None
        try:
            self._link.wait_until_ready()
        except BaseException:
            self.close()
            raise

    run = method(ClientCalls._run)
    exec = method(ClientCalls._exec)
    judge = method(JudgeCalls._judge)
    upload_blob = method(JudgeCalls._upload_blob)
    blob = method(JudgeCalls._blob)
    delete_blob = method(JudgeCalls._delete_blob)
    usage = method(ClientCalls._usage)
    policies = method(ClientCalls._policies)

    @contextmanager
    def stream(
        self,
        command: Command | None = None,
        *,
        code: Code | None = None,
        language: str = "python",
        **options: Unpack[JobOptions],
    ) -> Iterator[Stream]:
        """As `Sandbox.stream`, in a sandbox of its own."""
        call = self._stream(self._job(command, code, language, options))
        with open_events(self._link, call, _events.of_job()) as source:
            yield Stream(*source)

    def sandbox(
        self, *, snapshot: Snapshot | str | None = None, **options: Unpack[SandboxOptions]
    ) -> Sandbox:
        """Makes a sandbox, empty or from a snapshot. Its `packages` are Python's, or those of `language`.

        With `image`, that is its root, and is pulled if need be. `user="root"` or `allow_root` gives root inside it.
        """
        creation = Creation(self._link, self._create(snapshot, options), delete_sandbox)
        if pull := self._pull_for(options):
            send(self._link, pull)
        return Sandbox(self._link, **run_operation(creation))

    def sandboxes(self) -> list[Sandbox]:
        """Your live sandboxes, oldest first."""
        return [Sandbox(self._link, **data) for data in send(self._link, self._sandboxes())]

    def snapshots(self) -> list[Snapshot]:
        """Your snapshots, oldest first."""
        return [Snapshot(self._link, data) for data in send(self._link, self._snapshots())]

    @contextmanager
    def stream_judge(
        self, code: Code, language: str = "python", *, cases: Iterable[Case], **options: Unpack[JudgeOptions]
    ) -> Iterator[JudgeStream]:
        """As `judge`, and gives each case once it has been judged. Leaving the block kills the judge."""
        call = self._stream_judge(code, language, cases, options)
        with open_events(self._link, call, _events.of_judge()) as source:
            yield JudgeStream(*source)

    def blobs(self) -> list[Blob]:
        """Your blobs, in the order of their ids."""
        return send_pages(self._link, self._blobs())

    @overload
    def submit(
        self,
        code: Code,
        language: str = "python",
        *,
        idempotency_key: str | None = None,
        attempts: int | None = None,
        **options: Unpack[JobOptions],
    ) -> StoredJob[Result]: ...

    @overload
    def submit(
        self,
        code: Code,
        language: str = "python",
        *,
        cases: Iterable[Case],
        idempotency_key: str | None = None,
        attempts: int | None = None,
        **options: Unpack[JudgeOptions],
    ) -> StoredJob[Judgement]: ...

    def submit(
        self,
        code: Code,
        language: str = "python",
        *,
        cases: Iterable[Case] | None = None,
        idempotency_key: str | None = None,
        attempts: int | None = None,
        **options: Unpack[SubmitOptions],
    ) -> StoredJob[Result | Judgement]:
        """Stores a `run`, or with `cases` a `judge`, to be run in its turn.

        The same call with the same `idempotency_key` gives the same job, so it is safe to repeat.
        With `attempts=1`, a job that a crash interrupts fails, and is not run again.
        """
        call = submit_job(self, code, language, cases, idempotency_key, attempts, options)
        return StoredJob(self._link, send(self._link, call))

    def job(self, id: str) -> StoredJob[Result | Judgement]:
        """The stored job with this id."""
        return StoredJob(self._link, send(self._link, find_job(id)))

    def jobs(
        self, *, state: JobState | None = None, limit: int | None = 100
    ) -> list[StoredJob[Result | Judgement]]:
        """Your stored jobs, newest first. With `limit=None`, all of them."""
        found = send_pages(self._link, list_jobs(state, limit))
        return [StoredJob(self._link, described) for described in found]

    def close(self) -> None:
        """Closes the connections, and stops a local engine with all of its sandboxes."""
        pool = self._link.release()
        try:
            run_operation(Shutdown(self._link))
        finally:
            if pool:
                pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
