"""IRPA, IREE's parameter archive: linked headers, each with entry, metadata and storage segments.

The format stores only bytes. Turbine and `iree.runtime` keep an entry's type in its metadata.
"""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from .. import _native
from .._arrays.lazy import CHUNK_ELEMENTS, LazyTensor, TensorSource
from .._io.reading import get_bytes
from .._io.writing import Write
from .._native import Tensor
from ._elements import get_stored_bits, get_stored_size, write_elements
from ._limits import MAX_ENTRIES, MAX_HEADER_BYTES

IRPA_MAGIC = b"IRPA"
# Magic, major and minor version, header size, offset of the next header, flags, entry count, and
# the (offset, size) of the entry, metadata and storage segments. Offsets start at this header.
_HEADER = struct.Struct("<4sHH10Q")
# Entry size, kind, flags, the (offset, size) of the name and of the metadata, and the alignment.
_ENTRY = struct.Struct("<QI6Q")
_SKIP, _SPLAT, _DATA, _EXTERNAL = range(4)
# What follows `_ENTRY`: size, pattern and pattern size; or offset and size in the storage segment.
_BODIES = {_SPLAT: struct.Struct("<Q16sB"), _DATA: struct.Struct("<QQ")}
_ENTRY_ALIGNMENT, _DATA_ALIGNMENT, _FILE_ALIGNMENT = 16, 64, 4096
# Turbine reads only the first; `iree.runtime` reads both.
_TYPE_PREFIXES = (b"PYTORCH", b"TENSORv0")


