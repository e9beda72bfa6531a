"""Serves the current folder over HTTP or TLS on 127.0.0.2, and logs each connection.

usage: server.py LOG [PEM]. It prints its port, and ends with its standard input.
"""

import http.server
import ssl
import sys
import threading

log, *pem = sys.argv[1:]


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/to/"):
            self.send_response(302)
            self.send_header("Location", self.path.removeprefix("/to/"))
            self.end_headers()
        else:
            super().do_GET()

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    def server_bind(self):
        # The usual one looks up the address's name.
        self.socket.bind(self.server_address)

    def finish_request(self, request, address):
        with open(log, "a") as file:
            file.write("connection\n")
        if pem:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*pem)
            request = context.wrap_socket(request, server_side=True)
        with request:
            super().finish_request(request, address)

    def handle_error(self, *_):
        pass


server = Server(("127.0.0.2", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(server.socket.getsockname()[1], flush=True)
sys.stdin.read()
