"""The operations that hold a constant. To support another, add a row."""

from __future__ import annotations

from typing import NamedTuple


class ConstantOpSpec(NamedTuple):
    # The value attribute's name, in each version of MLIR.
    attribute_names: tuple[str, ...]
    # The dialect whose cast operation applies to the value.
    dialect: str
    # For a global, the operations that load it.
    load_names: tuple[str, ...] = ()


CONSTANT_OPS = {
    "arith.constant": ConstantOpSpec(("value",), "arith"),
    "stablehlo.constant": ConstantOpSpec(("value",), "stablehlo"),
    "tosa.const": ConstantOpSpec(("values", "value"), "tosa"),
    "torch.vtensor.literal": ConstantOpSpec(("value",), "torch"),
    # The ONNX importers wrap each operation, `onnx.Constant` included, in a `torch.operator`.
    "torch.operator": ConstantOpSpec(("torch.onnx.value",), "onnx"),
    "flow.tensor.constant": ConstantOpSpec(("value",), "arith"),
    "stream.tensor.constant": ConstantOpSpec(("value",), "arith"),
    "ml_program.global": ConstantOpSpec(
        ("value",), "arith", ("ml_program.global_load", "ml_program.global_load_const")
    ),
    "util.global": ConstantOpSpec(("initial_value",), "arith", ("util.global.load",)),
}
# In these dialects a constant's result is a `!torch.vtensor`, and not of its attribute's type.
VTENSOR_DIALECTS = ("torch", "onnx")
