"""Writes a checkpoint in the format that its suffix names."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence

from .._arrays.lazy import TensorSource
from .._arrays.sources import get_sources
from .._io.reading import get_suffix
from .._io.writing import Destination, Write, open_atomic
from .._types import ArrayTree, StrPath
from ._irpa import write_irpa
from ._safetensors import write_safetensors

type Writer = Callable[[Mapping[str, TensorSource], Write], None]

_UNWRITABLE_FORMATS = {
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt", ".pt2", ".distcp"), "torch"),
    **dict.fromkeys((".mlir", ".mlirbc"), "an MLIR module"),
    **dict.fromkeys((".npy", ".npz"), "numpy"),
    **dict.fromkeys((".h5", ".hdf5", ".keras"), "Keras"),
    ".gguf": "GGUF",
    ".json": "JSON",
    ".msgpack": "Flax",
    ".onnx": "ONNX",
    ".pkl": "pickle",
    ".tflite": "LiteRT",
}


def select_writer(destination: Destination, metadata: Mapping[str, str] | None = None) -> Writer:
    """Choose the format by suffix. A file object or an unknown suffix gets safetensors."""
    path = os.fspath(destination) if isinstance(destination, str | os.PathLike) else ""
    suffix = get_suffix(path)
    if suffix in _UNWRITABLE_FORMATS:
        raise ValueError(
            f"cannot write weights to {path}: the suffix {suffix!r} stands for "
            f"{_UNWRITABLE_FORMATS[suffix]}. Use '.safetensors' or '.irpa'."
        )
    if suffix != ".irpa":
        return functools.partial(write_safetensors, metadata=metadata)
    if metadata:
        raise ValueError(f"{path} cannot hold metadata=. Omit it, or use '.safetensors'.")
    return write_irpa


def write_checkpoint(
    sources: Mapping[str, TensorSource],
    destination: Destination,
    metadata: Mapping[str, str] | None = None,
) -> None:
    write_sources = select_writer(destination, metadata)
    with open_atomic(destination) as (write,):
        write_sources(sources, write)


def save_checkpoint(
    tensors: Mapping[str, ArrayTree] | Sequence[ArrayTree],
    path: StrPath,
    *,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write arrays to a safetensors or IRPA file, which is replaced completely or not at all.

    Strided and lazy tensors are converted and written in chunks, so memory use is bounded.

    Args:
        tensors: Arrays by name. Nested mappings and sequences give dotted names.
        path: The file to write: IRPA if its suffix is `.irpa`, otherwise safetensors.
        metadata: Strings for the safetensors header.

    Raises:
        TypeError: A value is not an array, or the format lacks its element type.
        ValueError: The suffix is that of another format, or a name or `metadata` cannot be stored.
        OSError: The file cannot be written.
    """
    write_checkpoint(get_sources(tensors), path, metadata)
