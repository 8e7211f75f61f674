"""JAX functions to StableHLO with named weights, and such modules back to XLA."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _native
from .._arrays.lazy import materialize
from .._arrays.replay import conform_tensor
from .._arrays.sources import flatten_pytree, get_sources
from .._extras import import_optional
from .._hosts import discovery
from .._hosts.editor import Handle
from .._ir.constants import create_constant, get_symbol_name
from .._ir.messages import join_names, quote_name
from .._ir.records import OperationTemplate
from .._ir.rewriter import Rewriter, rewrite_module
from .._ir.types import TensorType
from .._types import Checkpoint, Context, Module
from ..modules import externalize_weights, transfer
from ..modules._arguments import (
    CallGraph,
    is_public,
    list_functions,
    mark_arguments,
    remove_arguments,
)
from ..modules._globals import record_ties
from ..modules._save import list_weights_without_data
from ..transforms import legalize_weights
from ._frontend import WeightSupplier, choose_context, legalize_for_host

__all__ = ["compile_module", "import_function"]

_HOST = "jaxlib.mlir"
_CONSTANT = OperationTemplate("stablehlo.constant", "value")


def _get_array(jax: Any, leaf: Any) -> Any:
    """The data of a leaf, in the dtype that JAX traced it with."""
    dtype = jax.typeof(leaf).dtype
    return leaf if getattr(leaf, "dtype", None) == dtype else np.asarray(leaf).astype(dtype)


def _collect_arrays(
    jax: Any, leaves: dict[str, Any], weights: Checkpoint | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the data of each leaf by its checkpoint's name, and the stages of supplied leaves."""
    abstract = [name for name, leaf in leaves.items() if isinstance(leaf, jax.ShapeDtypeStruct)]
    if weights is None:
        if abstract:
            raise ValueError(
                f"{quote_name(abstract[0])} is a ShapeDtypeStruct with no data. Pass weights=."
            )
        return {name: _get_array(jax, leaf) for name, leaf in leaves.items()}, {}
    supplier, required = WeightSupplier(weights), [[name] for name in abstract]
    supplier.choose_rename([[name] for name in leaves], required)
    supplier.require_names(required)
    arrays, stages = {}, {}
    for name, leaf in leaves.items():
        [key] = supplier.rename_group([name])
        if isinstance(leaf, jax.ShapeDtypeStruct):
            element = _native.get_element_type(jax.dtypes.canonicalize_dtype(leaf.dtype))[0]
            source, stages[key] = supplier.get_source([key], TensorType(leaf.shape, element))
            arrays[key] = conform_tensor(source, leaf.shape, element, key)
        else:
            arrays[key] = _get_array(jax, leaf)
    return arrays, stages


def _remove_shardings(rewriter: Rewriter) -> None:
    editor = rewriter.editor
    for op in editor.list_operations(rewriter.root):
        if (name := editor.get_name(op)) == "sdy.sharding_constraint":
            rewriter.replace_value(editor.get_results(op)[0], editor.get_operands(op)[0])
        if name in ("sdy.sharding_constraint", "sdy.mesh"):
            rewriter.erase_operation(op)


def _parse_lowered(text: str, context: Any) -> Any:
    """Parse JAX's output. Sharding hints are dropped if the host lacks their dialect."""
    is_direct = "sdy." not in text or discovery.has_operation(context, "sdy.mesh")
    parsing_context = context if is_direct else discovery.create_context(_HOST)
    module = _native.get_bindings(parsing_context).Module.parse(text, parsing_context)
    del module.operation.attributes["sym_name"]
    if is_direct:
        return module
    rewrite_module(module, _remove_shardings, verify=False)
    return transfer(module, context)


