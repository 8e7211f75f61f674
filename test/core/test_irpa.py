"""IRPA files, built here from the format's definition. IREE's own are in test/frameworks."""

import contextlib
import json
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlir_weights as mw
from mlir_weights.checkpoints._open import read_tensors
from support import TYPES, assert_same, bf16, create_random_array

SKIP, SPLAT, DATA, EXTERNAL = range(4)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.irpa"


def encode_type(dtype, shape, prefix="PYTORCH"):
    return f"{prefix}:{json.dumps({'type': 'Tensor', 'dtype': dtype, 'shape': shape})}".encode()


def create_data_entry(name, offset, size, metadata=b""):
    return DATA, name, metadata, struct.pack("<QQ", offset, size)


def create_splat_entry(name, size, pattern, metadata=b""):
    return SPLAT, name, metadata, struct.pack("<Q16sB", size, pattern, len(pattern))


def encode_archive(*entries, storage=b"", is_linked=False, count=None, version=(0, 0)):
    table = strings = b""
    for kind, name, metadata, body in entries:
        references = (len(strings), len(name), len(strings) + len(name), len(metadata))
        table += struct.pack("<QIQ4QQ", 60 + len(body), kind, 0, *references, 0) + body
        table += bytes(-len(table) % 16)
        strings += name + metadata
    strings += bytes(-len(strings) % 16)
    offsets = np.cumsum([96, len(table), len(strings), len(storage)]).tolist()
    segments = (offsets[0], len(table), offsets[1], len(strings), offsets[2], len(storage))
    fields = (88, offsets[3] * is_linked, 0, count or len(entries), *segments)
    return struct.pack("<4sHH10Q8x", b"IRPA", *version, *fields) + table + strings + storage


def test_every_type_round_trips(path):
    arrays = {name: create_random_array(name, (3, 5)).T for name in TYPES}
    arrays |= {"scalar": np.array(1.5), "empty": np.zeros((0, 2)), "é\n": np.ones(1)}
    mw.save_checkpoint(arrays, path)
    opened = mw.open_checkpoint(path.parent)
    assert list(opened) == list(arrays)
    assert {tensor.data_ptr % 64 for tensor in opened.values()} == {0}
    for name, array in arrays.items():
        assert_same(opened[name], array)


@pytest.mark.parametrize(
    ("element", "values", "expected"),
    [("i4", [1, -2, 7], b"\xe1\x07"), ("ui2", [1, 2, 3, 0, 1], b"\x39\x01")],
)
def test_sub_byte_elements_are_packed_low_bits_first(path, element, values, expected):
    mw.save_checkpoint({"w": np.array(values, TYPES[element])}, path)
    offset, size = struct.unpack_from("<QQ", path.read_bytes(), 72)
    assert path.read_bytes()[offset : offset + size] == expected


def test_tied_tensors_share_a_range(path):
    array = create_random_array("i32", (100, 100))
    views = {"a": array, "b": array, "transposed": array.T, "swapped": array.view(">i4")}
    mw.save_checkpoint(views, path)
    opened = mw.open_checkpoint(path)
    assert opened["a"].data_ptr == opened["b"].data_ptr
    for name, view in views.items():
        assert_same(opened[name], view.astype(np.int32))


def test_broadcast_tensor_is_stored_as_a_splat(path):
    shape = (1 << 20, 1 << 20)
    mw.save_checkpoint({"w": np.broadcast_to(bf16(3), shape)}, path)
    assert path.stat().st_size == 4096
    tensor = mw.open_checkpoint(path)["w"]
    assert (tensor.shape, tensor.strides, tensor.numpy()[-1, -1]) == (shape, (0, 0), 3)


