"""Builders of checkpoint files, and the markers of tests that cannot run everywhere."""

import os
import sys

import gguf
import pytest
from onnx import TensorProto, helper

HAS_LINUX_FEATURES = sys.platform == "linux" and os.environ.get("MLIR_WEIGHTS_POSIX_ONLY") != "1"
linux_only = pytest.mark.skipif(not HAS_LINUX_FEATURES, reason="the POSIX fallback lacks this")
needs_onnxruntime = pytest.mark.skipif(
    sys.version_info >= (3, 15), reason="onnxruntime has no build for Python 3.15"
)


def finish_gguf(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def save_onnx(directory, *initializers, nodes=(), sparse=None):
    path = directory / "model.onnx"
    graph = helper.make_graph(nodes, "g", [], [], initializers, sparse_initializer=sparse)
    path.write_bytes(helper.make_model(graph).SerializeToString())
    return path


def create_external_tensor(name, **fields):
    """An ONNX tensor of two bf16 elements."""
    proto = TensorProto(name=name, data_type=TensorProto.BFLOAT16, dims=[2], data_location=1)
    for key, value in fields.items():
        proto.external_data.add(key=key, value=str(value))
    return proto
