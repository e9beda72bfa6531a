"""Starts the real `stockade serve` on loopback, with its state in a temporary folder."""

import contextlib
import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest
from anyio.from_thread import start_blocking_portal
from support import HOST, Blocking, skip

import stockade

CHECKOUT = Path(__file__).parents[2]
STOCKADE = CHECKOUT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/stockade"
WAIT_TIMEOUT = 120


@pytest.fixture(scope="session", autouse=True)
def no_proxy():
    """A proxy would take the requests off this host."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def keys():
    """A `key` and its `key_sha256`."""
    return json.loads(subprocess.check_output([STOCKADE, "keygen", "--json"]))


@pytest.fixture(scope="session")
def images():
    if not os.path.isdir(folder := os.environ.get("STOCKADE_TEST_IMAGES", "")):
        skip("scripts/install-toolchains has not provided images")
    return Path(folder)


@pytest.fixture(scope="module")
def image_cache(tmp_path_factory):
    """One for the whole run, so that each image is unpacked once, and none of Docker's logins."""
    (folder := tmp_path_factory.getbasetemp() / "cache").mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        patch.setenv("DOCKER_CONFIG", str(folder))
        yield


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """A function that starts a service and returns its URL."""
    with contextlib.ExitStack() as running:
        yield lambda config=None, **variables: running.enter_context(
            service(tmp_path_factory.mktemp("service"), config, variables)
        )


@pytest.fixture(scope="session")
def devbox_service(tmp_path_factory, keys):
    config = f"""
        ports.origin = "http://*.localhost"
        [tenants.one]
        key_sha256 = ["{keys["key_sha256"]}"]
        policies = ["devbox", "default"]
        max_queued = 100
        max_requests_per_second = 100000
    """
    with service(tmp_path_factory.mktemp("service"), config, {}) as url:
        yield {"url": url, "key": keys["key"]}


@pytest.fixture(scope="module", params=["sync-local", "async-local", "sync-service", "async-service"])
def devbox_client(request, devbox_service):
    """Each kind of client, used as the sync one is."""
    options = devbox_service if request.param.endswith("service") else HOST
    options = options | {"policy": "devbox", "limits": {"memory": "256MiB", "disk": "256MiB"}}
    if request.param.startswith("sync"):
        with stockade.Client(**options) as client:
            yield client
    else:
        with start_blocking_portal() as portal, Blocking(portal, stockade.AsyncClient(**options)) as client:
            yield client


@pytest.fixture
def devbox(devbox_client):
    with devbox_client.sandbox() as sandbox:
        yield sandbox


@contextlib.contextmanager
def service(folder, config, variables):
    command = [STOCKADE, "serve", "--listen", "127.0.0.1:0"]
    if config:
        (folder / "config.toml").write_text(config)
        command += ["--config", folder / "config.toml"]
    if parent := os.environ.get("STOCKADE_TEST_CGROUP"):
        command += ["--cgroup-parent", parent]
    log = folder / "log"
    environment = os.environ | variables | {"XDG_STATE_HOME": str(folder)}
    with log.open("w") as stderr:
        process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=stderr)
    try:
        deadline = time.monotonic() + WAIT_TIMEOUT
        while not (found := re.search(r"listening on (https?://127\.0\.0\.1:\d+)\n", log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        yield found[1]
        process.terminate()
        assert process.wait(WAIT_TIMEOUT) == 0 and "panicked" not in log.read_text(), log.read_text()
    finally:
        process.kill()
        process.wait()
