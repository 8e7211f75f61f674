"""Adapts an array to a type that the extension imports.

Each adapter returns a numpy array, a plain torch tensor or a DLPack capsule and, if it made a
copy, the copy's `Origin`.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from .lazy import LazyTensor

_CPU = (1, 0)
_HOST_DEVICE_TYPES = {1, 3, 11}  # The CPU, and memory that CUDA or ROCm has pinned on it.


class Origin:
    """Equal for copies of the same `part` of one live `source`.

    An address is not a unique key: a lazy mapping frees each array, and the next one reuses
    its address. The reference is weak so that such a model need not fit on its device.
    """

    def __init__(self, source: object, part: Hashable = None) -> None:
        self._key = id(source), part
        self._source: Callable[[], object]
        try:
            self._source = weakref.ref(source)
        except TypeError:
            self._source = lambda: source

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Origin) or self._key != other._key:
            return False
        return self._source() is not None and other._source() is not None


Adapted = tuple[object, Origin | None]


def require_copy(subject: str, reason: str, may_copy: bool) -> None:
    if not may_copy:
        raise ValueError(
            f"cannot view {subject} without a copy: {reason}. Pass copy=None to allow one."
        )


def is_on_host(array: Any) -> bool:
    """False only for a DLPack producer on another device that states its shape and dtype."""
    if not all(hasattr(array, name) for name in ("__dlpack_device__", "shape", "dtype")):
        return True
    try:
        return array.__dlpack_device__()[0] in _HOST_DEVICE_TYPES
    except (BufferError, RuntimeError, TypeError, ValueError):
        return True  # The import reports the cause.


def create_sample_capsules() -> list[tuple[object, object]]:
    """A capsule of each kind that numpy exports, with the array that it holds."""
    sample = np.zeros(1)
    return [(sample.__dlpack__(max_version=version), sample) for version in (None, (1, 0))]


def adapt_array(array: Any, subject: str, may_copy: bool) -> Adapted:
    if isinstance(array, LazyTensor):
        require_copy(subject, "it must be decoded or converted", may_copy)
        return array.materialize(), Origin(array)
    if isinstance(array, np.generic):
        return np.asarray(array), None
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        from .torch import adapt_tensor

        return adapt_tensor(array, subject, may_copy)
    if (jax := sys.modules.get("jax")) is not None and isinstance(array, jax.Array):
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            return jax.random.key_data(array), None
    if hasattr(array, "__dlpack__"):
        return _adapt_via_dlpack(array, subject, may_copy)
    try:
        buffer = memoryview(array)
    except TypeError:
        raise TypeError(
            f"{subject} is a {type(array).__name__}. Pass a numpy array, a tensor, a DLPack "
            "producer or a buffer; numpy.asarray makes one from a list or a number."
        ) from None
    result = np.asarray(buffer)
    return result.view(np.uint8) if result.dtype == "S1" else result, None


def adapt_via_numpy(array: Any, subject: str, may_copy: bool) -> Adapted:
    require_copy(subject, "DLPack cannot describe it", may_copy)
    return np.asarray(array), None


def _adapt_via_dlpack(array: Any, subject: str, may_copy: bool) -> Adapted:
    try:
        device = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else _CPU
        if device[0] in _HOST_DEVICE_TYPES:
            return _export_capsule(array), None
        require_copy(subject, f"it is on DLPack device {tuple(map(int, device))}", may_copy)
        if hasattr(array, "unsafe_buffer_pointer"):  # JAX's DLPack export copies this again.
            return np.asarray(array), Origin(array)
        return array.__dlpack__(max_version=(1, 1), dl_device=_CPU, copy=True), Origin(array)
    except (BufferError, RuntimeError, TypeError):
        # JAX exports neither int4 nor a sharded array, but converts both.
        if not hasattr(array, "__array__"):
            raise
        return adapt_via_numpy(array, subject, may_copy)


def _export_capsule(array: Any) -> object:
    try:
        return array.__dlpack__(max_version=(1, 1))
    except TypeError:
        return array.__dlpack__()  # The protocol's fallback for a producer without `max_version`.
