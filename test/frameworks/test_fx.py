import importlib
import re

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import mlir_weights as mw
from mlir_weights.importers import fx
from run_iree import run_module
from support import BF16, assert_same, create_context, get_printed_blobs

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")


@pytest.fixture(params=["iree.compiler", "torch_mlir"])
def host(request):
    return request.param


class TensorModel(torch.nn.Module):
    """Uses each of its tensors once."""

    def __init__(self, **tensors):
        super().__init__()
        self.names = list(tensors)
        for name, tensor in tensors.items():
            if name.startswith("buffer"):
                self.register_buffer(name, tensor, persistent=name == "buffer")
            else:
                is_parameter = name != "constant" and not isinstance(tensor, torch.nn.Parameter)
                setattr(self, name, torch.nn.Parameter(tensor, False) if is_parameter else tensor)

    def forward(self, x):
        return x + 1, *(getattr(self, name).clone() for name in self.names)


def export_program(**tensors):
    return torch.export.export(TensorModel(**tensors), (torch.ones(1),))


def import_with_stock_importer(program, host, *, has_hooks=False):
    frontend = importlib.import_module(f"{host}.extras.fx_importer")
    importer = frontend.FxImporter(
        context=create_context(host), hooks=fx.hooks(frontend) if has_hooks else None
    )
    importer.import_program(program)
    return importer.module


def format_without_names(module):
    """The operations, with each resource's bytes in place of its name."""
    blobs = get_printed_blobs(module)
    text = module.operation.get_asm().partition("{-#")[0].strip()
    text = re.sub(r"attributes {mlir_weights.metadata = .*} {", "{", text)
    return re.sub(r"dense_resource<(.*?)> :", lambda m: f"<{hash(blobs[m[1]])}> :", text)


DTYPES = "bfloat16 float16 float32 float64 int8 uint8 int16 int32 int64 bool complex64 complex128"
DTYPES += " float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"


@pytest.mark.parametrize("dtype", DTYPES.split())
def test_ir_matches_stock_importer(host, dtype):
    def create_values(*shape):
        return (torch.arange(int(np.prod(shape))) % 3 + 1).reshape(shape).to(getattr(torch, dtype))

    tensors = {"w": create_values(2, 3), "strided": create_values(3, 4).T[1:]}
    tensors |= {
        "buffer": create_values(4),
        "buffer_unsaved": create_values(5),
        "constant": create_values(6),
    }
    module = fx.import_program(export_program(**tensors), context=create_context(host))
    assert module.operation.verify()
    assert_same(
        mw.weights(module)["strided"].numpy().view("u1"), get_tensor_bytes(tensors["strided"])
    )
    # One at a time, as the stock importer can mistake one boolean tensor for another.
    for name, tensor in tensors.items():
        program = export_program(**{name: tensor})
        assert format_without_names(
            import_with_stock_importer(program, host, has_hooks=True)
        ) == format_without_names(import_with_stock_importer(program, host))


def get_tensor_bytes(tensor):
    return tensor.detach().contiguous().view(torch.uint8).numpy()


def iterate_architectures():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    yield transformers.ResNetModel(config), torch.ones(1, 3, 32, 32)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    yield transformers.BertModel(config), torch.ones(1, 4, dtype=torch.int64)


def test_two_architectures_import_as_with_the_stock_importer(host):
    for model, example in iterate_architectures():
        program = torch.export.export(model.eval(), (example,), {"return_dict": False})
        program = program.run_decompositions()
        module = fx.import_program(program, context=create_context(host))
        hooked = import_with_stock_importer(program, host, has_hooks=True)
        assert format_without_names(hooked) == format_without_names(
            import_with_stock_importer(program, host)
        )
        for name, parameter in model.named_parameters():
            assert mw.weights(module)[name].data_ptr == parameter.data_ptr()


def test_nan_bits_survive(host):
    bits = np.uint16([0x7FC1, 0x7F81])
    program = export_program(w=mw.view(bits.view(BF16)).torch())
    module = fx.import_program(program, context=create_context(host))
    assert list(get_printed_blobs(module).values()) == [bits.tobytes()]


