"""Replaces constants with leading function arguments, and the reverse.

A public function takes every weight, in one order. A private one takes those that it needs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from .._hosts.editor import Handle
from .._hosts.traversal import downcast_attribute
from .._ir.constants import SymbolUsers, find_enclosing_operation
from .._ir.rewriter import Rewriter

# The argument attribute that holds a weight's name.
ARGUMENT_MARKER = "mlir_weights.name"
_CALL_NAMES = ("func.call",)


def _read_attribute(index: Any, op: Handle, name: str) -> Any:
    attribute = index.editor.get_attribute(op, name)
    if attribute is None:
        return None
    return downcast_attribute(index.ir, index.editor.wrap_attribute(attribute))


def list_functions(index: Any) -> list[Handle]:
    editor = index.editor
    functions = (
        op for op in editor.list_operations(index.root) if editor.get_name(op) == "func.func"
    )
    return [op for op in functions if editor.get_entry_block(op) is not None]


def is_public(index: Any, function: Handle) -> bool:
    visibility = index.editor.read_string(index.editor.get_attribute(function, "sym_visibility"))
    return visibility in (None, "public")


def list_weight_arguments(index: Any, function: Handle) -> dict[int, str]:
    """The name of each argument that is a weight, by its index."""
    return {
        position: attributes[ARGUMENT_MARKER].value
        for position, attributes in enumerate(_read_attribute(index, function, "arg_attrs") or ())
        if ARGUMENT_MARKER in attributes
    }


def _set_signature(
    rewriter: Rewriter, function: Handle, types: list[Handle], attributes: list[Any]
) -> None:
    ir, editor, context = rewriter.ir, rewriter.editor, rewriter.op.context
    results = _read_attribute(rewriter, function, "function_type").value.results
    signature = ir.FunctionType.get(list(map(editor.wrap_type, types)), results, context)
    rewriter.set_attribute(
        function, "function_type", editor.unwrap(ir.TypeAttr.get(signature, context))
    )
    array = (
        editor.unwrap(ir.ArrayAttr.get(attributes, context)) if any(map(len, attributes)) else None
    )
    rewriter.set_attribute(function, "arg_attrs", array)


def _list_argument_attributes(rewriter: Rewriter, function: Handle, count: int) -> list[Any]:
    empty = rewriter.ir.DictAttr.get({}, rewriter.op.context)
    return list(_read_attribute(rewriter, function, "arg_attrs") or [empty] * count)


def _create_markers(rewriter: Rewriter, names: Iterable[str]) -> list[Any]:
    ir, context = rewriter.ir, rewriter.op.context
    return [
        ir.DictAttr.get({ARGUMENT_MARKER: ir.StringAttr.get(n, context)}, context) for n in names
    ]


def mark_arguments(rewriter: Rewriter, function: Handle, names: list[str]) -> None:
    """Declare the leading arguments of `function` to be the weights `names`."""
    types = list(map(rewriter.editor.get_type, rewriter.editor.get_arguments(function)))
    others = _list_argument_attributes(rewriter, function, len(types))[len(names) :]
    _set_signature(rewriter, function, types, _create_markers(rewriter, names) + others)


def _replace_call(
    rewriter: Rewriter,
    call: Handle,
    operands: list[Handle],
    edit_attributes: Callable[[list[Any]], list[Any]],
) -> None:
    editor = rewriter.editor
    attributes, results = editor.get_attributes(call), editor.get_results(call)
    if "arg_attrs" in attributes:
        edited = edit_attributes(list(_read_attribute(rewriter, call, "arg_attrs")))
        attributes["arg_attrs"] = editor.unwrap(
            rewriter.ir.ArrayAttr.get(edited, rewriter.op.context)
        )
    types = list(map(editor.get_type, results))
    new = rewriter.create_operation(editor.get_name(call), types, operands, attributes, call)
    for old, value in zip(results, editor.get_results(new), strict=True):
        rewriter.replace_value(old, value)
    rewriter.erase_operation(call)


class CallGraph:
    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter, users = rewriter, SymbolUsers(rewriter)
        self.functions = list_functions(rewriter)
        # None for a function that something other than a call in a function refers to.
        self.calls: dict[Handle, list[Handle] | None] = {}
        for function in self.functions:
            calls = users.find_users(function, _CALL_NAMES)
            is_known = calls is not None and None not in map(self.get_function, calls)
            self.calls[function] = calls if is_known else None
        self._callers: dict[Handle, set[Handle] | None] = {}

    def get_function(self, op: Handle) -> Handle | None:
        return find_enclosing_operation(self._rewriter, op, "func.func")

    def _find_callers(self, function: Handle) -> set[Handle] | None:
        found, pending = {function}, [function]
        while pending:
            if (calls := self.calls.get(pending.pop())) is None:
                return None
            pending += (callers := set(map(self.get_function, calls)) - found)
            found |= callers
        return found

    def find_callers(self, ops: Iterable[Handle]) -> set[Handle] | None:
        """The functions from which `ops` are reached; None if a signature cannot be changed."""
        found: set[Handle] = set()
        for op in ops:
            if (function := self.get_function(op)) not in self._callers:
                self._callers[function] = self._find_callers(function)
            if (callers := self._callers[function]) is None:
                return None
            found |= callers
        return found


def add_arguments(rewriter: Rewriter, graph: CallGraph, producers: dict[str, list[Handle]]) -> None:
    """Replace the operations that yield each weight, all of one type, with an argument."""
    editor, ir, context = rewriter.editor, rewriter.ir, rewriter.op.context
    types = {
        name: editor.get_type(editor.get_results(ops[0])[0]) for name, ops in producers.items()
    }
    needed: dict[Handle, dict[str, None]] = {function: {} for function in graph.functions}
    for name, ops in producers.items():
        for function in graph.find_callers(ops) or ():
            needed[function][name] = None
    for function in graph.functions:
        first = editor.get_first_operation(function)
        if is_public(rewriter, function):
            for caller in graph.find_callers([first]) or ():
                needed[caller] = dict.fromkeys(producers)

    values: dict[Handle, dict[str, Handle]] = {}
    for function, names in needed.items():
        if not names:
            continue
        # Some hosts can only append an argument, so the old ones are appended again.
        old_arguments = editor.get_arguments(function)
        old_types = list(map(editor.get_type, old_arguments))
        values[function] = {name: rewriter.append_argument(function, types[name]) for name in names}
        for old, type_ in zip(old_arguments, old_types, strict=True):
            rewriter.replace_value(old, rewriter.append_argument(function, type_))
        markers = _create_markers(rewriter, names)
        markers += _list_argument_attributes(rewriter, function, len(old_arguments))
        _set_signature(rewriter, function, [*(types[name] for name in names), *old_types], markers)
        rewriter.erase_arguments(function, range(len(old_arguments)))
    for name, ops in producers.items():
        for op in ops:
            rewriter.replace_value(editor.get_results(op)[0], values[graph.get_function(op)][name])
            rewriter.erase_operation(op)
    empty = ir.DictAttr.get({}, context)
    for function, names in needed.items():
        for call in (graph.calls[function] or ()) if names else ():
            leading = [values[graph.get_function(call)][name] for name in names]
            padding = [empty] * len(leading)
            _replace_call(rewriter, call, leading + editor.get_operands(call), padding.__add__)


def remove_arguments(
    rewriter: Rewriter, graph: CallGraph, create_value: Callable[[str, Handle, Handle], Handle]
) -> None:
    """`create_value` takes a weight's name, its type, and the operation to insert it before."""
    editor = rewriter.editor
    marked = {
        each: found for each in graph.functions if (found := list_weight_arguments(rewriter, each))
    }
    old_calls = set()
    for function, names in marked.items():

        def drop_weights(items: list[Any], names: dict[int, str] = names) -> list[Any]:
            return [item for position, item in enumerate(items) if position not in names]

        if (calls := graph.calls[function]) is None:
            raise ValueError(
                "cannot change a function that takes weights: something other than a call "
                "refers to it. Internalize the weights before adding that reference."
            )
        for call in calls:
            _replace_call(rewriter, call, drop_weights(editor.get_operands(call)), drop_weights)
            old_calls.add(call)
        arguments = editor.get_arguments(function)
        attributes = _list_argument_attributes(rewriter, function, len(arguments))
        _set_signature(
            rewriter,
            function,
            drop_weights(list(map(editor.get_type, arguments))),
            drop_weights(attributes),
        )
        rewriter.erase_arguments(function, names)
    for function, names in marked.items():
        arguments, first = editor.get_arguments(function), editor.get_first_operation(function)
        for position, name in names.items():
            argument = arguments[position]
            if uses := [use for use in editor.get_uses(argument) if use[0] not in old_calls]:
                rewriter.redirect_uses(
                    uses, argument, create_value(name, editor.get_type(argument), first)
                )
