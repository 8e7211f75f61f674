"""Imports and exports torch tensors. This module is loaded on first use of torch."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator
from typing import Any

from .. import _native
from .._extras import import_optional
from . import cuda
from .adapters import Adapted, Origin, require_copy
from .lazy import CHUNK_ELEMENTS, LazyTensor, TensorSource

torch = import_optional("torch", "torch")
_disable_current_modes = import_optional(
    "torch.utils._python_dispatch", "torch"
)._disable_current_modes
Tensor = torch.Tensor
to_dlpack = torch.utils.dlpack.to_dlpack

_OWNER = "_mlir_weights_owner"
_CPU = torch.device("cpu")


def _pin_storage(storage: Any) -> Any:
    """Stop torch from freeing the bytes of `storage`. Return their owner, if they have one.

    The allocation moves to a storage that no tensor uses, and `storage` is left pointing at
    the same bytes, and cannot resize or free them. `share_memory_()` then replaces only
    that pointer.
    """
    address = storage.data_ptr()
    owner = storage.__dict__.get(_OWNER)
    if owner is not None and owner.data_ptr() == address:
        return owner
    if not storage.is_shared():
        owner = torch._C._construct_storage_from_data_pointer(address, _CPU, storage.nbytes())
        setattr(storage, _OWNER, owner)
        storage._swap_data_ptr_(owner)
        return owner
    # Shared memory must stay with its storage to remain shared. `numpy()` forbids resizing.
    with _disable_current_modes():
        torch.empty(0, dtype=torch.uint8, device=_CPU).set_(storage).numpy()
    return None


def create_sample_capsules() -> list[tuple[object, Any]]:
    """A capsule of each kind that torch makes, with the tensor that it holds."""
    with _disable_current_modes():
        sample = torch.empty(1, device=_CPU)
        exporters = (torch._C._to_dlpack, torch._C._to_dlpack_versioned)
        return [(export(sample), sample) for export in exporters]


def is_without_data(tensor: Any) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor) or bool(tensor.is_meta)


def _get_unsupported_reason(tensor: Any) -> str | None:
    if is_without_data(tensor):
        return "is a fake or meta tensor, with no data. Load it, or give an importer weights="
    if torch.nn.parameter.is_lazy(tensor):
        return "is not initialised. Run its module once first"
    if tensor.layout != torch.strided or tensor.is_nested:
        return f"is sparse or nested ({tensor.layout}). Call to_dense() first"
    if tensor.is_quantized:
        return f"is quantized ({tensor.dtype}). Call int_repr() or dequantize() first"
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, which wraps its data. Pass the tensor inside"
    shape, size = tuple(tensor.shape), tensor.untyped_storage().nbytes()
    last = sum((n - 1) * step for n, step in zip(shape, tensor.stride(), strict=True))
    if all(shape) and (tensor.storage_offset() + last + 1) * tensor.element_size() > size:
        return f"has a storage shrunk to {size} bytes, too few for {shape}. Restore it first"
    return None


def get_layout_key(tensor: Any) -> Hashable:
    """Equal for live tensors that are the same values in the same memory, meta ones included."""
    if (
        tensor.layout != torch.strided
        or tensor.is_nested
        or torch.nn.parameter.is_lazy(tensor)
        or not tensor.numel()
    ):
        return id(tensor)
    has_address = (
        not is_without_data(tensor) and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    )
    start = (
        tensor.data_ptr()
        if has_address
        else (tensor.untyped_storage()._cdata, tensor.storage_offset())
    )
    return (
        tensor.device,
        start,
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.is_neg(),
        tensor.is_conj(),
    )


def _check_supported(tensor: Any, subject: str) -> None:
    if reason := _get_unsupported_reason(tensor):
        raise ValueError(f"{subject} {reason}.")


def adapt_tensor(tensor: Any, subject: str, may_copy: bool) -> Adapted:
    """Importers run in FakeTensorMode, where even `detach()` fails, so modes are disabled."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        _check_supported(tensor, subject)
        plain = tensor.detach().as_subclass(Tensor)
        if not plain.is_cpu:
            require_copy(subject, f"it is on {plain.device}", may_copy)
        elif plain.is_neg() or plain.is_conj():
            require_copy(subject, "it is a lazy negation or conjugation", may_copy)
        else:
            try:
                to_dlpack(plain)
            except (BufferError, RuntimeError) as error:
                raise TypeError(f"torch cannot export {subject} ({plain.dtype}): {error}") from None
            return plain, None
        is_staged = plain.is_cuda and plain.nbytes >= cuda.MIN_STAGED_BYTES
        copy = cuda.download(plain) if is_staged else plain.cpu().resolve_conj().resolve_neg()
        return copy, Origin(plain.untyped_storage(), get_layout_key(tensor))


class _DeviceTensor(LazyTensor):
    """A tensor on a device, which is downloaded whole or in chunks."""

    def __init__(self, tensor: Any, name: str) -> None:
        super().__init__(tuple(tensor.shape), _native.get_element_type(tensor.dtype)[0])
        self._tensor, self._name = tensor, name

    def materialize(self) -> _native.Tensor:
        return _native.borrow(self._tensor, self._name)

    def iterate_chunks(self) -> Iterator[_native.Tensor]:
        pending = [self._tensor.detach()]
        while pending:
            if (part := pending.pop()).numel() <= CHUNK_ELEMENTS:
                yield _native.borrow(part, self._name)
            else:
                pending += reversed(part.squeeze().chunk(2))


def defer_download(tensor: Any, name: str) -> TensorSource:
    _check_supported(tensor, repr(name))
    if tensor.dtype == torch.float4_e2m1fn_x2:  # Its shape changes on import.
        return _native.borrow(tensor, name)
    return _DeviceTensor(tensor, name)


@functools.cache
def _has_dtype(element: str) -> bool:
    _, name, bits, _ = _native.get_element_type(element)
    return (bits >= 8 or name == "bool") and hasattr(torch, name)


def export_tensor(tensor: _native.Tensor, copy: bool | None) -> Any:
    if _has_dtype(tensor._element):
        if copy is None and tensor.readonly:
            copy = True
        try:
            return torch._C._from_dlpack(tensor.__dlpack__(copy=copy))
        except BufferError as error:
            raise ValueError(str(error)) from None
    if tensor._element != "f4E2M1FN" or not tensor.shape or tensor.shape[-1] % 2:
        raise TypeError(f"torch cannot hold {tensor!r}. Use convert() first.")
    require_copy("the tensor", "torch packs float4 in pairs", copy is not False)
    with _disable_current_modes():
        pairs = _native.pack(tensor).torch().view(torch.float4_e2m1fn_x2)
        return pairs.reshape(*tensor.shape[:-1], tensor.shape[-1] // 2)


_native.register_callbacks(
    TorchTensorType=Tensor,
    TorchParameterType=torch.nn.Parameter,
    TorchToDLPack=to_dlpack,
    TorchPinStorage=_pin_storage,
    TorchSampleCapsules=create_sample_capsules,
    TorchWrapImpl=torch._C._wrap_tensor_impl,
)
