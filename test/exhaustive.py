"""Checks that take too long for CI: all 2^32 values of f32, and a blob of over 4 GiB."""

import importlib
import tempfile
from pathlib import Path

import numpy as np

import mlir_weights as mw
import oracle
from mlir_weights import _native
from support import C_API_HOSTS, create_context, create_module

STEP = 1 << 20


def check_every_f32():
    builds = [name for name in ("baseline", "avx2", "avx512") if _native.select_kernels(name)]
    for start in range(0, 1 << 32, STEP):
        source = (np.arange(STEP, dtype=np.uint32) + np.uint32(start)).view(np.float32)
        with np.errstate(invalid="ignore"):
            exact = source.astype(np.float64)
        for name in oracle.FORMATS:
            results = []
            for build in builds:
                _native.select_kernels(build)
                results.append(mw.convert(source, name, overflow="ieee").numpy().view(np.uint16))
            assert oracle.count_mismatches(results[0], exact, name) == 0, (name, hex(start))
            assert all(np.array_equal(results[0], each) for each in results), (name, hex(start))
    print(f"all 2^32 values of f32 round exactly to bf16 and f16 on {', '.join(builds)}")


def check_large_blob(host, directory):
    source = np.arange((1 << 29) + 1001, dtype=np.int64)
    ir = importlib.import_module(f"{host}.ir")
    module = create_module(ir, {"large": source, "after": source[:3]}, create_context(host))
    for weights in (None, directory / "w.safetensors"):
        mw.save(module, directory / "m.mlirbc", weights=weights)
        loaded = mw.weights(mw.load(directory / "m.mlirbc", weights=weights, context=ir.Context()))
        assert np.array_equal(loaded["large"], source)
        assert loaded["after"].numpy().tolist() == [0, 1, 2]
    print(f"a blob of {source.nbytes} bytes survives save and load on {host}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        check_large_blob(C_API_HOSTS[0], Path(directory))
    check_every_f32()
