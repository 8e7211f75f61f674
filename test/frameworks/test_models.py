"""Real models, compiled and run. test/models.py has the whole matrix."""

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download

import generate
import mlir_weights as mw
from checkpoint_support import needs_onnxruntime
from mlir_weights.importers import fx
from models import CASES, compute_error, measure_errors
from quantize_model import load_dequantized_model, quantize_model_directory
from run_iree import compile_binary, load_binary
from support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")


@pytest.mark.parametrize(
    "name", ["flax-transformer", pytest.param("minilm-onnx", marks=needs_onnxruntime)]
)
def test_model_matches_its_framework(name):
    f32_error, mixed_error, size_ratio = measure_errors(CASES[name]())
    assert f32_error < 1e-5 < mixed_error < 0.03
    assert size_ratio < 0.8


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_checkpoint_of_gpt2_attaches_with_no_renaming(is_wrapped):
    directory = snapshot_download(
        "openai-community/gpt2", allow_patterns=["config.json", "model.safetensors"]
    )
    model = generate.AutoModelForCausalLM.from_config(
        generate.AutoConfig.from_pretrained(directory, n_layer=2)
    ).eval()
    tokens = torch.zeros(1, generate.LENGTH, dtype=torch.int64)
    if is_wrapped:
        program = torch.export.export(generate.Logits(model), (tokens, generate.MASK.float()))
    else:
        program = torch.export.export(model, (tokens,), {"use_cache": False})
    module, prefix = fx.import_program(program), "lm." * is_wrapped
    assert len(mw.attach(module, directory)) == 28
    expected = mw.open_checkpoint(directory)["wte.weight"].numpy()
    assert_same(mw.weights(module)[f"{prefix}lm_head.weight"], expected)


@torch.no_grad()
def test_quantized_smollm2_matches_the_dequantized_model(tmp_path):
    directory = snapshot_download(
        generate.DEFAULT_MODEL, allow_patterns=["config.json", "model.safetensors"]
    )
    quantize_model_directory(directory, tmp_path, "FP8_BLOCK")
    module = fx.import_program(generate.export_without_weights(directory), weights=tmp_path)
    mw.externalize_weights(module)
    parameters = mw.prepare_parameters(module, tmp_path, convert=True)
    reference = load_dequantized_model(tmp_path, attn_implementation="eager")
    for name, tensor in parameters.items():
        assert torch.equal(tensor.torch(), reference.get_parameter(name))
    inputs = torch.arange(1000, 1000 + generate.LENGTH)[None], generate.MASK
    [actual] = load_binary(compile_binary(module), mw.create_parameter_index(parameters))(*inputs)
    assert np.isfinite(actual).all()
    assert compute_error(actual, generate.Logits(reference)(*inputs).numpy()) < 0.05