def _align_offset(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


class _Entry(NamedTuple):
    name: memoryview
    metadata: memoryview
    size: int
    # The file offset of the data, or the pattern of a splat.
    content: int | bytes


class _RepeatedTensor(LazyTensor):
    """A splat whose pattern has several different elements, which strides cannot express."""

    def __init__(self, shape: tuple[int, ...], pattern: Tensor) -> None:
        super().__init__(shape, pattern._element)
        self._pattern = pattern

    def _repeat_pattern(self, count: int) -> np.ndarray:
        return np.tile(self._pattern.numpy(), -(-count // self._pattern.size))[:count]

    def materialize(self) -> Tensor:
        return _native.view(self._repeat_pattern(self.size).reshape(self.shape))

    def iterate_chunks(self) -> Iterator[Tensor]:
        chunk = self._repeat_pattern(min(self.size, CHUNK_ELEMENTS))  # A multiple of any pattern.
        for start in range(0, self.size, CHUNK_ELEMENTS):
            yield _native.view(chunk[: self.size - start])


def _get_range(segment: memoryview, offset: int, size: int, description: str) -> memoryview:
    if size and offset + size > len(segment):
        raise ValueError(
            f"it is truncated: {description} ends at byte {offset + size} of {len(segment)}"
        )
    return segment[offset : offset + size]


def _iterate_entries(file: memoryview) -> Iterator[_Entry]:
    base, total_count = 0, 0
    while True:
        archive = file[base:]
        magic, major, minor, header_size, next_offset, _, count, *ranges = _HEADER.unpack(
            _get_range(archive, 0, _HEADER.size, "a header")
        )
        if (magic, major, minor, header_size) != (IRPA_MAGIC, 0, 0, _HEADER.size):
            raise ValueError(
                f"the header at byte {base} has magic {magic!r}, version {major}.{minor} and "
                f"{header_size} bytes; expected {IRPA_MAGIC!r}, 0.0 and {_HEADER.size}"
            )
        if (total_count := total_count + max(count, 1)) > MAX_ENTRIES:
            raise ValueError(f"it has {total_count} entries or more; the limit is {MAX_ENTRIES}")
        table, strings, storage = (
            _get_range(archive, ranges[2 * index], ranges[2 * index + 1], f"the {name} segment")
            for index, name in enumerate(("entry", "metadata", "storage"))
        )
        offset = 0
        for _ in range(count):
            entry_size, kind, _, *references, _ = _ENTRY.unpack(
                _get_range(table, offset, _ENTRY.size, "an entry")
            )
            body = _get_range(table, offset, entry_size, "an entry")[_ENTRY.size :]
            offset += _align_offset(max(entry_size, _ENTRY.size), _ENTRY_ALIGNMENT)
            if kind == _SKIP:
                continue
            name = _get_range(strings, references[0], references[1], "a name")
            metadata = _get_range(strings, references[2], references[3], "an entry's metadata")
            if kind not in _BODIES:
                description = "is in an external file" if kind == _EXTERNAL else f"has type {kind}"
                raise ValueError(f"{bytes(name[:100])!r} {description}, which is not supported")
            fields = _BODIES[kind].unpack(_get_range(body, 0, _BODIES[kind].size, "an entry"))
            if kind == _DATA:
                data_offset, size = fields
                _get_range(storage, data_offset, size, "an entry's data")
                yield _Entry(name, metadata, size, base + ranges[4] + data_offset if size else 0)
            else:
                size, pattern, pattern_size = fields
                if pattern_size not in (1, 2, 4, 8, 16) or size % pattern_size:
                    raise ValueError(f"a splat of {size} bytes has a pattern of {pattern_size}")
                yield _Entry(name, metadata, size, pattern[:pattern_size])
        if not next_offset:
            return
        base += next_offset


def _parse_type(entry: _Entry) -> tuple[str, list[int]]:
    """The element type and shape. An entry without them is one-dimensional `ui8`."""
    prefix, _, text = bytes(entry.metadata).partition(b":")
    if prefix not in _TYPE_PREFIXES:
        return "ui8", [entry.size]
    try:
        fields = json.loads(text)
        # Turbine writes "unknown" for a dtype that its table lacks.
        if fields["type"] != "Tensor" or fields["dtype"] == "unknown":
            return "ui8", [entry.size]
        element, shape = _native.get_element_type(fields["dtype"])[0], fields["shape"]
        _native.restride(_native.view(b"\0"), 0, shape, [0] * len(shape))  # Validates `shape`.
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError(f"its type metadata is invalid: {text!r:.150}") from None
    size = (math.prod(shape) * get_stored_bits(element) + 7) // 8
    if size != entry.size:
        raise ValueError(f"it has {entry.size} bytes, but {element} {shape!s:.100} needs {size}")
    return element, shape


def _read_entry(entry: _Entry, data: Tensor) -> TensorSource:
    element, shape = _parse_type(entry)
    bits = get_stored_bits(element)
    if isinstance(entry.content, int):
        return _native.reinterpret(data, entry.content, element, shape, bits < 8)
    repeated = _native.view(entry.content * (16 // len(entry.content)))
    pattern = _native.reinterpret(repeated, 0, element, [128 // bits], bits < 8)
    elements = bytes(get_bytes(pattern))
    first = elements[: len(elements) // pattern.size]
    first_element = _native.reinterpret(_native.view(first), 0, element, [])
    broadcast = _native.restride(first_element, 0, shape, [0] * len(shape))
    if elements == first * pattern.size:
        return broadcast
    return _RepeatedTensor(broadcast.shape, pattern)


def read_irpa(path: str, data: Tensor) -> dict[str, TensorSource]:
    sources: dict[str, TensorSource] = {}
    string_size = 0
    try:
        for entry in _iterate_entries(get_bytes(data)):
            # Any number of entries can refer to one long string.
            string_size += len(entry.name) + len(entry.metadata)
            if string_size > MAX_HEADER_BYTES:
                raise ValueError(f"its names and metadata exceed {MAX_HEADER_BYTES} bytes")
            name = str(entry.name, "utf-8", "surrogateescape")
            if name in sources:
                raise ValueError(f"it has a duplicate name: {name!r:.100}")
            try:
                sources[name] = _read_entry(entry, data)
            except (ValueError, TypeError) as error:
                raise ValueError(f"in {name!r:.100}, {error!s:.250}") from None
    except ValueError as error:
        raise ValueError(f"cannot read the IRPA file {path}: {error}") from None
    return sources


def _get_splat_pattern(source: TensorSource) -> bytes | None:
    """The element of a tensor that is broadcast from one, if IREE can fill a buffer with it."""
    if not isinstance(source, Tensor) or source.size < 2:
        return None
    if any(stride and size > 1 for size, stride in zip(source.shape, source.strides, strict=True)):
        return None
    if get_stored_bits(source._element) < 8:
        return None
    element = bytes(get_bytes(_native.restride(source, 0, [], [])))
    pattern = element[:4]  # IREE's devices fill with at most 4 bytes.
    return pattern if pattern * (len(element) // len(pattern)) == element else None


def _get_identity(source: TensorSource) -> Hashable:
    """Equal for tied tensors, which then share one range of the file."""
    if not isinstance(source, Tensor):
        return id(source)
    # A byte-swapped view has the same address, shape and strides, but another dtype.
    return source.data_ptr, source.dtype, source.shape, source.strides, source._packed


def _format_type(source: TensorSource) -> bytes:
    dtype = _native.get_element_type(source._element)[1]
    fields = {"type": "Tensor", "dtype": dtype, "shape": source.shape}
    return _TYPE_PREFIXES[0] + b":" + json.dumps(fields).encode()


def write_irpa(sources: Mapping[str, TensorSource], write: Write) -> None:
    table, strings = bytearray(), bytearray()
    stored: dict[Hashable, tuple[int, TensorSource]] = {}
    storage_size = 0
    for name, source in sources.items():
        if not isinstance(name, str):
            raise ValueError(f"IRPA cannot hold a tensor named {name!r}. Rename it.")
        references = []
        for text in (name.encode("utf-8", "surrogateescape"), _format_type(source)):
            references += [len(strings), len(text)]
            strings += text
        size = get_stored_size(source)
        if pattern := _get_splat_pattern(source):
            kind, alignment, body = _SPLAT, 0, _BODIES[_SPLAT].pack(size, pattern, len(pattern))
        else:
            next_offset = _align_offset(storage_size, _DATA_ALIGNMENT)
            offset, _ = stored.setdefault(_get_identity(source), (next_offset, source))
            storage_size = max(storage_size, offset + size)
            kind, alignment, body = _DATA, _DATA_ALIGNMENT, _BODIES[_DATA].pack(offset, size)
        table += _ENTRY.pack(_ENTRY.size + len(body), kind, 0, *references, alignment) + body
        table += bytes(-len(table) % _ENTRY_ALIGNMENT)
    if len(sources) > MAX_ENTRIES or len(strings) > MAX_HEADER_BYTES:
        raise ValueError(
            f"{len(sources)} tensors with {len(strings)} bytes of names and types exceed the "
            f"limits of {MAX_ENTRIES} and {MAX_HEADER_BYTES}. Save them to several files."
        )

    table_start = _align_offset(_HEADER.size, _ENTRY_ALIGNMENT)
    strings_start = table_start + len(table)
    storage_start = _align_offset(strings_start + len(strings), _DATA_ALIGNMENT)
    ranges = (table_start, len(table), strings_start, len(strings), storage_start, storage_size)
    header = _HEADER.pack(IRPA_MAGIC, 0, 0, _HEADER.size, 0, 0, len(sources), *ranges)
    write((header.ljust(table_start, b"\0") + table + strings).ljust(storage_start, b"\0"))
    end = 0
    for offset, source in stored.values():
        write(bytes(offset - end))
        write_elements(source, write)
        end = offset + get_stored_size(source)
    write(bytes(-(storage_start + end) % _FILE_ALIGNMENT))
