import numpy as np
import pytest

import mlir_weights as mw
from mlir_weights import transforms
from programs import create_matrix, create_plain_program
from support import bf16


def test_every_kind_of_difference():
    first = {"same": bf16([1]), "near": np.float32([1, 4]), "shape": bf16([1]), "old": bf16([1])}
    second = {"same": bf16([1]), "near": bf16([1, 5]), "shape": bf16([1, 1]), "new": bf16([1])}
    diff = mw.compare_weights(first, second)
    assert (diff.only_in_first, diff.only_in_second) == (["old"], ["new"])
    assert diff.changed_types == {
        "near": ("tensor<2xf32>", "tensor<2xbf16>"),
        "shape": ("tensor<1xbf16>", "tensor<2xbf16>"),
    }
    assert diff.differences == {"same": (0, 0), "near": (1, pytest.approx(0.2))}
    assert not mw.compare_weights(first, second, rename={"old": "new"}).only_in_first


def test_modules_and_files_compare_under_a_prefix(host, tmp_path):
    module = create_plain_program(host, **{"lm.a": create_matrix(1), "lm.b": create_matrix(2)})
    mw.save_checkpoint({"a": create_matrix(1), "b": create_matrix(2) + 2}, tmp_path / "w.irpa")
    transforms.inline(module)
    diff = mw.compare_weights(module, tmp_path / "w.irpa")
    assert {name: each[0] for name, each in diff.differences.items()} == {"lm.a": 0, "lm.b": 2}


def test_weight_without_data_is_reported(first_ir, tmp_path):
    mw.save_checkpoint({"w": bf16([1])}, tmp_path / "w.safetensors")
    module = mw.import_checkpoint(tmp_path / "w.safetensors")
    mw.save(module, tmp_path / "m.mlir", weights=tmp_path / "split.safetensors")
    assert mw.compare_weights(tmp_path / "m.mlir", module).missing_data == ["w"]
