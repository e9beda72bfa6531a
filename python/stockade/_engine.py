"""The private local engine: a child process that serves only this one, and ends with it."""

import contextlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from ._errors import InvalidRequestError, StockadeError, UnavailableError, hinted, invalid, reported
from ._options import Limits, given, text, texts

_LISTS = {"read": "ro", "write": "rw", "allow_hosts": "allow-host", "without": "without"}
_PATHS = {"policy": "policy", "state_dir": "state-dir", "cgroup_parent": "cgroup-parent"}
_LIMITS = {name: name.replace("_", "-") for name in Limits.__annotations__} | {"output": "output-limit"}
_PATIENCE = 30


class Engine:
    """Starts at once, and does not wait until it is asked for its address."""

    def __init__(self, options: Mapping[str, Any], limits: Mapping[str, Any]) -> None:
        command = [_binary(), "engine", "--json", f"--parent={os.getpid()}", *_flags(options, limits)]
        environment = os.environ | {"VIRTUAL_ENV": _venv(options.get("venv"))}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            # In a session of its own, Ctrl-C interrupts the caller's code and leaves the engine.
            self._process = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=environment,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            self._log.close()
            kind = InvalidRequestError if isinstance(error, ValueError) else UnavailableError
            raise kind(f"cannot start {command[0]}: {error}") from error
        self._lock = threading.Lock()
        self._greeting: dict[str, Any] = {}
        self._socket = ""
        self.stop = weakref.finalize(self, _stop, self._process, os.getpid(), self._greeting, self._log)

    @property
    def is_ready(self) -> bool:
        return bool(self._socket)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def address(self) -> tuple[str, str]:
        """Waits for the engine, and returns its socket and its key."""
        if not self.is_ready:
            with self._lock:
                if not self._greeting:
                    self._greeting.update(self._hear())
                if "socket" in self._greeting and not self.is_ready:
                    self._socket = self._pin(Path(self._greeting["socket"]))
        if not self.is_ready:
            self.stop()
            raise _in_python(reported(self._greeting))
        return self._socket, self._greeting["key"]

    def _pin(self, socket: Path) -> str:
        """Once the engine has ended, any user can make a folder of that name, and answer in its place."""
        try:
            folder = os.open(socket.parent, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
            weakref.finalize(self, os.close, folder).atexit = False
            # A client that was left waiting may come here long after the greeting.
            if os.fstat(folder).st_uid != os.geteuid():
                raise PermissionError("its folder is another user's")
        except OSError as error:
            raise UnavailableError(f"cannot talk to the local engine: {error}") from error
        return f"/proc/self/fd/{folder}/{socket.name}"

    def _hear(self) -> Any:
        assert self._process.stdout
        try:
            if line := self._process.stdout.readline():
                return json.loads(line)
            status = self._process.wait()
            self._log.seek(0)
            said = self._log.read(2000).decode(errors="replace").strip()
        except ValueError as error:
            # Closing the client from another thread closes these files.
            return {"error": {"code": "unavailable", "message": f"the engine did not start: {error}"}}
        return {"error": {"code": "unavailable", "message": f"the engine ended with {status}: {said}"}}


def _stop(process: "subprocess.Popen[bytes]", owner: int, greeting: dict[str, Any], log: IO[bytes]) -> None:
    if os.getpid() != owner:
        return
    assert process.stdin and process.stdout
    # A byte, because a fork of this process may hold the pipe open.
    with contextlib.suppress(BrokenPipeError), process.stdin:
        if process.poll() is None:
            process.stdin.write(b"\n")
    try:
        process.wait(_PATIENCE)
    except subprocess.TimeoutExpired:
        process.kill()
    if process.wait() != 0 and "socket" in greeting:
        # It was killed before it could.
        shutil.rmtree(Path(greeting["socket"]).parent, ignore_errors=True)
    process.stdout.close()
    log.close()


def _binary() -> str:
    """The one that was installed with this package, never another version from the PATH."""
    places = []
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        files = importlib.metadata.files("stockade") or []
        places = [Path(file.locate()) for file in files if file.parts[-2:] == ("bin", "stockade")]
    # Where `pip install --target` puts it.
    places.append(Path(__file__).parents[1] / "bin/stockade")
    for place in places:
        if place.is_file():
            return str(place.resolve())
    raise hinted(UnavailableError, "the stockade command is missing", "Install the package again with pip")


def _venv(named: object) -> str:
    if named is None:
        return sys.prefix
    folder = Path(text("venv", named)).absolute()
    if not (folder / "bin/python3").exists():
        raise invalid("venv", f"{str(folder)!r} has no bin/python3. Name a venv, or a prefix such as /usr")
    return str(folder)


def _flags(options: Mapping[str, Any], limits: Mapping[str, Any]) -> list[str]:
    flags = [f"--{_LIMITS[name]}={value}" for name, value in given(limits, Limits).items()]
    for name, value in options.items():
        if name in _LISTS:
            flags += [f"--{_LISTS[name]}={one}" for one in texts(name, value)]
        elif name in _PATHS:
            flags.append(f"--{_PATHS[name]}={text(name, value)}")
    return flags


def _in_python(error: StockadeError) -> StockadeError:
    """The engine's advice names the command's options."""
    spellings = {
        "--without cgroup": 'without=["cgroup"]',
        "--without landlock": 'without=["landlock"]',
        "--cgroup-parent": "cgroup_parent=",
        "--allow-host": "allow_hosts",
    }
    message = str(error)
    for flag, keyword in (
        spellings | {f"--{flag}:": f"limits.{name}:" for name, flag in _LIMITS.items()}
    ).items():
        message = message.replace(flag, keyword)
    error.args = (message,)
    return error
