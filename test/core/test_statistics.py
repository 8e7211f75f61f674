"""Statistics, histograms and differences, on each build of the kernels."""

import math
import statistics

import numpy as np
import pytest

import mlir_weights as mw
from mlir_weights import _native
from mlir_weights._arrays.lazy import ConvertedTensor, DeferredTensor
from mlir_weights._arrays.statistics import (
    compute_difference,
    compute_histogram,
    compute_statistics,
)
from support import BF16, TYPES, create_random_array

REAL_TYPES = [name for name in TYPES if "complex" not in name]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def create_normal_array(shape, dtype="f4"):
    return np.random.default_rng(0).standard_normal(shape, "f4").astype(dtype)


def assert_statistics_match(actual, array):
    """The `statistics` module computes with exact fractions."""
    is_float = "float" in array.dtype.name
    values = (array.astype("f8") if is_float else array).ravel().tolist()
    finite = [value for value in values if math.isfinite(value)]
    assert (actual.min, actual.max) == (min(finite), max(finite))
    assert type(actual.min) is (float if is_float else int)
    deviation = statistics.pstdev(finite)
    assert actual.std == pytest.approx(deviation, rel=1e-11, abs=0)
    assert actual.mean == pytest.approx(statistics.mean(finite), abs=1e-12 * deviation)
    assert actual[4:] == (
        sum(map(math.isnan, values)),
        sum(map(math.isinf, values)),
        values.count(0),
    )


@pytest.mark.parametrize("name", REAL_TYPES)
def test_statistics_of_every_type(kernels, name):
    array = create_random_array(name, (47, 101))
    assert_statistics_match(compute_statistics(array), array)


@pytest.mark.parametrize(
    "select",
    [
        np.transpose,
        lambda array: array[::-2, 1:, ::3],
        lambda array: array[..., :3],
        lambda array: np.broadcast_to(array[0, 0], (9, 50)),
        lambda array: array.astype(">f4"),
    ],
)
def test_statistics_with_any_strides(select):
    array = select(create_normal_array((21, 40, 50)))
    assert_statistics_match(compute_statistics(array), array)


@pytest.mark.parametrize(
    "values",
    [
        [1e9, 1e9 + 1, 1e9 + 2],
        [1e308, 1.7e308, -1.7e308],
        [1e-300, 3e-300],
        [0.0, -0.0, np.inf, -np.inf, np.nan, 2.5],
    ],
)
def test_statistics_of_extreme_values(kernels, values):
    array = np.repeat(np.float64(values), 2048)
    assert compute_statistics(array).std == pytest.approx(
        compute_statistics(np.float64(values)).std
    )
    assert_statistics_match(compute_statistics(np.float64(values)), np.float64(values))


@pytest.mark.parametrize(("values", "counts"), [([], (0, 0, 0)), ([np.nan, np.inf], (1, 1, 0))])
def test_statistics_without_finite_values(values, counts):
    result = compute_statistics(np.float32(values))
    assert np.isnan(result[:4]).all()
    assert result[4:] == counts


def test_statistics_do_not_depend_on_thread_count(monkeypatch):
    array = create_normal_array(1 << 20, BF16)
    parallel = compute_statistics(array)
    monkeypatch.setenv("MLIR_WEIGHTS_NUM_THREADS", "1")
    assert compute_statistics(array) == parallel
    assert parallel.std == pytest.approx(array.astype("f8").std(), rel=1e-12)


@pytest.mark.parametrize("name", ["bf16", "f32", "f64", "i8", "i64", "f8E5M2"])
def test_histogram_matches_numpy(kernels, name):
    array = (create_normal_array((301, 401)) * 9).astype(TYPES[name]).T
    expected = np.histogram(array.astype("f8"), 12, (-10, 14))[0]
    assert compute_histogram(array, -10, 14, 12) == expected.tolist()


def test_histogram_of_extreme_ranges(kernels):
    array = np.float64([np.nan, np.inf, -np.inf, -1.7e308, 1.7e308, 3, 3])
    assert compute_histogram(array, -1.7e308, 1.7e308, 3) == [1, 2, 1]
    assert compute_histogram(array, 3, 3, 2) == [2, 0]


