import json
import os

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import mlir_weights as mw
from support import (
    TYPES,
    assert_same,
    bf16,
    create_header_entry,
    create_random_array,
    encode_safetensors,
)

DTYPE_NAMES = {
    "bf16": "BF16",
    "f16": "F16",
    "f32": "F32",
    "f64": "F64",
    "i1": "BOOL",
    "i8": "I8",
    "ui16": "U16",
    "i64": "I64",
    "complex<f32>": "C64",
    "f8E4M3FN": "F8_E4M3",
    "f8E5M2": "F8_E5M2",
    "f8E8M0FNU": "F8_E8M0",
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_read_file_of_official_library(path):
    arrays = {n: create_random_array(n, (2, 3)) for n in ("i8", "f32", "f16", "i64", "i1")}
    arrays |= {"scalar": np.array(1.5), "empty": np.zeros((0, 2)), 'é "q"\n': np.ones(1)}
    safetensors.numpy.save_file(arrays, path, metadata={"a": "b"})
    opened = mw.open_checkpoint(path)
    assert set(opened) == set(arrays)
    for name, array in arrays.items():
        assert_same(opened[name], array)


def test_official_library_reads_saved_file(path):
    arrays = {name: create_random_array(name, (5, 3)).T for name in DTYPE_NAMES}
    mw.save_checkpoint(arrays, path, metadata={"format": "pt"})
    for name, actual in safetensors.deserialize(path.read_bytes()):
        assert (actual["dtype"], actual["shape"]) == (DTYPE_NAMES[name], [3, 5])
        assert actual["data"] == arrays.pop(name).tobytes()
    assert not arrays
    assert safetensors.safe_open(path, "numpy").metadata() == {"format": "pt"}
    assert all(t.data_ptr % t.dtype.itemsize == 0 for t in mw.open_checkpoint(path).values())


def test_float4_is_packed(path):
    array = np.uint8([1, 2, 3, 15]).view(TYPES["f4E2M1FN"])
    mw.save_checkpoint({"w": array}, path)
    [(_, actual)] = safetensors.deserialize(path.read_bytes())
    assert (actual["dtype"], actual["data"]) == ("F4", b"\x21\xf3")
    assert_same(mw.open_checkpoint(path)["w"], array)


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({"w": create_random_array("i4", (2,))}, None, "cannot hold 'w'"),
        ({"w": [1]}, None, "'w' is a list"),
        ({"__metadata__": bf16([1])}, None, "named '__metadata__'"),
        ({"w": bf16([1])}, {"step": 3}, "str to str"),
        (bf16([1]), None, "expected a mapping"),
    ],
)
def test_rejected_save_keeps_old_file(path, tensors, metadata, message):
    path.write_bytes(b"old")
    with pytest.raises((TypeError, ValueError), match=message):
        mw.save_checkpoint(tensors, path, metadata=metadata)
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", [path.name])


def test_misaligned_tensor_is_copied_only_for_attribute(ir, path):
    values = np.float32([1, 2, 3])
    header = {"w": create_header_entry("F32", [3], 0, 12)}
    path.write_bytes(encode_safetensors(header, values.tobytes(), remainder=2))
    assert mw.open_checkpoint(path)["w"].data_ptr % 4 == 2
    tensor = mw.weights(mw.import_checkpoint(path))["w"]
    assert tensor.data_ptr % 4 == 0
    assert_same(tensor, values)


def test_import_checkpoint_maps_the_file_once_until_context_is_destroyed(bindings, path):
    def count_mappings():
        with open("/proc/self/maps") as maps:
            return maps.read().count(str(path))

    mw.save_checkpoint({f"w{i}": bf16([i]) for i in range(20)}, path)
    module = mw.import_checkpoint(path, context=bindings.Context())
    assert module.operation.verify()
    assert (len(module.body.operations), count_mappings()) == (20, 1)
    del module
    assert count_mappings() == 0


def test_import_checkpoint_converts(ir, path):
    mw.save_checkpoint({"f": np.float32([1]), "i": np.int32([1])}, path)
    actual = mw.weights(mw.import_checkpoint(path, dtype="bf16"))
    assert_same(actual["f"], bf16([1]))
    assert_same(actual["i"], np.int32([1]))


def test_save_over_open_file(path):
    array = create_random_array("bf16", (100_000,))
    mw.save_checkpoint({"w": array}, path)
    opened = mw.open_checkpoint(path)
    mw.save_checkpoint(opened, path)
    assert_same(opened["w"], array)
    assert_same(mw.open_checkpoint(path)["w"], array)


