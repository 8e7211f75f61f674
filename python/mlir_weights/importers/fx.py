"""torch.export programs, through the FX importer of IREE or of torch-mlir."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import traceback
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .. import _native
from .._extras import import_optional
from .._hosts import discovery
from .._ir.index import WeightIndex
from .._ir.records import CONSTANT_PREFIX
from .._types import Checkpoint, Context
from ._frontend import TORCH_HOSTS, open_frontend
from ._program import ProgramWeights

if TYPE_CHECKING:
    from torch.export import ExportedProgram

__all__ = ["hooks", "import_program"]

_TO_TORCH = (
    "func.func(torch-match-quantized-custom-ops),torchdynamo-export-to-torch-backend-pipeline"
)
_PIPELINES = {
    "raw": None,
    "torch": _TO_TORCH,
    **{
        backend: f"{_TO_TORCH},torch-backend-to-{backend}-backend-pipeline"
        for backend in ("linalg-on-tensors", "tosa", "stablehlo")
    },
}


def _read_local(owner: Any, methods: tuple[str, ...], name: str) -> Any:
    """A variable of a running method of the importer.

    No hook receives the program on the frozen path, or the original of a boolean constant.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name in methods and frame.f_locals.get("self") is owner:
            return frame.f_locals.get(name)
    return None


def _create_hooks(frontend: Any, copy: bool | None, weights: ProgramWeights | None) -> Any:
    """Without `weights`, the hooks discover each program, and record its ties themselves."""
    torch = import_optional("torch", "torch")

    class Hooks(frontend.FxImporterHooks):  # type: ignore[misc]
        def __init__(self) -> None:
            self._module_op: Any = None

        def _get_weights(self, importer: Any, info: Any) -> ProgramWeights:
            if self._module_op is None or self._module_op != importer.module_op:
                self._module_op, self._weights = importer.module_op, weights or ProgramWeights(copy)
                self._result_types: dict[object, Any] = {}
            if weights is None:
                entry_points = ("import_program", "import_frozen_program")
                program = info.program if info else _read_local(importer, entry_points, "prog")
                if program is not None and self._weights.register_program(program):
                    self._weights.write_records(self._module_op, is_complete=False)
            return self._weights

        def resolve_literal(self, gni: Any, literal: Any, info: Any = None) -> Any:
            if not isinstance(literal, torch.Tensor):
                return None
            program_weights, source = self._get_weights(gni.fx_importer, info), literal
            if literal.dtype == torch.uint8:  # It may be the importer's copy of a boolean tensor.
                original = _read_local(gni, ("_import_literal",), "orig_value")
                source = literal if original is None else original
            type_ = frontend.create_mlir_tensor_type(literal)
            name = f"torch_tensor_{'_'.join(map(str, literal.shape))}_{source.dtype}"
            name = name if isinstance(source, torch.nn.Parameter) else CONSTANT_PREFIX + name
            if literal.numel() == 1 and not program_weights.is_from_checkpoint(source):
                # As in the stock importer, so that patterns match a splat.
                value = _native.create_dense(
                    _native.borrow(literal, name), type_, None, None, "raise"
                )
            else:
                value = program_weights.get_attribute(source, type_, name)
            if (kind := (literal.shape, literal.dtype)) not in self._result_types:
                self._result_types[kind] = gni._cc.tensor_to_vtensor_type(literal)  # This is slow.
            return frontend.Operation.create(
                "torch.vtensor.literal",
                results=[self._result_types[kind]],
                attributes={"value": value},
            ).result

    return Hooks()


def hooks(fx_importer_module: ModuleType, *, copy: bool | None = None) -> Any:
    """Create hooks that make your own `FxImporter` borrow the weights.

    Args:
        fx_importer_module: The host's `extras.fx_importer`.
        copy: As for `resource`.

    Returns:
        An `FxImporterHooks` of that module.

    Raises:
        TypeError: `fx_importer_module` is not such a module.
    """
    if not hasattr(fx_importer_module, "FxImporterHooks"):
        raise TypeError(
            f"expected a module such as torch_mlir.extras.fx_importer, got {fx_importer_module!r}"
        )
    return _create_hooks(fx_importer_module, copy, None)


