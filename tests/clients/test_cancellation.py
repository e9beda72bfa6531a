"""A call that is cancelled or interrupted leaves no sandbox, snapshot, job or engine behind.

STOCKADE_TEST_CANCELLATIONS sets how many tasks the first test cancels.
"""

import asyncio
import contextlib
import itertools
import os
import random
import select
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from support import HOST, WAIT_TIMEOUT, descendants, is_running, wait_until

import stockade

COUNT = int(os.environ.get("STOCKADE_TEST_CANCELLATIONS", "40"))


@pytest.fixture(scope="module")
def service(serve, keys):
    config = f"""
        [tenants.one]
        key_sha256 = ["{keys["key_sha256"]}"]
        max_sandboxes = 2000
        max_queued = 100
        max_requests_per_second = 100000
    """
    return {"url": serve(config), "key": keys["key"]}


@pytest.fixture
def observer(service):
    with stockade.Client(**service) as client:
        yield client
        for left in client.sandboxes():
            left.close()
        for left in client.snapshots():
            left.delete()


@pytest.fixture(params=["local", "service"])
def options(request, service, observer):
    return service if request.param == "service" else HOST


class Relay:
    """Passes connections on to the service, and holds back one request or its answer."""

    def __init__(self, url):
        self._port = int(url.rpartition(":")[2])
        self._front = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._front.getsockname()[1]}"
        self._marker = None
        self.is_holding, self.released = threading.Event(), threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def hold(self, marker):
        self._marker = marker

    def close(self):
        self.released.set()
        self._front.shutdown(socket.SHUT_RDWR)
        self._front.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._pass, args=[self._front.accept()[0]], daemon=True).start()

    def _pass(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(("127.0.0.1", self._port)) as far:
            while data := (source := select.select([client, far], [], [])[0][0]).recv(1 << 16):
                if self._marker and data.startswith(self._marker) and not self.is_holding.is_set():
                    self.is_holding.set()
                    self.released.wait(WAIT_TIMEOUT)
                    # What a client had sent before it hung up may never arrive.
                    if select.select([client], [], [], 0)[0] and not client.recv(1, socket.MSG_PEEK):
                        return
                (far if source is client else client).sendall(data)


@pytest.fixture
def relay(service):
    with contextlib.closing(Relay(service["url"])) as relay:
        yield relay


CREATED, DELETE = b"HTTP/1.1 201", b"DELETE "
# What is made or ended, and the message that is under way when the caller gives up.
MOMENTS = [
    ("sandbox", CREATED),
    ("sandbox", DELETE),
    ("resume", CREATED),
    ("snapshot", CREATED),
    ("snapshot", DELETE),
    ("interpreter", DELETE),
    ("fork", CREATED),
    ("start", CREATED),
    ("start", DELETE),
]


def opening(what, client, sandbox, saved):
    if what in ("sandbox", "resume"):
        return client.sandbox(snapshot=saved.id if what == "resume" else None)
    return sandbox.start("sleep 600") if what == "start" else getattr(sandbox, what)()


@pytest.fixture
def kept(observer):
    """Makes a sandbox. Gives a snapshot of it, and a check that nothing else is there."""
    sandbox = observer.sandbox()
    saved = sandbox.snapshot()

    def check(what):
        assert [one.id for one in observer.sandboxes()] == [sandbox.id]
        assert [one.id for one in observer.snapshots()] == [saved.id]
        assert what != "interpreter" or sandbox.interpreter().run("x").error.name == "NameError"
        assert what != "start" or [one.wait(0).status for one in sandbox.processes()] == ["cancelled"]

    return saved, check


async def until(condition):
    async with asyncio.timeout(WAIT_TIMEOUT):
        while not condition():
            await asyncio.sleep(0.005)


async def cancel_once(work, is_due):
    task = asyncio.create_task(work())
    await is_due()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def cancel_repeatedly(work, is_due):
    task = asyncio.create_task(work())
    await is_due()
    while task.cancel():
        await asyncio.sleep(0)
    assert task.cancelled()


async def time_out(work, is_due):
    async def expire():
        await is_due()
        timeout.reschedule(0)

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            expiry = asyncio.create_task(expire())
            await work()
    await expiry


async def fail_a_sibling(work, is_due):
    with pytest.raises(ExceptionGroup) as caught:
        async with asyncio.TaskGroup() as group:
            group.create_task(work())
            await is_due()
            raise LookupError
    assert [type(error) for error in caught.value.exceptions] == [LookupError]


async def cancel_a_scope(work, is_due):
    async with anyio.create_task_group() as group:
        group.start_soon(work)
        await is_due()
        group.cancel_scope.cancel()


WAYS = [cancel_once, cancel_repeatedly, time_out, fail_a_sibling, cancel_a_scope]


def test_tasks_cancelled_at_any_moment_leave_no_sandbox(options):
    async def main():
        async def work():
            async with client.sandbox():
                await asyncio.sleep(WAIT_TIMEOUT)

        async with stockade.AsyncClient(**options) as client:
            start = time.monotonic()
            await asyncio.gather(*[(await client.sandbox()).close() for _ in range(10)])
            span, draw, ways = time.monotonic() - start, random.Random(1).random, itertools.cycle(WAYS)
            for _ in range(COUNT // 10):
                await asyncio.gather(
                    *(next(ways)(work, lambda: asyncio.sleep(draw() * span)) for _ in range(10))
                )
            # A task that is cancelled again does not wait for its clean-up.
            await until(lambda: all(thread.name != "stockade" for thread in threading.enumerate()))
            assert len(await client.sandboxes()) == 0

    asyncio.run(main())


@pytest.mark.parametrize(
    ("way", "what", "marker"),
    [(way, *moment) for way in WAYS for moment in (MOMENTS if way is cancel_repeatedly else MOMENTS[:2])],
)
def test_a_task_cancelled_with_a_message_under_way(way, what, marker, relay, service, kept):
    saved, check = kept

    async def main():
        async def work():
            async with opening(what, client, own, saved) as made:
                if what == "interpreter":
                    await made.run("x = 1")
            await asyncio.sleep(WAIT_TIMEOUT)

        async def is_due():
            await until(relay.is_holding.is_set)
            threading.Timer(0.05, relay.released.set).start()

        async with stockade.AsyncClient(**service | {"url": relay.url}) as client:
            [own] = await client.sandboxes()
            relay.hold(marker)
            await way(work, is_due)

    asyncio.run(main())
    check(what)


@contextlib.contextmanager
def interrupted(relay):
    def interrupt():
        if relay.is_holding.wait(WAIT_TIMEOUT):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.05)
            relay.released.set()

    # A shell starts its background jobs with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt, daemon=True).start()
            yield
            time.sleep(WAIT_TIMEOUT)
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(("what", "marker"), MOMENTS)
def test_a_keyboard_interrupt_with_a_message_under_way(what, marker, relay, service, kept):
    saved, check = kept
    with stockade.Client(**service | {"url": relay.url}) as client:
        [own] = client.sandboxes()
        relay.hold(marker)
        with interrupted(relay), opening(what, client, own, saved) as made:
            if what == "interpreter":
                made.run("x = 1")
    check(what)


def test_a_slow_creation_holds_up_no_cancellation_and_an_exit_waits_for_it(relay, service, observer):
    code = f"""
        import asyncio, sys, stockade

        async def main():
            making = asyncio.ensure_future(stockade.AsyncClient({relay.url!r}, key=input()).sandbox())
            await asyncio.to_thread(input)

        asyncio.run(main())
        print("exiting", flush=True)
    """
    relay.hold(CREATED)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(code)], **pipes) as program:
        print(service["key"], file=program.stdin, flush=True)
        assert relay.is_holding.wait(WAIT_TIMEOUT)
        print(file=program.stdin, flush=True)
        assert program.stdout.readline() == "exiting\n" and len(observer.sandboxes()) == 1
        relay.released.set()
    assert program.returncode == 0 and observer.sandboxes() == []


