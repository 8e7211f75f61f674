"""A tensor's elements as the bytes of a file: little-endian, in C order, packed if sub-byte."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from .. import _native
from .._arrays.lazy import TensorSource, iterate_chunks
from .._io.reading import get_bytes
from .._io.writing import Write


@functools.cache
def get_stored_bits(element: str) -> int:
    """The bits of one element in a file. 2-bit and 4-bit types are packed, low bits first."""
    bits = _native.get_element_type(element)[2]
    return bits if bits in (2, 4) else max(bits, 8)


def get_stored_size(source: TensorSource) -> int:
    return (source.size * get_stored_bits(source._element) + 7) // 8


def _iterate_packed_bytes(source: TensorSource, elements_per_byte: int) -> Iterator[memoryview]:
    def pack_elements(elements: bytes, count: int) -> memoryview:
        tensor = _native.reinterpret(_native.view(elements), 0, source._element, [count])
        return get_bytes(_native.pack(tensor))

    pending = b""  # A chunk may end inside a byte.
    for chunk in iterate_chunks(source):
        pending += get_bytes(chunk)
        if count := len(pending) - len(pending) % elements_per_byte:
            yield pack_elements(pending, count)
            pending = pending[count:]
    if pending:
        yield pack_elements(pending, len(pending))


def iterate_stored_bytes(source: TensorSource) -> Iterator[memoryview]:
    """Yield the `get_stored_size(source)` bytes in chunks of bounded size."""
    bits = get_stored_bits(source._element)
    if bits < 8:
        return _iterate_packed_bytes(source, 8 // bits)
    return map(get_bytes, iterate_chunks(source))


def write_elements(source: TensorSource, write: Write) -> None:
    for data in iterate_stored_bytes(source):
        write(data)
        del data  # The next chunk reuses its buffer.
