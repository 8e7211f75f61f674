"""The command's inputs and outputs, where `-` is a standard stream."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from typing import Any

from .. import _native
from .._arrays.lazy import TensorSource
from .._hosts.discovery import create_default_context
from .._io.reading import get_suffix, map_file
from .._io.writing import Destination
from .._ir.index import WeightIndex
from .._native import Tensor
from ..checkpoints._open import CheckpointMap, open_tensors, read_tensors
from ..modules._listing import ListedTensor, list_checkpoint_tensors, list_module_tensors
from ..modules._load import ModuleFile, is_module_file
from ..modules._save import write_module
from ._terminal import set_progress_total

_CHECKPOINT_SUFFIXES = (".safetensors", ".irpa", ".gguf", ".onnx", ".pt", ".pth")


def check_streams(direction: str, *paths: str | None) -> None:
    if paths.count("-") > 1:
        raise ValueError(f"only one file can be standard {direction} (`-`)")


def _read_file(path: str) -> tuple[str, Tensor]:
    if path == "-":
        return "<stdin>", _native.view(sys.stdin.buffer.read())
    return path, map_file(path)


def get_destination(path: str) -> Destination:
    return sys.stdout.buffer if path == "-" else path


def create_context(arguments: Namespace) -> Any:
    try:
        return create_default_context(arguments.bindings)
    except ModuleNotFoundError as error:
        if not arguments.bindings:
            raise
        raise ValueError(
            f"--bindings {arguments.bindings} is not a package with MLIR's `ir`: {error}"
        ) from None


def read_checkpoint(path: str, dtype: str | None = None, overflow: Any = "raise") -> CheckpointMap:
    if path == "-":
        return read_tensors(*_read_file(path), dtype, overflow)
    return open_tensors(path, dtype, overflow)


def read_module(arguments: Namespace, *attach_arguments: Any) -> Any:
    file = ModuleFile(*_read_file(arguments.module))
    return file.parse(create_context(arguments), *attach_arguments)


def read_listing(arguments: Namespace, path: str) -> dict[str, ListedTensor]:
    """List the tensors of a module or a checkpoint."""
    if os.path.isdir(path):
        return list_checkpoint_tensors(dict(open_tensors(path).sources))
    path, data = _read_file(path)
    if is_module_file(path, data):
        return list_module_tensors(ModuleFile(path, data).parse(create_context(arguments)))
    return list_checkpoint_tensors(dict(read_tensors(path, data).sources))


def write_output(
    module: Any, arguments: Namespace, external: dict[str, TensorSource] | None = None
) -> None:
    """Write `module`, and its blobs or else `external` to `--weights` if that is given."""
    suffix, weights = get_suffix(arguments.output), getattr(arguments, "weights", None)
    if suffix in _CHECKPOINT_SUFFIXES:
        raise ValueError(f"-o {arguments.output} is a checkpoint's name. Use .mlir or .mlirbc.")
    bytecode = arguments.emit_bytecode or suffix == ".mlirbc"
    index = WeightIndex(module)
    sizes = [
        types[0].nbytes
        for w in range(len(index.names))
        if index.has_data(w) and (types := index.get_types(w))
    ]
    is_hexadecimal = not bytecode and (weights is None or external is not None)
    set_progress_total(
        sum(sizes) * (2 if is_hexadecimal else 1) + sum(s.nbytes for s in (external or {}).values())
    )
    write_module(
        module,
        get_destination(arguments.output),
        bytecode=bytecode,
        weights=None if weights is None else get_destination(weights),
        external=external,
    )
