"""Whole commands, process start included, beside the tool or script that a user would run."""

import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

import mlir_weights as mw
from inputs import SMOLLM2, create_context, download_checkpoint
from measure import Row, compare_costs, measure_command

PUBLISHED = "."
TORCH_SCRIPT = "import sys, torch; from safetensors.torch import *; a = load_file(sys.argv[1])\n"
CONVERT = "save_file({k: v.half() for k, v in a.items()}, sys.argv[2])"
STATISTICS = """for v in a.values():
    v.aminmax(), torch.std_mean(v), v.isnan().sum(), v.isinf().sum(), v.float().histc(8)"""
DIFF = """for k, v in load_file(sys.argv[2]).items():
    errors = (v.float() - a[k]).abs()
    errors.max(), (errors / v.abs().maximum(a[k].abs())).max()"""


def compare_commands(
    work: str, ours: str, peer: str, command: list[object], directory: Path
) -> Row:
    samples = []
    for _ in range(3):
        for each in ([sys.executable, "-m", "mlir_weights", *ours.split()], command):
            for path in directory.glob("out.*"):
                path.unlink()
            samples.append(measure_command(*each))
    median = statistics.median_low
    return compare_costs(work, median(samples[::2]), peer, median(samples[1::2]))


def measure_rows(directory: Path) -> Iterator[Row]:
    checkpoint, module, out = (
        download_checkpoint(SMOLLM2),
        directory / "m.mlirbc",
        directory / "out",
    )
    mw.save_checkpoint(mw.open_checkpoint(checkpoint), copy := directory / "copy.safetensors")
    mw.save(mw.import_checkpoint(checkpoint, context=create_context()), module)
    for work, ours, script, arguments in [
        (
            "`convert` of SmolLM2 to f16",
            f"convert {checkpoint} --dtype f16 -o {out}.safetensors",
            CONVERT,
            [f"{out}.safetensors"],
        ),
        ("`inspect --stats` of SmolLM2", f"inspect --stats {checkpoint}", STATISTICS, []),
        ("`diff` of SmolLM2 and a copy", f"diff {checkpoint} {copy}", DIFF, [copy]),
    ]:
        command = [sys.executable, "-c", TORCH_SCRIPT + script, checkpoint, *arguments]
        yield compare_commands(work, ours, "a torch script", command, directory)
    tool = [Path(sys.prefix, "bin/iree-opt"), module, "--emit-bytecode", "-o", f"{out}.mlirbc"]
    yield compare_commands(
        "`opt` of SmolLM2, no pass", f"opt {module} -o {out}.mlirbc", "`iree-opt`", tool, directory
    )
    tool.append(f"--iree-io-export-parameters=path=model={out}.irpa minimum-size=0")
    ours = f"externalize {module} -o {out}.mlirbc --weights {out}.irpa"
    tool.insert(2, "--iree-import-ml-program")
    yield compare_commands("`externalize` of SmolLM2", ours, "`iree-opt`", tool, directory)
