"""The stateful interpreter, which runs in the guest. cells.rs describes what it reads and writes.

It needs only the standard library, and nothing depends on its behaving: a cell can change any of this.
"""

from __future__ import annotations

import _thread
import ast
import base64
import builtins
import collections
import contextlib
import fcntl
import importlib.machinery
import io
import json
import linecache
import os
import re
import signal
import struct
import sys
import termios
import time
import traceback
import types

TYPE_CHECKING = False
if TYPE_CHECKING:
    import asyncio
    from collections.abc import Sequence
    from typing import Any

WORKSPACE = "/workspace"
MAX_REPLY = 16 << 20
# Kept free for the error and the names of files.
RESERVE = 4 << 20
MAX_TEXT = 1 << 20
MAX_DISPLAYS = 100
MAX_FRAMES = 100
MAX_FILES = 1000
MAX_SCANNED = 10_000
UNSCANNED = re.compile(r"\.|__pycache__$|node_modules$")
CLOCK_REALTIME_COARSE = 5
CO_COROUTINE = 0x80
CO_FUTURE_ANNOTATIONS = 0x1000000
FORMS = [
    (b"h", "text/html", "_repr_html_"),
    (b"m", "text/markdown", "_repr_markdown_"),
    (b"l", "text/latex", "_repr_latex_"),
    (b"s", "image/svg+xml", "_repr_svg_"),
    (b"j", "application/json", "_repr_json_"),
    (b"p", "image/png", "_repr_png_"),
    (b"g", "image/jpeg", "_repr_jpeg_"),
]


def encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


class Reply:
    """What one cell sends back, within the limits."""

    def __init__(self, text_limit: int) -> None:
        self.text_limit = min(text_limit, MAX_TEXT)
        self.body = bytearray()
        self.sent = 0
        self.displays = 0
        self.is_cut = False

    def add(self, tag: bytes, data: bytes = b"", reserve: int = 64) -> bool:
        fits = self.sent + len(self.body) + 5 + len(data) + reserve <= MAX_REPLY
        if fits:
            self.body += struct.pack("<cI", tag, len(data)) + data
        self.is_cut |= not fits
        return fits

    def text(self, text: str) -> bytes:
        data, half = encoded(text), self.text_limit // 2
        if len(data) <= self.text_limit:
            return data
        self.is_cut = True
        gap = b"\n[... %d bytes truncated ...]\n" % (len(data) - 2 * half)
        return data[:half] + gap + data[len(data) - half :]

    def rich(self, tag: bytes, text: str, forms: list[tuple[bytes, bytes]]) -> bool:
        if tag == b"D" and self.displays >= MAX_DISPLAYS:
            self.is_cut = True
            return False
        if not self.add(tag, self.text(text), RESERVE):
            return False
        self.displays += tag == b"D"
        for form, data in forms:
            self.add(form, data, RESERVE)
        return True

    def error(self, error: BaseException) -> None:
        report = traceback.TracebackException.from_exception(error)
        stack = report.stack
        first = next((n for n, frame in enumerate(stack) if frame.filename.startswith("<cell ")), len(stack))
        stack[:] = [frame for frame in stack[first:] if frame.filename != "<interpreter>"]
        frames = [(frame.filename, frame.lineno, frame.name, frame.line) for frame in stack]
        if isinstance(error, SyntaxError) and isinstance(error.lineno, int):
            frames.append((str(error.filename), error.lineno, "<module>", str(error.text or "").strip()))
        self.add(b"M", self.text(str(report)))
        self.add(b"T", self.text("".join(report.format())))
        for frame in frames[-MAX_FRAMES:]:
            self.add(b"F", b"\0".join(encoded(str(field or "")[:500]).replace(b"\0", b"") for field in frame))


