import subprocess
import sys

import gguf
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import mlir_weights as mw
from checkpoint_support import create_external_tensor, finish_gguf, save_onnx
from mlir_weights.checkpoints._onnx import OnnxFile
from support import TYPES, assert_same, bf16, create_random_array


@pytest.fixture
def gguf_file(tmp_path):
    path, kinds = tmp_path / "model.gguf", gguf.GGMLQuantizationType
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list(["a", "b", "c"])
    writer.add_token_scores([1.0, 2.0, 3.0])
    writer.add_tensor("w", bf16([[1, 2, 3], [4, 5, 6]]).view(np.uint8), raw_dtype=kinds.BF16)
    writer.add_tensor("f", np.float32([7, 8]))
    writer.add_tensor("q", create_random_array("ui8", (2, 68)), raw_dtype=kinds.Q8_0)
    finish_gguf(writer)
    return path


def test_gguf_tensors(ir, gguf_file):
    module = mw.import_checkpoint(gguf_file)
    assert "dense_resource<w> : tensor<2x3xbf16>" in str(module)
    assert_same(mw.weights(module)["w"], bf16([[1, 2, 3], [4, 5, 6]]))
    assert_same(mw.weights(module)["f"], np.float32([7, 8]))
    assert_same(mw.weights(module)["q"], create_random_array("ui8", (2, 68)))


def test_gguf_from_standard_input(gguf_file):
    command = [sys.executable, "-m", "mlir_weights", "inspect", "-"]
    assert b"tensor<2x3xbf16>" in subprocess.check_output(command, input=gguf_file.read_bytes())


def test_gguf_truncated_anywhere_is_rejected(gguf_file):
    data = gguf_file.read_bytes()
    for size in range(4, len(data) - 32):
        gguf_file.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"model\.gguf.*truncated"):
            mw.open_checkpoint(gguf_file)


def test_gguf_with_custom_alignment_and_nested_arrays(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_custom_alignment(256)
    writer.add_array("nested", [[1, 2], [3]])
    for name in "ab":
        writer.add_tensor(name, np.int16([[1, 2, 3]]))
    finish_gguf(writer)
    opened = mw.open_checkpoint(tmp_path)
    assert opened["b"].data_ptr - opened["a"].data_ptr == 256
    assert_same(opened["b"], np.int16([[1, 2, 3]]))


def test_big_endian_gguf_is_rejected(tmp_path):
    finish_gguf(gguf.GGUFWriter(tmp_path / "m.gguf", "llama", endianess=gguf.GGUFEndian.BIG))
    with pytest.raises(ValueError, match="big-endian"):
        mw.open_checkpoint(tmp_path)


@pytest.fixture
def gguf_shards(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=2)
    for index in range(4):
        writer.add_tensor(f"w{index}", np.float32([index]))
    finish_gguf(writer)
    return [tmp_path / f"m-0000{number}-of-00002.gguf" for number in (1, 2)]


def test_any_gguf_shard_opens_all(gguf_shards):
    for path in (*gguf_shards, gguf_shards[0].parent):
        values = {name: t.numpy().item() for name, t in mw.open_checkpoint(path).items()}
        assert values == {"w0": 0, "w1": 1, "w2": 2, "w3": 3}


@pytest.mark.parametrize("missing", [0, 1])
def test_missing_gguf_shard_is_named(gguf_shards, missing):
    renamed = gguf_shards[missing].rename(gguf_shards[0].with_name("renamed"))
    for path in (gguf_shards[1 - missing], renamed.parent):
        with pytest.raises(FileNotFoundError, match=f"'{gguf_shards[missing].name}'.* missing"):
            mw.open_checkpoint(path)
    gguf_shards[missing].write_bytes(gguf_shards[1 - missing].read_bytes())
    with pytest.raises(ValueError, match=f"holds shard {2 - missing}, not {missing + 1}"):
        mw.open_checkpoint(renamed.parent)
    with pytest.raises(ValueError, match="one of 2 GGUF shards"):
        mw.open_checkpoint(renamed)


def test_onnx_int4(tmp_path):
    proto = TensorProto(name="w", data_type=TensorProto.INT4, dims=[3], raw_data=b"\xe1\x07")
    tensor = mw.open_checkpoint(save_onnx(tmp_path, proto))["w"]
    assert_same(tensor, np.array([1, -2, 7], TYPES["i4"]))


@pytest.mark.parametrize(
    "name", ["bf16", "f32", "i1", "i64", "f8E4M3FN", "ui4", "f4E2M1FN", "i2", "f6E2M3FN"]
)
@pytest.mark.parametrize("is_external", [False, True])
def test_onnx_raw_data(tmp_path, name, is_external):
    array = create_random_array(name, (3, 5))
    path = save_onnx(tmp_path, numpy_helper.from_array(array, "w"))
    onnx.save(onnx.load(path), path, save_as_external_data=is_external, size_threshold=0)
    assert_same(mw.open_checkpoint(path)["w"], array)


def test_onnx_typed_fields(tmp_path):
    bits = TensorProto(name="b", data_type=TensorProto.BFLOAT16, dims=[2], int32_data=[0x7F81, 1])
    floats = helper.make_tensor("f", TensorProto.FLOAT, [2], [1, 2])
    opened = mw.open_checkpoint(save_onnx(tmp_path, bits, floats))
    assert_same(opened["b"], np.uint16([0x7F81, 1]).view(TYPES["bf16"]))
    assert_same(opened["f"], np.float32([1, 2]))


@pytest.mark.parametrize(
    ("initializers", "cause"),
    [
        ([create_external_tensor("w", location="gone")], "'gone', which is missing, for 'w'"),
        ([create_external_tensor("w", location="../data")], "not a file in the model's directory"),
        ([create_external_tensor("w", location="data", offset=6)], "truncated"),
        ([create_external_tensor("w", location="data", offset=-2)], "offset -2"),
        ([create_external_tensor("w", location="data", length=2)], "has 2 bytes"),
        (
            [
                create_external_tensor("a", location="data"),
                create_external_tensor("b", location="data", offset=2),
            ],
            "overlap",
        ),
        ([create_external_tensor("w", location="data")] * 2, "duplicate name"),
    ],
)
def test_invalid_external_data_is_rejected(tmp_path, initializers, cause):
    (tmp_path / "data").write_bytes(bytes(8))
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        mw.open_checkpoint(save_onnx(tmp_path, *initializers))


def test_truncated_onnx_is_rejected(tmp_path):
    path = save_onnx(tmp_path, numpy_helper.from_array(np.ones(100), "w"))
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match=r"model\.onnx is truncated"):
        mw.open_checkpoint(path)


