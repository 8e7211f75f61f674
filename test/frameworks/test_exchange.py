"""bf16 in and out of JAX, MLX, onnxruntime and TVM, and between hosts."""

import importlib
import itertools

import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import tvm_ffi
from onnx import TensorProto, helper

import mlir_weights as mw
from checkpoint_support import needs_onnxruntime
from support import (
    HOSTS,
    ReleaseCounter,
    assert_same,
    bf16,
    create_context,
    create_module,
    create_random_array,
    get_address,
    get_printed_blobs,
)

VALUES = bf16([[1, 2, 3], [4, 5, 6]])


def test_jax(ir):
    source = jnp.asarray(VALUES)
    tensor = mw.view(mw.resource(source, "w", copy=False))
    assert tensor.data_ptr == source.unsafe_buffer_pointer() == tensor.jax().unsafe_buffer_pointer()
    assert_same(mw.view(VALUES.T).jax(), VALUES.T)
    with pytest.raises(ValueError, match="read-only"):
        mw.resource(source, "w", is_mutable=True)


@pytest.mark.filterwarnings("ignore:Some donated")
def test_jax_cannot_donate_or_delete_borrowed_memory(ir):
    source = jnp.arange(1 << 20, dtype=jnp.float32)
    attribute = mw.resource(source, "w", copy=False)
    jax.jit(lambda x: x + 1, donate_argnums=0)(source).block_until_ready()
    source.delete()
    assert_same(mw.view(attribute), np.arange(1 << 20, dtype=np.float32))


def test_jax_cannot_donate_exported_memory():
    tensor = mw.convert(np.ones(1 << 20), "f32")
    jax.jit(lambda x: x + 1, donate_argnums=0)(tensor.jax()).block_until_ready()
    assert (tensor.numpy() == 1).all()


@pytest.mark.parametrize("name", ["f8E4M3FN", "f8E5M2", "f4E2M1FN", "i4", "ui4", "i1", "f16"])
def test_jax_types(name):
    array = create_random_array(name, (3, 5))
    assert_same(mw.view(jnp.asarray(array)), array)
    assert_same(mw.view(array).jax(), array)


def test_jax_export_rejects_implicit_narrowing():
    with pytest.raises(ValueError, match="jax_enable_x64"):
        mw.view(np.float64([1e300])).jax()


def test_mlx(ir):
    source = mx.array([[1, 4], [2, 5], [3, 6]], dtype=mx.bfloat16).T
    tensor = mw.view(mw.resource(source, "w"))
    assert_same(tensor, VALUES)
    imported = mx.from_dlpack(tensor)
    assert (imported.dtype, imported.tolist()) == (mx.bfloat16, VALUES.tolist())
    assert mw.view(source).data_ptr == mw.view(source).data_ptr


@needs_onnxruntime
def test_onnxruntime(ir):
    import onnxruntime

    source = VALUES.copy()
    value = onnxruntime.OrtValue.from_dlpack(mw.view(source))
    attribute = mw.resource(value, "w", copy=False)
    assert mw.view(attribute).data_ptr == get_address(source)

    value_infos = [helper.make_tensor_value_info(name, TensorProto.BFLOAT16, None) for name in "xy"]
    graph = helper.make_graph(
        [helper.make_node("Transpose", "x", "y")], "g", value_infos[:1], value_infos[1:]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    inputs = {"x": onnxruntime.OrtValue.from_dlpack(mw.view(attribute))}
    [output] = session.run_with_ort_values(None, inputs)
    assert_same(mw.view(output).numpy(), VALUES.T)


def test_tvm(ir):
    tensor = tvm_ffi.from_dlpack(mw.view(mw.resource(VALUES, "w")))
    assert (str(tensor.dtype), tensor.shape) == ("bfloat16", (2, 3))
    imported = mw.view(mw.resource(tensor, "back", copy=False))
    assert imported.data_ptr == get_address(VALUES)
    assert_same(imported, VALUES)


def test_two_hosts_with_current_contexts():
    first, second = map(create_context, HOSTS[:2])
    with first, second:
        with pytest.raises(ValueError, match="have a current context. Pass context="):
            mw.resource(VALUES, "w")
        assert mw.resource(VALUES, "w", context=second).context is second


def test_type_from_another_host_is_rejected():
    type_ = importlib.import_module(f"{HOSTS[0]}.ir").Type.parse(
        "tensor<2x3xbf16>", create_context(HOSTS[0])
    )
    with pytest.raises(ValueError, match=f"from {HOSTS[0]} and the context is from {HOSTS[1]}"):
        mw.resource(VALUES, "w", type=type_, context=create_context(HOSTS[1]))


@pytest.mark.parametrize(("source", "target"), itertools.permutations(HOSTS, 2))
def test_transfer_between_hosts(source, target):
    sentinel, context = ReleaseCounter(), create_context(source)
    mw.resource(sentinel.create_array(), "sentinel", context=context)
    module = create_module(importlib.import_module(f"{source}.ir"), {"w": VALUES}, context)
    del context
    module = mw.transfer(module, create_context(target))
    assert type(module) is importlib.import_module(f"{target}.ir").Module
    assert (sentinel.count, mw.weights(module)["w"].data_ptr) == (1, get_address(VALUES))
    assert get_printed_blobs(module) == {"w": VALUES.tobytes()}


def test_attach_rejects_resource_in_opaque_attribute():
    inner = "dense_resource<w> : tensor<2x3xbf16>"
    text = f"module attributes {{t.d = #util.composite<12xi8, [{inner}]>}} {{}}"
    module = importlib.import_module(f"{HOSTS[0]}.ir").Module.parse(text, create_context(HOSTS[0]))
    with pytest.raises(ValueError, match="'w' is inside another dialect's attribute"):
        mw.attach(module, {"w": VALUES})
