"""Attributes back to tensors, and the `Tensor` API."""

import copy
import io
import multiprocessing
import pickle

import numpy as np
import pytest

import mlir_weights as mw
from support import (
    BF16,
    TYPES,
    assert_same,
    bf16,
    create_context,
    create_module,
    create_random_array,
    get_address,
    parse_resource,
)


def test_parsed_attributes(ir):
    resource = parse_resource(ir, "tensor<2xf32>", np.float32([1, 2]))
    assert_same(mw.view(resource), np.float32([1, 2]))
    assert_same(mw.view(ir.Attribute.parse("dense<[1.0, 2.0]> : tensor<2xbf16>")), bf16([1, 2]))


@pytest.mark.parametrize("size", [1, 2, 3, 8, 64, 100_000])
def test_foreign_blob_is_viewed_without_copy(c_api_ir, size):
    source = create_random_array("ui8", (size,))
    type_ = c_api_ir.Type.parse(f"tensor<{size}xui8>")
    tensor = mw.view(c_api_ir.DenseResourceElementsAttr.get_from_buffer(source, "w", type_))
    assert_same(tensor, source)
    assert tensor.data_ptr == get_address(source)


@pytest.mark.parametrize("size", [1, 2, 3, 64])
def test_parsed_blob_of_any_size(ir, size):
    source = create_random_array("ui8", (size,))
    assert_same(mw.view(parse_resource(ir, f"tensor<{size}xui8>", source)), source)


def test_parsed_attributes_are_not_copied(c_api_ir):
    for attribute in (
        parse_resource(c_api_ir, "tensor<2xf32>", np.float32([1, 2])),
        c_api_ir.Attribute.parse("dense<[1.0, 2.0]> : tensor<2xbf16>"),
    ):
        first, second = mw.view(attribute), mw.view(attribute)
        assert first.data_ptr == second.data_ptr


def test_parsed_bytecode(ir, host):
    arrays = {"a": bf16([1, 2]), "b": bf16([3, 4])}
    stream = io.BytesIO()
    create_module(ir, arrays).operation.write_bytecode(stream)
    parsed = mw.weights(ir.Module.parse(stream.getvalue(), create_context(host)))
    for name, array in arrays.items():
        assert_same(parsed[name], array)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("dense<1.5> : tensor<2x3xbf16>", np.full((2, 3), 1.5, BF16)),
        ("dense<7> : tensor<5xi32>", np.full(5, 7, np.int32)),
        ("dense<true> : tensor<20xi1>", np.ones(20, bool)),
        ("dense<false> : tensor<3xi1>", np.zeros(3, bool)),
        ("dense<[-1, 3]> : tensor<2xi4>", np.array([-1, 3], TYPES["i4"])),
        ("dense<[1, 2]> : vector<2xindex>", np.int64([1, 2])),
        ("dense<> : tensor<0xf32>", np.float32([])),
    ],
)
def test_dense_forms(ir, text, expected):
    assert_same(mw.view(ir.Attribute.parse(text)), expected)


def test_large_splat_is_viewed_with_zero_strides(ir):
    array = mw.view(ir.Attribute.parse("dense<2.0> : tensor<1000000x1000000xbf16>")).numpy()
    assert (array.strides, array[999_999, 5]) == ((0, 0), 2)


def test_resource_without_blob_is_rejected(ir):
    with pytest.raises(ValueError, match="'gone' has no data"):
        mw.view(ir.Attribute.parse("dense_resource<gone> : tensor<2xf32>"))


def test_blob_shorter_than_type_is_rejected(ir):
    with pytest.raises(ValueError, match="has 8 bytes, but its type 1000xf32 needs 4000"):
        mw.view(parse_resource(ir, "tensor<1000xf32>", np.float32([1, 2])))


@pytest.mark.parametrize(
    "text", ["1 : i32", '"s"', 'dense<"s"> : tensor<2x!foo.str>', "dense<1> : tensor<2xi128>"]
)
def test_non_array_attribute_raises_type_error(ir, text):
    with pytest.raises(TypeError, match=r"expected a dense|not supported"):
        mw.view(ir.Attribute.parse(text))


def test_view_of_an_attribute_is_read_only(ir):
    for attribute in (mw.resource(np.float32([1, 2]), "w"), mw.dense(np.float32([1, 2]))):
        tensor = mw.view(attribute)
        assert repr(tensor) == "Tensor(2xf32, read-only)"
        for array in (tensor.numpy(), np.asarray(tensor), np.from_dlpack(tensor)):
            with pytest.raises(ValueError, match="read-only"):
                array[0] = 5
        with pytest.raises(ValueError, match="WRITEABLE"):
            tensor.numpy().flags.writeable = True


def test_view_keeps_strides_and_shares_memory():
    source = np.arange(24, dtype=np.float32).reshape(4, 6)[::-1, 1::2]
    tensor = mw.view(source)
    assert (tensor.shape, tensor.dtype, tensor.nbytes) == ((4, 3), np.float32, 48)
    assert (tensor.data_ptr, tensor.numpy().strides) == (get_address(source), source.strides)
    source[0, 0] = -1
    assert tensor.numpy()[0, 0] == -1
    assert_same(np.from_dlpack(tensor), source)
    with pytest.raises(BufferError, match="negative stride"):
        np.from_dlpack(tensor, copy=False)


def test_array_protocol_options():
    tensor = mw.view(bf16([1, 2]))
    assert get_address(np.asarray(tensor)) == tensor.data_ptr != get_address(np.array(tensor))
    assert_same(np.asarray(tensor, dtype=np.float32), np.float32([1, 2]))


@pytest.mark.parametrize("name", TYPES)
def test_dlpack_round_trip(name):
    source = create_random_array(name, (2, 3))
    tensor = mw.view(mw.view(source).__dlpack__(max_version=(1, 1)))
    assert_same(tensor, source)
    assert tensor.data_ptr == get_address(source)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("name", TYPES)
def test_pickle(name, protocol):
    for shape in ((), (0, 2), (3, 2)):
        source = create_random_array(name, shape).T
        assert_same(pickle.loads(pickle.dumps(mw.view(source), protocol)), source)


def test_out_of_band_pickle_is_zero_copy():
    source, buffers = bf16(range(1000)), []
    data = pickle.dumps(mw.view(source), 5, buffer_callback=buffers.append)
    assert len(data) < 200
    assert pickle.loads(data, buffers=buffers).data_ptr == get_address(source)


def test_deepcopy_is_independent():
    source = bf16([1, 2])
    shallow, deep = copy.copy(mw.view(source)), copy.deepcopy(mw.view(source))
    source[0] = 9
    assert_same(shallow, bf16([9, 2]))
    assert_same(deep, bf16([1, 2]))


def test_multiprocessing():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_same(pool.apply(copy.deepcopy, [mw.view(bf16([1, 2]))]), bf16([1, 2]))