F32 = create_header_entry("F32", [1], 0, 4)
CORRUPT = {
    "empty": (b"", "truncated"),
    "truncated header": (encode_safetensors({"w": F32}, bytes(4))[:20], "truncated"),
    "truncated data": (encode_safetensors({"w": F32}, bytes(3)), "truncated"),
    "huge header": ((1 << 40).to_bytes(8, "little") + b"{}", "limit is 100000000"),
    "not JSON": (encode_safetensors(b"{nope"), "invalid JSON"),
    "deep JSON": (encode_safetensors(b"[" * 100_000), "invalid JSON"),
    "a list": (encode_safetensors([]), "JSON object"),
    "overlap": (encode_safetensors({"a": F32, "b": F32}, bytes(4)), "'a' and 'b' overlap"),
    "gap": (encode_safetensors({"a": F32}, bytes(8)), "cover 4 of its 8"),
    "backwards": (
        encode_safetensors({"w": create_header_entry("F32", [1], 4, 0)}, bytes(4)),
        "'w'",
    ),
    "negative": (
        encode_safetensors({"w": create_header_entry("F32", [1], -4, 0)}, bytes(4)),
        "'w'",
    ),
    "fraction": (
        encode_safetensors({"w": create_header_entry("F32", [1.5], 0, 4)}, bytes(4)),
        "'w'",
    ),
    "wrong size": (
        encode_safetensors({"w": create_header_entry("F16", [1], 0, 4)}, bytes(4)),
        "4 bytes",
    ),
    "overflow": (
        encode_safetensors({"w": create_header_entry("F32", [1 << 62, 4], 0, 0)}),
        "overflows",
    ),
    "huge size": (encode_safetensors({"w": create_header_entry("F32", [1 << 70], 0, 0)}), "'w'"),
    "dtype": (encode_safetensors({"w": create_header_entry("F31", [1], 0, 4)}, bytes(4)), "F31"),
    "no entry": (encode_safetensors({"w": 3}), "'w'"),
    "duplicate": (encode_safetensors(b'{"w": {}, "w": {}}'), "duplicate name: 'w'"),
    "LFS": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
}


@pytest.mark.parametrize("case", CORRUPT)
def test_corrupt_file_is_rejected(path, case):
    data, cause = CORRUPT[case]
    path.write_bytes(data)
    with pytest.raises(ValueError, match=f"model.safetensors.*{cause}"):
        mw.open_checkpoint(path)


def write_index(directory, weight_map):
    index = directory / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return index


def test_symlinked_shards(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    names = {f"w{i}": f"model-0000{i}-of-00002.safetensors" for i in (1, 2)}
    for i, (name, shard) in enumerate(names.items()):
        mw.save_checkpoint({name: bf16([i])}, blobs / str(i))
        (snapshot / shard).symlink_to(f"../blobs/{i}")
    with pytest.raises(ValueError, match="shards with no index"):
        mw.open_checkpoint(snapshot)
    index = snapshot / "model.safetensors.index.json"
    index.symlink_to(write_index(blobs, names))
    for path in (snapshot, index):
        opened = mw.open_checkpoint(path)
        assert {name: t.numpy().item() for name, t in opened.items()} == {"w1": 0, "w2": 1}


@pytest.mark.parametrize(
    ("shard", "cause"),
    [
        ("gone.safetensors", "'gone.safetensors', which is missing"),
        ("../outside.safetensors", "not a file in the model's directory"),
        ("/outside.safetensors", "not a file in the model's directory"),
        ("other.safetensors", "does not hold it"),
        (3, "gives 3 as the file"),
    ],
)
def test_invalid_index_is_rejected(tmp_path, shard, cause):
    directory = tmp_path / "model"
    directory.mkdir()
    mw.save_checkpoint({"w": bf16([1])}, tmp_path / "outside.safetensors")
    mw.save_checkpoint({"x": bf16([1])}, directory / "other.safetensors")
    with pytest.raises((ValueError, FileNotFoundError), match=f"index.json .*{cause}"):
        mw.open_checkpoint(write_index(directory, {"w": shard}))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_index_saved_on_windows(tmp_path, encoding):
    mw.save_checkpoint({"é": bf16([1])}, tmp_path / "A.SAFETENSORS")
    text = '{\r\n"weight_map": {"é": ".\\\\A.SAFETENSORS"}\r\n}\r\n'
    (tmp_path / "MODEL.SAFETENSORS.INDEX.JSON").write_bytes(text.encode(encoding))
    assert_same(mw.open_checkpoint(tmp_path)["é"], bf16([1]))


def test_non_checkpoint_is_rejected(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        mw.open_checkpoint(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        mw.open_checkpoint(tmp_path / "absent")
    (tmp_path / "notes").write_text("hello")
    with pytest.raises(
        ValueError, match="notes is not a safetensors, IRPA, GGUF, torch or ONNX file"
    ):
        mw.open_checkpoint(tmp_path / "notes")


def test_unsharded_file_takes_precedence_over_a_stale_index(tmp_path):
    mw.save_checkpoint({"w": bf16([1])}, tmp_path / "model-00001-of-00001.safetensors")
    write_index(tmp_path, {"w": "model-00001-of-00001.safetensors"})
    mw.save_checkpoint({"w": bf16([3])}, tmp_path / "consolidated.safetensors")
    assert_same(mw.open_checkpoint(tmp_path)["w"], bf16([1]))
    mw.save_checkpoint({"w": bf16([2])}, tmp_path / "model.safetensors")
    assert_same(mw.open_checkpoint(tmp_path)["w"], bf16([2]))


def test_tensors_that_the_index_omits_are_included(tmp_path):
    mw.save_checkpoint({"a": bf16([1]), "unlisted": bf16([2])}, tmp_path / "1")
    assert list(mw.open_checkpoint(write_index(tmp_path, {"a": "1"}))) == ["a", "unlisted"]
    mw.save_checkpoint({"b": bf16([1]), "unlisted": bf16([3])}, tmp_path / "2")
    with pytest.raises(ValueError, match="duplicate name: 'unlisted'"):
        mw.open_checkpoint(write_index(tmp_path, {"a": "1", "b": "2"}))
