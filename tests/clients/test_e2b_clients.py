"""The other ways to E2B's routes: its JavaScript SDKs, a domain with TLS, and the guide's recipes."""

import contextlib
import os
import socket
import socketserver
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from e2b_support import CONFIG, KEY, native, pointed_at, variables
from support import CHECKOUT, WAIT_TIMEOUT, science_venv, skip, snippets

GUIDE = "docs/guides/e2b.md"
BY_DOMAIN = """
import httpx, ssl, sys
from e2b_code_interpreter import Sandbox

proxy = sys.argv[1]
with Sandbox.create(proxy=proxy) as box, httpx.Client(proxy=proxy, verify=ssl.create_default_context()) as client:
    box.files.write("page", "served")
    assert box.run_code("open('page').read()").text == "served"
    assert client.get(box.download_url("page")).text == "served"
    server = box.commands.run("python3 -m http.server 8000 --bind 127.0.0.1", background=True)
    next(iter(server))
    url = f"https://{box.get_host(8000)}/page"
    assert client.get(url).status_code == 401
    print(client.get(url, headers={"E2B-Traffic-Access-Token": box.traffic_access_token}).text)
"""


@pytest.fixture(scope="module")
def url(serve):
    with pointed_at(serve(CONFIG, PATH=f"{science_venv()}/bin:{os.environ['PATH']}")) as url:
        yield url


def run(command, **environment):
    done = subprocess.run(
        command,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=5 * WAIT_TIMEOUT,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_recipe(word, **names):
    """Runs the guide's snippet that has `word`, and returns its variables."""
    [code] = [code for code in snippets(GUIDE) if word in code]
    exec(code, names)  # noqa: S102
    return names


def test_the_javascript_sdks(url):
    node = Path(os.environ.get("STOCKADE_TOOLCHAINS", ""), "node/bin/node")
    if not node.exists():
        skip("scripts/install-toolchains has not provided node")
    run([CHECKOUT / "scripts/install-npm"])
    # A timer of the SDK's would keep Node waiting for a minute after the last test.
    report = run(
        [
            node,
            "--test",
            "--test-force-exit",
            "--test-reporter=tap",
            Path(__file__).with_name("e2b.test.mjs"),
        ],
        **variables(url),
    )
    assert "\n# pass 10\n# fail 0\n" in report


@contextlib.contextmanager
def proxy_to(port):
    """Stands in for wildcard DNS: whatever host is asked for, the tunnel leads to the service."""

    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            while self.rfile.readline().strip():
                pass
            with socket.create_connection(("127.0.0.1", port)) as service:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                threading.Thread(target=copy, args=(self.request, service), daemon=True).start()
                copy(service, self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def test_a_domain_alone_leads_to_the_api_the_sandbox_and_its_ports(serve, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    extensions = ["subjectAltName=DNS:*.sandboxes.invalid", "basicConstraints=critical,CA:FALSE"]
    run(
        ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        + ["-subj", "/CN=test", "-keyout", key, "-out", certificate]
        + [f"-addext={extension}" for extension in extensions]
    )
    url = serve(f"""
        ports.origin = "https://*.sandboxes.invalid"
        tls = {{ certificate = "{certificate}", key = "{key}" }}
        {CONFIG}
    """)
    settings = {
        "E2B_API_URL": "",
        "E2B_SANDBOX_URL": "",
        "E2B_DOMAIN": "sandboxes.invalid",
        "E2B_API_KEY": KEY,
    }
    with proxy_to(int(url.rpartition(":")[2])) as proxy:
        said = run([sys.executable, "-c", BY_DOMAIN, proxy], SSL_CERT_FILE=str(certificate), **settings)
    assert said == "served\n"


def test_the_guides_first_program(url, capsys):
    run_recipe("e2b_code_interpreter")
    assert capsys.readouterr().out == "hello\n42\n"


def test_the_smolagents_recipe(url, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    from smolagents import ChatMessage, Model

    class Scripted(Model):
        steps = iter(["import os\nx = 6\nprint(os.getcwd())", "final_answer(f'{x * 7} in {os.getcwd()}')"])

        def generate(self, *_, **__):
            return ChatMessage(role="assistant", content=f"<code>{next(self.steps)}</code>")

    assert run_recipe("smolagents", model=Scripted())["answer"] == "42 in /home/user"
    assert native(url, "GET", "/v1/sandboxes").json() == {"sandboxes": []}


def test_the_openai_agents_recipe(url, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("OPENAI_BASE_URL", url)
    from agents import Model, ModelResponse, Usage
    from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

    class Scripted(Model):
        """Runs one command, and answers with what that gave."""

        async def get_response(self, system_instructions, input, *_, **__):
            if "output" in input[-1]:
                text = ResponseOutputText(type="output_text", text=str(input[-1]["output"]), annotations=[])
                item = ResponseOutputMessage(
                    id="m", type="message", role="assistant", status="completed", content=[text]
                )
            else:
                arguments = '{"cmd": "echo $(cat notes.txt) from $(whoami)"}'
                item = ResponseFunctionToolCall(
                    type="function_call", call_id="c", name="exec_command", arguments=arguments
                )
            return ModelResponse(output=[item], usage=Usage(), response_id=None)

        def stream_response(self, *_, **__):
            raise NotImplementedError

    run_recipe("SandboxAgent", model=Scripted())
    assert "hello from user" in capsys.readouterr().out
    assert native(url, "GET", "/v1/sandboxes").json() == {"sandboxes": []}
