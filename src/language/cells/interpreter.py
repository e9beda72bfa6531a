"""Takes cells, runs them and answers them."""

from __future__ import annotations

import _thread
import builtins
import contextlib
import io
import linecache
import os
import signal
import struct
import sys
import types

from . import files, imports
from .evaluator import Evaluator
from .forms import forms_in, forms_of
from .order import Order
from .reply import MAX_DISPLAYS, MAX_REPLY, Reply, encoded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any


@contextlib.contextmanager
def environment(variables: str) -> Iterator[None]:
    """Sets a request's variables, and puts the old values back afterwards."""
    new = dict(pair.split("=", 1) for pair in variables.split("\0")[:-1])
    old = {name: os.environ[name] for name in new if name in os.environ}
    os.environ.update(new)
    yield
    for name in new:
        os.environ.pop(name, None)
    os.environ.update(old)


class DisplayHandle:
    """What display() returns when it is given an id. An update is one more display."""

    def __init__(self, display: object) -> None:
        self.display = self.update = display


class Interpreter:
    def __init__(self) -> None:
        # With room for a whole reply, so that an interrupt can delay the rest of a part but never lose it.
        self.replies = os.fdopen(int(sys.argv.pop()), "wb", MAX_REPLY + 4096)
        self.order = Order(self.replies.fileno())
        self.lock = _thread.RLock()
        self.number = 0
        os.set_inheritable(self.replies.fileno(), False)
        self.requests = os.fdopen(os.dup(0), "rb")
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        self.pid = os.getpid()
        self.reply = Reply(0)
        self.is_in_cell = False
        # While this is a list, displays go to it and not to the reply.
        self.captured: list[tuple[str, list[tuple[bytes, bytes]]]] | None = None
        self.before_cell: Callable[[], None] | None = None
        self.site = imports.Site()
        # A real module, so that what cells define can be pickled.
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        self.variables = vars(main)
        self.variables["__builtins__"] = builtins
        self.evaluator = Evaluator(self.variables)
        vars(builtins).update(display=self.display, __magic__=self.magic)
        imports.install(self)
        sys.argv = [""]
        sys.path.insert(0, "")

    def serve(self) -> None:
        signal.signal(signal.SIGINT, self.interrupt)
        self.send()
        while head := self.wait():
            number, text_limit, is_streamed, variables, length = struct.unpack("<IIIII", head)
            with self.lock:
                self.number, self.reply = number, Reply(text_limit)
                self.order.switch(bool(is_streamed))
            with environment(self.requests.read(variables).decode()):
                self.run(f"<cell {number}>", self.requests.read(length).decode())
            self.send()

    def wait(self) -> bytes:
        # A cell's alarm may go off after it, with a handler that raises.
        for _ in range(1000):
            with contextlib.suppress(Exception):
                return self.requests.read(20)
        return b""

    def send(self) -> None:
        with self.lock:
            self.write_part(self.reply.body + (struct.pack("<cI", b"X", 0) if self.reply.is_cut else b""))

    def write_part(self, body: bytearray) -> None:
        self.replies.write(struct.pack("<II", self.number, len(body)) + body)
        self.replies.flush()

    def interrupt(self, *_: object) -> None:
        if self.is_in_cell or os.getpid() != self.pid:
            raise KeyboardInterrupt

    def magic(self, name: str, arguments: str, body: str | None = None) -> object:
        """What syntax.py turns a magic or a shell command into."""
        from . import magics

        return magics.call(magics.Call(self, sys._getframe(1), name, arguments, body or ""), body is not None)

    def display(
        self, *values: Any, raw: bool = False, display_id: object = None, **_: object
    ) -> DisplayHandle | None:
        """Adds each value to the cell's result, in every form that it has. With `raw`, each is a MIME bundle."""
        for value in values:
            if self.reply.displays >= MAX_DISPLAYS:
                self.reply.is_cut = True
            elif raw and isinstance(value, dict):
                self.show(str(value.get("text/plain", "")), forms_in(value))
            else:
                self.show(repr(value), forms_of(value))
        return DisplayHandle(self.display) if display_id else None

    def show(self, text: str, forms: list[tuple[bytes, bytes]]) -> None:
        if os.getpid() != self.pid:
            return
        if self.captured is not None:
            self.captured.append((text, forms))
            return
        self.order.settle()
        with self.lock:
            reply = self.reply
            if reply.rich(b"D", text, forms) and self.order.is_on:
                body, reply.body = bytearray(b"C\0\0\0\0") + reply.body, bytearray()
                reply.sent += len(body)
                self.write_part(body)
        self.order.settle()

    def show_figures(self) -> None:
        pyplot = sys.modules.get("matplotlib.pyplot")
        if pyplot and hasattr(pyplot, "get_fignums"):
            try:
                self.display(*map(pyplot.figure, pyplot.get_fignums()))
            finally:
                pyplot.close("all")

    def run(self, name: str, code: str) -> None:
        before = files.scan()
        files.let_clock_pass(before)
        signal.signal(signal.SIGINT, self.interrupt)
        error = self.attempt(self.evaluate, name, code)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        if os.getpid() != self.pid:
            # A fork has come to the end of its cell.
            os._exit(
                error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else bool(error)
            )
        if isinstance(error, SystemExit) and error.code in (None, 0):
            error = None
        failed_figure = self.attempt(self.show_figures)
        error = failed_figure if error is None else error
        with self.lock:
            self.order.switch(False)
        if error is not None:
            self.report(error)
        files.list_files(self.reply, before)

    def attempt(self, action: Any, *args: str) -> BaseException | None:
        try:
            try:
                self.is_in_cell = True
                action(*args)
            finally:
                self.is_in_cell = False
        except BaseException as error:  # noqa: BLE001 - it becomes the result
            return error
        return None

    def report(self, error: BaseException) -> None:
        # First, so that no cut can make a failure look like a success.
        name = encoded(type(error).__name__[:200])
        self.reply.body[:0] = struct.pack("<cI", b"E", len(name)) + name
        with contextlib.suppress(BaseException):
            self.reply.error(error)

    def evaluate(self, name: str, code: str) -> None:
        linecache.cache[name] = (len(code), None, io.StringIO(code, newline=None).readlines(), name)
        self.site.refresh()
        if self.before_cell:
            self.before_cell()
        value = self.evaluator.run(name, code)
        if value is not None and os.getpid() == self.pid:
            vars(builtins)["_"] = value
            text, forms = repr(value), forms_of(value)
            with self.lock:
                self.reply.rich(b"V", text, forms)
