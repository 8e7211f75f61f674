"""Merges resources that are equal."""

from __future__ import annotations

from collections.abc import Iterator

from .._arrays.lazy import TensorSource
from .._io.reading import get_bytes
from .._ir.index import ELIDED_NAME
from .._ir.records import compute_digest, list_members
from .._ir.rewriter import Rewriter, rewrite_module
from .._native import Tensor
from .._types import Module

_FIRST_CHUNK_SIZE = 64
_MAX_CHUNK_SIZE = 256 << 10


def _partition_buffers(buffers: dict[int, memoryview]) -> Iterator[list[int]]:
    """Partition `buffers` by content; skip single-element groups, and stop reading those."""
    pending = [(list(buffers), 0)]
    while pending:
        group, start = pending.pop()
        if len(group) < 2:
            continue
        if start >= len(buffers[group[0]]):
            yield group
            continue
        end = start + min(max(start, _FIRST_CHUNK_SIZE), _MAX_CHUNK_SIZE)
        first = bytes(buffers[group[0]][start:end])
        parts: dict[bytes | None, list[int]] = {}
        for weight in group:
            chunk = buffers[weight][start:end]
            parts.setdefault(None if first.startswith(chunk) else bytes(chunk), []).append(weight)
        pending += [(part, end) for part in parts.values()]


def _partition_sources(sources: dict[int, TensorSource]) -> Iterator[list[int]]:
    tensors = {weight: each for weight, each in sources.items() if isinstance(each, Tensor)}
    if len(tensors) == len(sources):
        return _partition_buffers({weight: get_bytes(each) for weight, each in tensors.items()})
    # A lazy tensor is hashed in chunks, so that it is never in memory whole.
    digests = {weight: compute_digest(each).encode() for weight, each in sources.items()}
    return _partition_buffers({weight: memoryview(each) for weight, each in digests.items()})


def _merge_resources(rewriter: Rewriter) -> int:
    editor, names, scope = rewriter.editor, rewriter.names, rewriter.scope
    skipped = set(rewriter.opaque_weights)
    for op, weight in rewriter.iterate_uses():
        if editor.get_attribute(op, "is_mutable") is not None or (scope and op not in scope):
            skipped.add(weight)
    by_kind: dict[object, list[int]] = {}
    for weight, name in enumerate(names):
        if weight not in skipped and name != ELIDED_NAME:
            kind = (rewriter.get_record(name).origin, *rewriter.get_type_handles(weight))
            by_kind.setdefault(kind, []).append(weight)

    count = 0
    for weights in by_kind.values():
        if len(weights) < 2:
            continue
        sources = {w: source for w in weights if (source := rewriter.find_source(w)) is not None}
        for kept, *duplicates in _partition_sources(sources):
            record = rewriter.get_record(names[kept])
            merged = list(record.merged)
            for weight in duplicates:
                rewriter.replace_resource(weight, rewriter.resources.get_attributes(kept))
                members = list_members(names[weight], rewriter.get_record(names[weight]))
                merged += [(name, each._replace(merged=(), digest=None)) for name, each in members]
                rewriter.records.pop(names[weight], None)
                count += rewriter.use_counts[weight]
            rewriter.records[names[kept]] = record._replace(merged=tuple(merged))
    return count


def deduplicate(module: Module) -> int:
    """Give resources of the same type, origin and bytes the first one's blob and name.

    Args:
        module: A module or any operation.

    Returns:
        The number of uses that were changed.

    Raises:
        ValueError: The module does not verify. It is then unchanged.
    """
    return rewrite_module(module, _merge_resources)
