"""Copies a torch tensor from a CUDA device to the host.

`cpu()` faults its output in on one thread, a small page at a time, which takes far longer than
the transfer. Here the device writes to one pinned buffer, and all cores copy that to huge pages.
"""

from __future__ import annotations

from typing import Any

from .. import _native
from .._extras import import_optional

torch = import_optional("torch", "torch")

MIN_STAGED_BYTES = 128 << 10  # Below this, the extra calls cost more than they save.
_STAGING_BUFFER_BYTES = 32 << 20


def download(tensor: Any) -> Any:
    """A contiguous copy, with any lazy negation or conjugation applied."""
    target = _native.allocate(tensor.nbytes).torch()
    pinned = torch.empty(_STAGING_BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
    _copy_staged(tensor, target, pinned)
    return target.view(tensor.dtype).view(tensor.shape)


def _copy_staged(source: Any, target: Any, pinned: Any) -> None:
    if source.nbytes <= _STAGING_BUFFER_BYTES:
        staged = pinned[: source.nbytes]
        staged.view(source.dtype).view(source.shape).copy_(source)
        target.copy_(staged)
        return
    halves = source.squeeze().chunk(2)
    for half, destination in zip(
        halves, target.split([each.nbytes for each in halves]), strict=True
    ):
        _copy_staged(half, destination, pinned)
