"""The copies of MLIR in this process, and the ones that can be loaded into it."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterable
from typing import Any

from .. import _native

_EXTENSION = "._mlir_libs._mlir"

# Only for calls that name no host, in order of preference. Any other host works once imported.
INSTALLABLE = {
    "iree.compiler": "iree",
    "torch_mlir": "torch-mlir",
    "mlir": "iree",
    "jaxlib.mlir": "jax",
    "litert_converter.mlir": "iree",
    "coreai._compiler": "iree",
}


def find_loaded_hosts() -> list[tuple[Any, str, str]]:
    """Each imported host's native `ir` module, its package, and its extension's file."""
    return [
        (module.ir, name.removesuffix(_EXTENSION), module.__file__ or "")
        for name, module in sys.modules.copy().items()
        if name.endswith(_EXTENSION) and hasattr(module, "ir")
    ]


def get_context_class(ir: Any) -> Any:
    return next(base for base in ir.Context.__mro__ if "_CAPIPtr" in vars(base))


def get_package(owner: Any) -> str:
    ir = _native.get_bindings(owner)
    return next(package for native, package, _ in find_loaded_hosts() if native is ir)


def create_carrier(ir: Any, context: Any, attribute: Any) -> Any:
    return ir.Operation.create(
        "builtin.module",
        attributes={"mlir_weights.carried": attribute},
        regions=1,
        loc=ir.Location.unknown(context),
        ip=False,
    )


def find_installed_host(packages: Iterable[str]) -> str:
    candidates = list(packages)
    for package in candidates:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(f"{package}.ir")
            return package
    raise ModuleNotFoundError(
        f"none of {', '.join(candidates)} is installed. "
        f"Install one with: pip install 'mlir-weights[{INSTALLABLE[candidates[0]]}]'"
    )


def create_context(package: str) -> Any:
    context = importlib.import_module(f"{package}.ir").Context()
    register_dialects(package, context)
    return context


def create_default_context(package: str | None = None) -> Any:
    """A context for reading any file: of `package`, else of the first host that is installed."""
    context = create_context((package or find_installed_host(INSTALLABLE)).removesuffix(".ir"))
    context.allow_unregistered_dialects = True
    return context


def register_dialects(package: str, context: Any) -> None:
    """Add the dialects that a host ships but leaves out of a new context."""
    for module in ("dialects.torch", "_mlir_libs._stablehlo", "dialects.chlo", "dialects.sdy"):
        with contextlib.suppress(ImportError, AttributeError):
            importlib.import_module(f"{package}.{module}").register_dialect(context)
    with contextlib.suppress(ImportError):
        upstream = importlib.import_module(f"{package}._mlir_libs._jax_mlir_ext")
        registry = _native.get_bindings(context).DialectRegistry()
        upstream.register_dialects(registry)
        context.append_dialect_registry(registry)
        context.load_all_available_dialects()
    with contextlib.suppress(ImportError):
        name = f"{package.partition('.')[0]}.converter_api_ext"
        importlib.import_module(name).prepare_mlir_context(context)
    with contextlib.suppress(ImportError):
        coreai = importlib.import_module(f"{package}._mlir_libs._coreaiIR")
        coreai.register_dialects(context, load=True)


def has_operation(context: Any, name: str) -> bool:
    with contextlib.suppress(IndexError):
        context.dialects[name.partition(".")[0]]  # This loads it.
    return bool(context.is_registered_operation(name))
