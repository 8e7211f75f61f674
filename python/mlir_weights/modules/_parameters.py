"""Replaces constants with IREE parameters, and the reverse."""

from __future__ import annotations

from .._hosts.discovery import has_operation
from .._hosts.editor import Handle
from .._ir.constant_ops import CONSTANT_OPS, VTENSOR_DIALECTS
from .._ir.constants import (
    Constant,
    SymbolUsers,
    create_constant,
    find_enclosing_operation,
    get_result_type,
)
from .._ir.index import Parameter
from .._ir.messages import quote_name
from .._ir.records import OperationTemplate
from .._ir.rewriter import Rewriter
from .._ir.types import Cache, TensorType, format_string


def require_parameter_dialects(rewriter: Rewriter) -> None:
    names = ("util.global", "flow.tensor.constant")
    if not all(has_operation(rewriter.op.context, name) for name in names):
        raise ValueError(
            "to=\"parameters\" needs IREE's dialects, which the module's context lacks. "
            'transfer() the module to an IREE context, or pass to="arguments".'
        )


def _format_key(name: str) -> str:
    """IREE prints a parameter's scope and key without escapes, also into bytecode."""
    if not name.isprintable() or '"' in name or "\\" in name:
        raise ValueError(
            f"IREE cannot store {quote_name(name)} in a parameter: it has a quote, a backslash "
            'or a control character. Rename it, or pass to="arguments".'
        )
    return format_string(name)


class ParameterWriter:
    def __init__(self, rewriter: Rewriter, scope: str) -> None:
        self._rewriter, self._scope = rewriter, _format_key(scope)
        self._globals: dict[tuple[Handle, str, TensorType], str] = {}
        self._last_globals: dict[Handle, Handle] = {}
        editor = rewriter.editor
        self._symbols = Cache[Handle, set[str | None]](
            lambda module: {
                editor.read_string(editor.get_attribute(op, "sym_name"))
                for op in editor.list_operations(module)
            }
        )

    def can_replace(self, constant: Constant) -> bool:
        rewriter, editor = self._rewriter, self._rewriter.editor
        if constant.spec.load_names:
            return True
        expected = get_result_type(rewriter, constant.spec, constant.type)
        has_plain_result = editor.get_type(editor.get_results(constant.op)[0]) == expected
        return (
            has_plain_result
            and find_enclosing_operation(rewriter, constant.op, "builtin.module") is not None
        )

    def _create_attribute(self, name: str, type_: TensorType) -> Handle:
        text = f"#flow.parameter.named<{self._scope}::{_format_key(name)}> : {type_}"
        return self._rewriter.editor.parse_attribute(text)

    def _get_global(self, module: Handle, name: str, type_: TensorType) -> str:
        """Return the symbol of the module's global for a parameter, which is created once."""
        rewriter, editor = self._rewriter, self._rewriter.editor
        if (key := (module, name, type_)) not in self._globals:
            symbol, symbols = name, self._symbols[module]
            while symbol in symbols:
                symbol += "_1"
            symbols.add(symbol)
            attributes = {
                "sym_name": editor.create_string(symbol),
                "sym_visibility": rewriter.parsed_attributes['"private"'],
                "type": rewriter.parsed_attributes[str(type_)],
                "initial_value": self._create_attribute(name, type_),
            }
            last = self._last_globals.get(module)
            anchor = editor.get_first_operation(module) if last is None else last
            self._last_globals[module] = rewriter.create_operation(
                "util.global", [], [], attributes, anchor, is_after=last is not None
            )
            self._globals[key] = symbol
        return self._globals[key]

    def replace_constant(self, constant: Constant, name: str) -> OperationTemplate | None:
        """Return what the constant's operation was, unless that stays."""
        rewriter, editor, op = self._rewriter, self._rewriter.editor, constant.op
        if constant.spec.load_names:
            rewriter.set_attribute(
                op, constant.attribute_name, self._create_attribute(name, constant.type)
            )
            return None
        is_vtensor = constant.spec.dialect in VTENSOR_DIALECTS
        type_ = constant.type.to_signless() if is_vtensor else constant.type
        symbol = self._get_global(
            find_enclosing_operation(rewriter, op, "builtin.module"), name, type_
        )
        attributes = {
            "global": editor.parse_attribute(f"@{format_string(symbol)}"),
            "is_immutable": rewriter.parsed_attributes["unit"],
        }
        load = rewriter.create_operation(
            "util.global.load", [rewriter.parsed_types[str(type_)]], [], attributes, op
        )
        [old] = editor.get_results(op)
        if is_vtensor:
            load = rewriter.create_operation(
                "torch_c.from_builtin_tensor",
                [editor.get_type(old)],
                editor.get_results(load),
                {},
                load,
            )
        rewriter.replace_value(old, editor.get_results(load)[0])
        rewriter.erase_operation(op)
        return OperationTemplate(editor.get_name(op), constant.attribute_name)


def restore_parameter(
    rewriter: Rewriter,
    users: SymbolUsers,
    parameter: Parameter,
    template: OperationTemplate | None,
    attribute: Handle,
) -> None:
    """Put `attribute` in place of a parameter: in the constants of `template`, or in its global."""
    editor = rewriter.editor
    loads = users.find_users(parameter.op, ("util.global.load",)) if template else None
    if template is None or loads is None:
        rewriter.set_attribute(parameter.op, parameter.attribute_name, attribute)
        return
    for load in loads:
        replaced = [load]
        if CONSTANT_OPS[template.name].dialect in VTENSOR_DIALECTS:
            replaced = [user for user, _ in editor.get_uses(editor.get_results(load)[0])]
        for op in replaced:
            [old] = editor.get_results(op)
            rewriter.replace_value(
                old, create_constant(rewriter, template, attribute, editor.get_type(old), op)
            )
        for op in dict.fromkeys([*replaced, load]):
            rewriter.erase_operation(op)
    rewriter.erase_operation(parameter.op)


def can_restore_constants(
    rewriter: Rewriter, users: SymbolUsers, parameter: Parameter, template: OperationTemplate
) -> bool:
    """Whether the global of `parameter` is used only as `ParameterWriter` left it."""
    editor, op = rewriter.editor, parameter.op
    loads = users.find_users(op, ("util.global.load",))
    if loads is None or editor.get_attribute(op, "is_mutable") is not None:
        return False
    return CONSTANT_OPS[template.name].dialect not in VTENSOR_DIALECTS or all(
        editor.get_name(user) == "torch_c.from_builtin_tensor"
        for load in loads
        for user, _ in editor.get_uses(editor.get_results(load)[0])
    )
