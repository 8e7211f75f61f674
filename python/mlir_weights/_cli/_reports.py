"""The subcommands that describe weights. The docstrings are their help."""

from __future__ import annotations

import json
import math
from argparse import Namespace
from collections import Counter
from typing import Any

from .._arrays.replay import Step
from .._arrays.statistics import compute_histogram, compute_statistics
from ..modules._compare import compare_listings
from ..modules._listing import ListedTensor
from ._files import check_streams, read_listing
from ._subcommands import create_rename
from ._terminal import (
    advance_progress,
    format_histogram,
    format_size,
    print_table,
    set_progress_total,
    stop_progress,
)

_BIN_COUNT = 8


def _compute_tensor_statistics(tensor: ListedTensor) -> dict[str, Any] | None:
    source = tensor.source
    if source is None or not source.size or source._element.startswith("complex"):
        return None
    statistics = compute_statistics(source)
    has_range = math.isfinite(statistics.min) and math.isfinite(statistics.max)
    histogram = (
        compute_histogram(source, statistics.min, statistics.max, _BIN_COUNT) if has_range else []
    )
    advance_progress(source.nbytes)
    return statistics._asdict() | {"histogram": histogram}


def _describe_tensor(name: str, tensor: ListedTensor, with_statistics: bool) -> dict[str, Any]:
    info, type_ = tensor.info, tensor.type
    quantization = getattr(tensor.source, "quantization", None)
    row = {
        "name": name,
        "type": str(type_) if type_ else info.source_type,
        "dtype": type_ and type_.spelling,
        "shape": type_ and type_.shape,
        "bytes": tensor.size,
        "quantization": quantization and quantization._asdict(),
        **info._asdict(),
        "steps": [step._asdict() for step in info.steps],
    }
    return row | {"statistics": _compute_tensor_statistics(tensor)} if with_statistics else row


def _format_step(step: Step) -> str:
    argument = step.argument
    if step.kind == "slice":
        argument = [f"{start}:{start + size * stride}:{stride}" for start, size, stride in argument]
    return f"{step.kind}({argument if isinstance(argument, str) else ','.join(map(str, argument))})"


def _format_notes(row: dict[str, Any]) -> str:
    notes = [row["storage"]] * (row["storage"] != "resource")
    if quantization := row["quantization"]:
        notes.append(f"{quantization['block_type']} {'x'.join(map(str, quantization['shape']))}")
    if row["steps"] or row["source_name"] != row["name"]:
        steps = [_format_step(Step(**step)) for step in row["steps"]]
        notes.append(" ".join([f"from {row['source_name']}", *steps]))
    for label, field in (("tied to", "aliases"), ("merged with", "merged_names")):
        notes += [f"{label} {', '.join(row[field])}"] * bool(row[field])
    return "; ".join(notes)


def _format_statistics(statistics: dict[str, Any] | None) -> list[str]:
    if statistics is None:
        return [""] * 7
    numbers = [f"{statistics[field]:.3g}" for field in ("min", "max", "mean", "std")]
    counts = [str(statistics[field]) for field in ("nan_count", "inf_count")]
    return [*numbers, *counts, format_histogram(statistics["histogram"])]


def _has_non_finite(row: dict[str, Any]) -> bool:
    statistics = row.get("statistics")
    return bool(statistics and (statistics["nan_count"] or statistics["inf_count"]))


def _replace_non_finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become null."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_replace_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def run_inspect(arguments: Namespace) -> None:
    """list the tensors of a checkpoint, or the weights of a module"""
    tensors = read_listing(arguments, arguments.file)
    total = sum(tensor.size or 0 for tensor in tensors.values())
    set_progress_total(total)
    rows = [_describe_tensor(name, tensor, arguments.stats) for name, tensor in tensors.items()]
    stop_progress()
    storage_counts = Counter(row["storage"] for row in rows)
    if arguments.json:
        counts = {
            "count": len(rows),
            "bytes": total,
            "storage_counts": storage_counts,
            "alias_count": sum(len(row["aliases"]) for row in rows),
            "step_count": sum(len(row["steps"]) for row in rows),
        }
        print(
            json.dumps(
                {"tensors": _replace_non_finite(rows) if arguments.stats else rows, **counts},
                indent=2,
            )
        )
        return
    headers = ["name", "type", "size"]
    headers += ["min", "max", "mean", "std", "NaN", "inf", "histogram"] * arguments.stats
    table = []
    for row in rows:
        size = "no data" if row["bytes"] is None else format_size(row["bytes"])
        cells = [row["name"], row["type"] or "?", size]
        cells += _format_statistics(row["statistics"]) if arguments.stats else []
        table.append(
            [*cells, "; ".join(filter(None, ["BAD" * _has_non_finite(row), _format_notes(row)]))]
        )
    print_table(
        [*headers, "notes"],
        table,
        highlighted={i for i, row in enumerate(rows) if _has_non_finite(row)},
    )
    summary = [f"{len(rows)} tensor{'s' * (len(rows) != 1)}", format_size(total)]
    for count, label in (
        (sum(row["bytes"] is None for row in rows), "with no data"),
        (sum(map(_has_non_finite, rows)), "with NaN or infinity"),
    ):
        summary += [f"{count} {label}"] * bool(count)
    print(", ".join(summary))


def run_diff(arguments: Namespace) -> int:
    """compare the weights of two modules or checkpoints"""
    check_streams("input", arguments.first, arguments.second)
    listings = [read_listing(arguments, path) for path in (arguments.first, arguments.second)]
    diff = compare_listings(listings[0], listings[1], create_rename(arguments))
    stop_progress()
    changes = {name: f"{old} -> {new}" for name, (old, new) in diff.changed_types.items()}
    changes |= dict.fromkeys(diff.missing_data, "data on one side only")
    for name, (absolute, relative) in diff.differences.items():
        if absolute > arguments.tolerance and relative > arguments.relative_tolerance:
            changes.setdefault(name, "values")
    rows = [[name, f"only in {arguments.first}", "", ""] for name in diff.only_in_first]
    rows += [[name, f"only in {arguments.second}", "", ""] for name in diff.only_in_second]
    for name, change in changes.items():
        errors = [f"{error:.3g}" for error in diff.differences.get(name, ())]
        rows.append([name, change, *(errors or ["", ""])])
    if rows:
        print_table(["name", "change", "absolute error", "relative error"], rows)
        print(f"{len(rows)} tensor{'s differ' if len(rows) > 1 else ' differs'}")
    return int(bool(rows))
