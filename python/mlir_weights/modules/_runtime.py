"""Hands tensors to IREE's runtime."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from .. import _native
from .._arrays.lazy import materialize
from .._arrays.sources import get_sources
from .._extras import import_optional
from .._io.reading import get_bytes
from .._types import Checkpoint
from ..checkpoints._elements import get_stored_bits
from ..checkpoints._open import open_tensors

if TYPE_CHECKING:
    from iree.runtime import ParameterIndex


def create_parameter_index(tensors: Checkpoint) -> ParameterIndex:
    """Create IREE's index of parameters, on the tensors' own memory where that is contiguous.

    Args:
        tensors: What `prepare_parameters` returned. IREE checks no type, so pass a checkpoint's
            path or other arrays only if they are known to fit.

    Returns:
        An `iree.runtime.ParameterIndex`, which keeps the memory alive.

    Raises:
        TypeError: An entry is not an array.
    """
    index = import_optional("iree.runtime", "iree").ParameterIndex()
    arrays = open_tensors(tensors) if isinstance(tensors, str | os.PathLike) else tensors
    for name, source in get_sources(arrays).items():
        tensor = _native.view(materialize(source))
        is_packed = get_stored_bits(tensor._element) < 8
        index.add_buffer(name, get_bytes(_native.pack(tensor) if is_packed else tensor))
    return index
