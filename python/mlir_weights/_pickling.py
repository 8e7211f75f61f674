"""The pickle form of a Tensor."""

from __future__ import annotations

from typing import Any

from . import _native


def reduce(tensor: _native.Tensor, protocol: int) -> tuple[Any, ...]:
    from pickle import PickleBuffer

    buffer = _native.export_bytes(tensor)
    data = PickleBuffer(buffer) if protocol >= 5 else bytes(buffer)
    return rebuild, (tensor._element, tensor.shape, data, *(tensor._quantization or ()))


def rebuild(element: str, shape: tuple[int, ...], data: Any, *quantization: Any) -> _native.Tensor:
    """Stored pickles name this function, so its module and its arguments are fixed.

    `quantization` is empty, or the block type and the logical shape.
    """
    tensor = _native.reinterpret(_native.view(memoryview(data).cast("B")), 0, element, shape)
    return _native.with_quantization(tensor, *quantization) if quantization else tensor
