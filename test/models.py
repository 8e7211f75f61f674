"""Real models, imported with default options, run by IREE and compared with their frameworks.

`python test/models.py [NAME...]` prints a Markdown table. Each error is the largest absolute
difference from the framework's f32 output, divided by the largest magnitude in that output.
"""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from iree.compiler import CompilerToolError, ir

import mlir_weights as mw
from mlir_weights import transforms
from mlir_weights.importers import fx, jax, onnx
from run_iree import run_module

TOKENS = np.int64([[101, 7592, 2088, 1010, 2023, 2003, 1037, 102]])


class Case(NamedTuple):
    import_module: Callable
    inputs: tuple
    expected: np.ndarray
    # The output under torch.autocast to bf16.
    autocast: np.ndarray | None = None


def create_torch_case(name, class_name, select=lambda model: model, **inputs):
    import torch
    import transformers

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = select(getattr(transformers, class_name).from_pretrained(name)).eval()

        def forward(self, *values):
            options = {"use_cache": False} if hasattr(self.model, "generate") else {}
            return self.model(**dict(zip(inputs, values, strict=True)), **options)[0]

    model, tensors = FirstOutput(), tuple(map(torch.from_numpy, inputs.values()))
    with torch.no_grad():
        expected, program = model(*tensors).numpy(), torch.export.export(model, tensors)
        with torch.autocast("cpu", torch.bfloat16):
            autocast = model(*tensors).float().numpy()
    return Case(lambda: fx.import_program(program), tensors, expected, autocast)


def create_onnx_case(file_name):
    import onnxruntime
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file_name}")
    inputs = {"input_ids": TOKENS, "attention_mask": TOKENS * 0 + 1, "token_type_ids": TOKENS * 0}
    expected = onnxruntime.InferenceSession(path).run(None, inputs)[0]
    return Case(lambda: onnx.import_model(path), tuple(inputs.values()), expected)


def create_flax_case():
    import flax.linen as nn
    from jax import random

    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Embed(8192, 128)(tokens)
            for _ in range(4):
                x += nn.SelfAttention(4)(nn.LayerNorm()(x))
                x += nn.Dense(128)(nn.gelu(nn.Dense(512)(nn.LayerNorm()(x))))
            return nn.Dense(1000)(nn.LayerNorm()(x))

    model, tokens = Transformer(), TOKENS.astype(np.int32)
    parameters = model.init(random.key(0), tokens)
    return Case(
        lambda: jax.import_function(model.apply, parameters, tokens, context=ir.Context()),
        (tokens,),
        np.asarray(model.apply(parameters, tokens)),
    )


def create_input(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def define_torch_case(*arguments, **inputs):
    return functools.partial(create_torch_case, *arguments, **inputs)


IMAGE = create_input(1, 3, 224, 224)
CASES = {
    "gpt2": define_torch_case("openai-community/gpt2", "AutoModelForCausalLM", input_ids=TOKENS),
    "t5-small": define_torch_case(
        "google-t5/t5-small",
        "AutoModelForSeq2SeqLM",
        input_ids=TOKENS,
        decoder_input_ids=TOKENS[:, :4].copy(),
    ),
    "bert-base": define_torch_case("google-bert/bert-base-uncased", "AutoModel", input_ids=TOKENS),
    "resnet-50": define_torch_case(
        "microsoft/resnet-50", "AutoModelForImageClassification", pixel_values=IMAGE
    ),
    "vit-base": define_torch_case(
        "google/vit-base-patch16-224", "AutoModelForImageClassification", pixel_values=IMAGE
    ),
    "whisper-tiny-encoder": define_torch_case(
        "openai/whisper-tiny",
        "AutoModel",
        lambda model: model.encoder,
        input_features=create_input(1, 80, 3000),
    ),
    "minilm-onnx": lambda: create_onnx_case("model.onnx"),
    "minilm-onnx-quantized": lambda: create_onnx_case("model_quantized.onnx"),
    "flax-transformer": create_flax_case,
}


def compute_error(actual, expected):
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def count_weight_bytes(module):
    return sum(tensor.nbytes for tensor in mw.weights(module).values())


def measure_errors(case):
    """Yield the errors in f32 and in mixed precision, and then the ratio of weight bytes."""
    module = case.import_module()
    yield compute_error(run_module(module, *case.inputs)[0], case.expected)
    size = count_weight_bytes(module)
    transforms.apply_mixed_precision(module)
    yield compute_error(run_module(module, *case.inputs)[0], case.expected)
    yield count_weight_bytes(module) / size


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    print(
        "| Model | f32 | Mixed precision | Weight bytes | `torch.autocast` |\n" + "| --- " * 5 + "|"
    )
    for name in sys.argv[1:] or CASES:
        case, cells = CASES[name](), []
        try:
            for value, spec in zip(measure_errors(case), (".1e", ".1e", ".0%"), strict=True):
                cells.append(format(value, spec))
        except CompilerToolError as error:
            print(f"{error!s:.1500}", file=sys.stderr)
            cells += ["fails in IREE", "", ""][: 3 - len(cells)]
        autocast = (
            "" if case.autocast is None else f"{compute_error(case.autocast, case.expected):.1e}"
        )
        print("|", " | ".join([name, *cells, autocast]), "|", flush=True)
