"""A local folder as a tar stream. A guest may have written the folder, so no link in it is followed."""

import os
import stat
import tarfile
from collections.abc import Iterator

from ._errors import invalid_argument
from ._local_files import OPEN_FILE, OPEN_SUBFOLDER, as_folder, check_path, opened, translate_os_errors


def pack(folder: object, chunk_size: int) -> Iterator[bytes]:
    return _Packer(as_folder(folder), chunk_size).chunks()


class _Packer:
    def __init__(self, folder: bytes, chunk_size: int) -> None:
        self._folder, self._chunk_size = folder, chunk_size

    def chunks(self) -> Iterator[bytes]:
        chunk = bytearray()
        with translate_os_errors("read", self._folder), opened(self._folder, os.O_DIRECTORY) as root:
            for piece in self._contents(root, b""):
                chunk += piece
                if len(chunk) >= self._chunk_size:
                    yield bytes(chunk)
                    chunk.clear()
        yield bytes(chunk) + bytes(2 * tarfile.BLOCKSIZE)

    def _contents(self, folder: int, prefix: bytes) -> Iterator[bytes]:
        for name in sorted(map(os.fsencode, os.listdir(folder))):
            check_path(prefix + name)
            with translate_os_errors("read", self._folder, prefix + name):
                yield from self._entry(folder, name, prefix + name)

    def _entry(self, parent: int, name: bytes, path: bytes) -> Iterator[bytes]:
        """Yields nothing for a socket, a FIFO or a device."""
        status = os.lstat(name, dir_fd=parent)
        if stat.S_ISLNK(status.st_mode):
            yield _header(path, status, tarfile.SYMTYPE, os.readlink(name, dir_fd=parent))
        elif stat.S_ISDIR(status.st_mode):
            yield _header(path, status, tarfile.DIRTYPE)
            with opened(name, OPEN_SUBFOLDER, parent) as folder:
                yield from self._contents(folder, path + b"/")
        elif stat.S_ISREG(status.st_mode):
            with opened(name, OPEN_FILE, parent) as file:
                yield from self._file(file, path)

    def _file(self, file: int, path: bytes) -> Iterator[bytes]:
        status = os.fstat(file)
        yield _header(path, status, tarfile.REGTYPE)
        left = status.st_size
        while left:
            if not (piece := os.read(file, min(left, self._chunk_size))):
                raise invalid_argument("folder", f"{os.fsdecode(path)!r} shrank while it was read. Try again")
            left -= len(piece)
            yield piece
        yield bytes(-status.st_size % tarfile.BLOCKSIZE)


def _header(path: bytes, status: os.stat_result, kind: bytes, target: bytes = b"") -> bytes:
    member = tarfile.TarInfo(path.decode(errors="surrogateescape"))
    member.type, member.linkname = kind, target.decode(errors="surrogateescape")
    member.mode, member.mtime = status.st_mode & 0o777, max(0, int(status.st_mtime))
    member.size = status.st_size if kind == tarfile.REGTYPE else 0
    return member.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")
