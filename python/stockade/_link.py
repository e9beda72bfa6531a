"""Where a client's requests go, and the settings of its HTTP and WebSocket connections."""

import ipaddress
import logging
import os
import ssl
import threading
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import httpx2

from ._engine import Engine
from ._errors import UnauthorizedError, UnavailableError, invalid_argument, translate_errors, with_hint
from ._options import LocalOptions, as_limits, as_str, check_options
from ._thread_pool import ThreadPool
from ._websocket import NoDebugLogger

Pool = TypeVar("Pool", httpx2.Client, httpx2.AsyncClient)

_CONNECT_TIMEOUT = 10
_MAX_SOCKET_PATH = 107


@dataclass
class _Background:
    """One process's threads for create and delete requests, the HTTP client that they share, and its forwards."""

    thread_pools: dict[str, ThreadPool] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)
    http: httpx2.Client | None = None
    users: int = 0
    forwards: dict[Callable[[], None], str] = field(default_factory=dict)

    def close_if_unused(self) -> None:
        with self.lock:
            if self.http and not self.users:
                self.http.close()
                self.http = None


class Link(Generic[Pool]):
    def __init__(
        self,
        http_classes: tuple[Callable[..., Pool], Callable[..., object]],
        url: str | None,
        key: str | None,
        policy: object,
        limits: object,
        local: Mapping[str, Any],
    ) -> None:
        self._http_classes: tuple[Callable[..., Pool], Callable[..., object]] = http_classes
        self._pools: dict[int, Pool] = {}
        self._backgrounds: dict[int, _Background] = {}
        self._is_closed = False
        self.engine: Engine | None = None
        self.defaults: dict[str, Any] = {}
        """The `policy` and `limits` of new sandboxes. A local engine has them built in."""
        self._base, self._socket, self._key = "http://localhost", "", ""
        self._proxy: str | None = None
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        local = check_options(local, LocalOptions)
        self.is_persistent = url is not None or "state_dir" in local
        """Whether sandboxes or snapshots can outlast the client."""
        if url is None:
            if key is not None:
                raise invalid_argument("key", "it goes with a url. Give both for a service, or neither")
            self.engine = Engine(local if policy is None else local | {"policy": policy}, as_limits(limits))
            self._peer = "the local engine, which may have been killed"
            return
        for name in local:
            raise invalid_argument(name, "it is for a local engine. A service's operator sets it")
        self._parse_url(as_str("url", url))
        self._key = as_str("key", os.environ.get("STOCKADE_API_KEY", "") if key is None else key).strip()
        if not (self._key and self._key.isascii() and self._key.isprintable()):
            raise UnauthorizedError("give the service's key, or set STOCKADE_API_KEY", "key")
        self.defaults = {"limits": as_limits(limits)}
        if policy is not None:
            self.defaults["policy"] = as_str("policy", policy)

    def _parse_url(self, url: str) -> None:
        self._peer = url
        if url.startswith("unix:") and url != "unix:":
            self._socket = _absolute_socket_path(url.removeprefix("unix:"))
            return
        try:
            parts = urllib.parse.urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.port != 0 and bool(httpx2.URL(url).host)
        except (ValueError, httpx2.InvalidURL):
            is_valid = False
        if not is_valid or parts.query or parts.fragment or "@" in parts.netloc:
            raise invalid_argument("url", "write http://HOST:PORT, https://HOST or unix:PATH")
        self._base = parts.geturl().rstrip("/")
        if parts.scheme == "https":
            self._tls.load_default_certs()
            # Plain HTTP never goes through a proxy, which could read the key.
            self._proxy = _proxy_for(parts)

    def translate_errors(self, *others: type[Exception]) -> AbstractContextManager[None]:
        return translate_errors(self._peer, *others)

    def wait_until_ready(self) -> None:
        """Waits for a local engine that is starting."""
        if self._is_closed:
            raise with_hint(UnavailableError, "the client is closed", "Make another")
        if self.engine:
            self._socket, self._key = self.engine.address()

    @property
    def http(self) -> Pool:
        """A forked child gets its own HTTP client, or it would read its parent's responses."""
        self.wait_until_ready()
        if (pid := os.getpid()) not in self._pools:
            self._pools.setdefault(pid, self._connect(*self._http_classes))
        return self._pools[pid]

    def thread_pool(self, kind: str) -> ThreadPool:
        """Each kind of work has its own, so that slow creations hold up no deletion."""
        return self._background.thread_pools.setdefault(kind, ThreadPool())

    @property
    def forwards(self) -> dict[Callable[[], None], str]:
        """What ends each of this process's forwards, with the id of its sandbox."""
        return self._background.forwards

    def end_forwards(self, sandbox: str | None = None) -> None:
        for end, owner in self.forwards.copy().items():
            if sandbox in (None, owner):
                end()

    @contextmanager
    def blocking_http(self) -> Iterator[httpx2.Client]:
        """The background threads have their own, so that a deletion never queues behind the jobs that it ends."""
        background = self._background
        with background.lock:
            http = background.http = background.http or self._connect(httpx2.Client, httpx2.HTTPTransport)
            background.users += 1
        try:
            yield http
        finally:
            with background.lock:
                background.users -= 1
            if self._is_closed:
                background.close_if_unused()

    def new_async_http(self) -> httpx2.AsyncClient:
        self.wait_until_ready()
        http: httpx2.AsyncClient = self._connect(httpx2.AsyncClient, httpx2.AsyncHTTPTransport)
        return http

    @property
    def _background(self) -> _Background:
        return self._backgrounds.setdefault(os.getpid(), _Background())

    def _connect(self, client: Callable[..., Any], transport: Callable[..., object]) -> Any:
        # Well under the usual limit on descriptors. More requests than this wait their turn.
        limits = httpx2.Limits(max_connections=512, max_keepalive_connections=16)
        return client(
            base_url=self._base,
            headers=self._headers(),
            timeout=httpx2.Timeout(None, connect=None if self._socket else _CONNECT_TIMEOUT),
            transport=transport(verify=self._tls, proxy=self._proxy, limits=limits, uds=self._socket or None),
            trust_env=False,
        )

    def websocket(self, library: Any, kind: type, route: str) -> Any:
        """Connects with `library`, which is the sync or the asyncio client module of `websockets`."""
        self.wait_until_ready()
        uri = "ws" + self._base.removeprefix("http") + route
        options = {
            "additional_headers": self._headers(),
            "create_connection": kind,
            "logger": NoDebugLogger(logging.getLogger("websockets.client")),
            "compression": None,
            # The result holds the output, which the policy bounds.
            "max_size": None,
            # The service reads nothing while a command's input is backed up.
            "ping_interval": None,
            "close_timeout": 1,
        }
        if self._socket:
            return library.unix_connect(self._socket, uri, **options)
        tls = self._tls if uri.startswith("wss:") else None
        return library.connect(uri, ssl=tls, proxy=self._proxy, **options)

    def release(self) -> Pool | None:
        """Refuses further requests, and returns this process's connections for closing."""
        self._is_closed = True
        self.end_forwards()
        self._background.close_if_unused()
        return self._pools.pop(os.getpid(), None)

    def _headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._key}"}


