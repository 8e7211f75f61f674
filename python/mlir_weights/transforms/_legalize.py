"""Stores weights in the forms that a compiler accepts."""

from __future__ import annotations

from typing import Literal

from .._arrays.replay import ReplayedTensor, Step
from .._hosts.discovery import has_operation
from .._hosts.editor import Handle
from .._ir.constant_ops import VTENSOR_DIALECTS
from .._ir.constants import Constant, ProducerFinder, find_constants, group_by_weight
from .._ir.messages import join_names
from .._ir.records import Stage
from .._ir.rewriter import Rewriter, rewrite_module
from .._ir.types import TensorType, get_bit_width
from .._types import Module
from ._iree_types import TensorBuilder, decode_f64, is_rejected_as_resource
from ._storage import inline_resources


def _get_storage_type(type_: TensorType) -> TensorType:
    return TensorType(type_.shape, f"i{max(get_bit_width(type_.element), 8)}")


def _restore_type(builder: TensorBuilder, value: Handle, type_: TensorType, dialect: str) -> Handle:
    """Reinterpret the integers of `value` as `type_`."""
    is_stablehlo, integer = dialect == "stablehlo", f"i{get_bit_width(type_.element)}"
    if type_.element == "f64":
        return decode_f64(builder, value)
    if integer != _get_storage_type(type_).spelling:
        value = builder.create_operation(
            "stablehlo.convert" if is_stablehlo else "arith.trunci", integer, value
        )
    if integer == type_.spelling:
        return value
    if is_stablehlo and not type_.element.startswith("complex"):
        return builder.create_operation("stablehlo.bitcast_convert", type_.spelling, value)
    segments = "array<i32: 1, 0, 0>"
    return builder.create_operation(
        "flow.tensor.bitcast", type_.spelling, value, operandSegmentSizes=segments
    )


def _replace_constant(
    rewriter: Rewriter, constant: Constant, producers: list[Handle], attribute: Handle
) -> None:
    editor, spec, storage = rewriter.editor, constant.spec, _get_storage_type(constant.type)
    is_vtensor = spec.dialect in VTENSOR_DIALECTS
    storage_handle = rewriter.parsed_types[str(storage)]
    if spec.load_names:
        rewriter.set_attribute(constant.op, constant.attribute_name, attribute)
        rewriter.set_attribute(constant.op, "type", rewriter.parsed_attributes[str(storage)])
    for producer in producers:
        [old] = editor.get_results(producer)
        uses, old_type = editor.get_uses(old), editor.get_type(old)
        if spec.load_names:
            rewriter.set_type(old, storage_handle)
        else:
            rewriter.erase_operation(producer)
            name = "stablehlo.constant" if spec.dialect == "stablehlo" else "arith.constant"
            producer = rewriter.create_operation(
                name, [storage_handle], [], {"value": attribute}, producer
            )
        builder = TensorBuilder(rewriter, storage.shape, producer)
        type_ = constant.type.to_signless() if is_vtensor else constant.type
        value = _restore_type(builder, editor.get_results(producer)[0], type_, spec.dialect)
        if is_vtensor:
            op = rewriter.create_operation(
                "torch_c.from_builtin_tensor", [old_type], [value], {}, builder.anchor
            )
            [value] = editor.get_results(op)
        rewriter.redirect_uses(uses, old, value)


def legalize_for_iree(rewriter: Rewriter) -> int:
    finder, count = ProducerFinder(rewriter), 0
    for weight, constants in group_by_weight(find_constants(rewriter)).items():
        if not any(is_rejected_as_resource(each.type, each.spec.dialect) for each in constants):
            continue
        first, name = constants[0], rewriter.names[weight]
        producers = [
            found for each in constants if (found := finder.find_producers(each)) is not None
        ]
        source = rewriter.find_source(weight, first.type_handle)
        if len(producers) < rewriter.use_counts[weight] or not rewriter.get_types(weight):
            continue
        if source is None and rewriter.has_data(weight):
            continue
        if not has_operation(rewriter.op.context, "flow.tensor.bitcast"):
            raise ValueError(
                "legalizing for IREE needs its dialects, which the module's context lacks. "
                "transfer() the module to an IREE context first."
            )
        steps = (Step("bitcast", _get_storage_type(first.type).spelling),)
        rewriter.derive_weight(name, Stage(first.type, steps))
        if source is not None:
            source = ReplayedTensor(source, source.shape, steps, name)
        types = list(
            dict.fromkeys(rewriter.parsed_types[str(_get_storage_type(c.type))] for c in constants)
        )
        attributes = dict(zip(types, rewriter.create_resource(source, name, types), strict=True))
        for constant, found in zip(constants, producers, strict=True):
            attribute = attributes[rewriter.parsed_types[str(_get_storage_type(constant.type))]]
            _replace_constant(rewriter, constant, found, attribute)
        count += len(constants)
    return count


def _legalize_for_xla(rewriter: Rewriter) -> int:
    weights = group_by_weight(find_constants(rewriter))
    if declared := [rewriter.names[weight] for weight in weights if not rewriter.has_data(weight)]:
        raise ValueError(f"XLA needs the data of {join_names(declared)} inline. attach() it first.")
    return inline_resources(rewriter)


def legalize_weights(module: Module, target: Literal["iree", "xla"]) -> int:
    """Store the weights of a module in forms that a compiler accepts.

    For IREE, a resource of a type that it rejects becomes integers on the same memory, followed
    by a bitcast. It keeps its name and its dtype in `weights`. For XLA, resources are inlined.

    Args:
        module: A module or any operation.
        target: "iree" or "xla".

    Returns:
        The number of constants that were changed.

    Raises:
        ValueError: `target` is unknown, the context lacks IREE's dialects, or XLA would need a
            weight that has no data. The module is then unchanged.
    """
    if target not in ("iree", "xla"):
        raise ValueError(f"target must be 'iree' or 'xla', got {target!r}")
    return rewrite_module(module, legalize_for_iree if target == "iree" else _legalize_for_xla)
