"""Forwarded ports and addresses for browsers."""

import asyncio
import logging
import os
import socket
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from support import HOST, WAIT_TIMEOUT, refused, wait_until

import stockade

# It answers only after the client's half-close, with the request reversed.
SERVER = """
import socketserver

class Reverse(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"!")
        self.wfile.write(self.rfile.read()[::-1])

socketserver.ThreadingTCPServer.request_queue_size = 100
server = socketserver.ThreadingTCPServer(("127.0.0.1", 8000), Reverse)
print("up", flush=True)
server.serve_forever()
"""


def serving(sandbox):
    assert sandbox.start(code=SERVER).read(wait=WAIT_TIMEOUT).stdout.startswith("up")
    return sandbox


def connect(forward):
    connection = socket.create_connection(("127.0.0.1", forward.port), WAIT_TIMEOUT)
    try:
        assert connection.recv(1) == b"!"
    except BaseException:
        connection.close()
        raise
    return connection


def exchange(forward, data):
    with connect(forward) as connection, connection.makefile("rb") as answer:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return answer.read()


def is_listening(forward):
    """Asks the kernel's table, since the port may be someone else's by now."""
    with open("/proc/net/tcp") as table:
        return f"0100007F:{forward.port:04X} 00000000:0000 0A" in table.read()


def has_forward_threads():
    return any(thread.name == "stockade-forward" for thread in threading.enumerate())


def test_connections_in_parallel_carry_every_byte(devbox):
    requests = [os.urandom(size) for size in (0, 1, 3 << 20, *[70_000] * 9)]
    with serving(devbox).forward(8000) as forward, ThreadPoolExecutor(12) as pool:
        assert is_listening(forward) and forward.url == f"http://127.0.0.1:{forward.port}"
        assert list(pool.map(lambda data: exchange(forward, data), requests)) == [
            one[::-1] for one in requests
        ]
        held = connect(forward)
    assert not is_listening(forward)
    with held, pytest.raises(ConnectionResetError):
        held.recv(1)
    with devbox.forward(8000, local_port=forward.port) as again:
        assert again.port == forward.port and exchange(again, b"ab") == b"ba"
    wait_until(lambda: not has_forward_threads())


def test_a_forward_outlasts_a_refusal_and_ends_with_its_sandbox(devbox, caplog):
    forward = devbox.forward(8000)
    with caplog.at_level(logging.INFO, "stockade"), pytest.raises(ConnectionResetError):
        connect(forward)
    assert "8000" in caplog.text
    serving(devbox)
    assert exchange(forward, b"ab") == b"ba"
    for field, call in [
        ("port", lambda: devbox.forward(0)),
        ("port", lambda: devbox.forward("80")),
        ("local_port", lambda: devbox.forward(80, local_port=forward.port)),
    ]:
        assert refused(call).field == field
    devbox.close()
    assert not is_listening(forward)
    assert refused(lambda: devbox.forward(8000)).code == "not_found"


def test_a_forward_ends_with_its_client_or_when_another_stops_its_sandbox(devbox_service):
    with stockade.Client(**devbox_service) as owner, owner.sandbox() as sandbox:
        with stockade.Client(**devbox_service) as other:
            forward = other.sandboxes()[-1].forward(8000)
        assert not is_listening(forward)
        with stockade.Client(**devbox_service) as other:
            forward = other.sandboxes()[-1].forward(8000)
            sandbox.close()
            with pytest.raises(ConnectionResetError):
                connect(forward)
            assert not is_listening(forward)


def test_connections_over_the_cap_are_refused(monkeypatch, caplog):
    monkeypatch.setattr("stockade._forward.MAX_CONNECTIONS", 2)
    with stockade.Client(**HOST) as client:
        forward = serving(client.sandbox()).forward(8000)
        with connect(forward), connect(forward), pytest.raises(ConnectionResetError):
            connect(forward)
    assert "it has 2 already" in caplog.text


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_does_not_end_its_parents_forward():
    with stockade.Client(**HOST) as client, serving(client.sandbox()).forward(8000) as forward:
        if (child := os.fork()) == 0:
            try:
                forward.close()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert exchange(forward, b"ab") == b"ba"


def test_a_cancelled_task_ends_its_forward():
    async def hold(sandbox, made):
        async with sandbox.forward(8000) as forward:
            made.set_result(forward)
            await asyncio.Event().wait()

    async def main():
        async with stockade.AsyncClient(**HOST) as client, client.sandbox() as sandbox:
            await (await sandbox.start(code=SERVER)).read(wait=WAIT_TIMEOUT)
            task = asyncio.create_task(hold(sandbox, made := asyncio.Future()))
            # This blocks the caller's event loop, which the forward does not need.
            assert exchange(forward := await made, b"ab") == b"ba"
            while task.cancel():
                await asyncio.sleep(0)
            assert not is_listening(forward)

    asyncio.run(main())


def test_an_address_needs_no_key(devbox_service):
    with stockade.Client(**devbox_service) as client, client.sandbox() as sandbox:
        sandbox.write_file("page", "reached")
        sandbox.start("python3 -u -m http.server -b 127.0.0.1 8000").read(wait=WAIT_TIMEOUT)
        address = sandbox.address(8000, expires_in="10m")
        assert timedelta(0) < address.expires - datetime.now(UTC) < timedelta(minutes=11)
        assert address.url not in repr(address)
        host = urllib.parse.urlsplit(address.url).netloc
        request = urllib.request.Request(f"{devbox_service['url']}/page", headers={"Host": host})
        with urllib.request.urlopen(request) as answer:
            assert answer.read() == b"reached"
    with stockade.Client(**HOST) as client:
        assert refused(lambda: client.sandbox().address(8000)).code == "permission_denied"
