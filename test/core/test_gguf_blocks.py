"""GGUF dequantization against the `gguf` package, on each build of the kernels."""

import copy
import pickle

import gguf
import numpy as np
import pytest

import mlir_weights as mw
from mlir_weights import _native
from mlir_weights._arrays import lazy
from mlir_weights.checkpoints._quantization import convert_sources
from support import BF16, TYPES, assert_same, create_random_array

NATIVE_TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS", "MXFP4"]
NATIVE_TYPES += [f"Q{bits}_K" for bits in range(2, 7)]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def create_blocks(block_type, block_counts):
    """Random bytes as a marked tensor, and the reference's values for them."""
    kind = gguf.GGMLQuantizationType[block_type]
    block_bytes = gguf.GGML_QUANT_SIZES[kind][1]
    data = create_random_array("ui8", (*block_counts[:-1], block_counts[-1] * block_bytes))
    expected = gguf.quants.dequantize(data, kind)
    return _native.with_quantization(mw.view(data), block_type, expected.shape), expected


def assert_same_values(actual, expected):
    """Random scales include NaNs, whose sign and payload are unspecified."""
    actual, is_nan = np.asarray(actual), np.isnan(expected)
    assert np.array_equal(np.isnan(actual), is_nan)
    assert_same(actual[~is_nan], expected[~is_nan])


@pytest.mark.parametrize("block_type", NATIVE_TYPES)
def test_native_types_match_gguf(kernels, block_type, monkeypatch):
    cases = [create_blocks(block_type, counts) for counts in [(1,), (3, 5), (2, 37, 31)]]
    monkeypatch.delattr(gguf.quants, "dequantize")
    for blocks, expected in cases:
        for name in ("f32", "bf16", "f16", "f8E4M3FN"):
            actual = mw.convert(blocks, name, overflow="ieee")
            assert_same_values(actual, expected.astype(TYPES[name]))


@pytest.mark.parametrize("block_type", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"])
def test_file_quantized_by_gguf(kernels, block_type, tmp_path, first_ir):
    kind, path = gguf.GGMLQuantizationType[block_type], tmp_path / "model.gguf"
    data = gguf.quants.quantize(np.random.default_rng(0).standard_normal((37, 96), "f4"), kind)
    writer = gguf.GGUFWriter(path, "test")
    writer.add_tensor("w", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    expected = gguf.quants.dequantize(data, kind).astype(BF16)
    assert_same(mw.open_checkpoint(path, dtype="bf16")["w"], expected)
    assert_same(mw.view(mw.resource(mw.open_checkpoint(path)["w"], "w", dtype="bf16")), expected)


@pytest.mark.parametrize("block_type", ["TQ1_0", "IQ2_XXS", "IQ3_S", "NVFP4"])
def test_other_types_use_gguf(block_type):
    blocks, expected = create_blocks(block_type, (300, 5))
    assert_same_values(mw.convert(blocks, "bf16"), expected.astype(BF16))


def test_type_without_decoder_raises():
    blocks = _native.with_quantization(mw.view(np.zeros((1, 40), "u1")), "Q8_1", (1, 32))
    with pytest.raises(ValueError, match="no decoder for Q8_1"):
        mw.convert(blocks, "f32")


@pytest.mark.parametrize("block_type", ["Q8_0", "TQ2_0"])
def test_dequantization_checks_overflow(block_type):
    kind = gguf.GGMLQuantizationType[block_type]
    data = gguf.quants.quantize(np.full((2, 256), 1016, "f4"), kind)
    blocks = _native.with_quantization(mw.view(data), block_type, (2, 256))
    with pytest.raises(ValueError, match=r"cannot convert 1016\.0 in 'w' to f8E4M3FN"):
        convert_sources({"w": blocks}, "f8E4M3FN", None, "m.gguf")["w"].materialize()
    assert (mw.convert(blocks, "f8E4M3FN", overflow="saturate").numpy() == 448).all()
    assert_same(mw.convert(blocks, "i16"), np.full((2, 256), 1016, "i2"))


def test_marking_survives_copy_and_pickle():
    blocks, expected = create_blocks("Q4_K", (3, 2))
    assert blocks.quantization._asdict() == {"block_type": "Q4_K", "shape": (3, 512)}
    assert (blocks.shape, repr(blocks)) == ((3, 288), "Tensor(3x288xui8, Q4_K)")
    pickled = [pickle.loads(pickle.dumps(blocks, protocol)) for protocol in (2, 5)]
    for duplicate in (copy.copy(blocks), copy.deepcopy(blocks), mw.view(blocks), *pickled):
        assert_same_values(mw.convert(duplicate, "f32"), expected)
    assert mw.convert(blocks, "ui8").data_ptr == blocks.data_ptr
    assert mw.convert(blocks, "f32").quantization is None
    assert mw.view(blocks.numpy()).quantization is None


def test_only_complete_rows_keep_marking():
    blocks, expected = create_blocks("Q8_0", (4, 2))
    assert_same_values(
        mw.convert(_native.restride(blocks, 68, (2, 68), (136, 1)), "f32"), expected[1::2]
    )
    assert _native.restride(blocks, 1, (2, 68), (68, 1)).quantization is None
    assert _native.restride(blocks, 0, (68, 4), (1, 68)).quantization is None


@pytest.mark.parametrize(
    ("dtype", "shape", "logical_shape"),
    [("u1", (2, 34), (2, 64)), ("u1", (2, 34), (3, 32)), ("i1", (34,), (32,)), ("u1", (), ())],
)
def test_mismatched_logical_shape_raises(dtype, shape, logical_shape):
    with pytest.raises(ValueError, match="cannot hold Q8_0 data of shape"):
        _native.with_quantization(mw.view(np.zeros(shape, dtype)), "Q8_0", logical_shape)


def test_empty_tensor_is_dequantized():
    blocks = _native.with_quantization(mw.view(np.zeros((0, 34), "u1")), "Q8_0", (0, 32))
    assert mw.convert(blocks, "bf16").shape == (0, 32)


@pytest.mark.parametrize("block_counts", [(2, 700, 100), (70_000,)])
def test_lazy_chunks_cover_tensor(block_counts):
    blocks, expected = create_blocks("Q8_0", block_counts)
    weight = convert_sources({"w": blocks}, "f32", None, "m.gguf")["w"]
    chunks = [chunk.numpy().ravel() for chunk in weight.iterate_chunks()]
    assert weight.shape == expected.shape
    assert max(map(len, chunks)) <= lazy.CHUNK_ELEMENTS
    assert_same_values(np.concatenate(chunks), expected.ravel())
