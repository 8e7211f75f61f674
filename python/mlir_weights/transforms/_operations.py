"""What the transforms know of each dialect's operations. To support another, add rows."""

from __future__ import annotations

import re
from typing import NamedTuple

from .._hosts.editor import Handle
from .._ir.constants import get_onnx_name
from .._ir.rewriter import Rewriter


class OpSpec(NamedTuple):
    # "product" for a matrix product or a convolution, "movement" for an operation that only
    # moves or selects elements, "cast", "multiply" or "quantize".
    role: str
    # The operands that hold the data, or for "quantize" the scales. None is all of them.
    operands: tuple[int, ...] | None = (0,)


def _create_rows(prefix: str, names: str, role: str, *operands: int) -> dict[str, OpSpec]:
    return {prefix + name: OpSpec(role, operands or None) for name in names.split()}


OPERATIONS = {
    **_create_rows("stablehlo.", "dot dot_general convolution", "product", 0, 1),
    **_create_rows(
        "stablehlo.",
        "transpose reshape slice dynamic_slice broadcast broadcast_in_dim gather reverse",
        "movement",
        0,
    ),
    **_create_rows("stablehlo.", "concatenate", "movement"),
    **_create_rows("stablehlo.", "convert", "cast", 0),
    **_create_rows("stablehlo.", "multiply divide subtract", "multiply"),
    **_create_rows(
        "linalg.",
        "matmul matmul_transpose_a matmul_transpose_b batch_matmul batch_matmul_transpose_a "
        "batch_matmul_transpose_b matvec vecmat batch_matvec batch_vecmat dot contract "
        "conv_1d conv_2d conv_3d conv_1d_ncw_fcw conv_1d_nwc_wcf conv_2d_nchw_fchw "
        "conv_2d_nhwc_hwcf conv_2d_nhwc_fhwc conv_2d_ngchw_fgchw conv_2d_ngchw_gfchw "
        "conv_3d_ncdhw_fcdhw conv_3d_ndhwc_dhwcf depthwise_conv_1d_ncw_cw "
        "depthwise_conv_1d_nwc_wc depthwise_conv_2d_nchw_chw depthwise_conv_2d_nhwc_hwc",
        "product",
        0,
        1,
    ),
    **_create_rows("linalg.", "transpose broadcast", "movement", 0),
    **_create_rows("linalg.", "generic mul div sub", "multiply"),
    **_create_rows(
        "tensor.", "collapse_shape expand_shape reshape extract_slice cast", "movement", 0
    ),
    **_create_rows("tensor.", "concat", "movement"),
    **_create_rows("arith.", "extf truncf sitofp uitofp", "cast", 0),
    **_create_rows("arith.", "mulf divf subf", "multiply"),
    **_create_rows("torch.aten.", "mm bmm matmul", "product", 0, 1),
    **_create_rows(
        "torch.aten.", "linear addmm baddbmm convolution conv1d conv2d conv3d", "product", 0, 1, 2
    ),
    **_create_rows(
        "torch.aten.",
        "t numpy_T mT transpose.int permute view reshape _unsafe_view unsqueeze squeeze "
        "squeeze.dim expand flatten.using_ints unflatten.int slice.Tensor select.int contiguous "
        "clone embedding index_select",
        "movement",
        0,
    ),
    **_create_rows("torch.aten.", "to.dtype _to_copy", "cast", 0),
    **_create_rows("torch.prims.", "convert_element_type", "cast", 0),
    **_create_rows("torch.aten.", "mul.Tensor div.Tensor sub.Tensor", "multiply", 0, 1),
    **_create_rows(
        "torch.aten.", "quantize_per_channel _make_per_channel_quantized_tensor", "quantize", 1
    ),
    **_create_rows("onnx.", "MatMul Gemm Conv ConvTranspose", "product"),
    **_create_rows(
        "onnx.",
        "Transpose Reshape Squeeze Unsqueeze Flatten Slice Gather Expand Identity",
        "movement",
        0,
    ),
    **_create_rows("onnx.", "Concat", "movement"),
    **_create_rows("onnx.", "Cast", "cast", 0),
    **_create_rows("onnx.", "Mul Div Sub", "multiply"),
    **_create_rows("onnx.", "QuantizeLinear DequantizeLinear", "quantize", 1),
    **_create_rows("onnx.", "QLinearMatMul QLinearConv", "quantize", 1, 4, 6),
}