def test_a_block_that_outlasts_its_client_still_stops_its_sandbox(service, observer):
    with stockade.Client(**service) as client:
        sandbox = client.sandbox()
    sandbox.close()
    assert observer.sandboxes() == []


@pytest.mark.parametrize("how", ["exec", "stream", "spawn", "cell"])
def test_a_job_ends_however_often_its_task_is_cancelled(how, options):
    async def main():
        async def is_sleeping():
            return "sleep" in (await sandbox.exec("cat /proc/[0-9]*/comm")).stdout

        async def is_due():
            while not await is_sleeping():
                pass

        async def work():
            if how == "exec":
                await sandbox.exec(["sleep", "600"])
            elif how == "cell":
                await sandbox.interpreter().run("import subprocess; subprocess.run(['sleep', '600'])")
            else:
                async with getattr(sandbox, how)(["sleep", "600"]) as job:
                    await job.wait()

        async with stockade.AsyncClient(**options) as client, client.sandbox() as sandbox:
            await cancel_repeatedly(work, is_due)
            # Before the job's timeout could do the work.
            async with asyncio.timeout(15):
                while await is_sleeping():
                    pass

    asyncio.run(main())


@pytest.mark.parametrize("way", WAYS)
def test_a_call_cancelled_at_any_step_frees_its_connection(way, service, observer):
    """Each that did not would take one of the pool's places for good."""

    async def main():
        async def steps(count):
            for _ in range(count):
                await asyncio.sleep(0)
                # The answer is then there within few steps.
                time.sleep(0.0002)  # noqa: ASYNC251

        async def work():
            await sandbox.list_dir()
            await sandbox.read_file("/etc/passwd")
            finished.append(True)
            await asyncio.sleep(WAIT_TIMEOUT)

        async with stockade.AsyncClient(**service) as client, client.sandbox() as sandbox:
            finished, pool = [], client._link.http._transport._pool
            for count in itertools.takewhile(lambda _: len(finished) < 3, itertools.count(1)):
                await way(work, lambda count=count: steps(count))
                assert not pool._requests and all(
                    one.is_idle() or one.is_closed() for one in pool.connections
                )

    asyncio.run(main())


