"""What a cell sends back. mod.rs describes the format, and checks these limits again."""

from __future__ import annotations

import struct
import traceback

MAX_REPLY = 16 << 20
# Kept free for the error and the names of files.
RESERVE = 4 << 20
MAX_TEXT = 1 << 20
MAX_DISPLAYS = 100
MAX_FRAMES = 100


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
        del stack[:first]
        link: traceback.TracebackException | None = report
        while link is not None:
            link.stack[:] = [frame for frame in link.stack if frame.filename != "<interpreter>"]
            link = link.__context__ if link.__cause__ is None else link.__cause__
        frames = [(frame.filename, frame.lineno, frame.name, frame.line) for frame in stack]
        if isinstance(error, SyntaxError) and isinstance(error.lineno, int):
            frames.append((str(error.filename), error.lineno, "<module>", str(error.text or "").strip()))
        self.add(b"M", self.text(str(report)))
        self.add(b"T", self.text("".join(report.format())))
        for frame in frames[-MAX_FRAMES:]:
            self.add(b"F", b"\0".join(encoded(str(field or "")[:500]).replace(b"\0", b"") for field in frame))
