"""Conversion and the strided-copy engine, on each build of the kernels."""

import itertools
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlir_weights as mw
import oracle
from mlir_weights import _native
from support import (
    TYPES,
    assert_same,
    bf16,
    create_random_array,
    get_address,
    get_bit_width,
    run_python,
)

ALL_BITS = np.arange(1 << 16, dtype=np.uint16)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def convert_to_bits(source, name):
    return mw.convert(source, name, overflow="ieee").numpy().view(np.uint16)


def assert_same_numbers(actual, expected):
    """The same bits, but for the payloads of NaNs."""
    actual, is_nan = np.asarray(actual), np.isnan(expected)
    assert np.array_equal(np.isnan(actual), is_nan)
    assert_same(actual[~is_nan], expected[~is_nan])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (np.float32(3.14), 0x4049),
        (np.uint32(0x3F808000).view(np.float32), 0x3F80),
        (np.uint32(0x3F818000).view(np.float32), 0x3F82),
        (np.uint32(0x7F800001).view(np.float32), 0x7FC0),
        (np.float32(2.0**-127), 0x0040),
        (np.float64(1 + 2.0**-8 + 2.0**-40), 0x3F81),
    ],
)
def test_known_roundings(kernels, source, expected):
    assert convert_to_bits(source, "bf16") == expected
    assert set(convert_to_bits(np.repeat(source, 200), "bf16")) == {expected}


@pytest.mark.parametrize(("name", "other"), [("bf16", "f16"), ("f16", "bf16")])
def test_every_16_bit_value(kernels, name, other):
    source, exact = ALL_BITS.view(TYPES[name]), oracle.decode_bits(ALL_BITS, name)
    assert_same_numbers(mw.convert(source, "f64"), exact)
    assert_same_numbers(mw.convert(source, "f32"), exact.astype(np.float32))
    assert oracle.count_mismatches(convert_to_bits(source, other), exact, other) == 0


@pytest.mark.parametrize("wide", ["f32", "f64"])
@pytest.mark.parametrize("name", oracle.FORMATS)
def test_rounding_near_every_tie(kernels, wide, name):
    points = np.concatenate([oracle.compute_midpoints(name), oracle.enumerate_values(name)]).astype(
        TYPES[wide]
    )
    near = [points, np.nextafter(points, np.inf), np.nextafter(points, 0)]
    source = np.concatenate(
        [*near, *(-each for each in near), create_random_array(wide, (50_000,))]
    )
    assert (
        oracle.count_mismatches(convert_to_bits(source, name), source.astype(np.float64), name) == 0
    )


def test_conversion_between_f32_and_f64(kernels):
    narrow = create_random_array("f32", (100_000,))
    wide = narrow.astype(np.float64)
    ties = (wide + np.nextafter(narrow, np.inf)) / 2
    source = np.concatenate([ties, np.nextafter(ties, 0), create_random_array("f64", (10_000,))])
    assert_same_numbers(mw.convert(narrow, "f64"), wide)
    assert_same_numbers(mw.convert(source, "f32", overflow="ieee"), source.astype(np.float32))


@pytest.mark.parametrize("name", [name for name in TYPES if get_bit_width(name) <= 8])
def test_every_value_of_one_byte_type(kernels, name):
    source = np.arange(1 << get_bit_width(name), dtype=np.uint8).view(TYPES[name])
    for target in ("bf16", "f16", "f32", "f64"):
        expected = source.astype(np.float32).astype(TYPES[target])
        assert_same_numbers(mw.convert(source, target, overflow="ieee"), expected)


@pytest.mark.parametrize("name", ["f4E2M1FN", "f6E2M3FN", "i4", "ui4"])
def test_unused_bits_are_ignored(kernels, name):
    data = np.arange(256, dtype=np.uint8)
    expected = (data % (1 << get_bit_width(name))).view(TYPES[name]).astype(np.float32)
    assert_same(mw.convert(data.view(TYPES[name]), "f32"), expected)


@pytest.mark.parametrize(
    ("name", "target"),
    [("f32", "bf16"), ("f32", "f16"), ("f16", "bf16"), ("bf16", "f16"), ("f8E4M3FN", "f32")],
)
def test_vector_and_scalar_loops_give_same_bits(kernels, name, target):
    """Rows of three elements take the scalar loop. The comparison includes NaN payloads."""
    source = create_random_array(name, (20_000, 4))
    assert_same(
        mw.convert(source[:, :3], target, overflow="ieee"),
        mw.convert(source, target, overflow="ieee").numpy()[:, :3],
    )


@pytest.mark.parametrize("name", ["i16", "ui16", "i32", "ui32", "i64", "ui64"])
@pytest.mark.parametrize("target", oracle.FORMATS)
def test_integers_round_once(kernels, name, target):
    limits = np.iinfo(TYPES[name])
    ties = [(2**k + odd) << shift for k in (8, 11) for odd in (1, 3) for shift in range(0, 56, 5)]
    near = [sign * (tie + d) for tie in ties for d in (-1, 0, 1) for sign in (1, -1)]
    values = [v for v in (0, limits.min, limits.max, *near) if limits.min <= v <= limits.max]
    actual = convert_to_bits(np.array(values, TYPES[name]), target)
    assert actual.tolist() == [oracle.round_integer(value, target) for value in values]


