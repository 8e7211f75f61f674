"""Takes the weights out of a program, so that it compiles without them, and puts them back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from .._arrays.lazy import TensorSource
from .._arrays.replay import conform_tensor
from .._arrays.tensor_map import TensorMap
from .._gc import pause_gc
from .._hosts.editor import Handle
from .._ir.constants import (
    Constant,
    ProducerFinder,
    SymbolUsers,
    create_constant,
    find_constants,
    group_by_weight,
)
from .._ir.index import WeightIndex
from .._ir.messages import quote_name
from .._ir.records import OperationTemplate, compute_digest
from .._ir.rewriter import Rewriter, rewrite_module
from .._ir.types import TensorType
from .._native import Tensor
from .._types import Checkpoint, Module, Rename
from ._arguments import (
    CallGraph,
    add_arguments,
    is_public,
    list_functions,
    list_weight_arguments,
    remove_arguments,
)
from ._matching import Matcher
from ._parameters import (
    ParameterWriter,
    can_restore_constants,
    require_parameter_dialects,
    restore_parameter,
)


def _find_external_weights(rewriter: Rewriter, *, mutable: bool) -> dict[int, list[Constant]]:
    """The weights of the model that only known constants use, with those constants."""
    return {
        weight: constants
        for weight, constants in group_by_weight(find_constants(rewriter, mutable=mutable)).items()
        if rewriter.get_record(rewriter.names[weight]).origin != "constant"
        and len(constants) == rewriter.use_counts[weight]
        and rewriter.get_types(weight)
        and rewriter.resources.get_size(weight) in (None, constants[0].type.nbytes)
    }


def _record_external(
    rewriter: Rewriter,
    weight: int,
    constant: Constant,
    sources: dict[str, TensorSource],
    **fields: Any,
) -> None:
    name = rewriter.names[weight]
    record = rewriter.get_record(name)._replace(type=constant.type, alignment=1, **fields)
    if (source := rewriter.find_source(weight, constant.type_handle)) is not None:
        sources[name] = source
        record = record._replace(digest=compute_digest(source) if record.merged else None)
    rewriter.records[name] = record


def _externalize_to_parameters(rewriter: Rewriter, scope: str) -> dict[str, TensorSource]:
    require_parameter_dialects(rewriter)
    writer, sources = ParameterWriter(rewriter, scope), dict[str, TensorSource]()
    for weight, constants in _find_external_weights(rewriter, mutable=True).items():
        if all(map(writer.can_replace, constants)):
            templates = {
                writer.replace_constant(each, rewriter.names[weight]) for each in constants
            }
            # With one kind of constant, each load can become that again.
            template = templates.pop() if len(templates) == 1 else None
            kept = () if template is None else (template,)
            _record_external(
                rewriter, weight, constants[0], sources, storage="parameter", templates=kept
            )
    return sources


def _describe_operation(rewriter: Rewriter, op: Handle, value_name: str) -> OperationTemplate:
    editor = rewriter.editor
    attributes = editor.get_attributes(op).items()
    texts = tuple((k, editor.format_attribute(v)) for k, v in attributes if k != value_name)
    return OperationTemplate(editor.get_name(op), value_name, texts)


def _externalize_to_arguments(rewriter: Rewriter) -> dict[str, TensorSource]:
    # A signature and its arguments disagree until the commit, so the input is verified instead.
    rewriter.verify_operation(rewriter.op)
    editor, graph, finder = rewriter.editor, CallGraph(rewriter), ProducerFinder(rewriter)
    producers: dict[str, list[Handle]] = {}
    sources: dict[str, TensorSource] = {}
    erased_globals = []
    for weight, constants in _find_external_weights(rewriter, mutable=False).items():
        found = list(map(finder.find_producers, constants))
        ops = [op for each in found for op in each or ()]
        if None in found or not graph.find_callers(ops):
            continue
        if len({editor.get_type(editor.get_results(op)[0]) for op in ops}) > 1:
            continue
        first = next(constant for constant, each in zip(constants, found, strict=True) if each)
        templates = (OperationTemplate(editor.get_name(first.op), first.attribute_name),)
        if first.spec.load_names:
            templates = (
                _describe_operation(rewriter, first.op, first.attribute_name),
                _describe_operation(rewriter, ops[0], ""),
            )  # type: ignore[assignment]
        erased_globals += [constant.op for constant in constants if constant.spec.load_names]
        producers[rewriter.names[weight]] = ops
        _record_external(rewriter, weight, first, sources, storage="argument", templates=templates)
    if producers:
        add_arguments(rewriter, graph, producers)
    for op in erased_globals:
        rewriter.erase_operation(op)
    return sources


def externalize_weights(
    module: Module, *, to: Literal["parameters", "arguments"] = "parameters", scope: str = "model"
) -> Mapping[str, Tensor]:
    """Take the model's weights out of a module, in place. Constants of the program stay.

    Args:
        module: A module. Its weights need no data.
        to: "parameters" makes IREE parameters. "arguments" makes leading function arguments, on
            any host.
        scope: The scope of the parameters.

    Returns:
        The data that the module held, by name, in argument order.

    Raises:
        ValueError: `to` is unknown, the context lacks IREE's dialects, or the module does not
            verify. It is then unchanged.
    """
    if to not in ("parameters", "arguments"):
        raise ValueError(f"to= must be 'parameters' or 'arguments', got {to!r}")
    if not isinstance(scope, str):
        raise TypeError(f"scope= must be a str, got {scope!r}")
    if to == "arguments":
        return TensorMap(rewrite_module(module, _externalize_to_arguments, verify=False))
    return TensorMap(rewrite_module(module, lambda each: _externalize_to_parameters(each, scope)))


def list_external_types(index: WeightIndex) -> dict[str, list[TensorType]]:
    """The types of each externalized weight: arguments in their order, and then parameters."""
    types: dict[str, list[TensorType]] = {}
    if any(record.storage == "argument" for record in index.records.values()):
        for function in sorted(list_functions(index), key=lambda each: not is_public(index, each)):
            for name in list_weight_arguments(index, function).values():
                if (type_ := index.get_record(name).type) is None:
                    raise ValueError(f"the module has no record of its argument {quote_name(name)}")
                types[name] = [type_]
    for name, parameters in index.parameters.items():
        found = [index.get_record(name).type, *(index.descriptions[p.type] for p in parameters)]
        if not (known := [type_ for type_ in found if type_ is not None]):
            raise ValueError(f"no array can hold the type of the parameter {quote_name(name)}")
        types[name] = list(dict.fromkeys(known))
    return types


def _match_external(
    index: WeightIndex, tensors: Checkpoint, rename: Rename | None, convert: bool, action: str
) -> tuple[Matcher, dict[str, TensorSource]]:
    types, matcher = list_external_types(index), Matcher(index, tensors, convert)
    if not types:
        raise ValueError(f"cannot {action}: the module has none. Call externalize_weights() first.")
    matcher.choose_rename(
        rename, lambda: [name for name in types if index.get_record(name).origin == "checkpoint"]
    )
    sources = {}
    for name, expected in types.items():
        record = index.get_record(name)
        if (source := matcher.resolve_weight(name, record, expected)) is None:
            matcher.require_weight(name, record)
        else:
            sources[name] = conform_tensor(source, expected[0].shape, expected[0].element, name)
    matcher.check_inline_weights()
    return matcher, sources


@pause_gc()
def prepare_parameters(
    module: Module, tensors: Checkpoint, *, rename: Rename | None = None, convert: bool = False
) -> Mapping[str, Tensor]:
    """Check a checkpoint against an externalized module, for the program compiled from that.

    Args:
        module: The module, after `externalize_weights`.
        tensors: As for `attach`.
        rename: As for `attach`.
        convert: As for `attach`.

    Returns:
        Each parameter or argument, by name, in argument order. It is a view where no recorded
        step applies, and is otherwise computed on access.

    Raises:
        ValueError: A tensor is missing, has an incompatible type, or differs from a weight that
            is still in the module.
    """
    index, action = WeightIndex(module), "prepare the parameters"
    matcher, sources = _match_external(index, tensors, rename, convert, action)
    for weight, name in enumerate(index.names):
        record = index.get_record(name)
        if matcher.is_supplied(name, record) and (current := index.find_source(weight)) is not None:
            reason = "is still in the module with other values, so attach it and compile again"
            matcher.check_unchanged(
                name, record, index.get_types(weight), compute_digest(current), reason
            )
    matcher.raise_errors(action)
    return TensorMap(sources)


def _restore_parameters(rewriter: Rewriter, sources: dict[str, TensorSource]) -> None:
    users = SymbolUsers(rewriter)
    for name, parameters in rewriter.parameters.items():
        record, templates, types = rewriter.get_record(name), [], []
        for parameter in parameters:
            template = next(iter(record.templates), None)
            if template and not can_restore_constants(rewriter, users, parameter, template):
                template = None
            type_ = parameter.type
            if template and record.type and (stored := rewriter.descriptions[type_]):
                # A torch literal has the signedness that its parameter lost.
                type_ = rewriter.parsed_types[str(TensorType(stored.shape, record.type.spelling))]
            templates.append(template)
            types.append(type_)
        distinct = list(dict.fromkeys(types))
        attributes = dict(
            zip(distinct, rewriter.create_resource(sources[name], name, distinct), strict=True)
        )
        for parameter, template, type_ in zip(parameters, templates, types, strict=True):
            restore_parameter(rewriter, users, parameter, template, attributes[type_])


def _restore_arguments(rewriter: Rewriter, sources: dict[str, TensorSource]) -> None:
    editor, attributes, restored_globals = rewriter.editor, {}, set()

    def create_value(name: str, type_: Handle, anchor: Handle) -> Handle:
        record = rewriter.records[name]
        if name not in attributes:
            stored = rewriter.parsed_types[str(record.type)]
            [attributes[name]] = rewriter.create_resource(sources[name], name, [stored])
        template, *loads = record.templates
        if not loads:
            return create_constant(rewriter, template, attributes[name], type_, anchor)
        function = editor.get_parent(anchor)
        if (key := (editor.get_parent(function), name)) not in restored_globals:
            restored_globals.add(key)
            create_constant(rewriter, template, attributes[name], None, function)
        return create_constant(rewriter, loads[0], None, type_, anchor)

    remove_arguments(rewriter, CallGraph(rewriter), create_value)


def internalize_weights(
    module: Module, tensors: Checkpoint, *, rename: Rename | None = None, convert: bool = False
) -> None:
    """Turn a module's parameters and weight arguments back into resources, in place.

    Args:
        module: The module, after `externalize_weights`.
        tensors: As for `attach`. Every externalized weight must be supplied.
        rename: As for `attach`.
        convert: As for `attach`.

    Raises:
        ValueError: A tensor is missing or has an incompatible type. The module is then unchanged.
    """

    def restore_weights(rewriter: Rewriter) -> Matcher:
        action = "internalize the weights"
        rewriter.verify_operation(rewriter.op)
        matcher, sources = _match_external(rewriter, tensors, rename, convert, action)
        matcher.raise_errors(action)
        _restore_parameters(rewriter, sources)
        if len(sources) > len(rewriter.parameters):
            _restore_arguments(rewriter, sources)
        for name in sources:
            record = rewriter.get_record(name)
            rewriter.set_record(
                name, record._replace(storage="resource", type=None, digest=None, templates=())
            )
        return matcher

    rewrite_module(module, restore_weights, verify=False).tensors.consume_donations()