@pytest.mark.parametrize("saved_name", ["a", "b"])
@pytest.mark.parametrize("name", ["m.mlir", "m.mlirbc"])
@pytest.mark.parametrize("is_one_parameter", [True, False])
def test_tied_weights_load_under_either_name(host, tmp_path, saved_name, name, is_one_parameter):
    shared = torch.nn.Parameter(torch.ones(3)) if is_one_parameter else torch.ones(3)
    program = export_program(a=shared, b=shared, buffer_unsaved=torch.zeros(2))
    module = fx.import_program(program, context=create_context(host))
    assert len(get_printed_blobs(module)) == 2
    mw.save(module, tmp_path / name, weights=tmp_path / "unused")
    safetensors.torch.save_file({saved_name: torch.tensor([4.0, 5, 6])}, tmp_path / "original")
    loaded = mw.load(tmp_path / name, weights=tmp_path / "original", context=create_context(host))
    mw.attach(module, tmp_path / "original")
    for each in (loaded, module):
        assert sorted(get_printed_blobs(each).values()) == [
            bytes(8),
            np.float32([4, 5, 6]).tobytes(),
        ]


@pytest.mark.parametrize("method", ["import_program", "import_frozen_program"])
def test_hooks(host, method):
    weight = torch.ones(2, 3, dtype=torch.bfloat16)
    frontend = importlib.import_module(f"{host}.extras.fx_importer")
    importer = frontend.FxImporter(context=create_context(host), hooks=fx.hooks(frontend))
    getattr(importer, method)(export_program(w=weight))
    [(name, tensor)] = mw.weights(importer.module).items()
    assert tensor.data_ptr == weight.data_ptr()
    assert name == "w"


@pytest.mark.parametrize("method", ["import_program", "import_frozen_program"])
def test_attach_swaps_booleans_and_one_element_weights(host, method):
    frontend = importlib.import_module(f"{host}.extras.fx_importer")
    importer = frontend.FxImporter(context=create_context(host), hooks=fx.hooks(frontend))
    state = {"buffer": torch.tensor([True, False]), "scale": torch.ones(1)}
    getattr(importer, method)(export_program(**state))
    assert mw.weights(importer.module)["buffer"].data_ptr == state["buffer"].data_ptr()
    mw.attach(importer.module, {"buffer": torch.tensor([False, True]), "scale": torch.zeros(1)})
    assert list(get_printed_blobs(importer.module).values()) == [b"\0\1", bytes(4)]


@pytest.mark.parametrize("output_type", ["raw", "linalg-on-tensors", "tosa"])
def test_program_is_decomposed_on_import(output_type):
    layers = torch.nn.Conv2d(2, 3, 1), torch.nn.BatchNorm2d(3), torch.nn.ReLU(inplace=True)
    model = torch.nn.Sequential(*layers).eval()
    program = torch.export.export(model, (torch.ones(1, 2, 4, 4),))
    module = fx.import_program(
        program, output_type=output_type, context=create_context("torch_mlir")
    )
    mw.attach(module, model.state_dict() | {"1.num_batches_tracked": torch.tensor(7)})
    assert mw.transfer(module, create_context("iree.compiler")).operation.verify()
    # Whether or not the lowering has inlined it, new values are never ignored.
    changed = model.state_dict() | {"0.weight": torch.zeros(3, 2, 1, 1)}
    if "0.weight" in mw.weights(module):
        mw.attach(module, changed)
        assert not mw.weights(module)["0.weight"].numpy().any()
    else:
        with pytest.raises(ValueError, match=r"'0\.weight' has other values inline"):
            mw.attach(module, changed)


def test_mutated_buffer_becomes_a_result(host):
    class Counter(TensorModel):
        def forward(self, x):
            return self.buffer.add_(x) * 2

    program = torch.export.export(Counter(buffer=torch.zeros(2)), (torch.ones(2),))
    module = fx.import_program(program, context=create_context(host))
    assert (len(module.body.operations[0].type.results), list(mw.weights(module))) == (
        2,
        ["buffer"],
    )


def test_copy_option():
    weight = torch.ones(2, 3)
    assert mw.weights(fx.import_program(export_program(w=weight), copy=True))["w"].data_ptr != (
        weight.data_ptr()
    )
    with pytest.raises(ValueError, match="cannot view 'w' without a copy"):
        fx.import_program(export_program(w=weight.T), copy=False)


