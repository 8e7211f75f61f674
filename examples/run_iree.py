"""Compiles a module with IREE for this CPU, and runs it."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import iree.compiler
import iree.runtime
import numpy as np

import mlir_weights as mw

FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
]


def compile_binary(module: Any, *flags: str) -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        mw.save(module, path := Path(directory, "module.mlirbc"))
        return iree.compiler.compile_file(str(path), extra_args=[*FLAGS, *flags])


def load_binary(
    binary: bytes, parameters: iree.runtime.ParameterIndex | None = None
) -> Callable[..., list[np.ndarray]]:
    """Return the first public function. `parameters` supplies the scope "model"."""
    config = iree.runtime.Config("local-task")
    instance = config.vm_instance
    modules = [
        iree.runtime.create_hal_module(instance, config.device),
        iree.runtime.VmModule.copy_buffer(instance, binary),
    ]
    if parameters is not None:
        provider = parameters.create_provider(scope="model")
        modules.insert(0, iree.runtime.create_io_parameters_module(instance, provider))
    program = iree.runtime.load_vm_modules(*modules, config=config)[-1]

    name = next(n for n in modules[-1].function_names if "$" not in n and not n.startswith("__"))

    def run_main(*inputs: Any) -> list[np.ndarray]:
        results = program[name](*(mw.view(each).numpy() for each in inputs))
        return [r.to_host().copy() for r in (results if type(results) is tuple else [results])]

    return run_main


def run_module(module: Any, *inputs: Any) -> list[np.ndarray]:
    return load_binary(compile_binary(module))(*inputs)
