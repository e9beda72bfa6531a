"""Follows the tutorial as a reader does, in one shell, and compares each command's output with the page.

A code block after "Save this as `NAME`:" becomes that file. In a `console` block, a line that starts with `$ `
is a command, and the lines after it are its stdout and stderr, where `...` matches any text.
"""

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import STOCKADE
from support import CHECKOUT

TUTORIAL = CHECKOUT / "docs/getting-started/tutorial.md"
ADDRESS = "127.0.0.1:7878"
TIMEOUT = 300
BLOCK = re.compile(r"(?:Save\sthis\sas\s`([\w.]+)`:\n\n)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"((?:.*\\\n)*.*)\n((?s:.*))")
SEPARATOR = "\x1e"


def steps(page):
    """Each command with the output that the page shows. Saving a file is a command with no output."""
    for name, language, text in BLOCK.findall(page):
        if name:
            yield f"printf %s {shlex.quote(text)} > {name}", ""
            continue
        assert language == "console" and text.startswith("$ "), f"this block would not be tested:\n{text}"
        for step in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
            yield COMMAND.fullmatch(step).groups()


def matches(shown, output):
    pattern = ".*".join(map(re.escape, shown.rstrip("\n").split("...")))
    return re.fullmatch(pattern, output.rstrip("\n"), re.DOTALL) is not None


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def run_in_one_shell(commands, folder):
    """Returns what each command printed."""
    for name in ("bin", "work"):
        (folder / name).mkdir()
    (folder / "bin/stockade").symlink_to(STOCKADE)
    path = os.pathsep.join([str(folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "LC_ALL": "C", "XDG_STATE_HOME": str(folder)}
    # The separator keeps `$?` for the next command. `wait` fails the test if the service is left running.
    script = f'\n(status=$?; printf {SEPARATOR}; exit "$status")\n'.join(commands) + "\nwait"
    with subprocess.Popen(
        ["bash", "-c", script],
        cwd=folder / "work",
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            return shell.communicate(timeout=TIMEOUT)[0].split(SEPARATOR)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)


def test_every_command_prints_what_the_tutorial_shows(tmp_path):
    commands, shown = zip(*steps(TUTORIAL.read_text().replace(ADDRESS, free_address())), strict=True)
    assert len(commands) > 20
    outputs = run_in_one_shell(commands, tmp_path)
    wrong = [
        f"$ {command}\n-- the tutorial shows:\n{expected}-- it printed:\n{output}"
        for command, expected, output in zip(commands, shown, outputs, strict=True)
        if not matches(expected, output)
    ]
    if wrong:
        pytest.fail("\n".join(wrong))
