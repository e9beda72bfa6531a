"""Finds the files that a cell made or changed."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import time

from .reply import Reply

# The loader sets it.
WORKSPACE = ""
MAX_FILES = 1000
MAX_SCANNED = 10_000
UNSCANNED = re.compile(r"\.|__pycache__$|node_modules$")
CLOCK_REALTIME_COARSE = 5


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


def list_files(reply: Reply, before: dict[str, tuple[int, int, int]]) -> None:
    changed = sorted(path for path, facts in scan().items() if before.get(path) != facts)
    reply.is_cut |= len(changed) > MAX_FILES
    for path in changed[:MAX_FILES]:
        reply.add(b"N", os.fsencode(path[len(WORKSPACE) + 1 :]))
    with contextlib.suppress(OSError):
        disk = os.statvfs("/dev/shm")
        # As init does after a command.
        if not disk.f_bavail or disk.f_favail <= 1:
            reply.add(b"K")
