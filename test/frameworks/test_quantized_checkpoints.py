"""Dequantization of files that transformers and compressed-tensors wrote, against their own."""

import json
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from transformers import FineGrainedFP8Config, LlamaConfig, LlamaForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import mlir_weights as mw
from quantize_model import load_dequantized_model, quantize_model_directory

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

SCHEMES = {
    **{name: name for name in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "MXFP4", "NVFP4A16")},
    "int4": QuantizationArgs(num_bits=4, group_size=32),
    "int4-zero-point": QuantizationArgs(num_bits=4, group_size=32, symmetric=False),
    "int4-channel": QuantizationArgs(num_bits=4, strategy="channel", symmetric=False),
    "int4-tensor": QuantizationArgs(num_bits=4, strategy="tensor", symmetric=False),
    "int8": QuantizationArgs(num_bits=8, strategy="channel"),
    "int8-zero-point": QuantizationArgs(num_bits=8, group_size=32, symmetric=False),
}


def assert_checkpoint_equals(directory, expected):
    actual = mw.open_checkpoint(directory, dtype="bf16")
    assert set(actual) == set(expected)
    for name, tensor in expected.items():
        assert torch.equal(actual[name].torch().view(torch.int16), tensor.view(torch.int16)), name


def write_checkpoint(directory, tensors, scheme):
    safetensors.torch.save_file(tensors, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps({"quantization_config": scheme}))


@pytest.fixture(scope="module", params=SCHEMES)
def quantized_model(request, tmp_path_factory):
    """A directory, and the reference's weights. Without groups, rows end inside a word."""
    scheme = SCHEMES[request.param]
    is_grouped = request.param.startswith(("MX", "NV")) or getattr(scheme, "group_size", None)
    config = LlamaConfig(
        vocab_size=11,
        hidden_size=160,
        intermediate_size=288 if is_grouped else 261,
        num_hidden_layers=1,
        num_attention_heads=16,
        num_key_value_heads=1,
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    source, output = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("quantized")
    model.save_pretrained(source)
    quantize_model_directory(source, output, scheme)
    reference = load_dequantized_model(output).state_dict()
    name = "model.layers.0.mlp.up_proj.weight"
    error = (reference[name] - model.state_dict()[name]).std() / reference[name].std()
    assert 0.004 < error < 0.3
    return output, {name: reference[name] for name in model.state_dict()}


def test_compressed_tensors_model(kernels, quantized_model):
    assert_checkpoint_equals(*quantized_model)


@pytest.mark.parametrize(("storage_format", "bits"), [("int-quantized", 8), ("pack-quantized", 4)])
def test_compressed_tensors_experts_with_zero_points(kernels, tmp_path, storage_format, bits):
    arguments = QuantizationArgs(num_bits=bits, group_size=7, symmetric=False)
    group = QuantizationScheme(targets=["Linear"], weights=arguments, format=storage_format)
    compressor = BaseCompressor.get_value_from_registry(storage_format)
    torch.manual_seed(0)
    parts = {
        "weight": torch.randn(3, 11, 21),
        "weight_scale": (torch.rand(3, 11, 3) + 1) * 2 ** (1 - bits),
        "weight_zero_point": torch.randint(-8, 8, (3, 11, 3), dtype=torch.int8),
    }
    tensors = compressor.compress(parts, group)
    scheme = {"quant_method": "compressed-tensors", "config_groups": {"0": group.model_dump()}}
    write_checkpoint(tmp_path, tensors, scheme)
    expected = compressor.decompress(tensors, group)["weight"].bfloat16()
    assert_checkpoint_equals(tmp_path, {"weight": expected})


@pytest.mark.parametrize("scale_format", ["float", "ue8m0"])
def test_transformers_block_fp8(kernels, tmp_path, scale_format):
    config = FineGrainedFP8Config(scale_fmt=scale_format)
    quantizer = SimpleNamespace(quantization_config=config)
    torch.manual_seed(0)
    weights = {"a.weight": torch.randn(384, 256), "experts.up_proj": torch.randn(3, 128, 256)}
    tensors = Fp8Quantize(quantizer).convert(weights)
    write_checkpoint(tmp_path, tensors, config.to_dict())
    expected = {
        name: Fp8Dequantize(quantizer)._dequantize_one(
            tensors[name], tensors[f"{name}_scale_inv"], torch.bfloat16
        )
        for name in weights
    }
    assert_checkpoint_equals(tmp_path, expected)


def test_transformers_float4_experts(kernels, tmp_path):
    torch.manual_seed(0)
    codes = torch.randint(-128, 128, (37, 48), dtype=torch.int8)
    scales = torch.randint(100, 140, (37, 3), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    scheme = FineGrainedFP8Config(expert_dtype="fp4").to_dict()
    write_checkpoint(tmp_path, {"a.weight": codes, "a.scale": scales}, scheme)
    expected = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.bfloat16)
    assert_checkpoint_equals(tmp_path, {"a.weight": expected})


def test_transformers_mxfp4(kernels, tmp_path):
    torch.manual_seed(0)
    blocks = torch.randint(0, 256, (3, 37, 5, 16), dtype=torch.uint8)
    scales = torch.randint(2, 250, (3, 37, 5), dtype=torch.uint8)
    tensors = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}
    write_checkpoint(tmp_path, tensors, {"quant_method": "mxfp4"})
    expected = convert_moe_packed_tensors(blocks, scales)
    assert_checkpoint_equals(tmp_path, {"experts.down_proj": expected})