def forms_of(value: Any) -> list[tuple[bytes, bytes]]:
    if isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ())):
        return [(b"p", rendered(value))]
    bundle = ask(value, "_repr_mimebundle_", include=None, exclude=None)
    forms = []
    for tag, kind, method in FORMS:
        form = bundle[kind] if isinstance(bundle, dict) and kind in bundle else ask(value, method)
        with contextlib.suppress(Exception):
            if form is None:
                continue
            if tag == b"j":
                form = json.dumps(form, allow_nan=False)
            if tag in b"pg" and isinstance(form, str):
                form = base64.b64decode(form)
            forms.append((tag, encoded(form) if isinstance(form, str) else bytes(memoryview(form))))
    return forms


def ask(value: object, method: str, **options: None) -> Any:
    """Looks at the type, because some objects answer to any name. A form that fails is left out."""
    if not hasattr(type(value), method):
        return None
    answer = None
    with contextlib.suppress(Exception):
        answer = getattr(value, method)(**options)
    return answer[0] if isinstance(answer, tuple) and answer else answer


def rendered(figure: Any) -> bytes:
    image = io.BytesIO()
    try:
        figure.savefig(image, format="png", bbox_inches="tight")
    finally:
        if "matplotlib.pyplot" in sys.modules:
            sys.modules["matplotlib.pyplot"].close(figure)
    return image.getvalue()


class PyplotHook:
    """Replaces pyplot's show() once it is imported. A backend would be lost at matplotlib.use("Agg")."""

    def __init__(self, show: object) -> None:
        self.show = show

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "matplotlib.pyplot" else None
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_replace(module: types.ModuleType) -> None:
                load(module)
                vars(module)["show"] = self.show

            vars(spec.loader)["exec_module"] = load_and_replace
        return spec


def scan() -> dict[str, tuple[int, int, int]]:
    """The workspace's regular files, nearest first, with what tells that one has changed."""
    files, folders, count = {}, collections.deque([WORKSPACE]), 0
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                count += 1
                if count > MAX_SCANNED:
                    folders.clear()
                    break
                if entry.is_file(follow_symlinks=False):
                    with contextlib.suppress(OSError):
                        facts = entry.stat()
                        files[entry.path] = (facts.st_ctime_ns, facts.st_size, facts.st_ino)
                elif entry.is_dir(follow_symlinks=False) and not UNSCANNED.match(entry.name):
                    folders.append(entry.path)
    return files


def let_clock_pass(files: dict[str, tuple[int, int, int]]) -> None:
    """Before Linux 6.13, two writes within one tick of the clock leave the same time."""
    newest = max(files.values(), default=(0,))[0]
    while 0 <= newest - time.clock_gettime_ns(CLOCK_REALTIME_COARSE) < 20_000_000:
        time.sleep(0.0005)


def is_silenced(last: ast.stmt, lines: list[str]) -> bool:
    """Whether a semicolon follows. Columns count bytes."""
    line = lines[(last.end_lineno or 1) - 1].encode()
    return line[last.end_col_offset :].lstrip().startswith(b";")


