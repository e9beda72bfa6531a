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

from ._errors import (
    InvalidRequestError,
    UnavailableError,
    from_envelope,
    invalid_argument,
    with_hint,
)
from ._options import Limits, as_str, as_str_list, check_options

_LIST_FLAGS = {
    "read": "ro",
    "write": "rw",
    "review": "review",
    "allow_hosts": "allow-host",
    "allow_private_hosts": "allow-private-host",
    "secrets": "secret",
    "without": "without",
}
_PATH_FLAGS = {"policy": "policy", "state_dir": "state-dir", "cgroup_parent": "cgroup-parent"}
_LIMIT_FLAGS = {name: name.replace("_", "-") for name in Limits.__annotations__} | {"output": "output-limit"}
_STOP_TIMEOUT = 30


class Engine:
    """The process is spawned at once. Only `address` waits for it to be ready."""

    def __init__(self, options: Mapping[str, Any], limits: Mapping[str, Any]) -> None:
        command = [find_binary(), "engine", "--json", f"--parent={os.getpid()}", *as_flags(options, limits)]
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
        self._handshake: dict[str, Any] = {}
        self._socket = ""
        self.stop = weakref.finalize(self, _stop, self._process, os.getpid(), self._handshake, self._log)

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
                if not self._handshake:
                    self._handshake.update(self._read_handshake())
                if "socket" in self._handshake and not self.is_ready:
                    self._socket = self._pin_socket(Path(self._handshake["socket"]))
        if not self.is_ready:
            self.stop()
            raise from_envelope(self._handshake)
        return self._socket, self._handshake["key"]

    def _pin_socket(self, socket: Path) -> str:
        """Returns a path to the socket through a descriptor of its folder.

        Once the engine has ended, another user could make a folder of the same name and impersonate it.
        """
        try:
            folder = os.open(socket.parent, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
            weakref.finalize(self, os.close, folder).atexit = False
            # An async client may get here long after the handshake, when the folder has been replaced.
            if os.fstat(folder).st_uid != os.geteuid():
                raise PermissionError("its folder is another user's")
        except OSError as error:
            raise UnavailableError(f"cannot talk to the local engine: {error}") from error
        return f"/proc/self/fd/{folder}/{socket.name}"

    def _read_handshake(self) -> Any:
        assert self._process.stdout
        try:
            if line := self._process.stdout.readline():
                return json.loads(line)
            status = self._process.wait()
            self._log.seek(0)
            stderr = self._log.read(2000).decode(errors="replace").strip()
        except ValueError as error:
            # Closing the client from another thread closes these files.
            return {"error": {"code": "unavailable", "message": f"the engine did not start: {error}"}}
        return {"error": {"code": "unavailable", "message": f"the engine ended with {status}: {stderr}"}}


def _stop(process: "subprocess.Popen[bytes]", owner: int, handshake: dict[str, Any], log: IO[bytes]) -> None:
    if os.getpid() != owner:
        return
    assert process.stdin and process.stdout
    # Closing stdin is not enough, because a forked child may hold the pipe open. So write a byte too.
    with contextlib.suppress(BrokenPipeError), process.stdin:
        if process.poll() is None:
            process.stdin.write(b"\n")
    try:
        process.wait(_STOP_TIMEOUT)
    except subprocess.TimeoutExpired:
        process.kill()
    if process.wait() != 0 and "socket" in handshake:
        # It was killed before it could remove its own folder.
        shutil.rmtree(Path(handshake["socket"]).parent, ignore_errors=True)
    process.stdout.close()
    log.close()


def find_binary() -> str:
    """The `stockade` command that was installed with this package, never another version from the PATH."""
    candidates = []
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        files = importlib.metadata.files("stockade") or []
        candidates = [Path(file.locate()) for file in files if file.parts[-2:] == ("bin", "stockade")]
    # Where `pip install --target` puts it.
    candidates.append(Path(__file__).parents[1] / "bin/stockade")
    for candidate in candidates:
        if candidate.is_file():
            return str(candidate.resolve())
    raise with_hint(UnavailableError, "the stockade command is missing", "Install the package again with pip")


def _venv(named: object) -> str:
    if named is None:
        return sys.prefix
    folder = Path(as_str("venv", named)).absolute()
    if not (folder / "bin/python3").exists():
        raise invalid_argument(
            "venv", f"{str(folder)!r} has no bin/python3. Name a venv, or a prefix such as /usr"
        )
    return str(folder)


def as_flags(options: Mapping[str, Any], limits: Mapping[str, Any]) -> list[str]:
    flags = [f"--{_LIMIT_FLAGS[name]}={value}" for name, value in check_options(limits, Limits).items()]
    for layer in as_str_list("without", options.get("without", [])):
        if layer not in ("cgroup", "landlock"):
            raise with_hint(
                InvalidRequestError,
                f"{layer!r} cannot be waived",
                "Only these can: cgroup, landlock",
                "without",
            )
    for name, value in options.items():
        if name in _LIST_FLAGS:
            flags += [f"--{_LIST_FLAGS[name]}={one}" for one in as_str_list(name, value)]
        elif name in _PATH_FLAGS:
            flags.append(f"--{_PATH_FLAGS[name]}={as_str(name, value)}")
    allow_registries = options.get("allow_registries", False)
    if not isinstance(allow_registries, bool):
        raise invalid_argument("allow_registries", "give True or False")
    return [*flags, "--allow-registries"] if allow_registries else flags