@pytest.mark.parametrize("way", [cancel_once, cancel_repeatedly, cancel_a_scope])
@pytest.mark.parametrize("when", ["starting", "closing"])
def test_an_engine_ends_though_its_task_is_cancelled(when, way):
    client, is_inside = stockade.AsyncClient(**HOST), []
    engine = client._link.engine._process.pid

    async def work():
        async with client:
            is_inside.append(True)
        await asyncio.sleep(WAIT_TIMEOUT)

    async def is_due():
        await asyncio.sleep(0)
        while when == "closing" and not is_inside:
            await asyncio.sleep(0)

    asyncio.run(way(work, is_due))
    wait_until(lambda: not is_running(engine), timeout=15)


def test_an_engine_ends_if_its_start_is_interrupted(tmp_path):
    # The engine waits for its policy until the test writes it.
    os.mkfifo(policy := tmp_path / "policy.toml")
    before = set(descendants(os.getpid()))

    def interrupt():
        with policy.open("w"):
            # On a busy host, the engine can get this far before Popen has returned.
            main = threading.main_thread().ident
            wait_until(lambda: sys._current_frames()[main].f_code.co_name == "_read_handshake")
            engines.extend(set(descendants(os.getpid())) - before)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            raised.wait(WAIT_TIMEOUT)

    def handle(*_):
        raised.set()
        raise KeyboardInterrupt

    engines, raised, usual = [], threading.Event(), signal.signal(signal.SIGUSR1, handle)
    try:
        threading.Thread(target=interrupt, daemon=True).start()
        # As in a notebook, the traceback keeps the client alive.
        with pytest.raises(KeyboardInterrupt) as caught:
            stockade.Client(policy=policy, **HOST)
    finally:
        signal.signal(signal.SIGUSR1, usual)
    assert caught.traceback and engines and not any(map(is_running, engines))


def test_inspect_leaves_no_sandbox_when_a_sample_is_cancelled(relay, service, observer, monkeypatch):
    from stockade.inspect import StockadeEnvironment

    monkeypatch.setenv("STOCKADE_API_KEY", service["key"])

    async def is_due():
        await until(relay.is_holding.is_set)
        threading.Timer(0.05, relay.released.set).start()

    for begin in (
        lambda: StockadeEnvironment.task_init("test", relay.url),
        lambda: StockadeEnvironment.sample_init("test", relay.url, {}),
    ):
        relay.is_holding.clear()
        relay.released.clear()
        relay.hold(CREATED)
        asyncio.run(cancel_a_scope(begin, is_due))
        assert observer.sandboxes() == []


def step(executor, id):
    from google.adk.code_executors.code_execution_utils import CodeExecutionInput

    return executor.execute_code(None, CodeExecutionInput(code="1", execution_id=id))


@pytest.fixture
def executor(relay, service):
    from stockade.adk import StockadeCodeExecutor

    with stockade.Client(**service | {"url": relay.url}) as client:
        yield StockadeCodeExecutor(client=client, stateful=True)


def test_adk_leaves_no_sandbox_when_it_is_closed_during_a_first_step(executor, relay, observer):
    relay.hold(CREATED)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(step, executor, "a")
        assert relay.is_holding.wait(WAIT_TIMEOUT)
        executor.close()
        relay.released.set()
        running.result()
    assert observer.sandboxes() == []


def test_adk_stops_every_sandbox_though_closing_is_interrupted(executor, relay, observer):
    for id in "ab":
        step(executor, id)
    relay.hold(DELETE)
    with interrupted(relay):
        executor.close()
    assert observer.sandboxes() == []
