"""A language model from its directory to generated text in IREE, with no weight in the compiler.

The model is built on the meta device in bf16. SmolLM2, the default, runs from its unmodified
checkpoint. An f32 checkpoint such as openai-community/gpt2 is converted into an IRPA file. The
same binary then runs other weights.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import mlir_weights as mw
from mlir_weights.importers import fx
from run_iree import compile_binary, load_binary

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, LENGTH = "One, two, three, four,", 12
MASK = torch.full((1, 1, LENGTH, LENGTH), -1e30, dtype=torch.bfloat16).triu(1)
OPTIONS = {"dtype": torch.bfloat16, "attn_implementation": "eager"}


class Logits(torch.nn.Module):
    """One pass with no cache and an explicit causal mask, which is what exports cleanly."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.lm = model.eval()

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.lm(tokens, attention_mask=mask, use_cache=False).logits.float()


def create_meta_model(directory: str | Path) -> torch.nn.Module:
    # Only parameters go to the meta device, so buffers such as rotary frequencies stay real.
    with accelerate.init_empty_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(directory), **OPTIONS)
    model.tie_weights()
    return model


def export_without_weights(directory: str | Path) -> torch.export.ExportedProgram:
    model = create_meta_model(directory)
    tokens = torch.zeros(1, LENGTH, dtype=torch.int64, device="meta")
    return torch.export.export(Logits(model), (tokens, MASK.to("meta")))


def generate_tokens(compute_logits: Callable[..., Any], prompt: list[int]) -> list[int]:
    tokens = torch.tensor([prompt + [0] * (LENGTH - len(prompt))])
    for index in range(len(prompt), LENGTH):
        tokens[0, index] = int(compute_logits(tokens, MASK)[0, index - 1].argmax())
    return tokens[0].tolist()


@torch.no_grad()
def main(name: str, output_directory: Path) -> None:
    directory = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    module = fx.import_program(export_without_weights(directory), weights=directory)
    mw.externalize_weights(module)
    binary = compile_binary(module)
    print(f"the binary has {len(binary) / 2**20:.1f} MiB")

    tokenizer = AutoTokenizer.from_pretrained(directory)
    prompt = tokenizer(PROMPT).input_ids
    reference = Logits(AutoModelForCausalLM.from_pretrained(directory, **OPTIONS))

    def generate_and_check(checkpoint: Any) -> list[int]:
        parameters = mw.prepare_parameters(module, checkpoint)
        if checkpoint is directory and any(
            info.steps for info in mw.get_weight_info(module).values()
        ):
            mw.save_checkpoint(parameters, path := output_directory / "model.irpa")
            parameters = mw.prepare_parameters(module, path)
        run_main = load_binary(binary, mw.create_parameter_index(parameters))
        tokens = generate_tokens(lambda *inputs: run_main(*inputs)[0], prompt)
        print(repr(tokenizer.decode(tokens)))
        if tokens != generate_tokens(reference, prompt):
            sys.exit("torch generates other tokens")
        return tokens

    first = generate_and_check(directory)
    # The other weights exchange the embeddings of the next token and of " zero".
    pair = [first[len(prompt)], tokenizer(" zero").input_ids[0]]
    embedding = reference.lm.get_input_embeddings().weight
    embedding[pair] = embedding[pair[::-1]]
    if generate_and_check(reference.lm.state_dict()) == first:
        sys.exit("the other weights had no effect")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(sys.argv[1] if sys.argv[1:] else DEFAULT_MODEL, Path(temporary_directory))
