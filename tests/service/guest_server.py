"""A server for the tests of ports. Port 8000 speaks HTTP, and port 8001 answers with all of its input once that ends."""

import base64
import hashlib
import json
import socketserver
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Http(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        if self.path == "/socket":
            key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
            accept = base64.b64encode(hashlib.sha1(key.encode()).digest())
            self.wfile.write(b"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: websocket\r\n")
            self.wfile.write(b"Sec-WebSocket-Accept: " + accept + b"\r\n\r\n")
            while head := self.rfile.read(6):
                text = bytes(
                    byte ^ head[2 + at % 4] for at, byte in enumerate(self.rfile.read(head[1] & 127))
                )
                self.wfile.write(bytes([head[0], len(text)]) + text)
            return
        self.describe(b"")

    def do_PUT(self) -> None:
        self.describe(self.rfile.read(int(self.headers["Content-Length"])))

    def do_POST(self) -> None:
        """The body is the whole answer."""
        self.wfile.write(self.rfile.read(int(self.headers["Content-Length"])))
        self.close_connection = True

    def do_PATCH(self) -> None:
        """Each chunk goes back as it comes."""
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        while line := self.rfile.readline():
            self.wfile.write(line)

    def describe(self, body: bytes) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        answer = json.dumps({"path": self.path, "headers": headers, "length": len(body)}).encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n")
        self.wfile.write(b"Content-Length: %d\r\n\r\n%b" % (len(answer), answer))


class Echo(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        self.wfile.write(self.rfile.read())


echo = socketserver.ThreadingTCPServer(("127.0.0.1", 8001), Echo)
threading.Thread(target=echo.serve_forever).start()
http = ThreadingHTTPServer(("127.0.0.1", 8000), Http)
print("ready")
http.serve_forever()
