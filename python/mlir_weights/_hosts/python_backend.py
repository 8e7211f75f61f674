"""The C API's operations, through the Python methods of a host that hides it."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from .traversal import (
    COMPLEX_DENSE_ERRORS,
    OperationHandle,
    downcast_resource,
    get_named_attributes,
    iterate_leaves,
    walk_operations,
)


def describe_type(ir: Any, type_: Any) -> tuple[list[int], str] | None:
    type_ = type_.maybe_downcast()
    if not isinstance(type_, ir.ShapedType) or not type_.has_static_shape:
        return None
    return None if getattr(type_, "scalable", False) else (type_.shape, str(type_.element_type))


def create_tensor_type(
    ir: Any, shape: list[int], element: str, float_class: str, context: Any
) -> Any:
    if float_class:  # Several times as fast as the parser.
        scalar = getattr(ir, f"{float_class}Type").get(context)
    else:
        scalar = ir.Type.parse(element, context)
    return ir.RankedTensorType.get(shape, scalar, loc=ir.Location.unknown(context))


def create_dense(ir: Any, buffer: object, type_: Any) -> Any:
    try:
        return ir.DenseElementsAttr.get(buffer, type=type_, context=type_.context)
    except ValueError:
        return None


def write_bytecode(op: Any, write: Callable[[bytes], None]) -> None:
    errors: list[BaseException] = []

    def write_guarded(piece: bytes) -> None:
        # An exception must not unwind through MLIR.
        try:
            if not errors:
                write(piece)
        except BaseException as error:
            errors.append(error)

    op.write_bytecode(SimpleNamespace(write=write_guarded))
    if errors:
        raise errors.pop()


def _list_attributes(ir: Any, op: Any) -> list[tuple[str, Any]]:
    attributes = op.attributes
    try:
        return [(name, downcast_resource(ir, attributes[name])) for name in attributes.keys()]  # noqa: SIM118
    except (*COMPLEX_DENSE_ERRORS, AttributeError):  # Older bindings have no `keys`.
        return get_named_attributes(ir, attributes)


def scan_module(ir: Any, root: Any, constant_ops: dict[str, list[str]], metadata_name: str) -> Any:
    """Return the fields of the native `ModuleScan`."""
    fields = "direct_uses nested_uses constants symbol_uses metadata resources opaque"
    scan = SimpleNamespace(**{field: [] for field in fields.split()})
    resource_type, symbol_types = (
        ir.DenseResourceElementsAttr,
        (ir.SymbolRefAttr, ir.FlatSymbolRefAttr),
    )
    searched_types = {ir.Attribute, ir.ArrayAttr, ir.DictAttr, *symbol_types}
    for op in walk_operations(ir, root):
        handle, constant_names = OperationHandle(op), constant_ops.get(op.name, ())
        for name, attribute in _list_attributes(ir, op):
            use, kind = (handle, name, attribute), type(attribute)
            if name in constant_names and attribute is not None:
                scan.constants.append(use)
            if kind is resource_type:
                scan.direct_uses.append(use)
                scan.resources.append(attribute)
            elif name == metadata_name:
                scan.metadata.append(use)
            elif kind in searched_types:
                leaves = list(iterate_leaves(ir, attribute))
                scan.opaque += [leaf for leaf in leaves if type(leaf) is ir.Attribute]
                if resources := [leaf for leaf in leaves if type(leaf) is resource_type]:
                    scan.nested_uses.append(use)
                    scan.resources += resources
                if any(isinstance(leaf, symbol_types) for leaf in leaves):
                    scan.symbol_uses.append(use)
    scan.opaque = list(dict.fromkeys(scan.opaque))
    return scan


def append_globals(ir: Any, module: Any, values: dict[str, Any]) -> None:
    with module.context, ir.Location.unknown(), ir.InsertionPoint(module.body):
        public = ir.StringAttr.get("public")
        for name, value in values.items():
            attributes = {
                "sym_name": ir.StringAttr.get(name),
                "sym_visibility": public,
                "type": ir.TypeAttr.get(value.type),
                "value": value,
            }
            ir.Operation.create("ml_program.global", attributes=attributes)