class Order:
    """Keeps what a streamed cell writes in order, by letting one pipe empty before another is written to."""

    def __init__(self, replies: int) -> None:
        self.inodes = {fd: os.fstat(fd).st_ino for fd in (1, 2, replies)}
        self.streams = (sys.stdout, sys.stderr)
        self.last: object = None
        self.is_on = False

    def switch(self, is_on: bool) -> None:
        if is_on != self.is_on:
            self.is_on, self.last = is_on, None
            for stream in self.streams:
                if is_on:
                    vars(stream)["write"] = self.writer(stream)
                else:
                    vars(stream).pop("write", None)

    def writer(self, stream: Any) -> object:
        def write(text: str) -> object:
            if self.last is not stream:
                self.settle()
                self.last = stream
            count = type(stream).write(stream, text)
            stream.flush()
            return count

        return write

    def settle(self) -> None:
        """Flushes the streams. In a streamed cell, it also waits until the supervisor has read them."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        self.last = None
        for fd in self.inodes if self.is_on else ():
            before, delay = 0, 0.00005
            # One read empties a pipe, but another process may be filling it again.
            while (now := self.unread(fd)) and now >= before:
                time.sleep(delay)
                before, delay = now, min(2 * delay, 0.02)

    def unread(self, fd: int) -> int:
        with contextlib.suppress(OSError):
            # The cell may have put a file or a pipe of its own there.
            if os.fstat(fd).st_ino == self.inodes[fd]:
                return int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder)
        return 0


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
        self.flags: int = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self.loop: asyncio.AbstractEventLoop | None = None
        # A real module, so that what cells define can be pickled.
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        self.variables = vars(main)
        self.variables["__builtins__"] = builtins
        vars(builtins)["display"] = self.display
        sys.meta_path.insert(0, PyplotHook(lambda *args, **options: self.show_figures()))
        sys.argv = [""]
        sys.path.insert(0, "")

    def serve(self) -> None:
        signal.signal(signal.SIGINT, self.interrupt)
        self.send()
        while head := self.wait():
            number, text_limit, is_streamed, length = struct.unpack("<IIII", head)
            with self.lock:
                self.number, self.reply = number, Reply(text_limit)
                self.order.switch(bool(is_streamed))
            self.run(f"<cell {number}>", self.requests.read(length).decode())
            self.send()

    def wait(self) -> bytes:
        # A cell's alarm may go off after it, with a handler that raises.
        for _ in range(1000):
            with contextlib.suppress(Exception):
                return self.requests.read(16)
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

    def display(self, *values: object, **_: object) -> None:
        """Adds each value to the cell's result, in every form that it has."""
        for value in values:
            if self.reply.displays >= MAX_DISPLAYS:
                self.reply.is_cut = True
            else:
                self.show(repr(value), forms_of(value))

    def show(self, text: str, forms: list[tuple[bytes, bytes]]) -> None:
        if os.getpid() != self.pid:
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
        before = scan()
        let_clock_pass(before)
        signal.signal(signal.SIGINT, self.interrupt)
        # The import system's listings go by a folder's time, which may not have moved since a file came.
        importlib.invalidate_caches()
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
        self.list_files(before)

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
        lines = io.StringIO(code, newline=None).readlines()
        linecache.cache[name] = (len(code), None, lines, name)
        tree = compile(code, name, "exec", self.flags | ast.PyCF_ONLY_AST, dont_inherit=True)
        assert isinstance(tree, ast.Module)
        last = tree.body[-1] if tree.body else None
        shown = None
        if isinstance(last, ast.Expr) and not is_silenced(last, lines):
            tree.body.pop()
            shown = ast.Expression(last.value)
        statements = compile(tree, name, "exec", self.flags, dont_inherit=True)
        self.flags |= statements.co_flags & CO_FUTURE_ANNOTATIONS
        expression = compile(shown, name, "eval", self.flags, dont_inherit=True) if shown else None
        self.finish(statements)
        if expression and (value := self.finish(expression)) is not None and os.getpid() == self.pid:
            vars(builtins)["_"] = value
            text, forms = repr(value), forms_of(value)
            with self.lock:
                self.reply.rich(b"V", text, forms)

    def finish(self, code: types.CodeType) -> Any:
        result = eval(code, self.variables)
        if not code.co_flags & CO_COROUTINE:
            return result
        # Only here, because it takes longer to import than all the rest.
        import asyncio

        if self.loop is None or self.loop.is_closed():
            self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        task = self.loop.create_task(result)
        try:
            return self.loop.run_until_complete(task)
        finally:
            if task.cancel():
                self.loop.run_until_complete(asyncio.wait([task]))

    def list_files(self, before: dict[str, tuple[int, int, int]]) -> None:
        changed = sorted(path for path, facts in scan().items() if before.get(path) != facts)
        self.reply.is_cut |= len(changed) > MAX_FILES
        for path in changed[:MAX_FILES]:
            self.reply.add(b"N", os.fsencode(path[len(WORKSPACE) + 1 :]))
        with contextlib.suppress(OSError):
            disk = os.statvfs("/dev/shm")
            if not disk.f_bavail or not disk.f_favail:
                self.reply.add(b"K")


Interpreter().serve()
