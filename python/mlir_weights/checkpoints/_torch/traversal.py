"""Finds every tensor in an unpickled object, and gives it a dotted name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ..._arrays.lazy import TensorSource
from .._limits import MAX_ENTRIES, MAX_HEADER_BYTES
from .tensors import REBUILD_PREFIX, Storage, is_tensor, rebuild_tensor
from .unpickling import Global, Instance

type _Node = Instance | Storage | tuple[Any, ...]
# A child, with the component that it adds to its parent's name, if any.
type _Edge = tuple[str | None, _Node]

_MAX_DEPTH = 200
# The functions whose first argument is the tensor.
_WRAPPERS = {
    f"{REBUILD_PREFIX}{name}"
    for name in (
        "parameter",
        "parameter_with_state",
        "device_tensor_from_cpu_tensor",
        "device_tensor_from_numpy",
    )
}
_SUBCLASS_CONSTRUCTORS = {"torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2"}
# These attributes of a `torch.nn.Module` do not appear in the names of its `state_dict()`.
_MODULE_CONTAINERS = ("_parameters", "_buffers", "_modules")


def _format_key(key: Any, index: int) -> str:
    """A key that has no simple spelling is replaced by its index."""
    parts = key if type(key) is tuple and len(key) <= 8 else (key,)
    if type(key) is str:
        return key
    for part in parts:
        is_small_int = isinstance(part, int) and part.bit_length() <= 64
        is_short_text = isinstance(part, str | bytes) and len(part) <= 200
        if not (is_small_int or is_short_text or isinstance(part, float | None)):
            return str(index)
    return str(key)


def _get_state_items(state: Any) -> list[tuple[str | None, Any]]:
    """An object's state is its `__dict__`, that and its slots, or a custom value."""
    match state:
        case (None | Instance(constructor=None, elements=[]) as attributes, Instance() as slots):
            if slots.constructor is None and not slots.elements:
                return [(None, attributes), (None, slots)]
    return [(None, state)]


def _get_items(instance: Instance) -> Iterable[tuple[str | None, Any]]:
    name, arguments = instance.constructor_name, instance.arguments
    if name in _WRAPPERS and arguments:
        state = arguments[3] if name.endswith("with_state") and len(arguments) > 3 else None
        return [(None, arguments[0]), *_get_state_items(state)]
    if name in _SUBCLASS_CONSTRUCTORS:
        match arguments:
            case (Global() as function, Global() as subclass, tuple() as inner_arguments, state):
                if subclass.name.startswith("torch.distributed."):
                    raise ValueError(
                        f"it holds one rank's part of a {subclass.name}. Save the full tensors."
                    )
                if function.name == f"{REBUILD_PREFIX}wrapper_subclass":
                    return _get_state_items(state)  # Its data is its inner tensors.
                return [(None, Instance(function, inner_arguments)), *_get_state_items(state)]
    if is_tensor(instance):
        return []
    pairs = instance.pairs
    match name, arguments:
        # Python 2 passes an OrderedDict its items, as a list of lists.
        case "collections.OrderedDict", (Instance(elements=items),):
            items = [item.elements if isinstance(item, Instance) else item for item in items]
            if all(isinstance(item, list | tuple) and len(item) == 2 for item in items):
                pairs, arguments = [*items, *pairs], ()
    keys = [_format_key(key, index) for index, (key, _) in enumerate(pairs)]
    is_module = "_parameters" in keys and "_modules" in keys
    return [
        *((str(index), item) for index, item in enumerate((*arguments, *instance.elements))),
        *(
            (None if is_module and key in _MODULE_CONTAINERS else key, value)
            for key, (_, value) in zip(keys, pairs, strict=True)
        ),
        *_get_state_items(instance.state),
    ]


def _is_leaf(node: _Node) -> bool:
    return is_tensor(node) and not (
        isinstance(node, Instance) and node.constructor_name in _WRAPPERS
    )


def _build_graph(root: _Node) -> dict[int, list[_Edge]]:
    """The edges, by `id`, of each node that leads to a tensor.

    Configuration objects often refer to each other, so the paths through all nodes can be too
    many to enumerate.
    """
    edges: dict[int, list[_Edge]] = {}
    parents: defaultdict[int, list[int]] = defaultdict(list)
    relevant_ids, pending, item_count = [], [root], 0
    while pending:
        if id(node := pending.pop()) in edges:
            continue
        items: Iterable[tuple[str | None, Any]] = ()
        if isinstance(node, tuple):
            items = [(str(index), item) for index, item in enumerate(node)]
        elif isinstance(node, Instance):
            items = _get_items(node)
        items = list(items)
        # Any number of instances can share one long tuple of arguments.
        if (item_count := item_count + len(items)) > 10 * MAX_ENTRIES:
            raise ValueError(f"its containers have over {10 * MAX_ENTRIES} items, the limit")
        edges[id(node)] = [
            edge for edge in items if isinstance(edge[1], Instance | Storage | tuple)
        ]
        if _is_leaf(node) or _is_subclass(node):
            relevant_ids.append(id(node))
        for _, child in edges[id(node)]:
            parents[id(child)].append(id(node))
            pending.append(child)
    relevant = set(relevant_ids)
    while relevant_ids:
        new_ids = set(parents[relevant_ids.pop()]) - relevant
        relevant |= new_ids
        relevant_ids += new_ids
    return {key: [edge for edge in edges[key] if id(edge[1]) in relevant] for key in relevant}


def _is_subclass(node: _Node) -> bool:
    return isinstance(node, Instance) and node.constructor_name in _SUBCLASS_CONSTRUCTORS


def collect_tensors(root: Any, root_name: str) -> dict[str, TensorSource]:
    """The tensors in `root`, in order. `root_name` names a tensor that has no container."""
    graph = _build_graph(root := (root,))
    sources: dict[str, TensorSource] = {}
    rebuilt: dict[int, TensorSource] = {}
    pending: list[tuple[str, _Node, tuple[int, ...]]] = [("", root[0], ())] if graph else []
    visit_count, name_size = 1, 0
    while pending:
        prefix, node, ancestors = pending.pop()
        name, edges = prefix[1:] if prefix else root_name, graph[id(node)]
        if _is_leaf(node) and not isinstance(node, tuple):
            if name in sources:
                raise ValueError(f"it has a duplicate name: {name!r:.200}")
            try:
                if id(node) not in rebuilt:
                    rebuilt[id(node)] = rebuild_tensor(node)
            except (ValueError, TypeError) as error:
                raise ValueError(f"cannot rebuild {name!r:.100}: {error}") from None
            sources[name] = rebuilt[id(node)]
        elif _is_subclass(node) and not edges:
            raise ValueError(f"{name!r:.100} is a tensor subclass with no data")
        # A small pickle can refer to one container any number of times.
        visit_count += len(edges)
        name_size += sum(len(prefix) + len(key or "") for key, _ in edges)
        if visit_count > MAX_ENTRIES or name_size > MAX_HEADER_BYTES:
            raise ValueError(
                f"it has over {MAX_ENTRIES} tensors and containers, or over {MAX_HEADER_BYTES} "
                "bytes of names, the limits"
            )
        if len(ancestors := (*ancestors, id(node))) > _MAX_DEPTH:
            raise ValueError(f"{name!r:.100} is nested over {_MAX_DEPTH} deep, the limit")
        pending += [
            (prefix if key is None else f"{prefix}.{key}", child, ancestors)
            for key, child in reversed(edges)
            if id(child) not in ancestors  # There may be a cycle.
        ]
    return sources
