"""Writes a module, with its blobs streamed from their own memory."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection
from typing import Any

from .. import _native
from .._arrays.lazy import TensorSource
from .._gc import pause_gc
from .._io.reading import get_suffix
from .._io.writing import Destination, Write, open_atomic
from .._ir.index import ELIDED_NAME
from .._ir.messages import join_names
from .._ir.metadata import Metadata
from .._ir.records import compute_digest
from .._ir.rewriter import Rewriter
from .._types import Module, StrPath
from ..checkpoints._open import open_tensors
from ..checkpoints._safetensors import can_store
from ..checkpoints._save import select_writer
from ._bytecode import Blob, BytecodeWriter
from ._parsing import parse_placeholders
from ._text import print_document, write_operations, write_resources
from ._weights import get_logical_source

MODULE_SUFFIXES = (".mlirbc", ".mlir")


def _get_destination_suffix(destination: Destination) -> str:
    return get_suffix(destination) if isinstance(destination, str | os.PathLike) else ""


def _get_element_alignment(element: str) -> int:
    size = (_native.get_element_type(element)[2] + 7) // 8
    return size // 2 if element.startswith("complex") else size


class BlobCollector:
    """The name and the blob for each key of a module."""

    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self.weights_by_key = rewriter.resources.get_weights_by_key()
        # Reading each blob now reports a modified file before anything is written.
        self.blobs = [self._read_blob(weight) for weight in range(len(rewriter.names))]
        self._unindexed_blobs: dict[str, Blob] | None = None
        self._unindexed_names: dict[str, str] = {}

    def _read_blob(self, weight: int) -> Blob:
        rewriter = self._rewriter
        if (source := rewriter.get_deferred(weight)) is None:
            return rewriter.resources.get_blob(weight)
        declared = rewriter.get_record(rewriter.names[weight]).alignment
        alignments = [_get_element_alignment(each.element) for each in rewriter.get_types(weight)]
        return source, max(declared, *alignments)

    def get_entry(self, key: str) -> tuple[str, Blob]:
        rewriter = self._rewriter
        if (weight := self.weights_by_key.get(key)) is not None:
            return rewriter.names[weight], self.blobs[weight]
        # The key is in an attribute or a type that the scan cannot look into.
        if self._unindexed_blobs is None:
            self._unindexed_blobs = dict(_native.read_all_blobs(rewriter.op))
        if key not in self._unindexed_names:
            name = _native.decode_name(key)
            if name in rewriter.names:
                name += rewriter.reserve_suffix([name], "")
            self._unindexed_names[key] = name
        return self._unindexed_names[key], self._unindexed_blobs.get(key)


def _split_weights(
    rewriter: Rewriter, collector: BlobCollector, is_safetensors: bool
) -> dict[str, TensorSource]:
    """Take out the weights that a checkpoint can give back. Any others stay in the IR."""
    sources = {}
    for weight, name in enumerate(rewriter.names):
        blob, record = collector.blobs[weight], rewriter.get_record(name)
        if not blob or not blob[0].nbytes or weight in rewriter.opaque_weights:
            continue
        if not rewriter.get_types(weight) or (stored := rewriter.find_source(weight)) is None:
            continue
        source = get_logical_source(rewriter, weight) if record.stages else stored
        if is_safetensors and not can_store(source._element, source.shape):
            source = _native.reinterpret(rewriter.compute_blob(blob[0]), 0, "ui8", [source.nbytes])
        sources[name] = source
        # Constants stay in the IR too, so that it loads with the model's own checkpoint.
        if record.origin != "constant":
            collector.blobs[weight] = None
            if blob[1] > _get_element_alignment(stored._element):
                record = rewriter.records[name] = record._replace(alignment=blob[1])
        if record.merged:
            rewriter.records[name] = record._replace(digest=compute_digest(stored))
    return sources


def _check_destinations(destination: Destination, weights: Destination) -> None:
    paths = [
        os.path.realpath(d) for d in (destination, weights) if isinstance(d, str | os.PathLike)
    ]
    if len(set(paths)) < len(paths):
        raise ValueError(f"the IR and the weights would both go to {paths[0]}. Name two files.")
    if _get_destination_suffix(weights) in MODULE_SUFFIXES:
        raise ValueError(f"{weights} is a module's name. The weights go to safetensors or IRPA.")


def check_replaceable(path: Destination, declared: list[str], written: Collection[str]) -> None:
    """Refuse to replace a checkpoint that may hold the only copy of the `declared` weights."""
    if not declared or not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
        return
    existing: Collection[str] = ()
    with contextlib.suppress(ValueError):
        existing = open_tensors(path)
    if lost := [name for name in existing if name not in written]:
        raise ValueError(
            f"the module has no data for {join_names(declared, 120)}, so replacing "
            f"{os.fspath(path)} would lose {join_names(lost, 120)}. Attach the weights first, "
            "or name another file."
        )


def list_weights_without_data(rewriter: Rewriter) -> list[str]:
    names = [name for weight, name in enumerate(rewriter.names) if not rewriter.has_data(weight)]
    names += [name for name, record in rewriter.records.items() if record.storage == "argument"]
    return [name for name in (*names, *rewriter.parameters) if name != ELIDED_NAME]


def _write_ir(rewriter: Rewriter, collector: BlobCollector, bytecode: bool, write: Write) -> None:
    op, externals = rewriter.op, rewriter.metadata.external_resources

    def get_entry(key: str) -> tuple[str, Blob]:
        name, blob = collector.get_entry(key)
        return _native.encode_name(name, op), blob

    if not bytecode:
        blobs: dict[str, Blob] = {}

        def rename_key(key: str) -> str:
            new_key, blob = get_entry(key)
            blobs[new_key] = blob
            return new_key

        write_operations(op, rename_key, write)
        write_resources(blobs, externals, write)
    elif len(collector.weights_by_key) == len(rewriter.names):
        writer = BytecodeWriter(op, write)
        writer.finish(list(map(get_entry, writer.keys)), externals)
    else:
        # A weight has several keys, and only the parser can give one key to several types.
        document, table = print_document(op), _native.BlobTable()
        entries = dict(map(get_entry, document.keys))
        document.merge_keys(lambda key: get_entry(key)[0])
        for key in document.keys:
            table.append(key, None)
        merged = parse_placeholders(document, table, op.context)
        placeholders = [placeholder for placeholder, _ in table.list_parsed_entries(op)]
        keys = dict(zip(placeholders, document.keys, strict=True))
        writer = BytecodeWriter(merged.operation, write)
        writer.finish([(keys[each], entries[keys[each]]) for each in writer.keys], externals)


@pause_gc()
def write_module(
    module: Any,
    destination: Destination,
    *,
    bytecode: bool,
    weights: Destination | None = None,
    external: dict[str, TensorSource] | None = None,
) -> None:
    """With `external`, those go to `weights`, and the module keeps its blobs."""
    rewriter = Rewriter(module)
    collector = BlobCollector(rewriter)
    if weights is not None:
        _check_destinations(destination, weights)
        write_weights = select_writer(weights)
        declared = list_weights_without_data(rewriter)
        is_safetensors = _get_destination_suffix(weights) != ".irpa"
        sources = (
            _split_weights(rewriter, collector, is_safetensors) if external is None else external
        )
        check_replaceable(weights, [name for name in declared if name not in sources], sources)

    with open_atomic(*([] if weights is None else [weights]), destination) as writers:
        if weights is not None:
            write_weights(sources, writers[0])
        try:
            # In the file each key is its weight's name, so the metadata maps none.
            rewriter.write_metadata(rewriter.root, Metadata(rewriter.records))
            _write_ir(rewriter, collector, bytecode, writers[-1])
        finally:
            rewriter.roll_back()


def save(module: Module, path: StrPath, *, weights: StrPath | None = None) -> None:
    """Write a module, whole or not at all.

    Args:
        module: A module or any operation. It is not changed.
        path: A `.mlirbc` file for bytecode, or a `.mlir` file for text.
        weights: A safetensors or `.irpa` file for the blobs, which the IR then only declares.

    Raises:
        OSError: A file cannot be written.
        ValueError: A suffix is wrong, or replacing `weights` would lose data that the module lacks.
    """
    if (suffix := get_suffix(path)) not in MODULE_SUFFIXES:
        raise ValueError(f"{os.fspath(path)} must end in .mlirbc for bytecode, or .mlir for text")
    write_module(module, path, bytecode=suffix == ".mlirbc", weights=weights)
