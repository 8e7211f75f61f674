"""ONNX tensors, through the `onnx` package. External data is mapped."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from .. import _native
from .._arrays.lazy import DeferredTensor, TensorSource
from .._extras import import_optional
from .._io.reading import check_disjoint, get_bytes, map_file, resolve_sibling_path
from .._native import Tensor


def _iterate_subgraphs(nodes: Iterable[Any]) -> Iterator[Any]:
    for node in nodes:
        for attribute in node.attribute:
            yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _iterate_graphs(graphs: Iterable[Any]) -> Iterator[Any]:
    for graph in graphs:
        yield graph
        yield from _iterate_graphs(_iterate_subgraphs(graph.node))


def _get_initializers(graph: Any) -> list[Any]:
    """The `TensorProto` that holds the name of each dense or sparse initializer."""
    return [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]


def _rename_values(graph: Any, new_names: Mapping[str, str]) -> None:
    """Rename values in `graph`, and in the subgraphs that do not shadow them."""
    for value in (*_get_initializers(graph), *graph.input, *graph.output, *graph.value_info):
        value.name = new_names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [new_names.get(name, name) for name in node.input]
    for subgraph in _iterate_subgraphs(graph.node):
        shadowed = {value.name for value in (*_get_initializers(subgraph), *subgraph.input)}
        shadowed.update(name for node in subgraph.node for name in node.output)
        _rename_values(subgraph, {k: v for k, v in new_names.items() if k not in shadowed})


def _make_initializer_names_unique(graphs: list[Any]) -> None:
    """Rename a later graph's `w` to `w@2`, whatever its data, so that names are stable."""
    names_by_graph = [[proto.name for proto in _get_initializers(graph)] for graph in graphs]
    reserved = set(itertools.chain.from_iterable(names_by_graph))
    counters: dict[str, Iterator[int]] = {}
    for graph, names in zip(graphs, names_by_graph, strict=True):
        new_names = {}
        for name in dict.fromkeys(names):
            if name in counters:
                candidates = (f"{name}@{number}" for number in counters[name])
                new_names[name] = next(each for each in candidates if each not in reserved)
            else:
                counters[name] = itertools.count(2)
        if new_names:
            _rename_values(graph, new_names)


