"""Follows the guide to coding agents, through Python and through the official MCP client."""

import json
import os
import re
import subprocess
import sys
import urllib.request

import agent_project
import pytest
from support import CHECKOUT, HOST, WAIT_TIMEOUT, snippets
from test_mcp import connect, run

GUIDE = "docs/guides/coding-agents.md"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A function that puts the loopback server in the place of the guide's host, and that server's log."""
    with agent_project.served(tmp_path) as (address, log):
        for name in [name for name in os.environ if name.upper().startswith(("PIP_", "UV_", "NPM_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_INDEX_URL", f"http://{address}/simple/")
        monkeypatch.setenv("NPM_CONFIG_REGISTRY", f"http://{address}/npm/")
        yield lambda text: text.replace("https://", "http://").replace("git.example.com", address), log


def fetch(url):
    with urllib.request.urlopen(url, timeout=WAIT_TIMEOUT) as page:
        return page.read()


def test_through_python(project):
    localize, log = project
    [code] = snippets(GUIDE)
    code = localize(code).replace("Client(", f"Client(**{HOST!r}, ")
    # Nothing is installed after the save.
    saving = "        saved = sandbox.snapshot()\n"
    assert saving in code
    code = code.replace(saving, f"{saving}        open({str(log)!r}, 'w').close()\n")
    subprocess.run([sys.executable, "-c", code], check=True, timeout=2 * WAIT_TIMEOUT)
    assert log.read_text() == ""


def test_through_mcp(project, tmp_path):
    localize, log = project
    guide = localize((CHECKOUT / GUIDE).read_text()).replace("/home/me/shop-agent", str(tmp_path / "state"))
    args = json.loads(re.search(r"```json\n(.*?)```", guide, re.DOTALL)[1])["mcpServers"]["stockade"]["args"]
    clone, install, test, _, _, commit, serve, wait, *_ = re.findall(r'shell\.run\("(.*?)"\)', guide)

    async def work():
        async with connect(*args) as tools:
            for command in (clone, install):
                await tools.text("shell", command=command)
            assert "1 failed" in await tools.text("shell", fails=True, command=test)
            edit = {"old_text": "price + count", "new_text": "price * count"}
            await tools.text("edit_file", path="shop/src/shop/__init__.py", **edit)
            assert "1 passed" in await tools.text("shell", command=test)
            for command in (commit, serve, wait):
                await tools.text("shell", command=command)
            address = re.search(r"port 8000 .* (127\.0\.0\.1:\d+)", tools.greeting.instructions)[1]
            assert fetch(f"http://{address}/") == b"The total is 6"
            assert await tools.text("run_python", code="import shop\nshop.total(4, 5)") == "20"
            await tools.text("snapshot", action="save")
        log.write_text("")
        async with connect(*args) as tools:
            assert "1 passed" in await tools.text("shell", command=f"cd shop && {test}")
            assert "Multiply the price" in await tools.text("shell", command="git log -1")
        assert log.read_text() == ""

    run(work())
