"""Ctrl-C stops a long kernel before it ends."""

import pytest

from support import run_python

# A broadcast source takes no memory, so resident memory measures the progress of the output.
SCRIPT = """
    import os, signal, threading, time
    os.environ["MLIR_WEIGHTS_NUM_THREADS"] = "2"
    source = np.broadcast_to(np.ones(1 << 14, np.float32), (1 << 16, 1 << 14))
    baseline = read_status_mib("VmHWM")
    def interrupt_when_started():
        while read_status_mib("VmHWM") < baseline + 32:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_when_started).start()
    try:
        {call}
    except KeyboardInterrupt:
        print(read_status_mib("VmHWM") - baseline)
    assert mw.convert(source[:64], "bf16").numpy().all()
"""


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    "call",
    ['mw.convert(source, "f64")', 'mw.convert(source.T, "f64")', 'mw.convert(source, "i64")'],
)
def test_sigint_stops_conversion(call):
    """The complete result would take 8 GiB."""
    assert float(run_python(SCRIPT.format(call=call))) < 3 << 10


@pytest.mark.parametrize(
    "call",
    [
        "compute_statistics(source)",
        "compute_histogram(source, 0, 1, 4)",
        "compute_difference(source, source)",
    ],
)
def test_signal_stops_reduction(call):
    """Reading all 2^40 elements would take minutes."""
    code = f"""
        import signal, time
        from mlir_weights._arrays.statistics import *
        source = np.broadcast_to(np.ones(1 << 14, np.float32), (1 << 26, 1 << 14))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        start = time.monotonic()
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            {call}
        except KeyboardInterrupt:
            print(time.monotonic() - start)
    """
    assert float(run_python(code)) < 2
