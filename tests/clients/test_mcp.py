"""The official MCP client against `stockade mcp`."""

import asyncio
import base64
import contextlib
import json
import os
import re
import subprocess

import pytest
from conftest import CHECKOUT, STOCKADE, WAIT_TIMEOUT
from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client
from support import science_venv

CGROUP = ["--cgroup-parent", parent] if (parent := os.environ.get("STOCKADE_TEST_CGROUP")) else []


class Tools:
    def __init__(self, session, greeting):
        self.session, self.greeting, self.called = session, greeting, set()

    async def call(self, name, **arguments):
        self.called.add(name)
        return (await self.session.call_tool(name, arguments)).model_dump(by_alias=True)

    async def text(self, name, fails=False, **arguments):
        result = await self.call(name, **arguments)
        assert bool(result["isError"]) == fails, result
        return result["content"][0]["text"]


@contextlib.asynccontextmanager
async def connect(*args, **variables):
    server = StdioServerParameters(command=str(STOCKADE), args=[*args, *CGROUP], env=os.environ | variables)
    async with stdio_client(server) as streams, ClientSession(*streams) as session:
        yield Tools(session, await session.initialize())


def run(test):
    asyncio.run(asyncio.wait_for(test, 2 * WAIT_TIMEOUT))


def test_every_tool_is_listed_and_works_with_the_manuals_settings():
    manual = (CHECKOUT / "docs/guides/mcp.md").read_text()
    settings = json.loads(re.search(r"```json\n(.*?)```", manual, re.DOTALL)[1])["mcpServers"]["stockade"]
    science = str(science_venv())

    async def test():
        async with connect(*settings["args"], VIRTUAL_ENV=science) as tools:
            assert "no network" in tools.greeting.instructions and "1GiB" in tools.greeting.instructions
            assert "Wrote 6 bytes" in await tools.text("write_file", path="data/n.csv", content="n\n1\n2\n")
            patch = "--- a/data/n.csv\n+++ b/data/n.csv\n@@ -2,2 +2,2 @@\n 1\n-2\n+41\n"
            assert await tools.text("apply_patch", patch=patch) == "modified data/n.csv"
            assert await tools.text("read_file", path="data/n.csv", line=2) == "1\n41\n"
            assert await tools.text("list_dir") == "data/"
            assert await tools.text("list_dir", path="data") == "n.csv (7 bytes)"
            assert await tools.text("exec", command="cat - data/* | wc -l", stdin="x\n") == "4\n"
            program = '#include <stdio.h>\nint main(void) { puts("from C"); }'
            assert await tools.text("run_code", language="c", code=program) == "from C\n"

            await tools.text("run_python", code="import pandas; table = pandas.read_csv('data/n.csv')")
            code = "table.plot().figure.savefig('n.png')\nint(table.n.sum())"
            text, image = (await tools.call("run_python", code=code))["content"]
            assert text["text"] == "42\n[files written]\nn.png"
            assert image["mimeType"] == "image/png" and base64.b64decode(image["data"]).startswith(b"\x89PNG")
            assert (await tools.call("read_file", path="n.png"))["content"][0]["type"] == "image"

            await tools.text("edit_file", path="data/n.csv", old_text="41", new_text="2")
            assert await tools.text("shell", command="tail -1 data/n.csv") == "2\n"
            assert await tools.text("process", action="list") == "(no background processes)"
            await tools.text("reset", target="sandbox")

            listed = [tool.model_dump(by_alias=True) for tool in (await tools.session.list_tools()).tools]
            assert {tool["name"] for tool in listed} == tools.called and len(listed) == 11
            for tool in listed:
                names = [tool["name"], *tool["inputSchema"]["properties"]]
                row = re.search(rf"^\| `{tool['name']}` \|.*?\|", manual, re.MULTILINE)[0]
                assert sorted(re.findall(r"`(\w+)`", row)) == sorted(names)

    run(test())


def test_limits_refusals_and_mistakes_are_explained():
    failures = [
        ("run_python", {"code": "1 / 0"}, "ZeroDivisionError"),
        (
            "run_python",
            {"code": "while True: pass", "timeout": 0.2},
            "timed out after 200ms.*Variables are kept",
        ),
        ("run_python", {"code": "b'x' * (256 << 20)"}, "limit of 64MiB. Hold less.*earlier calls are gone"),
        ("run_python", {"code": "import os; os._exit(3)"}, "exited with code 3"),
        ("run_python", {"code": "import os; os.chroot('')"}, "refused the system call chroot.*another way"),
        ("run_python", {"source": "1"}, "unknown field `source`, expected one of `code`"),
        ("run_python", {"code": "1", "timeout": -1}, "timeout: give at least"),
        ("exec", {"command": "echo oops >&2; exit 3"}, r"\[stderr\]\noops\n\[exit code 3\]"),
        ("exec", {"command": ["ls"]}, "command: invalid type"),
        ("run_code", {"language": "c", "code": "int main("}, r"\[compiler\].*error"),
        ("run_code", {"language": "pyhton", "code": ""}, "python"),
        ("read_file", {"path": "nothing"}, "nothing"),
        ("read_file", {"path": "/bin/sh"}, "binary data"),
        ("read_file", {"path": "/etc/passwd", "line": 999}, "has only"),
        ("write_file", {"path": "/usr/x", "content": ""}, "/usr/x"),
        ("apply_patch", {"patch": "words"}, "patch"),
    ]

    async def test():
        async with connect("mcp", "--memory", "64MiB") as tools:
            for name, arguments, words in failures:
                assert re.search(words, said := await tools.text(name, fails=True, **arguments), re.DOTALL), (
                    said
                )
            with pytest.raises(Exception, match="no such tool"):
                await tools.call("nothing")
            long = await tools.text("exec", command="seq 100000 | tee long", timeout=1e30)
            assert long.startswith("1\n") and long.endswith("100000\n") and len(long) < 25_000
            first = await tools.text("read_file", path="long")
            line = int(re.search(r"give line (\d+)", first)[1])
            assert f"\n{line - 1}\nstockade:" in first
            assert (await tools.text("read_file", path="long", line=line)).startswith(f"{line}\n")

    run(test())


