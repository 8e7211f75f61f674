"""The constants that a transform may change, and the values through which they are used."""

from __future__ import annotations

import re
from typing import NamedTuple

from .. import _native
from .._hosts.editor import Handle
from .constant_ops import CONSTANT_OPS, VTENSOR_DIALECTS, ConstantOpSpec
from .index import ELIDED_NAME, STRING_PATTERN
from .records import OperationTemplate
from .rewriter import Rewriter
from .types import TensorType

_SYMBOL_PATTERN = rf"@({STRING_PATTERN}|[\w$.]+)"


class Constant(NamedTuple):
    """A plain tensor of one of our element types, in an operation that we know."""

    op: Handle
    spec: ConstantOpSpec
    attribute_name: str
    attribute: Handle
    type_handle: Handle
    type: TensorType
    # None for a `dense<>`.
    weight: int | None


def find_constants(
    rewriter: Rewriter, *, resources: bool = True, dense: bool = False, mutable: bool = False
) -> list[Constant]:
    """The constants in the rewriter's scope. Splats and elided resources are left out."""
    editor, scope, names = rewriter.editor, rewriter.scope, rewriter.names
    plain_types = rewriter.plain_types
    constants = []
    for op, op_name, name, attribute, handle, weight in rewriter.resources.list_constants(
        resources, dense
    ):
        spec, type_ = CONSTANT_OPS[op_name], plain_types[handle]
        if type_ is None or (scope is not None and op not in scope):
            continue
        if spec.load_names and not mutable and editor.get_attribute(op, "is_mutable") is not None:
            continue
        if spec.dialect == "onnx" and get_onnx_name(rewriter, op) != "onnx.Constant":
            continue
        if weight is None or names[weight] != ELIDED_NAME:
            # `Constant(...)` would run a Python frame, which doubles the time of this loop.
            constants.append(
                tuple.__new__(Constant, (op, spec, name, attribute, handle, type_, weight))
            )
    return constants


def group_by_weight(constants: list[Constant]) -> dict[int, list[Constant]]:
    groups: dict[int, list[Constant]] = {}
    for constant in constants:
        if constant.weight is not None:
            groups.setdefault(constant.weight, []).append(constant)
    return groups


def get_onnx_name(rewriter: Rewriter, op: Handle) -> str | None:
    return rewriter.editor.read_string(rewriter.editor.get_attribute(op, "name"))


def get_symbol_name(rewriter: Rewriter, op: Handle) -> str | None:
    return rewriter.editor.read_string(rewriter.editor.get_attribute(op, "sym_name"))


def get_result_type(rewriter: Rewriter, spec: ConstantOpSpec, type_: TensorType) -> Handle:
    is_vtensor = spec.dialect in VTENSOR_DIALECTS
    return rewriter.parsed_types[type_.format_vtensor() if is_vtensor else str(type_)]


def create_constant(
    rewriter: Rewriter,
    template: OperationTemplate,
    value: Handle | None,
    result_type: Handle | None,
    anchor: Handle,
) -> Handle:
    """Insert the operation of `template` before `anchor`. Return its result, if it has one."""
    attributes = {name: rewriter.parsed_attributes[text] for name, text in template.attributes}
    if value is not None:
        attributes[template.value_name] = value
    if template.name == "torch.operator":
        attributes["name"] = rewriter.parsed_attributes['"onnx.Constant"']
    types = [] if result_type is None else [result_type]
    op = rewriter.create_operation(template.name, types, [], attributes, anchor, is_after=False)
    return rewriter.editor.get_results(op)[0] if types else None


def find_enclosing_operation(rewriter: Rewriter, op: Handle, name: str) -> Handle | None:
    parent = rewriter.editor.get_parent(op)
    while parent is not None and rewriter.editor.get_name(parent) != name:
        parent = rewriter.editor.get_parent(parent)
    return parent


class SymbolUsers:
    """The operations that refer to each symbol."""

    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self._direct: dict[tuple[Handle, str], list[Handle]] = {}
        # Symbols in a nested reference, an array or a dictionary, whose scope we do not resolve.
        self._indirect: set[str] = set()
        for op, _, attribute in rewriter.resources.list_symbol_uses():
            text = rewriter.editor.format_attribute(attribute)
            if match := re.fullmatch(_SYMBOL_PATTERN, text):
                scope = find_enclosing_operation(rewriter, op, "builtin.module")
                self._direct.setdefault((scope, _native.unquote_key(match[1])), []).append(op)
            else:
                self._indirect.update(map(_native.unquote_key, re.findall(_SYMBOL_PATTERN, text)))

    def find_users(self, op: Handle, allowed_names: tuple[str, ...]) -> list[Handle] | None:
        """The users of the symbol that `op` defines; None unless all have one of these names."""
        editor, symbol = self._rewriter.editor, get_symbol_name(self._rewriter, op)
        parent = editor.get_parent(op)
        if (
            symbol in self._indirect
            or parent is None
            or editor.get_name(parent) != "builtin.module"
        ):
            return None
        users = self._direct.get((parent, symbol or ""), [])
        return users if all(editor.get_name(user) in allowed_names for user in users) else None


class ProducerFinder:
    """Finds the operations that yield a constant's value: itself, or the loads of a global."""

    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self._symbol_users: SymbolUsers | None = None

    def find_producers(self, constant: Constant) -> list[Handle] | None:
        """None if anything else depends on the constant's type, or gives it another type."""
        rewriter, editor, spec = self._rewriter, self._rewriter.editor, constant.spec
        producers: list[Handle] | None = [constant.op]
        expected = constant.type_handle
        if spec.load_names:
            self._symbol_users = self._symbol_users or SymbolUsers(rewriter)
            producers = self._symbol_users.find_users(constant.op, spec.load_names)
            declared = editor.get_attribute(constant.op, "type")
            if declared != rewriter.parsed_attributes[str(constant.type)]:
                return None
        elif spec.dialect in VTENSOR_DIALECTS:
            expected = get_result_type(rewriter, spec, constant.type)
        for producer in producers or ():
            if editor.get_type(editor.get_results(producer)[0]) != expected:
                return None
        return producers
