"""Runs benchmark sections, each in a new process, and prints every row as Markdown.

Results are kept under build/benchmarks. Once every section has one, the published rows are
written to docs/benchmarks.md, with their chart.
"""

import argparse
import importlib
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import Row
from report import draw_chart, format_table

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "build/benchmarks"
TITLES = {
    "modules": "Modules",
    "calls": "Calls on each host",
    "large_models": "Large models",
    "importers": "Importers",
    "kernels": "Conversion and statistics",
    "quantization": "Dequantization",
    "tensors": "Checkpoints",
    "commands": "Commands",
}
MARKER = "<!-- `make bench` writes what follows. -->\n"


def run_worker(name: str) -> None:
    """Print each row as JSON, after whether it matches the section's `PUBLISHED` pattern."""
    section = importlib.import_module(f"section_{name}")
    with tempfile.TemporaryDirectory() as directory:
        for row in section.measure_rows(Path(directory)):
            print(json.dumps([bool(re.search(section.PUBLISHED, row.work)), *row]), flush=True)


def read_rows(name: str, *, only_published: bool) -> list[Row]:
    entries = map(json.loads, (RESULTS / name).read_text().splitlines())
    return [Row(*fields) for is_published, *fields in entries if is_published or not only_published]


def write_page() -> None:
    sections = {title: read_rows(name, only_published=True) for name, title in TITLES.items()}
    path = ROOT / "docs/benchmarks.md"
    tables = "".join(f"\n## {title}\n\n{format_table(rows)}" for title, rows in sections.items())
    path.write_text(path.read_text().partition(MARKER)[0] + MARKER + tables)
    draw_chart([row for rows in sections.values() for row in rows], path.with_suffix(".png"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(TITLES))
    parser.add_argument("--worker", choices=TITLES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return run_worker(arguments.worker)
    RESULTS.mkdir(parents=True, exist_ok=True)
    for name in arguments.sections or TITLES:
        upstream = sorted(ROOT.glob(".venv-mlir*/bin/python")) if name == "calls" else []
        commands = ([python, __file__, "--worker", name] for python in (sys.executable, *upstream))
        (RESULTS / name).write_bytes(b"".join(map(subprocess.check_output, commands)))
        print(
            f"## {TITLES[name]}\n\n{format_table(read_rows(name, only_published=False))}",
            flush=True,
        )
    if all((RESULTS / name).exists() for name in TITLES):
        write_page()


if __name__ == "__main__":
    main()
