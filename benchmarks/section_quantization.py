"""Dequantization to bf16, beside the reference libraries and jitted JAX."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.torch
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme

import mlir_weights as mw
from inputs import BF16, create_random_array, write_gguf
from measure import Row, compare_costs, compare_timings, measure_anonymous_cost

PUBLISHED = r"4096x8192|(Q4_K|INT4).*67x256|GiB"
SHAPES = ((4096, 8192), (1001, 2304), (67, 256))


def create_random_bytes(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def compare_gguf(directory: Path, block_type: str, shape: tuple[int, int]) -> Row:
    kind = gguf.GGMLQuantizationType[block_type]
    # `gguf` cannot quantize to every type. With these bytes, each scale is a normal number.
    data = create_random_bytes(gguf.quant_shape_to_byte_shape(shape, kind)) % 32 + 32
    path = directory / f"{block_type}-{shape[0]}.gguf"
    write_gguf(path, kind, {"weight": data})
    blocks = mw.open_checkpoint(path)["weight"]
    peers = {"`gguf.quants`": lambda: gguf.quants.dequantize(blocks.numpy(), kind).astype(BF16)}
    return compare_equal_results(f"GGUF {block_type}", lambda: mw.convert(blocks, "bf16"), peers)


def compare_equal_results(
    scheme: str, ours: Callable[[], mw.Tensor], peers: dict[str, Callable[[], Any]]
) -> Row:
    expected = ours().numpy()
    for name, peer in peers.items():
        if not np.array_equal(mw.view(peer()), expected):
            raise AssertionError(f"{name} gives other values for {scheme}")
    return compare_timings(f"{scheme} to bf16, {'x'.join(map(str, expected.shape))}", ours, peers)


def compare_compressed(
    directory: Path,
    title: str,
    preset: str,
    storage_format: str,
    tensors: dict[str, torch.Tensor],
    dequantize_with_jax: Callable[..., jax.Array],
) -> Row:
    scheme = preset_name_to_scheme(preset, ["Linear"])
    config = {"quant_method": "compressed-tensors", "config_groups": {"0": scheme.model_dump()}}
    model_directory = directory / f"{preset}-{len(next(iter(tensors.values())))}"
    model_directory.mkdir()
    (model_directory / "config.json").write_text(json.dumps({"quantization_config": config}))
    safetensors.torch.save_file(tensors, model_directory / "model.safetensors")
    checkpoint = mw.open_checkpoint(model_directory, dtype="bf16")
    compressor = BaseCompressor.get_value_from_registry(storage_format)
    arrays = [mw.view(each).jax() for name, each in tensors.items() if name != "weight_shape"]
    jitted = jax.jit(lambda *parts: dequantize_with_jax(*parts).astype(jnp.bfloat16))
    peers = {
        "compressed-tensors": lambda: compressor.decompress(tensors, scheme)["weight"].bfloat16(),
        "JAX": lambda: jitted(*arrays).block_until_ready(),
    }
    return compare_equal_results(title, lambda: checkpoint["weight"], peers)


def create_random_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(create_random_array(shape, "f4") + 0.5).to(dtype)


def scale_groups(values: jax.Array, scales: jax.Array) -> jax.Array:
    groups = values.astype(jnp.float32).reshape(*scales.shape, -1)
    return (groups * scales.astype(jnp.float32)[..., None]).reshape(len(scales), -1)


def compare_block_fp8(directory: Path, shape: tuple[int, int]) -> Row:
    grid = (-(-shape[0] // 128), shape[1] // 128)
    tensors = {
        "weight": create_random_tensor(shape, torch.float8_e4m3fn),
        "weight_scale": create_random_tensor(grid, torch.float32),
    }

    def dequantize(codes: jax.Array, scales: jax.Array) -> jax.Array:
        return scale_groups(codes, scales.repeat(128, 0)[: shape[0]])

    return compare_compressed(
        directory, "Block FP8", "FP8_BLOCK", "float-quantized", tensors, dequantize
    )


def compare_nvfp4(directory: Path, shape: tuple[int, int]) -> Row:
    tensors = {
        "weight_packed": torch.from_numpy(create_random_bytes((shape[0], shape[1] // 2))),
        "weight_scale": create_random_tensor((shape[0], shape[1] // 16), torch.float8_e4m3fn),
        "weight_global_scale": torch.tensor([4.0]),
    }

    def dequantize(data: jax.Array, scales: jax.Array, divisor: jax.Array) -> jax.Array:
        codes = jax.lax.bitcast_convert_type(data, jnp.float4_e2m1fn)
        return scale_groups(codes, scales.astype(jnp.float32) / divisor)

    return compare_compressed(
        directory, "NVFP4", "NVFP4A16", "nvfp4-pack-quantized", tensors, dequantize
    )


def compare_int4(directory: Path, shape: tuple[int, int]) -> Row:
    data = create_random_bytes((shape[0], shape[1] // 2))
    tensors = {
        "weight_packed": torch.from_numpy(data.view(np.int32)),
        "weight_scale": create_random_tensor((shape[0], shape[1] // 128), torch.bfloat16),
        "weight_shape": torch.tensor(shape),
    }

    def dequantize(words: jax.Array, scales: jax.Array) -> jax.Array:
        return scale_groups((words[..., None] >> jnp.arange(0, 32, 4) & 15) - 8, scales)

    return compare_compressed(directory, "INT4", "W4A16", "pack-quantized", tensors, dequantize)


def compare_checkpoint_conversion(directory: Path) -> Row:
    """2 GiB of Q8_0 in one file, to 3.8 GiB of bf16."""
    kind, source, target = gguf.GGMLQuantizationType.Q8_0, directory / "m.gguf", directory / "out"
    data = create_random_bytes(gguf.quant_shape_to_byte_shape((15360, 8192), kind)) % 32 + 32
    write_gguf(source, kind, {f"w{index}": data for index in range(16)})

    def convert_with_gguf() -> None:
        tensors = gguf.GGUFReader(source).tensors
        safetensors.torch.save_file(
            {t.name: torch.from_numpy(gguf.dequantize(t.data, kind)).bfloat16() for t in tensors},
            target,
        )

    ours = measure_anonymous_cost(
        lambda: mw.save_checkpoint(mw.open_checkpoint(source, dtype="bf16"), target)
    )
    target.unlink()
    theirs = measure_anonymous_cost(convert_with_gguf)
    return compare_costs("2 GiB of Q8_0 to a bf16 file", ours, "`gguf` and `save_file`", theirs)


def measure_rows(directory: Path) -> Iterator[Row]:
    for shape in SHAPES:
        for block_type in ("Q8_0", "Q4_0", "Q4_K", "Q6_K", "MXFP4"):
            yield compare_gguf(directory, block_type, shape)
        yield compare_block_fp8(directory, shape)
        yield compare_nvfp4(directory, shape)
        yield compare_int4(directory, shape)
    yield compare_checkpoint_conversion(directory)