def test_linked_archives_with_every_kind_of_entry(path):
    first = encode_archive(
        create_data_entry(b"bytes", 0, 8),
        (SKIP, b"bytes", b"", bytes(40)),
        create_data_entry(b"overlap", 4, 4, encode_type("uint16", [2, 1], "TENSORv0")),
        create_data_entry(b"foreign", 1, 1, b"some metadata"),
        storage=bytes(range(16)),
        is_linked=True,
    )
    second = encode_archive(
        create_data_entry(b"linked", 0, 2, encode_type("bfloat16", [])),
        create_splat_entry(b"zeros", 24, b"\0", encode_type("float32", [2, 3])),
        create_splat_entry(b"pattern", 6, b"\1\2"),
        create_splat_entry(b"nibbles", 2, b"\x21", encode_type("int4", [3])),
        storage=bf16(5).tobytes(),
    )
    path.write_bytes(first + second)
    expected = {
        "bytes": np.arange(8, dtype=np.uint8),
        "overlap": np.uint16([[0x0504], [0x0706]]),
        "foreign": np.uint8([1]),
        "linked": bf16(5),
        "zeros": np.zeros((2, 3), np.float32),
        "pattern": np.uint8([1, 2] * 3),
        "nibbles": np.array([1, 2, 1], TYPES["i4"]),
    }
    mw.save_checkpoint(mw.open_checkpoint(path), path.with_name("copy.irpa"))
    for opened in map(mw.open_checkpoint, (path, path.with_name("copy.irpa"))):
        assert list(opened) == list(expected)
        for name, array in expected.items():
            assert_same(opened[name], array)


def encode_typed_entry(metadata):
    return encode_archive(create_data_entry(b"w", 0, 4, metadata), storage=bytes(4))


VALID = encode_typed_entry(encode_type("float32", [1]))
CORRUPT = {
    "empty": (b"", "truncated"),
    "truncated": (VALID[:-1], "truncated: the storage segment"),
    "missing archive": (encode_archive(is_linked=True), "truncated: a header"),
    "version": (encode_archive(version=(1, 0)), "version 1.0"),
    "entry count": (encode_archive(count=1 << 40), "limit is 1000000"),
    "range": (encode_archive(create_data_entry(b"w", (1 << 64) - 1, 2)), "an entry's data"),
    "external": (encode_archive((EXTERNAL, b"w", b"", bytes(32))), "'w' is in an external file"),
    "short entry": (encode_archive((DATA, b"w", b"", b"")), "truncated: an entry"),
    "duplicate": (encode_archive(*[create_data_entry(b"w", 0, 0)] * 2), "duplicate name: 'w'"),
    "pattern": (encode_archive(create_splat_entry(b"w", 6, b"abc")), "a pattern of 3"),
    "huge splat": (encode_archive(create_splat_entry(b"w", 1 << 62, b"ab")), "'w'.*overflows"),
    "size": (encode_typed_entry(encode_type("float32", [2])), "'w', it has 4 bytes.* needs 8"),
    "dtype": (encode_typed_entry(encode_type("float31", [1])), "'w'.*float31"),
    "shape": (encode_typed_entry(encode_type("float32", [-1, -1])), "'w'.*invalid"),
    "JSON": (encode_typed_entry(b"PYTORCH:{"), "'w'.*invalid"),
}


@pytest.mark.parametrize("case", CORRUPT)
def test_corrupt_archive_is_rejected(path, case):
    data, cause = CORRUPT[case]
    path.write_bytes(data)
    with pytest.raises(ValueError, match=f"model.irpa.*{cause}"):
        mw.open_checkpoint(path)


@given(st.dictionaries(st.integers(4, len(VALID) - 1), st.integers(0, 255), max_size=3))
def test_mutated_archive_stays_within_the_file(changes):
    data = mw.view(bytes(changes.get(index, byte) for index, byte in enumerate(VALID)))
    with contextlib.suppress(ValueError):
        for tensor in read_tensors("m.irpa", data).sources.values():
            if isinstance(tensor, mw.Tensor) and any(tensor.strides):
                assert 0 <= tensor.data_ptr - data.data_ptr <= len(VALID) - tensor.nbytes


def test_metadata_is_rejected(path):
    with pytest.raises(ValueError, match="cannot hold metadata="):
        mw.save_checkpoint({}, path, metadata={"a": "b"})
