"""A checkpoint as a module of globals."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .. import _native
from .._arrays.lazy import TensorSource, get_identity
from .._gc import pause_gc
from .._hosts.discovery import has_operation
from .._ir.rewriter import Rewriter, rewrite_module
from .._ir.types import TensorType
from .._types import Context, DType, Overflow, StrPath
from ..checkpoints._open import open_tensors


@pause_gc()
def import_checkpoint(
    path: StrPath,
    *,
    dtype: DType | None = None,
    context: Context | None = None,
    overflow: Overflow = "raise",
) -> Any:
    """Create a module with one public `ml_program.global` for each tensor of a checkpoint.

    Args:
        path: Anything that `open_checkpoint` opens.
        dtype: An element type to convert the floating-point tensors to. Quantized weights are
            dequantized.
        context: The context. The default is the current one. One that lacks the `ml_program`
            dialect, as jaxlib's does, is set to allow unregistered dialects.
        overflow: As for `convert`.

    Returns:
        The host's `Module`.

    Raises:
        OSError: A file cannot be read.
        ValueError: The checkpoint is corrupt or incomplete, or a value overflows.
    """
    context = _native.choose_context(context)
    checkpoint = open_tensors(path)
    sources: Mapping[str, Any] = checkpoint.sources
    if dtype is not None:
        element = _native.get_element_type(dtype)[0]
        sources = {
            name: each.with_element(element, overflow) if hasattr(each, "with_element") else each
            for name, each in checkpoint.dequantize().items()
        }
    values = _native.create_resources(sources.items(), dtype, None, context, overflow)
    return create_globals(values, context)


def create_globals(values: dict[str, Any], context: Any) -> Any:
    """A module with a global for each attribute. Names of one attribute are recorded as tied."""
    if not has_operation(context, "ml_program.global"):
        context.allow_unregistered_dialects = True
    ir = _native.get_bindings(context)
    module = ir.Module.create(ir.Location.unknown(context))
    _native.append_globals(module, values)
    rewrite_module(module, lambda rewriter: record_ties(rewriter, values), verify=False)
    return module


def record_ties(rewriter: Rewriter, values: Mapping[str, Any]) -> None:
    """Record each name of `values` whose resource has another name as an alias of that."""
    if len(values) == len(rewriter.names):
        return
    for name, value in values.items():
        weight = rewriter.resources.find_weight(rewriter.editor.unwrap(value))
        if weight is not None and (own_name := rewriter.names[weight]) != name:
            record = rewriter.get_record(own_name)
            rewriter.records[own_name] = record._replace(aliases=(*record.aliases, name))


def declare_globals(sources: Mapping[str, TensorSource], context: Any) -> Any:
    """As `create_globals`, within `defer_data`: no tensor is read until the module is saved."""
    ir = _native.get_bindings(context)
    scratch = Rewriter(ir.Module.create(ir.Location.unknown(context)))
    values: dict[str, Any] = {}
    by_identity: dict[object, Any] = {}
    for name, source in sources.items():
        if (identity := get_identity(source)) not in by_identity:
            type_ = scratch.parsed_types[str(TensorType(source.shape, source._element))]
            [attribute] = scratch.create_resource(source, name, [type_])
            by_identity[identity] = scratch.editor.wrap_attribute(attribute)
        values[name] = by_identity[identity]
    return create_globals(values, context)
