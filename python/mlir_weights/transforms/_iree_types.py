"""The element types that IREE does not compile as a `dense_resource`, and what replaces them."""

from __future__ import annotations

from .._arrays.replay import Shape
from .._hosts.editor import Handle
from .._ir.rewriter import Rewriter
from .._ir.types import TensorType, get_bit_width, is_float

# IREE copies a resource of up to this size into a `dense<>`, which fails for bf16 and complex.
_MAX_COPIED_BYTES = 256


def is_rejected_as_resource(type_: TensorType, dialect: str) -> bool:
    element = type_.element
    if get_bit_width(element) < 8 or (is_float(element) and get_bit_width(element) == 8):
        return True
    if element in ("bf16", "complex<f32>"):
        return type_.nbytes <= _MAX_COPIED_BYTES
    return element == "f64" or (dialect == "stablehlo" and element.startswith("u"))


class TensorBuilder:
    """Appends elementwise operations on tensors of one shape after `anchor`."""

    def __init__(self, rewriter: Rewriter, shape: Shape, anchor: Handle) -> None:
        self._rewriter, self._shape, self.anchor = rewriter, shape, anchor

    def create_operation(
        self, name: str, element: str, *operands: Handle, **attribute_texts: str
    ) -> Handle:
        rewriter = self._rewriter
        type_ = rewriter.parsed_types[str(TensorType(self._shape, element))]
        attributes = {
            key: rewriter.parsed_attributes[text] for key, text in attribute_texts.items()
        }
        self.anchor = rewriter.create_operation(name, [type_], operands, attributes, self.anchor)
        return rewriter.editor.get_results(self.anchor)[0]

    def create_splat(self, literal: object, element: str) -> Handle:
        value = f"dense<{literal}> : {TensorType(self._shape, element)}"
        return self.create_operation("arith.constant", element, value=value)


def decode_f64(builder: TensorBuilder, bits: Handle) -> Handle:
    """Compute the f64 values of i64 `bits` arithmetically.

    By default IREE demotes f64 to f32, under which a bitcast gives wrong values. This arithmetic
    is exact in f64, and rounds once where it is demoted.
    """
    emit_operation = builder.create_operation

    def emit_binary(name: str, value: Handle, operand: int) -> Handle:
        return emit_operation(f"arith.{name}", "i64", value, builder.create_splat(operand, "i64"))

    def emit_comparison(predicate: str, value: Handle, operand: int) -> Handle:
        number, splat = ("eq", "ne", "slt").index(predicate), builder.create_splat(operand, "i64")
        return emit_operation("arith.cmpi", "i1", value, splat, predicate=f"{number} : i64")

    def emit_select(condition: Handle, *choices: Handle, element: str = "f64") -> Handle:
        return emit_operation("arith.select", element, condition, *choices)

    def create_float(literal: str) -> Handle:
        return builder.create_splat(literal, "f64")

    field, fraction = (
        emit_binary("andi", emit_binary("shrui", bits, 52), 0x7FF),
        emit_binary("andi", bits, (1 << 52) - 1),
    )
    significand = emit_select(
        emit_comparison("eq", field, 0),
        fraction,
        emit_binary("ori", fraction, 1 << 52),
        element="i64",
    )
    exponent = emit_binary("subi", emit_binary("maxsi", field, 1), 1023)
    value = emit_operation("arith.sitofp", "f64", significand)
    value = emit_operation("arith.mulf", "f64", value, create_float(f"{2.0**-52:.17e}"))
    one, magnitude = create_float("1.0"), emit_operation("math.absi", "i64", exponent)
    power = emit_select(
        emit_comparison("slt", exponent, 0), create_float("0.5"), create_float("2.0")
    )
    for bit in range(10):
        factor = emit_select(
            emit_comparison("ne", emit_binary("andi", magnitude, 1 << bit), 0), power, one
        )
        value = emit_operation("arith.mulf", "f64", value, factor)
        power = emit_operation("arith.mulf", "f64", power, power)
    infinity, nan = create_float("0x7FF0000000000000"), create_float("0x7FF8000000000000")
    value = emit_select(
        emit_comparison("eq", field, 0x7FF),
        emit_select(emit_comparison("eq", fraction, 0), infinity, nan),
        value,
    )
    return emit_select(
        emit_comparison("slt", bits, 0), emit_operation("arith.negf", "f64", value), value
    )
