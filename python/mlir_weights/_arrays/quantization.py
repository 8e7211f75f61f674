"""Quantized tensors: the GGUF marking of a `Tensor`, and lazy dequantization."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from .. import _native
from .._extras import import_optional
from .._native import Tensor
from .lazy import CHUNK_ELEMENTS, LazyTensor, TensorSource, iterate_chunks

# `gguf` makes many temporaries, which stay in the cache at this size.
_GGUF_STEP_ELEMENTS = 1 << 18


class Quantization(NamedTuple):
    """How the bytes of a GGUF tensor encode its values.

    Attributes:
        block_type: The name of the GGUF type, such as "Q4_K".
        shape: The shape of the dequantized tensor.
    """

    block_type: str
    shape: tuple[int, ...]


def get_quantization(tensor: Tensor) -> Quantization | None:
    """The block type and logical shape of quantized GGUF data, or None for any other tensor."""
    fields = tensor._quantization
    return None if fields is None else Quantization(*fields)


setattr(Tensor, "quantization", property(get_quantization))  # noqa: B010 - read-only in the stub


def dequantize_with_gguf(
    source: Tensor, quantization: Quantization, target: Tensor, overflow: str, name: str | None
) -> None:
    """Fill `target` from contiguous `source`, for a block type that has no native kernel."""
    gguf = import_optional("gguf", "gguf")
    inputs = source.numpy().reshape(-1, source.shape[-1])
    outputs = target.numpy().reshape(-1, target.shape[-1])
    step = max(_GGUF_STEP_ELEMENTS // target.shape[-1], 1)
    for start in range(0, len(inputs), step):
        try:
            block_type = gguf.GGMLQuantizationType[quantization.block_type]
            with np.errstate(all="ignore"):
                values = gguf.quants.dequantize(inputs[start : start + step], block_type)
        except (KeyError, NotImplementedError):
            raise ValueError(
                f"cannot dequantize {'the array' if name is None else repr(name)}: the gguf "
                f"package has no decoder for {quantization.block_type}. Upgrade gguf, or use a "
                "file of another type."
            ) from None
        outputs[start : start + step] = _native.convert(values, target.dtype, overflow, name)


class DequantizedTensor(LazyTensor):
    """A quantized weight under its logical shape; f32 by default. `name` is for error messages."""

    def __init__(self, shape: tuple[int, ...], name: str) -> None:
        super().__init__(shape, "f32")
        self.name = name
        self.overflow = "raise"

    def with_element(self, element: str, overflow: str = "raise") -> Self:
        """The same weight, decoded directly to the float type `element`."""
        result = copy.copy(self)
        result._element, result.overflow = _native.get_element_type(element)[0], overflow
        return result


class BlockTensor(DequantizedTensor):
    """The values of a `Tensor` that holds GGUF blocks."""

    def __init__(self, blocks: Tensor, quantization: Quantization, name: str) -> None:
        super().__init__(quantization.shape, name)
        self._blocks = blocks

    def materialize(self) -> Tensor:
        return self._decode(self._blocks)

    def iterate_chunks(self) -> Iterator[Tensor]:
        # Only a chunk that consists of complete rows keeps its marking.
        if self._blocks.shape[-1] > CHUNK_ELEMENTS:
            return super().iterate_chunks()
        return map(self._decode, iterate_chunks(_native.convert(self._blocks, "ui8")))

    def _decode(self, blocks: Tensor) -> Tensor:
        return _native.convert(blocks, self._element, self.overflow, self.name)


def dequantize_blocks(source: TensorSource, name: str) -> TensorSource:
    """A `BlockTensor` if `source` holds GGUF blocks, else `source` itself."""
    if isinstance(source, Tensor) and (quantization := source.quantization):
        return BlockTensor(source, quantization, name)
    return source
