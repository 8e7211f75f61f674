"""`overflow=`, and conversion to the floats of at most 8 bits."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest

import mlir_weights as mw
from support import TYPES, assert_same, create_random_array

BYTE_FLOATS = {name: dtype for name, dtype in TYPES.items() if re.match("f[468]E", name)}
BYTE_FLOATS["f8E5M3FNU"] = np.dtype(ml_dtypes.float8_e5m3fnu)
INTEGERS = [name for name in TYPES if re.match("u?i", name) and name != "i1"]
ALL_BITS = np.arange(1 << 16, dtype=np.uint16)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def convert_values(source, dtype, overflow="raise"):
    return mw.convert(source, dtype, overflow=overflow).numpy().astype(np.float64).tolist()


def enumerate_finite_values(name):
    codes = np.arange(1 << ml_dtypes.finfo(BYTE_FLOATS[name]).bits, dtype=np.uint8)
    values = codes.view(BYTE_FLOATS[name]).astype(np.float64)
    return np.unique(values[np.isfinite(values)])


@pytest.mark.parametrize("source_name", ["bf16", "f16", "i16", "ui16"])
def test_every_16_bit_input_matches_ml_dtypes(kernels, source_name):
    source = ALL_BITS.view(TYPES[source_name])
    exact = source.astype(np.float32)
    for dtype in BYTE_FLOATS.values():
        assert_same(mw.convert(source, dtype, overflow="ieee"), exact.astype(dtype))


@pytest.mark.parametrize("source_name", ["f32", "f64"])
def test_byte_floats_round_once_near_every_tie(kernels, source_name):
    for name, dtype in BYTE_FLOATS.items():
        values = enumerate_finite_values(name)
        ties = ((values[:-1] + values[1:]) / 2).astype(TYPES[source_name])
        assert convert_values(np.nextafter(ties, -np.inf), name) == values[:-1].tolist()
        assert convert_values(np.nextafter(ties, np.inf), name) == values[1:].tolist()
        source = np.concatenate([ties, create_random_array(source_name, (20_000,))])
        assert_same(mw.convert(source, name, overflow="ieee"), source.astype(dtype))


@pytest.mark.parametrize(("name", "shift"), [("i32", 29), ("ui32", 30), ("i64", 61), ("ui64", 62)])
def test_wide_integers_round_once_to_power_of_two(kernels, name, shift):
    source = np.array([(3 << shift) - 1, 3 << shift], TYPES[name])
    assert convert_values(source, "f8E8M0FNU") == [2 << shift, 4 << shift]


@pytest.mark.parametrize(("name", "target"), [("f32", "bf16"), ("f16", "bf16"), ("bf16", "f16")])
def test_rows_without_nan_match_numpy(kernels, name, target):
    """One NaN sends a whole row to the general loop, so other tests miss the fast one."""
    ties = (ALL_BITS.astype(np.uint32) << 16 | 0x8000).view(np.float32)
    near_ties = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
    source = near_ties if name == "f32" else ALL_BITS.view(TYPES[name])
    source = source[~np.isnan(source)]
    expected = source.astype(np.float32).astype(TYPES[target])
    assert_same(mw.convert(source, target, overflow="ieee"), expected)


@pytest.mark.parametrize("source_name", ["bf16", "f16", "f32"])
def test_rows_within_range_of_byte_floats_match_ml_dtypes(kernels, source_name):
    """One value out of range sends a whole row to the general loop."""
    values = ALL_BITS.view(TYPES["f16" if source_name == "f16" else "bf16"])
    if source_name == "f32":
        values = values.astype(np.float32)
        values = np.concatenate([values, np.nextafter(values, 0), np.nextafter(values, 2 * values)])
    for dtype in BYTE_FLOATS.values():
        source = values[np.abs(values.astype(np.float32)) <= float(ml_dtypes.finfo(dtype).max)]
        assert_same(mw.convert(source, dtype, overflow="ieee"), source.astype("f4").astype(dtype))


def test_every_pair_of_byte_floats(kernels):
    for source_type, dtype in itertools.permutations(BYTE_FLOATS.values(), 2):
        source = np.arange(1 << ml_dtypes.finfo(source_type).bits, dtype="u1").view(source_type)
        assert_same(mw.convert(source, dtype, overflow="ieee"), source.astype("f4").astype(dtype))


@pytest.mark.parametrize(
    ("source_name", "value", "target", "saturated"),
    [
        ("f32", 500, "f8E4M3FN", 448),
        ("f32", 70000, "f16", 65504),
        ("f32", -65520, "f16", -65504),
        ("bf16", 65536, "f16", 65504),
        ("f64", 1e39, "f32", float(np.finfo("f4").max)),
        ("f64", -1e39, "bf16", -float(ml_dtypes.finfo("bfloat16").max)),
        ("f64", 1e300, "f8E8M0FNU", 2.0**127),
        ("ui16", 65535, "f16", 65504),
        ("i32", -70000, "f16", -65504),
        ("ui64", 1 << 63, "f16", 65504),
        ("i64", 1000, "f8E4M3FNUZ", 240),
        ("i8", -7, "f4E2M1FN", -6),
        ("f8E5M2", 512, "f8E4M3FN", 448),
        ("f8E8M0FNU", 65536, "f16", 65504),
        ("f16", -1, "f8E5M3FNU", 0),
        ("f32", 0, "f8E8M0FNU", 2.0**-127),
        ("f32", -np.inf, "f8E4M3FN", -448),
        ("f32", np.inf, "f6E3M2FN", 28),
        ("f32", 300, "i8", 127),
        ("bf16", -np.inf, "i4", -8),
        ("f32", 2.0**31, "i32", 2**31 - 1),
        ("i64", -1, "ui64", 0),
        ("ui8", 2, "i1", 1),
    ],
)
def test_out_of_range_value_raises_or_saturates(kernels, source_name, value, target, saturated):
    for shape, index in [((), ()), ((5,), 4), ((70, 1001), (69, 1000))]:
        source = np.ones(shape, TYPES[source_name])
        source[index] = value
        expected = np.ones(shape)
        expected[index] = saturated
        for permute in (np.asarray, np.transpose):
            message = f"cannot convert {source[index]!s} in the array to {target}, which holds"
            with pytest.raises(ValueError, match=re.escape(message)):
                mw.convert(permute(source), target)
            assert convert_values(permute(source), target, "saturate") == permute(expected).tolist()


@pytest.mark.parametrize("name", [name for name in BYTE_FLOATS if name != "f8E8M0FNU"])
def test_range_ends_at_rounding_boundary(kernels, name):
    *_, second, largest = enumerate_finite_values(name)
    tie = np.float32([largest + (largest - second) / 2])
    assert convert_values(np.nextafter(tie, 0), name) == [largest]
    with pytest.raises(ValueError, match=f" to {largest:g}. Pass overflow='saturate'"):
        mw.convert(np.nextafter(tie, np.inf), name)


@pytest.mark.parametrize("overflow", ["raise", "saturate"])
def test_representable_infinity_and_nan_are_kept(kernels, overflow):
    source = np.tile(np.float32([np.inf, -np.inf, np.nan, 1]), 100)
    for target in ("f16", "bf16", "f8E5M2", "f8E3M4"):
        np.testing.assert_array_equal(convert_values(source, target, overflow), source)
    assert np.isnan(convert_values(source[2:3], "f8E4M3FN", overflow)).all()


@pytest.mark.parametrize("overflow", ["raise", "saturate"])
@pytest.mark.parametrize("target", ["f4E2M1FN", "f6E2M3FN", "f6E3M2FN", "i8", "i1"])
def test_nan_raises_if_target_has_none(kernels, target, overflow):
    for name in ("f32", "f16", "f8E4M3FN"):
        with pytest.raises(ValueError, match=f"convert nan in the array to {target}, which has no"):
            mw.convert(np.array([1, np.nan], TYPES[name]), target, overflow=overflow)


def test_largest_f32_rounds_to_bf16_infinity(kernels):
    source = np.full(100, np.finfo("f4").min)
    assert set(convert_values(source, "bf16")) == {-np.inf}
    assert set(convert_values(source, "bf16", "saturate")) == {ml_dtypes.finfo("bfloat16").min}


@pytest.mark.parametrize("target", INTEGERS)
def test_fraction_raises_unless_ieee(target):
    source = np.float32([0, 1.7])
    for overflow in ("raise", "saturate"):
        with pytest.raises(ValueError, match=f"1.7 in the array to {target}, which holds only int"):
            mw.convert(source, target, overflow=overflow)
    assert convert_values(source, target, "ieee") == [0, 1]
    with pytest.raises(ValueError, match=r"cannot convert 1e\+30"):
        mw.convert(np.float32([1e30]), target, overflow="ieee")


def test_integer_limits_are_exact():
    for source_name, target in itertools.product(INTEGERS, INTEGERS):
        inputs, outputs = ml_dtypes.iinfo(TYPES[source_name]), ml_dtypes.iinfo(TYPES[target])
        source = np.array([inputs.min, inputs.max], TYPES[source_name])
        result = mw.convert(source, target, overflow="saturate").numpy()
        assert result.tolist() == [max(inputs.min, outputs.min), min(inputs.max, outputs.max)]


def test_ieee_conversion_to_bool_tests_nonzero():
    assert convert_values(np.float32([0, 0.5, -3, np.nan]), "i1", "ieee") == [0, 1, 1, 1]


def test_complex_parts_are_checked():
    for source in (np.complex128([1 - 1e39j]), np.float64([-1e39])):
        with pytest.raises(ValueError, match=r"cannot convert -1e\+39 in the array to f32"):
            mw.convert(source, "complex<f32>")
    result = mw.convert(np.complex128([1 - 1e39j]), "complex<f32>", overflow="saturate")
    assert result.numpy().tolist() == [complex(1, np.finfo("f4").min)]


@pytest.mark.parametrize("target", ["f16", "i16"])
def test_error_names_tensor_and_value(first_ir, target):
    with pytest.raises(ValueError, match=f"cannot convert 70000.0 in 'lm_head.weight' to {target}"):
        mw.resource(np.float32([1, 70000]), "lm_head.weight", dtype=target)


def test_error_reports_first_value_on_any_thread():
    source = np.ones(1 << 22, np.float32)
    source[(1 << 21) - 1], source[1 << 21 :] = 70000, 80000
    with pytest.raises(ValueError, match="cannot convert 70000"):
        mw.convert(source, "f16")


@pytest.mark.parametrize("overflow", ["clamp", None, np.zeros(2)])
def test_unknown_overflow_raises(overflow):
    with pytest.raises(ValueError, match="overflow= must be 'raise', 'saturate' or 'ieee', got"):
        mw.convert(np.zeros(1), "f16", overflow=overflow)