IMAGES = """
import io, random, struct, zlib
from PIL import Image

def saved(mode, format, size=(64, 48), **options):
    image = Image.frombytes("RGB", (64, 48), random.Random(1).randbytes(64 * 48 * 3)).resize(size).convert(mode)
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()

def png(width, height, rows, colour=0):
    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, colour, 0, 0, 0))
    return b"\\x89PNG\\r\\n\\x1a\\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")

def resized(jpeg, side):
    at = jpeg.index(b"\\xff\\xc0") + 5
    return jpeg[:at] + struct.pack(">HH", side, side) + jpeg[at + 4 :]

good = [saved(mode, "PNG") for mode in ("1", "L", "P", "RGB", "RGBA")] + [png(1, 1, bytes(2))]
good += [saved("RGB", "PNG", save_all=True, append_images=[Image.new("RGB", (64, 48))])]
good += [saved(mode, "JPEG", progressive=way) for mode in ("L", "RGB", "CMYK") for way in (False, True)]
good += [saved("RGB", "JPEG", (1, 1)), saved("RGB", "JPEG", (33, 17), subsampling=1) + b"trailer"]
whole = [saved("RGB", "PNG"), saved("RGB", "JPEG"), saved("RGB", "JPEG", progressive=True)]
damaged = [one[:end] for one in whole for end in (10, len(one) // 2, -20)]
damaged += [whole[0][:99] + b"flip" + whole[0][103:], png(9, 9, bytes(2)), png(1, 1, bytes(2), colour=3)]
damaged += [png(0, 0, b""), resized(whole[1], 0), resized(whole[1], 640)]
huge = [png(8001, 1, bytes(8002)), png(2**31 - 1, 2**31 - 1, b""), resized(whole[1], 8000), resized(whole[1], 65535)]
for name in ("good", "damaged", "huge"):
    for number, content in enumerate(globals()[name]):
        with open(f"{name}-{number}", "wb") as file:
            file.write(content)

class Figure:
    def __init__(self, content):
        self.content = content
    def _repr_png_(self):
        return self.content
    def __repr__(self):
        return "a figure"
"""


def test_only_an_image_that_decodes_is_returned_as_one():
    async def test():
        async with connect("mcp", VIRTUAL_ENV=str(science_venv())) as tools:
            await tools.text("run_python", code=IMAGES)
            names = re.findall(r"^\S+", await tools.text("list_dir"), re.MULTILINE)
            wrong = {}
            for name in names:
                result = await tools.call("read_file", path=name)
                [block], kind = result["content"], name.partition("-")[0]
                words = {"good": "image/", "damaged": "damaged", "huge": "Scale it down"}[kind]
                said = block.get("text") or block["mimeType"]
                if words not in said or result["isError"] == (kind == "good"):
                    wrong[name] = said
            assert len(names) == 34 and wrong == {}
            code = "display(Figure(damaged[0])); Figure(good[0])"
            text, image = (await tools.call("run_python", code=code))["content"]
            assert (
                re.search("left out.*damaged.*a figure", text["text"], re.DOTALL) and image["type"] == "image"
            )

    run(test())


def test_a_cancelled_cell_keeps_its_variables_and_an_idle_sandbox_is_replaced(tmp_path):
    (tmp_path / "policy.toml").write_text("[limits]\ntimeout = '1h'\n[sandbox]\nidle_timeout = '2s'")

    async def test():
        async with connect("mcp", "--policy", str(tmp_path / "policy.toml")) as tools:
            code = "import time; x = 1; open('begun', 'w'); time.sleep(1000)"
            call = asyncio.ensure_future(tools.call("run_python", code=code))
            while "begun" not in await tools.text("list_dir"):
                await asyncio.sleep(0.05)
            call.cancel()
            assert await tools.text("run_python", code="x") == "1"
            await asyncio.sleep(3)
            assert re.search("this is a new one.*empty", await tools.text("list_dir"), re.DOTALL)

    run(test())


def test_it_ends_with_its_input_and_refuses_a_bad_policy_at_once():
    def ended(*args):
        command = [STOCKADE, "mcp", *CGROUP, *args]
        done = subprocess.run(
            command, input="", check=False, capture_output=True, text=True, timeout=WAIT_TIMEOUT
        )
        return done.returncode, done.stdout, "/nowhere" in done.stderr

    assert ended() == (0, "", False)
    assert ended("--ro", "/nowhere") == (125, "", True)