def _absolute_socket_path(socket: str) -> str:
    """Keeps a later chdir from sending the key to another socket. A long path stays relative."""
    with suppress(OSError):
        absolute = os.path.join(os.getcwd(), socket)
        if len(os.fsencode(absolute)) <= _MAX_SOCKET_PATH and not socket.startswith("\0"):
            return absolute
    return socket


def _proxy_for(service: urllib.parse.SplitResult) -> str | None:
    configured = urllib.request.getproxies().get("https")
    if not configured or _is_loopback(service.hostname or "") or urllib.request.proxy_bypass(service.netloc):
        return None
    url = configured if "://" in configured else f"http://{configured}"
    with suppress(ValueError, httpx2.InvalidURL):
        proxy = urllib.parse.urlsplit(url)
        has_both_or_neither = (proxy.username is None) == (proxy.password is None)
        if (
            proxy.scheme in ("http", "https")
            and proxy.port != 0
            and httpx2.URL(url).host
            and has_both_or_neither
        ):
            return f"{proxy.scheme}://{proxy.netloc}"
    # httpx2's and websockets' own errors would quote the proxy's password.
    why = "https_proxy is not http://[USER:PASSWORD@]HOST:PORT"
    raise with_hint(UnavailableError, why, "Correct it, or add the service to no_proxy")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
