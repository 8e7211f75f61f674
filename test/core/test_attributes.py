"""Arrays to attributes. The oracle is MLIR's printer."""

import array
import ctypes
import io
import mmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlir_weights as mw
from support import (
    BF16,
    TYPES,
    LazyMapping,
    ReleaseCounter,
    assert_same,
    bf16,
    create_attribute_module,
    create_context,
    create_module,
    create_random_array,
    get_address,
    get_printed_blobs,
    has_type,
)


def get_blob_bytes(ir, attribute):
    [data] = get_printed_blobs(create_attribute_module(ir, w=attribute)).values()
    return data


def test_bf16_is_borrowed(ir):
    source = bf16([1, 2])
    attribute = mw.resource(source, "w")
    assert type(attribute) is ir.DenseResourceElementsAttr
    assert str(attribute) == "dense_resource<w> : tensor<2xbf16>"
    assert get_blob_bytes(ir, attribute) == bytes.fromhex("803F0040")
    source[0] = 2
    assert get_blob_bytes(ir, attribute) == bytes.fromhex("00400040")


def test_float8(ir):
    attribute = mw.resource(np.array([1], TYPES["f8E4M3FN"]), "w")
    assert str(attribute.type) == "tensor<1xf8E4M3FN>"
    assert get_blob_bytes(ir, attribute) == b"\x38"


@pytest.mark.parametrize("scalar", [bf16(1.5), BF16.type(1.5)])
def test_rank_zero(ir, scalar):
    attribute = mw.resource(scalar, "w")
    assert str(attribute.type) == "tensor<bf16>"
    assert get_blob_bytes(ir, attribute) == bytes.fromhex("C03F")
    assert str(mw.dense(scalar)) == "dense<1.500000e+00> : tensor<bf16>"


@pytest.mark.parametrize("name", TYPES)
def test_every_type_round_trips_or_is_rejected(ir, name):
    source = create_random_array(name, (3, 5))
    if not has_type(ir, name):
        with pytest.raises(TypeError, match=f"has no type {name}"):
            mw.resource(source, "w")
        return
    resource, dense = mw.resource(source, "w", copy=False), mw.dense(source)
    assert str(resource.type) == str(dense.type) == f"tensor<3x5x{name}>"
    assert isinstance(dense, ir.DenseElementsAttr)
    assert get_blob_bytes(ir, resource) == source.tobytes()
    assert_same(mw.view(resource), source)
    assert_same(mw.view(dense), source)


@st.composite
def draw_layout(draw):
    shape = draw(st.lists(st.integers(1, 6), max_size=4))
    steps = [slice(None, None, draw(st.sampled_from([1, 1, 2, 3, -1, -2]))) for _ in shape]
    return shape, (*steps, ...), draw(st.permutations(range(len(shape)))), draw(st.booleans())


@settings(max_examples=200)
@given(st.sampled_from(list(TYPES)), draw_layout())
def test_any_layout_prints_as_its_values(ir, name, layout):
    shape, steps, order, swapped = layout
    name = name if has_type(ir, name) else "bf16"
    source = create_random_array(name, shape)[steps].transpose(order)
    expected = source.copy()
    if swapped and source.dtype.kind in "iufc":
        source = source.byteswap().view(source.dtype.newbyteorder())
    attribute = mw.resource(source, "w")
    assert get_blob_bytes(ir, attribute) == expected.tobytes()
    assert tuple(attribute.type.shape) == source.shape
    literal = str(expected.tolist()).lower() if name == "i1" else f'"0x{expected.tobytes().hex()}"'
    text = f"module attributes {{test.w = dense<{literal}> : {attribute.type}}} {{}}"
    assert str(create_attribute_module(ir, w=mw.dense(source))) == str(ir.Module.parse(text))


def create_misaligned_copy(values):
    data = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype)
    data[:] = values
    return data


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (bf16([[0, 1, 2], [3, 4, 5]]).T, r"C-contiguous \(shape \(3, 2\), strides \(1, 3\)\)"),
        (np.broadcast_to(bf16([1, 2]), (2, 2)), "C-contiguous"),
        (np.arange(4, dtype=">f4"), "swapped"),
        (create_misaligned_copy(np.arange(4, dtype=np.float32)), "not aligned to 4"),
    ],
)
def test_incompatible_layout_is_copied_unless_copy_false(ir, source, reason):
    with pytest.raises(ValueError, match=f"cannot view 'w' without a copy: .*{reason}.*copy=None"):
        mw.resource(source, "w", copy=False)
    tensor = mw.view(mw.resource(source, "w"))
    assert tensor.numpy().tolist() == source.tolist()
    assert tensor.data_ptr % 64 == 0


def test_copy_true_creates_snapshot(ir):
    source = bf16([1, 2])
    attribute = mw.resource(source, "w", copy=True)
    source[0] = 5
    assert_same(mw.view(attribute), bf16([1, 2]))


