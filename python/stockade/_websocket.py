"""Subclasses of the `websockets` connections that never leak the key and never drop unread output."""

import logging
import select
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from websockets.asyncio import client as asyncio_client
from websockets.exceptions import InvalidStatus
from websockets.sync import client as sync_client

from . import _sockets
from ._errors import from_response


class NoDebugLogger(logging.LoggerAdapter[logging.Logger]):
    """Turns off the debug log of `websockets`, which prints every header, and so the key."""

    def isEnabledFor(self, level: int) -> bool:
        return level > logging.DEBUG and super().isEnabledFor(level)


@contextmanager
def _raise_http_errors() -> Iterator[None]:
    """Hides InvalidStatus from `websockets`, which would follow a redirect to any host, with the key."""
    try:
        yield
    except InvalidStatus as error:
        raise from_response(error.response.status_code, bytes(error.response.body or b"")) from None


def _is_closed_by_peer(connection: socket.socket | None) -> bool:
    """The service closes after a job. A write then fails, and `websockets` drops unread messages."""
    if connection is None or connection.fileno() < 0:
        return False
    watch = select.poll()
    watch.register(connection, select.POLLRDHUP)
    return bool(watch.poll(0))


class Connection(sync_client.ClientConnection):
    def handshake(self, *args: Any, **kwargs: Any) -> None:
        _sockets.register(self.socket)
        with _raise_http_errors():
            super().handshake(*args, **kwargs)

    def send_data(self) -> None:
        if _is_closed_by_peer(self.socket):
            self.protocol.data_to_send()
        else:
            super().send_data()


class AsyncConnection(asyncio_client.ClientConnection):
    async def handshake(self, *args: Any, **kwargs: Any) -> None:
        _sockets.register(self.transport.get_extra_info("socket"))
        with _raise_http_errors():
            await super().handshake(*args, **kwargs)

    def send_data(self) -> None:
        if _is_closed_by_peer(self.transport.get_extra_info("socket")):
            self.protocol.data_to_send()
        else:
            super().send_data()
