"""Importing, reading, saving, loading and folding large modules on IREE."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from iree.compiler import ir

import by_hand
import mlir_weights as mw
from inputs import (
    IREE,
    SMOLLM2,
    create_constants,
    create_context,
    create_random_array,
    create_sparse_checkpoint,
    download_checkpoint,
)
from measure import (
    MIB,
    Cost,
    Row,
    Timed,
    compare_in_processes,
    compare_timings,
    divide_times,
    format_peak,
    measure_cost,
)
from mlir_weights import transforms
from section_calls import time_in_new_context

PUBLISHED = r"^(?!`view`.*MiB)"
LAYER_70B = [(8192,), (8192,), (8192, 8192), (8192, 8192), (1024, 8192), (1024, 8192)]
LAYER_70B += [(28672, 8192), (28672, 8192), (8192, 28672)]
SHAPES_70B = [(128256, 8192), *LAYER_70B * 80, (8192,), (128256, 8192)]


def compare_import(work: str, path: Path, shards: list[Path]) -> Row:
    ours = time_in_new_context(IREE, lambda: mw.import_checkpoint(path))
    peer = time_in_new_context(
        IREE, lambda: by_hand.import_checkpoint(ir, shards, "u2", ir.BF16Type.get())
    )
    row, context = compare_timings(work, ours, {"`mmap` by hand": peer}), create_context()
    row = row._replace(note=format_peak(lambda: ours.run(context)))
    return divide_times(row, len(mw.open_checkpoint(path)))


def measure_imports(directory: Path) -> Iterator[Row]:
    path = Path(download_checkpoint(SMOLLM2))
    yield compare_import("Import SmolLM2, each of 272 tensors", path, [path])
    for model, shapes in {
        "a 141 GB model": SHAPES_70B,
        "a sharded model": [(64, 64)] * 100_000,
    }.items():
        named = {f"model.layers.{i}.mlp.up_proj.weight": shape for i, shape in enumerate(shapes)}
        path = create_sparse_checkpoint(directory / str(len(shapes)), named, 30)
        work = f"Import {model}, each of {len(shapes):,} tensors"
        yield compare_import(work, path, sorted(path.glob("*.safetensors")))


def read_by_printing(module: Any) -> np.ndarray:
    digits = re.findall(rb'"0x.{8}(\w*)"', module.operation.get_asm(binary=True))[0]
    return np.frombuffer(bytes.fromhex(digits.decode()), np.uint16)


def compare_view(directory: Path, size: int, label: str) -> Row:
    mw.save(create_constants({"w": create_random_array((size // 2,))}), directory / "v.mlirbc")
    module = ir.Module.parse((directory / "v.mlirbc").read_bytes(), create_context())
    attribute = module.body.operations[0].attributes["value"]
    peers = {"printing, and parsing the hex": lambda: read_by_printing(module)}
    return compare_timings(
        f"`view` of a parsed resource, {label}", lambda: mw.view(attribute), peers
    )


def time_new_file(path: Path, write: Callable[[Path], object]) -> Timed:
    def remove_file() -> Path:
        path.unlink(missing_ok=True)
        os.sync()
        return path

    return Timed(write, remove_file)


def print_module(module: Any, path: Path) -> None:
    with path.open("wb") as file:
        module.operation.print(file=file, binary=True)


def compare_load(work: str, path: Path) -> Row:
    peers = {"`parseFile`": time_in_new_context(IREE, lambda: ir.Module.parseFile(str(path)))}
    return compare_timings(work, time_in_new_context(IREE, lambda: mw.load(path)), peers)


def measure_resource_files(directory: Path) -> Iterator[Row]:
    data, path = create_random_array((32, 8 * MIB)), directory / "m.mlirbc"
    module = create_constants({f"w{i}": row for i, row in enumerate(data)})
    ours = time_new_file(path, lambda path: mw.save(module, path))
    raw = time_new_file(path, lambda path: path.write_bytes(data.view("u1")))
    row = compare_timings("`save` 512 MiB as bytecode", ours, {"one raw write": raw})
    yield row._replace(note=format_peak(lambda: ours.run(path)))
    yield compare_load("`load` 512 MiB of bytecode", path)

    module, path = create_constants({f"w{i}": data[i] for i in range(8)}), directory / "m.mlir"
    peers = {"MLIR's printer": time_new_file(path, lambda path: print_module(module, path))}
    row = compare_timings("`save` 128 MiB as text", ours := time_new_file(path, ours.run), peers)
    yield row._replace(note=format_peak(lambda: ours.run(path)))
    yield compare_load("`load` 128 MiB of text", path)


def measure_dense_text(is_ours: bool, path: Path, is_saving: bool) -> Cost:
    context = create_context()
    if not is_saving:
        load = (lambda: mw.load(path, context=context)) if is_ours else None
        return measure_cost(load or (lambda: ir.Module.parseFile(str(path), context)))
    module, output = ir.Module.parseFile(str(path), context), path.with_stem("output")
    output.unlink(missing_ok=True)
    return measure_cost(lambda: (mw.save if is_ours else print_module)(module, output))


def measure_dense_files(directory: Path) -> Iterator[Row]:
    data, path = create_random_array((25, 1_000_000), "f4"), directory / "dense.mlir"
    transforms.inline(module := create_constants({f"w{i}": row for i, row in enumerate(data)}))
    del module.operation.attributes["mlir_weights.metadata"]
    print_module(module, path)
    for work, peer, is_saving in (("load", "`parseFile`", False), ("save", "MLIR's printer", True)):
        yield compare_in_processes(
            f"`{work}` 100 MB of `dense<>` as text", peer, measure_dense_text, path, is_saving
        )


def compare_large_fold() -> Row:
    from torch_mlir import ir, passmanager  # IREE does not register TOSA's passes.

    before, after = "tensor<2048x4096xf32>", "tensor<4096x2048xf32>"
    array = create_random_array((2048, 4096), "f4")
    text = f"""func.func @main() -> {after} {{
      %w = "tosa.const"() <{{values = dense_resource<w> : {before}}}> : () -> {before}
      %t = "tosa.transpose"(%w) <{{perms = array<i32: 1, 0>}}> : ({before}) -> {after}
      return %t : {after} }}"""

    def create_module() -> Any:
        mw.attach(module := ir.Module.parse(text, create_context("torch_mlir")), {"w": array})
        return module

    def create_inlined() -> Any:
        transforms.inline(module := create_module())
        return module

    def fold_with_tosa(module: Any) -> None:
        pipeline = "builtin.module(func.func(tosa-layerwise-constant-fold))"
        passmanager.PassManager.parse(pipeline, module.context).run(module.operation)

    peers = {"`tosa-layerwise-constant-fold`": Timed(fold_with_tosa, create_inlined)}
    return compare_timings(
        "`fold` of a 32 MiB transpose", Timed(transforms.fold, create_module), peers
    )


def measure_rows(directory: Path) -> Iterator[Row]:
    yield from measure_imports(directory)
    yield compare_view(directory, 1024, "1 KiB")
    yield compare_view(directory, 64 * MIB, "64 MiB")
    yield from measure_resource_files(directory)
    yield from measure_dense_files(directory)
    yield compare_large_fold()
