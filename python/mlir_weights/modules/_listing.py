"""Every tensor of a module or a checkpoint, in one form, for inspection and comparison."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from .._arrays.lazy import TensorSource
from .._ir.constants import find_constants, get_symbol_name
from .._ir.records import (
    DEFAULT_RECORD,
    Record,
    WeightInfo,
    compute_digest,
    create_weight_info,
    get_logical_type,
)
from .._ir.rewriter import Rewriter
from .._ir.types import TensorType
from ._weights import collect_weight_info, get_logical_source

# A smaller `dense<>` is listed only if it is a recorded weight.
_MIN_DENSE_BYTES = 1024


class ListedTensor(NamedTuple):
    info: WeightInfo
    # None if no array can hold it, or if a format 1 module did not record it.
    type: TensorType | None
    # None if the data is elsewhere, or cannot be read as `type`.
    source: TensorSource | None
    # The bytes of data that the module or checkpoint has.
    size: int | None


def list_checkpoint_tensors(sources: dict[str, TensorSource]) -> dict[str, ListedTensor]:
    result = {}
    for name, source in sources.items():
        type_ = TensorType(source.shape, source._element)
        result[name] = ListedTensor(
            create_weight_info(name, DEFAULT_RECORD, type_), type_, source, source.nbytes
        )
    return result


def _list_dense_constants(index: Rewriter, result: dict[str, ListedTensor]) -> None:
    """Add each large `dense<>`, under its record's name or else the one `outline` would give it."""
    recorded = {(r.type, r.digest): n for n, r in index.records.items() if r.storage == "inline"}
    recorded_types = {type_ for type_, _ in recorded}
    names = (name for i in itertools.count() if (name := f"constant{i}") not in index.used_names)
    seen = set()
    for constant in find_constants(index, resources=False, dense=True, mutable=True):
        type_, symbol = constant.type, get_symbol_name(index, constant.op)
        if (constant.attribute, symbol) in seen:
            continue
        seen.add((constant.attribute, symbol))
        tensor = index.resources.view_dense(constant.attribute)
        if type_ in recorded_types and (known := recorded.get((type_, compute_digest(tensor)))):
            result[known] = result[known]._replace(source=tensor, size=tensor.nbytes)
        elif type_.nbytes >= _MIN_DENSE_BYTES:
            name = symbol + index.reserve_suffix([symbol], "") if symbol else next(names)
            info = create_weight_info(name, Record("constant", storage="inline"), type_)
            result[name] = ListedTensor(info, type_, tensor, tensor.nbytes)


def list_module_tensors(module: Any) -> dict[str, ListedTensor]:
    index = Rewriter(module)
    infos, result = collect_weight_info(index), {}
    for weight, name in enumerate(index.names):
        type_ = next(iter(index.get_types(weight)), None)
        source = None if index.find_source(weight) is None else get_logical_source(index, weight)
        type_ = type_ and get_logical_type(index.get_record(name), type_)
        result[name] = ListedTensor(infos[name], type_, source, index.resources.get_size(weight))
    for name, info in infos.items():
        if name not in result:
            parameters = index.parameters.get(name)
            type_ = index.get_record(name).type or (
                index.descriptions[parameters[0].type] if parameters else None
            )
            result[name] = ListedTensor(
                info, type_ and get_logical_type(index.get_record(name), type_), None, None
            )
    _list_dense_constants(index, result)
    return result
