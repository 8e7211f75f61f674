"""Recognizes quantization scales by their use: they multiply values that were quantized."""

from __future__ import annotations

import re

from .._hosts.editor import Handle
from .._ir.rewriter import Rewriter
from ._operations import OPERATIONS, get_element, get_operation_name

_QUANTIZED_ELEMENT = r"[su]?i[248]|f[468]E\w+"
_QUANTIZED_PRODUCERS = {
    "onnx.DynamicQuantizeLinear",
    "onnx.MatMulInteger",
    "onnx.ConvInteger",
    "torch.aten._int_mm",
}
# How many operations may lie between a scale or a quantized value and their product.
_MAX_DEPTH = 5


def _is_dequantized(rewriter: Rewriter, value: Handle, depth: int) -> bool:
    """Whether `value` is quantized, or is derived from such a value with no scale applied."""
    if re.fullmatch(_QUANTIZED_ELEMENT, get_element(rewriter, value) or ""):
        return True
    if not depth or (op := rewriter.editor.get_defining_operation(value)) is None:
        return False
    if (name := get_operation_name(rewriter, op)) in _QUANTIZED_PRODUCERS:
        return True
    if (spec := OPERATIONS.get(name)) is None or spec.role in ("product", "quantize"):
        return False
    return _is_dequantized(rewriter, rewriter.editor.get_operands(op)[0], depth - 1)


def is_scale(rewriter: Rewriter, value: Handle, depth: int = _MAX_DEPTH) -> bool:
    editor = rewriter.editor
    for user, index in editor.get_uses(value):
        spec = OPERATIONS.get(get_operation_name(rewriter, user))
        if spec is None or not (spec.operands is None or index in spec.operands):
            continue
        if spec.role == "quantize":
            return True
        if spec.role == "multiply":
            others = (each for each in editor.get_operands(user) if each != value)
            if any(_is_dequantized(rewriter, other, _MAX_DEPTH) for other in others):
                return True
        elif spec.role != "product" and depth:
            if any(is_scale(rewriter, result, depth - 1) for result in editor.get_results(user)):
                return True
    return False
