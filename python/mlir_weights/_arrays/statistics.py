"""Summaries of one tensor, and the difference between two, each in one pass."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .. import _native
from .._native import Tensor
from .._types import Array
from .lazy import LazyTensor, TensorSource, iterate_chunks
from .quantization import dequantize_blocks


class Statistics(NamedTuple):
    """The first four fields cover the finite elements, and are NaN if there are none.

    Attributes:
        min: The lowest value; an exact `int` for an integer type.
        max: The highest value; an exact `int` for an integer type.
        mean: The arithmetic mean.
        std: The population standard deviation.
        nan_count: The number of NaNs.
        inf_count: The number of infinities of either sign.
        zero_count: The number of zeros of either sign.
    """

    min: float
    max: float
    mean: float
    std: float
    nan_count: int
    inf_count: int
    zero_count: int


class Difference(NamedTuple):
    """Both fields are infinite if one side has a NaN or an infinity that the other lacks.

    Attributes:
        absolute: The largest `abs(a - b)`.
        relative: The largest `abs(a - b) / max(abs(a), abs(b))`, as in `math.isclose`.
    """

    absolute: float
    relative: float


def compute_statistics(array: Array | LazyTensor) -> Statistics:
    """Summarize an array in one pass, accumulating in f64.

    Args:
        array: An array or attribute of a float, integer or bool type, with any strides.
            A quantized GGUF tensor is dequantized.

    Returns:
        The range, mean and standard deviation, and the counts of special values.

    Raises:
        TypeError: `array` is not an array, or is complex.
    """
    return Statistics(*_native.compute_statistics(_iterate_tensors(_get_real_source(array))))


def compute_histogram(
    source: Array | LazyTensor, low: float, high: float, bin_count: int
) -> list[int]:
    """Count the elements in each of `bin_count` equal bins.

    Args:
        source: As for `compute_statistics`.
        low: The lower edge of the first bin.
        high: The upper edge of the last bin, which includes it. If it equals `low`, only the
            first bin is used.
        bin_count: The number of bins, from 1 to 65,536.

    Returns:
        The count for each bin. NaNs and elements outside the range are in none.

    Raises:
        TypeError: `source` is not an array, or is complex.
        ValueError: The range is not finite or not ordered, or `bin_count` is out of range.
    """
    chunks = _iterate_tensors(_get_real_source(source))
    return _native.compute_histogram(chunks, float(low), float(high), bin_count)


def compute_difference(first: Array | LazyTensor, second: Array | LazyTensor) -> Difference:
    """Compare two arrays of one shape. 64-bit integers are subtracted before any rounding.

    Args:
        first: As for `compute_statistics`.
        second: The same, of any element type and strides.

    Returns:
        The largest absolute error and the largest relative error. Two NaNs are equal.

    Raises:
        TypeError: An argument is not an array, or is complex.
        ValueError: The shapes differ.
    """
    left, right = _get_real_source(first), _get_real_source(second)
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        return Difference(*_native.compute_difference(left, right))
    if left.shape != right.shape:
        raise ValueError(f"cannot compare shape {left.shape} with shape {right.shape}")
    errors = [_native.compute_difference(*pair) for pair in _iterate_aligned_chunks(left, right)]
    return Difference(*map(max, zip((0.0, 0.0), *errors, strict=True)))


def _get_real_source(array: Array | LazyTensor) -> TensorSource:
    source = array if isinstance(array, LazyTensor) else _native.borrow(array, None)
    if source._element.startswith("complex"):
        raise TypeError(
            f"expected a float or integer type, got {source._element}. "
            "Pass the real and imaginary parts separately."
        )
    return dequantize_blocks(source, "array")


def _iterate_tensors(source: TensorSource) -> Iterator[Tensor]:
    """A `Tensor` is not split, so that the kernel can read it in memory order."""
    return iter([source]) if isinstance(source, Tensor) else source.iterate_chunks()


def _iterate_aligned_chunks(
    first: TensorSource, second: TensorSource
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield vectors of equal length, whatever the chunk boundaries of each source."""
    first_vectors, second_vectors = (
        (_native.convert(chunk, chunk._element).numpy().reshape(-1) for chunk in chunks)
        for chunks in (iterate_chunks(first), iterate_chunks(second))
    )
    right = None
    for left in first_vectors:
        while left.size:
            if right is None or right.size == 0:
                right = next(second_vectors)
            size = min(left.size, right.size)
            yield _native.borrow(left[:size], None), _native.borrow(right[:size], None)
            left, right = left[size:], right[size:]
