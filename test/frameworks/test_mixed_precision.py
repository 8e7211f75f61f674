import re

import jax.numpy as jnp
import numpy as np
import onnx
import pytest
import torch
from iree.compiler import ir

import mlir_weights as mw
from mlir_weights import transforms
from mlir_weights.importers import fx, jax
from mlir_weights.importers.onnx import import_model
from run_iree import run_module
from support import BF16, append_blobs, bf16

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
GENERATOR = np.random.default_rng(0)
X, W, V = (GENERATOR.normal(0, 0.3, (n, 32)).astype(np.float32) for n in (4, 32, 32))
GAIN = np.linspace(1, 2, 32, dtype=np.float32)
WEIGHTS = {"w": W, "v": V, "gain": GAIN}


def compute_reference(weights, dtype):
    """exp(x @ w.T) * gain @ v, with the operands of both products rounded to `dtype`."""

    def multiply(left, right):
        return left.astype(dtype).astype("f4") @ right.astype(dtype).astype("f4")

    return multiply(np.exp(multiply(X, weights["w"].T)) * weights["gain"], weights["v"])


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, array in WEIGHTS.items():
            setattr(self, name, torch.nn.Parameter(torch.from_numpy(array)))

    def forward(self, x):
        return ((x @ self.w.T).exp() * self.gain) @ self.v


def import_onnx_text(directory, text, arrays):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> main {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in arrays.items())
    onnx.save(model, directory / "m.onnx")
    return import_model(directory / "m.onnx")


def import_module(dialect, directory):
    if dialect == "stablehlo":
        return jax.import_function(
            lambda p, x: (jnp.exp(x @ p["w"].T) * p["gain"]) @ p["v"],
            WEIGHTS,
            X,
            context=ir.Context(),
        )
    if dialect == "onnx":
        text = """(float[4,32] x) => (float[4,32] y) {
          t = Transpose(w) p = MatMul(x, t) e = Exp(p) g = Mul(e, gain) y = MatMul(g, v) }"""
        return import_onnx_text(directory, text, WEIGHTS)
    program = torch.export.export(Model(), (torch.from_numpy(X),))
    return mw.transfer(fx.import_program(program, output_type=dialect), ir.Context())


DIALECTS = pytest.mark.parametrize("dialect", ["stablehlo", "onnx", "raw", "linalg-on-tensors"])


@DIALECTS
@pytest.mark.parametrize("dtype", [BF16, np.dtype("f2")], ids=str)
def test_products_take_narrow_operands_and_the_f32_checkpoint(dialect, dtype, tmp_path):
    module = import_module(dialect, tmp_path)
    assert transforms.apply_mixed_precision(module, dtype) == 3  # With the transpose.
    assert transforms.apply_mixed_precision(module, dtype) == 0
    assert {k: v.dtype for k, v in mw.weights(module).items()} == {
        "w": dtype,
        "v": dtype,
        "gain": "f4",
    }
    assert not re.search(r"(exp|Exp).*f16", str(module))
    mw.attach(module, swapped := WEIGHTS | {"w": V, "v": W})
    [actual] = run_module(module, X)
    assert actual.dtype == np.float32
    # A product of the torch dialect rounds its f32 sum to the operands' type.
    tolerance = 0.1 if dialect in ("raw", "onnx") else 2e-3
    np.testing.assert_allclose(actual, compute_reference(swapped, dtype), atol=tolerance)
    assert not np.allclose(actual, compute_reference(swapped, "f4"), atol=1e-4)


@DIALECTS
def test_excluded_weight_keeps_its_product_in_f32(dialect, tmp_path):
    module = import_module(dialect, tmp_path)
    assert transforms.apply_mixed_precision(module, exclude=["w*"]) == 1
    assert [name for name, each in mw.weights(module).items() if each.dtype == BF16] == ["v"]


@pytest.mark.parametrize("output_type", ["raw", "linalg-on-tensors", "stablehlo"])
def test_long_sum_accumulates_in_f32(output_type):
    """A bf16 accumulator would stop at 256."""
    model = torch.nn.Sequential(torch.nn.Conv2d(128, 2, 3), torch.nn.Flatten())
    model[0].weight.data.fill_(1)
    model[0].bias.data.zero_()
    x = torch.ones(1, 128, 3, 3)
    module = fx.import_program(torch.export.export(model, (x,)), output_type=output_type)
    module = mw.transfer(module, ir.Context())
    assert transforms.apply_mixed_precision(module) > 0
    assert run_module(module, x)[0].tolist() == [[1152, 1152]]


def test_scales_stay_f32_unless_exclude_is_given(tmp_path):
    text = """(float[4,32] x) => (float[4,512] y) {
      w = DequantizeLinear<axis = 1>(q, scale) p = MatMul(x, w) y = Add(p, bias) }"""
    arrays = {
        "q": np.ones((32, 512), np.int8),
        "scale": np.ones(512, "f4"),
        "bias": np.ones(512, "f4"),
    }
    module = import_onnx_text(tmp_path, text, arrays)
    assert transforms.cast(module, "bf16") == 1
    assert mw.weights(module)["scale"].dtype == np.float32
    assert transforms.cast(module, "bf16", exclude=()) == 1


def test_fold_skips_a_quantized_result():
    type_ = "tensor<2x2x!quant.uniform<i8:f32, 0.5>>"
    text = f"""func.func @main() -> {type_} {{
      %w = "stablehlo.constant"() <{{value = dense_resource<w> : tensor<2x2xi8>}}> : () -> {type_}
      %0 = stablehlo.transpose %w, dims = [1, 0] : ({type_}) -> {type_}
      return %0 : {type_} }}"""
    assert transforms.fold(ir.Module.parse(append_blobs(text, w=bf16([1, 2])), ir.Context())) == 0
