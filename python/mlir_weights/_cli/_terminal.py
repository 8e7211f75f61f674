"""What the command shows. `rich` is imported only for a terminal; piped output is plain."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING

from .._io.writing import on_progress

if TYPE_CHECKING:
    from rich.progress import Progress

_progress: ContextVar[Progress | None] = ContextVar("progress", default=None)
_TEXT_COLUMNS = ("name", "type", "notes", "change", "histogram")
# Below this width for each column, a table becomes one block of lines for each row.
_MIN_COLUMN_WIDTH = 10


def escape_text(text: str) -> str:
    """`text` with escapes for whatever a terminal would act on, or could not encode."""
    if not text.isprintable():
        text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)


def print_diagnostic(kind: str, message: str) -> None:
    line = " ".join(part.strip() for part in message.split("\n"))
    print(f"mlir-weights: {kind}: {escape_text(line)}", file=sys.stderr)


def format_size(size: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >> power:
            return f"{size / (1 << power):.1f} {unit}"
    return f"{size} B"


def format_histogram(counts: Sequence[int]) -> str:
    """One character for each bin. Only an empty bin has the lowest level."""
    levels = "_▁▂▃▄▅▆▇█" if sys.stdout.encoding == "utf-8" else "_12345678"
    return "".join(levels[-(-count * 8 // max(counts))] for count in counts)


def print_table(
    headers: Sequence[str], rows: Sequence[Sequence[str]], highlighted: Collection[int] = ()
) -> None:
    """On a terminal, print a table without its empty columns. Otherwise separate cells by tabs."""
    rows = [list(map(escape_text, row)) for row in rows]
    if not sys.stdout.isatty():
        sys.stdout.writelines("\t".join(row).rstrip("\t") + "\n" for row in rows)
        return
    from rich.console import Console
    from rich.padding import Padding
    from rich.table import Table
    from rich.text import Text

    console = Console(highlight=False)
    columns = [i for i in range(len(headers)) if any(row[i] for row in rows)]
    widths = {i: max(len(headers[i]), *(len(row[i]) for row in rows)) + 2 for i in columns}
    fixed_width = sum(width for i, width in widths.items() if headers[i] not in ("name", "notes"))
    if console.width - fixed_width < 2 * _MIN_COLUMN_WIDTH + 10 * bool(rows and rows[0][-1]):
        for number, row in enumerate(rows):
            console.print(Text(row[0], "bold red" if number in highlighted else "bold"))
            cells = (
                row[i] if headers[i] in _TEXT_COLUMNS else f"{headers[i]}={row[i]}"
                for i in columns[1:]
                if row[i]
            )
            console.print(Padding(Text("  ".join(cells)), (0, 0, 0, 2), expand=False))
        return
    table = Table(box=None, pad_edge=False)
    for i in columns:
        is_flexible = headers[i] in ("name", "notes")
        justify = "left" if headers[i] in _TEXT_COLUMNS else "right"
        table.add_column(headers[i], justify=justify, overflow="fold", no_wrap=not is_flexible)  # type: ignore[arg-type]
    for number, row in enumerate(rows):
        table.add_row(
            *(Text(row[i]) for i in columns), style="red" if number in highlighted else None
        )
    if rows:
        console.print(table)


def set_progress_total(size: int) -> None:
    if progress := _progress.get():
        progress.reset(progress.task_ids[0], total=size)


def advance_progress(size: int) -> None:
    if progress := _progress.get():
        progress.advance(progress.task_ids[0], size)


def stop_progress() -> None:
    if progress := _progress.get():
        progress.stop()


@contextlib.contextmanager
def show_progress(label: str, *, writes_stdout: bool) -> Iterator[None]:
    """On a terminal, show a progress bar, which disappears when the work ends."""
    if not sys.stderr.isatty() or (writes_stdout and sys.stdout.isatty()):
        yield
        return
    from rich import progress as columns
    from rich.console import Console

    progress = columns.Progress(
        label,
        columns.BarColumn(bar_width=None),
        columns.DownloadColumn(binary_units=True),
        columns.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    progress.add_task(label, total=None)
    with progress, contextlib.ExitStack() as stack:
        stack.callback(_progress.reset, _progress.set(progress))
        stack.callback(on_progress.reset, on_progress.set(advance_progress))
        yield
