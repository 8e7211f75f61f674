"""The public calls from arrays to attributes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import ModuleType

from . import _native
from ._arrays.sources import iterate_arrays
from ._types import Array, ArrayTree, Attribute, Context, DType, Overflow, Type


def resource(
    array: Array,
    name: str,
    *,
    type: Type | None = None,
    dtype: DType | None = None,
    copy: bool | None = None,
    alignment: int | None = None,
    is_mutable: bool = False,
    context: Context | None = None,
    overflow: Overflow = "raise",
) -> Attribute:
    """Create a `dense_resource` attribute that borrows `array` until the context is destroyed.

    Args:
        array: The data.
        name: The weight's name, which is any non-empty string.
        type: A shaped type that relabels the bytes.
        dtype: An element type to convert the values to.
        copy: None copies only where a view is impossible, False never, and True always.
        alignment: A power of two that the blob meets and declares.
        is_mutable: Whether MLIR may write to the blob.
        context: The context. The default is that of `type`, else the current one.
        overflow: As for `convert`.

    Returns:
        The host's `DenseResourceElementsAttr`, or a `DenseElementsAttr` for an empty array.

    Raises:
        TypeError: `array` is not an array, or the host lacks its element type.
        ValueError: `type` does not match, a value overflows, or `copy=False` cannot be met.
    """
    return _native.create_resource(
        array, name, type, dtype, copy, alignment, is_mutable, context, overflow
    )


def dense(
    array: Array,
    *,
    type: Type | None = None,
    dtype: DType | None = None,
    context: Context | None = None,
    overflow: Overflow = "raise",
) -> Attribute:
    """Create a `dense<>` attribute. MLIR copies `array` into the context.

    Args:
        array: The data.
        type: A shaped type that relabels the bytes.
        dtype: An element type to convert the values to.
        context: The context. The default is that of `type`, else the current one.
        overflow: As for `convert`.

    Returns:
        The host's `DenseElementsAttr`.

    Raises:
        TypeError: `array` is not an array, or the host lacks its element type.
        ValueError: `type` does not match, or a value overflows.
    """
    return _native.create_dense(array, type, dtype, context, overflow)


def resources(
    arrays: Mapping[str, ArrayTree] | Sequence[ArrayTree],
    *,
    dtype: DType | None = None,
    copy: bool | None = None,
    context: Context | None = None,
    overflow: Overflow = "raise",
) -> dict[str, Attribute]:
    """Create a resource for each array. Tied arrays share one blob.

    Args:
        arrays: Arrays by name. Nested mappings and sequences give dotted names.
        dtype: An element type to convert the floating-point arrays to.
        copy: As for `resource`.
        context: The context. The default is the current one.
        overflow: As for `convert`.

    Returns:
        The attribute of each name.

    Raises:
        TypeError: An entry is not an array, or the host lacks its element type.
        ValueError: A value overflows, or `copy=False` cannot be met.
    """
    return _native.create_resources(iterate_arrays(arrays), dtype, copy, context, overflow)


def get_from_ndarray(
    array: Array,
    name: str,
    type: Type | None,
    alignment: int | None = None,
    is_mutable: bool = False,
    context: Context | None = None,
) -> Attribute:
    """Call `resource(..., copy=False)` with the signature of MLIR's `get_from_buffer`.

    Args:
        array: The data.
        name: The weight's name.
        type: A shaped type that relabels the bytes.
        alignment: A power of two that the blob meets and declares.
        is_mutable: Whether MLIR may write to the blob.
        context: The context. The default is that of `type`, else the current one.

    Returns:
        The host's `DenseResourceElementsAttr`.

    Raises:
        TypeError: `array` is not an array.
        ValueError: `type` does not match, or `array` cannot be viewed without a copy.
    """
    return _native.create_resource(
        array, name, type, None, False, alignment, is_mutable, context, "raise"
    )


def install(ir: ModuleType) -> None:
    """Add `get_from_ndarray` to a host's `DenseResourceElementsAttr`.

    Args:
        ir: The host's `ir` module.

    Raises:
        TypeError: `ir` is not such a module.
    """
    if not hasattr(ir, "DenseResourceElementsAttr"):
        raise TypeError(f"expected a host's `ir` module, such as iree.compiler.ir, got {ir!r}")
    ir.DenseResourceElementsAttr.get_from_ndarray = staticmethod(get_from_ndarray)
