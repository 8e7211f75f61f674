"""Calls that need no host, beside their peers."""

import os
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import jax
import numpy as np
import safetensors.torch
import torch

import mlir_weights as mw
from inputs import BF16, create_random_array, write_gguf
from measure import Row, Timed, compare_timings, measure_anonymous_cost

PUBLISHED = r"2720 tensors|existing file|GiB"


def measure_exports(size: str, shape: tuple[int, ...]) -> Iterator[Row]:
    tensor = mw.convert(create_random_array(shape, "f2"), "bf16")
    array, torch_tensor, jax_array = tensor.numpy(), tensor.torch(), tensor.jax()
    for work, ours, peer_name, peer in [
        (
            "`view(torch).numpy()`",
            lambda: mw.view(torch_tensor).numpy(),
            "integer views",
            lambda: torch_tensor.view(torch.int16).numpy().view(BF16),
        ),
        (
            "`view(numpy).torch()`",
            lambda: mw.view(array).torch(),
            "integer views",
            lambda: torch.from_numpy(array.view(np.int16)).view(torch.bfloat16),
        ),
        (
            "`view(jax).torch(copy=False)`",
            lambda: mw.view(jax_array).torch(copy=False),
            "`from_dlpack`",
            lambda: torch.from_dlpack(jax_array),
        ),
        (
            "`view(numpy).jax()`",
            lambda: mw.view(array).jax(),
            "`device_put`",
            lambda: jax.device_put(array).block_until_ready(),
        ),
        (
            "A pickle's round trip",
            lambda: pickle.loads(pickle.dumps(tensor, 5)),
            "numpy",
            lambda: pickle.loads(pickle.dumps(array, 5)),
        ),
    ]:
        yield compare_timings(f"{work}, {size}", ours, {peer_name: peer})


def time_new_file(save: Callable[[], object], path: Path) -> Timed:
    return Timed(lambda _: save(), lambda: path.unlink(missing_ok=True))


def create_state(count: int) -> dict[str, torch.Tensor]:
    """`count` bf16 tensors of 64 KiB."""
    arrays = create_random_array((count, 192, 171))
    return {f"w{index}": mw.view(array.copy()).torch() for index, array in enumerate(arrays)}


def measure_saves(state: dict[str, torch.Tensor], directory: Path) -> Iterator[Row]:
    from iree.turbine.aot import ParameterArchiveBuilder

    def save_with_turbine(path: Path) -> None:
        builder = ParameterArchiveBuilder()
        for name, tensor in state.items():
            builder.add_tensor(name, tensor)
        builder.save(path)

    for suffix, peer_name, save in [
        ("safetensors", "`save_file`", lambda path: safetensors.torch.save_file(state, path)),
        ("irpa", "Turbine", save_with_turbine),
    ]:
        path = directory / f"w.{suffix}"
        yield compare_timings(
            f"`save_checkpoint` to a new `.{suffix}`, {len(state)} tensors of 64 KiB",
            time_new_file(lambda path=path: mw.save_checkpoint(state, path), path),
            {peer_name: time_new_file(lambda path=path, save=save: save(path), path)},
        )


def measure_replacement(state: dict[str, torch.Tensor], path: Path) -> Row:
    mw.save_checkpoint(state, path)
    contents = path.read_bytes()

    def write_durably() -> None:
        with open(temporary_path := path.with_suffix(".tmp"), "wb", buffering=0) as file:
            file.write(contents)
            os.fsync(file.fileno())
        temporary_path.replace(path)
        descriptor = os.open(path.parent, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)

    return compare_timings(
        f"`save_checkpoint` over an existing file, {len(contents) >> 20} MiB",
        lambda: mw.save_checkpoint(state, path),
        {"one `write`, `fsync` and a rename": write_durably},
    )


def save_gguf(state: dict[str, torch.Tensor], path: Path) -> None:
    arrays = {name: tensor.view(torch.uint8).numpy() for name, tensor in state.items()}
    write_gguf(path, gguf.GGMLQuantizationType.BF16, arrays)


def open_with_turbine(path: Path) -> dict[str, torch.Tensor]:
    from iree.turbine.aot import ParameterArchive

    return {name: entry.as_tensor() for name, entry in ParameterArchive(path).items()}


def measure_opens(state: dict[str, torch.Tensor], directory: Path) -> Iterator[Row]:
    """Each side gives a typed view of every tensor."""
    for suffix, save, peer_name, load in [
        ("safetensors", mw.save_checkpoint, "`load_file`", safetensors.torch.load_file),
        ("irpa", mw.save_checkpoint, "Turbine", open_with_turbine),
        ("pt", torch.save, "`torch.load(mmap=True)`", lambda path: torch.load(path, mmap=True)),
        ("gguf", save_gguf, "`GGUFReader`", gguf.GGUFReader),
    ]:
        save(state, path := directory / f"w.{suffix}")
        yield compare_timings(
            f"`open_checkpoint` of a `.{suffix}`, {len(state)} tensors",
            lambda path=path: dict(mw.open_checkpoint(path)),
            {peer_name: lambda path=path, load=load: load(path)},
        )
        path.unlink()


def measure_conversion(directory: Path, gibibytes: int = 8) -> Row:
    source, target = directory / "f32.safetensors", directory / "bf16.safetensors"
    array = create_random_array((4096, 8192), np.float32)
    mw.save_checkpoint({f"w{index}": array for index in range(8 * gibibytes)}, source)
    os.sync()

    def convert() -> None:
        mw.save_checkpoint(mw.open_checkpoint(source, dtype="bf16"), target)

    def convert_with_torch() -> None:
        state = safetensors.torch.load_file(source)
        safetensors.torch.save_file({k: v.to(torch.bfloat16) for k, v in state.items()}, target)

    cost = measure_anonymous_cost(convert)
    row = compare_timings(
        f"Convert an f32 checkpoint of {gibibytes} GiB to bf16",
        time_new_file(convert, target),
        {"`load_file`, `to`, `save_file`": time_new_file(convert_with_torch, target)},
    )
    source.unlink()
    target.unlink()
    return row._replace(note=f"+{cost.mebibytes:.0f} MiB anonymous")


def measure_rows(directory: Path) -> Iterator[Row]:
    for size, shape in {"2 elements": (2,), "64 MiB": (4099, 8191)}.items():
        yield from measure_exports(size, shape)
    for count in (272, 2720):
        state = create_state(count)
        yield from measure_saves(state, directory)
        yield from measure_opens(state, directory)
        yield measure_replacement(state, directory / "w.safetensors")
    yield measure_conversion(directory)
