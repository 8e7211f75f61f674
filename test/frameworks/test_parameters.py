"""Programs that IREE compiles without their weights."""

import subprocess
import sys

import accelerate
import numpy as np
import pytest
import torch
import transformers
from iree.compiler import ir

import mlir_weights as mw
from mlir_weights import transforms
from mlir_weights.importers import fx, turbine
from programs import MATRIX, compute_expected, create_matrix, create_program
from run_iree import compile_binary, load_binary, run_module
from support import append_blobs, assert_same

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
A, B, C = map(create_matrix, (1, 2, 3))
VTENSOR, RESOURCE = "!torch.vtensor<[4,4],f32>", f"dense_resource<w> : {MATRIX}"
# The module-level text, the function's body, and its result type.
CONSTANTS = {
    "arith": ("", f"%0 = arith.constant {RESOURCE}", MATRIX),
    "stablehlo": ("", f"%0 = stablehlo.constant {RESOURCE}", MATRIX),
    "tosa": ("", f'%0 = "tosa.const"() <{{values = {RESOURCE}}}> : () -> {MATRIX}', MATRIX),
    "flow": ("", f"%0 = flow.tensor.constant {RESOURCE}", MATRIX),
    "torch": ("", f"%0 = torch.vtensor.literal({RESOURCE}) : {VTENSOR}", VTENSOR),
    "onnx": (
        "",
        f'%0 = torch.operator "onnx.Constant"() {{torch.onnx.value = {RESOURCE}}} '
        f": () -> {VTENSOR}",
        VTENSOR,
    ),
    "util": (
        f"util.global private @g = {RESOURCE}",
        f"%0 = util.global.load @g : {MATRIX}",
        MATRIX,
    ),
    "ml_program": (
        f"ml_program.global private @g({RESOURCE}) : {MATRIX}",
        f"%0 = ml_program.global_load_const @g : {MATRIX}",
        MATRIX,
    ),
}


def run_with_parameters(binary, module, tensors, *inputs):
    index = mw.create_parameter_index(mw.prepare_parameters(module, tensors))
    return load_binary(binary, index)(*inputs)


@pytest.mark.parametrize("to", ["parameters", "arguments"])
@pytest.mark.parametrize("kind", CONSTANTS)
def test_each_constant_runs_externalized_and_round_trips(kind, to, tmp_path):
    header, body, type_ = CONSTANTS[kind]
    text = f"{header}\nfunc.func @main() -> {type_} {{ {body}\nreturn %0 : {type_} }}"
    mw.attach(module := ir.Module.parse(text, ir.Context()), {"w": A})
    mw.save(module, tmp_path / "before.mlir")
    externalized = mw.externalize_weights(module, to=to)
    assert "dense_resource" not in str(module)
    binary = compile_binary(module)
    if to == "parameters":
        assert_same(run_with_parameters(binary, module, {"w": B})[0], B)
    else:
        assert_same(load_binary(binary)(B)[0], B)
    mw.save(module, tmp_path / "m.mlirbc")
    mw.internalize_weights(
        module := mw.load(tmp_path / "m.mlirbc", context=ir.Context()), externalized
    )
    mw.save(module, tmp_path / "after.mlir")
    assert (tmp_path / "after.mlir").read_text() == (tmp_path / "before.mlir").read_text()


def test_transformed_program_runs_from_the_original_checkpoint(tmp_path):
    uses = [("a", "transpose"), ("odd/n\N{DEGREE SIGN} 1", "slice"), ("c", "plain")]
    arrays = dict(zip(dict(uses), (A, B, C), strict=True))
    module = create_program(ir.Context(), uses, arrays)
    transforms.fold(module)
    transforms.cast(module, "bf16", min_bytes=0, exclude="c")
    mw.externalize_weights(module)
    binary, arrays = compile_binary(module), {name: a + 1 for name, a in arrays.items()}
    mw.save_checkpoint(arrays, path := tmp_path / "w.safetensors")
    results = run_with_parameters(binary, module, path)
    assert [each.tolist() for each in results] == compute_expected(uses, arrays)
    with pytest.raises(ValueError, match="but was given tensor<4x4xf16>"):
        mw.prepare_parameters(module, arrays | {"a": A.astype("f2")})


def test_name_that_iree_would_misprint_is_rejected():
    module = create_program(ir.Context(), [("a", "plain"), ('"b', "plain")], {"a": A, '"b': B})
    before = str(module)
    with pytest.raises(ValueError, match="it has a quote"):
        mw.externalize_weights(module)
    assert str(module) == before