def test_every_pair_of_types():
    for source, target in itertools.product(TYPES, TYPES):
        ones = np.ones((2, 3), np.float32).astype(TYPES[source]).T
        if "complex" in source and "complex" not in target:
            with pytest.raises(TypeError, match="imaginary"):
                mw.convert(ones, target)
        else:
            assert_same(mw.convert(ones, target), np.ones((3, 2), "f4").astype(TYPES[target]))


@st.composite
def draw_layout(draw):
    sides = st.sampled_from([1, 2, 3, 5, 9, 15, 16, 17, 33, 64, 70, 129, 300, 600, 1100])
    shape = draw(st.lists(sides, max_size=5).filter(lambda s: np.prod(s) <= 700_000))
    steps = [slice(None, None, draw(st.sampled_from([1, 1, 1, 1, 2, 3, -1]))) for _ in shape]
    return shape, (*steps, ...), draw(st.permutations(range(len(shape))))


PAIRS = [(name, name) for name in ("ui8", "bf16", "i32", "i64", "complex<f64>", "complex<f32>")]
PAIRS += [("f32", "bf16"), ("bf16", "f32"), ("f64", "f16"), ("f8E5M2", "f64"), ("i4", "i4")]
PAIRS += [("bf16", "f8E4M3FN"), ("f64", "f4E2M1FN")]


@settings(max_examples=500)
@given(st.sampled_from(PAIRS), draw_layout(), st.booleans(), st.booleans(), st.booleans())
def test_any_strides(kernels, pair, layout, swapped, broadcast, misaligned):
    (name, target), (shape, steps, order) = pair, layout
    base = create_random_array(name, shape)
    if misaligned:
        base = np.frombuffer(b"\0" + base.tobytes(), base.dtype, offset=1).reshape(shape)
    if swapped and base.dtype.kind in "iufc":
        base = base.view(base.dtype.newbyteorder())
    source = base[steps].transpose(order)
    if broadcast:
        source = np.broadcast_to(source[..., None], (*source.shape, 3))
    # The tests above check the contiguous conversion.
    expected = mw.convert(source.astype(TYPES[name], order="C"), target, overflow="ieee").numpy()
    result = mw.convert(source, target, overflow="ieee").numpy()
    assert result.flags.c_contiguous
    assert_same(result, expected)


@pytest.mark.parametrize("count", [1, 2, 3, 255, 9001, 100_001])
def test_four_bit_data_is_unpacked(kernels, count):
    data = create_random_array("ui8", ((count + 1) // 2,))
    packed = _native.reinterpret(mw.view(data), 0, "ui4", [count], True)
    expected = np.stack([data & 15, data >> 4], axis=1).ravel()[:count]
    assert_same(packed, expected.view(TYPES["ui4"]))
    assert_same(mw.convert(packed, "bf16"), bf16(expected))


def test_identity_conversion_returns_view():
    source = bf16([1, 2])
    assert mw.convert(source, "bf16").data_ptr == get_address(source)


def test_large_outputs_are_huge_page_aligned():
    assert mw.convert(np.zeros(4 << 20, np.float32), "bf16").data_ptr % (2 << 20) == 0


def test_thread_count_limit(monkeypatch):
    assert 1 <= _native.get_thread_count() <= len(os.sched_getaffinity(0))
    monkeypatch.setenv("MLIR_WEIGHTS_NUM_THREADS", "1")
    assert _native.get_thread_count() == 1
    monkeypatch.setenv("MLIR_WEIGHTS_NUM_THREADS", "many")
    with pytest.raises(ValueError, match="MLIR_WEIGHTS_NUM_THREADS is 'many'"):
        mw.convert(np.zeros(1 << 20), "bf16")


def test_threads_work_after_fork():
    code = """
        import os, warnings
        warnings.simplefilter("ignore")
        source = np.ones(1 << 22, np.float32)
        mw.convert(source, "bf16")
        if os.fork() == 0:
            os._exit(7 if (mw.convert(source, "bf16").numpy() == 1).all() else 1)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(code) == "7\n"


def test_transpose_runs_on_128_kib_stack():
    code = """
        import threading
        source = create_random_array("f32", (300, 500))
        results = []
        def convert_transposed():
            results.extend(mw.convert(source.T, to, overflow="ieee") for to in ("bf16", "f8E5M2"))
        threading.stack_size(128 << 10)
        thread = threading.Thread(target=convert_transposed)
        thread.start()
        thread.join()
        for result in results:
            assert_same(result, mw.convert(source, result.dtype, overflow="ieee").numpy().T)
        print(len(results))
    """
    assert run_python(code) == "2\n"


def test_hexadecimal_round_trip(kernels):
    data, digits = create_random_array("ui8", (100_003,)), bytearray()
    _native.to_hex(memoryview(data), digits)
    assert digits.decode() == data.tobytes().hex().upper()
    for text in (digits, digits.lower()):
        assert_same(_native.from_hex(memoryview(text + b'"rest')), data)
    for byte in set(range(256)) - set(b'0123456789abcdefABCDEF"'):
        with pytest.raises(ValueError, match="hexadecimal"):
            _native.from_hex(memoryview(b"0" * 71 + bytes([byte]) + b"0" * 300 + b'"'))