def _parse_pipeline(kind: str, context: Any) -> Any:
    if (pipeline := _PIPELINES[kind]) is None:
        return None
    package = discovery.get_package(context)
    try:
        managers = importlib.import_module(f"{package}.passmanager")
        return managers.PassManager.parse(f"builtin.module({pipeline})", context)
    except ValueError:
        raise ValueError(
            f"{package} cannot lower to {kind}. Pass a context of torch_mlir, or use 'raw'."
        ) from None


def _get_decomposition_table(context: Any) -> Any:
    with contextlib.suppress(ModuleNotFoundError):
        name = f"{discovery.get_package(context)}.extras.fx_decomp_util"
        return importlib.import_module(name).get_decomposition_table()
    return {}


def import_program(
    exported_program: ExportedProgram,
    *,
    output_type: str = "raw",
    copy: bool | None = None,
    context: Context | None = None,
    weights: Checkpoint | None = None,
) -> Any:
    """Import a `torch.export` program, with each weight a view of its tensor.

    Args:
        exported_program: The program. Only the operations that need it are decomposed.
        output_type: "raw", or with torch-mlir "torch", "linalg-on-tensors", "tosa" or "stablehlo".
        copy: As for `resource`.
        context: The context. The default is the current one, else a new one of IREE or torch-mlir.
        weights: The checkpoint that supplies each meta or fake weight, and names the resources.

    Returns:
        The host's `Module`.

    Raises:
        TypeError: `exported_program` is not an `ExportedProgram`.
        ValueError: A weight has no data, or the host cannot lower to `output_type`.
    """
    if not isinstance(exported_program, import_optional("torch", "torch").export.ExportedProgram):
        raise TypeError(
            f"expected an ExportedProgram, got {type(exported_program).__name__}. "
            "Call torch.export.export(model, args) first."
        )
    from ._graph import copy_graph, create_program_proxy, prepare_program

    kind = str(getattr(output_type, "value", output_type)).lower().replace("_", "-")
    if kind not in _PIPELINES:
        raise ValueError(f"output_type= must be one of {list(_PIPELINES)}, got {output_type!r}")
    context, frontend = open_frontend(
        context, "fx_importer", TORCH_HOSTS if kind == "raw" else ("torch_mlir",)
    )
    manager = _parse_pipeline(kind, context)
    is_supported = functools.cache(functools.partial(discovery.has_operation, context))
    program_weights = ProgramWeights(copy, weights)
    program_weights.register_program(exported_program)

    def import_graph(program: Any) -> Any:
        program = prepare_program(program, is_supported)
        importer = frontend.FxImporter(
            context=context, hooks=_create_hooks(frontend, copy, program_weights)
        )
        if program.graph_signature.buffers_to_mutate:
            # This path returns the mutated buffers, and looks for every buffer in the state dict.
            graph = copy_graph(program.graph)
            state = {**program.constants, **program.state_dict}
            importer.import_frozen_program(
                create_program_proxy(program, graph=graph, state_dict=state)
            )
        else:
            importer.import_program(program)
        module = importer.module
        module.operation.verify()
        if manager is not None:
            before = set(WeightIndex(module).names)
            # torch-mlir's own helper would first print the module with all of its weights.
            manager.run(module.operation)
            inlined = before - set(WeightIndex(module).names)
            program_weights.record_inline(program, lambda name, _: name in inlined)
        program_weights.write_records(module, is_complete=True)
        return module

    with contextlib.suppress(_native.get_bindings(context).MLIRError, NotImplementedError):
        return import_graph(exported_program)
    decomposed = exported_program.run_decompositions(_get_decomposition_table(context))
    program_weights.register_program(decomposed)
    return import_graph(decomposed)