# The operands that verifiers or lowerings read, and can read only from `dense<>`.
INLINE_OPERANDS = {
    "tensor.reshape": (1,),
    "tosa.transpose": (1,),
    "tosa.pad": (1,),
    "tosa.mul": (2,),
    "tosa.rescale": (1, 2, 3, 4),
    "stablehlo.dynamic_reshape": (1,),
    "stablehlo.dynamic_broadcast_in_dim": (1,),
    "stablehlo.dynamic_iota": (0,),
    "stablehlo.dynamic_pad": (2, 3, 4),
    "stablehlo.real_dynamic_slice": (1, 2, 3),
}

_CAST_NAMES = {"stablehlo": "stablehlo.convert", "tosa": "tosa.cast"}
_TORCH_SCALAR_TYPES = {"f16": 5, "f32": 6, "f64": 7, "bf16": 15}
_ONNX_DATA_TYPES = {"f16": 10, "f32": 1, "f64": 11, "bf16": 16}
_ELEMENT_PATTERN = r"((?:tensor<(?:[\d?]+x)*|!torch\.vtensor<\[[\d?,]*\],))(\w+)>"


def get_operation_name(rewriter: Rewriter, op: Handle) -> str:
    name = rewriter.editor.get_name(op)
    return get_onnx_name(rewriter, op) or name if name == "torch.operator" else name


def get_dialect(operation_name: str) -> str:
    """The dialect whose cast applies around an operation."""
    dialect = operation_name.partition(".")[0]
    return dialect if dialect in ("stablehlo", "tosa", "torch", "onnx") else "arith"


def get_element(rewriter: Rewriter, value: Handle) -> str | None:
    """The element type of a ranked tensor or a `!torch.vtensor`."""
    match = re.fullmatch(_ELEMENT_PATTERN, rewriter.type_texts[rewriter.editor.get_type(value)])
    return match and match[2]


def replace_element(rewriter: Rewriter, value: Handle, element: str) -> Handle:
    """The type of `value` with another element type."""
    text = rewriter.type_texts[rewriter.editor.get_type(value)]
    return rewriter.parsed_types[re.sub(_ELEMENT_PATTERN, rf"\g<1>{element}>", text)]


def insert_cast(
    rewriter: Rewriter,
    dialect: str,
    value: Handle,
    type_: Handle,
    element: str,
    anchor: Handle,
    *,
    is_widening: bool = True,
    is_after: bool = True,
) -> Handle:
    """Cast the floats of `value` to `type_`, whose element type is `element`, next to `anchor`."""
    operands, attributes, parse = [value], {}, rewriter.parsed_attributes
    if dialect == "torch":
        name = "torch.aten.to.dtype"
        for kind, literal in (
            ("int", _TORCH_SCALAR_TYPES[element]),
            ("bool", "false"),
            ("none", ""),
        ):
            constant = rewriter.create_operation(
                f"torch.constant.{kind}",
                [rewriter.parsed_types[f"!torch.{kind}"]],
                [],
                {"value": parse[str(literal)]} if literal else {},
                anchor,
                is_after=is_after,
            )
            anchor, is_after = constant, True
            operands += rewriter.editor.get_results(constant) * (2 if kind == "bool" else 1)
    elif dialect == "onnx":
        name = "torch.operator"
        to = parse[f"{_ONNX_DATA_TYPES[element]} : si64"]
        attributes = {"name": parse['"onnx.Cast"'], "torch.onnx.to": to}
    else:
        name = _CAST_NAMES.get(dialect) or ("arith.extf" if is_widening else "arith.truncf")
    op = rewriter.create_operation(name, [type_], operands, attributes, anchor, is_after=is_after)
    return rewriter.editor.get_results(op)[0]
