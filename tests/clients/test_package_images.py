"""Images through the Python package, on a local engine and on a service, from a real registry on loopback."""

import asyncio
import base64
import hashlib
import json
import os
import re
import socket
import subprocess
from pathlib import Path

import httpx
import pytest
from anyio.from_thread import start_blocking_portal
from support import HOST, WAIT_TIMEOUT, Blocking, needs_root, refused, snippets, wait_until
from test_inspect import task

import stockade
from stockade.deepagents import StockadeSandbox
from stockade.inspect import StockadeConfig

USER, PASSWORD = "reader", "open-sesame"
PASSWORD_HASH = "$2b$04$StockadeTestSaltStockesvLYc.zqJC9r0CLYrTZNGp0laCr2o9i"


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    """The caller's cache, and Docker's configuration."""
    folder = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        patch.setenv("DOCKER_CONFIG", str(folder))
        yield folder


@pytest.fixture(scope="module")
def image(images, home):
    """The name of busybox with the WORKDIR /srv, in a registry that the caller has logged in to."""
    program = Path(os.environ["STOCKADE_TOOLCHAINS"], "registry/usr/bin/docker-registry")
    (home / "htpasswd").write_text(f"{USER}:{PASSWORD_HASH}\n")
    config = {
        "version": 0.1,
        "storage": {"inmemory": {}},
        "http": {"addr": "127.0.0.1:0"},
        "auth": {"htpasswd": {"realm": "test", "path": str(home / "htpasswd")}},
    }
    (home / "registry.yml").write_text(json.dumps(config))
    with (home / "log").open("w") as log:
        process = subprocess.Popen([program, "serve", home / "registry.yml"], stdout=log, stderr=log, env={})
    try:
        wait_until(lambda: "listening on" in (home / "log").read_text())
        address = re.search(r"listening on ([\d.:]+)", (home / "log").read_text())[1]
        push(images / "busybox", address)
        auth = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        (home / "config.json").write_text(json.dumps({"auths": {address: {"auth": auth}}}))
        yield f"{address}/busybox:latest"
    finally:
        process.kill()
        process.wait()


def push(layout, address):
    def read(descriptor):
        return (layout / "blobs" / descriptor["digest"].replace(":", "/")).read_bytes()

    def upload(content):
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        url = http.post("/blobs/uploads/").raise_for_status().headers["location"]
        http.put(f"{url}&digest={digest}", content=content).raise_for_status()
        return {"digest": digest, "size": len(content)}

    manifest = json.loads(read(json.loads((layout / "index.json").read_text())["manifests"][0]))
    config = json.loads(read(manifest["config"]))
    config["config"]["WorkingDir"] = "/srv"
    with httpx.Client(base_url=f"http://{address}/v2/busybox", auth=(USER, PASSWORD)) as http:
        upload(read(manifest["layers"][0]))
        manifest["config"] |= upload(json.dumps(config).encode())
        headers = {"Content-Type": manifest["mediaType"]}
        http.put("/manifests/latest", content=json.dumps(manifest), headers=headers).raise_for_status()


@pytest.fixture(scope="module")
def service(serve, keys, image, home):
    (home / "token").write_text(PASSWORD)
    (home / "rooted.toml").write_text("[image]\nallow_root = true\n")
    config = f"""
        [tenants.one]
        key_sha256 = ["{keys["key_sha256"]}"]
        policies = ["{home}/rooted.toml", "default"]
        images = ["{image}"]
        registries."{image.partition("/")[0]}" = {{ user = "{USER}", password_file = "{home}/token" }}
    """
    return {"url": serve(config), "key": keys["key"]}


@pytest.fixture(scope="module", params=["sync-local", "async-local", "sync-service", "async-service"])
def client(request, service):
    options = service if request.param.endswith("service") else HOST
    if request.param.startswith("sync"):
        with stockade.Client(**options) as client:
            yield client
    else:
        with start_blocking_portal() as portal, Blocking(portal, stockade.AsyncClient(**options)) as client:
            yield client


