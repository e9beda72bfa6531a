"""What packing and unpacking a local folder share."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from ._errors import (
    InternalError,
    IsAFolderError,
    NotAFolderError,
    NotFoundError,
    PermissionDeniedError,
    TooLargeError,
    invalid_argument,
)

MAX_PATH = 4000
MAX_DEPTH = 128
OPEN_SUBFOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
OPEN_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
"""It does not wait if a FIFO has taken the file's place."""

_ERRORS = {
    errno.ENOENT: NotFoundError,
    errno.EISDIR: IsAFolderError,
    **dict.fromkeys((errno.ENOTDIR, errno.ELOOP, errno.EEXIST), NotAFolderError),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), PermissionDeniedError),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENAMETOOLONG), TooLargeError),
}


def as_folder(folder: object) -> bytes:
    try:
        path = os.fsencode(folder)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        path = b""
    if not path or b"\0" in path:
        raise invalid_argument("folder", "give the path of a local folder")
    return path


def check_path(path: bytes) -> None:
    if len(path) > MAX_PATH or path.count(b"/") >= MAX_DEPTH:
        why = f"{os.fsdecode(path[:200])!r} is over the limit of {MAX_PATH} bytes and {MAX_DEPTH} components"
        raise TooLargeError(why, "folder")


@contextmanager
def translate_os_errors(action: str, *path: bytes) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        name = os.fsdecode(os.path.join(*path))
        kind = _ERRORS.get(error.errno or 0, InternalError)
        raise kind(f"cannot {action} the local {name!r}: {error.strerror}", "folder") from error


@contextmanager
def opened(name: bytes, flags: int, parent: int | None = None, mode: int = 0o600) -> Iterator[int]:
    descriptor = os.open(name, flags, mode, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
