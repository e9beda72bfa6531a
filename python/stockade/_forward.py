"""A local port whose connections reach a port in a sandbox, each through a WebSocket of its own.

Each forward has a thread with an event loop, so it works whatever its caller is doing, in either client.
"""

import asyncio
import errno
import logging
import os
import socket
import struct
import threading
from contextlib import suppress
from typing import Any

from websockets.asyncio import client as websockets
from websockets.exceptions import ConnectionClosed

from . import _events, _sockets
from ._calls import CHUNK_SIZE, SandboxCalls
from ._errors import InvalidRequestError, NotFoundError, StockadeError, with_hint
from ._link import Link
from ._options import as_int
from ._websocket import AsyncConnection

MAX_CONNECTIONS = 256
_ACCEPT_RETRY_DELAY = 0.1
_log = logging.getLogger("stockade")


class _SandboxGone(Exception):
    pass


class _Tunnel(AsyncConnection):
    async def handshake(self, *args: Any, **kwargs: Any) -> None:
        try:
            await super().handshake(*args, **kwargs)
        except NotFoundError:
            # A port on which nothing listens has the same code, with a 502.
            if self.response and self.response.status_code == 404:
                raise _SandboxGone from None
            raise


class Forwarder:
    port: int
    """The local one."""
    url: str
    """`http://127.0.0.1:PORT`"""

    def __init__(self, link: Link[Any], sandbox: SandboxCalls, port: int, local_port: int) -> None:
        self._link, self._pid = link, os.getpid()
        self._route = f"{sandbox._route}/tunnel?port={as_int('port', port, 1, 65535)}"
        self._listener = _listen(as_int("local_port", local_port, 0, 65535))
        self._listener_lock = threading.Lock()
        self.port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        try:
            link.forwards[self._end] = sandbox.id
            threading.Thread(target=self._run, name="stockade-forward", daemon=True).start()
            # This fails if the client was closed meanwhile, and so has missed this forward.
            link.wait_until_ready()
        except BaseException:
            self._end()
            raise

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.url}>"

    def _end(self) -> None:
        """Never waits, so no cancellation can interrupt it. The thread ends when its accept(2) fails."""
        if os.getpid() == self._pid:
            with self._listener_lock, suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
            self._link.forwards.pop(self._end, None)

    def _run(self) -> None:
        try:
            # At its end, this cancels the connections' tasks.
            asyncio.run(self._accept())
        finally:
            self._end()
            with self._listener_lock:
                self._listener.close()

    async def _accept(self) -> None:
        tasks: set[asyncio.Task[None]] = set()
        while True:
            try:
                local, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError as error:
                if error.errno == errno.EINVAL:
                    return
                # For example, the process is out of descriptors.
                await asyncio.sleep(_ACCEPT_RETRY_DELAY)
                continue
            _sockets.register(local)
            _reset_on_close(local, True)
            if len(tasks) >= MAX_CONNECTIONS:
                _log.warning("%s refused a connection: it has %d already", self.url, MAX_CONNECTIONS)
                local.close()
                continue
            task = asyncio.create_task(self._serve(local))
            tasks.add(task)
            task.add_done_callback(tasks.discard)
            task.add_done_callback(lambda _, local=local: local.close())  # type: ignore[misc]

    async def _serve(self, local: socket.socket) -> None:
        try:
            with self._link.translate_errors(OSError):
                tunnel = await self._link.websocket(websockets, _Tunnel, self._route)
        except _SandboxGone:
            self._end()
        except StockadeError as error:
            # Callers poll a server that is starting.
            level = logging.INFO if isinstance(error, NotFoundError) else logging.WARNING
            _log.log(level, "%s refused a connection: %s", self.url, error)
        else:
            await _relay(local, tunnel)


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port), backlog=MAX_CONNECTIONS)
    except OSError as error:
        why = f"cannot listen on 127.0.0.1:{port}: {os.strerror(error.errno or 0)}"
        raise with_hint(
            InvalidRequestError, why, "Choose another local_port, or 0 for a free one", "local_port"
        ) from error
    listener.setblocking(False)
    _sockets.register(listener)
    return listener


def _reset_on_close(local: socket.socket, resets: bool) -> None:
    """A plain close would make a stream that was cut short look whole."""
    local.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))


async def _relay(local: socket.socket, tunnel: websockets.ClientConnection) -> None:
    try:
        local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        async with asyncio.TaskGroup() as group:
            sending = group.create_task(_send(local, tunnel))
            await _receive(local, tunnel)
            sending.cancel()
    except* (OSError, ConnectionClosed):
        pass
    finally:
        tunnel.transport.abort()


async def _send(local: socket.socket, tunnel: websockets.ClientConnection) -> None:
    # What the server wrote before the tunnel closed still has to be received.
    with suppress(ConnectionClosed):
        while data := await asyncio.get_running_loop().sock_recv(local, CHUNK_SIZE):
            await tunnel.send(data)
            # Neither call yields while it can go on, and the other connections need their turn.
            await asyncio.sleep(0)
        await tunnel.send(_events.message("eof"))


async def _receive(local: socket.socket, tunnel: websockets.ClientConnection) -> None:
    async for message in tunnel:
        if isinstance(message, bytes):
            await asyncio.get_running_loop().sock_sendall(local, message)
        else:
            _reset_on_close(local, False)
            local.shutdown(socket.SHUT_WR)
