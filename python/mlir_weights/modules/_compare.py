"""Compares the weights of two modules or checkpoints."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._arrays.sources import get_sources
from .._arrays.statistics import Difference, compute_difference
from .._gc import pause_gc
from .._hosts.discovery import create_default_context
from .._io.reading import map_file
from .._types import Checkpoint, Module, Rename
from ..checkpoints._open import open_tensors, read_tensors
from ._listing import ListedTensor, list_checkpoint_tensors, list_module_tensors
from ._load import ModuleFile, is_module_file
from ._renaming import infer_rename, to_rename_function


class WeightDiff(NamedTuple):
    """How two sets of weights differ. Names are those of the first set, where it has one.

    Attributes:
        only_in_first: The names that the second lacks.
        only_in_second: The names that the first lacks.
        changed_types: The two types of each weight whose shape or element type differs.
        differences: The largest errors of each pair of one shape, equal pairs included.
        missing_data: The weights that have data on one side only.
    """

    only_in_first: list[str]
    only_in_second: list[str]
    changed_types: dict[str, tuple[str, str]]
    differences: dict[str, Difference]
    missing_data: list[str]


def _list_tensors(weights: Any) -> dict[str, ListedTensor]:
    if isinstance(weights, str | os.PathLike):
        path = os.fspath(weights)
        if os.path.isdir(path):
            weights = open_tensors(path)
        elif is_module_file(path, data := map_file(path)):
            weights = ModuleFile(path, data).parse(create_default_context())
        else:
            weights = read_tensors(path, data)
    if hasattr(weights, "operation"):
        return list_module_tensors(weights)
    return list_checkpoint_tensors(get_sources(weights))


def _index_by_any_name(tensors: Mapping[str, ListedTensor]) -> dict[str, str]:
    """Tied and merged names count, unless the weight's data was moved under a new name."""
    others = {
        other: name
        for name, each in tensors.items()
        if each.info.source_name == name
        for other in (*each.info.aliases, *each.info.merged_names)
    }
    return others | {name: name for name in tensors}


def compare_listings(
    first: Mapping[str, ListedTensor], second: Mapping[str, ListedTensor], rename: Rename | None
) -> WeightDiff:
    first_names, second_names = _index_by_any_name(first), _index_by_any_name(second)
    if rename is None:
        groups: dict[str, list[str]] = {}
        for other, name in first_names.items():
            if first[name].info.origin == "checkpoint":
                groups.setdefault(name, []).append(other)
        function = infer_rename(
            set(first_names), list(groups.values()), second_names, allows_subset=True
        )
    else:
        function = to_rename_function(rename)
    pairs: dict[tuple[str, str], str] = {}
    for label in dict.fromkeys([*first, *first_names]):
        if (
            other_name := second_names.get((function(label) if function else label) or "")
        ) is not None:
            pairs.setdefault((first_names[label], other_name), label)

    paired_first, paired_second = ({pair[side] for pair in pairs} for side in (0, 1))
    diff = WeightDiff(
        [name for name in first if name not in paired_first],
        [name for name in second if name not in paired_second],
        {},
        {},
        [],
    )
    for (name, other_name), label in pairs.items():
        left, right = first[name], second[other_name]
        if left.type and right.type:
            if (left.type.shape, left.type.element) != (right.type.shape, right.type.element):
                diff.changed_types[label] = str(left.type), str(right.type)
        if left.source is not None and right.source is not None:
            if left.source.shape == right.source.shape:
                diff.differences[label] = compute_difference(left.source, right.source)
        elif left.source is not None or right.source is not None:
            diff.missing_data.append(label)
    return diff


@pause_gc()
def compare_weights(
    first: Module | Checkpoint, second: Module | Checkpoint, *, rename: Rename | None = None
) -> WeightDiff:
    """Compare two sets of weights by name, in one pass over each and in bounded memory.

    Args:
        first: A module, the path of a module or a checkpoint, or arrays by name.
        second: The same.
        rename: Maps a name of `first` to that of `second`, as for `attach`.

    Returns:
        The missing names, the changed types, and the largest errors.

    Raises:
        OSError: A file cannot be read.
        TypeError: An argument is none of these.
        ValueError: A file is corrupt.
    """
    return compare_listings(_list_tensors(first), _list_tensors(second), rename)
