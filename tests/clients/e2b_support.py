"""What the tests of E2B's SDKs share. Each SDK defaults to its vendor's service, so every address is set."""

import contextlib
import hashlib
import inspect

import e2b_code_interpreter
import httpx
import pytest
from anyio.from_thread import start_blocking_portal

KEY, OTHER_KEY = "stk_first_tenant", "stk_second_tenant"
CONFIG = f"""
    [tenants.one]
    keys.alice = "{hashlib.sha256(KEY.encode()).hexdigest()}"
    policies = ["devbox", "default", "strict"]
    max_queued = 100
    max_sandboxes = 32
    max_memory = "64GiB"
    max_stream_bytes_per_second = "1GiB"
    max_sandbox_timeout = "1h"
    [tenants.two]
    key_sha256 = ["{hashlib.sha256(OTHER_KEY.encode()).hexdigest()}"]
"""
MEMORY_MB = 256


def variables(url, key=KEY):
    assert url.startswith("http://127.0.0.1:")
    return {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_API_KEY": key, "E2B_DOMAIN": "e2b.invalid"}


@contextlib.contextmanager
def pointed_at(url):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables(url).items():
            patch.setenv(name, value)
        yield url


@contextlib.contextmanager
def sandbox_class(kind):
    """The code interpreter's class, which has all of the plain SDK's calls too."""
    if kind == "sync":
        yield e2b_code_interpreter.Sandbox
    else:
        with start_blocking_portal() as portal:
            yield Awaited(portal, e2b_code_interpreter.AsyncSandbox)


def headers(sandbox, port=49983):
    token = sandbox._envd_access_token
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port), "X-Access-Token": token}


def native(url, method, path, key=KEY, **options):
    return httpx.request(
        method, url + path, headers={"Authorization": f"Bearer {key}"}, timeout=60, **options
    )


class Awaited:
    """An object of the async SDK that is called as the sync one's is, so that one test covers both."""

    def __init__(self, portal, inner):
        self._portal, self._inner = portal, inner

    def __getattr__(self, name):
        value = getattr(self._inner, name)
        if not callable(value):
            return self._wrap(value)

        async def call(args, options):
            result = value(*args, **options)
            return await result if inspect.isawaitable(result) else result

        return lambda *args, **options: self._wrap(self._portal.call(call, args, options))

    def _wrap(self, value):
        return Awaited(self._portal, value) if "async" in type(value).__module__ else value

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
