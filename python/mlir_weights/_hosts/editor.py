"""Reads and edits IR on any host, through opaque handles.

With a C API a handle is a pointer, which costs a fraction of one of the host's Python objects.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from operator import methodcaller
from typing import Any, Protocol

from .. import _native
from .traversal import OperationHandle, get_item, get_named_attributes, walk_operations

type Handle = Hashable
# An operation, and the index of one of its operands.
type Use = tuple[Handle, int]
# Each entry is a function, followed by its arguments.
type CallList = list[tuple[Any, ...]]


class Editor(Protocol):
    """No method checks its arguments. One that creates something logs how to erase it."""

    # These two run no Python code, so a signal cannot interrupt a batch of calls to them.
    erase_operation: Callable[[Handle], None]
    erase_argument: Callable[[Handle, int], None]

    def wrap_operation(self, op: Handle, /) -> Any: ...
    def wrap_attribute(self, attribute: Handle, /) -> Any: ...
    def wrap_type(self, type_: Handle, /) -> Any: ...
    def unwrap(self, host_object: Any, /) -> Handle: ...
    def list_operations(self, root: Handle, /) -> list[Handle]: ...
    def get_name(self, op: Handle, /) -> str: ...
    def get_parent(self, op: Handle, /) -> Handle | None: ...
    def get_entry_block(self, op: Handle, /) -> Handle | None: ...
    def get_first_operation(self, op: Handle, /) -> Handle | None: ...
    def get_attribute(self, op: Handle, name: str, /) -> Handle | None: ...
    def get_attributes(self, op: Handle, /) -> dict[str, Handle]: ...
    def get_operands(self, op: Handle, /) -> list[Handle]: ...
    def get_results(self, op: Handle, /) -> list[Handle]: ...
    def get_arguments(self, op: Handle, /) -> list[Handle]: ...
    def get_uses(self, value: Handle, /) -> list[Use]: ...
    def get_defining_operation(self, value: Handle, /) -> Handle | None: ...
    def get_type(self, value: Handle, /) -> Handle: ...
    def get_attribute_type(self, attribute: Handle, /) -> Handle: ...
    def format_attribute(self, attribute: Handle, /) -> str: ...
    def format_type(self, type_: Handle, /) -> str: ...
    def parse_attribute(self, text: str, /) -> Handle: ...
    def parse_type(self, text: str, /) -> Handle: ...
    def create_string(self, text: str, /) -> Handle: ...
    def read_string(self, attribute: Handle | None, /) -> str | None: ...
    def set_attribute(self, op: Handle, name: str, value: Handle | None, /) -> None: ...
    def set_type(self, value: Handle, type_: Handle, /) -> None: ...
    def set_operands(self, uses: list[Use], value: Handle, /) -> None: ...
    def append_argument(
        self, op: Handle, type_: Handle, undo_log: CallList, erase: object, /
    ) -> Handle: ...
    def create_operation(
        self,
        name: str,
        result_types: Sequence[Handle],
        operands: Sequence[Handle],
        attributes: dict[str, Handle],
        anchor: Handle,
        is_after: bool,
        undo_log: CallList,
        erase: object,
        /,
    ) -> Handle: ...


class PythonEditor:
    """For a host that hides its C API. Except for operations, a handle is the host's own object."""

    def __init__(self, owner: Any) -> None:
        self._ir: Any = _native.get_bindings(owner)
        self._context = owner.context
        self.erase_operation: Callable[[Handle], None] = methodcaller("erase")
        self.erase_argument = self._ir.Block.erase_argument

    def unwrap(self, host_object: Any) -> Any:
        is_operation = type(host_object) is self._ir.Operation
        return OperationHandle(host_object) if is_operation else host_object

    def wrap_operation(self, op: Any) -> Any:
        return op.op

    def wrap_attribute(self, attribute: Any) -> Any:
        return attribute

    wrap_type = wrap_attribute

    def list_operations(self, root: Any) -> list[Any]:
        return list(map(OperationHandle, walk_operations(self._ir, root.op)))

    def get_name(self, op: Any) -> Any:
        return op.name

    def get_parent(self, op: Any) -> Any:
        return self.unwrap(op.op.parent)

    def get_entry_block(self, op: Any) -> Any:
        return next(iter(op.op.regions[0].blocks), None)

    def get_first_operation(self, op: Any) -> Any:
        block = self.get_entry_block(op)
        children = () if block is None else block
        return next((OperationHandle(child.operation) for child in children), None)

    def get_attribute(self, op: Any, name: str) -> Any:
        attributes = op.attributes
        return get_item(self._ir, attributes, name) if name in attributes else None

    def get_attributes(self, op: Any) -> dict[str, Any]:
        return dict(get_named_attributes(self._ir, op.attributes))

    def get_operands(self, op: Any) -> list[Any]:
        operands = op.op.operands  # Iteration would end in a C++ exception, which is slow.
        return [operands[i] for i in range(len(operands))]

    def get_results(self, op: Any) -> list[Any]:
        results = op.op.results
        return [results[i] for i in range(len(results))]

    def get_arguments(self, op: Any) -> list[Any]:
        return list(self.get_entry_block(op).arguments)

    def get_uses(self, value: Any) -> list[Any]:
        return [(OperationHandle(use.owner.operation), use.operand_number) for use in value.uses]

    def get_defining_operation(self, value: Any) -> Any:
        return self.unwrap(getattr(value.owner, "operation", None))

    def get_type(self, value: Any) -> Any:
        return value.type

    get_attribute_type = get_type

    def format_type(self, type_: Any) -> str:
        return str(type_)

    format_attribute = format_type

    def parse_attribute(self, text: str) -> Any:
        return self._ir.Attribute.parse(text, self._context)

    def parse_type(self, text: str) -> Any:
        return self._ir.Type.parse(text, self._context)

    def create_string(self, text: str) -> Any:
        return self._ir.StringAttr.get(text, self._context)

    def read_string(self, attribute: Any) -> Any:
        return attribute.value if isinstance(attribute, self._ir.StringAttr) else None

    def set_attribute(self, op: Any, name: str, value: Any) -> None:
        if value is not None:
            op.attributes[name] = value
        elif name in op.attributes:
            del op.attributes[name]

    def set_type(self, value: Any, type_: Any) -> None:
        value.set_type(type_)

    def set_operands(self, uses: list[Any], value: Any) -> None:
        for user, index in uses:
            user.op.operands[index] = value

    def append_argument(self, op: Any, type_: Any, undo_log: CallList, erase: Any) -> Any:
        block = self.get_entry_block(op)
        count = len(block.arguments)
        undo_log.append((lambda: len(block.arguments) > count and erase(block, count),))
        return block.add_argument(type_, op.op.location)

    def create_operation(
        self,
        name: str,
        result_types: Any,
        operands: Any,
        attributes: Any,
        anchor: Any,
        is_after: bool,
        undo_log: CallList,
        erase: Any,
    ) -> Any:
        anchor = anchor.op
        point = (
            self._ir.InsertionPoint.after(anchor) if is_after else self._ir.InsertionPoint(anchor)
        )
        # Python owns the operation until it is inserted, so it cannot leak before it is logged.
        op = self._ir.Operation.create(
            name, result_types, operands, attributes, loc=anchor.location, ip=False
        ).operation
        undo_log.append((erase, handle := OperationHandle(op)))
        point.insert(op)
        return handle


def create_editor(op: Any) -> Editor:
    editor: Editor = _native.create_c_api_editor(op) or PythonEditor(op)
    return editor
