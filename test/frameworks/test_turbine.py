import numpy as np
import pytest
import torch
from iree.turbine import aot

import mlir_weights as mw
from mlir_weights.importers import turbine
from run_iree import run_module

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
X = torch.ones(1, 64)


class Model(torch.nn.Module):
    def __init__(self, dtype=torch.bfloat16):
        super().__init__()
        self.weight = torch.nn.Parameter((torch.arange(4096.0) % 5).reshape(64, 64).to(dtype))
        self.tied = self.weight
        self.register_buffer("bias", torch.arange(64.0))

    def forward(self, x):
        return x @ self.weight.float() @ self.tied.float() + self.bias


def create_programs(model):
    programs = aot.FxProgramsBuilder(model)
    programs.export_program(lambda module, x: module(x), name="main", args=(X,))
    return (programs,)


def create_compiled_module(model):
    class Compiled(aot.CompiledModule):
        parameters = aot.export_parameters(model)
        main = torch.export.export(model, (X,))

    return (Compiled,)


@pytest.mark.parametrize(
    "arguments",
    [
        lambda model: (model, X),
        lambda model: (torch.export.export(model, (X,)),),
        create_programs,
        create_compiled_module,
    ],
)
def test_each_kind_of_input_runs_with_no_copy(arguments):
    model = Model()
    module = turbine.export(*arguments(model)).mlir_module
    assert module.verify()
    addresses = [tensor.data_ptr for tensor in mw.weights(module).values()]
    assert sorted(addresses) == sorted([model.weight.data_ptr(), model.bias.data_ptr()])
    assert not any(map(aot.ExternalTensorTrait.get, (model.weight, model.bias)))
    assert np.array_equal(run_module(module, X)[0], model(X).detach())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8(dtype):
    model = Model(dtype)
    actual = mw.weights(turbine.export(model, args=(X,)).mlir_module)["weight"].torch(copy=False)
    assert (actual.dtype, actual.data_ptr()) == (dtype, model.weight.data_ptr())


def test_user_external_tensor_stays_external():
    model = Model()
    aot.ExternalTensorTrait(external_scope="mine", external_name="b").set(model.bias)
    module = turbine.export(model, X).mlir_module
    assert list(mw.weights(module)) == ["weight"]
    assert aot.ExternalTensorTrait.get(model.bias).external_scope == "mine"


def test_failed_export_leaves_model_unchanged():
    model = Model()
    with pytest.raises(TypeError, match="no_such_option"):
        turbine.export(model, X, no_such_option=1)
    assert aot.ExternalTensorTrait.get(model.weight) is None
    with pytest.raises(ValueError, match="'weight' is a fake or meta tensor"):
        turbine.export(model.to("meta"), X.to("meta"))


@pytest.mark.parametrize("dtype", [torch.uint32, torch.float8_e8m0fnu, torch.float8_e4m3fn])
def test_buffer_of_rare_dtype_runs(dtype):
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", (2 ** (torch.arange(64.0) % 4)).to(dtype))

        def forward(self, x):
            return x * self.scale.float()

    module = turbine.export(Scaled(), X).mlir_module
    assert list(mw.weights(module)) == ["scale"]
    assert np.array_equal(run_module(module, X)[0], Scaled()(X))
