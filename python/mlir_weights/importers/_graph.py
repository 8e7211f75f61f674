"""Rewrites the few nodes of an exported program that the FX importers cannot take.

`run_decompositions` traces the whole program again, which takes longer than all else before
compilation. Here only those nodes are traced.
"""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from .._extras import import_optional

torch = import_optional("torch", "torch")
_pytree = import_optional("torch.utils._pytree", "torch")
_make_fx = import_optional("torch.fx.experimental.proxy_tensor", "torch").make_fx
_signatures = import_optional("torch.export.graph_signature", "torch")
_decompositions = import_optional("torch._decomp", "torch").decomposition_table

_SUBCLASS_ACCESS = "export.access_subclass_inner_tensor.default"
# The torch dialect has these operations, but IREE has no lowering for all of their forms.
_UNLOWERED_OPERATIONS = {
    "aten.__and__.Tensor",
    "aten.__or__.Tensor",
    "torchao.dequantize_affine",
    "torchao.quantize_affine",
}


def create_program_proxy(program: Any, **changes: Any) -> Any:
    """An object with the members of `program` that the importers read."""
    names = ("graph", "graph_signature", "state_dict", "constants", "range_constraints")
    return SimpleNamespace(**{name: getattr(program, name) for name in names} | changes)


def copy_graph(graph: Any) -> Any:
    """Copy the nodes, which keep their names. A `GraphModule` would also generate code."""
    result = torch.fx.Graph(graph.owning_module)
    copies: dict[Any, Any] = {}
    result.output(result.graph_copy(graph, copies))
    for node, copied in copies.items():
        copied.name = node.name  # A name such as `input` got a suffix, as it shadows a builtin.
    return result


def _is_operator(node: Any) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)


def _is_in_place(node: Any) -> bool:
    return _is_operator(node) and node.target._schema.is_mutable


def _is_unaliased(node: Any) -> bool:
    """Whether the result of `node` shares its memory with no other value."""
    return (
        _is_operator(node)
        and not any(each.alias_info for each in node.target._schema.returns)
        and "dropout" not in str(node.target)
    )


class _GraphRewriter:
    def __init__(self, program: Any, is_supported: Callable[[str], bool]) -> None:
        self._program, self._is_supported = program, is_supported
        self._graph = program.graph
        self._state_dict, self._constants = dict(program.state_dict), dict(program.constants)
        self._signature = copy.copy(program.graph_signature)
        self._signature.input_specs = list(self._signature.input_specs)
        self._signature.output_specs = list(self._signature.output_specs)

    def _needs_decomposition(self, node: Any) -> bool:
        if not _is_operator(node) or _is_in_place(node):
            return False
        name = str(node.target).removesuffix(".default")
        return name in _UNLOWERED_OPERATIONS or not self._is_supported(f"torch.{name}")

    def _replace_node(self, old: Any, new: Any) -> None:
        old.replace_all_uses_with(new)
        self._graph.erase_node(old)
        specs = self._signature.output_specs
        for index, spec in enumerate(specs):
            if spec.arg.name == old.name:
                specs[index] = dataclasses.replace(
                    spec, arg=dataclasses.replace(spec.arg, name=new.name)
                )

    def _lift_inner_tensor(self, node: Any) -> None:
        """Make the inner tensor of a weight's subclass an input of its own."""
        outer, inner_name = node.args
        specs = self._signature.input_specs
        spec = next((each for each in specs if each.arg.name == outer.name and each.target), None)
        if spec is None:
            return
        values = self._state_dict if spec.target in self._state_dict else self._constants
        target = f"{spec.target}.{inner_name}"
        values[target] = getattr(values[spec.target], inner_name)
        with self._graph.inserting_before(outer):
            placeholder = self._graph.placeholder(f"{outer.name}_{inner_name}")
        placeholder.meta = dict(node.meta)
        specs.append(
            dataclasses.replace(
                spec, arg=_signatures.TensorArgument(placeholder.name), target=target
            )
        )
        self._replace_node(node, placeholder)

    def _make_functional(self, node: Any) -> None:
        """Replace an in-place operation whose operand nothing else can observe afterwards."""
        namespace, name, overload = str(node.target).split(".")
        packet = getattr(getattr(torch.ops, namespace), name.removesuffix("_"), None)
        functional = getattr(packet, overload, None) if name.endswith("_") else None
        source = node.args[0]
        if (
            functional is None
            or functional._schema.is_mutable
            or not self._is_unshared(source, node)
        ):
            return
        values = [each.meta.get("val") for each in node.all_input_nodes]
        if (
            len({each.dtype for each in values if isinstance(each, torch.Tensor)}) == 1
        ):  # No promotion.
            node.target = functional

    def _is_unshared(self, source: Any, user: Any) -> bool:
        if not _is_operator(source):
            return False
        if not all(each is user or (each < user and _is_unaliased(each)) for each in source.users):
            return False
        return _is_unaliased(source) or self._is_unshared(source.args[0], source)

    def _decompose_node(self, node: Any) -> None:
        inputs = node.all_input_nodes

        def call_operator(*values: Any) -> Any:
            lookup = dict(zip(inputs, values, strict=True))
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lookup.__getitem__)
            return node.target(*args, **kwargs)

        values = [each.meta["val"] for each in inputs]
        table = (
            {node.target: _decompositions[node.target]} if node.target in _decompositions else {}
        )
        mode = torch._guards.detect_fake_mode([*values, node.meta["val"]])
        with mode:
            traced = _make_fx(torch.func.functionalize(call_operator), decomposition_table=table)(
                *values
            ).graph
        if any(each.target is node.target or each.op == "get_attr" for each in traced.nodes):
            return
        copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
        with self._graph.inserting_before(node):
            result = self._graph.graph_copy(traced, copies)
        for each in copies.values():
            if each not in inputs and "stack_trace" in node.meta:
                each.meta["stack_trace"] = node.meta["stack_trace"]
        if isinstance(result, list | tuple):
            if any(user.target is not operator.getitem for user in node.users):
                raise NotImplementedError(f"a use of the tuple {node.name}")
            for user in list(node.users):
                self._replace_node(user, result[user.args[1]])
            self._graph.erase_node(node)
        else:
            self._replace_node(node, result)
        for each in copies.values():
            if each not in inputs and self._needs_decomposition(each):
                self._decompose_node(each)

    def rewrite_graph(self) -> Any:
        nodes = self._graph.nodes
        if not any(_is_in_place(node) or self._needs_decomposition(node) for node in nodes):
            return self._program
        self._graph = copy_graph(self._graph)
        for node in list(self._graph.nodes):
            if node._erased:
                continue
            if _is_in_place(node):
                self._make_functional(node)
            if _is_in_place(node):
                raise NotImplementedError(f"the in-place operation {node.target}")
            if str(node.target) == _SUBCLASS_ACCESS:
                self._lift_inner_tensor(node)
            elif self._needs_decomposition(node):
                self._decompose_node(node)
        return create_program_proxy(
            self._program,
            graph=self._graph,
            graph_signature=self._signature,
            state_dict=self._state_dict,
            constants=self._constants,
        )


def prepare_program(program: Any, is_supported: Callable[[str], bool]) -> Any:
    """Return `program`, or a proxy without its unsupported and in-place operations.

    Raises NotImplementedError where that takes a functionalization of the whole program.
    """
    return _GraphRewriter(program, is_supported).rewrite_graph()
