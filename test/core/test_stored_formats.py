"""Compatibility with stored format 1, and validation of the current format."""

import pickle
import random

import numpy as np
import pytest

import mlir_weights as mw
from mlir_weights import transforms
from programs import create_matrix, create_plain_program, evaluate_program, get_bindings
from support import HOSTS, ROOT, assert_same, bf16, create_context

FORMAT_1 = ROOT / "test/stored/format1"
# These need the ml_program dialect and the torch dialect.
GLOBALS_FILES = ["mlir19.mlir", "mlir19.mlirbc"] if HOSTS[0] in ("mlir", "iree.compiler") else []
FX_FILES = ["fx.mlir", "fx.mlirbc", "fx_split.mlir"] if "torch_mlir" in HOSTS else []


def read_values(module):
    return {name: tensor.numpy().tolist() for name, tensor in mw.weights(module).items()}


def test_format_1_pickle():
    assert_same(pickle.loads((FORMAT_1 / "tensor.pickle").read_bytes()), bf16([[1, 2], [3, 4]]))


@pytest.mark.parametrize("name", [*GLOBALS_FILES, *FX_FILES])
def test_format_1_module_keeps_its_weights_and_names(name, tmp_path):
    weights = FORMAT_1 / "fx_split.safetensors" if "split" in name else None
    module = mw.load(FORMAT_1 / name, weights=weights, context=create_context(HOSTS[0]))
    mw.save(module, tmp_path / "m.mlir")
    assert "mlir_weights.names" not in (tmp_path / "m.mlir").read_text()
    for each in (module, mw.load(tmp_path / "m.mlir", context=create_context(HOSTS[0]))):
        other = "w" if name in FX_FILES else "odd name"
        assert read_values(each) == {"a": [3, 4], other: [1, 2]}
        assert mw.attach(each, {"b": np.float32([5, 6])}, strict=False) == ["a"]
        assert read_values(each)["a"] == [5, 6]
        if name in FX_FILES:
            assert mw.get_weight_info(each)["w"].aliases == ("tied",)
            mw.attach(each, {"scale": np.float32([5])}, strict=False)
            with pytest.raises(ValueError, match="'scale' has other values inline"):
                mw.attach(each, {"scale": np.float32([6])}, strict=False)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ('{"version":3}', "has format 3, .* Upgrade mlir-weights"),
        ("{", "is corrupt"),
        ('{"version":2,"weights":[{"names":["w"],"origin":"x"}]}', "unknown origin 'x'"),
        ('{"version":2,"weights":[{"names":["w"],"stages":[1]}]}', "is corrupt"),
    ],
)
def test_invalid_metadata_is_rejected(host, metadata, message):
    module = create_plain_program(host, w=create_matrix(1))
    attribute = get_bindings(module.context).StringAttr.get(metadata, module.context)
    module.operation.attributes["mlir_weights.metadata"] = attribute
    with pytest.raises(ValueError, match=message):
        mw.attach(module, {"w": create_matrix(2)})


def test_changed_byte_in_saved_bytecode_never_changes_the_program(host, tmp_path):
    module = create_plain_program(host, w=create_matrix(1), v=create_matrix(2))
    transforms.cast(module, "bf16", min_bytes=0)
    mw.save(module, path := tmp_path / "m.mlirbc")
    original, generator, error_count = path.read_bytes(), random.Random(0), 0
    blob_starts = [original.index(each.numpy().tobytes()) for each in mw.weights(module).values()]
    for index in range(len(original)):
        if any(0 <= index - start < 32 for start in blob_starts):
            continue
        changed = bytearray(original)
        changed[index] ^= generator.randrange(1, 256)
        path.unlink()
        path.write_bytes(changed)
        try:
            loaded = mw.load(path, context=module.context)
        except ValueError as error:
            error_count += str(path) in str(error)
        else:
            assert evaluate_program(loaded) == evaluate_program(module)
            assert list(mw.weights(loaded)) == ["w", "v"]
    assert error_count > 0.7 * len(original)
