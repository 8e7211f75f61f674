"""A bf16 MLP from a safetensors file, through IREE, against numpy.

With no argument it generates the file. Given a Llama-style model's directory, or its name on
Hugging Face, it imports that checkpoint and runs the first layer's MLP.
"""

import re
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np
from iree.compiler import ir

import mlir_weights as mw
from run_iree import run_module

NAMES = {part: f"model.layers.0.mlp.{part}_proj.weight" for part in ("gate", "up", "down")}
ROWS = 4
rng = np.random.default_rng(0)


def generate_checkpoint(directory: str) -> str:
    shapes = {"gate": (256, 64), "up": (256, 64), "down": (64, 256)}
    weights = {NAMES[k]: mw.convert(rng.normal(0, 0.1, v), "bf16") for k, v in shapes.items()}
    mw.save_checkpoint(weights, Path(directory, "model.safetensors"))
    return directory


def download_model(model: str) -> str:
    from huggingface_hub import snapshot_download

    return snapshot_download(model, allow_patterns=["model*.safetensors*"])


def read_anonymous_mib() -> float:
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def create_mlp_module(hidden: int, width: int, element: str) -> ir.Module:
    """down(silu(gate(x)) * up(x)), with weights that are only named."""
    x, h = f"tensor<{ROWS}x{hidden}xf32>", f"tensor<{ROWS}x{width}xf32>"

    def format_linear(name: str, value: str, source: str, result: str, shape: str) -> str:
        stored, wide = f"tensor<{shape}x{element}>", f"tensor<{shape}xf32>"
        return f"""
          %{name}_w = stablehlo.constant dense_resource<{NAMES[name]}> : {stored}
          %{name}_f = stablehlo.convert %{name}_w : ({stored}) -> {wide}
          %{name} = stablehlo.dot_general {value}, %{name}_f, contracting_dims = [1] x [1]
            : ({source}, {wide}) -> {result}"""

    return ir.Module.parse(f"""
      func.func @main(%x: {x}) -> {x} {{
        {format_linear("gate", "%x", x, h, f"{width}x{hidden}")}
        {format_linear("up", "%x", x, h, f"{width}x{hidden}")}
        %sigmoid = stablehlo.logistic %gate : {h}
        %silu = stablehlo.multiply %gate, %sigmoid : {h}
        %product = stablehlo.multiply %silu, %up : {h}
        {format_linear("down", "%product", h, x, f"{hidden}x{width}")}
        return %down : {x}
      }}""")


def main(path: str) -> None:
    context = ir.Context()
    memory, start = read_anonymous_mib(), time.perf_counter()
    checkpoint = mw.import_checkpoint(path, context=context)
    elapsed, added = time.perf_counter() - start, read_anonymous_mib() - memory
    weights = mw.weights(checkpoint)
    size = sum(tensor.nbytes for tensor in weights.values()) / 2**20
    print(f"imported {len(weights)} tensors ({size:.1f} MiB)", end=" ")
    print(f"in {elapsed * 1e3:.1f} ms, with {added:.1f} MiB of added memory")
    if not all(name in weights for name in NAMES.values()):
        sys.exit(f"the model has no {NAMES['gate']} to run. Choose a Llama-style one.")

    gate, up, down = (weights[name].numpy() for name in NAMES.values())
    element = {ml_dtypes.bfloat16: "bf16", np.float16: "f16", np.float32: "f32"}[gate.dtype.type]
    module = create_mlp_module(gate.shape[1], gate.shape[0], element)
    mw.attach(module, weights)
    x = rng.normal(size=(ROWS, gate.shape[1])).astype(np.float32)
    [actual] = run_module(module, x)

    gate, up, down = (each.astype(np.float64).T for each in (gate, up, down))
    expected = (x @ gate / (1 + np.exp(-x @ gate)) * (x @ up)) @ down
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    print(f"IREE and numpy differ by {error:.1e} of the largest output")
    sys.exit(0 if error < 1e-4 else f"the error {error:.1e} exceeds 1e-4")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, ir.Context():
        [model] = sys.argv[1:] or [generate_checkpoint(directory)]
        main(model if Path(model).exists() else download_model(model))
