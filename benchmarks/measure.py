"""Timing, memory, and the rows that the sections report."""

import ctypes
import gc
import multiprocessing
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

MIB = 1 << 20


class Row(NamedTuple):
    work: str
    ours: float
    peer: str
    theirs: float
    note: str = ""
    # Rows of the same work and different columns make one line of a table.
    column: str = ""


class Timed(NamedTuple):
    """`run(setup())`, where only `run` is timed."""

    run: Callable[[Any], object]
    setup: Callable[[], object]


def collect_samples(work: Callable[[], object] | Timed) -> list[float]:
    """Times after a warm-up. Short calls are batched, and a slow one is timed once."""
    timed = work if isinstance(work, Timed) else None

    def time_batch(call_count: int) -> float:
        arguments = [timed.setup()] if timed else []
        function: Any = timed.run if timed else work
        start = time.perf_counter()
        for _ in range(call_count - 1):
            function(*arguments)
        result = function(*arguments)
        elapsed = time.perf_counter() - start
        del result
        return elapsed / call_count

    time.sleep(0.03)  # The threads of the previous contender stop spinning.
    gc.collect()
    if (first := time_batch(1)) > 0.5:
        return [first]
    call_count = 1 if timed else max(1, min(2000, int(0.004 / min(first, time_batch(1)))))
    return [time_batch(call_count) for _ in range(5 if first < 0.02 else 2)]


def compare_timings(work: str, ours: Any, peers: dict[str, Any]) -> Row:
    """Ours against the fastest of `peers`. The two alternate, so a slow period affects both."""
    times = {name: collect_samples(peer) for name, peer in peers.items()}
    fastest = min(times, key=lambda name: statistics.median(times[name]))
    our_times, peer_times = collect_samples(ours), times[fastest]
    for _ in range(2):
        peer_times += collect_samples(peers[fastest])
        our_times += collect_samples(ours)
    return Row(work, statistics.median(our_times), fastest, statistics.median(peer_times))


def divide_times(row: Row, count: int) -> Row:
    return row._replace(ours=row.ours / count, theirs=row.theirs / count)


def read_status_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def release_free_memory() -> None:
    ctypes.CDLL(None).malloc_trim(0)


class Cost(NamedTuple):
    seconds: float
    # By how much the call raised the peak of resident memory.
    mebibytes: float


def measure_cost(work: Callable[[], object]) -> Cost:
    gc.collect()
    release_free_memory()
    Path("/proc/self/clear_refs").write_text("5")
    before, start = read_status_mib("VmRSS"), time.perf_counter()
    result = work()
    elapsed, added = time.perf_counter() - start, read_status_mib("VmHWM") - before
    del result
    return Cost(elapsed, max(added, 0))


def measure_anonymous_cost(work: Callable[[], object]) -> Cost:
    """As `measure_cost`, but for anonymous memory alone, which is sampled every 5 ms."""
    samples, is_done = [], threading.Event()

    def sample_memory() -> None:
        while not is_done.wait(0.005):
            samples.append(read_status_mib("RssAnon"))

    def run_sampled() -> object:
        samples.append(read_status_mib("RssAnon"))
        (thread := threading.Thread(target=sample_memory)).start()
        try:
            return work(), samples.append(read_status_mib("RssAnon"))
        finally:
            is_done.set()
            thread.join()

    return Cost(measure_cost(run_sampled).seconds, max(samples) - samples[0])


def measure_command(*command: object) -> Cost:
    """The time and the peak resident memory of a process."""
    script = (
        "import os, sys, time; start = time.perf_counter(); "
        "_, status, usage = os.wait4(os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0); "
        "print(time.perf_counter() - start, usage.ru_maxrss / 1024); sys.exit(status != 0)"
    )
    # A child inherits its parent's peak, so a small process starts it.
    output = subprocess.check_output([sys.executable, "-S", "-c", script, *map(str, command)])
    return Cost(*map(float, output.split()[-2:]))


def format_peak(work: Callable[[], object]) -> str:
    return f"+{measure_cost(work).mebibytes:.1f} MiB"


def compare_costs(work: str, ours: Cost, peer: str, theirs: Cost) -> Row:
    note = f"{ours.mebibytes:,.0f} MiB, against {theirs.mebibytes:,.0f}"
    return Row(work, ours.seconds, peer, theirs.seconds, note)


def run_in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare_in_processes(
    work: str, peer: str, measure: Callable[..., Cost], *arguments: object, count: int = 3
) -> Row:
    """Alternate `measure(is_ours, *arguments)` in new processes, and take each side's median."""
    pairs = [
        [run_in_new_process(measure, is_ours, *arguments) for is_ours in (True, False)]
        for _ in range(count)
    ]
    ours, theirs = (statistics.median_low(side) for side in zip(*pairs, strict=True))
    return compare_costs(work, ours, peer, theirs)
