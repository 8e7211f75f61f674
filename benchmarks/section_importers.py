"""The importers, each side in processes of its own. Imports of libraries are not timed."""

import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import mlir_weights as mw
from inputs import IREE, SMOLLM2, create_context, create_random_array
from measure import Cost, Row, compare_in_processes, compare_timings, measure_cost
from mlir_weights import transforms
from mlir_weights.importers import fx, jax, onnx

sys.path.append(str(Path(__file__).parent.parent / "examples"))
PUBLISHED = "."
MINILM = "Xenova/all-MiniLM-L6-v2"


def measure_fx(is_ours: bool, host: str) -> Cost:
    import torch

    import generate

    model = generate.Logits(
        generate.AutoModelForCausalLM.from_pretrained(SMOLLM2, **generate.OPTIONS)
    )
    program = torch.export.export(model, (torch.zeros(1, generate.LENGTH).long(), generate.MASK))
    frontend = importlib.import_module(f"{host}.extras.fx_importer")
    hooks = fx.hooks(frontend) if is_ours else None
    importer = frontend.FxImporter(context=create_context(host), hooks=hooks)
    return measure_cost(lambda: importer.import_program(program))


def measure_onnx(is_ours: bool, path: str, output: Path) -> Cost:
    from iree.compiler.tools.import_onnx import __main__ as tool
    from onnx import defs

    defs.get_schema("MatMul")  # ONNX builds its table of operators on first use.
    output.unlink(missing_ok=True)
    if is_ours:
        return measure_cost(lambda: mw.save(onnx.import_model(path), output))
    arguments = tool.parse_arguments([path, "--opset-version=17", "-o", str(output)])
    return measure_cost(lambda: tool.main(arguments))


def create_flax_model() -> tuple[Any, Any, Any]:
    """Eight layers with 256 MiB of bf16 parameters, and an input."""
    import flax.linen as nn
    import jax.numpy as jnp
    from jax import block_until_ready, jit

    model = nn.Sequential([nn.Dense(4096, use_bias=False) for _ in range(8)])
    layers = {
        f"layers_{i}": {"kernel": jnp.asarray(create_random_array((4096, 4096), seed=i)) / 2048}
        for i in range(8)
    }
    x = jnp.ones((1, 4096), jnp.bfloat16)
    jit(lambda y: y @ y.T)(x)  # This starts XLA.
    return model.apply, block_until_ready({"params": layers}), x


def measure_jax_import(is_ours: bool, output: Path) -> Cost:
    from jax import export, jit

    (function, parameters, x), context = create_flax_model(), create_context()
    output.unlink(missing_ok=True)
    if is_ours:
        return measure_cost(
            lambda: mw.save(jax.import_function(function, parameters, x, context=context), output)
        )
    embedded = jit(lambda y: function(parameters, y))
    return measure_cost(lambda: output.write_text(export.export(embedded)(x).mlir_module()))


def measure_jax_compile(is_ours: bool) -> Cost:
    from jax import export, jit

    function, parameters, x = create_flax_model()
    if is_ours:
        module = jax.import_function(function, parameters, x)
        return measure_cost(lambda: jax.compile_module(module)(x).block_until_ready())
    # `jit` alone would pass the closed-over arrays as arguments.
    embedded = export.export(jit(lambda y: function(parameters, y)))(x)
    return measure_cost(lambda: jit(embedded.call)(x).block_until_ready())


def compare_mixed_precision(path: str) -> Row:
    from run_iree import compile_binary, load_binary

    def compile_and_describe() -> tuple[Any, float]:
        size = sum(tensor.nbytes for tensor in mw.weights(module).values()) / 2**20
        return load_binary(compile_binary(module)), size

    module, inputs = onnx.import_model(path), [np.ones((1, 32), np.int64)] * 3
    run_f32, f32_size = compile_and_describe()
    transforms.apply_mixed_precision(module)
    run_mixed, mixed_size = compile_and_describe()
    peers = {"the f32 module": lambda: run_f32(*inputs)}
    row = compare_timings("Run MiniLM in IREE, mixed precision", lambda: run_mixed(*inputs), peers)
    return row._replace(note=f"{mixed_size:.0f} MiB of weights, against {f32_size:.0f}")


def measure_rows(directory: Path) -> Iterator[Row]:
    from huggingface_hub import hf_hub_download

    for host, name in ((IREE, "IREE"), ("torch_mlir", "torch-mlir")):
        yield compare_in_processes(
            f"FX import of SmolLM2, {name}", "its stock importer", measure_fx, host, count=1
        )
    path, output = hf_hub_download(MINILM, "onnx/model.onnx"), directory / "m.mlirbc"
    yield compare_in_processes(
        "MiniLM, opset 11, to a file for IREE", "`iree-import-onnx`", measure_onnx, path, output
    )
    yield compare_in_processes(
        "A Flax model of 256 MiB to a file for IREE",
        "`jax.export`, as text",
        measure_jax_import,
        output,
    )
    yield compare_in_processes(
        "`compile_module` of the Flax model, to a result",
        "`jax.jit`, weights embedded",
        measure_jax_compile,
    )
    yield compare_mixed_precision(path)
