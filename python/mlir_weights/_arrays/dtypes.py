"""The numpy dtypes of the element types, and the conversions that have no native kernel."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._native import Tensor
from .quantization import dequantize_with_gguf

# Steps bound the temporaries, and Python handles signals between them.
_STEP_ELEMENTS = 1 << 18


def get_numpy_dtype(name: str) -> np.dtype[Any]:
    scalar = getattr(ml_dtypes, name, None) or getattr(np, name, None)
    if scalar is None:
        raise TypeError(f"ml_dtypes {ml_dtypes.__version__} has no {name}. Upgrade it.")
    dtype: np.dtype[Any] = np.dtype(scalar)
    return dtype


def get_dtype_name(dtype: Any) -> str:
    """The name of a numpy, JAX, torch, MLX or MLIR type object."""
    if isinstance(dtype, np.dtype | type):
        return str(np.dtype(dtype).name)
    return str(dtype).rpartition(".")[2]


def convert_with_numpy(
    source: Tensor, target: Tensor, overflow: str, name: str | None
) -> np.generic | None:
    """Fill `target` from contiguous `source`, for a pair of types that has no native kernel.

    Returns:
        A value that `target` cannot represent, or None if the conversion is complete.
    """
    if source.size == 0:
        return None
    if source.quantization:
        dequantize_with_gguf(source, source.quantization, target, overflow, name)
        return None
    if _is_complex(source.dtype) and not _is_complex(target.dtype):
        raise TypeError(
            f"converting {source.dtype} to {target.dtype} would drop the imaginary parts. "
            "Take the real parts first."
        )
    inputs, outputs = source.numpy().reshape(-1), target.numpy().reshape(-1)
    for start in range(0, inputs.size, _STEP_ELEMENTS):
        values, results = (each[start : start + _STEP_ELEMENTS] for each in (inputs, outputs))
        if _is_complex(results.dtype):
            _convert_to_complex(values, results, overflow, name)
        elif results.dtype == np.float64:
            results[:] = values
        elif (rejected := _convert_to_integer(values, results, overflow)) is not None:
            return rejected
    return None


def _is_complex(dtype: np.dtype[Any]) -> bool:
    return "complex" in dtype.name


def _view_parts(array: NDArray[Any]) -> NDArray[Any]:
    """View a vector as a matrix of real numbers: two columns if it is complex, else one."""
    if not _is_complex(array.dtype):
        return array[:, np.newaxis]
    part = _native.get_element_type(array.dtype)[0].removeprefix("complex<").removesuffix(">")
    return array.view(get_numpy_dtype(_native.get_element_type(part)[1])).reshape(-1, 2)


def _convert_to_complex(
    values: NDArray[Any], results: NDArray[Any], overflow: str, name: str | None
) -> None:
    inputs, outputs = _view_parts(values), _view_parts(results)
    part_count = inputs.shape[1]
    outputs[:, :part_count] = _native.convert(inputs, outputs.dtype, overflow, name).numpy()
    outputs[:, part_count:] = 0


def _convert_to_integer(
    values: NDArray[Any], results: NDArray[Any], overflow: str
) -> np.generic | None:
    """numpy's cast of a value that is out of range depends on the CPU, so none reaches it."""
    if values.dtype.kind not in "iu" and values.dtype not in (np.float32, np.float64):
        values = _native.convert(values, "f32").numpy()
    if results.dtype == np.bool_ and overflow == "ieee":
        results[:] = values != 0
        return None
    if values.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            truncated = np.trunc(values)
            is_rejected = np.isnan(values) if overflow == "ieee" else truncated != values
        if is_rejected.any():
            rejected: np.generic = values[is_rejected.argmax()]
            return rejected
        values = truncated
    low, high = _get_integer_range(results.dtype)
    minimum, maximum = values.min(), values.max()
    # Python compares an int with a float exactly.
    if low <= minimum.item() and maximum.item() <= high:
        np.copyto(results, values, casting="unsafe")
    elif overflow == "saturate":
        # `high` may be inexact as a float; `high + 1` is a power of two.
        is_low, is_high = values < low, values >= high + 1
        np.copyto(results, np.where(is_low | is_high, 0, values), casting="unsafe")
        results[is_low], results[is_high] = low, high
    else:
        extreme: np.generic = minimum if minimum.item() < low else maximum
        return extreme
    return None


def _get_integer_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    if dtype == np.bool_:
        return 0, 1
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return int(limits.min), int(limits.max)
