"""Calls on many tensors pause the cyclic garbage collector, and restore its state."""

import gc
import os
import threading

import numpy as np
import pytest

import mlir_weights as mw
from mlir_weights import transforms
from support import create_module


def test_many_tensors_trigger_few_gc_collections(ir, tmp_path):
    arrays = {f"w{i}": row for i, row in enumerate(np.ones((3000, 2), "f4"))}
    mw.save_checkpoint(arrays, checkpoint := tmp_path / "w.safetensors")
    mw.save(module := create_module(ir, arrays), path := tmp_path / "m.mlirbc")
    for call in (
        lambda: mw.import_checkpoint(checkpoint),
        lambda: mw.load(path),
        lambda: mw.attach(module, arrays),
        lambda: mw.transfer(module, module.context),
        lambda: mw.weights(module),
        lambda: transforms.fold(module),
    ):
        gc.collect()
        before = sum(each["collections"] for each in gc.get_stats())
        call()
        assert sum(each["collections"] for each in gc.get_stats()) - before <= 2


@pytest.mark.parametrize("enabled", [True, False])
def test_gc_state_is_restored(first_ir, enabled):
    module = create_module(first_ir, {"w": np.ones(2)})
    try:
        (gc.enable if enabled else gc.disable)()
        mw.attach(module, {"w": np.zeros(2)})
        assert gc.isenabled() == enabled
        with pytest.raises(ValueError, match="no tensor was given"):
            mw.attach(module, {})
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_child_forked_during_load_has_the_collector_enabled(first_ir, tmp_path):
    mw.save(create_module(first_ir, {"w": np.ones(2)}), path := tmp_path / "m.mlirbc")
    is_loading, has_forked = threading.Event(), threading.Event()

    def rename_after_fork(name):
        is_loading.set()
        assert has_forked.wait(10)
        return name

    options = {"weights": {"w": np.ones(2)}, "context": first_ir.Context()}
    thread = threading.Thread(
        target=mw.load, args=(path,), kwargs=options | {"rename": rename_after_fork}
    )
    thread.start()
    assert is_loading.wait(10)
    assert not gc.isenabled()
    if not (pid := os.fork()):
        os._exit(0 if gc.isenabled() else 1)
    has_forked.set()
    thread.join()
    assert os.waitpid(pid, 0)[1] == 0