def test_onnx_without_suffix(tmp_path):
    path = save_onnx(tmp_path, numpy_helper.from_array(bf16([1]), "w"))
    assert_same(mw.open_checkpoint(path.rename(tmp_path / "0a1b2c"))["w"], bf16([1]))


def save_sparse_onnx(directory, indices):
    values = numpy_helper.from_array(bf16([7, 8]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])
    return save_onnx(directory, sparse=[sparse])


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_onnx_sparse_initializer(tmp_path, indices):
    opened = mw.open_checkpoint(save_sparse_onnx(tmp_path, indices))
    assert_same(opened["w"], bf16([[0, 7, 0], [0, 0, 8]]))


@pytest.mark.parametrize("indices", [[1, 6], [-1, 2], [1], [[0, 3], [1, 2]], [[0], [1]]])
def test_invalid_sparse_indices_are_rejected(tmp_path, indices):
    with pytest.raises(ValueError, match="cannot read 'w' in .*model.onnx"):
        mw.open_checkpoint(save_sparse_onnx(tmp_path, indices))


def create_branch(*nodes, **values):
    """A subgraph with these initializers, whose last node computes `output`."""
    initializers = [numpy_helper.from_array(np.float32([v]), k) for k, v in values.items()]
    output = helper.make_tensor_value_info("output", TensorProto.FLOAT, [1])
    return helper.make_graph(nodes, "branch", [], [output], initializers)


def create_if(then_branch, else_branch):
    branches = {"then_branch": then_branch, "else_branch": else_branch}
    return helper.make_node("If", ["condition"], ["output"], **branches)


def test_onnx_subgraph_initializers_get_distinct_names(tmp_path):
    add = helper.make_node("Add", ["w", "outer"], ["output"])
    inner = create_if(create_branch(add), create_branch(add, w=4))
    node = create_if(create_branch(inner, w=1), create_branch(add, w=2))
    path = save_onnx(tmp_path, numpy_helper.from_array(np.float32([10]), "outer"), nodes=[node])
    values = {name: tensor.numpy().item() for name, tensor in mw.open_checkpoint(path).items()}
    assert values == {"outer": 10, "w": 2, "w@2": 1, "w@3": 4}

    # `make_node` sorts attributes by name, so each else branch comes first.
    model = OnnxFile(str(path), mw.view(path.read_bytes())).model
    else_branch, then_branch = (attribute.g for attribute in model.graph.node[0].attribute)
    graphs = [else_branch, *(attribute.g for attribute in then_branch.node[0].attribute)]
    assert [graph.node[0].input[0] for graph in graphs] == ["w", "w@3", "w@2"]
