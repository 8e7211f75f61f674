"""The methods of `Tensor` that export to a framework."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import _native, _pickling
from .._extras import import_optional
from .._native import Tensor

if TYPE_CHECKING:
    from jax import Array as JaxArray
    from torch import Tensor as TorchTensor


@functools.cache
def _import_torch_adapter() -> ModuleType:
    from . import torch

    return torch


def to_numpy(self: Tensor) -> np.ndarray[Any, Any]:
    """View the tensor as a numpy array.

    Returns:
        An array on the same memory. Packed data is unpacked into a copy.

    Raises:
        RuntimeError: The mapped file behind the tensor was modified.
    """
    return self._to_numpy()


def to_torch(self: Tensor, copy: bool | None = None) -> TorchTensor:
    """Export the tensor to torch.

    Args:
        copy: None copies read-only memory, as torch has no read-only flag. False never copies,
            and True always does.

    Returns:
        A CPU tensor.

    Raises:
        TypeError: torch has no such dtype.
        ValueError: `copy` is False and a copy is required.
    """
    return _import_torch_adapter().export_tensor(self, copy)


def to_jax(self: Tensor) -> JaxArray:
    """Export the tensor to JAX.

    Returns:
        A CPU array. JAX copies unless the memory is contiguous and 64-byte aligned.

    Raises:
        ValueError: The data is 64-bit and `jax_enable_x64` is not set.
    """
    jax = import_optional("jax", "jax")
    array = _native.convert(self, self._element).numpy()
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise ValueError(
            f"JAX would narrow {array.dtype} to 32 bits. Set jax_enable_x64, or convert() first."
        )
    return jax.device_put(array, jax.devices("cpu")[0], may_alias=True).block_until_ready()


def to_array(self: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
    if self._packed and copy is False:
        raise ValueError("cannot unpack the tensor without a copy. Pass copy=None.")
    return np.array(self._to_numpy(), dtype=dtype, copy=copy)


def install_methods() -> None:
    for name, method in {
        "numpy": to_numpy,
        "torch": to_torch,
        "jax": to_jax,
        "__array__": to_array,
        "__reduce_ex__": _pickling.reduce,
    }.items():
        method.__name__, method.__qualname__ = name, f"Tensor.{name}"
        setattr(Tensor, name, method)
