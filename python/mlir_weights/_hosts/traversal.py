"""Operations and the attributes nested in them, through any host's Python methods."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from .. import _native

# What the hosts raise where they would return a `dense<>` of complex numbers.
COMPLEX_DENSE_ERRORS = (TypeError, RuntimeError)


class OperationHandle:
    """Compares by address. A host's own hash of an operation changes when that is edited."""

    name = property(attrgetter("op.name"))
    # These run no Python code, so a signal cannot interrupt a batch of edits.
    attributes = property(attrgetter("op.attributes"))
    erase = property(attrgetter("op.erase"))

    def __init__(self, op: Any) -> None:
        self.op = op

    @functools.cached_property
    def address(self) -> int:
        return _native.get_address(self.op)

    def __hash__(self) -> int:
        return self.address

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OperationHandle) and self.address == other.address


def walk_operations(ir: Any, root: Any) -> list[Any]:
    """Each operation from `root` down, parents first."""
    # The callback is native, so no signal handler runs and no exception unwinds inside MLIR.
    visited: dict[Any, Any] = defaultdict(itertools.repeat(ir.WalkResult.ADVANCE).__next__)
    root.operation.walk(visited.__getitem__, ir.WalkOrder.PRE_ORDER)
    return list(visited)


def downcast_attribute(ir: Any, attribute: Any) -> Any:
    """`attribute` as its own class. The hosts' `maybe_downcast` does not know resources."""
    if type(attribute) is not ir.Attribute:
        return attribute
    try:
        attribute = attribute.maybe_downcast()
    except COMPLEX_DENSE_ERRORS:
        return ir.DenseElementsAttr(attribute)
    return downcast_resource(ir, attribute)


def downcast_resource(ir: Any, attribute: Any) -> Any:
    try:
        is_generic = type(attribute) is ir.Attribute
        return ir.DenseResourceElementsAttr(attribute) if is_generic else attribute
    except ValueError:
        return attribute


def get_item(ir: Any, container: Any, key: str | int) -> Any:
    """An attribute of an operation, an array or a dictionary; None if the host cannot give it."""
    try:
        return downcast_resource(ir, container[key])
    except COMPLEX_DENSE_ERRORS:
        return None


def get_named_attributes(ir: Any, attributes: Any) -> list[tuple[str, Any]]:
    """The items of an operation's attributes, or of a DictAttr."""
    # By name, as `NamedAttribute.attr` aborts where a look-up raises.
    names = [attributes[i].name for i in range(len(attributes))]
    return [(name, get_item(ir, attributes, name)) for name in names]


def get_children(ir: Any, attribute: Any) -> list[Any]:
    if isinstance(attribute, ir.ArrayAttr):
        return [get_item(ir, attribute, i) for i in range(len(attribute))]
    if isinstance(attribute, ir.DictAttr):
        return [item for _, item in get_named_attributes(ir, attribute)]
    return []


def iterate_leaves(ir: Any, attribute: Any) -> Iterator[Any]:
    """`attribute`, or what is nested in it if it is an array or a dictionary."""
    stack, seen = [attribute], set()
    while stack:
        item = stack.pop()
        if not isinstance(item, ir.ArrayAttr | ir.DictAttr):
            yield item
        elif item not in seen:
            seen.add(item)
            stack += reversed(get_children(ir, item))
