"""What the tests of the Python package share."""

import contextlib
import inspect
import os
import re
import time
from pathlib import Path

import pytest

from stockade import AsyncStoredJob, StockadeError

CHECKOUT = Path(__file__).parents[2]
WAIT_TIMEOUT = 120
HOST = {"cgroup_parent": os.environ.get("STOCKADE_TEST_CGROUP") or None}


def skip(reason):
    """Says why a test cannot run, and adds it to the list that scripts/test ends with. In CI it fails."""
    assert os.environ.get("CI") != "true", f"cannot run here: {reason}"
    if path := os.environ.get("STOCKADE_TEST_SKIPS"):
        with open(path, "a") as skips:
            skips.write(f"{os.environ['PYTEST_CURRENT_TEST'].rpartition(' ')[0]}\t{reason}\n")
    pytest.skip(reason)


def needs_root():
    if os.geteuid() != 0:
        skip("a second user needs root")


def science_venv():
    """The venv with numpy, pandas and matplotlib."""
    cache = os.environ.get("STOCKADE_TOOLCHAINS")
    if not (cache and Path(cache, "science.installed").exists()):
        skip("scripts/install-toolchains has not provided science")
    return Path(cache, "science")


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```$", (CHECKOUT / page).read_text(), re.MULTILINE | re.DOTALL)


def wait_until(condition, timeout=WAIT_TIMEOUT):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, inspect.getsource(condition)
        time.sleep(0.02)


def refused(call):
    with pytest.raises(StockadeError) as caught:
        call()
    return caught.value


def entered(manager):
    with manager:
        pass


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def descendants(pid):
    lists = []
    # A thread or a process may end meanwhile.
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                lists.append((thread / "children").read_text())
    return [one for child in " ".join(lists).split() for one in (int(child), *descendants(child))]


class Blocking:
    """An object of the async client that is used as the sync client's is, so that one test covers both."""

    def __init__(self, portal, inner):
        self._portal, self._inner = portal, inner

    def _wrap(self, value):
        if isinstance(value, list):
            return [self._wrap(one) for one in value]
        if inspect.isawaitable(value):

            async def wait():
                return await value

            return self._wrap(self._portal.call(wait))
        is_async = (
            hasattr(value, "__aenter__") or hasattr(value, "__anext__") or isinstance(value, AsyncStoredJob)
        )
        return Blocking(self._portal, value) if is_async else value

    def __getattr__(self, name):
        value = getattr(self._inner, name)
        return (lambda *args, **kwargs: self._wrap(value(*args, **kwargs))) if callable(value) else value

    def __enter__(self):
        return self._wrap(self._inner.__aenter__())

    def __exit__(self, *failure):
        return self._wrap(self._inner.__aexit__(*failure))

    def __iter__(self):
        return self

    def __next__(self):
        if (item := self._wrap(anext(self._inner, None))) is None:
            raise StopIteration
        return item
