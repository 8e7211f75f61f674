import importlib
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import mlir_weights as mw
from mlir_weights import transforms
from mlir_weights.importers.onnx import import_model
from run_iree import run_module
from support import BF16, assert_same, bf16, create_context

WEIGHT = bf16(np.arange(1024).reshape(32, 32) % 7)


@pytest.fixture(params=["iree.compiler", "torch_mlir"])
def host(request):
    return request.param


def save_example_model(directory, bias, **options):
    nodes = [
        helper.make_node("MatMul", ["x", "layer/w"], ["product"]),
        helper.make_node("Add", ["product", "bias"], ["sum"]),
        helper.make_node(
            "Constant", [], ["shape"], value=numpy_helper.from_array(np.int64([4, 8]))
        ),
        helper.make_node("Reshape", ["sum", "shape"], ["y"]),
    ]
    graph = helper.make_graph(
        nodes,
        "main",
        [helper.make_tensor_value_info("x", TensorProto.BFLOAT16, [1, 32])],
        [helper.make_tensor_value_info("y", TensorProto.BFLOAT16, [4, 8])],
        [numpy_helper.from_array(WEIGHT, "layer/w"), bias],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])
    onnx.save(model, directory / "m.onnx", **options)
    return directory / "m.onnx"


RAW_BIAS = numpy_helper.from_array(np.ones(32, BF16), "bias")
EXTERNAL = {"save_as_external_data": True, "location": "data", "size_threshold": 0}


@pytest.mark.parametrize("options", [{}, EXTERNAL])
def test_ir_matches_stock_importer(tmp_path, options):
    host = "torch_mlir"  # On IREE, the small bf16 bias is legalized.
    path = save_example_model(tmp_path, RAW_BIAS, **options)
    frontend = importlib.import_module(f"{host}.extras.onnx_importer")
    info = frontend.ModelInfo(onnx.shape_inference.infer_shapes(onnx.load(path), data_prop=True))
    expected = info.create_module(context=create_context(host))
    frontend.NodeImporter.define_function(info.main_graph, expected.operation).import_all()
    actual = import_model(path, context=create_context(host))

    def format_without_keys(module):
        return re.sub("dense_resource<.*?>", "", module.operation.get_asm(use_local_scope=True))

    assert format_without_keys(actual) == format_without_keys(expected)
    assert_same(mw.weights(actual)["layer/w"], WEIGHT)


def test_external_data_stays_mapped(host, tmp_path):
    module = import_model(
        save_example_model(tmp_path, RAW_BIAS, **EXTERNAL), context=create_context(host)
    )
    with open("/proc/self/maps") as maps:
        [span] = [line.split()[0] for line in maps if str(tmp_path / "data") in line]
    start, end = (int(each, 16) for each in span.split("-"))
    assert start <= mw.weights(module)["layer/w"].data_ptr < end
    del module
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_bf16_in_int32_data_runs(host, tmp_path):
    bias = TensorProto(name="bias", data_type=TensorProto.BFLOAT16, dims=[32])
    bias.int32_data.extend([0x4000] * 31 + [0x3F80])
    module = import_model(save_example_model(tmp_path, bias), context=create_context(host))
    assert mw.weights(module)["bias"].shape == (32,)
    [result] = run_module(
        mw.transfer(module, create_context("iree.compiler")), np.ones((1, 32), BF16)
    )
    expected = WEIGHT.astype(np.float32).sum(0) + ([2] * 31 + [1])
    assert_same(result, bf16(expected).reshape(4, 8))


def test_missing_external_data_names_the_tensor(tmp_path):
    path = save_example_model(tmp_path, RAW_BIAS, **EXTERNAL)
    (tmp_path / "data").unlink()
    with pytest.raises(FileNotFoundError, match="'data', which is missing, for 'layer/w'"):
        import_model(path)


def import_text(directory, text, opset=20, **arrays):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]> main {text}')
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in arrays.items())
    onnx.save(model, directory / "m.onnx")
    return import_model(directory / "m.onnx")


def test_shapes_are_inferred_from_a_long_list(tmp_path):
    parts = ", ".join(f"p{i}" for i in range(200))
    text = f"(float[200] x) => (float[1] p0) {{ {parts} = Split(x, sizes) }}"
    module = import_text(tmp_path, text, sizes=np.ones(200, np.int64))
    assert str(module).count("!torch.vtensor<[1],f32>") > 200


def test_imported_model_is_cast_and_runs(tmp_path):
    weight = np.linspace(0, 1, 512, dtype=np.float32)
    module = import_text(tmp_path, "(float[512] x) => (float[512] y) { y = Add(x, w) }", w=weight)
    assert transforms.cast(module, "bf16") == 1
    [result] = run_module(module, np.zeros(512, np.float32))
    assert_same(result, weight.astype(BF16).astype(np.float32))


def test_old_opset_is_upgraded_with_weights_still_mapped(tmp_path):
    text = "(float[512] x) => (float[1,512] y) { u = Unsqueeze<axes = [0]>(x) y = Add(u, w) }"
    weight = np.arange(512, dtype=np.float32)
    import_text(tmp_path, text, opset=11, w=weight)
    onnx.save(onnx.load(tmp_path / "m.onnx"), tmp_path / "external.onnx", **EXTERNAL)
    module = import_model(tmp_path / "external.onnx")
    assert str(tmp_path / "data") in Path("/proc/self/maps").read_text()
    assert_same(run_module(module, np.ones(512, np.float32))[0], weight[None] + 1)


def test_initializers_of_subgraphs_are_swapped(tmp_path):
    def save_model(name, first, second):
        model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 20]>
            main (bool c, float[2] x) => (float[2] y) { y = If(c) <
              then_branch = a () => (float[2] p) { p = Add(x, w) },
              else_branch = b () => (float[2] q) { q = Mul(x, w) }> }""")
        for branch, value in zip(model.graph.node[0].attribute, (first, second), strict=True):
            branch.g.initializer.append(numpy_helper.from_array(np.float32([value, 1]), "w"))
        onnx.save(model, tmp_path / name)
        return tmp_path / name

    module = import_model(save_model("base.onnx", 2, 3))
    assert len(mw.attach(module, save_model("tuned.onnx", 5, 7))) == 2
    results = [run_module(module, np.array(c), np.float32([2, 2]))[0][0] for c in (True, False)]
    assert results == [7, 14]
