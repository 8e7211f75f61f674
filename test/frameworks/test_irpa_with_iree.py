"""IRPA in both directions, against IREE's runtime and tools, and Turbine."""

import subprocess
import sys
from pathlib import Path

import iree.compiler
import iree.runtime
import numpy as np
import pytest
import torch
from iree.turbine.aot import ParameterArchive, ParameterArchiveBuilder

import mlir_weights as mw
from support import TYPES, assert_same, create_random_array

NUMPY_TYPES = ["f16", "f32", "f64", "i1", "i8", "ui16", "i64", "complex<f32>"]
TORCH_TYPES = [*NUMPY_TYPES, "bf16", "f8E4M3FN", "f8E5M2FNUZ"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.irpa"


def run_tool(name, *arguments):
    command = [Path(sys.executable).with_name(name), *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def create_arrays(elements):
    return {element: create_random_array(element, (3, 5)) for element in elements}


def assert_checkpoint_equal(path, arrays):
    opened = mw.open_checkpoint(path)
    assert set(opened) == set(arrays)
    for name, array in arrays.items():
        assert_same(opened[name], array)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_turbine_reads_saved_archive(path):
    arrays = create_arrays(TORCH_TYPES)
    arrays["tied"] = arrays["bf16"]
    mw.save_checkpoint(arrays, path)
    entries = dict(ParameterArchive(path).items())
    assert set(entries) == set(arrays)
    for name, array in arrays.items():
        assert_same(mw.view(entries[name].as_tensor()), array)


def test_open_turbine_archive(path):
    arrays = create_arrays(TORCH_TYPES) | {"scalar": np.array(2.5, np.float32)}
    builder = ParameterArchiveBuilder()
    for name, array in arrays.items():
        builder.add_tensor(name, torch.as_tensor(mw.view(array).torch()))
    builder.add_blob("blob", b"abc")
    builder.save(path)
    assert_checkpoint_equal(path, arrays | {"blob": np.uint8([97, 98, 99])})


def test_round_trip_through_the_runtime(path):
    arrays = create_arrays(NUMPY_TYPES)
    mw.save_checkpoint(arrays, path)
    loaded, rebuilt = iree.runtime.ParameterIndex(), iree.runtime.ParameterIndex()
    loaded.load(str(path))
    for name, entry in loaded.items():
        array = iree.runtime.parameter_index_entry_as_numpy_ndarray(entry)
        assert_same(array, arrays[name])
        iree.runtime.parameter_index_add_numpy_ndarray(rebuilt, name, array)
    rebuilt.add_splat("splat", np.uint16([0x0201]), 4)
    rebuilt.create_archive_file(str(path.with_name("rebuilt.irpa")))
    assert_checkpoint_equal(
        path.with_name("rebuilt.irpa"), arrays | {"splat": np.uint8([1, 2] * 2)}
    )


def test_iree_tools_convert_and_strip_saved_archive(path):
    arrays, output = create_arrays(["bf16", "i4", "f64"]), path.with_name("output.irpa")
    mw.save_checkpoint(arrays, path)
    assert "`bf16`" in run_tool("iree-dump-parameters", f"--parameters={path}")
    run_tool("iree-convert-parameters", f"--parameters={path}", f"--output={output}")
    assert_checkpoint_equal(output, arrays)
    run_tool("iree-convert-parameters", f"--parameters={path}", f"--output={output}", "--strip")
    assert_checkpoint_equal(output, {name: np.zeros_like(array) for name, array in arrays.items()})


def test_open_iree_tool_archive(path):
    run_tool("iree-create-parameters", "--data=d=2xi8=7", "--splat=s=3xf32=1.5", f"--output={path}")
    expected = {"d": np.int8([7, 7]), "s": np.float32([1.5] * 3)}
    assert_checkpoint_equal(path, {name: array.view(np.uint8) for name, array in expected.items()})


def test_compiled_program_reads_data_splats_and_int4(path):
    program = """
        util.global private @w = #flow.parameter.named<"model"::"w"> : tensor<8xf32>
        util.global private @tied = #flow.parameter.named<"model"::"tied"> : tensor<8xf32>
        util.global private @splat = #flow.parameter.named<"model"::"splat"> : tensor<8xf32>
        util.global private @q = #flow.parameter.named<"model"::"q"> : tensor<8xi4>
        func.func @main() -> tensor<8xf32> {
          %w = util.global.load @w : tensor<8xf32>
          %tied = util.global.load @tied : tensor<8xf32>
          %splat = util.global.load @splat : tensor<8xf32>
          %q = util.global.load @q : tensor<8xi4>
          %0 = arith.sitofp %q : tensor<8xi4> to tensor<8xf32>
          %1 = arith.mulf %0, %splat : tensor<8xf32>
          %2 = arith.addf %1, %w : tensor<8xf32>
          %3 = arith.addf %2, %tied : tensor<8xf32>
          return %3 : tensor<8xf32>
        }
    """
    options = ["--iree-llvmcpu-target-cpu=host"]
    binary = iree.compiler.compile_str(program, target_backends=["llvm-cpu"], extra_args=options)
    path.with_name("m.vmfb").write_bytes(binary)
    weight, quantized = np.arange(8, dtype=np.float32), np.arange(-4, 4).astype(TYPES["i4"])
    splat = np.broadcast_to(np.float32(100), 8)
    mw.save_checkpoint({"w": weight, "tied": weight, "splat": splat, "q": quantized}, path)
    run_tool(
        "iree-run-module",
        f"--module={path.with_name('m.vmfb')}",
        f"--parameters=model={path}",
        f"--output=@{path.with_name('output.npy')}",
    )
    assert_same(np.load(path.with_name("output.npy")), quantized.astype("f4") * 100 + 2 * weight)
