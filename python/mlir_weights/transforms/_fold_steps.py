"""The operations that `fold` evaluates, and how to read the parameters of each."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from .._arrays.replay import Shape
from .._hosts.editor import Handle
from .._ir.rewriter import Rewriter
from .._ir.types import Cache

# What may be erased once a fold has taken its last user, besides constants.
PURE_OPERANDS = {"tensor.empty", "tosa.const_shape"}


class ParameterReader:
    def __init__(self, rewriter: Rewriter) -> None:
        self.editor = editor = rewriter.editor
        resources = rewriter.resources

        def parse_integers(attribute: Handle) -> Shape | None:
            if (text := editor.format_attribute(attribute)).startswith("array<"):
                return tuple(map(int, re.findall(r"[:,] (-?\d+)", text)))
            if not text.startswith("dense<"):
                return None
            return tuple(map(int, resources.view_dense(attribute).numpy().flat))

        self._integers = Cache(parse_integers)

    def read_integers(self, op: Handle, name: str, operand: int | None = None) -> Shape | None:
        """An attribute of `op` or, in versions of MLIR that moved it there, a constant operand."""
        editor = self.editor
        attribute = editor.get_attribute(op, name)
        if attribute is None and operand is not None:
            source = editor.get_defining_operation(editor.get_operands(op)[operand])
            attributes = {} if source is None else editor.get_attributes(source)
            attribute = attributes.get("values", attributes.get("value"))
        return None if attribute is None else self._integers[attribute]


def _zip_ranges(starts: Shape | None, sizes: Shape | None, steps: Shape | None) -> Any:
    if starts is None or sizes is None:
        return None
    return tuple(zip(starts, sizes, steps or [1] * len(starts), strict=True))


def _read_extract_slice(reader: ParameterReader, op: Handle, _: Shape) -> Any:
    parts = [reader.read_integers(op, f"static_{part}") for part in ("offsets", "sizes", "strides")]
    return _zip_ranges(*parts) if len(reader.editor.get_operands(op)) == 1 else None


def _read_stablehlo_slice(reader: ParameterReader, op: Handle, shape: Shape) -> Any:
    starts, steps = (reader.read_integers(op, name) for name in ("start_indices", "strides"))
    return _zip_ranges(starts, shape, steps)


def _read_rounding(reader: ParameterReader, op: Handle, shape: Shape) -> Shape | None:
    mode = reader.editor.get_attribute(op, "roundingmode")
    is_even = mode is None or re.match("0 |.*to_nearest_even", reader.editor.format_attribute(mode))
    return shape if is_even else None


def _read_shape(reader: ParameterReader, op: Handle, shape: Shape) -> Shape:
    return shape


# What each operation does to its first operand, and a function of the operation and its result's
# shape. That gives the step's argument, or None where it is not static.
FOLD_STEPS: dict[str, tuple[str, Callable[[ParameterReader, Handle, Shape], Any]]] = {
    "linalg.transpose": ("transpose", lambda r, op, _: r.read_integers(op, "permutation")),
    "stablehlo.transpose": ("transpose", lambda r, op, _: r.read_integers(op, "permutation")),
    "tosa.transpose": ("transpose", lambda r, op, _: r.read_integers(op, "perms", 1)),
    "tensor.collapse_shape": ("reshape", _read_shape),
    "tensor.expand_shape": ("reshape", _read_shape),
    "tensor.reshape": ("reshape", _read_shape),
    "stablehlo.reshape": ("reshape", _read_shape),
    "tosa.reshape": ("reshape", _read_shape),
    "tensor.extract_slice": ("slice", _read_extract_slice),
    "stablehlo.slice": ("slice", _read_stablehlo_slice),
    "tosa.slice": (
        "slice",
        lambda r, op, shape: _zip_ranges(r.read_integers(op, "start", 1), shape, None),
    ),
    "arith.extf": ("cast", _read_shape),
    "arith.truncf": ("cast", _read_rounding),
    "stablehlo.convert": ("cast", _read_shape),
    "tosa.cast": ("cast", _read_shape),
}
