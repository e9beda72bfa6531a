"""The connections of `websockets`, changed to keep the key to the service and to lose no output."""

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
    """The library's debug log has each header, and so the key."""

    def isEnabledFor(self, level: int) -> bool:
        return level > logging.DEBUG and super().isEnabledFor(level)


@contextmanager
def _raise_http_errors() -> Iterator[None]:
    """If the library saw its own exception, it would follow a redirect to any host, with the key."""
    try:
        yield
    except InvalidStatus as error:
        raise from_response(error.response.status_code, bytes(error.response.body or b"")) from None


def _is_closed_by_peer(connection: socket.socket | None) -> bool:
    """The service does, after a job. A write would fail, and the library would drop what is still unread."""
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
