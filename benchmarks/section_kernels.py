"""Conversion, strided copies and statistics, beside their peers."""

from collections.abc import Iterator
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import safetensors.torch
import torch

import mlir_weights as mw
from inputs import BF16, SMOLLM2, create_context, create_random_array, download_checkpoint
from measure import MIB, Row, Timed, compare_timings, release_free_memory

DTYPES = {
    "bf16": BF16,
    "f16": np.dtype("f2"),
    "f32": np.dtype("f4"),
    "f8E4M3FN": np.dtype(ml_dtypes.float8_e4m3fn),
}
TORCH_DTYPES = {name: getattr(torch, dtype.name) for name, dtype in DTYPES.items()}
PUBLISHED = (
    r"8192x8192|4096x8192|50257x768|576x57600|f32 to bf16, (32x64|1024x)|compare_w|module of"
)
IDENTITY, TRANSPOSE = (0, 1), (1, 0)


def create_tensor(shape: tuple[int, ...], element: str) -> mw.Tensor:
    """A copy in our own allocation, which every peer can view."""
    return mw.convert(create_random_array(shape, "f8" if np.prod(shape) < MIB else "f2"), element)


def format_size(tensor: mw.Tensor) -> str:
    size = tensor.nbytes
    amount = f"{size / MIB:.0f} MiB" if size > MIB / 2 else f"{size >> 10} KiB"
    return f"{'x'.join(map(str, tensor.shape))} ({amount})"


def compare_conversion(
    source: str, target: str, shape: tuple[int, ...], order: tuple[int, ...]
) -> Row:
    base = create_tensor(shape, source)
    array, tensor = base.numpy().transpose(order), base.torch().permute(order)
    jax_array, torch_dtype = base.jax(), TORCH_DTYPES[target]
    jitted = jax.jit(lambda x: x.transpose(order).astype(DTYPES[target]))
    peers = {
        "torch": lambda: tensor.to(torch_dtype, memory_format=torch.contiguous_format, copy=True),
        "JAX": lambda: jitted(jax_array).block_until_ready(),
        "numpy": lambda: array.astype(DTYPES[target], order="C"),
    }
    if source == target:
        peers["torch `contiguous`"] = tensor.contiguous
    types = f"{source} to {target}" if source != target else source
    layout = {IDENTITY: "", TRANSPOSE: " transposed"}.get(order, f" permuted {order}")
    work = f"{types}{layout}, {format_size(base)}"
    return compare_timings(work, lambda: mw.convert(array, target), peers)


def compare_statistics(element: str, shape: tuple[int, ...]) -> Row:
    base = create_tensor(shape, element)
    array, tensor = base.numpy(), base.torch()

    def compute_with_torch() -> object:
        counts = [each.count_nonzero() for each in (tensor.isnan(), tensor.isinf(), tensor)]
        return tensor.aminmax(), torch.std_mean(tensor, correction=0), counts

    work = f"`compute_statistics` of {element}, {format_size(base)}"
    return compare_timings(
        work, lambda: mw.compute_statistics(array), {"torch": compute_with_torch}
    )


def compare_difference(shape: tuple[int, ...]) -> Row:
    first, second = create_tensor(shape, "f32"), create_tensor(shape, "bf16")
    left, right = first.torch(), second.torch()

    def compare_with_torch() -> object:
        errors = (left - right).abs_()
        return errors.max(), errors.div_(left.abs().maximum(right.abs())).nan_to_num_().max()

    return compare_timings(
        f"`compare_weights` of f32 and bf16, {format_size(first)}",
        lambda: mw.compare_weights({"w": first}, {"w": second}),
        {"torch": compare_with_torch},
    )


def compare_model_conversion(model: str, target: str) -> Row:
    path = download_checkpoint(model)

    def prepare_context() -> object:
        release_free_memory()  # A model is converted once, so into new memory.
        return create_context()

    def convert_with_torch(_: object) -> object:
        tensors = safetensors.torch.load_file(path).values()
        return [tensor.to(TORCH_DTYPES[target]) for tensor in tensors]

    ours = Timed(
        lambda owner: mw.import_checkpoint(path, dtype=target, context=owner), prepare_context
    )
    peers = {"`load_file` + `Tensor.to` alone": Timed(convert_with_torch, prepare_context)}
    return compare_timings(f"{model.partition('/')[2]} to a module of {target}", ours, peers)


def measure_rows(directory: Path) -> Iterator[Row]:
    for shape in ((8192, 8192), (8191, 8209), (32, 64), (127, 131), (500, 523), (1024, 1024)):
        yield compare_conversion("f32", "bf16", shape, IDENTITY)
        yield compare_conversion("bf16", "f32", shape, IDENTITY)
        yield compare_conversion("f16", "bf16", shape, IDENTITY)
        yield compare_conversion("bf16", "bf16", shape, TRANSPOSE)
        yield compare_conversion("f32", "bf16", shape, TRANSPOSE)
    for shape in ((18000, 1800), (50257, 768), (57600, 576), (576, 57600)):
        yield compare_conversion("f32", "bf16", shape, TRANSPOSE)
    yield compare_conversion("bf16", "bf16", (64, 128, 64, 128), (0, 2, 3, 1))
    yield compare_conversion("bf16", "bf16", (61, 131, 67, 127), (3, 1, 0, 2))
    yield compare_conversion("f32", "bf16", (2048, 2048, 3, 3), (2, 3, 1, 0))
    for shape in ((4096, 8192), (127, 131)):
        yield compare_conversion("f32", "f16", shape, IDENTITY)
        yield compare_conversion("bf16", "f8E4M3FN", shape, IDENTITY)
        yield compare_conversion("f32", "f8E4M3FN", shape, IDENTITY)
        yield compare_statistics("bf16", shape)
        yield compare_statistics("f32", shape)
        yield compare_difference(shape)
    yield compare_model_conversion(SMOLLM2, "f16")
    yield compare_model_conversion("sentence-transformers/all-MiniLM-L6-v2", "bf16")
    yield compare_model_conversion("microsoft/resnet-50", "bf16")
