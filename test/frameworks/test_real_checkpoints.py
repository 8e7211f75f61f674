import pytest
import safetensors
import torch
from huggingface_hub import snapshot_download

import mlir_weights as mw


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_bit_for_bit_against_the_official_reader(ir, model):
    directory = snapshot_download(model, allow_patterns=["model.safetensors", "config.json"])
    weights = mw.weights(mw.import_checkpoint(directory))
    official = safetensors.safe_open(f"{directory}/model.safetensors", "pt")
    assert sorted(weights) == sorted(official.keys())
    for name, tensor in weights.items():
        actual, expected = tensor.torch(copy=False), official.get_tensor(name)
        assert actual.dtype == expected.dtype
        assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))