@pytest.mark.parametrize("build", [mw.dense, lambda array: mw.resource(array, "w")])
@pytest.mark.parametrize("values", [[1, 0, 0, 1, 1, 0, 1, 0, 1], [1] * 9, [0] * 9, [1], [1] * 8])
def test_booleans(ir, build, values):
    source = np.array(values, bool)
    assert_same(mw.view(build(source)), source)


def test_dense_booleans_print_as_literals(ir):
    values = [True, False, False, True, True, False, True, False, True]
    assert str(mw.dense(np.array(values))) == f"dense<{values}> : tensor<9xi1>".lower()


def test_bits_outside_an_element_are_cleared(ir):
    unmasked = np.array([0xF1, 0x02], np.uint8)
    assert get_blob_bytes(ir, mw.resource(unmasked.view(TYPES["i4"]), "w")) == b"\1\2"
    assert get_blob_bytes(ir, mw.resource(unmasked.view(bool), "w")) == b"\1\1"
    assert unmasked.tolist() == [0xF1, 2]


def test_empty_array_becomes_dense_attribute(ir):
    attribute = mw.resource(np.zeros((0, 3), BF16), "w", copy=False)
    assert str(attribute) == "dense<> : tensor<0x3xbf16>"
    assert mw.view(attribute).numpy().shape == (0, 3)


class Producer:
    def __init__(self, source):
        self.__dlpack__, self.__dlpack_device__ = source.__dlpack__, source.__dlpack_device__


@pytest.mark.parametrize(
    "wrap",
    [
        Producer,
        memoryview,
        mw.view,
        np.ctypeslib.as_ctypes,
        lambda source: source.__dlpack__(),
        lambda source: source.__dlpack__(max_version=(1, 0)),
    ],
)
def test_producers_capsules_and_buffers_are_borrowed(ir, wrap):
    source = np.arange(6, dtype=np.float32).reshape(2, 3)
    tensor = mw.view(mw.resource(wrap(source), "w", copy=False))
    assert tensor.data_ptr == get_address(source)
    assert_same(tensor, source)


@pytest.mark.parametrize(
    ("buffer", "type_"),
    [
        (b"ab", "2xui8"),
        (bytearray(3), "3xui8"),
        (array.array("h", [1]), "1xi16"),
        (mmap.mmap(-1, 4), "4xui8"),
        (ctypes.create_string_buffer(5), "5xui8"),
    ],
)
def test_plain_buffers(ir, buffer, type_):
    assert str(mw.resource(buffer, "w").type) == f"tensor<{type_}>"


def test_consumed_capsule_is_rejected(ir):
    capsule = np.ones(2).__dlpack__()
    mw.resource(capsule, "w")
    with pytest.raises(ValueError, match="already consumed"):
        mw.resource(capsule, "w")


class DeviceArray:
    __slots__ = ("values",)

    def __init__(self, values=(1, 2)):
        self.values = values

    def __dlpack_device__(self):
        return (2, 0)

    def __dlpack__(self, *, max_version, dl_device, copy):
        assert (dl_device, copy) == ((1, 0), True)
        return np.float32(self.values).__dlpack__(max_version=max_version)


def test_device_array_is_copied_unless_copy_false(ir):
    assert_same(mw.view(mw.resource(DeviceArray(), "w")), np.float32([1, 2]))
    with pytest.raises(ValueError, match=r"device \(2, 0\)"):
        mw.resource(DeviceArray(), "w", copy=False)


@pytest.mark.parametrize("call", ["resources", "save_checkpoint"])
def test_device_arrays_are_downloaded_one_at_a_time(ir, tmp_path, call):
    counter, live_counts = ReleaseCounter(), []

    class CountingDeviceArray(DeviceArray):
        shape, dtype = (2,), np.dtype("f4")

        def __dlpack__(self, *, max_version, **_):
            live_counts.append(len(live_counts) - counter.count)
            return counter.create_array(self.values, "f4").__dlpack__(max_version=max_version)

    arrays = {f"w{i}": CountingDeviceArray((i, 1)) for i in range(5)}
    if call == "resources":
        last = mw.view(mw.resources(arrays, dtype="bf16")["w4"])
    else:
        mw.save_checkpoint(arrays, tmp_path / "w.safetensors")
        last = mw.open_checkpoint(tmp_path / "w.safetensors")["w4"]
    assert (last.numpy().tolist(), live_counts) == ([4, 1], [0] * 5)