@pytest.mark.parametrize(
    ("output_type", "operation"),
    [
        ("torch", "torch.aten."),
        ("linalg-on-tensors", "linalg.matmul"),
        ("tosa", "tosa.matmul"),
        ("stablehlo", "stablehlo.dot"),
    ],
)
def test_lowering_keeps_the_weights_in_place(output_type, operation):
    model = torch.nn.Linear(4, 3).to(torch.bfloat16)
    program = torch.export.export(model, (torch.ones(2, 4, dtype=torch.bfloat16),))
    module = fx.import_program(program, output_type=output_type)
    assert operation in str(module)
    assert mw.weights(module)["bias"].data_ptr == model.bias.data_ptr()


def test_invalid_input_is_rejected():
    with torch.device("meta"):
        program = export_program(w=torch.ones(2))
    with pytest.raises(ValueError, match="'w' is a fake or meta tensor"):
        fx.import_program(program)
    with pytest.raises(TypeError, match="expected an ExportedProgram, got Linear"):
        fx.import_program(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="got 'llvm'"):
        fx.import_program(program, output_type="llvm")
    with pytest.raises(ValueError, match="cannot lower to tosa"):
        fx.import_program(program, output_type="tosa", context=create_context("iree.compiler"))
    with pytest.raises(ValueError, match="has no fx_importer"):
        fx.import_program(program, context=create_context("jaxlib.mlir"))


class FunctionModel(TensorModel):
    def __init__(self, function, **tensors):
        super().__init__(**tensors)
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def assert_runs_as_in_torch(model, x, tolerance=0.0):
    module = fx.import_program(torch.export.export(model, (x,)))
    actual = run_module(module, x)[-1]
    np.testing.assert_allclose(actual, model(x).detach(), rtol=tolerance, atol=tolerance)
    return module


@pytest.mark.parametrize("shape", [(), (1, 1), (0,), (64,)])
def test_small_bf16_weight_runs_and_is_swappable(shape):
    bias = torch.full(shape, 3.0, dtype=torch.bfloat16)
    model = FunctionModel(lambda self, x: x + self.bias.float().sum(), bias=bias)
    module = assert_runs_as_in_torch(model, torch.ones(2))
    if bias.numel():
        assert mw.weights(module)["bias"].data_ptr == bias.data_ptr()
        mw.attach(module, {"bias": bias + 1})
        assert run_module(module, torch.zeros(2))[0][0] == 4 * bias.numel()


def test_mutated_buffer_beside_non_persistent_buffer():
    model = FunctionModel(
        lambda self, x: self.buffer.add_(x) * self.buffer_unsaved,
        buffer=torch.ones(2),
        buffer_unsaved=torch.tensor([2.0, 3.0]),
    )
    assert list(mw.weights(assert_runs_as_in_torch(model, torch.ones(2)))) == [
        "buffer",
        "__const.buffer_unsaved",
    ]


def test_unsupported_and_in_place_operations_need_no_second_trace(monkeypatch):
    monkeypatch.delattr(torch.export.ExportedProgram, "run_decompositions")
    model = FunctionModel(lambda self, x: torch.diff(x * self.w).relu_(), w=torch.arange(6.0) % 4)
    assert_runs_as_in_torch(model, torch.arange(6.0))


def test_in_place_operation_on_a_shared_value_is_functionalized():
    def compute(self, x):
        y = x * self.w
        y[:2].add_(1)
        return y

    assert_runs_as_in_torch(FunctionModel(compute, w=torch.arange(4.0)), torch.ones(4))


@pytest.mark.parametrize("kind", ["int8", "int4", "float8"])
def test_torchao_model_imports_and_takes_its_state_dict(kind, tmp_path):
    from torchao import quantization

    def create_model(seed):
        torch.manual_seed(seed)
        config = {
            "int8": quantization.Int8WeightOnlyConfig,
            "int4": lambda: quantization.IntxWeightOnlyConfig(
                torch.int4, quantization.PerGroup(32)
            ),
            "float8": quantization.Float8WeightOnlyConfig,
        }[kind]()
        quantization.quantize_(model := torch.nn.Sequential(torch.nn.Linear(64, 32)), config)
        return model

    x, other = torch.ones(2, 64), create_model(1)
    module = assert_runs_as_in_torch(create_model(0), x, 1e-5)
    torch.save(other.state_dict(), tmp_path / "other.pt")
    assert sorted(mw.attach(module, other.state_dict())) == sorted(mw.weights(module))
    mw.attach(module, tmp_path / "other.pt")
    np.testing.assert_allclose(run_module(module, x)[0], other(x).detach(), atol=1e-5)
