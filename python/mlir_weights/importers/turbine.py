"""`iree.turbine.aot.export`, for every dtype and with no copy of the weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from .._extras import import_optional
from .._ir.records import CONSTANT_PREFIX
from .._ir.rewriter import Rewriter, rewrite_module
from .._types import Checkpoint
from ._program import ProgramWeights, list_named_tensors

__all__ = ["export"]

_SCOPE = "mlir_weights"
_TRAIT = "_turbine_external_tensor_trait"
# An integer constant of up to this many elements stays in the function, where passes can read it.
_INLINE_ELEMENTS = 1024


def _trace_module(
    aot: Any, model: Any, example_args: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """Export an nn.Module as Turbine would, so that we can see its lifted constants."""
    args = options.pop("args", None)
    if args is not None and example_args:
        raise ValueError("pass the example inputs either by position or as args=, not both")
    program = import_optional("torch", "turbine").export.export(
        model,
        args=example_args if args is None else args,
        kwargs=options.pop("kwargs", None),
        dynamic_shapes=options.pop("dynamic_shapes", None),
        strict=options.pop("strict_export", True),
    )
    decompositions = aot.current_aot_decompositions()
    return program.run_decompositions(decompositions) if decompositions else program


def _list_contents(aot: Any, model: Any) -> tuple[list[Any], list[tuple[str, Any]]]:
    """The exported programs in `model`, and the tensors that it makes globals of itself."""
    if isinstance(model, aot.FxPrograms):
        return [getattr(each, "target", each) for each in model.programs.values()], []
    if isinstance(model, type) and issubclass(model, aot.CompiledModule):
        info = aot.CompiledModule.get_class_info(model)
        programs = [definition.exported_program for _, definition in info.exported_programs]
        own = [group for _, group in info.globals_defs if group._attrs.external is None]
        return programs, [item for group in own for item in group.items()]
    return [model] if hasattr(model, "graph_signature") else [], []


@contextlib.contextmanager
def _mark_external(
    aot: Any, torch: Any, tensors: list[tuple[str, Any]]
) -> Iterator[dict[str, Any]]:
    """Make Turbine export `tensors` as parameters, and yield each by its parameter's key."""
    types = import_optional("iree.turbine.support.conversions", "turbine").TORCH_DTYPE_TO_IREE_TYPE
    ir = import_optional("iree.compiler.ir", "turbine")
    # Turbine has no type for a global of these, although its importer has one for a literal.
    spellings = {
        torch.uint16: "i16",
        torch.uint32: "i32",
        torch.uint64: "i64",
        torch.float8_e8m0fnu: "f8E8M0FNU",
    }
    added = {
        dtype: partial(ir.Type.parse, text)
        for dtype, text in spellings.items()
        if dtype not in types
    }
    marked: dict[str, Any] = {}
    try:
        types |= added
        for name, tensor in tensors:
            if isinstance(tensor, torch.Tensor) and aot.ExternalTensorTrait.get(tensor) is None:
                while name in marked:
                    name += "_1"
                marked[name] = tensor
                aot.ExternalTensorTrait(external_scope=_SCOPE, external_name=name).set(tensor)
        yield marked
    finally:
        for dtype in added:
            types.pop(dtype, None)
        for tensor in marked.values():
            vars(tensor).pop(_TRAIT, None)


def export(model: Any, *args: Any, weights: Checkpoint | None = None, **kwargs: Any) -> Any:
    """Call `iree.turbine.aot.export`, with each weight a view of its tensor.

    Weights that the model already marks as external stay so.

    Args:
        model: Anything that `aot.export` takes.
        args: The example inputs.
        weights: The checkpoint that supplies each meta or fake weight, and names the resources.
        kwargs: The options of `aot.export`.

    Returns:
        Turbine's `ExportOutput`.

    Raises:
        ValueError: A weight has no data.
    """
    aot = import_optional("iree.turbine.aot", "turbine")
    torch = import_optional("torch", "turbine")
    if isinstance(model, torch.nn.Module):
        model, args = _trace_module(aot, model, args, kwargs), ()
    programs, tensors = _list_contents(aot, model)
    program_weights = ProgramWeights(None, weights)
    for program in programs:
        program_weights.register_program(program)
        # Turbine copies a boolean tensor before it looks for a mark.
        program_weights.record_inline(program, lambda _, tensor: tensor.dtype == torch.bool)
        tensors += [
            (name, tensor)
            for name, tensor in list_named_tensors(program)
            if tensor.numel() > _INLINE_ELEMENTS
            or tensor.is_floating_point()
            or not name.startswith(CONSTANT_PREFIX)
        ]
    with _mark_external(aot, torch, tensors) as marked:
        output = aot.export(model, *args, **kwargs)

    def fill_globals(rewriter: Rewriter) -> None:
        editor = rewriter.editor
        for key, parameters in rewriter.parameters.items():
            for op, name, type_ in parameters:
                if f'<"{_SCOPE}"::' in editor.format_attribute(editor.get_attribute(op, name)):
                    attribute = program_weights.get_attribute(
                        marked[key], editor.wrap_type(type_), key
                    )
                    rewriter.set_attribute(op, name, editor.unwrap(attribute))

    rewrite_module(output.mlir_module, fill_globals, verify=False)
    program_weights.write_records(output.mlir_module, is_complete=True)
    return output
