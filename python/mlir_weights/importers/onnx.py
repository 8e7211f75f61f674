"""ONNX models, through the ONNX importer of IREE or of torch-mlir."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .. import _attributes
from .._io.reading import get_bytes, map_file
from .._ir.records import CONSTANT_PREFIX
from .._ir.rewriter import rewrite_module
from .._native import Tensor
from .._types import Context, StrPath
from ..checkpoints._onnx import OnnxFile
from ._frontend import legalize_for_host, open_frontend

__all__ = ["import_model"]

# Shape inference reads tensors that hold shapes, and copies whatever else the model holds.
_MAX_INLINE_BYTES, _MAX_LIST_BYTES = 1024, 1 << 20
_INDEX_KEY = "mlir_weights"
# torch-mlir's patterns are written for this opset and later ones.
_MIN_OPSET = 17


def _iterate_tensor_protos(initializers: Iterable[Any], nodes: Iterable[Any]) -> Iterator[Any]:
    yield from initializers
    for node in nodes:
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _iterate_tensor_protos(graph.initializer, graph.node)


def _extract_initializers(file: OnnxFile) -> list[Tensor]:
    """Leave each raw tensor in the model as its index in the result, with its data if small."""
    model, location = file.model, file.onnx.TensorProto
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    tensors: list[Tensor] = []
    for proto in _iterate_tensor_protos(model.graph.initializer, nodes):
        if not file.is_external(proto) and not proto.HasField("raw_data"):
            continue
        tensor = file.view_tensor(proto)
        is_list = tensor.ndim < 2 and tensor._element in ("i32", "i64")
        if tensor.nbytes > (_MAX_LIST_BYTES if is_list else _MAX_INLINE_BYTES):
            proto.ClearField("raw_data")
            proto.data_location = location.EXTERNAL
        elif file.is_external(proto):
            proto.raw_data = bytes(get_bytes(tensor))
            proto.data_location = location.DEFAULT
        del proto.external_data[:]
        proto.external_data.add(key=_INDEX_KEY, value=str(len(tensors)))
        tensors.append(tensor)
    return tensors


def _upgrade_opset(onnx: Any, model: Any) -> Any:
    """The converter drops local functions and lacks some adapters. Such a model stays as it is."""
    versions = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
    if versions and versions[0] < _MIN_OPSET and not model.functions:
        with contextlib.suppress(RuntimeError, onnx.version_converter.ConvertError):
            return onnx.version_converter.convert_version(model, _MIN_OPSET)
    return model


class _BorrowingCache:
    """A `ContextCache` mixin that borrows tensors."""

    file: OnnxFile
    initializer_names: set[str]
    tensors: list[Tensor]
    tensor_proto_to_builtin_type: Callable[[Any], Any]

    def tensor_proto_to_attr(self, proto: Any) -> Any:
        type_ = self.tensor_proto_to_builtin_type(proto)
        # Tensors with no index are in typed fields, or were created by ONNX itself.
        index = proto.external_data[0].value if proto.external_data else None
        tensor = self.file.view_tensor(proto) if index is None else self.tensors[int(index)]
        if proto.name and proto.name in self.initializer_names:
            return _attributes.resource(tensor, proto.name, type=type_)
        if index is None and not proto.HasField("raw_data"):
            return _attributes.dense(tensor, type=type_)
        return _attributes.resource(tensor, CONSTANT_PREFIX + (proto.name or "value"), type=type_)


def import_model(path: StrPath, *, context: Context | None = None) -> Any:
    """Import an ONNX file into the torch dialect. An opset below 17 is upgraded.

    Args:
        path: The file. Its weights stay mapped, and keep their initializers' names.
        context: The context. The default is the current one, else a new one of IREE or torch-mlir.

    Returns:
        The host's `Module`.

    Raises:
        OSError: The file or its external data is missing.
        ValueError: The file is corrupt, or the host has no ONNX importer.
    """
    path = os.fspath(path)
    file = OnnxFile(path, map_file(path))
    context, frontend = open_frontend(context, "onnx_importer")
    names = set(file.read_initializers())
    tensors = _extract_initializers(file)
    model = file.onnx.shape_inference.infer_shapes(
        _upgrade_opset(file.onnx, file.model), data_prop=True
    )

    cache = type("Cache", (_BorrowingCache, frontend.ContextCache), {})(context)
    cache.file, cache.initializer_names, cache.tensors = file, names, tensors
    info = frontend.ModelInfo(model)
    module = info.create_module(context=context)
    frontend.NodeImporter.define_function(
        info.main_graph, module.operation, context_cache=cache
    ).import_all()
    rewrite_module(module, legalize_for_host, verify=False)
    module.operation.verify()
    return module
