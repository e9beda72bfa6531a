"""Writes a hostile archive's regular files and folders beneath a local folder, and nothing else.

Each component of a path is opened from its parent's descriptor, following no link. A file is written under a new
name and then renamed, so it never reaches what had its name before: a link's target, another hard link or a FIFO.
"""

import os
import secrets
import tarfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

from ._calls import CHUNK_SIZE
from ._errors import TooLargeError, with_hint
from ._local_files import OPEN_FILE, OPEN_SUBFOLDER, as_folder, check_path, opened, translate_os_errors
from ._options import as_int
from ._tar_reader import Member, Reading, malformed, padding, read_member

MAX_DOWNLOAD = 1 << 30
MAX_ENTRIES = 200_000
MAX_NAME_BYTES = 64 << 20
_MAX_TRAILING = 1 << 20
_NO_LIMIT = 1 << 62


class Unpacker:
    """Takes the archive in pieces. After `close`, no file is left half written."""

    def __init__(self, folder: object, limit: int | None) -> None:
        self._folder = as_folder(folder)
        self._limit = _NO_LIMIT if limit is None else as_int("limit", limit, 0, _NO_LIMIT)
        self._size = self._entries = self._name_bytes = 0
        self._written: set[tuple[int, int]] = set()
        self._left_out: list[str] = []
        self._is_whole = False
        self._buffer = bytearray()
        self._steps = self._unpack()
        self._needed = next(self._steps)
        # A cancelled task calls `close` while its worker thread may still be in `feed`.
        self._lock = threading.Lock()
        self._is_closed = False

    def feed(self, piece: bytes) -> None:
        with self._lock:
            self._buffer += piece
            while len(self._buffer) >= self._needed and not self._is_closed:
                data = bytes(self._buffer[: self._needed])
                del self._buffer[: self._needed]
                self._needed = self._steps.send(data)

    def finish(self) -> list[str]:
        """Returns the paths that were left out."""
        if not self._is_whole:
            raise malformed("ends too early")
        return self._left_out

    def close(self) -> None:
        self._is_closed = True
        with self._lock:
            self._steps.close()

    def _unpack(self) -> Reading[None]:
        # The folder is made only once there is an archive.
        member = yield from read_member()
        with translate_os_errors("write", self._folder):
            os.makedirs(self._folder, exist_ok=True)
            with opened(self._folder, os.O_DIRECTORY) as root:
                while member:
                    with translate_os_errors("write", self._folder, member.path):
                        yield from self._add(root, member)
                    member = yield from read_member()
        self._is_whole = True
        yield _MAX_TRAILING
        raise malformed("goes on after its end")

    def _add(self, root: int, member: Member) -> Reading[None]:
        self._count(member)
        with _parent_of(root, member.path) as (parent, name):
            if member.kind == tarfile.DIRTYPE:
                with suppress(FileExistsError):
                    os.mkdir(name, member.mode & 0o777 | 0o700, dir_fd=parent)
                os.close(os.open(name, OPEN_SUBFOLDER, dir_fd=parent))
            elif member.kind == tarfile.REGTYPE:
                with self._new_file(parent, name, member.mode, member.size) as file:
                    yield from _read_content(member, file)
            elif member.kind == tarfile.LNKTYPE and self._was_written(root, member.target):
                yield from self._copy(root, member, parent, name)
            else:
                self._left_out.append(os.fsdecode(member.path))

    def _count(self, member: Member) -> None:
        self._entries += 1
        self._name_bytes += len(member.path)
        if self._entries > MAX_ENTRIES or self._name_bytes > MAX_NAME_BYTES:
            why = f"a download has at most {MAX_ENTRIES} entries, and {MAX_NAME_BYTES} bytes of names"
            raise with_hint(TooLargeError, why, "Download the folder in parts", "path")

    def _was_written(self, root: int, path: bytes) -> bool:
        with suppress(OSError), _parent_of(root, path) as (parent, name):
            status = os.lstat(name, dir_fd=parent)
            return (status.st_dev, status.st_ino) in self._written
        return False

    def _copy(self, root: int, member: Member, parent: int, name: bytes) -> Reading[None]:
        """A hard link becomes a file of its own."""
        with _parent_of(root, member.target) as (folder, first), opened(first, OPEN_FILE, folder) as source:
            size = os.fstat(source).st_size
            with self._new_file(parent, name, member.mode, size) as file:
                for start in range(0, size, CHUNK_SIZE):
                    file.write(os.read(source, min(CHUNK_SIZE, size - start)))
                    # `close` need not wait for the whole copy.
                    yield 0

    @contextmanager
    def _new_file(self, parent: int, name: bytes, mode: int, size: int) -> Iterator[BinaryIO]:
        self._size += size
        if self._size > self._limit:
            raise with_hint(
                TooLargeError, f"the files are over the limit of {self._limit} bytes", "Raise limit", "limit"
            )
        temporary = f".stockade-{secrets.token_hex(8)}".encode()
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open(os.open(temporary, flags, mode & 0o777 | 0o600, dir_fd=parent), "wb") as file:
                yield file
                file.truncate(size)
                status = os.fstat(file.fileno())
            os.rename(temporary, name, src_dir_fd=parent, dst_dir_fd=parent)
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary, dir_fd=parent)
            raise
        self._written.add((status.st_dev, status.st_ino))


def _read_content(member: Member, file: BinaryIO) -> Reading[None]:
    for start, length in member.extents:
        file.seek(start)
        for done in range(0, length, CHUNK_SIZE):
            piece = yield min(CHUNK_SIZE, length - done)
            file.write(piece)
    yield padding(sum(length for _, length in member.extents))


@contextmanager
def _parent_of(root: int, path: bytes) -> Iterator[tuple[int, bytes]]:
    """The folder that holds `path`, and the name in it. An archive has each folder before its contents."""
    path = path.removesuffix(b"/")
    check_path(path)
    *folders, name = parts = path.split(b"/")
    if b"\0" in path or any(part in (b"", b".", b"..") for part in parts):
        raise malformed(f"has the name {os.fsdecode(path[:200])!r}")
    with ExitStack() as stack:
        for folder in folders:
            root = stack.enter_context(opened(folder, OPEN_SUBFOLDER, root))
        yield root, name
