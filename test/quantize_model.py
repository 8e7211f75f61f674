"""Quantizes a transformers model with compressed-tensors, and loads that library's own result."""

from pathlib import Path

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers import AutoModelForCausalLM, CompressedTensorsConfig, PreTrainedModel


def _calibrate_weight(module: torch.nn.Module, arguments: QuantizationArgs) -> None:
    """Set the scales from the minimum and maximum of each block."""
    weight = module.weight.detach()
    row_count, column_count = weight.shape
    height, width = arguments.block_structure or (
        row_count if arguments.strategy == "tensor" else 1,
        arguments.group_size or column_count,
    )
    padded = torch.nn.functional.pad(weight, (0, -column_count % width, 0, -row_count % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    global_scale = None
    if arguments.strategy == "tensor_group":
        global_scale = module.weight_global_scale.data = generate_gparam(*weight.aminmax())
    scale, zero_point = calculate_qparams(
        blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, global_scale
    )
    module.weight_scale.data.copy_(scale.reshape(module.weight_scale.shape))
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data.copy_(zero_point.reshape(module.weight_zero_point.shape))


def quantize_model_directory(
    model_directory: Path | str, output_directory: Path, scheme: str | QuantizationArgs
) -> None:
    """Save a bf16 causal language model with its linear layers, except `lm_head`, quantized.

    `scheme` gives the weights' arguments, or names a preset such as "FP8_BLOCK" or "NVFP4A16".
    Activations are not quantized.
    """
    if isinstance(scheme, str):
        scheme = preset_name_to_scheme(scheme, ["Linear"]).weights
    model = AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.bfloat16)
    groups = {"group_0": QuantizationScheme(targets=["Linear"], weights=scheme)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            _calibrate_weight(module, module.quantization_scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(output_directory)
    compressor.update_config(str(output_directory))


def load_dequantized_model(directory: Path, **options: object) -> PreTrainedModel:
    """The bf16 model that transformers and compressed-tensors make of a quantized directory."""
    return AutoModelForCausalLM.from_pretrained(
        directory,
        dtype=torch.bfloat16,
        quantization_config=CompressedTensorsConfig(dequantize=True),
        **options,
    )
