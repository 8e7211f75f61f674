"""Maps the names of weights to those of a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from .._ir.messages import join_items, quote_name
from .._types import Rename

type RenameFunction = Callable[[str], str | None]
# What to remove from the start of a weight's name, and what to add there.
type _PrefixChange = tuple[str, str]


def to_rename_function(rename: Rename) -> RenameFunction:
    if isinstance(rename, Mapping):
        return lambda name: rename.get(name, name)
    if not callable(rename):
        raise TypeError(f"rename= must be a mapping or a function, got {type(rename).__name__}")
    return rename


def _change_prefix(change: _PrefixChange, name: str) -> str | None:
    removed, added = change
    return added + name[len(removed) :] if name.startswith(removed) else None


def _find_prefixes(short_name: str, long_names: Collection[str]) -> Iterator[str]:
    suffix = f".{short_name}"
    return (name[: -len(short_name)] for name in long_names if name.endswith(suffix))


def _split_prefixes(name: str) -> Iterator[tuple[str, str]]:
    return ((name[: i + 1], name[i + 1 :]) for i, char in enumerate(name) if char == ".")


def _match_every_weight(
    required: Sequence[Sequence[str]], tensor_names: Collection[str]
) -> list[_PrefixChange]:
    changes = []
    for name in required[0] if required else ():
        changes += [(prefix, "") for prefix, rest in _split_prefixes(name) if rest in tensor_names]
        changes += [("", prefix) for prefix in _find_prefixes(name, tensor_names)]
    return [
        change
        for change in dict.fromkeys(changes)
        if all(any(_change_prefix(change, n) in tensor_names for n in names) for names in required)
    ]


def _match_every_tensor(names: set[str], tensor_names: Collection[str]) -> list[_PrefixChange]:
    first = next(iter(tensor_names))
    changes = [("", prefix) for prefix, rest in _split_prefixes(first) if rest in names]
    changes += [(prefix, "") for prefix in sorted(_find_prefixes(first, names))]
    return [
        change
        for change in changes
        if all(_change_prefix(change[::-1], name) in names for name in tensor_names)
    ]


def infer_rename(
    names: set[str],
    required: Sequence[Sequence[str]],
    tensor_names: Collection[str],
    *,
    allows_subset: bool,
) -> RenameFunction | None:
    """Find the one prefix whose addition or removal makes the names match.

    It must match one name of each of `required`, or with `allows_subset`, every tensor.
    """
    tensor_names = {name: None for name in tensor_names if isinstance(name, str)}
    if not tensor_names or not names.isdisjoint(tensor_names):
        return None
    changes = _match_every_tensor(names, tensor_names) if allows_subset else []
    changes = changes or _match_every_weight(required, tensor_names)
    if len(changes) > 1:
        prefixes = join_items([quote_name(old or new) for old, new in changes], ", ", 250)
        raise ValueError(
            f"the names match under {len(changes)} different prefixes ({prefixes}). "
            "Pass rename= to choose one."
        )
    return (lambda name: _change_prefix(changes[0], name)) if changes else None
