"""Files as memory, and the checks that every format needs."""

from __future__ import annotations

import errno
import io
import os
import stat
from collections.abc import Buffer, Iterable
from typing import BinaryIO

from .. import _native
from .._native import Tensor

_LFS_POINTER = b"version https://git-lfs"


def get_bytes(tensor: Tensor) -> memoryview:
    return memoryview(_native.export_bytes(tensor))


def get_suffix(path: str | os.PathLike[str]) -> str:
    return os.path.splitext(path)[1].lower()


def map_file(path: str) -> Tensor:
    """Map a whole file. A pipe cannot be mapped, and is read."""
    with open(path, "rb", buffering=0) as file:
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            data = _native.map_file(file.fileno(), os.path.abspath(path))
        else:
            data = _native.view(file.readall())
    if get_bytes(data)[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise ValueError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    return data


class _MemoryStream(io.RawIOBase):
    def __init__(self, data: memoryview) -> None:
        self._data, self._offset = data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._offset = max(offset + (0, self._offset, len(self._data))[whence], 0)
        return self._offset

    def readinto(self, buffer: Buffer, /) -> int:
        with memoryview(buffer) as target:
            chunk = self._data[self._offset : self._offset + len(target)]
            target[: len(chunk)] = chunk
        self._offset += len(chunk)
        return len(chunk)


class _BoundedReader(io.BufferedReader):
    """Caps each read at the data's size, so a corrupt length causes no large allocation."""

    def __init__(self, data: memoryview) -> None:
        super().__init__(_MemoryStream(data))
        self._size = len(data)

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(size and min(size, self._size))


def open_stream(data: Tensor) -> BinaryIO:
    """A seekable file object over `data`, which `io.BytesIO` would copy."""
    return _BoundedReader(get_bytes(data))


def resolve_sibling_path(path: str, relative_path: str) -> str:
    """Find the file that the model at `path` names as `relative_path`.

    The name must stay in the model's directory. Symlinks in that directory may lead anywhere, as
    those of the Hugging Face cache do.
    """
    name = os.path.normpath(relative_path.replace("\\", "/"))
    if os.path.isabs(name) or name.split("/")[0] in ("..", ".") or "\0" in name:
        raise ValueError(
            f"{path} names {relative_path!r:.200}, which is not a file in the model's directory"
        )
    if os.path.isfile(sibling_path := os.path.join(os.path.dirname(path), name)):
        return sibling_path
    if os.path.isfile(sibling_path := os.path.join(os.path.dirname(os.path.realpath(path)), name)):
        return sibling_path
    raise FileNotFoundError(errno.ENOENT, f"{path} needs {relative_path!r:.200}, which is missing")


def check_disjoint(path: str, ranges: Iterable[tuple[int, int, str]]) -> None:
    """Raise if any two (begin, end, name) byte ranges of one file overlap."""
    previous_end, previous_name = 0, ""
    for begin, end, name in sorted(ranges):
        if begin < previous_end and begin < end:
            raise ValueError(
                f"{path} is corrupt: the data of {previous_name!r:.100} and {name!r:.100} overlap"
            )
        if end > previous_end:
            previous_end, previous_name = end, name
