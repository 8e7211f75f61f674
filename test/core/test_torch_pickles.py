"""Torch files that torch does not write: hostile pickles, and other ZIP archives."""

import pickle
import zipfile

import numpy as np
import pytest

import mlir_weights as mw
from support import assert_same

STORAGE = b"(Vstorage\nctorch\nByteStorage\nV0\nVcpu\nK\x02tQ"


def create_archive(directory, pickle_body, **records):
    path = directory / "model.pt"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", b"\x80\x02" + pickle_body + b".")
        for name, contents in {"data/0": b"\1\2", **records}.items():
            archive.writestr(f"model/{name}", contents)
    return path


@pytest.mark.parametrize(
    "key",
    [b")" + b"\x85" * 150_000, b")" + b"2\x86" * 100, b"Nr\xff\xff\xff\x7f"],
    ids=["deep tuple", "exponential tuple", "huge memo index"],
)
def test_pathological_pickle_key_is_handled(tmp_path, key):
    [tensor] = mw.open_checkpoint(create_archive(tmp_path, b"}" + key + STORAGE + b"s")).values()
    assert_same(tensor, np.uint8([1, 2]))


@pytest.mark.parametrize(
    ("pickle_body", "records", "cause"),
    [
        (STORAGE + b"\x85" * 300, {}, "nested over 200 deep"),
        (STORAGE + b"2\x86" * 60, {}, "over 1000000 tensors and containers"),
        (STORAGE, {"data/0": b"\1"}, "has 1 bytes, and 2 elements of ui8 need 2"),
        (STORAGE.replace(b"V0", b"V1"), {}, "'data/1' is missing"),
        (STORAGE.replace(b"Byte", b"QInt8"), {}, "quantized tensor"),
        (STORAGE, {"byteorder": b"big"}, "big-endian"),
        (STORAGE, {"constants.pkl": b""}, "TorchScript"),
        (b"(ctorch._utils\n_rebuild_future\n" + STORAGE + b"o", {}, "_rebuild_future.*supported"),
        (b"h\x07", {}, "invalid operands for BINGET"),
        (b"\x8e" + b"\x7f" * 8, {}, "expected .* bytes"),
    ],
    ids=range(10),
)
def test_invalid_archive_is_rejected(tmp_path, pickle_body, records, cause):
    with pytest.raises(ValueError, match=rf"model\.pt: .*{cause}"):
        mw.open_checkpoint(create_archive(tmp_path, pickle_body, **records))


def test_other_formats_are_named(tmp_path):
    np.savez(tmp_path / "m.npz", w=np.ones(1))
    with pytest.raises(ValueError, match="ZIP archive with 0 records named data.pkl"):
        mw.open_checkpoint(tmp_path / "m.npz")
    (tmp_path / "m.pkl").write_bytes(pickle.dumps({"w": np.ones(1)}))
    with pytest.raises(ValueError, match="plain pickle"):
        mw.open_checkpoint(tmp_path / "m.pkl")
