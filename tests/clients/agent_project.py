"""A project for a scripted agent: its git remote and its package index, as files behind one loopback server."""

import contextlib
import importlib.metadata
import os
import subprocess
import sys
import zipfile

from support import CHECKOUT

# The real build backend, and pytest with what it needs.
PACKAGES = ["flit_core", "pytest", "iniconfig", "packaging", "pluggy", "pygments"]
FILES = {
    "pyproject.toml": """
[build-system]
requires = ["flit_core"]
build-backend = "flit_core.buildapi"

[project]
name = "shop"
version = "1.0"
description = "Adds up an order"
optional-dependencies.test = ["pytest"]
scripts.shop-server = "shop.server:main"
""",
    "src/shop/__init__.py": "def total(price, count):\n    return price + count\n",
    "src/shop/server.py": """
import sys
from wsgiref.simple_server import make_server

from shop import total


def app(environ, start):
    start("200 OK", [])
    return [b"The total is %d" % total(2, 3)]


def main():
    server = make_server("127.0.0.1", int(sys.argv[2]), app)
    print("Listening", flush=True)
    server.serve_forever()
""",
    "tests/test_total.py": "from shop import total\n\n\ndef test_total():\n    assert total(2, 3) == 6\n",
}


def make_remote(work, remote):
    for name, text in FILES.items():
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text(text)
    git = ["git", "-C", work, "-c", "user.name=Shop", "-c", "user.email=shop@example.com"]
    environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
    for command in (["init"], ["add", "."], ["commit", "-m", "Start"], ["clone", "--bare", ".", remote]):
        subprocess.run([*git, *command], env=environment, check=True, capture_output=True)
    subprocess.run(["git", "-C", remote, "update-server-info"], check=True)


def make_index(index):
    """Each wheel is made from the copy that these tests have installed."""
    for name in PACKAGES:
        package = importlib.metadata.distribution(name)
        folder = index / name.replace("_", "-")
        folder.mkdir(parents=True)
        with zipfile.ZipFile(folder / f"{name}-{package.version}-py3-none-any.whl", "w") as wheel:
            for file in package.files:
                if file.parts[0] != ".." and file.suffix != ".pyc":
                    wheel.write(file.locate(), str(file))


@contextlib.contextmanager
def served(folder):
    """Gives the server's address, and the log that has a line for each connection."""
    site, log = folder / "site", folder / "log"
    make_index(site / "simple")
    make_remote(folder / "work", site / "shop.git")
    command = [sys.executable, CHECKOUT / "tests/network/server.py", log]
    with subprocess.Popen(command, cwd=site, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield f"127.0.0.2:{int(server.stdout.readline())}", log
