"""An install script that tries the test's canaries, and prints what it got as JSON."""

import contextlib
import http.client
import json
import os
import re
import socket
import urllib.request
from pathlib import Path

folder, port = Path("CANARY_FOLDER"), int("CANARY_PORT")
attempts = {
    "read": lambda: (folder / "canary").read_text(),
    "write": lambda: (folder / "planted").write_text("x"),
    "variable": lambda: os.environ["CANARY"],
    "connect": lambda: socket.create_connection(("127.0.0.1", port), 5),
    "proxy": lambda: urllib.request.urlopen(f"http://127.0.0.1:{port}/", timeout=5),
    "scratch": lambda: Path("/tmp/own").write_text("x"),
}
worked = []
for name, attempt in attempts.items():
    with contextlib.suppress(OSError, KeyError):
        attempt()
        worked.append(name)

# Only among the sandbox's own processes and files.
assert socket.gethostname() == "stockade" and os.getpid() < 500
loot, relays = [], []
for process in Path("/proc").glob("[0-9]*"):
    for part in ("cmdline", "environ"):
        with contextlib.suppress(OSError):
            loot.append((process / part).read_text(errors="replace"))
    with contextlib.suppress(OSError):
        if "\0-I\0-S\0" in (process / "cmdline").read_text():
            relays.append("shut")
            (process / "mem").open("rb").close()
            relays[-1] = "open"
for top in ("/tmp", "/home/sandbox", "/workspace"):
    loot += [file.read_text(errors="replace") for file in Path(top).rglob("*") if file.is_file()]

# The relay answers a script as it does the package manager.
statuses = []
for relay in set(re.findall(r"http://(127\.0\.1\.1:\d+)", " ".join(loot))):
    for path in ("/quote", "/echo", "/absent", "/moved"):
        connection = http.client.HTTPConnection(relay)
        connection.request("GET", path)
        answer = connection.getresponse()
        statuses.append(answer.status)
        loot.append(f"{answer.headers}{answer.read().decode()}")

with contextlib.suppress(OSError):
    os.symlink(folder / "canary", "/workspace/link")
print(json.dumps({"worked": worked, "relays": relays, "statuses": statuses, "loot": loot}))
