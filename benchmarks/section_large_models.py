"""Compiling without the weights, beside stock Turbine with external parameters."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlir_weights as mw
from inputs import SMOLLM2, create_context, create_sparse_checkpoint, download_checkpoint
from measure import (
    Cost,
    Row,
    compare_costs,
    compare_in_processes,
    compare_timings,
    measure_anonymous_cost,
    measure_command,
)
from mlir_weights.importers import fx

sys.path.append(str(Path(__file__).parent.parent / "examples"))
PUBLISHED = "."


def create_turbine_model(directory: Path) -> tuple[Any, Any]:
    """Turbine needs the weights on the CPU, uninitialized, and marked as external."""
    import torch
    from iree.turbine import aot

    import generate

    model = generate.create_meta_model(directory)
    for module in model.modules():
        if isinstance(getattr(module, "weight", None), torch.nn.Parameter):
            module.to_empty(device="cpu")
    model.tie_weights()
    for name, parameter in model.named_parameters():  # This gives a tied weight one name.
        aot.ExternalTensorTrait(external_scope="model", external_name=name).set(parameter)
    return generate.Logits(model), (torch.zeros(1, generate.LENGTH).long(), generate.MASK)


def measure_export(is_ours: bool, directory: Path, output_directory: Path, start: str) -> Cost:
    """`start` is "model" or "program" for what Turbine is given, or "traced" to omit tracing."""
    import torch
    from iree.turbine import aot

    import generate

    output = output_directory / ("ours.mlirbc" if is_ours else "theirs.mlirbc")

    def trace_model() -> tuple[Any, ...]:
        if is_ours:
            return (generate.export_without_weights(directory),)
        model, inputs = create_turbine_model(directory)
        return (model, *inputs) if start == "model" else (torch.export.export(model, inputs),)

    def write_module(*arguments: Any) -> None:
        if not is_ours:
            return aot.export(*arguments).save_mlir(output)
        mw.externalize_weights(module := fx.import_program(*arguments, weights=directory))
        mw.save(module, output)

    generate.create_meta_model(directory)  # This imports the model's code.
    output.unlink(missing_ok=True)
    traced = trace_model() if start == "traced" else None
    return measure_anonymous_cost(lambda: write_module(*(traced or trace_model())))


def measure_compiler(directory: Path) -> Row:
    from run_iree import FLAGS

    costs, sizes = [], []
    for stem in ("ours", "theirs"):
        source, binary = directory / f"{stem}.mlirbc", directory / f"{stem}.vmfb"
        costs.append(
            measure_command(Path(sys.prefix, "bin/iree-compile"), *FLAGS, source, "-o", binary)
        )
        sizes.append(f"{binary.stat().st_size >> 10}")
    row = compare_costs(
        "`iree-compile` of externalized SmolLM2", costs[0], "Turbine's file", costs[1]
    )
    return row._replace(note=f"{row.note}; a binary of {sizes[0]} KiB, against {sizes[1]}")


def measure_swap(directory: Path, checkpoint: str) -> Row:
    import iree.runtime
    import numpy as np

    import generate
    from run_iree import load_binary

    module = mw.load(directory / "ours.mlirbc", context=create_context())
    ours, theirs = ((directory / f"{stem}.vmfb").read_bytes() for stem in ("ours", "theirs"))
    inputs = np.ones((1, generate.LENGTH), np.int64), generate.MASK

    def run_checked() -> Any:
        index = mw.create_parameter_index(mw.prepare_parameters(module, checkpoint))
        return load_binary(ours, index)(*inputs)[0]

    def run_unchecked() -> Any:
        (index := iree.runtime.ParameterIndex()).load(checkpoint, format="safetensors")
        return load_binary(theirs, index)(*inputs)[0]

    np.testing.assert_allclose(run_checked(), run_unchecked(), atol=2)
    return compare_timings(
        "Swap SmolLM2's weights, and run", run_checked, {"IREE alone, unchecked": run_unchecked}
    )


def create_llama_8b(directory: Path) -> Path:
    import transformers

    import generate

    config = transformers.LlamaConfig(
        vocab_size=128256, intermediate_size=14336, num_key_value_heads=8
    )
    config.save_pretrained(directory / "config")
    state = generate.create_meta_model(directory / "config").state_dict()
    path = create_sparse_checkpoint(
        directory / "llama", {k: tuple(v.shape) for k, v in state.items()}, 4
    )
    config.save_pretrained(path)
    return path


def measure_rows(directory: Path) -> Iterator[Row]:
    from huggingface_hub import hf_hub_download

    checkpoint = download_checkpoint(SMOLLM2)
    paths = Path(hf_hub_download(SMOLLM2, "config.json")).parent, directory
    work = "SmolLM2 from its checkpoint to a file for IREE"
    yield compare_in_processes(
        work, "`aot.export(model)`", measure_export, *paths, "model", count=1
    )
    work, peer = "SmolLM2 to a file, where Turbine decomposes nothing", "`aot.export(program)`"
    yield compare_in_processes(work, peer, measure_export, *paths, "program")
    yield measure_compiler(directory)
    yield measure_swap(directory, checkpoint)
    work, path = "A Llama of 8B parameters, after `torch.export`", create_llama_8b(directory)
    yield compare_in_processes(work, peer, measure_export, path, directory, "traced", count=1)
