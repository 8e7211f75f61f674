"""Turns the pickled form of a torch tensor, a storage or a numpy array into a tensor."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import _native
from ..._arrays.lazy import DeferredTensor, TensorSource
from ..._native import Tensor
from .unpickling import Global, Instance

_STORAGE_ELEMENTS = {
    "BFloat16Storage": "bf16",
    "HalfStorage": "f16",
    "FloatStorage": "f32",
    "DoubleStorage": "f64",
    "BoolStorage": "i1",
    "CharStorage": "i8",
    "ShortStorage": "i16",
    "IntStorage": "i32",
    "LongStorage": "i64",
    "ByteStorage": "ui8",
    "UntypedStorage": "ui8",
    "ComplexFloatStorage": "complex<f32>",
    "ComplexDoubleStorage": "complex<f64>",
}
REBUILD_PREFIX = "torch._utils._rebuild_"
_UNSUPPORTED_TENSORS = {
    "meta_tensor_no_storage": "it was on the meta device, so the file has no data for it",
    "sparse_tensor": "it is sparse. Call to_dense() before saving it",
    "nested_tensor": "it is a nested tensor. Call unbind() before saving it",
}
_NUMPY_CONSTRUCTOR = re.compile(r"numpy\._?core\.(multiarray\._reconstruct|numeric\._frombuffer)")
_MAX_INDEX = 1 << 56


@dataclass(slots=True, eq=False)
class Storage:
    """`count` elements under `key`. Files from before torch 0.4 may view a range of them."""

    key: str
    element: str
    count: int
    view_range: tuple[int, int]
    data: Tensor | None = None

    @property
    def element_size(self) -> int:
        return (_native.get_element_type(self.element)[2] + 7) // 8

    def set_data(self, data: Tensor) -> None:
        size = self.element_size
        if data.nbytes != self.count * size:
            raise ValueError(
                f"it is corrupt: storage {self.key!r:.40} has {data.nbytes} bytes, and "
                f"{self.count} elements of {self.element} need {self.count * size}"
            )
        start, count = self.view_range
        self.data = _native.reinterpret(data, start * size, "ui8", [count * size])


def _are_indices(*values: object) -> bool:
    return all(type(value) is int and 0 <= value < _MAX_INDEX for value in values)


def parse_storage_id(storage_id: Any) -> Storage:
    match storage_id:
        case ("storage", Global(class_name), str(key), _, count, *view):
            class_name = class_name.rpartition(".")[2]
            if class_name.startswith("Q"):
                raise ValueError(
                    f"it has a torch.ao quantized tensor ({class_name}). Call dequantize() or "
                    "int_repr() before saving it."
                )
            match view:
                case [(_, start, view_count)]:
                    view_range = (start, view_count)
                case _:
                    view_range = (0, count)
            if class_name in _STORAGE_ELEMENTS and _are_indices(count, *view_range):
                return Storage(key, _STORAGE_ELEMENTS[class_name], count, view_range)
    raise ValueError("it is corrupt: a persistent id is not that of a storage")


def _view_storage(
    data: Tensor, element: str, offset: Any, shape: tuple[Any, ...], strides: tuple[Any, ...]
) -> Tensor:
    """`offset` and `strides` count elements, as in torch."""
    if len(shape) != len(strides) or not _are_indices(offset, *shape, *strides):
        raise ValueError("its offset, shape or strides are invalid")
    is_packed = element == "float4_e2m1fn_x2"
    size = 1 if is_packed else (_native.get_element_type(element)[2] + 7) // 8
    is_empty = 0 in shape
    last = offset + sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True))
    if not is_empty and (last + 1) * size > data.nbytes:
        raise ValueError(f"it ends at byte {(last + 1) * size} of a storage of {data.nbytes}")
    if is_packed:
        if shape and shape[-1] > 1 and strides[-1] != 1:
            raise ValueError("it is float4 with a strided last dimension. Call contiguous() on it")
        element, offset = "f4E2M1FN", 2 * offset
        shape = (*shape[:-1], 2 * math.prod(shape[-1:]))
        strides = (*(2 * stride for stride in strides[:-1]), 1)
    if is_empty:
        return _native.reinterpret(data, 0, element, shape)
    count = data.nbytes * 2 if is_packed else data.nbytes // size
    elements = _native.reinterpret(data, 0, element, [count], is_packed)
    return _native.restride(elements, offset * size, shape, [stride * size for stride in strides])


def _apply_flags(tensor: Tensor, flags: Any) -> TensorSource:
    """torch saves a conjugated or negated view as its base and a flag."""
    pairs = flags.pairs if isinstance(flags, Instance) else []
    is_conjugated, is_negated = ("conj", True) in pairs, ("neg", True) in pairs
    if not is_conjugated and not is_negated:
        return tensor

    def resolve_flags() -> Tensor:
        array = np.conjugate(tensor.numpy()) if is_conjugated else tensor.numpy()
        return _native.view(np.asarray(np.negative(array) if is_negated else array))

    return DeferredTensor(tensor.shape, tensor._element, resolve_flags)


def _rebuild_torch_tensor(instance: Instance) -> TensorSource:
    kind = instance.constructor_name.removeprefix(REBUILD_PREFIX)
    match kind, instance.arguments:
        case (
            "tensor" | "tensor_v2" | "tensor_v3",
            (Storage(data=Tensor() as data) as storage, offset, [*shape], [*strides], *rest),
        ) if len(shape) <= 64:
            element, extras = storage.element, rest[2:]  # After requires_grad and the hooks.
            if kind == "tensor_v3":
                if not extras or not isinstance(dtype := extras.pop(0), Global):
                    raise ValueError("it has no dtype")
                element = dtype.name.removeprefix("torch.")
            tensor = _view_storage(data, element, offset, tuple(shape), tuple(strides))
            return _apply_flags(tensor, extras[0] if extras else None)
    raise ValueError(_UNSUPPORTED_TENSORS.get(kind, f"{instance!r} is corrupt or not supported"))


def _get_numpy_fields(instance: Instance) -> tuple[str, Any, bool, Any] | None:
    """The dtype, shape, Fortran order and bytes of a pickled numpy array of numbers."""
    if not _NUMPY_CONSTRUCTOR.fullmatch(instance.constructor_name):
        return None
    match instance.state, instance.arguments:
        case (_, shape, dtype, is_fortran, content), _:
            pass
        case None, (content, dtype, shape, order):  # Pickle protocol 5.
            is_fortran = order == "F"
        case _:
            return None
    match dtype:
        case Instance(arguments=(str(code), *_), state=(_, "<" | ">" | "|" as byte_order, *_)):
            if re.fullmatch(r"[biufc]\d{1,2}", code):
                return byte_order + code, shape, is_fortran is True, content
    return None


def _rebuild_numpy_array(dtype: str, shape: Any, is_fortran: bool, content: Any) -> Tensor:
    if isinstance(content, Instance):  # Pickle protocol 2 has no bytes, and encodes a str.
        content = content.arguments[0] if content.arguments else b""
    if isinstance(content, str):
        content = content.encode("latin-1")
    if not isinstance(shape, tuple) or not _are_indices(*shape):
        raise ValueError("its shape is invalid")
    array = np.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran else "C")
    return _native.view(array)


def is_tensor(value: object) -> bool:
    if isinstance(value, Instance):
        return value.constructor_name.startswith(REBUILD_PREFIX) or bool(_get_numpy_fields(value))
    return isinstance(value, Storage)


def rebuild_tensor(value: Instance | Storage) -> TensorSource:
    """Rebuild a `value` for which `is_tensor` holds."""
    if isinstance(value, Storage):
        assert value.data is not None
        return _native.reinterpret(value.data, 0, value.element, [value.view_range[1]])
    if fields := _get_numpy_fields(value):
        return _rebuild_numpy_array(*fields)
    return _rebuild_torch_tensor(value)
