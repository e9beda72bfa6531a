"""The key goes only to the service: not after a redirect, to a proxy, or to a host with a wrong certificate."""

import contextlib
import http.server
import select
import socket
import subprocess
import threading
import traceback

import pytest
from anyio.from_thread import start_blocking_portal
from support import Blocking

import stockade
from stockade import StockadeError

# Only the tests' own proxy knows where this is.
NAME = "service.invalid"


@pytest.fixture(params=["sync", "async"])
def connect(request, keys):
    """A function from a URL to a client."""
    with contextlib.ExitStack() as held:
        if request.param == "sync":
            yield lambda url: held.enter_context(stockade.Client(url, key=keys["key"]))
        else:
            portal = held.enter_context(start_blocking_portal())
            yield lambda url: held.enter_context(Blocking(portal, stockade.AsyncClient(url, key=keys["key"])))


@pytest.fixture(scope="module")
def secure(serve, keys, tmp_path_factory):
    """The port of a service with TLS, and its certificate."""
    folder = tmp_path_factory.mktemp("tls")
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out certificate"
    names = f"-subj /CN=test -addext subjectAltName=DNS:{NAME},IP:127.0.0.1"
    subprocess.run(f"{make} {names}".split(), cwd=folder, check=True, capture_output=True)
    config = f"[tls]\ncertificate = '{folder}/certificate'\nkey = '{folder}/key'"
    return int(serve(config, STOCKADE_API_KEY=keys["key"]).rpartition(":")[2]), str(folder / "certificate")


@contextlib.contextmanager
def listener(redirect=None):
    """Redirects or refuses each request, and tunnels to loopback. Gives its address and what it heard."""
    heard = []

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            heard.append(f"{self.requestline}\n{self.headers}")
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(307 if redirect else 404)
            self.send_header("Location", redirect)
            self.send_header("Content-Length", "0")
            self.send_header("Connection", "close")
            self.end_headers()

        do_POST = do_GET

        def do_CONNECT(self):
            heard.append(f"{self.requestline}\n{self.headers}")
            with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
                self.send_response(200)
                self.end_headers()
                self.close_connection = True
                other = {far: self.connection, self.connection: far}
                with contextlib.suppress(OSError):
                    while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                        other[ready].sendall(data)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", heard
        finally:
            server.shutdown()


def failures(client):
    """Of a request and of a WebSocket."""
    if isinstance(client, Blocking):
        sandbox = Blocking(client._portal, stockade.AsyncSandbox(client._link, "id"))
    else:
        sandbox = stockade.Sandbox(client._link, "id")
    with pytest.raises(StockadeError) as request:
        sandbox.exec("true")
    with pytest.raises(StockadeError) as websocket, sandbox.spawn("true"):
        pass
    return [str(request.value), str(websocket.value)]


def works(client):
    with client.sandbox() as sandbox, sandbox.spawn("echo 42") as process:
        return process.wait().stdout == "42\n"


def test_a_redirect_is_not_followed(connect):
    with listener() as (elsewhere, heard), listener(f"ws://{elsewhere}/") as (address, _):
        said = failures(connect(f"http://{address}"))
    assert heard == [] and all("HTTP 307" in one for one in said)


def test_the_certificate_is_checked(connect, secure, monkeypatch):
    port, certificate = secure
    assert all("CERTIFICATE_VERIFY_FAILED" in one for one in failures(connect(f"https://127.0.0.1:{port}")))
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    assert all("mismatch" in one for one in failures(connect(f"https://localhost:{port}")))
    assert works(connect(f"https://127.0.0.1:{port}"))


def test_a_proxy_gets_only_tunnels_to_other_hosts(connect, secure, monkeypatch):
    port, certificate = secure
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    with listener() as (proxy, heard), listener() as (plain, direct):
        monkeypatch.setenv("http_proxy", f"http://{proxy}")
        monkeypatch.setenv("https_proxy", proxy)
        failures(connect(f"http://{plain}"))
        assert (heard, len(direct)) == ([], 2)
        assert works(connect(f"https://127.0.0.1:{port}")) and heard == []
        assert works(connect(f"https://{NAME}:{port}"))
    assert heard and all(one.startswith(f"CONNECT {NAME}:") and "stk_" not in one for one in heard)


@pytest.mark.parametrize("proxy", ["ftp://a:hush@127.0.0.1", "http://hush@127.0.0.1", "a:hush@127.0.0.1:x"])
def test_a_wrong_proxy_is_explained_without_its_password(proxy, monkeypatch):
    monkeypatch.setenv("https_proxy", proxy)
    with pytest.raises(StockadeError, match="https_proxy") as caught:
        stockade.Client(f"https://{NAME}", key="key")
    assert "hush" not in "".join(traceback.format_exception(caught.value))
