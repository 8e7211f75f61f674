"""Lists a module's weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .._arrays.lazy import TensorSource, materialize
from .._arrays.replay import conform_tensor
from .._arrays.tensor_map import TensorMap
from .._gc import pause_gc
from .._ir.index import WeightIndex
from .._ir.records import (
    WeightInfo,
    create_weight_info,
    get_logical_type,
    get_source_name,
    list_members,
)
from .._native import Tensor
from .._types import Module


def get_logical_source(index: WeightIndex, weight: int) -> TensorSource:
    """The data of a weight, in the type that it had before it was legalized."""
    source, name = index.get_source(weight), index.names[weight]
    if (record := index.records.get(name)) and (types := index.get_types(weight)):
        logical = get_logical_type(record, types[0])
        return conform_tensor(source, source.shape, logical.element, name)
    return source


class _WeightSources(Mapping[str, TensorSource]):
    """Views each weight on access, so that listing the names reads no blob."""

    def __init__(self, index: WeightIndex) -> None:
        self._index = index
        self._weights = {name: weight for weight, name in enumerate(index.names)}

    def __getitem__(self, name: str) -> TensorSource:
        return materialize(get_logical_source(self._index, self._weights[name]))

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)


@pause_gc()
def weights(module: Module) -> Mapping[str, Tensor]:
    """List the resources of a module.

    Args:
        module: A module or any operation.

    Returns:
        A read-only view of each weight, by name. Tied and merged names work as keys too, but
        iteration gives each weight once. Reading a weight that has no data raises ValueError.

    Raises:
        TypeError: `module` is not a module or an operation.
    """
    index = WeightIndex(module)
    sources, aliases = _WeightSources(index), dict[str, str]()
    for name, record in index.records.items():
        if name in sources and (record.aliases or record.merged):
            for member_name, member in list_members(name, record):
                is_renamed = get_source_name(member_name, member) != member_name
                others = (member_name, *(() if is_renamed else member.aliases))
                aliases |= {other: name for other in others if other not in sources}
    return TensorMap(sources, aliases)


def collect_weight_info(index: WeightIndex) -> dict[str, WeightInfo]:
    editor = index.editor
    types: dict[str, Any] = {
        name: editor.format_type(index.get_type_handles(weight)[0])
        for weight, name in enumerate(index.names)
    }
    for name, parameters in index.parameters.items():
        types.setdefault(name, editor.format_type(parameters[0].type))
    resource_names = set(index.names)
    types |= {n: r.type for n, r in index.records.items() if r.storage in ("inline", "argument")}
    result = {}
    for name, type_ in types.items():
        record = index.get_record(name)
        if name not in resource_names and record.storage == "resource":
            record = record._replace(storage="parameter")
        result[name] = create_weight_info(name, record, type_)
    return result


@pause_gc()
def get_weight_info(module: Module) -> Mapping[str, WeightInfo]:
    """Describe where each weight of a module comes from, and what was done to it.

    Args:
        module: A module or any operation.

    Returns:
        The record of each resource, inlined weight, parameter and weight argument, by name.

    Raises:
        TypeError: `module` is not a module or an operation.
        ValueError: The module's metadata is corrupt, or is of a newer format.
    """
    return collect_weight_info(WeightIndex(module))
