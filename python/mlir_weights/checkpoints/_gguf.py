"""GGUF: a header of typed fields, a table of tensors, and their aligned data.

The `gguf` package supplies the block sizes. Its reader needs a path, and takes seconds on a
vocabulary.
"""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from .. import _native
from .._extras import import_optional
from .._io.reading import check_disjoint, get_bytes, map_file, resolve_sibling_path
from .._native import Tensor
from ._limits import MAX_ENTRIES

GGUF_MAGIC = b"GGUF"
GGUF_SHARD_NAME = re.compile(r"(.*-)\d{5}(-of-(\d{5})\.gguf)", re.IGNORECASE | re.DOTALL)
_PLAIN_TYPES = {"BF16", "F16", "F32", "F64", "I8", "I16", "I32", "I64"}
# The `struct` code of each scalar field type.
_SCALARS = {**dict(enumerate("BbHhIif?")), 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_DEFAULT_ALIGNMENT = 32
_MAX_RANK = 64


class _Shard(NamedTuple):
    # The scalar fields of the header.
    fields: dict[str, Any]
    tensors: dict[str, Tensor]


class _Cursor:
    """Reads a header in order. Reading past its end raises `struct.error`."""

    def __init__(self, file: memoryview) -> None:
        self._file, self.offset = file, 0

    def read_values(self, codes: str) -> tuple[Any, ...]:
        layout = f"<{codes}"
        values = struct.unpack_from(layout, self._file, self.offset)
        self.offset += struct.calcsize(layout)
        return values

    def read_string(self) -> str:
        [size] = self.read_values("Q")
        text: bytes = self.read_values(f"{size}s")[0]
        return text.decode()

    def skip_values(self, kind: int, count: int) -> None:
        if kind in _SCALARS:
            self.offset += count * struct.calcsize(f"<{_SCALARS[kind]}")
        elif kind == _STRING:
            file, offset, read_size = self._file, self.offset, struct.Struct("<Q").unpack_from
            for _ in range(count):
                offset += 8 + read_size(file, offset)[0]
            self.offset = offset
        elif kind == _ARRAY:
            for _ in range(count):
                self.skip_values(*self.read_values("IQ"))
        else:
            raise ValueError(f"a field has the unknown type {kind}")


def _read_fields(cursor: _Cursor, count: int) -> Iterator[tuple[str, Any]]:
    for _ in range(count):
        key, [kind] = cursor.read_string(), cursor.read_values("I")
        if kind in _SCALARS:
            yield key, cursor.read_values(_SCALARS[kind])[0]
        else:
            cursor.skip_values(kind, 1)


def _read_tensor_info(cursor: _Cursor) -> tuple[str, tuple[int, ...], int, int]:
    """The name, shape, type and offset. The file lists the dimensions in reverse."""
    name, [rank] = cursor.read_string(), cursor.read_values("I")
    if rank > _MAX_RANK:
        raise ValueError(f"{name!r:.100} has {rank} dimensions; the limit is {_MAX_RANK}")
    *dimensions, kind, offset = cursor.read_values(f"{rank}QIQ")
    return name, tuple(reversed(dimensions)), kind, offset


def _view_tensor(gguf: Any, data: Tensor, offset: int, kind: int, shape: tuple[int, ...]) -> Tensor:
    if kind not in gguf.GGML_QUANT_SIZES:
        raise ValueError(f"its type {kind} is unknown to the gguf package. Upgrade gguf.")
    type_name = gguf.GGMLQuantizationType(kind).name
    if type_name in _PLAIN_TYPES:
        return _native.reinterpret(data, offset, type_name, shape)
    block_elements, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if not shape or shape[-1] % block_elements:
        raise ValueError(f"its shape {shape} has no whole {type_name} blocks")
    byte_shape = (*shape[:-1], shape[-1] // block_elements * block_bytes)
    blocks = _native.reinterpret(data, offset, "ui8", byte_shape)
    return _native.with_quantization(blocks, type_name, shape)


def _parse_shard(data: Tensor) -> _Shard:
    gguf = import_optional("gguf", "gguf")
    cursor = _Cursor(get_bytes(data))
    magic, version, tensor_count, field_count = cursor.read_values("4sIQQ")
    if magic == GGUF_MAGIC and version and not version & 0xFFFF:
        raise ValueError("it is big-endian. Convert it with gguf-convert-endian")
    if magic != GGUF_MAGIC or version not in (2, 3):
        raise ValueError(f"it has magic {magic!r} and version {version}; expected GGUF 2 or 3")
    if (count := max(tensor_count, field_count)) > MAX_ENTRIES:
        raise ValueError(f"it has {count} tensors or fields; the limit is {MAX_ENTRIES}")
    fields = dict(_read_fields(cursor, field_count))
    infos = [_read_tensor_info(cursor) for _ in range(tensor_count)]
    cursor.read_values("")  # The last field may have been skipped past the end.
    alignment = fields.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise ValueError(f"its general.alignment is {alignment}; expected a power of two")

    start = cursor.offset + -cursor.offset % alignment
    tensors = {}
    for name, shape, kind, offset in infos:
        if name in tensors:
            raise ValueError(f"it has a duplicate name: {name!r:.100}")
        try:
            tensors[name] = _view_tensor(gguf, data, start + offset, kind, shape)
        except TypeError:
            raise ValueError(f"the offset or shape of {name!r:.100} overflows") from None
        except ValueError as error:
            raise ValueError(f"{name!r:.100} is truncated or invalid: {error!s:.200}") from None
    return _Shard(fields, tensors)


def _read_shard(path: str, data: Tensor) -> _Shard:
    try:
        shard = _parse_shard(data)
    except (struct.error, OverflowError):
        raise ValueError(f"cannot read the GGUF file {path}: its header is truncated") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot read the GGUF file {path}: {error}") from None
    ranges = ((t.data_ptr, t.data_ptr + t.nbytes, name) for name, t in shard.tensors.items())
    check_disjoint(path, ranges)
    return shard


def read_gguf(path: str, data: Tensor) -> dict[str, Tensor]:
    """Read a file, or all the shards of the split model that it belongs to."""
    fields, tensors = _read_shard(path, data)
    match = GGUF_SHARD_NAME.fullmatch(os.path.basename(path))
    shard_count = fields.get("split.count", int(match[3]) if match else 1)
    if shard_count <= 1:
        return tensors
    if not match or int(match[3]) != shard_count:
        raise ValueError(
            f"{path} is one of {shard_count} GGUF shards, and the others are found by name. "
            f"Open it as NAME-00001-of-{shard_count:05}.gguf, beside them."
        )
    tensors = {}
    for index in range(int(match[3])):
        shard_path = resolve_sibling_path(path, f"{match[1]}{index + 1:05}{match[2]}")
        shard = _read_shard(shard_path, map_file(shard_path))
        if (actual_index := shard.fields.get("split.no", index)) != index:
            raise ValueError(f"{shard_path} holds shard {actual_index + 1}, not {index + 1}")
        if duplicates := tensors.keys() & shard.tensors.keys():
            raise ValueError(f"{shard_path} has a duplicate name: {min(duplicates)!r:.100}")
        tensors |= shard.tensors
    if (expected_count := fields.get("split.tensors.count", len(tensors))) != len(tensors):
        raise ValueError(
            f"the shards of {path} hold {len(tensors)} tensors, but its header gives "
            f"{expected_count}. Check that they are of one model."
        )
    return tensors
