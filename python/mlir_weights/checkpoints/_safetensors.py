"""safetensors: an 8-byte length, a JSON header of that length, and the data with no gaps."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from .. import _native
from .._arrays.lazy import TensorSource
from .._io.reading import check_disjoint, get_bytes
from .._io.writing import Write
from .._native import Tensor
from ._elements import get_stored_bits, get_stored_size, write_elements
from ._json import convert_pairs, parse_json
from ._limits import MAX_HEADER_BYTES

_METADATA = "__metadata__"
_ELEMENTS = {
    "BF16": "bf16",
    "F16": "f16",
    "F32": "f32",
    "F64": "f64",
    "BOOL": "i1",
    **{f"I{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"ui{bits}" for bits in (8, 16, 32, 64)},
    "C64": "complex<f32>",
    "F8_E4M3": "f8E4M3FN",
    "F8_E5M2": "f8E5M2",
    "F8_E4M3FNUZ": "f8E4M3FNUZ",
    "F8_E5M2FNUZ": "f8E5M2FNUZ",
    "F8_E8M0": "f8E8M0FNU",
    "F4": "f4E2M1FN",
}
_DTYPE_NAMES = {element: name for name, element in _ELEMENTS.items()}


def read_safetensors(path: str, data: Tensor) -> dict[str, Tensor]:
    file = get_bytes(data)
    length = int.from_bytes(file[:8], "little")
    start = 8 + length
    if length > MAX_HEADER_BYTES:
        raise ValueError(
            f"{path} claims a header of {length} bytes; the limit is {MAX_HEADER_BYTES}"
        )
    if start > len(file):
        raise ValueError(f"{path} is truncated: it has {len(file)} bytes, and needs {start}")
    header = convert_pairs(path, parse_json(path, file[8:start]))
    header.pop(_METADATA, None)

    size = len(file) - start
    tensors, ranges, covered = {}, [], 0
    for name, pairs in header.items():
        try:
            entry = dict(pairs)
            begin, end = entry["data_offsets"]
            element = _ELEMENTS[entry["dtype"]]
            if len(entry) != len(pairs) or not 0 <= begin <= end:
                raise TypeError
            if end > size:
                raise ValueError(f"it ends at byte {end} of {size}, so the file is truncated")
            packed = element == "f4E2M1FN"
            tensor = _native.reinterpret(data, start + begin, element, entry["shape"], packed)
            if tensor.nbytes != (end - begin) << packed:
                raise ValueError(
                    f"{tensor!r} does not match its data_offsets of {end - begin} bytes"
                )
        except (KeyError, TypeError):
            raise ValueError(
                f"{path} has an invalid or unsupported entry for {name!r:.100}: {pairs!r:.200}"
            ) from None
        except ValueError as error:
            raise ValueError(f"{path} has an invalid entry for {name!r:.100}: {error}") from None
        tensors[name] = tensor
        ranges.append((begin, end, name))
        covered += end - begin
    check_disjoint(path, ranges)
    if covered != size:
        raise ValueError(f"{path} is corrupt: its tensors cover {covered} of its {size} bytes")
    return tensors


def can_store(element: str, shape: Sequence[int]) -> bool:
    return element in _DTYPE_NAMES and (element != "f4E2M1FN" or math.prod(shape) % 2 == 0)


def write_safetensors(
    sources: Mapping[str, TensorSource], write: Write, metadata: Mapping[str, str] | None = None
) -> None:
    header: dict[str, Any] = {}
    if metadata is not None:
        for item in metadata.items():
            if not all(isinstance(text, str) for text in item):
                raise TypeError(f"metadata must map str to str, got {item!r:.200}")
        header[_METADATA] = dict(metadata)
    for name, source in sources.items():
        if not isinstance(name, str) or name == _METADATA:
            raise ValueError(f"safetensors cannot hold a tensor named {name!r}. Rename it.")
        element, shape = source._element, source.shape
        if not can_store(element, shape):
            raise TypeError(
                f"safetensors cannot hold {name!r}, a {source!r}. Convert it, or save to '.irpa'."
            )
        header[name] = {"dtype": _DTYPE_NAMES[element], "shape": shape}

    # With the widest elements first, every tensor is aligned and can be viewed in place.
    entries = sorted(sources.items(), key=lambda entry: -get_stored_bits(entry[1]._element))
    offset = 0
    for name, source in entries:
        header[name]["data_offsets"] = [offset, offset := offset + get_stored_size(source)]
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-(8 + len(text)) % 64)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"the header takes {len(text)} bytes; the limit is {MAX_HEADER_BYTES}")
    write(len(text).to_bytes(8, "little") + text)
    for _, source in entries:
        write_elements(source, write)
