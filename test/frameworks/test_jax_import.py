import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from iree.compiler import ir

import mlir_weights as mw
from mlir_weights import transforms
from mlir_weights.importers.jax import compile_module, import_function
from run_iree import run_module
from support import BF16, assert_same, create_context

X = np.linspace(-1, 1, 32, dtype=np.float32).reshape(1, 4, 8)


class Block(flax.linen.Module):
    @flax.linen.compact
    def __call__(self, x):
        x += flax.linen.SelfAttention(2, param_dtype=jnp.bfloat16, name="attention")(x)
        return flax.linen.Dense(8, name="output")(flax.linen.LayerNorm(name="norm")(x))


def create_linen(seed):
    return Block().apply, Block().init(jax.random.key(seed), X), "params.output.kernel"


def create_nnx(seed):
    rngs = nnx.Rngs(seed)
    layers = nnx.Linear(8, 8, rngs=rngs), nnx.Dropout(0.5, deterministic=True, rngs=rngs), nnx.relu
    graph, state = nnx.split(nnx.Sequential(*layers))
    return lambda state, x: nnx.merge(graph, state)(x), state, "layers.0.kernel"


@pytest.mark.parametrize("create_model", [create_linen, create_nnx])
def test_flax_model_runs_in_iree_and_xla_and_swaps(create_model, tmp_path):
    function, parameters, name = create_model(0)
    module = import_function(function, parameters, X, context=ir.Context())
    addresses = {leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(parameters)}
    assert name in mw.weights(module)
    assert {tensor.data_ptr for tensor in mw.weights(module).values()} <= addresses
    np.testing.assert_allclose(run_module(module, X)[0], function(parameters, X), atol=1e-5)
    np.testing.assert_allclose(compile_module(module)(X), function(parameters, X), atol=1e-5)

    mw.save(import_function(function, parameters, X), tmp_path / "m.mlirbc")
    other = create_model(1)[1]
    loaded = mw.load(tmp_path / "m.mlirbc", weights=other, context=create_context("jaxlib.mlir"))
    before = str(loaded)
    np.testing.assert_allclose(compile_module(loaded)(X), function(other, X), atol=1e-5)
    assert str(loaded) == before


def test_abstract_leaves_come_from_the_checkpoint(tmp_path):
    function, parameters, _ = create_linen(0)
    mw.save_checkpoint(
        jax.tree.map(lambda a: a.astype("f4"), parameters["params"]), tmp_path / "w.irpa"
    )
    abstract = jax.eval_shape(lambda: parameters)
    with pytest.raises(ValueError, match="is a ShapeDtypeStruct with no data"):
        import_function(function, abstract, X)
    module = import_function(function, abstract, X, weights=tmp_path / "w.irpa")
    assert mw.weights(module)["attention.key.kernel"].dtype == BF16
    mw.attach(module, tmp_path / "w.irpa")
    np.testing.assert_allclose(compile_module(module)(X), function(parameters, X), atol=1e-5)


def test_closures_ties_scalars_and_several_results():
    offset, shared = jnp.arange(8.0), np.arange(8, dtype=np.float32)

    def function(parameters, pair):
        first = pair["x"] * parameters["a"] + parameters["b"] * parameters["scale"]
        return {"first": first + offset, "second": pair["y"]}

    parameters, pair = {"a": shared, "b": shared, "scale": 2.0, "unused": X}, {"x": X, "y": X + 1}
    module = import_function(function, parameters, pair)
    assert mw.get_weight_info(module)["a"].aliases == ("b",)
    for actual, expected in zip(
        compile_module(module)(pair), function(parameters, pair).values(), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_compiled_module_views_aligned_weights():
    weight = mw.convert(np.ones((8, 8)), "f32").numpy()
    run = compile_module(import_function(lambda w, x: x @ w["w"], {"w": weight}, X))
    weight[...] = 0
    assert_same(run(X), np.zeros_like(X))


def test_compile_module_rejects_missing_data_and_wrong_arguments():
    module = import_function(lambda w, x: x @ w["w"], {"w": np.ones((8, 8), "f4")}, X)
    run = compile_module(module)
    for arguments in [(), (X[0],), (X.astype("f2"),), (X.view("i4"),)]:
        with pytest.raises((TypeError, ValueError), match="main takes"):
            run(*arguments)
    transforms.fold(module)
    mw.externalize_weights(module, to="arguments")
    with pytest.raises(ValueError, match="has no data for 'w'"):
        compile_module(module)
