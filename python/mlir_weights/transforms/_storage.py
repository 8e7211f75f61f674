"""Moves constants between `dense<>` and `dense_resource<>`."""

from __future__ import annotations

import itertools
from concurrent.futures import Future, ThreadPoolExecutor

from .. import _native
from .._arrays.lazy import materialize
from .._hosts.editor import Handle
from .._ir.constants import Constant, find_constants, get_symbol_name, group_by_weight
from .._ir.records import Record, Stage, compute_digest
from .._ir.rewriter import Rewriter, rewrite_module
from .._ir.types import Cache, TensorType
from .._types import Module
from ._iree_types import is_rejected_as_resource
from ._operations import INLINE_OPERANDS
from ._options import check_size

_OUTLINED_RECORD = Record("outlined")
# From this size on, a second thread hashes a weight while MLIR copies it.
_MIN_BACKGROUND_HASH_BYTES = 1 << 20


def inline_resources(rewriter: Rewriter, max_bytes: int | None = None) -> int:
    constants = [
        each
        for each in find_constants(rewriter)
        if max_bytes is None or each.type.nbytes <= max_bytes
    ]
    count, editor = 0, rewriter.editor
    digests: dict[str, str | Future[str]] = {}
    with ThreadPoolExecutor(1) as executor:
        for weight, group in group_by_weight(constants).items():
            handles = dict.fromkeys(constant.type_handle for constant in group)
            sources = [rewriter.find_source(weight, handle) for handle in handles]
            if None in sources:
                continue
            tensors = [materialize(source) for source in sources if source is not None]
            name, type_ = rewriter.names[weight], group[0].type
            if len(group) < rewriter.use_counts[weight]:
                name = rewriter.derive_weight(
                    name, Stage(type_, (), ".inline"), keeps_original=True
                )
            record = rewriter.get_record(name)
            rewriter.records[name] = record._replace(storage="inline", type=type_, alignment=1)
            if tensors[0].nbytes < _MIN_BACKGROUND_HASH_BYTES:
                digests[name] = compute_digest(tensors[0])
            else:
                digests[name] = executor.submit(compute_digest, tensors[0])
            attributes = {
                handle: _native.create_dense(tensor, editor.wrap_type(handle), None, None, "raise")
                for handle, tensor in zip(handles, tensors, strict=True)
            }
            for constant in group:
                value = editor.unwrap(attributes[constant.type_handle])
                rewriter.set_attribute(constant.op, constant.attribute_name, value)
            count += len(group)
    for name, digest in digests.items():
        text = digest if isinstance(digest, str) else digest.result()
        rewriter.records[name] = rewriter.records[name]._replace(digest=text)
    return count


def inline(module: Module, *, max_bytes: int | None = None) -> int:
    """Turn resources into `dense<>`, which MLIR's folders and XLA can read.

    An inlined weight cannot be swapped: `attach` rejects other values for it.

    Args:
        module: A module or any operation.
        max_bytes: Larger resources are skipped.

    Returns:
        The number of constants that were changed.

    Raises:
        ValueError: `max_bytes` is invalid, or the module does not verify. It is then unchanged.
    """
    if max_bytes is not None:
        check_size("max_bytes", max_bytes)
    return rewrite_module(module, lambda rewriter: inline_resources(rewriter, max_bytes))


def _name_global(rewriter: Rewriter, constant: Constant, symbol: str) -> str:
    """Name a resource after its global. A weight that `inline` put there gets its record back."""
    record = rewriter.records.get(symbol)
    if record and record.storage == "inline" and record.type == constant.type:
        if record.digest == compute_digest(rewriter.resources.view_dense(constant.attribute)):
            rewriter.set_record(symbol, record._replace(storage="resource", type=None, digest=None))
            return symbol
    name = symbol + rewriter.reserve_suffix([symbol], "")
    rewriter.records[name] = _OUTLINED_RECORD
    return name


def _outline_constants(rewriter: Rewriter, min_bytes: int) -> int:
    editor, records, used_names = rewriter.editor, rewriter.records, rewriter.used_names
    get_uses, get_results, outline_dense = (
        editor.get_uses,
        editor.get_results,
        rewriter.resources.outline_dense,
    )
    names = (name for i in itertools.count() if (name := f"constant{i}") not in used_names)
    is_eligible = Cache[tuple[TensorType, str], bool](
        lambda key: (
            key[0].nbytes >= max(min_bytes, 1)
            and key[0].spelling != "index"  # These are shapes.
            and not is_rejected_as_resource(*key)
        )
    )
    created: dict[Handle, Handle] = {}
    count = 0
    for constant in find_constants(rewriter, resources=False, dense=True):
        op, spec, attribute_name, attribute, _, type_, _ = constant
        if not is_eligible[type_, spec.dialect]:
            continue
        if spec.load_names and (symbol := get_symbol_name(rewriter, op)):
            value = outline_dense(attribute, _name_global(rewriter, constant, symbol))
        elif type_.spelling[0] in "isu" and any(
            index in INLINE_OPERANDS.get(editor.get_name(user), ())
            for result in get_results(op)
            for user, index in get_uses(result)
        ):
            continue
        elif (value := created.get(attribute)) is None:
            used_names.add(name := next(names))
            records[name] = _OUTLINED_RECORD
            value = created[attribute] = outline_dense(attribute, name)
        rewriter.replace_attribute(op, attribute_name, attribute, value)
        count += 1
    return count


def outline(module: Module, *, min_bytes: int = 1024) -> int:
    """Turn `dense<>` constants into resources on the same memory.

    Splats stay, and so do constants that an operation, or IREE, can read only inline.

    Args:
        module: A module or any operation.
        min_bytes: Smaller constants are skipped.

    Returns:
        The number of constants that were changed.

    Raises:
        ValueError: `min_bytes` is invalid, or the module does not verify. It is then unchanged.
    """
    check_size("min_bytes", min_bytes)
    return rewrite_module(module, lambda rewriter: _outline_constants(rewriter, min_bytes))