def test_copy_true_does_not_alias_cached_host_copy(ir):
    cached = np.float32([1, 2])
    cached.flags.writeable = False

    class CachingDeviceArray(DeviceArray):
        unsafe_buffer_pointer = None

        def __array__(self, dtype=None, copy=None):
            return cached

    assert mw.view(mw.resource(CachingDeviceArray(), "w")).data_ptr == get_address(cached)
    snapshot = mw.view(mw.resource(CachingDeviceArray(), "w", copy=True, is_mutable=True))
    assert snapshot.data_ptr != get_address(cached)
    assert_same(snapshot, cached)


class WeakReferenceableDeviceArray(DeviceArray):
    pass


@pytest.mark.parametrize("kind", [DeviceArray, WeakReferenceableDeviceArray])
def test_only_copies_of_same_source_share_blob(ir, kind):
    tied = kind([7])
    attributes = mw.resources(LazyMapping(20, lambda i: tied if i >= 18 else kind([i])))
    assert [mw.view(each).numpy().item() for each in attributes.values()] == [*range(18), 7, 7]
    assert len(set(attributes.values())) == 19


def test_producer_error_propagates(ir):
    class FailingProducer:
        def __dlpack__(self, **options):
            raise BufferError("the producer's reason")

    with pytest.raises(BufferError, match="the producer's reason"):
        mw.resource(FailingProducer(), "w")


@pytest.mark.parametrize(
    "source",
    [
        None,
        [1.0],
        1.5,
        "text",
        np.array(["a"]),
        np.array([None]),
        np.zeros(1, "M8[s]"),
        np.zeros(1, "f4,f4"),
        np.zeros(1, np.longdouble),
        np.ma.masked_array([1.0, 2.0], [True, False]),
    ],
)
def test_non_numeric_array_raises_type_error(ir, source):
    with pytest.raises(TypeError, match="'w'"):
        mw.resource(source, "w")


@pytest.mark.parametrize(
    ("source", "type_"),
    [
        (bf16([1, 2, 3, 4]), "tensor<2x2xbf16>"),
        (bf16([1, 2]), "vector<2xbf16>"),
        (bf16([1, 2]), "memref<2xbf16>"),
        (np.uint16([0x3F80, 1]), "tensor<2xbf16>"),
        (np.int16([0x3F80, 1]), "tensor<2xbf16>"),
        (np.int32([-1, 1]), "tensor<2xsi32>"),
        (np.int32([-1, 1]), "tensor<2xui32>"),
        (np.int64([3, 1]), "tensor<2xindex>"),
        (np.arange(8, dtype=np.uint8), "tensor<2xf32>"),
    ],
)
def test_type_relabels(ir, source, type_):
    attribute = mw.resource(source, "w", type=ir.Type.parse(type_))
    assert str(attribute.type) == type_
    assert get_blob_bytes(ir, attribute) == source.tobytes()
    assert mw.view(mw.dense(source, type=attribute.type)).numpy().tobytes() == source.tobytes()


@pytest.mark.parametrize(
    ("source", "type_", "message"),
    [
        (bf16([1, 2, 3]), "tensor<30x2xbf16>", r"3 elements \(6 bytes\).* 60 \(120 bytes\)"),
        (np.float16([1]), "tensor<1xbf16>", 'dtype="bf16"'),
        (np.int32([1]), "tensor<1xf32>", 'dtype="f32"'),
        (np.uint8([1, 2, 3]), "tensor<2xbf16>", "3 bytes"),
        (bf16([1]), "bf16", "not a shaped type"),
        (bf16([1]), "tensor<?xbf16>", "static shape"),
        (bf16([1]), "tensor<*xbf16>", "static shape"),
        (bf16([1]), "vector<[1]xbf16>", "static shape"),
        (bf16([1]), "tensor<4294967296x4294967296xbf16>", "overflows"),
        (np.uint8([1]), "tensor<1xi7>", "element type"),
    ],
)
def test_incompatible_type_is_rejected(ir, source, type_, message):
    for build in (mw.dense, lambda *args, **options: mw.resource(*args, "w", **options)):
        with pytest.raises((ValueError, TypeError), match=message):
            build(source, type=ir.Type.parse(type_))


def test_each_spelling_of_a_dtype(ir):
    for dtype in ("bf16", "BF16", "bfloat16", BF16, BF16.type, ir.BF16Type.get()):
        assert get_blob_bytes(ir, mw.resource(np.float32([3.14]), "w", dtype=dtype)) == b"\x49\x40"
        assert_same(mw.view(mw.dense(np.float32([1, 2]), dtype=dtype)), bf16([1, 2]))
    with pytest.raises(TypeError, match="'bf17' is not supported"):
        mw.resource(bf16([1]), "w", dtype="bf17")
    with pytest.raises(ValueError, match="converted from f32 to bf16"):
        mw.resource(np.float32([1]), "w", dtype="bf16", copy=False)