@pytest.mark.parametrize("arguments", [(1, 0, 4), (0, np.inf, 4), (np.nan, 1, 4), (0, 1, 0)])
def test_invalid_histogram_range_raises(arguments):
    with pytest.raises(ValueError, match="must be .*, got"):
        compute_histogram(np.zeros(3), *arguments)


def test_difference_across_types_and_strides(kernels):
    first = create_normal_array((7, 130, 111))
    second = np.asfortranarray(first.astype(BF16))
    error = np.abs(first.astype("f8") - second.astype("f8"))
    expected = error.max(), (error / np.maximum(abs(first), abs(second.astype("f8")))).max()
    assert compute_difference(first, second) == compute_difference(second, first) == expected


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (np.int64(2**63 - 1), np.int64(2**63 - 2), (1, 2.0**-63)),
        (np.int64(-(2**63)), np.int64(1 - 2**63), (1, 2.0**-63)),
        (np.uint64(2**63), np.int64(2**63 - 3), (3, 3 * 2.0**-63)),
        (np.int64(2**60 + 1), np.float64(2**60), (1, 2.0**-60)),
        (np.uint64(2**64 - 1), np.uint64(2**64 - 1), (0, 0)),
        (np.float32(0), np.float16(-0.0), (0, 0)),
        (np.float32(0), np.float16(2), (2, 1)),
        (np.float32(np.nan), np.float16(np.nan), (0, 0)),
        (np.float32(np.inf), np.float16(np.inf), (0, 0)),
        (np.float32(np.nan), np.float32(1), (np.inf, np.inf)),
        (np.float32(np.nan), np.float32(np.inf), (np.inf, np.inf)),
        (np.float32(-np.inf), np.float32(np.inf), (np.inf, np.inf)),
        (np.float32(np.inf), np.int8(1), (np.inf, np.inf)),
    ],
)
def test_difference_of_special_values(kernels, first, second, expected):
    left, right = np.zeros(5000, first.dtype), np.zeros(5000, second.dtype)
    left[2100], right[2100] = first, second
    for pair in [(first, second), (left, right), (right, left)]:
        assert compute_difference(*pair) == pytest.approx(expected, rel=1e-15, abs=0)


def test_lazy_tensors_are_read_in_chunks(monkeypatch):
    array = create_normal_array((1500, 3001))
    narrowed = array.astype(BF16)
    source = ConvertedTensor(mw.view(array), "bf16", "raise", "w")
    monkeypatch.delattr(ConvertedTensor, "materialize")
    assert compute_statistics(source) == pytest.approx(compute_statistics(narrowed))
    assert compute_histogram(source, -1, 1, 8) == compute_histogram(narrowed, -1, 1, 8)
    # Its chunks end at other indices than those of `source`.
    flat = DeferredTensor(array.shape, "f32", lambda: mw.view(array.ravel()))
    expected = compute_difference(narrowed, array)
    assert compute_difference(source, flat) == compute_difference(array, source) == expected


def test_quantized_tensor_is_dequantized():
    values = np.arange(-16, 16, dtype="i1")
    data = np.frombuffer(np.float16(0.5).tobytes() + values.tobytes(), "u1")
    blocks = _native.with_quantization(mw.view(data), "Q8_0", (32,))
    assert compute_statistics(blocks) == compute_statistics(values / np.float32(2))
    assert compute_difference(blocks, values / 2) == (0, 0)


def test_complex_and_mismatched_shapes_raise():
    with pytest.raises(TypeError, match="expected a float or integer type, got complex<f32>"):
        compute_statistics(np.zeros(2, "c8"))
    lazy = ConvertedTensor(mw.view(np.zeros((2, 3))), "f32", "raise", "w")
    for first in (np.zeros((2, 3)), lazy):
        with pytest.raises(ValueError, match=r"cannot compare shape \(2, 3\) with shape \(3, 2\)"):
            compute_difference(first, np.zeros((3, 2)))
