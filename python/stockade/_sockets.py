"""TCP keepalive and fork safety for every socket, whether httpx2 or websockets opened it."""

import contextlib
import os
import socket
from collections.abc import Mapping
from typing import Any

# The policy bounds a job's time, so a read has no timeout. Keepalive detects a host that has gone.
_KEEPALIVE = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5),
]

# By descriptor. An entry outlasts its socket, so its stat result tells whether the number has been reused.
_registered: dict[int, os.stat_result] = {}


def register(connection: socket.socket) -> None:
    # One that has failed already is reported by its next use.
    with contextlib.suppress(OSError):
        _registered[connection.fileno()] = os.fstat(connection.fileno())
        if connection.family != socket.AF_UNIX:
            for option in _KEEPALIVE:
                connection.setsockopt(*option)


def trace(event: str, details: Mapping[str, Any]) -> None:
    """The callback for httpcore's `trace` extension, which shows each new socket."""
    if event in ("connection.connect_tcp.complete", "connection.connect_unix_socket.complete"):
        register(details["return_value"].get_extra_info("socket"))


async def async_trace(event: str, details: Mapping[str, Any]) -> None:
    trace(event, details)


def _disconnect_after_fork() -> None:
    """Disconnecting is what kills a job, and a forked child's copy of the socket would keep it connected."""
    for number, status in _registered.items():
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(number), status):
                # Replaced and not closed, because the child's copy of the socket object will close it later.
                with socket.socket(socket.AF_UNIX) as unconnected:
                    os.dup2(unconnected.fileno(), number, inheritable=False)
    _registered.clear()


os.register_at_fork(after_in_child=_disconnect_after_fork)
