"""MLIR's bytecode, apart from its blobs, with a checksum of everything else.

The checksum is the file's last string. Nothing refers to it, so stock tools ignore and drop it.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

from .. import _native
from .._arrays.lazy import TensorSource, iterate_chunks
from .._io.reading import get_bytes
from .._io.writing import Data, Write
from .._ir.metadata import ExternalResource
from .._native import Tensor

# A resource's data and its alignment; None if it is only declared.
type Blob = tuple[TensorSource, int] | None

BYTECODE_MAGIC = b"ML\xefR"
_CHECKSUM_LABEL = "mlir_weights.crc32="
# Eight hex digits, and the string's terminator.
_CHECKSUM_SIZE = 9
_BLOB_KIND, _BOOL_KIND, _STRING_KIND = range(3)


def _format_checksum(checksum: int) -> bytes:
    return b"%08x\0" % checksum


def _decode_external(
    group: str, key: str, kind: int, alignment: int, data: bytes
) -> ExternalResource:
    if kind == _BLOB_KIND:
        return group, key, "0x" + (alignment.to_bytes(4, "little") + data).hex().upper()
    return group, key, any(data) if kind == _BOOL_KIND else data.decode(errors="surrogateescape")


def _encode_external(group: str, key: str, value: bool | str) -> tuple[str, str, int, int, bytes]:
    if isinstance(value, bool):
        return group, key, _BOOL_KIND, 1, bytes([value])
    if not value.startswith("0x"):
        return group, key, _STRING_KIND, 1, value.encode(errors="surrogateescape")
    data = bytes.fromhex(value[2:])
    return group, key, _BLOB_KIND, int.from_bytes(data[:4], "little") or 1, data[4:]


class BytecodeDocument:
    """Bytecode to be parsed with a placeholder for each resource."""

    def __init__(self) -> None:
        self._document = _native.BytecodeDocument()
        self.external_resources: list[ExternalResource] = []

    def scan_file(self, data: Tensor) -> _native.BlobTable:
        table, file = self._document.scan_bytes(data), get_bytes(data)
        label, stored = _CHECKSUM_LABEL.encode(), file[-_CHECKSUM_SIZE:]
        if file[-_CHECKSUM_SIZE - len(label) : -_CHECKSUM_SIZE] == label:
            start, end = self._document.get_resource_range()
            checksum = zlib.crc32(file[end:-_CHECKSUM_SIZE], zlib.crc32(file[:start]))
            if stored != _format_checksum(checksum):
                raise ValueError(
                    "its IR does not match its checksum, so it was corrupted after it was saved. "
                    "Restore the file"
                )
        externals = self._document.get_external_resources()
        self.external_resources = [_decode_external(*each) for each in externals]
        return table

    def scan_operation(self, op: Any) -> list[str]:
        """Return the keys of the resources."""
        return self._document.scan_operation(op, None)

    def render(self, table: _native.BlobTable, context: Any) -> Tensor:
        return self._document.render(table, context)


class BytecodeWriter:
    """Streams the IR of `op` on construction. `finish` adds the resources."""

    def __init__(self, op: Any, write: Write) -> None:
        self._write, self._checksum = write, 0
        self._document = _native.BytecodeDocument()
        self.keys = self._document.scan_operation(op, self._write_checked)

    def _write_checked(self, data: Data) -> None:
        self._checksum = zlib.crc32(data, self._checksum)
        self._write(data)

    def finish(
        self, entries: Sequence[tuple[str, Blob]], externals: Sequence[ExternalResource]
    ) -> None:
        """`entries` has the new key and the blob for each of `self.keys`."""
        opening, headers, trailer, strings = self._document.layout_tail(
            [(key, blob[1], blob[0].nbytes) if blob else (key, 1, None) for key, blob in entries],
            [_encode_external(*each) for each in externals],
            _CHECKSUM_LABEL + "0" * (_CHECKSUM_SIZE - 1),
        )
        self._write_checked(opening)
        for header, (_, blob) in zip(headers, entries, strict=True):
            self._write(header)
            for chunk in iterate_chunks(blob[0]) if blob else ():
                self._write(get_bytes(chunk))
        self._write(trailer)
        self._write_checked(strings[:-_CHECKSUM_SIZE])
        self._write(_format_checksum(self._checksum))