class OnnxFile:
    """A parsed model, in which the initializers of all graphs have distinct names."""

    def __init__(self, path: str, data: Tensor) -> None:
        self.onnx = import_optional("onnx", "onnx")
        self.path = path
        self.model = self.onnx.ModelProto()
        self._external_files: dict[str, Tensor] = {}
        self._ranges: dict[str, dict[tuple[int, int], str]] = {}
        try:
            self.model.ParseFromString(get_bytes(data))
        except import_optional("google.protobuf.message", "onnx").DecodeError as error:
            raise ValueError(f"{path} is truncated, or is not an ONNX model: {error}") from None
        if not self.model.HasField("graph"):
            raise ValueError(f"{path} is truncated, or is not an ONNX model: it has no graph")
        function_nodes = (node for function in self.model.functions for node in function.node)
        roots = [self.model.graph, *_iterate_subgraphs(function_nodes)]
        self._graphs = list(_iterate_graphs(roots))
        if len(self._graphs) > 1:
            _make_initializer_names_unique(self._graphs)

    def is_external(self, proto: Any) -> bool:
        return bool(proto.data_location == self.onnx.TensorProto.EXTERNAL)

    def read_initializers(self) -> dict[str, TensorSource]:
        """The non-string initializers of all graphs. External and sparse ones are validated."""
        sources: dict[str, TensorSource] = {}
        for graph in self._graphs:
            entries = [(proto, None) for proto in graph.initializer]
            entries += [(sparse.values, sparse) for sparse in graph.sparse_initializer]
            for proto, sparse in entries:
                if proto.name in sources:
                    raise ValueError(f"{self.path} has a duplicate name: {proto.name!r:.200}")
                if proto.data_type == self.onnx.TensorProto.STRING:
                    continue
                sources[proto.name] = (
                    self._defer_sparse(sparse) if sparse else self._defer_dense(proto)
                )
        # Tied initializers may have identical ranges.
        for location, ranges in self._ranges.items():
            check_disjoint(location, [(*bounds, name) for bounds, name in ranges.items()])
        return sources

    def view_tensor(self, proto: Any) -> Tensor:
        """View the data of a `TensorProto`."""
        with self._describe_errors(proto):
            if self.is_external(proto):
                return self._view_external_data(proto)
            if proto.HasField("raw_data"):
                data = _native.view(proto.raw_data)
                return self._view_raw_data(proto, data, 0, data.nbytes)
            array = self.onnx.numpy_helper.to_array(proto)
            array.flags.writeable = False
            return _native.view(array)

    @contextlib.contextmanager
    def _describe_errors(self, proto: Any) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise FileNotFoundError(error.errno, f"{error.strerror}, for {proto.name!r}") from None
        except (ValueError, TypeError) as error:
            raise ValueError(f"cannot read {proto.name!r} in {self.path}: {error}") from None

    def _get_element(self, proto: Any) -> str:
        try:
            dtype = self.onnx.helper.tensor_dtype_to_np_dtype(proto.data_type)
        except KeyError:
            raise ValueError(f"its data type {proto.data_type} is unknown to onnx") from None
        return _native.get_element_type(dtype)[0]

    def _defer_dense(self, proto: Any) -> TensorSource:
        if self.is_external(proto):
            return self.view_tensor(proto)
        with self._describe_errors(proto):
            load = functools.partial(self.view_tensor, proto)
            return DeferredTensor(_get_shape(proto), self._get_element(proto), load)

    def _defer_sparse(self, sparse: Any) -> TensorSource:
        values, indices = self.view_tensor(sparse.values), self.view_tensor(sparse.indices).numpy()
        with self._describe_errors(sparse.values):
            shape = _get_shape(sparse)
            # The indices are either coordinates or offsets in C order.
            if indices.ndim == 2:
                offsets = np.ravel_multi_index(tuple(indices.T), shape)
            else:
                offsets = np.ravel_multi_index((indices,), (math.prod(shape),))
            if np.shape(offsets) != values.shape:
                raise ValueError(f"it has {np.size(offsets)} sparse indices for {values!r}")

        def densify() -> Tensor:
            array = np.zeros(shape, values.dtype)
            array.reshape(-1)[offsets] = values.numpy()
            return _native.view(array)

        return DeferredTensor(shape, values._element, densify)

    def _view_external_data(self, proto: Any) -> Tensor:
        fields = {entry.key: entry.value for entry in proto.external_data}
        location = fields.get("location", "")
        if location not in self._external_files:
            self._external_files[location] = map_file(resolve_sibling_path(self.path, location))
        offset = int(fields.get("offset", 0))
        length = int(fields["length"]) if "length" in fields else None
        try:
            tensor = self._view_raw_data(proto, self._external_files[location], offset, length)
        except ValueError as error:
            raise ValueError(f"{location!r} is truncated or does not match: {error}") from None
        self._ranges.setdefault(location, {})[offset, offset + _get_raw_size(tensor)] = proto.name
        return tensor

    def _view_raw_data(self, proto: Any, data: Tensor, offset: int, length: int | None) -> Tensor:
        element = self._get_element(proto)
        tensor = _native.reinterpret(data, offset, element, list(proto.dims), element != "i1")
        if length not in (None, size := _get_raw_size(tensor)):
            raise ValueError(f"it has {length} bytes, and {tensor!r} needs {size}")
        return tensor


def _get_raw_size(tensor: Tensor) -> int:
    bits = _native.get_element_type(tensor._element)[2]
    return (tensor.size * bits + 7) // 8 if tensor._packed else tensor.nbytes


def _get_shape(proto: Any) -> tuple[int, ...]:
    shape = tuple(proto.dims)
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape {shape!s:.100} is negative")
    return shape


def read_onnx(path: str, data: Tensor) -> dict[str, TensorSource]:
    return OnnxFile(path, data).read_initializers()