def test_a_sandbox_and_a_run_have_their_image_and_their_users(client, image):
    result = client.exec('echo "$PWD" $(id -u) "$1"', args=["a b"], image=image, user="root")
    assert result.stdout == "/srv 0 a b\n"
    with client.sandbox(image=image, user="root") as sandbox:
        for one in sandbox, *client.sandboxes():
            assert (one.image, one.digest) == (image, result.enforced["image"])
            assert (one.user, one.workspace, one.enforced) == ("root", "/srv", result.enforced)
        sandbox.write_file("notes", "kept")
        assert sandbox.exec("cat /srv/notes").stdout == "kept"
        assert refused(lambda: sandbox.exec("true", image=image)).field == "image"
        assert refused(lambda: sandbox.exec("true", user=1.5)).field == "user"
        needs_root()
        assert sandbox.exec("id -un", user="nobody").stdout == "nobody\n"
        assert sandbox.start("id -u", user=123).wait().stdout == "123\n"
    with client.sandbox(image=image, user="nobody", allow_root=True) as sandbox:
        assert [sandbox.exec("id -u", user=user).stdout for user in (None, 0)] == ["65534\n", "0\n"]


def test_a_sandbox_without_root_inside_refuses_root(client, image):
    with client.sandbox(image=image, policy="default") as sandbox:
        assert "root_inside" not in sandbox.enforced
        error = refused(lambda: sandbox.exec("true", user="root"))
        assert (error.code, error.field) == ("permission_denied", "user")


def test_a_local_engine_takes_a_path_from_the_current_folder(images, monkeypatch, service):
    with stockade.Client(**HOST) as client:
        monkeypatch.chdir(images)
        with client.sandbox(image="oci:busybox") as sandbox:
            assert sandbox.image == f"oci:{images.resolve()}/busybox"
        assert f"{images.resolve()}/missing" in str(refused(lambda: client.exec("true", image="oci:missing")))
    with stockade.Client(**service) as client:
        assert refused(lambda: client.sandbox(image="oci:busybox")).code == "permission_denied"


def test_cancelling_a_new_sandbox_stops_its_pull():
    async def cancel(silent):
        async with stockade.AsyncClient(**HOST) as client:

            async def make():
                await client.sandbox(image=f"127.0.0.1:{silent.getsockname()[1]}/app")

            making = asyncio.create_task(make())
            connection, _ = await asyncio.to_thread(silent.accept)
            making.cancel()
            await asyncio.wait([making])
            with connection:
                # Less than the minute after which a pull gives up by itself.
                connection.settimeout(45)
                while await asyncio.to_thread(connection.recv, 4096):
                    pass
            assert await client.sandboxes() == []

    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(WAIT_TIMEOUT)
        asyncio.run(cancel(silent))


def test_deepagents_works_in_the_images_workspace(image):
    with stockade.Client(**HOST) as client, client.sandbox(image=image) as sandbox:
        backend = StockadeSandbox(sandbox)
        assert backend.upload_files([(f"{backend.workspace}/notes", b"kept")])[0].error is None
        assert backend.execute("pwd; cat notes").output == "/srv\nkept"


def test_inspect_runs_an_image_on_a_service(image, service, monkeypatch):
    async def main():
        async with (
            task(StockadeConfig(url=service["url"], policy="rooted", image=image)) as sample,
            sample() as box,
        ):
            await box.write_file("notes", "kept")
            assert (await box.exec(["sh", "-c", "cat /srv/notes; whoami"])).stdout == "keptroot\n"

    monkeypatch.setenv("STOCKADE_API_KEY", service["key"])
    asyncio.run(main())


def test_the_manual(images):
    needs_root()
    [snippet], names = [one for one in snippets("docs/guides/python.md") if "image=" in one], {}
    exec(snippet, names)  # noqa: S102
    with stockade.Client(read=[f"{images}/repo:/repo"], **HOST) as client:
        assert names["install_and_check"](client, f"oci:{images}/debian:base").startswith("jq-")