def test_cli_output_runs_with_iree_tools(tmp_path):
    text = f"func.func @main() -> {MATRIX} {{ {CONSTANTS['arith'][1]}\nreturn %0 : {MATRIX} }}"
    (tmp_path / "m.mlir").write_text(append_blobs(text, w=A))
    mw.save_checkpoint({"model.w": B}, tmp_path / "other.safetensors")
    for arguments in (
        "externalize m.mlir -o ir.mlir --weights own.irpa",
        "parameters ir.mlir other.safetensors -o other.irpa",
    ):
        subprocess.run(
            [sys.executable, "-m", "mlir_weights", *arguments.split()], cwd=tmp_path, check=True
        )
    binary = compile_binary(mw.load(tmp_path / "ir.mlir", context=ir.Context()))
    (tmp_path / "m.vmfb").write_bytes(binary)
    for name, expected in (("own", A), ("other", B)):
        options = (
            f"--module=m.vmfb --function=main --parameters=model={name}.irpa --output=@out.npy"
        )
        subprocess.run(
            [f"{sys.prefix}/bin/iree-run-module", *options.split()], cwd=tmp_path, check=True
        )
        assert_same(np.load(tmp_path / "out.npy"), expected)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.lm = model

    def forward(self, tokens, mask):
        return self.lm(tokens, attention_mask=mask, use_cache=False).logits.float()


def create_llama(dtype=torch.float32):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 64}
    config = transformers.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    return transformers.AutoModelForCausalLM.from_config(
        config, dtype=dtype, attn_implementation="eager"
    ).eval()


INPUTS = torch.tensor([[1, 5, 9]]), torch.full((1, 1, 3, 3), -1e9).triu(1)


@pytest.mark.parametrize("importer", ["fx", "turbine"])
def test_meta_model_takes_names_and_weights_from_its_checkpoint(importer, tmp_path):
    torch.manual_seed(0)
    (trained := create_llama()).save_pretrained(tmp_path)
    with accelerate.init_empty_weights():
        model = create_llama(torch.bfloat16)
    model.tie_weights()
    inputs = INPUTS[0], INPUTS[1].bfloat16()
    program = torch.export.export(Logits(model), tuple(each.to("meta") for each in inputs))
    if importer == "fx":
        module = fx.import_program(program, weights=tmp_path)
    else:
        module = turbine.export(program, weights=tmp_path).mlir_module
    assert '"meta"' not in module.operation.get_asm(large_elements_limit=0, large_resource_limit=0)
    assert sorted(mw.externalize_weights(module)) == sorted(mw.open_checkpoint(tmp_path))
    assert mw.get_weight_info(module)["model.embed_tokens.weight"].aliases == ("lm_head.weight",)
    [actual] = run_with_parameters(compile_binary(module), module, tmp_path, *inputs)
    np.testing.assert_allclose(actual, Logits(trained)(*INPUTS).detach(), atol=0.02)


def test_missing_meta_weight_error_names_weight(tmp_path):
    (trained := create_llama()).save_pretrained(tmp_path)
    with torch.device("meta"):
        program = torch.export.export(Logits(create_llama()), tuple(x.to("meta") for x in INPUTS))
    with pytest.raises(ValueError, match=r"rotary_emb\.inv_freq.* accelerate\.init_empty_weights"):
        fx.import_program(program, weights=tmp_path)
    layer = torch.nn.Linear(32, 2, device="meta")
    program = torch.export.export(layer, (torch.ones(32, device="meta"),))
    with pytest.raises(ValueError, match="weights= has no tensor for 'bias'"):
        fx.import_program(program, weights={"weight": torch.ones(2, 32)})
    with pytest.raises(ValueError, match="'weight' is tensor<2x32xf32> in the model"):
        fx.import_program(
            program, weights={"weight": trained.lm_head.weight, "bias": torch.ones(2)}
        )


def test_llama_that_uses_diff_compiles_without_manual_decomposition():
    torch.manual_seed(0)
    program = torch.export.export(model := create_llama(), INPUTS[:1], {"use_cache": False})
    assert "aten.diff" in str(program.graph)
    actual = run_module(fx.import_program(program), INPUTS[0])[0]
    np.testing.assert_allclose(actual, model(INPUTS[0]).logits.detach(), atol=1e-5)
