"""The public calls from arrays to tensors."""

from __future__ import annotations

from .. import _native
from .._native import Tensor
from .._types import Array, DType, Overflow


def view(array_or_attribute: Array) -> Tensor:
    """View an array, or a `dense<>` or `dense_resource<>` attribute, without a copy.

    Args:
        array_or_attribute: The source. Its strides are kept.

    Returns:
        A tensor that keeps the memory alive. It is read-only for an attribute or a file.

    Raises:
        TypeError: The source is not an array of a supported element type.
        ValueError: The source has no data.
    """
    return _native.view(array_or_attribute)


def convert(array_or_attribute: Array, dtype: DType, *, overflow: Overflow = "raise") -> Tensor:
    """Convert an array to `dtype` in one pass, rounding once to nearest even.

    Args:
        array_or_attribute: The source, with any strides and byte order. A quantized GGUF
            tensor is dequantized to its logical shape, unless `dtype` is "ui8".
        dtype: The element type of the result.
        overflow: What a finite value outside the range of `dtype` gives: "raise" an error,
            "saturate" the largest finite value, and "ieee" infinity or NaN. For an integer
            `dtype`, only "ieee" accepts a fraction, and truncates it.

    Returns:
        A C-contiguous tensor. It is a view if the source is already that.

    Raises:
        TypeError: `dtype` is unknown, or the conversion would drop imaginary parts.
        ValueError: A value cannot be represented in `dtype`.
    """
    return _native.convert(array_or_attribute, dtype, overflow, None)
