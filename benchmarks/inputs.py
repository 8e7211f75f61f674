"""The data and the modules that the sections work on."""

import importlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import mlir_weights as mw
from mlir_weights._hosts import discovery

BF16 = np.dtype(ml_dtypes.bfloat16)
IREE = "iree.compiler"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def import_bindings(host: str) -> Any:
    return importlib.import_module(f"{host}.ir")


def create_context(host: str = IREE) -> Any:
    context = discovery.create_context(host)
    context.allow_unregistered_dialects = True
    return context


def create_random_array(shape: tuple[int, ...], dtype: object = BF16, seed: int = 0) -> np.ndarray:
    values = np.random.default_rng(seed).random(shape, np.float32)
    return values.astype(dtype, copy=False)


def download_checkpoint(model: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(model, "model.safetensors")


def create_constants(arrays: Mapping[str, object], host: str = IREE) -> Any:
    """A module with an `arith.constant` for each array."""
    ir = import_bindings(host)
    with create_context(host), ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            for value in mw.resources(arrays).values():
                ir.Operation.create("arith.constant", [value.type], attributes={"value": value})
    return module


def create_transposes(arrays: Mapping[str, np.ndarray], host: str = IREE) -> Any:
    """A function that returns each f32 matrix transposed."""
    height, width = next(iter(arrays.values())).shape
    before, after = f"tensor<{height}x{width}xf32>", f"tensor<{width}x{height}xf32>"
    if host == "mlir":
        body, constant = f"%empty = tensor.empty() : {after}\n", "arith.constant"
        transpose = (
            f"linalg.transpose ins(%w# : {before}) outs(%empty : {after}) permutation = [1, 0]"
        )
    else:
        body, constant = "", "stablehlo.constant"
        transpose = f"stablehlo.transpose %w#, dims = [1, 0] : ({before}) -> {after}"
    lines = f"%w# = {constant} dense<0.0> : {before}\n%t# = {transpose}\n"
    body += "".join(lines.replace("#", str(index)) for index in range(len(arrays)))
    results = ", ".join(f"%t{index}" for index in range(len(arrays)))
    types = ", ".join([after] * len(arrays))
    text = f"func.func @main() -> ({types}) {{\n{body} return {results} : {types}\n}}"
    module = import_bindings(host).Module.parse(text, create_context(host))
    values = mw.resources(arrays, context=module.context).values()
    for (op, _), value in zip(list_transposes(module), values, strict=True):
        op.attributes["value"] = value
    return module


def list_transposes(module: Any) -> list[tuple[Any, Any]]:
    """Each constant of `create_transposes`, with its transpose."""
    operations = list(module.body.operations[0].regions[0].blocks[0].operations)[:-1]
    operations = operations[len(operations) % 2 :]
    return list(zip(operations[::2], operations[1::2], strict=True))


def create_sparse_checkpoint(
    directory: Path, shapes: Mapping[str, tuple[int, ...]], shard_count: int
) -> Path:
    """bf16 tensors of zeros, in files with holes."""
    directory.mkdir()
    weight_map, names = {}, list(shapes)
    for shard in range(shard_count):
        header, end = {}, 0
        for name in names[
            len(names) * shard // shard_count : len(names) * (shard + 1) // shard_count
        ]:
            start, end = end, end + 2 * math.prod(shapes[name])
            header[name] = {"dtype": "BF16", "shape": shapes[name], "data_offsets": [start, end]}
            weight_map[name] = f"{shard}.safetensors"
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with open(directory / f"{shard}.safetensors", "wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return directory


def write_gguf(path: Path, kind: Any, tensors: dict[str, np.ndarray]) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, "benchmark")
    for name, data in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
