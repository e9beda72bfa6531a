"""The order of a streamed cell's output and displays, which travel on three pipes."""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
import termios
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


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