@pytest.mark.parametrize("alignment", [0, -8, 3, 1 << 40, 1 << 70, 8.0, "8", True])
def test_invalid_alignment_is_rejected(ir, alignment):
    with pytest.raises(ValueError, match=f"power of two .* got {alignment!r}"):
        mw.resource(bf16([1]), "w", alignment=alignment)


def test_alignment_is_applied_and_declared(ir):
    attribute = mw.resource(bf16([1, 2, 3])[1:], "w", alignment=4096)
    assert mw.view(attribute).data_ptr % 4096 == 0
    assert '"0x0010000000404040"' in str(create_attribute_module(ir, w=attribute))


def test_is_mutable_needs_writable_memory(ir):
    with pytest.raises(ValueError, match="read-only"):
        mw.resource(b"ab", "w", is_mutable=True)
    assert get_blob_bytes(ir, mw.resource(b"ab", "w", is_mutable=True, copy=True)) == b"ab"


def test_missing_context_raises(bindings):
    with pytest.raises(RuntimeError, match="no current MLIR context"):
        mw.resource(bf16([1]), "w")
    with pytest.raises(TypeError, match="must be an MLIR Context, got str"):
        mw.resource(bf16([1]), "w", context="ctx")


def test_type_determines_context(ir, host):
    other = create_context(host)
    type_ = ir.Type.parse("tensor<1xbf16>", other)
    assert mw.resource(bf16([1]), "w", type=type_).context is other
    with pytest.raises(ValueError, match="another context"):
        mw.resource(bf16([1]), "w", type=type_, context=ir.Context.current)


NAMES = ["a/b:0", "0", 'é "q"', "a\nb", "x> : y", "\\22", "_$41", "#-}", "a\0b", "a-b", "$"]


@pytest.mark.parametrize("name", NAMES)
def test_any_name_round_trips_through_stock_mlir(ir, host, name):
    module = create_module(ir, {name: bf16([1, 2])})
    bytecode = io.BytesIO()
    module.operation.write_bytecode(bytecode)
    for serialized in (str(module), bytecode.getvalue()):
        assert_same(
            mw.weights(ir.Module.parse(serialized, create_context(host)))[name], bf16([1, 2])
        )


@pytest.mark.parametrize("name", ["", None, b"w", 3])
def test_invalid_name_is_rejected(ir, name):
    with pytest.raises((TypeError, ValueError), match="name"):
        mw.resource(bf16([1]), name)


def test_repeated_name_keeps_distinct_blobs(ir, host):
    values = np.arange(10_000, dtype=np.int32)
    attributes = [mw.resource(values[i : i + 1], "w") for i in values]
    text = str(create_attribute_module(ir, all=ir.ArrayAttr.get(attributes)))
    parsed = mw.weights(ir.Module.parse(text, create_context(host)))
    assert [tensor.numpy().item() for tensor in parsed.values()] == values.tolist()


def test_names_with_numeric_suffix_do_not_collide(ir):
    names = ["w_1", "w", "w", "w_1", "w_2", "w"]
    attributes = [mw.resource(bf16([i]), name) for i, name in enumerate(names)]
    assert [mw.view(each).numpy().item() for each in attributes] == list(range(6))


def test_resources_ties_only_the_same_view(ir):
    square = bf16([[1, 2], [3, 4]])
    attributes = mw.resources(
        {"a": square, "b": square[...], "t": square.T, "i": square.view("i2")}
    )
    assert list(attributes) == ["a", "b", "t", "i"]
    assert attributes["a"] == attributes["b"]
    assert len(set(attributes.values())) == 3


def test_resources_converts_floats_only(ir):
    attributes = mw.resources({"f": np.float32([1]), "i": np.int32([1])}, dtype="bf16")
    assert [str(each.type) for each in attributes.values()] == ["tensor<1xbf16>", "tensor<1xi32>"]


def test_get_from_ndarray_and_install(ir):
    assert not hasattr(ir.DenseResourceElementsAttr, "get_from_ndarray")
    mw.install(ir)
    try:
        get, type_ = ir.DenseResourceElementsAttr.get_from_ndarray, ir.Type.parse("tensor<2xbf16>")
        assert get_blob_bytes(ir, get(bf16([1, 2]), "w", type_)) == bytes.fromhex("803F0040")
        with pytest.raises(ValueError, match="without a copy"):
            get(bf16([1, 2, 3])[::2], "w", type_)
    finally:
        del ir.DenseResourceElementsAttr.get_from_ndarray


def test_sub_byte_resource_is_refused_only_where_blobs_are_packed(host, ir):
    array = np.array([1, 2, 3], TYPES["i4"])
    assert_same(mw.view(mw.dense(array)), array)
    if host == "coreai._compiler":
        with pytest.raises(ValueError, match=r"cannot store 'w' as a resource of i4.* Use dense"):
            mw.resource(array, "w")
    else:
        assert_same(mw.view(mw.resource(array, "w")), array)
