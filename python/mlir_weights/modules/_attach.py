"""Gives a module's resources new data, by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import _native
from .._arrays.lazy import LazyTensor, TensorSource
from .._arrays.sources import get_source
from .._gc import pause_gc
from .._ir.index import ELIDED_NAME
from .._ir.messages import quote_name
from .._ir.records import DEFAULT_RECORD, compute_digest, list_input_names
from .._ir.rewriter import Rewriter
from .._types import Checkpoint, Module, Rename
from ._matching import Matcher

# A record without its origin.
_PLAIN_FIELDS = DEFAULT_RECORD[1:]
_OPAQUE_REASON = "is inside another dialect's attribute, which cannot be rebuilt"


def _stage_plain_arrays(rewriter: Rewriter, matcher: Matcher) -> list[int]:
    """Stage, in one native call, the weights that have no history. Return the other weights."""
    names, arrays = rewriter.names, matcher.tensors.arrays
    if rewriter.deferred_data is not None:
        return list(range(len(names)))
    keys: list[Any] = list(map(matcher.rename, names)) if matcher.rename else names
    transformed_names = {n for n, record in rewriter.records.items() if record[1:] != _PLAIN_FIELDS}
    if transformed_names:
        values = [
            None if n in transformed_names else arrays.get(k)
            for n, k in zip(names, keys, strict=True)
        ]
    else:
        values = list(map(arrays.get, keys))
    if any(issubclass(kind, LazyTensor) for kind in set(map(type, values))):
        values = [None if isinstance(value, LazyTensor) else value for value in values]
    remaining = rewriter.resources.stage_arrays(values, keys)
    matcher.match_count += len(names) - len(remaining)
    return remaining


def _check_unreplaceable(rewriter: Rewriter, matcher: Matcher) -> None:
    matcher.check_inline_weights()
    opaque = [rewriter.names[weight] for weight in rewriter.opaque_weights]
    for name in dict.fromkeys([*opaque, *map(_native.decode_name, sorted(rewriter.opaque_keys))]):
        if matcher.is_supplied(name, rewriter.get_record(name)):
            matcher.errors.append(f"{quote_name(name)} {_OPAQUE_REASON}")
    for name, record in rewriter.records.items():
        if record.storage in ("parameter", "argument") and matcher.is_supplied(name, record):
            matcher.errors.append(
                f"{quote_name(name)} is externalized, so use prepare_parameters() "
                "or internalize_weights()"
            )


def get_current_digest(rewriter: Any, weight: int) -> str | None:
    source = rewriter.find_source(weight)
    return None if source is None else compute_digest(source)


def stage_weights(
    rewriter: Rewriter, matcher: Matcher, is_required: Callable[[int], bool]
) -> list[str]:
    """Check every tensor, then stage each for the commit. Return the names of their weights."""
    names = rewriter.names
    _check_unreplaceable(rewriter, matcher)
    remaining = _stage_plain_arrays(rewriter, matcher)
    resolved: dict[int, TensorSource] = {}
    for weight in remaining:
        name = names[weight]
        record = rewriter.get_record(name)
        if types := rewriter.get_types(weight):
            source = matcher.resolve_weight(
                name,
                record,
                types,
                lambda weight=weight: get_current_digest(rewriter, weight),  # type: ignore[misc]
            )
            if source is not None:
                resolved[weight] = source
                continue
        elif key := next(filter(None, map(matcher.find_key, list_input_names(name, record))), None):
            given = get_source(matcher.tensors.arrays[key], key)
            matcher.report_mismatch(key, rewriter.format_types(weight), given)
        if name != ELIDED_NAME and is_required(weight):
            matcher.require_weight(name, record)
    matcher.raise_errors("attach the weights")

    for weight, source in resolved.items():
        name = names[weight]
        record = rewriter.get_record(name)
        if rewriter.deferred_data is not None:
            handles = rewriter.get_type_handles(weight)
            rewriter.replace_resource(weight, rewriter.create_resource(source, name, handles))
            rewriter.set_record(name, record._replace(digest=None))
            continue
        tensor = rewriter.compute_blob(source)
        if not rewriter.resources.stage_array(weight, tensor, name, record.alignment):
            matcher.report_mismatch(name, rewriter.format_types(weight), tensor)
            matcher.raise_errors("attach the weights")
        if record.digest or record.alignment != 1:
            rewriter.set_record(name, record._replace(digest=None, alignment=1))
    if not (unchanged := {weight for weight in remaining if weight not in resolved}):
        return list(names)
    return [name for weight, name in enumerate(names) if weight not in unchanged]


@pause_gc()
def attach(
    module: Module,
    tensors: Checkpoint,
    *,
    strict: bool = True,
    rename: Rename | None = None,
    convert: bool = False,
) -> list[str]:
    """Fill or swap the resources of a module, with no copy where no recorded step applies.

    A transformed module takes its model's original checkpoint. Extra tensors are ignored.

    Args:
        module: A module or any operation.
        tensors: A checkpoint's path, or arrays by name. Nested containers give dotted names.
        strict: Whether every weight of the model must be supplied.
        rename: Maps a weight's name to the checkpoint's. By default names match exactly, or
            else under one added or removed prefix.
        convert: Whether to convert, or dequantize, floating-point tensors to the weight's type.

    Returns:
        The names of the weights that were changed.

    Raises:
        TypeError: `tensors` is not a path or a container of arrays.
        ValueError: A tensor is missing, has an incompatible type, or contradicts another. The
            module is then unchanged.
    """
    rewriter = Rewriter(module)

    def is_required(weight: int) -> bool:
        is_from_checkpoint = rewriter.get_record(rewriter.names[weight]).origin == "checkpoint"
        return strict and (is_from_checkpoint or not rewriter.has_data(weight))

    matcher = Matcher(rewriter, tensors, convert)
    matcher.choose_rename(
        rename,
        lambda: [name for weight, name in enumerate(rewriter.names) if is_required(weight)],
        allows_subset=not strict,
    )
    try:
        changed = stage_weights(rewriter, matcher, is_required)
        rewriter.commit()
    finally:
        rewriter.roll_back()
    matcher.tensors.consume_donations()
    return changed