def import_function(
    function: Callable[..., Any],
    parameters: Any,
    *example_args: Any,
    weights: Checkpoint | None = None,
    context: Context | None = None,
) -> Any:
    """Lower `function(parameters, *example_args)` to StableHLO, with the parameters as resources.

    Args:
        function: A function that JAX can trace.
        parameters: A pytree. Each leaf becomes a resource on its memory, named by its dotted path.
        example_args: Arrays, `ShapeDtypeStruct`s or pytrees of them. Their leaves become the
            arguments of `main`.
        weights: The checkpoint that supplies each leaf that is a `ShapeDtypeStruct`.
        context: The context. The default is the current one, else a new one of jaxlib.

    Returns:
        The host's `Module`.

    Raises:
        ValueError: A leaf has no data, or the context lacks StableHLO.
    """
    jax = import_optional("jax", "jax")
    context = choose_context(context, (_HOST,))
    if not discovery.has_operation(context, _CONSTANT.name):
        raise ValueError("the context lacks StableHLO. Pass a context of IREE or of jaxlib.")
    arrays, stages = _collect_arrays(jax, flatten_pytree(parameters), weights)
    leaves, tree = jax.tree.flatten((parameters, *example_args))

    def call_function(*flat_args: Any) -> Any:
        return jax.tree.leaves(function(*jax.tree.unflatten(tree, flat_args)))

    # Unlike `lower`, `export` keeps closed-over arrays in the program.
    exported = jax.export.export(jax.jit(call_function, keep_unused=True))(*leaves)
    module = _parse_lowered(exported.mlir_module(), context)
    values = _native.create_resources(arrays.items(), None, None, context, "raise")

    def bind_parameters(rewriter: Rewriter) -> None:
        graph = CallGraph(rewriter)
        [main] = [each for each in graph.functions if is_public(rewriter, each)]
        mark_arguments(rewriter, main, list(arrays))

        def create_value(name: str, type_: Handle, anchor: Handle) -> Handle:
            return create_constant(
                rewriter, _CONSTANT, rewriter.editor.unwrap(values[name]), type_, anchor
            )

        remove_arguments(rewriter, graph, create_value)

    def record_weights(rewriter: Rewriter) -> None:
        record_ties(rewriter, values)
        for name in rewriter.names:
            if stages.get(name):
                rewriter.records[name] = rewriter.get_record(name)._replace(stages=stages[name])
        legalize_for_host(rewriter)

    rewrite_module(module, bind_parameters, verify=False)
    rewrite_module(module, record_weights, verify=False)
    module.operation.verify()
    return module


def _list_argument_types(index: Rewriter) -> list[TensorType | None]:
    editor = index.editor
    for function in list_functions(index):
        if get_symbol_name(index, function) == "main":
            types = (index.descriptions[editor.get_type(a)] for a in editor.get_arguments(function))
            return [type_ and TensorType(type_.shape, type_.element) for type_ in types]
    raise ValueError("the module has no function named main. Rename its entry point.")


def compile_module(module: Module) -> Callable[..., Any]:
    """Compile a StableHLO module with XLA. Its weights go in as arguments.

    Args:
        module: A module of any host, with a `main` function. It is not changed.

    Returns:
        A function of the arguments of `main`, which may be in pytrees. It returns one `jax.Array`,
        or a tuple of them. On the CPU it views each weight that is 64-byte aligned.

    Raises:
        ValueError: A weight has no data, or the module has dialects that jaxlib lacks.
    """
    jax = import_optional("jax", "jax")
    program = transfer(module, discovery.create_context(_HOST))
    if declared := list_weights_without_data(Rewriter(program)):
        raise ValueError(
            f"the module has no data for {join_names(declared)}. "
            "Supply it with attach() or internalize_weights()."
        )
    expected_types = _list_argument_types(Rewriter(program))
    sources = get_sources(externalize_weights(program, to="arguments"))
    legalize_weights(program, "xla")
    device = jax.devices()[0]

    def to_device(array: Any) -> Any:
        if isinstance(array, _native.Tensor):
            return jax.device_put(array.jax(), device, may_alias=True)
        return jax.device_put(array, device)

    leading = [to_device(materialize(source)) for source in sources.values()]
    executable = (
        import_optional("jax.extend.backend", "jax")
        .get_backend()
        .compile_and_load(str(program), [device])
    )

    def run_module(*args: Any) -> Any:
        inputs = list(map(to_device, jax.tree.leaves(args)))
        # XLA compares only the sizes in bytes.
        types = [TensorType(each.shape, _native.get_element_type(each.dtype)[0]) for each in inputs]
        if types != expected_types:
            expected, given = (", ".join(map(str, each)) for each in (expected_types, types))
            raise ValueError(f"main takes ({expected:.200}), but was given ({given:.200})")
        results = executable.execute([*leading, *inputs])
        return results[0] if len(results) == 1 else tuple(results)

    return run_module
