"""Rows as Markdown tables, and as a chart."""

from pathlib import Path

from measure import Row


def format_duration(seconds: float) -> str:
    scale, unit = next(
        (each for each in ((1, "s"), (1e-3, "ms")) if seconds >= each[0] * 0.9995), (1e-6, "µs")
    )
    return f"{seconds / scale:.3g} {unit}"


def format_ratio(row: Row) -> str:
    ratio = row.theirs / row.ours
    return f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.2f}x"


def format_table(rows: list[Row]) -> str:
    if columns := list(dict.fromkeys(row.column for row in rows if row.column)):
        cells = {(r.work, r.column): f"{format_duration(r.ours)} ({format_ratio(r)})" for r in rows}
        lines = [["Work", "Peer", *columns]] + [
            [work, peer, *(cells.get((work, column), "") for column in columns)]
            for work, peer in {row.work: row.peer for row in rows}.items()
        ]
    else:
        column_count = 6 if any(row.note for row in rows) else 5
        lines = [["Work", "Ours", "Peer", "Its time", "Ratio", "Memory"]] + [
            [
                r.work,
                format_duration(r.ours),
                r.peer,
                format_duration(r.theirs),
                format_ratio(r),
                r.note,
            ]
            for r in rows
        ]
        lines = [line[:column_count] for line in lines]
    lines.insert(1, ["---"] * len(lines[0]))
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def draw_chart(rows: list[Row], path: Path) -> None:
    """One bar for each row, wins and losses alike. A row with columns shows its first."""
    from matplotlib.figure import Figure

    first_column = next((row.column for row in rows if row.column), "")
    rows = [row for row in rows if row.column in ("", first_column)]
    rows.sort(key=lambda row: row.theirs / row.ours)
    ratios = [row.theirs / row.ours for row in rows]
    figure = Figure(figsize=(11, 0.19 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    colors = ["#3b6ea5" if ratio >= 1 else "#c4502e" for ratio in ratios]
    bars = axes.barh(range(len(rows)), [ratio - 1 for ratio in ratios], left=1, color=colors)
    axes.bar_label(bars, list(map(format_ratio, rows)), padding=3, fontsize=9)
    axes.set_yticks(range(len(rows)), [row.work.replace("`", "") for row in rows], fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(1, *ratios) / 3, 4 * max(ratios)), ylim=(-1, len(rows)))
    axes.set_xlabel("the peer's time over ours (log scale); red is slower")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)
