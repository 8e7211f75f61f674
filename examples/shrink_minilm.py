"""An f32 model is imported, folded, cast to bf16, compiled and run, at half the size."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from iree.compiler import ir
from transformers import AutoModel

import mlir_weights as mw
from mlir_weights import transforms
from mlir_weights.importers import fx
from run_iree import run_module

MODEL, MIN_BYTES = "sentence-transformers/all-MiniLM-L6-v2", 1024


def measure_saved_size(module: object) -> int:
    with tempfile.TemporaryDirectory() as directory:
        mw.save(module, path := Path(directory, "model.mlirbc"))
        return path.stat().st_size


model = AutoModel.from_pretrained(MODEL, attn_implementation="eager").eval()
tokens = torch.tensor([[101, 7592, 2088, 1010, 2023, 2003, 1037, 102]])
program = torch.export.export(model, (tokens,), {"return_dict": False}).run_decompositions()

module = fx.import_program(program, output_type="linalg-on-tensors")
before = measure_saved_size(module)
print(f"folded {transforms.fold(module)} constants", end=", ")
print(f"cast {transforms.cast(module, 'bf16', min_bytes=MIN_BYTES)}")
ratio = measure_saved_size(module) / before
print(f"the file has {ratio:.3f} of its {before / 2**20:.1f} MiB")
actual = run_module(mw.transfer(module, ir.Context()), tokens)[0]

with torch.no_grad():
    exact = model(tokens)[0].numpy()
    for parameter in model.parameters():
        if parameter.nbytes >= MIN_BYTES:
            parameter.copy_(parameter.bfloat16())
    expected = model(tokens)[0].numpy()
error = np.abs(actual - expected).max()
print(f"IREE differs from torch by {error:.1e} on the rounded weights", end=", ")
print(f"and by {np.abs(actual - exact).max():.1e} on the original ones")
sys.exit(
    0 if ratio < 0.51 and error < 1e-4 else "expected a size under 0.51 and an error under 1e-4"
)
