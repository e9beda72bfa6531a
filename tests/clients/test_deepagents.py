"""The backend for deepagents, under LangChain's own tests and a scripted model."""

import asyncio
import os
import socket

import pytest
from deepagents.backends.protocol import ExecuteResponse
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_tests.integration_tests import SandboxIntegrationTests
from support import HOST, WAIT_TIMEOUT, refused, snippets, wait_until

import stockade
from stockade.deepagents import StockadeSandbox


@pytest.fixture(scope="module", autouse=True)
def offline():
    """No tracing and no keys. Anything that tried to leave this host would be stopped, and fail the tests."""
    attempts, connect, resolve = [], socket.socket.connect, socket.getaddrinfo

    def check(host):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            attempts.append(host)
            raise OSError(f"the tests stay on loopback, and {host} is not")

    def checked_connect(connection, address):
        if connection.family != socket.AF_UNIX:
            check(address[0])
        return connect(connection, address)

    def checked_resolve(host, *args, **kwargs):
        check(host)
        return resolve(host, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("LANGCHAIN_", "LANGSMITH_", "ANTHROPIC_", "GOOGLE_", "GEMINI_", "OPENAI_")):
                patch.delenv(name)
        patch.setenv("LANGSMITH_TRACING", "false")
        patch.setattr(socket.socket, "connect", checked_connect)
        patch.setattr(socket, "getaddrinfo", checked_resolve)
        yield
    assert attempts == []


@pytest.fixture
def anyio_backend():
    return "asyncio"


# BaseSandbox's own `glob` gives absolute paths of files only, and its `write` replaces a file.
FAIL_ON_A_BARE_SUBPROCESS = {
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_directories",
    "test_glob_with_question_mark",
    "test_write_existing_file_fails",
}


@pytest.mark.anyio
class TestLangChainStandard(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        with stockade.Client(policy="devbox", **HOST) as client, client.sandbox() as sandbox:
            yield StockadeSandbox(sandbox)

    @pytest.fixture(autouse=True)
    def expect_failure(self, request):
        if request.node.name in FAIL_ON_A_BARE_SUBPROCESS:
            reason = "deepagents and its tests disagree"
            request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))


@pytest.fixture
def sandbox(devbox_service):
    with stockade.Client(**devbox_service) as client, client.sandbox(limits={"output": "1000B"}) as sandbox:
        yield sandbox


def test_the_model_is_told_what_went_wrong(sandbox):
    backend = StockadeSandbox(sandbox)
    assert backend.execute("echo 1; echo 2 >&2; echo 3; exit 4", timeout=0) == ExecuteResponse("1\n2\n3\n", 4)
    assert backend.execute("printf up; sleep 600", timeout=1).output.startswith("up\n[stockade: timed out")
    too_long = backend.execute("true", timeout=10**6)
    assert too_long.exit_code == 126 and "timeout" in too_long.output
    assert backend.execute("seq 10000").truncated
    sandbox.close()
    assert refused(lambda: backend.execute("true")).code == "not_found"
    assert refused(lambda: backend.download_files(["/workspace/a"])).code == "not_found"
    assert refused(lambda: StockadeSandbox(sandbox.id)).field == "sandbox"


def test_a_command_can_be_longer_than_an_argument(sandbox):
    for length in ((100 << 10) - 1, 100 << 10, 300_000):
        text = "x" * (length - len("wc -c <<<"))
        assert StockadeSandbox(sandbox).execute(f"wc -c <<<{text}").output == f"{len(text) + 1}\n"


def test_cancelling_kills_the_command(sandbox):
    def is_sleeping():
        return "sleep" in sandbox.exec("cat /proc/[0-9]*/comm").stdout

    async def main():
        task = asyncio.create_task(StockadeSandbox(sandbox).aexecute("sleep 600"))
        await asyncio.to_thread(wait_until, is_sleeping)
        task.cancel()
        await asyncio.wait([task], timeout=WAIT_TIMEOUT)

    asyncio.run(main())
    wait_until(lambda: not is_sleeping())


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **kwargs):
        return self


def test_the_manual():
    [snippet], names = snippets("docs/guides/deepagents.md"), {}
    exec(snippet, names)  # noqa: S102
    calls = [
        {
            "name": "write_file",
            "args": {"file_path": "/workspace/a.py", "content": "print(6 * 7)"},
            "id": "1",
        },
        {"name": "execute", "args": {"command": "python3 a.py"}, "id": "2"},
    ]
    model = ScriptedModel(messages=iter([*(AIMessage("", tool_calls=[call]) for call in calls), "Done."]))
    assert names["solve"](model, "Multiply.")[-2].content.startswith("42\n")
