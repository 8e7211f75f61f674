"""Each call on each host, beside the same work written by hand. Times are for each tensor."""

import importlib.util
import io
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import by_hand
import mlir_weights as mw
from inputs import (
    create_constants,
    create_context,
    create_random_array,
    create_transposes,
    import_bindings,
)
from measure import Row, Timed, compare_timings, divide_times
from mlir_weights import transforms

PUBLISHED = r"`resource` from|2,720 tensors"
IS_UPSTREAM = importlib.util.find_spec("mlir") is not None
BY_HAND = "by hand"


def time_in_new_context(host: str, call: Callable[[], object]) -> Timed:
    def run_in_context(context: Any) -> object:
        with context, import_bindings(host).Location.unknown():
            return call()

    return Timed(run_in_context, lambda: create_context(host))


def list_sources(array: np.ndarray) -> Iterator[tuple[str, Any, Callable[[Any], Any]]]:
    """Each framework's array, and its fastest way to a buffer that the hosts accept."""
    yield "numpy", array, lambda x: x.view(np.uint16)
    if not IS_UPSTREAM:
        import torch

        yield "torch", mw.view(array).torch(), lambda x: x.view(torch.int16).numpy()
        yield "JAX", mw.view(array).jax(), lambda x: np.asarray(x).view(np.uint16)


def measure_one_array(host: str, source: str, array: Any, get_buffer: Any) -> Iterator[Row]:
    ir = import_bindings(host)
    create, create_type = ir.DenseResourceElementsAttr.get_from_buffer, ir.RankedTensorType.get

    def compare_calls(work: str, ours: Any, peer: Any, count: int) -> Row:
        names = [f"w{index}" for index in range(count)]

        def repeat_call(call: Callable[[str, Any], object]) -> Timed:
            def run_calls() -> None:
                element = ir.BF16Type.get()
                for name in names:
                    call(name, element)

            return time_in_new_context(host, run_calls)

        row = compare_timings(work, repeat_call(ours), {BY_HAND: repeat_call(peer)})
        return divide_times(row, count)

    yield compare_calls(
        f"One `resource` from {source}",
        lambda name, _: mw.resource(array, name),
        lambda name, element: create(get_buffer(array), name, create_type(array.shape, element)),
        1000,
    )
    yield compare_calls(
        f"One `dense` of 505 KiB from {source}",
        lambda *_: mw.dense(array),
        lambda _, element: ir.DenseElementsAttr.get(get_buffer(array), type=element),
        1,
    )


def write_bytecode(module: Any) -> bytes:
    module.operation.write_bytecode(stream := io.BytesIO())
    return stream.getvalue()


def measure_many_arrays(host: str, count: int, directory: Path) -> Iterator[Row]:
    ir, data = import_bindings(host), create_random_array((count, 96, 171), "f4")
    arrays = {f"layers.{index}.weight": array for index, array in enumerate(data)}
    checkpoint, path, output = (directory / n for n in ("w.safetensors", "m.mlirbc", "o.mlirbc"))
    mw.save(module := create_constants(arrays, host), path)
    mw.save_checkpoint(arrays, checkpoint)

    def create_inlined(*arguments: Any) -> Any:
        transforms.inline(inlined := create_constants(*arguments))
        del inlined.operation.attributes["mlir_weights.metadata"]  # A compiler's dump has none.
        return inlined

    def compare_calls(ours: Any, peer: Any, name: str = BY_HAND) -> tuple[Timed, dict[str, Timed]]:
        return time_in_new_context(host, ours), {name: time_in_new_context(host, peer)}

    def compare_edits(ours: Any, peer: Any, create: Any) -> tuple[Timed, dict[str, Timed]]:
        def edit_by_hand(edited: Any) -> None:
            with edited.context, ir.Location.unknown():
                peer(ir, edited, arrays)

        return Timed(ours, lambda: create(arrays, host)), {
            BY_HAND: Timed(edit_by_hand, lambda: create(arrays, host))
        }

    def time_new_file(write: Callable[[], object]) -> Timed:
        return Timed(lambda _: write(), lambda: output.unlink(missing_ok=True))

    def save_with_host() -> None:
        with output.open("wb") as file:
            module.operation.write_bytecode(file)

    def load_with_host() -> Any:
        if hasattr(ir.Module, "parseFile"):
            return ir.Module.parseFile(str(path))
        return ir.Module.parse(path.read_bytes())

    for name, (ours, peers) in {
        "resources": compare_calls(
            lambda: mw.resources(arrays),
            lambda: by_hand.create_resources(ir, arrays, ir.F32Type.get()),
        ),
        "import_checkpoint": compare_calls(
            lambda: mw.import_checkpoint(checkpoint),
            lambda: by_hand.import_checkpoint(ir, [checkpoint], "f4", ir.F32Type.get()),
        ),
        "attach": compare_edits(
            lambda m: mw.attach(m, arrays), by_hand.attach_arrays, create_constants
        ),
        "outline": compare_edits(transforms.outline, by_hand.attach_arrays, create_inlined),
        "inline": compare_edits(transforms.inline, by_hand.inline_arrays, create_constants),
        "cast": compare_edits(
            lambda m: transforms.cast(m, "bf16"), by_hand.cast_arrays, create_transposes
        ),
        "fold": compare_edits(transforms.fold, by_hand.fold_transposes, create_transposes),
        "save": (
            time_new_file(lambda: mw.save(module, output)),
            {"`write_bytecode`": time_new_file(save_with_host)},
        ),
        "load": compare_calls(lambda: mw.load(path), load_with_host, "`parseFile`, else `parse`"),
        "transfer": compare_calls(
            lambda: mw.transfer(module, None),
            lambda: ir.Module.parse(write_bytecode(module)),
            "bytecode and `parse`",
        ),
    }.items():
        yield divide_times(
            compare_timings(f"`{name}`, each of {count:,} tensors", ours, peers), count
        )


def measure_rows(directory: Path) -> Iterator[Row]:
    array = mw.convert(create_random_array((333, 777), "f2"), "bf16").numpy()
    for host in ["mlir"] if IS_UPSTREAM else ["iree.compiler", "torch_mlir", "jaxlib.mlir"]:
        groups = [measure_one_array(host, *each) for each in list_sources(array)]
        groups += [measure_many_arrays(host, count, directory) for count in (272, 2720)]
        column = Path(sys.prefix).name.removeprefix(".venv-") if IS_UPSTREAM else host
        yield from (row._replace(column=column) for row in itertools.chain(*groups))
