"""Tensors whose type is known but whose data is computed on demand, whole or in chunks."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterator

from .. import _native
from .._native import Tensor

# A chunk is large enough for all threads, and small enough that its buffer is reused.
CHUNK_ELEMENTS = 2 << 20


class LazyTensor(abc.ABC):
    """Has the `shape`, `size`, `nbytes` and `_element` of the tensor that it computes."""

    def __init__(self, shape: tuple[int, ...], element: str) -> None:
        self.shape = shape
        self._element = element

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ((_native.get_element_type(self._element)[2] + 7) // 8)

    @abc.abstractmethod
    def materialize(self) -> Tensor:
        """Compute the whole tensor. The result is not cached."""

    def iterate_chunks(self) -> Iterator[Tensor]:
        """As the module-level `iterate_chunks`. Subclasses override this to bound memory."""
        return iterate_chunks(self.materialize())

    def __repr__(self) -> str:
        return f"Tensor({'x'.join([*map(str, self.shape), self._element])})"


type TensorSource = Tensor | LazyTensor


class DeferredTensor(LazyTensor):
    """A tensor that `load` reads, decodes or downloads."""

    def __init__(self, shape: tuple[int, ...], element: str, load: Callable[[], Tensor]) -> None:
        super().__init__(shape, element)
        self._load = load

    def materialize(self) -> Tensor:
        return self._load()


class ConvertedTensor(LazyTensor):
    """`source` converted to `element`. `name` is for error messages."""

    def __init__(self, source: TensorSource, element: str, overflow: str, name: str) -> None:
        super().__init__(source.shape, element)
        self.source, self.overflow, self.name = source, overflow, name

    def materialize(self) -> Tensor:
        return self._convert(materialize(self.source))

    def iterate_chunks(self) -> Iterator[Tensor]:
        return map(self._convert, iterate_chunks(self.source))

    def _convert(self, tensor: Tensor) -> Tensor:
        return _native.convert(tensor, self._element, self.overflow, self.name)


def materialize(source: TensorSource) -> Tensor:
    return source if isinstance(source, Tensor) else source.materialize()


def iterate_chunks(source: TensorSource) -> Iterator[Tensor]:
    """Yield the elements in C order, as possibly strided tensors of bounded size."""
    if not isinstance(source, Tensor):
        yield from source.iterate_chunks()
    elif source.size <= CHUNK_ELEMENTS:
        yield source
    else:
        row_count, row_stride = source.shape[0], source.strides[0]
        # Packed rows are taken in multiples of 8, which start on a byte boundary.
        multiple = 8 if source._packed and row_stride % 8 else 1
        step = max(CHUNK_ELEMENTS * row_count // source.size // multiple, 1) * multiple
        for start in range(0, row_count, step):
            shape, strides = (min(step, row_count - start), *source.shape[1:]), source.strides
            if step == 1:
                row = _native.restride(source, start * row_stride, shape[1:], strides[1:])
                yield from iterate_chunks(row)
            else:
                yield _native.restride(source, start * row_stride, shape, strides)


def get_identity(source: TensorSource) -> object:
    """Equal for two live sources only if they are certain to have equal values."""
    if isinstance(source, ConvertedTensor):
        return get_identity(source.source), source._element, source.overflow
    if isinstance(source, Tensor) and source.size:
        return source.data_ptr, source.shape, source.strides, source.dtype, source._packed
    return id(source)
