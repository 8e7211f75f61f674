"""Killed processes, full disks, allocation failures and leaks."""

import os
import random
import select
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import mlir_weights as mw
from checkpoint_support import HAS_LINUX_FEATURES
from support import HOSTS, bf16, create_module, run_python

SAVE = """
import os, sys, numpy as np, mlir_weights as mw
from mlir_weights._hosts import discovery
module = mw.import_checkpoint("source", context=discovery.create_context(sys.argv[1]))
for _ in sys.stdin:
    if (child := os.fork()) == 0:
        try:
            print(os.getpid(), flush=True)
            while True:
                mw.save(module, "whole.mlirbc")
                mw.save(module, "split.mlir", weights="split.safetensors")
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    print("ended", flush=True)
"""


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_save_killed_at_random_points(first_ir, tmp_path, signal_number):
    source = np.arange(1 << 20, dtype=np.int32)
    mw.save_checkpoint({"w": source}, tmp_path / "source")
    module = mw.import_checkpoint(tmp_path / "source")
    mw.save(module, tmp_path / "whole.mlirbc")
    mw.save(module, tmp_path / "split.mlir", weights=tmp_path / "split.safetensors")
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    delays, pipes = random.Random(0), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-W", "ignore", "-c", SAVE, HOSTS[0]]
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as process:
        for _ in range(50):
            print(file=process.stdin, flush=True)
            child = int(process.stdout.readline())
            time.sleep(delays.uniform(0, 0.02))
            os.kill(child, signal_number)
            # CPython drops a KeyboardInterrupt that it raises inside a weakref callback.
            while not select.select([process.stdout], [], [], 2)[0]:
                os.kill(child, signal_number)
            assert process.stdout.readline() == "ended\n"
            assert all(path.read_bytes() == data for path, data in files.items())
    # With O_TMPFILE, a file gets a temporary name only once it is complete.
    if HAS_LINUX_FEATURES:
        assert all(path.read_bytes() in files.values() for path in tmp_path.iterdir())


@pytest.mark.parametrize("name", ["m.mlirbc", "m.mlir"])
def test_full_disk_keeps_old_files(host, tmp_path, name):
    code = f"""
        import importlib, resource, signal
        module = create_module(importlib.import_module("{host}.ir"), {{"w": np.ones(100_000)}},
                           create_context("{host}"))
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        for limit in (0, 100, 400_000, 799_999):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            for weights in (None, "w"):
                try:
                    mw.save(module, "{name}", weights=weights)
                except OSError as error:
                    print(error.filename)
    """
    for each in (name, "w"):
        (tmp_path / each).write_bytes(b"old")
    assert run_python(code, cwd=tmp_path).split() == [name, "w"] * 4
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir()} == {name: b"old", "w": b"old"}


def test_split_renames_nothing_until_both_files_are_complete(ir, tmp_path):
    (tmp_path / "w").write_bytes(b"old")
    (tmp_path / "m.mlir").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"No space left on device: .*m\.mlir"):
        mw.save(create_module(ir, {"w": bf16([1])}), tmp_path / "m.mlir", weights=tmp_path / "w")
    assert (tmp_path / "w").read_bytes() == b"old"


@pytest.mark.unsanitized
def test_out_of_memory_changes_nothing(host):
    code = f"""
        import resource
        context = create_context("{host}")
        huge = np.broadcast_to(np.float32([1, 2]), (1 << 28, 2))
        plain = np.zeros(1 << 30, np.uint8)
        plain[0] = 1
        state = {{"small": np.float32([1]), "huge": huge}}
        limit = int(read_status_mib("VmSize") + 512) << 20
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        for call in (
            lambda: mw.convert(huge, "bf16"),
            lambda: mw.dense(huge, context=context),
            lambda: mw.dense(plain, context=context),
            lambda: mw.resources(mw.donatable(state), dtype="bf16", context=context),
        ):
            try:
                call()
            except MemoryError as error:
                print(str(error)[:15])
        print(sorted(state))
    """
    assert run_python(code) == "cannot allocate\n" * 4 + "['huge', 'small']\n"


@pytest.mark.unsanitized
def test_many_contexts_leak_no_memory_or_descriptors(tmp_path):
    code = f"""
        import contextlib, importlib, os
        ir = importlib.import_module("{HOSTS[-1]}.ir")
        Context = next(base for base in ir.Context.__mro__ if "_CAPIPtr" in vars(base))
        mw.save_checkpoint({{"w": bf16(range(500))}}, "w.safetensors")
        for number in range(100_000):
            if number == 5000:
                before = read_status_mib("RssAnon"), len(os.listdir("/proc/self/fd"))
            context = Context()
            source = mw.open_checkpoint("w.safetensors")["w"] if number % 8 == 0 else np.ones(500)
            view = mw.view(mw.resource(source, "w", context=context))
            with contextlib.suppress(ValueError):
                mw.resource(source, "bad", dtype="f32", copy=False, context=context)
        print(read_status_mib("RssAnon") - before[0], len(os.listdir("/proc/self/fd")) - before[1])
    """
    growth, descriptors = map(float, run_python(code, cwd=tmp_path).split())
    assert (growth < 1, descriptors) == (True, 0), growth


@pytest.mark.unsanitized
def test_donation_bounds_peak_memory():
    code = f"""
        context = create_context("{HOSTS[0]}")
        start = read_status_mib("VmRSS")
        state = {{str(i): np.ones(1 << 20, np.float32) for i in range(64)}}
        mw.resources(mw.donatable(state), dtype="bf16", context=context)
        print((read_status_mib("VmHWM") - start) / 256)
    """
    assert float(run_python(code)) < 1.05
