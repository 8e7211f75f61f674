"""Every element type, small and large, compiled by IREE and run."""

import re

import numpy as np
import pytest
from iree.compiler import ir

import mlir_weights as mw
from mlir_weights import transforms
from run_iree import compile_binary, load_binary, run_module
from support import TYPES, assert_same, get_address

SIZES = (8, 4096)
# IREE compiles no float6, even as a dense<>. Complex numbers have their own test.
ELEMENTS = [name for name in TYPES if not name.startswith(("f6", "complex"))]


def create_values(element, size, seed=0):
    if element == "f8E8M0FNU":
        choices = [0.25, 1, 2, 8]
    elif element.startswith(("f", "bf")):
        choices = [-3, -0.5, 0, 1.5, 4]
    else:
        choices = [0, 1] if element == "i1" else [0, 1, 3] if element[0] == "u" else [-2, -1, 0, 1]
    return np.random.default_rng(seed).choice(np.float32(choices), size).astype(TYPES[element])


def create_module(dialect, arrays):
    """`main` returns each weight as f32. Its name is its element type and its size."""
    lines, types = [], []
    for index, name in enumerate(arrays):
        element, size = name.split("_")
        source, result = f"tensor<{size}x{element}>", f"tensor<{size}xf32>"
        if dialect == "stablehlo":
            cast = f"stablehlo.convert %w{index} : ({source}) -> {result}"
        else:
            kind = {"f32": "bitcast", "f64": "truncf", "i1": "uitofp"}.get(element)
            kind = kind or ("sitofp" if element[0] == "i" else "extf")
            cast = f"arith.{kind} %w{index} : {source} to {result}"
        lines += [f"%w{index} = {dialect}.constant dense_resource<{name}> : {source}"]
        lines += [f"%r{index} = {cast}"]
        types.append(result)
    results = ", ".join(f"%r{index}" for index in range(len(arrays)))
    text = "func.func @main() -> ({0}) {{\n{1}\nreturn {2} : {0} }}"
    module = ir.Module.parse(text.format(", ".join(types), "\n".join(lines), results), ir.Context())
    mw.attach(module, arrays)
    return module


def create_arrays(dialect, seed=0):
    return {
        f"{element}_{size}": create_values(element, size, seed)
        for element in ELEMENTS
        for size in SIZES
        if dialect == "stablehlo" or element[0] != "u"
    }


def assert_results(results, arrays):
    mismatched_names = [
        name
        for (name, array), actual in zip(arrays.items(), results, strict=True)
        if not np.array_equal(actual, array.astype(np.float32))
    ]
    assert mismatched_names == []


@pytest.mark.parametrize("dialect", ["arith", "stablehlo"])
def test_every_type_runs_and_stays_a_swappable_view(dialect):
    module = create_module(dialect, arrays := create_arrays(dialect))
    assert transforms.legalize_weights(module, "iree") > 0
    assert transforms.legalize_weights(module, "iree") == 0
    for name, tensor in mw.weights(module).items():
        assert (tensor.dtype, tensor.data_ptr) == (arrays[name].dtype, get_address(arrays[name]))
    mw.attach(module, arrays := create_arrays(dialect, 1))
    assert_results(run_module(module), arrays)


def test_every_type_runs_as_a_parameter():
    module = create_module("stablehlo", create_arrays("stablehlo"))
    transforms.legalize_weights(module, "iree")
    mw.externalize_weights(module)
    parameters = mw.prepare_parameters(module, arrays := create_arrays("stablehlo", 1))
    assert_results(
        load_binary(compile_binary(module), mw.create_parameter_index(parameters))(), arrays
    )


def test_outlined_module_still_compiles():
    # IREE compiles no dense<> of float4, and no small one of 2 or 4 bits.
    arrays = {
        k: v for k, v in create_arrays("stablehlo").items() if not re.match(r"u?i[24]_8|f4", k)
    }
    module = create_module("stablehlo", arrays)
    transforms.legalize_weights(module, "xla")
    assert list(mw.weights(module)) == []
    assert transforms.outline(module, min_bytes=0) > 0
    assert_results(run_module(module), arrays)


def test_f64_is_exact_without_demotion():
    values = np.float64([np.pi, -1e300, 2.5e-300, np.inf, -0.0, 1, 2**-1022, 1 + 2**-52])
    text = """func.func @main() -> tensor<8xf64> {
      %0 = arith.constant dense_resource<w> : tensor<8xf64>
      return %0 : tensor<8xf64> }"""
    mw.attach(module := ir.Module.parse(text, ir.Context()), {"w": values})
    transforms.legalize_weights(module, "iree")
    binary = compile_binary(module, "--iree-input-demote-f64-to-f32=false")
    assert_same(load_binary(binary)()[0], values)


@pytest.mark.parametrize("size", SIZES)
def test_complex_runs(size):
    values, type_ = np.arange(size, dtype=np.complex64) * (1 + 2j), f"tensor<{size}xcomplex<f32>>"
    text = f"""func.func @main() -> tensor<{size}xf32> {{
      %w = stablehlo.constant dense_resource<w> : {type_}
      %0 = stablehlo.imag %w : ({type_}) -> tensor<{size}xf32>
      return %0 : tensor<{size}xf32> }}"""
    mw.attach(module := ir.Module.parse(text, ir.Context()), {"w": values})
    transforms.legalize_weights(module, "iree")
    assert_same(run_module(module)[0], values.imag)
