"""Reads the pax archives that Stockade sends, with no I/O. They may be hostile.

`tarfile` reads a header of any length into memory, and takes an archive that was cut short as whole. So it decodes
only single blocks here.
"""

import tarfile
from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from ._errors import StockadeError, unexpected_response

T = TypeVar("T")
Reading: TypeAlias = Generator[int, bytes, T]
"""Yields how many bytes it needs next, and is sent exactly so many."""

_BLOCK = tarfile.BLOCKSIZE
_MAX_RECORDS = 16 << 10
_MAX_EXTENTS = 1 << 20
_MAX_DIGITS = 18


@dataclass(frozen=True)
class Member:
    path: bytes
    kind: bytes
    """One of `tarfile`'s types."""
    mode: int
    target: bytes
    size: int
    """With its holes."""
    extents: list[tuple[int, int]]
    """The start and length of each part of its content, which comes next. The rest is holes."""


def malformed(why: str) -> StockadeError:
    return unexpected_response(f"its archive {why}")


def read_member() -> Reading[Member | None]:
    """Reads up to the member's content. `None` is the archive's end."""
    if not any(block := (yield _BLOCK)):
        if any((yield _BLOCK)):
            raise malformed("has an empty header")
        return None
    header, records = _parse_header(block), {}
    if header.type == tarfile.XHDTYPE:
        if header.size > _MAX_RECORDS:
            raise malformed("has a header that is too long")
        records = _parse_records((yield header.size + padding(header.size))[: header.size])
        header = _parse_header((yield _BLOCK))
    size = _number(records[b"size"]) if b"size" in records else header.size
    if header.type != tarfile.REGTYPE and size:
        raise malformed("has an unknown kind of member")
    extents = [(0, size)]
    if real_size := records.get(b"GNU.sparse.realsize"):
        stored, size = size, _number(real_size)
        extents = yield from _read_sparse_map(stored, size)
    path = records.get(b"GNU.sparse.name") or records.get(b"path") or header.name.encode("latin-1")
    target = records.get(b"linkpath") or header.linkname.encode("latin-1")
    return Member(path, header.type, header.mode, target, size, extents)


def padding(length: int) -> int:
    return -length % _BLOCK


def _parse_header(block: bytes) -> tarfile.TarInfo:
    try:
        header = tarfile.TarInfo.frombuf(block, "latin-1", "strict")
    except tarfile.HeaderError as error:
        raise malformed(f"has a damaged header: {error}") from None
    if header.size < 0:
        raise malformed("has a negative size")
    return header


def _parse_records(text: bytes) -> dict[bytes, bytes]:
    """Each is `LENGTH KEY=VALUE\\n`, and its length counts all of that."""
    records = {}
    while text:
        digits = text.partition(b" ")[0]
        length = _number(digits)
        if not len(digits) + 1 < length <= len(text):
            raise malformed("has a damaged record")
        key, _, value = text[len(digits) + 1 : length - 1].partition(b"=")
        records[key], text = value, text[length:]
    return records


def _read_sparse_map(stored: int, size: int) -> Reading[list[tuple[int, int]]]:
    """GNU's format 1.0: a count, and then each extent's start and length, in lines."""
    numbers: list[int] = []
    rest = b""
    while not numbers or len(numbers) <= 2 * numbers[0]:
        if len(rest) > _MAX_DIGITS or (numbers and numbers[0] > _MAX_EXTENTS):
            raise malformed("has a sparse map that is too long")
        *lines, rest = (rest + (yield _BLOCK)).split(b"\n")
        numbers += map(_number, lines)
        stored -= _BLOCK
    extents, reached = list(zip(numbers[1::2], numbers[2::2], strict=False)), 0
    for start, length in extents:
        if not reached <= start <= size - length:
            raise malformed("has an extent outside its file")
        reached, stored = start + length, stored - length
    if stored:
        raise malformed("has a sparse map that does not fit its content")
    return extents


def _number(digits: bytes) -> int:
    if not (digits.isdigit() and len(digits) <= _MAX_DIGITS):
        raise malformed("has a damaged number")
    return int(digits)
