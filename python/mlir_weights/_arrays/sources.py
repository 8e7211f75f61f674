"""Turns the containers and arrays that users pass into named tensor sources."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .. import _native
from .adapters import is_on_host
from .donation import DonatedList, Donation
from .lazy import DeferredTensor, LazyTensor, TensorSource
from .tensor_map import TensorMap

_SEQUENCES = (list, tuple, DonatedList)
_CONTAINERS = (Mapping, *_SEQUENCES)
_MAX_DEPTH = 100


def _is_container(value: object) -> bool:
    """A list of Python numbers is not one: it gets the error for a non-array."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], int | float):
        return False
    return isinstance(value, _CONTAINERS) or _is_pytree_node(value) or _is_wrapper_tensor(value)


def _is_wrapper_tensor(value: Any) -> bool:
    """A torch subclass such as torchao's, which holds its data in inner tensors."""
    return (
        hasattr(type(value), "__tensor_flatten__")
        and not hasattr(value, "to_local")
        and not value.is_nested
    )


def _is_pytree_node(value: object) -> bool:
    """Whether `value` is of a class that is registered with JAX, such as a Flax variable."""
    jax = sys.modules.get("jax")
    return jax is not None and value is not None and not jax.tree_util.all_leaves([value])


def flatten_pytree(tree: object) -> dict[str, Any]:
    """The leaves of a JAX pytree by dotted path. The `value` of a Flax variable adds no part."""
    utilities = sys.modules["jax"].tree_util
    value_key = utilities.GetAttrKey("value")
    items = (
        (
            utilities.keystr(
                path[:-1] if path[-1:] == (value_key,) else path, simple=True, separator="."
            ),
            leaf,
        )
        for path, leaf in utilities.tree_leaves_with_path(tree)
    )
    return dict(_reject_duplicates(items))


def _iterate_items(tree: Any, prefix: str, depth: int) -> Iterator[tuple[Any, Any]]:
    if depth > _MAX_DEPTH:
        raise ValueError(f"{prefix[:80]!r} is nested over {_MAX_DEPTH} deep, or contains itself")
    if _is_wrapper_tensor(tree):
        items: Any = [(name, getattr(tree, name)) for name in tree.__tensor_flatten__()[0]]
    elif isinstance(tree, Mapping) or not (isinstance(tree, _SEQUENCES) or _is_pytree_node(tree)):
        items = tree.items()
    elif not isinstance(tree, _SEQUENCES):
        items = flatten_pytree(tree).items()
    else:
        items = zip(getattr(tree, "_fields", map(str, range(len(tree)))), tree, strict=True)
    for key, value in items:
        if isinstance(value, Donation) and _is_container(value.peek()):
            value = value.split()
        if _is_container(value):
            yield from _iterate_items(value, f"{prefix}{key}.", depth + 1)
        else:
            yield f"{prefix}{key}".removesuffix("." * (key == "")) if prefix else key, value


def _reject_duplicates(items: Iterator[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
    seen = set()
    for name, value in items:
        if name in seen:
            raise ValueError(f"two arrays have the dotted name {name!r}. Rename one.")
        seen.add(name)
        yield name, value


def flatten_arrays(tree: object) -> Mapping[str, Any] | Iterator[tuple[str, Any]]:
    """`tree` itself if it is flat, else its leaves under dotted names, each read once."""
    if isinstance(tree, TensorMap):
        return tree.sources
    if isinstance(tree, dict):
        samples = dict(zip(map(type, tree.values()), tree.values(), strict=True)).values()
        if not any(
            isinstance(each, (*_CONTAINERS, Donation)) or _is_container(each) for each in samples
        ):
            return tree
    if (
        not hasattr(tree, "items")
        and not isinstance(tree, _SEQUENCES)
        and not _is_pytree_node(tree)
    ):
        raise TypeError(f"expected a mapping from names to arrays, got {type(tree).__name__}")
    return _reject_duplicates(_iterate_items(tree, "", 0))


def iterate_arrays(tree: object) -> Iterable[tuple[str, Any]]:
    flat = flatten_arrays(tree)
    return flat.items() if isinstance(flat, Mapping) else flat


def get_source(array: Any, name: str) -> TensorSource:
    """View `array`, or defer its download if it is on a device. Nothing is pinned or consumed."""
    if isinstance(array, LazyTensor):
        return array
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor) and array.is_cuda:
        from .torch import defer_download

        return defer_download(array, name)
    if not is_on_host(array):
        download = functools.partial(_native.borrow, array, name)
        return DeferredTensor(
            tuple(array.shape), _native.get_element_type(array.dtype)[0], download
        )
    return _native.borrow(array, name)


def get_sources(tree: object) -> dict[str, TensorSource]:
    """`get_source` of each leaf of a mapping or sequence, by dotted name."""
    return {name: get_source(array, name) for name, array in iterate_arrays(tree)}
