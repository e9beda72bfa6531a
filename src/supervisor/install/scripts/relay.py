"""Holds the indexes' credentials, so that no package manager and no install script ever has them.

Each line of its input is an index's URL and the value of its Authorization header, which may be empty. It answers
with one line: the local origins that stand for them. It sends nothing but GET.

With no argument, it is a command of its own in the install sandbox. With one, it is alone in a sandbox, and serves
another's guest, which knows the index by that host name.
"""

import contextlib
import http.server
import re
import shutil
import sys
import threading
import urllib.error
import urllib.parse
import urllib.request

ALIAS = sys.argv[1] if len(sys.argv) > 1 else None
ADDRESS = "127.0.0.1" if ALIAS else "127.0.1.1"
PR_SET_DUMPABLE = 4
MAX_LINKS = 200_000
LINK = re.compile(rb"""["']([^"'#?\s<>]+\.(?:whl|gz|bz2|tgz|zip|crate))[#?"']""")
# A page is held whole while it is rewritten.
PAGE_SLOTS = threading.Semaphore(2)
PACKAGE_FILE = re.compile(
    r"(\.(whl|tar\.gz|tar\.bz2|tgz|zip|crate)(\.metadata)?|/\d+\.\d+\.[^/]+/download)\Z"
)


def is_beneath(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def is_download(url: str, index_path: str, linked: set[int]) -> bool:
    """The index's host may serve more to these credentials, such as its API and other projects' archives."""
    path, index_path = urllib.parse.unquote(url.partition("?")[0]), urllib.parse.unquote(index_path)
    # A server might read the first as another path. The second is npm's API for accounts and tokens.
    if re.search(r"/\.\.|[;\\%#?\x00-\x1f]", path) or re.search(
        r"/-/+(npm|user|whoami|org|team)/", f"{path}/"
    ):
        return False
    # A lock file names a package's file with no page before it. Most indexes keep those beside their pages.
    beside = index_path.rstrip("/").rpartition("/")[0]
    is_known = is_beneath(path, beside) or hash(path) in linked
    return is_beneath(path, index_path) or (is_known and bool(PACKAGE_FILE.search(path)))


def serve(url: str, authorization: str) -> str:
    scheme, host, index_path, *_ = urllib.parse.urlsplit(url)
    origin = f"{scheme}://{host}"
    usual_port = "(?::443)?" if scheme == "https" else "(?::80)?"
    # An index may repeat the credentials in its links.
    spelled = re.compile(rf"{scheme}://(?:[^/@\s\"]*@)?{re.escape(host)}{usual_port}(?=/)".encode())
    # With no handler for redirects, the client follows them, and another host gets no credentials.
    opener = urllib.request.OpenerDirector()
    for kind in (urllib.request.ProxyHandler, urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
        opener.add_handler(kind())

    # The hashes of the paths that the index has led to.
    linked: set[int] = set()

    def remember(page: str, links: list[bytes]) -> None:
        if len(linked) > MAX_LINKS:
            linked.clear()
        for link in links:
            with contextlib.suppress(ValueError):
                path = urllib.parse.urlsplit(urllib.parse.urljoin(page, link.decode())).path
                linked.update(hash(urllib.parse.unquote(path) + end) for end in ("", ".metadata"))

    def redacted(text: bytes) -> bytes:
        return text.replace(authorization.split()[-1].encode(), b"***") if authorization.strip() else text

    def local(text: bytes) -> bytes:
        # cargo would ask for a token of its own.
        text = re.sub(rb'("auth-required"\s*:\s*)true', rb"\1false", text)
        # A link to another host, or with another scheme, may have the password too.
        text = re.sub(rb"(?<=://)[^/@\s\"':]*:[^/@\s\"']*@", b"", text)
        return redacted(spelled.sub((f"http://{ALIAS}" if ALIAS else own).encode(), text))

    class Handler(http.server.BaseHTTPRequestHandler):
        def log_message(self, format: str, *args: object) -> None:
            """Nobody reads it, and a full pipe would stop the relay."""

        def refuse(self) -> None:
            # A body that was left unread would reset the connection before the client had the answer.
            self.rfile.read(min(int(self.headers.get("Content-Length", "0")), 1 << 20))
            self.send_error(405, "stockade: this index is open for downloads only")

        do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = refuse

        def do_GET(self) -> None:
            if ALIAS and not is_download(self.path, index_path, linked):
                self.send_error(403, "stockade: that is neither in the index nor a package's file")
                return
            headers = {"Accept": self.headers.get("Accept", "*/*")}
            if authorization:
                headers["Authorization"] = authorization
            try:
                # The slash keeps a path from changing the host.
                request = urllib.request.Request(f"{origin}/{self.path.lstrip('/')}", headers=headers)
                answer = opener.open(request, timeout=60)
            except urllib.error.URLError as error:
                self.send_error(502, ascii(f"{host}: {error.reason}"))
                return
            with answer:
                kind = answer.headers.get("Content-Type", "")
                is_page = re.search("json|html|xml", kind, re.IGNORECASE) or self.path.endswith(
                    "/config.json"
                )
                is_text = is_page or kind.lower().startswith("text/")
                self.send_response(answer.status)
                self.send_header("Content-Type", kind)
                if "Location" in answer.headers:
                    remember(self.path, [answer.headers["Location"].encode()])
                    self.send_header("Location", local(answer.headers["Location"].encode()).decode())
                if answer.status == 200 and not is_text and "Content-Length" in answer.headers:
                    self.send_header("Content-Length", answer.headers["Content-Length"])
                self.end_headers()
                # An error's page may quote the request.
                if answer.status == 200 and is_text:
                    with PAGE_SLOTS:
                        text = answer.read()
                        remember(self.path, LINK.findall(text) if is_page and ALIAS else [])
                        # Other text may have a hash, as a wheel's metadata does, so its links stay.
                        self.wfile.write((local if is_page else redacted)(text))
                elif answer.status == 200:
                    shutil.copyfileobj(answer, self.wfile)

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, request: object, client_address: object) -> None:
            """The client sees its connection close."""

    server = Server((ADDRESS, 0), Handler)
    own = f"http://{ADDRESS}:{server.server_port}"
    threading.Thread(target=server.serve_forever).start()
    return own


# Landlock keeps the other commands out of this one's memory. This does too, where that is waived.
with contextlib.suppress(ImportError):
    import ctypes

    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)

origins = [serve(*line.rstrip("\n").split(" ", 1)) for line in sys.stdin]
sys.stdout.write(" ".join(origins) + "\n")
sys.stdout.flush()
# Python starts no thread once the main one has ended.
threading.Event().wait()
