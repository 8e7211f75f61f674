"""The lazy weight that every safetensors scheme reduces to: codes with a scale for each block."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from ... import _native
from ..._arrays.lazy import CHUNK_ELEMENTS, DeferredTensor, TensorSource, materialize
from ..._arrays.quantization import DequantizedTensor
from ..._native import Tensor

# The height and width of a block. None spans the whole matrix.
type BlockShape = tuple[int | None, int | None]

PER_TENSOR: BlockShape = (None, None)
PER_CHANNEL: BlockShape = (1, None)


def parse_block_shape(key: str, value: Any) -> BlockShape:
    """Validate the configuration entry `key`."""
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    if not is_pair or not all(type(side) is int and side > 0 for side in value):
        raise ValueError(f"{key} must give two positive integers, got {value!r:.80}")
    return value[0], value[1]


def reinterpret_source(source: TensorSource, element: str, shape: Sequence[int]) -> TensorSource:
    """The bytes of `source` as `element`, packed if that is a sub-byte type.

    Each row of `shape` starts on a row of `source`, whose remaining bits are padding.
    """

    def load() -> Tensor:
        data = _native.convert(materialize(source), source._element)
        if data.size == 0:
            return _native.reinterpret(data, 0, element, shape)
        row_length = (
            data.nbytes * 8 // _native.get_element_type(element)[2] // math.prod(shape[:-1])
        )
        padded = _native.reinterpret(data, 0, element, (*shape[:-1], row_length), packed=True)
        return _native.restride(padded, 0, shape, padded.strides)

    return DeferredTensor(tuple(shape), element, load)


def unpack_float4(name: str, codes: TensorSource) -> TensorSource:
    """The E2M1 values in a tensor of bytes, low nibble first."""
    if codes._element == "f4E2M1FN":
        return codes
    if codes._element not in ("ui8", "i8") or not codes.shape:
        raise ValueError(f"{name!r} must hold pairs of 4-bit floats as bytes, got {codes!r}")
    return reinterpret_source(codes, "f4E2M1FN", (*codes.shape[:-1], 2 * codes.shape[-1]))


@dataclasses.dataclass(frozen=True)
class Scaling:
    """Codes become `(code - zero_point - zero_point_offset) * (scale * multiplier / divisor)`."""

    scales: TensorSource
    zero_points: TensorSource | None = None
    zero_point_offset: int = 0
    multiplier: TensorSource | None = None
    divisor: TensorSource | None = None


class ScaledTensor(DequantizedTensor):
    """A weight whose last two axes are divided into blocks.

    The block shape is the first of `block_shapes` that matches the shape of the scales.
    `transposed` swaps the last two axes of the result.
    """

    def __init__(
        self,
        name: str,
        codes: TensorSource,
        scaling: Scaling,
        block_shapes: Sequence[BlockShape],
        *,
        transposed: bool = False,
    ) -> None:
        if len(codes.shape) < 2:
            raise ValueError(f"{name!r} must have at least two dimensions, got {codes!r}")
        *batch_shape, row_count, column_count = codes.shape
        shape = (*batch_shape, column_count, row_count) if transposed else codes.shape
        super().__init__(shape, name)
        self._codes, self._transposed = codes, transposed
        self._scaling = _check_scaling(name, scaling)
        self._matrix_shape, self._block_shape = _match_blocks(
            name, codes.shape, scaling.scales.shape, block_shapes
        )

    def materialize(self) -> Tensor:
        if self.size == 0:
            return _native.reinterpret(_native.allocate(0), 0, self._element, self.shape)
        strides = [math.prod(self.shape[i + 1 :]) for i in range(len(self.shape) - 2)]
        return self._decode(self._create_decoder(), 0, self.shape, strides)

    def iterate_chunks(self) -> Iterator[Tensor]:
        if self.size <= CHUNK_ELEMENTS:
            yield self.materialize()
            return
        decoder = self._create_decoder()
        row_count, column_count = self.shape[-2:]
        step = max(CHUNK_ELEMENTS // column_count, 1)
        for matrix_offset in range(0, self.size, row_count * column_count):
            for row in range(0, row_count, step):
                offset = matrix_offset + row * (1 if self._transposed else column_count)
                yield self._decode(decoder, offset, (min(step, row_count - row), column_count), [])

    def _decode(
        self,
        decoder: _native.ScaledDecoder,
        offset: int,
        shape: Sequence[int],
        batch_strides: list[int],
    ) -> Tensor:
        row_stride = self._codes.shape[-1]
        strides = batch_strides + ([1, row_stride] if self._transposed else [row_stride, 1])
        return decoder.decode(offset, shape, strides, self._element, self.overflow, self.name)

    def _create_decoder(self) -> _native.ScaledDecoder:
        scaling = self._scaling
        return _native.ScaledDecoder(
            materialize(self._codes),
            materialize(scaling.scales),
            None if scaling.zero_points is None else materialize(scaling.zero_points),
            self._matrix_shape,
            self._block_shape,
            scaling.zero_point_offset,
            _read_factor(scaling.multiplier),
            _read_factor(scaling.divisor),
        )


def _read_factor(source: TensorSource | None) -> float:
    return 1.0 if source is None else float(materialize(source).numpy().item())


def _is_float(source: TensorSource) -> bool:
    return _native.get_element_type(source._element)[3]


def _check_scaling(name: str, scaling: Scaling) -> Scaling:
    """Validate the parts, and read scales that are stored as bytes as E8M0."""
    scales, zero_points = scaling.scales, scaling.zero_points
    if scales._element == "ui8":
        scales = reinterpret_source(scales, "f8E8M0FNU", scales.shape or (1,))
    if not _is_float(scales):
        raise ValueError(f"the scale of {name!r} must be a float or an E8M0 byte, got {scales!r}")
    if zero_points is not None and _strip_ones(zero_points.shape) != _strip_ones(scales.shape):
        raise ValueError(
            f"the zero point of {name!r} has shape {zero_points.shape}, "
            f"but its scale has shape {scales.shape}"
        )
    for factor in (scaling.multiplier, scaling.divisor):
        if factor is not None and (factor.size != 1 or not _is_float(factor)):
            raise ValueError(f"the global scale of {name!r} must be one float, got {factor!r}")
    return dataclasses.replace(scaling, scales=scales)


def _strip_ones(shape: Sequence[int]) -> tuple[int, ...]:
    """Writers differ in whether they keep trailing axes of size 1."""
    end = len(shape)
    while end and shape[end - 1] == 1:
        end -= 1
    return tuple(shape[:end])


def _match_blocks(
    name: str,
    shape: tuple[int, ...],
    scale_shape: tuple[int, ...],
    block_shapes: Sequence[BlockShape],
) -> tuple[tuple[int, int], tuple[int, int]]:
    """The shapes of one matrix and of one block."""
    *batch_shape, row_count, column_count = shape
    if PER_TENSOR in block_shapes and math.prod(scale_shape) == 1:
        whole = math.prod(shape[:-1]), column_count
        return whole, whole
    expected = []
    for block_height, block_width in block_shapes:
        height = max(min(block_height or row_count, row_count), 1)
        width = max(min(block_width or column_count, column_count), 1)
        grid = (*batch_shape, -(-row_count // height), -(-column_count // width))
        if _strip_ones(grid) == _strip_ones(scale_shape):
            return (row_count, column_count), (height, width)
        expected.append(str(grid))
    raise ValueError(
        f"the scale of {name!r} has shape {scale_shape}, but a weight of shape {shape} needs "
        f"{' or '.join(expected)}. Check that config.json belongs to this checkpoint."
    )
