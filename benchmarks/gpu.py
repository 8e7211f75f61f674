"""Weights on a GPU to resources, beside each framework's own copy to the host, as Markdown."""

from collections.abc import Callable
from typing import Any

import cupy
import jax.numpy as jnp
import numpy as np
import torch
from torch_mlir import ir

import mlir_weights as mw
from measure import Row, Timed, compare_timings, release_free_memory
from report import format_table

Shape = tuple[int, int]
SIZES = {
    "272 of 2 KiB": (272, (31, 33)),
    "272 of 2 MiB": (272, (1021, 1031)),
    "32 of 16 MiB": (32, (2039, 4099)),
    "1 of 512 MiB": (1, (16381, 16411)),
}


def create_torch_tensor(shape: Shape) -> torch.Tensor:
    return torch.ones(shape, dtype=torch.bfloat16, device="cuda")


SOURCES: dict[str, tuple[Callable[[Shape], Any], str, Callable[[Any], object]]] = {
    "torch": (create_torch_tensor, "`cpu()`", torch.Tensor.cpu),
    "torch, transposed": (
        lambda shape: create_torch_tensor(shape).T,
        "`contiguous().cpu()`",
        lambda tensor: tensor.contiguous().cpu(),
    ),
    "CuPy": (lambda shape: cupy.ones(shape, "f2"), "`get()`", cupy.ndarray.get),
    "JAX": (lambda shape: jnp.ones(shape, "bfloat16"), "`numpy.asarray`", np.asarray),
}


def compare_download(source: str, size: str) -> Row:
    (create_array, peer, download), (count, shape) = SOURCES[source], SIZES[size]

    def create_inputs() -> tuple[dict[str, Any], ir.Context]:
        """New arrays, as JAX keeps its copies, and no free memory to reuse, as in an import."""
        state = {f"w{i}": create_array(shape) for i in range(count)}
        torch.cuda.synchronize()
        release_free_memory()
        return state, ir.Context()

    ours = Timed(lambda inputs: mw.resources(inputs[0], context=inputs[1]), create_inputs)
    theirs = Timed(lambda inputs: [download(each) for each in inputs[0].values()], create_inputs)
    return compare_timings(source, ours, {peer: theirs})._replace(column=size)


if __name__ == "__main__":
    print(format_table([compare_download(source, size) for source in SOURCES for size in SIZES]))
